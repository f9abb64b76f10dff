//! One AF_XDP socket, in two halves. The receiving one has the fill and receive rings, the sending one the
//! send and completion rings.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use lanegate_packet::tunnel::Context;
use lanegate_packet::{BURST, DropReason, Frame};
use rustix::io::Errno;
use rustix::net::sockopt;
use rustix::net::xdp::{self, XdpDesc, XdpDescOptions};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

use super::ring::Ring;
use super::umem::{KERNEL_HEADROOM, Umem};
use super::unfinished;
use crate::{Queue, Receive, Transmit};

const RECEIVE_SLOTS: u32 = 2048;
const SEND_SLOTS: u32 = 2048;
/// Both directions full, and some for batches in progress.
pub const CHUNKS: usize = (RECEIVE_SLOTS + SEND_SLOTS) as usize + 8 * BURST;

/// A socket with its rings, which is not bound yet.
pub struct Socket {
    receiver: Receiver,
    sender: Sender,
}

struct Receiver {
    socket: Arc<OwnedFd>,
    umem: Umem,
    fill: Ring<u64>,
    arrived: Ring<XdpDesc>,
    /// How many more chunks the kernel should have.
    owed: usize,
    /// A neighbour on the same machine may leave its checksums to a NIC that the packet never passes.
    may_be_unfinished: bool,
}

struct Sender {
    socket: Arc<OwnedFd>,
    umem: Umem,
    leaving: Ring<XdpDesc>,
    completed: Ring<u64>,
    /// Chunks that the kernel has not given back.
    under_way: usize,
    spare: Vec<Frame>,
}

impl Socket {
    /// Without `registers`, it must be bound as sharing the memory of one that has.
    pub fn new(umem: Umem, registers: bool) -> io::Result<Self> {
        let socket = Arc::new(rustix::net::socket_with(
            AddressFamily::XDP,
            SocketType::RAW,
            SocketFlags::CLOEXEC,
            None,
        )?);
        let descriptor = socket.as_fd();
        if registers {
            umem.register(descriptor)?;
        }
        sockopt::set_xdp_umem_fill_ring_size(descriptor, RECEIVE_SLOTS)?;
        sockopt::set_xdp_rx_ring_size(descriptor, RECEIVE_SLOTS)?;
        sockopt::set_xdp_tx_ring_size(descriptor, SEND_SLOTS)?;
        sockopt::set_xdp_umem_completion_ring_size(descriptor, SEND_SLOTS)?;
        let offsets = sockopt::xdp_mmap_offsets(descriptor)?;
        // SAFETY: the rings were just made with these sizes, and the types are the kernel's for each.
        let (fill, arrived, leaving, completed) = unsafe {
            (
                Ring::map(descriptor, xdp::XDP_UMEM_PGOFF_FILL_RING, offsets.fr, RECEIVE_SLOTS)?,
                Ring::map(descriptor, xdp::XDP_PGOFF_RX_RING, offsets.rx, RECEIVE_SLOTS)?,
                Ring::map(descriptor, xdp::XDP_PGOFF_TX_RING, offsets.tx, SEND_SLOTS)?,
                Ring::map(descriptor, xdp::XDP_UMEM_PGOFF_COMPLETION_RING, offsets.cr, SEND_SLOTS)?,
            )
        };
        let owed = RECEIVE_SLOTS as usize;
        let mut receiver =
            Receiver { socket: socket.clone(), umem, fill, arrived, owed, may_be_unfinished: false };
        receiver.refill();
        Ok(Self {
            receiver,
            sender: Sender { socket, umem, leaving, completed, under_way: 0, spare: Vec::new() },
        })
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.sender.socket.as_fd()
    }

    pub fn into_queue(self, is_zero_copy: bool) -> Queue {
        Queue::new(Receiver { may_be_unfinished: !is_zero_copy, ..self.receiver }, self.sender)
    }
}

impl Receiver {
    #[inline]
    fn refill(&mut self) {
        self.umem.take(self.owed.min(self.fill.room()), |chunks| {
            self.owed -= chunks.len();
            self.fill.push(chunks);
        });
    }
}

impl Receive for Receiver {
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        // With no chunk to receive into, it would never become readable.
        (self.owed < RECEIVE_SLOTS as usize).then(|| self.socket.as_fd())
    }

    fn receive(&mut self, frames: &mut Vec<Frame>, _: &mut Context) -> io::Result<()> {
        let before = frames.len();
        self.owed += self.arrived.pop(BURST, |XdpDesc { addr, len, .. }| {
            // SAFETY: we gave this chunk to the kernel, which now gives it back.
            frames.push(unsafe { self.umem.frame(addr, len as usize) });
        });
        if self.owed > 0 {
            self.refill();
        }
        if self.fill.needs_wakeup() {
            let _ = rustix::net::recv(&self.socket, &mut [0u8; 0], RecvFlags::DONTWAIT);
        }
        frames[before..].iter().for_each(Frame::prefetch);
        if self.may_be_unfinished {
            frames[before..].iter_mut().for_each(unfinished::finish);
        }
        Ok(())
    }

    fn is_crowded(&self) -> bool {
        self.arrived.len() > crate::crowd(RECEIVE_SLOTS as usize)
    }
}

impl Sender {
    #[inline]
    fn reclaim(&mut self, context: &mut Context) {
        self.under_way -= self.completed.pop(self.under_way, |address| {
            // SAFETY: we gave this chunk to the kernel, which now gives it back.
            context.bin.recycle(unsafe { self.umem.frame(address, 0) });
        });
    }

    /// When it copies, the kernel sends only a few frames for each call. Returns whether some are left.
    fn kick(&mut self) -> bool {
        let mut waiting = self.leaving.len();
        while waiting > 0 && self.leaving.needs_wakeup() {
            let outcome = rustix::net::send(&self.socket, &[], SendFlags::DONTWAIT);
            let before = std::mem::replace(&mut waiting, self.leaving.len());
            if waiting == before || !matches!(outcome, Err(Errno::AGAIN | Errno::BUSY)) {
                break;
            }
        }
        waiting > 0
    }
}

impl Transmit for Sender {
    fn frame(&mut self, len: usize, _: &mut Context) -> Option<Frame> {
        if self.spare.is_empty() {
            // SAFETY: `take` has made the chunks ours.
            let frame = |chunk: u64| unsafe { self.umem.frame(chunk + KERNEL_HEADROOM as u64, 0) };
            self.umem.take(BURST, |chunks| self.spare.extend(chunks.map(frame)));
        }
        self.spare.last_mut()?.push_back(len)?;
        self.spare.pop()
    }

    fn send(&mut self, frames: &mut Vec<Frame>, context: &mut Context) {
        self.reclaim(context);
        let umem = self.umem;
        if !frames.iter().all(|frame| frame.is_from(umem.home)) {
            let own =
                |it: Frame| if it.is_from(umem.home) { Some(it) } else { crate::adopt(self, it, context) };
            *frames = std::mem::take(frames).into_iter().filter_map(own).collect();
        }
        let count = frames.len().min(SEND_SLOTS as usize - self.under_way).min(self.leaving.room());
        frames.drain(count..).for_each(|frame| context.bin.discard(frame, DropReason::SendFailed));
        self.leaving.push(frames.drain(..).map(|frame| {
            let (addr, len) = umem.give_up(frame);
            XdpDesc { addr, len, options: XdpDescOptions::empty() }
        }));
        self.under_way += count;
        self.kick();
        self.reclaim(context);
    }

    fn resume(&mut self) -> bool {
        self.under_way > 0 && self.kick()
    }
}
