//! Two cores on a pretend clock, joined by a link that can lose, repeat and reorder.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use fastrand::Rng;
use lanegate_packet::tunnel::{Context, ControlOutput, ControlPlane, DataPlane, Datagram, Inner, TunnelId};
use lanegate_packet::{DropReason, Now, Path, Pool, Time};
use lanegate_wireguard::{Entropy, PeerStatus, SecretKey, WireGuardControl, WireGuardData};

pub const PEER: TunnelId = TunnelId(3);
pub const INITIATION: u8 = 1;
pub const RESPONSE: u8 = 2;
pub const COOKIE_REPLY: u8 = 3;
pub const DATA: u8 = 4;
const START: Time = Time(1_000_000_000_000);

pub fn secs(seconds: f64) -> Duration {
    Duration::from_secs_f64(seconds)
}

pub fn private_key(side: usize) -> SecretKey {
    SecretKey::new(&[side as u8 + 1; 32])
}

#[derive(Clone)]
pub struct Sent {
    pub at: Duration,
    pub side: usize,
    pub from: SocketAddr,
    pub path: Path,
    pub class: u8,
    pub bytes: Vec<u8>,
}

pub struct Node {
    pub device: WireGuardControl,
    pub address: SocketAddr,
    pub crowded: bool,
    pub wall_start: Duration,
    pub delivered: Vec<Vec<u8>>,
    transport: WireGuardData,
    cipher: <WireGuardData as DataPlane>::Cipher,
    context: Context,
}

impl Node {
    pub fn new(side: usize, seed: u64, pool: &'static Pool) -> Self {
        let mut random = Rng::with_seed(seed * 2 + side as u64);
        let (mut device, transport) = WireGuardControl::new(Entropy::new(move |bytes| random.fill(bytes)));
        device.set_private_key(&private_key(side), START);
        device.set_up(true, START);
        device.add_peer(PEER, private_key(1 - side).public_key().unwrap());
        Self {
            device,
            address: SocketAddr::from(([192, 0, 2, side as u8 + 1], 51820)),
            crowded: false,
            wall_start: Duration::from_secs(1_800_000_000),
            delivered: Vec::new(),
            transport,
            cipher: Default::default(),
            context: Context::new(pool.allocator()),
        }
    }

    pub fn drops(&self, reason: DropReason) -> u64 {
        self.context.sink.drops.get(reason) + self.device.drops().get(reason)
    }

    pub fn status(&self) -> PeerStatus {
        self.device.status(PEER, self.context.now).unwrap()
    }

    /// Runs both planes until neither has work, and returns what they sent.
    fn turn(&mut self, time: Time, arrived: &[Sent], packets: &[Vec<u8>]) -> Vec<(Path, u8, Vec<u8>)> {
        let now = Now { time, wall: self.wall_start + time.since(START) };
        let Self { device, transport, cipher, context, .. } = self;
        context.now = time;
        let mut frame = |bytes: &[u8]| context.allocator.copy(bytes).unwrap();
        let heard = |sent: &Sent| Path { local: sent.path.remote, ..Path::to(sent.from) };
        let mut datagrams: Vec<_> = arrived
            .iter()
            .map(|it| Datagram { frame: frame(&it.bytes), path: heard(it), class: it.class })
            .collect();
        let mut packets: Vec<_> =
            packets.iter().map(|it| Inner { frame: frame(it), tunnel: PEER, ecn: 2 }).collect();
        let mut sent = Vec::new();
        loop {
            for output in device.outputs().drain(..) {
                match output {
                    ControlOutput::Command(command) => transport.apply(command),
                    ControlOutput::Send { message, path, class, .. } => sent.push((path, class, message)),
                }
            }
            let (mut inbound, mut outbound, mut opened) = Default::default();
            transport.look_up_keys(&mut datagrams, &mut inbound, context);
            WireGuardData::decrypt(cipher, &mut inbound);
            transport.check_replay(&mut inbound, &mut opened, context);
            self.delivered.extend(opened.iter().map(|inner| inner.frame.to_vec()));
            transport.assign_nonces(&mut packets, 1420, &mut outbound, context);
            WireGuardData::encrypt(cipher, &mut outbound);
            WireGuardData::emit(&mut outbound, &mut datagrams);
            sent.extend(datagrams.drain(..).map(|it| (it.path, it.class, it.frame.to_vec())));
            context.sink.flush();

            transport.punted().events.drain(..).for_each(|event| device.on_event(now, event));
            transport
                .punted()
                .messages
                .drain(..)
                .for_each(|message| device.on_message(now, message, self.crowded));
            while device.next_deadline().is_some_and(|deadline| deadline <= time) {
                device.on_deadline(now);
            }
            if device.outputs().is_empty() && !transport.has_backlog() {
                return sent;
            }
        }
    }
}

pub struct Network {
    pub nodes: [Node; 2],
    pub now: Time,
    pub pool: &'static Pool,
    pub log: Vec<Sent>,
    pub loss: f64,
    pub repetition: f64,
    /// Each copy takes a millisecond, and up to this much more.
    pub jitter: Duration,
    /// The link clears the traffic class.
    pub bleaches: bool,
    pub random: Rng,
    in_flight: BTreeMap<(Time, u64), Sent>,
}

impl Network {
    /// Side 0 knows where side 1 is.
    pub fn new(seed: u64) -> Self {
        let pool = Pool::new();
        let mut nodes = [0, 1].map(|side| Node::new(side, seed, pool));
        nodes[0].device.set_endpoint(PEER, Path::to(nodes[1].address), START);
        Self {
            nodes,
            now: START,
            pool,
            log: Vec::new(),
            loss: 0.0,
            repetition: 0.0,
            jitter: Duration::ZERO,
            bleaches: false,
            random: Rng::with_seed(seed),
            in_flight: BTreeMap::new(),
        }
    }

    /// After a handshake that side 0 began, with every timer but the wipe at rest and the log empty.
    pub fn connected() -> Self {
        let mut network = Self::new(1);
        network.send(0, &[vec![1; 16]]);
        network.run(secs(11.0));
        assert_eq!(network.nodes[1].delivered.drain(..).len(), 1);
        network.log.clear();
        network
    }

    pub fn elapsed(&self) -> Duration {
        self.now.since(START)
    }

    pub fn send(&mut self, side: usize, packets: &[Vec<u8>]) {
        self.turn(side, &[], packets);
    }

    pub fn inject(&mut self, side: usize, datagrams: &[Sent]) {
        self.turn(side, datagrams, &[]);
    }

    /// Seals one packet and keeps it off the link.
    pub fn intercept(&mut self, side: usize) -> Sent {
        let loss = std::mem::replace(&mut self.loss, 1.0);
        self.send(side, &[vec![7; 32]]);
        self.loss = loss;
        self.log.pop().unwrap()
    }

    fn turn(&mut self, side: usize, arrived: &[Sent], packets: &[Vec<u8>]) {
        for (path, class, bytes) in self.nodes[side].turn(self.now, arrived, packets) {
            let sent = Sent { at: self.elapsed(), side, from: self.nodes[side].address, path, class, bytes };
            let copies = 1 + usize::from(self.random.f64() < self.repetition);
            for _ in 0..copies {
                if self.random.f64() >= self.loss {
                    let arrival = self.now + secs(0.001) + self.jitter.mul_f64(self.random.f64());
                    let class = if self.bleaches { 0 } else { class };
                    let place = (self.log.len() * 2 + copies) as u64;
                    self.in_flight.insert((arrival, place), Sent { class, ..sent.clone() });
                }
            }
            self.log.push(sent);
        }
    }

    pub fn run(&mut self, span: Duration) {
        let end = self.now + span;
        loop {
            let later = self.in_flight.split_off(&(self.now, u64::MAX));
            let due = std::mem::replace(&mut self.in_flight, later);
            for side in 0..2 {
                let for_side = |sent: &&Sent| sent.path.socket_address() == self.nodes[side].address;
                let arrived: Vec<_> = due.values().filter(for_side).cloned().collect();
                self.inject(side, &arrived);
            }
            if self.now == end {
                return;
            }
            let deadlines = self.nodes.iter().filter_map(|node| node.device.next_deadline());
            self.now = deadlines.chain(self.in_flight.keys().next().map(|key| key.0)).fold(end, Time::min);
        }
    }

    /// When `side` sent messages of this kind, in seconds since the start.
    pub fn times(&self, side: usize, kind: u8) -> Vec<f64> {
        let matching = self.log.iter().filter(|sent| sent.side == side && sent.bytes[0] == kind);
        matching.map(|sent| sent.at.as_secs_f64()).collect()
    }
}
