//! Eight ChaCha20 blocks at once in AVX2, with Poly1305 steps between the vector instructions.
//!
//! The rounds are assembly because the gain lies in the order of the instructions: a compiler separates
//! the vector work from the scalar work, and the CPU then overlaps little of it.
#![allow(unsafe_code)]

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::offset_of;

use crate::poly1305::{Chunk, Poly1305};
use crate::vector::{Block, DOUBLE_ROUNDS, Input, Lanes};
use crate::x86::{prefetch, to_chunk, to_vector};
use crate::{Job, batch, stream};

/// Proof that the CPU has AVX2 and BMI2.
#[derive(Clone, Copy)]
pub(crate) struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("bmi2")).then_some(Self(()))
    }

    pub fn run<const SEAL: bool>(self, jobs: &mut [Job], keystream: &mut Vec<Block>) {
        #[target_feature(enable = "avx2,bmi2")]
        fn run<const SEAL: bool>(cpu: Avx2, jobs: &mut [Job], keystream: &mut Vec<Block>) {
            batch::run::<Avx2, SEAL>(cpu, jobs, keystream);
        }
        // SAFETY: `self` exists only if `detect` found AVX2 and BMI2.
        unsafe { run::<SEAL>(self, jobs, keystream) }
    }

    /// Runs too few jobs to be worth sorting by length.
    pub fn run_few<const SEAL: bool>(self, jobs: &mut [&mut Job], keystream: &mut Vec<Block>) {
        #[inline(never)]
        #[target_feature(enable = "avx2,bmi2")]
        fn run<const SEAL: bool>(cpu: Avx2, jobs: &mut [&mut Job], keystream: &mut Vec<Block>) {
            stream::run::<Avx2, SEAL>(cpu, jobs, keystream);
        }
        // SAFETY: `self` exists only if `detect` found AVX2 and BMI2.
        unsafe { run::<SEAL>(self, jobs, keystream) }
    }
}

impl Lanes for Avx2 {
    const LANES: usize = 8;
    const GROUP: usize = 3;
    type Row = __m256i;

    intrinsics! {
        fn splat(word: u32) -> __m256i { _mm256_set1_epi32(word as i32) }
        fn sequence_from(start: u32) -> __m256i {
            _mm256_add_epi32(_mm256_set1_epi32(start as i32), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7))
        }
        fn replace_from(first: usize, old: __m256i, new: __m256i) -> __m256i {
            let lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
            _mm256_blendv_epi8(new, old, _mm256_cmpgt_epi32(_mm256_set1_epi32(first as i32), lanes))
        }
        fn zero_lanes(row: __m256i) -> (__m256i, u16) {
            let zero_lanes = _mm256_cmpeq_epi32(row, _mm256_setzero_si256());
            (zero_lanes, _mm256_movemask_ps(_mm256_castsi256_ps(zero_lanes)) as u16)
        }
        fn and(left: __m256i, right: __m256i) -> __m256i { _mm256_and_si256(left, right) }
        fn or(left: __m256i, right: __m256i) -> __m256i { _mm256_or_si256(left, right) }
        fn xor(left: __m256i, right: __m256i) -> __m256i { _mm256_xor_si256(left, right) }
        fn splat_wide(number: u64) -> __m256i { _mm256_set1_epi64x(number as i64) }
        fn add_wide(left: __m256i, right: __m256i) -> __m256i { _mm256_add_epi64(left, right) }
        fn multiply_wide(left: __m256i, right: __m256i) -> __m256i { multiply(left, right) }
        fn shift_left_wide(row: __m256i, bits: u64) -> __m256i {
            _mm256_sllv_epi64(row, _mm256_set1_epi64x(bits as i64))
        }
        fn shift_right_wide(row: __m256i, bits: u64) -> __m256i {
            _mm256_srlv_epi64(row, _mm256_set1_epi64x(bits as i64))
        }
    }

    #[inline(always)]
    fn gather(self, chunk_of: impl Fn(usize) -> Chunk) -> [__m256i; 4] {
        // SAFETY: `self` exists only if `detect` found AVX2.
        unsafe {
            let mut pairs = [_mm256_setzero_si256(); 4];
            for (lane, pair) in pairs.iter_mut().enumerate() {
                *pair = _mm256_setr_m128i(to_vector(chunk_of(lane)), to_vector(chunk_of(lane + 4)));
            }
            transpose(pairs)
        }
    }

    #[inline(always)]
    fn scatter(self, words: [__m256i; 4], mut put: impl FnMut(usize, Chunk)) {
        // SAFETY: `self` exists only if `detect` found AVX2.
        unsafe {
            for (lane, pair) in transpose(words).into_iter().enumerate() {
                put(lane, to_chunk(_mm256_castsi256_si128(pair)));
                put(lane + 4, to_chunk(_mm256_extracti128_si256::<1>(pair)));
            }
        }
    }

    #[inline(always)]
    fn store(self, blocks: [[__m256i; 4]; 4], out: &mut [Block]) {
        let out = &mut out[..Self::LANES];
        for (chunk, words) in blocks.into_iter().enumerate() {
            self.scatter(words, |lane, bytes| out[lane].0[chunk] = bytes);
        }
    }

    #[inline(always)]
    fn prefetch(self, bytes: &[u8]) {
        prefetch(bytes);
    }

    #[inline(always)]
    fn pass(self, input: &Input<__m256i>, mac: &mut Poly1305, chunks: &[Chunk]) -> [[__m256i; 4]; 4] {
        // SAFETY: `self` exists only if `detect` found AVX2 and BMI2.
        unsafe { pass(input, mac, chunks.as_chunks().0) }
    }
}

/// The assembly's memory operands: values for which no register is left.
#[repr(C)]
struct Spill {
    row8: __m256i,
    rotate16: __m256i,
    rotate8: __m256i,
    r0: u64,
    r1: u64,
    wrapped_r1: u64,
    rounds_without_mac: usize,
}

/// `a += b; d = rotl(d ^ a)`, where the rotation is a byte shuffle.
#[rustfmt::skip]
macro_rules! mix_ad {
    ($shuffle:literal, $([$a:literal $b:literal $d:literal])*) => { concat!(
        $("vpaddd ymm", $a, ", ymm", $a, ", ymm", $b, "\n",)*
        $("vpxor ymm", $d, ", ymm", $d, ", ymm", $a, "\n",)*
        $("vpshufb ymm", $d, ", ymm", $d, ", [{spill} + {", $shuffle, "}]\n",)*
    )};
}

/// `c += d; b = rotl(b ^ c)`. Row 8 lives in memory, which frees ymm8 for the shifts.
#[rustfmt::skip]
macro_rules! mix_cb {
    ($bits:literal, [$b8:literal $d8:literal] $([$b:literal $c:literal $d:literal])*) => { concat!(
        "vpaddd ymm8, ymm", $d8, ", [{spill} + {row8}]\n",
        $("vpaddd ymm", $c, ", ymm", $c, ", ymm", $d, "\n",)*
        "vmovdqa [{spill} + {row8}], ymm8\n",
        "vpxor ymm", $b8, ", ymm", $b8, ", ymm8\n",
        $("vpxor ymm", $b, ", ymm", $b, ", ymm", $c, "\n",)*
        rotate!($bits, $b8), $(rotate!($bits, $b),)*
    )};
}

#[rustfmt::skip]
macro_rules! rotate {
    ($bits:literal, $row:literal) => { concat!(
        "vpslld ymm8, ymm", $row, ", ", $bits, "\n",
        "vpsrld ymm", $row, ", ymm", $row, ", 32 - ", $bits, "\n",
        "vpor ymm", $row, ", ymm", $row, ", ymm8\n",
    )};
}

/// A column round and a diagonal round, with six gaps for other instructions.
#[rustfmt::skip]
macro_rules! double_round {
    ($gap0:expr, $gap1:expr, $gap2:expr, $gap3:expr, $gap4:expr, $gap5:expr) => { concat!(
        mix_ad!("rotate16", [0 4 12] [1 5 13] [2 6 14] [3 7 15]), $gap0,
        mix_cb!(12, [4 12] [5 9 13] [6 10 14] [7 11 15]), $gap1,
        mix_ad!("rotate8", [0 4 12] [1 5 13] [2 6 14] [3 7 15]),
        mix_cb!(7, [4 12] [5 9 13] [6 10 14] [7 11 15]), $gap2,
        mix_ad!("rotate16", [3 4 14] [0 5 15] [1 6 12] [2 7 13]), $gap3,
        mix_cb!(12, [7 13] [4 9 14] [5 10 15] [6 11 12]), $gap4,
        mix_ad!("rotate8", [3 4 14] [0 5 15] [1 6 12] [2 7 13]), $gap5,
        mix_cb!(7, [7 13] [4 9 14] [5 10 15] [6 11 12]),
    )};
}

#[inline]
#[target_feature(enable = "avx2,bmi2")]
fn pass(input: &Input<__m256i>, mac: &mut Poly1305, groups: &[[Chunk; Avx2::GROUP]]) -> [[__m256i; 4]; 4] {
    assert!(groups.len() <= DOUBLE_ROUNDS);
    let initial = input.state(Avx2(()));
    let shuffle = |low: i64, high: i64| _mm256_setr_epi64x(low, high, low, high);
    let mut spill = Spill {
        row8: initial[8],
        rotate16: shuffle(0x0504_0706_0100_0302, 0x0d0c_0f0e_0908_0b0a),
        rotate8: shuffle(0x0605_0407_0201_0003, 0x0e0d_0c0f_0a09_080b),
        r0: mac.r0,
        r1: mac.r1,
        wrapped_r1: mac.wrapped_r1(),
        rounds_without_mac: DOUBLE_ROUNDS - groups.len(),
    };
    let mut x = initial;
    // SAFETY: the first loop reads exactly the 48 bytes of each group. All other memory operands are
    // fields of `spill`, which has the alignment of its vectors. Every changed register is declared.
    unsafe {
        asm!(
            "test {rounds}, {rounds}",
            "jz 3f",
            ".p2align 5",
            "2:",
            double_round!(add_chunk!(0), multiply!(), add_chunk!(16), multiply!(), add_chunk!(32), multiply!()),
            "add {text}, 48",
            "dec {rounds}",
            "jnz 2b",
            "3:",
            "add {rounds}, [{spill} + {rounds_without_mac}]",
            "jz 5f",
            ".p2align 5",
            "4:",
            double_round!("", "", "", "", "", ""),
            "dec {rounds}",
            "jnz 4b",
            "5:",
            "vmovdqa ymm8, [{spill} + {row8}]",
            spill = in(reg) &raw mut spill,
            text = inout(reg) groups.as_ptr() => _,
            rounds = inout(reg) groups.len() => _,
            h0 = inout(reg) mac.h0, h1 = inout(reg) mac.h1, top = inout(reg) mac.top,
            t0 = out(reg) _, t1 = out(reg) _, t2 = out(reg) _, t3 = out(reg) _,
            row8 = const offset_of!(Spill, row8),
            rotate16 = const offset_of!(Spill, rotate16),
            rotate8 = const offset_of!(Spill, rotate8),
            r0 = const offset_of!(Spill, r0),
            r1 = const offset_of!(Spill, r1),
            wrapped_r1 = const offset_of!(Spill, wrapped_r1),
            rounds_without_mac = const offset_of!(Spill, rounds_without_mac),
            out("rdx") _,
            inout("ymm0") x[0], inout("ymm1") x[1], inout("ymm2") x[2], inout("ymm3") x[3],
            inout("ymm4") x[4], inout("ymm5") x[5], inout("ymm6") x[6], inout("ymm7") x[7],
            out("ymm8") x[8], inout("ymm9") x[9], inout("ymm10") x[10], inout("ymm11") x[11],
            inout("ymm12") x[12], inout("ymm13") x[13], inout("ymm14") x[14], inout("ymm15") x[15],
            options(nostack),
        );
    }
    let row = |at: usize| _mm256_add_epi32(x[at], initial[at]);
    let chunk = |first: usize| [row(first), row(first + 1), row(first + 2), row(first + 3)];
    [chunk(0), chunk(4), chunk(8), chunk(12)]
}

/// Transposes four rows into chunks: result `n` holds the chunks of lanes `n` and `n + 4`. It is its own inverse.
#[inline]
#[target_feature(enable = "avx2")]
fn transpose([a, b, c, d]: [__m256i; 4]) -> [__m256i; 4] {
    let (ab_low, ab_high) = (_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b));
    let (cd_low, cd_high) = (_mm256_unpacklo_epi32(c, d), _mm256_unpackhi_epi32(c, d));
    [
        _mm256_unpacklo_epi64(ab_low, cd_low),
        _mm256_unpackhi_epi64(ab_low, cd_low),
        _mm256_unpacklo_epi64(ab_high, cd_high),
        _mm256_unpackhi_epi64(ab_high, cd_high),
    ]
}

/// `_mm256_mul_epu32` as assembly: LLVM emits three multiplications for it if it loses track of a factor's range.
#[inline]
#[target_feature(enable = "avx2")]
fn multiply(left: __m256i, right: __m256i) -> __m256i {
    let product;
    // SAFETY: the instruction needs only AVX2, which this function enables, and touches only the declared registers.
    unsafe {
        asm!(
            "vpmuludq {}, {}, {}",
            lateout(ymm_reg) product, in(ymm_reg) left, in(ymm_reg) right,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    product
}
