//! Loom runs workers and the control plane against one `SharedPeer`, under every interleaving and with the reorderings
//! of memory that it can simulate.
//!
//! Loom's types work only inside a model, and the crate's other tests need peers outside one. So the peer's source
//! files are compiled here a second time, on top of [`sync`].
#![allow(dead_code, clippy::duplicate_mod)]

#[path = "../activity.rs"]
mod activity;
#[path = "../data/cached_peer.rs"]
mod cached_peer;
#[path = "../shared_peer.rs"]
mod shared_peer;
#[path = "../sharing.rs"]
mod sharing;
mod sync;

use std::sync::Arc;

use lanegate_packet::{Path, Time};
use loom::thread::{self, JoinHandle};

use self::cached_peer::CachedPeer;
use self::shared_peer::{SharedPeer, Snapshot};
use self::sharing::Sharing::SeveralWorkers;
use crate::data::{Event, EventKind};

const NOW: Time = Time(1_000_000_000);

fn check(model: fn(Arc<SharedPeer>)) {
    loom::model(move || model(Arc::default()));
}

fn spawn<T: 'static>(peer: &Arc<SharedPeer>, work: impl FnOnce(&SharedPeer) -> T + 'static) -> JoinHandle<T> {
    let peer = peer.clone();
    thread::spawn(move || work(&peer))
}

/// Runs `work` on two threads at once, and returns both results.
fn race(peer: &Arc<SharedPeer>, work: fn(&SharedPeer) -> bool) -> [bool; 2] {
    [spawn(peer, work), spawn(peer, work)].map(|worker| worker.join().unwrap())
}

fn send_data(peer: &SharedPeer) -> bool {
    peer.activity.on_sent(NOW, 100, true, SeveralWorkers)
}

fn receive_data(peer: &SharedPeer) -> bool {
    peer.activity.on_received(NOW, 60, 1, SeveralWorkers)
}

fn path(port: u16) -> Option<Path> {
    Some(Path::to(([192, 0, 2, 1], port).into()))
}

/// The steps of `data/inbound.rs` when a peer roams. Returns whether the control plane must be told.
fn roam(peer: &SharedPeer, port: u16) -> bool {
    peer.update(|snapshot| snapshot.endpoint = path(port));
    peer.activity.on_roamed()
}

#[test]
fn a_timer_that_starts_as_polling_ends_is_not_missed() {
    for traffic in [send_data, receive_data] {
        loom::model(move || {
            // An earlier timer has started the polling, and has been cancelled since.
            let peer = Arc::<SharedPeer>::default();
            assert!(send_data(&peer));
            peer.activity.on_handshake_received(NOW, 92);

            let (worker, control) =
                (spawn(&peer, traffic), spawn(&peer, |peer| peer.activity.keep_polling()));
            let (sends_event, polls_again) = (worker.join().unwrap(), control.join().unwrap());
            assert!(sends_event || polls_again);
        });
    }
}

#[test]
fn of_two_workers_one_starts_a_timer_and_the_other_owes_a_second_keepalive() {
    check(|peer| {
        let [first, second] = race(&peer, receive_data);
        assert_ne!(first, second, "exactly one sends an event");
        assert_eq!(peer.activity.owed_reply.get(), Some(NOW));
        assert!(peer.activity.owed_another.load(std::sync::atomic::Ordering::Relaxed));
    });
}

#[test]
fn two_timers_that_start_at_once_send_one_event() {
    check(|peer| {
        let [first, second] =
            [spawn(&peer, send_data), spawn(&peer, receive_data)].map(|it| it.join().unwrap());
        assert_ne!(first, second);
    });
}

#[test]
fn no_byte_goes_uncounted() {
    check(|peer| {
        let control = spawn(&peer, |peer| peer.activity.on_handshake_sent(NOW, 148));
        race(&peer, |peer| peer.activity.on_sent(NOW, 32, false, SeveralWorkers));
        control.join().unwrap();
        assert_eq!(peer.activity.tx_bytes(), 148 + 2 * 32);
    });
}

#[test]
fn only_one_handshake_request_is_pending_even_if_the_gap_is_reset() {
    check(|peer| {
        let control = spawn(&peer, |peer| peer.activity.reset_request_gap());
        let [first, second] = race(&peer, |peer| peer.activity.may_request_handshake(NOW));
        control.join().unwrap();
        assert_ne!(first, second);
        assert!(!peer.activity.may_request_handshake(NOW));
    });
}

/// The report takes the steps of `control/status.rs`.
#[test]
fn a_change_of_endpoint_is_in_the_report_or_causes_another() {
    check(|peer| {
        assert!(roam(&peer, 1));
        let worker = spawn(&peer, |peer| roam(peer, 2));
        peer.activity.reset_roamed();
        let reported = peer.lock().snapshot.endpoint;
        assert!(worker.join().unwrap() || reported == path(2));
    });
}

#[test]
fn two_workers_that_see_a_peer_roam_send_one_event() {
    check(|peer| {
        let [first, second] = race(&peer, |peer| roam(peer, 1));
        assert_ne!(first, second);
    });
}

#[test]
fn a_cached_snapshot_is_the_latest_or_is_known_to_be_stale() {
    check(|peer| {
        let writers = [1, 2].map(|port| spawn(&peer, move |peer| peer.update(|it| it.endpoint = path(port))));
        let mut cached = CachedPeer::new(peer.clone(), 0);
        cached.refresh_if_stale();
        writers.into_iter().for_each(|writer| writer.join().unwrap());
        assert!(cached.is_stale() || cached.endpoint == peer.lock().snapshot.endpoint);
    });
}

/// A worker that stages a packet relies on this: either the control plane finds the packet when it has installed a
/// session, or the worker finds its snapshot stale. The worker takes the steps of `stage` in `data/outbound.rs`.
#[test]
fn a_packet_that_is_staged_during_an_update_is_noticed_by_one_side() {
    check(|peer| {
        let cached = CachedPeer::new(peer.clone(), 0);
        let control = spawn(&peer, |peer| {
            peer.update(|snapshot| snapshot.endpoint = path(1));
            !peer.lock().staged.is_empty()
        });
        peer.lock().staged.push(&[1], 0, Some(0), &Default::default());
        let is_stale = cached.is_stale();
        assert!(control.join().unwrap() || is_stale);
    });
}
