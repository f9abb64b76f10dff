//! The counters that each worker keeps for itself, and reports only when it is asked.

use lanegate_packet::tunnel::{Context, Datagram};
use lanegate_packet::{DropReason, Drops, Frame};
use lanegate_router::PortUsage;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct PacketCount {
    pub packets: u64,
    pub bytes: u64,
}

impl PacketCount {
    #[inline]
    pub(crate) fn of_frames(frames: &[Frame]) -> Self {
        Self { packets: frames.len() as u64, bytes: frames.iter().map(|it| it.len() as u64).sum() }
    }

    #[inline]
    pub(crate) fn of_datagrams(datagrams: &[Datagram]) -> Self {
        let bytes = datagrams.iter().map(|it| it.frame.len() as u64).sum();
        Self { packets: datagrams.len() as u64, bytes }
    }

    #[inline]
    pub(crate) fn add(&mut self, other: Self) {
        self.packets += other.packets;
        self.bytes += other.bytes;
    }

    /// Runs `send`, and counts the `offered` packets that it did not drop. A dropped one is taken to be of mean length.
    #[inline]
    pub(crate) fn add_sent(&mut self, offered: Self, context: &mut Context, send: impl FnOnce(&mut Context)) {
        let failures = |it: &Context| {
            let reasons = [DropReason::SendFailed, DropReason::NoBuffer, DropReason::TooBig];
            reasons.into_iter().map(|reason| it.sink.drops.get(reason)).sum::<u64>()
        };
        let before = failures(context);
        send(context);
        let packets = offered.packets.saturating_sub(failures(context) - before);
        self.add(Self {
            packets,
            bytes: (offered.bytes * packets).checked_div(offered.packets).unwrap_or(0),
        });
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Traffic {
    pub received: PacketCount,
    pub sent: PacketCount,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Counters {
    pub drops: Drops,
    /// For each device, and last for the TUN device.
    pub devices: Vec<Traffic>,
    /// For the kernel's UDP sockets, then its TCP ones.
    pub underlays: [Traffic; 2],
    pub nat_flows: usize,
    pub nat_ports: PortUsage,
    /// Frames that the workers' allocators have taken from the pool and not yet used.
    pub spare_frames: usize,
}

impl Counters {
    pub fn merge(&mut self, other: &Self) {
        self.drops.merge(&other.drops);
        self.devices.resize(self.devices.len().max(other.devices.len()), Traffic::default());
        let ours = self.underlays.iter_mut().chain(&mut self.devices);
        for (ours, theirs) in ours.zip(other.underlays.iter().chain(&other.devices)) {
            ours.received.add(theirs.received);
            ours.sent.add(theirs.sent);
        }
        self.nat_flows += other.nat_flows;
        self.nat_ports = std::cmp::max_by_key(self.nat_ports, other.nat_ports, |it| (it.limit, it.used));
        self.spare_frames += other.spare_frames;
    }
}
