//! When a handshake may start, and what each handshake message does to a peer. The cryptography is in `noise`.

use std::sync::Arc;

use lanegate_packet::ip::ecn;
use lanegate_packet::tunnel::{ControlOutput, TunnelId};
use lanegate_packet::{DropReason, Now, Path, Time, Via};
use zerocopy::IntoBytes;

use super::noise::{Pending, UnverifiedInitiation};
use super::peer::Peer;
use super::{HandshakeFailure, UnknownSender, WireGuardControl, peer_mut};
use crate::data::Command;
use crate::limits::MIN_INITIATION_GAP;
use crate::message::{Body, CookieReply, HANDSHAKE_CLASS, HandshakeMessage, Initiation, Mac, Response};
use crate::session::{Role, Session};

impl WireGuardControl {
    /// Sends an initiation, unless we have just sent a handshake message or cannot make one.
    pub(super) fn initiate(&mut self, tunnel: TunnelId, now: Now) -> Option<()> {
        if !self.up || self.identity.is_none() || peer_mut(&mut self.peers, tunnel)?.is_disabled {
            return None;
        }
        let path = self.path_to_call(tunnel, now.time)?;
        let peer = peer_mut(&mut self.peers, tunnel)?;
        peer.timers.on_initiation_begun(now.time);
        peer.pending = None;
        let index = self.draw_index(tunnel);
        let peer = peer_mut(&mut self.peers, tunnel)?;
        let (us, _) = self.identity.as_ref()?;
        let Some(static_secret) = peer.static_secret(us) else {
            self.note_refusal(tunnel, HandshakeFailure::WeakKey);
            return None;
        };
        let timestamp = peer.clock.next(now.wall);
        let (pending, mut message) =
            Pending::initiate(us, &peer.public, &static_secret, self.entropy.ephemeral(), timestamp, index)?;
        peer.pending = Some(Box::new(pending));
        self.changed.insert(tunnel);
        peer.timers.on_initiation_sent(now.time, self.entropy.jitter());
        self.outputs.push(finish_message(peer, message.as_mut_bytes(), path, now.time));
        Some(())
    }

    /// Draws our index for a new handshake: a random one whose slot in the table is free.
    fn draw_index(&mut self, tunnel: TunnelId) -> u32 {
        loop {
            let index = self.entropy.word();
            let owner = peer_mut(&mut self.peers, self.indices.owner(index));
            let shares_slot = |held: u32| self.indices.slot(held) == self.indices.slot(index);
            if !owner.is_some_and(|owner| owner.indices().any(shares_slot)) {
                self.indices.assign(index, tunnel);
                return index;
            }
        }
    }

    pub(super) fn receive(&mut self, now: Now, message: &HandshakeMessage) -> Result<(), DropReason> {
        let tunnel = match &message.body {
            Body::CookieReply(reply) => return self.on_cookie_reply(reply, now.time),
            Body::Initiation(body) => {
                self.check_macs(body.as_bytes(), body.sender.get(), &body.macs[0], &message.path, now.time)?;
                self.on_initiation(body, message, now)?
            }
            Body::Response(body) => {
                self.check_macs(body.as_bytes(), body.sender.get(), &body.macs[0], &message.path, now.time)?;
                self.on_response(body, message, now)?
            }
        };
        self.changed.insert(tunnel);
        self.recognise_endpoint(tunnel, now.time);
        self.reschedule(tunnel, now.time);
        Ok(())
    }

    /// The cheap checks before any key agreement: mac1, and under load mac2 and the rate limit.
    fn check_macs(
        &mut self,
        bytes: &[u8],
        sender: u32,
        mac1: &Mac,
        path: &Path,
        now: Time,
    ) -> Result<(), DropReason> {
        let (_, checker) = self.identity.as_mut().filter(|_| self.up).ok_or(DropReason::NotForUs)?;
        if !checker.has_valid_mac1(bytes) {
            return Err(DropReason::BadMac1);
        }
        if now >= self.under_load_until {
            return Ok(());
        }
        // A TCP connection has proven its address already, and the TCP underlay trusts any connection that we answer.
        if path.via == Via::Udp
            && let Some(cookie) = checker.check_mac2(bytes, path, now, &mut self.entropy)
        {
            let message = checker.reply(cookie, sender, mac1, &mut self.entropy).as_bytes().to_vec();
            self.outputs.push(ControlOutput::Send { message, path: *path, class: 0, is_expendable: true });
            return Err(DropReason::CookieNeeded);
        }
        self.limiter.allow(path.remote, now).then_some(()).ok_or(DropReason::HandshakeRateLimited)
    }

    fn on_initiation(
        &mut self,
        body: &Initiation,
        message: &HandshakeMessage,
        Now { time: now, wall }: Now,
    ) -> Result<TunnelId, DropReason> {
        let (us, _) = self.identity.as_ref().ok_or(DropReason::NotForUs)?;
        let unverified = UnverifiedInitiation::read(us, body).ok_or(DropReason::BadHandshake)?;
        let Some(&tunnel) = self.by_key.get(&unverified.peer) else {
            self.unknown_senders.unknown =
                Some((UnknownSender { path: message.path, seen: wall }, unverified.peer));
            return Err(DropReason::UnknownPeer);
        };
        let peer = peer_mut(&mut self.peers, tunnel).ok_or(DropReason::UnknownPeer)?;
        let verified = peer
            .static_secret(us)
            .and_then(|secret| unverified.verify(&secret))
            .ok_or(DropReason::BadHandshake)?;
        if peer.is_replay(verified.timestamp) {
            self.note_refusal(tunnel, HandshakeFailure::StaleTimestamp);
            return Err(DropReason::StaleTimestamp);
        }
        if now < peer.accept_from {
            return Err(DropReason::HandshakeRateLimited);
        }
        peer.accept_timestamp(verified.timestamp, wall);
        // The timestamp counts all the same, so that this initiation cannot be replayed once the peer is enabled.
        if peer.is_disabled {
            self.tunnel_drops.add(tunnel, DropReason::PeerDisabled, 1);
            return Err(DropReason::PeerDisabled);
        }
        peer.accept_from = now + MIN_INITIATION_GAP;
        peer.pending = None;

        let index = self.draw_index(tunnel);
        let peer = peer_mut(&mut self.peers, tunnel).ok_or(DropReason::UnknownPeer)?;
        let (keys, mut response) = verified
            .respond(&peer.preshared, self.entropy.ephemeral(), index)
            .ok_or(DropReason::BadHandshake)?;
        let session = Session::new(keys, Role::Responder, index, body.sender.get(), now);
        if install(peer, session, message, size_of::<Initiation>(), now) {
            self.outputs.push(ControlOutput::Command(Command::Refresh(tunnel)));
        }
        peer.refusal = None;
        peer.unconfirmed_responses = peer.unconfirmed_responses.saturating_add(1);
        peer.timers.on_response_sent(now, self.entropy.jitter());
        self.outputs.push(finish_message(peer, response.as_mut_bytes(), message.path, now));
        Ok(tunnel)
    }

    fn on_response(
        &mut self,
        body: &Response,
        message: &HandshakeMessage,
        now: Now,
    ) -> Result<TunnelId, DropReason> {
        let (us, _) = self.identity.as_ref().ok_or(DropReason::NotForUs)?;
        let index = body.receiver.get();
        let tunnel = self.indices.owner(index);
        let peer = peer_mut(&mut self.peers, tunnel).ok_or(DropReason::UnknownSession)?;
        let pending =
            peer.pending.as_ref().filter(|it| it.index == index).ok_or(DropReason::UnknownSession)?;
        let Some(keys) = pending.complete(us, &peer.preshared, body) else {
            self.note_refusal(tunnel, HandshakeFailure::BadResponse);
            return Err(DropReason::BadHandshake);
        };
        peer.pending = None;
        let session = Session::new(keys, Role::Initiator, index, body.sender.get(), now.time);
        if install(peer, session, message, size_of::<Response>(), now.time) {
            self.outputs.push(ControlOutput::Command(Command::Refresh(tunnel)));
        }
        peer.on_handshake_complete(now.wall);
        // The responder cannot use the session until it has received a data message on it.
        self.send_keepalive(tunnel, now.time);
        Ok(tunnel)
    }

    fn on_cookie_reply(&mut self, reply: &CookieReply, now: Time) -> Result<(), DropReason> {
        let index = reply.receiver.get();
        let peer = peer_mut(&mut self.peers, self.indices.owner(index));
        let peer = peer.filter(|peer| peer.has_index(index)).ok_or(DropReason::UnknownSession)?;
        peer.cookie.store(reply, &peer.public, now).ok_or(DropReason::BadHandshake)
    }
}

/// Writes the MACs on an initiation or a response, and counts it as sent.
fn finish_message<Command>(
    peer: &mut Peer,
    message: &mut [u8],
    path: Path,
    now: Time,
) -> ControlOutput<Command> {
    peer.cookie.write_macs(message, &peer.public, now);
    peer.shared.activity.on_handshake_sent(now, message.len());
    ControlOutput::Send { message: message.to_vec(), path, class: HANDSHAKE_CLASS, is_expendable: false }
}

/// Gives the peer the session that `message`, of `len` bytes, has completed, and counts that message as received.
/// Returns whether an earlier session has ended to make room.
fn install(
    peer: &mut Peer,
    session: Arc<Session>,
    message: &HandshakeMessage,
    len: usize,
    now: Time,
) -> bool {
    let has_ended_one = peer.shared.update(|snapshot| {
        snapshot.endpoint = Some(message.path);
        // The implementations that set this DSCP on their handshakes are also those that propagate ECN.
        snapshot.supports_ecn = message.class & !ecn::MASK == HANDSHAKE_CLASS;
        let before = snapshot.keypairs.iter().count();
        snapshot.keypairs.install(session);
        snapshot.keypairs.iter().count() <= before
    });
    peer.shared.activity.on_handshake_received(now, len);
    peer.timers.on_keypair_derived(now);
    peer.fallback = None;
    // A peer that only renews its keys has just sent data. After a silence it may have been at another node.
    if !peer.was_heard_recently(now) {
        peer.await_arrival();
    }
    has_ended_one
}
