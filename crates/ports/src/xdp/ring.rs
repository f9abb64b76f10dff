//! The rings that an AF_XDP socket shares with the kernel: fill, RX, TX and completion. Each has one producer and one
//! consumer, whose indices only increase, wrapping at 2^32.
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

// SAFETY: this value alone owns the mapping, and any thread may use or unmap it.
unsafe impl<T: Send> Send for Ring<T> {}

impl<T: Copy> Ring<T> {
    /// # Safety
    /// The socket has a ring of `size` entries of `T` at `page`, laid out as `offsets` says, and no other
    /// mapping is in use while this one is. `size` is a power of two. The caller only pushes if the kernel consumes the ring, and else only pops.
    pub unsafe fn map(socket: BorrowedFd, page: u64, offsets: XdpRingOffset, size: u32) -> io::Result<Self> {
        let flags = offsets.flags.ok_or(io::ErrorKind::Unsupported)?;
        let len = offsets.desc as usize + size as usize * size_of::<T>();
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks an unused, non-null address. The caller guarantees that the offsets are in bounds.
        unsafe {
            let start =
                mmap(std::ptr::null_mut(), len, access, MapFlags::SHARED | MapFlags::POPULATE, socket, page)?;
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
    fn indices(&self) -> (&AtomicU32, &AtomicU32) {
        // SAFETY: both are aligned words of the mapping, which the kernel too accesses atomically.
        unsafe { (self.producer.as_ref(), self.consumer.as_ref()) }
    }

    /// How many entries have been produced and not yet consumed.
    #[inline]
    pub fn len(&self) -> usize {
        let (producer, consumer) = self.indices();
        producer.load(Acquire).wrapping_sub(consumer.load(Acquire)).min(self.size) as usize
    }

    #[inline]
    pub fn room(&self) -> usize {
        self.size as usize - self.len()
    }

    /// Whether the kernel has stopped polling the ring, and needs a system call to resume.
    #[inline]
    pub fn needs_wakeup(&self) -> bool {
        // SAFETY: `flags` is an aligned word of the mapping, which lives as long as `self`. We only load it atomically.
        unsafe { self.flags.as_ref() }.load(Relaxed) & XdpRingFlags::XDP_RING_NEED_WAKEUP.bits() != 0
    }

    /// Produces as many of `entries` as there is room for.
    #[inline]
    pub fn push(&mut self, entries: impl Iterator<Item = T>) {
        let room = self.room();
        let (producer, _) = self.indices();
        let mut next = producer.load(Relaxed);
        for entry in entries.take(room) {
            // SAFETY: the mask keeps the index in bounds, and `room` shows that the kernel has consumed this slot.
            unsafe { self.entries.add((next & (self.size - 1)) as usize).write(entry) };
            next = next.wrapping_add(1);
        }
        producer.store(next, Release);
    }

    #[inline]
    pub fn pop(&mut self, max: usize, mut each: impl FnMut(T)) -> usize {
        let count = self.len().min(max) as u32;
        let (_, consumer) = self.indices();
        if count > 0 {
            let first = consumer.load(Relaxed);
            for at in (0..count).map(|offset| first.wrapping_add(offset) & (self.size - 1)) {
                // SAFETY: the mask keeps the index in bounds, and `len` acquired the kernel's write of this slot.
                each(unsafe { self.entries.add(at as usize).read() });
            }
            consumer.store(first.wrapping_add(count), Release);
        }
        count as usize
    }
}

impl<T> Drop for Ring<T> {
    fn drop(&mut self) {
        // SAFETY: this is the range that `map` mapped, and no pointer into it outlives `self`.
        let _ = unsafe { munmap(self.mapping.0, self.mapping.1) };
    }
}
