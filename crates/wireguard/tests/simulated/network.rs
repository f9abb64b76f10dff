//! Two WireGuard nodes on a simulated clock, joined by a network that can lose, repeat and reorder datagrams.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use lanegate_handover::PacketState;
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
    pub control: WireGuardControl,
    pub address: SocketAddr,
    pub is_overloaded: bool,
    /// How long each call of `on_deadline`, which may make an initiation, keeps the control plane from the next.
    pub deadline_time: Duration,
    busy_until: Time,
    pub wall_start: Duration,
    pub delivered: Vec<Vec<u8>>,
    /// What [`Node::hand_over`] sets again, as the supervisor would.
    pub persistent_keepalive: u16,
    side: usize,
    random: Arc<Mutex<Rng>>,
    data: WireGuardData,
    cipher: <WireGuardData as DataPlane>::Cipher,
    context: Context,
}

/// A control plane with its keys and its peer, which is not up yet.
fn configured(side: usize, random: Arc<Mutex<Rng>>) -> (WireGuardControl, WireGuardData) {
    let (mut control, data) =
        WireGuardControl::new(Entropy::new(move |bytes| random.lock().unwrap().fill(bytes)));
    control.set_private_key(&private_key(side), START);
    control.add_peer(PEER, private_key(1 - side).public_key().unwrap());
    (control, data)
}

impl Node {
    pub fn new(side: usize, seed: u64, pool: &'static Pool) -> Self {
        let random = Arc::new(Mutex::new(Rng::with_seed(seed * 2 + side as u64)));
        let (mut control, data) = configured(side, random.clone());
        control.set_up(true, START);
        Self {
            control,
            address: SocketAddr::from(([192, 0, 2, side as u8 + 1], 51820)),
            is_overloaded: false,
            deadline_time: Duration::ZERO,
            busy_until: START,
            wall_start: Duration::from_secs(1_800_000_000),
            delivered: Vec::new(),
            persistent_keepalive: 0,
            side,
            random,
            data,
            cipher: Default::default(),
            context: Context::new(pool.allocator()),
        }
    }

    /// Replaces both planes with new ones, as an upgrade does.
    pub fn hand_over(&mut self, now: Time) {
        let bytes =
            PacketState { wireguard: self.control.export(), ..PacketState::default() }.encode().unwrap();
        (self.control, self.data) = configured(self.side, self.random.clone());
        self.control.set_persistent_keepalive(PEER, self.persistent_keepalive, now);
        self.control.import(&PacketState::decode(&bytes).unwrap().wireguard, true, now).unwrap();
    }

    pub fn drops(&self, reason: DropReason) -> u64 {
        self.context.sink.drops.get(reason) + self.control.drops().get(reason)
    }

    pub fn status(&self) -> PeerStatus {
        self.control.status(PEER, self.context.now).unwrap()
    }

    /// Runs the control plane and the data plane until neither has work, and returns what they sent.
    fn turn(&mut self, time: Time, arrived: &[Sent], packets: &[Vec<u8>]) -> Vec<(Path, u8, Vec<u8>)> {
        let now = Now { time, wall: self.wall_start + time.since(START) };
        let Self { control, data, cipher, context, .. } = self;
        context.now = time;
        let mut frame = |bytes: &[u8]| context.allocator.copy(bytes).unwrap();
        let arrival_path = |sent: &Sent| Path { local: sent.path.remote, ..Path::to(sent.from) };
        let mut datagrams: Vec<_> = arrived
            .iter()
            .map(|it| Datagram { frame: frame(&it.bytes), path: arrival_path(it), class: it.class })
            .collect();
        let mut packets: Vec<_> =
            packets.iter().map(|it| Inner { frame: frame(it), tunnel: PEER, ecn: 2 }).collect();
        let mut sent = Vec::new();
        loop {
            for output in control.outputs().drain(..) {
                match output {
                    ControlOutput::Command(command) => data.apply(command),
                    ControlOutput::Send { message, path, class, .. } => sent.push((path, class, message)),
                }
            }
            let mut inbound = <WireGuardData as DataPlane>::Inbound::default();
            let mut outbound = <WireGuardData as DataPlane>::Outbound::default();
            let mut decrypted = Vec::new();
            data.look_up_keys(&mut datagrams, &mut inbound, context);
            WireGuardData::decrypt(cipher, &mut inbound);
            data.check_replay(&mut inbound, &mut decrypted, context);
            self.delivered.extend(decrypted.iter().map(|inner| inner.frame.to_vec()));
            data.assign_nonces(&mut packets, 1420, &mut outbound, context);
            WireGuardData::encrypt(cipher, &mut outbound);
            WireGuardData::emit(&mut outbound, &mut datagrams);
            sent.extend(datagrams.drain(..).map(|it| (it.path, it.class, it.frame.to_vec())));
            context.sink.flush();

            data.punted().events.drain(..).for_each(|event| control.on_event(now, event));
            data.punted()
                .messages
                .drain(..)
                .for_each(|message| control.on_message(now, message, self.is_overloaded));
            while control.next_deadline().is_some_and(|deadline| deadline.max(self.busy_until) <= time) {
                control.on_deadline(now);
                self.busy_until = time + self.deadline_time;
            }
            if control.outputs().is_empty() && !data.has_backlog() {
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
    /// The network clears the traffic class.
    pub clears_class: bool,
    pub random: Rng,
    in_flight: BTreeMap<(Time, u64), Sent>,
}

impl Network {
    /// Only side 0 is given the other's endpoint.
    pub fn new(seed: u64) -> Self {
        let pool = Pool::new();
        let mut nodes = [0, 1].map(|side| Node::new(side, seed, pool));
        nodes[0].control.set_endpoint(PEER, Path::to(nodes[1].address), START);
        Self {
            nodes,
            now: START,
            pool,
            log: Vec::new(),
            loss: 0.0,
            repetition: 0.0,
            jitter: Duration::ZERO,
            clears_class: false,
            random: Rng::with_seed(seed),
            in_flight: BTreeMap::new(),
        }
    }

    /// A network after a handshake that side 0 began. Only the timer that erases keys runs, and the log is empty.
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

    /// Has `side` send one packet, and returns the resulting datagram instead of delivering it.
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
                    let class = if self.clears_class { 0 } else { class };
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
            let deadlines =
                self.nodes.iter().filter_map(|node| Some(node.control.next_deadline()?.max(node.busy_until)));
            self.now = deadlines.chain(self.in_flight.keys().next().map(|key| key.0)).fold(end, Time::min);
        }
    }

    /// When `side` sent messages of this kind, in seconds since the start.
    pub fn times(&self, side: usize, kind: u8) -> Vec<f64> {
        let matching = self.log.iter().filter(|sent| sent.side == side && sent.bytes[0] == kind);
        matching.map(|sent| sent.at.as_secs_f64()).collect()
    }
}
