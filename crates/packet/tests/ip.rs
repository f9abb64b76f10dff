//! The IP views and builders, with `etherparse` as the second opinion.

use etherparse::{IpSlice, Ipv4HeaderSlice};
use lanegate_packet::ip::{self, IpHeader, IpView};
use lanegate_packet::{Address, DropReason, Frame, Pool};
use proptest::collection::vec;
use proptest::prelude::*;

fn addresses() -> impl Strategy<Value = [Address; 2]> {
    let v6 = |bits: u128| Address::v6(bits | 1 << 125);
    prop_oneof![
        any::<[u32; 2]>().prop_map(|it| it.map(Address::v4)),
        any::<[u128; 2]>().prop_map(move |it| it.map(v6))
    ]
}

fn packet(header: IpHeader, payload: &[u8]) -> Frame {
    static POOL: std::sync::LazyLock<&Pool> = std::sync::LazyLock::new(Pool::new);
    let mut frame = POOL.allocator().copy(payload).unwrap();
    header.push(&mut frame).unwrap();
    frame
}

fn v6(protocol: u8, payload: &[u8]) -> Frame {
    packet(IpHeader::new(Address::v6(0xfd << 120), Address::v6(0xfd << 120 | 1), protocol), payload)
}

proptest! {
    #[test]
    fn built_and_changed_headers_read_back(
        [source, destination] in addresses(), class: u8, ttl in 1u8.., id: u16, ecn in 0u8..4, len in 1usize..99
    ) {
        let header = IpHeader { source, destination, protocol: ip::UDP, class, ttl, id };
        let mut frame = packet(header, &vec![9; len]);
        frame.push_back(5).unwrap();
        let mut view = IpView::parse(&mut frame).unwrap();
        view.lower_ttl();
        view.set_ecn(ecn);
        prop_assert!(view.header_checksum_is_valid());
        prop_assert_eq!((view.source(), view.destination()), (source, destination));
        prop_assert_eq!((view.ttl(), view.class()), (ttl - 1, class & !3 | ecn));
        prop_assert_eq!(view.payload(&view.upper().unwrap()).len(), len);

        let theirs = IpSlice::from_slice(&frame).unwrap();
        prop_assert_eq!((theirs.source_addr(), theirs.destination_addr()), (source.ip(), destination.ip()));
        prop_assert_eq!(theirs.payload().payload.len(), len);
        if source.is_v4() {
            let header = Ipv4HeaderSlice::from_slice(&frame).unwrap().to_header();
            prop_assert_eq!(header.header_checksum, header.calc_header_checksum());
        }
    }

    #[test]
    fn any_extension_chain_ends_inside_the_packet(
        first in prop_oneof![Just(0u8), Just(43), Just(44), Just(60)],
        rest in vec(prop_oneof![Just(0u8), Just(1), Just(44), Just(60), any::<u8>()], 0..64),
    ) {
        let mut frame = v6(first, &rest);
        let view = IpView::parse(&mut frame).unwrap();
        if let Some(upper) = view.upper() {
            prop_assert_eq!(upper.offset + view.payload(&upper).len(), view.total_len());
        }
    }
}

#[test]
fn extension_headers_are_skipped() {
    let options = [ip::FRAGMENT, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
    let fragment = [ip::TCP, 0, 0x05, 0xa9, 0, 0, 1, 2];
    let mut frame = v6(ip::HOP_BY_HOP, &[&options[..], &fragment, b"data"].concat());
    let view = IpView::parse(&mut frame).unwrap();
    let upper = view.upper().unwrap();
    let fragment = upper.fragment.unwrap();
    assert_eq!((upper.protocol, view.payload(&upper)), (ip::TCP, &b"data"[..]));
    assert_eq!((fragment.id, fragment.offset, fragment.more), (258, 1448, true));
}

#[test]
fn impossible_headers_are_refused() {
    let good = packet(IpHeader::new(Address::v4(1), Address::v4(2), ip::UDP), &[0; 8]).to_vec();
    let refusal = |mut bytes: Vec<u8>| IpView::parse(&mut bytes).err();
    for len in 0..good.len() {
        assert_eq!(refusal(good[..len].to_vec()), Some(DropReason::Malformed));
    }
    for (at, byte) in [(0, 0x55), (0, 0x44), (0, 0x48), (3, 19), (3, 29)] {
        let mut bytes = good.clone();
        bytes[at] = byte;
        assert_eq!(refusal(bytes), Some(DropReason::Malformed), "{at} {byte}");
    }
    let mut mapped = v6(ip::UDP, &[0; 8]).to_vec();
    mapped[8..24].copy_from_slice(&Address::v4(0x0a00_0001).bits().to_be_bytes());
    assert_eq!(refusal(mapped), Some(DropReason::Martian));
}
