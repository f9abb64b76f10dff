use super::vectors::transpose_words;
use super::{Avx512, LANES, mac};
use crate::poly1305::Chunk;
use crate::poly1305::tests::{carry_edge_case, reference_mac};

/// Compares the tags under chosen one-time keys, which no ChaCha20 key is known to give, with the definition.
fn check(cpu: Avx512, r: &[Chunk], pad: &[Chunk], texts: &mut [Vec<Chunk>; LANES]) {
    let rows = |chunks: &[Chunk]| {
        transpose_words([0, 1, 2, 3].map(|at| cpu.join([0, 4, 8, 12].map(|lane| &chunks[at + lane]))))
    };
    let key = [rows(r), rows(pad), rows(r), rows(r)].concat().try_into().ok().unwrap();
    let tags = mac::tags(cpu, &key, &texts.each_mut().map(|text| text.as_flattened_mut()));
    for (lane, text) in texts.iter().enumerate() {
        let input = [&text[..], &[((16 * text.len() as u128) << 64).to_le_bytes()]].concat();
        let expected = reference_mac(&r[lane], &input).wrapping_add(u128::from_le_bytes(pad[lane]));
        let tag = u128::from_le_bytes(tags[lane % 4].chunks()[lane / 4]);
        assert_eq!(tag, expected, "r {:?}, {text:?}", r[lane]);
    }
}

/// `against_libraries.rs` says in the log whether this CPU has left these tests out.
fn with_cpu(test: impl FnOnce(Avx512)) {
    if let Some(cpu) = Avx512::detect() {
        test(cpu);
    }
}

#[test]
fn poly1305_matches_the_definition_at_carries() {
    with_cpu(|cpu| {
        let mut random = fastrand::Rng::with_seed(52);
        // Values next to the boundaries of 64-bit and of 52-bit limbs.
        let edge = |random: &mut fastrand::Rng| match random.u8(..3) {
            0 => (1u128 << [52, 104, 127][random.usize(..3)]).wrapping_sub(random.u128(..8)).to_le_bytes(),
            _ => carry_edge_case(random),
        };
        for case in 0..1500 {
            let mut lens = [0; LANES].map(|_| random.usize(..=[3, 16, 40][case % 3]));
            lens.sort_by_key(|len| std::cmp::Reverse(*len));
            let mut chunks = |count: usize| (0..count).map(|_| edge(&mut random)).collect::<Vec<_>>();
            check(cpu, &chunks(LANES), &chunks(LANES), &mut lens.map(&mut chunks));
        }
    });
}

#[test]
fn the_largest_key_and_text_overflow_nothing() {
    with_cpu(|cpu| {
        for longest in [15, 16, 17, 4096] {
            let mut texts = std::array::from_fn(|lane| vec![[0xff; 16]; longest - lane]);
            check(cpu, &[[0xff; 16]; LANES], &[[0xff; 16]; LANES], &mut texts);
        }
    });
}

#[test]
fn sums_around_the_prime_are_reduced() {
    with_cpu(|cpu| {
        // With r = 1 the sum is that of the chunks. Their bits 128 and the length's make 2^128 less than a multiple
        // of 2^130, which is congruent to 5.
        for (chunks, wraps) in [(2u128, 0), (22, 5)] {
            for first in [0, 16] {
                let mut texts = std::array::from_fn(|lane| {
                    let mut text = vec![[0; 16]; chunks as usize];
                    text[0] = (u128::MAX - 15 - 5 * wraps - ((16 * chunks) << 64)).to_le_bytes();
                    text[1] = (first + lane as u128).to_le_bytes();
                    text
                });
                check(cpu, &[1u128.to_le_bytes(); LANES], &[[0; 16]; LANES], &mut texts);
            }
        }
    });
}
