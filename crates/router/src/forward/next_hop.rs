//! Turns one of the kernel's routes into the next hop for a peer's packet or for a tunnel's datagram.

use lanegate_packet::flow_tuple::Kind;
use lanegate_packet::ip::IpView;
use lanegate_packet::simple_ip::SimpleIp;
use lanegate_packet::tunnel::TunnelId;
use lanegate_packet::{Address, DropReason, Path};

use super::{Decision, Verdict, is_fragment};
use crate::Router;
use crate::config::Role;
use crate::fib::{CachedRoute, Flow, Found, NextHop, Rejection, RouteAction, Target, choose_hop, flow_hash};
use crate::flows::{Direction, FlowKey};
use crate::icmp::IcmpError;
use crate::link::Port;
use crate::nat::{Nat, quoted};

/// The TCP or UDP ports for routing. They are zero for every fragment, as all fragments of a packet must take one route
/// and only the first has the ports.
fn ports_of(packet: &IpView) -> [u16; 2] {
    let tuple = packet.flow_tuple().filter(|tuple| tuple.kind == Kind::TcpOrUdp && !is_fragment(packet));
    tuple.map_or([0; 2], |tuple| [tuple.source.port, tuple.destination.port])
}

#[inline]
fn peers_may_use(port: &Port, nat: Option<&Nat>) -> bool {
    port.config.role == Role::Inside || nat.is_some_and(|nat| nat.translates_on(port.index))
}

impl Rejection {
    pub(super) fn decision(self) -> Decision {
        match self {
            Self::Blackhole => Ok(Verdict::Drop(DropReason::NoRoute)),
            Self::Unreachable => Err(IcmpError::NoRoute),
            Self::Prohibit => Err(IcmpError::Prohibited(DropReason::NoRoute)),
            // An ICMP error could end a connection, and the route may be known again in a moment.
            Self::Unknown => Ok(Verdict::Drop(DropReason::RouteUnknown)),
        }
    }
}

impl Router {
    #[inline]
    fn translates_on(&self, port: u16) -> bool {
        self.nat.as_ref().is_some_and(|nat| nat.translates_on(port))
    }

    #[inline]
    fn peers_may_use(&self, port: u16) -> bool {
        peers_may_use(self.port(port), self.nat.as_deref())
    }

    /// As `Fib::lookup`, but by the kernel's rules, and with the next hop for this packet's flow.
    #[inline(always)]
    pub(super) fn route_for_peer(&self, packet: &mut IpView, from: TunnelId) -> Target {
        let (source, destination) = (packet.source(), packet.destination());
        let transport = || packet.upper().map(|upper| (upper.protocol, ports_of(packet)));
        let flow = || Flow { source: Some(source), destination, transport: transport() };
        let route = match self.fib.find_for_peer(destination, flow) {
            Found::Kernel(Some(route)) => route,
            found => return found.target(),
        };
        match route.action {
            RouteAction::Ports { hops, .. } if hops.len() > 1 => {
                let hash = flow_hash(source, destination, ports_of(packet));
                // A translated flow would break on another uplink, so it stays when next hops come or go.
                let on_uplink = |uplink| choose_hop(hops, hash, |port| port == uplink);
                let kept = self.uplink_of_flow(packet, from).and_then(on_uplink);
                let hop = kept.or_else(|| choose_hop(hops, hash, |port| self.peers_may_use(port)));
                hop.map_or(route.target(), |hop| route.target_by(hop))
            }
            // The kernel would send the packet out of an uplink with the peer's own address.
            RouteAction::LeftToKernel(ports)
                if ports.iter().any(|&it| self.translates_on(it) || !self.peers_may_use(it)) =>
            {
                Target::Rejected(Rejection::Unknown)
            }
            _ => route.target(),
        }
    }

    fn uplink_of_flow(&self, packet: &mut IpView, from: TunnelId) -> Option<u16> {
        let nat = self.nat.as_ref().filter(|nat| nat.config.uplinks.len() > 1)?;
        let key = match packet.flow_tuple()? {
            error if error.kind == Kind::IcmpError => {
                FlowKey::of(&quoted(packet, &error)?.1, Direction::ToPeer)
            }
            tuple => FlowKey::of(&tuple, Direction::FromPeer),
        };
        nat.uplink_of(nat.find_outside(&key, from)?.to.address)
    }

    /// The fast path's next hop for a peer's packet, if its cached route has several.
    #[inline(always)]
    pub(super) fn cached_multipath_hop(
        &mut self,
        route: CachedRoute,
        packet: &impl SimpleIp,
    ) -> Option<NextHop> {
        let hash = || {
            let (_, source, destination) = packet.flow_tuple()?;
            Some(flow_hash(source.address, destination.address, [source.port, destination.port]))
        };
        let Self { route_cache, fib, nat, ports, .. } = self;
        route_cache.next_hop_for_flow(route, hash, fib, |port| {
            peers_may_use(&ports[usize::from(port)], nat.as_deref())
        })
    }

    /// The port and the neighbour for a tunnel's datagram. `None` leaves it to the kernel's sockets.
    pub(super) fn underlay_hop(&self, path: &Path) -> Option<NextHop> {
        let source = Some(path.local).filter(|local| *local != Address::UNSPECIFIED);
        let transport =
            self.carrier(path.via).map(|it| (it.ip_protocol(), [it.udp_port().unwrap_or(0), path.port]));
        let hops = match self.fib.find_for_underlay(&Flow { source, destination: path.remote, transport }) {
            Found::Own(Target::Port { port, via, .. }) => return Some(NextHop { port, via }),
            Found::Kernel(Some(route)) => match route.action {
                RouteAction::Ports { hops, has_other_links: false } => hops,
                _ => return None,
            },
            _ => return None,
        };
        // An uplink may filter out another uplink's addresses, so of several a datagram takes the one that has its
        // source.
        let is_usable = |port| {
            hops.len() == 1
                || source
                    .is_none_or(|source| self.port(port).owns(source) || self.fib.is_service_address(source))
        };
        choose_hop(hops, flow_hash(path.local, path.remote, [0; 2]), is_usable)
    }
}
