//! A gateway restarts, and all its peers start a handshake at once. The peers run our WireGuard crate inside the test.

use std::net::{SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use lanegate_packet::tunnel::{Context, ControlOutput, ControlPlane, DataPlane, Datagram, TunnelId};
use lanegate_packet::{Now, Path, Pool, Time};
use lanegate_wireguard::{Entropy, PublicKey, SecretKey, WireGuardControl, WireGuardData};

use crate::support::bare::{Bare, Counter, wired};
use crate::support::lab::{Lab, eventually, while_stopped};

const PEERS: usize = 1000;
const BEHIND_ONE_ADDRESS: usize = 800;
const GATEWAY: TunnelId = TunnelId(0);

struct SimulatedPeer {
    device: WireGuardControl,
    transport: WireGuardData,
}

impl SimulatedPeer {
    fn new(key: &SecretKey, gateway: PublicKey, now: Time) -> Self {
        let (mut device, transport) = WireGuardControl::new(Entropy::new(fastrand::fill));
        device.set_private_key(key, now);
        device.set_up(true, now);
        device.add_peer(GATEWAY, gateway);
        device.set_endpoint(GATEWAY, Path::to(([198, 51, 100, 1], 51820).into()), now);
        device.set_persistent_keepalive(GATEWAY, 5, now);
        Self { device, transport }
    }

    /// Handles the messages that have arrived, and sends those that are due.
    fn poll(&mut self, socket: &UdpSocket, now: Now, context: &mut Context) {
        let (Self { device, transport }, mut bytes) = (self, [0; 256]);
        let send = |bytes: &[u8], to: SocketAddr| drop(socket.send_to(bytes, to));
        let mut datagrams = Vec::new();
        while let Ok((len, from)) = socket.recv_from(&mut bytes) {
            let frame = context.allocator.copy(&bytes[..len]).unwrap();
            datagrams.push(Datagram { frame, path: Path::to(from), class: 0 });
        }
        let (mut cipher, mut inbound, mut outbound, mut opened) = Default::default();
        loop {
            for output in device.outputs().drain(..) {
                match output {
                    ControlOutput::Command(command) => transport.apply(command),
                    ControlOutput::Send { message, path, .. } => send(&message, path.socket_address()),
                }
            }
            transport.look_up_keys(&mut datagrams, &mut inbound, context);
            WireGuardData::decrypt(&mut cipher, &mut inbound);
            transport.check_replay(&mut inbound, &mut opened, context);
            transport.assign_nonces(&mut Vec::new(), 1420, &mut outbound, context);
            WireGuardData::encrypt(&mut cipher, &mut outbound);
            WireGuardData::emit(&mut outbound, &mut datagrams);
            datagrams.drain(..).for_each(|it| send(&it.frame, it.path.socket_address()));
            context.sink.flush();
            transport.punted().events.drain(..).for_each(|event| device.on_event(now, event));
            transport.punted().messages.drain(..).for_each(|message| device.on_message(now, message, false));
            while device.next_deadline().is_some_and(|deadline| deadline <= now.time) {
                device.on_deadline(now);
            }
            if device.outputs().is_empty() {
                return;
            }
        }
    }
}

#[test]
fn a_thousand_peers_connect_at_once() {
    let lab = Lab::new();
    let [host, crowd] = wired(&lab);
    let gateway = Bare::new(&lab, &host, "g");
    let keys: Vec<_> =
        (0..PEERS).map(|_| SecretKey::new(&std::array::from_fn(|_| fastrand::u8(..)))).collect();
    let peers: String =
        keys.iter().map(|it| format!("[Peer]\nPublicKey = {}\n", it.public_key().unwrap())).collect();
    let config = format!("[Interface]\nPrivateKey = {}\nListenPort = 51820\n{peers}", gateway.keys.private);
    gateway.sh(&format!("ip link set $link up; wg setconf $link {}", lab.write("peers", config)));
    gateway.sh("ip route add 203.0.113.0/24 via 198.51.100.2");
    crowd.sh("ip route add local 203.0.113.0/24 dev lo");
    crowd.ping("198.51.100.1");
    let cookies = Counter::new(&crowd, "udp sport 51820 @th,64,8 3");

    // Each peer has a socket, which may be more than the usual limit on open files allows.
    let files = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    rustix::process::setrlimit(
        rustix::process::Resource::Nofile,
        rustix::process::Rlimit { current: files.maximum, ..files },
    )
    .unwrap();
    let sockets: Vec<_> = crowd.enter(|| {
        let address = |n: usize| format!("203.0.113.{}:0", 1 + (n + 1).saturating_sub(BEHIND_ONE_ADDRESS));
        (0..PEERS).map(|n| UdpSocket::bind(address(n)).unwrap()).collect()
    });
    sockets.iter().for_each(|socket| socket.set_nonblocking(true).unwrap());

    let (start, mut context) = (Instant::now(), Context::new(Pool::new().allocator()));
    let now = || {
        let elapsed = start.elapsed() + Duration::from_secs(1000);
        Now { time: Time::default() + elapsed, wall: elapsed }
    };
    let public = gateway.keys.public.parse().unwrap();
    let mut simulated: Vec<_> = keys.iter().map(|key| SimulatedPeer::new(key, public, now().time)).collect();
    let mut poll = || {
        for (peer, socket) in simulated.iter_mut().zip(&sockets) {
            let now = now();
            context.now = now.time;
            peer.poll(socket, now, &mut context);
        }
    };
    while_stopped(gateway.packet_process(), &mut poll);
    eventually("all are connected", || {
        poll();
        !gateway.ask("get=1").contains("last_handshake_time_sec=0\n")
    });
    assert_ne!(cookies.packets(), 0);
}
