//! Fuzzes the TUN offloads: a read with any virtio header is split or refused, and splitting undoes coalescing.

use std::io;
use std::net::SocketAddr;

use lanegate_packet::transport::tcp::{ACK, CWR, FIN, PSH};
use lanegate_packet::tunnel::Context;
use lanegate_ports::tun::coalesce::Coalescer;
use lanegate_ports::tun::split::split;
use lanegate_sys::tun::Offloads;

use crate::support::choices::Choices;
use crate::support::gateway::{PRINTER, SERVER, ip};
use crate::support::packet::{Packet, Tcp, tcp_options};
use crate::support::parsed::*;
use crate::support::with_context;

const VIRTIO_LEN: usize = 10;

pub fn run(bytes: &[u8]) {
    with_context(|context| {
        let choices = &mut Choices(bytes);
        if choices.one_in(2) { coalesce(choices, context) } else { split_anything(choices, context) }
    });
}

fn split_read(read: &[u8], context: &mut Context) -> Option<Vec<Vec<u8>>> {
    let mut frames = Vec::new();
    let outcome = split(&mut read.to_vec(), &mut frames, &mut context.allocator);
    assert_eq!(outcome.is_ok(), !frames.is_empty());
    outcome.ok().map(|()| frames.iter().map(|frame| frame.to_vec()).collect())
}

struct Sender {
    endpoints: [SocketAddr; 2],
    /// `None` for UDP.
    tcp: Option<Tcp>,
    id: u16,
    may_fragment: bool,
    usual_len: usize,
}

impl Sender {
    fn new(choices: &mut Choices) -> Self {
        let is_v6 = choices.one_in(2);
        let port = choices.pick(&[1, 2]);
        let tcp =
            Tcp { sequence: u32::MAX - 3000, flags: ACK, options: tcp_options(choices), ..Tcp::default() };
        Self {
            endpoints: [SERVER, PRINTER].map(|host| (ip(host, is_v6), port).into()),
            tcp: choices.one_in(2).then_some(tcp),
            id: 65_530,
            may_fragment: choices.one_in(2),
            usual_len: choices.len_like(&[1023, 1400, 8190, 32_750]),
        }
    }

    fn next(&mut self, data: &[u8], flags: u8) -> Packet {
        let [from, to] = self.endpoints;
        self.id = self.id.wrapping_add(1);
        let packet = self.tcp.as_mut().map_or_else(
            || Packet::udp(from, to, data),
            |tcp| {
                let header = Tcp { flags, ..tcp.clone() };
                tcp.sequence = tcp.sequence.wrapping_add(data.len() as u32);
                Packet::tcp(from, to, &header, data)
            },
        );
        Packet { id: self.id, may_fragment: self.may_fragment, ..packet }
    }
}

fn split_anything(choices: &mut Choices, context: &mut Context) {
    let len = choices.len_like(&[1400, 2800, 9000, 64_800]);
    let mut packet = Sender::new(choices).next(&choices.filler(len), choices.byte());
    if choices.one_in(4) {
        packet.add_extensions(choices);
    }
    let mut bytes = packet.bytes();
    // Thousands of tiny segments would only make the run slow.
    let segment_len = choices.len_like(&[1400, 65_533]).max(len / 200);
    let start = bytes.len() - packet.transport.len();
    let offset = if packet.protocol == TCP { 16 } else { 6 };
    let mut header = vec![choices.byte_like(&[1, 0]), choices.byte_like(&[0, 1, 4, 5])];
    for field in [0, segment_len, start, offset] {
        let is_any = field != segment_len && choices.one_in(8);
        header.extend(
            (if is_any { choices.len_like(&[bytes.len().min(65_533)]) } else { field } as u16).to_ne_bytes(),
        );
    }
    if choices.one_in(3) {
        choices.damage(&mut bytes);
    }
    let Some(segments) = split_read(&[&header[..], &bytes].concat(), context) else { return };
    if header[1] == 0 {
        assert!(segments.len() == 1 && segments[0].len() == bytes.len());
        let changed = segments[0].iter().zip(&bytes).filter(|(after, before)| after != before).count();
        return assert!(changed <= 2 * usize::from(header[0] & 1));
    }

    let whole = Parsed::of(&bytes).expect("a broken packet was split");
    let header_len = if whole.protocol == TCP { usize::from(whole.transport[12] >> 4) * 4 } else { 8 };
    let parts = whole.transport[header_len..].chunks(segment_len);
    assert_eq!(segments.len(), parts.len());
    for (at, (bytes, part)) in segments.iter().zip(parts).enumerate() {
        let segment =
            Parsed::of(bytes).filter(|it| it.header_is_intact() && it.is_intact()).expect("a bad segment");
        assert!(segment.bytes.len() == bytes.len() && segment.transport[header_len..] == *part);
        assert_eq!((segment.source, segment.destination), (whole.source, whole.destination));
        if whole.protocol == TCP {
            assert_eq!(
                long(segment.transport, 4),
                long(whole.transport, 4).wrapping_add((at * segment_len) as u32)
            );
            let cleared = if at > 0 { CWR } else { 0 } | if at + 1 < segments.len() { FIN | PSH } else { 0 };
            assert_eq!(segment.transport[13], whole.transport[13] & !cleared);
        } else {
            assert!(
                usize::from(word(segment.transport, 4)) == segment.transport.len()
                    && word(segment.transport, 6) != 0
            );
        }
    }
}

fn coalesce(choices: &mut Choices, context: &mut Context) {
    let offloads = Offloads { tcp: !choices.one_in(8), udp: !choices.one_in(8) };
    let refuses_merged = choices.one_in(8);
    let mut senders: Vec<_> = (0..=choices.below(4)).map(|_| Sender::new(choices)).collect();
    let mut packets = Vec::new();
    choices.steps(24, |choices| {
        let at = choices.below(senders.len());
        let sender = &mut senders[at];
        let len = if choices.one_in(4) { choices.len_like(&[sender.usual_len]) } else { sender.usual_len };
        let data = choices.filler(len);
        for _ in 0..choices.pick(&[0, 0, 0, 1, 2, 63]).min(66_000 / (len + 1)) {
            packets.push(sender.next(&data, ACK).bytes());
        }
        let mut packet = sender.next(&data, choices.byte_like(&[ACK, ACK, ACK | PSH]));
        let mutation = choices.below(12);
        match mutation {
            // A change that keeps the checksums correct, so that only a comparison of the headers can notice it.
            6 | 7 => {
                let at = choices.below(packet.transport.len().min(32));
                packet.transport[at] ^= 1 << choices.below(8);
            }
            8 => {
                (packet.class, packet.ttl, packet.id) =
                    (choices.pick(&[0, 1]), choices.pick(&[64, 9]), choices.u16())
            }
            9 => packet.add_extensions(choices),
            _ => {}
        }
        let mut bytes = packet.bytes();
        if mutation == 10 {
            choices.damage(&mut bytes);
            fix_header_checksum(&mut bytes);
        }
        packets.push(bytes);
    });

    let mut frames: Vec<_> = packets.iter().map(|packet| context.allocator.copy(packet).unwrap()).collect();
    let mut writes = Vec::new();
    let lost = Coalescer::new(offloads).write(&mut frames, |parts| {
        if refuses_merged && parts[0][1] != 0 {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        writes.push(parts.iter().map(|part| &**part).collect::<Vec<_>>().concat());
        Ok(0)
    });
    assert_eq!(lost, 0);
    let mut seen = Vec::new();
    for write in &writes {
        let segments = split_read(write, context).expect("a write cannot be split");
        if write[1] != 0 {
            assert!(if write[1] == 5 { offloads.udp } else { offloads.tcp });
            assert!(segments.len() <= 64 && write.len() <= VIRTIO_LEN + 65_535);
            // The kernel may also deliver the merged packet unsegmented, and complete its checksum then.
            let whole = split_read(&[&[write[0], 0], &write[2..]].concat(), context).unwrap();
            assert!(Parsed::of(&whole[0]).is_some_and(|it| it.header_is_intact() && it.is_intact()));
        }
        seen.extend(segments);
    }
    assert!(by_flow(&seen) == by_flow(&packets), "a flow has changed");
}

/// Sorts packets by flow, keeping each flow's order, and zeroes the identifiers of unfragmentable IPv4 packets.
fn by_flow(packets: &[Vec<u8>]) -> Vec<Vec<u8>> {
    let is_atomic = |it: &[u8]| it.get(6..8) == Some(&[0x40, 0]);
    let mut packets: Vec<_> =
        packets.iter().map(|it| if is_atomic(it) { without_id(it) } else { it.clone() }).collect();
    packets.sort_by_cached_key(|bytes| {
        let packet = Parsed::of(bytes).filter(|it| it.fragment.is_none())?;
        Some((
            packet.source,
            packet.destination,
            packet.protocol,
            packet.transport.first_chunk::<4>().copied(),
        ))
    });
    packets
}
