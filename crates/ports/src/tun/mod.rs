//! The TUN port driver, which exchanges IP packets with the host, with segmentation offloads where the kernel has them.

pub mod coalesce;
pub mod split;
#[cfg(test)]
mod tests;
mod virtio;

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use lanegate_packet::tunnel::Context;
use lanegate_packet::{BURST, DropReason, Frame, MAX_FRAME_LEN};
use lanegate_sys::tun;
use rustix::io::Errno;

use self::coalesce::Coalescer;
use crate::{Queue, Receive, Skipped, Transmit};

struct Reader {
    device: Arc<OwnedFd>,
    /// An inherited device may have no virtio header.
    has_header: bool,
    buffer: Vec<u8>,
}

struct Writer {
    device: Arc<OwnedFd>,
    /// `None` without a virtio header.
    coalescer: Option<Coalescer>,
}

/// Opens one queue of a TUN device, given its descriptor.
pub fn open(device: OwnedFd) -> io::Result<Queue> {
    rustix::io::ioctl_fionbio(&device, true)?;
    let has_header = tun::describe(&device)?.has_virtio_header;
    let coalescer = has_header.then(|| Coalescer::new(tun::enable_offloads(device.as_fd())));
    let device = Arc::new(device);
    let buffer = vec![0; virtio::HEADER_LEN + MAX_FRAME_LEN];
    Ok(Queue::new(Reader { device: device.clone(), has_header, buffer }, Writer { device, coalescer }))
}

impl Reader {
    /// Reads the next packet into the buffer, and returns its length. `None` if there is none.
    #[inline]
    fn read(&mut self) -> io::Result<Option<usize>> {
        match rustix::io::read(&self.device, self.buffer.as_mut_slice()) {
            Ok(len) => Ok(Some(len)),
            Err(Errno::AGAIN | Errno::INTR) => Ok(None),
            // The kernel dropped a packet that a virtio header cannot describe. An empty read counts that drop.
            Err(Errno::INVAL) => Ok(Some(0)),
            Err(errno) => Err(errno.into()),
        }
    }

    #[inline]
    fn make_frames(&mut self, len: usize, frames: &mut Vec<Frame>, context: &mut Context) {
        let read = &mut self.buffer[..len];
        let outcome = match self.has_header {
            true => split::split(read, frames, &mut context.allocator),
            false => context.allocator.copy(read).map(|frame| frames.push(frame)).ok_or(DropReason::NoBuffer),
        };
        if let Err(reason) = outcome {
            context.sink.drops.add(reason, 1);
        }
    }
}

impl Receive for Reader {
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.device.as_fd())
    }

    fn receive(&mut self, frames: &mut Vec<Frame>, context: &mut Context) -> io::Result<()> {
        for _ in 0..BURST {
            let Some(len) = self.read()? else { break };
            self.make_frames(len, frames, context);
            if frames.len() >= BURST {
                break;
            }
        }
        Ok(())
    }

    fn receive_one(
        &mut self,
        is_unwanted: &mut dyn FnMut(&mut [u8]) -> bool,
        frames: &mut Vec<Frame>,
        context: &mut Context,
    ) -> io::Result<Skipped> {
        let Some(len) = self.read()? else { return Ok(Skipped::default()) };
        let read = &mut self.buffer[..len];
        let measured = if self.has_header {
            split::measure(read)
        } else {
            Some((read, Skipped { frames: 1, bytes: len }))
        };
        if let Some((packet, skipped)) = measured
            && is_unwanted(packet)
        {
            return Ok(skipped);
        }
        self.make_frames(len, frames, context);
        Ok(Skipped::default())
    }
}

impl Transmit for Writer {
    fn send(&mut self, frames: &mut Vec<Frame>, context: &mut Context) {
        let lost = match &mut self.coalescer {
            Some(coalescer) => coalescer.write(frames, |parts| Ok(rustix::io::writev(&self.device, parts)?)),
            None => frames.iter().filter(|frame| rustix::io::write(&self.device, frame).is_err()).count(),
        };
        context.sink.drops.add(DropReason::SendFailed, lost);
        frames.drain(..).for_each(|frame| context.sink.recycle(frame));
    }
}
