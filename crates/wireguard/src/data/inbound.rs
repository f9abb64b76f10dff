//! Receiving, in the protocol's order: index, key age, tag, replay, and only then roaming and timers.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use arrayvec::ArrayVec;
use lanegate_aead::{Cipher, Job, TAG_LEN};
use lanegate_packet::ip::ecn;
use lanegate_packet::tunnel::{Context, Datagram, Inner, TunnelId};
use lanegate_packet::{DropReason, DropSink, Time};
use zerocopy::FromBytes;

use super::{CIPHER_BATCH, Event, Fact, WireGuardData};
use crate::message::{Body, DATA, DATA_HEADER_LEN, DataHeader, HandshakeMessage, KEEPALIVE_LEN};
use crate::session::Session;

const END: u32 = u32::MAX;

struct Packet {
    datagram: Datagram,
    counter: u64,
    group: u32,
    next_in_group: u32,
    verdict: Verdict,
}

#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    Forged,
    Authentic,
    Replayed,
    Accepted,
}

/// The packets of one session. Shared state is touched once for all of them.
struct Group {
    session: Arc<Session>,
    receiver_index: u32,
    tunnel: TunnelId,
    first: u32,
    last: u32,
}

#[derive(Default)]
pub struct Batch {
    packets: Vec<Packet>,
    groups: Vec<Group>,
}

/// What a group's accepted packets add up to.
#[derive(Default)]
struct Tally {
    last: Option<usize>,
    bytes: usize,
    data_packets: usize,
    classes: u8,
}

impl WireGuardData {
    #[inline]
    pub(super) fn admit_one(&mut self, datagram: Datagram, batch: &mut Batch, context: &mut Context) {
        let header = match DataHeader::read_from_prefix(&datagram.frame) {
            Ok((header, sealed)) if header.kind == DATA && sealed.len() >= TAG_LEN => header,
            _ => return self.punt_handshake(datagram, &mut context.sink),
        };
        let group = match self.inbound_group(header.receiver.get(), batch, context.now) {
            Ok(group) => group,
            Err(reason) => return context.sink.discard_datagram(datagram, reason),
        };
        let at = batch.packets.len() as u32;
        let before = std::mem::replace(&mut batch.groups[group as usize].last, at);
        if let Some(before) = batch.packets.get_mut(before as usize) {
            before.next_in_group = at;
        }
        let verdict = Verdict::Forged;
        batch.packets.push(Packet {
            datagram,
            counter: header.counter.get(),
            group,
            next_in_group: END,
            verdict,
        });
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

    #[inline]
    fn inbound_group(
        &mut self,
        receiver_index: u32,
        batch: &mut Batch,
        now: Time,
    ) -> Result<u32, DropReason> {
        let matches = |group: &Group| group.receiver_index == receiver_index;
        if batch.groups.last().is_some_and(matches) {
            return Ok(batch.groups.len() as u32 - 1);
        }
        let tunnel = self.indices.owner(receiver_index);
        let Some(Some(view)) = self.views.get_mut(tunnel.index()) else {
            return Err(DropReason::UnknownSession);
        };
        if batch.groups.get(view.inbound_group as usize).is_some_and(matches) {
            return Ok(view.inbound_group);
        }
        view.refresh_if_stale();
        let session = view.snapshot.keypairs.iter().find(|session| session.local_index == receiver_index);
        let session = session.ok_or(DropReason::UnknownSession)?;
        if !session.can_receive(now) {
            return Err(DropReason::SessionExpired);
        }
        view.inbound_group = batch.groups.len() as u32;
        let first = batch.packets.len() as u32;
        batch.groups.push(Group { session: session.clone(), receiver_index, tunnel, first, last: END });
        Ok(view.inbound_group)
    }

    pub(super) fn check_groups(&mut self, batch: &mut Batch, now: Time) {
        for group in &batch.groups {
            // Removing a peer retires its sessions, so past this check `tunnel` still names the same peer.
            if !group.session.can_receive(now) {
                continue;
            }
            let tally = group.check_replay(&mut batch.packets);
            if let Some(last) = tally.last {
                self.on_accepted(group, &tally, &batch.packets[last].datagram, now);
            }
        }
    }

    fn on_accepted(
        &mut self,
        Group { session, tunnel, .. }: &Group,
        tally: &Tally,
        last: &Datagram,
        now: Time,
    ) {
        let Some(Some(view)) = self.views.get_mut(tunnel.index()) else { return };
        let (tunnel, events) = (*tunnel, &mut self.punted.events);
        view.refresh_if_stale();
        let uses_ecn = tally.classes & ecn::MASK != ecn::NOT_ECT;
        if view.snapshot.endpoint != Some(last.path) || (uses_ecn && !view.snapshot.knows_ecn) {
            view.link.update(|shared| {
                shared.endpoint = Some(last.path);
                shared.knows_ecn |= uses_ecn;
            });
            if !view.link.activity.has_roamed.swap(true, SeqCst) {
                events.push(Event { tunnel, fact: Fact::Roamed });
            }
        }
        if view.snapshot.keypairs.is_next(session)
            && view.link.update(|shared| shared.keypairs.confirm(session))
        {
            events.push(Event { tunnel, fact: Fact::Confirmed(session.local_index) });
            view.join_backlog(tunnel, &mut self.backlog);
        }
        if view.link.activity.on_received(now, tally.bytes, tally.data_packets) {
            events.push(Event { tunnel, fact: Fact::TimerStarted });
        }
        view.refresh_if_stale();
        if view.snapshot.keypairs.current.as_ref().is_some_and(|current| current.is_worn_after_receiving(now))
        {
            view.want_handshake(tunnel, now, events);
        }
    }
}

impl Group {
    #[inline]
    fn check_replay(&self, packets: &mut [Packet]) -> Tally {
        let mut tally = Tally::default();
        let mut window = self.session.window();
        let mut at = self.first as usize;
        while let Some(packet) = packets.get_mut(at) {
            if packet.verdict == Verdict::Authentic {
                if window.accept(packet.counter) {
                    packet.verdict = Verdict::Accepted;
                    tally.last = Some(at);
                    tally.bytes += packet.datagram.frame.len();
                    tally.data_packets += usize::from(packet.datagram.frame.len() > KEEPALIVE_LEN);
                    tally.classes |= packet.datagram.class;
                } else {
                    packet.verdict = Verdict::Replayed;
                }
            }
            at = packet.next_in_group as usize;
        }
        tally
    }
}

impl Batch {
    pub(super) fn open(&mut self, cipher: &mut Cipher) {
        for packets in self.packets.chunks_mut(CIPHER_BATCH) {
            let mut jobs = ArrayVec::<Job, CIPHER_BATCH>::new();
            let mut verdicts = ArrayVec::<&mut Verdict, CIPHER_BATCH>::new();
            for Packet { datagram, counter, group, verdict, .. } in packets {
                let key = &self.groups[*group as usize].session.keys.receive;
                if let Some(job) = Job::new(key, *counter, &mut datagram.frame[DATA_HEADER_LEN..]) {
                    jobs.push(job);
                    verdicts.push(verdict);
                }
            }
            cipher.open(&mut jobs);
            for (job, verdict) in jobs.iter().zip(verdicts) {
                if job.is_authentic() {
                    *verdict = Verdict::Authentic;
                }
            }
        }
    }

    pub(super) fn deliver(&mut self, out: &mut Vec<Inner>, sink: &mut DropSink) {
        for Packet { datagram, group, verdict, .. } in self.packets.drain(..) {
            let unwrapped = |Datagram { mut frame, class, .. }: Datagram| {
                frame.truncate(frame.len() - TAG_LEN);
                frame.pull_front(DATA_HEADER_LEN);
                Inner { frame, tunnel: self.groups[group as usize].tunnel, ecn: class & ecn::MASK }
            };
            match verdict {
                Verdict::Accepted if datagram.frame.len() == KEEPALIVE_LEN => sink.recycle(datagram.frame),
                Verdict::Accepted => out.push(unwrapped(datagram)),
                Verdict::Forged => sink.discard_datagram(datagram, DropReason::BadTag),
                Verdict::Replayed => sink.discard_inner(unwrapped(datagram), DropReason::Replayed),
                // Its session ended before the replay check.
                Verdict::Authentic => sink.discard_inner(unwrapped(datagram), DropReason::SessionExpired),
            }
        }
        self.groups.clear();
    }
}
