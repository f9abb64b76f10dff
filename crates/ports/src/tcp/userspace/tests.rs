//! Floods, and malformed or out-of-window segments, must not panic the user-space stack, or stop it from serving the
//! client.

use etherparse::{PacketBuilder, SlicedPacket, TcpOptionElement, TransportSlice};
use lanegate_packet::Pool;

use super::*;

const HALF_SEQUENCE_SPACE: u32 = 1 << 31;

struct Client {
    stack: UserTcp,
    context: Context,
    burst: Vec<Frame>,
    /// The next sequence numbers of the client and of the gateway, as the gateway last stated them.
    next: [u32; 2],
    datagrams: Vec<Datagram>,
}

impl Client {
    fn unconnected(pool: &'static Pool) -> Self {
        let stack = UserTcp { listen_port: Some(443), ..UserTcp::new(1..=1) };
        Self {
            stack,
            context: Context::new(pool.allocator()),
            burst: vec![],
            next: [77, 0],
            datagrams: vec![],
        }
    }

    /// A client that has completed the TCP handshake.
    fn new(pool: &'static Pool) -> Self {
        let mut client = Self::unconnected(pool);
        client.send_syn();
        client.queue(tcp::ACK, [0, 0], &[]);
        client.deliver();
        client
    }

    fn send_syn(&mut self) {
        self.queue(tcp::SYN, [0, 0], &[]);
        self.deliver();
        assert_eq!(self.next[0], 78);
    }

    /// Whether a datagram arrives that is sent with these offsets to the two sequence numbers.
    fn is_heard(&mut self, offsets: [u32; 2]) -> bool {
        self.queue(tcp::ACK, offsets, &[&[0, 32][..], &[9; 32]].concat());
        self.deliver();
        self.datagrams.drain(..).map(|it| it.frame.to_vec()).eq([[9; 32]])
    }

    /// Three thousand segments arrive from as many other addresses, within a millisecond.
    fn suffer_flood(&mut self, flags: u8) {
        for number in 0..3000u16 {
            let ([high, low], mut bytes) = (number.to_be_bytes(), Vec::new());
            let tcp = PacketBuilder::ipv4([198, 18, high, low], [192, 0, 2, 1], 64).tcp(5000, 443, 1, 1000);
            if flags == tcp::SYN { tcp.syn() } else { tcp.ack(1) }.write(&mut bytes, &[]).unwrap();
            self.burst.push(self.context.allocator.copy(&bytes).unwrap());
        }
        let next = self.next;
        self.deliver();
        self.next = next;
    }

    fn queue(&mut self, flags: u8, offsets: [u32; 2], data: &[u8]) {
        let mut header = etherparse::TcpHeader::new(5000, 443, self.next[0].wrapping_add(offsets[0]), 1000);
        [header.syn, header.ack, header.fin, header.rst] =
            [tcp::SYN, tcp::ACK, tcp::FIN, tcp::RST].map(|it| flags & it != 0);
        header.acknowledgment_number = self.next[1].wrapping_add(offsets[1]);
        if header.syn {
            header
                .set_options(&[
                    TcpOptionElement::WindowScale(7),
                    TcpOptionElement::SelectiveAcknowledgementPermitted,
                ])
                .unwrap();
        }
        let mut bytes = Vec::new();
        PacketBuilder::ipv4([192, 0, 2, 2], [192, 0, 2, 1], 64)
            .tcp_header(header)
            .write(&mut bytes, data)
            .unwrap();
        self.burst.push(self.context.allocator.copy(&bytes).unwrap());
    }

    fn deliver(&mut self) {
        self.stack.receive(&mut self.burst, &mut |path| Some((path.local, 1500)), &mut self.context);
        self.stack.advance(&mut self.datagrams, &mut self.context);
        for frame in self.stack.segments.drain(..) {
            let Some(TransportSlice::Tcp(segment)) = SlicedPacket::from_ip(&frame).unwrap().transport else {
                panic!("not TCP")
            };
            let sent = segment.payload().len() as u32 + u32::from(segment.syn());
            self.next = [segment.acknowledgment_number(), segment.sequence_number().wrapping_add(sent)];
        }
        self.context.sink.flush();
    }

    /// Lets any earlier connection time out, then asserts that a new one from the same TCP port delivers a datagram.
    fn assert_is_served_again(mut self) {
        for _ in 0..8 {
            self.context.now = self.context.now + 2 * KEEPALIVE_TIME;
            self.deliver();
        }
        self.datagrams.clear();
        self.queue(tcp::SYN, [0, 0], &[]);
        self.deliver();
        self.queue(tcp::ACK, [0, 0], &[&[0, 32][..], &[9; 32]].concat());
        self.deliver();
        assert!(self.datagrams.iter().map(|it| &*it.frame).eq([&[9; 32][..]]));
    }
}

#[test]
fn a_client_connects_through_a_flood_which_leaves_no_state() {
    for flags in [tcp::SYN, tcp::ACK] {
        let mut client = Client::unconnected(Pool::new());
        client.suffer_flood(flags);
        client.send_syn();
        client.context.now = client.context.now + Duration::from_secs(1);
        client.suffer_flood(flags);
        assert_eq!(client.stack.next_deadline(), None);
        assert!(client.is_heard([0, 0]));
    }
}

#[test]
fn only_a_fresh_and_unchanged_cookie_makes_a_connection() {
    let pool = Pool::new();
    for (seconds, offsets, is_accepted) in [
        (59, [0, 0], true),
        (60, [0, 0], false),
        (0, [1, 0], false),
        (0, [0, 1], false),
        (0, [0, 1 << 24], false),
    ] {
        let mut client = Client::unconnected(pool);
        client.send_syn();
        client.context.now = client.context.now + Duration::from_secs(seconds);
        assert_eq!(client.is_heard(offsets), is_accepted, "{seconds} s, {offsets:?}");
    }
}

/// The client's window of 1,000 bytes is scaled by 2^7, and without a segment size of its own it gets the default.
#[test]
fn a_connection_has_the_options_of_the_client_s_syn_and_continues_from_the_cookie() {
    let mut client = Client::new(Pool::new());
    let path = Path { via: Via::AcceptedTcp, ..Path::to(([192, 0, 2, 2], 5000).into()) };
    let Client { stack, context, next: [_, first], .. } = &mut client;
    let frame = context.allocator.frame(1500).unwrap();
    stack.send(&mut vec![Datagram { frame, path, class: 0 }], &mut |_| None, context);
    stack.advance(&mut Vec::new(), context);
    let describe = |frame: &Frame| match SlicedPacket::from_ip(frame).unwrap().transport {
        Some(TransportSlice::Tcp(it)) => (it.sequence_number().wrapping_sub(*first), it.payload().len()),
        _ => panic!("not TCP"),
    };
    assert_eq!(Vec::from_iter(stack.segments.iter().map(describe)), [(0, 536), (536, 536), (1072, 430)]);
}

#[test]
fn data_past_the_buffer_is_not_taken() {
    let mut client = Client::new(Pool::new());
    for offset in [131_072, 98_304, 65_536, 32_768, 0] {
        client.queue(tcp::ACK, [offset, 0], &[0xff; 32_768]);
    }
    client.deliver();
    client.assert_is_served_again();
}

#[test]
fn a_reset_connection_is_not_revived_within_a_burst() {
    let mut client = Client::new(Pool::new());
    for (flags, offset) in [(tcp::RST, 0), (tcp::SYN, 999_999), (tcp::RST, 1_000_000 + HALF_SEQUENCE_SPACE)] {
        client.queue(flags, [offset, 0], &[]);
    }
    client.deliver();
    client.assert_is_served_again();
}

#[test]
fn random_segments_near_every_edge_cause_no_panic() {
    let (mut random, pool) = (fastrand::Rng::with_seed(793), Pool::new());
    let edges = [
        0,
        0,
        0,
        0,
        0,
        0,
        1,
        32_768,
        65_535,
        98_304,
        131_070,
        1 << 29,
        HALF_SEQUENCE_SPACE,
        HALF_SEQUENCE_SPACE + 131_070,
    ];
    let flags =
        [tcp::ACK, tcp::ACK, tcp::ACK, tcp::ACK, tcp::ACK, tcp::ACK | tcp::FIN, tcp::SYN, tcp::RST, 0x17];
    for _ in 0..3000 {
        let mut client = Client::new(pool);
        for _ in 0..random.usize(..40) {
            let mut offset = || {
                random.choice(edges).unwrap().wrapping_add_signed(random.choice([-1, 0, 0, 0, 1]).unwrap())
            };
            let (offsets, len) = ([offset(), offset()], random.choice([0, 1, 1400, 32_768, 65_000]).unwrap());
            client.queue(random.choice(flags).unwrap(), offsets, &vec![0xff; len]);
            if random.u8(..4) == 0 {
                client.deliver();
                let path = Path { via: Via::AcceptedTcp, ..Path::to(([192, 0, 2, 2], 5000).into()) };
                let frame = client.context.allocator.frame(random.usize(32..3000)).unwrap();
                client.stack.send(
                    &mut vec![Datagram { frame, path, class: 0 }],
                    &mut |_| None,
                    &mut client.context,
                );
                client.context.now = client.context.now + Duration::from_millis(random.u64(..1500));
            }
        }
        client.deliver();
        client.assert_is_served_again();
    }
}
