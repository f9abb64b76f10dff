//! Two WireGuard gateways back to back on real threads, with the test as the wire between them.
//!
//! ```text
//! numbered packets ─► lan  sender  wan ─► every nonce is noted ─► wan  receiver  lan ─► the order is checked
//! ```

use std::collections::{HashMap, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use etherparse::PacketBuilder;
use lanegate_engine::{Architecture, EngineCommand, EngineConfig, EngineHandle, ThreadPlan, clock};
use lanegate_packet::ethernet::Mac;
use lanegate_packet::tunnel::{Context, ControlOutput, ControlPlane, TunnelId};
use lanegate_packet::{BURST, Frame, Now, Path, Pool, Time};
use lanegate_ports::Queue;
use lanegate_ports::memory::cable;
use lanegate_router::{PortConfig, Role, RouterChange};
use lanegate_wireguard::{
    Command, Entropy, Event, HandshakeMessage, SecretKey, WireGuardControl, WireGuardData,
};

const MAC: Mac = Mac([2, 0, 0, 0, 0, 1]);
/// How far sending may run ahead of the oldest packet in flight. That fills no queue, and a worker that loses its CPU
/// between numbering a batch and sending it stays within the replay window.
const WINDOW: u32 = 3072;
const PAYLOAD: usize = 42;
const REKEY_AGE: Duration = Duration::from_secs(120);
const PATIENCE: Duration = Duration::from_secs(30);

/// A control plane whose clock is behind the packets', so that each of its sessions is due for a rekey at once. It
/// then makes one every five seconds.
struct Behind(WireGuardControl, Duration);

impl Behind {
    fn own(&self, now: Now) -> Now {
        Now { time: Time(now.time.0 - self.1.as_nanos() as u64), ..now }
    }
}

impl ControlPlane for Behind {
    type Data = WireGuardData;

    fn on_message(&mut self, now: Now, message: HandshakeMessage, crowded: bool) {
        self.0.on_message(self.own(now), message, crowded);
    }

    fn on_event(&mut self, now: Now, event: Event) {
        self.0.on_event(self.own(now), event);
    }

    fn next_deadline(&self) -> Option<Time> {
        self.0.next_deadline().map(|deadline| deadline + self.1)
    }

    fn on_deadline(&mut self, now: Now) {
        self.0.on_deadline(self.own(now));
    }

    fn outputs(&mut self) -> &mut Vec<ControlOutput<Command>> {
        self.0.outputs()
    }
}

struct Gateway {
    control: EngineHandle<Behind>,
    lan: Vec<Queue>,
    wan: Vec<Queue>,
}

/// Gateway 1 sends, and gateway 2 receives.
fn start(own: u8, plan: ThreadPlan, pool: &'static Pool) -> Gateway {
    let other = 3 - own;
    let port = |index, role, address: String, neighbour: [u8; 4]| {
        let (addresses, neighbours) = (vec![address.parse().unwrap()], vec![(IpAddr::from(neighbour), MAC)]);
        let config = PortConfig { role, mtu: 1500, vlan: None, addresses, routes: Vec::new(), neighbours };
        (
            config,
            lanegate_router::DeviceInfo {
                index,
                mac: MAC,
                finishes_checksums: false,
                kernel_link: None,
                host_link: None,
            },
        )
    };
    let ports = vec![
        port(0, Role::Inside, format!("10.{own}.0.1/24"), [10, own, 0, 2]),
        port(1, Role::Outside, format!("192.0.2.{own}/24"), [192, 0, 2, other]),
    ];
    let cables =
        || (0..plan.queues()).map(|_| cable(4 * WINDOW as usize).into()).unzip::<_, _, Vec<_>, Vec<_>>();
    let ((lan_ends, lan), (wan_ends, wan)) = (cables(), cables());
    let devices = vec![lan_ends, wan_ends];
    let layout =
        EngineConfig { plan, host: Vec::new(), ports, devices, mirror_support: None, tunnel_mtu: 1420, pool };
    let (wireguard, data) = WireGuardControl::new(Entropy::new(fastrand::fill));
    let lag = if own == 1 { REKEY_AGE } else { Duration::ZERO };
    let (control, threads) = lanegate_engine::start(Behind(wireguard, lag), data, layout).unwrap();
    threads.spawn(&[], |error| panic!("{error}")).unwrap();
    control.call(move |behind, now, orders| {
        let (now, wireguard, tunnel) = (behind.own(now).time, &mut behind.0, TunnelId(0));
        wireguard.set_private_key(&SecretKey::new(&[own; 32]), now);
        wireguard.set_up(true, now);
        wireguard.add_peer(tunnel, SecretKey::new(&[other; 32]).public_key().unwrap());
        wireguard.set_endpoint(tunnel, Path::to(SocketAddr::from(([192, 0, 2, other], 7))), now);
        let behind_peer = format!("10.{other}.0.0/24").parse().unwrap();
        orders.extend(
            [RouterChange::ListenPort(7), RouterChange::Allow(behind_peer, tunnel)]
                .map(EngineCommand::Router),
        );
    });
    control.synchronize();
    Gateway { control, lan, wan }
}

/// For each session, a bit for each counter that it has used.
#[derive(Default)]
struct Nonces(HashMap<[u8; 4], Vec<u64>>);

impl Nonces {
    fn note(&mut self, frames: &[Frame]) {
        let messages = frames.iter().filter(|frame| frame[12..14] == [8, 0] && frame[PAYLOAD] == 4);
        let messages: Vec<_> = messages.map(|frame| &frame[PAYLOAD..]).collect();
        for run in messages.chunk_by(|one, other| one[4..8] == other[4..8]) {
            let used = self.0.entry(run[0][4..8].try_into().unwrap()).or_default();
            for counter in run.iter().map(|message| u64::from_le_bytes(message[8..16].try_into().unwrap())) {
                used.resize(used.len().max(counter as usize / 64 + 1), 0);
                assert_eq!(used[counter as usize / 64] >> (counter % 64) & 1, 0, "a nonce is used twice");
                used[counter as usize / 64] |= 1 << (counter % 64);
            }
        }
    }

    fn busy_sessions(&self) -> usize {
        self.0.values().filter(|used| used.len() > 1000).count()
    }
}

/// Sends at least `count` packets, and goes on until a second key has carried many. Each queue has one flow.
fn carry(architecture: Architecture, threads: usize, count: u32) {
    while clock::time().since(Time(0)) < REKEY_AGE {
        std::thread::sleep(Duration::from_secs(1));
    }
    let (plan, pool) = (ThreadPlan::new(architecture, threads), Pool::new());
    let [mut sender, mut receiver] = [1, 2].map(|own| start(own, plan, pool));
    let (mut context, mut frames, mut nonces, mut template) =
        (Context::new(pool.allocator()), Vec::new(), Nonces::default(), Vec::new());
    let builder = PacketBuilder::ethernet2([2; 6], MAC.0).ipv4([10, 1, 0, 2], [10, 2, 0, 2], 64).udp(1, 9);
    builder.write(&mut template, &[0; 18]).unwrap();
    let (mut sent, mut arrived, mut last_arrival) =
        (vec![0u32; plan.queues()], vec![0u32; plan.queues()], Instant::now());
    // Each burst in flight: its flow, that flow's count after it, and the count of all flows before it.
    let mut bursts = VecDeque::<(usize, u32, u32)>::new();
    loop {
        let (all_sent, all_arrived): (u32, u32) = (sent.iter().sum(), arrived.iter().sum());
        let is_enough = all_sent >= count && nonces.busy_sessions() >= 2;
        if is_enough && all_arrived == all_sent {
            return;
        }
        let drops = || [&sender, &receiver].map(|it| it.control.synchronize().drops);
        assert!(last_arrival.elapsed() < PATIENCE, "{all_arrived} of {all_sent} have arrived; {:?}", drops());
        while bursts.pop_front_if(|(flow, end, _)| arrived[*flow] >= *end).is_some() {}
        let oldest = bursts.front().map_or(all_sent, |(.., before)| *before);
        // Only a few packets may wait for the first handshake.
        if !is_enough && all_sent < oldest + if all_arrived == 0 { 1 } else { WINDOW } {
            let flow = fastrand::usize(..sent.len());
            for _ in 0..fastrand::usize(1..=if all_arrived == 0 { BURST } else { 8 * BURST }) {
                template[PAYLOAD] = flow as u8;
                template[PAYLOAD + 1..][..4].copy_from_slice(&sent[flow].to_ne_bytes());
                frames.push(context.allocator.copy(&template).unwrap());
                sent[flow] += 1;
            }
            bursts.push_back((flow, sent[flow], all_sent));
            sender.lan[flow].sender.send(&mut frames, &mut context);
        } else {
            std::thread::yield_now();
        }
        for queue in 0..sent.len() {
            let mut drain = |from: &mut Queue, frames: &mut Vec<Frame>| {
                (0..16).for_each(|_| from.receiver.receive(frames, &mut context).unwrap())
            };
            let [mut back, mut out] = [Vec::new(), Vec::new()];
            drain(&mut sender.wan[queue], &mut frames);
            drain(&mut receiver.wan[queue], &mut back);
            drain(&mut receiver.lan[queue], &mut out);
            nonces.note(&frames);
            // As a NIC would, it puts one peer's datagrams on one queue.
            receiver.wan[0].sender.send(&mut frames, &mut context);
            sender.wan[0].sender.send(&mut back, &mut context);
            for frame in out.iter().filter(|frame| frame[12..14] == [8, 0]) {
                let expected = &mut arrived[usize::from(frame[PAYLOAD])];
                assert_eq!(
                    frame[PAYLOAD + 1..][..4],
                    expected.to_ne_bytes(),
                    "packet {expected} is not the next"
                );
                *expected += 1;
            }
            last_arrival = if out.is_empty() { last_arrival } else { Instant::now() };
            Frame::recycle(&mut out);
        }
    }
}

#[test]
fn a_pipeline_with_one_crypto_worker_keeps_the_order_across_a_rekey() {
    carry(Architecture::Pipeline, 2, 10_000_000);
}

#[test]
fn a_pipeline_with_two_crypto_workers_keeps_the_order_across_a_rekey() {
    carry(Architecture::Pipeline, 4, 10_000_000);
}

#[test]
fn a_pipeline_with_eight_crypto_workers_keeps_the_order_across_a_rekey() {
    carry(Architecture::Pipeline, 10, 10_000_000);
}

#[test]
fn workers_that_share_a_session_repeat_no_nonce() {
    carry(Architecture::Workers, 4, 3_000_000);
}

#[test]
fn a_single_thread_repeats_no_nonce() {
    carry(Architecture::Single, 1, 1_000_000);
}
