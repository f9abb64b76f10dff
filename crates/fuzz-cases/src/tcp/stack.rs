//! Fuzzes the user-space TCP stack, with clients that track its sequence numbers and send segments near or far off.

use std::net::SocketAddr;
use std::time::Duration;

use lanegate_packet::transport::tcp::{ACK, FIN, PSH, RST, SYN};
use lanegate_packet::tunnel::{Context, Datagram};
use lanegate_packet::{Address, Frame, Path, Via};
use lanegate_ports::tcp::UserTcp;

use crate::support::choices::Choices;
use crate::support::gateway::{LISTEN_TCP, OUTSIDE, SERVER, ip};
use crate::support::packet::{Packet, Tcp, tcp_options};
use crate::support::parsed::*;

const DIAL_PORT: u16 = 65_535;
const DISTANCES: [u32; 12] =
    [1, 536, 1400, 32_768, 65_535, 98_304, 131_070, 1 << 29, 1 << 30, 1 << 31, (1 << 31) + 131_070, 3 << 30];

struct Client {
    address: SocketAddr,
    /// Whether the stack opens the connection, instead of the client.
    is_dialed: bool,
    first_sequence: u32,
    /// One datagram with its length prefix. The client's stream repeats it endlessly.
    record: Vec<u8>,
    /// Whether every segment so far carried the right bytes of that stream for its sequence number.
    is_consistent: bool,
    /// The next sequence number to send, which follows the stack's acknowledgements, and our last acknowledgement.
    sequence: u32,
    acknowledged: u32,
    /// The sequence number after the last byte that the stack has sent.
    received_up_to: u32,
    /// The right edge of the stack's receive window, without and with window scaling.
    window_edges: [u32; 2],
}

impl Client {
    fn new(port: u16, choices: &mut Choices) -> Self {
        let len = 16 + choices.len_like(&[1400, 65_000]);
        let first_sequence = choices.pick(&[77, (1 << 31) - 1000, u32::MAX - 1000, u32::MAX]);
        Self {
            address: (ip(SERVER, choices.one_in(2)), port).into(),
            is_dialed: choices.one_in(3),
            first_sequence,
            record: [&(len as u16).to_be_bytes()[..], &choices.filler(len)].concat(),
            is_consistent: true,
            sequence: first_sequence.wrapping_add(1),
            acknowledged: 0,
            received_up_to: 0,
            window_edges: [0; 2],
        }
    }

    fn stream_at(&self, sequence: u32, len: usize) -> Vec<u8> {
        let start = sequence.wrapping_sub(self.first_sequence).wrapping_sub(1) as i32;
        let start = start.rem_euclid(self.record.len() as i32) as usize;
        self.record.repeat((start + len).div_ceil(self.record.len()))[start..][..len].to_vec()
    }

    fn packet(&self, header: &Tcp, data: &[u8]) -> Packet {
        let port = if self.is_dialed { DIAL_PORT } else { LISTEN_TCP };
        Packet::tcp(self.address, (ip(OUTSIDE, self.address.is_ipv6()), port).into(), header, data)
    }

    fn syn(&self, options: Vec<u8>, window: u16) -> Vec<u8> {
        let flags = if self.is_dialed { SYN | ACK } else { SYN };
        self.packet(
            &Tcp { sequence: self.first_sequence, acknowledged: self.received_up_to, flags, window, options },
            &[],
        )
        .bytes()
    }

    fn segment(&mut self, choices: &mut Choices) -> Vec<u8> {
        let mut shifted = |number: u32| {
            let distance = match choices.below(8) {
                0..5 => return number,
                5 => choices.u16().into(),
                6 => choices.pick(&DISTANCES).wrapping_add_signed(choices.pick(&[0, -1, 1])),
                _ => choices.u32(),
            };
            if choices.one_in(3) { number.wrapping_sub(distance) } else { number.wrapping_add(distance) }
        };
        let (sequence, acknowledged) = (shifted(self.sequence), shifted(self.acknowledged));
        let flags = if choices.one_in(6) {
            choices.byte_like(&[FIN | ACK, RST, RST | ACK, SYN, SYN | ACK])
        } else {
            ACK
        };
        let options = if choices.one_in(6) { tcp_options(choices) } else { Vec::new() };
        let len = match choices.below(8) {
            0..3 => 0,
            3..6 => choices.len_like(&[1400, 32_768]),
            _ => (choices
                .pick(&self.window_edges)
                .wrapping_sub(sequence)
                .wrapping_add_signed(choices.pick(&[0, 1, -1])) as usize)
                .min(64_800),
        };
        let header = Tcp { sequence, acknowledged, flags, window: window(choices), options };
        let mut packet = self.packet(&header, &self.stream_at(sequence, len));
        if sequence == self.sequence && choices.one_in(2) {
            self.sequence = sequence.wrapping_add(len as u32);
        }
        let mutation = choices.below(32);
        self.is_consistent &= flags & !(ACK | PSH | RST) == 0 && mutation < 30;
        match mutation {
            28 => packet.add_extensions(choices),
            29 => packet.destination = ip([198, 51, 100, 3], self.address.is_ipv6()),
            30 => choices.damage(&mut packet.transport),
            _ => {}
        }
        let mut bytes = packet.bytes();
        if mutation == 31 {
            choices.damage(&mut bytes);
            fix_header_checksum(&mut bytes);
        }
        bytes
    }
}

fn window(choices: &mut Choices) -> u16 {
    if choices.one_in(8) { choices.u16() } else { choices.pick(&[65_535, 65_535, 1000, 1, 0]) }
}

struct Case<'a> {
    stack: UserTcp,
    context: &'a mut Context,
    mtu: usize,
    clients: Vec<Client>,
    burst: Vec<Frame>,
}

pub fn run(choices: &mut Choices, context: &mut Context) {
    let mut stack = UserTcp::new(DIAL_PORT..=DIAL_PORT);
    stack.listen_port = Some(LISTEN_TCP);
    let clients = (0..=choices.below(2) as u16).map(|at| Client::new(5000 + at, choices)).collect();
    let mut case = Case { stack, context, mtu: choices.pick(&[1500, 576, 9000]), clients, burst: Vec::new() };
    (0..case.clients.len()).for_each(|at| case.connect(at, choices));
    choices.steps(120, |choices| case.step(choices));
    case.deliver();

    // Every idle connection must time out, and the stack must not busy-loop meanwhile.
    case.wait(Duration::from_secs(300));
    assert_eq!(case.stack.next_deadline(), None, "a connection lingers");
    let mut client = Client { is_dialed: false, address: case.clients[0].address, ..Client::new(0, choices) };
    client.record = [&[0, 32][..], &[9; 32]].concat();
    case.clients = vec![client];
    case.queue(&case.clients[0].syn(Vec::new(), 1000));
    case.deliver();
    let Client { sequence, received_up_to, record, .. } = &case.clients[0];
    let header = Tcp { sequence: *sequence, acknowledged: *received_up_to, flags: ACK, ..Tcp::default() };
    case.queue(&case.clients[0].packet(&header, record).bytes());
    assert_eq!(case.deliver(), 1, "the client is not served again");
}

impl Case<'_> {
    fn step(&mut self, choices: &mut Choices) {
        let at = choices.below(self.clients.len());
        match choices.below(16) {
            0..10 => {
                let client = &mut self.clients[at];
                if choices.one_in(2) {
                    client.acknowledged = client.received_up_to;
                }
                let bytes = client.segment(choices);
                // Three duplicate acknowledgements trigger a fast retransmit.
                (0..choices.pick(&[1, 1, 1, 4])).for_each(|_| self.queue(&bytes));
            }
            10..13 => self.send(at, 16 + choices.len_like(&[1400, 20_000, 65_515])),
            13 | 14 => self.wait(Duration::from_millis(choices.pick(&[1, 11, 250, 1100, 5000, 21_000]))),
            _ => self.connect(at, choices),
        }
        if !choices.one_in(3) {
            self.deliver();
        }
    }

    fn connect(&mut self, at: usize, choices: &mut Choices) {
        if self.clients[at].is_dialed {
            self.send(at, 148);
            self.deliver();
        }
        if !choices.one_in(8) {
            self.queue(&self.clients[at].syn(tcp_options(choices), window(choices)));
            self.deliver();
            self.clients[at].acknowledged = self.clients[at].received_up_to;
        }
    }

    fn queue(&mut self, packet: &[u8]) {
        // The router gives the stack only unfragmented TCP from a unicast source to one of our addresses.
        let is_for_stack = |it: &Parsed| {
            let is_ours = [OUTSIDE, [198, 51, 100, 3]]
                .iter()
                .any(|host| ip(*host, it.source.is_ipv6()) == it.destination);
            is_ours && it.protocol == TCP && it.fragment.is_none() && Address::from(it.source).is_unicast()
        };
        if let Some(packet) = Parsed::of(packet).filter(is_for_stack) {
            self.burst.push(self.context.allocator.copy(packet.bytes).unwrap());
        }
    }

    fn route(&self) -> impl FnMut(&Path) -> Option<(Address, usize)> + use<> {
        let mtu = self.mtu;
        move |path| Some((ip(OUTSIDE, !path.remote.is_v4()).into(), mtu))
    }

    fn send(&mut self, at: usize, len: usize) {
        let via = if self.clients[at].is_dialed { Via::DialedTcp } else { Via::AcceptedTcp };
        let frame = self.context.allocator.frame(len).unwrap();
        let path = Path { via, ..Path::to(self.clients[at].address) };
        self.stack.send(&mut vec![Datagram { frame, path, class: 0 }], &mut self.route(), self.context);
    }

    fn wait(&mut self, span: Duration) {
        let end = self.context.now + span;
        let mut wake_ups = 0;
        while let Some(due) = self.stack.next_deadline().filter(|due| *due <= end) {
            self.context.now = self.context.now.max(due);
            self.deliver();
            wake_ups += 1;
            assert!(wake_ups < 500, "the stack spins");
        }
        self.context.now = end;
    }

    /// Returns how many datagrams came out.
    fn deliver(&mut self) -> usize {
        let mut datagrams: Vec<Datagram> = Vec::new();
        let mut route = self.route();
        self.stack.receive(&mut self.burst, &mut route, self.context);
        self.stack.advance(&mut datagrams, self.context);
        self.context.sink.flush();
        for Datagram { frame, path, .. } in &datagrams {
            let sender = self.clients.iter().find(|client| client.address == path.socket_address());
            let is_consistent = self.clients.iter().all(|client| client.is_consistent);
            assert!(
                !is_consistent || sender.is_some_and(|it| it.record[2..] == **frame),
                "the stream has changed"
            );
        }
        for frame in self.stack.segments.drain(..) {
            let packet = Parsed::of(&frame)
                .filter(|it| it.header_is_intact() && it.is_intact())
                .expect("a bad packet");
            assert!(frame.len() <= self.mtu.max(1280), "{} bytes", frame.len());
            let segment = packet.transport;
            let to = SocketAddr::new(packet.destination, word(segment, 2));
            let client =
                self.clients.iter_mut().find(|client| packet.protocol == TCP && client.address == to);
            let Some(client) = client.filter(|_| segment[13] & RST == 0) else { continue };
            let len = segment.len() - usize::from(segment[12] >> 4) * 4
                + usize::from(segment[13] & (SYN | FIN) != 0);
            let end = long(segment, 4).wrapping_add(len as u32);
            if segment[13] & SYN != 0 || end.wrapping_sub(client.received_up_to) as i32 > 0 {
                client.received_up_to = end;
            }
            client.sequence =
                if segment[13] & ACK != 0 { long(segment, 8) } else { client.first_sequence.wrapping_add(1) };
            client.window_edges =
                [0, 1].map(|scale| client.sequence.wrapping_add(u32::from(word(segment, 14)) << scale));
        }
        datagrams.len()
    }
}
