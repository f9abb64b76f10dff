//! Vector Poly1305: an independent MAC in each lane, in five limbs of 26 bits.
//!
//! A product needs 64 bits, which is two lanes, so the even and the odd lanes are computed apart, each as a [`Half`].

use std::ops::{Add, BitAnd, BitOr, Mul, Shl, Shr};

use crate::vector::Lanes;

/// Masks for a 26-bit limb and a 32-bit word.
const LIMB: u64 = (1 << 26) - 1;
const WORD: u64 = u32::MAX as u64;

/// A vector read as 64-bit numbers, with arithmetic operators.
#[derive(Clone, Copy)]
struct Wide<L: Lanes>(L, L::Row);

macro_rules! operators {
    ($($name:ident $method:ident($this:ident, $right:ident: $type:ty) = $row:expr;)*) => {$(
        impl<L: Lanes> $name<$type> for Wide<L> {
            type Output = Self;

            #[inline(always)]
            fn $method($this, $right: $type) -> Self {
                Self($this.0, $row)
            }
        }
    )*};
}

operators! {
    Add add(self, right: Self) = self.0.add_wide(self.1, right.1);
    Add add(self, right: u64) = self.0.add_wide(self.1, self.0.splat_wide(right));
    Mul mul(self, right: Self) = self.0.multiply_wide(self.1, right.1);
    BitAnd bitand(self, right: u64) = self.0.and(self.1, self.0.splat_wide(right));
    BitOr bitor(self, right: Self) = self.0.or(self.1, right.1);
    Shl shl(self, bits: u64) = self.0.shift_left_wide(self.1, bits);
    Shr shr(self, bits: u64) = self.0.shift_right_wide(self.1, bits);
}

#[inline(always)]
fn times_five<L: Lanes>(number: Wide<L>) -> Wide<L> {
    number + (number << 2)
}

/// Zero-extends each 32-bit word to 64 bits. Returns the even lanes, then the odd lanes.
#[inline(always)]
fn widen<L: Lanes>(cpu: L, [a, b, c, d]: [L::Row; 4]) -> [[Wide<L>; 4]; 2] {
    let (a, b, c, d) = (Wide(cpu, a), Wide(cpu, b), Wide(cpu, c), Wide(cpu, d));
    [[a & WORD, b & WORD, c & WORD, d & WORD], [a >> 32, b >> 32, c >> 32, d >> 32]]
}

#[inline(always)]
fn limbs<L: Lanes>([a, b, c, d]: [Wide<L>; 4]) -> [Wide<L>; 5] {
    [a & LIMB, (a >> 26 | b << 6) & LIMB, (b >> 20 | c << 12) & LIMB, (c >> 14 | d << 18) & LIMB, d >> 8]
}

struct Half<L: Lanes> {
    /// Each limb is below 2^26 + 2^11.
    h: [Wide<L>; 5],
    r: [Wide<L>; 5],
    /// The upper limbs of `r`, times five.
    wrapped: [Wide<L>; 4],
}

impl<L: Lanes> Half<L> {
    #[inline(always)]
    fn new([a, b, c, d]: [Wide<L>; 4]) -> Self {
        let r = limbs([a & 0x0fff_ffff, b & 0x0fff_fffc, c & 0x0fff_fffc, d & 0x0fff_fffc]);
        let wrapped = [times_five(r[1]), times_five(r[2]), times_five(r[3]), times_five(r[4])];
        Self { h: [Wide(a.0, a.0.splat(0)); 5], r, wrapped }
    }

    #[inline(always)]
    fn absorb(&mut self, words: [Wide<L>; 4]) {
        let (m, h, [r0, r1, r2, r3, r4], [w1, w2, w3, w4]) = (limbs(words), self.h, self.r, self.wrapped);
        let (h0, h1, h2, h3, h4) =
            (h[0] + m[0], h[1] + m[1], h[2] + m[2], h[3] + m[3], h[4] + m[4] + (1 << 24));
        // The factors are below 2^28 and 2^29, so each sum is below 2^60.
        let d0 = h0 * r0 + h1 * w4 + h2 * w3 + h3 * w2 + h4 * w1;
        let d3 = h0 * r3 + h1 * r2 + h2 * r1 + h3 * r0 + h4 * w4;
        let d1 = h0 * r1 + h1 * r0 + h2 * w4 + h3 * w3 + h4 * w2 + (d0 >> 26);
        let d4 = h0 * r4 + h1 * r3 + h2 * r2 + h3 * r1 + h4 * r0 + (d3 >> 26);
        let d2 = h0 * r2 + h1 * r1 + h2 * r0 + h3 * w4 + h4 * w3 + (d1 >> 26);
        let (d0, d3) = ((d0 & LIMB) + times_five(d4 >> 26), (d3 & LIMB) + (d2 >> 26));
        self.h = [d0 & LIMB, (d1 & LIMB) + (d0 >> 26), d2 & LIMB, d3 & LIMB, (d4 & LIMB) + (d3 >> 26)];
    }

    /// Returns the tag's four 32-bit words. The upper half of each number holds a carry, which the caller discards.
    #[inline(always)]
    fn finish(&self, pad: [Wide<L>; 4]) -> [Wide<L>; 4] {
        let [h0, h1, h2, h3, h4] = self.h;
        // The value is below twice the prime; it is at least the prime exactly if adding 5 reaches 2^130.
        let reaches_prime = (h4 + ((h3 + ((h2 + ((h1 + ((h0 + 5) >> 26)) >> 26)) >> 26)) >> 26)) >> 26;
        let a = pad[0] + h0 + (h1 << 26) + times_five(reaches_prime);
        let b = pad[1] + (h2 << 20) + (a >> 32);
        let c = pad[2] + (h3 << 14) + (b >> 32);
        [a, b, c, pad[3] + (h4 << 8) + (c >> 32)]
    }
}

pub(crate) struct Macs<L: Lanes> {
    cpu: L,
    halves: [Half<L>; 2],
}

impl<L: Lanes> Macs<L> {
    #[inline(always)]
    pub fn new(cpu: L, r: [L::Row; 4]) -> Self {
        let [even, odd] = widen(cpu, r);
        Self { cpu, halves: [Half::new(even), Half::new(odd)] }
    }

    #[inline(always)]
    pub fn absorb(&mut self, chunks: [L::Row; 4]) {
        let [even, odd] = widen(self.cpu, chunks);
        self.halves[0].absorb(even);
        self.halves[1].absorb(odd);
    }

    #[inline(always)]
    pub fn finish(&self, pad: [L::Row; 4]) -> [L::Row; 4] {
        let [even, odd] = widen(self.cpu, pad);
        let (even, odd) = (self.halves[0].finish(even), self.halves[1].finish(odd));
        let mut words = pad;
        for at in 0..4 {
            words[at] = (even[at] & WORD | odd[at] << 32).1;
        }
        words
    }
}
