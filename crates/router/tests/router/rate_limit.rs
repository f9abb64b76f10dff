//! `RateLimit`.

use std::num::NonZeroU64;
use std::time::Duration;

use lanegate_packet::DropReason;
use lanegate_packet::tunnel::TunnelId;
use lanegate_router::{Policy, RouterChange};

use crate::harness::*;
use crate::packets::*;

const V4: Version = Version::V4;
/// At this rate a packet of 1,000 bytes takes 10 ms. The burst allowance is 132 such packets, and the queue holds 20.
const RATE: u64 = 800_000;
const BURST: usize = 132;

fn limit(harness: &mut Harness, peer: Option<u32>, bits_per_second: u64) {
    let policy = Policy { bits_per_second: NonZeroU64::new(bits_per_second), ..Policy::default() };
    harness.apply(RouterChange::Policy(peer.map(TunnelId), Box::new(policy)));
}

fn packet(from: &str, to: &str, number: u16) -> Packet {
    Body::Udp.between(V4.at(from, 1000 + number), V4.at(to, 1)).with_len(1000)
}

fn use_up_the_burst(harness: &mut Harness, place: Place, packet: &Packet) {
    assert_eq!(harness.send_all(place, &vec![packet.bytes(); BURST]).0.len(), BURST);
}

/// Runs the timers once, after this many milliseconds.
fn advance(harness: &mut Harness, millis: u64) -> Sent {
    harness.batch.context.now = harness.batch.context.now + Duration::from_millis(millis);
    harness.wait(0)
}

#[test]
fn the_rate_is_limited_for_each_peer_and_direction() {
    let mut harness = Harness::new();
    limit(&mut harness, None, RATE);
    let up = |host| packet(host, PRINTER, 0);
    let offers = [(A, up(ALICE)), (LAN, up(ALICE).reply()), (B, up(BOB))];
    let mut second = || {
        let at_once =
            offers.each_ref().map(|(at, packet)| harness.send_all(*at, &vec![packet.bytes(); 200]).0.len());
        (at_once, harness.wait(1).0.len())
    };
    assert_eq!([second(), second(), second()], [([132; 3], 3 * 20), ([80; 3], 3 * 20), ([80; 3], 3 * 20)]);
    assert_eq!(harness.drops(DropReason::RateLimited), 3 * (600 - 352));
}

/// TCP sends in such bursts, and would lose all but the first packet of each to a limit without a queue.
#[test]
fn bursts_at_the_rate_lose_nothing_and_leave_evenly_in_order() {
    for (from, to, source, destination) in
        [(A, LAN, ALICE, PRINTER), (LAN, A, PRINTER, ALICE), (A, B, ALICE, BOB), (B, A, BOB, ALICE)]
    {
        let mut harness = Harness::new();
        harness.apply(RouterChange::Relay(true));
        limit(&mut harness, Some(1), RATE);
        use_up_the_burst(&mut harness, from, &packet(source, destination, 0));
        for _ in 0..5 {
            let burst: Vec<_> = (0..16).map(|number| packet(source, destination, number)).collect();
            burst.iter().for_each(|packet| harness.send(from, packet).expect_nothing());
            burst.iter().for_each(|packet| advance(&mut harness, 10).expect(to, &packet.hop()));
        }
        assert_eq!(harness.drops(DropReason::RateLimited), 0);
    }
}

#[test]
fn a_relayed_packet_waits_for_the_limits_of_both_peers() {
    let (mut harness, relayed) = (Harness::new(), packet(ALICE, BOB, 0));
    harness.apply(RouterChange::Relay(true));
    limit(&mut harness, Some(1), RATE);
    limit(&mut harness, Some(2), RATE / 10);
    use_up_the_burst(&mut harness, A, &relayed);
    harness.send(A, &relayed).expect_nothing();
    advance(&mut harness, 10).expect_nothing();
    advance(&mut harness, 90).expect(B, &relayed.hop());
}

#[test]
fn a_higher_rate_applies_at_once_and_no_packet_overtakes_one_that_waits() {
    let (mut harness, [first, second]) = (Harness::new(), [1, 2].map(|it| packet(PRINTER, ALICE, it)));
    limit(&mut harness, None, RATE);
    use_up_the_burst(&mut harness, LAN, &first);
    harness.send(LAN, &first).expect_nothing();
    limit(&mut harness, None, 1000 * RATE);
    harness.send(LAN, &second).expect_nothing();
    let sources: Vec<_> = advance(&mut harness, 10).all_at(A).iter().map(|it| source_of(it)).collect();
    assert_eq!(sources, [first.from, second.from]);
    use_up_the_burst(&mut harness, LAN, &first);
}

#[test]
fn a_packet_that_waits_holds_no_frame_and_never_reaches_the_tunnel_s_next_owner() {
    let (mut harness, packet) = (Harness::new(), packet(PRINTER, ALICE, 0));
    limit(&mut harness, None, RATE);
    use_up_the_burst(&mut harness, LAN, &packet);
    harness.send(LAN, &packet).expect_nothing();
    assert_eq!(harness.pool.outstanding(), harness.batch.context.allocator.spare_frames());
    harness.apply(RouterChange::TunnelRemoved(TunnelId(1)));
    harness.wait(1).expect_nothing();
    assert_eq!(harness.drops(DropReason::SessionExpired), 1);
}
