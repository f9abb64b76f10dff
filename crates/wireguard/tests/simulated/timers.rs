//! When retries, keepalives and rekeys happen, and when keys expire.

use lanegate_packet::tunnel::ControlPlane;
use lanegate_packet::{Address, DropReason, Path};
use lanegate_wireguard::{SavedPeer, SecretKey};

use crate::network::*;

fn packet() -> [Vec<u8>; 1] {
    [vec![1; 16]]
}

#[track_caller]
fn assert_times(actual: Vec<f64>, expected: &[f64], slack: f64) {
    let close =
        actual.iter().zip(expected).all(|(actual, expected)| (-1e-6..=slack).contains(&(actual - expected)));
    assert!(close && actual.len() == expected.len(), "{actual:?} is not {expected:?}");
}

#[test]
fn an_unanswered_handshake_is_tried_twenty_times() {
    let mut network = Network::new(1);
    network.loss = 1.0;
    network.send(0, &packet());
    network.run(secs(1000.0));
    let gaps: Vec<_> = network.times(0, INITIATION).windows(2).map(|pair| pair[1] - pair[0]).collect();
    assert!(gaps.iter().any(|gap| *gap > 5.1), "no jitter in {gaps:?}");
    assert_times(gaps, &[5.0; 19], 0.334);
    assert_eq!(network.nodes[0].drops(DropReason::NoSession), 1);
    assert_eq!(network.nodes[0].control.next_deadline(), None);
}

#[test]
fn ongoing_traffic_retries_for_ever_but_no_faster() {
    let mut network = Network::new(1);
    network.loss = 1.0;
    for _ in 0..600 {
        network.send(0, &packet());
        network.run(secs(0.5));
    }
    let times = network.times(0, INITIATION);
    assert!(times.len() > 55 && times.windows(2).all(|pair| pair[1] - pair[0] > 4.999), "{times:?}");
}

#[test]
fn ongoing_traffic_does_not_keep_a_saved_endpoint_that_is_silent() {
    for seed in 0..20 {
        let mut network = Network::new(seed);
        let stale = Path::to("192.0.2.99:4000".parse().unwrap());
        let saved = SavedPeer { endpoint: Some(stale), needs_handshake: true, ..SavedPeer::default() };
        network.nodes[0].control.restore_peer(PEER, &saved, network.now);
        for _ in 0..600 {
            network.send(0, &packet());
            network.run(secs(0.01));
        }
        assert_eq!(network.log[0].path, stale);
        assert!(!network.nodes[1].delivered.is_empty(), "seed {seed}");
    }
}

#[test]
fn a_saved_endpoint_outlives_a_lost_initiation() {
    let mut network = Network::new(1);
    let (right, stale) = (Path::to(network.nodes[1].address), Path::to("192.0.2.99:4000".parse().unwrap()));
    network.nodes[0].control.set_endpoint(PEER, stale, network.now);
    let saved = SavedPeer { endpoint: Some(right), needs_handshake: true, ..SavedPeer::default() };
    network.nodes[0].control.restore_peer(PEER, &saved, network.now);
    network.loss = 1.0;
    network.send(0, &packet());
    network.run(secs(1.0));
    network.loss = 0.0;
    network.run(secs(11.0));
    assert_eq!(network.log.iter().take(3).map(|sent| sent.path).collect::<Vec<_>>(), [right, stale, right]);
    assert_eq!(network.nodes[1].delivered.len(), 1);
}

#[test]
fn unanswered_data_gets_a_keepalive_and_then_all_is_silent() {
    let mut network = Network::connected();
    network.send(0, &packet());
    network.run(secs(2000.0));
    assert_times(network.times(1, DATA), &[21.0], 0.01);
    assert_eq!(network.log.iter().map(|sent| sent.bytes.len()).collect::<Vec<_>>(), [48, 32]);
}

#[test]
fn more_unanswered_data_gets_a_second_keepalive() {
    let mut network = Network::connected();
    network.send(0, &packet());
    network.run(secs(3.0));
    network.send(0, &packet());
    network.run(secs(100.0));
    assert_times(network.times(1, DATA), &[21.0, 31.0], 0.01);
}

#[test]
fn a_reply_makes_the_keepalive_needless() {
    let mut network = Network::connected();
    network.send(0, &packet());
    network.run(secs(9.0));
    network.send(1, &packet());
    network.run(secs(100.0));
    assert_times(network.times(1, DATA), &[20.0], 0.01);
    assert_times(network.times(0, DATA), &[11.0, 30.0], 0.01);
}

#[test]
fn a_timer_that_starts_behind_a_longer_one_is_on_time() {
    let mut network = Network::connected();
    network.send(0, &packet());
    network.run(secs(0.5));
    network.send(1, &packet());
    network.run(secs(100.0));
    assert_times(network.times(0, DATA), &[11.0, 21.5], 0.01);
}

#[test]
fn silence_after_data_starts_a_handshake_from_any_source_address() {
    let mut network = Network::connected();
    network.loss = 1.0;
    network.send(1, &packet());
    network.run(secs(16.0));
    assert_times(network.times(1, INITIATION), &[26.0], 0.334);
    assert_ne!(network.log[0].path.local, Address::UNSPECIFIED);
    assert_eq!(network.log[1].path.local, Address::UNSPECIFIED);
}

#[test]
fn the_initiator_alone_rekeys_after_two_minutes() {
    let mut network = Network::connected();
    for _ in 0..300 {
        network.send(1, &packet());
        network.send(0, &packet());
        network.run(secs(1.0));
    }
    assert_times(network.times(0, INITIATION), &[120.0, 241.0], 1.01);
    assert!(network.times(1, INITIATION).is_empty());
}

#[test]
fn an_initiator_that_only_receives_rekeys_after_165_seconds() {
    let mut network = Network::connected();
    network.run(secs(153.0));
    for _ in 0..3 {
        network.send(1, &packet());
        network.run(secs(1.0));
    }
    assert_times(network.times(0, INITIATION), &[166.0], 0.01);
}

#[test]
fn a_key_is_refused_after_three_minutes_and_erased_after_nine() {
    let mut network = Network::connected();
    let late = network.intercept(0);
    network.loss = 1.0;
    for (wait, reason) in [(169.1, DropReason::SessionExpired), (360.0, DropReason::UnknownSession)] {
        network.run(secs(wait));
        network.inject(1, std::slice::from_ref(&late));
        assert_eq!(network.nodes[1].drops(reason), 1);
    }
    assert!(network.nodes[1].delivered.is_empty());
}

#[test]
fn persistent_keepalives_fill_silences() {
    let mut network = Network::connected();
    network.nodes[0].control.set_persistent_keepalive(PEER, 25, network.now);
    network.run(secs(55.0));
    network.send(1, &packet());
    network.run(secs(40.0));
    network.nodes[0].control.set_persistent_keepalive(PEER, 0, network.now);
    network.run(secs(100.0));
    assert_times(network.times(0, DATA), &[11.0, 36.0, 61.0, 76.0, 101.0], 0.01);
}

#[test]
fn persistent_keepalives_wait_for_a_key_and_for_the_link() {
    for key_comes_last in [false, true] {
        let mut network = Network::new(1);
        let control = &mut network.nodes[0].control;
        match key_comes_last {
            true => control.set_private_key(&SecretKey::default(), network.now),
            false => control.set_up(false, network.now),
        }
        control.set_persistent_keepalive(PEER, 25, network.now);
        network.run(secs(60.0));
        assert!(network.log.is_empty());
        network.nodes[0].control.set_private_key(&private_key(0), network.now);
        network.nodes[0].control.set_up(true, network.now);
        network.run(secs(0.1));
        assert!(network.nodes[1].status().last_handshake.is_some());
    }
}

#[test]
fn a_packet_just_before_link_up_starts_the_handshake_at_link_up() {
    let mut network = Network::new(1);
    network.nodes[0].control.set_up(false, network.now);
    network.send(0, &packet());
    network.nodes[0].control.set_up(true, network.now);
    network.run(secs(0.05));
    assert_eq!(network.nodes[1].delivered, packet());
}
