//! Side 1 is a node of a pool, and side 0 its client.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use lanegate_packet::Path;
use lanegate_wireguard::{SavedPeer, Timestamps};

use crate::network::*;

const SECOND_SERVICE_ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 9));

fn new_node(network: &mut Network, seed: u64) {
    let mut node = Node::new(1, seed, network.pool);
    node.control.set_service_addresses(vec![node.address.ip().into(), SECOND_SERVICE_ADDRESS.into()]);
    network.nodes[1] = node;
    network.run(secs(0.0));
}

fn connected() -> Network {
    let mut network = Network::new(1);
    new_node(&mut network, 2);
    converse(&mut network, 1);
    network
}

/// Both sides send a packet each second.
fn converse(network: &mut Network, seconds: u32) {
    for side in (0..seconds).flat_map(|_| [0, 1]) {
        network.send(side, &[vec![1; 16]]);
        network.run(secs(0.5));
    }
}

/// What the node reports of its client: nothing, or since when it is here.
fn report(network: &mut Network) -> Option<Option<Duration>> {
    network.nodes[1].control.take_moved_peers(9).pop().map(|(_, since)| since)
}

/// The network moves the client to a node that has the old one's saved state, which is `age` old.
fn move_client(network: &mut Network, age: Duration) {
    new_node(network, 3);
    let endpoint = Path { local: network.nodes[1].address.ip().into(), ..Path::to(network.nodes[0].address) };
    network.nodes[1].control.learn_from_other_node(PEER, &endpoint, &Timestamps::default(), age, network.now);
    network.log.clear();
}

#[test]
fn a_client_comes_once_and_goes_when_it_is_silent() {
    let mut network = connected();
    assert!(report(&mut network).flatten().is_some());
    converse(&mut network, 600);
    assert!(network.times(0, INITIATION).len() > 4);
    assert_eq!(report(&mut network), None, "new keys are no new arrival");

    network.loss = 1.0;
    converse(&mut network, 14);
    assert_eq!(report(&mut network), None);
    converse(&mut network, 3);
    assert_eq!(report(&mut network), Some(None));
    network.loss = 0.0;
    converse(&mut network, 1);
    assert!(report(&mut network).flatten().is_some(), "data on the old session brings it back");

    network.run(secs(170.0));
    assert_eq!(report(&mut network), None);
    network.run(secs(40.0));
    assert_eq!(report(&mut network), Some(None));
}

#[test]
fn an_upgrade_keeps_the_time_of_arrival() {
    let mut network = connected();
    let arrival = report(&mut network);
    converse(&mut network, 5);
    network.nodes[1].hand_over(network.now);
    converse(&mut network, 5);
    assert_eq!(report(&mut network), arrival);
}

#[test]
fn a_replayed_initiation_is_no_arrival() {
    let mut network = connected();
    let initiation = network.log[0].clone();
    new_node(&mut network, 3);
    network.inject(1, &[initiation]);
    network.run(secs(5.0));
    assert_eq!(network.times(1, RESPONSE).len(), 2);
    assert_eq!(report(&mut network), None);
}

#[test]
fn a_node_never_calls_a_client_that_it_does_not_hear() {
    let mut network = connected();
    network.loss = 1.0;
    network.nodes[1].control.forget_source(PEER);
    converse(&mut network, 400);
    let from_node = || network.log.iter().filter(|sent| sent.side == 1);
    assert!(from_node().all(|sent| sent.path.local == network.nodes[1].address.ip().into()));
    assert!(from_node().count() > 100 && network.times(1, INITIATION).is_empty());
}

#[test]
fn stray_data_from_a_recent_endpoint_is_answered_with_a_call() {
    for (age, is_called) in [(secs(10.0), true), (secs(601.0), false)] {
        let mut network = connected();
        move_client(&mut network, age);
        network.run(secs(3.0));
        assert!(network.times(1, INITIATION).is_empty());
        for _ in 0..2 {
            network.send(0, &[vec![2; 16]]);
            network.run(secs(0.01));
        }
        assert_eq!(network.nodes[1].delivered.len(), usize::from(is_called));
        assert_eq!(report(&mut network).is_some(), is_called);
    }
}

#[test]
fn a_restarted_node_waits_for_its_clients_data() {
    let mut network = connected();
    let endpoint = network.nodes[1].status().endpoint;
    new_node(&mut network, 3);
    let saved = SavedPeer { endpoint, needs_handshake: true, ..SavedPeer::default() };
    network.nodes[1].control.restore_peer(PEER, &saved, network.now);
    network.run(secs(3.0));
    assert!(network.times(1, INITIATION).is_empty());
    converse(&mut network, 2);
    assert_eq!((network.times(1, INITIATION).len(), network.nodes[1].delivered.len()), (1, 1));
}

#[test]
fn data_for_another_service_address_causes_no_call() {
    let mut network = connected();
    let mut forged = network.intercept(0);
    move_client(&mut network, Duration::ZERO);
    forged.path.remote = SECOND_SERVICE_ADDRESS.into();
    network.inject(1, &[forged]);
    assert!(network.times(1, INITIATION).is_empty());
}

#[test]
fn a_replay_to_the_nodes_own_address_causes_no_call() {
    let mut network = connected();
    let mut initiation = network.log[0].clone();
    move_client(&mut network, Duration::ZERO);
    initiation.path.remote = IpAddr::from([192, 0, 2, 77]).into();
    network.inject(1, &[initiation]);
    network.run(secs(6.0));
    network.send(1, &[vec![1; 16]]);
    assert_eq!([RESPONSE, INITIATION].map(|kind| network.times(1, kind).len()), [1, 0]);
}

#[test]
fn forged_data_causes_few_calls_and_moves_nothing() {
    let mut network = connected();
    let mut forged = network.intercept(0);
    move_client(&mut network, Duration::ZERO);
    let mut flood = |network: &mut Network, port: u16| {
        forged.from.set_port(port);
        for _ in 0..1200 {
            network.inject(1, &[forged.clone()]);
            network.run(secs(0.01));
        }
        network.times(1, INITIATION).len()
    };
    network.loss = 1.0;
    assert_eq!(flood(&mut network, 9), 0);
    assert_eq!(flood(&mut network, 51820), 3);
    assert_eq!(network.nodes[1].status().endpoint, None);
}
