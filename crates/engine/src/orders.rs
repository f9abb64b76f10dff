//! From the control thread to the packet thread, which picks orders up between batches.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::SyncSender;
use std::sync::{Mutex, PoisonError};

use lanegate_packet::Drops;
use lanegate_packet::tunnel::{DataPlane, Output};
use lanegate_ports::Carrier;
use rustix::event::{EventfdFlags, eventfd};

pub enum Order<P: DataPlane> {
    Protocol(Output<P::Command>),
    Router(lanegate_router::Change),
    /// These two replace the kernel's sockets, or close them.
    UdpCarrier(Option<Box<dyn Carrier>>),
    TcpCarrier(Option<Box<dyn Carrier>>),
    /// The answer also shows that all earlier orders are in force.
    Report(SyncSender<Drops>),
    Stop,
}

/// It needs no bound of its own: orders answer the packet thread's mail, timers and the operator.
pub struct Orders<P: DataPlane> {
    queue: Mutex<Vec<Order<P>>>,
    /// Spares a busy packet thread the lock and the system call.
    any: AtomicBool,
    bell: OwnedFd,
}

impl<P: DataPlane> Orders<P> {
    pub fn new() -> io::Result<Self> {
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self { queue: Mutex::default(), any: AtomicBool::new(false), bell })
    }

    /// No packet sees only some of `orders`.
    pub fn post(&self, orders: &mut Vec<Order<P>>) {
        if orders.is_empty() {
            return;
        }
        let mut queue = self.queue.lock().unwrap_or_else(PoisonError::into_inner);
        if queue.is_empty() {
            *queue = std::mem::take(orders);
        }
        queue.append(orders);
        let had_any = self.any.swap(true, Ordering::Release);
        drop(queue);
        if !had_any {
            // It can fail only when the counter is full, and then it is ringing already.
            let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
        }
    }

    #[inline]
    pub fn take(&self) -> Option<Vec<Order<P>>> {
        self.any.load(Ordering::Acquire).then(|| {
            let mut queue = self.queue.lock().unwrap_or_else(PoisonError::into_inner);
            self.any.store(false, Ordering::Relaxed);
            std::mem::take(&mut *queue)
        })
    }

    pub fn bell(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }

    /// Call [`Orders::take`] after this and before sleeping.
    pub fn silence_bell(&self) {
        let _ = rustix::io::read(&self.bell, &mut [0; 8]);
    }
}
