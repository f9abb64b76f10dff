//! Longest-prefix match for both IP versions.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::ops::BitAnd;

use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use lanegate_packet::Address;
use prefix_trie::{Prefix, PrefixMap};

/// Up to this many prefixes a linear scan is faster than the trie, and most gateways have no more.
const SHORT_LIST: usize = 16;

trait Net: Prefix + Copy {
    type Bits: Copy + PartialEq + BitAnd<Output = Self::Bits>;

    fn host(bits: Self::Bits) -> Self;
    fn network_and_mask(&self) -> (Self::Bits, Self::Bits);
}

impl Net for Ipv4Net {
    type Bits = u32;

    fn host(bits: u32) -> Self {
        Ipv4Addr::from(bits).into()
    }

    fn network_and_mask(&self) -> (u32, u32) {
        (self.network().into(), self.netmask().into())
    }
}

impl Net for Ipv6Net {
    type Bits = u128;

    fn host(bits: u128) -> Self {
        Ipv6Addr::from(bits).into()
    }

    fn network_and_mask(&self) -> (u128, u128) {
        (self.network().into(), self.netmask().into())
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Match<V> {
    pub len: u8,
    pub value: V,
}

#[derive(Clone)]
struct Family<N: Net, V> {
    trie: PrefixMap<N, V>,
    /// While the trie has at most `SHORT_LIST` entries: the network, mask and value of each, longest prefix first.
    list: Vec<(N::Bits, N::Bits, Match<V>)>,
    is_short: bool,
}

impl<N: Net, V: Copy> Family<N, V> {
    fn new() -> Self {
        Self { trie: PrefixMap::new(), list: Vec::new(), is_short: true }
    }

    fn set(&mut self, prefix: N, value: Option<V>) {
        match value {
            Some(value) => self.trie.insert(prefix, value),
            None => self.trie.remove(&prefix),
        };
        self.list.clear();
        self.is_short = self.trie.len() <= SHORT_LIST;
        if self.is_short {
            self.list.extend(self.trie.iter().map(|(prefix, &value)| {
                let (network, mask) = prefix.network_and_mask();
                (network, mask, Match { len: prefix.prefix_len(), value })
            }));
            self.list.sort_by_key(|(_, _, found)| std::cmp::Reverse(found.len));
        }
    }

    #[inline]
    fn lookup(&self, bits: N::Bits) -> Option<Match<V>> {
        if !self.is_short {
            return self.lookup_in_trie(bits);
        }
        self.list.iter().find(|(network, mask, _)| bits & *mask == *network).map(|(_, _, found)| *found)
    }

    #[inline(never)]
    fn lookup_in_trie(&self, bits: N::Bits) -> Option<Match<V>> {
        self.trie.get_lpm(&N::host(bits)).map(|(prefix, &value)| Match { len: prefix.prefix_len(), value })
    }

    #[inline]
    fn find_longest<R>(&self, bits: N::Bits, accept: impl Fn(Match<V>) -> Option<R>) -> Option<R> {
        accept(self.lookup(bits)?).or_else(|| self.find_among_all(bits, accept))
    }

    #[inline(never)]
    fn find_among_all<R>(&self, bits: N::Bits, accept: impl Fn(Match<V>) -> Option<R>) -> Option<R> {
        let shortest_first = self.trie.cover(&N::host(bits));
        shortest_first.filter_map(|(prefix, &value)| accept(Match { len: prefix.prefix_len(), value })).last()
    }
}

#[derive(Clone)]
pub struct PrefixTable<V> {
    v4: Family<Ipv4Net, V>,
    v6: Family<Ipv6Net, V>,
}

impl<V: Copy> Default for PrefixTable<V> {
    fn default() -> Self {
        Self { v4: Family::new(), v6: Family::new() }
    }
}

impl<V: Copy> PrefixTable<V> {
    #[inline]
    pub fn len(&self) -> usize {
        self.v4.trie.len() + self.v6.trie.len()
    }

    /// Replaces any earlier value of the prefix. Its host bits are ignored.
    pub fn insert(&mut self, prefix: IpNet, value: V) {
        self.set(prefix, Some(value));
    }

    pub fn remove(&mut self, prefix: IpNet) {
        self.set(prefix, None);
    }

    pub fn set(&mut self, prefix: IpNet, value: Option<V>) {
        match prefix.trunc() {
            IpNet::V4(prefix) => self.v4.set(prefix, value),
            IpNet::V6(prefix) => self.v6.set(prefix, value),
        }
    }

    #[inline(always)]
    pub fn lookup(&self, address: Address) -> Option<Match<V>> {
        if address.is_v4() { self.v4.lookup(address.low_bits()) } else { self.v6.lookup(address.bits()) }
    }

    /// What `accept` makes of the longest matching prefix that it does not refuse.
    #[inline(always)]
    pub fn find_longest<R>(&self, address: Address, accept: impl Fn(Match<V>) -> Option<R>) -> Option<R> {
        if address.is_v4() {
            self.v4.find_longest(address.low_bits(), accept)
        } else {
            self.v6.find_longest(address.bits(), accept)
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::net::IpAddr;

    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    /// Few bits vary, so that prefixes nest and repeat.
    fn prefix() -> impl Strategy<Value = IpNet> {
        prop_oneof![
            (any::<u32>(), 0u8..=32).prop_map(|(bits, len)| (IpAddr::V4((bits & 0x8100_0103).into()), len)),
            (any::<u128>(), 0u8..=128)
                .prop_map(|(bits, len)| (IpAddr::V6((bits & (0x81 << 120 | 3)).into()), len)),
        ]
        .prop_map(|(ip, len)| IpNet::new(ip, len).unwrap())
    }

    proptest! {
        #[test]
        fn lookups_match_a_scan_while_the_table_grows_and_shrinks(prefixes in vec(prefix(), 0..70)) {
            let (mut table, mut model) = (PrefixTable::default(), BTreeMap::new());
            for (step, &prefix) in prefixes.iter().chain(&prefixes).enumerate() {
                if step < prefixes.len() {
                    table.insert(prefix, step);
                    model.insert(prefix.trunc(), step);
                } else {
                    table.remove(prefix);
                    model.remove(&prefix.trunc());
                }
                for ip in prefixes.iter().map(IpNet::addr) {
                    let covering = model.iter().filter(|(prefix, _)| prefix.contains(&ip));
                    let matches = covering.map(|(prefix, &value)| Match { len: prefix.prefix_len(), value });
                    prop_assert_eq!(table.lookup(ip.into()), matches.max_by_key(|found| found.len));
                }
            }
        }
    }
}
