//! AVX-512 vectors as safe types. All of this kernel's `unsafe` code is here, except its entry point.
//!
//! Only an [`Avx512`] token creates a vector, so having one proves that the CPU has the instructions. Everything is
//! inlined into the entry point to get its CPU features, which is why no closure in the kernel touches a vector.
#![allow(unsafe_code)]

use std::arch::x86_64::*;
use std::ops::{Add, BitAnd, BitOr, BitXor, Sub};

use super::Avx512;
use crate::poly1305::Chunk;
use crate::vector::BLOCK_LEN;
use crate::x86::to_vector;

/// Sixteen 32-bit lanes. Loaded from memory it is a block, or four chunks.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Row(__m512i);

/// Sixteen 64-bit lanes in two vectors, whose instructions hide each other's latency.
///
/// Lanes `4n` and `4n + 1` are chunk `n` of the first vector, and lanes `4n + 2` and `4n + 3` that of the second,
/// because that is the order in which a [`Row`] widens without crossing a chunk.
#[derive(Clone, Copy)]
pub(super) struct Wide(pub [Row; 2]);

/// One bit for each lane of a [`Wide`].
pub(super) type WideMask = [u8; 2];

/// Entry `n` is the mask of a vector's first `n` bytes. Loading a mask is faster than moving it from a register.
static FIRST_BYTES: [u64; BLOCK_LEN + 1] = {
    let (mut masks, mut bytes) = ([0; BLOCK_LEN + 1], 1);
    while bytes <= BLOCK_LEN {
        masks[bytes] = u64::MAX >> (BLOCK_LEN - bytes);
        bytes += 1;
    }
    masks
};

/// Defines methods that are a few intrinsics each, none of which accesses memory.
macro_rules! methods {
    ($($(#[$doc:meta])* $visibility:vis fn $name:ident $(<const $bits:ident: $kind:ty>)?
        ($this:ident $(, $argument:ident: $type:ty)*) -> $result:ty $body:block)*) => {$(
        $(#[$doc])*
        #[inline(always)]
        $visibility fn $name $(<const $bits: $kind>)? ($this $(, $argument: $type)*) -> $result {
            // SAFETY: `self` exists only if the CPU has these instructions.
            unsafe { $body }
        }
    )*};
}

macro_rules! operators {
    ($($name:ident $method:ident $for_row:ident $for_wide:ident;)*) => {$(
        impl $name for Row {
            type Output = Self;
            methods! { fn $method(self, right: Self) -> Self { Self($for_row(self.0, right.0)) } }
        }
        impl $name for Wide {
            type Output = Self;
            methods! { fn $method(self, right: Self) -> Self { each!($for_wide, self, right) } }
        }
    )*};
}

/// Applies an intrinsic to both vectors of each `Wide` argument.
macro_rules! each {
    ($intrinsic:expr, $($argument:expr),*) => {
        Wide([Row($intrinsic($($argument.0[0].0),*)), Row($intrinsic($($argument.0[1].0),*))])
    };
}

operators! {
    Add add _mm512_add_epi32 _mm512_add_epi64;
    Sub sub _mm512_sub_epi32 _mm512_sub_epi64;
    BitAnd bitand _mm512_and_si512 _mm512_and_si512;
    BitOr bitor _mm512_or_si512 _mm512_or_si512;
    BitXor bitxor _mm512_xor_si512 _mm512_xor_si512;
}

impl Row {
    methods! {
        pub fn rotate_left<const BITS: i32>(self) -> Self { Self(_mm512_rol_epi32::<BITS>(self.0)) }
        /// One bit for each lane that is zero.
        pub fn zero_lanes(self) -> u16 { _mm512_testn_epi32_mask(self.0, self.0) }
        /// Joins each lane with that of `high` into a 64-bit number.
        pub fn widen(self, high: Self) -> Wide {
            Wide([Self(_mm512_unpacklo_epi32(self.0, high.0)), Self(_mm512_unpackhi_epi32(self.0, high.0))])
        }
        /// Pairs up the first halves of both vectors' chunks, and then their second halves.
        pub fn zip_halves(self, other: Self) -> [Self; 2] {
            [Self(_mm512_unpacklo_epi64(self.0, other.0)), Self(_mm512_unpackhi_epi64(self.0, other.0))]
        }
        /// The even chunks of both vectors, and then their odd chunks.
        fn unzip_chunks(self, other: Self) -> [Self; 2] {
            [Self(_mm512_shuffle_i32x4::<0x88>(self.0, other.0)), Self(_mm512_shuffle_i32x4::<0xdd>(self.0, other.0))]
        }
    }

    /// Takes `new` in the lanes from `first` on.
    #[inline(always)]
    pub fn replace_from(&mut self, first: usize, new: Self) {
        // SAFETY: `self` exists only if the CPU has this instruction, which writes within `self`.
        unsafe { _mm512_mask_store_epi32(std::ptr::from_mut(self).cast(), u16::MAX << first, new.0) }
    }

    #[inline(always)]
    pub fn chunks(&self) -> &[Chunk; 4] {
        // SAFETY: both types are 64 bytes with no invalid values, and bytes need no alignment.
        unsafe { &*std::ptr::from_ref(self).cast() }
    }

    #[inline(always)]
    pub fn xor_into_block(self, block: &mut [u8; BLOCK_LEN]) {
        let start = block.as_mut_ptr().cast();
        // SAFETY: `self` exists only if the CPU has these instructions, and `block` is as long as a vector.
        unsafe { _mm512_storeu_si512(start, _mm512_xor_si512(_mm512_loadu_si512(start), self.0)) }
    }

    /// XORs the vector into the first 64 bytes of `text`, or into all of a shorter one.
    #[inline(always)]
    pub fn xor_into(self, text: &mut [u8]) {
        // An empty slice may have an unmapped address, where a masked access is slow.
        if text.is_empty() {
            return;
        }
        let start = text.as_mut_ptr().cast();
        // SAFETY: `self` exists only if the CPU has these instructions. They access only the bytes in the mask, which
        // are in `text`.
        unsafe {
            let bytes = FIRST_BYTES[text.len().min(BLOCK_LEN)];
            _mm512_mask_storeu_epi8(
                start,
                bytes,
                _mm512_xor_si512(_mm512_maskz_loadu_epi8(bytes, start), self.0),
            );
        }
    }
}

impl Wide {
    methods! {
        pub fn shift_left<const BITS: u32>(self) -> Self { each!(_mm512_slli_epi64::<BITS>, self) }
        pub fn shift_right<const BITS: u32>(self) -> Self { each!(_mm512_srli_epi64::<BITS>, self) }
        pub fn above(self, other: Self) -> WideMask {
            [_mm512_cmpgt_epu64_mask(self.0[0].0, other.0[0].0), _mm512_cmpgt_epu64_mask(self.0[1].0, other.0[1].0)]
        }
        pub fn replace(self, lanes: WideMask, new: Self) -> Self {
            let first = _mm512_mask_mov_epi64(self.0[0].0, lanes[0], new.0[0].0);
            Self([Row(first), Row(_mm512_mask_mov_epi64(self.0[1].0, lanes[1], new.0[1].0))])
        }
        /// Multiplies the low 52 bits of two factors, and adds the product's low 52 bits.
        pub fn add_low_product(self, left: Self, right: Self) -> Self {
            each!(_mm512_madd52lo_epu64, self, left, right)
        }
        /// Multiplies the low 52 bits of two factors, and adds the product's high 52 bits.
        pub fn add_high_product(self, left: Self, right: Self) -> Self {
            each!(_mm512_madd52hi_epu64, self, left, right)
        }
    }

    /// Result `n` holds chunk `n` of each input's vectors.
    #[inline(always)]
    pub fn transpose([a, b, c, d]: [Self; 4]) -> [Self; 4] {
        let [e, f, g, h] = transpose_chunks([a.0[0], b.0[0], c.0[0], d.0[0]]);
        let [i, j, k, l] = transpose_chunks([a.0[1], b.0[1], c.0[1], d.0[1]]);
        [Self([e, i]), Self([f, j]), Self([g, k]), Self([h, l])]
    }

    /// Repeats chunk `index` of each vector throughout that vector.
    #[inline(always)]
    pub fn repeat_chunk(&self, index: usize) -> Self {
        let [first, second] = [to_vector(self.0[0].chunks()[index]), to_vector(self.0[1].chunks()[index])];
        // SAFETY: `self` exists only if the CPU has this instruction.
        unsafe { Self([Row(_mm512_broadcast_i32x4(first)), Row(_mm512_broadcast_i32x4(second))]) }
    }
}

impl Avx512 {
    methods! {
        pub(super) fn splat(self, word: u32) -> Row { Row(_mm512_set1_epi32(word as i32)) }
        pub(super) fn splat_wide(self, number: u64) -> Wide { Wide([Row(_mm512_set1_epi64(number as i64)); 2]) }
        /// `start`, `start + 1` and so on, wrapping.
        pub(super) fn sequence_from(self, start: u32) -> Row {
            self.splat(start) + Row(_mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15))
        }
        pub(super) fn row_of(self, words: &[u32; 16]) -> Row { Row(std::mem::transmute::<[u32; 16], __m512i>(*words)) }
        /// The low words of the numbers, and their high words.
        pub(super) fn split_words(self, numbers: &[u64; 16]) -> [Row; 2] {
            let [first, second] = std::mem::transmute::<[u64; 16], [__m512i; 2]>(*numbers);
            let even = self.sequence_from(0) + self.sequence_from(0);
            let odd = even + self.splat(1);
            [Row(_mm512_permutex2var_epi32(first, even.0, second)), Row(_mm512_permutex2var_epi32(first, odd.0, second))]
        }
        /// One number for each of a vector's four chunks.
        pub(super) fn by_chunk(self, numbers: [i64; 4]) -> Wide {
            let [a, b, c, d] = numbers;
            Wide([Row(_mm512_setr_epi64(a, a, b, b, c, c, d, d)); 2])
        }
        pub(super) fn load(self, block: &[u8; BLOCK_LEN]) -> Row {
            Row(std::mem::transmute::<[u8; BLOCK_LEN], __m512i>(*block))
        }
        pub(super) fn join(self, chunks: [&Chunk; 4]) -> Row {
            let low = _mm256_setr_m128i(to_vector(*chunks[0]), to_vector(*chunks[1]));
            let high = _mm256_setr_m128i(to_vector(*chunks[2]), to_vector(*chunks[3]));
            Row(_mm512_inserti64x4::<1>(_mm512_zextsi256_si512(low), high))
        }
    }

    /// Loads the 64 bytes from `start` on, with zeroes for those after `text`.
    #[inline(always)]
    pub(super) fn load_from(self, text: &[u8], start: usize) -> Row {
        if start >= text.len() {
            return self.splat(0);
        }
        let text = &text[start..];
        // SAFETY: `self` exists only if the CPU has this instruction. It reads only the bytes in the mask, which are
        // in `text`.
        unsafe { Row(_mm512_maskz_loadu_epi8(FIRST_BYTES[text.len().min(BLOCK_LEN)], text.as_ptr().cast())) }
    }

    /// Loads the 64 bytes from `start` on, with zeroes for those before or after `text`.
    #[inline(always)]
    pub(super) fn load_padded(self, text: &[u8], start: isize) -> Row {
        // A masked access is slow at an unmapped address, which an empty or a distant range may have.
        if text.is_empty() || start <= -(BLOCK_LEN as isize) || start >= text.len() as isize {
            return self.splat(0);
        }
        let (before, until) = ((-start).max(0), text.len().wrapping_sub(start as usize).min(BLOCK_LEN));
        // SAFETY: `self` exists only if the CPU has these instructions. The load accesses only the bytes in the mask,
        // which are in `text`.
        unsafe {
            let bytes = _bzhi_u64(!_bzhi_u64(u64::MAX, before as u32), until as u32);
            Row(_mm512_maskz_loadu_epi8(bytes, text.as_ptr().wrapping_offset(start).cast()))
        }
    }
}

/// Transposes the words within each chunk. Of four rows it makes vectors of chunks, where result `n` holds those of
/// lanes `n`, `n + 4`, `n + 8` and `n + 12`. It is its own inverse.
#[inline(always)]
pub(super) fn transpose_words([a, b, c, d]: [Row; 4]) -> [Row; 4] {
    let (Wide([ab_low, ab_high]), Wide([cd_low, cd_high])) = (a.widen(b), c.widen(d));
    let ([first, second], [third, fourth]) = (ab_low.zip_halves(cd_low), ab_high.zip_halves(cd_high));
    [first, second, third, fourth]
}

/// Result `n` holds chunk `n` of each input.
#[inline(always)]
pub(super) fn transpose_chunks([a, b, c, d]: [Row; 4]) -> [Row; 4] {
    let ([ab_even, ab_odd], [cd_even, cd_odd]) = (a.unzip_chunks(b), c.unzip_chunks(d));
    let ([first, third], [second, fourth]) = (ab_even.unzip_chunks(cd_even), ab_odd.unzip_chunks(cd_odd));
    [first, second, third, fourth]
}
