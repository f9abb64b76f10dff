//! Several workers' routers with an outside port, an inside port and two peers. Peer `n` owns 10.9.n.0/24.

use std::net::{IpAddr, Ipv6Addr};
use std::time::Duration;

use ipnet::IpNet;
use lanegate_packet::ethernet::Mac;
use lanegate_packet::tunnel::{Inner, TunnelId};
use lanegate_router::{Batch, DeviceInfo, HostView, PortConfig, Role, Route, Router, RouterChange, Shard};

use super::parsed::{Parsed, word};

pub const OUR_MAC: Mac = Mac([2, 0, 0, 0, 0, 1]);
pub const THEIR_MAC: Mac = Mac([2, 0, 0, 0, 0, 2]);
pub const LISTEN_PORT: u16 = 51820;
pub const LISTEN_TCP: u16 = 443;

pub const OUTSIDE: [u8; 4] = [198, 51, 100, 2];
pub const UPSTREAM: [u8; 4] = [198, 51, 100, 1];
pub const SERVER: [u8; 4] = [203, 0, 113, 7];
pub const INSIDE: [u8; 4] = [10, 1, 0, 1];
pub const PRINTER: [u8; 4] = [10, 1, 0, 5];
pub const IN_TUNNEL: [u8; 4] = [10, 9, 0, 1];

/// Each IPv4 address stands for an IPv6 one too.
pub fn ip(octets: [u8; 4], is_v6: bool) -> IpAddr {
    let twin = Ipv6Addr::from(0x2001_0db8 << 96 | u128::from(u32::from_be_bytes(octets)));
    if is_v6 { twin.into() } else { octets.into() }
}

pub fn nets(octets: [u8; 4], len: u8) -> [IpNet; 2] {
    let v6_len = if len == 0 { 0 } else { len + 96 };
    [IpNet::new_assert(ip(octets, false), len), IpNet::new_assert(ip(octets, true), v6_len)]
}

pub fn is_of_peer(address: IpAddr, peer: u8) -> bool {
    nets([10, 9, peer, 0], 24).iter().any(|net| net.contains(&address))
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Place {
    Peer(u8),
    Port(usize),
    Host,
    /// The queues of the UDP underlay and, below, of the TCP one.
    UdpUnderlay,
    TcpUnderlay,
}

pub const WAN: Place = Place::Port(0);
pub const LAN: Place = Place::Port(1);

pub fn ports() -> Vec<(PortConfig, DeviceInfo)> {
    let port = |index: usize, role, address, neighbour, routes| {
        let neighbours = [false, true].map(|is_v6| (ip(neighbour, is_v6), THEIR_MAC)).into();
        let addresses = nets(address, 24).into();
        (
            PortConfig { role, mtu: 1500, vlan: None, addresses, routes, neighbours },
            DeviceInfo { index, mac: OUR_MAC, finishes_checksums: false, kernel_link: None, host_link: None },
        )
    };
    let default =
        |prefix: IpNet| Route { prefix: prefix.trunc(), via: Some(ip(UPSTREAM, prefix.addr().is_ipv6())) };
    vec![
        port(0, Role::Outside, OUTSIDE, UPSTREAM, nets([0; 4], 0).map(default).into()),
        port(1, Role::Inside, INSIDE, PRINTER, Vec::new()),
    ]
}

/// Runs a case with one batch for all its routers, and checks that it has returned every frame to the pool.
pub fn with_batch(case: impl FnOnce(&mut Batch)) {
    super::with_own_context(|context| case(&mut Batch::new(ports().len(), context)));
}

pub struct Gateway<'a> {
    pub routers: Vec<Router>,
    pub batch: &'a mut Batch,
    pub ports: Vec<PortConfig>,
}

impl<'a> Gateway<'a> {
    pub fn new(
        ports: Vec<(PortConfig, DeviceInfo)>,
        tunnel_mtu: usize,
        size: usize,
        batch: &'a mut Batch,
    ) -> Self {
        let routers = Shard::for_workers(size, size, None)
            .into_iter()
            .map(|shard| Router::new(ports.clone(), tunnel_mtu, shard));
        let routers = routers.collect();
        let mut gateway =
            Self { routers, batch, ports: ports.into_iter().map(|(config, _)| config).collect() };
        let host = HostView { addresses: nets(IN_TUNNEL, 16).into(), ..HostView::default() };
        gateway.apply(RouterChange::Host(Box::new(host)));
        gateway.apply(RouterChange::ListenPort(LISTEN_PORT));
        gateway.apply(RouterChange::ListenTcp(Some(LISTEN_TCP)));
        for peer in [1, 2] {
            for net in nets([10, 9, peer, 0], 24) {
                gateway.apply(RouterChange::Allow(net, TunnelId(peer.into())));
            }
        }
        gateway
    }

    pub fn apply(&mut self, change: RouterChange) {
        self.routers.iter_mut().for_each(|router| router.apply(change.clone(), self.batch));
    }

    pub fn framed(&self, port: usize, ethertype: u16, payload: &[u8]) -> Vec<u8> {
        let tag = self.ports[port].vlan.map_or(Vec::new(), |id| [[0x81, 0], id.to_be_bytes()].concat());
        [&OUR_MAC.0[..], &THEIR_MAC.0, &tag, &ethertype.to_be_bytes(), payload].concat()
    }

    /// An IP packet as it arrives at this place, which on a port is in an Ethernet frame.
    pub fn wrapped(&self, place: Place, packet: &[u8]) -> Vec<u8> {
        let is_v4 = packet.first().is_some_and(|first| first >> 4 == 4);
        match place {
            Place::Port(port) => self.framed(port, if is_v4 { 0x0800 } else { 0x86dd }, packet),
            _ => packet.to_vec(),
        }
    }

    /// `queue` picks the router, and `ecn` is the outer header's.
    pub fn put(&mut self, queue: usize, place: Place, bytes: &[u8], ecn: u8) {
        let (frame, size) = (self.batch.context.allocator.copy(bytes).unwrap(), self.routers.len());
        let (router, batch) = (&mut self.routers[queue % size], &mut *self.batch);
        match place {
            Place::Peer(peer) => router
                .route_from_tunnels(&mut vec![Inner { frame, tunnel: TunnelId(peer.into()), ecn }], batch),
            Place::Port(port) => router.route_from_device(port, &mut vec![frame], batch),
            _ => router.route_from_host(&mut vec![frame], batch),
        }
        self.pass_notices_on(queue % size);
    }

    fn pass_notices_on(&mut self, sender: usize) {
        for notice in std::mem::take(&mut self.batch.to_all_workers) {
            let others = self.routers.iter_mut().enumerate().filter(|(index, _)| *index != sender);
            others.for_each(|(_, router)| router.apply_notice(notice, self.batch));
        }
    }

    pub fn send(&mut self, queue: usize, place: Place, packet: &[u8]) -> Vec<(Place, Vec<u8>)> {
        self.put(queue, place, &self.wrapped(place, packet), 0);
        self.collect()
    }

    pub fn wait(&mut self, span: Duration) -> Vec<(Place, Vec<u8>)> {
        let end = self.batch.context.now + span;
        while let Some(due) =
            self.routers.iter().filter_map(Router::next_deadline).min().filter(|due| *due <= end)
        {
            self.batch.context.now = self.batch.context.now.max(due);
            self.routers.iter_mut().for_each(|router| router.on_deadline(self.batch));
        }
        self.batch.context.now = end;
        self.collect()
    }

    /// Lets every timer run out, and checks that no state is left.
    pub fn rest(&mut self) -> Vec<(Place, Vec<u8>)> {
        let sent = self.wait(Duration::from_secs(10_000));
        assert!(
            self.routers.iter().all(|router| router.nat_flows() == 0 && router.next_deadline().is_none())
        );
        sent
    }

    /// All that the routers have sent, except ARP, NDP and multicast reports. Every frame and IP header is checked.
    pub fn collect(&mut self) -> Vec<(Place, Vec<u8>)> {
        while let Some((to, handoff)) = self.batch.to_other_worker.pop() {
            self.routers[to].route_handoff(handoff, self.batch);
            self.pass_notices_on(to);
        }
        let (batch, mut sent) = (&mut *self.batch, Vec::new());
        for (port, frames) in batch.to_devices.iter_mut().enumerate() {
            let packets = frames.drain(..).filter_map(|frame| unframed(&frame, &self.ports[port]));
            sent.extend(packets.map(|packet| (Place::Port(port), packet)));
        }
        let inner = batch.to_encrypt.drain(..).chain(batch.to_loop_check.drain(..).map(|(inner, _)| inner));
        sent.extend(inner.map(|it| (Place::Peer(it.tunnel.0 as u8), it.frame.to_vec())));
        sent.extend(batch.to_host.drain(..).map(|frame| (Place::Host, frame.to_vec())));
        sent.extend(batch.to_tcp_stack.drain(..).map(|frame| (Place::TcpUnderlay, frame.to_vec())));
        let datagrams = batch.to_decrypt.drain(..).chain(batch.to_udp_socket.drain(..));
        sent.extend(datagrams.map(|it| (Place::UdpUnderlay, it.frame.to_vec())));
        batch.neighbour_requests.clear();
        for (place, bytes) in sent.iter().filter(|(place, _)| *place != Place::UdpUnderlay) {
            let packet =
                Parsed::of(bytes).filter(Parsed::header_is_intact).expect("a bad IP header has left");
            if let Place::Peer(peer) = place {
                assert!(is_of_peer(packet.destination, *peer), "peer {peer} got {packet:?}");
            }
        }
        sent
    }
}

fn unframed(frame: &[u8], port: &PortConfig) -> Option<Vec<u8>> {
    assert!(frame.len() >= 60 && frame[6..12] == OUR_MAC.0, "{frame:?}");
    assert_eq!((word(frame, 12) == 0x8100).then(|| word(frame, 14)), port.vlan);
    let (ethertype, payload) = frame[if port.vlan.is_some() { 16 } else { 12 }..].split_at(2);
    assert!(payload.len() <= port.mtu, "{} bytes pass an MTU of {}", payload.len(), port.mtu);
    if ethertype == [8, 6] {
        return None;
    }
    let packet = Parsed::of(payload).expect("a frame without an IP packet has left");
    assert_eq!(word(ethertype, 0), if packet.source.is_ipv4() { 0x0800 } else { 0x86dd });
    // The hop limit tells our own NDP and listener reports from forwarded ones, which have a lower one.
    let is_for_link = packet.source.is_ipv6()
        && matches!((packet.icmp_type(), payload[7]), (Some(135 | 136), 255) | (Some(143), 1))
        && packet.is_intact();
    (!is_for_link).then(|| packet.bytes.to_vec())
}
