//! The ways in which a gateway stops: `down`, a restart and a failure, and what it saves first.

use std::path::Path;
use std::sync::atomic::Ordering;
use std::time::Instant;

use anyhow::{Result, bail};
use ipnet::IpNet;
use lanegate_packet::Address;
use rustix::io::Errno;
use zeroize::Zeroizing;

use super::Supervisor;
use super::reconcile::{Desired, RunState};
use crate::config::render::{Secrets, Writer};
use crate::config::{Config, Source, Stage};
use crate::control::Responder;
use crate::folder_lock::FolderLock;
use crate::host::hooks::Hooks;
use crate::host::plan::Item;
use crate::host::{remove_hook_rules, undo_leftovers};
use crate::replace_file::replace_file;
use crate::wireguard::file::with_running_state;
use crate::wireguard::saved_state::WriteOutcome;
use crate::{daemon, logging, program};

pub const REFUSED: &str = "traffic for the tunnel is refused until `up` or `down` runs";

impl Supervisor {
    /// Ends the packet process and deletes the link. The host keeps the items in `kept`, or with `None` all of ours.
    pub(super) fn stop(&mut self, kept: Option<Vec<Item>>) -> Result<()> {
        self.repair.is_active = false;
        if let Some(write) = self.prepare_saved_state() {
            // No periodic write of the saved state may start during this last one.
            self.is_up = false;
            self.wait_for(|| Ok(write()))?;
        }
        self.finish_audit();
        // A program that we run to clean up, such as resolvconf, may itself ask this gateway, and must not wait for us.
        let _signals = self.inbox.close();
        // A bare link has put nothing on the host, and any journal of its name is another gateway's.
        let host_items = kept.filter(|_| !self.is_bare());
        self.reconcile(Desired { host_items, run_state: Some(RunState::Stopped), ..Desired::default() })
    }

    /// Stops and undoes `up`, without running the down hooks.
    pub(super) fn stop_and_clean_up(&mut self) -> Result<()> {
        remove_hook_rules(&self.setup.journal.hook_rules);
        self.stop(Some(Vec::new()))
    }

    /// Stops after a fatal error. As after a crash, our items stay on the host, so the tunnel's traffic cannot leak.
    pub(super) fn fail(&mut self, cause: &str) -> Result<()> {
        self.stop(None)?;
        if self.is_bare() { bail!("{cause}") } else { bail!("{cause}; {REFUSED}") }
    }

    pub(super) fn refuse_to_stop(&mut self, client: Responder, error: &anyhow::Error) {
        (self.repair.is_active, self.is_stopping) = (self.is_up, false);
        client.refuse(Errno::IO, &format!("{error:#}; {} stays up", self.name));
    }

    /// With `output`, what the hooks print goes there instead of to our own output.
    pub(super) fn run_pre_down(&mut self, output: Option<&mut Vec<String>>) -> Result<()> {
        self.repair.is_active = false;
        let hooks = Hooks::new(&self.name, &self.file, &self.config);
        let outcome = self.wait_for(|| hooks.run(Stage::PreDown, output));
        self.is_stopping = true;
        outcome
    }

    pub(super) fn prepare_down(&mut self, notes: &mut Vec<String>) -> Result<()> {
        self.run_pre_down(Some(notes)).and_then(|()| self.save_config())
    }

    pub(super) fn finish_down(mut self, client: Option<Responder>) -> Result<()> {
        self.stop(Some(Vec::new()))?;
        let Some(mut client) = client else { return self.run_post_down(None) };
        let outcome = self.run_post_down(Some(&mut client.notes));
        client.report(Errno::IO, outcome)
    }

    /// Removes the control socket before it runs the hooks, as `wg` in a hook would wait for an answer for ever.
    fn run_post_down(self, output: Option<&mut Vec<String>>) -> Result<()> {
        let hooks = Hooks::new(&self.name, &self.file, &self.config);
        let hook_rules = self.setup.journal.hook_rules.clone();
        drop(self);
        // A PostDown hook may remove these rules itself, and would fail if they were gone.
        let outcome = hooks.run(Stage::PostDown, output);
        remove_hook_rules(&hook_rules);
        outcome
    }

    pub(super) fn prepare_restart(&mut self, program: &Path, notes: &mut Vec<String>) -> Result<()> {
        let (file, held) = (self.file.clone(), serde_json::to_string(&self.held()?)?);
        // The new program may know configuration keys that we do not, so a file that only we reject is no error.
        let new =
            self.wait_for(|| program::check_with(program, &file, &held).map(|()| Config::load(&file).ok()))?;
        let new = new.map(|(config, _)| config);
        self.run_pre_down(Some(notes))?;
        // `SaveConfig` must not overwrite the edit that the restart is meant to apply.
        if self.config.interface.save_config && new.as_ref() == Some(&self.config) {
            return self.save_config();
        }
        let edited = format!("{} was edited, so SaveConfig leaves it as it is", file.display());
        let warnings = self.config.interface.save_config.then_some(edited).into_iter();
        let dropped = self.dropped_peers_warning(new.as_ref().unwrap_or(&self.config));
        notes.extend(warnings.chain(dropped).map(|warning| format!("lanegate: warning: {warning}")));
        Ok(())
    }

    /// Returns only if the restart fails, or if a signal to stop has come meanwhile.
    pub(super) fn finish_restart(mut self, program: &Path, mut client: Responder) -> Result<()> {
        tracing::info!("restarting as {}", program.display());
        self.setup.journal.ran_down_hooks = true;
        let kept = self.setup.fail_closed_items().into_iter().chain(self.setup.kernel_nat().cloned());
        self.stop(Some(kept.collect()))?;
        self.setup.suspend_nat();
        let (name, file, must_stop) = (self.name.clone(), self.file.clone(), self.inbox.must_stop.clone());
        // It is too late to stay up, so a PostDown hook that fails does not keep the gateway from starting again.
        if let Err(error) = self.run_post_down(Some(&mut client.notes)) {
            client.notes.push(format!("lanegate: warning: {error:#}"));
        }
        // A slow reader can hold these up, and a signal that comes after the check below is lost.
        client.flush_notes();
        logging::flush();
        if must_stop.load(Ordering::SeqCst) {
            client.refuse(Errno::INTR, &format!("{name} was told to stop while it restarted"));
            return undo_leftovers(&name).map(drop);
        }
        let error = daemon::restart_as(program, &name, &file, &client);
        client.refuse(Errno::IO, &format!("{error:#}; {REFUSED}"));
        Err(error)
    }

    /// Returns a closure that writes the saved state. `None` on a standby, whose file may be a copy of the active
    /// gateway's, and also if the gateway is not up or the packet process does not answer.
    pub(super) fn prepare_saved_state(&mut self) -> Option<impl FnOnce() -> WriteOutcome + use<>> {
        let started = Instant::now();
        let tunnels = (self.is_up && !self.is_standby()).then(|| self.tunnels.ids())?;
        let statuses = self.packet_process.statuses(tunnels).ok()?;
        Some(self.saved_state.prepare_write(&statuses, &self.wireguard, started))
    }

    /// With `SaveConfig`, the running state replaces the file. Names, Lanegate's own keys and notes, and search domains
    /// are kept. Comments are lost, as with wg-quick.
    pub(super) fn save_config(&mut self) -> Result<()> {
        if !self.config.interface.save_config {
            return Ok(());
        }
        let (file, snapshot, link) = (self.file.clone(), self.snapshot()?, self.link.index()?);
        let mut config = with_running_state(&self.config, snapshot);
        let interface = &mut config.interface;
        // The kernel gives a link an IPv6 link-local address by itself.
        let is_automatic = |it: &IpNet| it.addr().is_ipv6() && Address::from(it.addr()).is_link_local();
        let is_ours = |address: &IpNet| !is_automatic(address) || interface.addresses.contains(address);
        let on_link = self.setup.netlink.addresses()?.into_iter().filter(|(index, _)| *index == link);
        interface.addresses = on_link.map(|(_, address)| address).filter(is_ours).collect();
        interface.mtu = interface.mtu.and(self.link.state()?.and_then(|state| u16::try_from(state.mtu).ok()));
        if self.automatic_mark == Some(interface.fwmark) {
            interface.fwmark = 0;
        }
        self.wait_for(|| {
            let mut text = Zeroizing::new(Vec::new());
            Writer { out: &mut *text, secrets: Secrets::Shown }.config(&config)?;
            let _lock = FolderLock::around(&file)?;
            if let Ok(old) = Source::read(&file) {
                text = Source::new(&file, text)?.with_notes_of(&old);
            }
            replace_file(&file, &text)
        })
    }
}
