//! Coalescing and splitting undo each other, on packets that `etherparse` built.

use std::io::IoSlice;
use std::sync::LazyLock;

use etherparse::PacketBuilder;
use lanegate_packet::Pool;
use lanegate_sys::tun::Offloads;
use proptest::collection::vec;
use proptest::prelude::*;

use super::coalesce::Coalescer;
use super::split::{measure, split};
use super::virtio;

static POOL: LazyLock<&Pool> = LazyLock::new(Pool::new);
const ALL: Offloads = Offloads { tcp: true, udp: true };

/// Flows 0 and 1 are TCP, 2 and 3 UDP; the odd ones are IPv6. The flow is also each packet's last byte.
struct Sender {
    sequence: [u32; 4],
    id: [u16; 4],
}

impl Sender {
    fn new() -> Self {
        Self { sequence: [u32::MAX - 3000; 4], id: [65_530; 4] }
    }

    fn packet(&mut self, flow: usize, len: usize, is_pushed: bool) -> Vec<u8> {
        let builder = match flow % 2 {
            0 => PacketBuilder::ipv4([10, 0, 0, 1], [10, 0, 0, 2], 64),
            _ => PacketBuilder::ipv6([0xfd; 16], [0xfc; 16], 64),
        };
        let mut data: Vec<u8> = (0..len).map(|at| (at as u32 ^ self.sequence[flow]) as u8).collect();
        data[len - 1] = flow as u8;
        let mut bytes = Vec::new();
        if flow < 2 {
            let builder =
                builder.tcp(1, 2, self.sequence[flow], 999).ack(7).options_raw(&[1, 1, 1, 0]).unwrap();
            if is_pushed { builder.psh() } else { builder }.write(&mut bytes, &data).unwrap();
        } else {
            builder.udp(1, 2).write(&mut bytes, &data).unwrap();
        }
        let total_len = bytes.len();
        lanegate_packet::ip::resize(&mut bytes, total_len, self.id[flow]).unwrap();
        self.id[flow] = self.id[flow].wrapping_add(1);
        self.sequence[flow] = self.sequence[flow].wrapping_add(len as u32);
        bytes
    }

    fn packets(flow: usize, lens: &[usize]) -> Vec<Vec<u8>> {
        let mut sender = Self::new();
        lens.iter().map(|&len| sender.packet(flow, len, false)).collect()
    }
}

/// The writes that the coalescer makes for `packets`, each with its virtio header.
fn writes(packets: &[Vec<u8>], offloads: Offloads, refuses_merged: bool) -> Vec<Vec<u8>> {
    let mut allocator = POOL.allocator();
    let mut frames: Vec<_> = packets.iter().map(|packet| allocator.copy(packet).unwrap()).collect();
    let mut writes = Vec::new();
    let lost = Coalescer::new(offloads).write(&mut frames, |parts: &[IoSlice]| {
        if refuses_merged && parts[0][1] != virtio::GSO_NONE {
            return Err(rustix::io::Errno::INVAL.into());
        }
        writes.push(parts.iter().flat_map(|part| part.iter().copied()).collect::<Vec<u8>>());
        Ok(0)
    });
    assert_eq!(lost, 0);
    writes
}

fn split_all(writes: Vec<Vec<u8>>) -> Vec<Vec<u8>> {
    let (mut frames, mut allocator) = (Vec::new(), POOL.allocator());
    for mut write in writes {
        let (first, measured) = (frames.len(), measure(&mut write).unwrap().1);
        split(&mut write, &mut frames, &mut allocator).unwrap();
        let made = &frames[first..];
        assert_eq!((measured.frames, measured.bytes), (made.len(), made.iter().map(|it| it.len()).sum()));
    }
    frames.iter().map(|frame| frame.to_vec()).collect()
}

proptest! {
    #[test]
    fn each_flow_comes_out_unchanged_and_in_order(
        plan in vec((0usize..4, prop_oneof![6 => Just(1200usize), 1 => 1usize..1400], 0u8..30), 0..250),
    ) {
        let mut sender = Sender::new();
        let mut packets = Vec::new();
        for (flow, len, mutation) in plan {
            let mut packet = sender.packet(flow, len, mutation == 0);
            match mutation {
                1 => continue,
                2 => packet[27] ^= 0x10,
                3 => packet[1] ^= 0x10,
                _ => {}
            }
            packets.push(packet);
        }
        let mut seen = split_all(writes(&packets, ALL, false));
        // Damage to an IPv6 address makes a flow of its own.
        let flow = |packet: &Vec<u8>| (packet[packet.len() - 1], (packet[0] >> 4 == 6).then(|| packet[27]));
        seen.sort_by_key(flow);
        packets.sort_by_key(flow);
        // Merging may renumber the IPv4 identifiers of unfragmentable packets, which have no meaning (RFC 6864).
        for packet in seen.iter_mut().chain(&mut packets).filter(|packet| packet[0] >> 4 == 4) {
            let is_valid = lanegate_packet::checksum::Sum::of(&packet[..20]).is_valid();
            packet[4..6].fill(0);
            packet[10..12].fill(is_valid.into());
        }
        prop_assert!(seen == packets);
    }

    #[test]
    fn no_offload_header_causes_a_panic(header in vec(prop_oneof![0u8..6, any::<u8>()], 10), flow in 0usize..4, cut in 0usize..150) {
        let mut read = [header, Sender::packets(flow, &[64]).remove(0)].concat();
        read.truncate(cut);
        let mut frames = Vec::new();
        let outcome = split(&mut read, &mut frames, &mut POOL.allocator());
        prop_assert_eq!(outcome.is_ok(), !frames.is_empty());
    }
}

#[test]
fn consecutive_segments_are_one_write_if_the_kernel_has_the_offload() {
    for flow in 0..4 {
        let packets = Sender::packets(flow, &[1200, 1200, 10]);
        assert_eq!(writes(&packets, ALL, false).len(), 1);
        assert_eq!(split_all(writes(&packets, ALL, false)), packets);
        assert_eq!(
            writes(&packets, Offloads { tcp: true, udp: false }, false).len(),
            if flow < 2 { 1 } else { 3 }
        );
        assert_eq!(writes(&Sender::packets(flow, &[1200; 100]), ALL, false).len(), 2);
        assert_eq!(writes(&Sender::packets(flow, &[10; 129]), ALL, false).len(), 3);
    }
}

#[test]
fn a_refused_write_is_repeated_singly_and_in_order() {
    for flow in 0..4 {
        let packets = Sender::packets(flow, &[1200, 1200, 10]);
        let writes = writes(&packets, ALL, true);
        assert!(writes.iter().map(|write| &write[virtio::HEADER_LEN..]).eq(&packets));
    }
}

#[test]
fn a_corrupt_segment_is_neither_merged_nor_repaired() {
    for (flow, corrupt) in (0..4).flat_map(|flow| (0..3).map(move |corrupt| (flow, corrupt))) {
        let mut packets = Sender::packets(flow, &[1200; 3]);
        packets[corrupt][500] ^= 1;
        let writes = writes(&packets, ALL, false);
        assert!(writes.contains(&[&[0; virtio::HEADER_LEN][..], &packets[corrupt]].concat()));
        assert_eq!(split_all(writes), packets);
    }
}

#[test]
fn a_partial_checksum_is_completed() {
    let packet = Sender::packets(2, &[33]).remove(0);
    let mut read =
        [&[virtio::NEEDS_CHECKSUM, 0, 0, 0, 0, 0][..], &20u16.to_ne_bytes(), &6u16.to_ne_bytes(), &packet]
            .concat();
    // 10.0.0.1 + 10.0.0.2 + UDP + its length.
    read[36..38].copy_from_slice(&(0x0a01u16 + 0x0a02 + 17 + 41).to_be_bytes());
    assert_eq!(split_all(vec![read]), [packet]);
}
