//! The file's PreUp, PostUp, PreDown and PostDown commands.

use std::ffi::OsString;
use std::io::{Read, Seek};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use rustix::fs::{MemfdFlags, memfd_create};

use super::tool;
use crate::config::{Config, Hook, Stage};
use crate::link_name::LinkName;
use crate::program::without_our_variables;

/// The shell script that runs a hook. It takes the command from the environment, so that `ps` shows no key in it.
const LAUNCHER: &str = r#"hook=$LANEGATE_HOOK; unset LANEGATE_HOOK; eval "$hook""#;
const MAX_CAPTURED_BYTES: u64 = 8 << 10;

pub struct Hooks {
    link: LinkName,
    file: PathBuf,
    all: Vec<Hook>,
}

/// Whether this process was started by one of the gateway's hooks. Every release gives them these variables.
pub fn is_in_hook_of(link: &LinkName) -> bool {
    std::env::var_os("CONFIG_FILE").is_some()
        && std::env::var("INTERFACE").is_ok_and(|it| it == link.as_str())
}

impl Hooks {
    pub fn new(link: &LinkName, file: &Path, config: &Config) -> Self {
        Self { link: link.clone(), file: file.into(), all: config.interface.hooks.clone() }
    }

    /// The stage's hooks, each with its number.
    pub fn of(&self, stage: Stage) -> impl Iterator<Item = (usize, &Hook)> {
        (1..).zip(self.all.iter().filter(move |hook| hook.stage == stage))
    }

    /// Runs a stage's hooks until one fails. With `captured`, what they print goes there instead of to our own output.
    pub fn run(&self, stage: Stage, mut captured: Option<&mut Vec<String>>) -> Result<()> {
        self.of(stage).try_for_each(|hook| self.run_numbered(hook, captured.as_deref_mut()))
    }

    pub fn run_numbered(
        &self,
        (number, hook): (usize, &Hook),
        captured: Option<&mut Vec<String>>,
    ) -> Result<()> {
        let context = || format!("{:?} command {number} of {} failed", hook.stage, self.file.display());
        self.run_one(hook, captured).with_context(context)
    }

    /// Runs the down hooks that a crash has skipped. Any may fail as the link is gone, so none stops the others.
    pub fn run_after_crash(&self) {
        for stage in [Stage::PreDown, Stage::PostDown] {
            for (number, hook) in self.of(stage) {
                if let Err(error) = self.run_one(hook, None) {
                    tracing::warn!("after the crash, {stage:?} command {number} failed: {error:#}");
                }
            }
        }
    }

    fn run_one(&self, hook: &Hook, captured: Option<&mut Vec<String>>) -> Result<()> {
        let (shell, options) = tool::find("bash")
            .map_or(("/bin/sh".into(), &["-e"][..]), |bash| (bash, &["-e", "-o", "pipefail"]));
        let mut command = Command::new(shell);
        without_our_variables(&mut command).args(options).args(["-c", LAUNCHER]);
        command.env("LANEGATE_HOOK", self.substitute(&hook.command)).env("LC_ALL", "C");
        command.env("INTERFACE", self.link.as_str()).env("CONFIG_FILE", &self.file);
        let status = match captured {
            None => command.status()?,
            Some(notes) => {
                // Unlike a pipe, a file does not keep us waiting for a daemon that the hook starts.
                let mut output = std::fs::File::from(memfd_create("hook", MemfdFlags::CLOEXEC)?);
                command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output.try_clone()?);
                let status = command.status()?;
                let mut bytes = Vec::new();
                output.rewind().and_then(|()| output.take(MAX_CAPTURED_BYTES).read_to_end(&mut bytes))?;
                notes.push(String::from_utf8_lossy(&bytes).into_owned());
                status
            }
        };
        ensure!(status.success(), "it ended with {status}");
        Ok(())
    }

    fn substitute(&self, mut command: &[u8]) -> OsString {
        let mut text = Vec::new();
        while let [first, rest @ ..] = command {
            let (part, rest) = command
                .strip_prefix(b"%i")
                .map_or((std::slice::from_ref(first), rest), |rest| (self.link.as_str().as_bytes(), rest));
            text.extend_from_slice(part);
            command = rest;
        }
        OsString::from_vec(text)
    }
}
