//! Gives the sessions, handshakes and timers to the next process in an upgrade, and takes them from the last.

use std::time::Duration;

use lanegate_handover::wireguard::{self as record, Refusal};
use lanegate_handover::{Mismatch, Moment};
use lanegate_packet::Time;
use lanegate_packet::tunnel::TunnelId;

use super::noise::Pending;
use super::peer::Peer;
use super::presence::Presence;
use super::timestamp::Timestamp;
use super::{HandshakeFailure, WireGuardControl, peer_mut};
use crate::data::Command;
use crate::indices::IndexTable;
use crate::session::{Keypairs, Session};
use crate::shared_peer::Snapshot;
use crate::staged::Budget;

/// Any later timestamp of ours is taken as this one, so that adding to it cannot overflow.
const LATEST_TIMESTAMP: Duration = Duration::from_secs(1 << 40);

impl Peer {
    fn export(&self, tunnel: u32) -> record::Peer {
        let state = self.shared.lock();
        let Snapshot { keypairs: Keypairs { previous, current, next }, endpoint, supports_ecn } =
            &state.snapshot;
        let refusal = self.refusal.and_then(|refusal| match refusal {
            HandshakeFailure::StaleTimestamp => Some(Refusal::StaleTimestamp),
            HandshakeFailure::BadResponse => Some(Refusal::BadResponse),
            HandshakeFailure::WeakKey => Some(Refusal::WeakKey),
            // These follow from the counts of messages.
            HandshakeFailure::Unconfirmed | HandshakeFailure::Unanswered | HandshakeFailure::Silent => None,
        });
        let handshakes = record::Handshakes {
            their_timestamps: [self.newest_timestamp.0, self.future_timestamp.0],
            our_timestamp: self.clock.earliest,
            last_complete: self.last_handshake,
            has_connected: self.has_connected,
            is_needed: self.needs_handshake,
            refusal,
            unconfirmed_responses: self.unconfirmed_responses,
            last_mac1: self.cookie.last_mac1,
            cookie: self.cookie.cookie.map(|(cookie, received)| (cookie, Moment::from(received))),
        };
        record::Peer {
            tunnel,
            public_key: self.public.0,
            endpoint: endpoint.map(Into::into),
            fallback: self.fallback.as_deref().map(|path| (*path).into()),
            supports_ecn: *supports_ecn,
            sessions: [previous, current, next].map(|it| it.as_ref().map(|it| Box::new(it.export()))),
            initiation: self.pending.as_ref().map(|pending| Box::new(pending.export())),
            handshakes,
            timers: self.timers.export(),
            traffic: self.shared.activity.export(),
            awaits_arrival: self.shared.activity.last_heard.get().is_none(),
            presence: self.latest_presence().map(|it| (it.since, it.heard.into())),
            staged: state.staged.packets().map(|packet| (packet.bytes.to_vec(), packet.ecn)).collect(),
        }
    }

    fn import(&mut self, record: &record::Peer, budget: &Budget) {
        let [previous, current, next] =
            record.sessions.each_ref().map(|it| it.as_deref().map(Session::import));
        self.shared.update(|snapshot| {
            snapshot.keypairs.clear();
            let (keypairs, endpoint) =
                (Keypairs { previous, current, next }, record.endpoint.map(Into::into));
            *snapshot = Snapshot { keypairs, endpoint, supports_ecn: record.supports_ecn };
        });
        for (bytes, ecn) in &record.staged {
            self.shared.lock().staged.push(bytes, *ecn, None, budget);
        }
        self.shared.activity.import(&record.traffic);
        self.presence = record.presence.map(|(since, heard)| Presence { since, heard: heard.into() });
        self.presence
            .filter(|_| !record.awaits_arrival)
            .map(|presence| self.shared.activity.last_heard.note(presence.heard));
        self.timers.import(&record.timers);
        self.fallback = record.fallback.map(|path| Box::new(path.into()));
        self.pending = record.initiation.as_deref().map(|it| Box::new(Pending::import(it)));

        let handshakes = &record.handshakes;
        [self.newest_timestamp, self.future_timestamp] = handshakes.their_timestamps.map(Timestamp);
        self.clock.earliest = handshakes.our_timestamp.min(LATEST_TIMESTAMP);
        self.last_handshake = handshakes.last_complete;
        (self.has_connected, self.needs_handshake) = (handshakes.has_connected, handshakes.is_needed);
        self.refusal = handshakes.refusal.map(|refusal| match refusal {
            Refusal::StaleTimestamp => HandshakeFailure::StaleTimestamp,
            Refusal::BadResponse => HandshakeFailure::BadResponse,
            Refusal::WeakKey => HandshakeFailure::WeakKey,
        });
        self.unconfirmed_responses = handshakes.unconfirmed_responses;
        self.cookie.last_mac1 = handshakes.last_mac1;
        self.cookie.cookie = handshakes.cookie.map(|(cookie, received)| (cookie, received.into()));
    }
}

impl WireGuardControl {
    /// Changes nothing. The workers must be paused, and whoever uses the result must know that they stay so: two
    /// processes that send on one session would repeat nonces.
    #[inline(never)]
    pub fn export(&self) -> record::State {
        let peers = (0..).zip(&self.peers).filter_map(|(tunnel, peer)| Some(peer.as_ref()?.export(tunnel)));
        record::State {
            index_slots: self.indices.slots() as u32,
            cookie_secret: self.identity.as_ref().map(|(_, checker)| checker.export()),
            peers: peers.collect(),
        }
    }

    /// For a control plane that has the exporter's keys and peers, and has never been up. If `is_up`, it comes up
    /// without the keepalives and handshakes of [`Self::set_up`].
    #[inline(never)]
    pub fn import(&mut self, state: &record::State, is_up: bool, now: Time) -> Result<(), Mismatch> {
        let is_known = |record: &record::Peer| {
            let peer = self.peers.get(record.tunnel as usize).and_then(Option::as_ref);
            peer.is_some_and(|peer| peer.public.0 == record.public_key)
        };
        let is_each_once = state.peers.is_sorted_by(|one, next| one.tunnel < next.tunnel);
        if state.peers.len() != self.by_key.len() || !is_each_once || !state.peers.iter().all(is_known) {
            return Err(Mismatch("it has other peers"));
        }
        let slots = state.index_slots as usize;
        if slots > self.indices.slots() {
            self.indices =
                IndexTable::with_slots(slots).ok_or(Mismatch("its table of indices is impossible"))?;
            self.command(Command::SetIndices(self.indices.clone()));
        }
        if let Some(((_, checker), secret)) = self.identity.as_mut().zip(state.cookie_secret.as_ref()) {
            checker.import(secret);
        }
        self.up = is_up;
        for record in &state.peers {
            let tunnel = TunnelId(record.tunnel);
            let Some(peer) = peer_mut(&mut self.peers, tunnel) else { continue };
            peer.import(record, &self.budget);
            peer.indices().for_each(|index| self.indices.assign(index, tunnel));
            // Without a session the staged packets go on waiting, and a flush would ask for another handshake.
            let has_session =
                peer.shared.lock().snapshot.keypairs.current.as_ref().is_some_and(|it| it.can_send(now));
            if has_session && !record.staged.is_empty() {
                self.command(Command::Flush(tunnel));
            }
            self.moved.extend(record.presence.map(|_| tunnel));
            self.recognise_endpoint(tunnel, now);
            if record.timers.is_initiation_due {
                self.queue_initiation(tunnel, now);
            }
            self.reschedule(tunnel, now);
        }
        Ok(())
    }
}
