//! Receives data messages. The checks keep the protocol's order: receiver index, session age, tag, replay. Only a
//! message that passes them all moves the endpoint and the timers.

use std::time::Duration;

use arrayvec::ArrayVec;
use lanegate_aead::{Cipher, Job, Key, TAG_LEN};
use lanegate_packet::ip::{V4_HEADER_LEN, V6_HEADER_LEN, ecn};
use lanegate_packet::replay::OpenWindow;
use lanegate_packet::tap::Layer;
use lanegate_packet::transport::UDP_HEADER_LEN;
use lanegate_packet::tunnel::{Context, Datagram, Inner, TunnelId};
use lanegate_packet::{DropReason, DropSink, Time};
use zerocopy::FromBytes;

use super::{CIPHER_BATCH, Event, EventKind, WireGuardData, move_all};
use crate::message::{Body, DATA, DATA_HEADER_LEN, DataHeader, HandshakeMessage, KEEPALIVE_LEN};
use crate::session::SessionId;
use crate::sharing::Sharing;
use crate::stray_filter::endpoint_of;

/// Ends a group's linked list of packets.
const END: u32 = u32::MAX;
/// The usual lengths of an IP packet's headers. The last is IPv6 with a fragment header.
const IP_HEADER_LENS: [usize; 3] = [V4_HEADER_LEN, V6_HEADER_LEN, V6_HEADER_LEN + 8];
const SHORTEST_LOOPED_LEN: usize = 2 * KEEPALIVE_LEN + V4_HEADER_LEN + UDP_HEADER_LEN;
/// A worker reports stray data about as often as one core can make initiations.
const STRAY_REPORT_COST: Duration = Duration::from_micros(100);
const STRAY_REPORT_BURST: u32 = 1000;

/// What is known of the datagram at the same position of the batch.
struct Packet {
    counter: u64,
    group: u32,
    next_in_group: u32,
    verdict: Verdict,
    /// The plaintext looks as if it held a data message.
    may_have_looped: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    /// Every packet starts so, until its tag has verified.
    BadTag,
    Authentic,
    Replayed,
    Accepted,
}

/// A batch's packets of one session. The state shared with other threads is touched once for all of them.
struct Group {
    /// A copy of the key costs less than counting a reference to the session.
    key: Key,
    session: SessionId,
    /// False if the session has ended by the time of the replay check.
    is_live: bool,
    tunnel: TunnelId,
    first: u32,
    last: u32,
}

#[derive(Default)]
pub struct Batch {
    datagrams: Vec<Datagram>,
    packets: Vec<Packet>,
    groups: Vec<Group>,
    /// The datagrams that do not join the batch, and why. They are here only so that their memory is reused.
    refused: Vec<Datagram>,
    reasons: Vec<DropReason>,
}

/// What a group's accepted packets add up to.
#[derive(Default)]
struct Totals {
    last: Option<usize>,
    bytes: usize,
    data_packets: usize,
    classes: u8,
}

/// The receiver index of whatever looks like a data message, in UDP, in this decrypted message.
#[inline(always)]
fn nested_receivers(message: &[u8]) -> impl Iterator<Item = u32> {
    IP_HEADER_LENS.into_iter().filter_map(|ip_len| {
        let udp_payload = message.get(DATA_HEADER_LEN + ip_len + UDP_HEADER_LEN..)?;
        let (inner, _) = DataHeader::ref_from_prefix(udp_payload).ok()?;
        (inner.kind == DATA).then(|| inner.receiver.get())
    })
}

impl WireGuardData {
    pub(super) fn group_by_session(
        &mut self,
        datagrams: &mut Vec<Datagram>,
        batch: &mut Batch,
        context: &mut Context,
    ) {
        let mut refused = std::mem::take(&mut batch.refused);
        refused.extend(datagrams.extract_if(.., |datagram| {
            self.look_up_key(datagram, batch, context).map_err(|reason| batch.reasons.push(reason)).is_err()
        }));
        move_all(datagrams, &mut batch.datagrams);
        for (datagram, reason) in refused.drain(..).zip(batch.reasons.drain(..)) {
            match reason {
                DropReason::UnknownMessage => self.punt_handshake(datagram, &mut context.sink),
                DropReason::UnknownSession => self.report_stray(datagram, context),
                _ => context.sink.discard_datagram(datagram, reason),
            }
        }
        batch.refused = refused;
    }

    /// Fails with `UnknownMessage` for all but a data message.
    #[inline(always)]
    fn look_up_key(
        &mut self,
        datagram: &Datagram,
        batch: &mut Batch,
        context: &mut Context,
    ) -> Result<(), DropReason> {
        let header = match DataHeader::read_from_prefix(&datagram.frame) {
            Ok((header, sealed)) if header.kind == DATA && sealed.len() >= TAG_LEN => header,
            _ => return Err(DropReason::UnknownMessage),
        };
        let group = self.inbound_group(header.receiver.get(), batch, context.now).inspect_err(|reason| {
            if *reason == DropReason::SessionExpired {
                context.sink.by_tunnel.add(self.indices.owner(header.receiver.get()), *reason, 1);
            }
        })?;
        let at = batch.packets.len() as u32;
        let before = std::mem::replace(&mut batch.groups[group as usize].last, at);
        if let Some(before) = batch.packets.get_mut(before as usize) {
            before.next_in_group = at;
        }
        let counter = header.counter.get();
        batch.packets.push(Packet {
            counter,
            group,
            next_in_group: END,
            verdict: Verdict::BadTag,
            may_have_looped: false,
        });
        Ok(())
    }

    #[cold]
    fn punt_handshake(&mut self, datagram: Datagram, sink: &mut DropSink) {
        let Some(body) = Body::parse(&datagram.frame) else {
            return sink.discard_datagram(datagram, DropReason::UnknownMessage);
        };
        let Datagram { frame, path, class } = datagram;
        self.punted.messages.push(HandshakeMessage { body, path, class });
        sink.recycle(frame);
    }

    #[cold]
    fn report_stray(&mut self, datagram: Datagram, Context { now, sink, .. }: &mut Context) {
        let is_within_rate = || self.stray_reports.take(*now, STRAY_REPORT_COST, STRAY_REPORT_BURST);
        if self
            .stray_filter
            .as_ref()
            .is_some_and(|it| it.claim(endpoint_of(&datagram.path), *now, is_within_rate))
        {
            self.punted.events.push(Event::StrayData(Box::new(datagram.path)));
        }
        sink.discard_datagram(datagram, DropReason::UnknownSession);
    }

    #[inline]
    fn inbound_group(&mut self, receiver: u32, batch: &mut Batch, now: Time) -> Result<u32, DropReason> {
        let matches = |group: &Group| group.session.local_index == receiver;
        if batch.groups.last().is_some_and(matches) {
            return Ok(batch.groups.len() as u32 - 1);
        }
        let tunnel = self.indices.owner(receiver);
        let Some(Some(peer)) = self.peers.get_mut(tunnel.index()) else {
            return Err(DropReason::UnknownSession);
        };
        if batch.groups.get(peer.group()).is_some_and(matches) {
            return Ok(peer.group() as u32);
        }
        peer.refresh_if_stale();
        let session = peer.session(receiver).ok_or(DropReason::UnknownSession)?;
        if !session.can_receive(now) {
            return Err(DropReason::SessionExpired);
        }
        let (key, first) = (session.receiving.key.clone(), batch.packets.len() as u32);
        batch.groups.push(Group { key, session: session.id(), is_live: false, tunnel, first, last: END });
        Ok(peer.set_group(batch.groups.len() - 1))
    }

    pub(super) fn check_groups(&mut self, batch: &mut Batch, now: Time) {
        for group in &mut batch.groups {
            // In a pipeline, another worker has found the session, and the tunnel may have gone to another peer since.
            let Some(Some(peer)) = self.peers.get_mut(group.tunnel.index()) else { continue };
            peer.refresh_if_stale();
            let session = peer.session(group.session.local_index);
            let Some(session) = session.filter(|it| it.id() == group.session && it.can_receive(now)) else {
                continue;
            };
            group.is_live = true;
            let window = session.receiving.window.open(self.sharing == Sharing::SeveralWorkers);
            let totals = group.check_replay(window, &mut batch.packets, &batch.datagrams);
            if let Some(last) = totals.last {
                self.on_accepted(group, &totals, &batch.datagrams[last], now);
            }
        }
    }

    /// Whether this decrypted message carries another data message of the same tunnel, because the peer's host has
    /// routed that into the tunnel. The inner message is authentic, so if it reached our socket, it would move the
    /// peer's endpoint to an address inside the tunnel. A match by chance needs 64 equal bits.
    #[cold]
    fn has_looped(&self, tunnel: TunnelId, message: &[u8]) -> bool {
        let Some(Some(peer)) = self.peers.get(tunnel.index()) else { return false };
        nested_receivers(message).any(|receiver| peer.session(receiver).is_some())
    }

    #[inline(always)]
    fn on_accepted(&mut self, group: &Group, totals: &Totals, last: &Datagram, now: Time) {
        let Group { session, tunnel, .. } = *group;
        let Some(Some(peer)) = self.peers.get_mut(tunnel.index()) else { return };
        let events = &mut self.punted.events;
        let uses_ecn = totals.classes & ecn::MASK != ecn::NOT_ECT;
        if peer.endpoint != Some(last.path) || (uses_ecn && !peer.supports_ecn) {
            peer.shared.update(|snapshot| {
                snapshot.endpoint = Some(last.path);
                snapshot.supports_ecn |= uses_ecn;
            });
            if peer.shared.activity.on_roamed() {
                events.push(Event::Peer(tunnel, EventKind::Roamed));
            }
        }
        if peer.is_next(session) && peer.shared.update(|snapshot| snapshot.keypairs.confirm(session)) {
            events.push(Event::Peer(tunnel, EventKind::Confirmed(session.local_index)));
            peer.join_backlog(tunnel, &mut self.backlog);
        }
        if peer.shared.activity.last_heard.note(now) {
            events.push(Event::Peer(tunnel, EventKind::Heard));
        }
        if peer.shared.activity.on_received(now, totals.bytes, totals.data_packets, self.sharing) {
            events.push(Event::Peer(tunnel, EventKind::TimerStarted));
        }
        peer.refresh_if_stale();
        if peer.current.as_ref().is_some_and(|current| current.needs_rekey_after_receiving(now)) {
            peer.request_handshake(tunnel, now, events);
        }
    }
}

impl Group {
    #[inline]
    fn check_replay(&self, mut window: OpenWindow, packets: &mut [Packet], datagrams: &[Datagram]) -> Totals {
        let mut totals = Totals::default();
        let mut at = self.first as usize;
        while let Some((packet, datagram)) = packets.get_mut(at).zip(datagrams.get(at)) {
            if packet.verdict == Verdict::Authentic {
                if window.accept(packet.counter) {
                    packet.verdict = Verdict::Accepted;
                    totals.last = Some(at);
                    totals.bytes += datagram.frame.len();
                    totals.data_packets += usize::from(datagram.frame.len() > KEEPALIVE_LEN);
                    totals.classes |= datagram.class;
                } else {
                    packet.verdict = Verdict::Replayed;
                }
            }
            at = packet.next_in_group as usize;
        }
        totals
    }
}

impl Batch {
    pub(super) fn decrypt(&mut self, cipher: &mut Cipher) {
        for (packets, datagrams) in
            self.packets.chunks_mut(CIPHER_BATCH).zip(self.datagrams.chunks_mut(CIPHER_BATCH))
        {
            let mut jobs = ArrayVec::<Job, CIPHER_BATCH>::new();
            jobs.extend(packets.iter().zip(datagrams.iter_mut()).map(|(packet, datagram)| {
                let (key, message) =
                    (&self.groups[packet.group as usize].key, &mut datagram.frame[DATA_HEADER_LEN..]);
                Job::new(key, packet.counter, message).expect("`look_up_key` has checked that there is a tag")
            }));
            cipher.open(&mut jobs);
            for (job, packet) in jobs.iter().zip(packets.iter_mut()) {
                packet.verdict = if job.is_authentic() { Verdict::Authentic } else { Verdict::BadTag };
            }
            drop(jobs);
            // This is done here because any thread can, while the plaintext is in its cache.
            for (packet, Datagram { frame, .. }) in packets.iter_mut().zip(datagrams) {
                packet.may_have_looped =
                    frame.len() >= SHORTEST_LOOPED_LEN && nested_receivers(frame).next().is_some();
            }
        }
    }

    pub(super) fn deliver(&mut self, data: &WireGuardData, out: &mut Vec<Inner>, sink: &mut DropSink) {
        for (datagram, &Packet { group, verdict, may_have_looped, .. }) in
            self.datagrams.drain(..).zip(&self.packets)
        {
            let unwrapped = |Datagram { mut frame, class, .. }: Datagram| {
                frame.truncate(frame.len() - TAG_LEN);
                frame.pull_front(DATA_HEADER_LEN);
                Inner { frame, tunnel: self.groups[group as usize].tunnel, ecn: class & ecn::MASK }
            };
            match verdict {
                Verdict::Accepted if datagram.frame.len() == KEEPALIVE_LEN => sink.recycle(datagram.frame),
                Verdict::Accepted
                    if may_have_looped
                        && data.has_looped(self.groups[group as usize].tunnel, &datagram.frame) =>
                {
                    sink.discard_inner(unwrapped(datagram), DropReason::RoutingLoop)
                }
                Verdict::Accepted => out.push(unwrapped(datagram)),
                Verdict::BadTag => {
                    if let Group { is_live: true, tunnel, .. } = self.groups[group as usize] {
                        sink.by_tunnel.add(tunnel, DropReason::BadTag, 1);
                    }
                    sink.discard_datagram(datagram, DropReason::BadTag)
                }
                Verdict::Replayed => sink.discard_inner(unwrapped(datagram), DropReason::Replayed),
                // The session ended between decryption and the replay check, perhaps with its tunnel.
                Verdict::Authentic => {
                    let Inner { frame, tunnel, .. } = unwrapped(datagram);
                    sink.discard_as(Layer::Inner(tunnel), frame, DropReason::SessionExpired)
                }
            }
        }
        self.packets.clear();
        self.groups.clear();
    }
}
