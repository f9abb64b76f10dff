//! The configuration file: every wg(8) and wg-quick file, and Lanegate's own keys on top.

mod consistency;
pub mod edit;
mod keys;
mod problem;
mod reader;
pub mod render;
pub mod role_values;
mod syntax;
#[cfg(test)]
mod tests;
mod text;
pub mod values;

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use ipnet::IpNet;
use lanegate_engine::Architecture;
use lanegate_ports::dpdk_device::DpdkDevice;
use lanegate_router::{Forward, Policy, PortConfig, Role};
use lanegate_wireguard::{PublicKey, SecretKey};
use zeroize::Zeroizing;

pub use self::reader::MIN_MTU;
pub use self::values::Endpoint;
use crate::link_name::LinkName;

const MAX_FILE_BYTES: u64 = 256 << 20;
pub const MAX_PREFIXES: usize = 1 << 22;
pub use lanegate_wireguard::MAX_PEERS;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Config {
    pub interface: Interface,
    pub ports: Vec<Port>,
    pub peers: Vec<Peer>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Interface {
    pub private_key: SecretKey,
    /// 0 picks one.
    pub listen_port: u16,
    pub fwmark: u32,
    pub addresses: Vec<IpNet>,
    pub dns_servers: Vec<IpAddr>,
    pub dns_domains: Vec<String>,
    pub mtu: Option<u16>,
    pub table: Table,
    pub hooks: Vec<Hook>,
    pub save_config: bool,
    pub cpus: BTreeSet<usize>,
    pub threads: Option<usize>,
    /// `None` means `auto`.
    pub architecture: Option<Architecture>,
    pub bypasses_firewall: bool,
    pub eal: Vec<String>,
    pub relays: bool,
    pub nat: Nat,
    /// For each peer, where it lacks a key of its own.
    pub policy: Policy,
    pub listen_tcp: Option<u16>,
    pub metrics: Option<SocketAddr>,
    /// If there are any, the gateway is a standby while the host has none of them.
    pub failover_addresses: BTreeSet<IpAddr>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Nat {
    /// A port's name or, without ports, a link of the host. `None` means no NAT.
    pub exit: Option<String>,
    pub addresses: Vec<IpNet>,
    pub ports: Option<RangeInclusive<u16>>,
    pub forwards: Vec<Forward>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Table {
    #[default]
    Auto,
    Off,
    Id(u32),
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
    /// As in the file, whatever its encoding.
    pub command: Vec<u8>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Port {
    pub name: String,
    pub driver: Driver,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Driver {
    Dpdk {
        device: DpdkDevice,
        queues: Option<u16>,
        router: PortConfig,
    },
    /// All else about it is as the kernel has it.
    Xdp {
        link: String,
        role: Option<Role>,
    },
}

impl Port {
    /// `None` for a port that follows the kernel.
    pub fn router(&self) -> Option<&PortConfig> {
        if let Driver::Dpdk { router, .. } = &self.driver { Some(router) } else { None }
    }

    pub fn kernel_link(&self) -> Option<&str> {
        if let Driver::Xdp { link, .. } = &self.driver { Some(link) } else { None }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Peer {
    pub public_key: PublicKey,
    pub name: Option<Box<str>>,
    /// From a comment, in a file that wg-quick can still read.
    pub noted_name: Option<Box<str>>,
    pub preshared_key: SecretKey,
    /// Without host bits. No other peer has any of them.
    pub allowed_ips: Vec<IpNet>,
    pub endpoint: Option<Endpoint>,
    pub persistent_keepalive: u16,
    pub policy: Option<Box<Policy>>,
}

impl Peer {
    pub fn new(public_key: PublicKey) -> Self {
        let (preshared_key, allowed_ips) = Default::default();
        Self {
            public_key,
            name: None,
            noted_name: None,
            preshared_key,
            allowed_ips,
            endpoint: None,
            persistent_keepalive: 0,
            policy: None,
        }
    }

    /// A key that was pasted into the wrong line must not reach a log or a metric.
    pub fn shown_name(&self) -> Option<&str> {
        self.name
            .as_deref()
            .or(self.noted_name.as_deref())
            .filter(|name| !problem::may_hold_key(name.as_bytes()))
    }

    pub fn label(&self) -> String {
        self.shown_name().map_or_else(|| self.public_key.to_string(), str::to_owned)
    }
}

/// NAME means the file of that name in wg-quick's folder; anything else is a path.
pub fn locate(argument: &Path) -> PathBuf {
    match argument.to_str().filter(|text| !text.ends_with(".conf")).map(str::parse::<LinkName>) {
        Some(Ok(name)) => format!("/etc/wireguard/{name}.conf").into(),
        _ => argument.to_owned(),
    }
}

/// A file's text, in UTF-8 unless it was in an 8-bit encoding.
pub struct Source {
    pub path: PathBuf,
    text: Zeroizing<Vec<u8>>,
}

impl Source {
    pub fn read(path: &Path) -> Result<Self> {
        let context = || format!("cannot read {}", path.display());
        let file = File::open(path).with_context(context)?;
        let metadata = file.metadata().with_context(context)?;
        // With the exact capacity, no copy of a key is left behind in freed memory.
        let mut bytes = Zeroizing::new(Vec::new());
        if metadata.len() <= MAX_FILE_BYTES {
            bytes.reserve_exact(metadata.len() as usize + 1);
            file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes).with_context(context)?;
        }
        if metadata.len().max(bytes.len() as u64) > MAX_FILE_BYTES {
            bail!("{} is larger than the limit of {} MiB", path.display(), MAX_FILE_BYTES >> 20);
        }
        Self::new(path, bytes)
    }

    pub fn new(path: &Path, bytes: Zeroizing<Vec<u8>>) -> Result<Self> {
        let text = text::decode(bytes).with_context(|| format!("cannot read {}", path.display()))?;
        Ok(Self { path: path.to_owned(), text })
    }

    /// The configuration and its warnings, or an error that lists every problem with its line.
    pub fn parse(&self) -> Result<(Config, Vec<String>)> {
        let (config, problems) = reader::read(&self.text);
        let (has_errors, lines) = (problems.has_errors(), problems.describe(&self.path));
        if has_errors {
            bail!("{} is not usable:\n{}", self.path.display(), lines.join("\n"));
        }
        Ok((config, lines))
    }
}

impl Config {
    /// Reads the file, and returns its warnings too.
    pub fn load(path: &Path) -> Result<(Self, Vec<String>)> {
        let source = Source::read(path)?;
        let ((mut config, mut warnings), names) = (source.parse()?, source.noted_names());
        for peer in &mut config.peers {
            peer.noted_name =
                names.get(&peer.public_key).and_then(|name| values::name(name).ok()).map(Into::into);
        }
        let is_open = |path: &Path| path.metadata().is_ok_and(|it| it.mode() & 0o007 != 0);
        let folder = std::path::absolute(path).ok().and_then(|path| Some(path.parent()?.to_owned()));
        if path.is_file() && is_open(path) && folder.is_none_or(|folder| is_open(&folder)) {
            warnings.push(format!("{0}: every user can open this file; run `chmod 600 {0}`", path.display()));
        }
        Ok((config, warnings))
    }

    /// The names of the keys and sections that differ in `new`, and that a reload cannot apply.
    #[allow(dead_code)]
    pub fn changes_needing_restart(&self, new: &Config) -> Vec<&'static str> {
        let (old_interface, new_interface) = (&self.interface, &new.interface);
        let differences = [
            ("[Port]", self.ports != new.ports),
            ("CPUs", old_interface.cpus != new_interface.cpus),
            ("Threads", old_interface.threads != new_interface.threads),
            ("Architecture", old_interface.architecture != new_interface.architecture),
            ("FailoverAddress", old_interface.failover_addresses != new_interface.failover_addresses),
            ("EAL", old_interface.eal != new_interface.eal),
        ];
        differences.into_iter().filter_map(|(name, differs)| differs.then_some(name)).collect()
    }

    /// The port by which NAT leaves, and its position.
    pub fn nat_port(&self) -> Option<(usize, &Port)> {
        self.ports.iter().enumerate().find(|(_, port)| Some(&port.name) == self.interface.nat.exit.as_ref())
    }

    pub fn prefixes(&self) -> impl Iterator<Item = IpNet> {
        self.peers.iter().flat_map(|peer| peer.allowed_ips.iter().copied())
    }
}
