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

use std::io;
use std::os::fd::BorrowedFd;

use arrayvec::ArrayVec;
use lanegate_packet::Frame;
use lanegate_packet::tunnel::{Context, Datagram};

/// Carries Ethernet frames or, towards the host, IP packets.
pub trait Port: Send {
    /// Called once on the thread that will use the port.
    fn attach(&mut self) {}

    /// Readable when there is something to receive. A port without one must be polled.
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Appends what has arrived. An error means that the port is gone for good.
    fn receive(&mut self, frames: &mut Vec<Frame>, context: &mut Context) -> io::Result<()>;

    /// Takes all the frames, and counts those that it cannot send.
    fn send(&mut self, frames: &mut Vec<Frame>, context: &mut Context);
}

pub const MAX_CARRIER_DESCRIPTORS: usize = 2;

/// Carries a tunnel's messages through the kernel.
pub trait Carrier: Send {
    fn descriptors(&self) -> ArrayVec<BorrowedFd<'_>, MAX_CARRIER_DESCRIPTORS>;

    /// Appends what has arrived on the descriptor at position `ready`.
    fn receive(&mut self, ready: usize, datagrams: &mut Vec<Datagram>, context: &mut Context);

    /// Takes all the datagrams, and counts those that it cannot send.
    fn send(&mut self, datagrams: &mut Vec<Datagram>, context: &mut Context);
}
