//! One of the four rings that an AF_XDP socket shares with the kernel. Each has one producer and one
//! consumer, whose counters run freely and wrap.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use rustix::net::xdp::{XdpRingFlags, XdpRingOffset};

pub struct Ring<T> {
    mapping: (*mut c_void, usize),
    producer: NonNull<AtomicU32>,
    consumer: NonNull<AtomicU32>,
    flags: NonNull<AtomicU32>,
    entries: NonNull<T>,
    size: u32,
}

// SAFETY: the mapping is this value's own, and is tied to no thread.
unsafe impl<T: Send> Send for Ring<T> {}

impl<T: Copy> Ring<T> {
    /// # Safety
    /// The socket has a ring of `size` entries of `T` at `page`, laid out as `offsets` says, and this is its
    /// only mapping. The caller uses `push` or `pop`, whichever is its side's.
    pub unsafe fn map(socket: BorrowedFd, page: u64, offsets: XdpRingOffset, size: u32) -> io::Result<Self> {
        let flags = offsets.flags.ok_or(io::ErrorKind::Unsupported)?;
        let len = offsets.desc as usize + size as usize * size_of::<T>();
        let (access, kind) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::POPULATE);
        // SAFETY: the kernel chooses the place, and by the caller's promise all offsets lie within it.
        unsafe {
            let start = mmap(std::ptr::null_mut(), len, access, kind, socket, page)?;
            let at = |offset: u64| NonNull::new_unchecked(start.byte_add(offset as usize));
            Ok(Self {
                mapping: (start, len),
                producer: at(offsets.producer).cast(),
                consumer: at(offsets.consumer).cast(),
                flags: at(flags).cast(),
                entries: at(offsets.desc).cast(),
                size,
            })
        }
    }

    #[inline]
    fn counters(&self) -> (&AtomicU32, &AtomicU32) {
        // SAFETY: both are aligned words of the mapping, which the kernel too accesses atomically.
        unsafe { (self.producer.as_ref(), self.consumer.as_ref()) }
    }

    /// Produced and not yet consumed.
    #[inline]
    pub fn len(&self) -> usize {
        let (producer, consumer) = self.counters();
        producer.load(Acquire).wrapping_sub(consumer.load(Acquire)).min(self.size) as usize
    }

    #[inline]
    pub fn room(&self) -> usize {
        self.size as usize - self.len()
    }

    /// The kernel will not look at the ring until a system call asks it to.
    #[inline]
    pub fn needs_wakeup(&self) -> bool {
        // SAFETY: as for the counters.
        unsafe { self.flags.as_ref() }.load(Relaxed) & XdpRingFlags::XDP_RING_NEED_WAKEUP.bits() != 0
    }

    /// Takes no more entries than there is room for.
    #[inline]
    pub fn push(&mut self, entries: impl Iterator<Item = T>) {
        let (room, (producer, _)) = (self.room(), self.counters());
        let mut next = producer.load(Relaxed);
        for entry in entries.take(room) {
            // SAFETY: the place is within the ring, and the kernel is done with it.
            unsafe { self.entries.add((next & (self.size - 1)) as usize).write(entry) };
            next = next.wrapping_add(1);
        }
        producer.store(next, Release);
    }

    #[inline]
    pub fn pop(&mut self, most: usize, mut each: impl FnMut(T)) -> usize {
        let (count, (_, consumer)) = (self.len().min(most) as u32, self.counters());
        if count > 0 {
            let first = consumer.load(Relaxed);
            for at in (0..count).map(|offset| first.wrapping_add(offset) & (self.size - 1)) {
                // SAFETY: the place is within the ring, and the kernel has published it.
                each(unsafe { self.entries.add(at as usize).read() });
            }
            consumer.store(first.wrapping_add(count), Release);
        }
        count as usize
    }
}

impl<T> Drop for Ring<T> {
    fn drop(&mut self) {
        // SAFETY: nothing refers to the mapping any more.
        let _ = unsafe { munmap(self.mapping.0, self.mapping.1) };
    }
}
