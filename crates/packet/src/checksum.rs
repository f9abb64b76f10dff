//! The Internet checksum (RFC 1071), whole and incremental (RFC 1624).

use crate::Address;

/// A one's complement sum in progress. It adds little-endian words, which gives the same bytes
/// as big-endian ones (RFC 1071, section 2B) without a swap for each.
#[derive(Clone, Copy, Default)]
pub struct Sum(u64);

impl Sum {
    #[inline]
    pub fn of(bytes: &[u8]) -> Self {
        Self(0).bytes(bytes)
    }

    #[inline]
    pub fn pseudo_header(source: Address, destination: Address, protocol: u8, len: usize) -> Self {
        Self(0).address(source).address(destination).word(protocol.into()).word(len as u16)
    }

    /// Only the last part of a sum may have an odd length.
    #[inline]
    pub fn bytes(self, bytes: &[u8]) -> Self {
        let (words, tail) = bytes.as_chunks();
        let tail = tail.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte));
        let words = words.iter().map(|word| u64::from(u32::from_le_bytes(*word)));
        Self(self.0 + tail + words.fold(0, u64::wrapping_add))
    }

    #[inline]
    pub fn word(self, word: u16) -> Self {
        Self(self.0 + u64::from(word.swap_bytes()))
    }

    /// Adds an address. The prefix of a mapped IPv4 address is zeros and 0xffff, which leave the sum as it is.
    #[inline]
    pub fn address(self, address: Address) -> Self {
        let halves = |bits: u64| (bits >> 32) + (bits & 0xffff_ffff);
        let (high, low) = ((address.bits() >> 64) as u64, address.bits() as u64);
        Self(self.0 + halves(high.swap_bytes()) + halves(low.swap_bytes()))
    }

    /// The uninverted sum, which is what a device with checksum offload expects in the checksum field.
    #[inline]
    pub fn fold(self) -> u16 {
        let (low, carry) = (self.0 as u32).overflowing_add((self.0 >> 32) as u32);
        let sum = low + u32::from(carry);
        let (low, carry) = (sum as u16).overflowing_add((sum >> 16) as u16);
        (low + u16::from(carry)).swap_bytes()
    }

    /// The value for a checksum field that was zero when it was summed.
    #[inline]
    pub fn finish(self) -> u16 {
        !self.fold()
    }

    /// As [`Sum::finish`], but never zero, which in UDP means no checksum.
    #[inline]
    pub fn finish_nonzero(self) -> u16 {
        match self.finish() {
            0 => 0xffff,
            checksum => checksum,
        }
    }

    #[inline]
    pub fn is_valid(self) -> bool {
        self.fold() == 0xffff
    }
}

/// The checksum after data that summed to `old` has changed and sums to `new`.
#[inline]
pub fn patch(checksum: u16, old: Sum, new: Sum) -> u16 {
    new.word(!checksum).word(old.finish()).finish()
}

#[cfg(test)]
mod tests {
    use etherparse::checksum::Sum16BitWords;
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn extreme_bytes(len: std::ops::Range<usize>) -> impl Strategy<Value = Vec<u8>> {
        prop_oneof![vec(any::<u8>(), len.clone()), vec(prop_oneof![Just(0), Just(0xff)], len)]
    }

    proptest! {
        #[test]
        fn sums_match_etherparse(bytes in extreme_bytes(0..2000)) {
            let expected = Sum16BitWords::new().add_slice(&bytes).ones_complement().to_be();
            prop_assert_eq!(Sum::of(&bytes).finish(), expected);
        }

        #[test]
        fn a_patch_equals_a_recomputation(old in extreme_bytes(8..9), new in extreme_bytes(8..9), rest: u16) {
            let whole = |part: &[u8]| Sum::of(part).word(rest).word(0x4500).finish();
            prop_assert_eq!(patch(whole(&old), Sum::of(&old), Sum::of(&new)), whole(&new));
        }
    }
}
