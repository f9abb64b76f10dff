//! Chooses one of a route's next hops for a flow.

use lanegate_packet::Address;

use super::NextHop;

/// One step of a quick hash without a key. The result's low half is the better mixed.
#[inline(always)]
pub fn mix(hash: u64, word: u64) -> u64 {
    const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
    (hash ^ word).wrapping_mul(GOLDEN_RATIO).rotate_left(32)
}

/// The same for all packets of a flow. `ports` are the TCP or UDP ports, or zero. It has so few values that the route
/// cache can hold the next hop for each.
#[inline(always)]
pub fn flow_hash(source: Address, destination: Address, ports: [u16; 2]) -> u8 {
    let [source, destination] =
        [source, destination].map(|it| mix((it.bits() >> 64) as u64, it.bits() as u64));
    let ports = u64::from(ports[0]) << 16 | u64::from(ports[1]);
    (mix(mix(mix(0, source), destination), ports) >> 24) as u8
}

/// Gives each hop that `resolve` accepts a share of the hashes that matches its weight (hash-threshold, RFC 2992).
#[inline]
pub fn choose<Hop, T>(hops: &[(Hop, u16)], hash: u8, resolve: impl Fn(&Hop) -> Option<T>) -> Option<T> {
    let usable = || hops.iter().filter_map(|(hop, weight)| Some((resolve(hop)?, u64::from(*weight))));
    let total: u64 = usable().map(|(_, weight)| weight).sum();
    let (point, mut threshold) = ((u64::from(hash) * total) >> u8::BITS, 0);
    usable().find_map(|(hop, weight)| {
        threshold += weight;
        (point < threshold).then_some(hop)
    })
}

/// As [`choose`], among the hops whose port `is_usable`.
#[inline]
pub fn choose_hop(hops: &[(NextHop, u16)], hash: u8, is_usable: impl Fn(u16) -> bool) -> Option<NextHop> {
    choose(hops, hash, |hop| is_usable(hop.port).then_some(*hop))
}
