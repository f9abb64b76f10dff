//! The commands other than `up`.

pub mod capture;
pub mod failure;
pub mod flows;
pub mod init;
pub mod manuals;
pub mod output;
pub mod peer;
pub mod status;

use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::ExitCode;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use lanegate_wireguard::SecretKey;
use zeroize::Zeroizing;

use self::failure::ErrorWord;
use crate::config::edit::PeerEdit;
use crate::config::render::{Secrets, Writer};
use crate::config::{Config, PeerState, Source, locate};
use crate::control::client::{self, Reply};
use crate::control::{Request, Task};
use crate::folder_lock::FolderLock;
use crate::host::hooks::{self, Hooks};
use crate::host::{predecessor, remove_hook_rules, undo_leftovers};
use crate::link_name::LinkName;
use crate::program::HELD_VARIABLE;
use crate::supervisor::{self, Held, HostReport};
use crate::wall_clock;

/// A command waits this long for another before it says so, and then at most this long.
const QUIET_WAIT: Duration = Duration::from_secs(2);
const LONGEST_WAIT: Duration = Duration::from_secs(60);

fn random_key() -> Result<SecretKey> {
    let mut bytes = Zeroizing::new([0; 32]);
    getrandom::fill(bytes.as_mut_slice())?;
    Ok(SecretKey::new(&bytes))
}

/// Lets the commands that change a gateway run one at a time. In the middle of a restart, one would find no gateway, or
/// edit a file that `SaveConfig` is about to replace. `None` for a user who may not control gateways, and in the
/// gateway's own hooks, for which the lock's holder may be waiting.
fn await_turn(name: &LinkName) -> Result<Option<FolderLock>> {
    if hooks::is_in_hook_of(name) {
        return Ok(None);
    }
    let ((sender, lock), path) = (mpsc::channel(), name.lock_path());
    std::thread::Builder::new().spawn(move || sender.send(FolderLock::named(&path).ok()))?;
    let lock = lock.recv_timeout(QUIET_WAIT).or_else(|_| {
        tracing::info!("waiting for another command on {name}");
        lock.recv_timeout(LONGEST_WAIT)
    });
    lock.ok().with_context(|| {
        format!(
            "another command on {name} has not ended within {} s, so nothing was changed",
            LONGEST_WAIT.as_secs()
        )
    })
}

fn not_running(name: &LinkName) -> anyhow::Error {
    ErrorWord::NotRunning.because(format!("{name} is not running; `lanegate up {name}` starts it"))
}

pub fn check(target: &Path) -> Result<()> {
    let file = locate(target);
    let config = Config::load_and_warn(&file)?;
    if let Ok(held) = std::env::var(HELD_VARIABLE) {
        return check_for_restart(&file, &config, serde_json::from_str(&held).context(HELD_VARIABLE)?);
    }
    output::print(|out| Writer { out, secrets: Secrets::Hidden }.config(&config)).map(drop)
}

fn check_for_restart(file: &Path, config: &Config, held: Held) -> Result<()> {
    let mut obstacles = supervisor::check_host(&LinkName::of_file(file)?, config, Some(held))?.obstacles;
    if !obstacles.is_empty() && !config.interface.hooks.is_empty() {
        obstacles.push("if a hook would cure this, use `down` and then `up`".into());
    }
    if obstacles.is_empty() { Ok(()) } else { bail!(obstacles.join("\n")) }
}

pub fn check_host(target: &Path) -> Result<ExitCode> {
    let file = locate(target);
    let (name, config) = (LinkName::of_file(&file)?, Config::load_and_warn(&file)?);
    let HostReport { obstacles, faults, advice, unchecked } = supervisor::check_host(&name, &config, None)?;
    let obstacles = [obstacles, faults].concat();
    output::print(|out| {
        if obstacles.is_empty() {
            writeln!(out, "No obstacle found.")?;
        }
        for (title, entries) in [("Obstacles", &obstacles), ("Advice", &advice), ("Not checked", &unchecked)]
        {
            if !entries.is_empty() {
                writeln!(out, "{title}:\n- {}", entries.join("\n- "))?;
            }
        }
        Ok(())
    })?;
    Ok(ExitCode::from(u8::from(!obstacles.is_empty())))
}

pub fn strip(target: &Path) -> Result<()> {
    let source = Source::read(&locate(target))?;
    let (config, now) = (source.parse_with_notes()?, wall_clock::now());
    let inactive = config.peers.iter().filter(|peer| peer.state(now) != PeerState::Enabled);
    let removals: Vec<_> = inactive.map(|peer| PeerEdit { old: Some(peer), new: None }).collect();
    let (text, removed) = Source::new(&source.path, source.edited(&removals))?.for_wg_quick();
    config.lost_restrictions(now).iter().for_each(|loss| tracing::warn!("{loss}"));
    if !removed.is_empty() {
        tracing::warn!("left out, as wg-quick has nothing like them: {}", removed.join(", "));
    }
    output::print(|out| out.write_all(&text)).map(drop)
}

pub fn reload(target: &Path) -> Result<()> {
    let name = LinkName::of_file(&locate(target))?;
    let _turn = await_turn(&name)?;
    match client::ask(&name, Task::Reload)? {
        Reply::Done(_) => Ok(()),
        Reply::NotRunning => Err(not_running(&name)),
        Reply::Unsupported => {
            bail!("{name} was not started by `lanegate up`, so it has no file; use `wg syncconf`")
        }
    }
}

pub fn drain_or_resume(target: &Path, task: Task) -> Result<()> {
    let name = LinkName::of_file(&locate(target))?;
    let _turn = await_turn(&name)?;
    match client::ask(&name, task)? {
        Reply::Done(_) => Ok(()),
        Reply::NotRunning => Err(not_running(&name)),
        Reply::Unsupported => bail!("{name} runs release 0.1.0, or has no file, so it announces nothing"),
    }
}

pub fn restart(target: &Path) -> Result<()> {
    let file = locate(target);
    let name = LinkName::of_file(&file)?;
    let program = std::env::current_exe().context("cannot find this program's file")?;
    let turn = await_turn(&name)?;
    predecessor::await_end(&name);
    match client::ask(&name, Task::Restart(program))? {
        Reply::Done(_) => Ok(()),
        Reply::NotRunning => {
            drop(turn);
            Err(crate::program::this_program().arg("up").arg(file).exec()).context("cannot start")
        }
        Reply::Unsupported => bail!("{name} was not started by `lanegate up`, or ended while it restarted"),
    }
}

pub fn upgrade(target: &Path) -> Result<()> {
    let name = LinkName::of_file(&locate(target))?;
    let program = std::env::current_exe().context("cannot find this program's file")?;
    let _turn = await_turn(&name)?;
    match client::ask(&name, Task::Upgrade(program))? {
        Reply::Done(_) => return Ok(()),
        Reply::NotRunning => return Err(not_running(&name)),
        Reply::Unsupported => predecessor::await_end(&name),
    }
    // A gateway hangs up on a request that it does not know, as it does when it is killed.
    match client::ask_within(&name, &Request::Status(None), Some(LONGEST_WAIT))? {
        Reply::Done(_) => bail!(
            "{name} runs release 0.1.0, which cannot hand over; use `lanegate restart {name}` this once, \
             or `wg-quick down` and `up` if wg-quick has started it"
        ),
        Reply::NotRunning => {
            bail!("{name} has ended during the upgrade; `lanegate up {name}` starts it again")
        }
        Reply::Unsupported => bail!("{name} does not answer as Lanegate does"),
    }
}

pub fn down(target: &Path) -> Result<()> {
    let name = LinkName::of_file(&locate(target))?;
    let _turn = await_turn(&name)?;
    predecessor::await_end(&name);
    match client::ask(&name, Task::Down)? {
        Reply::Done(_) => Ok(()),
        Reply::NotRunning => clean_up_after_crash(&name),
        Reply::Unsupported => {
            bail!("{name} does not answer as Lanegate does; if wg-quick started it, use `wg-quick down`")
        }
    }
}

fn clean_up_after_crash(name: &LinkName) -> Result<()> {
    let leftovers = undo_leftovers(name)?;
    let had_socket = std::fs::remove_file(name.socket_path()).is_ok();
    if leftovers.is_none() && !had_socket {
        bail!("{name} is not running");
    }
    tracing::warn!("{name} had crashed; what it left on the host is removed");
    let journal = leftovers.unwrap_or_default();
    let run_hooks =
        |file: &Path| Config::load(file).map(|(it, _)| Hooks::new(name, file, &it).run_after_crash());
    let outcome = journal.file.map_or(Ok(()), |file| run_hooks(file.as_ref()));
    remove_hook_rules(&journal.hook_rules);
    outcome
}
