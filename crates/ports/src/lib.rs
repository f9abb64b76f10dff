//! Packet I/O in bursts: the port drivers (TUN, AF_XDP, DPDK, memory) and the UDP and TCP underlays. No call on the
//! packet path blocks or waits for a batch to fill.
//!
//! This crate is a part of Lanegate, not a library: its items may change in any release.
#![doc(hidden)]

#[cfg(feature = "dpdk")]
pub mod dpdk;
pub mod dpdk_device;
pub mod dpdk_request;
pub mod memory;
pub mod nics;
pub mod pci;
pub mod tap;
pub mod tcp;
pub mod tun;
pub mod udp;
pub mod xdp;

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use arrayvec::ArrayVec;
use lanegate_handover::Mismatch;
use lanegate_handover::ports::{TcpConnection, XdpSockets};
use lanegate_packet::ethernet::Mac;
use lanegate_packet::tunnel::{Context, Datagram};
use lanegate_packet::{DropReason, Frame};
use serde::{Deserialize, Serialize};

/// A thread that nothing can wake sleeps no longer than this.
pub const LONGEST_NAP: Duration = Duration::from_millis(1);

/// The settings of a bypass port that change only how its device is driven.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tuning {
    /// The size of a queue's ring, which is a power of two.
    pub descriptors: Option<u16>,
    pub always_polls: bool,
    pub avoids_zero_copy: bool,
    pub avoids_checksum_offload: bool,
}

/// One receive queue of Ethernet frames or, from the host, of IP packets.
pub trait Receive: Send {
    /// Called once on the thread that will use the queue.
    fn attach(&mut self) {}

    /// A descriptor that is readable when packets are waiting. A queue without one must be busy-polled.
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// How long the queue's thread may sleep, or `None` if the descriptor will wake it.
    fn longest_nap(&self) -> Option<Duration> {
        self.descriptor().is_none().then_some(LONGEST_NAP)
    }

    /// Appends the frames that have arrived. An error means that the port has failed permanently.
    fn receive(&mut self, frames: &mut Vec<Frame>, context: &mut Context) -> io::Result<()>;

    /// As `receive`, but the TUN device takes only one packet, which with segmentation offload becomes many frames.
    /// Making frames can cost more than the read, so the packet is skipped if `is_unwanted` says so of its bytes.
    fn receive_one(
        &mut self,
        _is_unwanted: &mut dyn FnMut(&mut [u8]) -> bool,
        frames: &mut Vec<Frame>,
        context: &mut Context,
    ) -> io::Result<Skipped> {
        self.receive(frames, context).map(|()| Skipped::default())
    }

    /// Whether the queue is so full that the device will soon drop arriving packets, control traffic included.
    fn is_nearly_full(&self) -> bool {
        false
    }
}

/// The frames that a skipped packet would have become. The caller counts them as dropped.
#[derive(Default)]
pub struct Skipped {
    pub frames: usize,
    pub bytes: usize,
}

/// One transmit queue.
pub trait Transmit: Send {
    /// Called once on the thread that will use the queue.
    fn attach(&mut self) {}

    /// Allocates a frame that this queue can send without a copy. Its bytes are not cleared.
    fn frame(&mut self, len: usize, context: &mut Context) -> Option<Frame> {
        context.allocator.frame(len)
    }

    /// Drains `frames`. Those that cannot be sent are counted as drops.
    fn send(&mut self, frames: &mut Vec<Frame>, context: &mut Context);

    /// Continues sending frames that the device could not take at once. Returns whether some are still waiting.
    fn resume(&mut self) -> bool {
        false
    }

    /// How long the queue's thread may sleep before it calls `resume`, even if no frame waits.
    fn longest_nap(&self) -> Option<Duration> {
        None
    }

    /// Frees the frames that `frame` keeps in stock, as the next process in an upgrade would never get them back.
    fn release_spare_frames(&mut self) {}
}

/// A receive queue and a transmit queue of one port. Different threads may use the two.
pub struct Queue {
    pub receiver: Box<dyn Receive>,
    pub sender: Box<dyn Transmit>,
}

impl Queue {
    pub fn new(receiver: impl Receive + 'static, sender: impl Transmit + 'static) -> Self {
        Self { receiver: Box::new(receiver), sender: Box::new(sender) }
    }
}

/// Counters and state that are read from the device itself.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct DeviceStats {
    /// Frames that the device dropped for lack of receive buffers or ring space.
    pub missed: u64,
    /// Frames that the device has accepted for sending, and that the kernel has then refused.
    pub refused: u64,
    pub is_link_down: bool,
    pub is_being_reset: bool,
    /// For DPDK's AF_PACKET driver, the index of the kernel's link that it uses.
    pub kernel_link: Option<u32>,
    /// The sum over all devices is the number of their frames that the caller holds. A frame may arrive on one device
    /// and leave by another, so one device's number means nothing.
    pub frame_balance: i64,
}

/// The calls on a device that do not belong on a packet thread, as a NIC may take milliseconds to answer.
pub trait DeviceControl: Send {
    fn stats(&mut self) -> DeviceStats;

    /// Tells a device that the kernel does not drive which multicast groups it must receive.
    fn set_multicast(&mut self, _groups: Vec<Mac>) {}

    /// Whether `monitor` must be called every [`MONITOR_INTERVAL`].
    fn needs_monitoring(&self) -> bool {
        false
    }

    /// Notices and mends the device's faults. An error means that only a new process can use the device again.
    fn monitor(&mut self) -> io::Result<()> {
        Ok(())
    }

    /// What the next process needs to go on with the device's queues, if it can. Their threads must be paused.
    fn export(&self) -> Option<XdpSockets> {
        None
    }

    /// Returns whether the device goes on from the record, and its counters with it. Otherwise it was opened anew.
    fn import(&mut self, _record: Option<&XdpSockets>) -> Result<bool, Mismatch> {
        Ok(false)
    }
}

pub const MONITOR_INTERVAL: Duration = Duration::from_millis(250);

/// One ring's part of [`DeviceStats::frame_balance`]. Only that ring's thread changes it, so that takes no locked
/// operation.
#[derive(Default)]
struct FrameBalance(AtomicI64);

impl FrameBalance {
    #[inline]
    fn add(&self, frames: i64) {
        self.0.store(self.get() + frames, Ordering::Relaxed);
    }

    #[inline]
    fn get(&self) -> i64 {
        self.0.load(Ordering::Relaxed)
    }
}

/// A queue of this capacity counts as nearly full when it holds more than the result.
pub fn nearly_full_level(capacity: usize) -> usize {
    capacity / 4 * 3
}

/// Copies a frame from another driver's memory into a buffer that `sender` can transmit, and frees the original.
#[inline(never)]
fn copy_for_sender(sender: &mut impl Transmit, foreign: Frame, context: &mut Context) -> Option<Frame> {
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

/// The outer UDP or TCP transport of a tunnel's messages, on kernel sockets.
pub trait Underlay: Send {
    fn descriptors(&self) -> ArrayVec<BorrowedFd<'_>, MAX_UNDERLAY_DESCRIPTORS>;

    /// Appends the datagrams that have arrived on `descriptors()[ready]`.
    fn receive(&mut self, ready: usize, datagrams: &mut Vec<Datagram>, context: &mut Context);

    /// Like [`Receive::is_nearly_full`], for `descriptors()[position]`.
    fn is_nearly_full(&self, _position: usize) -> bool {
        false
    }

    /// Drains `datagrams`. Those that cannot be sent are counted as drops.
    fn send(&mut self, datagrams: &mut Vec<Datagram>, context: &mut Context);

    /// Closes the sockets. Datagrams that still wait are counted as drops.
    fn close(self: Box<Self>, _: &mut Context) {}

    /// The open connections, for the next process in an upgrade. They stay in use here too.
    fn export(&self) -> Vec<(TcpConnection, Arc<OwnedFd>)> {
        Vec::new()
    }

    fn import(&mut self, _connections: Vec<(TcpConnection, OwnedFd)>) {}
}
