//! The order of initiations, when far more are due than the control plane can make.

use lanegate_packet::Path;
use lanegate_packet::tunnel::TunnelId;
use lanegate_wireguard::PublicKey;

use crate::network::*;

/// At 50 ms for each initiation, one round over these peers takes as long as over 100,000 on a real CPU.
const DEAD_PEERS: u32 = 300;

/// Side 0 has just begun to call its dead peers.
fn add_dead_peers(network: &mut Network) {
    let (node, nowhere) = (&mut network.nodes[0], Path::to("192.0.2.99:4000".parse().unwrap()));
    node.deadline_time = secs(0.05);
    for tunnel in (10..10 + DEAD_PEERS).map(TunnelId) {
        let mut key = [9; 32];
        key[..4].copy_from_slice(&tunnel.0.to_le_bytes());
        node.control.add_peer(tunnel, PublicKey(key));
        node.control.set_endpoint(tunnel, nowhere, network.now);
        node.control.set_persistent_keepalive(tunnel, 25, network.now);
    }
    network.run(secs(0.0));
}

fn dead_peers_called(network: &Network) -> usize {
    network.log.iter().filter(|sent| sent.path.port == 4000).count()
}

#[test]
fn a_packet_s_handshake_goes_before_those_of_keepalives_and_of_their_retries() {
    for (start, has_keepalive) in [(0.0, false), (0.0, true), (3.0, true), (20.0, false)] {
        let mut network = Network::new(1);
        add_dead_peers(&mut network);
        if has_keepalive {
            network.nodes[0].control.set_persistent_keepalive(PEER, 25, network.now);
        }
        network.run(secs(start));
        network.send(0, &[vec![1; 16]]);
        network.run(secs(0.11));
        assert_eq!(network.nodes[1].delivered.len(), 1, "after {start} s");
        assert!(
            dead_peers_called(&network) <= 3 + (start / 0.05) as usize,
            "the dead peers were called first"
        );
    }
}

#[test]
fn a_session_is_rekeyed_in_time_and_dead_peers_are_still_called() {
    let mut network = Network::connected();
    network.run(secs(109.5));
    add_dead_peers(&mut network);
    let before = network.nodes[0].status().last_handshake;
    network.send(0, &[vec![1; 16]]);
    network.run(secs(0.11));
    assert!(network.nodes[0].status().last_handshake > before && dead_peers_called(&network) <= 3);

    network.run(secs(15.0));
    let status = |tunnel| network.nodes[0].control.status(TunnelId(tunnel), network.now).unwrap();
    assert!((10..10 + DEAD_PEERS).all(|tunnel| status(tunnel).unanswered_initiations > 0));
}
