//! Compares every SIMD kernel that this CPU supports with `ring` and RustCrypto's `chacha20poly1305`.

use chacha20poly1305::{AeadInOut, ChaCha20Poly1305, KeyInit};
use fastrand::Rng;
use lanegate_aead::{Cipher, Job, Kernel, Key, TAG_LEN};
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, Nonce, UnboundKey};

const KEYS: usize = 5;

fn key_bytes(key: usize) -> [u8; 32] {
    let mut bytes = [0; 32];
    Rng::with_seed(key as u64).fill(&mut bytes);
    bytes
}

struct Packet {
    key: usize,
    counter: u64,
    plaintext: Vec<u8>,
    sealed: Vec<u8>,
}

impl Packet {
    fn new(key: usize, counter: u64, plaintext: Vec<u8>) -> Self {
        let mut nonce = [0; 12];
        nonce[4..].copy_from_slice(&counter.to_le_bytes());
        let mut sealed = plaintext.clone();
        LessSafeKey::new(UnboundKey::new(&CHACHA20_POLY1305, &key_bytes(key)).unwrap())
            .seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::empty(), &mut sealed)
            .unwrap();
        let mut by_rustcrypto = plaintext.clone();
        let tag = ChaCha20Poly1305::new(&key_bytes(key).into())
            .encrypt_inout_detached(&nonce.into(), &[], by_rustcrypto.as_mut_slice().into())
            .unwrap();
        by_rustcrypto.extend(tag);
        assert_eq!(sealed, by_rustcrypto);
        Self { key, counter, plaintext, sealed }
    }

    fn random(random: &mut Rng, key: usize, len: usize) -> Self {
        let mut plaintext = vec![0; len];
        random.fill(&mut plaintext);
        Self::new(key, random.u64(..), plaintext)
    }
}

fn jobs<'a>(keys: &'a [Key], packets: &[Packet], messages: &'a mut [Vec<u8>]) -> Vec<Job<'a>> {
    let job =
        |(packet, message): (&Packet, &'a mut Vec<u8>)| Job::new(&keys[packet.key], packet.counter, message);
    packets.iter().zip(messages).map(job).map(Option::unwrap).collect()
}

/// Seals the batch, flips the given bit of each given packet, and opens it all.
fn check_with_forgery(packets: &[Packet], forgeries: impl IntoIterator<Item = (usize, usize)>) {
    let forgeries = Vec::from_iter(forgeries);
    let keys: Vec<_> = (0..KEYS).map(|key| Key::new(&key_bytes(key))).collect();
    for kernel in Kernel::available() {
        let mut cipher = Cipher::new(kernel);
        let name = kernel.name();
        let mut messages: Vec<_> =
            packets.iter().map(|it| [&it.plaintext[..], &[0; TAG_LEN]].concat()).collect();
        cipher.seal(&mut jobs(&keys, packets, &mut messages));
        for (at, (packet, message)) in packets.iter().zip(&messages).enumerate() {
            assert!(
                packet.sealed == *message,
                "{name} sealed packet {at} of {} bytes",
                packet.plaintext.len()
            );
        }

        for &(at, bit) in &forgeries {
            messages[at][bit / 8] ^= 1 << (bit % 8);
        }
        let sealed = messages.clone();
        let mut batch = jobs(&keys, packets, &mut messages);
        cipher.open(&mut batch);
        let verdicts: Vec<_> = batch.iter().map(Job::is_authentic).collect();
        for (at, (packet, message)) in packets.iter().zip(&messages).enumerate() {
            let genuine = forgeries.iter().all(|(forged, _)| *forged != at);
            assert_eq!(verdicts[at], genuine, "{name} judged packet {at}");
            assert!(!genuine || message.starts_with(&packet.plaintext), "{name} opened packet {at}");
        }
        // Our kernels leave a forgery unchanged, but `ring` zeroes it.
        let keeps_forgeries = name != "library";
        assert!(
            !keeps_forgeries || forgeries.iter().all(|&(at, _)| messages[at] == sealed[at]),
            "{name} touched a forgery"
        );
    }
}

fn check(packets: &[Packet]) {
    check_with_forgery(packets, None);
}

#[test]
#[cfg(target_arch = "x86_64")]
fn the_vector_kernel_is_among_those_tested() {
    assert!(Kernel::available().iter().any(|kernel| kernel.name() == "avx2"), "these tests need AVX2");
}

#[test]
#[cfg(target_arch = "aarch64")]
fn the_vector_kernel_is_among_those_tested() {
    assert!(Kernel::available().iter().any(|kernel| kernel.name() == "neon"), "these tests need NEON");
}

#[test]
fn every_length_alone_and_in_a_batch() {
    let mut random = Rng::with_seed(1);
    for len in 0..=2048 {
        let packets: Vec<_> = (0..9).map(|at| Packet::random(&mut random, at / 4, len)).collect();
        check(&packets[..1]);
        check(&packets);
    }
}

#[test]
fn short_packets_of_one_length_fill_whole_vectors() {
    let mut random = Rng::with_seed(6);
    for len in 0..=224 {
        for size in [8, 16, 17, 40, 64] {
            let packets: Vec<_> = (0..size).map(|at| Packet::random(&mut random, at % KEYS, len)).collect();
            check(&packets);
            check_with_forgery(&packets, Some((random.usize(..size), random.usize(..8 * (len + TAG_LEN)))));
        }
    }
}

#[test]
fn every_length_in_every_lane() {
    let mut random = Rng::with_seed(7);
    for len in 0..=2048 {
        // Lengths that differ a little share most blocks, but end in different ones.
        let spread = [0, 3, 40, 200][len % 4];
        let lens: Vec<_> = (0..11 + len % 7).map(|_| len + random.usize(..=spread)).collect();
        let packets: Vec<_> =
            (0..).zip(&lens).map(|(at, len)| Packet::random(&mut random, at % KEYS, *len)).collect();
        let forged = random.usize(..lens.len());
        check_with_forgery(&packets, Some((forged, random.usize(..8 * (lens[forged] + TAG_LEN)))));
    }
}

#[test]
fn nothing_is_written_outside_a_message() {
    let (mut random, key) = (Rng::with_seed(8), Key::new(&[1; 32]));
    for kernel in Kernel::available() {
        for longest in [0, 15, 48, 63, 64, 130, 700] {
            let lens: Vec<_> = (0..45).map(|_| TAG_LEN + longest - random.usize(..=longest / 2)).collect();
            let mut buffers: Vec<_> = lens.iter().map(|len| vec![0xaa; 64 + len + 128]).collect();
            // The check comes after each step, because opening would undo what sealing has XORed past the end.
            for is_opening in [false, true] {
                let messages = buffers.iter_mut().zip(&lens).map(|(buffer, len)| &mut buffer[64..64 + len]);
                let mut jobs: Vec<_> = messages.map(|message| Job::new(&key, 0, message).unwrap()).collect();
                let mut cipher = Cipher::new(kernel);
                if is_opening {
                    cipher.open(&mut jobs)
                } else {
                    cipher.seal(&mut jobs)
                }
                assert!(jobs.iter().all(|job| job.is_authentic() == is_opening));
                for (buffer, len) in buffers.iter().zip(&lens) {
                    let mut around = buffer[..64].iter().chain(&buffer[64 + len..]);
                    assert!(around.all(|byte| *byte == 0xaa), "{} with {len} bytes", kernel.name());
                }
            }
        }
    }
}

#[test]
fn far_larger_packets_between_small_ones() {
    let mut random = Rng::with_seed(2);
    for len in [4031, 4032, 4033, 8191, 9000, 16_384, 34_736, 65_535, 1 << 20] {
        let lens = [len / 2, 0, 48, len, len, 1, len - 1, 1420, 2032, 2033, len - 64];
        check(&lens.map(|len| Packet::random(&mut random, len % KEYS, len)));
        if len < 1 << 20 {
            let alike: Vec<_> =
                (0..16).map(|at| Packet::random(&mut random, at % KEYS, len - 30 * at)).collect();
            check_with_forgery(&alike, [(0, 8 * len - 1), (13, 0)]);
        }
    }
}

#[test]
fn every_batch_size_with_mixed_keys_and_lengths() {
    let mut random = Rng::with_seed(3);
    for size in 0..=256 {
        for longest in [16, 130, 700, 2048] {
            let keys = random.usize(1..=KEYS);
            let packets: Vec<_> = (0..size)
                .map(|_| {
                    let (key, len) = (random.usize(..keys), random.usize(..=longest));
                    Packet::random(&mut random, key, len)
                })
                .collect();
            check(&packets);
        }
    }
}

#[test]
fn counters_cross_word_boundaries() {
    for first in [0, (1 << 32) - 9, (1 << 63) - 9, u64::MAX - 18] {
        check(&(0..=18).map(|at| Packet::new(0, first + at, vec![7; 48])).collect::<Vec<_>>());
    }
}

#[test]
fn a_forgery_in_any_lane_fails_alone() {
    let mut random = Rng::with_seed(4);
    for len in [16, 48, 100, 1424] {
        let packets: Vec<_> = (0..33).map(|at| Packet::random(&mut random, at % 2, len)).collect();
        for at in 0..packets.len() {
            check_with_forgery(&packets, Some((at, 8 * len + random.usize(..128))));
            check_with_forgery(&packets, Some((at, random.usize(..8 * len))));
        }
    }
}

#[test]
fn any_number_of_forgeries_in_a_batch_stay_encrypted() {
    let mut random = Rng::with_seed(9);
    for round in 0..400 {
        let (size, longest) = (random.usize(1..50), [48, 200, 1424][round % 3]);
        let lens: Vec<_> = (0..size).map(|_| longest - random.usize(..=longest * (round % 2))).collect();
        let packets: Vec<_> = lens.iter().map(|len| Packet::random(&mut random, len % KEYS, *len)).collect();
        let forged = (0..size).filter(|_| random.usize(..4) <= round % 4);
        check_with_forgery(&packets, forged.map(|at| (at, 8 * lens[at])));
    }
}

#[test]
fn every_bit_of_a_message_is_authenticated() {
    // One packet alone and sixteen side by side take different ways.
    let packets: Vec<_> = (0..16).map(|seed| Packet::random(&mut Rng::with_seed(seed), 0, 509)).collect();
    for bit in 0..8 * packets[0].sealed.len() {
        check_with_forgery(&packets[..1], Some((0, bit)));
        check_with_forgery(&packets, Some((bit % 16, bit)));
    }
}

#[test]
fn ciphertexts_that_maximise_poly1305_carries() {
    let packets: Vec<_> = (0..1248)
        .map(|counter| {
            // Encryption is an XOR, so the ciphertext of `wanted` is the plaintext that encrypts to `wanted`.
            let wanted = vec![
                [0xff, 0x00, 0xfe][counter % 3];
                16 * if counter < 624 { counter / 48 } else { counter % 97 }
            ];
            let mut plaintext = Packet::new(0, counter as u64, wanted.clone()).sealed;
            plaintext.truncate(wanted.len());
            let packet = Packet::new(0, counter as u64, plaintext);
            assert!(packet.sealed.starts_with(&wanted));
            packet
        })
        .collect();
    check(&packets);
}

#[test]
fn a_message_too_short_for_a_tag_is_refused() {
    assert!(Job::new(&Key::new(&[0; 32]), 0, &mut [0; TAG_LEN - 1]).is_none());
}

#[test]
fn the_log_says_which_kernels_were_tested() {
    let names: Vec<_> = Kernel::available().iter().map(|kernel| kernel.name()).collect();
    let lacks_avx512 = cfg!(target_arch = "x86_64") && !names.contains(&"avx512");
    let gap = if lacks_avx512 { "; NOT TESTED on this CPU: avx512" } else { "" };
    // Written straight to stderr, because the test harness hides what a passing test prints.
    std::io::Write::write_all(&mut std::io::stderr(), format!("kernels tested: {names:?}{gap}\n").as_bytes())
        .unwrap();
    assert_eq!(names.last(), Some(&"library"));
}
