//! Seals or opens packets of any lengths as one stream of ChaCha20 blocks: each packet's MAC key, then its keystream.
//!
//! A pass computes the next `LANES` blocks of that stream, whichever packets they belong to, so mixed keys and lengths
//! leave no lane empty. Passes fill a ring buffer ahead of Poly1305, which meanwhile authenticates an earlier packet.
//! The two overlap because ChaCha20 needs the vector units and Poly1305 the scalar ones.

use subtle::ConstantTimeEq;

use crate::poly1305::{Chunk, Poly1305};
use crate::vector::{BLOCK_LEN, Block, DOUBLE_ROUNDS, Input, Lanes};
use crate::{Job, Key};

#[inline(always)]
fn block_count(job: &Job) -> usize {
    1 + job.text.len().div_ceil(BLOCK_LEN)
}

/// Produces the batch's blocks in order. Positions count blocks from the start of the batch.
struct Stream<'a, L: Lanes> {
    cpu: L,
    input: Input<L::Row>,
    /// The key that every lane of `input` holds, if they all hold the same one.
    common_key: *const Key,
    next_job: usize,
    next_block: usize,
    produced: usize,
    /// The keystream. Its length is a power of two, with room for twice the longest packet plus one pass.
    ring: &'a mut [Block],
}

impl<'a, L: Lanes> Stream<'a, L> {
    #[inline(always)]
    fn new(cpu: L, jobs: &[&mut Job], keystream: &'a mut Vec<Block>) -> Self {
        let longest = jobs.iter().map(|job| block_count(job)).max().unwrap_or(0);
        let len = (2 * longest + L::LANES).next_power_of_two();
        if keystream.len() < len {
            keystream.resize(len, Block::default());
        }
        let zero = cpu.splat(0);
        let input = Input { key: [zero; 8], block: zero, nonce: [zero; 2] };
        let ring = &mut keystream[..len];
        Self { cpu, input, common_key: std::ptr::null(), next_job: 0, next_block: 0, produced: 0, ring }
    }

    #[inline(always)]
    fn block(&self, position: usize) -> &Block {
        &self.ring[position & (self.ring.len() - 1)]
    }

    /// Gives each lane the next block of the stream. The output of lanes past the end of the batch is never used.
    #[inline(always)]
    fn fill_lanes(&mut self, jobs: &[&mut Job]) {
        let (cpu, input) = (self.cpu, &mut self.input);
        let mut lane = 0;
        let mut key_in_lane = self.common_key;
        while lane < L::LANES
            && let Some(job) = jobs.get(self.next_job)
        {
            if !std::ptr::eq(job.key, key_in_lane) {
                for (row, word) in input.key.iter_mut().zip(job.key.bytes().as_chunks().0) {
                    *row = cpu.replace_from(lane, *row, cpu.splat(u32::from_le_bytes(*word)));
                }
                key_in_lane = job.key;
                self.common_key = if lane == 0 { job.key } else { std::ptr::null() };
            }
            let numbers = cpu.sequence_from(self.next_block.wrapping_sub(lane) as u32);
            input.block = cpu.replace_from(lane, input.block, numbers);
            input.nonce[0] = cpu.replace_from(lane, input.nonce[0], cpu.splat(job.counter as u32));
            input.nonce[1] = cpu.replace_from(lane, input.nonce[1], cpu.splat((job.counter >> 32) as u32));

            let taken = (block_count(job) - self.next_block).min(L::LANES - lane);
            // The text arrives in the cache while its keystream is computed.
            let ahead = job.text.get(self.next_block * BLOCK_LEN..).unwrap_or_default();
            cpu.prefetch(&ahead[..ahead.len().min(taken * BLOCK_LEN)]);
            lane += taken;
            self.next_block += taken;
            if self.next_block == block_count(job) {
                (self.next_job, self.next_block) = (self.next_job + 1, 0);
            }
        }
    }

    /// Computes `LANES` blocks while `mac` absorbs as many `chunks` as fit in the rounds. Returns the rest.
    #[inline(always)]
    fn pass<'t>(&mut self, jobs: &[&mut Job], mac: &mut Poly1305, chunks: &'t [Chunk]) -> &'t [Chunk] {
        self.fill_lanes(jobs);
        let (now, later) = chunks.split_at((chunks.len() / L::GROUP).min(DOUBLE_ROUNDS) * L::GROUP);
        let at = self.produced & (self.ring.len() - 1);
        self.cpu.store(self.cpu.pass(&self.input, mac, now), &mut self.ring[at..at + L::LANES]);
        self.produced += L::LANES;
        later
    }

    /// Returns the tag of `text`. Meanwhile the stream advances to position `needed`, and further while there are
    /// enough chunks to overlap with a whole pass. Blocks from position `keep` on are not overwritten.
    #[inline(always)]
    fn authenticate(
        &mut self,
        jobs: &[&mut Job],
        text: &[u8],
        mut mac: Poly1305,
        keep: usize,
        needed: usize,
    ) -> u128 {
        let (mut chunks, tail) = text.as_chunks();
        while self.produced < needed
            || (chunks.len() >= DOUBLE_ROUNDS * L::GROUP
                && self.next_job < jobs.len()
                && self.produced + L::LANES <= keep + self.ring.len())
        {
            chunks = self.pass(jobs, &mut mac, chunks);
        }
        for chunk in chunks {
            mac.absorb(u128::from_le_bytes(*chunk));
        }
        if !tail.is_empty() {
            mac.absorb(tail.iter().rfold(0, |chunk, &byte| chunk << 8 | u128::from(byte)));
        }
        mac.absorb((text.len() as u128) << 64);
        mac.finish()
    }

    #[inline(always)]
    fn xor_keystream(&self, mut position: usize, text: &mut [u8]) {
        #[inline(always)]
        fn xor<const N: usize>(text: &mut [u8; N], keystream: &[u8]) {
            let keystream = &keystream[..N];
            *text = std::array::from_fn(|at| text[at] ^ keystream[at]);
        }
        let (blocks, rest) = text.as_chunks_mut::<BLOCK_LEN>();
        for block in blocks {
            xor(block, self.block(position).0.as_flattened());
            position += 1;
        }
        let last = &self.block(position).0;
        let (chunks, tail) = rest.as_chunks_mut::<16>();
        for (chunk, keystream) in chunks.iter_mut().zip(last) {
            xor(chunk, keystream);
        }
        for (byte, keystream) in tail.iter_mut().zip(&last[chunks.len()]) {
            *byte ^= keystream;
        }
    }

    #[inline(always)]
    fn wipe(&mut self) {
        let used = self.produced.min(self.ring.len());
        self.ring[..used].fill(Block::default());
        self.input.key = [self.cpu.splat(0); 8];
        zeroize::optimization_barrier(&self.input);
    }
}

#[inline(always)]
pub(crate) fn run<L: Lanes, const SEAL: bool>(cpu: L, jobs: &mut [&mut Job], keystream: &mut Vec<Block>) {
    // Sealing authenticates the ciphertext, so it needs a packet's whole keystream before the MAC can
    // start. Opening needs only the MAC key, and touches the text only once the tag has verified.
    let needed_to_start = |job: &Job| if SEAL { block_count(job) } else { 1 };
    let Some(first) = jobs.first() else { return };
    let mut stream = Stream::new(cpu, jobs, keystream);
    while stream.produced < needed_to_start(first) {
        stream.pass(jobs, &mut Poly1305::idle(), &[]);
    }

    let mut start = 0;
    for at in 0..jobs.len() {
        let end = start + block_count(jobs[at]);
        let needed = end + jobs.get(at + 1).map_or(0, |next| needed_to_start(next));
        let [r, pad, ..] = &stream.block(start).0;
        let mac = Poly1305::new(r, pad);
        if SEAL {
            stream.xor_keystream(start + 1, jobs[at].text);
            *jobs[at].tag = stream.authenticate(jobs, jobs[at].text, mac, end, needed).to_le_bytes();
        } else {
            let tag = stream.authenticate(jobs, jobs[at].text, mac, start, needed);
            let job = &mut jobs[at];
            job.authentic = tag.ct_eq(&u128::from_le_bytes(*job.tag)).into();
            if job.authentic {
                stream.xor_keystream(start + 1, job.text);
            }
        }
        start = end;
    }
    stream.wipe();
}
