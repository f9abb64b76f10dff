//! Frames in ordinary memory, for the drivers that have no buffers of their own.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use crate::frame::{Frame, HEADROOM, RawFrame, Recycler, RecyclerHandle, TAILROOM};
use crate::lock;

/// The longest frame, which holds the largest IP packet with an Ethernet header.
pub const MAX_FRAME_LEN: usize = SIZE_CLASSES[2].capacity - HEADROOM - TAILROOM;

struct SizeClass {
    /// An odd number of cache lines, so that the frames of a batch spread over the cache's sets.
    capacity: usize,
    /// The most buffers of this size. When all are in use, allocation fails.
    limit: usize,
    /// How many buffers an allocator takes at once.
    refill: usize,
}

const SIZE_CLASSES: [SizeClass; 3] = [
    SizeClass { capacity: 27 * 64, limit: 32_768, refill: 64 },
    SizeClass { capacity: 149 * 64, limit: 4096, refill: 16 },
    SizeClass { capacity: 1029 * 64, limit: 1024, refill: 2 },
];

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct CacheLine([u8; 64]);

#[derive(Default)]
struct FreeList {
    /// A stack: the buffer used last is the likeliest to be in the cache.
    free: Vec<NonNull<u8>>,
    created: usize,
}

// SAFETY: the list is the only owner of the buffers on it.
unsafe impl Send for FreeList {}

#[derive(Clone, Default)]
struct SharedFreeList(Arc<Mutex<FreeList>>);

impl Recycler for SharedFreeList {
    unsafe fn recycle(&self, buffers: &[NonNull<u8>]) {
        lock(&self.0).free.extend_from_slice(buffers);
    }
}

/// Grows on demand up to a fixed limit, and keeps its memory for the life of the process.
pub struct Pool {
    free_lists: [(SharedFreeList, &'static RecyclerHandle); 3],
    held: usize,
}

impl Pool {
    pub fn new() -> &'static Self {
        Self::with_extra_frames(0)
    }

    /// A pool whose limits for standard and jumbo frames are `held` higher, to cover frames queued between threads.
    pub fn with_extra_frames(held: usize) -> &'static Self {
        let list = |_| {
            let list = SharedFreeList::default();
            (list.clone(), RecyclerHandle::new(list))
        };
        Box::leak(Box::new(Self { free_lists: std::array::from_fn(list), held }))
    }

    pub fn allocator(&'static self) -> Allocator {
        Allocator { pool: self, spare: Default::default() }
    }

    /// Frames that are in use or held by an allocator.
    pub fn outstanding(&self) -> usize {
        self.free_lists.iter().map(|(list, _)| lock(&list.0)).map(|it| it.created - it.free.len()).sum()
    }

    #[cold]
    fn refill(&self, class: usize, spare: &mut Vec<Frame>) {
        let (SizeClass { capacity, limit, refill }, (list, recycler)) =
            (&SIZE_CLASSES[class], &self.free_lists[class]);
        let mut list = lock(&list.0);
        if list.free.is_empty()
            && list.created < limit + if class + 1 < SIZE_CLASSES.len() { self.held } else { 0 }
        {
            let slab = vec![CacheLine([0; 64]); refill * capacity / 64].leak();
            list.free.extend(slab.chunks_exact_mut(capacity / 64).map(|lines| NonNull::from(lines).cast()));
            list.created += refill;
        }
        let keep = list.free.len().saturating_sub(*refill);
        let (capacity, start) = (*capacity as u32, HEADROOM as u32);
        spare.extend(list.free.drain(keep..).map(|buffer| {
            // SAFETY: the buffer has this list's capacity, was zeroed when it was made, and has left the list.
            unsafe { Frame::from_raw(RawFrame { buffer, recycler, capacity, start, end: start }) }
        }));
    }
}

/// One thread's cache of a pool's frames. It takes the pool's lock once for many frames.
pub struct Allocator {
    pool: &'static Pool,
    spare: [Vec<Frame>; 3],
}

impl Allocator {
    /// How many unused frames are in the cache.
    pub fn spare_frames(&self) -> usize {
        self.spare.iter().map(Vec::len).sum()
    }

    /// A frame of `len` stale bytes, with [`HEADROOM`] and [`TAILROOM`].
    #[inline]
    pub fn frame(&mut self, len: usize) -> Option<Frame> {
        let class = SIZE_CLASSES.iter().position(|size| len <= size.capacity - HEADROOM - TAILROOM)?;
        let spare = &mut self.spare[class];
        if spare.is_empty() {
            self.pool.refill(class, spare);
        }
        let mut frame = spare.pop()?;
        frame.push_back(len)?;
        Some(frame)
    }

    #[inline]
    pub fn copy(&mut self, bytes: &[u8]) -> Option<Frame> {
        let mut frame = self.frame(bytes.len())?;
        frame.copy_from_slice(bytes);
        Some(frame)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_of_every_size_have_room_and_share_no_memory() {
        let pool = Pool::new();
        let mut allocator = pool.allocator();
        let lens = [0, 60, 1568, 1569, 9018, 9376, 9377, MAX_FRAME_LEN].repeat(40);
        let mut frames: Vec<_> = lens.iter().map(|&len| allocator.frame(len).unwrap()).collect();
        for (mark, frame) in frames.iter_mut().enumerate() {
            assert_eq!(frame.len(), lens[mark]);
            assert!(frame.push_front(HEADROOM).is_some() && frame.push_back(TAILROOM).is_some());
            assert!(frame.push_front(1).is_none() && frame.push_back(usize::MAX).is_none());
            frame.fill(mark as u8);
        }
        assert!(frames.iter().enumerate().all(|(mark, frame)| frame.iter().all(|&byte| byte == mark as u8)));
        assert!(allocator.frame(MAX_FRAME_LEN + 1).is_none());

        std::thread::spawn(move || Frame::recycle(&mut frames)).join().unwrap();
        drop(allocator);
        assert_eq!(pool.outstanding(), 0);
    }

    #[test]
    fn an_exhausted_pool_refuses_and_recovers() {
        let mut allocator = Pool::new().allocator();
        let mut frames: Vec<_> = std::iter::from_fn(|| allocator.frame(60_000)).collect();
        assert_eq!(frames.len(), SIZE_CLASSES[2].limit);
        frames.pop();
        assert!(allocator.frame(60_000).is_some());
    }

    #[test]
    fn trimming_stops_at_the_packet_s_ends() {
        let mut frame = Pool::new().allocator().copy(b"abcdef").unwrap();
        frame.truncate(100);
        frame.pull_front(2);
        frame.truncate(3);
        assert_eq!(&*frame, b"cde");
        frame.pull_front(usize::MAX);
        assert!(frame.is_empty());
    }
}
