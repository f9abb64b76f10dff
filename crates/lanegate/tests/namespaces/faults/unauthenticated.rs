//! What an unauthenticated sender can send to the gateway's UDP port: handshake floods, forgeries and replays.

use std::net::UdpSocket;

use blake2::digest::consts::U16;
use blake2::digest::{Digest, KeyInit, Mac};
use blake2::{Blake2s256, Blake2sMac};
use lanegate_wireguard::PublicKey;

use super::wiretap::{GATEWAY, TAP, Wiretap};
use super::{Drops, during_flood};
use crate::support::hub::Hub;
use crate::support::lab::Keys;
use crate::support::site::{Extra, Site};
use crate::support::traffic::{receive, stays_silent};
use crate::support::variant::{Driver, Variant};

/// Enough initiations to load the handshake queue, which holds 512, and too few to fill it on a slow machine.
const BURST: usize = 800;
const FILE_LEN: usize = 1 << 20;

/// An initiation of random bytes, with a valid mac1 for this key.
fn initiation_for(keys: &Keys) -> Vec<u8> {
    let mut message = vec![1, 0, 0, 0];
    message.resize_with(116, || fastrand::u8(..));
    let PublicKey(public) = keys.public.parse().unwrap();
    let key = Blake2s256::new().chain_update(b"mac1----").chain_update(public).finalize();
    let mac1 = Blake2sMac::<U16>::new_from_slice(&key).unwrap().chain_update(&message).finalize();
    [&message[..], &mac1.into_bytes(), &[0; 16]].concat()
}

/// Alice is connected before the flood and Bob is not. Both must get through once it counts as `reason`.
/// Returns the flood's socket.
fn flood_beside_clients(hub: &Hub, initiation: &[u8], reason: &str) -> UdpSocket {
    hub.lab.up(&hub.gateway, &hub.link, &hub.config);
    hub.alice.ping("10.9.0.1");
    let flooder = hub.internet.udp("203.0.113.9:0");
    let burst = || (0..BURST).for_each(|_| drop(flooder.send_to(initiation, GATEWAY)));
    during_flood(burst, || {
        Drops(&hub.gateway, &hub.link).await_some(reason);
        hub.alice.exchange_file(&hub.gateway, "10.9.0.1", FILE_LEN);
        hub.bob.ping("10.9.0.1");
    });
    flooder
}

#[test]
fn a_flood_with_a_wrong_mac1_gets_no_answer_and_keeps_no_one_out() {
    let hub = Hub::before_up(Driver::Xdp, "", "");
    let flooder = flood_beside_clients(&hub, &initiation_for(&Keys::new()), "bad_mac1");
    assert!(stays_silent(&flooder));
    assert_eq!(Drops(&hub.gateway, &hub.link).of("bad_handshake"), 0, "a key agreement was spent on it");
}

#[test]
fn a_flood_with_a_valid_mac1_gets_cookies_and_keeps_no_one_out() {
    let hub = Hub::before_up(Driver::Kernel, "", "");
    let flooder = flood_beside_clients(&hub, &initiation_for(&hub.gateway_keys), "cookie_needed");
    let (answer, _) = receive(&flooder);
    assert_eq!((answer[0], answer.len()), (3, 64));
    assert_eq!(Drops(&hub.gateway, &hub.link).of("bad_mac1"), 0);
}

/// The attackers' source ports spread the copies over the workers, which must share one replay window.
#[test]
fn forged_and_replayed_data_is_counted_and_changes_nothing() {
    const ATTACKERS: u64 = 16;
    let variant = Variant { driver: Driver::Kernel, architecture: "workers", threads: 3 };
    let site = Site::new(variant, Extra::default());
    let (wiretap, drops) = (Wiretap::new(&site), Drops(&site.gateway, &site.link));
    let attackers: Vec<_> = (0..ATTACKERS).map(|_| site.remote.udp("198.51.100.2:0")).collect();
    let send = |message: &[u8]| attackers.iter().for_each(|it| drop(it.send_to(message, GATEWAY)));
    wiretap.assert_carries(b"first");

    let message = wiretap.intercept(b"second");
    let send_changed = |at: usize| {
        let mut forged = message.clone();
        forged[at] ^= 1;
        send(&forged);
    };
    // Changes the counter (to far beyond the replay window), the ciphertext, and the tag.
    [12, 16, message.len() - 1].into_iter().for_each(send_changed);
    drops.await_exactly("bad_tag", 3 * ATTACKERS);
    send_changed(4);
    drops.await_exactly("unknown_session", ATTACKERS);
    assert_eq!(site.show("endpoints"), TAP);

    wiretap.pass_on(&message);
    assert_eq!(receive(&wiretap.listener).0, b"second");
    send(&message);
    drops.await_exactly("replayed", ATTACKERS);
    assert_eq!(site.show("endpoints"), TAP);
    wiretap.assert_carries(b"third");
}
