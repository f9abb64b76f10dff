//! The supervisor's state, which is an upgrade's first message.
//!
//! Every later release must read it as JSON, so the names of the fields must stay, also in the types that it borrows. A
//! new field needs a default. A stored sample of each version is a test.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use lanegate_engine::{Architecture, ThreadPlan};
use lanegate_handover::{FormatError, VERSION};
use lanegate_packet::ethernet::Mac;
use lanegate_ports::xdp::{Layout, LinkSpec};
use lanegate_router::Role;
use serde::{Deserialize, Serialize};

use crate::config::{Config, Source};
use crate::host::SetupState;
use crate::host::link::LinkState;
use crate::supervisor::audit::AuditState;
use crate::wireguard::handover::ModelState;

#[derive(Serialize, Deserialize)]
pub struct State {
    pub(super) version: u32,
    pub(super) program_version: String,
    pub(super) name: String,
    /// Empty for a bare link.
    #[serde(with = "hex")]
    pub(super) file: Vec<u8>,
    /// The file as it was last loaded, in canonical form. The one on the disk may have been edited since.
    #[serde(with = "hex")]
    pub(super) config: Vec<u8>,
    /// The names that comments in the file give peers, by the peers' positions in `config`.
    pub(super) noted_names: Vec<(usize, String)>,
    pub wireguard: ModelState,
    #[serde(default)]
    pub ipsec: crate::ipsec::model::ModelState,
    pub(super) is_up: bool,
    pub(super) automatic_mark: Option<u32>,
    pub(super) nat_addresses_to_add: Vec<IpAddr>,
    pub(super) failover_addresses: Option<Vec<IpAddr>>,
    pub(super) is_drained: bool,
    #[serde(default)]
    pub(super) audit: Option<AuditState>,
    pub(super) original_resolv_conf: Option<String>,
    pub(super) setup: SetupState,
    pub(super) threads: Threads,
    pub(super) link: Link,
    pub(super) underlay: Underlay,
    pub(super) xdp: Option<Xdp>,
    pub(super) host_links: Vec<HostLink>,
    pub(super) listeners: Listeners,
    /// The connection of the command that has asked for the upgrade.
    pub(super) client: Descriptor,
    pub(super) standard_input: Descriptor,
    /// The supervisor's end of the socket to the shim. A gateway in the background has none.
    pub(super) shim: Option<Descriptor>,
}

/// They stay as they are, because the TUN device's queues and the sockets were opened for them.
#[derive(Clone, Serialize, Deserialize)]
pub struct Threads {
    pub architecture: Architecture,
    pub count: usize,
    pub cpu_sets: Vec<Vec<usize>>,
    pub numa_node: Option<usize>,
}

#[derive(Serialize, Deserialize)]
pub struct Link {
    pub queues: Vec<Descriptor>,
    pub is_inherited: bool,
    pub state: LinkState,
}

#[derive(Serialize, Deserialize)]
pub struct Underlay {
    pub port: u16,
    pub mark: u32,
    /// The sets of UDP sockets. `None` while the link is down.
    pub udp: Option<Vec<Vec<Descriptor>>>,
    pub tcp_listeners: Vec<Descriptor>,
}

#[derive(Serialize, Deserialize)]
pub struct Xdp {
    pub ports: Vec<XdpPort>,
    /// The BPF links.
    pub attachments: Vec<Descriptor>,
    /// The UMEM's file, and then each port's AF_XDP sockets.
    pub sockets: Vec<Descriptor>,
}

#[derive(Serialize, Deserialize)]
pub struct XdpPort {
    pub link: LinkSpec,
    pub mac: Mac,
    pub fixed_role: Option<Role>,
    pub layout: Layout,
}

#[derive(Serialize, Deserialize)]
pub struct HostLink {
    pub name: String,
    pub tap: Descriptor,
    pub fixed_role: Option<Role>,
}

#[derive(Serialize, Deserialize)]
pub struct Listeners {
    pub control: Descriptor,
    /// The inode that the control socket's file had when the socket was made.
    pub control_inode: Option<u64>,
    pub metrics: Option<(SocketAddr, Descriptor)>,
}

/// A position among the descriptors of the message.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Descriptor(usize);

#[derive(Default)]
pub struct Outgoing<'a>(pub Vec<BorrowedFd<'a>>);

impl<'a> Outgoing<'a> {
    pub fn add(&mut self, descriptor: BorrowedFd<'a>) -> Descriptor {
        self.0.push(descriptor);
        Descriptor(self.0.len() - 1)
    }

    pub fn add_all(&mut self, descriptors: impl IntoIterator<Item = BorrowedFd<'a>>) -> Vec<Descriptor> {
        descriptors.into_iter().map(|descriptor| self.add(descriptor)).collect()
    }
}

pub struct Incoming(Vec<Option<OwnedFd>>);

impl Incoming {
    pub fn new(descriptors: Vec<OwnedFd>) -> Self {
        Self(descriptors.into_iter().map(Some).collect())
    }

    pub fn take(&mut self, Descriptor(position): Descriptor) -> Result<OwnedFd> {
        self.0.get_mut(position).and_then(Option::take).context("the state lacks a descriptor")
    }

    pub fn take_all(&mut self, descriptors: &[Descriptor]) -> Result<Vec<OwnedFd>> {
        descriptors.iter().map(|descriptor| self.take(*descriptor)).collect()
    }
}

impl Threads {
    pub fn plan(&self) -> ThreadPlan {
        ThreadPlan::new(self.architecture, self.count)
    }
}

impl State {
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Head {
            version: u32,
        }
        // The message of a JSON error may quote the text, which has keys.
        let damaged =
            |error: serde_json::Error| anyhow::anyhow!("the state is damaged at byte {}", error.column());
        match serde_json::from_slice(bytes).map_err(damaged)? {
            Head { version: VERSION } => serde_json::from_slice(bytes).map_err(damaged),
            Head { version } => Err(FormatError::Version(version).into()),
        }
    }

    pub(super) fn file(&self) -> PathBuf {
        std::ffi::OsStr::from_bytes(&self.file).into()
    }

    pub fn config(&self) -> Result<Config> {
        let source = Source::new("the running configuration".as_ref(), self.config.clone().into())?;
        let (mut config, _) = source.parse()?;
        for (position, name) in &self.noted_names {
            let peer = config.peers.get_mut(*position).context("the state names a peer that it lacks")?;
            peer.noted_name = Some(name.as_str().into());
        }
        Ok(config)
    }
}
