//! The ICMP errors that we originate, and the rules for when one may be sent (RFC 1812, section 4.3.2; RFC 4443).

use std::time::Duration;

use lanegate_packet::ip::{self, IpHeader, IpView, Upper};
use lanegate_packet::transport::{ICMP_HEADER_LEN, IcmpHeader, icmp4, icmp6};
use lanegate_packet::tunnel::Context;
use lanegate_packet::{Address, DropReason, Frame, Time, TokenBucket};
use zerocopy::IntoBytes;

/// A thousand errors a second, in bursts of up to fifty.
const ERROR_INTERVAL: Duration = Duration::from_millis(1);
const ERROR_BURST: u32 = 50;

#[derive(Clone, Copy)]
pub enum IcmpError {
    NoRoute,
    /// The host sent the packet to the TUN device, but its destination is in no peer's allowed IPs.
    NoTunnel,
    NoNeighbour,
    ClosedPort,
    Prohibited(DropReason),
    TooBig {
        mtu: usize,
    },
    TtlExpired,
    ReassemblyExpired,
}

impl IcmpError {
    pub fn reason(self) -> DropReason {
        match self {
            Self::NoRoute | Self::NoTunnel => DropReason::NoRoute,
            Self::NoNeighbour => DropReason::NoNeighbour,
            Self::ClosedPort => DropReason::ClosedPort,
            Self::Prohibited(reason) => reason,
            Self::TooBig { .. } => DropReason::TooBig,
            Self::TtlExpired => DropReason::TtlExpired,
            Self::ReassemblyExpired => DropReason::FragmentsIncomplete,
        }
    }

    pub fn header(self, is_v4: bool) -> IcmpHeader {
        let (v4, v6) = match self {
            Self::NoRoute => ((icmp4::UNREACHABLE, 0), (icmp6::UNREACHABLE, 0)),
            Self::NoTunnel | Self::NoNeighbour => ((icmp4::UNREACHABLE, 1), (icmp6::UNREACHABLE, 3)),
            Self::ClosedPort => ((icmp4::UNREACHABLE, 3), (icmp6::UNREACHABLE, 4)),
            Self::Prohibited(_) => ((icmp4::UNREACHABLE, 13), (icmp6::UNREACHABLE, 1)),
            Self::TooBig { .. } => ((icmp4::UNREACHABLE, 4), (icmp6::TOO_BIG, 0)),
            Self::ReassemblyExpired => ((icmp4::TIME_EXCEEDED, 1), (icmp6::TIME_EXCEEDED, 1)),
            Self::TtlExpired => ((icmp4::TIME_EXCEEDED, 0), (icmp6::TIME_EXCEEDED, 0)),
        };
        let (kind, code) = if is_v4 { v4 } else { v6 };
        IcmpHeader::new(kind, code, if let Self::TooBig { mtu } = self { mtu as u32 } else { 0 })
    }
}

#[derive(Default)]
pub struct IcmpLimits {
    /// "Too big" has a limit of its own, because transfers stall without it, and anyone can use up the other limit.
    too_big: TokenBucket,
    others: TokenBucket,
}

impl IcmpLimits {
    pub fn allow(&mut self, error: IcmpError, now: Time) -> bool {
        let limit = if let IcmpError::TooBig { .. } = error { &mut self.too_big } else { &mut self.others };
        limit.take(now, ERROR_INTERVAL, ERROR_BURST)
    }
}

pub fn protocol_for(address: Address) -> u8 {
    if address.is_v4() { ip::ICMP } else { ip::ICMPV6 }
}

/// Builds an ICMP message with its checksum. The caller then pushes the header `ip` in front of it.
pub fn message(ip: &IpHeader, mut header: IcmpHeader, body: &[u8], context: &mut Context) -> Option<Frame> {
    let mut frame = context.allocator.frame(ICMP_HEADER_LEN + body.len())?;
    frame[..ICMP_HEADER_LEN].copy_from_slice(header.as_bytes());
    frame[ICMP_HEADER_LEN..].copy_from_slice(body);
    header.checksum = ip::transport_sum(ip.source, ip.destination, ip.protocol, &frame).finish().into();
    frame[..ICMP_HEADER_LEN].copy_from_slice(header.as_bytes());
    Some(frame)
}

/// Whether the packet may be answered with an ICMP error. Multicast, later fragments and ICMP errors may not.
pub fn deserves_an_error(packet: &IpView) -> bool {
    use icmp4::*;
    let Some(upper) = packet.upper().filter(Upper::has_header) else { return false };
    let is_error = match (packet.is_v4(), upper.protocol, packet.payload(&upper).first()) {
        (true, ip::ICMP, Some(&kind)) => {
            matches!(kind, UNREACHABLE | SOURCE_QUENCH | REDIRECT | TIME_EXCEEDED | PARAMETER_PROBLEM)
        }
        (false, ip::ICMPV6, Some(&kind)) => kind < icmp6::ECHO_REQUEST || kind == icmp6::REDIRECT,
        _ => false,
    };
    !is_error && packet.source().is_unicast() && packet.destination().is_unicast()
}
