//! Cutting packets and putting them together: the result is the original or nothing, in bounded memory.

use lanegate_packet::fragment;
use lanegate_packet::tunnel::Context;

use crate::support::choices::Choices;
use crate::support::gateway::*;
use crate::support::packet::{Packet, Tcp};
use crate::support::parsed::*;
use crate::support::{take_drops, with_context};

const MAX_WAITING_BYTES: usize = 4 << 20;
const MAX_PIECES: usize = 256;

pub fn run(bytes: &[u8]) {
    with_context(|context| {
        let choices = &mut Choices(bytes);
        match choices.byte() {
            0..80 => cut_anything(choices, context),
            80..200 => reassemble(choices, context),
            200..255 => reassemble_anything(choices, context),
            255 => flood(choices, context),
        }
    });
}

/// The router hands this to the TCP carrier with all its headers, so the whole of it can be compared.
fn original(id: u16, choices: &mut Choices) -> Packet {
    let is_v6 = choices.one_in(2);
    let len = if choices.one_in(16) { choices.below(64_800) } else { choices.len_like(&[1400, 2030, 5000]) };
    let (from, to) = ((ip(SERVER, is_v6), 2000).into(), (ip(OUTSIDE, is_v6), LISTEN_TCP).into());
    let mut packet =
        Packet { id, may_fragment: true, ..Packet::tcp(from, to, &Tcp::default(), &choices.filler(len)) };
    if choices.one_in(3) {
        packet.extend(choices);
    }
    packet
}

fn cut(packet: &[u8], mtu: usize, id: u32, context: &mut Context) -> Option<Vec<Vec<u8>>> {
    let mut pieces = Vec::new();
    fragment::cut(&mut packet.to_vec(), mtu, id, &mut pieces, &mut context.allocator).ok()?;
    Some(pieces.iter().map(|piece| piece.to_vec()).collect())
}

fn cut_anything(choices: &mut Choices, context: &mut Context) {
    let mut bytes = original(1, choices).bytes();
    if choices.one_in(2) {
        choices.damage(&mut bytes);
    }
    let mtu = choices.len_like(&[68, 576, 1280, 1500]);
    let Some(pieces) = cut(&bytes, mtu, 1, context) else { return };
    let whole = Parsed::of(&bytes).expect("a broken packet was cut");
    let Piece { offset: start, more: has_sequel, .. } =
        whole.piece.unwrap_or(Piece { id: 0, offset: 0, more: false });
    let mut data = Vec::new();
    for (at, bytes) in pieces.iter().enumerate() {
        let packet = Parsed::of(bytes).filter(Parsed::header_is_intact).expect("a broken piece");
        assert!(bytes.len() <= mtu && packet.bytes.len() == bytes.len());
        assert_eq!((packet.source, packet.destination), (whole.source, whole.destination));
        let place = packet.piece.map_or((0, false), |it| (it.offset, it.more));
        assert_eq!(place, (start + data.len(), has_sequel || at + 1 < pieces.len()));
        data.extend_from_slice(packet.transport);
    }
    // IPv6's destination options travel as data.
    assert!(data.ends_with(whole.transport) && whole.bytes.ends_with(&data));
}

fn reassemble(choices: &mut Choices, context: &mut Context) {
    let originals: Vec<_> = (0..=choices.below(3) as u16).map(|id| original(id, choices)).collect();
    let (mut pieces, mut counts) = (Vec::new(), Vec::new());
    for packet in &originals {
        let transport = packet.finished_transport();
        let step =
            (8 << choices.below(9)).max(transport.len() / 300 / 8 * 8).min((transport.len() - 1) / 8 * 8);
        // The first fragment must hold all extension headers (RFC 7112).
        let mtu = step + 48 + packet.extensions.iter().map(|(_, bytes)| bytes.len()).sum::<usize>();
        let by_the_router = choices.one_in(2).then(|| cut(&packet.bytes(), mtu, packet.id.into(), context));
        let own = by_the_router.flatten().filter(|pieces| pieces.len() > 1).unwrap_or_else(|| {
            let starts = (0..transport.len()).step_by(step);
            starts.map(|at| packet.fragment(&transport, at..transport.len().min(at + step))).collect()
        });
        counts.push(own.len());
        pieces.extend(own);
    }
    let mut is_faultless = counts.iter().all(|count| *count <= MAX_PIECES);
    for _ in 0..choices.below(12) {
        let (at, other) = (choices.below(pieces.len()), choices.below(pieces.len()));
        let fault = choices.below(16);
        match fault {
            0..10 => pieces.swap(at, other),
            10..13 => pieces[at..].reverse(),
            13 if pieces.len() > 1 => drop(pieces.remove(at)),
            14 => pieces.insert(at, pieces[other].clone()),
            _ => {
                // True bytes, which overlap others.
                let packet = &originals[choices.below(originals.len())];
                let transport = packet.finished_transport();
                let start = choices.below(transport.len()) / 8 * 8;
                let end = transport.len().min(start + 8 + 8 * choices.below(200));
                // With destination options, the two cutters count their offsets from different places.
                if packet.extensions.is_empty() && end - start < transport.len() {
                    pieces.insert(at, packet.fragment(&transport, start..end));
                }
            }
        }
        is_faultless &= fault < 13;
    }

    let mut gateway = Gateway::new(ports(), 1420, choices.pick(&[1, 2]), context);
    let mut sent: Vec<_> = pieces.iter().enumerate().flat_map(|(at, it)| gateway.send(at, WAN, it)).collect();
    sent.extend(gateway.rest());
    let dropped = take_drops(gateway.context);
    let originals: Vec<_> = originals.iter().map(|packet| (Place::Streams, packet.bytes())).collect();
    assert!(sent.iter().all(|packet| originals.contains(packet)), "a packet has changed");
    if is_faultless {
        assert!(originals.iter().all(|packet| sent.contains(packet)), "a packet is lost");
        assert_eq!((sent.len(), dropped), (originals.len(), 0));
    }
    assert!(dropped + 2 * sent.len() <= pieces.len() && (!sent.is_empty() || dropped == pieces.len()));
}

/// Fragments that disagree on everything. What comes of them must still be one whole packet.
fn reassemble_anything(choices: &mut Choices, context: &mut Context) {
    let mut gateway = Gateway::new(ports(), 1420, 1, context);
    let (template, mut pieces, mut wholes) = (original(0, choices), 0, 0);
    choices.steps(40, |choices| {
        let mut packet = Packet { class: choices.below(4) as u8, ..template.clone() };
        if choices.one_in(4) {
            (packet.extensions, packet.protocol) = (Vec::new(), choices.pick(&[TCP, FRAGMENT, 60]));
            packet.extend(choices);
        }
        let offset = choices.pick(&[0, 8, 16, 24, 32, 32_768, 65_504, 65_528]);
        let mut data = template.transport[..20].to_vec();
        data.resize(choices.pick(&[8, 16, 24, 0, 7, 32_736, 32_768]), 0);
        let more = offset == 0 || choices.one_in(2);
        let mut bytes = packet.around(&data, Some(Piece { id: 0, offset, more }));
        if choices.one_in(4) {
            choices.damage(&mut bytes);
            mend_header_checksum(&mut bytes);
        }
        pieces += 1;
        for (_, bytes) in gateway.send(0, WAN, &bytes).iter().filter(|(place, _)| *place == Place::Streams) {
            assert!(Parsed::of(bytes).is_some_and(|it| it.piece.is_none() && it.bytes.len() == bytes.len()));
            wholes += 1;
        }
    });
    gateway.rest();
    assert!(take_drops(gateway.context) + wholes <= pieces);
}

fn flood(choices: &mut Choices, context: &mut Context) {
    let mut gateway = Gateway::new(ports(), 1420, 1, context);
    let (mut packet, data) = (original(0, choices), vec![0; 32_000 + 8 * choices.below(4000)]);
    let (offset, mut waiting) = (8 * choices.below(2), 0);
    for id in 0..140 {
        packet.id = id;
        gateway.send(0, WAN, &packet.around(&data, Some(Piece { id: id.into(), offset, more: true })));
        waiting = waiting + 1 - take_drops(gateway.context);
        assert!(waiting * data.len() <= MAX_WAITING_BYTES);
    }
    gateway.rest();
    assert_eq!(take_drops(gateway.context), waiting);
}
