//! WireGuard and ESP in one engine on real threads, with the test as the LAN and as the far ends.

use std::collections::HashSet;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use etherparse::PacketBuilder;
use lanegate_dataplane::protocols::Protocols;
use lanegate_engine::{Architecture, EngineCommand, EngineConfig, ThreadPlan};
use lanegate_esp::*;
use lanegate_packet::ethernet::Mac;
use lanegate_packet::tunnel::{Context, TunnelId};
use lanegate_packet::{Frame, Path, Pool};
use lanegate_ports::memory::cable;
use lanegate_router::{DeviceInfo, Listener, Listeners, PortConfig, Role, RouterChange};
use lanegate_wireguard::SecretKey;

const MAC: Mac = Mac([2, 0, 0, 0, 0, 1]);
const FAR: [u8; 4] = [192, 0, 2, 2];
const PACKETS: u32 = 100_000;
/// The most packets in flight: too few to fill a mailbox.
const WINDOW: u32 = 1000;
const IP_END: usize = 34;

/// The SA with SPI `n` is for the network 10.n.0.0/16, in both directions.
fn sa(spi: u8) -> Sa {
    let keys = Keys::new(Suite::AesGcm, &[spi; 20], &[]).unwrap();
    Sa::new(spi.into(), keys, Path { via: NATIVE, ..Path::to((FAR, 0).into()) })
}

fn port(index: usize, role: Role, address: &str, neighbour: [u8; 4]) -> (PortConfig, DeviceInfo) {
    let (addresses, neighbours) = (vec![address.parse().unwrap()], vec![(IpAddr::from(neighbour), MAC)]);
    let device =
        DeviceInfo { index, mac: MAC, finishes_checksums: false, kernel_link: None, host_link: None };
    (PortConfig { role, mtu: 1500, vlan: None, addresses, routes: Vec::new(), neighbours }, device)
}

/// A frame from the LAN to a network, or with `relayed`, from the tunnel of SPI 3.
fn frame(to: u8, number: u32, relayed: Option<(&Cipher, u32)>) -> Vec<u8> {
    let (ethernet, mut bytes) = (|| PacketBuilder::ethernet2([2; 6], MAC.0), Vec::new());
    let from = [10, if relayed.is_some() { 3 } else { 1 }, 0, 2];
    ethernet().ipv4(from, [10, to, 0, 2], 64).udp(1, 9).write(&mut bytes, &number.to_be_bytes()).unwrap();
    let Some((cipher, sequence)) = relayed else { return bytes };
    let mut message =
        [&[0, 0, 0, 3], &sequence.to_be_bytes()[..], &[0; 8], &bytes[14..], &[1, 2, 2, 4], &[0; 16]].concat();
    cipher.seal(sequence.into(), None, &mut message);
    bytes.clear();
    ethernet().ipv4(FAR, [192, 0, 2, 1], 64).write(&mut bytes, IP_PROTOCOL.into(), &message).unwrap();
    bytes
}

/// Every queue of both ports has packets for the SA with SPI 2, among others for a WireGuard peer.
fn an_sa_leaves_in_order(architecture: Architecture, threads: usize) {
    let (plan, pool) = (ThreadPlan::new(architecture, threads), Pool::new());
    let cables =
        || (0..plan.queues()).map(|_| cable(4 * WINDOW as usize).into()).unzip::<_, _, Vec<_>, Vec<_>>();
    let ((lan_ends, mut lan), (wan_ends, mut wan)) = (cables(), cables());
    let ports = vec![
        port(0, Role::Inside, "10.1.0.1/24", [10, 1, 0, 2]),
        port(1, Role::Outside, "192.0.2.1/24", FAR),
    ];
    let devices = vec![lan_ends, wan_ends];
    let config =
        EngineConfig { plan, host: Vec::new(), ports, devices, mirror_support: None, tunnel_mtu: 1400, pool };
    let (control, data) = Protocols::new(GcmLibrary::Ring);
    let (engine, threads) = lanegate_engine::start(control, data, config).unwrap();
    threads.spawn(&[], |error| panic!("{error}")).unwrap();
    engine.call(|protocols, now, commands| {
        let all = Selector::between("0.0.0.0/0".parse().unwrap(), "0.0.0.0/0".parse().unwrap());
        for spi in [2, 3] {
            let inbound = vec![InboundSa { sa: sa(spi), selectors: vec![(all, true)] }];
            let config = TunnelConfig { inbound, outbound: vec![(all, Action::Protect(sa(spi)))] };
            protocols.esp.set_tunnel(TunnelId(spi.into()), config, now);
        }
        protocols.wireguard.set_private_key(&SecretKey::new(&[1; 32]), now.time);
        protocols.wireguard.add_peer(TunnelId(4), SecretKey::new(&[2; 32]).public_key().unwrap());
        protocols.wireguard.set_endpoint(TunnelId(4), Path::to((FAR, 7).into()), now.time);
        protocols.set_up(true, now);
        let listeners = Listeners { table: vec![Listener::Ip(IP_PROTOCOL)], ..Listeners::default() };
        let allow = |id: u32| RouterChange::Allow(format!("10.{id}.0.0/16").parse().unwrap(), TunnelId(id));
        let others = [
            RouterChange::ListenPort(7),
            RouterChange::Relay(true),
            RouterChange::Listeners(listeners.into()),
        ];
        commands.extend((2..=4).map(allow).chain(others).map(EngineCommand::Router));
    });
    engine.synchronize();

    let [opener, sealer] = [2, 3].map(|spi| Cipher::new(&sa(spi).keys, GcmLibrary::Ring, &[0; 16]).unwrap());
    let (mut context, mut frames, deadline) =
        (Context::new(pool.allocator()), Vec::new(), Instant::now() + Duration::from_secs(60));
    let (mut sent, mut relayed, mut arrived, mut initiations) = (0, 0, HashSet::new(), 0);
    while arrived.len() < PACKETS as usize || initiations == 0 {
        assert!(
            Instant::now() < deadline,
            "{} have arrived: {:?}",
            arrived.len(),
            engine.synchronize().drops
        );
        while sent < PACKETS.min(arrived.len() as u32 + WINDOW) {
            let (is_relayed, queue) = (fastrand::bool(), fastrand::usize(..plan.queues()));
            let numbers = sent..PACKETS.min(sent + fastrand::u32(1..40));
            sent = numbers.end;
            for number in numbers {
                relayed += u32::from(is_relayed);
                let for_wireguard = (!is_relayed && number % 100 == 0).then(|| frame(4, 0, None));
                let bytes = [frame(2, number, is_relayed.then_some((&sealer, relayed)))]
                    .into_iter()
                    .chain(for_wireguard);
                frames.extend(bytes.map(|bytes| context.allocator.copy(&bytes).unwrap()));
            }
            (if is_relayed { &mut wan } else { &mut lan })[queue].sender.send(&mut frames, &mut context);
        }
        wan.iter_mut().for_each(|queue| queue.receiver.receive(&mut frames, &mut context).unwrap());
        for frame in frames.iter_mut().filter(|frame| frame[12..14] == [8, 0]) {
            if frame[23] != IP_PROTOCOL {
                assert_eq!(frame[IP_END + 8..][..4], [1, 0, 0, 0]);
                initiations += 1;
                continue;
            }
            let message = &mut frame[IP_END..];
            assert_eq!(
                u64::from_be_bytes(*message.first_chunk().unwrap()),
                2 << 32 | (arrived.len() as u64 + 1)
            );
            assert!(opener.open(None, message) && arrived.insert(message[44..48].to_vec()));
        }
        Frame::recycle(&mut frames);
        std::thread::yield_now();
    }
}

#[test]
fn under_single() {
    an_sa_leaves_in_order(Architecture::Single, 1);
}

#[test]
fn under_workers() {
    an_sa_leaves_in_order(Architecture::Workers, 3);
}

#[test]
fn under_a_pipeline() {
    [2, 4].into_iter().for_each(|threads| an_sa_leaves_in_order(Architecture::Pipeline, threads));
}
