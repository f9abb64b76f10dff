//! The life of a key: rekeying, limits, address changes and upgrades.

use std::collections::HashSet;

use lanegate_esp::{Notice, Sa, TunnelConfig, Usage};
use lanegate_packet::DropReason::*;

use crate::end::*;

#[test]
fn a_rekey_loses_nothing_even_if_the_far_end_switches_first() {
    let [old, new] = [sa(1), sa(2)];
    let [mut sender, mut receiver] = End::pair(&old);
    let late = sender.send(&[numbered(1)]);
    sender.set(config(&[], &new));
    assert!(receiver.receive(&sender.send(&[numbered(2), numbered(3)])).is_empty());
    receiver.wait(1);
    receiver.set(config(&[old.clone(), new.clone()], &old));
    let both = [sender.send(&[numbered(4)]), late.clone()].concat();
    assert_eq!(receiver.receive(&both), [2, 3, 4, 1].map(numbered));
    assert_eq!(receiver.drops(), []);
    receiver.set(config(&[new], &old));
    receiver.receive(&late);
    receiver.wait(2);
    assert!(receiver.receive(&[]).is_empty() && receiver.drops() == [(UnknownSession, 1)]);
}

#[test]
fn only_so_many_unknown_datagrams_wait_and_old_ones_make_room() {
    let mut receiver = End::new(TunnelConfig::default());
    receiver.receive(&vec![vec![7; 100]; 1500]);
    assert_eq!(receiver.drops(), [(UnknownSession, 1500 - 1024)]);
    receiver.wait(1);
    let [mut sender, _] = End::pair(&sa(1));
    receiver.receive(&sender.send(&[numbered(1)]));
    receiver.set(config(&[sa(1)], &sa(2)));
    assert_eq!((receiver.receive(&[]), receiver.drops()), (vec![numbered(1)], vec![(UnknownSession, 1)]));
}

#[test]
fn a_key_that_is_deleted_and_added_again_goes_on_with_its_numbers_and_its_window() {
    for suite in SUITES {
        let mut sa = sa_of_suite(1, suite);
        let [mut sender, mut receiver] = End::pair(&sa);
        let first = sender.send(&[numbered(1)]);
        assert_eq!(receiver.receive(&first).len(), 1);
        sa.path.port += 1;
        for end in [&mut sender, &mut receiver] {
            end.set(TunnelConfig::default());
            end.wait(1);
            end.set(config(std::slice::from_ref(&sa), &sa));
            assert_eq!(end.control.status(TUNNEL).unwrap().connected_since, Some(Default::default()));
        }
        let second = sender.send(&[numbered(1)]);
        assert!(second[0][4..8] == [0, 0, 0, 2] && second[0][8..16] != first[0][8..16]);
        assert_eq!(receiver.receive(&[first, second].concat()).len(), 1);
        assert_eq!(receiver.drops(), [(Replayed, 1)]);
    }
}

#[test]
fn a_tunnel_without_sas_is_disconnected_after_a_moment() {
    let [mut end, _] = End::pair(&sa(1));
    assert_eq!([end.control.take_moved(), end.control.take_moved()], [Some(TUNNEL), None]);
    end.set(TunnelConfig::default());
    assert!(!end.control.status(TUNNEL).unwrap().is_connected && end.control.take_moved().is_none());
    end.wait(2);
    assert!(
        end.control.status(TUNNEL).unwrap().connected_since.is_none() && end.control.take_moved().is_some()
    );
}

#[test]
fn two_processes_that_have_one_key_use_different_ivs() {
    for suite in SUITES {
        let packets = vec![numbered(1); 100];
        let messages = End::pair(&sa_of_suite(1, suite)).map(|mut end| end.send(&packets)).concat();
        assert_eq!(messages.iter().map(|it| &it[8..16]).collect::<HashSet<_>>().len(), 200);
    }
}

#[test]
fn a_successor_goes_on_where_its_predecessor_has_stopped() {
    let sa = sa(1);
    let [mut old, mut far] = End::pair(&sa);
    let (sent, received) = (old.send(&[numbered(1)]), far.send(&[numbered(2), numbered(3)]));
    old.receive(&received[1..]);
    // The successor learns of the SA only after the state.
    let mut new = End::down(Default::default(), TunnelConfig::default());
    assert!(new.send(&[numbered(0)]).is_empty() && new.drops() == [(NoSa, 1)]);
    new.control.import(&old.control.export(), true, new.now()).unwrap();
    new.set(config(std::slice::from_ref(&sa), &sa));
    let iv = |message: &[u8]| u64::from_be_bytes(message[8..16].try_into().unwrap());
    let next = new.send(&[numbered(4)]);
    assert_eq!((&next[0][4..8], iv(&next[0])), (&[0, 0, 0, 2][..], iv(&sent[0]).wrapping_add(1)));
    assert_eq!((new.receive(&received), new.drops()), (vec![numbered(2)], vec![(Replayed, 1)]));
    assert_eq!(new.control.status(TUNNEL).unwrap().sent_bytes, 2 * numbered(0).len() as u64);
}

#[test]
fn byte_limits_hold_in_both_directions() {
    let limit = |packets: u64| Usage { bytes: packets * numbered(0).len() as u64, ..Usage::UNLIMITED };
    let (free, packets) = (sa(1), vec![numbered(1); 3]);
    let (limited, id) = (Sa { soft_limit: limit(5), hard_limit: limit(7), ..free.clone() }, free.keys.id());
    let ([mut sender, mut receiver], [mut far, _]) = (End::pair(&limited), End::pair(&free));
    for (count, notices) in
        [(3, vec![]), (3, vec![Notice::SoftLimit(id)]), (1, vec![Notice::HardLimit(id)]), (0, vec![])]
    {
        assert_eq!((sender.send(&packets).len(), &sender.notices()), (count, &notices));
        assert_eq!((receiver.receive(&far.send(&packets)).len(), &receiver.notices()), (count, &notices));
    }
    for mut end in [sender, receiver] {
        assert_eq!(end.drops(), [(SessionExpired, 5)]);
        assert_eq!(end.control.reports()[0].1.usage, Usage { packets: 7, ..limit(7) });
    }
}

#[test]
fn a_packet_in_the_pipeline_is_not_delivered_once_its_tunnel_is_gone() {
    let [mut sender, mut receiver] = End::pair(&sa(1));
    assert!(receiver.receive_while(&sender.send(&[numbered(1)]), |it| it.remove_tunnel(TUNNEL)).is_empty());
    assert_eq!(receiver.drops(), [(SessionExpired, 1)]);
}
