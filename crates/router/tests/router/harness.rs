//! A gateway with an outside port, an inside port and three peers. Peer `n` owns 10.9.n.0/24.

use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

use etherparse::{EtherType, Ethernet2Header};
use lanegate_packet::ethernet::Mac;
use lanegate_packet::tunnel::{Context, Inner, TunnelId};
use lanegate_packet::{DropReason, Pool, Time};
use lanegate_router::{
    Batch, DeviceInfo, Forward, HostView, MirrorChanges, MirrorWriter, NatConfig, PortConfig, Role, Route,
    Router, RouterChange, Shard, Uplink,
};

use crate::packets::*;

pub const OUR_MAC: Mac = Mac([2, 0, 0, 0, 0, 1]);
pub const THEIR_MAC: Mac = Mac([2, 0, 0, 0, 0, 2]);
pub const TUNNEL_MTU: usize = 1420;
pub const LISTEN_PORT: u16 = 51820;
pub const IN_TUNNEL: &str = "10.9.0.1";
pub const OUTSIDE: &str = "198.51.100.2";
pub const UPSTREAM: &str = "198.51.100.1";
pub const INSIDE: &str = "10.1.0.1";
pub const PRINTER: &str = "10.1.0.5";
pub const SERVER: &str = "203.0.113.7";
pub const ALICE: &str = "10.9.1.2";
pub const BOB: &str = "10.9.2.2";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Place {
    Peer(u32),
    Device(usize),
    Host,
}

pub const WAN: Place = Place::Device(0);
pub const LAN: Place = Place::Device(1);
pub const A: Place = Place::Peer(1);
pub const B: Place = Place::Peer(2);

/// IP packets, and where each left.
#[derive(Debug, Default, PartialEq)]
pub struct Sent(pub Vec<(Place, Vec<u8>)>);

impl Sent {
    #[track_caller]
    pub fn all_at(self, place: Place) -> Vec<Vec<u8>> {
        assert!(self.0.iter().all(|(at, _)| *at == place), "{self:?}");
        self.0.into_iter().map(|(_, bytes)| bytes).collect()
    }

    #[track_caller]
    pub fn one_at(self, place: Place) -> Vec<u8> {
        assert_eq!(self.0.len(), 1, "{self:?}");
        self.all_at(place).remove(0)
    }

    #[track_caller]
    pub fn expect(self, place: Place, expected: &Packet) {
        assert_eq!(without_id(&self.one_at(place)), without_id(&expected.bytes()));
    }

    #[track_caller]
    pub fn expect_fragments(self, place: Place, expected: &Packet, mtu: usize) {
        assert_eq!(without_id(&join(&self.all_at(place), mtu)), without_id(&expected.bytes()));
    }

    #[track_caller]
    pub fn expect_nothing(self) {
        assert_eq!(self, Self::default());
    }
}

fn port(role: Role, address: &str, neighbour: &str) -> PortConfig {
    let neighbours = BOTH.map(|v| (v.ip(neighbour), THEIR_MAC)).into();
    PortConfig {
        role,
        mtu: 1500,
        vlan: None,
        addresses: nets(&format!("{address}/24")),
        routes: Vec::new(),
        neighbours,
    }
}

pub fn ports() -> Vec<(PortConfig, DeviceInfo)> {
    let routes = BOTH.map(|v| Route { prefix: v.net("0.0.0.0/0"), via: Some(v.ip(UPSTREAM)) }).into();
    let configs = [
        PortConfig { routes, ..port(Role::Outside, OUTSIDE, UPSTREAM) },
        port(Role::Inside, INSIDE, PRINTER),
    ];
    configs
        .into_iter()
        .zip((0..).map(|index| DeviceInfo {
            index,
            mac: OUR_MAC,
            finishes_checksums: false,
            kernel_link: None,
            host_link: None,
        }))
        .collect()
}

pub fn host_view() -> HostView {
    HostView { addresses: nets("10.9.0.1/16"), ..HostView::default() }
}

pub fn nat(addresses: &[&str], ports: RangeInclusive<u16>, forwards: Vec<Forward>) -> RouterChange {
    let addresses = addresses.iter().flat_map(|text| BOTH.map(|v| v.ip(text))).collect();
    RouterChange::Nat(Some(Box::new(NatConfig {
        uplinks: vec![Uplink { port: 0, addresses }],
        ports,
        forwards,
    })))
}

pub fn ethernet(ether_type: EtherType, payload: &[u8]) -> Vec<u8> {
    [&Ethernet2Header { source: THEIR_MAC.0, destination: OUR_MAC.0, ether_type }.to_bytes()[..], payload]
        .concat()
}

pub fn framed(packet: &[u8]) -> Vec<u8> {
    ethernet(
        if packet.first().is_some_and(|first| first >> 4 == 4) { EtherType::IPV4 } else { EtherType::IPV6 },
        packet,
    )
}

/// The IP packet in a frame, unless that is ARP, NDP or a multicast report.
fn unframed(frame: &[u8]) -> Option<Vec<u8>> {
    let rest = &frame[if frame[12..14] == [0x81, 0] { 16 } else { 12 }..];
    let (packet, word) = (&rest[2..], |at: usize| usize::from(u16::from_be_bytes([rest[at], rest[at + 1]])));
    match word(0) {
        0x0800 => Some(packet[..word(4)].to_vec()),
        0x86dd if frame[0] != 0x33 && packet[7] != 255 => Some(packet[..40 + word(6)].to_vec()),
        _ => None,
    }
}

pub struct Harness {
    pub router: Router,
    pub batch: Batch,
    mirror: MirrorWriter,
    pub pool: &'static Pool,
    /// All that the devices sent during the last call.
    pub frames: Vec<(usize, Vec<u8>)>,
}

impl Harness {
    pub fn new() -> Self {
        Self::with_ports(ports())
    }

    pub fn with_nat() -> Self {
        let mut harness = Self::new();
        harness.apply(nat(&[OUTSIDE], 1024..=65535, Vec::new()));
        harness
    }

    pub fn with_ports(ports: Vec<(PortConfig, DeviceInfo)>) -> Self {
        Self::with_shard(ports, Shard::for_workers(1, 1, None).remove(0))
    }

    pub fn with_shard(ports: Vec<(PortConfig, DeviceInfo)>, shard: Shard) -> Self {
        let pool = Pool::new();
        let context = Context { now: Time(1_000_000_000_000), ..Context::new(pool.allocator()) };
        let mut harness = Self {
            router: Router::new(ports, TUNNEL_MTU, shard),
            batch: Batch::new(2, context),
            mirror: MirrorWriter::default(),
            pool,
            frames: Vec::new(),
        };
        harness.apply(RouterChange::ListenPort(LISTEN_PORT));
        harness.apply(RouterChange::Host(Box::new(host_view())));
        harness.change_mirror(&crate::mirror::host_network());
        for peer in 1..=3 {
            nets(&format!("10.9.{peer}.0/24"))
                .into_iter()
                .for_each(|net| harness.apply(RouterChange::Allow(net, TunnelId(peer))));
        }
        harness
    }

    pub fn apply(&mut self, change: RouterChange) {
        self.router.apply(change, &mut self.batch);
    }

    pub fn change_mirror(&mut self, changes: &MirrorChanges) {
        self.mirror.apply(changes, |version| self.router.set_mirror(version));
    }

    pub fn send(&mut self, place: Place, packet: &Packet) -> Sent {
        self.send_all(place, &[packet.bytes()])
    }

    pub fn send_all(&mut self, place: Place, packets: &[Vec<u8>]) -> Sent {
        for packet in packets {
            self.put(place, &if matches!(place, Place::Device(_)) { framed(packet) } else { packet.clone() });
        }
        self.collect()
    }

    /// Offers one packet to the router. For a device, `bytes` is an Ethernet frame.
    pub fn put(&mut self, place: Place, bytes: &[u8]) {
        let (frame, batch) = (self.batch.context.allocator.copy(bytes).unwrap(), &mut self.batch);
        match place {
            Place::Peer(id) => self
                .router
                .route_from_tunnels(&mut vec![Inner { frame, tunnel: TunnelId(id), ecn: 0 }], batch),
            Place::Device(device) => self.router.route_from_device(device, &mut vec![frame], batch),
            Place::Host => self.router.route_from_host(&mut vec![frame], batch),
        }
        self.batch.context.sink.flush();
    }

    /// Sends a packet out through the NAT, checks it, and returns its outside address and port.
    #[track_caller]
    pub fn open(&mut self, place: Place, packet: &Packet) -> SocketAddr {
        let bytes = self.send(place, packet).one_at(WAN);
        let outside = source_of(&bytes);
        assert_eq!(without_id(&bytes), without_id(&packet.from(outside).hop().bytes()));
        outside
    }

    pub fn wait(&mut self, seconds: u64) -> Sent {
        let end = self.batch.context.now + Duration::from_secs(seconds);
        while let Some(deadline) = self.router.next_deadline().filter(|deadline| *deadline <= end) {
            self.batch.context.now = self.batch.context.now.max(deadline);
            self.router.on_deadline(&mut self.batch);
        }
        self.batch.context.now = end;
        self.collect()
    }

    pub fn collect(&mut self) -> Sent {
        let queues = self.batch.to_devices.iter_mut().enumerate();
        self.frames = queues
            .flat_map(|(device, frames)| frames.drain(..).map(move |it| (device, it.to_vec())))
            .collect();
        let mut sent: Vec<_> = self
            .frames
            .iter()
            .filter_map(|(at, frame)| Some((Place::Device(*at), unframed(frame)?)))
            .collect();
        sent.extend(self.batch.to_encrypt.drain(..).map(|it| (Place::Peer(it.tunnel.0), it.frame.to_vec())));
        sent.extend(self.batch.to_host.drain(..).map(|frame| (Place::Host, frame.to_vec())));
        Sent(sent)
    }

    pub fn drops(&self, reason: DropReason) -> u64 {
        self.batch.context.sink.drops.get(reason)
    }
}
