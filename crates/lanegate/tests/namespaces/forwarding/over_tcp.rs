//! The tunnel over TCP, against wireguard-go behind a proxy that speaks the same framing.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream, UdpSocket};
use std::sync::OnceLock;

use crate::support::hub::{Hub, SERVER};
use crate::support::lab::{Host, PATIENCE, eventually};
use crate::support::site::{Extra, Site};
use crate::support::variant::{Driver, Variant, on_each_variant};

on_each_variant!(
    a_client_with_udp_blocked_connects,
    slow_and_silent_connections_hold_up_no_other,
    the_gateway_dials_and_dials_again,
);

const BLOCK_UDP: &str =
    "nft 'add table inet block; add chain inet block out { type filter hook output priority 0; }
                              add rule inet block out oifname eth0 meta l4proto udp drop'";

/// Passes datagrams between `stream` and `socket` while `work` runs. The socket connects to its first sender.
fn with_proxy(stream: TcpStream, socket: &UdpSocket, work: impl FnOnce()) {
    struct Closer<'a>(&'a TcpStream, &'a OnceLock<()>);
    impl Drop for Closer<'_> {
        fn drop(&mut self) {
            let _ = (self.0.shutdown(Shutdown::Both), self.1.set(()));
        }
    }
    let is_over = OnceLock::new();
    stream
        .set_nodelay(true)
        .and(socket.set_read_timeout(Some(crate::support::traffic::SILENCE / 10)))
        .unwrap();
    std::thread::scope(|scope| {
        let _closer = Closer(&stream, &is_over);
        scope.spawn(|| {
            let mut frame = vec![0; 65_535];
            while is_over.get().is_none() {
                let Ok((len, sender)) = socket.recv_from(&mut frame[2..]) else { continue };
                frame[..2].copy_from_slice(&(len as u16).to_be_bytes());
                let _ = socket.connect(sender).and_then(|()| (&stream).write_all(&frame[..2 + len]));
            }
        });
        scope.spawn(|| {
            let (mut prefix, mut datagram) = ([0; 2], Vec::new());
            while (&stream).read_exact(&mut prefix).is_ok() {
                datagram.resize(u16::from_be_bytes(prefix).into(), 0);
                let _ = (&stream).read_exact(&mut datagram).and_then(|()| socket.send(&datagram));
            }
        });
        work();
    });
}

fn dial(host: &Host) -> TcpStream {
    host.enter(|| TcpStream::connect_timeout(&"198.51.100.1:443".parse().unwrap(), PATIENCE).unwrap())
}

fn hub_with_alice_behind_a_proxy(variant: Variant) -> (Hub, UdpSocket) {
    let hub = Hub::before_up(variant, "ListenTCP = 443\nNAT = wan\nRelay = on", "");
    hub.lab.up(&hub.gateway, &hub.link, &hub.config);
    hub.alice.sh(&format!(
        "{BLOCK_UDP}; wg set {} peer {} endpoint 127.0.0.1:5000",
        hub.lab.link("a"),
        hub.gateway_keys.public
    ));
    let socket = hub.alice.udp("127.0.0.1:5000");
    (hub, socket)
}

fn a_client_with_udp_blocked_connects(variant: Variant) {
    let (hub, socket) = hub_with_alice_behind_a_proxy(variant);
    hub.bob.ping("10.9.0.1");
    // The second connection takes over the session.
    for _ in 0..2 {
        let stream = dial(&hub.alice);
        let source = stream.local_addr().unwrap().to_string();
        with_proxy(stream, &socket, || {
            hub.alice.ping(SERVER[0]);
            hub.alice.exchange_file(&hub.internet, SERVER[0], 2 << 20);
            hub.bob.exchange_file(&hub.alice, "fd09::2", 1 << 20);
            // A DPDK port's connections are in our own TCP stack, and end with its process.
            if variant.driver != Driver::Dpdk {
                std::thread::scope(|scope| {
                    scope.spawn(|| hub.alice.exchange_file(&hub.internet, SERVER[0], 8 << 20));
                    hub.gateway.sh(&format!("lanegate upgrade {}", hub.link));
                });
                hub.alice.ping(SERVER[0]);
            }
            assert!(hub.gateway.sh(&format!("wg show {} endpoints", hub.link)).contains(&source));
        });
    }
}

fn slow_and_silent_connections_hold_up_no_other(variant: Variant) {
    let (hub, socket) = hub_with_alice_behind_a_proxy(variant);
    let mut idlers: Vec<_> = (0..40).map(|_| dial(&hub.bob)).collect();
    for (count, idler) in idlers.iter_mut().enumerate() {
        idler.write_all(&[0xff, 0xff, 0, 0, 0, 0][..count % 7]).unwrap();
    }
    // Alice connects, and then reads nothing of the flood that is sent to her.
    let stalled = dial(&hub.alice);
    hub.alice.run("ping -c 1 -W 0.1 10.9.0.1");
    let (initiation, sender) = crate::support::traffic::receive(&socket);
    (&stalled).write_all(&[&[0, 148], &initiation[..]].concat()).unwrap();
    let mut response = [0; 2 + 92];
    (&stalled).read_exact(&mut response).and_then(|()| socket.send_to(&response[2..], sender)).unwrap();
    let (data, _) = crate::support::traffic::receive(&socket);
    (&stalled).write_all(&[&(data.len() as u16).to_be_bytes(), &data[..]].concat()).unwrap();

    let flood = hub.gateway.udp("10.9.0.1:0");
    let sent_to_alice = || {
        hub.gateway
            .sh(&format!("wg show {} transfer | sed -n 1p | cut -f3", hub.link))
            .parse::<usize>()
            .unwrap()
    };
    eventually("far more than any buffer has been sent", || {
        (0..5000).for_each(|_| drop(flood.send_to(&[0; 1300], "10.9.0.2:9")));
        sent_to_alice() > 16 << 20
    });
    hub.bob.exchange_file(&hub.internet, SERVER[0], 1 << 20);
    with_proxy(dial(&hub.alice), &socket, || hub.alice.ping(SERVER[0]));
    stalled.set_read_timeout(Some(crate::support::traffic::SILENCE)).unwrap();
    let mut kept = Vec::new();
    let _ = (&stalled).read_to_end(&mut kept);
    assert!((1..8 << 20).contains(&kept.len()), "{} bytes were kept for her", kept.len());
}

fn the_gateway_dials_and_dials_again(variant: Variant) {
    for address in ["198.51.100.2:443", "[2001:db8::2]:443"] {
        let site = Site::new(
            variant,
            Extra {
                peer: &format!("Endpoint = tcp://{address}\nPersistentKeepalive = 1"),
                ..Extra::default()
            },
        );
        site.remote.sh(BLOCK_UDP);
        let listener = site.remote.listen(address);
        listener.set_nonblocking(true).unwrap();
        for _ in 0..2 {
            let (socket, mut accepted) = (site.remote.udp("127.0.0.1:0"), None);
            socket.connect("127.0.0.1:51821").unwrap();
            eventually("the gateway dials", || {
                accepted = listener.accept().ok();
                accepted.is_some()
            });
            with_proxy(accepted.unwrap().0, &socket, || {
                site.host.ping("10.9.0.2");
                site.host.exchange_file(&site.remote, "10.9.0.2", 1 << 20);
            });
        }
    }
}
