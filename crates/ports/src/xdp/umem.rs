//! The UMEM: one memory region of equal chunks, which every XDP port receives into and sends from. It is a file in
//! memory, so that the next packet process can map it in an upgrade.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Mutex;

use lanegate_handover::Mismatch;
use lanegate_packet::ethernet::HEADER_LEN;
use lanegate_packet::{Frame, RawFrame, Recycler, RecyclerHandle, TAILROOM, lock};
use lanegate_sys::memory;
use rustix::fs::{self, MemfdFlags, SealFlags};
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

pub fn chunk_len<'a>(ports: impl IntoIterator<Item = &'a LinkSpec>) -> usize {
    let needs_more = |port: &LinkSpec| {
        port.mtu + OVERHEAD > CHUNK_LENS[0] || port.rounds_buffers && port.may_be_zero_copy()
    };
    CHUNK_LENS[usize::from(ports.into_iter().any(needs_more))]
}

/// The UMEM's memory, which is never unmapped. A chunk is identified by its offset.
struct Region {
    file: OwnedFd,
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
    pub fn new(chunks: usize, chunk_len: usize) -> io::Result<Self> {
        let len = (chunks.next_multiple_of(1024) * chunk_len) as u64;
        let file = fs::memfd_create("lanegate-umem", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::ftruncate(&file, len)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        let umem = Self::map(file, chunk_len)?;
        lock(&umem.region.free).extend((0..len).step_by(chunk_len));
        Ok(umem)
    }

    /// Maps the file of a UMEM. No chunk is free yet.
    pub fn map(file: OwnedFd, chunk_len: usize) -> io::Result<Self> {
        let len = fs::fstat(&file)?.st_size as usize;
        let is_sealed = fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK);
        if !is_sealed || !CHUNK_LENS.contains(&chunk_len) || !len.is_multiple_of(8 * chunk_len) {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let start = memory::map_in_huge_pages(file.as_fd(), len)?;
        let region: &'static Region =
            Box::leak(Box::new(Region { file, start, len, chunk_len, free: Mutex::default() }));
        Ok(Self { region, recycler: RecyclerHandle::new(region) })
    }

    pub fn file(&self) -> BorrowedFd<'static> {
        self.region.file.as_fd()
    }

    /// A bit for each chunk, set if it is on the free list.
    pub fn export_free_chunks(&self) -> Vec<u8> {
        let mut bits = vec![0; self.region.len / self.region.chunk_len / 8];
        for chunk in lock(&self.region.free).iter().map(|offset| *offset as usize / self.region.chunk_len) {
            bits[chunk / 8] |= 1 << (chunk % 8);
        }
        bits
    }

    /// Fills the free list of a UMEM that was only mapped. We take the exporter's word that the kernel has none of these
    /// chunks, as we must for the rings that it has written. A false word can garble packets, and touch nothing else.
    pub fn import_free_chunks(&self, bits: &[u8]) -> Result<(), Mismatch> {
        let Region { len, chunk_len, .. } = *self.region;
        if bits.len() != len / chunk_len / 8 {
            return Err(Mismatch("its UMEM has another size"));
        }
        let free = (0..len / chunk_len).filter(|chunk| bits[chunk / 8] >> (chunk % 8) & 1 == 1);
        *lock(&self.region.free) = free.map(|chunk| (chunk * chunk_len) as u64).collect();
        Ok(())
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
