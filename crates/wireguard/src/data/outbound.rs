//! Sending: choose the session, pad, reserve one range of counters per peer, seal.

use std::sync::Arc;

use arrayvec::ArrayVec;
use lanegate_aead::{Cipher, Job, TAG_LEN};
use lanegate_packet::tunnel::{Context, Datagram, Inner, TunnelId};
use lanegate_packet::{BURST, DropReason, DropSink, Frame, Path, Time};
use zerocopy::IntoBytes;

use super::{CIPHER_BATCH, Event, Fact, WireGuardData};
use crate::message::{DATA, DATA_HEADER_LEN, DataHeader, KEEPALIVE_LEN};
use crate::session::Session;

struct Packet {
    frame: Frame,
    counter: u64,
    group: u32,
    ecn: u8,
}

/// The packets for one peer. Shared state is touched once for all of them.
struct Group {
    session: Arc<Session>,
    path: Path,
    tunnel: TunnelId,
    knows_ecn: bool,
    packets: usize,
    bytes: usize,
    /// `None` until reserved, and if the session has run out.
    next_counter: Option<u64>,
}

#[derive(Default)]
pub struct Batch {
    packets: Vec<Packet>,
    groups: Vec<Group>,
}

enum Blocked {
    Unreachable(DropReason),
    AwaitingHandshake,
}

/// Up to a multiple of 16, but never past the MTU.
#[inline]
fn padding(len: usize, mtu: usize) -> usize {
    if mtu == 0 {
        return len.next_multiple_of(16) - len;
    }
    let last_unit = if len > mtu { len % mtu } else { len };
    last_unit.next_multiple_of(16).min(mtu) - last_unit
}

impl WireGuardData {
    pub(super) fn gather(
        &mut self,
        packets: &mut Vec<Inner>,
        mtu: usize,
        batch: &mut Batch,
        context: &mut Context,
    ) {
        while batch.packets.len() < BURST
            && let Some(tunnel) = self.backlog.pop_front()
        {
            self.flush(tunnel, mtu, batch, context);
        }
        let upcoming = self.upcoming_outbound(packets);
        for (at, Inner { frame, tunnel, ecn }) in packets.drain(..).enumerate() {
            self.warm(&upcoming, at);
            let newest =
                batch.groups.last().filter(|it| it.tunnel == tunnel).map(|_| batch.groups.len() as u32 - 1);
            match newest.map_or_else(|| self.outbound_group(tunnel, mtu, batch, context), Ok) {
                Ok(group) => batch.push(group, frame, ecn, mtu, &mut context.sink),
                Err(Blocked::Unreachable(reason)) => {
                    context.sink.discard_inner(Inner { frame, tunnel, ecn }, reason)
                }
                Err(Blocked::AwaitingHandshake) => self.stage(Inner { frame, tunnel, ecn }, context),
            }
        }
    }

    fn flush(&mut self, tunnel: TunnelId, mtu: usize, batch: &mut Batch, context: &mut Context) {
        let Some(Some(view)) = self.views.get_mut(tunnel.index()) else { return };
        view.in_backlog = false;
        view.refresh_if_stale();
        if view.has_staged
            && let Err(Blocked::AwaitingHandshake) = self.outbound_group(tunnel, mtu, batch, context)
            && let Some(view) = &self.views[tunnel.index()]
        {
            view.want_handshake(tunnel, context.now, &mut self.punted.events);
        }
    }

    /// A new group starts with the peer's staged packets, so that they keep their place in the order.
    #[inline(never)]
    fn outbound_group(
        &mut self,
        tunnel: TunnelId,
        mtu: usize,
        batch: &mut Batch,
        context: &mut Context,
    ) -> Result<u32, Blocked> {
        let Some(Some(view)) = self.views.get_mut(tunnel.index()) else {
            return Err(Blocked::Unreachable(DropReason::NoRoute));
        };
        if batch.groups.get(view.outbound_group as usize).is_some_and(|group| group.tunnel == tunnel) {
            return Ok(view.outbound_group);
        }
        view.refresh_if_stale();
        let path = view.snapshot.endpoint.ok_or(Blocked::Unreachable(DropReason::NoEndpoint))?;
        let session = view.snapshot.keypairs.current.as_ref().filter(|session| session.can_send(context.now));
        let session = session.ok_or(Blocked::AwaitingHandshake)?.clone();
        let knows_ecn = view.snapshot.knows_ecn;
        view.outbound_group = batch.groups.len() as u32;
        batch.groups.push(Group {
            session,
            path,
            tunnel,
            knows_ecn,
            packets: 0,
            bytes: 0,
            next_counter: None,
        });
        if std::mem::take(&mut view.has_staged) {
            let staged = view.link.lock().staged.take(view.plane);
            for packet in staged {
                match context.allocator.copy(&packet.bytes) {
                    Some(frame) => batch.push(view.outbound_group, frame, packet.ecn, mtu, &mut context.sink),
                    None => context.sink.drops.add(DropReason::NoBuffer, 1),
                }
            }
        }
        Ok(view.outbound_group)
    }

    #[cold]
    fn stage(&mut self, Inner { frame, tunnel, ecn }: Inner, context: &mut Context) {
        let Some(Some(view)) = self.views.get_mut(tunnel.index()) else { return };
        let lost = view.link.lock().staged.push(&frame, ecn, Some(view.plane), &self.budget);
        context.sink.drops.add(DropReason::NoSession, lost);
        context.sink.recycle(frame);
        view.has_staged = true;
        if view.is_stale() {
            // A key may have arrived just now, and its flush may have come too early for this packet.
            view.join_backlog(tunnel, &mut self.backlog);
        } else {
            view.want_handshake(tunnel, context.now, &mut self.punted.events);
        }
    }

    pub(super) fn assign_counters(&mut self, batch: &mut Batch, Context { now, sink, .. }: &mut Context) {
        for group in batch.groups.iter_mut().filter(|group| group.packets > 0) {
            group.next_counter = group.session.reserve(group.packets as u64);
        }
        self.note_sending(batch, *now);
        batch.assign_nonces(sink);
    }

    #[inline]
    fn note_sending(&mut self, batch: &Batch, now: Time) {
        for group in batch.groups.iter().filter(|group| group.packets > 0) {
            let Some(view) = &self.views[group.tunnel.index()] else { continue };
            if view.link.activity.on_sent(now, group.bytes, group.bytes > group.packets * KEEPALIVE_LEN) {
                self.punted.events.push(Event { tunnel: group.tunnel, fact: Fact::TimerStarted });
            }
            if group.session.is_worn_after_sending(now) {
                view.want_handshake(group.tunnel, now, &mut self.punted.events);
            }
        }
    }
}

impl Batch {
    /// A packet for which there is no counter is dropped.
    #[inline]
    fn assign_nonces(&mut self, sink: &mut DropSink) {
        let unnumbered = self.packets.extract_if(.., |packet| {
            let next = self.groups[packet.group as usize].next_counter.as_mut();
            next.map(|next| packet.counter = std::mem::replace(next, *next + 1)).is_none()
        });
        unnumbered.for_each(|packet| sink.discard(packet.frame, DropReason::SessionExpired));
    }

    #[inline(always)]
    fn push(&mut self, group: u32, mut frame: Frame, ecn: u8, mtu: usize, sink: &mut DropSink) {
        let padding = padding(frame.len(), mtu);
        if frame.push_front(DATA_HEADER_LEN).is_none() {
            return sink.discard(frame, DropReason::NoBuffer);
        }
        // The padding is shorter than the tag, so one write of fixed size covers it.
        match frame.push_back(padding + TAG_LEN) {
            Some(tail) => tail[..TAG_LEN].fill(0),
            None => return sink.discard(frame, DropReason::NoBuffer),
        }
        let totals = &mut self.groups[group as usize];
        totals.packets += 1;
        totals.bytes += frame.len();
        self.packets.push(Packet { frame, counter: 0, group, ecn: if totals.knows_ecn { ecn } else { 0 } });
    }

    pub(super) fn seal(&mut self, cipher: &mut Cipher) {
        for packets in self.packets.chunks_mut(CIPHER_BATCH) {
            let mut jobs = ArrayVec::<Job, CIPHER_BATCH>::new();
            for Packet { frame, counter, group, .. } in packets {
                let session = &self.groups[*group as usize].session;
                let (header, message) = frame.split_at_mut(DATA_HEADER_LEN);
                let (kind, receiver) = (DATA.into(), session.remote_index.into());
                header.copy_from_slice(DataHeader { kind, receiver, counter: (*counter).into() }.as_bytes());
                jobs.push(
                    Job::new(&session.keys.send, *counter, message).expect("`push` made room for the tag"),
                );
            }
            cipher.seal(&mut jobs);
        }
    }

    pub(super) fn emit(&mut self, out: &mut Vec<Datagram>) {
        let groups = &self.groups;
        out.extend(self.packets.drain(..).map(|Packet { frame, group, ecn, .. }| Datagram {
            frame,
            path: groups[group as usize].path,
            class: ecn,
        }));
        self.groups.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::padding;

    #[test]
    fn padding_stops_at_the_mtu() {
        let cases = [(0, 1420), (1, 1420), (48, 1420), (1409, 1420), (1420, 1420), (1421, 1420), (1419, 0)];
        assert_eq!(cases.map(|(len, mtu)| padding(len, mtu)), [0, 15, 0, 11, 0, 15, 5]);
    }
}
