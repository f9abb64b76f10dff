//! Our copy of the kernel's SAs and policies, and the rule on which keys may be used. It does no I/O.
//!
//! A key is *fresh* if its SA was made while we followed its tunnel, so that no one else has sent under it or has had
//! its replay window. Any other key is *stale*, and is never used: the IKE daemon is asked for a new one instead.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::time::Duration;

use lanegate_esp::{IP_PROTOCOL, SaId};
use lanegate_packet::Time;
use lanegate_router::{Listener, Listeners};

use super::USUAL_UDP_PORT;
use super::tunnel::{Tunnel, TunnelView};
use super::xfrm::messages::{KernelSa, Message, SaAddress};

/// A key is remembered for this long after its SA is gone. When an address changes, the IKE daemon deletes the SA and
/// adds it again, and its numbers must then go on.
const KEY_MEMORY: Duration = Duration::from_secs(60);
/// Twice the SAs that all tunnels may have. Keys beyond this are not remembered, and so count as stale.
const MAX_KEYS: usize = 1 << 21;
/// The kernel's own SAs beyond this are not tracked, so the ports take their ESP as ours.
const MAX_SAS_OF_HOST: usize = 1 << 16;

struct Key {
    is_fresh: bool,
    last_seen: Time,
    /// That of the SA which has last had the key.
    interface_id: u32,
}

pub struct Follower {
    /// By interface id.
    tunnels: BTreeMap<u32, Tunnel>,
    /// The SAs of other interface ids, which the kernel itself carries.
    of_host: HashSet<SaAddress>,
    keys: HashMap<SaId, Key>,
    udp_port: u16,
    /// The tunnels that have changed since they were last taken from here.
    pub changed: BTreeSet<u32>,
    /// The copy may be wrong until it has been replaced by [`Self::take_dump`].
    pub needs_dump: bool,
}

impl Default for Follower {
    fn default() -> Self {
        Self {
            tunnels: BTreeMap::new(),
            of_host: HashSet::new(),
            keys: HashMap::new(),
            udp_port: USUAL_UDP_PORT,
            changed: BTreeSet::new(),
            needs_dump: false,
        }
    }
}

impl Follower {
    /// `has_been_followed` says that a predecessor in an upgrade has followed the tunnel until now.
    pub fn add_tunnel(&mut self, interface_id: u32, has_been_followed: bool) {
        self.tunnels.insert(interface_id, Tunnel { has_been_followed, ..Tunnel::default() });
        self.needs_dump = true;
    }

    pub fn remove_tunnel(&mut self, interface_id: u32) {
        self.mark_keys_stale(interface_id);
        self.tunnels.remove(&interface_id);
        self.changed.remove(&interface_id);
        self.needs_dump = true;
    }

    fn mark_keys_stale(&mut self, interface_id: u32) {
        for id in self.tunnels.get(&interface_id).into_iter().flat_map(Tunnel::key_ids) {
            self.keys.entry(id).and_modify(|key| key.is_fresh = false);
        }
    }

    /// Names the xfrm interface that has a tunnel's id, if there is one. The kernel then sends on the SAs itself.
    pub fn set_kernel_link(&mut self, interface_id: u32, name: Option<String>) {
        let Some(tunnel) = self.tunnels.get_mut(&interface_id).filter(|it| it.kernel_link != name) else {
            return;
        };
        tunnel.kernel_link = name;
        self.mark_keys_stale(interface_id);
        self.changed.insert(interface_id);
    }

    fn note_key(&mut self, sa: &KernelSa, is_fresh: bool, now: Time) -> Option<SaId> {
        let id = sa.keys.as_ref().ok()?.id();
        if self.keys.len() < MAX_KEYS || self.keys.contains_key(&id) {
            let is_fresh = self.keys.get(&id).map_or(is_fresh, |key| key.is_fresh);
            self.keys.insert(id, Key { is_fresh, last_seen: now, interface_id: sa.interface_id });
        }
        Some(id)
    }

    fn change(&mut self, interface_id: u32, change: impl FnOnce(&mut Tunnel)) {
        if let Some(tunnel) = self.tunnels.get_mut(&interface_id) {
            change(tunnel);
            self.changed.insert(interface_id);
        }
    }

    fn remove_sa(&mut self, address: SaAddress, interface_id: u32) {
        self.of_host.remove(&address);
        self.change(interface_id, |tunnel| drop(tunnel.sas.remove(&address)));
    }

    pub fn take_event(&mut self, message: Message, now: Time) {
        match message {
            Message::Sa(sa) => {
                let Some(tunnel) = self.tunnels.get(&sa.interface_id) else {
                    return self.of_host.extend((self.of_host.len() < MAX_SAS_OF_HOST).then_some(sa.address));
                };
                let is_fresh = tunnel.has_been_followed && tunnel.kernel_link.is_none() && !sa.is_used;
                let key = self.note_key(&sa, is_fresh, now);
                self.change(sa.interface_id, |tunnel| tunnel.add_sa(*sa, key));
            }
            Message::SaDeleted(sa) => {
                self.tunnels.contains_key(&sa.interface_id).then(|| self.note_key(&sa, false, now));
                self.remove_sa(sa.address, sa.interface_id);
            }
            Message::SaExpired(address, interface_id) => self.remove_sa(address, interface_id),
            Message::Policy(policy) => self.change(policy.interface_id, |tunnel| tunnel.add_policy(*policy)),
            Message::PolicyDeleted(index, interface_id) => {
                self.change(interface_id, |tunnel| drop(tunnel.policies.remove(&index)))
            }
            Message::Flushed => self.needs_dump = true,
            Message::End { .. } => {}
        }
    }

    /// Replaces the copy with all SAs and policies. They may disagree during a rekey, until the next events.
    pub fn take_dump(&mut self, messages: Vec<Message>, now: Time) {
        self.of_host.clear();
        self.tunnels.values_mut().for_each(Tunnel::clear);
        messages.into_iter().for_each(|message| self.take_event(message, now));
        self.tunnels.values_mut().for_each(|tunnel| tunnel.has_been_followed = true);
        self.changed.extend(self.tunnels.keys());
        self.needs_dump = false;
    }

    pub fn forget_old_keys(&mut self, now: Time) {
        for id in self.tunnels.values().flat_map(Tunnel::key_ids) {
            self.keys.entry(id).and_modify(|key| key.last_seen = now);
        }
        self.keys.retain(|_, key| now.since(key.last_seen) < KEY_MEMORY);
    }

    pub fn knows(&self, id: &SaId) -> bool {
        self.keys.contains_key(id)
    }

    pub(super) fn is_fresh(&self, id: &SaId) -> bool {
        self.keys.get(id).is_some_and(|key| key.is_fresh)
    }

    pub fn fresh_sa(&self, wanted: SaId) -> Option<&KernelSa> {
        let view = self.view(self.keys.get(&wanted)?.interface_id)?;
        view.fresh_sas().find(|(id, _)| *id == wanted).map(|(_, sa)| sa)
    }

    pub(super) fn udp_port(&self) -> u16 {
        self.udp_port
    }

    /// Each key that is remembered, and whether it is fresh.
    pub fn export_keys(&self) -> Vec<(SaId, bool)> {
        self.keys.iter().map(|(id, key)| (*id, key.is_fresh)).collect()
    }

    /// The first dump tells whose each key is.
    pub fn import_keys(&mut self, keys: &[(SaId, bool)], now: Time) {
        self.keys = keys
            .iter()
            .map(|&(id, is_fresh)| (id, Key { is_fresh, last_seen: now, interface_id: 0 }))
            .collect();
    }

    pub fn view(&self, interface_id: u32) -> Option<TunnelView<'_>> {
        Some(TunnelView { follower: self, interface_id, tunnel: self.tunnels.get(&interface_id)? })
    }

    pub fn views(&self) -> impl Iterator<Item = TunnelView<'_>> {
        self.tunnels.keys().filter_map(|interface_id| self.view(*interface_id))
    }

    /// Returns which ESP the bypass ports must take. Also updates `udp_port`, as the IKE daemon uses one local port for
    /// all SAs.
    pub fn update_listeners(&mut self) -> Listeners {
        let ports: BTreeSet<_> = self.views().flat_map(|view| view.local_ports()).collect();
        if let Some(port) = ports.first().filter(|_| !ports.contains(&self.udp_port)) {
            self.udp_port = *port;
            self.changed.extend(self.tunnels.keys());
        }
        if self.tunnels.is_empty() {
            return Listeners::default();
        }
        // The far end chooses the SPI of the host's outbound SA, so it may equal one of our inbound SPIs. Ours wins.
        let mut numbers_of_host: BTreeSet<_> = self.of_host.iter().map(|address| address.spi).collect();
        if !numbers_of_host.is_empty() {
            self.views()
                .flat_map(|view| view.inbound_sas())
                .for_each(|it| _ = numbers_of_host.remove(&it.sa.address.spi));
        }
        Listeners { table: vec![Listener::Ip(IP_PROTOCOL), Listener::Udp(self.udp_port)], numbers_of_host }
    }
}
