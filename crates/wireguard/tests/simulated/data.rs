//! Data messages: padding, staging, roaming, forgeries and ECN.

use lanegate_packet::DropReason;

use crate::network::*;

#[test]
fn ten_pings_count_the_bytes_that_linux_counts() {
    let mut network = Network::new(1);
    for _ in 0..10 {
        for side in 0..2 {
            network.send(side, &[vec![1; 84]]);
            network.run(secs(0.01));
        }
    }
    let status = network.nodes[0].status();
    assert_eq!((status.rx_bytes, status.tx_bytes), (1372, 1428));
}

#[test]
fn padding_is_zeros_even_in_a_used_buffer() {
    let mut network = Network::connected();
    network.send(0, &vec![vec![0xff; 1420]; 200]);
    network.run(secs(0.1));
    network.nodes[1].delivered.clear();
    network.send(0, &(1..200).map(|len| vec![0xff; len]).collect::<Vec<_>>());
    network.run(secs(0.1));
    assert_eq!(network.nodes[1].delivered.len(), 199);
    for (len, packet) in (1usize..).zip(&network.nodes[1].delivered) {
        assert_eq!(*packet, [vec![0xff; len], vec![0; len.next_multiple_of(16) - len]].concat());
    }
}

#[test]
fn a_message_inside_its_own_tunnel_is_dropped_and_another_tunnels_is_not() {
    let mut network = Network::connected();
    let own = network.intercept(0).bytes;
    let mut foreign = own.clone();
    foreign[4] ^= 1;
    // The IP and UDP headers of IPv4, of IPv6, and of an IPv6 fragment.
    for headers_len in [28, 48, 56] {
        let packets = [&own, &foreign].map(|message| [&vec![0; headers_len][..], message].concat());
        network.send(0, &packets);
        network.run(secs(0.1));
        let delivered = std::mem::take(&mut network.nodes[1].delivered);
        assert!(matches!(&delivered[..], [only] if only.starts_with(&packets[1])));
    }
    assert_eq!(network.nodes[1].drops(DropReason::RoutingLoop), 3);
}

#[test]
fn the_newest_staged_packets_leave_in_order() {
    let mut network = Network::new(1);
    let packets: Vec<_> = (0..200).map(|number| vec![number; 16]).collect();
    network.send(0, &packets);
    network.run(secs(0.1));
    assert_eq!(network.nodes[1].delivered, packets[72..]);
    assert_eq!(network.nodes[0].drops(DropReason::NoSession), 72);
}

#[test]
fn without_an_endpoint_nothing_is_staged() {
    let mut network = Network::new(1);
    network.send(1, &[vec![1; 16]]);
    assert_eq!(network.nodes[1].drops(DropReason::NoEndpoint), 1);
}

#[test]
fn only_a_fresh_authentic_packet_moves_the_endpoint() {
    let mut network = Network::connected();
    let (original, elsewhere) = (network.nodes[0].address, "[2001:db8::7]:9".parse().unwrap());
    let endpoint = |network: &Network| network.nodes[1].status().endpoint.unwrap().socket_address();
    let [first, second] = [(); 2].map(|()| network.intercept(0));
    let mut forged = Sent { from: elsewhere, ..second.clone() };
    forged.bytes[20] ^= 1;
    network.inject(1, &[first.clone(), Sent { from: elsewhere, ..first }, forged]);
    assert_eq!(endpoint(&network), original);
    assert_eq!(
        [DropReason::Replayed, DropReason::BadTag].map(|reason| network.nodes[1].drops(reason)),
        [1, 1]
    );

    // The forgery did not use up the counter.
    network.inject(1, &[Sent { from: elsewhere, ..second }]);
    assert_eq!((endpoint(&network), network.nodes[1].delivered.len()), (elsewhere, 2));
    assert_eq!(network.intercept(1).path.socket_address(), elsewhere);
}

#[test]
fn no_damaged_data_message_is_delivered() {
    let mut network = Network::connected();
    let message = network.intercept(0);
    let damaged = (0..message.bytes.len()).flat_map(|at| {
        let (mut flipped, mut short) = (message.clone(), message.clone());
        flipped.bytes[at] ^= 0x80;
        short.bytes.truncate(at);
        [flipped, short]
    });
    network.inject(1, &damaged.chain([message.clone()]).collect::<Vec<_>>());
    assert_eq!(network.nodes[1].delivered, [[7; 32]]);
}

#[test]
fn the_outer_header_is_ecn_capable_only_for_a_peer_that_supports_ecn() {
    assert_eq!(Network::connected().intercept(0).class, 2);

    let mut network = Network::new(1);
    network.clears_class = true;
    network.send(0, &[vec![1; 16]]);
    network.run(secs(1.0));
    let unmarked = network.intercept(0);
    assert_eq!((unmarked.class, network.intercept(1).class), (0, 0));
    network.inject(1, &[Sent { class: 2, ..unmarked }]);
    assert_eq!(network.intercept(1).class, 2);
}
