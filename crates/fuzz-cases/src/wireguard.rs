//! Two WireGuard nodes, and between them an attacker who knows their public keys, and may drop, repeat, reorder, change
//! and invent messages.

use std::collections::HashSet;
use std::sync::LazyLock;
use std::time::Duration;

use blake2::digest::consts::U16;
use blake2::digest::{Digest, KeyInit, Mac};
use blake2::{Blake2s256, Blake2sMac};
use lanegate_packet::tunnel::{Context, ControlOutput, ControlPlane, DataPlane, Datagram, Inner, TunnelId};
use lanegate_packet::{Now, Path, Via};
use lanegate_wireguard::{Entropy, PublicKey, SecretKey, WireGuardControl, WireGuardData};

use crate::support::choices::Choices;
use crate::support::{take_drops, total, with_context};

const PEER: TunnelId = TunnelId(3);
const MTU: usize = 1420;
const COOKIE_REPLY: u8 = 3;

static PUBLIC_KEYS: LazyLock<[PublicKey; 2]> =
    LazyLock::new(|| [0, 1].map(|side| private_key(side).public_key().unwrap()));

fn private_key(side: usize) -> SecretKey {
    SecretKey::new(&[side as u8 + 1; 32])
}

fn path_to(side: usize) -> Path {
    Path::to(([192, 0, 2, side as u8 + 1], 51820).into())
}

pub fn run(bytes: &[u8]) {
    with_context(|context| {
        let nodes = [0, 1].map(|side| Node::new(side, context));
        let mut case = Case { nodes, context };
        let mut choices = Choices(bytes);
        case.send(0, 1, &mut choices);
        choices.steps(60, |choices| case.step(choices));
        case.assert_recovery();
    });
}

struct Node {
    control: WireGuardControl,
    data: WireGuardData,
    cipher: <WireGuardData as DataPlane>::Cipher,
    is_overloaded: bool,
    /// Every message that the node has sent.
    messages: Vec<Vec<u8>>,
    /// How many of `messages` the network has forwarded or lost.
    forwarded: usize,
    /// The packets that the node was given to send. Each starts with its index here, and is taken out on arrival.
    packets: Vec<Option<Vec<u8>>>,
}

impl Node {
    fn new(side: usize, context: &Context) -> Self {
        let mut random = fastrand::Rng::with_seed(side as u64);
        let (mut control, data) = WireGuardControl::new(Entropy::new(move |bytes| random.fill(bytes)));
        control.set_private_key(&private_key(side), context.now);
        control.set_up(true, context.now);
        control.add_peer(PEER, PUBLIC_KEYS[1 - side]);
        control.set_endpoint(PEER, path_to(1 - side), context.now);
        Self {
            control,
            data,
            cipher: Default::default(),
            is_overloaded: false,
            messages: Vec::new(),
            forwarded: 0,
            packets: Vec::new(),
        }
    }

    /// Runs the control plane and the data plane until neither has work. Returns the packets that were decrypted.
    fn turn(
        &mut self,
        mut datagrams: Vec<Datagram>,
        mut packets: Vec<Inner>,
        context: &mut Context,
    ) -> Vec<Inner> {
        let now = Now { time: context.now, wall: Duration::from_nanos(context.now.0) };
        let Self { control, data, cipher, messages, is_overloaded, .. } = self;
        let mut decrypted = Vec::new();
        loop {
            for output in control.outputs().drain(..) {
                match output {
                    ControlOutput::Command(command) => data.apply(command),
                    ControlOutput::Send { message, .. } => messages.push(message),
                }
            }
            let mut inbound = <WireGuardData as DataPlane>::Inbound::default();
            let mut outbound = <WireGuardData as DataPlane>::Outbound::default();
            data.look_up_keys(&mut datagrams, &mut inbound, context);
            WireGuardData::decrypt(cipher, &mut inbound);
            data.check_replay(&mut inbound, &mut decrypted, context);
            data.assign_nonces(&mut packets, MTU, &mut outbound, context);
            WireGuardData::encrypt(cipher, &mut outbound);
            WireGuardData::emit(&mut outbound, &mut datagrams);
            messages.extend(datagrams.drain(..).map(|it| it.frame.to_vec()));
            data.punted().events.drain(..).for_each(|event| control.on_event(now, event));
            data.punted().messages.drain(..).for_each(|it| control.on_message(now, it, *is_overloaded));
            while control.next_deadline().is_some_and(|due| due <= now.time) {
                control.on_deadline(now);
            }
            if control.outputs().is_empty() && !data.has_backlog() {
                return decrypted;
            }
        }
    }
}

struct Case<'a> {
    nodes: [Node; 2],
    context: &'a mut Context,
}

impl Case<'_> {
    fn step(&mut self, choices: &mut Choices) {
        let side = choices.below(2);
        match choices.below(16) {
            0..5 => drop(self.forward(side)),
            5 | 6 => self.send(side, choices.pick(&[1, 1, 3, 9, 130]), choices),
            7..12 => self.inject(side, choices),
            12 => self.nodes[side].forwarded = self.nodes[side].messages.len(),
            13 | 14 => self.wait(Duration::from_millis(
                choices.pick(&[21, 1100, 5400, 11_000, 121_000, 166_000, 541_000]),
            )),
            _ => {
                let (node, now) = (&mut self.nodes[side], self.context.now);
                match choices.below(4) {
                    0 => [false, true].into_iter().for_each(|up| node.control.set_up(up, now)),
                    1 => node.control.set_persistent_keepalive(PEER, choices.pick(&[25, 0]), now),
                    _ => node.is_overloaded ^= true,
                }
                node.turn(Vec::new(), Vec::new(), self.context);
            }
        }
    }

    fn send(&mut self, side: usize, count: usize, choices: &mut Choices) {
        let node = &mut self.nodes[side];
        let len = choices.len_like(&[MTU - 6]);
        let data = choices.filler(len);
        let mut packets = Vec::new();
        for _ in 0..count {
            let bytes = [&(node.packets.len() as u32).to_be_bytes()[..], &data].concat();
            packets.push(Inner { frame: self.context.allocator.copy(&bytes).unwrap(), tunnel: PEER, ecn: 0 });
            node.packets.push(Some(bytes));
        }
        node.turn(Vec::new(), packets, self.context);
    }

    fn wait(&mut self, span: Duration) {
        self.context.now = self.context.now + span;
        self.nodes.iter_mut().for_each(|node| drop(node.turn(Vec::new(), Vec::new(), self.context)));
    }

    /// Delivers what `side` has sent since the last call. Returns how many packets came out of the tunnel.
    fn forward(&mut self, side: usize) -> usize {
        let node = &mut self.nodes[side];
        let messages = node.messages[std::mem::replace(&mut node.forwarded, node.messages.len())..].to_vec();
        self.deliver(1 - side, &messages, path_to(side), 0)
    }

    /// Returns how many packets came out. Asserts that the other side sent each, and that none comes twice.
    fn deliver(&mut self, to: usize, messages: &[Vec<u8>], path: Path, class: u8) -> usize {
        let datagram =
            |it: &Vec<u8>| Datagram { frame: self.context.allocator.copy(it).unwrap(), path, class };
        let datagrams = messages.iter().map(datagram).collect();
        let decrypted = self.nodes[to].turn(datagrams, Vec::new(), self.context);
        for Inner { frame, tunnel, .. } in &decrypted {
            let number = u32::from_be_bytes(*frame.first_chunk().unwrap()) as usize;
            let packet = self.nodes[1 - to].packets[number].take().expect("a packet has come twice");
            let padding = frame.strip_prefix(packet.as_slice()).expect("a packet has changed");
            assert!(*tunnel == PEER && padding.len() < 16 && padding.iter().all(|byte| *byte == 0));
        }
        decrypted.len()
    }

    fn message_for(&self, to: usize, choices: &mut Choices) -> Vec<u8> {
        // Sometimes a node gets one of its own messages back.
        let log = &self.nodes[if choices.one_in(8) { to } else { 1 - to }].messages;
        let mut message = match (choices.below(8), log.iter().rev().nth(choices.below(log.len()))) {
            (0, _) | (_, None) => {
                let (kind, len) = choices.pick(&[(1, 148), (2, 92), (3, 64), (4, 32), (4, 80)]);
                // Zeros are a key of low order.
                [&[kind, 0, 0, 0][..], &choices.filler(len - 4)].concat()
            }
            (1, _) => choices.bytes(160).to_vec(),
            (2 | 3, Some(genuine)) => return genuine.clone(),
            (_, Some(genuine)) => genuine.clone(),
        };
        match choices.below(4) {
            0 if message.len() >= 12 => {
                // Put in an index that is in use, as the sender's or the receiver's.
                let own = self.nodes[to].messages.iter().rfind(|it| it[0] < COOKIE_REPLY);
                own.inspect(|own| message[choices.pick(&[4, 8])..][..4].copy_from_slice(&own[4..8]));
            }
            _ => choices.damage(&mut message),
        }
        if matches!(message.len(), 148 | 92) && !choices.one_in(4) {
            let key = Blake2s256::new().chain_update(b"mac1----").chain_update(PUBLIC_KEYS[to].0).finalize();
            let at = message.len() - 32;
            let mac1 =
                Blake2sMac::<U16>::new_from_slice(&key).unwrap().chain_update(&message[..at]).finalize();
            message[at..at + 16].copy_from_slice(&mac1.into_bytes());
        }
        message
    }

    /// Delivers the attacker's messages. Forgeries must be counted as drops, change nothing, and get at most a cookie.
    fn inject(&mut self, to: usize, choices: &mut Choices) {
        let messages: Vec<_> = (0..=choices.below(3)).map(|_| self.message_for(to, choices)).collect();
        let path =
            Path { via: choices.pick(&[Via::Udp, Via::Udp, Via::AcceptedTcp]), ..path_to(choices.below(4)) };
        let genuine: HashSet<_> =
            self.nodes[1 - to].messages.iter().map(|it| authenticated_part(it)).collect();
        let are_forged = messages.iter().all(|it| !genuine.contains(authenticated_part(it)));
        let now = self.context.now;
        let state = |node: &Node| {
            node.control
                .status(PEER, now)
                .map(|it| (it.endpoint, it.last_handshake, it.rx_bytes, it.tx_bytes))
        };
        let node = &self.nodes[to];
        let before = state(node);
        let sent_before = node.messages.len();
        let dropped_before = total(node.control.drops());
        take_drops(self.context);

        let delivered = self.deliver(to, &messages, path, choices.byte());
        let node = &self.nodes[to];
        if are_forged {
            assert_eq!((delivered, state(node)), (0, before));
            assert_eq!(
                take_drops(self.context) + total(node.control.drops()) - dropped_before,
                messages.len()
            );
            let answers = &node.messages[sent_before..];
            assert!(answers.len() <= messages.len() && answers.iter().all(|it| it[0] == COOKIE_REPLY));
        }
    }

    /// Once the attacker stops, the tunnel must work again, even under load.
    fn assert_recovery(&mut self) {
        self.nodes.iter_mut().for_each(|node| node.forwarded = node.messages.len());
        let end = self.context.now + Duration::from_secs(60);
        while self.context.now < end {
            self.send(0, 1, &mut Choices(&[]));
            if [0, 1, 0].map(|side| self.forward(side)).iter().any(|delivered| *delivered > 0) {
                return;
            }
            // Coarser steps would hide the jitter that separates two sides whose initiations keep crossing.
            let deadlines = self.nodes.iter().filter_map(|node| node.control.next_deadline());
            let pause =
                deadlines.map(|due| due.since(self.context.now)).fold(Duration::from_secs(1), Duration::min);
            self.wait(pause);
        }
        panic!("the tunnel stays down");
    }
}

/// The bytes that only a key's holder can make. No secret protects a message's indices, or a handshake's MACs.
fn authenticated_part(message: &[u8]) -> &[u8] {
    match (message, message.len()) {
        ([1, 0, 0, 0, ..], 148) => &message[8..116],
        ([2, 0, 0, 0, ..], 92) => &message[12..60],
        ([COOKIE_REPLY, 0, 0, 0, ..], 64) | ([4, 0, 0, 0, ..], 32..) => &message[8..],
        _ => message,
    }
}
