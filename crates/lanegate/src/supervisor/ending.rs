//! The ways in which a gateway with a file stops: `down`, a restart, and a failure.

use std::path::Path;
use std::sync::atomic::Ordering;

use anyhow::{Result, bail};
use rustix::io::Errno;

use super::managed::Managed;
use crate::config::{Config, Peer, Stage};
use crate::host::hooks::Hooks;
use crate::host::undo_leftovers;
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
        // The other program may know keys that we do not.
        let new = Config::load(&self.file).ok().map(|(config, _)| config);
        new.iter().try_for_each(|new| self.check_no_lookup_is_fenced_in(new))?;
        self.hooks().run(Stage::PreDown, Some(notes))?;
        // `SaveConfig` must not undo the edit for whose sake someone restarts.
        if self.config.interface.save_config && new.as_ref() != Some(&self.config) {
            notes.push(format!(
                "lanegate: warning: {} was edited, so SaveConfig leaves it as it is",
                self.file.display()
            ));
            return Ok(());
        }
        self.save()
    }

    /// While a default route is refused, so are lookups. The names that we know have saved endpoints.
    fn check_no_lookup_is_fenced_in(&self, new: &Config) -> Result<()> {
        let known = &self.supervisor.gateway.lock().roles.endpoints;
        let is_new_name = |peer: &&Peer| {
            peer.endpoint
                .as_ref()
                .is_some_and(|it| it.literal().is_none() && known.get(&peer.public_key) != Some(it))
        };
        match new.peers.iter().find(is_new_name).filter(|_| self.setup.mark().is_some()) {
            Some(peer) => bail!(
                "the new Endpoint of {} cannot be looked up while the default route is in the tunnel and that is down; \
                 run `lanegate reload` first, or `down` and `up`",
                peer.label()
            ),
            None => Ok(()),
        }
    }

    /// Returns only if it fails, or if a signal to stop has come meanwhile.
    pub(super) fn finish_restart(
        mut self,
        program: &Path,
        client: Answer,
        mut notes: Vec<String>,
    ) -> Result<()> {
        tracing::info!("restarting as {}", program.display());
        self.stop();
        self.setup.ran_down_hooks = true;
        self.setup.undo_all_but_fences();
        let (name, file, must_stop) =
            (self.name.clone(), self.file.clone(), self.supervisor.must_stop.clone());
        // It is too late to stay up, and the peers need us more than the hook does.
        if let Err(error) = self.run_post_down(Some(&mut notes)) {
            notes.push(format!("lanegate: warning: {error:#}"));
        }
        client.send_notes(&notes);
        if must_stop.load(Ordering::SeqCst) {
            client.send(&[], Err((Errno::INTR, format!("{name} was told to stop while it restarted"))));
            return undo_leftovers(&name).map(drop);
        }
        let error = process::become_successor(program, &name, &file, &client);
        client.send(&[], Err((Errno::IO, format!("{error:#}; {REFUSED}"))));
        Err(error)
    }
}
