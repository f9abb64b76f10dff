//! A packet's addresses and ports, and how NAT rewrites them with every checksum kept right.

use std::mem::offset_of;

use crate::Address;
use crate::checksum::{Sum, patch};
use crate::ip::{self, IpView, Upper};
use crate::transport::{IcmpHeader, TcpHeader, UdpHeader, icmp4, icmp6};

#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Source,
    Destination,
}

/// An IP address and a TCP or UDP port. An ICMP query's identifier counts as its sender's port. Any other port is zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TransportAddress {
    pub address: Address,
    pub port: u16,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// TCP or UDP.
    TcpOrUdp,
    IcmpQuery,
    IcmpReply,
    /// An ICMP error, which quotes another packet.
    IcmpError,
    Other,
}

#[derive(Clone, Copy)]
pub struct FlowTuple {
    pub upper: Upper,
    pub kind: Kind,
    pub source: TransportAddress,
    pub destination: TransportAddress,
}

fn icmp_kind(is_v4: bool, message_type: u8) -> Kind {
    match (is_v4, message_type) {
        (true, icmp4::ECHO_REQUEST | icmp4::TIMESTAMP) | (false, icmp6::ECHO_REQUEST) => Kind::IcmpQuery,
        (true, icmp4::ECHO_REPLY | icmp4::TIMESTAMP_REPLY) | (false, icmp6::ECHO_REPLY) => Kind::IcmpReply,
        (true, icmp4::UNREACHABLE | icmp4::TIME_EXCEEDED | icmp4::PARAMETER_PROBLEM) => Kind::IcmpError,
        (false, icmp6::UNREACHABLE..=icmp6::PARAMETER_PROBLEM) => Kind::IcmpError,
        _ => Kind::Other,
    }
}

#[inline]
fn word_at(bytes: &mut [u8], at: usize) -> Option<&mut [u8; 2]> {
    bytes.get_mut(at..)?.first_chunk_mut()
}

impl IpView<'_> {
    /// `None` for a later fragment, or if the first eight bytes of the transport header are missing.
    #[inline(always)]
    pub fn flow_tuple(&self) -> Option<FlowTuple> {
        let upper = self.upper().filter(Upper::has_header)?;
        let word = |high: u8, low: u8| u16::from_be_bytes([high, low]);
        let (kind, ports) = match (upper.protocol, self.is_v4()) {
            (ip::TCP | ip::UDP, _) => {
                let [a, b, c, d, ..] = *self.payload(&upper).first_chunk::<8>()?;
                (Kind::TcpOrUdp, [word(a, b), word(c, d)])
            }
            (ip::ICMP, true) | (ip::ICMPV6, false) => {
                let [message_type, _, _, _, high, low, ..] = *self.payload(&upper).first_chunk::<8>()?;
                match icmp_kind(self.is_v4(), message_type) {
                    Kind::IcmpQuery => (Kind::IcmpQuery, [word(high, low), 0]),
                    Kind::IcmpReply => (Kind::IcmpReply, [0, word(high, low)]),
                    kind => (kind, [0; 2]),
                }
            }
            _ => (Kind::Other, [0; 2]),
        };
        let source = TransportAddress { address: self.source(), port: ports[0] };
        let destination = TransportAddress { address: self.destination(), port: ports[1] };
        Some(FlowTuple { upper, kind, source, destination })
    }

    /// Rewrites the source or the destination. A packet quoted by ICMP may end before its checksum, which is skipped.
    #[inline(always)]
    pub fn rewrite(&mut self, tuple: &FlowTuple, side: Side, new: TransportAddress) {
        let old = if side == Side::Source { tuple.source } else { tuple.destination };
        let (mut before, mut after) =
            (Sum::default().address(old.address), Sum::default().address(new.address));
        self.set_address(side == Side::Source, new.address, before, after);
        let protocol = tuple.upper.protocol;
        if protocol == ip::ICMP {
            (before, after) = Default::default();
        }
        let port_at = match (tuple.kind, side) {
            (Kind::TcpOrUdp, Side::Source) => Some(offset_of!(UdpHeader, source)),
            (Kind::TcpOrUdp, Side::Destination) => Some(offset_of!(UdpHeader, destination)),
            (Kind::IcmpQuery, Side::Source) | (Kind::IcmpReply, Side::Destination) => {
                Some(offset_of!(IcmpHeader, parameter))
            }
            _ => None,
        };
        let transport = self.payload_mut(&tuple.upper);
        if let Some(port) = port_at.and_then(|at| word_at(transport, at)) {
            *port = new.port.to_be_bytes();
            (before, after) = (before.word(old.port), after.word(new.port));
        }
        let checksum_at = match protocol {
            ip::TCP => offset_of!(TcpHeader, checksum),
            ip::UDP => offset_of!(UdpHeader, checksum),
            _ => offset_of!(IcmpHeader, checksum),
        };
        let field = word_at(transport, checksum_at).filter(|field| protocol != ip::UDP || **field != [0; 2]);
        let Some(field) = field else { return };
        let checksum = patch(u16::from_be_bytes(*field), before, after);
        *field = checksum.to_be_bytes();
        // In UDP a checksum of zero means none, and for an ICMP message of all zeros it would be wrong.
        if checksum == 0
            && (protocol == ip::UDP || (protocol == ip::ICMP && transport.iter().all(|byte| *byte == 0)))
        {
            transport[checksum_at..checksum_at + 2].fill(0xff);
        }
    }

    /// Call this after changing the packet that an ICMP error quotes.
    pub fn recompute_icmp_checksum(&mut self, upper: &Upper) {
        let at = offset_of!(IcmpHeader, checksum);
        let Some(field) = word_at(self.payload_mut(upper), at) else { return };
        *field = [0; 2];
        let checksum = self.transport_sum(upper).finish();
        self.payload_mut(upper)[at..at + 2].copy_from_slice(&checksum.to_be_bytes());
    }
}
