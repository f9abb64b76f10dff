//! One flow of the NAT, as `lanegate flows --json` prints it. Fields may be added, but none may go or change its
//! meaning.

use std::borrow::Cow;
use std::net::SocketAddr;

use lanegate_packet::ip;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct Flow {
    /// The name, or else the public key. Both are `None` if the kernel's flow may be that of several peers.
    pub peer: Option<String>,
    pub public_key: Option<String>,
    pub protocol: Cow<'static, str>,
    pub inside: SocketAddr,
    pub outside: SocketAddr,
    pub remote: SocketAddr,
}

/// The number, for a protocol that only the kernel's NAT translates.
pub fn protocol_name(protocol: u8) -> Cow<'static, str> {
    match protocol {
        ip::TCP => "tcp".into(),
        ip::UDP => "udp".into(),
        ip::ICMP | ip::ICMPV6 => "icmp".into(),
        other => other.to_string().into(),
    }
}
