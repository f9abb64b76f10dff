//! Gives what the router has learned from packets to the next process in an upgrade, and takes it from the last.

use lanegate_handover::routing::{Flow, Neighbour, State};
use lanegate_packet::Time;
use lanegate_packet::ethernet::Mac;
use lanegate_packet::flow_tuple::TransportAddress;
use lanegate_packet::tunnel::TunnelId;

use crate::flows::FlowKey;
use crate::neighbours::{Evidence, Report};
use crate::{Batch, Router};

/// An imported neighbour is probed when it is next used, and gives way to what this process has heard itself.
const UNCONFIRMED: Evidence = Evidence { may_create: true, may_change: false, confirms: false };

fn key_of(flow: &Flow) -> FlowKey {
    let [inside, remote] =
        [flow.inside, flow.remote].map(|(ip, port)| TransportAddress { address: ip.into(), port });
    FlowKey { inside, remote, protocol: flow.protocol }
}

impl Router {
    pub fn has_delayed_packets(&self) -> bool {
        self.shaper.next_deadline().is_some()
    }

    /// Lets some of the packets go on at once that wait for a rate limit. They are no part of the exported state.
    pub fn release_delayed_early(&mut self, batch: &mut Batch) {
        self.release_delayed(Time(u64::MAX), batch);
    }

    pub fn export(&self) -> State {
        let neighbours = self.ports.iter().flat_map(|port| {
            let learned = port.neighbours.learned();
            learned.map(|(address, Mac(mac))| Neighbour { port: port.index, address: address.ip(), mac })
        });
        State {
            nat_flows: self.nat.as_ref().map(|nat| nat.export()).unwrap_or_default(),
            policy_flows: self.policies.export(),
            neighbours: neighbours.collect(),
            path_mtus: self.path_mtus.export(),
        }
    }

    /// Takes this shard's part of the state of all earlier routers. Every tunnel's identifier is below `tunnels`.
    pub fn import(&mut self, state: &State, tunnels: u32, batch: &mut Batch) {
        let now = batch.context.now;
        let is_ours =
            |flow: &Flow| flow.tunnel < tunnels && self.shard.other_owner(TunnelId(flow.tunnel)).is_none();
        if let Some(nat) = &mut self.nat {
            for (flow, outside) in state.nat_flows.iter().filter(|(flow, _)| is_ours(flow)) {
                nat.import(&key_of(flow), flow, *outside, now);
            }
        }
        for flow in state.policy_flows.iter().filter(|flow| is_ours(flow)) {
            self.policies.import(&key_of(flow), flow, now);
        }
        for Neighbour { port, address, mac } in &state.neighbours {
            let report = Report { address: (*address).into(), mac: Some(Mac(*mac)), evidence: UNCONFIRMED };
            self.ports.get_mut(usize::from(*port)).and_then(|port| port.apply_report(report, batch));
        }
        state.path_mtus.iter().for_each(|path| self.path_mtus.import(*path));
    }
}
