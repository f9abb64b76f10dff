//! The commands other than `up`.

pub mod capture;
pub mod init;
pub mod manuals;
pub mod output;
pub mod peer;
pub mod status;

use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use lanegate_wireguard::SecretKey;
use zeroize::Zeroizing;

use crate::config::render::{Secrets, Writer};
use crate::config::{Config, Source, locate};
use crate::control::Task;
use crate::control::client::{self, Reply};
use crate::host::hooks::Hooks;
use crate::host::{predecessor, remove_hook_rules, undo_leftovers};
use crate::link_name::LinkName;
use crate::supervisor::{self, HostReport};

fn random_key() -> Result<SecretKey> {
    let mut bytes = Zeroizing::new([0; 32]);
    getrandom::fill(bytes.as_mut_slice())?;
    Ok(SecretKey::new(&bytes))
}

pub fn check(target: &Path) -> Result<()> {
    let (config, warnings) = Config::load(&locate(target))?;
    warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    output::print(|out| Writer { out, secrets: Secrets::Hidden }.config(&config)).map(drop)
}

pub fn check_host(target: &Path) -> Result<ExitCode> {
    let file = locate(target);
    let (name, (config, warnings)) = (LinkName::of_file(&file)?, Config::load(&file)?);
    warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    let HostReport { obstacles, advice, unchecked } = supervisor::check_host(&name, &config)?;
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
    source.parse()?;
    let (text, removed) = source.for_wg_quick();
    if !removed.is_empty() {
        tracing::warn!("left out, as wg-quick has nothing like them: {}", removed.join(", "));
    }
    output::print(|out| out.write_all(&text)).map(drop)
}

pub fn reload(target: &Path) -> Result<()> {
    let name = LinkName::of_file(&locate(target))?;
    match client::ask(&name, Task::Reload)? {
        Reply::Done(_) => Ok(()),
        Reply::NotRunning => bail!("{name} is not running; `lanegate up {name}` starts it"),
        Reply::Unsupported => {
            bail!("{name} was not started by `lanegate up`, so it has no file; use `wg syncconf`")
        }
    }
}

pub fn restart(target: &Path) -> Result<()> {
    let file = locate(target);
    let name = LinkName::of_file(&file)?;
    let program = std::env::current_exe().context("cannot find this program's file")?;
    predecessor::await_end(&name);
    match client::ask(&name, Task::Restart(program))? {
        Reply::Done(_) => Ok(()),
        Reply::NotRunning => {
            Err(crate::program::this_program().arg("up").arg(file).exec()).context("cannot start")
        }
        Reply::Unsupported => bail!("{name} was not started by `lanegate up`, or ended while it restarted"),
    }
}

pub fn down(target: &Path) -> Result<()> {
    let name = LinkName::of_file(&locate(target))?;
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
