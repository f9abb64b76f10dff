//! Poly1305 tags of sixteen packets, of any lengths.
//!
//! A MAC's input is the text's chunks and one more with its length. Short inputs have one lane each.
//!
//! Longer ones are cut into blocks of four chunks from the end, so that only the first block is partial; zeroes before
//! the input do not change the tag. Four packets at a time run through their blocks with a lane for each chunk and the
//! factor r^4, which needs no transposing. That leaves four sums for each packet, which one lane joins with the factor r.

use super::field::{Factor, Number};
use super::vectors::{Row, Wide};
use super::{Avx512, LANES};
use crate::vector::BLOCK_LEN;

const CHUNK_LEN: usize = 16;
/// For longer inputs, computing r^4 costs less than transposing them.
const MAX_LEN_IN_ONE_LANE: usize = 256;

/// The length of the MAC's input.
#[inline(always)]
fn input_len(text: &[u8]) -> usize {
    (text.len() + 2 * CHUNK_LEN - 1) & !(CHUNK_LEN - 1)
}

/// Splits one block of each of four packets into the low and the high halves of their chunks.
#[inline(always)]
fn halves([a, b, c, d]: [Row; 4]) -> [Wide; 2] {
    let ([ab_low, ab_high], [cd_low, cd_high]) = (a.zip_halves(b), c.zip_halves(d));
    [Wide([ab_low, cd_low]), Wide([ab_high, cd_high])]
}

/// Four packets, the longest first.
struct Quad<'a> {
    cpu: Avx512,
    texts: &'a [&'a mut [u8]; 4],
    /// Each text's length, in the lanes of all its chunks.
    lens: Wide,
}

impl Quad<'_> {
    /// Loads block number `from_end` from the end of each input, where the last is number 1. It may lie partly or
    /// wholly before the input.
    #[inline(always)]
    fn load(&self, from_end: usize) -> Number {
        let (cpu, distance) = (self.cpu, from_end * BLOCK_LEN);
        let mut blocks = [cpu.splat(0); 4];
        unrolled!(at in 4 {
            blocks[at] = cpu.load_padded(self.texts[at], input_len(self.texts[at]) as isize - distance as isize);
        });
        let [low, mut high] = halves(blocks);
        if from_end == 1 {
            high = high | self.lens & cpu.by_chunk([0, 0, 0, -1]);
        }
        // Poly1305 sets bit 128 of each chunk. The zeroes before the input are no chunks, so it stays clear in them.
        // This block's chunk `j` exists exactly if the text is longer than `distance - 32 - 16 * j`.
        let longest_without_chunk = cpu.splat_wide(distance as u64) - cpu.by_chunk([32, 48, 64, 80]);
        Number::new(low, high, (longest_without_chunk - self.lens).shift_right::<63>())
    }

    /// Sums the inputs, the longest of which has `blocks` blocks: two or more.
    #[inline(always)]
    fn sum(&self, blocks: usize, r4: &Factor) -> Number {
        let cpu = self.cpu;
        // After the first block of the longest and before the last, all four inputs have this many whole blocks.
        let whole = (input_len(self.texts[3]) / BLOCK_LEN).saturating_sub(1).min(blocks - 2);
        let mut sums = self.load(blocks);
        for from_end in (whole + 2..blocks).rev() {
            sums = sums.multiply_add(cpu, r4, self.load(from_end));
        }
        if whole > 0 {
            let mut blocks: [&[[u8; BLOCK_LEN]]; 4] = [&[]; 4];
            unrolled!(at in 4 {
                let text = &*self.texts[at];
                blocks[at] = &text[input_len(text) - (whole + 1) * BLOCK_LEN..].as_chunks().0[..whole];
            });
            let [a, b, c, d] = blocks;
            for (((a, b), c), d) in a.iter().zip(b).zip(c).zip(d) {
                let [low, high] = halves([cpu.load(a), cpu.load(b), cpu.load(c), cpu.load(d)]);
                sums = sums.multiply_add(cpu, r4, Number::new(low, high, cpu.splat_wide(1)));
            }
        }
        sums.multiply_add(cpu, r4, self.load(1))
    }
}

/// Horner's rule but for its last multiplication, with one lane for each packet.
#[inline(always)]
fn sum_in_one_lane(cpu: Avx512, texts: &[&mut [u8]; LANES], lens: Wide, r1: &Factor) -> Number {
    let (mut sum, one) = (Number::zero(cpu), cpu.splat_wide(1));
    let mut start = 0;
    while start < texts[0].len() {
        let (mut low, mut high) = ([one; 4], [one; 4]);
        unrolled!(quad in 4 {
            let mut blocks = [cpu.splat(0); 4];
            unrolled!(at in 4 { blocks[at] = cpu.load_from(texts[4 * quad + at], start) });
            [low[quad], high[quad]] = halves(blocks);
        });
        let (low, high) = (Wide::transpose(low), Wide::transpose(high));
        unrolled!(at in 4 {
            if start < texts[0].len() {
                let chunk = Number::new(low[at], high[at], one);
                let next = if start == 0 { chunk } else { sum.multiply_add(cpu, r1, chunk) };
                sum = Number::select(lens.above(cpu.splat_wide(start as u64)), next, sum);
            }
            start += CHUNK_LEN;
        });
        // Without this, the compiler keeps several counters for each lane, which takes longer than the arithmetic.
        start = std::hint::black_box(start);
    }
    sum.multiply_add(cpu, r1, Number::new(cpu.splat_wide(0), lens, one))
}

/// Horner's rule but for its last multiplication, with four lanes for each packet.
#[inline(always)]
fn sum_in_four_lanes(cpu: Avx512, texts: &[&mut [u8]; LANES], lens: Wide, r: Number, r1: &Factor) -> Number {
    let zero = Number::zero(cpu);
    let r2 = r.multiply_add(cpu, r1, zero);
    let r4 = r2.multiply_add(cpu, &r2.to_factor(cpu), zero).to_factor(cpu);
    let mut sums = [zero; 4];
    for (at, texts) in texts.as_chunks().0.iter().enumerate() {
        let quad = Quad { cpu, texts, lens: lens.repeat_chunk(at) };
        sums[at] = match input_len(texts[0]).div_ceil(BLOCK_LEN) {
            1 => quad.load(1),
            blocks => quad.sum(blocks, &r4.repeat_chunk(at)),
        };
    }
    let [a, b, c, d] = Number::transpose(&sums);
    a.multiply_add(cpu, r1, b).multiply_add(cpu, r1, c).multiply_add(cpu, r1, d)
}

/// Takes each lane's one-time key in the first eight rows, and texts whose numbers of chunks never rise from one to the
/// next. Result `n` holds the tags of lanes `n`, `n + 4`, `n + 8` and `n + 12`.
#[inline(always)]
pub(super) fn tags(cpu: Avx512, key: &[Row; 16], texts: &[&mut [u8]; LANES]) -> [Row; 4] {
    let mut lens = [0; LANES];
    unrolled!(lane in 16 { lens[lane] = texts[lane].len() as u32 });
    let lens = cpu.row_of(&lens).widen(cpu.splat(0));
    let zero = Number::zero(cpu);
    let low = key[0].widen(key[1]) & cpu.splat_wide(0x0fff_fffc_0fff_ffff);
    let high = key[2].widen(key[3]) & cpu.splat_wide(0x0fff_fffc_0fff_fffc);
    let r = Number::new(low, high, cpu.splat_wide(0));
    let r1 = r.to_factor(cpu);

    let sum = match texts[0].len() {
        ..=MAX_LEN_IN_ONE_LANE => sum_in_one_lane(cpu, texts, lens, &r1),
        _ => sum_in_four_lanes(cpu, texts, lens, r, &r1),
    };
    let sum = sum.multiply_add(cpu, &r1, zero);
    let [Wide(low), Wide(high)] = sum.finish(cpu, [key[4].widen(key[5]), key[6].widen(key[7])]);
    let ([a, b], [c, d]) = (low[0].zip_halves(high[0]), low[1].zip_halves(high[1]));
    [a, b, c, d]
}
