//! The kernel's SAs and policies for one interface id, and the configuration for ESP that follows from them.

use std::collections::BTreeMap;

use lanegate_esp::{Action, InboundSa, Sa, SaId, TunnelConfig};

use super::follower::Follower;
use super::xfrm::messages::{Direction, KernelPolicy, KernelSa, SaAddress, Template};

/// A packet's policy is found by trying each in turn. Further SAs and policies are left out.
pub const MAX_SAS: usize = 256;
pub const MAX_POLICIES: usize = 512;

pub struct FollowedSa {
    pub sa: KernelSa,
    /// `None` if the SA is refused.
    pub key: Option<SaId>,
}

#[derive(Default)]
pub struct Tunnel {
    pub(super) sas: BTreeMap<SaAddress, FollowedSa>,
    /// By index.
    pub(super) policies: BTreeMap<u32, KernelPolicy>,
    /// Until this is set, whatever the kernel has may have been used by someone else.
    pub(super) has_been_followed: bool,
    pub(super) kernel_link: Option<String>,
    /// An SA or a policy has been left out since the last dump.
    pub(super) is_overfull: bool,
}

impl Tunnel {
    pub(super) fn add_sa(&mut self, sa: KernelSa, key: Option<SaId>) {
        let has_room = self.sas.len() < MAX_SAS || self.sas.contains_key(&sa.address);
        self.sas.extend(has_room.then(|| (sa.address, FollowedSa { sa, key })));
        self.is_overfull |= !has_room;
    }

    pub(super) fn add_policy(&mut self, policy: KernelPolicy) {
        let has_room = self.policies.len() < MAX_POLICIES || self.policies.contains_key(&policy.index());
        self.policies.extend(has_room.then(|| (policy.index(), policy)));
        self.is_overfull |= !has_room;
    }

    pub(super) fn clear(&mut self) {
        (self.sas, self.policies, self.is_overfull) = Default::default();
    }

    pub(super) fn key_ids(&self) -> impl Iterator<Item = SaId> {
        self.sas.values().filter_map(|it| it.key)
    }
}

fn template_of(policy: &KernelPolicy) -> Option<&Template> {
    policy.template.as_ref().ok()?.as_ref()
}

/// Whether an inbound policy is for this SA's packets.
fn is_for(policy: &KernelPolicy, sa: &KernelSa) -> bool {
    template_of(policy)
        .is_some_and(|it| it.reqid == sa.reqid() && it.address.destination == sa.address.destination)
}

#[derive(Clone, Copy)]
pub struct TunnelView<'a> {
    pub(super) follower: &'a Follower,
    pub interface_id: u32,
    pub(super) tunnel: &'a Tunnel,
}

impl<'a> TunnelView<'a> {
    pub(super) fn policies(self, direction: Direction) -> impl Iterator<Item = &'a KernelPolicy> {
        self.tunnel.policies.values().filter(move |policy| policy.direction == direction)
    }

    fn by_priority(self, direction: Direction) -> Vec<&'a KernelPolicy> {
        let mut policies: Vec<_> = self.policies(direction).collect();
        policies.sort_by_key(|policy| policy.priority());
        policies
    }

    /// An outbound policy names its SA by the SPI. So the switch at a rekey comes when the IKE daemon says, and the SAs
    /// that a killed daemon has left behind are not used.
    fn sa_of(self, policy: &KernelPolicy) -> Option<&'a FollowedSa> {
        self.tunnel.sas.get(&template_of(policy)?.address)
    }

    /// An SA comes once for each policy that names it.
    pub(super) fn outbound_sas(self) -> impl Iterator<Item = &'a FollowedSa> {
        self.policies(Direction::Out).filter_map(move |policy| self.sa_of(policy))
    }

    pub(super) fn inbound_sas(self) -> impl Iterator<Item = &'a FollowedSa> {
        self.tunnel
            .sas
            .values()
            .filter(move |it| self.policies(Direction::In).any(|policy| is_for(policy, &it.sa)))
    }

    pub(super) fn local_ports(self) -> impl Iterator<Item = u16> {
        self.outbound_sas().filter_map(|it| it.sa.local_port(Direction::Out))
    }

    fn is_stale(self, sa: &FollowedSa) -> bool {
        sa.key.is_some_and(|key| !self.follower.is_fresh(&key))
    }

    fn usable(self, it: &FollowedSa, direction: Direction) -> Option<Sa> {
        let has_our_port = it.sa.local_port(direction).is_none_or(|port| port == self.follower.udp_port());
        it.sa
            .settings(direction)
            .filter(|_| has_our_port && !self.is_stale(it) && self.tunnel.kernel_link.is_none())
    }

    pub fn config(self) -> TunnelConfig {
        let inbound_policies = self.by_priority(Direction::In);
        let inbound = |it: &FollowedSa| {
            let applies = |policy: &&&KernelPolicy| is_for(policy, &it.sa) || template_of(policy).is_none();
            let selectors = inbound_policies
                .iter()
                .filter(applies)
                .map(|policy| (policy.selector, is_for(policy, &it.sa)));
            Some(InboundSa { sa: self.usable(it, Direction::In)?, selectors: selectors.collect() })
        };
        let action = |policy: &KernelPolicy| match self.sa_of(policy) {
            Some(it) => self.usable(it, Direction::Out).map_or(Action::Discard, Action::Protect),
            None if template_of(policy).is_some() && self.tunnel.kernel_link.is_none() => {
                Action::Acquire(policy.index())
            }
            None => Action::Discard,
        };
        TunnelConfig {
            inbound: self.inbound_sas().filter_map(inbound).collect(),
            outbound: self
                .by_priority(Direction::Out)
                .into_iter()
                .map(|it| (it.selector, action(it)))
                .collect(),
        }
    }

    /// The outbound SAs that must be replaced, because they are stale, or all their inbound counterparts are.
    pub fn stale_sas(self) -> impl Iterator<Item = &'a FollowedSa> {
        let has_stale_counterparts = move |outbound: &FollowedSa| {
            let mut counterparts =
                self.inbound_sas().filter(|it| it.sa.reqid() == outbound.sa.reqid()).peekable();
            counterparts.peek().is_some() && counterparts.all(|it| self.is_stale(it))
        };
        // Finding the counterparts takes long, and this is asked each second.
        let may_have_any =
            self.tunnel.kernel_link.is_none() && self.tunnel.sas.values().any(|it| self.is_stale(it));
        let all = self.outbound_sas().take_while(move |_| may_have_any);
        all.filter(move |it| self.is_stale(it) || has_stale_counterparts(it))
    }

    /// The SAs whose keys we use or have used.
    pub fn fresh_sas(self) -> impl Iterator<Item = (SaId, &'a KernelSa)> {
        self.tunnel
            .sas
            .values()
            .filter_map(move |it| Some((it.key.filter(|key| self.follower.is_fresh(key))?, &it.sa)))
    }

    /// The outbound policy with this index, if it still has no SA.
    pub fn waiting_policy(self, index: u32) -> Option<(&'a KernelPolicy, &'a Template)> {
        let policy = self
            .tunnel
            .policies
            .get(&index)
            .filter(|it| it.direction == Direction::Out && self.sa_of(it).is_none())?;
        Some((policy, template_of(policy)?))
    }
}
