//! Handshakes, cookies, and changes of keys and peers.

use lanegate_packet::tunnel::TunnelId;
use lanegate_packet::{DropReason, Path};
use lanegate_wireguard::{PublicKey, SecretKey};

use crate::network::*;

fn kinds(network: &Network) -> Vec<u8> {
    network.log.iter().map(|sent| sent.bytes[0]).collect()
}

fn gets_through(network: &mut Network, side: usize, within: f64) -> bool {
    network.nodes[1 - side].delivered.clear();
    network.send(side, &[vec![1; 16]]);
    network.run(secs(within));
    !network.nodes[1 - side].delivered.is_empty()
}

#[test]
fn preshared_keys_must_match() {
    let mut network = Network::new(1);
    network.nodes[0].control.set_preshared_key(PEER, &SecretKey::new(&[9; 32]));
    assert!(!gets_through(&mut network, 0, 1.0));
    assert_eq!(network.nodes[0].drops(DropReason::BadHandshake), 1);
    assert!(network.nodes.iter().all(|node| node.status().last_handshake.is_none()));
    network.nodes[1].control.set_preshared_key(PEER, &SecretKey::new(&[9; 32]));
    assert!(gets_through(&mut network, 0, 5.0));
}

#[test]
fn a_damaged_handshake_message_gets_no_answer_and_spoils_nothing() {
    let mut network = Network::new(1);
    network.loss = 1.0;
    let mut message = network.intercept(0);
    for side in [1, 0] {
        // mac2, the last 16 bytes, counts only under load.
        for at in 0..message.bytes.len() - 16 {
            let (mut flipped, mut short) = (message.clone(), message.clone());
            flipped.bytes[at] ^= 1;
            short.bytes.truncate(at);
            network.inject(side, &[flipped, short]);
        }
        assert!(network.log.is_empty());
        network.inject(side, &[message]);
        message = network.log.pop().unwrap();
    }
    network.inject(1, &[message]);
    assert_eq!(network.nodes[1].delivered.len(), 1);
}

#[test]
fn unknown_peers_and_replays_get_no_answer() {
    let mut network = Network::new(1);
    let initiation = network.intercept(0);
    network.inject(1, std::slice::from_ref(&initiation));
    network.run(secs(1.0));
    network.log.clear();
    network.inject(1, &[Sent { from: "203.0.113.1:1".parse().unwrap(), ..initiation.clone() }]);
    assert_eq!(network.nodes[1].drops(DropReason::StaleTimestamp), 1);
    assert_eq!(network.nodes[1].status().endpoint.unwrap().socket_address(), initiation.from);
    network.nodes[1].control.remove_peer(PEER);
    network.inject(1, &[initiation]);
    assert_eq!(network.nodes[1].drops(DropReason::UnknownPeer), 1);
    assert!(network.log.is_empty());
}

#[test]
fn the_responder_sends_only_once_the_initiator_has() {
    let mut network = Network::new(1);
    network.loss = 1.0;
    let initiation = network.intercept(0);
    network.inject(1, &[initiation]);
    network.send(1, &[vec![2; 16]]);
    assert_eq!(kinds(&network), [RESPONSE]);
    network.loss = 0.0;
    network.inject(0, &network.log.clone());
    network.run(secs(0.01));
    assert_eq!(network.nodes[0].delivered, [[2; 16]]);
}

#[test]
fn simultaneous_initiations_still_connect() {
    for seed in 0..20 {
        let mut network = Network::new(seed);
        let path = Path::to(network.nodes[0].address);
        network.nodes[1].control.set_endpoint(PEER, path, network.now);
        network.send(0, &[vec![1; 16]]);
        network.send(1, &[vec![2; 16]]);
        network.run(secs(20.0));
        assert!(network.nodes.iter().all(|node| node.delivered.len() == 1), "seed {seed}");
    }
}

#[test]
fn under_load_either_role_asks_for_a_cookie_first() {
    let mut network = Network::new(1);
    network.nodes[1].is_overloaded = true;
    assert!(gets_through(&mut network, 0, 6.0));
    assert_eq!(kinds(&network), [INITIATION, COOKIE_REPLY, INITIATION, RESPONSE, DATA]);
    assert_eq!(network.nodes[1].status().tx_bytes, 92);

    let mut network = Network::new(1);
    network.nodes[0].is_overloaded = true;
    assert!(gets_through(&mut network, 0, 6.0));
    assert_eq!(kinds(&network), [INITIATION, RESPONSE, COOKIE_REPLY, INITIATION, RESPONSE, DATA]);
}

#[test]
fn a_cookie_is_valid_for_one_address_a_few_handshakes_and_two_minutes() {
    let mut network = Network::new(1);
    network.nodes[1].is_overloaded = true;
    assert!(gets_through(&mut network, 0, 6.0));
    let with_cookie = network.log[2].clone();
    network.inject(1, &vec![with_cookie.clone(); 100]);
    assert_eq!(network.nodes[1].drops(DropReason::HandshakeRateLimited), 95);
    assert_eq!(network.nodes[1].drops(DropReason::CookieNeeded), 1);
    network.inject(1, &[Sent { from: "192.0.2.1:1".parse().unwrap(), ..with_cookie.clone() }]);
    assert_eq!(network.nodes[1].drops(DropReason::CookieNeeded), 2);
    network.run(secs(115.0));
    network.inject(1, &[with_cookie]);
    assert_eq!(network.nodes[1].drops(DropReason::CookieNeeded), 3);
}

#[test]
fn handshakes_go_on_after_the_wall_clock_steps_back() {
    let mut network = Network::connected();
    network.nodes[0].wall_start -= secs(86_400.0);
    network.run(secs(200.0));
    assert!(gets_through(&mut network, 0, 0.1));
}

#[test]
fn a_restarted_peer_is_found_again() {
    let mut network = Network::connected();
    network.nodes[1] = Node::new(1, 99, network.pool);
    assert!(!gets_through(&mut network, 0, 16.0));
    assert!(gets_through(&mut network, 0, 0.1));
}

#[test]
fn a_new_private_key_takes_effect_at_once() {
    let mut network = Network::connected();
    network.nodes[0].control.set_private_key(&private_key(0), network.now);
    assert!(gets_through(&mut network, 0, 0.1));
    network.nodes[0].control.set_private_key(&private_key(7), network.now);
    network.nodes[1].control.add_peer(PEER, private_key(7).public_key().unwrap());
    assert!(gets_through(&mut network, 0, 0.1));
    assert_eq!(kinds(&network), [DATA, INITIATION, RESPONSE, DATA]);
}

#[test]
fn nothing_is_sent_to_a_key_of_low_order() {
    let mut network = Network::new(1);
    let path = Path::to(network.nodes[1].address);
    network.nodes[0].control.add_peer(PEER, PublicKey([0; 32]));
    network.nodes[0].control.set_endpoint(PEER, path, network.now);
    assert!(!gets_through(&mut network, 0, 60.0));
    assert!(network.log.is_empty());
}

#[test]
fn a_session_outlives_the_growth_of_the_tables() {
    let mut network = Network::connected();
    for id in 10..5000u32 {
        let mut key = [9; 32];
        key[..4].copy_from_slice(&id.to_le_bytes());
        network.nodes[1].control.add_peer(TunnelId(id), PublicKey(key));
    }
    assert!(gets_through(&mut network, 0, 0.1));
    assert_eq!(kinds(&network), [DATA]);
}

#[test]
fn going_down_or_removing_the_peer_ends_its_session() {
    for remove in [false, true] {
        let mut network = Network::connected();
        let control = &mut network.nodes[1].control;
        if remove {
            control.remove_peer(PEER);
        } else {
            control.set_up(false, network.now);
            control.set_up(true, network.now);
        }
        assert!(!gets_through(&mut network, 0, 1.0));
        assert_eq!(network.nodes[1].drops(DropReason::UnknownSession), 1);
    }
}
