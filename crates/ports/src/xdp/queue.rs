//! One AF_XDP socket, split into a receiver with the fill and RX rings and a sender with the TX and completion rings.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use lanegate_handover::Mismatch;
use lanegate_handover::ports::XdpQueue;
use lanegate_packet::tunnel::Context;
use lanegate_packet::{BURST, DropReason, Frame, MAX_BATCH};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::sockopt;
use rustix::net::xdp::{self, XdpDesc, XdpDescOptions};
use rustix::net::{AddressFamily, SendFlags, SocketFlags, SocketType};
use serde::{Deserialize, Serialize};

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

/// The supervisor's state for an upgrade has these, so the fields' names must stay.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct RingSizes {
    rx_ring_size: u32,
    fill_ring_size: u32,
    /// Also that of the completion ring.
    tx_ring_size: u32,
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
        let chunks = rx_ring_size + for_device;
        Self { rx_ring_size, fill_ring_size: chunks.next_power_of_two(), tx_ring_size: TX_RING_SIZE, chunks }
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
    ring_size: usize,
    spare: Vec<Frame>,
    counts: Arc<Counts>,
}

/// What one direction of a socket counts. Each has its own cache lines, as each may have its own thread.
#[derive(Default)]
#[repr(align(128))]
struct Counts {
    /// The chunks that were put on the fill or TX ring, and have not come back on the RX or completion ring.
    with_kernel: FrameBalance,
    spare: FrameBalance,
    /// How many frames the link has dropped in copy mode, as it does without a carrier or with a full queue.
    refused: AtomicU64,
}

/// Reads a socket's counts from any thread.
pub struct SocketCounts {
    socket: Arc<OwnedFd>,
    sizes: RingSizes,
    receiver: Arc<Counts>,
    sender: Arc<Counts>,
}

impl SocketCounts {
    pub fn add_to(&self, stats: &mut DeviceStats) {
        if let Ok(kernel) = sockopt::xdp_statistics(&self.socket) {
            stats.missed += kernel.rx_dropped + kernel.rx_ring_full.unwrap_or(0);
            stats.refused += kernel.tx_invalid_descs;
        }
        for Counts { with_kernel, spare, refused } in [&*self.receiver, &*self.sender] {
            stats.frame_balance -= with_kernel.get() + spare.get();
            stats.refused += refused.load(Ordering::Relaxed);
        }
    }

    pub fn export(&self) -> XdpQueue {
        let [receiving, sending] = [&self.receiver, &self.sender].map(|it| it.with_kernel.get() as u32);
        XdpQueue { receiving, sending, refused: self.sender.refused.load(Ordering::Relaxed) }
    }

    /// For a socket that was only mapped, while its threads are paused.
    pub fn import(&self, &XdpQueue { receiving, sending, refused }: &XdpQueue) -> Result<(), Mismatch> {
        if receiving > self.sizes.chunks || sending > self.sizes.tx_ring_size || refused > u64::MAX >> 16 {
            return Err(Mismatch("the counts of an AF_XDP socket are impossible"));
        }
        self.receiver.with_kernel.add(receiving.into());
        self.sender.with_kernel.add(sending.into());
        self.sender.refused.store(refused, Ordering::Relaxed);
        Ok(())
    }
}

/// Whether the rings of this bound socket can be mapped once more, which Linux allows from 6.4 on.
pub fn can_map_again(socket: BorrowedFd) -> bool {
    let Ok(offsets) = sockopt::xdp_mmap_offsets(socket) else { return false };
    // SAFETY: every ring has room for one entry, and the mapping is dropped without being used.
    unsafe { Ring::<XdpDesc>::map(socket, xdp::XDP_PGOFF_RX_RING, offsets.rx, 1) }.is_ok()
}

impl Socket {
    /// Unless `registers_umem`, the socket must be bound with `XDP_SHARED_UMEM` to one that did register it.
    pub fn new(umem: Umem, sizes: RingSizes, registers_umem: bool) -> io::Result<Self> {
        let socket =
            rustix::net::socket_with(AddressFamily::XDP, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
        if registers_umem {
            umem.register(socket.as_fd())?;
        }
        lanegate_sys::socket::set_buffers(&socket, SEND_BUFFER_BYTES)?;
        sockopt::set_xdp_umem_fill_ring_size(&socket, sizes.fill_ring_size)?;
        sockopt::set_xdp_rx_ring_size(&socket, sizes.rx_ring_size)?;
        sockopt::set_xdp_tx_ring_size(&socket, sizes.tx_ring_size)?;
        sockopt::set_xdp_umem_completion_ring_size(&socket, sizes.tx_ring_size)?;
        let mut socket = Self::map(socket, umem, sizes)?;
        socket.receiver.refill();
        Ok(socket)
    }

    /// Maps the rings of a socket that was made with this UMEM and these sizes, and does not touch them. If another
    /// process has made it, that one must have stopped for good before the queue is used.
    pub fn map(socket: OwnedFd, umem: Umem, sizes: RingSizes) -> io::Result<Self> {
        let RingSizes { rx_ring_size, fill_ring_size, tx_ring_size, .. } = sizes;
        if ![rx_ring_size, fill_ring_size, tx_ring_size].iter().all(|size| size.is_power_of_two()) {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let socket = Arc::new(socket);
        let descriptor = socket.as_fd();
        let offsets = sockopt::xdp_mmap_offsets(descriptor)?;
        // SAFETY: the sizes are powers of two, the kernel refuses a mapping beyond a ring's end, and the entry types
        // are its own. Each ring is used only through this mapping. We only push to `fill` and `tx`, and only pop from
        // the other two.
        let (fill, rx, tx, completion) = unsafe {
            (
                Ring::map(descriptor, xdp::XDP_UMEM_PGOFF_FILL_RING, offsets.fr, fill_ring_size)?,
                Ring::map(descriptor, xdp::XDP_PGOFF_RX_RING, offsets.rx, rx_ring_size)?,
                Ring::map(descriptor, xdp::XDP_PGOFF_TX_RING, offsets.tx, tx_ring_size)?,
                Ring::map(descriptor, xdp::XDP_UMEM_PGOFF_COMPLETION_RING, offsets.cr, tx_ring_size)?,
            )
        };
        let receiver = Receiver {
            socket: socket.clone(),
            umem,
            fill,
            rx,
            sizes,
            is_copy_mode: false,
            always_polls: false,
            counts: Arc::default(),
        };
        let ring_size = tx_ring_size as usize;
        let sender =
            Sender { socket, umem, tx, completion, ring_size, spare: Vec::new(), counts: Arc::default() };
        Ok(Self { receiver, sender })
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.sender.socket.as_fd()
    }

    pub fn counts(&self) -> SocketCounts {
        let Self { receiver, sender } = self;
        let [of_receiver, of_sender] = [&receiver.counts, &sender.counts].map(Arc::clone);
        SocketCounts {
            socket: sender.socket.clone(),
            sizes: receiver.sizes,
            receiver: of_receiver,
            sender: of_sender,
        }
    }

    pub fn into_queue(self, is_zero_copy: bool, always_polls: bool) -> Queue {
        Queue::new(Receiver { is_copy_mode: !is_zero_copy, always_polls, ..self.receiver }, self.sender)
    }
}

impl Receiver {
    /// How many chunks the kernel is short of.
    #[inline]
    fn to_refill(&self) -> usize {
        (i64::from(self.sizes.chunks) - self.counts.with_kernel.get()) as usize
    }

    #[inline]
    fn refill(&mut self) {
        self.umem.take(self.to_refill().min(self.fill.room()), |chunks| {
            self.counts.with_kernel.add(chunks.len() as i64);
            self.fill.push(chunks);
        });
    }
}

impl Receive for Receiver {
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        // With no chunk to receive into, the socket would never become readable, so it must be busy-polled.
        (self.counts.with_kernel.get() > 0).then(|| self.socket.as_fd())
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
        let received = self.rx.pop(BURST, |XdpDesc { addr, len, .. }| {
            // SAFETY: we gave this chunk to the kernel on the fill ring, and the RX ring returns it to us once.
            frames.push(unsafe { self.umem.frame(addr, len as usize) });
        });
        if received > 0 || self.to_refill() > 0 {
            self.counts.with_kernel.add(-(received as i64));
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
    fn in_flight(&self) -> usize {
        self.counts.with_kernel.get() as usize
    }

    #[inline]
    fn reclaim(&mut self, context: &mut Context) {
        let sent = self.completion.pop(self.in_flight(), |address| {
            // SAFETY: we gave this chunk to the kernel on the TX ring, and the completion ring returns it to us once.
            context.sink.recycle(unsafe { self.umem.frame(address, 0) });
        });
        self.counts.with_kernel.add(-(sent as i64));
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
            self.counts.spare.add(self.spare.len() as i64);
        }
        self.spare.last_mut()?.push_back(len)?;
        self.counts.spare.add(-1);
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
        let count = frames.len().min(self.ring_size - self.in_flight()).min(self.tx.room());
        frames.drain(count..).for_each(|frame| context.sink.discard(frame, DropReason::SendFailed));
        self.tx.push(frames.drain(..).map(|frame| {
            let (addr, len) = umem.release(frame);
            XdpDesc { addr, len, options: XdpDescOptions::empty() }
        }));
        self.counts.with_kernel.add(count as i64);
        self.kick();
        self.reclaim(context);
    }

    fn resume(&mut self) -> bool {
        self.in_flight() > 0 && self.kick()
    }

    fn release_spare_frames(&mut self) {
        self.counts.spare.add(-(self.spare.len() as i64));
        Frame::recycle(&mut self.spare);
    }
}
