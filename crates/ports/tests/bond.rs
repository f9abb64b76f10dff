//! A DPDK bond with one full member, under load. It has a process of its own, as DPDK starts only once in each.
//!
//! `BOND_SECONDS` sets how long the load lasts.
#![cfg(feature = "dpdk")]
#![allow(unsafe_code)]

use std::collections::HashSet;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::time::{Duration, Instant};

use etherparse::PacketBuilder;
use lanegate_packet::tunnel::Context;
use lanegate_packet::{BURST, DropReason, Frame, Pool};
use lanegate_ports::Queue;
use lanegate_ports::dpdk::{self, Opened};
use lanegate_ports::dpdk_request::{PoolSize, Request};

const RING_SIZE: usize = 1024;
/// The load lasts at least until the bond has taken this many frames, and at most until it has been offered ten
/// thousand times as many. It takes none before it has seen that its members are up.
const LEAST_FRAMES: u64 = 100_000;

type TxCallback = extern "C" fn(u16, u16, *mut c_void, u16, *mut c_void) -> u16;

unsafe extern "C" {
    fn rte_eth_dev_get_port_by_name(name: *const c_char, port: &mut u16) -> c_int;
    fn rte_eth_add_tx_callback(
        port: u16,
        queue: u16,
        callback: TxCallback,
        argument: *mut c_void,
    ) -> *const c_void;
}

/// Makes the member take no more frames, as one whose transmit ring stays full.
fn fill_up(member: &CStr) {
    extern "C" fn take_none(
        _port: u16,
        _queue: u16,
        _mbufs: *mut c_void,
        _count: u16,
        _: *mut c_void,
    ) -> u16 {
        0
    }
    let mut port = 0;
    // SAFETY: DPDK has started, the name is NUL-terminated, and the callback touches nothing.
    unsafe {
        assert_eq!(rte_eth_dev_get_port_by_name(member.as_ptr(), &mut port), 0);
        assert!(!rte_eth_add_tx_callback(port, 0, take_none, std::ptr::null_mut()).is_null());
    }
}

/// Takes every free mbuf, and gives them back. Returns their addresses.
fn free_buffers(queue: &mut Queue, context: &mut Context, pool_size: usize) -> Vec<*const u8> {
    let frames: Vec<Frame> =
        std::iter::from_fn(|| queue.sender.frame(0, context)).take(2 * pool_size).collect();
    frames.iter().map(|frame| frame.as_ptr()).collect()
}

/// Offers bursts of frames with random flows. Returns how many it has offered, and how many the bond has taken.
fn offer_load(queue: &mut Queue, context: &mut Context, time: Duration) -> (u64, u64) {
    let (end, mut offered, mut taken) = (Instant::now() + time, 0, 0);
    while Instant::now() < end || taken < LEAST_FRAMES && offered < 10_000 * LEAST_FRAMES {
        let frame = |_| {
            let headers = PacketBuilder::ethernet2([2; 6], [4; 6]).ipv4([10, 0, 0, 1], [10, 0, 0, 2], 64);
            let datagram = headers.udp(fastrand::u16(..), 9);
            let mut frame = queue.sender.frame(datagram.size(18), context).expect("no mbuf leaks");
            datagram.write(&mut &mut frame[..], &[0; 18]).unwrap();
            frame
        };
        let mut frames = (0..BURST).map(frame).collect();
        queue.sender.send(&mut frames, context);
        context.sink.flush();
        offered += BURST as u64;
        taken = offered - context.sink.drops.get(DropReason::SendFailed);
    }
    (offered, taken)
}

#[test]
fn every_mbuf_returns_to_the_pool_exactly_once() {
    let bond = "net_bonding0,mode=2,xmit_policy=l34,slave=net_null0,slave=net_null1";
    let requests = [Request::new(bond.parse().unwrap(), 1500)];
    let members = ["--vdev=net_null0".into(), "--vdev=net_null1".into()];
    let Opened { mut queues, mut control, .. } = dpdk::open(&requests, 0, &members).unwrap().remove(0);
    let (queue, context) = (&mut queues[0], &mut Context::new(Pool::new().allocator()));
    let pool_size = PoolSize::of(&requests, 0).mbufs;
    let before: HashSet<_> = free_buffers(queue, context, pool_size).into_iter().collect();
    assert!(before.len() > 2 * 2 * RING_SIZE, "each member has mbufs for both its rings");

    fill_up(c"net_null1");
    let seconds = std::env::var("BOND_SECONDS").map_or(1, |it| it.parse().unwrap());
    let (offered, taken) = offer_load(queue, context, Duration::from_secs(seconds));
    println!("the bond took {taken} of {offered} frames");
    assert!((LEAST_FRAMES..offered * 3 / 4).contains(&taken), "just one member was full");

    // A null device makes up the frames that it receives.
    let mut held = Vec::new();
    queue.receiver.receive(&mut held, context).unwrap();
    assert_eq!((held.len(), control.stats().frame_balance), (BURST, BURST as i64));
    drop(held);
    let after = free_buffers(queue, context, pool_size);
    assert_eq!(after.len(), pool_size, "no mbuf is in the pool twice, or missing");
    assert_eq!(
        before.difference(&after.into_iter().collect()).count(),
        0,
        "no mbuf has taken the place of another"
    );
    assert_eq!(control.stats().frame_balance, 0);
}
