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
