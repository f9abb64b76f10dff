//! All that a run has measured, as it is stored in JSON.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::machine::Machine;
use crate::{aead, announce, compare, fairness, flood, forward, model, peer_commands, routes, soak, upgrade};

/// Fields may be added under the same version, and only with a default.
const VERSION: u32 = 1;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Results {
    version: u32,
    pub machine: Machine,
    pub commands: Vec<String>,
    pub aead: Vec<aead::Figures>,
    /// One table for each run, because only the rows of one run are comparable.
    pub forward: Vec<Vec<forward::Figures>>,
    pub compare: Vec<compare::Entry>,
    pub model: Option<model::Outcome>,
    #[serde(default)]
    pub flood: Vec<flood::Figures>,
    #[serde(default)]
    pub soak: Vec<soak::Outcome>,
    #[serde(default)]
    pub fairness: Vec<fairness::Figures>,
    #[serde(default)]
    pub routes: Vec<Vec<routes::Figures>>,
    #[serde(default)]
    pub upgrade: Vec<Vec<upgrade::Figures>>,
    #[serde(default)]
    pub announce: Vec<Vec<announce::Figures>>,
    #[serde(default)]
    pub audit: Vec<forward::audit::Figures>,
    #[serde(default)]
    pub peer_commands: Vec<Vec<peer_commands::Figures>>,
}

impl Results {
    pub fn new() -> Result<Self> {
        let arguments = std::env::args_os().skip(1).map(|it| format!(" {}", it.to_string_lossy()));
        let commands = vec![format!("lanegate-bench{}", arguments.collect::<String>())];
        Ok(Self { version: VERSION, machine: Machine::this()?, commands, ..Self::default() })
    }

    pub fn load(path: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let read = || {
            let text = std::fs::read_to_string(path)?;
            let Versioned { version } = serde_json::from_str(&text)?;
            ensure!(version == VERSION, "its format has version {version}, and this program reads {VERSION}");
            Ok(serde_json::from_str(&text)?)
        };
        read().with_context(|| format!("cannot read results from {}", path.display()))
    }

    /// A later comparison or model takes the place of an earlier one.
    pub fn merge(mut self, later: Self) -> Result<Self> {
        let (ours, theirs) = (self.machine.describe(), later.machine.describe());
        ensure!(ours == theirs, "a report is about one machine, and these are two:\n{ours}\n{theirs}");
        self.commands.extend(later.commands);
        self.aead.extend(later.aead);
        self.forward.extend(later.forward);
        self.flood.extend(later.flood);
        self.soak.extend(later.soak);
        self.fairness.extend(later.fairness);
        self.routes.extend(later.routes);
        self.upgrade.extend(later.upgrade);
        self.announce.extend(later.announce);
        self.audit.extend(later.audit);
        self.peer_commands.extend(later.peer_commands);
        self.model = later.model.or(self.model);
        Ok(if later.compare.is_empty() { self } else { Self { compare: later.compare, ..self } })
    }
}
