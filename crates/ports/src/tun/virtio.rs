//! The header before each packet on a TUN device with offloads (virtio 1.2, section 5.1.6).

use zerocopy::native_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

pub const HEADER_LEN: usize = size_of::<VirtioHeader>();

pub const NEEDS_CHECKSUM: u8 = 1;

pub const WHOLE: u8 = 0;
pub const TCP_V4: u8 = 1;
pub const TCP_V6: u8 = 4;
pub const UDP: u8 = 5;

#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct VirtioHeader {
    pub flags: u8,
    pub segmentation: u8,
    /// Only a hint when the kernel writes it.
    pub headers_len: U16,
    pub segment_len: U16,
    pub checksum_start: U16,
    pub checksum_offset: U16,
}
