//! The ways in which a gateway with a file stops: `down`, a restart, and a failure.

use std::path::Path;

use anyhow::{Result, bail};
use rustix::io::Errno;

use super::managed::Managed;
use crate::config::{Config, Stage};
use crate::host::hooks::Hooks;
use crate::process;
use crate::uapi::Answer;

pub const REFUSED: &str = "traffic for the tunnel is refused until `up` or `down` runs";

impl Managed {
    pub(super) fn fail(&self, cause: &str) -> Result<()> {
        self.stop();
        bail!("{cause}; {REFUSED}")
    }

    /// Leaves the host as it is.
    pub(super) fn stop(&self) {
        self.state.save(&self.supervisor.gateway);
        self.supervisor.stop();
    }

    pub(super) fn dismantle(&mut self) {
        self.stop();
        self.setup.undo();
    }

    pub(super) fn prepare_down(&mut self, notes: &mut Vec<String>) -> Result<()> {
        self.hooks().run(Stage::PreDown, Some(notes)).and_then(|()| self.save())
    }

    pub(super) fn finish_down(mut self, client: Option<(Answer, Vec<String>)>) -> Result<()> {
        self.dismantle();
        let Some((answer, mut notes)) = client else { return self.run_post_down(None) };
        let outcome = self.run_post_down(Some(&mut notes));
        answer.send(&notes, outcome.as_ref().map_err(|error| (Errno::IO, format!("{error:#}"))).copied());
        outcome
    }

    /// The control socket goes first.
    fn run_post_down(self, notes: Option<&mut Vec<String>>) -> Result<()> {
        let Self { name, file, config, supervisor, .. } = self;
        drop(supervisor);
        Hooks { link: &name, file: &file, all: &config.interface.hooks }.run(Stage::PostDown, notes)
    }

    pub(super) fn prepare_restart(&mut self, program: &Path, notes: &mut Vec<String>) -> Result<()> {
        process::check_with(program, &self.file)?;
        self.hooks().run(Stage::PreDown, Some(notes))?;
        // `SaveConfig` must not undo the edit for whose sake someone restarts.
        if self.config.interface.save_config
            && Config::load(&self.file).is_ok_and(|(config, _)| config != self.config)
        {
            notes.push(format!(
                "lanegate: warning: {} was edited, so SaveConfig leaves it as it is",
                self.file.display()
            ));
            return Ok(());
        }
        self.save()
    }

    /// Returns only if it fails.
    pub(super) fn finish_restart(
        mut self,
        program: &Path,
        client: Answer,
        mut notes: Vec<String>,
    ) -> Result<()> {
        tracing::info!("restarting as {}", program.display());
        self.stop();
        self.setup.undo_all_but_fences();
        let (name, file) = (self.name.clone(), self.file.clone());
        // It is too late to stay up, and the peers need us more than the hook does.
        if let Err(error) = self.run_post_down(Some(&mut notes)) {
            notes.push(format!("lanegate: warning: {error:#}"));
        }
        client.send_notes(&notes);
        let error = process::become_successor(program, &name, &file, &client);
        client.send(&[], Err((Errno::IO, format!("{error:#}; {REFUSED}"))));
        Err(error)
    }
}
