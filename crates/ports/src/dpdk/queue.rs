//! Receiving and transmitting on one DPDK queue. DPDK lets different threads use the two directions.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use arrayvec::ArrayVec;
use lanegate_packet::tunnel::Context;
use lanegate_packet::{BURST, Checksum, DropReason, Frame, RawFrame};

use super::af_packet::MtuCheck;
use super::ffi::{self, ShimFrame};
use super::pool::MbufPool;
use super::port::{Port, Ring};
use crate::{Queue, Receive, Transmit};

/// An LACP bond sends its control frames only within a transmit burst, and needs one every 100 ms.
const LACP_INTERVAL: Duration = Duration::from_millis(50);

/// One direction of a queue. It cannot be cloned, so each ring has a single user, as DPDK requires.
struct QueueHandle {
    port: Arc<Port>,
    queue: u16,
    mbufs: MbufPool,
    is_lacp_bond: bool,
    mtu_check: Option<MtuCheck>,
}

impl QueueHandle {
    #[inline]
    fn receive_ring(&self) -> &Ring {
        &self.port.rings[usize::from(self.queue)][0]
    }

    #[inline]
    fn transmit_ring(&self) -> &Ring {
        &self.port.rings[usize::from(self.queue)][1]
    }

    /// See `lg_send`. A stopped port takes nothing.
    #[inline]
    fn send_some(&self, frames: &mut [ShimFrame]) -> (usize, bool) {
        let Some(_burst) = self.transmit_ring().begin_burst() else { return (0, false) };
        let (count, mut is_rejected) = (frames.len() as u16, false);
        // SAFETY: the port runs, and only this value uses the transmit queue. `frames` holds at most `BURST` mbufs of
        // our pool, which no frame owns any more and which the driver has not taken.
        let taken =
            unsafe { ffi::lg_send(self.port.id, self.queue, frames.as_mut_ptr(), count, &mut is_rejected) };
        self.transmit_ring().frames.add(-i64::from(taken));
        (taken.into(), is_rejected)
    }
}

struct Receiver {
    handle: QueueHandle,
    ring_size: u16,
}

/// # Safety
/// The port has this queue, and this is the only call for it.
pub unsafe fn open(port: &Arc<Port>, queue: u16, ring_size: u16, mbufs: MbufPool) -> Queue {
    let handle = || QueueHandle {
        port: port.clone(),
        queue,
        mbufs,
        is_lacp_bond: port.device.is_lacp_bond(),
        mtu_check: port.kernel_link.clone().map(MtuCheck::new),
    };
    Queue::new(Receiver { handle: handle(), ring_size }, handle())
}

fn register_thread() {
    thread_local! {
        // SAFETY: DPDK has started, since a queue exists. If registration fails, the thread only lacks an mbuf cache.
        static REGISTERED: i32 = unsafe { ffi::rte_thread_register() };
    }
    REGISTERED.with(|_| {});
}

impl Receive for Receiver {
    fn attach(&mut self) {
        register_thread();
    }

    fn longest_nap(&self) -> Option<Duration> {
        Some(self.handle.port.longest_nap())
    }

    fn is_nearly_full(&self) -> bool {
        let Some(_burst) = self.handle.receive_ring().begin_burst() else { return false };
        let threshold = crate::nearly_full_level(self.ring_size.into()) as u16;
        // SAFETY: the port runs, and only this value uses the receive queue.
        unsafe { ffi::lg_rx_backlog_exceeds(self.handle.port.id, self.handle.queue, threshold) }
    }

    fn receive(&mut self, frames: &mut Vec<Frame>, context: &mut Context) -> io::Result<()> {
        let QueueHandle { port, queue, mbufs, .. } = &self.handle;
        let ring = self.handle.receive_ring();
        let Some(burst) = ring.begin_burst() else { return Ok(()) };
        let mut received = ArrayVec::<ShimFrame, BURST>::new();
        let mut unusable = 0;
        // SAFETY: the port runs, and only this value uses the receive queue. `received` has room for `BURST`
        // entries, and the shim initialises as many as it returns.
        unsafe {
            let count =
                ffi::lg_receive(port.id, *queue, mbufs.pool.as_ptr(), received.as_mut_ptr(), &mut unusable);
            received.set_len(count.into());
        }
        drop(burst);
        ring.frames.add(received.len() as i64);
        context.sink.drops.add(DropReason::TooBig, unusable.into());
        frames.extend(received.iter().map(|&shim| {
            // SAFETY: the driver has handed this mbuf over, and the shim has checked its pool and its bounds.
            let mut frame = unsafe { mbufs.make_frame(shim) };
            frame.set_checksum(if shim.offloaded { Checksum::Verified } else { Checksum::Unchecked });
            frame
        }));
        Ok(())
    }
}

impl Transmit for QueueHandle {
    fn attach(&mut self) {
        register_thread();
    }

    fn frame(&mut self, len: usize, _: &mut Context) -> Option<Frame> {
        let mut frame = self.mbufs.empty_frame()?;
        self.transmit_ring().frames.add(1);
        frame.push_back(len)?;
        Some(frame)
    }

    fn longest_nap(&self) -> Option<Duration> {
        self.is_lacp_bond.then_some(LACP_INTERVAL)
    }

    fn resume(&mut self) -> bool {
        if self.is_lacp_bond
            && let Some(_burst) = self.transmit_ring().begin_burst()
        {
            // SAFETY: the port is a running LACP bond, and only this value uses the transmit queue.
            unsafe { ffi::lg_send_lacp(self.port.id, self.queue) }
        }
        false
    }

    fn send(&mut self, frames: &mut Vec<Frame>, context: &mut Context) {
        if let Some(check) = &mut self.mtu_check {
            check.drop_too_big(frames, context);
        }
        let mut frames = frames.drain(..);
        while frames.len() > 0 {
            let mut burst = ArrayVec::<ShimFrame, BURST>::new();
            for frame in frames.by_ref().take(BURST) {
                let frame = if frame.is_from(self.mbufs.recycler) {
                    Some(frame)
                } else {
                    crate::copy_for_sender(self, frame, context)
                };
                let Some(frame) = frame else { continue };
                let offloaded = frame.checksum() == Checksum::Unfinished;
                let RawFrame { buffer, capacity, start, end, .. } = frame.into_raw();
                let [capacity, start, end] = [capacity as u16, start as u16, end as u16];
                burst.push(ShimFrame { buffer, capacity, start, end, offloaded });
            }
            send_burst(
                &mut burst,
                |rest| self.send_some(rest),
                |unsent| {
                    // SAFETY: the driver did not take this mbuf, so we still own it, with the bounds of its old frame.
                    context.sink.discard(unsafe { self.mbufs.make_frame(unsent) }, DropReason::SendFailed);
                },
            );
        }
    }
}

/// Each frame is either taken by `send` or given to `discard`, once. `send` returns how many it has taken, and whether
/// it has stopped at a frame that the device rejects, rather than at a full ring. It puts those that it has not taken
/// last.
#[inline]
fn send_burst<T: Copy>(
    mut rest: &mut [T],
    mut send: impl FnMut(&mut [T]) -> (usize, bool),
    mut discard: impl FnMut(T),
) {
    while !rest.is_empty() {
        let (taken, is_rejected) = send(rest);
        let end = if is_rejected { taken + 1 } else { rest.len() };
        rest[taken..end].iter().copied().for_each(&mut discard);
        rest = &mut rest[end..];
    }
}

#[cfg(test)]
mod tests {
    use super::send_burst;

    #[test]
    fn a_rejected_frame_costs_only_itself_and_a_full_ring_the_rest() {
        for (room, expected) in [(9, ("abcd", "XYZ")), (2, ("ab", "XYcdZ"))] {
            let (mut sent, mut discarded) = (String::new(), String::new());
            let device = |rest: &mut [char]| {
                let prepared = rest.iter().take_while(|it| it.is_lowercase()).count();
                let taken = prepared.min(room - sent.len());
                sent.extend(&rest[..taken]);
                (taken, taken == prepared && prepared < rest.len())
            };
            send_burst(&mut ['X', 'a', 'Y', 'b', 'c', 'd', 'Z'], device, |it| discarded.push(it));
            assert_eq!((&*sent, &*discarded), expected);
        }
    }
}
