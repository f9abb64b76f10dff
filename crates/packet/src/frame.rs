//! A frame: one packet in a buffer that a driver can transmit from, with exactly one owner.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering};

use arrayvec::ArrayVec;

use crate::cache::prefetch_to_write;

/// Room before a received packet, for the tunnel's header and the outer headers.
pub const HEADROOM: usize = 128;
/// Room after a received packet, for padding and a tag.
pub const TAILROOM: usize = 32;

pub trait Recycler: Send + Sync {
    /// # Safety
    /// Each buffer came from this recycler, and nothing refers to it any more.
    unsafe fn recycle(&self, buffers: &[NonNull<u8>]);
}

/// A registered [`Recycler`]. It lives as long as the process, so a frame needs no reference count, and names it by a
/// 16-bit identifier.
pub struct RecyclerHandle {
    inner: Box<dyn Recycler>,
    id: u16,
}

static RECYCLERS: [AtomicPtr<RecyclerHandle>; 1 << 16] = [const { AtomicPtr::new(std::ptr::null_mut()) }; _];
static RECYCLER_COUNT: AtomicUsize = AtomicUsize::new(0);

impl RecyclerHandle {
    pub fn new(recycler: impl Recycler + 'static) -> &'static Self {
        let id = u16::try_from(RECYCLER_COUNT.fetch_add(1, Ordering::Relaxed))
            .expect("pools are made at start-up");
        let recycler: &'static Self = Box::leak(Box::new(Self { inner: Box::new(recycler), id }));
        RECYCLERS[usize::from(id)].store(std::ptr::from_ref(recycler).cast_mut(), Ordering::Release);
        recycler
    }
}

/// What is known of a packet's transport checksum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Checksum {
    Unchecked,
    /// The device or the kernel has checked it.
    Verified,
    /// A UDP header holds only the pseudo-header's sum, and the device must finish it.
    Unfinished,
}

/// A frame's parts, for drivers that convert between frames and their own descriptors.
pub struct RawFrame {
    pub buffer: NonNull<u8>,
    pub recycler: &'static RecyclerHandle,
    /// A multiple of 64, below 128 KiB.
    pub capacity: u32,
    pub start: u32,
    pub end: u32,
}

/// Owns its buffer, and dereferences to the packet in it.
///
/// A frame is two words, so that it is passed in registers. A larger one would go through memory at each step, where
/// moving it just after changing a field stalls the CPU: `lanegate-bench forward` shows that at 64 bytes.
pub struct Frame {
    packet: NonNull<u8>,
    /// Bit fields at the positions below. Invariants: start + len <= capacity, and `packet` is `start` into the buffer.
    fields: u64,
}

const LEN: u32 = 0;
const START: u32 = 17;
/// In units of [`CAPACITY_UNIT`].
const CAPACITY: u32 = 34;
const CHECKSUM: u32 = 46;
const RECYCLER: u32 = 48;
const CAPACITY_UNIT: usize = 64;
/// Adding this to `fields` makes the packet one byte longer and start one byte earlier.
const GROW_FRONT_BY_ONE: u64 = (1u64 << LEN).wrapping_sub(1 << START);

// SAFETY: a frame is the only owner of its buffer, and a `Recycler` accepts buffers from any thread.
unsafe impl Send for Frame {}

impl Frame {
    /// # Safety
    /// `buffer` is `capacity` initialised bytes from `recycler`, which nothing else uses until they are recycled.
    #[inline]
    pub unsafe fn from_raw(RawFrame { buffer, recycler, capacity, start, end }: RawFrame) -> Self {
        assert!(
            start <= end
                && end <= capacity
                && capacity < 1 << START
                && (capacity as usize).is_multiple_of(CAPACITY_UNIT)
        );
        let fields = u64::from(end - start) << LEN
            | u64::from(start) << START
            | (u64::from(capacity) / CAPACITY_UNIT as u64) << CAPACITY
            | u64::from(recycler.id) << RECYCLER;
        // SAFETY: `start` is within the buffer.
        Self { packet: unsafe { buffer.add(start as usize) }, fields }
    }

    /// Reads the bit field that starts at bit `first` and ends before bit `next`.
    #[inline(always)]
    fn field(&self, first: u32, next: u32) -> usize {
        (self.fields >> first & ((1 << (next - first)) - 1)) as usize
    }

    #[inline(always)]
    fn start(&self) -> usize {
        self.field(START, CAPACITY)
    }

    #[inline(always)]
    fn capacity(&self) -> usize {
        self.field(CAPACITY, CHECKSUM) * CAPACITY_UNIT
    }

    #[inline(always)]
    fn buffer(&self) -> NonNull<u8> {
        // SAFETY: by the invariant, the buffer begins `start` bytes before `packet`.
        unsafe { self.packet.sub(self.start()) }
    }

    #[inline]
    fn recycler(&self) -> &'static RecyclerHandle {
        // SAFETY: the field is the id of a leaked handle, which `RecyclerHandle::new` stored before it returned.
        unsafe { &*RECYCLERS[self.field(RECYCLER, u64::BITS)].load(Ordering::Acquire) }
    }

    /// The caller becomes responsible for recycling the buffer.
    #[inline]
    pub fn into_raw(self) -> RawFrame {
        let frame = ManuallyDrop::new(self);
        let (start, capacity) = (frame.start() as u32, frame.capacity() as u32);
        RawFrame {
            buffer: frame.buffer(),
            recycler: frame.recycler(),
            capacity,
            start,
            end: start + frame.len() as u32,
        }
    }

    #[inline]
    pub fn is_from(&self, recycler: &RecyclerHandle) -> bool {
        self.field(RECYCLER, u64::BITS) == usize::from(recycler.id)
    }

    #[inline]
    pub fn checksum(&self) -> Checksum {
        match self.field(CHECKSUM, RECYCLER) {
            0 => Checksum::Unchecked,
            1 => Checksum::Verified,
            _ => Checksum::Unfinished,
        }
    }

    #[inline]
    pub fn set_checksum(&mut self, checksum: Checksum) {
        self.fields = self.fields & !(3 << CHECKSUM) | (checksum as u64) << CHECKSUM;
    }

    /// Prefetches the packet's first bytes, and the room for new headers, for writing.
    #[inline]
    pub fn prefetch(&self) {
        for offset in [0, 64, -64] {
            prefetch_to_write(self.packet.as_ptr().wrapping_offset(offset));
        }
    }

    /// Prefetches the room for new headers, for writing.
    #[inline]
    pub fn prefetch_headroom(&self) {
        for offset in [-1, -64] {
            prefetch_to_write(self.packet.as_ptr().wrapping_offset(offset));
        }
    }

    /// Takes the frames out in order, and prefetches a few ahead. A CPU drops prefetches when it has too many.
    #[inline(always)]
    pub fn drain_prefetching(frames: &mut Vec<Frame>) -> impl Iterator<Item = Frame> {
        const AHEAD: usize = 8;
        frames.iter().take(AHEAD).for_each(Frame::prefetch);
        let mut rest = frames.drain(..);
        std::iter::from_fn(move || {
            rest.as_slice().get(AHEAD).inspect(|frame| frame.prefetch());
            rest.next()
        })
    }

    /// Grows the packet at the front and returns the new bytes, which hold stale data.
    #[inline(always)]
    pub fn push_front(&mut self, len: usize) -> Option<&mut [u8]> {
        if len > self.start() {
            return None;
        }
        self.fields = self.fields.wrapping_add(GROW_FRONT_BY_ONE.wrapping_mul(len as u64));
        // SAFETY: the buffer has `len` initialised bytes before the old front.
        unsafe {
            self.packet = self.packet.sub(len);
            Some(std::slice::from_raw_parts_mut(self.packet.as_ptr(), len))
        }
    }

    /// Grows the packet at the back and returns the new bytes, which hold stale data.
    #[inline(always)]
    pub fn push_back(&mut self, len: usize) -> Option<&mut [u8]> {
        let old_len = self.len();
        if len > self.capacity() - self.start() - old_len {
            return None;
        }
        self.fields += len as u64;
        // SAFETY: the buffer has `len` initialised bytes after the old end.
        Some(unsafe { std::slice::from_raw_parts_mut(self.packet.add(old_len).as_ptr(), len) })
    }

    /// Removes up to `len` bytes from the front.
    #[inline(always)]
    pub fn pull_front(&mut self, len: usize) {
        let len = len.min(self.len());
        self.fields = self.fields.wrapping_sub(GROW_FRONT_BY_ONE.wrapping_mul(len as u64));
        // SAFETY: the packet had at least `len` bytes.
        self.packet = unsafe { self.packet.add(len) };
    }

    #[inline(always)]
    pub fn truncate(&mut self, len: usize) {
        self.fields -= self.len().saturating_sub(len) as u64;
    }

    /// Returns the frames' buffers, with one call for each run of frames that have the same recycler.
    pub fn recycle(frames: &mut Vec<Frame>) {
        let mut frames = frames.drain(..).peekable();
        while let Some(recycler) = frames.peek().map(Frame::recycler) {
            let mut buffers = ArrayVec::<NonNull<u8>, 128>::new();
            while let Some(frame) = frames.next_if(|frame| frame.is_from(recycler) && !buffers.is_full()) {
                buffers.push(ManuallyDrop::new(frame).buffer());
            }
            // SAFETY: the frames that owned these buffers are gone, and all were from this recycler.
            unsafe { recycler.inner.recycle(&buffers) }
        }
    }
}

impl Deref for Frame {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        // SAFETY: by the invariant the range is inside the buffer, which is initialised and ours.
        unsafe { std::slice::from_raw_parts(self.packet.as_ptr(), self.field(LEN, START)) }
    }
}

impl DerefMut for Frame {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`, and the frame is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.packet.as_ptr(), self.field(LEN, START)) }
    }
}

impl Drop for Frame {
    /// Returns one buffer alone, which is slow. The data path uses [`Frame::recycle`].
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the buffer is from this recycler, and its only owner ends here.
        unsafe { self.recycler().inner.recycle(&[self.buffer()]) }
    }
}
