//! The audit log's records. Fields and events may be added, but none may go or change its meaning.

use std::net::SocketAddr;

use jiff::Timestamp;
use lanegate_wireguard::SecretKey;
use serde::{Serialize, Serializer};

use super::Actor;
use crate::status::Access;

const VERSION: u32 = 1;

#[derive(Clone, PartialEq, Serialize)]
pub struct Identity {
    /// The name, or else the public key.
    pub peer: String,
    pub public_key: String,
}

#[derive(Clone, Serialize)]
pub struct PeerSettings {
    #[serde(flatten)]
    pub identity: Identity,
    #[serde(flatten)]
    pub access: Access,
    /// As it was configured. The peer may have roamed since.
    pub endpoint: Option<String>,
    pub persistent_keepalive: u16,
    /// Only to notice that it has changed.
    #[serde(skip)]
    pub preshared_key: SecretKey,
}

/// Why a connection has ended.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Silent,
    /// An IPsec tunnel has lost its SAs.
    Closed,
    Disabled,
    Expired,
    Removed,
    Stop,
    /// The packet process has ended by itself.
    Crash,
}

#[derive(Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event<'a> {
    Start {
        program_version: &'static str,
        by: Option<&'a Actor>,
    },
    Stop {
        by: Option<&'a Actor>,
    },
    Upgrade {
        program_version: &'static str,
    },
    PeerLoaded(&'a PeerSettings),
    PeerAdded {
        #[serde(flatten)]
        settings: &'a PeerSettings,
        by: Option<&'a Actor>,
    },
    PeerChanged {
        #[serde(flatten)]
        settings: &'a PeerSettings,
        changed: Vec<&'static str>,
        by: Option<&'a Actor>,
    },
    PeerRemoved {
        #[serde(flatten)]
        identity: &'a Identity,
        by: Option<&'a Actor>,
    },
    Connect {
        #[serde(flatten)]
        identity: &'a Identity,
        endpoint: &'a str,
    },
    Roam {
        #[serde(flatten)]
        identity: &'a Identity,
        endpoint: &'a str,
        earlier_endpoint: &'a str,
    },
    Disconnect {
        #[serde(flatten)]
        identity: &'a Identity,
        endpoint: &'a str,
        cause: Cause,
        duration_seconds: i64,
        rx_bytes: u64,
        tx_bytes: u64,
    },
    /// The bytes since the peer's last such record. They all belong to one hour.
    Totals {
        #[serde(flatten)]
        identity: &'a Identity,
        hour: Timestamp,
        rx_bytes: u64,
        tx_bytes: u64,
    },
    NatStart {
        #[serde(flatten)]
        identity: Option<&'a Identity>,
        protocol: &'a str,
        inside: SocketAddr,
        outside: SocketAddr,
        /// Only the kernel's NAT has it, as that gives one outside port to several flows with different remote ends.
        #[serde(skip_serializing_if = "Option::is_none")]
        remote: Option<SocketAddr>,
    },
    NatEnd {
        protocol: &'a str,
        inside: SocketAddr,
        outside: SocketAddr,
        #[serde(skip_serializing_if = "Option::is_none")]
        remote: Option<SocketAddr>,
    },
    Lost {
        records: u64,
        #[serde(serialize_with = "to_milliseconds")]
        since: Timestamp,
    },
}

pub struct Record<'a>(pub Timestamp, pub Event<'a>);

/// Every time has the same length, so that times compare as texts.
fn to_milliseconds<S: Serializer>(time: &Timestamp, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&format_args!("{time:.3}"))
}

impl Record<'_> {
    pub fn append_line(&self, gateway: &str, lines: &mut Vec<u8>) {
        #[derive(Serialize)]
        struct Line<'a> {
            version: u32,
            #[serde(serialize_with = "to_milliseconds")]
            time: Timestamp,
            gateway: &'a str,
            #[serde(flatten)]
            event: &'a Event<'a>,
        }
        let line = Line { version: VERSION, time: self.0, gateway, event: &self.1 };
        serde_json::to_writer(&mut *lines, &line)
            .expect("a vector takes any write, and every map has text keys");
        lines.push(b'\n');
    }
}

impl<'a> Event<'a> {
    /// `None` if nothing differs. Both settings are of one public key, and `None` where the gateway lacks that peer.
    pub fn of_change(
        old: Option<&'a PeerSettings>,
        new: Option<&'a PeerSettings>,
        by: Option<&'a Actor>,
    ) -> Option<Self> {
        let Some(settings) = new else { return Some(Self::PeerRemoved { identity: &old?.identity, by }) };
        let Some(old) = old else { return Some(Self::PeerAdded { settings, by }) };
        let (was, is) = (&old.access, &settings.access);
        let fields = [
            ("peer", old.identity != settings.identity),
            ("state", was.state != is.state),
            ("expires", was.expires != is.expires),
            ("allowed_ips", was.allowed_ips != is.allowed_ips),
            ("routed_ips", was.routed_ips != is.routed_ips),
            ("permit", was.permit != is.permit),
            ("deny", was.deny != is.deny),
            ("rate_limit_bits_per_second", was.rate_limit_bits_per_second != is.rate_limit_bits_per_second),
            ("endpoint", old.endpoint != settings.endpoint),
            ("persistent_keepalive", old.persistent_keepalive != settings.persistent_keepalive),
            ("preshared_key", old.preshared_key != settings.preshared_key),
        ];
        let changed: Vec<_> =
            fields.into_iter().filter(|(_, differs)| *differs).map(|(name, _)| name).collect();
        (!changed.is_empty()).then_some(Self::PeerChanged { settings, changed, by })
    }

    pub fn is_of_nat(&self) -> bool {
        matches!(self, Self::NatStart { .. } | Self::NatEnd { .. })
    }
}
