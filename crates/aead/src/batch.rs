//! Splits a batch between [`multibuf`], for short packets of equal length, and [`stream`], for all others. The
//! split depends only on lengths, which are public.

use arrayvec::ArrayVec;

use crate::multibuf::{self, MAX_CHUNKS};
use crate::vector::{Block, Lanes};
use crate::{Job, stream};

const MAX_JOBS: usize = 64;
const MAX_LANES: usize = 8;
const PREFETCH_ABOVE_CHUNKS: usize = 3;

#[inline(always)]
pub(crate) fn run<L: Lanes, const SEAL: bool>(cpu: L, jobs: &mut [Job], keystream: &mut Vec<Block>) {
    const { assert!(L::LANES <= MAX_LANES) };
    for jobs in jobs.chunks_mut(MAX_JOBS) {
        let mut by_length = [const { ArrayVec::<&mut Job, MAX_LANES>::new_const() }; MAX_CHUNKS + 1];
        let mut others = ArrayVec::<&mut Job, MAX_JOBS>::new();
        for job in jobs {
            let Some(chunks) = multibuf::chunk_count(job) else {
                others.push(job);
                continue;
            };
            // A shorter text is in the cache already, as it was loaded with the packet's headers.
            if chunks > PREFETCH_ABOVE_CHUNKS {
                cpu.prefetch(job.text);
                cpu.prefetch(job.tag);
            }
            let same_length = &mut by_length[chunks];
            same_length.push(job);
            if same_length.len() == L::LANES {
                multibuf::run::<L, SEAL>(cpu, same_length, chunks);
                same_length.clear();
            }
        }
        for same_length in by_length.iter_mut().filter(|same_length| !same_length.is_empty()) {
            others.extend(same_length.drain(..));
        }
        stream::run::<L, SEAL>(cpu, &mut others, keystream);
    }
}
