//! The host as a port: a TUN device, with segmentation offloads where the kernel has them.

mod coalesce;
mod split;
#[cfg(test)]
mod tests;
mod virtio;

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use lanegate_packet::tunnel::Context;
use lanegate_packet::{BURST, DropReason, Frame, MAX_FRAME_LEN};
use lanegate_sys::tun;
use rustix::io::Errno;

use self::coalesce::Coalescer;
use crate::Port;

pub struct Tun {
    device: OwnedFd,
    /// `None` if the device has no virtio header, as an inherited one may not.
    coalescer: Option<Coalescer>,
    buffer: Vec<u8>,
}

impl Tun {
    pub fn new(device: OwnedFd) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&device, true)?;
        let has_header = tun::describe(&device)?.has_virtio_header;
        let coalescer = has_header.then(|| Coalescer::new(tun::enable_offloads(device.as_fd())));
        Ok(Self { device, coalescer, buffer: vec![0; virtio::HEADER_LEN + MAX_FRAME_LEN] })
    }
}

impl Port for Tun {
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.device.as_fd())
    }

    fn receive(&mut self, frames: &mut Vec<Frame>, context: &mut Context) -> io::Result<()> {
        for _ in 0..BURST {
            let read = match rustix::io::read(&self.device, self.buffer.as_mut_slice()) {
                Ok(len) => &mut self.buffer[..len],
                Err(Errno::AGAIN | Errno::INTR) => break,
                // The kernel had a packet that it could not describe to us, and dropped it.
                Err(Errno::INVAL) => &mut [],
                Err(errno) => return Err(errno.into()),
            };
            let outcome = match self.coalescer {
                Some(_) => split::split(read, frames, &mut context.allocator),
                None => {
                    context.allocator.copy(read).map(|frame| frames.push(frame)).ok_or(DropReason::NoBuffer)
                }
            };
            if let Err(reason) = outcome {
                context.bin.drops.add(reason, 1);
            }
            if frames.len() >= BURST {
                break;
            }
        }
        Ok(())
    }

    fn send(&mut self, frames: &mut Vec<Frame>, context: &mut Context) {
        let lost = match &mut self.coalescer {
            Some(coalescer) => coalescer.write(frames, |parts| Ok(rustix::io::writev(&self.device, parts)?)),
            None => frames.iter().filter(|frame| rustix::io::write(&self.device, frame).is_err()).count(),
        };
        context.bin.drops.add(DropReason::SendFailed, lost);
        frames.drain(..).for_each(|frame| context.bin.recycle(frame));
    }
}
