//! The two halves of a device's queue. DPDK lets different threads use them.

use std::io;
use std::sync::Arc;

use arrayvec::ArrayVec;
use lanegate_packet::tunnel::Context;
use lanegate_packet::{BURST, Checksum, DropReason, Frame, RawFrame};

use super::ffi::{self, ShimFrame};
use super::{Mbufs, Started};
use crate::{Queue, Receive, Transmit};

/// Neither half can be cloned, so each ring has one user.
struct Half {
    port: Arc<Started>,
    queue: u16,
    mbufs: Mbufs,
    is_lacp_bond: bool,
}

struct Receiver {
    half: Half,
    ring_size: u16,
}

/// # Safety
/// The port has this queue, and this is the only call for it.
pub unsafe fn open(port: &Arc<Started>, queue: u16, ring_size: u16, mbufs: Mbufs) -> Queue {
    let half = || Half { port: port.clone(), queue, mbufs, is_lacp_bond: port.device.is_lacp_bond() };
    Queue::new(Receiver { half: half(), ring_size }, half())
}

fn register_thread() {
    thread_local! {
        // SAFETY: DPDK has started. If it refuses, the thread only lacks a cache of mbufs.
        static REGISTERED: i32 = unsafe { ffi::rte_thread_register() };
    }
    REGISTERED.with(|_| {});
}

impl Receive for Receiver {
    fn attach(&mut self) {
        register_thread();
    }

    fn is_nearly_full(&self) -> bool {
        let threshold = crate::nearly_full_level(self.ring_size.into()) as u16;
        // SAFETY: the port is started, and the receive queue is ours alone.
        unsafe { ffi::lg_more_wait_than(self.half.port.id, self.half.queue, threshold) }
    }

    fn receive(&mut self, frames: &mut Vec<Frame>, context: &mut Context) -> io::Result<()> {
        let Half { port, queue, mbufs, .. } = &self.half;
        let (mut received, mut unusable) = (ArrayVec::<ShimFrame, BURST>::new(), 0);
        // SAFETY: the port is started, the queue is ours alone. The shim fills the number of frames that it returns.
        unsafe {
            let count =
                ffi::lg_receive(port.id, *queue, mbufs.pool.as_ptr(), received.as_mut_ptr(), &mut unusable);
            received.set_len(count.into());
        }
        context.sink.drops.add(DropReason::TooBig, unusable.into());
        frames.extend(received.iter().map(|&shim| {
            // SAFETY: the driver has handed this mbuf over, and the shim has checked its pool.
            let mut frame = unsafe { mbufs.own(shim) };
            frame.set_checksum(if shim.offloaded { Checksum::Verified } else { Checksum::Unchecked });
            frame
        }));
        Ok(())
    }
}

impl Transmit for Half {
    fn attach(&mut self) {
        register_thread();
    }

    fn frame(&mut self, len: usize, _: &mut Context) -> Option<Frame> {
        self.mbufs.frame(len)
    }

    fn resume(&mut self) -> bool {
        if self.is_lacp_bond {
            // SAFETY: the port is a started LACP bond, and the queue is ours alone.
            unsafe { ffi::lg_send_lacp(self.port.id, self.queue) }
        }
        false
    }

    fn send(&mut self, frames: &mut Vec<Frame>, context: &mut Context) {
        let mut frames = frames.drain(..);
        while frames.len() > 0 {
            let mut burst = ArrayVec::<ShimFrame, BURST>::new();
            for frame in frames.by_ref().take(BURST) {
                let frame = if frame.is_from(self.mbufs.home) {
                    Some(frame)
                } else {
                    crate::adopt(self, frame, context)
                };
                let Some(frame) = frame else { continue };
                let offloaded = frame.checksum() == Checksum::Unfinished;
                let RawFrame { buffer, capacity, start, end, .. } = frame.into_raw();
                burst.push(ShimFrame {
                    buffer,
                    capacity: capacity as u16,
                    start: start as u16,
                    end: end as u16,
                    offloaded,
                });
            }
            // SAFETY: the port is started, the queue is ours alone, and these are at most BURST mbufs of ours.
            let sent = unsafe { ffi::lg_send(self.port.id, self.queue, burst.as_ptr(), burst.len() as u16) };
            for &unsent in &burst[sent.into()..] {
                // SAFETY: the driver did not take this one.
                context.sink.discard(unsafe { self.mbufs.own(unsent) }, DropReason::SendFailed);
            }
        }
    }
}
