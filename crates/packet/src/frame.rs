//! One packet in memory that its driver can send from.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use arrayvec::ArrayVec;

/// Room before a received packet, for a tunnel's header and the carrier's.
pub const HEADROOM: usize = 128;
/// Room after a received packet, for padding and a tag.
pub const TAILROOM: usize = 32;

pub trait Recycler: Send + Sync {
    /// # Safety
    /// Each buffer came from this recycler, and nothing refers to it any more.
    unsafe fn recycle(&self, buffers: &[NonNull<u8>]);
}

/// Where buffers return to. It lives as long as the process, so a frame needs no reference count.
pub struct Home(Box<dyn Recycler>);

impl Home {
    pub fn new(recycler: impl Recycler + 'static) -> &'static Self {
        Box::leak(Box::new(Self(Box::new(recycler))))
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
    pub home: &'static Home,
    pub capacity: u32,
    pub start: u32,
    pub end: u32,
}

/// Owns its buffer, and dereferences to the packet in it.
pub struct Frame {
    // Invariant: start <= end <= capacity.
    buffer: NonNull<u8>,
    home: &'static Home,
    capacity: u32,
    start: u32,
    end: u32,
    pub checksum: Checksum,
}

// SAFETY: a frame is the only owner of its buffer, and a `Recycler` accepts buffers from any thread.
unsafe impl Send for Frame {}

impl Frame {
    /// # Safety
    /// `buffer` is `capacity` initialised bytes from `home`, which nothing else uses until they are recycled.
    #[inline]
    pub unsafe fn from_raw(RawFrame { buffer, home, capacity, start, end }: RawFrame) -> Self {
        assert!(start <= end && end <= capacity);
        Self { buffer, home, capacity, start, end, checksum: Checksum::Unchecked }
    }

    /// The caller becomes responsible for the buffer's return.
    #[inline]
    pub fn into_raw(self) -> RawFrame {
        let Self { buffer, home, capacity, start, end, .. } = *ManuallyDrop::new(self);
        RawFrame { buffer, home, capacity, start, end }
    }

    #[inline]
    pub fn is_from(&self, home: &Home) -> bool {
        std::ptr::eq(self.home, home)
    }

    /// Starts loading the packet's headers into the cache.
    #[inline]
    pub fn prefetch(&self) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: every x86-64 has the instruction, and it never faults.
        unsafe {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            _mm_prefetch::<_MM_HINT_T0>(self.as_ptr().cast());
        }
    }

    /// Grows the packet at the front and returns the new bytes, which hold stale data.
    #[inline]
    pub fn push_front(&mut self, len: usize) -> Option<&mut [u8]> {
        self.start = self.start.checked_sub(u32::try_from(len).ok()?)?;
        Some(&mut self[..len])
    }

    /// Grows the packet at the back and returns the new bytes, which hold stale data.
    #[inline]
    pub fn push_back(&mut self, len: usize) -> Option<&mut [u8]> {
        if len > (self.capacity - self.end) as usize {
            return None;
        }
        let old_len = self.len();
        self.end += len as u32;
        Some(&mut self[old_len..])
    }

    /// Removes up to `len` bytes from the front.
    #[inline]
    pub fn pull_front(&mut self, len: usize) {
        self.start += len.min(self.len()) as u32;
    }

    #[inline]
    pub fn truncate(&mut self, len: usize) {
        self.end = self.start + len.min(self.len()) as u32;
    }

    /// Returns the frames with one call to each home for each run of its frames.
    pub fn recycle(frames: &mut Vec<Frame>) {
        let mut frames = frames.drain(..).peekable();
        while let Some(home) = frames.peek().map(|frame| frame.home) {
            let mut buffers = ArrayVec::<NonNull<u8>, 128>::new();
            while let Some(frame) = frames.next_if(|frame| frame.is_from(home) && !buffers.is_full()) {
                buffers.push(frame.into_raw().buffer);
            }
            // SAFETY: the frames that owned these buffers are gone, and all were from this home.
            unsafe { home.0.recycle(&buffers) }
        }
    }
}

impl Deref for Frame {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: by the invariant the range is inside the buffer, which is initialised and ours.
        unsafe {
            std::slice::from_raw_parts(
                self.buffer.add(self.start as usize).as_ptr(),
                (self.end - self.start) as usize,
            )
        }
    }
}

impl DerefMut for Frame {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`, and the frame is borrowed exclusively.
        unsafe {
            std::slice::from_raw_parts_mut(
                self.buffer.add(self.start as usize).as_ptr(),
                (self.end - self.start) as usize,
            )
        }
    }
}

impl Drop for Frame {
    /// The slow way home. The packet path uses [`Frame::recycle`].
    fn drop(&mut self) {
        // SAFETY: the buffer is from this home, and its only owner ends here.
        unsafe { self.home.0.recycle(&[self.buffer]) }
    }
}
