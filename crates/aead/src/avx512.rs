//! Sixteen ChaCha20 blocks at once in AVX-512, with Poly1305 steps between the vector instructions.
#![allow(unsafe_code)]

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::offset_of;

use crate::poly1305::{Chunk, Poly1305};
use crate::vector::{Block, DOUBLE_ROUNDS, Input, Lanes};
use crate::x86::{prefetch, to_chunk, to_vector};
use crate::{Job, batch};

/// Proof that the CPU has AVX-512 and BMI2.
#[derive(Clone, Copy)]
pub(crate) struct Avx512(());

impl Avx512 {
    pub fn detect() -> Option<Self> {
        // VBMI2 is not used. It rules out the first CPUs with AVX-512, which lower their clock to run it.
        let is_worthwhile = is_x86_feature_detected!("avx512vbmi2");
        (is_worthwhile && is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("bmi2"))
            .then_some(Self(()))
    }

    pub fn run<const SEAL: bool>(self, jobs: &mut [Job], keystream: &mut Vec<Block>) {
        #[target_feature(enable = "avx512f,bmi2")]
        fn run<const SEAL: bool>(cpu: Avx512, jobs: &mut [Job], keystream: &mut Vec<Block>) {
            batch::run::<Avx512, SEAL>(cpu, jobs, keystream);
        }
        // SAFETY: `self` exists only if `detect` found AVX-512F and BMI2.
        unsafe { run::<SEAL>(self, jobs, keystream) }
    }
}

impl Lanes for Avx512 {
    const LANES: usize = 16;
    const GROUP: usize = 4;
    type Row = __m512i;

    intrinsics! {
        fn splat(word: u32) -> __m512i { _mm512_set1_epi32(word as i32) }
        fn sequence_from(start: u32) -> __m512i {
            let lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
            _mm512_add_epi32(_mm512_set1_epi32(start as i32), lanes)
        }
        fn replace_from(first: usize, old: __m512i, new: __m512i) -> __m512i {
            _mm512_mask_mov_epi32(old, u16::MAX << first, new)
        }
        fn zero_lanes(row: __m512i) -> (__m512i, u16) {
            let zero_lanes = _mm512_testn_epi32_mask(row, row);
            (_mm512_maskz_set1_epi32(zero_lanes, -1), zero_lanes)
        }
        fn and(left: __m512i, right: __m512i) -> __m512i { _mm512_and_si512(left, right) }
        fn or(left: __m512i, right: __m512i) -> __m512i { _mm512_or_si512(left, right) }
        fn xor(left: __m512i, right: __m512i) -> __m512i { _mm512_xor_si512(left, right) }
        fn splat_wide(number: u64) -> __m512i { _mm512_set1_epi64(number as i64) }
        fn add_wide(left: __m512i, right: __m512i) -> __m512i { _mm512_add_epi64(left, right) }
        fn multiply_wide(left: __m512i, right: __m512i) -> __m512i { multiply(left, right) }
        fn shift_left_wide(row: __m512i, bits: u64) -> __m512i {
            _mm512_sllv_epi64(row, _mm512_set1_epi64(bits as i64))
        }
        fn shift_right_wide(row: __m512i, bits: u64) -> __m512i {
            _mm512_srlv_epi64(row, _mm512_set1_epi64(bits as i64))
        }
    }

    #[inline(always)]
    fn gather(self, chunk_of: impl Fn(usize) -> Chunk) -> [__m512i; 4] {
        // SAFETY: `self` exists only if `detect` found AVX-512F.
        unsafe {
            let mut quads = [_mm512_setzero_si512(); 4];
            for (lane, quad) in quads.iter_mut().enumerate() {
                let low = _mm256_setr_m128i(to_vector(chunk_of(lane)), to_vector(chunk_of(lane + 4)));
                let high = _mm256_setr_m128i(to_vector(chunk_of(lane + 8)), to_vector(chunk_of(lane + 12)));
                *quad = _mm512_inserti64x4::<1>(_mm512_zextsi256_si512(low), high);
            }
            transpose_words(quads)
        }
    }

    #[inline(always)]
    fn scatter(self, words: [__m512i; 4], mut put: impl FnMut(usize, Chunk)) {
        // SAFETY: `self` exists only if `detect` found AVX-512F.
        unsafe {
            for (lane, quad) in transpose_words(words).into_iter().enumerate() {
                put(lane, to_chunk(_mm512_castsi512_si128(quad)));
                put(lane + 4, to_chunk(_mm512_extracti32x4_epi32::<1>(quad)));
                put(lane + 8, to_chunk(_mm512_extracti32x4_epi32::<2>(quad)));
                put(lane + 12, to_chunk(_mm512_extracti32x4_epi32::<3>(quad)));
            }
        }
    }

    #[inline(always)]
    fn store(self, blocks: [[__m512i; 4]; 4], out: &mut [Block]) {
        // SAFETY: `self` exists only if `detect` found AVX-512F.
        unsafe { store(blocks, out.try_into().expect("one block per lane")) }
    }

    #[inline(always)]
    fn prefetch(self, bytes: &[u8]) {
        prefetch(bytes);
    }

    #[inline(always)]
    fn pass(self, input: &Input<__m512i>, mac: &mut Poly1305, chunks: &[Chunk]) -> [[__m512i; 4]; 4] {
        // SAFETY: `self` exists only if `detect` found AVX-512F and BMI2.
        unsafe { pass(input, mac, chunks.as_chunks().0) }
    }
}

#[repr(C)]
struct Spill {
    r0: u64,
    r1: u64,
    wrapped_r1: u64,
    rounds_without_mac: usize,
}

/// `sum += addend; rotated = rotl(rotated ^ sum)`, four times over.
#[rustfmt::skip]
macro_rules! mix {
    ($bits:literal, $([$sum:literal $addend:literal $rotated:literal])*) => { concat!(
        $("vpaddd zmm", $sum, ", zmm", $sum, ", zmm", $addend, "\n",)*
        $("vpxord zmm", $rotated, ", zmm", $rotated, ", zmm", $sum, "\n",)*
        $("vprold zmm", $rotated, ", zmm", $rotated, ", ", $bits, "\n",)*
    )};
}

/// Four quarter rounds, with a gap for other instructions after each step.
#[rustfmt::skip]
macro_rules! round {
    ($([$a:literal $b:literal $c:literal $d:literal])*, $gap0:expr, $gap1:expr, $gap2:expr, $gap3:expr) => { concat!(
        mix!(16, $([$a $b $d])*), $gap0,
        mix!(12, $([$c $d $b])*), $gap1,
        mix!(8, $([$a $b $d])*), $gap2,
        mix!(7, $([$c $d $b])*), $gap3,
    )};
}

#[inline]
#[target_feature(enable = "avx512f,bmi2")]
fn pass(input: &Input<__m512i>, mac: &mut Poly1305, groups: &[[Chunk; Avx512::GROUP]]) -> [[__m512i; 4]; 4] {
    assert!(groups.len() <= DOUBLE_ROUNDS);
    let initial = input.state(Avx512(()));
    let spill = Spill {
        r0: mac.r0,
        r1: mac.r1,
        wrapped_r1: mac.wrapped_r1(),
        rounds_without_mac: DOUBLE_ROUNDS - groups.len(),
    };
    let mut x = initial;
    // SAFETY: the first loop reads exactly the 64 bytes of each group, and all other memory operands are
    // fields of `spill`. Every changed register is declared.
    unsafe {
        asm!(
            "test {rounds}, {rounds}",
            "jz 3f",
            ".p2align 5",
            "2:",
            round!([0 4 8 12] [1 5 9 13] [2 6 10 14] [3 7 11 15], add_chunk!(0), multiply!(), add_chunk!(16), multiply!()),
            round!([0 5 10 15] [1 6 11 12] [2 7 8 13] [3 4 9 14], add_chunk!(32), multiply!(), add_chunk!(48), multiply!()),
            "add {text}, 64",
            "dec {rounds}",
            "jnz 2b",
            "3:",
            "add {rounds}, [{spill} + {rounds_without_mac}]",
            "jz 5f",
            ".p2align 5",
            "4:",
            round!([0 4 8 12] [1 5 9 13] [2 6 10 14] [3 7 11 15], "", "", "", ""),
            round!([0 5 10 15] [1 6 11 12] [2 7 8 13] [3 4 9 14], "", "", "", ""),
            "dec {rounds}",
            "jnz 4b",
            "5:",
            spill = in(reg) &raw const spill,
            text = inout(reg) groups.as_ptr() => _,
            rounds = inout(reg) groups.len() => _,
            h0 = inout(reg) mac.h0, h1 = inout(reg) mac.h1, top = inout(reg) mac.top,
            t0 = out(reg) _, t1 = out(reg) _, t2 = out(reg) _, t3 = out(reg) _,
            r0 = const offset_of!(Spill, r0),
            r1 = const offset_of!(Spill, r1),
            wrapped_r1 = const offset_of!(Spill, wrapped_r1),
            rounds_without_mac = const offset_of!(Spill, rounds_without_mac),
            out("rdx") _,
            inout("zmm0") x[0], inout("zmm1") x[1], inout("zmm2") x[2], inout("zmm3") x[3],
            inout("zmm4") x[4], inout("zmm5") x[5], inout("zmm6") x[6], inout("zmm7") x[7],
            inout("zmm8") x[8], inout("zmm9") x[9], inout("zmm10") x[10], inout("zmm11") x[11],
            inout("zmm12") x[12], inout("zmm13") x[13], inout("zmm14") x[14], inout("zmm15") x[15],
            options(nostack, readonly),
        );
    }
    let row = |at: usize| _mm512_add_epi32(x[at], initial[at]);
    let chunk = |first: usize| [row(first), row(first + 1), row(first + 2), row(first + 3)];
    [chunk(0), chunk(4), chunk(8), chunk(12)]
}

#[inline]
#[target_feature(enable = "avx512f")]
fn store([a, b, c, d]: [[__m512i; 4]; 4], out: &mut [Block; 16]) {
    let (a, b, c, d) = (transpose_words(a), transpose_words(b), transpose_words(c), transpose_words(d));
    for lane in 0..4 {
        for (quarter, block) in transpose_chunks([a[lane], b[lane], c[lane], d[lane]]).into_iter().enumerate()
        {
            // SAFETY: the target is an exclusively borrowed `Block`, which has a vector's size and alignment.
            unsafe { _mm512_store_si512((&raw mut out[4 * quarter + lane]).cast(), block) }
        }
    }
}

/// Transposes four rows into chunks: result `n` holds those of lanes `n`, `n + 4`, `n + 8` and `n + 12`.
#[inline]
#[target_feature(enable = "avx512f")]
fn transpose_words([a, b, c, d]: [__m512i; 4]) -> [__m512i; 4] {
    let (ab_low, ab_high) = (_mm512_unpacklo_epi32(a, b), _mm512_unpackhi_epi32(a, b));
    let (cd_low, cd_high) = (_mm512_unpacklo_epi32(c, d), _mm512_unpackhi_epi32(c, d));
    [
        _mm512_unpacklo_epi64(ab_low, cd_low),
        _mm512_unpackhi_epi64(ab_low, cd_low),
        _mm512_unpacklo_epi64(ab_high, cd_high),
        _mm512_unpackhi_epi64(ab_high, cd_high),
    ]
}

/// Transposes 128-bit chunks: result `n` holds chunk `n` of each input.
#[inline]
#[target_feature(enable = "avx512f")]
fn transpose_chunks([a, b, c, d]: [__m512i; 4]) -> [__m512i; 4] {
    let (ab_low, ab_high) = (_mm512_shuffle_i32x4::<0x44>(a, b), _mm512_shuffle_i32x4::<0xee>(a, b));
    let (cd_low, cd_high) = (_mm512_shuffle_i32x4::<0x44>(c, d), _mm512_shuffle_i32x4::<0xee>(c, d));
    [
        _mm512_shuffle_i32x4::<0x88>(ab_low, cd_low),
        _mm512_shuffle_i32x4::<0xdd>(ab_low, cd_low),
        _mm512_shuffle_i32x4::<0x88>(ab_high, cd_high),
        _mm512_shuffle_i32x4::<0xdd>(ab_high, cd_high),
    ]
}

/// `_mm512_mul_epu32` as assembly: LLVM emits three multiplications for it if it loses track of a factor's range.
#[inline]
#[target_feature(enable = "avx512f")]
fn multiply(left: __m512i, right: __m512i) -> __m512i {
    let product;
    // SAFETY: the instruction needs only AVX-512F, which this function enables, and touches only these registers.
    unsafe {
        asm!(
            "vpmuludq {}, {}, {}",
            lateout(zmm_reg) product, in(zmm_reg) left, in(zmm_reg) right,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    product
}
