//! Burst I/O. No call here blocks or waits for a batch to fill.
//!
//! This crate is a part of Lanegate, not a library: its items may change in any release.
#![doc(hidden)]

#[cfg(feature = "dpdk")]
pub mod dpdk;
pub mod dpdk_device;
pub mod memory;
pub mod pci;
pub mod tcp;
pub mod tun;
pub mod udp;
pub mod xdp;

use std::io;
use std::os::fd::BorrowedFd;

use arrayvec::ArrayVec;
use lanegate_packet::tunnel::{Context, Datagram};
use lanegate_packet::{DropReason, Frame};
use serde::{Deserialize, Serialize};

/// One receive queue of Ethernet frames or, from the host, of IP packets.
pub trait Receive: Send {
    /// Called once on the thread that will use the queue.
    fn attach(&mut self) {}

    /// Readable when there is something to receive. A queue without one must be polled.
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Appends what has arrived. An error means that the port is gone for good.
    fn receive(&mut self, frames: &mut Vec<Frame>, context: &mut Context) -> io::Result<()>;

    /// Whether so much waits that the device is about to drop what comes, whatever it is.
    fn is_nearly_full(&self) -> bool {
        false
    }
}

/// One send queue.
pub trait Transmit: Send {
    /// Called once on the thread that will use the queue.
    fn attach(&mut self) {}

    /// A frame of stale bytes that this queue can send without a copy.
    fn frame(&mut self, len: usize, context: &mut Context) -> Option<Frame> {
        context.allocator.frame(len)
    }

    /// Takes all the frames, and counts those that it cannot send.
    fn send(&mut self, frames: &mut Vec<Frame>, context: &mut Context);

    /// Goes on with what the device could not take at once. Returns whether some still waits.
    fn resume(&mut self) -> bool {
        false
    }
}

/// The two halves may serve different threads.
pub struct Queue {
    pub receiver: Box<dyn Receive>,
    pub sender: Box<dyn Transmit>,
}

impl Queue {
    pub fn new(receiver: impl Receive + 'static, sender: impl Transmit + 'static) -> Self {
        Self { receiver: Box::new(receiver), sender: Box::new(sender) }
    }
}

/// What only the device knows.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct DeviceStats {
    /// Frames that arrived and found no room.
    pub missed: u64,
    pub is_link_down: bool,
}

/// Reads a device from outside the packet threads, because a NIC may take milliseconds to answer.
pub type StatsReader = Box<dyn Fn() -> DeviceStats + Send>;

/// A queue is crowded when it holds more than this.
pub fn nearly_full_level(capacity: usize) -> usize {
    capacity / 4 * 3
}

/// Moves a frame from another driver's memory into the sender's own.
#[inline(never)]
fn adopt(sender: &mut impl Transmit, foreign: Frame, context: &mut Context) -> Option<Frame> {
    let Some(mut frame) = sender.frame(foreign.len(), context) else {
        context.sink.discard(foreign, DropReason::NoBuffer);
        return None;
    };
    frame.copy_from_slice(&foreign);
    frame.set_checksum(foreign.checksum());
    context.sink.recycle(foreign);
    Some(frame)
}

pub const MAX_UNDERLAY_DESCRIPTORS: usize = 2;

/// Carries a tunnel's messages through the kernel.
pub trait Underlay: Send {
    fn descriptors(&self) -> ArrayVec<BorrowedFd<'_>, MAX_UNDERLAY_DESCRIPTORS>;

    /// Appends what has arrived on the descriptor at position `ready`.
    fn receive(&mut self, ready: usize, datagrams: &mut Vec<Datagram>, context: &mut Context);

    /// As [`Receive::is_nearly_full`], of the descriptor at this position.
    fn is_nearly_full(&self, _position: usize) -> bool {
        false
    }

    /// Takes all the datagrams, and counts those that it cannot send.
    fn send(&mut self, datagrams: &mut Vec<Datagram>, context: &mut Context);
}
