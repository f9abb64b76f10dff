//! Fuzzes the router, in random configurations, with frames from ports, tunnels and the host.

use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU64;
use std::time::Duration;

use lanegate_packet::Path;
use lanegate_packet::transport::tcp::{ACK, FIN, RST, SYN};
use lanegate_packet::tunnel::{Datagram, TunnelId};
use lanegate_router::{Batch, Forward, NatConfig, Policy, Protocol, RouterChange, Rule, Uplink};

use crate::support::choices::Choices;
use crate::support::gateway::with_batch;
use crate::support::gateway::*;
use crate::support::packet::{Packet, Tcp, tcp_options};
use crate::support::parsed::*;
use crate::support::take_drops;

const ALICE: [u8; 4] = [10, 9, 1, 2];
const BOB: [u8; 4] = [10, 9, 2, 2];
/// A host on the inside port's network that has no static neighbour entry.
const LAPTOP: [u8; 4] = [10, 1, 0, 9];
const HOSTS: [[u8; 4]; 11] = [
    SERVER,
    ALICE,
    BOB,
    PRINTER,
    LAPTOP,
    OUTSIDE,
    INSIDE,
    IN_TUNNEL,
    UPSTREAM,
    [10, 1, 0, 255],
    [10, 9, 7, 7],
];
const ODD_ADDRESSES: [[&str; 2]; 5] = [
    ["0.0.0.0", "::"],
    ["224.0.0.1", "ff02::1:ff01:1"],
    ["169.254.0.1", "fe80::2"],
    ["255.255.255.255", "fe80::ff:fe00:1"],
    ["127.0.0.1", "::ffff:10.9.1.2"],
];

pub fn run(bytes: &[u8]) {
    with_batch(|batch| {
        let mut choices = Choices(bytes);
        let mut case = Case::new(&mut choices, batch);
        choices.steps(100, |choices| case.step(choices));
        let sent = case.gateway.rest();
        case.check_output(&sent, true);
        assert_eq!(case.waiting, 0, "packets have vanished uncounted");
    });
}

struct Case<'a> {
    gateway: Gateway<'a>,
    has_nat: bool,
    smallest_mtu: usize,
    /// A lower bound on the packets that the router still holds: neither sent nor counted as dropped.
    waiting: usize,
    /// Whether a packet with a wrong checksum may be among those that wait.
    has_seen_damage: bool,
    last_sent: Option<Vec<u8>>,
}

impl<'a> Case<'a> {
    fn new(choices: &mut Choices, batch: &'a mut Batch) -> Self {
        let mut ports = if choices.one_in(8) { Vec::new() } else { ports() };
        for (config, device) in &mut ports {
            config.mtu = choices.pick(&[1500, 1500, 1280, 9000]);
            config.vlan = choices.one_in(4).then_some(7);
            config.neighbours.retain(|_| !choices.one_in(8));
            device.kernel_link = choices.one_in(6).then_some(device.index as u32 + 2);
        }
        let tunnel_mtu = choices.pick(&[1420, 1420, 1280, 8920, 576, 68]);
        let smallest_mtu = ports.iter().map(|(config, _)| config.mtu).fold(tunnel_mtu, usize::min);
        let mut gateway = Gateway::new(ports, tunnel_mtu, choices.pick(&[1, 1, 2]), batch);
        gateway.apply(RouterChange::Relay(choices.one_in(2)));
        let has_nat = choices.one_in(2);
        if has_nat {
            let forward =
                |is_v6| Forward { protocol: UDP, port: 8080, target: (ip(BOB, is_v6), 2000).into() };
            let addresses = [false, true].map(|is_v6| ip(OUTSIDE, is_v6)).into();
            let forwards = [false, true].map(forward).into();
            gateway.apply(RouterChange::Nat(Some(Box::new(NatConfig {
                uplinks: vec![Uplink { port: 0, addresses }],
                ports: 2000..=2007,
                forwards,
            }))));
        }
        if choices.one_in(3) {
            let protocol =
                choices.pick(&[None, Some(Protocol::Tcp), Some(Protocol::Udp), Some(Protocol::Icmp)]);
            let rules =
                |host, len| nets(host, len).map(|prefix| Rule { prefix, protocol, ports: Vec::new() }).into();
            let bits_per_second = NonZeroU64::new(choices.pick(&[0, 1000]));
            let policy = Policy { permit: rules(SERVER, 32), deny: rules(PRINTER, 32), bits_per_second };
            gateway.apply(RouterChange::Policy(choices.one_in(2).then_some(TunnelId(2)), Box::new(policy)));
        }
        Self { gateway, has_nat, smallest_mtu, waiting: 0, has_seen_damage: false, last_sent: None }
    }

    fn step(&mut self, choices: &mut Choices) {
        let has_ports = !self.gateway.ports.is_empty();
        match choices.below(16) {
            11 | 12 if has_ports => self.send_neighbour_message(choices),
            13 => self.send_datagram(choices),
            14 => {
                let sent = self.gateway.wait(Duration::from_millis(choices.pick(&[1, 1100, 6000, 61_000])));
                self.check_output(&sent, true);
            }
            15 if choices.one_in(4) => {
                self.gateway.apply(RouterChange::TunnelRemoved(TunnelId(choices.pick(&[1, 2]))));
                self.check_output(&[], true);
            }
            _ => self.send_packet(choices),
        }
    }

    fn send_packet(&mut self, choices: &mut Choices) {
        let senders = [
            (Place::Peer(1), ALICE),
            (Place::Peer(2), BOB),
            (Place::Host, IN_TUNNEL),
            (WAN, SERVER),
            (LAN, PRINTER),
        ];
        let (place, usual_source) = choices.pick(&senders[..3 + self.gateway.ports.len()]);
        let is_v6 = choices.one_in(2);
        let source = if choices.one_in(8) { address(choices, is_v6) } else { ip(usual_source, is_v6) };
        let destination = address(choices, is_v6);
        let packet = self.packet(source, destination, choices);
        let mut fragments = vec![packet.bytes()];
        if choices.one_in(6) {
            let transport = packet.finished_transport();
            let step = choices.pick(&[1232, 8, 24, 512]);
            let starts = (0..transport.len()).step_by(step).take(8);
            fragments =
                starts.map(|at| packet.fragment(&transport, at..transport.len().min(at + step))).collect();
        }
        for mut bytes in fragments {
            if choices.one_in(5) {
                choices.damage(&mut bytes);
                // The router trusts the IP header checksum of packets from the host, so theirs must be correct.
                if place == Place::Host || !choices.one_in(8) {
                    fix_header_checksum(&mut bytes);
                }
            }
            self.send_ip(place, &bytes, choices);
        }
    }

    fn packet(&self, source: IpAddr, destination: IpAddr, choices: &mut Choices) -> Packet {
        let mut with_port =
            |ip| SocketAddr::new(ip, choices.pick(&[2000, 8080, LISTEN_PORT, LISTEN_TCP, 65_535, 0]));
        let (from, to) = (with_port(source), with_port(destination));
        let len = choices.len_like(&[0, 1232, 1372, 1392, 1452, 1472, 3000]);
        let data = choices.filler(len);
        let mut packet = match (choices.below(8), &self.last_sent) {
            (0 | 1, _) => Packet::udp(from, to, &data),
            (2 | 3, _) => {
                let flags = choices.byte_like(&[SYN, SYN | ACK, ACK, FIN | ACK, RST]);
                Packet::tcp(from, to, &Tcp { flags, options: tcp_options(choices), ..Tcp::default() }, &data)
            }
            (4 | 5, Some(last_sent)) => {
                let mut quote =
                    last_sent[..last_sent.len().min(choices.len_like(&[28, 48, 548, 1232]))].to_vec();
                let sender =
                    Parsed::of(last_sent).map(|it| it.source).filter(|it| it.is_ipv4() == source.is_ipv4());
                if choices.one_in(4) {
                    choices.damage(&mut quote);
                    fix_header_checksum(&mut quote);
                }
                let kinds = choices.pick(&[[3, 2], [3, 1], [11, 3], [12, 4]]);
                let mtu = choices.pick(&[1280, 1400, 0]);
                Packet::icmp(source, sender.unwrap_or(destination), kinds, mtu, &quote)
            }
            (6, _) => Packet::new(
                source,
                destination,
                choices.byte_like(&[0, 1, 6, 17, 44, 58]),
                choices.bytes(48).into(),
            ),
            _ => {
                let kinds = [choices.byte_like(&[8, 0, 13, 5]), choices.byte_like(&[128, 129, 130, 137])];
                Packet::icmp(source, destination, kinds, 2000 << 16, &data)
            }
        };
        if choices.one_in(2) {
            (packet.ttl, packet.class) = (choices.byte_like(&[64, 2, 1, 0, 255]), choices.byte());
            (packet.id, packet.may_fragment) = (choices.below(3) as u16, choices.one_in(2));
        }
        if choices.one_in(6) {
            packet.add_extensions(choices);
        }
        packet
    }

    fn send_ip(&mut self, place: Place, bytes: &[u8], choices: &mut Choices) {
        let packet = Parsed::of(bytes);
        let is_intact = packet.as_ref().is_some_and(Parsed::is_intact);
        // Reassembly merges fragments, and neighbour discovery consumes its messages, so neither need come out.
        let may_be_absorbed =
            packet.as_ref().is_some_and(|it| it.fragment.is_some() || it.protocol == ICMPV6);
        self.waiting += usize::from(!may_be_absorbed);
        self.has_seen_damage |= !is_intact;
        let mut wrapped = self.gateway.wrapped(place, bytes);
        self.gateway.routers[0].may_be_control(&mut wrapped, <[u8]>::is_empty);
        self.gateway.put(choices.below(2), place, &wrapped, choices.pick(&[0, 0, 0, 1, 2, 3]));
        let sent = self.gateway.collect();

        match (place, &packet) {
            (Place::Peer(peer), Some(packet)) if is_of_peer(packet.source, peer) => {}
            (Place::Peer(_), _) | (_, None) => assert_eq!(sent, [], "an answer to a forged or broken packet"),
            (WAN, _) if !self.has_nat => {
                assert!(
                    sent.iter().all(|(at, _)| matches!(*at, WAN | Place::UdpUnderlay | Place::TcpUnderlay)),
                    "an unknown host got in"
                )
            }
            _ => {}
        }
        let dropped = self.check_output(&sent, is_intact && !(may_be_absorbed && self.has_seen_damage));
        if dropped > 0 && packet.is_some_and(|it| it.is_icmp_error()) {
            assert_eq!(sent, [], "an error about an error");
        }
    }

    fn send_neighbour_message(&mut self, choices: &mut Choices) {
        let port = choices.below(2);
        let is_v6 = choices.one_in(2);
        let usual = [[UPSTREAM, OUTSIDE], [choices.pick(&[LAPTOP, PRINTER]), INSIDE]][port];
        let [sender, ours] =
            usual.map(|it| if choices.one_in(6) { address(choices, is_v6) } else { ip(it, is_v6) });
        let mac = [choices.byte_like(&[2]), 0, 0, 0, 0, choices.byte_like(&[2, 3, 1])];
        let mut frame = if is_v6 {
            let kind = choices.pick(&[135, 136, 130]);
            let (target, option) = if kind == 135 { (ours, 1) } else { (sender, 2) };
            let mut body = [&octets(target)[..], &[option, 1], &mac].concat();
            if choices.one_in(3) {
                choices.damage(&mut body);
            }
            let destination = if choices.one_in(3) { address(choices, true) } else { ours };
            let message =
                Packet::icmp(sender, destination, [kind; 2], u32::from(choices.byte()) << 24, &body);
            self.gateway.framed(port, 0x86dd, &Packet { ttl: 255, ..message }.bytes())
        } else {
            let start = [0, 1, 8, 0, 6, 4, 0, choices.byte_like(&[1, 2])];
            self.gateway.framed(
                port,
                0x0806,
                &[&start[..], &mac, &octets(sender), &[0; 6], &octets(ours)].concat(),
            )
        };
        match choices.below(8) {
            4 | 5 => frame[..6].fill(0xff),
            6 => drop(
                frame
                    .splice(12..12, choices.pick(&[[0x81, 0, 0xe0, 0], [0x88, 0xa8, 0, 0], [0x81, 0, 0, 7]])),
            ),
            7 => {
                choices.damage(&mut frame);
                self.has_seen_damage = true;
            }
            _ => {}
        }
        self.gateway.routers[0].may_be_control(&mut frame, <[u8]>::is_empty);
        self.gateway.put(choices.below(2), Place::Port(port), &frame, 0);
        let sent = self.gateway.collect();
        self.check_output(&sent, !self.has_seen_damage);
    }

    fn send_datagram(&mut self, choices: &mut Choices) {
        let is_v6 = choices.one_in(2);
        let path = Path { link: choices.below(4) as u32, ..Path::to((address(choices, is_v6), 2000).into()) };
        let len = choices.len_like(&[18, 1232, 1452, 1472, 3000]);
        let frame = self.gateway.batch.context.allocator.copy(&choices.filler(len)).unwrap();
        let datagram = Datagram { frame, path, class: choices.byte() };
        self.gateway.routers[0].encapsulate_udp(&mut vec![datagram], self.gateway.batch);
        self.waiting += 1;
        let sent = self.gateway.collect();
        self.check_output(&sent, true);
    }

    /// Checks the packets that the router sent, and returns how many it dropped.
    fn check_output(&mut self, sent: &[(Place, Vec<u8>)], must_be_intact: bool) -> usize {
        let dropped = take_drops(&mut self.gateway.batch.context);
        self.waiting = self.waiting.saturating_sub(sent.len() + dropped);
        for (place, bytes) in sent.iter().filter(|(place, _)| *place != Place::UdpUnderlay) {
            let packet = Parsed::of(bytes).unwrap();
            assert!(
                !must_be_intact || packet.fragment.is_some() || packet.is_intact(),
                "{place:?} got {packet:?}"
            );
            if let (Place::Peer(_), Some(size)) = (place, offered_mss(&packet)) {
                assert!(
                    size + if packet.source.is_ipv4() { 40 } else { 60 } <= self.smallest_mtu,
                    "{packet:?}"
                );
            }
            self.last_sent = Some(bytes.clone());
        }
        dropped
    }
}

fn address(choices: &mut Choices, is_v6: bool) -> IpAddr {
    match choices.one_in(8) {
        true => choices.pick(&ODD_ADDRESSES)[usize::from(is_v6)].parse().unwrap(),
        false => ip(choices.pick(&HOSTS), is_v6),
    }
}

/// The MSS option. `None` unless this is an unfragmented SYN with well-formed options and no TCP-AO signature.
fn offered_mss(packet: &Parsed) -> Option<usize> {
    let is_tcp = packet.protocol == TCP && packet.fragment.is_none();
    let header = packet.transport.get(..20).filter(|header| is_tcp && header[13] & SYN != 0)?;
    let (mut options, mut size) = (packet.transport.get(20..usize::from(header[12] >> 4) * 4)?, None);
    loop {
        let len = match *options {
            [] | [0, ..] => return size,
            [1, ..] => 1,
            [kind, len @ 2..=255, ..] if kind != 29 => len.into(),
            _ => return None,
        };
        if let [2, 4, high, low] = *options.split_off(..len)? {
            size = size.or(Some(u16::from_be_bytes([high, low]).into()));
        }
    }
}
