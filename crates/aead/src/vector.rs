//! What a kernel provides: rows of 32-bit lanes, and ChaCha20 on them.
//!
//! All code that is generic over [`Lanes`] is inlined into the kernel's entry point, to be compiled with its CPU
//! features.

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
    /// All sixteen rows.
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

pub(crate) trait Lanes: Copy {
    /// A power of two, up to 16.
    const LANES: usize;
    /// How many chunks a double round absorbs.
    const GROUP: usize;
    /// One 32-bit word in each lane. The methods named `wide` take each pair of lanes as one 64-bit number.
    type Row: Copy;

    fn splat(self, word: u32) -> Self::Row;
    /// `start`, `start + 1` and so on, wrapping.
    fn count(self, start: u32) -> Self::Row;
    /// `old` in the lanes before `first`, and `new` from there on.
    fn replace_from(self, first: usize, old: Self::Row, new: Self::Row) -> Self::Row;
    fn and(self, left: Self::Row, right: Self::Row) -> Self::Row;
    fn or(self, left: Self::Row, right: Self::Row) -> Self::Row;
    fn xor(self, left: Self::Row, right: Self::Row) -> Self::Row;
    /// All ones in the lanes that are zero, and a bit for each of them.
    fn zeros(self, row: Self::Row) -> (Self::Row, u16);

    fn splat_wide(self, number: u64) -> Self::Row;
    fn add_wide(self, left: Self::Row, right: Self::Row) -> Self::Row;
    /// The products of the low halves.
    fn multiply_wide(self, left: Self::Row, right: Self::Row) -> Self::Row;
    fn shift_left_wide(self, row: Self::Row, bits: u64) -> Self::Row;
    fn shift_right_wide(self, row: Self::Row, bits: u64) -> Self::Row;

    /// The four words of each lane's chunk.
    fn gather(self, chunk_of: impl Fn(usize) -> Chunk) -> [Self::Row; 4];
    /// The reverse of `gather`.
    fn scatter(self, words: [Self::Row; 4], put: impl FnMut(usize, Chunk));
    fn prefetch(self, bytes: &[u8]);

    /// Computes one block in each lane, and absorbs `chunks` meanwhile: at most [`DOUBLE_ROUNDS`] whole groups.
    fn pass(self, input: &Input<Self::Row>, mac: &mut Poly1305, chunks: &[Chunk]) -> [[Self::Row; 4]; 4];
    /// Writes each lane's block.
    fn store(self, blocks: [[Self::Row; 4]; 4], out: &mut [Block]);
}
