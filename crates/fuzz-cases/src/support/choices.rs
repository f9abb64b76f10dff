//! A fuzzer's bytes as a series of decisions. Past their end, each is the first and plainest option.

pub struct Choices<'a>(pub &'a [u8]);

impl<'a> Choices<'a> {
    /// Counts up to `most`, while there are bytes left to decide another step.
    pub fn steps(&mut self, most: usize, mut step: impl FnMut(&mut Self)) {
        for _ in 0..most {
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

    /// `limit` is at most 65,536. Zero gives zero.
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

    /// One of the values that matter, or any.
    pub fn byte_like(&mut self, likely: &[u8]) -> u8 {
        if self.one_in(8) { self.byte() } else { self.pick(likely) }
    }

    /// Near one of the lengths that matter, or short.
    pub fn len_like(&mut self, edges: &[usize]) -> usize {
        if self.one_in(3) { (self.pick(edges) + self.below(5)).saturating_sub(2) } else { self.below(100) }
    }

    /// Up to `most` bytes as they are.
    pub fn bytes(&mut self, most: usize) -> &'a [u8] {
        let len = self.below(most + 1).min(self.0.len());
        self.0.split_off(..len).unwrap_or_default()
    }

    /// Many bytes for the price of one.
    pub fn filler(&mut self, len: usize) -> Vec<u8> {
        let seed = self.byte();
        let mut bytes = vec![seed; len];
        if !matches!(seed, 0 | 0xff) {
            fastrand::Rng::with_seed(seed.into()).fill(&mut bytes);
        }
        bytes
    }

    /// A few changes, mostly where headers are.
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
