//! A node of a pool, whose nodes share a key and a *service address*. A *client* is a peer that sends to that address.
//!
//! The network decides which node gets a client's packets. So a node calls a client only while those come to it: any
//! other handshake would disturb the client's session with another node.

use std::collections::HashMap;
use std::time::Duration;

use lanegate_packet::tunnel::TunnelId;
use lanegate_packet::{Address, Path, Time, Via};

use super::peer::Peer;
use super::{Timestamps, WireGuardControl, peer_mut};
use crate::data::Command;
use crate::stray_filter::{Endpoint, StrayFilter, endpoint_of};

/// How long after its last handshake a client's endpoint is recognised.
pub const ENDPOINT_LIFETIME: Duration = Duration::from_secs(600);
/// Stray data is ignored while the client also sends on our session, as it is then late or forged.
const QUIET_TIME: Duration = Duration::from_millis(600);
/// The least time between two calls of a client. After one that it has not answered, REKEY_TIMEOUT applies.
const CALL_GAP: Duration = Duration::from_secs(1);

/// Who has seen a client at an endpoint.
#[derive(Clone, Copy)]
pub enum Witness {
    ThisNode,
    OtherNode,
}

#[derive(Default)]
pub struct Client {
    /// For each witness, the endpoint and until when it is recognised.
    endpoints: [Option<(Endpoint, Time)>; 2],
    next_call: Time,
    /// Where the next initiation goes. Stray data is not authenticated, so it must not move the peer's own endpoint.
    call: Option<Path>,
}

pub struct Service {
    addresses: Vec<Address>,
    clients: HashMap<Endpoint, TunnelId>,
    filter: StrayFilter,
}

impl Service {
    fn forget(&mut self, endpoint: Endpoint, tunnel: TunnelId) {
        if self.clients.get(&endpoint) == Some(&tunnel) {
            self.clients.remove(&endpoint);
        }
    }

    pub fn forget_client(&mut self, tunnel: TunnelId, peer: &Peer) {
        let endpoints = peer.client.iter().flat_map(|client| client.endpoints).flatten();
        endpoints.for_each(|(endpoint, _)| self.forget(endpoint, tunnel));
    }
}

impl Peer {
    pub fn is_being_called(&self) -> bool {
        self.client.as_ref().is_some_and(|client| client.call.is_some())
    }

    pub fn take_call(&mut self) -> Option<Path> {
        self.client.as_mut()?.call.take()
    }
}

impl WireGuardControl {
    /// Must be called before any peer is added, and only once.
    pub fn set_service_addresses(&mut self, addresses: Vec<Address>) {
        let filter = StrayFilter::new();
        self.command(Command::SetStrayFilter(filter.clone()));
        self.service = Some(Service { addresses, clients: HashMap::new(), filter });
    }

    pub(super) fn is_client_path(&self, path: &Path) -> bool {
        path.via == Via::Udp && self.service.as_ref().is_some_and(|it| it.addresses.contains(&path.local))
    }

    /// Notes the peer's present endpoint, if it is a client.
    pub(super) fn recognise_endpoint(&mut self, tunnel: TunnelId, now: Time) {
        let peer = peer_mut(&mut self.peers, tunnel).filter(|_| self.service.is_some());
        let path = peer.and_then(|peer| peer.shared.lock().snapshot.endpoint);
        if let Some(path) = path.filter(|path| self.is_client_path(path)) {
            self.recognise(tunnel, Witness::ThisNode, endpoint_of(&path), now + ENDPOINT_LIFETIME);
        }
    }

    fn recognise(&mut self, tunnel: TunnelId, witness: Witness, endpoint: Endpoint, until: Time) {
        let (Some(service), Some(peer)) = (&mut self.service, peer_mut(&mut self.peers, tunnel)) else {
            return;
        };
        let endpoints = &mut peer.client.get_or_insert_default().endpoints;
        if let Some((earlier, _)) = endpoints[witness as usize].replace((endpoint, until))
            && endpoints.iter().flatten().all(|(known, _)| *known != earlier)
        {
            service.forget(earlier, tunnel);
        }
        service.clients.insert(endpoint, tunnel);
        service.filter.admit(endpoint);
    }

    /// Takes what another node has saved of a client, whose last handshake there was `age` ago.
    pub fn learn_from_other_node(
        &mut self,
        tunnel: TunnelId,
        path: &Path,
        timestamps: &Timestamps,
        age: Duration,
        now: Time,
    ) {
        peer_mut(&mut self.peers, tunnel).into_iter().for_each(|peer| peer.raise_timestamps(timestamps));
        self.recognise(
            tunnel,
            Witness::OtherNode,
            endpoint_of(path),
            now + ENDPOINT_LIFETIME.saturating_sub(age),
        );
    }

    /// Calls the client that has sent stray data, as it would need 15 s to notice that its session is not here.
    pub(super) fn on_stray_data(&mut self, path: Path, now: Time) -> Option<()> {
        let (service, endpoint) = (self.service.as_ref()?, endpoint_of(&path));
        service.filter.release(endpoint, now);
        let tunnel = *service.clients.get(&endpoint).filter(|_| self.is_client_path(&path))?;
        let peer =
            peer_mut(&mut self.peers, tunnel).filter(|peer| !peer.was_heard_within(QUIET_TIME, now))?;
        let client = peer.client.as_mut().filter(|client| now >= client.next_call)?;
        client.endpoints.iter().flatten().find(|(known, until)| *known == endpoint && now < *until)?;
        // A handshake in progress needs no help.
        if peer.timers.unanswered == 0 && peer.unconfirmed_responses == 0 {
            peer.timers.allow_initiation();
        }
        if peer.timers.may_initiate(now) {
            (client.next_call, client.call) = (now + CALL_GAP, Some(path));
            peer.await_arrival();
            self.queue_initiation(tunnel, now);
        }
        Some(())
    }

    /// Where an initiation may go now, if anywhere.
    pub(super) fn path_to_call(&mut self, tunnel: TunnelId, now: Time) -> Option<Path> {
        let peer = peer_mut(&mut self.peers, tunnel)?;
        let (call, endpoint) = (peer.take_call(), peer.shared.lock().snapshot.endpoint);
        let (is_here, path) = (peer.was_heard_recently(now), call.or(endpoint)?);
        if !peer.timers.may_initiate(now) {
            return None;
        }
        // An initiation that was never followed by data may be a replay, sent to this node's own address.
        let is_unproven = peer.unconfirmed_responses > 0 && self.service.is_some();
        if call.is_some() || is_here || !(is_unproven || self.is_client_path(&path)) {
            return Some(path);
        }
        // We may not call this client, so drop the packets that wait for a handshake.
        let lost = peer_mut(&mut self.peers, tunnel)?.shared.lock().staged.clear();
        self.count_unsent(tunnel, lost);
        None
    }
}
