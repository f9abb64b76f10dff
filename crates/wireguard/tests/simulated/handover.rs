//! An upgrade changes nothing that a peer could notice.

use std::fmt::Debug;

use lanegate_handover::wireguard::State;

use crate::network::*;

/// Runs an hour of bursts, silences and outages. Returns all that was sent and delivered, and both sides' totals.
fn history(seed: u64, hands_over: bool) -> (Vec<impl PartialEq + Debug>, impl PartialEq) {
    let mut network = Network::new(seed);
    (network.repetition, network.jitter) = (0.2, secs(0.8));
    let node = &mut network.nodes[0];
    node.persistent_keepalive = [0, 25][seed as usize % 2];
    node.control.set_persistent_keepalive(PEER, node.persistent_keepalive, network.now);
    network.run(secs(0.0));
    for number in 0u128.. {
        let side = network.random.usize(..2);
        if network.random.u8(..100) == 0 {
            network.loss = network.random.choice([0.0, 0.2, 0.2, 1.0]).unwrap();
        }
        network.send(side, &[number.to_le_bytes().to_vec()]);
        let pause = network.random.f64() * if network.random.u8(..30) == 0 { 40.0 } else { 0.5 };
        for _ in 0..2 {
            if hands_over {
                network.nodes.iter_mut().for_each(|node| node.hand_over(network.now));
            }
            network.run(secs(pause / 2.0));
        }
        if network.elapsed() > secs(3600.0) {
            break;
        }
    }
    assert!(network.times(0, INITIATION).len() > 20 && network.nodes[1].delivered.len() > 500);
    let sent: Vec<_> =
        network.log.iter().map(|it| (it.at, it.side, it.path, it.class, it.bytes.clone())).collect();
    let totals = |node: &Node| {
        let status = node.status();
        (node.delivered.clone(), status.rx_bytes, status.tx_bytes, status.last_handshake, status.failure)
    };
    (sent, network.nodes.each_ref().map(totals))
}

#[test]
fn nodes_that_hand_over_all_the_time_send_the_same_bytes_at_the_same_times() {
    for seed in 0..2 {
        let [(sent, totals), (expected_sent, expected_totals)] = [true, false].map(|it| history(seed, it));
        sent.iter()
            .zip(&expected_sent)
            .for_each(|(sent, expected)| assert_eq!(sent, expected, "with seed {seed}"));
        assert!(sent.len() == expected_sent.len() && totals == expected_totals, "with seed {seed}");
    }
}

#[test]
fn a_state_with_other_peers_is_refused() {
    let network = Network::connected();
    let edits: [fn(&mut State); 3] = [
        |state| state.peers[0].public_key[0] ^= 1,
        |state| state.peers[0].tunnel += 1,
        |state| state.peers.clear(),
    ];
    for edit in edits {
        let (mut state, mut node) = (network.nodes[0].control.export(), Node::new(0, 1, network.pool));
        edit(&mut state);
        assert!(node.control.import(&state, true, network.now).is_err() && !node.status().is_connected);
    }
}
