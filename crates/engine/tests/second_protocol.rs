//! A tunnel protocol that is not WireGuard gets routing, relay and NAT from the engine as it is.
//!
//! A message is the tunnel's number, then the packet with every bit flipped. The number alone is a
//! greeting, from which the control plane learns where the peer is, and which it sends back.

use std::collections::HashMap;
use std::net::SocketAddrV4;

use etherparse::{NetSlice, PacketBuilder, SlicedPacket, TransportSlice};
use lanegate_engine::{Architecture, EngineCommand, EngineConfig, EngineHandle, ThreadPlan, Threads};
use lanegate_packet::ethernet::Mac;
use lanegate_packet::tunnel::{
    Context, ControlOutput, ControlPlane, DataPlane, Datagram, Inner, Punted, TunnelId,
};
use lanegate_packet::{DropReason, Now, Path, Pool, Time};
use lanegate_ports::Queue;
use lanegate_ports::memory::cable;
use lanegate_router::{DeviceInfo, NatConfig, PortConfig, Role, Route, RouterChange, Uplink};

#[derive(Default)]
struct Flip {
    paths: HashMap<TunnelId, Path>,
    punted: Punted<(TunnelId, Path), ()>,
}

fn flip(bytes: &mut [u8]) {
    bytes.iter_mut().for_each(|byte| *byte = !*byte);
}

impl DataPlane for Flip {
    type Command = (TunnelId, Path);
    type Message = (TunnelId, Path);
    type Event = ();
    type Inbound = Vec<Inner>;
    type Outbound = Vec<Datagram>;
    type Cipher = ();

    const OVERHEAD: usize = 1;

    fn is_control(datagram: &[u8]) -> bool {
        datagram.len() == 1
    }

    fn for_workers(self, count: usize) -> Vec<Self> {
        (0..count).map(|_| Self::default()).collect()
    }

    fn apply(&mut self, (tunnel, path): Self::Command) {
        self.paths.insert(tunnel, path);
    }

    fn punted(&mut self) -> &mut Punted<Self::Message, ()> {
        &mut self.punted
    }

    fn look_up_keys(&mut self, datagrams: &mut Vec<Datagram>, batch: &mut Vec<Inner>, context: &mut Context) {
        for Datagram { mut frame, path, .. } in datagrams.drain(..) {
            let tunnel = TunnelId(frame[0].into());
            frame.pull_front(1);
            if frame.is_empty() {
                self.punted.messages.push((tunnel, path));
                context.sink.recycle(frame);
            } else {
                batch.push(Inner { frame, tunnel, ecn: 0 });
            }
        }
    }

    fn decrypt((): &mut (), batch: &mut Vec<Inner>) {
        batch.iter_mut().for_each(|packet| flip(&mut packet.frame));
    }

    fn check_replay(&mut self, batch: &mut Vec<Inner>, packets: &mut Vec<Inner>, _: &mut Context) {
        packets.append(batch);
    }

    fn endpoint(&self, tunnel: TunnelId) -> Option<Path> {
        self.paths.get(&tunnel).copied()
    }

    fn has_backlog(&self) -> bool {
        false
    }

    fn assign_nonces(
        &mut self,
        packets: &mut Vec<Inner>,
        _: usize,
        batch: &mut Vec<Datagram>,
        _: &mut Context,
    ) {
        for Inner { mut frame, tunnel, .. } in packets.drain(..) {
            frame.push_front(1).unwrap()[0] = tunnel.0 as u8;
            batch.push(Datagram { frame, path: self.paths[&tunnel], class: 0 });
        }
    }

    fn encrypt((): &mut (), batch: &mut Vec<Datagram>) {
        batch.iter_mut().for_each(|datagram| flip(&mut datagram.frame[1..]));
    }

    fn emit(batch: &mut Vec<Datagram>, datagrams: &mut Vec<Datagram>) {
        datagrams.append(batch);
    }
}

#[derive(Default)]
struct Greeter(Vec<ControlOutput<(TunnelId, Path)>>);

impl ControlPlane for Greeter {
    type Data = Flip;

    fn on_message(&mut self, _: Now, (tunnel, path): (TunnelId, Path), _: bool) {
        self.0.extend([
            ControlOutput::Command((tunnel, path)),
            ControlOutput::Send { message: vec![tunnel.0 as u8], path, class: 0, is_expendable: false },
        ]);
    }

    fn on_event(&mut self, _: Now, (): ()) {}

    fn next_deadline(&self) -> Option<Time> {
        None
    }

    fn on_deadline(&mut self, _: Now) {}

    fn outputs(&mut self) -> &mut Vec<ControlOutput<(TunnelId, Path)>> {
        &mut self.0
    }
}

const OUR_MAC: Mac = Mac([2, 0, 0, 0, 0, 1]);
const THEIR_MAC: Mac = Mac([2, 0, 0, 0, 0, 2]);
const CAPACITY: usize = 8192;
const WAN: usize = 0;
const LAN: usize = 1;
const GATEWAY: &str = "198.51.100.2:7000";
const ALICE: &str = "10.9.0.1:5000";
const BOB: &str = "10.9.0.2:5000";

#[derive(Debug, PartialEq)]
struct Udp {
    from: SocketAddrV4,
    to: SocketAddrV4,
    ttl: u8,
    data: Vec<u8>,
}

fn udp(from: &str, to: &str, ttl: u8) -> Udp {
    Udp { from: from.parse().unwrap(), to: to.parse().unwrap(), ttl, data: b"hello".into() }
}

fn endpoint(peer: u8) -> String {
    format!("192.0.2.{peer}:7000")
}

impl Udp {
    fn bytes(&self) -> Vec<u8> {
        let (ip, mut bytes) =
            (PacketBuilder::ipv4(self.from.ip().octets(), self.to.ip().octets(), self.ttl), Vec::new());
        ip.udp(self.from.port(), self.to.port()).write(&mut bytes, &self.data).unwrap();
        bytes
    }

    fn in_frame(frame: &[u8]) -> Option<Self> {
        let packet = SlicedPacket::from_ethernet(frame).unwrap();
        let (NetSlice::Ipv4(ip), TransportSlice::Udp(udp)) = (packet.net?, packet.transport?) else {
            return None;
        };
        let from = SocketAddrV4::new(ip.header().source_addr(), udp.source_port());
        let to = SocketAddrV4::new(ip.header().destination_addr(), udp.destination_port());
        Some(Self { from, to, ttl: ip.header().ttl(), data: udp.payload().into() })
    }

    fn sealed(&self, peer: u8) -> Vec<u8> {
        std::iter::once(peer).chain(self.bytes().into_iter().map(|byte| !byte)).collect()
    }

    fn sent_by(&self, peer: u8) -> Self {
        Self { data: self.sealed(peer), ..udp(&endpoint(peer), GATEWAY, 64) }
    }

    fn sent_to(&self, peer: u8) -> Self {
        Self { data: self.sealed(peer), ..udp(GATEWAY, &endpoint(peer), 64) }
    }
}

struct Gateway {
    control: EngineHandle<Greeter>,
    threads: Threads<Greeter>,
    cables: [Queue; 2],
    context: Context,
}

impl Gateway {
    /// Starts a gateway with two peers whose endpoints it has learned from their greetings.
    fn start(changes: Vec<RouterChange>) -> Self {
        Self::with_plan(ThreadPlan::default(), changes)
    }

    fn with_plan(plan: ThreadPlan, changes: Vec<RouterChange>) -> Self {
        let port = |index, role, address: &str, neighbour: &str, routed: &str| {
            let (addresses, via) = (vec![address.parse().unwrap()], neighbour.parse().unwrap());
            let routes = vec![Route { prefix: routed.parse().unwrap(), via: Some(via) }];
            let config = PortConfig {
                role,
                mtu: 1500,
                vlan: None,
                addresses,
                routes,
                neighbours: vec![(via, THEIR_MAC)],
            };
            (
                config,
                DeviceInfo {
                    index,
                    mac: OUR_MAC,
                    finishes_checksums: false,
                    kernel_link: None,
                    host_link: None,
                },
            )
        };
        let ports = vec![
            port(WAN, Role::Outside, "198.51.100.2/24", "198.51.100.1", "0.0.0.0/0"),
            port(LAN, Role::Inside, "10.1.0.1/24", "10.1.0.2", "10.2.0.0/16"),
        ];
        let ([wan, wan_cable], [lan, lan_cable], pool) = (cable(CAPACITY), cable(CAPACITY), Pool::new());
        let layout = EngineConfig {
            plan,
            host: Vec::new(),
            ports,
            devices: vec![vec![wan], vec![lan]],
            mirror_support: None,
            tunnel_mtu: 1400,
            pool,
        };
        let (control, threads) = lanegate_engine::start(Greeter::default(), Flip::default(), layout).unwrap();
        let allowed = [1, 2]
            .map(|peer| RouterChange::Allow(format!("10.9.0.{peer}/32").parse().unwrap(), TunnelId(peer)));
        let changes = changes.into_iter().chain(allowed).chain([RouterChange::ListenPort(7000)]);
        control.call(|_, _, orders| orders.extend(changes.map(EngineCommand::Router)));

        let mut gateway = Self {
            control,
            threads,
            cables: [wan_cable, lan_cable],
            context: Context::new(pool.allocator()),
        };
        for peer in [1, 2] {
            let greeting = |from: &str, to: &str| Udp { data: vec![peer], ..udp(from, to, 64) };
            let answers = gateway.pass(WAN, &greeting(&endpoint(peer), GATEWAY));
            assert_eq!(answers, [(WAN, greeting(GATEWAY, &endpoint(peer)))]);
        }
        gateway
    }

    /// The second call returns only once the control thread has finished the turn of the first.
    fn let_control_catch_up(&self) {
        (0..2).for_each(|_| self.control.call(|_, _, _| ()));
    }

    fn put(&mut self, cable: usize, packet: &Udp) {
        let frame = [&OUR_MAC.0[..], &THEIR_MAC.0, &[8, 0], &packet.bytes()].concat();
        let mut frames = vec![self.context.allocator.copy(&frame).unwrap()];
        self.cables[cable].sender.send(&mut frames, &mut self.context);
    }

    /// Puts a packet on a cable, and returns all the UDP that comes of it.
    fn pass(&mut self, cable: usize, packet: &Udp) -> Vec<(usize, Udp)> {
        self.put(cable, packet);
        self.run_workers()
    }

    /// Steps the workers until they are idle. A pipeline's crypto workers do nothing meanwhile.
    fn run_workers(&mut self) -> Vec<(usize, Udp)> {
        for _ in 0..2 {
            self.let_control_catch_up();
            for worker in self.threads.workers.iter_mut().rev() {
                while worker.step().unwrap() {}
            }
        }
        let mut frames = Vec::new();
        let mut sent = Vec::new();
        for (at, cable) in self.cables.iter_mut().enumerate() {
            (0..CAPACITY / 64).for_each(|_| cable.receiver.receive(&mut frames, &mut self.context).unwrap());
            sent.extend(frames.drain(..).filter_map(|frame| Some((at, Udp::in_frame(&frame)?))));
        }
        sent
    }
}

#[test]
fn it_is_routed_and_its_sources_are_checked() {
    let (mut gateway, printer) = (Gateway::start(Vec::new()), "10.2.0.5:631");
    assert_eq!(gateway.pass(WAN, &udp(ALICE, printer, 64).sent_by(1)), [(LAN, udp(ALICE, printer, 63))]);
    assert_eq!(gateway.pass(LAN, &udp(printer, BOB, 64)), [(WAN, udp(printer, BOB, 63).sent_to(2))]);
    assert_eq!(gateway.pass(WAN, &udp(ALICE, printer, 64).sent_by(2)), []);
    assert_eq!(gateway.threads.workers[0].drops().get(DropReason::SourceNotAllowed), 1);
}

#[test]
fn it_is_relayed() {
    let mut gateway = Gateway::start(vec![RouterChange::Relay(true)]);
    assert_eq!(gateway.pass(WAN, &udp(ALICE, BOB, 64).sent_by(1)), [(WAN, udp(ALICE, BOB, 63).sent_to(2))]);
    assert_eq!(gateway.pass(WAN, &udp(BOB, ALICE, 64).sent_by(2)), [(WAN, udp(BOB, ALICE, 63).sent_to(1))]);
}

#[test]
fn it_is_translated() {
    let (outside, server) = ("198.51.100.2:61000", "203.0.113.7:53");
    let addresses = vec!["198.51.100.2".parse().unwrap()];
    let nat = NatConfig {
        uplinks: vec![Uplink { port: WAN as u16, addresses }],
        ports: 61000..=61000,
        forwards: Vec::new(),
    };
    let mut gateway = Gateway::start(vec![RouterChange::Nat(Some(Box::new(nat)))]);
    assert_eq!(gateway.pass(WAN, &udp(ALICE, server, 64).sent_by(1)), [(WAN, udp(outside, server, 63))]);
    assert_eq!(gateway.pass(WAN, &udp(server, outside, 64)), [(WAN, udp(server, ALICE, 63).sent_to(1))]);
    assert_eq!(gateway.pass(WAN, &udp("203.0.113.8:53", outside, 64)), []);
}

#[test]
fn stalled_crypto_workers_cost_data_but_neither_order_nor_greetings() {
    let mut gateway =
        Gateway::with_plan(ThreadPlan::new(Architecture::Pipeline, 8), vec![RouterChange::Relay(true)]);
    let numbered = |number: u32| Udp { data: number.to_be_bytes().into(), ..udp(ALICE, BOB, 64) }.sent_by(1);
    let greeting = Udp { data: vec![3], ..udp(&endpoint(3), GATEWAY, 64) };
    let (mut answers, entrance) = (Vec::new(), 1);
    for number in 0..100_000 {
        gateway
            .put(WAN, &if number == 50_000 { Udp { data: vec![3], ..greeting } } else { numbered(number) });
        if number % 1000 == 999 {
            answers.extend(gateway.run_workers());
            while gateway.threads.workers[entrance].handle_overload().unwrap() {}
        }
    }
    assert_eq!(answers, [(WAN, Udp { data: vec![3], ..udp(GATEWAY, &endpoint(3), 64) })]);
    let shed = gateway.threads.workers[entrance].drops().get(DropReason::Overload) as usize;

    let mut numbers = Vec::new();
    for _ in 0..20 {
        while gateway.threads.crypto_workers[0].step() {}
        let last_four = |(_, sent): (usize, Udp)| !u32::from_be_bytes(*sent.data.last_chunk().unwrap());
        numbers.extend(gateway.run_workers().into_iter().map(last_four));
    }
    assert!(numbers.is_sorted() && numbers.len() <= CAPACITY + 32 * 64);
    assert_eq!(numbers.len() + shed, 100_000 - 1);
}

#[test]
fn expendable_replies_that_find_no_room_are_counted() {
    const REPLIES: usize = 5000;
    let mut gateway = Gateway::start(Vec::new());
    let path = Path::to(endpoint(1).parse().unwrap());
    let reply = move |_| ControlOutput::Send { message: vec![1], path, class: 0, is_expendable: true };
    gateway.control.call(move |greeter, _, _| greeter.0.extend((0..REPLIES).map(reply)));
    let sent = gateway.run_workers().len();
    let counters = std::thread::scope(|scope| {
        let report = scope.spawn(|| gateway.control.synchronize());
        while !report.is_finished() {
            gateway.threads.workers[0].step().unwrap();
            std::thread::yield_now();
        }
        report.join().unwrap()
    });
    let counted = counters.drops.get(DropReason::ReplyQueueFull) as usize;
    assert!(counted > 0 && sent + counted == REPLIES, "{sent} sent, {counted} counted");
}
