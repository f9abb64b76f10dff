//! Hours of simulated traffic, across many rekeys.

use std::collections::HashSet;

use lanegate_packet::DropReason;

use crate::network::*;

/// Sends numbered packets both ways for `hours`, with some long silences. Returns how many each side sent.
fn exchange_packets(network: &mut Network, hours: f64, with_silences: bool) -> [usize; 2] {
    let mut sent = [0usize; 2];
    while network.elapsed() < secs(hours * 3600.0) {
        let side = network.random.usize(..2);
        let burst: Vec<_> = (0..network.random.usize(1..6))
            .map(|_| {
                sent[side] += 1;
                (sent[side] as u128).to_le_bytes().repeat(network.random.usize(1..20))
            })
            .collect();
        network.send(side, &burst);
        let is_silence = with_silences && network.random.u32(..4000) == 0;
        let pause = network.random.f64() * if is_silence { 700.0 } else { 0.4 };
        network.run(secs(pause));
    }
    network.run(secs(30.0));
    sent
}

/// Returns how many sessions carried data.
fn assert_no_nonce_repeats(network: &Network) -> usize {
    let (mut nonces, mut sessions) = (HashSet::new(), HashSet::new());
    for sent in network.log.iter().filter(|sent| sent.bytes[0] == DATA) {
        assert!(nonces.insert((sent.side, &sent.bytes[4..16])), "a counter was used twice");
        sessions.insert(&sent.bytes[4..8]);
    }
    // Fresh ephemerals make each session's keys differ, so no nonce repeats across sessions either.
    let mut ephemerals = HashSet::new();
    for sent in network.log.iter().filter(|sent| sent.bytes[0] <= RESPONSE) {
        let at = if sent.bytes[0] == INITIATION { 8 } else { 12 };
        assert!(ephemerals.insert(&sent.bytes[at..at + 32]), "an ephemeral key was used twice");
    }
    sessions.len() / 2
}

fn assert_delivered_once(node: &Node) -> usize {
    let mut numbers = HashSet::new();
    for packet in &node.delivered {
        assert!(packet.chunks(16).all(|chunk| chunk == &packet[..16]), "a packet was damaged");
        assert!(numbers.insert(&packet[..16]), "a packet was delivered twice");
    }
    numbers.len()
}

#[test]
fn hours_on_a_bad_network_repeat_no_nonce_and_no_packet() {
    for seed in 0..3 {
        let mut network = Network::new(seed);
        (network.loss, network.repetition, network.jitter) = (0.15, 0.2, secs(0.8));
        let sent = exchange_packets(&mut network, 8.0, true);
        assert!(assert_no_nonce_repeats(&network) > 150);
        for (side, sent) in sent.into_iter().enumerate() {
            let receiver = &network.nodes[1 - side];
            let share = assert_delivered_once(receiver) as f64 / sent as f64;
            // The network alone delivers 87.6%.
            assert!(share > 0.86, "only {share} arrived");
            assert!(receiver.drops(DropReason::Replayed) > 1000);
        }
        let pool = network.pool;
        drop(network);
        assert_eq!(pool.outstanding(), 0);
    }
}

#[test]
fn rekeying_loses_nothing_on_a_network_that_only_repeats_and_reorders() {
    let mut network = Network::connected();
    (network.repetition, network.jitter) = (0.2, secs(0.5));
    let sent = exchange_packets(&mut network, 3.0, false);
    assert!(assert_no_nonce_repeats(&network) > 85);
    assert_eq!([1, 0].map(|side| assert_delivered_once(&network.nodes[side])), sent);
}
