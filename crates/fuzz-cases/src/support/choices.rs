//! Reads a fuzzer's bytes as a series of decisions. Once they run out, each decision takes its first, simplest option.

pub struct Choices<'a>(pub &'a [u8]);

impl<'a> Choices<'a> {
    /// Calls `step` up to `max` times, and stops early when the input runs out.
    pub fn steps(&mut self, max: usize, mut step: impl FnMut(&mut Self)) {
        for _ in 0..max {
            if self.0.is_empty() {
                return;
            }
            step(self);
        }
    }

    pub fn array<const N: usize>(&mut self) -> [u8; N] {
        std::array::from_fn(|_| self.byte())
    }

    pub fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    pub fn u16(&mut self) -> u16 {
        u16::from_be_bytes(self.array())
    }

    pub fn u32(&mut self) -> u32 {
        u32::from_be_bytes(self.array())
    }

    /// A number below `limit`, which is at most 65,536. A limit of zero gives zero.
    pub fn below(&mut self, limit: usize) -> usize {
        let number = if limit <= 256 { self.byte().into() } else { usize::from(self.u16()) };
        number % limit.max(1)
    }

    pub fn one_in(&mut self, cases: usize) -> bool {
        self.below(cases) == cases - 1
    }

    pub fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())]
    }

    /// Usually one of the `likely` values, and sometimes any byte.
    pub fn byte_like(&mut self, likely: &[u8]) -> u8 {
        if self.one_in(8) { self.byte() } else { self.pick(likely) }
    }

    /// A length within two of one of the `edges`, or else below 100.
    pub fn len_like(&mut self, edges: &[usize]) -> usize {
        if self.one_in(3) { (self.pick(edges) + self.below(5)).saturating_sub(2) } else { self.below(100) }
    }

    /// Up to `max` bytes, straight from the input.
    pub fn bytes(&mut self, max: usize) -> &'a [u8] {
        let len = self.below(max + 1).min(self.0.len());
        self.0.split_off(..len).unwrap_or_default()
    }

    /// `len` bytes generated from one byte of input: all zeros, all ones, or pseudo-random.
    pub fn filler(&mut self, len: usize) -> Vec<u8> {
        let seed = self.byte();
        let mut bytes = vec![seed; len];
        if !matches!(seed, 0 | 0xff) {
            fastrand::Rng::with_seed(seed.into()).fill(&mut bytes);
        }
        bytes
    }

    /// Flips, replaces or inserts bytes or truncates, up to three times, mostly near the start, where the headers are.
    pub fn damage(&mut self, bytes: &mut Vec<u8>) {
        for _ in 0..=self.below(3) {
            let reach = self.pick(&[24, 64, 128, bytes.len()]);
            let at = self.below(reach.min(bytes.len()));
            match (self.below(8), bytes.get_mut(at)) {
                (0..3, Some(byte)) => *byte ^= 1 << self.below(8),
                (3..6, Some(byte)) => *byte = self.byte_like(&[0, 1, 6, 8, 17, 44, 58, 0x4f, 0xff]),
                (6, _) => bytes.truncate(at),
                _ => drop(bytes.splice(at..at, self.bytes(16).iter().copied())),
            }
        }
    }
}
