//! Ethernet and ARP headers.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use zerocopy::network_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

pub const HEADER_LEN: usize = 14;
/// Shorter frames are padded. The frame check sequence is not counted.
pub const MIN_FRAME_LEN: usize = 60;

pub const IPV4: u16 = 0x0800;
pub const ARP: u16 = 0x0806;
pub const VLAN: u16 = 0x8100;
/// The ethertype of an outer VLAN tag (IEEE 802.1ad).
pub const SERVICE_VLAN: u16 = 0x88a8;
pub const IPV6: u16 = 0x86dd;

#[derive(
    Clone,
    Copy,
    Default,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    FromBytes,
    IntoBytes,
    Immutable,
    KnownLayout,
    Unaligned,
)]
#[repr(transparent)]
pub struct Mac(pub [u8; 6]);

impl Mac {
    pub const BROADCAST: Self = Self([0xff; 6]);

    #[inline]
    pub fn is_group(self) -> bool {
        self.0[0] & 1 == 1
    }

    pub fn is_station(self) -> bool {
        !self.is_group() && self != Self::default()
    }
}

impl fmt::Display for Mac {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.0.map(|byte| format!("{byte:02x}")).join(":"))
    }
}

impl fmt::Debug for Mac {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, out)
    }
}

impl FromStr for Mac {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let byte = |part: &str| {
            let is_hex_pair = part.len() == 2 && part.bytes().all(|digit| digit.is_ascii_hexdigit());
            u8::from_str_radix(part, 16).ok().filter(|_| is_hex_pair)
        };
        let bytes: Option<Vec<u8>> = text.split([':', '-']).map(byte).collect();
        bytes.and_then(|bytes| bytes.try_into().ok()).map(Self).ok_or(())
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct EthernetHeader {
    pub destination: Mac,
    pub source: Mac,
    pub ethertype: U16,
}

/// What follows the ethertype [`VLAN`] (IEEE 802.1Q).
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct VlanTag {
    pub priority_and_id: U16,
    pub ethertype: U16,
}

/// The length of the frame's Ethernet header, with any VLAN tag.
#[inline(always)]
pub fn header_len(frame: &[u8]) -> usize {
    let is_tagged = frame.get(HEADER_LEN - 2..HEADER_LEN) == Some(&VLAN.to_be_bytes());
    HEADER_LEN + if is_tagged { size_of::<VlanTag>() } else { 0 }
}

impl VlanTag {
    pub const ID_MASK: u16 = 0xfff;

    #[inline]
    pub fn id(&self) -> u16 {
        self.priority_and_id.get() & Self::ID_MASK
    }
}

/// ARP for IPv4 over Ethernet (RFC 826).
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Arp {
    pub format: [u8; 6],
    pub operation: U16,
    pub sender_mac: Mac,
    pub sender: U32,
    pub target_mac: Mac,
    pub target: U32,
}

impl Arp {
    /// The hardware and protocol types, and the lengths of their addresses.
    pub const FORMAT: [u8; 6] = [0, 1, 8, 0, 6, 4];
    pub const REQUEST: u16 = 1;
    pub const REPLY: u16 = 2;
}
