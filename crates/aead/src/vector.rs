//! The interface of a SIMD kernel that has no 52-bit multiplier: vectors of 32-bit lanes, called rows, and ChaCha20
//! on them.
//!
//! Code that is generic over [`Lanes`] is always inlined into a kernel's entry point, to get its CPU features.

use crate::poly1305::{Chunk, Poly1305};

pub(crate) const BLOCK_LEN: usize = 64;
pub(crate) const DOUBLE_ROUNDS: usize = 10;

#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub(crate) struct Block(pub [Chunk; 4]);

/// The words of the ChaCha20 state that differ between lanes.
pub(crate) struct Input<Row> {
    pub key: [Row; 8],
    pub block: Row,
    pub nonce: [Row; 2],
}

impl<Row: Copy> Input<Row> {
    /// The initial ChaCha20 state, one row for each of its sixteen words (RFC 8439, section 2.3).
    #[inline(always)]
    #[rustfmt::skip]
    pub fn state(&self, cpu: impl Lanes<Row = Row>) -> [Row; 16] {
        let Self { key, block, nonce } = self;
        [
            cpu.splat(u32::from_le_bytes(*b"expa")), cpu.splat(u32::from_le_bytes(*b"nd 3")),
            cpu.splat(u32::from_le_bytes(*b"2-by")), cpu.splat(u32::from_le_bytes(*b"te k")),
            key[0], key[1], key[2], key[3], key[4], key[5], key[6], key[7],
            *block, cpu.splat(0), nonce[0], nonce[1],
        ]
    }
}

/// Defines methods of `Lanes` that are a few intrinsics each. Only CPU detection may create a value of `Self`.
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) -> $result {
            // SAFETY: `self` exists only if the CPU has these instructions, and they access no memory.
            unsafe { $body }
        }
    )*};
}

pub(crate) trait Lanes: Copy {
    /// The number of 32-bit lanes in a row: a power of two, up to 8.
    const LANES: usize;
    /// How many Poly1305 chunks are absorbed during one ChaCha20 double round.
    const GROUP: usize;
    /// One 32-bit word in each lane. The methods named `wide` take each pair of lanes as one 64-bit number.
    type Row: Copy;

    fn splat(self, word: u32) -> Self::Row;
    /// `start`, `start + 1` and so on, wrapping.
    fn sequence_from(self, start: u32) -> Self::Row;
    /// `old` in the lanes before `first`, and `new` from there on.
    fn replace_from(self, first: usize, old: Self::Row, new: Self::Row) -> Self::Row;
    fn and(self, left: Self::Row, right: Self::Row) -> Self::Row;
    fn or(self, left: Self::Row, right: Self::Row) -> Self::Row;
    fn xor(self, left: Self::Row, right: Self::Row) -> Self::Row;
    /// Marks the lanes that are zero, in two forms: a row with all ones in them, and a mask with one bit for each.
    fn zero_lanes(self, row: Self::Row) -> (Self::Row, u16);

    fn splat_wide(self, number: u64) -> Self::Row;
    fn add_wide(self, left: Self::Row, right: Self::Row) -> Self::Row;
    /// Multiplies the low 32 bits of each pair of 64-bit numbers.
    fn multiply_wide(self, left: Self::Row, right: Self::Row) -> Self::Row;
    fn shift_left_wide(self, row: Self::Row, bits: u64) -> Self::Row;
    fn shift_right_wide(self, row: Self::Row, bits: u64) -> Self::Row;

    /// Loads one chunk for each lane, transposed: row `n` holds word `n` of every chunk.
    fn gather(self, chunk_of: impl Fn(usize) -> Chunk) -> [Self::Row; 4];
    /// The reverse of `gather`.
    fn scatter(self, words: [Self::Row; 4], put: impl FnMut(usize, Chunk));
    fn prefetch(self, bytes: &[u8]);

    /// Computes one block in each lane, and absorbs `chunks` meanwhile: at most [`DOUBLE_ROUNDS`] whole groups.
    fn pass(self, input: &Input<Self::Row>, mac: &mut Poly1305, chunks: &[Chunk]) -> [[Self::Row; 4]; 4];
    /// Transposes the result of `pass`, and writes one block for each lane.
    fn store(self, blocks: [[Self::Row; 4]; 4], out: &mut [Block]);
}

#[cfg(all(test, any(target_arch = "x86_64", target_arch = "aarch64")))]
mod tests {
    use super::{DOUBLE_ROUNDS, Input, Lanes};
    use crate::poly1305::Poly1305;
    use crate::poly1305::tests::{carry_edge_case, reference_mac};
    use crate::poly1305_lanes::Macs;

    #[cfg(target_arch = "x86_64")]
    fn cpu() -> impl Lanes {
        crate::avx2::Avx2::detect().expect("this test needs a CPU with AVX2")
    }

    #[cfg(target_arch = "aarch64")]
    fn cpu() -> impl Lanes {
        crate::neon::Neon::detect().expect("this test needs a CPU with NEON")
    }

    fn check_carries<L: Lanes>(cpu: L) {
        let zero = cpu.splat(0);
        let input = Input { key: [zero; 8], block: zero, nonce: [zero; 2] };
        let mut random = fastrand::Rng::with_seed(8439);
        for _ in 0..10_000 {
            let (r, groups) = (carry_edge_case(&mut random), random.usize(..=DOUBLE_ROUNDS));
            let chunks: Vec<_> = (0..L::GROUP * groups).map(|_| carry_edge_case(&mut random)).collect();
            let mut mac = Poly1305::new(&r, &[0; 16]);
            cpu.pass(&input, &mut mac, &chunks);
            assert_eq!(mac.finish(), reference_mac(&r, &chunks), "{r:?} {chunks:?}");
        }
    }

    fn check_carries_in_lanes<L: Lanes>(cpu: L) {
        let mut random = fastrand::Rng::with_seed(26);
        let mut row = || (0..L::LANES).map(|_| carry_edge_case(&mut random)).collect::<Vec<_>>();
        let mut cases: Vec<_> =
            (0..4000).map(|at| (row(), row(), (0..at % 10).map(|_| row()).collect())).collect();
        // With r = 1 these three chunks sum to 2^130 - 16 + the lane's number.
        let all = |number: u128| vec![number.to_le_bytes(); L::LANES];
        for first in [0, 8, 16] {
            cases.push((
                all(1),
                all(0),
                vec![all(u128::MAX - 15), (first..first + 16).map(u128::to_le_bytes).collect(), all(0)],
            ));
        }
        for (r, pad, rows) in cases {
            let mut macs = Macs::new(cpu, cpu.gather(|lane| r[lane]));
            rows.iter().for_each(|row| macs.absorb(cpu.gather(|lane| row[lane])));
            let mut tags = vec![[0; 16]; L::LANES];
            cpu.scatter(macs.finish(cpu.gather(|lane| pad[lane])), |lane, tag| tags[lane] = tag);
            for (lane, tag) in tags.into_iter().enumerate() {
                let chunks: Vec<_> = rows.iter().map(|row| row[lane]).collect();
                let expected = reference_mac(&r[lane], &chunks).wrapping_add(u128::from_le_bytes(pad[lane]));
                assert_eq!(u128::from_le_bytes(tag), expected, "{:?} {chunks:?}", r[lane]);
            }
        }
    }

    #[test]
    fn the_vector_poly1305_matches_the_definition_at_carries() {
        check_carries_in_lanes(cpu());
    }

    #[test]
    fn the_interleaved_poly1305_matches_the_definition_at_carries() {
        check_carries(cpu());
    }
}
