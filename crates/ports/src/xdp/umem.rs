//! The frames of all XDP ports: one block of equal chunks, which every device can receive into and send from.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::{Mutex, MutexGuard, PoisonError};

use lanegate_packet::ethernet::HEADER_LEN;
use lanegate_packet::{Frame, RawFrame, Recycler, RecyclerHandle, TAILROOM};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous};
use rustix::net::sockopt::set_xdp_umem_reg;
use rustix::net::xdp::{XdpUmemReg, XdpUmemRegFlags};

/// The kernel leaves this much before each packet.
pub const KERNEL_HEADROOM: usize = 256;
/// The only sizes that the kernel takes.
const CHUNK_LENS: [usize; 2] = [2048, 4096];
const OVERHEAD: usize = KERNEL_HEADROOM + HEADER_LEN + TAILROOM;
/// Drivers keep a packet and some notes of their own in one page.
pub const MAX_MTU: usize = 3498;

/// The largest MTU that frames made for `mtu` can serve.
pub fn mtu_served(mtu: usize) -> usize {
    (chunk_len(mtu) - OVERHEAD).min(MAX_MTU)
}

fn chunk_len(mtu: usize) -> usize {
    CHUNK_LENS[usize::from(mtu + OVERHEAD > CHUNK_LENS[0])]
}

/// It is never unmapped. Chunks are named by their offsets.
struct Block {
    start: NonNull<u8>,
    len: usize,
    chunk_len: usize,
    /// A stack: the chunk used last is the likeliest to be in the cache.
    free: Mutex<Vec<u64>>,
}

// SAFETY: the pointer is only used to form those of frames, each of which has one owner.
unsafe impl Sync for Block {}

impl Block {
    #[inline]
    fn offset_of(&self, buffer: NonNull<u8>) -> u64 {
        (buffer.addr().get() - self.start.addr().get()) as u64
    }

    fn free(&self) -> MutexGuard<'_, Vec<u64>> {
        self.free.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Recycler for &'static Block {
    unsafe fn recycle(&self, buffers: &[NonNull<u8>]) {
        self.free().extend(buffers.iter().map(|buffer| self.offset_of(*buffer)));
    }
}

#[derive(Clone, Copy)]
pub struct Umem {
    block: &'static Block,
    pub home: &'static RecyclerHandle,
}

impl Umem {
    pub fn new(chunks: usize, mtu: usize) -> io::Result<Self> {
        let chunk_len = chunk_len(mtu);
        let (len, access) = (chunks.next_multiple_of(1024) * chunk_len, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the kernel chooses the place, and the advice changes no content.
        let start = unsafe {
            let start = mmap_anonymous(std::ptr::null_mut(), len, access, MapFlags::PRIVATE)?;
            let _ = madvise(start, len, Advice::LinuxHugepage);
            NonNull::new_unchecked(start.cast())
        };
        let free = Mutex::new((0..len as u64).step_by(chunk_len).collect());
        let block: &'static Block = Box::leak(Box::new(Block { start, len, chunk_len, free }));
        Ok(Self { block, home: RecyclerHandle::new(block) })
    }

    /// Each device registers the block for itself, so that one may copy while another does not.
    pub fn register(&self, socket: BorrowedFd) -> io::Result<()> {
        let Block { start, len, chunk_len, .. } = *self.block;
        let block = XdpUmemReg {
            addr: start.as_ptr().expose_provenance() as u64,
            len: len as u64,
            chunk_size: chunk_len as u32,
            headroom: 0,
            flags: XdpUmemRegFlags::empty(),
            tx_metadata_len: 0,
        };
        Ok(set_xdp_umem_reg(socket, block)?)
    }

    /// Hands up to `count` chunks to `use_them`, which becomes their owner.
    #[inline]
    pub fn take(&self, count: usize, use_them: impl FnOnce(std::vec::Drain<u64>)) {
        let mut free = self.block.free();
        let kept = free.len().saturating_sub(count);
        use_them(free.drain(kept..));
    }

    /// The frame of `len` bytes at `address`. It is cut short if it would pass its chunk's end.
    ///
    /// # Safety
    /// The caller owns the chunk that `address` lies in, and gives it up.
    #[inline]
    pub unsafe fn frame(&self, address: u64, len: usize) -> Frame {
        let Block { start: block, len: block_len, chunk_len, .. } = *self.block;
        assert!(address < block_len as u64);
        let start = address as usize & (chunk_len - 1);
        let (capacity, end) = (chunk_len as u32, (start + len).min(chunk_len) as u32);
        // SAFETY: the chunk lies in the block, whose memory is initialised, and by the caller's promise is ours.
        unsafe {
            let buffer = block.add(address as usize - start);
            Frame::from_raw(RawFrame { buffer, home: self.home, capacity, start: start as u32, end })
        }
    }

    /// The address and length of a frame from here. The caller becomes the owner of its chunk.
    #[inline]
    pub fn give_up(&self, frame: Frame) -> (u64, u32) {
        assert!(frame.is_from(self.home));
        let RawFrame { buffer, capacity, start, end, .. } = frame.into_raw();
        // An empty frame at the very end must not name the next chunk.
        (self.block.offset_of(buffer) + u64::from(start.min(capacity - 1)), end - start)
    }
}
