//! The totals of the status: what this process has counted, and what the earlier ones had when they handed over.

use std::time::Duration;

use lanegate_engine::{Counters, PacketCount, Traffic};
use lanegate_handover::totals as record;
use lanegate_packet::DropReason;
use lanegate_packet::tunnel::TunnelId;

use crate::messages::Statistics;
use crate::server::Server;

/// An imported total is cut to this, so that adding to it cannot overflow.
pub const MAX_IMPORTED: u64 = 1 << 58;

#[derive(Default)]
pub struct EarlierTotals {
    counters: Counters,
    busy_times: Vec<Duration>,
}

fn export_traffic(&Traffic { received, sent }: &Traffic) -> record::Traffic {
    record::Traffic {
        received_packets: received.packets,
        received_bytes: received.bytes,
        sent_packets: sent.packets,
        sent_bytes: sent.bytes,
    }
}

fn import_traffic(record: record::Traffic) -> Traffic {
    let count = |packets: u64, bytes: u64| PacketCount {
        packets: packets.min(MAX_IMPORTED),
        bytes: bytes.min(MAX_IMPORTED),
    };
    Traffic {
        received: count(record.received_packets, record.received_bytes),
        sent: count(record.sent_packets, record.sent_bytes),
    }
}

impl Server {
    /// All but the devices' own counts.
    fn totals(&self) -> (Counters, Vec<Duration>) {
        let (mut counters, mut busy_times) = (self.engine.synchronize(), self.engine.busy_times());
        counters.drops.merge(&self.engine.call(|protocols, _, _| protocols.wireguard.drops().clone()));
        counters.merge(&self.earlier.counters);
        for (time, earlier) in busy_times.iter_mut().zip(&self.earlier.busy_times) {
            *time = time.saturating_add(*earlier);
        }
        (counters, busy_times)
    }

    pub(crate) fn statistics(&mut self) -> Statistics {
        let (mut counters, busy_times) = self.totals();
        let own_frames = self.pool.outstanding().saturating_sub(counters.spare_frames);
        let devices = self.devices.stats();
        // The counts are read one after another while frames move, so their sum can be negative for a moment.
        let frames_in_use =
            own_frames + devices.iter().map(|it| it.frame_balance).sum::<i64>().max(0) as usize;
        devices.iter().for_each(|device| counters.drops.add(DropReason::SendFailed, device.refused as usize));
        Statistics { counters, devices, busy_times, frames_in_use }
    }

    pub(crate) fn export_totals(&self) -> record::Totals {
        let (counters, busy_times) = self.totals();
        let by_tunnel = self.engine.tunnel_drops();
        let tunnel_drops = by_tunnel.iter().map(|(tunnel, reason, packets, last)| record::TunnelDrops {
            tunnel: tunnel.0,
            reason: reason.name().into(),
            packets,
            last: last.into(),
        });
        record::Totals {
            drops: counters.drops.iter().map(|(reason, packets)| (reason.name().into(), packets)).collect(),
            tunnel_drops: tunnel_drops.collect(),
            devices: counters.devices.iter().map(export_traffic).collect(),
            underlays: counters.underlays.each_ref().map(export_traffic),
            busy_times,
        }
    }

    /// Every tunnel's identifier is below `tunnels`.
    pub(crate) fn import_totals(&mut self, totals: record::Totals, tunnels: u32) {
        let devices = totals.devices.into_iter().take(self.devices.len() + 1).map(import_traffic).collect();
        let mut counters =
            Counters { devices, underlays: totals.underlays.map(import_traffic), ..Counters::default() };
        for reason in DropReason::ALL {
            let packets =
                totals.drops.iter().find(|(name, _)| name == reason.name()).map_or(0, |(_, it)| *it);
            counters.drops.add(*reason, packets.min(MAX_IMPORTED) as usize);
        }
        self.earlier = EarlierTotals { counters, busy_times: totals.busy_times };
        let mut by_tunnel = self.engine.tunnel_drops();
        for record::TunnelDrops { tunnel, reason, packets, last } in totals.tunnel_drops {
            if let Some(reason) = DropReason::named(&reason).filter(|_| tunnel < tunnels) {
                by_tunnel.set(TunnelId(tunnel), reason, packets, last.into());
            }
        }
    }
}
