//! Eight ChaCha20 blocks at once in NEON, with Poly1305 steps between the vector instructions.
//!
//! A row holds one word of the state of all eight blocks, in two registers of four lanes.
//! One register would give four independent chains of instructions, and a core
//! with four vector pipelines and a latency of two cycles needs eight. The rounds are assembly because the state then
//! fills the register file, and because a compiler separates the vector work from the scalar work.
#![allow(unsafe_code)]

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use crate::poly1305::{Chunk, Poly1305};
use crate::vector::{Block, DOUBLE_ROUNDS, Input, Lanes};
use crate::{Job, batch};

/// Lanes 0 to 3, and lanes 4 to 7.
type Row = [uint32x4_t; 2];

/// Proof that the CPU has NEON.
#[derive(Clone, Copy)]
pub(crate) struct Neon(());

impl Neon {
    pub fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("neon").then_some(Self(()))
    }

    pub fn run<const SEAL: bool>(self, jobs: &mut [Job], keystream: &mut Vec<Block>) {
        batch::run::<Self, SEAL>(self, jobs, keystream);
    }
}

/// Applies an intrinsic to the first register of each row, and then to the second.
macro_rules! each_register {
    ($intrinsic:ident($($row:expr),*)) => {
        [$intrinsic($($row[0]),*), $intrinsic($($row[1]),*)]
    };
}

impl Lanes for Neon {
    const LANES: usize = 8;
    const GROUP: usize = 3;
    type Row = Row;

    intrinsics! {
        fn splat(word: u32) -> Row { [vdupq_n_u32(word); 2] }
        fn sequence_from(start: u32) -> Row { each_register!(vaddq_u32([vdupq_n_u32(start); 2], LANE_NUMBERS)) }
        fn replace_from(first: usize, old: Row, new: Row) -> Row {
            let is_new = each_register!(vcgeq_u32(LANE_NUMBERS, [vdupq_n_u32(first as u32); 2]));
            each_register!(vbslq_u32(is_new, new, old))
        }
        fn zero_lanes(row: Row) -> (Row, u16) {
            let zero_lanes = each_register!(vceqzq_u32(row));
            let [low, high] = each_register!(vandq_u32(zero_lanes, LANE_BITS));
            (zero_lanes, vaddvq_u32(vorrq_u32(low, high)) as u16)
        }
        fn and(left: Row, right: Row) -> Row { each_register!(vandq_u32(left, right)) }
        fn or(left: Row, right: Row) -> Row { each_register!(vorrq_u32(left, right)) }
        fn xor(left: Row, right: Row) -> Row { each_register!(veorq_u32(left, right)) }
        fn splat_wide(number: u64) -> Row { from_wide([vdupq_n_u64(number); 2]) }
        fn add_wide(left: Row, right: Row) -> Row {
            from_wide(each_register!(vaddq_u64(to_wide(left), to_wide(right))))
        }
        fn multiply_wide(left: Row, right: Row) -> Row {
            // `umull` wants its 32-bit factors side by side, so they are packed first.
            // The compiler packs each row once, however many products it is in, and
            // joins a product and the addition after it into `umlal`.
            let (left, right) = (vuzp1q_u32(left[0], left[1]), vuzp1q_u32(right[0], right[1]));
            from_wide([vmull_u32(vget_low_u32(left), vget_low_u32(right)), vmull_high_u32(left, right)])
        }
        fn shift_left_wide(row: Row, bits: u64) -> Row {
            from_wide(each_register!(vshlq_u64(to_wide(row), [vdupq_n_s64(bits as i64); 2])))
        }
        fn shift_right_wide(row: Row, bits: u64) -> Row {
            from_wide(each_register!(vshlq_u64(to_wide(row), [vdupq_n_s64(-(bits as i64)); 2])))
        }
    }

    #[inline(always)]
    fn gather(self, chunk_of: impl Fn(usize) -> Chunk) -> [Row; 4] {
        let load = |lane| to_vector(chunk_of(lane));
        let [a, b, c, d] = self.transpose([load(0), load(1), load(2), load(3)]);
        let [e, f, g, h] = self.transpose([load(4), load(5), load(6), load(7)]);
        [[a, e], [b, f], [c, g], [d, h]]
    }

    #[inline(always)]
    fn scatter(self, [a, b, c, d]: [Row; 4], mut put: impl FnMut(usize, Chunk)) {
        for half in 0..2 {
            for (lane, chunk) in self.transpose([a[half], b[half], c[half], d[half]]).into_iter().enumerate()
            {
                put(4 * half + lane, to_chunk(chunk));
            }
        }
    }

    #[inline(always)]
    fn store(self, [a, b, c, d]: [[Row; 4]; 4], out: &mut [Block]) {
        let out = &mut out[..Self::LANES];
        self.scatter(a, |lane, bytes| out[lane].0[0] = bytes);
        self.scatter(b, |lane, bytes| out[lane].0[1] = bytes);
        self.scatter(c, |lane, bytes| out[lane].0[2] = bytes);
        self.scatter(d, |lane, bytes| out[lane].0[3] = bytes);
    }

    #[inline(always)]
    fn prefetch(self, bytes: &[u8]) {
        for line in bytes.chunks(64) {
            // SAFETY: the instruction is only a hint: it changes no memory and never faults.
            unsafe {
                asm!("prfm pstl1keep, [{}]", in(reg) line.as_ptr(), options(nostack, readonly, preserves_flags));
            }
        }
    }

    #[inline(always)]
    fn pass(self, input: &Input<Row>, mac: &mut Poly1305, chunks: &[Chunk]) -> [[Row; 4]; 4] {
        // SAFETY: `self` exists only if `detect` found NEON.
        unsafe { pass(input, mac, chunks.as_chunks().0) }
    }
}

impl Neon {
    intrinsics! {
        fn transpose(rows: [uint32x4_t; 4]) -> [uint32x4_t; 4] {
            let [a, b, c, d] = rows;
            let (ac_low, ac_high) = (vzip1q_u32(a, c), vzip2q_u32(a, c));
            let (bd_low, bd_high) = (vzip1q_u32(b, d), vzip2q_u32(b, d));
            [
                vzip1q_u32(ac_low, bd_low),
                vzip2q_u32(ac_low, bd_low),
                vzip1q_u32(ac_high, bd_high),
                vzip2q_u32(ac_high, bd_high),
            ]
        }
    }
}

const LANE_NUMBERS: Row = to_row([0, 1, 2, 3, 4, 5, 6, 7]);
const LANE_BITS: Row = to_row([1, 2, 4, 8, 16, 32, 64, 128]);
/// The indices with which `tbl` rotates each word left by 8 bits.
const ROTATE_8: uint32x4_t = to_vector([3, 0, 1, 2, 7, 4, 5, 6, 11, 8, 9, 10, 15, 12, 13, 14]);

/// Defines functions that give the same bytes another type.
macro_rules! casts {
    ($(fn $name:ident($from:ty) -> $to:ty;)*) => {$(
        #[inline(always)]
        const fn $name(value: $from) -> $to {
            // SAFETY: both types are arrays or vectors of integers, so they have no padding and no invalid values.
            unsafe { std::mem::transmute::<$from, $to>(value) }
        }
    )*};
}

casts! {
    fn to_vector(Chunk) -> uint32x4_t;
    fn to_chunk(uint32x4_t) -> Chunk;
    fn to_row([u32; 8]) -> Row;
    fn to_wide(Row) -> [uint64x2_t; 2];
    fn from_wide([uint64x2_t; 2]) -> Row;
}

/// The first half of `Poly1305::absorb`: folds `top`, and adds the next chunk with its leading one.
#[rustfmt::skip]
macro_rules! add_chunk {
    () => { "
        ldp {t0}, {t1}, [{text}], #16
        and {t2}, {top}, #-4
        add {t2}, {t2}, {top}, lsr #2
        and {top}, {top}, #3
        adds {h0}, {h0}, {t0}
        adcs {h1}, {h1}, {t1}
        adc {top}, {top}, {one}
        adds {h0}, {h0}, {t2}
        adcs {h1}, {h1}, xzr
        adc {top}, {top}, xzr
    "};
}

/// The second half of `Poly1305::absorb`. Its `d0` is summed in `t1:h0`, and its `d1` in `t3:t2`.
#[rustfmt::skip]
macro_rules! multiply {
    () => { "
        mul {t0}, {h0}, {r0}
        umulh {t1}, {h0}, {r0}
        mul {t2}, {h0}, {r1}
        umulh {t3}, {h0}, {r1}
        mul {h0}, {h1}, {wrapped_r1}
        umulh {t4}, {h1}, {wrapped_r1}
        adds {h0}, {h0}, {t0}
        adc {t1}, {t1}, {t4}
        mul {t0}, {h1}, {r0}
        umulh {t4}, {h1}, {r0}
        adds {t2}, {t2}, {t0}
        adc {t3}, {t3}, {t4}
        madd {t1}, {top}, {wrapped_r1}, {t1}
        madd {t3}, {top}, {r0}, {t3}
        adds {h1}, {t2}, {t1}
        adc {top}, {t3}, xzr
    "};
}

/// `a += b; d = rotl(d ^ a)`. A rotation by whole bytes is one permutation.
#[rustfmt::skip]
macro_rules! mix_ad {
    ($bits:tt, $([$a:literal $b:literal $d:literal])*) => { concat!(
        $("add v", $a, ".4s, v", $a, ".4s, v", $b, ".4s\n",)*
        $("eor v", $d, ".16b, v", $d, ".16b, v", $a, ".16b\n",)*
        $(rotate_bytes!($bits, $d),)*
    )};
}

#[rustfmt::skip]
macro_rules! rotate_bytes {
    (16, $d:literal) => { concat!("rev32 v", $d, ".8h, v", $d, ".8h\n") };
    (8, $d:literal) => { concat!("tbl v", $d, ".16b, {{v", $d, ".16b}}, v24.16b\n") };
}

/// `c += d; b = rotl(b ^ c)`. The numbers are registers. The first bracket names the quarter round whose `c` is row 8,
/// which is in memory at this offset.
#[rustfmt::skip]
macro_rules! mix_cb {
    ($bits:literal, $offset:literal, [$b8:literal $d8:literal] $([$b:literal $c:literal $d:literal])*) => { concat!(
        "ldr q8, [{row8}, #", $offset, "]\n",
        "add v8.4s, v8.4s, v", $d8, ".4s\n",
        $("add v", $c, ".4s, v", $c, ".4s, v", $d, ".4s\n",)*
        "str q8, [{row8}, #", $offset, "]\n",
        xor_and_rotate!($bits, $b8, 8), $(xor_and_rotate!($bits, $b, $c),)*
    )};
}

#[rustfmt::skip]
macro_rules! xor_and_rotate {
    ($bits:literal, $b:literal, $c:literal) => { concat!(
        "eor v8.16b, v", $b, ".16b, v", $c, ".16b\n",
        "shl v", $b, ".4s, v8.4s, #", $bits, "\n",
        "sri v", $b, ".4s, v8.4s, #(32 - ", $bits, ")\n",
    )};
}

/// Half of each quarter round of a column round or a diagonal round, with two gaps for other instructions.
#[rustfmt::skip]
macro_rules! half_round {
    (columns, $d_bits:tt, $b_bits:literal, $gap0:expr, $gap1:expr) => { concat!(
        mix_ad!($d_bits, [0 4 12] [1 5 13] [2 6 14] [3 7 15] [16 20 28] [17 21 29] [18 22 30] [19 23 31]), $gap0,
        mix_cb!($b_bits, 0, [4 12] [5 9 13] [6 10 14] [7 11 15]),
        mix_cb!($b_bits, 16, [20 28] [21 25 29] [22 26 30] [23 27 31]), $gap1,
    )};
    (diagonals, $d_bits:tt, $b_bits:literal, $gap0:expr, $gap1:expr) => { concat!(
        mix_ad!($d_bits, [0 5 15] [1 6 12] [2 7 13] [3 4 14] [16 21 31] [17 22 28] [18 23 29] [19 20 30]), $gap0,
        mix_cb!($b_bits, 0, [7 13] [4 9 14] [5 10 15] [6 11 12]),
        mix_cb!($b_bits, 16, [23 29] [20 25 30] [21 26 31] [22 27 28]), $gap1,
    )};
}

/// A column round and a diagonal round, interleaved with three steps of Poly1305.
#[rustfmt::skip]
macro_rules! double_round {
    ($add_chunk:expr, $multiply:expr) => { concat!(
        half_round!(columns, 16, 12, $add_chunk, $multiply),
        half_round!(columns, 8, 7, $add_chunk, ""),
        half_round!(diagonals, 16, 12, $multiply, $add_chunk),
        half_round!(diagonals, 8, 7, $multiply, ""),
    )};
}

/// Row `n` of the state is in the registers `n` and `16 + n`. Row 8 lives in memory instead, which frees v8 as a
/// temporary and v24 for [`ROTATE_8`].
#[inline]
#[target_feature(enable = "neon")]
fn pass(input: &Input<Row>, mac: &mut Poly1305, groups: &[[Chunk; Neon::GROUP]]) -> [[Row; 4]; 4] {
    assert!(groups.len() <= DOUBLE_ROUNDS);
    let mut x = input.state(Neon(()));
    let mut row8 = x[8];
    // SAFETY: the first loop reads exactly the 48 bytes of each group, and the only other memory operand is `row8`.
    // Every changed register is declared.
    unsafe {
        asm!(
            "cbz {rounds}, 3f",
            ".p2align 5",
            "2:",
            double_round!(add_chunk!(), multiply!()),
            "sub {rounds}, {rounds}, #1",
            "cbnz {rounds}, 2b",
            "3:",
            "cbz {rounds_without_mac}, 5f",
            ".p2align 5",
            "4:",
            double_round!("", ""),
            "sub {rounds_without_mac}, {rounds_without_mac}, #1",
            "cbnz {rounds_without_mac}, 4b",
            "5:",
            row8 = in(reg) &raw mut row8,
            text = inout(reg) groups.as_ptr() => _,
            rounds = inout(reg) groups.len() => _,
            rounds_without_mac = inout(reg) DOUBLE_ROUNDS - groups.len() => _,
            h0 = inout(reg) mac.h0, h1 = inout(reg) mac.h1, top = inout(reg) mac.top,
            r0 = in(reg) mac.r0, r1 = in(reg) mac.r1, wrapped_r1 = in(reg) mac.wrapped_r1(), one = in(reg) 1u64,
            t0 = out(reg) _, t1 = out(reg) _, t2 = out(reg) _, t3 = out(reg) _, t4 = out(reg) _,
            inout("v0") x[0][0], inout("v1") x[1][0], inout("v2") x[2][0], inout("v3") x[3][0],
            inout("v4") x[4][0], inout("v5") x[5][0], inout("v6") x[6][0], inout("v7") x[7][0],
            out("v8") _, inout("v9") x[9][0], inout("v10") x[10][0], inout("v11") x[11][0],
            inout("v12") x[12][0], inout("v13") x[13][0], inout("v14") x[14][0], inout("v15") x[15][0],
            inout("v16") x[0][1], inout("v17") x[1][1], inout("v18") x[2][1], inout("v19") x[3][1],
            inout("v20") x[4][1], inout("v21") x[5][1], inout("v22") x[6][1], inout("v23") x[7][1],
            in("v24") ROTATE_8, inout("v25") x[9][1], inout("v26") x[10][1], inout("v27") x[11][1],
            inout("v28") x[12][1], inout("v29") x[13][1], inout("v30") x[14][1], inout("v31") x[15][1],
            options(nostack),
        );
    }
    x[8] = row8;
    // The rounds use all 32 vector registers, and reading `input` again is cheaper than keeping a copy on the stack.
    let initial = input.state(Neon(()));
    let row = |at: usize| each_register!(vaddq_u32(x[at], initial[at]));
    let chunk = |first: usize| [row(first), row(first + 1), row(first + 2), row(first + 3)];
    [chunk(0), chunk(4), chunk(8), chunk(12)]
}
