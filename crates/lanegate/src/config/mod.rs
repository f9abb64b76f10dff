//! The configuration file: the format of wg(8) and wg-quick(8), plus Lanegate's own keys. `keys.rs` declares them all.

mod blocks;
mod client;
mod consistency;
pub mod edit;
mod expiry;
mod keys;
pub mod nat_and_policy;
mod notes;
mod problem;
mod reader;
pub mod render;
mod schema;
mod strip;
mod syntax;
#[cfg(test)]
mod tests;
mod text;
pub mod values;

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use ipnet::IpNet;
use jiff::Timestamp;
use lanegate_router::{PortConfig, Role};
use zeroize::Zeroizing;

pub use self::client::Client;
pub use self::expiry::{Expiry, PeerState};
pub use self::keys::{Driver, IPsec, Interface, Nat, Peer, Port, Relay};
pub use self::notes::ENDPOINT_NOTE;
pub use self::problem::may_hold_key;
use self::render::{Secrets, Writer};
use self::schema::{Key, Property};
pub use self::values::{Endpoint, Table};
use crate::link_name::LinkName;

const MAX_FILE_BYTES: u64 = 256 << 20;
/// The smallest MTU that IPv4 allows.
pub const MIN_MTU: u16 = 68;
pub const MAX_PREFIXES: usize = 1 << 22;
pub use lanegate_wireguard::MAX_PEERS;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Config {
    pub interface: Interface,
    pub ports: Vec<Port>,
    pub peers: Vec<Peer>,
    pub ipsec: Vec<IPsec>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    PreUp,
    PostUp,
    PreDown,
    PostDown,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Hook {
    pub stage: Stage,
    /// The bytes from the file, which need not be UTF-8.
    pub command: Vec<u8>,
}

impl Interface {
    fn commands(&self, stage: Stage) -> impl Iterator<Item = &[u8]> {
        self.hooks.iter().filter(move |hook| hook.stage == stage).map(|hook| &hook.command[..])
    }
}

impl Port {
    /// `None` for an XDP port, which takes these settings from the kernel.
    pub fn router(&self) -> Option<&PortConfig> {
        if let Driver::Dpdk { router, .. } = &self.driver { Some(router) } else { None }
    }

    /// `None` for a mirrored port.
    pub fn static_router(&self) -> Option<&PortConfig> {
        self.router().filter(|_| self.host_link().is_none())
    }

    pub fn host_link(&self) -> Option<&str> {
        if let Driver::Dpdk { host_link: Some(link), .. } = &self.driver { Some(&link.name) } else { None }
    }

    /// The kernel's link whose addresses, routes and neighbours the port follows.
    pub fn mirrored_link(&self) -> Option<&str> {
        self.xdp_link().or(self.host_link())
    }

    pub fn xdp_link(&self) -> Option<&str> {
        if let Driver::Xdp { link, .. } = &self.driver { Some(link) } else { None }
    }

    pub fn role(&self) -> Option<Role> {
        match &self.driver {
            Driver::Dpdk { host_link: Some(link), .. } => link.role,
            Driver::Dpdk { router, .. } => Some(router.role),
            Driver::Xdp { role, .. } => *role,
        }
    }
}

impl Peer {
    /// The peer's name, unless it looks like a key: a pasted secret must not reach a log or a metric.
    pub fn shown_name(&self) -> Option<&str> {
        let name = self.name.as_deref().or(self.noted_name.as_deref());
        name.filter(|name| !may_hold_key(name.as_bytes()))
    }

    pub fn state(&self, now: Timestamp) -> PeerState {
        PeerState::of(self.is_disabled, self.expires, now)
    }

    pub fn label(&self) -> String {
        self.shown_name().map_or_else(|| self.public_key.to_string(), str::to_owned)
    }
}

/// The file that a command's argument means: `/etc/wireguard/NAME.conf` for a link's name, or else that path.
pub fn locate(argument: &Path) -> PathBuf {
    match argument.to_str().filter(|text| !text.ends_with(".conf")).map(str::parse::<LinkName>) {
        Some(Ok(name)) => format!("/etc/wireguard/{name}.conf").into(),
        _ => argument.to_owned(),
    }
}

/// A configuration file's text. UTF-16 and UTF-32 are converted to UTF-8; 8-bit encodings are left as they are.
pub struct Source {
    pub path: PathBuf,
    text: Zeroizing<Vec<u8>>,
}

impl Source {
    pub fn read(path: &Path) -> Result<Self> {
        Self::new(path, Self::read_bytes(path)?)
    }

    pub fn read_bytes(path: &Path) -> Result<Zeroizing<Vec<u8>>> {
        let context = || format!("cannot read {}", path.display());
        let file = File::open(path).with_context(context)?;
        let metadata = file.metadata().with_context(context)?;
        // A buffer of the exact size never reallocates, so no copy of a key is left behind in freed memory.
        let mut bytes = Zeroizing::new(Vec::new());
        if metadata.len() <= MAX_FILE_BYTES {
            bytes.reserve_exact(metadata.len() as usize + 1);
            file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes).with_context(context)?;
        }
        if metadata.len().max(bytes.len() as u64) > MAX_FILE_BYTES {
            bail!("{} is larger than the limit of {} MiB", path.display(), MAX_FILE_BYTES >> 20);
        }
        Ok(bytes)
    }

    pub fn new(path: &Path, bytes: Zeroizing<Vec<u8>>) -> Result<Self> {
        let text = text::decode(bytes).with_context(|| format!("cannot read {}", path.display()))?;
        Ok(Self { path: path.to_owned(), text })
    }

    /// The configuration and its warnings, or an error that lists every problem with its line.
    pub fn parse(&self) -> Result<(Config, Vec<String>)> {
        let (config, problems) = reader::read(&self.text);
        Ok((config, problems.into_result(&self.path)?))
    }
}

impl Config {
    /// Reads the file, and returns its warnings too.
    pub fn load(path: &Path) -> Result<(Self, Vec<String>)> {
        let source = Source::read(path)?;
        let (mut config, mut warnings) = source.parse()?;
        source.add_noted_names(&mut config);
        let is_public = |path: &Path| path.metadata().is_ok_and(|it| it.mode() & 0o007 != 0);
        let folder = std::path::absolute(path).ok().and_then(|path| Some(path.parent()?.to_owned()));
        if path.is_file() && is_public(path) && folder.is_none_or(|folder| is_public(&folder)) {
            warnings.push(format!("{0}: every user can open this file; run `chmod 600 {0}`", path.display()));
        }
        Ok((config, warnings))
    }

    pub fn load_and_warn(path: &Path) -> Result<Self> {
        let (config, warnings) = Self::load(path)?;
        warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        Ok(config)
    }

    /// The names of the keys and sections that differ in `new`, and that a reload cannot apply.
    pub fn changes_needing_restart(&self, new: &Config) -> Vec<&'static str> {
        let printed = |config: &Config, key: &Key| {
            let mut writer = Writer { out: Vec::new(), secrets: Secrets::Shown };
            Interface::print(&config.interface, &mut writer.key(key)).expect("a vector takes any write");
            Zeroizing::new(writer.out)
        };
        let keys = Interface::KEYS.iter().filter(|key| key.has(Property::NeedsRestart));
        let changed = keys.filter(|key| printed(self, key) != printed(new, key)).map(|key| key.name);
        (self.ports != new.ports).then_some("[Port]").into_iter().chain(changed).collect()
    }

    fn all_routed_ips(&self) -> impl Iterator<Item = IpNet> {
        let of_peers = self.peers.iter().flat_map(|peer| &peer.routed_ips);
        of_peers.chain(self.ipsec.iter().flat_map(|section| &section.routed_ips)).copied()
    }

    /// Every tunnel's `RoutedIPs`, each once.
    pub fn routed_prefixes(&self) -> BTreeSet<IpNet> {
        self.all_routed_ips().collect()
    }

    /// The links or ports that `NAT` names.
    pub fn nat_names(&self) -> Vec<&str> {
        match &self.interface.nat.egress {
            Some(line) if self.ports.iter().any(|port| port.name == *line) => vec![line],
            line => line.iter().flat_map(|line| line.split(',')).map(str::trim).collect(),
        }
    }

    /// The ports that `NAT` names, in its order, each with its index in `ports`.
    pub fn nat_ports(&self) -> Vec<(u16, &Port)> {
        let find = |name: &str| (0..).zip(&self.ports).find(|(_, port)| port.name == name);
        self.nat_names().into_iter().filter_map(find).collect()
    }

    /// Whether the NAT shares its addresses with the host's own connections on a bypass port.
    pub fn has_mirrored_nat(&self) -> bool {
        self.nat_ports().iter().any(|(_, port)| port.mirrored_link().is_some())
    }

    /// Whether the kernel's sockets carry tunnels, at least for what a port leaves to them.
    pub fn uses_kernel(&self) -> bool {
        self.ports.is_empty() || self.ports.iter().any(|port| port.mirrored_link().is_some())
    }

    /// Whether the tunnels carry this IP version.
    pub fn carries(&self, is_v4: bool) -> bool {
        let mut all =
            self.interface.addresses.iter().copied().chain(self.prefixes()).chain(self.all_routed_ips());
        all.any(|prefix| prefix.addr().is_ipv4() == is_v4)
    }

    /// Every tunnel's `AllowedIPs`.
    pub fn prefixes(&self) -> impl Iterator<Item = IpNet> {
        let of_peers = self.peers.iter().flat_map(|peer| &peer.allowed_ips);
        of_peers.chain(self.ipsec.iter().flat_map(|section| &section.allowed_ips)).copied()
    }

    pub fn has_only_ipsec(&self) -> bool {
        self.peers.is_empty() && !self.ipsec.is_empty()
    }
}
