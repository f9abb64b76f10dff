//! One packet in memory that its driver can send from.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering};

use arrayvec::ArrayVec;

use crate::cache::prefetch_to_write;

/// Room before a received packet, for a tunnel's header and the carrier's.
pub const HEADROOM: usize = 128;
/// Room after a received packet, for padding and a tag.
pub const TAILROOM: usize = 32;

pub trait Recycler: Send + Sync {
    /// # Safety
    /// Each buffer came from this recycler, and nothing refers to it any more.
    unsafe fn recycle(&self, buffers: &[NonNull<u8>]);
}

/// Where buffers return to. It lives as long as the process, so a frame needs no reference count, and names
/// its home by a number.
pub struct RecyclerHandle {
    recycler: Box<dyn Recycler>,
    number: u16,
}

static HOMES: [AtomicPtr<RecyclerHandle>; 1 << 16] = [const { AtomicPtr::new(std::ptr::null_mut()) }; _];
static HOMES_MADE: AtomicUsize = AtomicUsize::new(0);

impl RecyclerHandle {
    pub fn new(recycler: impl Recycler + 'static) -> &'static Self {
        let number =
            u16::try_from(HOMES_MADE.fetch_add(1, Ordering::Relaxed)).expect("pools are made at start-up");
        let home: &'static Self = Box::leak(Box::new(Self { recycler: Box::new(recycler), number }));
        HOMES[usize::from(number)].store(std::ptr::from_ref(home).cast_mut(), Ordering::Release);
        home
    }
}

/// What is known of a packet's transport checksum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Checksum {
    Unchecked,
    /// The device or the kernel vouches for it.
    Verified,
    /// A UDP header holds only the pseudo-header's sum, and the device must finish it.
    Unfinished,
}

/// A frame taken apart, for drivers.
pub struct RawFrame {
    pub buffer: NonNull<u8>,
    pub home: &'static RecyclerHandle,
    /// A multiple of 64, below 128 KiB.
    pub capacity: u32,
    pub start: u32,
    pub end: u32,
}

/// Owns its buffer, and dereferences to the packet in it.
///
/// It is two words, so that it travels in registers. A larger one goes through memory at each step, where
/// moving it just after changing a field stalls the CPU: `lanegate-bench forward` shows that at 64 bytes.
pub struct Frame {
    packet: NonNull<u8>,
    /// The fields below. Invariant: start + len <= capacity, and the buffer begins `start` before `packet`.
    fields: u64,
}

const LEN: u32 = 0;
const START: u32 = 17;
/// In units of [`GRAIN`].
const CAPACITY: u32 = 34;
const CHECKSUM: u32 = 46;
const HOME: u32 = 48;
const GRAIN: usize = 64;
/// Adding this moves the packet's front back by one byte.
const EARLIER: u64 = (1u64 << LEN).wrapping_sub(1 << START);

// SAFETY: a frame is the only owner of its buffer, and a `Recycler` accepts buffers from any thread.
unsafe impl Send for Frame {}

impl Frame {
    /// # Safety
    /// `buffer` is `capacity` initialised bytes from `home`, which nothing else uses until they are recycled.
    #[inline]
    pub unsafe fn from_raw(RawFrame { buffer, home, capacity, start, end }: RawFrame) -> Self {
        assert!(
            start <= end
                && end <= capacity
                && capacity < 1 << START
                && (capacity as usize).is_multiple_of(GRAIN)
        );
        let fields = u64::from(end - start) << LEN
            | u64::from(start) << START
            | (u64::from(capacity) / GRAIN as u64) << CAPACITY
            | u64::from(home.number) << HOME;
        // SAFETY: `start` is within the buffer.
        Self { packet: unsafe { buffer.add(start as usize) }, fields }
    }

    /// The bits from `first` up to the next field's.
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
        self.field(CAPACITY, CHECKSUM) * GRAIN
    }

    #[inline(always)]
    fn buffer(&self) -> NonNull<u8> {
        // SAFETY: by the invariant.
        unsafe { self.packet.sub(self.start()) }
    }

    #[inline]
    fn home(&self) -> &'static RecyclerHandle {
        // SAFETY: the number is that of a `&'static RecyclerHandle`, which was entered before anyone could have it.
        unsafe { &*HOMES[self.field(HOME, u64::BITS)].load(Ordering::Acquire) }
    }

    /// The caller becomes responsible for the buffer's return.
    #[inline]
    pub fn into_raw(self) -> RawFrame {
        let frame = ManuallyDrop::new(self);
        let (start, capacity) = (frame.start() as u32, frame.capacity() as u32);
        RawFrame {
            buffer: frame.buffer(),
            home: frame.home(),
            capacity,
            start,
            end: start + frame.len() as u32,
        }
    }

    #[inline]
    pub fn is_from(&self, home: &RecyclerHandle) -> bool {
        self.field(HOME, u64::BITS) == usize::from(home.number)
    }

    #[inline]
    pub fn checksum(&self) -> Checksum {
        match self.field(CHECKSUM, HOME) {
            0 => Checksum::Unchecked,
            1 => Checksum::Verified,
            _ => Checksum::Unfinished,
        }
    }

    #[inline]
    pub fn set_checksum(&mut self, checksum: Checksum) {
        self.fields = self.fields & !(3 << CHECKSUM) | (checksum as u64) << CHECKSUM;
    }

    /// Starts taking the packet's first bytes, and the room for new headers, into the cache to be written.
    #[inline]
    pub fn prefetch(&self) {
        for offset in [0, 64, -64] {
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
        self.fields = self.fields.wrapping_add(EARLIER.wrapping_mul(len as u64));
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
        self.fields = self.fields.wrapping_sub(EARLIER.wrapping_mul(len as u64));
        // SAFETY: the packet had at least `len` bytes.
        self.packet = unsafe { self.packet.add(len) };
    }

    #[inline(always)]
    pub fn truncate(&mut self, len: usize) {
        self.fields -= self.len().saturating_sub(len) as u64;
    }

    /// Returns the frames with one call to each home for each run of its frames.
    pub fn recycle(frames: &mut Vec<Frame>) {
        let mut frames = frames.drain(..).peekable();
        while let Some(home) = frames.peek().map(Frame::home) {
            let mut buffers = ArrayVec::<NonNull<u8>, 128>::new();
            while let Some(frame) = frames.next_if(|frame| frame.is_from(home) && !buffers.is_full()) {
                buffers.push(ManuallyDrop::new(frame).buffer());
            }
            // SAFETY: the frames that owned these buffers are gone, and all were from this home.
            unsafe { home.recycler.recycle(&buffers) }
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
    /// The slow way home. The packet path uses [`Frame::recycle`].
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the buffer is from this home, and its only owner ends here.
        unsafe { self.home().recycler.recycle(&[self.buffer()]) }
    }
}
