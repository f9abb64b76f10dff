//! A link that loses, repeats, reorders and damages packets.

use std::collections::HashSet;

use lanegate_esp::{Notice, Sa};
use lanegate_packet::DropReason::*;

use crate::end::*;

const WRAP: u64 = 1 << 32;

#[test]
fn extended_numbers_cross_two_to_the_32_on_a_bad_link() {
    for (seed, suite) in (0..).zip(SUITES) {
        let (sa, mut random) =
            (Sa { has_esn: true, ..sa_of_suite(9, suite) }, fastrand::Rng::with_seed(seed));
        let [mut sender, mut receiver] = [libraries()[0], Default::default()]
            .map(|it| End::with(it, config(std::slice::from_ref(&sa), &sa)));
        [&mut sender, &mut receiver].into_iter().for_each(|end| end.skip_to(WRAP - 3000));
        let (mut in_flight, mut expected, mut arrived) = (Vec::new(), HashSet::new(), Vec::new());
        let (mut repeated, mut damaged) = (0, 0);
        for first in (0..6000).step_by(40) {
            let packets: Vec<_> = (first..first + 40).map(numbered).collect();
            // One outage spans the boundary.
            let is_out = seed % 2 == 1 && (2800..3400).contains(&first);
            for (mut message, packet) in sender.send(&packets).into_iter().zip(packets).filter(|_| !is_out) {
                match random.u8(..10) {
                    0 => continue,
                    1 => {
                        repeated += 1;
                        in_flight.push(message.clone());
                    }
                    2 => {
                        let at = random.usize(4..message.len());
                        message[at] ^= 1 << random.u8(..8);
                        damaged += 1;
                        in_flight.push(message);
                        continue;
                    }
                    _ => {}
                }
                in_flight.push(message);
                expected.insert(packet);
            }
            random.shuffle(&mut in_flight);
            arrived.extend(receiver.receive(&in_flight.split_off(in_flight.len().min(300))));
        }
        arrived.extend(receiver.receive(&in_flight));
        assert!(arrived.len() == expected.len() && arrived.into_iter().collect::<HashSet<_>>() == expected);
        assert_eq!(receiver.drops(), [(BadTag, damaged), (Replayed, repeated)]);
        assert_eq!(sender.control.reports()[0].1.last_sent, WRAP + 3000);
    }
}

#[test]
fn a_packet_from_before_the_wrap_is_no_packet_after_it() {
    let [mut sender, mut receiver] = End::pair(&Sa { has_esn: true, ..sa(9) });
    let old = sender.send(&[numbered(1)]);
    receiver.skip_to(WRAP - 1);
    assert!(receiver.receive(&old).is_empty());
    assert_eq!(receiver.drops(), [(BadTag, 1)]);
}

#[test]
fn without_esn_a_rekey_is_asked_for_in_time_and_the_numbers_never_wrap() {
    let (sa, packets) = (sa(9), [numbered(1), numbered(2), numbered(3)]);
    let [mut sender, mut receiver] = End::pair(&sa);
    sender.skip_to(WRAP / 2);
    assert!(sender.send(&packets).len() == 3 && sender.notices().is_empty());
    sender.skip_to(WRAP - (1 << 30));
    assert!(sender.send(&packets).len() == 3 && sender.notices() == [Notice::SoftLimit(sa.keys.id())]);
    sender.skip_to(WRAP - 3);
    let last = sender.send(&packets);
    assert_eq!(receiver.receive(&last), packets[..2]);
    assert_eq!(last[1][4..8], [0xff; 4]);
    assert!(sender.send(&packets).is_empty());
    assert_eq!(
        (sender.drops(), sender.notices()),
        (vec![(SessionExpired, 4)], vec![Notice::HardLimit(sa.keys.id())])
    );
}

#[test]
fn a_forgery_does_not_move_the_window() {
    let [mut sender, mut receiver] = End::pair(&sa(9));
    let messages = sender.send(&[numbered(1)]);
    let mut forged = messages[0].clone();
    forged[4] = 0x7f;
    let short = (0..forged.len()).map(|len| messages[0][..len].to_vec());
    assert!(receiver.receive(&short.chain([forged]).collect::<Vec<_>>()).is_empty());
    assert_eq!(receiver.receive(&messages), [numbered(1)]);
}

#[test]
fn the_daemon_can_turn_the_replay_check_off() {
    let [mut sender, mut receiver] = End::pair(&Sa { checks_replay: false, ..sa(9) });
    let messages = sender.send(&[numbered(1)]);
    assert_eq!([receiver.receive(&messages), receiver.receive(&messages)], [[numbered(1)], [numbered(1)]]);
}

#[test]
fn an_authentic_newest_packet_from_a_new_port_is_reported_as_it_came() {
    let sa = sa(9);
    let [mut sender, mut receiver] = End::pair(&sa);
    let messages = sender.send(&[numbered(1), numbered(2), numbered(3), numbered(4)]);
    receiver.receive(&messages[1..2]);
    receiver.heard_on.port = 14_500;
    let mut forged = messages[2].clone();
    forged[20] ^= 1;
    for message in [&messages[0], &messages[1], &forged] {
        receiver.receive(std::slice::from_ref(message));
    }
    assert_eq!(receiver.notices(), []);
    receiver.receive(&messages[2..3]);
    receiver.receive(&messages[3..]);
    let moved = Notice::NewPath {
        sa: sa.keys.id(),
        sequence: 3,
        path: receiver.heard_on,
        datagram: messages[2].clone(),
    };
    assert_eq!(receiver.notices(), [moved]);
    assert_eq!(receiver.control.status(TUNNEL).unwrap().endpoint, Some(far_path()));
}
