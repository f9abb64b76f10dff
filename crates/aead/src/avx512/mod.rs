//! The AVX-512 kernel. It sorts a batch by length, and takes sixteen packets at a time side by side, as a group.
//!
//! The blocks that most packets of a group have run in [`PacketLanes`], and all other blocks of the batch in
//! [`BlockLanes`]. Which goes where depends only on lengths and on whether a tag was right, and both are public.

/// Repeats `$body` with `$index` set to 0, 1 and so on. Unlike a loop, this keeps arrays of vectors in registers.
macro_rules! unrolled {
    ($index:ident in 2 $body:block) => { unrolled!($index $body 0 1) };
    ($index:ident in 4 $body:block) => { unrolled!($index $body 0 1 2 3) };
    ($index:ident in 3 $body:block) => { unrolled!($index $body 0 1 2) };
    ($index:ident in 8 $body:block) => { unrolled!($index $body 0 1 2 3 4 5 6 7) };
    ($index:ident in 16 $body:block) => { unrolled!($index $body 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15) };
    ($index:ident $body:block $($value:literal)*) => {{ $({ let $index: usize = $value; $body })* }};
}

mod chacha;
mod field;
mod mac;
#[cfg(test)]
mod tests;
mod vectors;

use std::cmp::Reverse;

use arrayvec::ArrayVec;

use self::chacha::{BlockLanes, PacketLanes, xor_block};
use self::vectors::transpose_words;
use crate::avx2::Avx2;
use crate::vector::{BLOCK_LEN, Block};
use crate::x86::{prefetch, prefetch_line};
use crate::{Job, TAG_LEN};

const LANES: usize = 16;
/// How many jobs are sorted together.
const MAX_JOBS: usize = 128;
/// A block runs in [`PacketLanes`] if at least this many packets of the group have it.
const ENOUGH_LANES: usize = 11;
/// The AVX2 kernel is faster for a last group with too few lanes and at most this many blocks, its MAC keys included.
const FEW_BLOCKS: usize = 24;

/// Proof that the CPU has the instructions that `run` enables.
#[derive(Clone, Copy)]
pub(crate) struct Avx512(Avx2);

impl Avx512 {
    /// The first CPUs with AVX-512, which lower their clock to run it, have no IFMA and so are ruled out.
    pub fn detect() -> Option<Self> {
        let has_all = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512ifma");
        Avx2::detect().filter(|_| has_all).map(Self)
    }

    #[allow(unsafe_code)]
    pub fn run<const SEAL: bool>(self, jobs: &mut [Job], keystream: &mut Vec<Block>) {
        #[target_feature(enable = "avx512f,avx512bw,avx512ifma,bmi2")]
        fn run<const SEAL: bool>(cpu: Avx512, jobs: &mut [&mut Job]) {
            if SEAL {
                xor_other_blocks::<SEAL>(cpu, jobs);
            }
            // Opening reads all of a text at once, for its tag. So each group prefetches the next one's texts.
            for job in jobs.iter().take(if SEAL { 0 } else { LANES }) {
                prefetch(job.text);
                prefetch(job.tag);
            }
            let mut rest = &mut *jobs;
            while !rest.is_empty() {
                let group;
                (group, rest) = rest.split_at_mut(LANES.min(rest.len()));
                run_group::<SEAL>(cpu, group, &rest[..LANES.min(rest.len())]);
            }
            if !SEAL {
                xor_other_blocks::<SEAL>(cpu, jobs);
            }
        }
        for jobs in jobs.chunks_mut(MAX_JOBS) {
            let mut sorted = ArrayVec::new();
            sort_longest_first(jobs, &mut sorted);
            let in_full_groups = sorted.len() / LANES * LANES;
            let (full, rest) = sorted.split_at_mut(in_full_groups);
            let blocks: usize = rest.iter().map(|job| 1 + block_count(job)).sum();
            let jobs = if rest.len() < ENOUGH_LANES && blocks <= FEW_BLOCKS {
                self.0.run_few::<SEAL>(rest, keystream);
                full
            } else {
                &mut sorted
            };
            // SAFETY: `self` exists only if `detect` found these features.
            unsafe { run::<SEAL>(self, jobs) }
        }
    }
}

/// `div_ceil` is slower, as it guards against an overflow that no slice's length can cause.
#[inline(always)]
fn block_count(job: &Job) -> usize {
    (job.text.len() + BLOCK_LEN - 1) >> BLOCK_LEN.ilog2()
}

/// Sorts by the number of chunks. It counts and places, because mixed lengths would mispredict comparisons.
#[inline(always)]
fn sort_longest_first<'a, 'b>(jobs: &'a mut [Job<'b>], sorted: &mut ArrayVec<&'a mut Job<'b>, MAX_JOBS>) {
    const RANKS: usize = 128;
    let chunks = |job: &Job| (job.text.len() + 15) >> 4;
    if jobs.is_sorted_by(|one, next| chunks(one) >= chunks(next)) {
        return sorted.extend(jobs);
    }
    let rank = |job: &Job| (RANKS - 1).saturating_sub(chunks(job));
    let mut ends = [0u8; RANKS];
    jobs.iter().for_each(|job| ends[rank(job)] += 1);
    let jumbo_frames = usize::from(ends[0]);
    // The multiplication turns eight counts into their running totals, none of which overflows its byte.
    let mut total = 0;
    for counts in ends.as_chunks_mut().0 {
        *counts = (u64::from_le_bytes(*counts) + total).wrapping_mul(0x0101_0101_0101_0101).to_le_bytes();
        total = u64::from(counts[7]);
    }
    let (len, mut places) = (jobs.len(), [const { None }; MAX_JOBS]);
    for job in jobs.iter_mut().rev() {
        let end = &mut ends[rank(job)];
        *end -= 1;
        places[usize::from(*end)] = Some(job);
    }
    sorted.extend(places[..len].iter_mut().filter_map(Option::take));
    sorted[..jumbo_frames].sort_unstable_by_key(|job| Reverse(chunks(job)));
}

/// How many blocks of each text of a group run in [`PacketLanes`].
#[inline(always)]
fn common_blocks(group: &[&mut Job]) -> usize {
    group.get(ENOUGH_LANES - 1).map_or(0, |job| block_count(job))
}

/// Seals or opens a group, except for its blocks in [`BlockLanes`]. Those are encrypted before, and decrypted after.
#[inline(always)]
fn run_group<const SEAL: bool>(cpu: Avx512, group: &mut [&mut Job], next: &[&mut Job]) {
    let blocks = common_blocks(group);
    let (mut keys, mut counters) = ([group[0].key; LANES], [0; LANES]);
    let mut texts: [&mut [u8]; LANES] = Default::default();
    let mut received = [&[0; TAG_LEN]; LANES];
    let mut jobs = group.iter_mut();
    unrolled!(lane in 16 {
        if let Some(job) = jobs.next() {
            (keys[lane], counters[lane], texts[lane], received[lane]) = (job.key, job.counter, &mut *job.text, &*job.tag);
        }
    });
    let lanes = PacketLanes::new(cpu, &keys, &counters);
    let [mac_key, first_block] =
        if blocks > 0 { lanes.keystream(0) } else { [lanes.keystream::<1>(0)[0]; 2] };
    if SEAL && blocks > 0 {
        xor_block(&first_block, &mut texts, 1);
        lanes.xor_later_blocks(&mut texts, blocks, |texts, at| {
            texts.iter().for_each(|it| prefetch_line(it, at))
        });
    }
    let mut tags = mac::tags(cpu, &mac_key, &texts);
    if SEAL {
        unrolled!(lane in 16 {
            if let Some(job) = group.get_mut(lane) {
                *job.tag = tags[lane % 4].chunks()[lane / 4];
            }
        });
        return;
    }

    unrolled!(at in 4 {
        tags[at] = tags[at] ^ cpu.join([received[at], received[at + 4], received[at + 8], received[at + 12]]);
    });
    let [a, b, c, d] = transpose_words(tags);
    let authentic = (a | b | c | d).zero_lanes();
    // A forged packet's lane gets an empty text, so that nothing of it is decrypted.
    let mut forged = !authentic;
    while forged != 0 {
        texts[forged.trailing_zeros() as usize] = &mut [];
        forged &= forged - 1;
    }
    if blocks > 0 {
        xor_block(&first_block, &mut texts, 1);
        lanes.xor_later_blocks(&mut texts, blocks, |_, at| {
            next.iter().for_each(|job| prefetch_line(job.text, at.min(job.text.len() + TAG_LEN - 1)))
        });
    }
    for (lane, job) in group.iter_mut().enumerate() {
        job.authentic = authentic >> lane & 1 == 1;
    }
}

#[inline(always)]
fn xor_other_blocks<const SEAL: bool>(cpu: Avx512, jobs: &mut [&mut Job]) {
    let has_more = |group: &[&mut Job]| block_count(group[0]) > common_blocks(group);
    if !jobs.chunks(LANES).any(has_more) {
        return;
    }
    let mut lanes = BlockLanes::new(cpu);
    for group in jobs.chunks_mut(LANES) {
        let skipped = common_blocks(group);
        for job in group {
            if block_count(job) <= skipped {
                break;
            }
            if SEAL || job.authentic {
                lanes.push(job, skipped);
            }
        }
    }
    lanes.finish();
}
