//! Poly1305's arithmetic modulo 2^130 - 5 on sixteen numbers at once, with the 52-bit multiplier of AVX-512 IFMA.
//!
//! Limbs have 52, 52 and 26 bits, so both halves of each product land on a limb's boundary and need no shift.

use super::Avx512;
use super::vectors::{Wide, WideMask};

const LIMB: u64 = (1 << 52) - 1;
const TOP_LIMB: u64 = (1 << 26) - 1;

/// A number below 2^130 + 2^108, in three limbs.
///
/// The first two limbs have stale bits above their 52, which the multiplier ignores. [`Self::limbs`] clears them.
#[derive(Clone, Copy)]
pub(super) struct Number([Wide; 3]);

/// A number times 1, 2^52 and 2^104: one multiple for each limb of the other factor.
#[derive(Clone, Copy)]
pub(super) struct Factor([Number; 3]);

impl Number {
    #[inline(always)]
    pub fn zero(cpu: Avx512) -> Self {
        Self([cpu.splat_wide(0); 3])
    }

    /// `low + 2^64 high + 2^128 top`, where `top` is 0 or 1.
    #[inline(always)]
    pub fn new(low: Wide, high: Wide, top: Wide) -> Self {
        let middle = low.shift_right::<52>() | high.shift_left::<12>();
        Self([low, middle, high.shift_right::<40>() | top.shift_left::<24>()])
    }

    #[inline(always)]
    fn limbs(self, cpu: Avx512) -> [Wide; 3] {
        let Self([low, middle, top]) = self;
        [low & cpu.splat_wide(LIMB), middle & cpu.splat_wide(LIMB), top]
    }

    /// Reduces columns that weigh 1, 2^52, 2^104 and 2^156. The first three are below 2^55, and the last below 2^29.
    #[inline(always)]
    fn reduce(cpu: Avx512, [c0, c1, c2, c3]: [Wide; 4]) -> Self {
        // 2^130 is congruent to 5. `overflow` is below 2^56, so the first carry is below 2^7 and the second below 2^4.
        let overflow = c2.shift_right::<26>() + c3.shift_left::<26>();
        let c0 = c0 + overflow + overflow.shift_left::<2>();
        let c1 = c1 + c0.shift_right::<52>();
        Self([c0, c1, (c2 & cpu.splat_wide(TOP_LIMB)) + c1.shift_right::<52>()])
    }

    #[inline(always)]
    fn times_limb(self, cpu: Avx512) -> Self {
        let [low, middle, top] = self.limbs(cpu);
        Self::reduce(cpu, [cpu.splat_wide(0), low, middle, top])
    }

    #[inline(always)]
    pub fn to_factor(self, cpu: Avx512) -> Factor {
        let shifted = self.times_limb(cpu);
        Factor([self, shifted, shifted.times_limb(cpu)])
    }

    /// `self * factor + addend`: one step of Horner's rule.
    #[inline(always)]
    pub fn multiply_add(self, cpu: Avx512, factor: &Factor, addend: Self) -> Self {
        let [c0, c1, c2] = addend.limbs(cpu);
        let mut columns = [c0, c1, c2, cpu.splat_wide(0)];
        // A column sums at most seven terms of 52 bits. The last sums three, each below 2^26 + 2^4.
        for (limb, multiple) in self.0.into_iter().zip(&factor.0) {
            for (at, other) in multiple.0.into_iter().enumerate() {
                columns[at] = columns[at].add_low_product(limb, other);
                columns[at + 1] = columns[at + 1].add_high_product(limb, other);
            }
        }
        Self::reduce(cpu, columns)
    }

    /// Reduces the number fully and adds `pad`, modulo 2^128. Both `pad` and the result are a low and a high half.
    #[inline(always)]
    pub fn finish(self, cpu: Avx512, pad: [Wide; 2]) -> [Wide; 2] {
        let [h0, h1, h2] = self.limbs(cpu);
        // The value is below twice the prime; it is at least the prime exactly if adding 5 reaches 2^130.
        let carry = (h1 + (h0 + cpu.splat_wide(5)).shift_right::<52>()).shift_right::<52>();
        let reaches_prime = (h2 + carry).shift_right::<26>();
        let [p0, p1, p2] = Self::new(pad[0], pad[1], cpu.splat_wide(0)).limbs(cpu);
        let h0 = h0 + p0 + reaches_prime + reaches_prime.shift_left::<2>();
        let h1 = h1 + p1 + h0.shift_right::<52>();
        let h2 = h2 + p2 + h1.shift_right::<52>();
        let [h0, h1, h2] = Self([h0, h1, h2]).limbs(cpu);
        [h0 | h1.shift_left::<52>(), h1.shift_right::<12>() | h2.shift_left::<40>()]
    }

    #[inline(always)]
    pub fn select(lanes: WideMask, chosen: Self, mut other: Self) -> Self {
        unrolled!(limb in 3 { other.0[limb] = other.0[limb].replace(lanes, chosen.0[limb]) });
        other
    }

    /// Result `n` holds chunk `n` of each input's vectors.
    #[inline(always)]
    pub fn transpose(numbers: &[Self; 4]) -> [Self; 4] {
        let (mut transposed, [a, b, c, d]) = (*numbers, numbers);
        unrolled!(limb in 3 {
            let limbs = Wide::transpose([a.0[limb], b.0[limb], c.0[limb], d.0[limb]]);
            unrolled!(at in 4 { transposed[at].0[limb] = limbs[at] });
        });
        transposed
    }
}

impl Factor {
    /// Repeats chunk `index` of each vector throughout that vector.
    #[inline(always)]
    pub fn repeat_chunk(&self, index: usize) -> Self {
        let mut repeated = *self;
        for multiple in 0..3 {
            for limb in 0..3 {
                repeated.0[multiple].0[limb] = self.0[multiple].0[limb].repeat_chunk(index);
            }
        }
        repeated
    }
}
