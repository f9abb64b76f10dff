//! The UMEM: one memory region of equal chunks, which every XDP port receives into and sends from.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Mutex;

use lanegate_packet::ethernet::HEADER_LEN;
use lanegate_packet::{Frame, RawFrame, Recycler, RecyclerHandle, TAILROOM, lock};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous};
use rustix::net::sockopt::set_xdp_umem_reg;
use rustix::net::xdp::{XdpUmemReg, XdpUmemRegFlags};

use super::LinkSpec;

/// The room that the kernel leaves before each received packet (`XDP_PACKET_HEADROOM`).
pub const KERNEL_HEADROOM: usize = 256;
/// The only chunk sizes that the kernel accepts.
const CHUNK_LENS: [usize; 2] = [2048, 4096];
const OVERHEAD: usize = KERNEL_HEADROOM + HEADER_LEN + TAILROOM;
/// The largest MTU for which an XDP packet fits in one page together with the driver's metadata.
pub const MAX_MTU: usize = 3498;

/// The largest MTU that fits the chunks of these ports.
pub fn max_mtu_for<'a>(ports: impl IntoIterator<Item = &'a LinkSpec>) -> usize {
    (chunk_len(ports) - OVERHEAD).min(MAX_MTU)
}

fn chunk_len<'a>(ports: impl IntoIterator<Item = &'a LinkSpec>) -> usize {
    let needs_more = |port: &LinkSpec| {
        port.mtu + OVERHEAD > CHUNK_LENS[0] || port.rounds_buffers && port.may_be_zero_copy()
    };
    CHUNK_LENS[usize::from(ports.into_iter().any(needs_more))]
}

/// The UMEM's memory, which is never unmapped. A chunk is identified by its offset.
struct Region {
    start: NonNull<u8>,
    len: usize,
    chunk_len: usize,
    /// The free chunks, as a stack, because the chunk freed last is the likeliest to be in the cache.
    free: Mutex<Vec<u64>>,
}

// SAFETY: `start` is never dereferenced here. It only yields the buffers of frames, and each frame has one owner.
unsafe impl Sync for Region {}

impl Region {
    #[inline]
    fn offset_of(&self, buffer: NonNull<u8>) -> u64 {
        (buffer.addr().get() - self.start.addr().get()) as u64
    }
}

impl Recycler for &'static Region {
    unsafe fn recycle(&self, buffers: &[NonNull<u8>]) {
        lock(&self.free).extend(buffers.iter().map(|buffer| self.offset_of(*buffer)));
    }
}

#[derive(Clone, Copy)]
pub struct Umem {
    region: &'static Region,
    pub recycler: &'static RecyclerHandle,
}

impl Umem {
    pub fn new(chunks: usize, ports: &[LinkSpec]) -> io::Result<Self> {
        let chunk_len = chunk_len(ports);
        let len = chunks.next_multiple_of(1024) * chunk_len;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks an unused, non-null address, and the advice does not change the memory's content.
        let start = unsafe {
            let start = mmap_anonymous(std::ptr::null_mut(), len, access, MapFlags::PRIVATE)?;
            let _ = madvise(start, len, Advice::LinuxHugepage);
            NonNull::new_unchecked(start.cast())
        };
        let free = Mutex::new((0..len as u64).step_by(chunk_len).collect());
        let region: &'static Region = Box::leak(Box::new(Region { start, len, chunk_len, free }));
        Ok(Self { region, recycler: RecyclerHandle::new(region) })
    }

    /// Registers the UMEM with a socket. Each port does so separately, so that only some of them need be zero-copy.
    pub fn register(&self, socket: BorrowedFd) -> io::Result<()> {
        let Region { start, len, chunk_len, .. } = *self.region;
        let region = XdpUmemReg {
            addr: start.as_ptr().expose_provenance() as u64,
            len: len as u64,
            chunk_size: chunk_len as u32,
            headroom: 0,
            flags: XdpUmemRegFlags::empty(),
            tx_metadata_len: 0,
        };
        Ok(set_xdp_umem_reg(socket, region)?)
    }

    /// How many chunks are not on the free list.
    pub fn taken_chunks(&self) -> usize {
        self.region.len / self.region.chunk_len - lock(&self.region.free).len()
    }

    /// Removes up to `count` chunks from the free list, and passes their ownership to `consume`.
    #[inline]
    pub fn take(&self, count: usize, consume: impl FnOnce(std::vec::Drain<u64>)) {
        let mut free = lock(&self.region.free);
        let kept = free.len().saturating_sub(count);
        consume(free.drain(kept..));
    }

    /// The frame of `len` bytes at `address`. It is cut short if it would pass its chunk's end.
    ///
    /// # Safety
    /// The caller owns the chunk that `address` lies in, and gives it up.
    #[inline]
    pub unsafe fn frame(&self, address: u64, len: usize) -> Frame {
        let Region { start: region, len: region_len, chunk_len, .. } = *self.region;
        assert!(address < region_len as u64);
        let start = address as usize & (chunk_len - 1);
        let (capacity, end) = (chunk_len as u32, (start + len).min(chunk_len) as u32);
        // SAFETY: the assertion keeps the chunk inside the region, whose memory is initialised. The caller owns it.
        unsafe {
            let buffer = region.add(address as usize - start);
            Frame::from_raw(RawFrame { buffer, recycler: self.recycler, capacity, start: start as u32, end })
        }
    }

    /// Turns a frame of this UMEM into the address and length for a TX descriptor. The caller then owns its chunk.
    #[inline]
    pub fn release(&self, frame: Frame) -> (u64, u32) {
        assert!(frame.is_from(self.recycler));
        let RawFrame { buffer, capacity, start, end, .. } = frame.into_raw();
        // An empty frame at the very end of its chunk must not get the next chunk's address.
        (self.region.offset_of(buffer) + u64::from(start.min(capacity - 1)), end - start)
    }
}
