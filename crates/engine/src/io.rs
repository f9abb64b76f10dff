//! One worker's receive queues, transmit queues and sockets, with the counts of their traffic.

use std::io;
use std::time::Duration;

use lanegate_packet::tunnel::{Context, Datagram};
use lanegate_packet::{BURST, DropReason, Frame, MAX_BATCH};
use lanegate_ports::{Receive, Transmit, Underlay};
use lanegate_router::Batch;

use crate::counters::{PacketCount, Traffic};
use crate::handoff::{Handoff, Handoffs};

/// Indices into [`Io::sockets`].
pub const UDP: usize = 0;
pub const TCP: usize = 1;

/// How a worker transmits on a device.
pub enum Transmitter {
    Own(Box<dyn Transmit>),
    /// The device has fewer queues than there are workers, and this other worker transmits for us.
    Worker(usize),
    Absent,
}

#[derive(Default)]
pub struct Io {
    /// The receive queues on bypass ports, each with its device.
    pub queues: Vec<(usize, Box<dyn Receive>)>,
    pub host: Option<Box<dyn Receive>>,
    /// For each device, and last for the host.
    pub transmitters: Vec<Transmitter>,
    /// In the order of `transmitters`.
    pub device_traffic: Vec<Traffic>,
    /// The kernel's sockets for the underlay.
    pub sockets: [Option<Box<dyn Underlay>>; 2],
    pub socket_traffic: [Traffic; 2],
}

impl Io {
    fn transmit_queues(&mut self) -> impl Iterator<Item = &mut Box<dyn Transmit>> {
        self.transmitters
            .iter_mut()
            .filter_map(|it| if let Transmitter::Own(queue) = it { Some(queue) } else { None })
    }

    /// Prepares the queues for use by the calling thread.
    pub fn attach(&mut self) {
        self.queues.iter_mut().for_each(|(_, queue)| queue.attach());
        self.transmit_queues().for_each(|queue| queue.attach());
    }

    /// Retries the frames that a device could not take at once. Returns whether some still wait.
    pub fn resume_transmitting(&mut self) -> bool {
        self.transmit_queues().fold(false, |is_behind, queue| queue.resume() | is_behind)
    }

    pub fn release_spare_frames(&mut self) {
        self.transmit_queues().for_each(|queue| queue.release_spare_frames());
    }

    /// How long the queues let the worker sleep, or `None` if they will wake it.
    pub fn longest_nap(&self) -> Option<Duration> {
        let of_sender =
            |it: &Transmitter| if let Transmitter::Own(queue) = it { queue.longest_nap() } else { None };
        let of_receivers = self.queues.iter().filter_map(|(_, queue)| queue.longest_nap());
        of_receivers.chain(self.transmitters.iter().filter_map(of_sender)).min()
    }

    /// Fills `frames`, and returns the queue's device and the number of frames.
    #[inline]
    pub fn read_queue(
        &mut self,
        at: usize,
        frames: &mut Vec<Frame>,
        context: &mut Context,
    ) -> io::Result<(usize, usize)> {
        let (device, queue) = &mut self.queues[at];
        for bursts in 1..=MAX_BATCH / BURST {
            queue.receive(frames, context)?;
            if frames.len() < bursts * BURST {
                break;
            }
        }
        self.device_traffic[*device].received.add(PacketCount::of_frames(frames));
        Ok((*device, frames.len()))
    }

    pub fn read_host(&mut self, frames: &mut Vec<Frame>, context: &mut Context) -> io::Result<()> {
        if let Some((host, traffic)) = self.host.as_mut().zip(self.device_traffic.last_mut()) {
            host.receive(frames, context)?;
            traffic.received.add(PacketCount::of_frames(frames));
        }
        Ok(())
    }

    /// See [`Receive::receive_one`]. Returns how many frames were skipped.
    pub fn read_one_from_host(
        &mut self,
        mut is_unwanted: impl FnMut(&mut [u8]) -> bool,
        frames: &mut Vec<Frame>,
        context: &mut Context,
    ) -> io::Result<usize> {
        let Some((host, traffic)) = self.host.as_mut().zip(self.device_traffic.last_mut()) else {
            return Ok(0);
        };
        let skipped = host.receive_one(&mut is_unwanted, frames, context)?;
        traffic.received.add(PacketCount::of_frames(frames));
        traffic.received.add(PacketCount { packets: skipped.frames as u64, bytes: skipped.bytes as u64 });
        Ok(skipped.frames)
    }

    /// Appends to `datagrams`, and returns how many it has added.
    pub fn read_socket(
        &mut self,
        underlay: usize,
        descriptor: usize,
        datagrams: &mut Vec<Datagram>,
        context: &mut Context,
    ) -> usize {
        let before = datagrams.len();
        self.sockets[underlay].iter_mut().for_each(|it| it.receive(descriptor, datagrams, context));
        self.socket_traffic[underlay].received.add(PacketCount::of_datagrams(&datagrams[before..]));
        datagrams.len() - before
    }

    #[inline]
    pub fn write_socket(&mut self, underlay: usize, datagrams: &mut Vec<Datagram>, context: &mut Context) {
        match &mut self.sockets[underlay] {
            _ if datagrams.is_empty() => {}
            Some(sockets) => {
                let (sent, offered) =
                    (&mut self.socket_traffic[underlay].sent, PacketCount::of_datagrams(datagrams));
                sent.add_sent(offered, context, |context| sockets.send(datagrams, context));
            }
            None => datagrams.drain(..).for_each(|it| context.sink.discard_datagram(it, DropReason::NoRoute)),
        }
    }

    /// Empties the batch's queues for the devices and the host.
    #[inline]
    pub fn write_devices(&mut self, batch: &mut Batch, handoffs: &mut Handoffs) {
        let (host, context) = (batch.to_devices.len(), &mut batch.context);
        for (index, frames) in batch.to_devices.iter_mut().chain([&mut batch.to_host]).enumerate() {
            match &mut self.transmitters[index] {
                _ if frames.is_empty() => {}
                Transmitter::Own(queue) => {
                    let (sent, offered) =
                        (&mut self.device_traffic[index].sent, PacketCount::of_frames(frames));
                    sent.add_sent(offered, context, |context| queue.send(frames, context));
                }
                Transmitter::Worker(worker) => {
                    let device = (index != host).then_some(index);
                    handoffs.add(*worker, frames.drain(..).map(|frame| Handoff::Transmit(device, frame)));
                }
                Transmitter::Absent => {
                    frames.drain(..).for_each(|it| context.sink.discard(it, DropReason::NoRoute))
                }
            }
        }
    }
}
