//! The registry of tunnels: each one's identifier, prefixes, name and policy. It knows no protocol. A protocol's module
//! adds and removes tunnels here, and keeps to itself what else identifies the far end.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use ahash::HashMap;
use ipnet::IpNet;
use jiff::Timestamp;
use lanegate_packet::tunnel::TunnelId;
use lanegate_router::{Policy, RouterChange};

use crate::config::{Endpoint, Expiry, MAX_PEERS, Peer, PeerState};

/// What the file says of a tunnel, whatever its protocol. `wg` cannot change any of it.
#[derive(Debug, Default, PartialEq)]
pub struct TunnelSettings {
    pub name: Option<Box<str>>,
    /// The endpoint as the file has it. The far end may have roamed since.
    pub endpoint: Option<Endpoint>,
    pub policy: Option<Box<Policy>>,
    pub routed_ips: Vec<IpNet>,
    pub expires: Option<Expiry>,
    pub is_disabled: bool,
}

static NO_SETTINGS: TunnelSettings = TunnelSettings {
    name: None,
    endpoint: None,
    policy: None,
    routed_ips: Vec::new(),
    expires: None,
    is_disabled: false,
};

impl TunnelSettings {
    pub fn of(peer: &Peer) -> Self {
        Self {
            name: peer.shown_name().map(Into::into),
            endpoint: peer.endpoint.clone(),
            policy: peer.policy.clone(),
            routed_ips: peer.routed_ips.clone(),
            expires: peer.expires,
            is_disabled: peer.is_disabled,
        }
    }

    pub fn state(&self, now: Timestamp) -> PeerState {
        PeerState::of(self.is_disabled, self.expires, now)
    }
}

struct Tunnel {
    serial: u64,
    settings: Option<Arc<TunnelSettings>>,
}

#[derive(Default)]
pub struct Tunnels {
    by_id: Vec<Option<Tunnel>>,
    free_ids: Vec<TunnelId>,
    /// The tunnels whose endpoint is a DNS name.
    pub with_endpoint_name: BTreeSet<TunnelId>,
    /// Each prefix's key in `prefixes`.
    owners: HashMap<IpNet, (TunnelId, u64)>,
    /// Sorted by tunnel, and then by serial number.
    prefixes: BTreeMap<(TunnelId, u64), IpNet>,
    /// The tunnels that have each prefix among their routed IPs.
    routed: HashMap<IpNet, BTreeSet<TunnelId>>,
    /// Rises with each tunnel and prefix added, so that they can be listed in that order.
    last_serial: u64,
    pub edits: Edits,
}

/// What has changed in the registry since the router was last told.
#[derive(Default)]
pub struct Edits {
    /// For each prefix that was touched, the owner that it had before.
    pub earlier_owners: HashMap<IpNet, Option<TunnelId>>,
    policies: BTreeSet<TunnelId>,
    routed_ips: BTreeSet<TunnelId>,
    /// The settings of any tunnel may have changed.
    pub may_affect_all: bool,
    /// The tunnels that were removed or disabled, each with the new tunnel to the same far end if there is one. Their
    /// identifiers may belong to other tunnels already.
    pub successors: HashMap<TunnelId, Option<TunnelId>>,
}

impl Edits {
    /// The tunnel that now leads to the same peer as the `earlier` one did.
    fn successor(&self, earlier: TunnelId) -> Option<TunnelId> {
        self.successors.get(&earlier).copied().unwrap_or(Some(earlier))
    }
}

/// Every prefix that includes the address, from the longest to the default route.
pub fn covering_prefixes(address: IpAddr) -> impl Iterator<Item = IpNet> {
    std::iter::successors(Some(IpNet::from(address)), IpNet::supernet)
}

impl Tunnels {
    /// An empty registry whose next tunnels get these identifiers, in this order. `None` if one comes twice, or is
    /// beyond the limit.
    pub fn with_next_ids(ids: &[TunnelId]) -> Option<Self> {
        let len =
            Some(ids.iter().map(|id| id.index() + 1).max().unwrap_or(0)).filter(|len| *len <= MAX_PEERS)?;
        let mut is_listed = vec![false; len];
        if ids.iter().any(|id| std::mem::replace(&mut is_listed[id.index()], true)) {
            return None;
        }
        let others = (0..len as u32).map(TunnelId).filter(|id| !is_listed[id.index()]);
        let free_ids = others.chain(ids.iter().rev().copied()).collect();
        Some(Self { by_id: (0..len).map(|_| None).collect(), free_ids, ..Self::default() })
    }

    /// Adds a tunnel. Its identifier may be reused from a tunnel that was removed.
    pub fn add(&mut self) -> TunnelId {
        let id = self.free_ids.pop().unwrap_or_else(|| {
            self.by_id.push(None);
            TunnelId(self.by_id.len() as u32 - 1)
        });
        self.last_serial += 1;
        self.by_id[id.index()] = Some(Tunnel { serial: self.last_serial, settings: None });
        id
    }

    pub fn remove(&mut self, id: TunnelId) {
        self.clear_prefixes(id);
        self.index_routed_ips(id, &[]);
        self.with_endpoint_name.remove(&id);
        self.by_id[id.index()] = None;
        self.free_ids.push(id);
        self.edits.successors.insert(id, None);
    }

    /// The tunnel keeps its prefixes, but its flows must end as if it had lost them.
    pub fn note_disabled(&mut self, id: TunnelId) {
        for prefix in self.prefixes_of(id).collect::<Vec<_>>() {
            self.edits.earlier_owners.entry(prefix).or_insert(Some(id));
        }
        self.edits.successors.insert(id, None);
    }

    fn get(&self, id: TunnelId) -> Option<&Tunnel> {
        self.by_id.get(id.index())?.as_ref()
    }

    /// A number that distinguishes a tunnel from earlier ones with its identifier. `None` if there is no such tunnel.
    pub fn serial(&self, id: TunnelId) -> Option<u64> {
        self.get(id).map(|tunnel| tunnel.serial)
    }

    pub fn len(&self) -> usize {
        self.by_id.len() - self.free_ids.len()
    }

    /// Every tunnel, oldest first.
    pub fn ids(&self) -> Vec<TunnelId> {
        let mut ids: Vec<_> = (0..self.by_id.len() as u32).map(TunnelId).collect();
        ids.retain(|id| self.get(*id).is_some());
        ids.sort_unstable_by_key(|id| self.serial(*id));
        ids
    }

    pub fn settings(&self, id: TunnelId) -> &TunnelSettings {
        self.get(id).and_then(|tunnel| tunnel.settings.as_deref()).unwrap_or(&NO_SETTINGS)
    }

    pub fn configure(&mut self, id: TunnelId, settings: Option<Arc<TunnelSettings>>) {
        let new = settings.as_deref().unwrap_or(&NO_SETTINGS);
        if new.policy != self.settings(id).policy {
            self.edits.policies.insert(id);
        }
        if new.routed_ips != self.settings(id).routed_ips {
            self.edits.routed_ips.insert(id);
            self.index_routed_ips(id, &new.routed_ips);
        }
        self.with_endpoint_name.remove(&id);
        self.with_endpoint_name.extend(new.endpoint.iter().filter(|it| it.literal().is_none()).map(|_| id));
        if let Some(tunnel) = &mut self.by_id[id.index()] {
            tunnel.settings = settings;
        }
    }

    /// Call this while the tunnel still has its old settings.
    fn index_routed_ips(&mut self, id: TunnelId, new: &[IpNet]) {
        for prefix in self.settings(id).routed_ips.clone() {
            let mut others = self.routed.remove(&prefix).unwrap_or_default();
            others.remove(&id);
            self.routed.extend((!others.is_empty()).then_some((prefix, others)));
        }
        new.iter().for_each(|prefix| _ = self.routed.entry(*prefix).or_default().insert(id));
    }

    pub fn routed_to(&self, prefix: &IpNet) -> impl Iterator<Item = TunnelId> {
        self.routed.get(prefix).into_iter().flatten().copied()
    }

    pub fn prefixes_of(&self, id: TunnelId) -> impl Iterator<Item = IpNet> {
        self.prefixes.range((id, 0)..=(id, u64::MAX)).map(|(_, prefix)| *prefix)
    }

    pub fn all_prefixes(&self) -> impl ExactSizeIterator<Item = IpNet> {
        self.prefixes.values().copied()
    }

    pub fn owner(&self, prefix: &IpNet) -> Option<TunnelId> {
        self.owners.get(prefix).map(|(id, _)| *id)
    }

    /// The tunnel with the longest prefix that has this address.
    pub fn tunnel_for(&self, address: IpAddr) -> Option<TunnelId> {
        covering_prefixes(address).find_map(|it| self.owner(&it))
    }

    /// A prefix has at most one owner, so this takes it from any other tunnel.
    pub fn set_owner(&mut self, prefix: IpNet, owner: Option<TunnelId>) {
        let earlier = self.owners.remove(&prefix);
        self.edits.earlier_owners.entry(prefix).or_insert(earlier.map(|(id, _)| id));
        if let Some(key) = earlier {
            self.prefixes.remove(&key);
        }
        if let Some(id) = owner {
            self.last_serial += 1;
            self.owners.insert(prefix, (id, self.last_serial));
            self.prefixes.insert((id, self.last_serial), prefix);
        }
    }

    pub fn clear_prefixes(&mut self, id: TunnelId) {
        let prefixes: Vec<_> = self.prefixes_of(id).collect();
        prefixes.into_iter().for_each(|prefix| self.set_owner(prefix, None));
    }

    /// If `edits` have taken the address from the tunnel that had it, the prefix by which that tunnel had it.
    pub fn lost_prefix(&self, address: IpAddr, edits: &Edits) -> Option<IpNet> {
        let earlier_owner =
            |it: &IpNet| edits.earlier_owners.get(it).copied().unwrap_or_else(|| self.owner(it));
        let (prefix, earlier) = covering_prefixes(address).find_map(|it| Some((it, earlier_owner(&it)?)))?;
        let owner = self.tunnel_for(address);
        (owner.is_none() || owner != edits.successor(earlier)).then_some(prefix)
    }

    /// False if [`Self::lost_prefix`] is `None` for every address.
    pub fn may_have_moved_addresses(&self, edits: &Edits) -> bool {
        edits.earlier_owners.iter().any(|(prefix, earlier)| match earlier {
            Some(earlier) => self.owner(prefix).is_none() || self.owner(prefix) != edits.successor(*earlier),
            None => {
                std::iter::successors(prefix.supernet(), IpNet::supernet).any(|it| self.owner(&it).is_some())
            }
        })
    }

    /// What the router must be told of `edits`. A prefix that ends up with its earlier owner is left out.
    pub fn router_changes(&self, edits: &Edits) -> impl Iterator<Item = RouterChange> {
        let routes = edits.earlier_owners.iter().filter_map(|(prefix, earlier)| match self.owner(prefix) {
            owner if owner == *earlier => None,
            Some(id) => Some(RouterChange::Allow(*prefix, id)),
            None => Some(RouterChange::Disallow(*prefix)),
        });
        let policy = |id: &TunnelId| {
            RouterChange::Policy(Some(*id), self.settings(*id).policy.clone().unwrap_or_default())
        };
        let routed = |id: &TunnelId| RouterChange::Routed(*id, self.settings(*id).routed_ips.clone());
        let exists = |id: &&TunnelId| self.get(**id).is_some();
        routes
            .chain(edits.policies.iter().filter(exists).map(policy))
            .chain(edits.routed_ips.iter().filter(exists).map(routed))
    }
}
