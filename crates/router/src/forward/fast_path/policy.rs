//! A peer's rules and rate limit on the fast path. Checking changes nothing, so that the packet can still be declined.

use lanegate_packet::Time;
use lanegate_packet::simple_ip::SimpleIp;
use lanegate_packet::tunnel::TunnelId;

use super::tcp_header;
use crate::Router;
use crate::flows::{Direction, FlowKey};
use crate::shaper::Charge;

/// What a peer's policy must record about a packet that it lets pass at once.
#[derive(Clone, Copy)]
pub(super) struct Permission {
    tunnel: TunnelId,
    direction: Direction,
    /// The tracked connection, if the rules alone would not allow the packet.
    flow: Option<u32>,
    charge: Option<Charge>,
}

impl Router {
    /// `None` unless the peer's policy lets the packet pass at once. `key` gives `None` for all but TCP and UDP.
    #[inline(always)]
    pub(super) fn check_policy(
        &self,
        packet: &impl SimpleIp,
        key: impl FnOnce() -> Option<FlowKey>,
        tunnel: TunnelId,
        direction: Direction,
        now: Time,
    ) -> Option<Permission> {
        let mut permission = Permission { tunnel, direction, flow: None, charge: None };
        let Some(policy) = self.policies.table.get(tunnel) else { return Some(permission) };
        // Only the peer's own shard has its flows and its rate. The other packets go there too, which keeps the order.
        if self.shard.other_owner(tunnel).is_some() {
            return None;
        }
        if let Some(rules) = &policy.rules
            && let key = key()?
            && !rules.allow(key.protocol, key.remote, &self.policies.own_addresses)
        {
            permission.flow = Some(self.policies.remote_opened_flow(&key, tunnel)?);
        }
        if let Some(rate) = policy.bits_per_second {
            let len = packet.total_len();
            permission.charge = Some(self.shaper.charge_within_burst(tunnel, direction, rate, len, now)?);
        }
        Some(permission)
    }

    /// Call this once the packet has passed all checks, and before it is changed.
    #[inline(always)]
    pub(super) fn record(&mut self, permission: Permission, packet: &impl SimpleIp, bytes: &[u8], now: Time) {
        let Permission { tunnel, direction, flow, charge } = permission;
        if let Some(flow) = flow {
            self.policies.touch(flow, tcp_header(packet, bytes), direction, now);
        }
        if let Some(charge) = charge {
            self.shaper.apply(tunnel, direction, charge);
        }
    }
}
