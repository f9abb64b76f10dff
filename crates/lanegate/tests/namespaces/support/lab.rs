//! A lab is one test's isolated network namespaces and the programs that run in them. Dropping it removes them all.

use std::cell::RefCell;
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use lanegate_wireguard::SecretKey;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

pub const LANEGATE: &str = env!("CARGO_BIN_EXE_lanegate");
/// The timeout of every wait. It is generous because the machine may be busy; only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// The path of a program that `scripts/install.sh` provides, such as another WireGuard implementation.
pub fn tool(name: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../target/tools/bin").join(name);
    assert!(path.exists(), "CANNOT RUN: {name} is missing; the README's make targets install it");
    path
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

pub fn process_status(pid: Pid, field: &str) -> String {
    let all = std::fs::read_to_string(format!("/proc/{}/status", pid.as_raw_pid())).unwrap();
    all.lines().find_map(|line| line.strip_prefix(field)).unwrap().trim_matches([':', '\t']).to_owned()
}

fn has_only_forked(pid: Pid) -> bool {
    const PF_FORKNOEXEC: u32 = 0x40;
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", pid.as_raw_pid())).unwrap_or_default();
    let flags = stat.rsplit_once(") ").and_then(|(_, fields)| fields.split(' ').nth(6)?.parse::<u32>().ok());
    flags.is_some_and(|flags| flags & PF_FORKNOEXEC != 0)
}

/// Sends SIGSTOP, and waits until it has taken effect.
pub fn stop(pid: Pid) {
    kill_process(pid, Signal::STOP).unwrap();
    // The signal goes to one thread, and the others run on until that one has had its turn on a CPU.
    eventually("every thread has stopped", || {
        std::fs::read_dir(format!("/proc/{}/task", pid.as_raw_pid())).unwrap().all(|thread| {
            let status = std::fs::read_to_string(thread.unwrap().path().join("status"));
            status.is_ok_and(|status| status.contains("State:\tT"))
        })
    });
}

/// Runs `work` while the process is stopped, so that the process then finds all its input queued at once.
pub fn while_stopped(pid: Pid, work: impl FnOnce()) {
    stop(pid);
    work();
    kill_process(pid, Signal::CONT).unwrap();
}

/// Waits for a link's control socket. It does not poll with `wg`, which removes a socket that does not listen yet.
pub fn await_socket(link: &str) {
    eventually("the control socket listens", || {
        UnixStream::connect(format!("/var/run/wireguard/{link}.sock")).is_ok()
    });
}

pub struct Keys {
    pub private: String,
    pub public: String,
}

impl Keys {
    pub fn new() -> Self {
        let key = SecretKey::new(&std::array::from_fn(|_| fastrand::u8(..))).clamped();
        Self { private: key.expose_base64().to_string(), public: key.public_key().unwrap().to_string() }
    }
}

pub struct Lab {
    /// The prefix of namespace names, and of link names too, because all namespaces share the control sockets' folder.
    id: String,
    folder: TempDir,
    namespaces: RefCell<Vec<String>>,
    children: RefCell<Vec<Child>>,
}

impl Lab {
    pub fn new() -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        assert!(rustix::process::geteuid().is_root(), "CANNOT RUN: this test needs root; use `make test`");
        let id = format!("t{:x}x{:x}x", std::process::id(), COUNT.fetch_add(1, Ordering::Relaxed));
        Self {
            id,
            folder: tempfile::tempdir().unwrap(),
            namespaces: RefCell::default(),
            children: RefCell::default(),
        }
    }

    /// A name for a tunnel's link. `suffix` has up to three characters.
    pub fn link(&self, suffix: &str) -> String {
        format!("{}{suffix}", self.id)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Writes a file in the lab's folder that only its owner may read, and returns its path.
    pub fn write(&self, name: &str, text: impl AsRef<[u8]>) -> String {
        let mut file = File::options()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o600)
            .open(self.path(name))
            .unwrap();
        std::io::Write::write_all(&mut file, text.as_ref()).unwrap();
        self.path(name).display().to_string()
    }

    /// As [`Self::write`], for a script. Another process makes the file, because one that we have written may still be
    /// open in a fork of ours, and then cannot be run.
    pub fn script(&self, name: &str, text: &str) -> String {
        let (draft, path) = (self.write("script-draft", text), self.path(name));
        assert!(Command::new("install").args(["-D", &draft]).arg(&path).status().unwrap().success());
        path.display().to_string()
    }

    /// Sets the clock by which the lab's gateways judge `Expires` this far ahead of the machine's.
    pub fn step_clock(&self, ahead: Duration) {
        if !cfg!(debug_assertions) {
            panic!("CANNOT RUN: only a debug build's clock can be stepped");
        }
        std::fs::rename(self.write("clock-draft", ahead.as_secs().to_string()), self.path("clock-offset"))
            .unwrap();
    }

    pub fn host(&self, name: &str) -> Host {
        let host = Host { namespace: format!("{}{name}", self.id), folder: self.folder.path().to_owned() };
        let added = Command::new("ip").args(["netns", "add", &host.namespace]).status();
        assert!(added.is_ok_and(|status| status.success()), "CANNOT RUN: `ip netns add` fails");
        self.namespaces.borrow_mut().push(host.namespace.clone());
        host.sh("ip link set lo up; echo 0 > /proc/sys/net/ipv6/conf/default/accept_dad");
        host
    }

    /// Runs a command until the lab ends. Its output is shown if the test fails.
    pub fn spawn(&self, host: &Host, command: &str) -> Pid {
        let log = File::options().create(true).append(true).open(self.path("log")).unwrap();
        let mut command = host.command(&format!("exec {command}"));
        let child = command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap();
        let pid = Pid::from_child(&child);
        self.children.borrow_mut().push(child);
        pid
    }

    /// The exit code of a spawned command, once it has ended.
    pub fn wait(&self, pid: Pid) -> Option<i32> {
        let mut children = self.children.borrow_mut();
        let child = children.iter_mut().find(|child| Pid::from_child(child) == pid).unwrap();
        eventually("the process ends", || child.try_wait().unwrap().is_some());
        child.wait().unwrap().code()
    }

    /// What spawned commands and gateways have printed.
    pub fn log(&self) -> String {
        std::fs::read_to_string(self.path("log")).unwrap_or_default()
    }

    /// Writes `LINK.conf` and runs `lanegate up` on it. Returns the file's path.
    pub fn up(&self, host: &Host, link: &str, config: &str) -> String {
        let file = self.write(&format!("{link}.conf"), config);
        host.sh(&format!("LOG_LEVEL=debug lanegate up {file} >> log 2>&1"));
        file
    }

    /// Starts wireguard-go, gives it `config` with `wg setconf`, and brings its link up.
    pub fn wireguard_go(&self, host: &Host, link: &str, config: &str, addresses: &[&str]) {
        self.spawn(host, &format!("{} -f {link}", tool("wireguard-go").display()));
        await_socket(link);
        host.sh(&format!("wg setconf {link} {}", self.write(&format!("{link}.wg"), config)));
        host.add_addresses(link, addresses);
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        for namespace in self.namespaces.get_mut().iter() {
            // Every process in these namespaces was started by this test.
            for pid in pids_in(namespace) {
                let _ = kill_process(pid, Signal::KILL);
            }
            let _ = Command::new("ip").args(["netns", "delete", namespace]).stderr(Stdio::null()).status();
        }
        for child in self.children.get_mut() {
            let _ = child.kill().and_then(|()| child.wait());
        }
        for entry in std::fs::read_dir("/var/run/wireguard").into_iter().flatten().flatten() {
            if entry.file_name().to_string_lossy().starts_with(&self.id) {
                let _ = std::fs::remove_file(entry.path());
            }
        }
        if std::thread::panicking() {
            eprintln!("--- the lab's log ---\n{}", self.log());
        }
    }
}

fn pids_in(namespace: &str) -> Vec<Pid> {
    let listed = Command::new("ip")
        .args(["netns", "pids", namespace])
        .output()
        .map(|it| it.stdout)
        .unwrap_or_default();
    let numbers =
        String::from_utf8_lossy(&listed).lines().filter_map(|line| line.parse().ok()).collect::<Vec<i32>>();
    numbers.into_iter().filter_map(Pid::from_raw).filter(|pid| *pid != rustix::process::getpid()).collect()
}

#[derive(Clone)]
pub struct Host {
    pub namespace: String,
    folder: PathBuf,
}

impl Host {
    /// Scripts run in the lab's folder. Its `bin` folder and the program under test are first on the `PATH`.
    fn command(&self, script: &str) -> Command {
        let (ours, inherited) = (Path::new(LANEGATE).parent().unwrap(), std::env::var("PATH").unwrap());
        let path = format!("{}/bin:{}:{inherited}:/usr/sbin:/sbin", self.folder.display(), ours.display());
        let mut command = Command::new("ip");
        command.args(["netns", "exec", &self.namespace, "bash", "-e", "-o", "pipefail", "-c", script]);
        command
            .env("PATH", path)
            .env("LANEGATE_STATE_DIRECTORY", self.state_folder())
            .env("LANEGATE_CLOCK_OFFSET_FILE", self.folder.join("clock-offset"))
            .env_remove("NOTIFY_SOCKET")
            .env_remove("LOG_LEVEL")
            .env_remove("RUST_BACKTRACE")
            .current_dir(&self.folder)
            .stdin(Stdio::null());
        command
    }

    pub fn run(&self, script: &str) -> Output {
        self.command(script).output().unwrap()
    }

    pub fn succeeds(&self, script: &str) -> bool {
        self.run(script).status.success()
    }

    /// Runs a script that must succeed, and returns its standard output.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let Output { status, stdout, stderr } = self.run(script);
        let [stdout, stderr] =
            [stdout, stderr].map(|bytes| String::from_utf8_lossy(&bytes).trim().to_owned());
        assert!(status.success(), "`{script}` ended with {status}\n{stdout}\n{stderr}");
        stdout
    }

    /// Runs a script that must fail, and returns its standard output and standard error.
    #[track_caller]
    pub fn fails(&self, script: &str) -> String {
        let output = self.run(script);
        assert!(!output.status.success(), "`{script}` should have failed");
        String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned()
    }

    /// Runs `work` in the host's namespace. The sockets that it opens stay there.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let namespace = File::open(format!("/var/run/netns/{}", self.namespace)).unwrap();
        let inside =
            || rustix::thread::move_into_link_name_space(namespace.as_fd(), None).map(|()| work()).unwrap();
        std::thread::scope(|scope| scope.spawn(inside).join().unwrap())
    }

    /// The processes in the namespace whose command line contains `text`.
    pub fn processes(&self, text: &str) -> Vec<Pid> {
        let command = |pid: &Pid| {
            std::fs::read_to_string(format!("/proc/{}/cmdline", pid.as_raw_pid())).unwrap_or_default()
        };
        // A supervisor's child has the supervisor's command line until it runs its own program, such as `nft`. The flag
        // is read first, so that a child which gets there in between is seen with its own command line.
        let is_about_to_run = |pid: &Pid| has_only_forked(*pid) && text.contains("lanegate");
        pids_in(&self.namespace)
            .into_iter()
            .filter(|pid| !is_about_to_run(pid) && command(pid).replace('\0', " ").contains(text))
            .collect()
    }

    /// `lanegate status --json`, healthy or not. `arguments` start with the link's name.
    #[track_caller]
    pub fn status(&self, arguments: &str) -> serde_json::Value {
        serde_json::from_slice(&self.run(&format!("lanegate status --json {arguments}")).stdout).unwrap()
    }

    /// The folder in which this host's gateways save their state.
    pub fn state_folder(&self) -> PathBuf {
        self.folder.join("state").join(&self.namespace)
    }

    /// Joins two hosts with a veth pair, and brings both links up.
    pub fn connect(&self, link: &str, other: &Host, other_link: &str) {
        self.sh(&format!("ip link add {link} up type veth peer name {other_link} netns {}", other.namespace));
        other.sh(&format!("ip link set {other_link} up"));
    }

    /// Adds the addresses, and brings the link up.
    pub fn add_addresses(&self, link: &str, addresses: &[&str]) {
        // Without `nodad`, an IPv6 address is unusable for a moment even where the link skips that detection.
        let add = |address: &&str| {
            format!(
                "ip address add {address} dev {link} {}\n",
                if address.contains(':') { "nodad" } else { "" }
            )
        };
        let added: String = addresses.iter().map(add).collect();
        self.sh(&format!("{added}ip link set {link} up"));
    }

    pub fn forward(&self) {
        self.sh("echo 1 > /proc/sys/net/ipv4/ip_forward; echo 1 > /proc/sys/net/ipv6/conf/all/forwarding");
    }

    /// A snapshot of the host's links, addresses, routes, rules, firewall and sysctls, to compare with a later one.
    pub fn state(&self) -> String {
        self.sh("ip -brief link | cut -d' ' -f1; ip link | grep -c xdp || true; ip -o address show scope global; ip -4 rule; ip -6 rule
                 ip route show table all | grep -v 'fe80\\|ff00\\|table local' || true
                 nft list ruleset; cd /proc/sys/net; cat ipv4/ip_local_reserved_ports ipv4/conf/all/src_valid_mark ipv4/ip_forward ipv6/conf/all/forwarding")
    }
}
