//! The TAP driver, which exchanges Ethernet frames with the host for a DPDK port's host link.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use lanegate_packet::tunnel::Context;
use lanegate_packet::{BURST, DropReason, Frame, MAX_FRAME_LEN, Time};
use rustix::io::Errno;

use crate::{DeviceControl, DeviceStats, Queue, Receive, Transmit};

/// A worker polls its DPDK queues far more often than it can afford a system call. This also bounds the host's rate.
const READ_GAP: Duration = Duration::from_micros(500);

struct Reader {
    device: Arc<OwnedFd>,
    next_read: Time,
    buffer: Vec<u8>,
}

struct Writer(Arc<OwnedFd>);

/// The kernel keeps a TAP device's counts and state, so the supervisor reads them there.
struct Control;

pub fn open(device: OwnedFd) -> io::Result<(Queue, Box<dyn DeviceControl>)> {
    rustix::io::ioctl_fionbio(&device, true)?;
    let device = Arc::new(device);
    let reader =
        Reader { device: device.clone(), next_read: Time::default(), buffer: vec![0; MAX_FRAME_LEN] };
    Ok((Queue::new(reader, Writer(device)), Box::new(Control)))
}

impl Receive for Reader {
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.device.as_fd())
    }

    fn receive(&mut self, frames: &mut Vec<Frame>, context: &mut Context) -> io::Result<()> {
        if context.now < self.next_read {
            return Ok(());
        }
        self.next_read = context.now + READ_GAP;
        for _ in 0..BURST {
            match rustix::io::read(&self.device, self.buffer.as_mut_slice()) {
                Ok(len) => match context.allocator.copy(&self.buffer[..len]) {
                    Some(frame) => frames.push(frame),
                    None => context.sink.drops.add(DropReason::NoBuffer, 1),
                },
                Err(Errno::AGAIN | Errno::INTR) => break,
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(())
    }
}

impl Transmit for Writer {
    fn send(&mut self, frames: &mut Vec<Frame>, context: &mut Context) {
        for frame in frames.drain(..) {
            match rustix::io::write(&self.0, &frame) {
                Ok(_) => context.sink.recycle(frame),
                Err(_) => context.sink.discard(frame, DropReason::SendFailed),
            }
        }
    }
}

impl DeviceControl for Control {
    fn stats(&mut self) -> DeviceStats {
        DeviceStats::default()
    }
}
