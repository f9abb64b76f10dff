//! One shard's NAT table, from inside addresses and ports to outside ones and back. It changes no packet.

use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Arc;

use ahash::{AHashMap, RandomState};
use lanegate_handover::routing as record;
use lanegate_packet::flow_tuple::TransportAddress;
use lanegate_packet::tunnel::TunnelId;
use lanegate_packet::{Address, DropReason, Time, ip};
use serde::{Deserialize, Serialize};

use super::addresses::OutsideAddresses;
use super::mapping_log::Mapping;
use super::mappings::{MappingKey, PortChoice, PortUsage};
use super::port_allocator::PortAllocator;
use crate::config::{DIAL_PORTS, Forward, NatConfig};
use crate::flows::{Flow, FlowKey, Flows, NONE};

/// The most flows in all shards together.
pub const MAX_FLOWS: usize = 1 << 21;
const INBOUND_BUCKETS: usize = 1 << 20;

/// The UDP and TCP ports on which the gateway itself listens, and which the NAT therefore never allocates.
#[derive(Clone, Copy, Default)]
pub struct ListenPorts {
    pub udp: u16,
    /// That of a listener.
    pub other_udp: Option<u16>,
    pub tcp: Option<u16>,
}

/// What an address and port become on the other side of the NAT.
#[derive(Clone, Copy)]
pub struct Translation {
    pub to: TransportAddress,
    /// `None` for a port forward, which needs no state.
    pub flow: Option<u32>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct NatFlow {
    pub tunnel: TunnelId,
    pub mapping: Mapping,
    pub remote: SocketAddr,
}

pub struct Nat {
    pub config: NatConfig,
    pub flows: Flows,
    addresses: OutsideAddresses,
    port_allocator: Arc<PortAllocator>,
    shard: usize,
    /// The hash buckets that find a flow by its outside address and port.
    inbound: Vec<u32>,
    hasher: RandomState,
    forwards_in: AHashMap<(u8, TransportAddress), TransportAddress>,
    forwards_out: AHashMap<(u8, TransportAddress), TransportAddress>,
}

impl Nat {
    pub fn new(config: NatConfig, port_allocator: Arc<PortAllocator>, shard: usize, shards: usize) -> Self {
        let mut table = Self {
            flows: Flows::new(MAX_FLOWS / shards.next_power_of_two()),
            addresses: OutsideAddresses::default().changed_to(&config.uplinks).0,
            port_allocator,
            shard,
            inbound: vec![NONE; INBOUND_BUCKETS],
            hasher: RandomState::new(),
            forwards_in: AHashMap::new(),
            forwards_out: AHashMap::new(),
            config: NatConfig { forwards: Vec::new(), ..config.clone() },
        };
        table.set_forwards(config.forwards, Time::default());
        table
    }

    /// Takes new uplinks and port forwards. If an uplink's addresses of an IP version change, its flows of that version
    /// end, as the inside hosts are spread over the addresses anew.
    pub fn update(&mut self, NatConfig { uplinks, forwards, .. }: NatConfig, now: Time) {
        if (&uplinks, &forwards) == (&self.config.uplinks, &self.config.forwards) {
            return;
        }
        let (new, is_kept) = self.addresses.changed_to(&uplinks);
        self.remove_if(now, |_, flow| !is_kept[usize::from(flow.outside_index)]);
        (self.addresses, self.config.uplinks) = (new, uplinks);
        self.set_forwards(forwards, now);
    }

    /// Ends each flow whose inside or outside address and port a new forward needs.
    fn set_forwards(&mut self, forwards: Vec<Forward>, now: Time) {
        (self.forwards_in, self.forwards_out) = Default::default();
        for Forward { protocol, port, target } in &forwards {
            let Some(address) = self.config.first_address(target.is_ipv4()) else { continue };
            let outside = TransportAddress { address: address.into(), port: *port };
            let inside = TransportAddress { address: target.ip().into(), port: target.port() };
            self.forwards_in.insert((*protocol, outside), inside);
            self.forwards_out.insert((*protocol, inside), outside);
        }
        self.config.forwards = forwards;
        self.remove_if(now, |nat, flow| {
            let FlowKey { inside, protocol, .. } = flow.key();
            nat.forwards_out.contains_key(&(protocol, inside))
                || nat.forwards_in.contains_key(&(protocol, nat.outside(flow)))
        });
    }

    fn remove_if(&mut self, now: Time, must_end: impl Fn(&Self, &Flow) -> bool) {
        let ended: Vec<_> = self.flows.ids().filter(|id| must_end(self, &self.flows[*id])).collect();
        ended.into_iter().for_each(|id| self.remove(id, now));
    }

    #[inline(always)]
    pub fn owns(&self, address: Address) -> bool {
        self.addresses.find(address).is_some()
    }

    /// The port that has this address of the NAT.
    #[inline(always)]
    pub fn uplink_of(&self, address: Address) -> Option<u16> {
        self.addresses.find(address).map(|(_, port)| port)
    }

    #[inline(always)]
    pub fn translates_on(&self, port: u16) -> bool {
        self.config.uplinks.iter().any(|uplink| uplink.port == port)
    }

    /// Whether a packet with this translated source may leave by `uplink`. Another provider would drop it.
    #[inline(always)]
    pub fn may_leave_by(&self, outside: &Translation, uplink: u16) -> bool {
        self.config.uplinks.len() == 1 || self.uplink_of(outside.to.address) == Some(uplink)
    }

    #[inline(always)]
    fn outside(&self, flow: &Flow) -> TransportAddress {
        TransportAddress { address: self.addresses.at(flow.outside_index), port: flow.outside_port }
    }

    /// An inbound flow's hash bucket. In every key of an inbound packet, `inside` holds the outside address and port.
    #[inline(always)]
    pub fn inbound_bucket(&self, FlowKey { inside: outside, remote, protocol }: &FlowKey) -> usize {
        let rest = u64::from(outside.port) << 24 | u64::from(remote.port) << 8 | u64::from(*protocol);
        self.hasher.hash_one((remote.address.bits(), outside.address.low_bits(), rest)) as usize
            % INBOUND_BUCKETS
    }

    #[inline]
    pub fn prefetch_inbound(&self, buckets: &mut [u32], on_inside: impl Fn(Address)) {
        buckets.iter_mut().for_each(|at| *at = self.inbound[*at as usize]);
        self.flows.prefetch_chains(buckets, |flow| {
            on_inside(flow.key().inside.address);
            flow.next_inbound
        });
    }

    /// The only shard that may have the inbound packet's flow.
    #[inline]
    pub fn shard_of(&self, key: &FlowKey) -> Option<usize> {
        let (outside_index, _) = self.addresses.find(key.inside.address)?;
        self.port_allocator.shard_of(outside_index, key.protocol, key.inside.port)
    }

    /// Whether the inbound packet's destination port is set aside for the NAT, in use or not.
    pub fn reserves(&self, key: &FlowKey) -> bool {
        self.config.ports.contains(&key.inside.port)
            || self.forwards_in.contains_key(&(key.protocol, key.inside))
    }

    /// Only the remote address and port that a flow was opened to may answer: filtering is by address and port.
    #[inline(always)]
    pub fn find_inside(&self, key: &FlowKey) -> Option<Translation> {
        let mut id = self.inbound[self.inbound_bucket(key)];
        while id != NONE {
            let flow = &self.flows[id];
            if (FlowKey { inside: self.outside(flow), ..flow.key() }) == *key {
                return Some(Translation { to: flow.key().inside, flow: Some(id) });
            }
            id = flow.next_inbound;
        }
        self.forwards_in.get(&(key.protocol, key.inside)).map(|&to| Translation { to, flow: None })
    }

    #[inline(always)]
    pub fn find_flow(&self, key: &FlowKey, tunnel: TunnelId) -> Option<Translation> {
        let id = self.flows.find(key).filter(|id| self.flows[*id].owner == self.flows.owner(tunnel))?;
        Some(Translation { to: self.outside(&self.flows[id]), flow: Some(id) })
    }

    #[inline(always)]
    pub fn find_outside(&self, key: &FlowKey, tunnel: TunnelId) -> Option<Translation> {
        let forwarded =
            || self.forwards_out.get(&(key.protocol, key.inside)).map(|&to| Translation { to, flow: None });
        self.find_flow(key, tunnel).or_else(forwarded)
    }

    pub fn open_flow(
        &mut self,
        key: &FlowKey,
        tunnel: TunnelId,
        uplink: u16,
        listen_ports: ListenPorts,
        now: Time,
    ) -> Result<Translation, DropReason> {
        // A flow with this key is on another uplink, or is of another peer that has had the same inside address.
        if let Some(stale) = self.flows.find(key) {
            self.remove(stale, now);
        }
        let outside_index = self.addresses.choose(key.inside.address, uplink).ok_or(DropReason::NoRoute)?;
        if !self.flows.has_room_for(tunnel) {
            return Err(DropReason::NatTableFull);
        }
        let (address, protocol) = (self.addresses.at(outside_index), key.protocol);
        let is_reserved = |port: u16| {
            (protocol == ip::UDP && (port == listen_ports.udp || Some(port) == listen_ports.other_udp))
                || (protocol == ip::TCP && (Some(port) == listen_ports.tcp || DIAL_PORTS.contains(&port)))
                || self.forwards_in.contains_key(&(protocol, TransportAddress { address, port }))
        };
        let mapping =
            MappingKey { inside: key.inside, protocol, owner: self.flows.owner(tunnel), outside_index };
        let port = self
            .port_allocator
            .acquire(&mapping, address, self.shard, PortChoice::Except(&is_reserved), now)
            .ok_or(DropReason::NatPortsExhausted)?;

        let id = self.flows.insert(key, tunnel, now);
        Ok(self.bind(id, outside_index, port))
    }

    /// Gives a new flow its outside address and port.
    fn bind(&mut self, id: u32, outside_index: u8, port: u16) -> Translation {
        let to = TransportAddress { address: self.addresses.at(outside_index), port };
        let bucket = self.inbound_bucket(&FlowKey { inside: to, ..self.flows[id].key() });
        let flow = &mut self.flows[id];
        (flow.outside_index, flow.outside_port) = (outside_index, port);
        flow.next_inbound = std::mem::replace(&mut self.inbound[bucket], id);
        Translation { to, flow: Some(id) }
    }

    /// The flows in these slots, and whether the table has further slots.
    pub fn list(&self, slots: Range<usize>) -> (Vec<NatFlow>, bool) {
        let describe = |flow: &Flow| {
            let (FlowKey { inside, remote, protocol }, outside) = (flow.key(), self.outside(flow));
            let [inside, outside, remote] =
                [inside, outside, remote].map(|it| (it.address.ip(), it.port).into());
            NatFlow { tunnel: flow.owner.tunnel(), mapping: Mapping { protocol, inside, outside }, remote }
        };
        (self.flows.in_slots(slots.clone()).map(describe).collect(), slots.end < self.flows.slots())
    }

    pub fn port_usage(&self) -> PortUsage {
        self.port_allocator.usage()
    }

    pub fn export(&self) -> Vec<(record::Flow, record::TransportAddress)> {
        let outside = |flow: &Flow| (self.addresses.at(flow.outside_index).ip(), flow.outside_port);
        let mut all = Vec::with_capacity(self.flows.len());
        all.extend(self.flows.export().map(|(flow, record)| (record, outside(flow))));
        all
    }

    /// `None` if the flow cannot go on, as when the NAT has lost its address meanwhile.
    pub fn import(
        &mut self,
        key: &FlowKey,
        record: &record::Flow,
        (address, port): record::TransportAddress,
        now: Time,
    ) -> Option<Translation> {
        let outside_index = self.addresses.choose(key.inside.address, self.uplink_of(address.into())?)?;
        if self.addresses.at(outside_index) != address.into() || !self.flows.has_room_for_import(key) {
            return None;
        }
        let owner = self.flows.owner(TunnelId(record.tunnel));
        let mapping = MappingKey { inside: key.inside, protocol: key.protocol, owner, outside_index };
        let port = self.port_allocator.acquire(
            &mapping,
            address.into(),
            self.shard,
            PortChoice::Exactly(port),
            now,
        )?;
        let id = self.flows.import(key, record, now);
        Some(self.bind(id, outside_index, port))
    }

    fn remove(&mut self, id: u32, now: Time) {
        let flow = self.flows.remove(id);
        let bucket = self.inbound_bucket(&FlowKey { inside: self.outside(&flow), ..flow.key() });
        if self.inbound[bucket] == id {
            self.inbound[bucket] = flow.next_inbound;
        } else {
            let before = self.flows.chain_member_before(self.inbound[bucket], id, |flow| flow.next_inbound);
            self.flows[before].next_inbound = flow.next_inbound;
        }
        let FlowKey { inside, protocol, .. } = flow.key();
        let mapping = MappingKey { inside, protocol, owner: flow.owner, outside_index: flow.outside_index };
        self.port_allocator.release(&mapping, self.addresses.at(flow.outside_index), now);
    }

    pub fn expire(&mut self, now: Time) {
        self.flows.expired(now).into_iter().for_each(|id| self.remove(id, now));
    }

    /// Call this before dropping the table. The log must show each mapping's end, and the counts of ICMP identifiers in
    /// the XDP program's table outlive this NAT.
    pub fn close(&mut self, now: Time) {
        let must_end: Vec<_> = if self.port_allocator.log.is_on() {
            self.flows.ids().collect()
        } else {
            self.flows.queries().collect()
        };
        must_end.into_iter().for_each(|id| self.remove(id, now));
    }
}
