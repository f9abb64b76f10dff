//! The NAT's outside addresses. A flow names its address by an index of one byte.

use lanegate_packet::Address;

use crate::config::{MAX_NAT_ADDRESSES, Uplink};

/// One uplink's addresses of one IP version.
#[derive(Clone)]
struct Pool {
    port: u16,
    /// Sorted, and never empty.
    addresses: Vec<Address>,
    /// The index of each address.
    indices: Vec<u8>,
}

#[derive(Default)]
pub struct OutsideAddresses {
    pools: Vec<Pool>,
    /// Each address with its index and its uplink, sorted.
    sorted: Vec<(Address, u8, u16)>,
    by_index: Vec<Address>,
}

impl OutsideAddresses {
    /// A pool that `self` has too keeps its indices, so that its flows go on while another changes. Also returns which
    /// indices those are.
    pub fn changed_to(&self, uplinks: &[Uplink]) -> (Self, [bool; MAX_NAT_ADDRESSES]) {
        let (mut pools, mut is_kept, mut room) = (Vec::new(), [false; MAX_NAT_ADDRESSES], MAX_NAT_ADDRESSES);
        for (Uplink { port, addresses }, is_v4) in uplinks.iter().flat_map(|it| [(it, true), (it, false)]) {
            let of_version = addresses.iter().map(|ip| Address::from(*ip)).filter(|it| it.is_v4() == is_v4);
            let mut addresses: Vec<_> = of_version.take(room).collect();
            addresses.sort_unstable();
            addresses.dedup();
            room -= addresses.len();
            let earlier = self.pools.iter().find(|it| (it.port, &it.addresses) == (*port, &addresses));
            let indices = earlier.map(|pool| pool.indices.clone()).unwrap_or_default();
            indices.iter().for_each(|index| is_kept[usize::from(*index)] = true);
            pools.extend((!addresses.is_empty()).then_some(Pool { port: *port, addresses, indices }));
        }
        let mut free = (0..=u8::MAX).filter(|index| !is_kept[usize::from(*index)]);
        let (mut sorted, mut by_index) = (Vec::new(), vec![Address::default(); MAX_NAT_ADDRESSES]);
        for Pool { port, addresses, indices } in &mut pools {
            indices.extend(free.by_ref().take(addresses.len() - indices.len()));
            for (&address, &index) in addresses.iter().zip(&*indices) {
                sorted.push((address, index, *port));
                by_index[usize::from(index)] = address;
            }
        }
        sorted.sort_unstable();
        (Self { pools, sorted, by_index }, is_kept)
    }

    #[inline(always)]
    pub fn at(&self, index: u8) -> Address {
        self.by_index[usize::from(index)]
    }

    /// The address's index, and the port that has it.
    #[inline(always)]
    pub fn find(&self, address: Address) -> Option<(u8, u16)> {
        let (_, index, port) = self.sorted[self.sorted.binary_search_by_key(&address, |it| it.0).ok()?];
        Some((index, port))
    }

    /// The index of the address for an inside host. All of a host's mappings on one uplink use the same one (RFC 4787
    /// REQ-2).
    pub fn choose(&self, inside: Address, uplink: u16) -> Option<u8> {
        let pool =
            self.pools.iter().find(|it| it.port == uplink && it.addresses[0].is_v4() == inside.is_v4())?;
        pool.indices.get(inside.low_bits() as usize % pool.addresses.len()).copied()
    }
}
