//! Divides a batch between the two ways through a kernel. Only the lengths decide, and they are no secret.

use arrayvec::ArrayVec;

use crate::columns::{self, MAX_CHUNKS};
use crate::vector::{Block, Lanes};
use crate::{Job, stream};

const MAX_JOBS: usize = 64;
const MAX_LANES: usize = 16;
const WARM_CHUNKS: usize = 3;

#[inline(always)]
pub(crate) fn run<L: Lanes, const SEAL: bool>(cpu: L, jobs: &mut [Job], memory: &mut Vec<Block>) {
    for jobs in jobs.chunks_mut(MAX_JOBS) {
        let mut by_length = [const { ArrayVec::<&mut Job, MAX_LANES>::new_const() }; MAX_CHUNKS + 1];
        let mut others = ArrayVec::<&mut Job, MAX_JOBS>::new();
        for job in jobs {
            let Some(chunks) = columns::chunks_of(job) else {
                others.push(job);
                continue;
            };
            // A shorter text came into the cache with the packet's headers.
            if chunks > WARM_CHUNKS {
                cpu.prefetch(job.text);
                cpu.prefetch(job.tag);
            }
            let alike = &mut by_length[chunks];
            alike.push(job);
            if alike.len() == L::LANES {
                columns::run::<L, SEAL>(cpu, alike, chunks);
                alike.clear();
            }
        }
        for alike in by_length.iter_mut().filter(|alike| !alike.is_empty()) {
            others.extend(alike.drain(..));
        }
        stream::run::<L, SEAL>(cpu, &mut others, memory);
    }
}
