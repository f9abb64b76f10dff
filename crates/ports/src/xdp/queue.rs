//! One AF_XDP socket, split into a receiver with the fill and RX rings and a sender with the TX and completion rings.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use lanegate_packet::tunnel::Context;
use lanegate_packet::{BURST, DropReason, Frame, MAX_BATCH};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::sockopt;
use rustix::net::xdp::{self, XdpDesc, XdpDescOptions};
use rustix::net::{AddressFamily, SendFlags, SocketFlags, SocketType};

use super::ring::Ring;
use super::umem::{KERNEL_HEADROOM, Umem};
use super::{LinkSpec, partial_checksum};
use crate::{DeviceStats, FrameBalance, LONGEST_NAP, Queue, Receive, Transmit};

const TX_RING_SIZE: u32 = 2048;
/// The most frames that the kernel sends for one system call in copy mode.
const FRAMES_PER_KICK: usize = 32;
/// In copy mode, the kernel charges each frame to the socket's send buffer until the NIC has sent it.
const SEND_BUFFER_BYTES: i32 = 4 << 20;
/// The chunks that a sender needs: a full TX ring, and some for the batches in progress.
pub const TX_CHUNKS: usize = TX_RING_SIZE as usize + 2 * MAX_BATCH;

#[derive(Clone, Copy)]
pub struct RingSizes {
    rx_ring_size: u32,
    /// How many chunks the kernel gets to receive into.
    pub chunks: u32,
}

impl RingSizes {
    /// The kernel keeps metadata for every chunk for every socket, so a port with many queues gets short rings. In
    /// zero-copy mode the NIC's own ring holds chunks too. It must not run out when our RX ring is full, because the
    /// host's traffic arrives through it.
    pub fn of(port: &LinkSpec) -> Self {
        let rx_ring_size =
            port.tuning.descriptors.map_or(if port.queues > 8 { 512 } else { 2048 }, u32::from);
        let for_device =
            if port.device_ring_size > 0 { port.device_ring_size + 2 * MAX_BATCH as u32 } else { 0 };
        Self { rx_ring_size, chunks: rx_ring_size + for_device }
    }
}

/// A socket with its four rings, before it is split into a [`Queue`].
pub struct Socket {
    receiver: Receiver,
    sender: Sender,
}

struct Receiver {
    socket: Arc<OwnedFd>,
    umem: Umem,
    fill: Ring<u64>,
    rx: Ring<XdpDesc>,
    sizes: RingSizes,
    /// How many chunks the kernel is short of `sizes.chunks`.
    to_refill: usize,
    /// Only in copy mode can a packet come from this machine without passing a NIC, and so have a partial checksum.
    is_copy_mode: bool,
    always_polls: bool,
    counts: Arc<Counts>,
}

struct Sender {
    socket: Arc<OwnedFd>,
    umem: Umem,
    tx: Ring<XdpDesc>,
    completion: Ring<u64>,
    /// How many chunks were put on the TX ring and have not come back on the completion ring.
    in_flight: usize,
    spare: Vec<Frame>,
    counts: Arc<Counts>,
}

/// What one direction of a socket counts. Each has its own cache lines, as each may have its own thread.
#[derive(Default)]
#[repr(align(128))]
struct Counts {
    /// The chunks that it keeps off the free list, in its rings or as spare frames.
    chunks: FrameBalance,
    /// How many frames the link has dropped in copy mode, as it does without a carrier or with a full queue.
    refused: AtomicU64,
}

impl Socket {
    /// Unless `registers_umem`, the socket must be bound with `XDP_SHARED_UMEM` to one that did register it.
    pub fn new(umem: Umem, sizes: RingSizes, registers_umem: bool) -> io::Result<Self> {
        let socket =
            rustix::net::socket_with(AddressFamily::XDP, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
        let socket = Arc::new(socket);
        let descriptor = socket.as_fd();
        if registers_umem {
            umem.register(descriptor)?;
        }
        let fill_ring_size = sizes.chunks.next_power_of_two();
        lanegate_sys::socket::set_buffers(descriptor, SEND_BUFFER_BYTES)?;
        sockopt::set_xdp_umem_fill_ring_size(descriptor, fill_ring_size)?;
        sockopt::set_xdp_rx_ring_size(descriptor, sizes.rx_ring_size)?;
        sockopt::set_xdp_tx_ring_size(descriptor, TX_RING_SIZE)?;
        sockopt::set_xdp_umem_completion_ring_size(descriptor, TX_RING_SIZE)?;
        let offsets = sockopt::xdp_mmap_offsets(descriptor)?;
        // SAFETY: the rings were just made with these sizes, all powers of two, and the entry types are the kernel's.
        // Each is mapped only here. We only push to `fill` and `tx`, and only pop from the other two.
        let (fill, rx, tx, completion) = unsafe {
            (
                Ring::map(descriptor, xdp::XDP_UMEM_PGOFF_FILL_RING, offsets.fr, fill_ring_size)?,
                Ring::map(descriptor, xdp::XDP_PGOFF_RX_RING, offsets.rx, sizes.rx_ring_size)?,
                Ring::map(descriptor, xdp::XDP_PGOFF_TX_RING, offsets.tx, TX_RING_SIZE)?,
                Ring::map(descriptor, xdp::XDP_UMEM_PGOFF_COMPLETION_RING, offsets.cr, TX_RING_SIZE)?,
            )
        };
        let to_refill = sizes.chunks as usize;
        let mut receiver = Receiver {
            socket: socket.clone(),
            umem,
            fill,
            rx,
            sizes,
            to_refill,
            is_copy_mode: false,
            always_polls: false,
            counts: Arc::default(),
        };
        receiver.refill();
        let sender =
            Sender { socket, umem, tx, completion, in_flight: 0, spare: Vec::new(), counts: Arc::default() };
        Ok(Self { receiver, sender })
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.sender.socket.as_fd()
    }

    /// Returns a function that adds the socket's counts to the device's.
    pub fn stats_reader(&self) -> impl Fn(&mut DeviceStats) + Send + use<> {
        let socket = self.sender.socket.clone();
        let counts = [&self.receiver.counts, &self.sender.counts].map(Arc::clone);
        move |stats| {
            if let Ok(kernel) = sockopt::xdp_statistics(&socket) {
                stats.missed += kernel.rx_dropped + kernel.rx_ring_full.unwrap_or(0);
                stats.refused += kernel.tx_invalid_descs;
            }
            for Counts { chunks, refused } in counts.iter().map(Arc::as_ref) {
                stats.frame_balance -= chunks.get();
                stats.refused += refused.load(Ordering::Relaxed);
            }
        }
    }

    pub fn into_queue(self, is_zero_copy: bool, always_polls: bool) -> Queue {
        Queue::new(Receiver { is_copy_mode: !is_zero_copy, always_polls, ..self.receiver }, self.sender)
    }
}

impl Receiver {
    #[inline]
    fn refill(&mut self) {
        self.umem.take(self.to_refill.min(self.fill.room()), |chunks| {
            self.to_refill -= chunks.len();
            self.counts.chunks.add(chunks.len() as i64);
            self.fill.push(chunks);
        });
    }
}

impl Receive for Receiver {
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        // With no chunk to receive into, the socket would never become readable, so it must be busy-polled.
        (self.to_refill < self.sizes.chunks as usize).then(|| self.socket.as_fd())
    }

    fn longest_nap(&self) -> Option<Duration> {
        if self.always_polls {
            Some(Duration::ZERO)
        } else {
            self.descriptor().is_none().then_some(LONGEST_NAP)
        }
    }

    fn receive(&mut self, frames: &mut Vec<Frame>, _: &mut Context) -> io::Result<()> {
        let before = frames.len();
        self.to_refill += self.rx.pop(BURST, |XdpDesc { addr, len, .. }| {
            // SAFETY: we gave this chunk to the kernel on the fill ring, and the RX ring returns it to us once.
            frames.push(unsafe { self.umem.frame(addr, len as usize) });
        });
        if self.to_refill > 0 {
            self.counts.chunks.add(before as i64 - frames.len() as i64);
            self.refill();
        }
        if self.fill.needs_wakeup() {
            let _ = poll(&mut [PollFd::new(&self.socket, PollFlags::IN)], Some(&Timespec::default()));
        }
        if self.is_copy_mode {
            frames[before..].iter_mut().for_each(partial_checksum::finish);
        }
        Ok(())
    }

    fn is_nearly_full(&self) -> bool {
        self.rx.len() > crate::nearly_full_level(self.sizes.rx_ring_size as usize)
    }
}

impl Sender {
    #[inline]
    fn reclaim(&mut self, context: &mut Context) {
        let sent = self.completion.pop(self.in_flight, |address| {
            // SAFETY: we gave this chunk to the kernel on the TX ring, and the completion ring returns it to us once.
            context.sink.recycle(unsafe { self.umem.frame(address, 0) });
        });
        self.in_flight -= sent;
        self.counts.chunks.add(-(sent as i64));
    }

    /// Asks the kernel to transmit, and returns whether frames are left on the TX ring. The calls are counted in
    /// advance, because older kernels update the consumer index only once the ring is empty.
    fn kick(&mut self) -> bool {
        let calls = self.tx.len().div_ceil(FRAMES_PER_KICK);
        for _ in (0..=calls).take_while(|_| self.tx.len() > 0 && self.tx.needs_wakeup()) {
            match rustix::net::send(&self.socket, &[], SendFlags::DONTWAIT) {
                Err(Errno::AGAIN) => {}
                // The kernel stops with this error at each frame that it drops.
                Err(Errno::BUSY) => _ = self.counts.refused.fetch_add(1, Ordering::Relaxed),
                _ => break,
            }
        }
        self.tx.len() > 0
    }
}

impl Transmit for Sender {
    fn frame(&mut self, len: usize, _: &mut Context) -> Option<Frame> {
        if self.spare.is_empty() {
            // SAFETY: `take` has removed the chunk from the free list, so nothing else owns it.
            let frame = |chunk: u64| unsafe { self.umem.frame(chunk + KERNEL_HEADROOM as u64, 0) };
            self.umem.take(BURST, |chunks| self.spare.extend(chunks.map(frame)));
            self.counts.chunks.add(self.spare.len() as i64);
        }
        self.spare.last_mut()?.push_back(len)?;
        self.counts.chunks.add(-1);
        self.spare.pop()
    }

    fn send(&mut self, frames: &mut Vec<Frame>, context: &mut Context) {
        self.reclaim(context);
        let umem = self.umem;
        if !frames.iter().all(|frame| frame.is_from(umem.recycler)) {
            let into_umem = |it: Frame| {
                if it.is_from(umem.recycler) { Some(it) } else { crate::copy_for_sender(self, it, context) }
            };
            *frames = std::mem::take(frames).into_iter().filter_map(into_umem).collect();
        }
        let count = frames.len().min(TX_RING_SIZE as usize - self.in_flight).min(self.tx.room());
        frames.drain(count..).for_each(|frame| context.sink.discard(frame, DropReason::SendFailed));
        self.tx.push(frames.drain(..).map(|frame| {
            let (addr, len) = umem.release(frame);
            XdpDesc { addr, len, options: XdpDescOptions::empty() }
        }));
        self.in_flight += count;
        self.counts.chunks.add(count as i64);
        self.kick();
        self.reclaim(context);
    }

    fn resume(&mut self) -> bool {
        self.in_flight > 0 && self.kick()
    }
}
