//! The NAT's outside addresses. A flow names its address by an index of one byte.

use std::net::IpAddr;

use lanegate_packet::Address;

use crate::config::MAX_NAT_ADDRESSES;

/// The IPv4 addresses have the indices from 0 up, and the IPv6 ones those from the last down. So the addresses of one
/// version can change while the flows of the other go on.
pub struct OutsideAddresses {
    /// The IPv6 addresses, and then the IPv4 ones. Each list is sorted.
    by_version: [Vec<Address>; 2],
    by_index: Box<[Address; MAX_NAT_ADDRESSES]>,
}

#[inline(always)]
fn index(position: usize, is_v4: bool) -> u8 {
    (if is_v4 { position } else { MAX_NAT_ADDRESSES - 1 - position }) as u8
}

impl OutsideAddresses {
    pub fn new(all: &[IpAddr]) -> Self {
        let mut by_index = Box::new([Address::default(); MAX_NAT_ADDRESSES]);
        let by_version = [false, true].map(|is_v4| {
            let all = all.iter().take(MAX_NAT_ADDRESSES).map(|&ip| Address::from(ip));
            let mut sorted: Vec<_> = all.filter(|it| it.is_v4() == is_v4).collect();
            sorted.sort_unstable();
            sorted.dedup();
            for (position, address) in sorted.iter().enumerate() {
                by_index[usize::from(index(position, is_v4))] = *address;
            }
            sorted
        });
        Self { by_version, by_index }
    }

    #[inline(always)]
    fn of_version(&self, is_v4: bool) -> &[Address] {
        &self.by_version[usize::from(is_v4)]
    }

    pub fn agrees_with(&self, other: &Self, is_v4: bool) -> bool {
        self.of_version(is_v4) == other.of_version(is_v4)
    }

    #[inline(always)]
    pub fn at(&self, index: u8) -> Address {
        self.by_index[usize::from(index)]
    }

    #[inline(always)]
    pub fn index_of(&self, address: Address) -> Option<u8> {
        let is_v4 = address.is_v4();
        self.of_version(is_v4).binary_search(&address).ok().map(|position| index(position, is_v4))
    }

    /// The index of the address for an inside host. All of a host's mappings use the same one (RFC 4787 REQ-2).
    pub fn choose(&self, inside: Address) -> Option<u8> {
        let is_v4 = inside.is_v4();
        Some(index((inside.low_bits() as usize).checked_rem(self.of_version(is_v4).len())?, is_v4))
    }
}
