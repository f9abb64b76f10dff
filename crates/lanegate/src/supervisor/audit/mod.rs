//! Feeds the audit log: when it starts and stops, and how it passes to the next supervisor in an upgrade.

mod mappings;
mod peers;

use std::collections::HashMap;
use std::time::Instant;

use anyhow::Result;
use jiff::Timestamp;
use lanegate_dataplane::messages::Change;
use lanegate_packet::tunnel::TunnelId;
use serde::{Deserialize, Serialize};

pub use self::mappings::LastChange;
use self::mappings::MappingSource;
use self::peers::{Accounting, Tracked};
use super::Supervisor;
use crate::audit::{Actor, Cause, Event, Log, LogFile};
use crate::config::Config;
use crate::wall_clock;

const PROGRAM_VERSION: &str = env!("CARGO_PKG_VERSION");

pub struct Audit {
    pub log: Log,
    peers: HashMap<TunnelId, Tracked>,
    /// The start of the hour that the next `totals` records will cover.
    hour: Timestamp,
    /// The connections have not been followed for a while, so each must be looked at.
    has_missed_events: bool,
    /// `None` without `AuditFlows`.
    mappings: Option<MappingSource>,
}

/// Every later release must read this as JSON, so the names of the fields must stay.
#[derive(Serialize, Deserialize)]
pub struct AuditState {
    hour: Timestamp,
    lost_records: u64,
    /// By tunnel. A peer that has had no traffic is left out.
    peers: Vec<(u32, Accounting)>,
}

impl Audit {
    fn new(log: Log) -> Self {
        Self {
            log,
            peers: HashMap::new(),
            hour: peers::hour_of(wall_clock::now()),
            has_missed_events: true,
            mappings: None,
        }
    }

    pub fn export(&self) -> AuditState {
        let accounts = self.peers.iter().map(|(tunnel, peer)| (tunnel.0, peer.accounting.clone()));
        let peers = accounts.filter(|(_, accounting)| *accounting != Accounting::default()).collect();
        AuditState { hour: self.hour, lost_records: self.log.lost_records(), peers }
    }
}

impl Supervisor {
    /// Runs `work` if there is an audit log, and then has its records written.
    fn with_audit<T>(&mut self, work: impl FnOnce(&mut Self, &mut Audit) -> T) -> Option<T> {
        let mut audit = self.audit.take()?;
        let result = work(self, &mut audit);
        self.audit.insert(audit).log.flush();
        Some(result)
    }

    /// Opens the file of `config`'s log, unless that is the running one. A wrong path fails here, before the log is
    /// changed.
    pub(super) fn open_audit_file(&mut self, config: &Config) -> Result<Option<LogFile>> {
        let running = self.audit.as_ref().map(|audit| &audit.log.path);
        let path = config.interface.audit_log.as_ref().filter(|path| Some(*path) != running);
        path.map(|path| self.wait_for(|| LogFile::open(path))).transpose()
    }

    /// Makes the audit log that of the loaded file. `new_file` is from [`Self::open_audit_file`].
    pub(super) fn follow_audit_settings(
        &mut self,
        new_file: Option<LogFile>,
        by: Option<&Actor>,
    ) -> Result<()> {
        if new_file.is_some() || self.config.interface.audit_log.is_none() {
            self.stop_audit(by);
        }
        if let Some(file) = new_file {
            let mut audit = Audit::new(Log::new(&self.name, file, 0));
            audit.log.start_writing()?;
            audit.log.write(wall_clock::now(), Event::Start { program_version: PROGRAM_VERSION, by });
            let loaded = self.load_audited_peers(&mut audit);
            self.audit = Some(audit);
            loaded?;
        }
        self.with_audit(Self::follow_mapping_settings).unwrap_or(Ok(()))
    }

    /// For a gateway that stops. Its tunnels go down first, so that no byte passes after the last totals.
    pub(super) fn finish_audit(&mut self) {
        if self.audit.is_some() {
            self.poll_packet_process();
            // If the packet process has ended, `close_accounts` says so.
            let _ = self.packet_process.apply(vec![Change::TunnelsUp(false)], &[]);
            self.stop_audit(None);
        }
    }

    fn stop_audit(&mut self, by: Option<&Actor>) {
        let Some(mut audit) = self.audit.take() else { return };
        self.fetch_mappings(&mut audit, false, &LastChange::default());
        self.close_accounts(&mut audit, self.tunnels.ids(), Cause::Stop);
        audit.log.write(wall_clock::now(), Event::Stop { by });
        audit.log.close();
    }

    /// For a successor that has its peers. Nothing is written until [`Self::resume_audit`].
    pub(super) fn import_audit(&mut self, state: Option<AuditState>) -> Result<()> {
        let Some((state, path)) = state.zip(self.config.interface.audit_log.as_ref()) else { return Ok(()) };
        let log = Log::new(&self.name, LogFile::at(path), state.lost_records);
        let mut audit = Audit { hour: state.hour, mappings: self.mapping_source()?, ..Audit::new(log) };
        audit.peers = self.track_all_peers();
        for (tunnel, accounting) in state.peers {
            audit.peers.entry(TunnelId(tunnel)).and_modify(|peer| peer.accounting = accounting);
        }
        audit.log.write(wall_clock::now(), Event::Upgrade { program_version: PROGRAM_VERSION });
        self.audit = Some(audit);
        Ok(())
    }

    /// For a successor, once its predecessor has written its last record.
    pub(super) fn resume_audit(&mut self) -> Result<()> {
        self.with_audit(|_, audit| audit.log.start_writing()).unwrap_or(Ok(()))
    }

    /// Does what is due, and returns when to be called again.
    pub(super) fn audit_mappings_if_due(&mut self) -> Option<Instant> {
        let due = self.audit.as_ref()?.mappings.as_ref()?.next_fetch;
        if self.upgrade_part == Some(super::upgrade::Part::Successor) {
            return None;
        }
        if due <= Instant::now() {
            self.audit_mappings(&LastChange::default());
        }
        Some(self.audit.as_ref()?.mappings.as_ref()?.next_fetch)
    }
}
