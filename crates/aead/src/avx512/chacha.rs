//! ChaCha20 on sixteen or thirty-two blocks at once. The keystream goes from the registers into the packets.

use super::vectors::{Row, transpose_chunks, transpose_words};
use super::{Avx512, LANES};
use crate::vector::{BLOCK_LEN, DOUBLE_ROUNDS};
use crate::x86::prefetch_line;
use crate::{Job, Key};

/// Where the parts of the state are (RFC 8439, section 2.3).
const KEY: usize = 4;
const BLOCK_NUMBER: usize = 12;
const COUNTER: usize = 14;

const COLUMNS: [[usize; 4]; 4] = [[0, 4, 8, 12], [1, 5, 9, 13], [2, 6, 10, 14], [3, 7, 11, 15]];
const DIAGONALS: [[usize; 4]; 4] = [[0, 5, 10, 15], [1, 6, 11, 12], [2, 7, 8, 13], [3, 4, 9, 14]];

/// One row for each word of the state.
pub(super) type State = [Row; 16];

#[inline(always)]
fn mix<const BITS: i32>(x: &mut State, sum: usize, addend: usize, rotated: usize) {
    x[sum] = x[sum] + x[addend];
    x[rotated] = (x[rotated] ^ x[sum]).rotate_left::<BITS>();
}

/// The quarter rounds go step by step together, because each step of one must wait for the step before it. Four of
/// them leave AMD's vector units idle a fifth of the time, so two states are computed at once where possible.
#[inline(always)]
fn quarter_rounds<const N: usize>(states: &mut [State; N], quarters: &[[usize; 4]]) {
    unrolled!(step in 4 {
        unrolled!(at in 8 {
            if let (Some(x), Some(&[a, b, c, d])) = (states.get_mut(at / 4), quarters.get(at % 4)) {
                match step {
                    0 => mix::<16>(x, a, b, d),
                    1 => mix::<12>(x, c, d, b),
                    2 => mix::<8>(x, a, b, d),
                    _ => mix::<7>(x, c, d, b),
                }
            }
        })
    });
}

/// Runs all rounds but the first.
#[inline(always)]
fn later_rounds<const N: usize>(states: &mut [State; N]) {
    quarter_rounds(states, &DIAGONALS);
    for _ in 1..DOUBLE_ROUNDS {
        quarter_rounds(states, &COLUMNS);
        quarter_rounds(states, &DIAGONALS);
    }
}

#[inline(always)]
fn add(mut x: State, initial: &State) -> State {
    unrolled!(word in 16 { x[word] = x[word] + initial[word] });
    x
}

/// Transposes rows into one block for each lane.
#[inline(always)]
fn to_blocks(rows: &State) -> [Row; LANES] {
    let [a, b, c, d] = rows.as_chunks().0 else { unreachable!() };
    let [a, b, c, d] = [transpose_words(*a), transpose_words(*b), transpose_words(*c), transpose_words(*d)];
    let mut blocks = *rows;
    unrolled!(lane in 4 {
        [blocks[lane], blocks[lane + 4], blocks[lane + 8], blocks[lane + 12]] =
            transpose_chunks([a[lane], b[lane], c[lane], d[lane]]);
    });
    blocks
}

#[inline(always)]
fn state_without_key(cpu: Avx512) -> State {
    let mut state = [cpu.splat(0); 16];
    unrolled!(word in 4 { state[word] = cpu.splat(u32::from_le_bytes(b"expand 32-byte k".as_chunks().0[word])) });
    state
}

/// One packet in each lane, all at the same block.
pub(super) struct PacketLanes {
    cpu: Avx512,
    initial: State,
    /// The state after those three quarters of the first round that are the same for every block.
    started: State,
}

impl PacketLanes {
    #[inline(always)]
    pub fn new(cpu: Avx512, keys: &[&Key; LANES], counters: &[u64; LANES]) -> Self {
        let mut initial = state_without_key(cpu);
        unrolled!(half in 2 {
            let mut chunks = [cpu.splat(0); 4];
            unrolled!(at in 4 {
                let [a, b, c, d] = [keys[at], keys[at + 4], keys[at + 8], keys[at + 12]];
                chunks[at] = cpu.join([a.half(half), b.half(half), c.half(half), d.half(half)]);
            });
            initial[KEY + 4 * half..][..4].copy_from_slice(&transpose_words(chunks));
        });
        [initial[COUNTER], initial[COUNTER + 1]] = cpu.split_words(counters);
        let mut started = [initial];
        quarter_rounds(&mut started, &COLUMNS[1..]);
        Self { cpu, initial, started: started[0] }
    }

    /// Computes one or two blocks of each packet's keystream, from number `first` on. Number 0 is the MAC's key.
    #[inline(always)]
    pub fn keystream<const N: usize>(&self, first: usize) -> [State; N] {
        let (mut x, mut initial) = ([self.started; N], self.initial);
        for (at, x) in x.iter_mut().enumerate() {
            x[BLOCK_NUMBER] = self.cpu.splat((first + at) as u32);
        }
        quarter_rounds(&mut x, &COLUMNS[..1]);
        later_rounds(&mut x);
        unrolled!(at in 2 {
            if let Some(x) = x.get_mut(at) {
                initial[BLOCK_NUMBER] = self.cpu.splat((first + at) as u32);
                *x = add(*x, &initial);
            }
        });
        x
    }

    /// XORs the keystream into the second to the `last` block of each text, as far as the text goes. Before it computes a
    /// block, it calls `prefetch` with the texts and the offset at which that block ends.
    #[inline(always)]
    pub fn xor_later_blocks(
        &self,
        texts: &mut [&mut [u8]; LANES],
        last: usize,
        prefetch: impl Fn(&[&mut [u8]; LANES], usize),
    ) {
        let mut number = 2;
        while number < last {
            prefetch(texts, number * BLOCK_LEN);
            prefetch(texts, (number + 1) * BLOCK_LEN);
            let [first, second] = self.keystream(number);
            xor_block(&first, texts, number);
            xor_block(&second, texts, number + 1);
            number += 2;
        }
        if number == last {
            prefetch(texts, number * BLOCK_LEN);
            xor_block(&self.keystream::<1>(number)[0], texts, number);
        }
    }
}

/// XORs block `number` of each lane's keystream into its text, as far as the text goes. The first is number 1.
#[inline(always)]
pub(super) fn xor_block(keystream: &State, texts: &mut [&mut [u8]; LANES], number: usize) {
    let (blocks, start) = (to_blocks(keystream), (number - 1) * BLOCK_LEN);
    unrolled!(lane in 16 {
        if let Some(rest) = texts[lane].get_mut(start..) {
            match rest.first_chunk_mut() {
                Some(block) => blocks[lane].xor_into_block(block),
                None => blocks[lane].xor_into(rest),
            }
        }
    });
}

/// Any block of any packet in each lane of two states, so that mixed lengths leave no lane empty.
pub(super) struct BlockLanes<'a> {
    cpu: Avx512,
    initial: [State; 2],
    /// For each state, a key that it holds from some lane to the last, and that lane.
    keys: [(*const Key, usize); 2],
    texts: [&'a mut [u8]; 2 * LANES],
    filled: usize,
}

impl<'a> BlockLanes<'a> {
    #[inline(always)]
    pub fn new(cpu: Avx512) -> Self {
        let (initial, keys) = ([state_without_key(cpu); 2], [(std::ptr::null(), 0); 2]);
        Self { cpu, initial, keys, texts: Default::default(), filled: 0 }
    }

    /// Queues the job's text, but for its first `skipped` blocks. Whenever the lanes are full, they are run.
    #[inline(always)]
    pub fn push(&mut self, job: &'a mut Job, skipped: usize) {
        let cpu = self.cpu;
        let mut blocks = job.text.get_mut(skipped * BLOCK_LEN..).unwrap_or_default().chunks_mut(BLOCK_LEN);
        let mut number = 1 + skipped;
        while blocks.len() > 0 {
            let (half, first) = (self.filled / LANES % 2, self.filled % LANES);
            let (state, (held, held_from)) = (&mut self.initial[half], &mut self.keys[half]);
            if !std::ptr::eq(*held, job.key) || first < *held_from {
                for (row, word) in state[KEY..].iter_mut().zip(job.key.bytes().as_chunks().0) {
                    row.replace_from(first, cpu.splat(u32::from_le_bytes(*word)));
                }
                (*held, *held_from) = (job.key, first);
            }
            state[BLOCK_NUMBER].replace_from(first, cpu.sequence_from(number.wrapping_sub(first) as u32));
            state[COUNTER].replace_from(first, cpu.splat(job.counter as u32));
            state[COUNTER + 1].replace_from(first, cpu.splat((job.counter >> 32) as u32));

            let taken = blocks.len().min(LANES - first);
            for (text, block) in self.texts[self.filled..][..taken].iter_mut().zip(&mut blocks) {
                // The text arrives in the cache while its keystream is computed.
                prefetch_line(block, BLOCK_LEN - 1);
                *text = block;
            }
            (self.filled, number) = (self.filled + taken, number + taken);
            if self.filled == 2 * LANES {
                self.run::<2>();
            }
        }
    }

    #[inline(always)]
    fn run<const N: usize>(&mut self) {
        let mut x: [State; N] = *self.initial.first_chunk().expect("there are two states");
        quarter_rounds(&mut x, &COLUMNS);
        later_rounds(&mut x);
        unrolled!(half in 2 {
            if let Some(x) = x.get(half) {
                let blocks = to_blocks(&add(*x, &self.initial[half]));
                unrolled!(lane in 16 { blocks[lane].xor_into(self.texts[half * LANES + lane]) });
            }
        });
        self.filled = 0;
    }

    /// Runs what is still queued.
    #[inline(always)]
    pub fn finish(&mut self) {
        self.texts[self.filled..].fill_with(Default::default);
        match self.filled.div_ceil(LANES) {
            0 => {}
            1 => self.run::<1>(),
            _ => self.run::<2>(),
        }
    }
}
