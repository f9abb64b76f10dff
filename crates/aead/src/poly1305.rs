//! Poly1305 on the scalar units, in 64-bit limbs. It absorbs 16-byte "chunks"; a "block" is ChaCha20's 64 bytes.
//!
//! The accumulator is `h0 + 2^64 h1 + 2^128 top`. A multiplication leaves `top` unreduced (below 2^63 + 2^3), and the
//! next step folds it while it adds its chunk, which shortens the chain of dependent instructions. A SIMD kernel may
//! run the same step inside its ChaCha20 rounds.

pub(crate) type Chunk = [u8; 16];

pub(crate) struct Poly1305 {
    pub h0: u64,
    pub h1: u64,
    pub top: u64,
    /// Clamped, so below 2^60.
    pub r0: u64,
    /// Clamped, so below 2^60 and a multiple of 4.
    pub r1: u64,
    pad: u128,
}

#[inline(always)]
fn mul(left: u64, right: u64) -> u128 {
    u128::from(left) * u128::from(right)
}

impl Poly1305 {
    #[inline(always)]
    pub fn new(r: &Chunk, pad: &Chunk) -> Self {
        let r = u128::from_le_bytes(*r) & 0x0fff_fffc_0fff_fffc_0fff_fffc_0fff_ffff;
        Self { h0: 0, h1: 0, top: 0, r0: r as u64, r1: (r >> 64) as u64, pad: u128::from_le_bytes(*pad) }
    }

    /// A placeholder, for a ChaCha20 pass that absorbs no chunks.
    #[inline(always)]
    pub fn idle() -> Self {
        Self::new(&[0; 16], &[0; 16])
    }

    /// `r1 * 2^128` modulo 2^130 - 5.
    #[inline(always)]
    pub fn wrapped_r1(&self) -> u64 {
        self.r1 + (self.r1 >> 2)
    }

    /// The accumulator with all but two bits of `top` folded in; the high part is at most 4.
    #[inline(always)]
    fn folded(&self) -> (u128, u64) {
        let low = u128::from(self.h1) << 64 | u128::from(self.h0);
        let (low, carry) = low.overflowing_add(u128::from((self.top & !3) + (self.top >> 2)));
        (low, (self.top & 3) + u64::from(carry))
    }

    #[inline(always)]
    pub fn absorb(&mut self, chunk: u128) {
        let (low, high) = self.folded();
        let (low, carry) = low.overflowing_add(chunk);
        let (h0, h1, h2) = (low as u64, (low >> 64) as u64, high + 1 + u64::from(carry));
        let d0 = mul(h0, self.r0) + mul(h1, self.wrapped_r1());
        let d1 = mul(h0, self.r1) + mul(h1, self.r0) + u128::from(h2 * self.wrapped_r1() + (d0 >> 64) as u64);
        (self.h0, self.h1, self.top) = (d0 as u64, d1 as u64, h2 * self.r0 + (d1 >> 64) as u64);
    }

    #[inline(always)]
    pub fn finish(self) -> u128 {
        let (low, high) = self.folded();
        // The value is below twice the prime; it is at least the prime exactly if adding 5 reaches 2^130.
        let reaches_prime = (high + u64::from(low.overflowing_add(5).1)) >> 2;
        low.wrapping_add(u128::from(5 * reaches_prime)).wrapping_add(self.pad)
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use num_bigint::BigUint;

    use super::*;

    /// Poly1305 without the pad, as RFC 8439 defines it in section 2.5, on big integers.
    pub fn reference_mac(r: &Chunk, chunks: &[Chunk]) -> u128 {
        let prime = (BigUint::from(1u8) << 130) - 5u8;
        let r = BigUint::from(u128::from_le_bytes(*r) & 0x0fff_fffc_0fff_fffc_0fff_fffc_0fff_ffff);
        let sum = chunks.iter().fold(BigUint::ZERO, |sum, chunk| {
            (sum + BigUint::from_bytes_le(chunk) + (BigUint::from(1u8) << 128)) * &r % &prime
        });
        u128::try_from(sum & BigUint::from(u128::MAX)).unwrap()
    }

    /// A value whose limbs sit at or next to the points where they carry.
    pub fn carry_edge_case(random: &mut fastrand::Rng) -> Chunk {
        let mut limb = || match random.u8(..5) {
            0 => 0,
            1 => random.u64(..8),
            2 => u64::MAX,
            3 => u64::MAX - random.u64(..8),
            _ => random.u64(..),
        };
        (u128::from(limb()) << 64 | u128::from(limb())).to_le_bytes()
    }

    fn ours(r: &Chunk, chunks: &[Chunk]) -> u128 {
        let mut mac = Poly1305::new(r, &[0; 16]);
        chunks.iter().for_each(|chunk| mac.absorb(u128::from_le_bytes(*chunk)));
        mac.finish()
    }

    #[test]
    fn carries_match_the_definition() {
        let mut random = fastrand::Rng::with_seed(1305);
        for _ in 0..50_000 {
            let r = carry_edge_case(&mut random);
            let chunks: Vec<_> = (0..random.usize(..7)).map(|_| carry_edge_case(&mut random)).collect();
            assert_eq!(ours(&r, &chunks), reference_mac(&r, &chunks), "{r:?} {chunks:?}");
        }
    }

    #[test]
    fn sums_around_the_prime_are_reduced() {
        // With r = 1 these three chunks sum to 2^130 - 16 + extra.
        let r = 1u128.to_le_bytes();
        for extra in 0..32u128 {
            let chunks = [u128::MAX - 15, extra, 0].map(u128::to_le_bytes);
            assert_eq!(ours(&r, &chunks), reference_mac(&r, &chunks), "{extra}");
        }
    }
}
