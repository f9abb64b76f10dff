//! Sends ESP: finds each packet's policy, reserves one range of sequence numbers for each SA, pads, and encrypts.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use lanegate_packet::ip::ecn;
use lanegate_packet::tunnel::{Context, Datagram, Inner};
use lanegate_packet::{DropReason, Frame, Time};
use lanegate_sys::aes_gcm::TAG_LEN;

use super::{EspData, NEXT_IPV4, NEXT_IPV6, Notice};
use crate::cipher::{HEADER_LEN, TRAILER_LEN};
use crate::config::Usage;
use crate::sa::{KeyedAction, KeyedSa};

/// The padding that RFC 4303 asks for. All 16 bytes are always written, which avoids a copy of variable length. The
/// excess falls where the trailer and the tag are written next.
const PADDING: [u8; TAG_LEN] = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16];

struct Packet {
    frame: Frame,
    group: u32,
    /// The packet's place in its group, and so in the range of sequence numbers.
    place: u32,
    padding: u8,
    class: u8,
}

/// A batch's packets for one SA. The state shared with other threads is touched once for all of them.
struct Group {
    sa: Arc<KeyedSa>,
    room: Usage,
    used: Usage,
    /// `None` until the numbers are reserved, and also if too few are left.
    first_sequence: Option<u64>,
}

#[derive(Default)]
pub struct Batch {
    packets: Vec<Packet>,
    groups: Vec<Group>,
}

/// Makes room for `front` and `back` bytes around the packet.
#[inline(always)]
fn grow(frame: &mut Frame, front: usize, back: usize) -> Option<()> {
    frame.push_front(front)?;
    if frame.push_back(back).is_none() {
        // CBC's longest trailer is a little longer than the room that every frame has after its packet.
        frame.push_front(back)?;
        frame.copy_within(back.., 0);
    }
    Some(())
}

/// The traffic class of a packet that a selector has matched.
#[inline(always)]
fn class_of(packet: &[u8]) -> u8 {
    if packet[0] >> 4 == 4 { packet[1] } else { packet[0] << 4 | packet[1] >> 4 }
}

impl EspData {
    pub(super) fn group_by_sa(&mut self, packets: &mut Vec<Inner>, batch: &mut Batch, context: &mut Context) {
        for mut packet in packets.drain(..) {
            let group = self.outbound_group(&mut packet, batch, context.now);
            match group.and_then(|group| batch.prepare(group, &mut packet.frame)) {
                Ok((group, place, padding, class)) => {
                    batch.packets.push(Packet { frame: packet.frame, group, place, padding, class })
                }
                Err(reason) => context.sink.discard_inner(packet, reason),
            }
        }
        let mut has_run_out = false;
        for Group { sa, used, first_sequence, .. } in &mut batch.groups {
            let after = |last: u64| last.checked_add(used.packets).filter(|it| *it <= sa.last_sequence());
            let last = sa.counters.last_sent.fetch_update(Relaxed, Relaxed, after).ok();
            *first_sequence = last.map(|last| last + 1);
            has_run_out |= last.is_none();
            sa.tunnel.sent_bytes.fetch_add(used.bytes, Relaxed);
            self.punted.events.extend(sa.count(
                *used,
                last.map_or(u64::MAX, |it| it + used.packets),
                context.now,
            ));
        }
        if has_run_out {
            let Batch { packets, groups } = batch;
            for Packet { frame, group, .. } in
                packets.extract_if(.., |it| groups[it.group as usize].first_sequence.is_none())
            {
                context.sink.discard_for(
                    groups[group as usize].sa.tunnel.id,
                    frame,
                    DropReason::SessionExpired,
                );
            }
        }
    }

    /// Finds or starts the group of the packet's SA. Only a tunnel's latest group grows, which keeps each SA in order.
    #[inline(always)]
    fn outbound_group(
        &mut self,
        packet: &mut Inner,
        batch: &mut Batch,
        now: Time,
    ) -> Result<usize, DropReason> {
        let Some(Some(entry)) = self.tunnels.get_mut(packet.tunnel.index()) else {
            return Err(DropReason::NoRoute);
        };
        let policies = &entry.shared.outbound;
        let sa = match policies.iter().find(|(selector, _)| selector.matches(&mut packet.frame)) {
            _ if !self.is_up || policies.is_empty() => return Err(DropReason::NoSa),
            Some((_, KeyedAction::Protect(sa))) => sa,
            Some((_, KeyedAction::Acquire(number, throttle))) => {
                self.punted
                    .events
                    .extend(throttle.pass(now).then_some(Notice::Acquire(packet.tunnel, *number)));
                return Err(DropReason::NoSa);
            }
            Some((_, KeyedAction::Discard)) => return Err(DropReason::NoSa),
            None => return Err(DropReason::OutsideSelectors),
        };
        if !batch.groups.get(entry.group).is_some_and(|group| Arc::ptr_eq(&group.sa, sa)) {
            entry.group = batch.groups.len();
            let (mut room, last_sent) = (sa.room(), sa.counters.last_sent.load(Relaxed));
            room.packets = room.packets.min(sa.last_sequence().saturating_sub(last_sent));
            batch.groups.push(Group { sa: sa.clone(), room, used: Usage::default(), first_sequence: None });
        }
        Ok(entry.group)
    }
}

impl Batch {
    /// Counts the packet into its group, and returns the fields of its [`Packet`]. The frame is only resized here.
    /// `encrypt` writes to it, since in a pipeline any thread can do that.
    #[inline(always)]
    fn prepare(&mut self, group: usize, frame: &mut Frame) -> Result<(u32, u32, u8, u8), DropReason> {
        let (Group { sa, room, used, .. }, len) = (&mut self.groups[group], frame.len());
        if used.has_reached(*room) {
            return Err(DropReason::SessionExpired);
        }
        let ecn_bits = if sa.settings.copies_ecn { ecn::MASK } else { 0 };
        let class = class_of(frame) & (ecn_bits | if sa.settings.copies_dscp { !ecn::MASK } else { 0 });
        let padding = (len + TRAILER_LEN).wrapping_neg() & (sa.cipher.alignment() - 1);
        grow(frame, sa.cipher.front_len(), padding + TRAILER_LEN + TAG_LEN).ok_or(DropReason::NoBuffer)?;
        let place = used.packets as u32;
        *used = Usage { packets: used.packets + 1, bytes: used.bytes + len as u64 };
        Ok((group as u32, place, padding as u8, class))
    }

    pub(super) fn encrypt(&mut self) {
        for Packet { frame, group, place, padding, .. } in &mut self.packets {
            let Group { sa, first_sequence, .. } = &self.groups[*group as usize];
            let first = first_sequence.expect("`group_by_sa` has dropped the packets without a number");
            let (sequence, trailer_at) = (first + u64::from(*place), frame.len() - TAG_LEN - TRAILER_LEN);
            let next_header = if frame[sa.cipher.front_len()] >> 4 == 4 { NEXT_IPV4 } else { NEXT_IPV6 };
            let header = u64::from(sa.settings.spi) << 32 | u64::from(sequence as u32);
            frame[..HEADER_LEN].copy_from_slice(&header.to_be_bytes());
            frame[trailer_at - usize::from(*padding)..][..PADDING.len()].copy_from_slice(&PADDING);
            frame[trailer_at..][..TRAILER_LEN].copy_from_slice(&[*padding, next_header]);
            let iv = sa.counters.first_iv.load(Relaxed).wrapping_add(sequence);
            sa.cipher.seal(iv, sa.high_half(sequence), frame);
        }
    }

    pub(super) fn emit(&mut self, out: &mut Vec<Datagram>) {
        let path = |group: u32| self.groups[group as usize].sa.settings.path;
        out.extend(self.packets.drain(..).map(|it| Datagram {
            frame: it.frame,
            path: path(it.group),
            class: it.class,
        }));
        self.groups.clear();
    }
}
