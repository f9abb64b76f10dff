//! What a row of `forward` varies: the gateway's setup, and the workload.

use clap::ValueEnum;
use lanegate_engine::ThreadPlan;
use serde::{Deserialize, Serialize};

use super::features::Feature;
use crate::mix::Mix;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Driver {
    /// Queues in memory, refilled outside the timing. One core runs each stage in turn
    Memory,
    /// Queues in memory, filled beforehand, on real threads. Under --loads they drop like a NIC
    Filled,
    /// `lanegate` on DPDK memif links. This and the next two need root
    Memif,
    /// `lanegate` on AF_XDP, between two veth links
    Xdp,
    /// `lanegate` or another of --programs on a TUN device, between two veth links
    Kernel,
    /// Any gateway, at the other end of --devices
    External,
}

impl Driver {
    pub fn is_in_process(self) -> bool {
        matches!(self, Self::Memory | Self::Filled)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Case {
    /// From an inside port into the tunnel
    Encrypt,
    /// From the tunnel to an inside port
    Decrypt,
    /// From one peer to another
    Relay,
    /// From the tunnel out through NAT
    Nat,
    /// The same with a million mappings over 32 addresses, hit at random
    NatMillion,
    /// IMIX through NAT in both directions, for 10,000 peers with rules and both IP versions
    RemoteAccess,
}

impl Case {
    pub fn is_nat(self) -> bool {
        matches!(self, Self::Nat | Self::NatMillion | Self::RemoteAccess)
    }

    /// The case that the gateway is set up for. Encrypting and decrypting need the same gateway.
    pub fn role(self) -> Self {
        if self == Self::Decrypt { Self::Encrypt } else { self }
    }

    pub fn leaves_sealed(self) -> bool {
        matches!(self, Self::Encrypt | Self::Relay | Self::RemoteAccess)
    }

    pub fn leaves_plain(self) -> bool {
        !matches!(self, Self::Encrypt | Self::Relay)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Lock {
    /// Lanegate's own: one range of counters for each peer and batch
    None,
    /// A mutex for each packet
    Mutex,
    /// A spin lock for each packet
    Spin,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Protocol {
    #[default]
    Wireguard,
    /// IPsec's ESP with AES-128-GCM, not in UDP
    EspAes128gcm,
    /// The same with AES-256-GCM
    EspAes256gcm,
}

impl Protocol {
    /// `None` for WireGuard.
    pub fn aes_key_len(self) -> Option<usize> {
        match self {
            Self::Wireguard => None,
            Self::EspAes128gcm => Some(16),
            Self::EspAes256gcm => Some(32),
        }
    }
}

/// Rows with the same setup share a gateway.
#[derive(Clone, PartialEq)]
pub struct Setup {
    pub driver: Driver,
    pub program: String,
    pub protocol: Protocol,
    pub plan: ThreadPlan,
    pub lock: Lock,
    pub is_pinned: bool,
    pub role: Case,
    pub feature: Feature,
    pub peers: usize,
    pub tunnel_mtu: usize,
    pub audits_flows: bool,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            driver: Driver::Memory,
            program: "lanegate".into(),
            protocol: Protocol::Wireguard,
            plan: ThreadPlan::default(),
            lock: Lock::None,
            is_pinned: true,
            role: Case::Encrypt,
            feature: Feature::Plain,
            peers: 1,
            tunnel_mtu: 1420,
            audits_flows: false,
        }
    }
}

impl Setup {
    pub fn link_mtu(&self) -> usize {
        self.tunnel_mtu + 80
    }
}

#[derive(Clone, PartialEq)]
pub struct Workload {
    pub case: Case,
    pub frames: Mix,
    /// At least one for each peer.
    pub flows: usize,
}
