//! Fuzzes the NAT against a model. A translated packet must equal one built from scratch with the translated address
//! and port, so every incrementally updated checksum is compared with a recomputed one.

use std::net::SocketAddr;
use std::time::Duration;

use lanegate_packet::transport::tcp::{ACK, FIN, RST, SYN};
use lanegate_packet::tunnel::TunnelId;
use lanegate_router::{Batch, Forward, NatConfig, RouterChange, Uplink};

use crate::support::choices::Choices;
use crate::support::gateway::with_batch;
use crate::support::gateway::*;
use crate::support::packet::{Packet, Tcp};
use crate::support::parsed::*;
use crate::support::take_drops;

const SECOND_OUTSIDE: [u8; 4] = [198, 51, 100, 3];
const FORWARDED_PORT: u16 = 2003;
const FORWARD_TARGET: ([u8; 4], u16) = ([10, 9, 2, 2], 80);

pub fn run(bytes: &[u8]) {
    with_batch(|batch| {
        let mut choices = Choices(bytes);
        let mut case = Case::new(&mut choices, batch);
        choices.steps(100, |choices| case.step(choices));
        case.gateway.rest();
    });
}

/// A flow in the model. For ICMP, the ports of `inside` and `outside` are the query's identifier.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Flow {
    peer: u8,
    protocol: u8,
    inside: SocketAddr,
    outside: SocketAddr,
    remote: SocketAddr,
}

/// Everything in a packet except its addresses and ports.
#[derive(Clone)]
struct Content {
    header: Tcp,
    data: Vec<u8>,
    has_checksum: bool,
    ip_template: Packet,
}

impl Content {
    fn new(flow: &Flow, choices: &mut Choices) -> Self {
        let flags = choices.pick(&[ACK, SYN, SYN | ACK, FIN | ACK, RST]);
        let sequence = u32::from(choices.byte()) << 22;
        let len = choices.len_like(&[0, 18, 1200]);
        let mut ip_template = Packet::new(flow.inside.ip(), flow.remote.ip(), 0, Vec::new());
        (ip_template.id, ip_template.may_fragment) = (choices.byte().into(), choices.one_in(2));
        if choices.one_in(8) {
            ip_template.add_extensions(choices);
            ip_template.extensions.retain(|(_, bytes)| bytes.len() <= 16);
        }
        let header = Tcp { flags, sequence, acknowledged: sequence, ..Tcp::default() };
        Self { header, data: choices.filler(len), has_checksum: !choices.one_in(8), ip_template }
    }

    fn between(&self, protocol: u8, from: SocketAddr, to: SocketAddr, is_reply: bool, ttl: u8) -> Packet {
        let mut packet = match (protocol, is_reply) {
            (TCP, _) => Packet::tcp(from, to, &self.header, &self.data),
            (UDP, _) => Packet::udp(from, to, &self.data),
            (_, false) => {
                Packet::icmp(from.ip(), to.ip(), [8, 128], u32::from(from.port()) << 16, &self.data)
            }
            (_, true) => Packet::icmp(from.ip(), to.ip(), [0, 129], u32::from(to.port()) << 16, &self.data),
        };
        if protocol == UDP && !self.has_checksum {
            packet.transport[6..8].fill(0xff);
        }
        let Packet { source, destination, protocol, transport, .. } = packet;
        Packet { source, destination, protocol, transport, ttl, ..self.ip_template.clone() }
    }

    /// Adjusts the data so that the packet's checksum is zero, the edge case of incremental updates.
    fn force_zero_checksum(&mut self, build: impl Fn(&Self) -> Packet) {
        if self.data.len() >= 2 {
            self.data[..2].fill(0);
            let Packet { source, destination, protocol, transport, .. } = build(self);
            self.data[..2].copy_from_slice(
                &transport_checksum(source, destination, protocol, &transport).to_be_bytes(),
            );
        }
    }
}

struct Case<'a> {
    gateway: Gateway<'a>,
    ports: std::ops::RangeInclusive<u16>,
    flows: Vec<Flow>,
}

impl<'a> Case<'a> {
    fn new(choices: &mut Choices, batch: &'a mut Batch) -> Self {
        let mut gateway = Gateway::new(ports(), 1420, choices.pick(&[1, 1, 2]), batch);
        let ports = choices.pick(&[(2000, 2007), (1, 65_535), (51_819, 51_821), (65_470, 65_535)]);
        let hosts = &[OUTSIDE, SECOND_OUTSIDE][..=choices.below(2)];
        let addresses = hosts.iter().flat_map(|host| [false, true].map(|is_v6| ip(*host, is_v6))).collect();
        let forwards = [(TCP, false), (UDP, true)].map(|(protocol, is_v6)| Forward {
            protocol,
            port: FORWARDED_PORT,
            target: (ip(FORWARD_TARGET.0, is_v6), FORWARD_TARGET.1).into(),
        });
        let config = NatConfig {
            uplinks: vec![Uplink { port: 0, addresses }],
            ports: ports.0..=ports.1,
            forwards: forwards.into(),
        };
        gateway.apply(RouterChange::Nat(Some(Box::new(config))));
        Self { gateway, ports: ports.0..=ports.1, flows: Vec::new() }
    }

    fn step(&mut self, choices: &mut Choices) {
        let known = self.flows.get(choices.below(self.flows.len())).copied();
        match (choices.below(16), known) {
            (0..4, _) | (_, None) => self.open_flow(choices),
            (4..7, Some(flow)) => self.send_on_flow(&flow, false, choices),
            (7..10, Some(flow)) => self.send_on_flow(&flow, true, choices),
            (10..14, Some(flow)) => self.send_icmp_error(&flow, choices.one_in(2), choices),
            (14, Some(flow)) => self.send_unsolicited(flow, choices),
            (_, Some(flow)) => self.end_flows(flow.peer, choices),
        }
    }

    /// Sends a packet, and asserts that it either left once, at `to`, or was counted as one drop.
    fn send(&mut self, place: Place, bytes: &[u8], to: Place, choices: &mut Choices) -> Option<Vec<u8>> {
        let sent = self.gateway.send(choices.below(2), place, bytes);
        let mut passed: Vec<_> = sent.into_iter().filter(|(at, _)| *at != place).collect();
        assert_eq!(passed.len() + take_drops(&mut self.gateway.batch.context), 1, "{passed:?}");
        passed.pop().inspect(|(at, _)| assert_eq!(*at, to)).map(|(_, bytes)| bytes)
    }

    fn open_flow(&mut self, choices: &mut Choices) {
        let peer = choices.pick(&[1, 2]);
        let is_v6 = choices.one_in(2);
        let protocol = choices.pick(&[UDP, TCP, ICMP]);
        let port = if choices.one_in(4) {
            choices.u16()
        } else {
            choices.pick(&[2000, 2003, 80, 0, LISTEN_PORT, 65_535])
        };
        let inside = SocketAddr::new(ip([10, 9, peer, choices.pick(&[2, 3])], is_v6), port);
        let remote_port = if protocol == ICMP { 0 } else { choices.pick(&[53, 443]) };
        let remote = SocketAddr::new(ip(choices.pick(&[SERVER, [203, 0, 113, 8]]), is_v6), remote_port);
        let mut flow = Flow { peer, protocol, inside, outside: inside, remote };
        let content = Content::new(&flow, choices);
        let packet = content.between(protocol, inside, remote, false, 64).bytes();
        let same_source =
            self.flows.iter().find(|it| (it.protocol, it.inside) == (protocol, inside)).copied();
        let Some(bytes) = self.send(Place::Peer(peer), &packet, WAN, choices) else {
            return assert!(
                same_source.is_none() || content.header.flags == RST,
                "{flow:?} has a port, and was refused"
            );
        };
        let seen = Parsed::of(&bytes).unwrap();
        flow.outside =
            SocketAddr::new(seen.source, word(seen.transport, if protocol == ICMP { 4 } else { 0 }));
        assert_eq!(
            without_id(&bytes),
            without_id(&content.between(protocol, flow.outside, remote, false, 63).bytes())
        );

        assert!([OUTSIDE, SECOND_OUTSIDE].iter().any(|host| ip(*host, is_v6) == flow.outside.ip()));
        let is_target = inside == (ip(FORWARD_TARGET.0, is_v6), FORWARD_TARGET.1).into();
        assert!(
            if is_forwarded(&flow) { is_target } else { self.ports.contains(&flow.outside.port()) },
            "{flow:?}"
        );
        assert!(![(UDP, LISTEN_PORT), (TCP, LISTEN_TCP)].contains(&(protocol, flow.outside.port())));
        for other in self.flows.iter().filter(|other| other.protocol == protocol) {
            assert_eq!(other.inside == inside, other.outside == flow.outside, "{flow:?} and {other:?}");
        }
        self.flows.push(flow);
    }

    /// Where the flow's packets in one direction enter and leave, each with their source and destination there.
    fn entry_and_exit(flow: &Flow, is_reply: bool) -> [(Place, SocketAddr, SocketAddr); 2] {
        let Flow { peer, inside, outside, remote, .. } = *flow;
        match is_reply {
            false => [(Place::Peer(peer), inside, remote), (WAN, outside, remote)],
            true => [(WAN, remote, outside), (Place::Peer(peer), remote, inside)],
        }
    }

    fn send_on_flow(&mut self, flow: &Flow, is_reply: bool, choices: &mut Choices) {
        let [entry, exit] = Self::entry_and_exit(flow, is_reply);
        let before = |it: &Content| it.between(flow.protocol, entry.1, entry.2, is_reply, 64);
        let after = |it: &Content| it.between(flow.protocol, exit.1, exit.2, is_reply, 63);
        let mut content = Content::new(flow, choices);
        match choices.below(4) {
            2 => content.force_zero_checksum(before),
            3 => content.force_zero_checksum(after),
            _ => {}
        }
        let passed = self.send(entry.0, &before(&content).bytes(), exit.0, choices);
        assert_eq!(passed.map(|it| without_id(&it)), Some(without_id(&after(&content).bytes())), "{flow:?}");
    }

    /// Sends an ICMP error, which travels in the opposite direction to the packet that it quotes.
    fn send_icmp_error(&mut self, flow: &Flow, is_about_reply: bool, choices: &mut Choices) {
        let [exit, entry] = Self::entry_and_exit(flow, is_about_reply);
        let content = Content::new(flow, choices);
        let quote = |(_, from, to)| content.between(flow.protocol, from, to, is_about_reply, 9).bytes();
        let (mut before, mut after) = (quote(entry), quote(exit));
        let len = before
            .len()
            .min(Parsed::of(&before).unwrap().header().len() + 8 + choices.len_like(&[0, 9, 500]));
        before.truncate(len);
        after.truncate(len);
        let is_damaged = choices.one_in(3);
        if is_damaged {
            choices.damage(&mut before);
            fix_header_checksum(&mut before);
        }
        let kinds = choices.pick(&[[3, 1], [3, 2], [11, 3], [12, 4]]);
        let error = |(_, from, to): (_, SocketAddr, SocketAddr), quote: &[u8], ttl| {
            Packet { ttl, ..Packet::icmp(to.ip(), from.ip(), kinds, 1300, quote) }.bytes()
        };
        if is_damaged {
            for (_, bytes) in self.gateway.send(0, entry.0, &error(entry, &before, 64)) {
                let packet = Parsed::of(&bytes).unwrap();
                assert!(packet.is_intact() && packet.is_icmp_error());
                assert!(Parsed::of(&packet.transport[8..]).is_none_or(|quote| quote.header_is_intact()));
            }
            take_drops(&mut self.gateway.batch.context);
            return;
        }
        let passed =
            self.send(entry.0, &error(entry, &before, 64), exit.0, choices).expect("an error is lost");
        let packet = Parsed::of(&passed).filter(Parsed::is_intact).expect("a wrong checksum");
        assert_eq!((packet.source, packet.destination), (exit.2.ip(), exit.1.ip()));
        // A quote that ends in the middle of the TCP checksum keeps that half unchanged.
        let compared = len - usize::from(len == Parsed::of(&quote(exit)).unwrap().header().len() + 17);
        assert_eq!(packet.transport[8..][..compared], after[..compared], "{flow:?}");
    }

    /// A packet that differs from a reply in one address or port must not reach a peer.
    fn send_unsolicited(&mut self, mut flow: Flow, choices: &mut Choices) {
        match choices.below(3) {
            0 => flow.remote.set_ip(ip([203, 0, 113, choices.byte()], flow.remote.is_ipv6())),
            1 if flow.protocol != ICMP => flow.remote.set_port(choices.u16()),
            _ => flow.outside.set_port(flow.outside.port() ^ 1 << choices.below(16)),
        }
        let is_known =
            |it: &Flow| (it.protocol, it.outside, it.remote) == (flow.protocol, flow.outside, flow.remote);
        if !self.flows.iter().any(is_known) && !is_forwarded(&flow) {
            let packet =
                Content::new(&flow, choices).between(flow.protocol, flow.remote, flow.outside, true, 64);
            let sent = self.gateway.send(choices.below(2), WAN, &packet.bytes());
            assert!(
                sent.iter().all(|(at, _)| matches!(at, Place::UdpUnderlay | Place::TcpUnderlay)),
                "{flow:?} got in"
            );
            assert_eq!(sent.len() + take_drops(&mut self.gateway.batch.context), 1);
        }
    }

    fn end_flows(&mut self, peer: u8, choices: &mut Choices) {
        let ended: Vec<_> = match choices.below(4) {
            0 => {
                self.gateway.apply(RouterChange::TunnelRemoved(TunnelId(peer.into())));
                self.flows.extract_if(.., |flow| flow.peer == peer).collect()
            }
            1 => {
                self.gateway.rest();
                std::mem::take(&mut self.flows)
            }
            // All the steps of a run together are shorter than any timeout.
            _ => return drop(self.gateway.wait(Duration::from_millis(550))),
        };
        for flow in ended.iter().filter(|flow| !is_forwarded(flow)).take(4) {
            let reply =
                Content::new(flow, choices).between(flow.protocol, flow.remote, flow.outside, true, 64);
            assert_eq!(self.send(WAN, &reply.bytes(), Place::Peer(flow.peer), choices), None);
        }
    }
}

fn is_forwarded(flow: &Flow) -> bool {
    let is_v6 = flow.outside.is_ipv6();
    flow.protocol == if is_v6 { UDP } else { TCP }
        && flow.outside == (ip(OUTSIDE, is_v6), FORWARDED_PORT).into()
}
