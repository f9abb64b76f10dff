//! Counts the losses that DPDK's AF_PACKET driver hides. It does not ask its sockets what they had no room for, and it
//! tells the kernel to skip, without an error, each frame that exceeds the link's MTU.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use lanegate_packet::ethernet;
use lanegate_packet::tunnel::Context;
use lanegate_packet::{DropReason, Frame, Time};
use lanegate_sys::packet_socket;

/// How often a transmit queue in use reads the link's MTU again.
const MTU_CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// The kernel link under an AF_PACKET device, and the driver's sockets on it.
pub struct KernelLink {
    pub index: u32,
    sockets: Vec<OwnedFd>,
    missed: AtomicU64,
}

impl KernelLink {
    /// Call this once the driver has opened its sockets.
    pub fn find(name: &str) -> io::Result<Self> {
        let index = rustix::net::netdevice::name_to_index(UnixDatagram::unbound()?, name)?;
        Ok(Self { index, sockets: packet_socket::bound_to(index)?, missed: AtomicU64::new(0) })
    }

    /// Reading a socket's count resets it, so a later DPDK that reads it too counts no packet that is counted here.
    pub fn missed(&self) -> u64 {
        let new = self.sockets.iter().filter_map(|it| packet_socket::take_drops(it.as_fd()).ok());
        let new = new.map(u64::from).sum();
        self.missed.fetch_add(new, Ordering::Relaxed) + new
    }
}

pub struct MtuCheck {
    link: Arc<KernelLink>,
    /// `None` if the link is gone. The driver then counts every frame as an error itself.
    mtu: Option<usize>,
    next_check: Time,
}

impl MtuCheck {
    pub fn new(link: Arc<KernelLink>) -> Self {
        Self { link, mtu: None, next_check: Time::default() }
    }

    pub fn drop_too_big(&mut self, frames: &mut Vec<Frame>, context: &mut Context) {
        if context.now >= self.next_check {
            let KernelLink { index, sockets, .. } = &*self.link;
            self.mtu = sockets.first().and_then(|it| packet_socket::link_mtu(it.as_fd(), *index).ok());
            self.next_check = context.now + MTU_CHECK_INTERVAL;
        }
        let Some(mtu) = self.mtu else { return };
        let is_too_big = |frame: &mut Frame| frame.len() > ethernet::header_len(frame) + mtu;
        frames.extract_if(.., is_too_big).for_each(|frame| context.sink.discard(frame, DropReason::TooBig));
    }
}
