//! The header before each packet on a TUN device with offloads (virtio 1.2, section 5.1.6).

use zerocopy::native_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

pub const HEADER_LEN: usize = size_of::<VirtioHeader>();

pub const NEEDS_CHECKSUM: u8 = 1;

pub const GSO_NONE: u8 = 0;
pub const GSO_TCPV4: u8 = 1;
pub const GSO_TCPV6: u8 = 4;
pub const GSO_UDP_L4: u8 = 5;

#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct VirtioHeader {
    pub flags: u8,
    pub gso_type: u8,
    /// The length of the IP and transport headers. In packets from the kernel it is only a hint.
    pub headers_len: U16,
    pub segment_len: U16,
    pub checksum_start: U16,
    pub checksum_offset: U16,
}
