//! The one mbuf pool of all DPDK ports, and the frames that are made of its mbufs.

use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicI64, Ordering};

use lanegate_packet::{Frame, RawFrame, Recycler, RecyclerHandle};

use super::ffi::{self, ShimFrame};
use super::{DpdkError, last_error};
use crate::dpdk_request::PoolSize;

/// The frames that have gone back to the pool without being sent, since [`take_recycled_count`] last ran.
static RECYCLED: AtomicI64 = AtomicI64::new(0);

pub fn take_recycled_count() -> i64 {
    RECYCLED.swap(0, Ordering::Relaxed)
}

struct MbufRecycler;

impl Recycler for MbufRecycler {
    unsafe fn recycle(&self, buffers: &[NonNull<u8>]) {
        RECYCLED.fetch_add(buffers.len() as i64, Ordering::Relaxed);
        // SAFETY: only `MbufPool::make_frame` makes frames with this recycler, so each buffer belongs to a direct mbuf,
        // and the caller gives up its ownership.
        unsafe { ffi::lg_free(buffers.as_ptr(), buffers.len()) }
    }
}

#[derive(Clone, Copy)]
pub struct MbufPool {
    pub pool: NonNull<ffi::Mempool>,
    pub recycler: &'static RecyclerHandle,
}

// SAFETY: the pool is never freed, and DPDK's default pool may be used from any thread.
unsafe impl Send for MbufPool {}

impl MbufPool {
    /// Makes the pool on the port's NUMA node.
    ///
    /// # Safety
    /// DPDK has started, and has this port.
    pub unsafe fn near(port: u16, size: PoolSize) -> Result<Self, DpdkError> {
        // SAFETY: the caller guarantees both.
        let pool = unsafe {
            ffi::lg_pool_create(size.mbufs as u32, size.data_len as u16, ffi::rte_eth_dev_socket_id(port))
        };
        let failure = || DpdkError::Memory { megabytes: size.megabytes(), cause: last_error() };
        Ok(Self {
            pool: NonNull::new(pool).ok_or_else(failure)?,
            recycler: RecyclerHandle::new(MbufRecycler),
        })
    }

    /// # Safety
    /// The mbuf is from this pool, and nothing else owns it. Its packet bounds lie within its buffer: they come from
    /// the device or the memif peer, so `lg_receive` checks them.
    #[inline]
    pub unsafe fn make_frame(&self, ShimFrame { buffer, capacity, start, end, .. }: ShimFrame) -> Frame {
        let [capacity, start, end]: [u32; 3] = [capacity.into(), start.into(), end.into()];
        // SAFETY: the caller owns the buffer. DPDK's memory is initialised, and stays mapped until the process ends.
        unsafe { Frame::from_raw(RawFrame { buffer, recycler: self.recycler, capacity, start, end }) }
    }

    #[inline]
    pub fn empty_frame(&self) -> Option<Frame> {
        let mut shim = MaybeUninit::uninit();
        // SAFETY: on success the shim has described a new mbuf of this pool.
        unsafe {
            ffi::lg_allocate(self.pool.as_ptr(), shim.as_mut_ptr())
                .then(|| self.make_frame(shim.assume_init()))
        }
    }
}
