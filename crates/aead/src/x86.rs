//! What the x86 SIMD kernels share, and Poly1305 in assembly, for AVX2 to interleave with its vector instructions.
#![allow(unsafe_code)]

use std::arch::asm;
use std::arch::x86_64::__m128i;

use crate::poly1305::Chunk;

/// The first half of `Poly1305::absorb`: folds `top` and adds the chunk.
#[rustfmt::skip]
macro_rules! add_chunk {
    ($offset:literal) => { concat!("
        mov {t0}, {top}
        mov {t1}, {top}
        and {top}, 3
        and {t0}, -4
        shr {t1}, 2
        add {t0}, {t1}
        add {h0}, [{text} + ", $offset, "]
        adc {h1}, [{text} + ", $offset, " + 8]
        adc {top}, 1
        add {h0}, {t0}
        adc {h1}, 0
        adc {top}, 0
    ")};
}

/// The second half of `Poly1305::absorb`.
#[rustfmt::skip]
macro_rules! multiply {
    () => { "
        mov rdx, {h0}
        mulx {t0}, {h0}, [{spill} + {r0}]
        mulx {t2}, {t1}, [{spill} + {r1}]
        mov rdx, {h1}
        mulx {t3}, {h1}, [{spill} + {wrapped_r1}]
        add {h0}, {h1}
        adc {t0}, {t3}
        mulx {t3}, {h1}, [{spill} + {r0}]
        add {h1}, {t1}
        adc {t2}, {t3}
        mov {t1}, {top}
        imul {t1}, [{spill} + {wrapped_r1}]
        imul {top}, [{spill} + {r0}]
        add {t0}, {t1}
        add {h1}, {t0}
        adc {top}, {t2}
    "};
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

#[inline(always)]
pub(crate) fn to_vector(chunk: Chunk) -> __m128i {
    // SAFETY: both types are 16 bytes with no invalid values.
    unsafe { std::mem::transmute(chunk) }
}

#[inline(always)]
pub(crate) fn to_chunk(vector: __m128i) -> Chunk {
    // SAFETY: both types are 16 bytes with no invalid values.
    unsafe { std::mem::transmute(vector) }
}

/// Starts to fetch, for writing, the cache line with the byte at `offset`.
#[inline(always)]
pub(crate) fn prefetch_line(bytes: &[u8], offset: usize) {
    let byte = bytes.as_ptr().wrapping_add(offset);
    // SAFETY: the instruction accesses no memory and never faults. An x86-64 without it ignores it.
    unsafe { asm!("prefetchw [{}]", in(reg) byte, options(nostack, readonly, preserves_flags)) }
}

#[inline(always)]
pub(crate) fn prefetch(bytes: &[u8]) {
    bytes.chunks(64).for_each(|line| prefetch_line(line, 0));
}

#[cfg(test)]
mod tests {
    use crate::avx2::Avx2;
    use crate::poly1305::Poly1305;
    use crate::poly1305::tests::{carry_edge_case, reference_mac};
    use crate::poly1305_lanes::Macs;
    use crate::vector::{DOUBLE_ROUNDS, Input, Lanes};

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
        check_carries_in_lanes(Avx2::detect().expect("this test needs a CPU with AVX2"));
    }

    #[test]
    fn the_interleaved_poly1305_matches_the_definition_at_carries() {
        check_carries(Avx2::detect().expect("this test needs a CPU with AVX2"));
    }
}
