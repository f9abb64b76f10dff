//! What the x86 kernels share: Poly1305 as assembly, to go between their vector instructions.
#![allow(unsafe_code)]

use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};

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

#[inline(always)]
pub(crate) fn prefetch(bytes: &[u8]) {
    for line in bytes.chunks(64) {
        // SAFETY: every x86-64 CPU has SSE, and a prefetch accesses no memory.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(line.as_ptr().cast()) }
    }
}

#[cfg(test)]
mod tests {
    use crate::avx2::Avx2;
    use crate::avx512::Avx512;
    use crate::lanes::{Block, DOUBLE_ROUNDS, Input, Lanes};
    use crate::poly1305::Poly1305;
    use crate::poly1305::tests::{by_definition, near_a_carry};

    fn check_carries<L: Lanes>(cpu: L) {
        let zero = cpu.splat(0);
        let input = Input { key: [zero; 8], block: zero, nonce: [zero; 2] };
        let mut random = fastrand::Rng::with_seed(8439);
        for _ in 0..10_000 {
            let (r, groups) = (near_a_carry(&mut random), random.usize(..=DOUBLE_ROUNDS));
            let chunks: Vec<_> = (0..L::GROUP * groups).map(|_| near_a_carry(&mut random)).collect();
            let mut mac = Poly1305::new(&r, &[0; 16]);
            cpu.pass(&input, &mut vec![Block::default(); L::LANES], &mut mac, &chunks);
            assert_eq!(mac.finish(), by_definition(&r, &chunks), "{r:?} {chunks:?}");
        }
    }

    #[test]
    fn the_interleaved_poly1305_carries_like_the_definition() {
        check_carries(Avx2::detect().expect("this test needs a CPU with AVX2"));
        Avx512::detect().into_iter().for_each(check_carries);
    }
}
