//! What a [`Setup`] knows of the host, in the form in which it passes to the next supervisor in an upgrade.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::Setup;
use super::hook_changes::HookChanges;
use super::nat::NatState;
use crate::host::journal::Journal;
use crate::host::plan::Item;
use crate::host::predecessor::Process;
use crate::link_name::LinkName;

/// Every later release must read this as JSON, so the names of the fields and variants in it must stay.
#[derive(Serialize, Deserialize)]
pub struct SetupState {
    link: u32,
    is_link_moved: bool,
    /// Unlike the file, it has the items that go with the link too.
    journal: Journal,
    listings: Vec<(Item, String)>,
    hook_changes: HookChanges,
    nat: NatState,
    has_warned_of_ipv6: bool,
    is_valid_marks_read_only: bool,
}

impl Setup {
    pub fn export(&self) -> SetupState {
        SetupState {
            link: self.link,
            is_link_moved: self.is_link_moved,
            journal: Journal { items: self.items.clone(), ..self.journal.clone() },
            listings: self.listings.clone(),
            hook_changes: self.hook_changes.clone(),
            nat: self.nat.clone(),
            has_warned_of_ipv6: self.has_warned_of_ipv6,
            is_valid_marks_read_only: self.is_valid_marks_read_only,
        }
    }

    /// Changes nothing on the host.
    pub fn import(name: &LinkName, state: SetupState) -> Result<Self> {
        Ok(Self {
            is_link_moved: state.is_link_moved,
            listings: state.listings,
            hook_changes: state.hook_changes,
            nat: state.nat,
            has_warned_of_ipv6: state.has_warned_of_ipv6,
            is_valid_marks_read_only: state.is_valid_marks_read_only,
            ..Self::new(name, state.link, state.journal)?
        })
    }

    /// Writes into the journal, if there is one, whose end the next start must wait for after a crash.
    pub fn note_processes(&mut self, processes: Vec<Process>) -> Result<()> {
        self.journal.processes = processes;
        if self.items.is_empty() { Ok(()) } else { self.write_journal(&[]) }
    }
}
