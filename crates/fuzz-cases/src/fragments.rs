//! Fuzzes IP fragmentation and reassembly: the result is the original packet or nothing, and memory stays bounded.

use lanegate_packet::fragment;
use lanegate_router::Batch;

use crate::support::choices::Choices;
use crate::support::gateway::with_batch;
use crate::support::gateway::*;
use crate::support::packet::{Packet, Tcp};
use crate::support::parsed::*;
use crate::support::take_drops;

const MAX_WAITING_BYTES: usize = 4 << 20;
const MAX_FRAGMENTS: usize = 256;

pub fn run(bytes: &[u8]) {
    with_batch(|batch| {
        let choices = &mut Choices(bytes);
        match choices.byte() {
            0..80 => fragment_anything(choices, batch),
            80..200 => reassemble(choices, batch),
            200..255 => reassemble_anything(choices, batch),
            255 => flood(choices, batch),
        }
    });
}

/// A packet for the TCP underlay. The router delivers those with all their headers, so every byte can be compared.
fn original(id: u16, choices: &mut Choices) -> Packet {
    let is_v6 = choices.one_in(2);
    let len = if choices.one_in(16) { choices.below(64_800) } else { choices.len_like(&[1400, 2030, 5000]) };
    let (from, to) = ((ip(SERVER, is_v6), 2000).into(), (ip(OUTSIDE, is_v6), LISTEN_TCP).into());
    let mut packet =
        Packet { id, may_fragment: true, ..Packet::tcp(from, to, &Tcp::default(), &choices.filler(len)) };
    if choices.one_in(3) {
        packet.add_extensions(choices);
    }
    packet
}

fn run_fragmenter(packet: &[u8], mtu: usize, id: u32, batch: &mut Batch) -> Option<Vec<Vec<u8>>> {
    let mut fragments = Vec::new();
    fragment::split(&mut packet.to_vec(), mtu, id, &mut fragments, &mut batch.context.allocator).ok()?;
    Some(fragments.iter().map(|fragment| fragment.to_vec()).collect())
}

fn fragment_anything(choices: &mut Choices, batch: &mut Batch) {
    let mut bytes = original(1, choices).bytes();
    if choices.one_in(2) {
        choices.damage(&mut bytes);
    }
    let mtu = choices.len_like(&[68, 576, 1280, 1500]);
    let Some(fragments) = run_fragmenter(&bytes, mtu, 1, batch) else { return };
    let whole = Parsed::of(&bytes).expect("a broken packet was fragmented");
    let FragmentInfo { offset: start, more: has_more, .. } =
        whole.fragment.unwrap_or(FragmentInfo { id: 0, offset: 0, more: false });
    let mut data = Vec::new();
    for (at, bytes) in fragments.iter().enumerate() {
        let packet = Parsed::of(bytes).filter(Parsed::header_is_intact).expect("a broken fragment");
        assert!(bytes.len() <= mtu && packet.bytes.len() == bytes.len());
        assert_eq!((packet.source, packet.destination), (whole.source, whole.destination));
        let position = packet.fragment.map_or((0, false), |it| (it.offset, it.more));
        assert_eq!(position, (start + data.len(), has_more || at + 1 < fragments.len()));
        data.extend_from_slice(packet.transport);
    }
    // IPv6's destination options travel as data.
    assert!(data.ends_with(whole.transport) && whole.bytes.ends_with(&data));
}

fn reassemble(choices: &mut Choices, batch: &mut Batch) {
    let originals: Vec<_> = (0..=choices.below(3) as u16).map(|id| original(id, choices)).collect();
    let mut fragments: Vec<Vec<u8>> = Vec::new();
    let mut counts: Vec<usize> = Vec::new();
    for packet in &originals {
        let transport = packet.finished_transport();
        let step =
            (8 << choices.below(9)).max(transport.len() / 300 / 8 * 8).min((transport.len() - 1) / 8 * 8);
        // The first fragment must hold all extension headers (RFC 7112).
        let mtu = step + 48 + packet.extensions.iter().map(|(_, bytes)| bytes.len()).sum::<usize>();
        let by_the_router =
            choices.one_in(2).then(|| run_fragmenter(&packet.bytes(), mtu, packet.id.into(), batch));
        let its_fragments =
            by_the_router.flatten().filter(|fragments| fragments.len() > 1).unwrap_or_else(|| {
                let starts = (0..transport.len()).step_by(step);
                starts.map(|at| packet.fragment(&transport, at..transport.len().min(at + step))).collect()
            });
        counts.push(its_fragments.len());
        fragments.extend(its_fragments);
    }
    let mut is_faultless = counts.iter().all(|count| *count <= MAX_FRAGMENTS);
    for _ in 0..choices.below(12) {
        let (at, other) = (choices.below(fragments.len()), choices.below(fragments.len()));
        let fault = choices.below(16);
        match fault {
            0..10 => fragments.swap(at, other),
            10..13 => fragments[at..].reverse(),
            13 if fragments.len() > 1 => drop(fragments.remove(at)),
            14 => fragments.insert(at, fragments[other].clone()),
            _ => {
                // A fragment with the original's bytes, which overlaps others.
                let packet = &originals[choices.below(originals.len())];
                let transport = packet.finished_transport();
                let start = choices.below(transport.len()) / 8 * 8;
                let end = transport.len().min(start + 8 + 8 * choices.below(200));
                // With destination options, the router's fragmenter and this test's count offsets differently.
                if packet.extensions.is_empty() && end - start < transport.len() {
                    fragments.insert(at, packet.fragment(&transport, start..end));
                }
            }
        }
        is_faultless &= fault < 13;
    }

    let mut gateway = Gateway::new(ports(), 1420, choices.pick(&[1, 2]), batch);
    let mut sent: Vec<_> =
        fragments.iter().enumerate().flat_map(|(at, it)| gateway.send(at, WAN, it)).collect();
    sent.extend(gateway.rest());
    let dropped = take_drops(&mut gateway.batch.context);
    let originals: Vec<_> = originals.iter().map(|packet| (Place::TcpUnderlay, packet.bytes())).collect();
    assert!(sent.iter().all(|packet| originals.contains(packet)), "a packet has changed");
    if is_faultless {
        assert!(originals.iter().all(|packet| sent.contains(packet)), "a packet is lost");
        assert_eq!((sent.len(), dropped), (originals.len(), 0));
    }
    assert!(dropped + 2 * sent.len() <= fragments.len() && (!sent.is_empty() || dropped == fragments.len()));
}

/// Sends fragments with inconsistent headers and offsets. Anything reassembled must still be one well-formed packet.
fn reassemble_anything(choices: &mut Choices, batch: &mut Batch) {
    let mut gateway = Gateway::new(ports(), 1420, 1, batch);
    let template = original(0, choices);
    let (mut fragments, mut reassembled) = (0, 0);
    choices.steps(40, |choices| {
        let mut packet = Packet { class: choices.below(4) as u8, ..template.clone() };
        if choices.one_in(4) {
            (packet.extensions, packet.protocol) = (Vec::new(), choices.pick(&[TCP, FRAGMENT, 60]));
            packet.add_extensions(choices);
        }
        let offset = choices.pick(&[0, 8, 16, 24, 32, 32_768, 65_504, 65_528]);
        let mut data = template.transport[..20].to_vec();
        data.resize(choices.pick(&[8, 16, 24, 0, 7, 32_736, 32_768]), 0);
        let more = offset == 0 || choices.one_in(2);
        let mut bytes = packet.with_ip_headers(&data, Some(FragmentInfo { id: 0, offset, more }));
        if choices.one_in(4) {
            choices.damage(&mut bytes);
            fix_header_checksum(&mut bytes);
        }
        fragments += 1;
        for (_, bytes) in
            gateway.send(0, WAN, &bytes).iter().filter(|(place, _)| *place == Place::TcpUnderlay)
        {
            assert!(
                Parsed::of(bytes).is_some_and(|it| it.fragment.is_none() && it.bytes.len() == bytes.len())
            );
            reassembled += 1;
        }
    });
    gateway.rest();
    assert!(take_drops(&mut gateway.batch.context) + reassembled <= fragments);
}

fn flood(choices: &mut Choices, batch: &mut Batch) {
    let mut gateway = Gateway::new(ports(), 1420, 1, batch);
    let mut packet = original(0, choices);
    let data = vec![0; 32_000 + 8 * choices.below(4000)];
    let offset = 8 * choices.below(2);
    let mut waiting = 0;
    for id in 0..140 {
        packet.id = id;
        gateway.send(
            0,
            WAN,
            &packet.with_ip_headers(&data, Some(FragmentInfo { id: id.into(), offset, more: true })),
        );
        waiting = waiting + 1 - take_drops(&mut gateway.batch.context);
        assert!(waiting * data.len() <= MAX_WAITING_BYTES);
    }
    gateway.rest();
    assert_eq!(take_drops(&mut gateway.batch.context), waiting);
}
