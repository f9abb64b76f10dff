//! The device's part in handshakes: who may start one, and what follows from each message.

use std::sync::Arc;
use std::time::Duration;

use lanegate_packet::ip::ecn;
use lanegate_packet::tunnel::{ControlOutput, TunnelId};
use lanegate_packet::{DropReason, Now, Path, Time, Via};
use zerocopy::IntoBytes;

use super::noise::{Claimed, Pending};
use super::peer::Peer;
use super::{HandshakeFailure, Stranger, WireGuardControl, peer_mut};
use crate::limits::MIN_INITIATION_GAP;
use crate::message::{Body, CookieReply, HANDSHAKE_CLASS, HandshakeMessage, Initiation, Mac, Response};
use crate::session::{Role, Session};

/// We count as under load for this long after the queue was crowded.
const LOAD_HOLD: Duration = Duration::from_secs(1);

impl WireGuardControl {
    /// Sends an initiation, unless we have just sent a handshake message or cannot make one.
    pub(super) fn initiate(&mut self, tunnel: TunnelId, now: Now) -> Option<()> {
        let peer = peer_mut(&mut self.peers, tunnel)?;
        let path = peer.link.lock().snapshot.endpoint?;
        if !self.up || self.identity.is_none() || !peer.timers.pass_gate(now.time) {
            return None;
        }
        peer.pending = None;
        let index = self.draw_index(tunnel);
        let (peer, (us, _)) = (peer_mut(&mut self.peers, tunnel)?, self.identity.as_ref()?);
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
        self.outputs.push(sign(peer, message.as_mut_bytes(), path, now.time));
        Some(())
    }

    fn draw_index(&mut self, tunnel: TunnelId) -> u32 {
        loop {
            let index = self.entropy.word();
            let owner = peer_mut(&mut self.peers, self.indices.owner(index));
            if !owner.is_some_and(|owner| {
                owner.indices().any(|held| self.indices.slot(held) == self.indices.slot(index))
            }) {
                self.indices.assign(index, tunnel);
                return index;
            }
        }
    }

    pub(super) fn receive(
        &mut self,
        now: Now,
        message: &HandshakeMessage,
        crowded: bool,
    ) -> Result<(), DropReason> {
        if crowded {
            self.under_load_until = now.time + LOAD_HOLD;
        }
        let tunnel = match &message.body {
            Body::CookieReply(reply) => return self.on_cookie_reply(reply, now.time),
            Body::Initiation(body) => {
                self.screen(body.as_bytes(), body.sender.get(), &body.macs[0], &message.path, now.time)?;
                self.on_initiation(body, message, now)?
            }
            Body::Response(body) => {
                self.screen(body.as_bytes(), body.sender.get(), &body.macs[0], &message.path, now.time)?;
                self.on_response(body, message, now)?
            }
        };
        self.changed.insert(tunnel);
        self.reschedule(tunnel, now.time);
        Ok(())
    }

    /// The cheap checks that come before any key agreement.
    fn screen(
        &mut self,
        bytes: &[u8],
        sender: u32,
        mac1: &Mac,
        path: &Path,
        now: Time,
    ) -> Result<(), DropReason> {
        let (_, doorkeeper) = self.identity.as_mut().filter(|_| self.up).ok_or(DropReason::NotForUs)?;
        if !doorkeeper.has_valid_mac1(bytes) {
            return Err(DropReason::BadMac1);
        }
        if now >= self.under_load_until {
            return Ok(());
        }
        // A TCP connection has proven its address already, and its carrier trusts those that we answer.
        if path.via == Via::Udp
            && let Some(cookie) = doorkeeper.missing_cookie(bytes, path, now, &mut self.entropy)
        {
            let message = doorkeeper.reply(cookie, sender, mac1, &mut self.entropy).as_bytes().to_vec();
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
        let claim = Claimed::read(us, body).ok_or(DropReason::BadHandshake)?;
        let Some(&tunnel) = self.by_key.get(&claim.peer) else {
            self.strangers.unknown = Some((Stranger { path: message.path, seen: wall }, claim.peer));
            return Err(DropReason::UnknownPeer);
        };
        let peer = peer_mut(&mut self.peers, tunnel).ok_or(DropReason::UnknownPeer)?;
        let proof =
            peer.static_secret(us).and_then(|secret| claim.prove(&secret)).ok_or(DropReason::BadHandshake)?;
        if proof.timestamp <= peer.newest_timestamp {
            self.note_refusal(tunnel, HandshakeFailure::StaleTimestamp);
            return Err(DropReason::StaleTimestamp);
        }
        if now < peer.next_initiation_allowed {
            return Err(DropReason::HandshakeRateLimited);
        }
        (peer.newest_timestamp, peer.next_initiation_allowed) = (proof.timestamp, now + MIN_INITIATION_GAP);
        peer.pending = None;

        let index = self.draw_index(tunnel);
        let peer = peer_mut(&mut self.peers, tunnel).ok_or(DropReason::UnknownPeer)?;
        let (keys, mut response) = proof
            .respond(&peer.preshared, self.entropy.ephemeral(), index)
            .ok_or(DropReason::BadHandshake)?;
        let session = Session::new(keys, Role::Responder, index, body.sender.get(), now);
        install(peer, session, message, size_of::<Initiation>(), now);
        (peer.refusal, peer.unconfirmed_responses) = (None, peer.unconfirmed_responses.saturating_add(1));
        peer.timers.on_response_sent(now, self.entropy.jitter());
        self.outputs.push(sign(peer, response.as_mut_bytes(), message.path, now));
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
        install(peer, session, message, size_of::<Response>(), now.time);
        peer.on_handshake_complete(now.wall);
        // The responder cannot send until it has heard from us.
        self.send_keepalive(tunnel, now.time);
        Ok(tunnel)
    }

    fn on_cookie_reply(&mut self, reply: &CookieReply, now: Time) -> Result<(), DropReason> {
        let index = reply.receiver.get();
        let peer = peer_mut(&mut self.peers, self.indices.owner(index));
        let peer =
            peer.filter(|peer| peer.indices().any(|held| held == index)).ok_or(DropReason::UnknownSession)?;
        peer.cookies.store(reply, &peer.public, now).ok_or(DropReason::BadHandshake)
    }
}

fn sign<Command>(peer: &mut Peer, message: &mut [u8], path: Path, now: Time) -> ControlOutput<Command> {
    peer.cookies.sign(message, &peer.public, now);
    peer.link.activity.owed_reply.cancel();
    peer.link.activity.on_sent(now, message.len(), false);
    ControlOutput::Send { message: message.to_vec(), path, class: HANDSHAKE_CLASS, is_expendable: false }
}

fn install(peer: &mut Peer, session: Arc<Session>, message: &HandshakeMessage, len: usize, now: Time) {
    peer.link.update(|shared| {
        shared.keypairs.install(session);
        shared.endpoint = Some(message.path);
        // The implementations that mark their handshakes are those that handle ECN.
        shared.knows_ecn = message.class & !ecn::MASK == HANDSHAKE_CLASS;
    });
    peer.link.activity.on_received(now, len, 0);
    peer.timers.on_keypair_derived(now);
    peer.fallback = None;
}
