//! A disabled peer has no session, gets none, and is sent nothing.

use lanegate_packet::DropReason;

use crate::network::*;

fn set_disabled(network: &mut Network, is_disabled: bool) {
    network.nodes[0].control.set_disabled(PEER, is_disabled, network.now);
    network.run(secs(0.0));
}

#[test]
fn nothing_passes_until_it_is_enabled_and_then_nothing_from_before() {
    let mut network = Network::connected();
    network.nodes[0].control.set_persistent_keepalive(PEER, 5, network.now);
    network.run(secs(1.0));
    set_disabled(&mut network, true);
    network.log.clear();
    network.nodes.iter_mut().for_each(|node| node.delivered.clear());
    for _ in 0..300 {
        (0..2).for_each(|side| network.send(side, &[vec![1; 16], vec![2; 16]]));
        network.run(secs(1.0));
    }
    network.send(0, &[vec![3; 16]]);
    network.send(0, &[vec![4; 16]]);
    assert!(
        network.log.iter().all(|sent| sent.side == 1)
            && network.nodes.iter().all(|it| it.delivered.is_empty())
    );
    let (status, initiations) = (network.nodes[0].status(), network.times(1, INITIATION).len() as u64);
    assert!(!status.is_connected && status.here_since.is_none() && initiations > 10);
    assert_eq!(network.nodes[0].drops(DropReason::PeerDisabled), 601 + initiations);

    let refused = network.log.iter().rfind(|sent| sent.bytes[0] == INITIATION).unwrap().clone();
    set_disabled(&mut network, false);
    network.inject(0, &[refused]);
    assert_eq!(network.nodes[0].drops(DropReason::StaleTimestamp), 1);
    network.run(secs(1.0));
    network.send(0, &[vec![5; 16]]);
    network.run(secs(1.0));
    assert_eq!(network.nodes[1].delivered, [vec![5; 16]]);
}
