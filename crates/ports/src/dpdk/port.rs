//! What a DPDK port's queues share with the thread that controls it.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Duration;

use lanegate_packet::lock;

use super::af_packet::KernelLink;
use super::ffi;
use crate::FrameBalance;
use crate::dpdk_device::DpdkDevice;

/// The ports of this process, for [`await_bursts`].
static PORTS: Mutex<Vec<Weak<Port>>> = Mutex::new(Vec::new());

/// The state of one receive ring or transmit ring. Each has its own cache lines, as each has its own thread.
#[derive(Default)]
#[repr(align(128))]
pub struct Ring {
    /// Locked during each burst, so that the port is not stopped in the middle of one. No one else takes the lock in
    /// normal operation.
    is_running: Mutex<bool>,
    pub(crate) frames: FrameBalance,
}

impl Ring {
    /// `None` while the port is stopped. Otherwise it goes on running until the guard is dropped.
    #[inline]
    pub fn begin_burst(&self) -> Option<MutexGuard<'_, bool>> {
        Some(lock(&self.is_running)).filter(|is_running| **is_running)
    }
}

/// Stops the port when its last queue is dropped.
pub struct Port {
    pub id: u16,
    pub device: DpdkDevice,
    pub kernel_link: Option<Arc<KernelLink>>,
    /// For each queue, its receive ring and its transmit ring.
    pub rings: Vec<[Ring; 2]>,
    longest_nap_nanos: AtomicU64,
}

impl Port {
    /// The rings start as not running.
    pub fn new(id: u16, device: DpdkDevice, kernel_link: Option<Arc<KernelLink>>, queues: u16) -> Arc<Self> {
        let rings = (0..queues).map(|_| Default::default()).collect();
        let port = Arc::new(Self { id, device, kernel_link, rings, longest_nap_nanos: AtomicU64::new(0) });
        lock(&PORTS).push(Arc::downgrade(&port));
        ffi::lg_before_unmapping(await_bursts);
        port
    }

    /// After `false`, no thread is in a burst, and none begins one.
    pub fn set_running(&self, is_running: bool) {
        self.rings.as_flattened().iter().for_each(|ring| *lock(&ring.is_running) = is_running);
    }

    pub fn longest_nap(&self) -> Duration {
        Duration::from_nanos(self.longest_nap_nanos.load(Ordering::Relaxed))
    }

    pub fn set_longest_nap(&self, nap: Duration) {
        self.longest_nap_nanos.store(nap.as_nanos() as u64, Ordering::Relaxed);
    }
}

/// Returns once the bursts that are in progress have ended. `unmap.c` says why.
extern "C" fn await_bursts() {
    let ports: Vec<_> = lock(&PORTS).iter().filter_map(Weak::upgrade).collect();
    ports.iter().flat_map(|port| port.rings.as_flattened()).for_each(|ring| drop(lock(&ring.is_running)));
}

impl Drop for Port {
    fn drop(&mut self) {
        // DPDK's interrupt thread may be disconnecting a memif port too, without a lock. Process exit closes the port.
        if self.device.is_memif() {
            return;
        }
        // SAFETY: every queue holds an `Arc` of this value, so none is left. Frames stay valid, as the pool lives on.
        unsafe {
            ffi::rte_eth_dev_stop(self.id);
            ffi::rte_eth_dev_close(self.id);
        }
    }
}
