//! One AF_XDP socket, in two halves. The receiving one has the fill and receive rings, the sending one the
//! send and completion rings.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use lanegate_packet::tunnel::Context;
use lanegate_packet::{BURST, DropReason, Frame};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::sockopt;
use rustix::net::xdp::{self, XdpDesc, XdpDescOptions};
use rustix::net::{AddressFamily, SendFlags, SocketFlags, SocketType};

use super::ring::Ring;
use super::umem::{KERNEL_HEADROOM, Umem};
use super::{Request, unfinished};
use crate::{Queue, Receive, Transmit};

const SEND_SLOTS: u32 = 2048;
/// What a kernel that copies sends for one call.
const FRAMES_A_CALL: usize = 32;
/// A kernel that copies counts each frame against this until the NIC has sent it.
const SEND_BUFFER_BYTES: i32 = 4 << 20;
/// A full send ring, and some for the batches in progress.
pub const CHUNKS_TO_SEND: usize = SEND_SLOTS as usize + 4 * BURST;

#[derive(Clone, Copy)]
pub struct Sizes {
    receive_slots: u32,
    /// What the kernel is given to receive into.
    pub chunks: u32,
}

impl Sizes {
    /// The kernel keeps a note of every chunk for every socket, so many queues get short rings. Without a copy
    /// the NIC's own ring takes chunks too, and must not run dry when ours is full: the host's traffic needs it.
    pub fn of(port: &Request) -> Self {
        let receive_slots = if port.queues > 8 { 512 } else { 2048 };
        let for_device = if port.device_ring > 0 { port.device_ring + 4 * BURST as u32 } else { 0 };
        Self { receive_slots, chunks: receive_slots + for_device }
    }
}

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
    sizes: Sizes,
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
    pub fn new(umem: Umem, sizes: Sizes, registers: bool) -> io::Result<Self> {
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
        let (fill_slots, receive_slots) = (sizes.chunks.next_power_of_two(), sizes.receive_slots);
        lanegate_sys::socket::set_buffers(descriptor, SEND_BUFFER_BYTES)?;
        sockopt::set_xdp_umem_fill_ring_size(descriptor, fill_slots)?;
        sockopt::set_xdp_rx_ring_size(descriptor, receive_slots)?;
        sockopt::set_xdp_tx_ring_size(descriptor, SEND_SLOTS)?;
        sockopt::set_xdp_umem_completion_ring_size(descriptor, SEND_SLOTS)?;
        let offsets = sockopt::xdp_mmap_offsets(descriptor)?;
        // SAFETY: the rings were just made with these sizes, and the types are the kernel's for each. Each is
        // mapped only here. We only push to `fill` and `leaving`, and only pop from the other two.
        let (fill, arrived, leaving, completed) = unsafe {
            (
                Ring::map(descriptor, xdp::XDP_UMEM_PGOFF_FILL_RING, offsets.fr, fill_slots)?,
                Ring::map(descriptor, xdp::XDP_PGOFF_RX_RING, offsets.rx, receive_slots)?,
                Ring::map(descriptor, xdp::XDP_PGOFF_TX_RING, offsets.tx, SEND_SLOTS)?,
                Ring::map(descriptor, xdp::XDP_UMEM_PGOFF_COMPLETION_RING, offsets.cr, SEND_SLOTS)?,
            )
        };
        let owed = sizes.chunks as usize;
        let mut receiver =
            Receiver { socket: socket.clone(), umem, fill, arrived, sizes, owed, may_be_unfinished: false };
        receiver.refill();
        Ok(Self {
            receiver,
            sender: Sender { socket, umem, leaving, completed, under_way: 0, spare: Vec::new() },
        })
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.sender.socket.as_fd()
    }

    /// Counts the frames that found no chunk, or the receive ring full.
    pub fn missed_counter(&self) -> impl Fn() -> u64 + Send + use<> {
        let socket = self.sender.socket.clone();
        move || sockopt::xdp_statistics(&socket).map_or(0, |it| it.rx_dropped + it.rx_ring_full.unwrap_or(0))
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
        (self.owed < self.sizes.chunks as usize).then(|| self.socket.as_fd())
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
            let _ = poll(&mut [PollFd::new(&self.socket, PollFlags::IN)], Some(&Timespec::default()));
        }
        if self.may_be_unfinished {
            frames[before..].iter_mut().for_each(unfinished::finish);
        }
        Ok(())
    }

    fn is_nearly_full(&self) -> bool {
        self.arrived.len() > crate::nearly_full_level(self.sizes.receive_slots as usize)
    }
}

impl Sender {
    #[inline]
    fn reclaim(&mut self, context: &mut Context) {
        self.under_way -= self.completed.pop(self.under_way, |address| {
            // SAFETY: we gave this chunk to the kernel, which now gives it back.
            context.sink.recycle(unsafe { self.umem.frame(address, 0) });
        });
    }

    /// Returns whether some frames are left. Older kernels do not show their progress until all have gone.
    fn kick(&mut self) -> bool {
        let calls = self.leaving.len().div_ceil(FRAMES_A_CALL);
        for _ in (0..=calls).take_while(|_| self.leaving.len() > 0 && self.leaving.needs_wakeup()) {
            if !matches!(
                rustix::net::send(&self.socket, &[], SendFlags::DONTWAIT),
                Err(Errno::AGAIN | Errno::BUSY)
            ) {
                break;
            }
        }
        self.leaving.len() > 0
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
        frames.drain(count..).for_each(|frame| context.sink.discard(frame, DropReason::SendFailed));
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
