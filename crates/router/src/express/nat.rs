//! The short cut for TCP and UDP of flows that the NAT knows already. Each returns `None` with nothing changed,
//! unless it has translated the packet and lowered its TTL.

use lanegate_packet::Time;
use lanegate_packet::flow_tuple::Side;
use lanegate_packet::ip::{self, V4_HEADER_LEN};
use lanegate_packet::simple_ipv4::SimpleIpv4;
use lanegate_packet::transport::TcpHeader;
use lanegate_packet::tunnel::TunnelId;
use zerocopy::FromBytes;

use super::PORT;
use crate::Router;
use crate::flows::{Direction, FlowKey};

#[inline(always)]
fn segment<'a>(key: &FlowKey, bytes: &'a [u8]) -> Option<&'a TcpHeader> {
    (key.protocol == ip::TCP).then(|| Some(TcpHeader::ref_from_prefix(&bytes[V4_HEADER_LEN..]).ok()?.0))?
}

impl Router {
    #[inline(always)]
    pub(super) fn hurry_source(
        &mut self,
        packet: &SimpleIpv4,
        bytes: &mut [u8],
        tunnel: TunnelId,
        now: Time,
    ) -> Option<()> {
        let (protocol, inside, remote) = packet.flow_tuple().filter(|_| self.seat.away(tunnel).is_none())?;
        let (nat, key) = (self.nat.as_mut()?, FlowKey { inside, remote, protocol });
        let outside = nat.find_flow(&key, tunnel)?;
        nat.flows.touch(outside.flow?, segment(&key, bytes), Direction::FromPeer, now);
        let id = packet.may_fragment().then(|| self.fresh_id());
        packet.translate(bytes, Side::Source, outside.end, id);
        Some(())
    }

    /// Returns the tunnel that the packet is for.
    #[inline(always)]
    pub(super) fn hurry_destination(
        &mut self,
        packet: &SimpleIpv4,
        bytes: &mut [u8],
        port: usize,
        now: Time,
    ) -> Option<TunnelId> {
        let (protocol, remote, outside) =
            packet.flow_tuple().filter(|_| self.may_hurry(packet, self.tunnel_mtu))?;
        let nat = self.nat.as_mut().filter(|nat| usize::from(nat.config.port) == port)?;
        let key = FlowKey { inside: outside, remote, protocol };
        if (protocol, outside.port) == (ip::UDP, self.own_ports.udp) || !nat.owns(outside.address) {
            return None;
        }
        // A flow is only ever in the table of the router that holds its port.
        let inside = nat.find_inside(&key)?;
        let (flow, back) = (inside.flow?, self.express.lead(packet.source(), &self.routes));
        self.express.way(back).filter(|way| usize::from(way.port) == port)?;
        let lead = Some(self.express.lead(inside.end.address.low_bits(), &self.routes));
        let tunnel = lead.filter(|lead| *lead < PORT).map(TunnelId);
        let tunnel = tunnel.filter(|tunnel| nat.flows[flow].owner == nat.flows.owner(*tunnel))?;
        nat.flows.touch(flow, segment(&key, bytes), Direction::ToPeer, now);
        packet.translate(bytes, Side::Destination, inside.end, None);
        Some(tunnel)
    }
}
