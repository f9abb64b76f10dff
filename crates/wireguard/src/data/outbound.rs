//! Sends data messages: chooses the session, pads, reserves one range of counters for each peer, and encrypts.

use std::collections::VecDeque;

use arrayvec::ArrayVec;
use lanegate_aead::{Cipher, Job, TAG_LEN};
use lanegate_packet::tunnel::{Context, Datagram, Inner, TunnelId};
use lanegate_packet::{BURST, DropReason, DropSink, Frame, Path};
use zerocopy::IntoBytes;

use super::{CIPHER_BATCH, Event, EventKind, WireGuardData, move_all};
use crate::message::{DATA, DATA_HEADER_LEN, DataHeader, KEEPALIVE_LEN};
use crate::session::Reservation;
use crate::staged::StagedPacket;

/// What is known of the datagram at the same position of the batch.
struct Packet {
    /// The packet's place in its group, and so in the range of counters.
    place: u32,
    group: u32,
    padding: u8,
}

/// A batch's packets for one peer. The state shared with other threads is touched once for all of them.
struct Group {
    path: Path,
    tunnel: TunnelId,
    supports_ecn: bool,
    packets: u32,
    bytes: usize,
    /// `None` until the counters are reserved, and also if the session has too few left.
    reservation: Option<Reservation>,
}

#[derive(Default)]
pub struct Batch {
    datagrams: Vec<Datagram>,
    packets: Vec<Packet>,
    groups: Vec<Group>,
}

enum Blocked {
    Unreachable(DropReason),
    AwaitingHandshake,
}

/// How many zeros pad a packet of `len` bytes: up to a multiple of 16, but never past the MTU. An MTU of 0 is no limit.
#[inline]
fn padding(len: usize, mtu: usize) -> usize {
    if mtu == 0 {
        return len.next_multiple_of(16) - len;
    }
    let last_unit = if len > mtu { len % mtu } else { len };
    last_unit.next_multiple_of(16).min(mtu) - last_unit
}

impl WireGuardData {
    pub(super) fn group_by_peer(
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
        self.prefetch_outbound(packets);
        for Inner { frame, tunnel, ecn } in packets.drain(..) {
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
        let Some(Some(peer)) = self.peers.get_mut(tunnel.index()) else { return };
        peer.in_backlog.set(false);
        peer.refresh_if_stale();
        if peer.has_staged
            && let Err(Blocked::AwaitingHandshake) = self.outbound_group(tunnel, mtu, batch, context)
            && let Some(peer) = &self.peers[tunnel.index()]
        {
            peer.request_handshake(tunnel, context.now, &mut self.punted.events);
        }
    }

    /// Finds or starts the peer's group. A new group begins with the staged packets, which keeps the packets in order.
    #[inline(always)]
    fn outbound_group(
        &mut self,
        tunnel: TunnelId,
        mtu: usize,
        batch: &mut Batch,
        context: &mut Context,
    ) -> Result<u32, Blocked> {
        let Some(Some(peer)) = self.peers.get_mut(tunnel.index()) else {
            return Err(Blocked::Unreachable(DropReason::NoRoute));
        };
        if batch.groups.get(peer.group()).is_some_and(|group| group.tunnel == tunnel) {
            return Ok(peer.group() as u32);
        }
        peer.refresh_if_stale();
        // A copy of the whole `Option` would be written in odd pieces, and reading it back would stall the CPU.
        let path = peer.endpoint.as_ref().ok_or(Blocked::Unreachable(DropReason::NoEndpoint))?;
        if !peer.current.as_ref().is_some_and(|session| session.can_send(context.now)) {
            return Err(Blocked::AwaitingHandshake);
        }
        let (position, supports_ecn) = (batch.groups.len(), peer.supports_ecn);
        batch.groups.push(Group {
            path: *path,
            tunnel,
            supports_ecn,
            packets: 0,
            bytes: 0,
            reservation: None,
        });
        let group = peer.set_group(position);
        if peer.has_staged {
            batch.push_staged(group, peer.take_staged(), mtu, context);
        }
        Ok(group)
    }

    #[cold]
    fn stage(&mut self, Inner { frame, tunnel, ecn }: Inner, context: &mut Context) {
        let Some(Some(peer)) = self.peers.get_mut(tunnel.index()) else { return };
        let lost = peer.shared.lock().staged.push(&frame, ecn, Some(self.worker), &self.budget);
        context.sink.count_for(tunnel, DropReason::NoSession, lost);
        context.sink.recycle(frame);
        peer.has_staged = true;
        if peer.is_stale() {
            // A session may have arrived just now, and its flush may have come too early for this packet.
            peer.join_backlog(tunnel, &mut self.backlog);
        } else {
            peer.request_handshake(tunnel, context.now, &mut self.punted.events);
        }
    }

    pub(super) fn assign_counters(&mut self, batch: &mut Batch, Context { now, sink, .. }: &mut Context) {
        let events = &mut self.punted.events;
        for group in batch.groups.iter_mut().filter(|group| group.packets > 0) {
            let Some(peer) = &self.peers[group.tunnel.index()] else { continue };
            let Some(session) = &peer.current else { continue };
            group.reservation = session.reserve(group.packets.into(), self.sharing);
            let has_data = group.bytes > group.packets as usize * KEEPALIVE_LEN;
            if peer.shared.activity.on_sent(*now, group.bytes, has_data, self.sharing) {
                events.push(Event::Peer(group.tunnel, EventKind::TimerStarted));
            }
            if session.needs_rekey_after_sending(*now) {
                peer.request_handshake(group.tunnel, *now, events);
            }
        }
        if batch.groups.iter().any(|group| group.packets > 0 && group.reservation.is_none()) {
            let has_nonce = |packet: &Packet| batch.groups[packet.group as usize].reservation.is_some();
            let mut packets = batch.packets.iter();
            let refused = batch.datagrams.extract_if(.., |_| !packets.next().is_some_and(has_nonce));
            refused.for_each(|datagram| sink.discard(datagram.frame, DropReason::SessionExpired));
            batch.packets.retain(has_nonce);
        }
    }
}

impl Batch {
    #[cold]
    fn push_staged(&mut self, group: u32, staged: VecDeque<StagedPacket>, mtu: usize, context: &mut Context) {
        for packet in staged {
            match context.allocator.copy(&packet.bytes) {
                Some(frame) => self.push(group, frame, packet.ecn, mtu, &mut context.sink),
                None => context.sink.count_for(self.groups[group as usize].tunnel, DropReason::NoBuffer, 1),
            }
        }
    }

    #[inline(always)]
    fn push(&mut self, group: u32, mut frame: Frame, ecn: u8, mtu: usize, sink: &mut DropSink) {
        let (padding, totals) = (padding(frame.len(), mtu), &mut self.groups[group as usize]);
        // The frame is only resized here. `encrypt` writes to it, since in a pipeline any thread can do that.
        if frame.push_front(DATA_HEADER_LEN).is_none() || frame.push_back(padding + TAG_LEN).is_none() {
            return sink.discard_for(totals.tunnel, frame, DropReason::NoBuffer);
        }
        let (place, class) = (totals.packets, if totals.supports_ecn { ecn } else { 0 });
        totals.packets += 1;
        totals.bytes += frame.len();
        self.packets.push(Packet { place, group, padding: padding as u8 });
        self.datagrams.extend([Datagram { frame, path: totals.path, class }]);
    }

    pub(super) fn encrypt(&mut self, cipher: &mut Cipher) {
        for (packets, datagrams) in
            self.packets.chunks(CIPHER_BATCH).zip(self.datagrams.chunks_mut(CIPHER_BATCH))
        {
            let mut jobs = ArrayVec::<Job, CIPHER_BATCH>::new();
            jobs.extend(packets.iter().zip(datagrams).map(|(packet, datagram)| {
                let reservation = self.groups[packet.group as usize].reservation.as_ref();
                let Reservation { key, receiver, first_counter } =
                    reservation.expect("`assign_counters` has dropped the packets without a counter");
                let counter = first_counter + u64::from(packet.place);
                let (header, message) = datagram.frame.split_at_mut(DATA_HEADER_LEN);
                let (kind, receiver) = (DATA.into(), (*receiver).into());
                header.copy_from_slice(DataHeader { kind, receiver, counter: counter.into() }.as_bytes());
                // The padding is shorter than the tag, so one write of fixed size covers it.
                let packet_len = message.len() - TAG_LEN - usize::from(packet.padding);
                message[packet_len..][..TAG_LEN].fill(0);
                Job::new(key, counter, message).expect("`push` has made room for the tag")
            }));
            cipher.seal(&mut jobs);
        }
    }

    pub(super) fn emit(&mut self, out: &mut Vec<Datagram>) {
        move_all(&mut self.datagrams, out);
        self.packets.clear();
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
