//! Receives ESP. The checks are in this order: SPI, tag, replay, limits, selectors. Only a packet whose tag has
//! verified moves the replay window.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use lanegate_packet::ip::ecn;
use lanegate_packet::tap::Layer;
use lanegate_packet::tunnel::{Context, Datagram, Inner};
use lanegate_packet::{DropReason, DropSink, Frame, Path, Time};
use lanegate_sys::aes_gcm::TAG_LEN;

use super::{EspData, NEXT_IPV4, NEXT_IPV6, NEXT_NONE, Notice};
use crate::cipher::{HEADER_LEN, TRAILER_LEN};
use crate::config::{IN_UDP, Usage};
use crate::sa::KeyedSa;

/// Ends a group's linked list of packets.
const END: u32 = u32::MAX;

struct Packet {
    frame: Frame,
    sequence: u64,
    group: u32,
    next_in_group: u32,
    class: u8,
    verdict: Verdict,
}

#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    /// Every packet starts so, until its tag has verified. With any other verdict the frame has the inner packet.
    BadTag,
    Pass,
    Dummy,
    Drop(DropReason),
}

/// A copy of a packet that has not come by its SA's path, made before it is decrypted.
struct Stray {
    position: usize,
    path: Path,
    datagram: Vec<u8>,
}

/// A batch's packets of one SA. The state shared with other threads is touched once for all of them.
struct Group {
    sa: Arc<KeyedSa>,
    first: u32,
    last: u32,
    stray: Option<Box<Stray>>,
}

#[derive(Default)]
pub struct Batch {
    packets: Vec<Packet>,
    groups: Vec<Group>,
}

impl EspData {
    pub(super) fn group_by_spi(
        &mut self,
        datagrams: &mut Vec<Datagram>,
        batch: &mut Batch,
        context: &mut Context,
    ) {
        let mut latest = None;
        for datagram in datagrams.drain(..) {
            let header = datagram.frame.first_chunk::<HEADER_LEN>().map(|it| u64::from_be_bytes(*it));
            let (spi, low_half) = match header {
                Some(header) if self.is_up => ((header >> 32) as u32, header as u32),
                _ => {
                    let reason = header.map_or(DropReason::Malformed, |_| DropReason::UnknownSession);
                    context.sink.discard_datagram(datagram, reason);
                    continue;
                }
            };
            let known = latest.filter(|(known, _)| *known == spi).map(|(_, group)| group);
            let Some(group) = known.or_else(|| self.inbound_group(spi, batch)) else {
                self.early.hold(spi, datagram, context);
                continue;
            };
            latest = Some((spi, group));
            batch.push(group, low_half, datagram, context.now);
        }
    }

    #[inline]
    fn inbound_group(&mut self, spi: u32, batch: &mut Batch) -> Option<usize> {
        let entry = self.by_spi.get_mut(&spi)?;
        if !batch.groups.get(entry.group).is_some_and(|group| Arc::ptr_eq(&group.sa, &entry.shared)) {
            entry.group = batch.groups.len();
            let first = batch.packets.len() as u32;
            batch.groups.push(Group { sa: entry.shared.clone(), first, last: END, stray: None });
        }
        Some(entry.group)
    }

    pub(super) fn check_groups(&mut self, batch: &mut Batch, now: Time) {
        for Group { sa, first, stray, .. } in &mut batch.groups {
            let mut window = sa.counters.window.open(self.has_other_workers);
            let (room, mut used, mut at) = (sa.room(), Usage::default(), *first as usize);
            let mut has_met_limit = false;
            while let Some(packet) = batch.packets.get_mut(at) {
                if packet.verdict != Verdict::BadTag {
                    let is_new = packet.sequence != 0 && window.accept(packet.sequence);
                    if !is_new && sa.settings.checks_replay {
                        packet.verdict = Verdict::Drop(DropReason::Replayed);
                    } else if used.has_reached(room) {
                        (packet.verdict, has_met_limit) = (Verdict::Drop(DropReason::SessionExpired), true);
                    } else {
                        used = Usage {
                            packets: used.packets + 1,
                            bytes: used.bytes + packet.frame.len() as u64,
                        };
                        let is_newest = |_: &mut _| is_new && packet.sequence == sa.counters.window.highest();
                        if let Some(stray) = stray.take_if(|it| it.position == at && is_newest(it)) {
                            self.punted.events.extend(new_path(sa, packet.sequence, *stray, now));
                        }
                    }
                }
                at = packet.next_in_group as usize;
            }
            drop(window);
            if used.packets > 0 || has_met_limit {
                sa.tunnel.received_bytes.fetch_add(used.bytes, Relaxed);
                self.punted.events.extend(sa.count(used, sa.counters.window.highest(), now));
            }
        }
    }
}

/// Reports that the far end's address has changed. Only an authentic packet uses up the rate limit, so forgeries cannot
/// suppress the report.
#[cold]
fn new_path(sa: &KeyedSa, sequence: u64, Stray { path, datagram, .. }: Stray, now: Time) -> Option<Notice> {
    sa.counters.path_notices.pass(now).then_some(Notice::NewPath { sa: sa.id, sequence, path, datagram })
}

/// Cuts an authentic packet down to its inner packet, and checks that. Padding for traffic flow confidentiality stays,
/// and the router cuts it off by the inner packet's length.
#[inline(always)]
fn unwrap(frame: &mut Frame, sa: &KeyedSa) -> Verdict {
    frame.truncate(frame.len() - TAG_LEN);
    frame.pull_front(sa.cipher.front_len());
    let Some(&[padding, next_header]) = frame.last_chunk() else {
        return Verdict::Drop(DropReason::Malformed);
    };
    let Some(len) = frame.len().checked_sub(TRAILER_LEN + usize::from(padding)) else {
        return Verdict::Drop(DropReason::Malformed);
    };
    frame.truncate(len);
    match (next_header, frame.first().map(|first| first >> 4)) {
        (NEXT_IPV4, Some(4)) | (NEXT_IPV6, Some(6)) => {}
        (NEXT_NONE, _) => return Verdict::Dummy,
        _ => return Verdict::Drop(DropReason::Malformed),
    }
    match sa.selectors.iter().find(|(selector, _)| selector.matches(frame)) {
        Some((_, true)) => Verdict::Pass,
        _ => Verdict::Drop(DropReason::OutsideSelectors),
    }
}

impl Batch {
    #[inline(always)]
    fn push(&mut self, group: usize, low_half: u32, Datagram { frame, path, class }: Datagram, now: Time) {
        let (position, Group { sa, last, stray, .. }) = (self.packets.len(), &mut self.groups[group]);
        let usual = &sa.settings.path;
        if path.via == IN_UDP
            && (path.port, path.remote) != (usual.port, usual.remote)
            && usual.via == IN_UDP
            && stray.is_none()
            && sa.counters.path_notices.is_open(now)
        {
            *stray = Some(Box::new(Stray { position, path, datagram: frame.to_vec() }));
        }
        if let Some(before) = self.packets.get_mut(std::mem::replace(last, position as u32) as usize) {
            before.next_in_group = position as u32;
        }
        let (sequence, group) = (sa.received_sequence(low_half), group as u32);
        self.packets.push(Packet {
            frame,
            sequence,
            group,
            next_in_group: END,
            class,
            verdict: Verdict::BadTag,
        });
    }

    pub(super) fn decrypt(&mut self) {
        for Packet { frame, sequence, group, verdict, .. } in &mut self.packets {
            let sa = &*self.groups[*group as usize].sa;
            if sa.cipher.open(sa.high_half(*sequence), frame) {
                *verdict = unwrap(frame, sa);
            }
        }
    }

    pub(super) fn deliver(&mut self, out: &mut Vec<Inner>, sink: &mut DropSink) {
        for Packet { frame, group, class, verdict, .. } in self.packets.drain(..) {
            let KeyedSa { settings, tunnel: shared, .. } = &*self.groups[group as usize].sa;
            let (tunnel, ecn) =
                (shared.id, if settings.copies_ecn { class & ecn::MASK } else { ecn::NOT_ECT });
            match verdict {
                _ if shared.is_removed.load(Relaxed) => sink.discard(frame, DropReason::SessionExpired),
                Verdict::Pass => out.push(Inner { frame, tunnel, ecn }),
                Verdict::Dummy => sink.recycle(frame),
                Verdict::Drop(reason) => sink.discard_inner(Inner { frame, tunnel, ecn }, reason),
                Verdict::BadTag => {
                    sink.by_tunnel.add(tunnel, DropReason::BadTag, 1);
                    sink.discard_as(Layer::Outer(settings.path), frame, DropReason::BadTag);
                }
            }
        }
        self.groups.clear();
    }
}
