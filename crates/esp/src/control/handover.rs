//! Passes the counters to the next packet process in an upgrade. Both processes must be paused.

use std::sync::atomic::Ordering::Relaxed;

use lanegate_handover::{Mismatch, esp as record};
use lanegate_packet::Now;
use lanegate_packet::replay::COUNTER_LIMIT;
use lanegate_packet::tunnel::TunnelId;

use super::EspControl;
use crate::config::SaId;

/// An imported count is cut to this, so that adding to it cannot wrap.
const MAX_COUNT: u64 = 1 << 62;

impl EspControl {
    pub fn export(&self) -> record::State {
        let tunnels = self.tunnels.iter().map(|(id, state)| record::Tunnel {
            tunnel: id.0,
            received_bytes: state.shared.received_bytes.load(Relaxed),
            sent_bytes: state.shared.sent_bytes.load(Relaxed),
            connected_since: state.connected_since,
            last_keyed: state.last_keyed,
        });
        let sas = self.counters.iter().map(|(id, it)| record::Sa {
            id: id.0,
            last_sent: it.last_sent.load(Relaxed),
            first_iv: it.first_iv.load(Relaxed),
            window: (&it.window).into(),
            packets: it.packets.load(Relaxed),
            bytes: it.bytes.load(Relaxed),
        });
        let mut state = record::State { tunnels: tunnels.collect(), sas: sas.collect() };
        state.tunnels.sort_by_key(|it| it.tunnel);
        state.sas.sort_by_key(|it| it.id);
        state
    }

    /// The tunnels must have been added, and never have been up. An SA of the state need not have been set yet.
    pub fn import(&mut self, state: &record::State, is_up: bool, now: Now) -> Result<(), Mismatch> {
        let is_each_once = state.tunnels.is_sorted_by(|one, next| one.tunnel < next.tunnel);
        let are_known = state.tunnels.iter().all(|it| self.tunnels.contains_key(&TunnelId(it.tunnel)));
        if state.tunnels.len() != self.tunnels.len() || !is_each_once || !are_known {
            return Err(Mismatch("it has other IPsec tunnels"));
        }
        for record in &state.tunnels {
            let id = TunnelId(record.tunnel);
            let Some(tunnel) = self.tunnels.get_mut(&id) else { continue };
            tunnel.shared.received_bytes.store(record.received_bytes.min(MAX_COUNT), Relaxed);
            tunnel.shared.sent_bytes.store(record.sent_bytes.min(MAX_COUNT), Relaxed);
            (tunnel.connected_since, tunnel.last_keyed) = (record.connected_since, record.last_keyed);
            self.moved.extend(record.connected_since.map(|_| id));
        }
        for record in &state.sas {
            let counters = self.counters.entry(SaId(record.id)).or_default();
            counters.last_sent.store(record.last_sent.min(COUNTER_LIMIT), Relaxed);
            counters.first_iv.store(record.first_iv, Relaxed);
            counters.packets.store(record.packets.min(MAX_COUNT), Relaxed);
            counters.bytes.store(record.bytes.min(MAX_COUNT), Relaxed);
            record.window.copy_to(&counters.window);
        }
        self.set_up(is_up, now);
        Ok(())
    }
}
