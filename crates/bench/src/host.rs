//! An isolated network namespace, and the programs that run in it. The namespace has no name, and its programs end with
//! this process, so nothing stays behind however the benchmark ends.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use lanegate_packet::ethernet::Mac;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

const TIMEOUT: Duration = Duration::from_secs(30);

/// Where to find programs. `lanegate` is beside this one, and `scripts/install.sh` puts the rivals in `../tools/bin`.
fn search_path() -> Vec<PathBuf> {
    let folder =
        std::env::current_exe().ok().and_then(|it| Some(it.parent()?.to_owned())).unwrap_or_default();
    let inherited = std::env::var_os("PATH").unwrap_or_default();
    let system = ["/usr/sbin", "/sbin", "/usr/lib/ipsec"].map(PathBuf::from);
    let built = [folder.clone(), folder.join("../tools/bin")];
    built.into_iter().chain(std::env::split_paths(&inherited)).chain(system).collect()
}

pub fn require(program: &str) -> Result<()> {
    ensure!(search_path().iter().any(|folder| folder.join(program).is_file()), "{program} is not installed");
    Ok(())
}

/// What goes before a command to pin it to a list of CPUs.
pub fn taskset(cpus: Option<&str>) -> String {
    cpus.map(|cpus| format!("taskset --cpu-list {cpus}")).unwrap_or_default()
}

/// Control sockets are shared by all namespaces, so a tunnel's link needs a name that no other has.
pub fn fresh_link_name() -> String {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    format!("lb{:x}x{:x}", std::process::id(), COUNT.fetch_add(1, Ordering::Relaxed))
}

pub struct Host {
    namespace: File,
    /// The working directory of the programs, where Lanegate also saves its state.
    folder: TempDir,
    children: Vec<Child>,
}

impl Host {
    pub fn new() -> Result<Self> {
        ensure!(rustix::process::geteuid().is_root(), "network namespaces need root");
        let mut holder = Command::new("unshare")
            .args(["--net", "sh", "-c", "echo; read -r _"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .context("cannot run `unshare`, which is a part of util-linux")?;
        let is_ready =
            holder.stdout.take().is_some_and(|mut it| std::io::Read::read_exact(&mut it, &mut [0]).is_ok());
        let namespace = File::open(format!("/proc/{}/ns/net", holder.id())).ok().filter(|_| is_ready);
        holder.wait()?;
        let namespace = namespace.context("cannot make a network namespace")?;
        let host = Self { namespace, folder: tempfile::tempdir()?, children: Vec::new() };
        host.sh("ip link set lo up").map(|_| host)
    }

    fn namespace_path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.namespace.as_raw_fd())
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn write(&self, name: &str, text: &str) -> Result<()> {
        Ok(File::create(self.folder().join(name))?.write_all(text.as_bytes())?)
    }

    fn command(&self, script: &str) -> Result<Command> {
        let mut command = Command::new("nsenter");
        command.arg(format!("--net={}", self.namespace_path()));
        command.args(["setpriv", "--pdeathsig", "TERM", "sh", "-ec", script]);
        command
            .env("PATH", std::env::join_paths(search_path())?)
            .env("LANEGATE_STATE_DIRECTORY", self.folder())
            .current_dir(self.folder())
            .stdin(Stdio::null());
        Ok(command)
    }

    /// Returns what the script prints.
    pub fn sh(&self, script: &str) -> Result<String> {
        let output = self.command(script)?.output().context("cannot run `nsenter`")?;
        let [out, error] =
            [output.stdout, output.stderr].map(|it| String::from_utf8_lossy(&it).trim().to_owned());
        let cause = if error.is_empty() { &out } else { &error };
        ensure!(output.status.success(), "`{script}` has failed: {cause}");
        Ok(out)
    }

    /// Starts a command that runs until the host is dropped.
    pub fn spawn(&mut self, command: &str) -> Result<()> {
        let log = File::options().create(true).append(true).open(self.folder().join("log"))?;
        let child = self.command(&format!("exec {command}"))?.stdout(log.try_clone()?).stderr(log).spawn()?;
        self.children.push(child);
        Ok(())
    }

    /// What the spawned commands have printed.
    pub fn log(&self) -> String {
        std::fs::read_to_string(self.folder().join("log")).unwrap_or_default()
    }

    /// The log's last ten lines, because the cause of a crash is seldom in the very last.
    fn log_tail(&self) -> String {
        let log = self.log();
        let lines: Vec<_> = log.lines().collect();
        let tail = &lines[lines.len().saturating_sub(10)..];
        if tail.is_empty() { "nothing was printed".into() } else { tail.join("; ") }
    }

    /// Polls until `is_done` is true. Gives up early if a spawned command has failed.
    pub fn wait_until(&mut self, what: &str, mut is_done: impl FnMut(&Self) -> bool) -> Result<()> {
        let deadline = Instant::now() + TIMEOUT;
        while !is_done(self) {
            let has_failed =
                |child: &mut Child| child.try_wait().is_ok_and(|it| it.is_some_and(|it| !it.success()));
            if Instant::now() > deadline || self.children.iter_mut().any(has_failed) {
                bail!("waited in vain until {what}: {}", self.log_tail());
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        Ok(())
    }

    /// Runs `work` on a thread inside the namespace. Sockets that it makes stay there.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let inside = || {
            rustix::thread::move_into_link_name_space(self.namespace.as_fd(), None)?;
            work()
        };
        std::thread::scope(|scope| scope.spawn(inside).join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    /// Joins this host to `other` with a veth pair, up at both ends.
    pub fn connect(&self, link: &str, other: &Host, other_link: &str, mtu: usize) -> Result<()> {
        let far = other.namespace_path();
        let peer = format!("peer name {other_link} mtu {mtu} netns {far}");
        self.sh(&format!("ip link add {link} up mtu {mtu} type veth {peer}"))?;
        other.sh(&format!("ip link set {other_link} up")).map(drop)
    }

    pub fn set_mac(&self, link: &str, mac: Mac) -> Result<()> {
        self.sh(&format!("ip link set {link} address {mac}")).map(drop)
    }

    /// The processes in the namespace. All of them were started by us or by our children.
    pub fn processes(&self) -> Vec<Pid> {
        let ours = self.namespace.metadata().map(|it| it.ino()).ok();
        let inside = |entry: std::fs::DirEntry| {
            let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
            (Some(entry.path().join("ns/net").metadata().ok()?.ino()) == ours).then_some(pid)
        };
        std::fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(inside).collect()
    }

    pub fn signal(&self, signal: Signal) {
        for pid in self.processes() {
            // The process may have ended meanwhile.
            let _ = kill_process(pid, signal);
        }
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        self.signal(Signal::CONT);
        self.signal(Signal::TERM);
        let deadline = Instant::now() + Duration::from_secs(3);
        while !self.processes().is_empty() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(5));
        }
        self.signal(Signal::KILL);
        self.children.iter_mut().for_each(|child| drop(child.wait()));
    }
}
