//! Multi-buffer ChaCha20-Poly1305: short packets of equal length, one in each vector lane from its key to its tag.
//!
//! A short packet is mostly fixed cost: deriving its MAC key, finishing the MAC, and transposing it into and out of the
//! vectors. Here all the lanes pay those costs together.

use crate::Job;
use crate::poly1305::{Chunk, Poly1305};
use crate::poly1305_lanes::Macs;
use crate::vector::{Input, Lanes};

/// For longer packets [`crate::stream`] is as fast, because its scalar MAC overlaps with ChaCha20.
pub(crate) const MAX_CHUNKS: usize = 12;

/// The job's length in chunks, or `None` if it is too long for this module or ends in a partial chunk.
#[inline(always)]
pub(crate) fn chunk_count(job: &Job) -> Option<usize> {
    let (chunks, tail) = job.text.as_chunks::<16>();
    (tail.is_empty() && chunks.len() <= MAX_CHUNKS).then_some(chunks.len())
}

#[inline(always)]
fn keystream_block<L: Lanes>(cpu: L, input: &mut Input<L::Row>, number: usize) -> [[L::Row; 4]; 4] {
    input.block = cpu.splat(number as u32);
    cpu.pass(input, &mut Poly1305::idle(), &[])
}

#[inline(always)]
fn load_chunk<L: Lanes>(cpu: L, jobs: &[&mut Job], chunk: usize) -> [L::Row; 4] {
    cpu.gather(|lane| jobs[lane].text.as_chunks().0[chunk])
}

#[inline(always)]
fn xor<L: Lanes>(cpu: L, [a, b, c, d]: [L::Row; 4], [e, f, g, h]: [L::Row; 4]) -> [L::Row; 4] {
    [cpu.xor(a, e), cpu.xor(b, f), cpu.xor(c, g), cpu.xor(d, h)]
}

/// Seals or opens one job in each lane. Every job must be exactly `chunks` chunks long.
#[inline(always)]
pub(crate) fn run<L: Lanes, const SEAL: bool>(cpu: L, jobs: &mut [&mut Job], chunks: usize) {
    let jobs = &mut jobs[..L::LANES];
    let [a, b, c, d] = cpu.gather(|lane| jobs[lane].key.bytes().as_chunks().0[0]);
    let [e, f, g, h] = cpu.gather(|lane| jobs[lane].key.bytes().as_chunks().0[1]);
    let [low, high, ..] = cpu.gather(|lane| u128::from(jobs[lane].counter).to_le_bytes());
    let mut input = Input { key: [a, b, c, d, e, f, g, h], block: cpu.splat(0), nonce: [low, high] };
    let [r, pad, ..] = keystream_block(cpu, &mut input, 0);
    let mut macs = Macs::new(cpu, r);

    let mut authentic = cpu.splat(u32::MAX);
    if !SEAL {
        for chunk in 0..chunks {
            macs.absorb(load_chunk(cpu, jobs, chunk));
        }
        let [a, b, c, d] =
            xor(cpu, finish_tags(cpu, &mut macs, chunks, pad), cpu.gather(|lane| *jobs[lane].tag));
        let verdicts;
        (authentic, verdicts) = cpu.zero_lanes(cpu.or(cpu.or(a, b), cpu.or(c, d)));
        jobs.iter_mut().enumerate().for_each(|(lane, job)| job.authentic = verdicts >> lane & 1 == 1);
    }
    for first in (0..chunks).step_by(4) {
        let keystream = keystream_block(cpu, &mut input, 1 + first / 4);
        for (chunk, [a, b, c, d]) in (first..chunks).zip(&keystream) {
            // The mask zeroes the keystream of a lane whose tag is wrong, so a forgery is never decrypted.
            let keystream = [
                cpu.and(*a, authentic),
                cpu.and(*b, authentic),
                cpu.and(*c, authentic),
                cpu.and(*d, authentic),
            ];
            let words = xor(cpu, load_chunk(cpu, jobs, chunk), keystream);
            cpu.scatter(words, |lane, bytes: Chunk| jobs[lane].text.as_chunks_mut().0[chunk] = bytes);
            if SEAL {
                macs.absorb(words);
            }
        }
    }
    if SEAL {
        cpu.scatter(finish_tags(cpu, &mut macs, chunks, pad), |lane, tag| *jobs[lane].tag = tag);
    }
    input.key = [cpu.splat(0); 8];
    zeroize::optimization_barrier(&input);
}

#[inline(always)]
fn finish_tags<L: Lanes>(cpu: L, macs: &mut Macs<L>, chunks: usize, pad: [L::Row; 4]) -> [L::Row; 4] {
    let zero = cpu.splat(0);
    macs.absorb([zero, zero, cpu.splat(16 * chunks as u32), zero]);
    macs.finish(pad)
}
