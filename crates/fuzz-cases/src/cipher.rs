//! Fuzzes every cipher kernel that this CPU supports against two libraries, on batches of mixed and of equal lengths.

use chacha20poly1305::{AeadInOut, ChaCha20Poly1305, KeyInit};
use lanegate_aead::{Cipher, Job, Kernel, Key, TAG_LEN};
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, Nonce, UnboundKey};

use crate::support::choices::Choices;

struct Message {
    key: usize,
    counter: u64,
    plaintext: Vec<u8>,
    sealed: Vec<u8>,
    /// The bit of `sealed` to flip before it is opened.
    forged_bit: Option<usize>,
}

pub fn run(bytes: &[u8]) {
    let choices = &mut Choices(bytes);
    let key_bytes: [[u8; 32]; 3] = std::array::from_fn(|_| choices.filler(32).try_into().unwrap());
    let keys = key_bytes.each_ref().map(Key::new);
    // The ciphers serve both batches, because each keeps its keystream buffer from one batch to the next.
    let mut ciphers: Vec<_> = Kernel::available().into_iter().map(Cipher::new).collect();
    choices.steps(2, |choices| {
        let batch = batch(&key_bytes, choices);
        ciphers.iter_mut().for_each(|cipher| check(cipher, &keys, &batch));
    });
}

fn batch(key_bytes: &[[u8; 32]], choices: &mut Choices) -> Vec<Message> {
    let mut batch = Vec::new();
    for _ in 0..=choices.below(8) {
        let (len, count) = match choices.below(16) {
            0..6 => (16 * choices.below(15), choices.pick(&[8, 16, 7, 9, 17, 33])),
            6..11 => (choices.len_like(&[448, 480, 512, 640, 1024, 1420]), 1 + choices.below(4)),
            11..15 => (choices.below(2100), 1),
            _ => (choices.below(65_536) >> choices.below(4), 1),
        };
        for _ in 0..count {
            let key = choices.below(key_bytes.len());
            let counter =
                choices.pick(&[0, u64::from(u32::MAX) - 9, u64::MAX - 255]) + u64::from(choices.byte());
            let mut plaintext = choices.filler(len);
            if choices.one_in(4) {
                // This plaintext encrypts to the filler, so the MAC can get all ones or all zeros, which test its
                // carries.
                plaintext = seal(&key_bytes[key], counter, &plaintext)[..len].to_vec();
            }
            let bit_from_end = choices.one_in(5).then(|| choices.below(len + TAG_LEN) * 8 + choices.below(8));
            let forged_bit = bit_from_end.map(|bit| (len + TAG_LEN) * 8 - 1 - bit);
            batch.push(Message {
                key,
                counter,
                sealed: seal(&key_bytes[key], counter, &plaintext),
                plaintext,
                forged_bit,
            });
        }
    }
    for _ in 0..choices.below(8) {
        let (at, other) = (choices.below(batch.len()), choices.below(batch.len()));
        batch.swap(at, other);
    }
    batch
}

fn seal(key: &[u8; 32], counter: u64, plaintext: &[u8]) -> Vec<u8> {
    let mut nonce = [0; 12];
    nonce[4..].copy_from_slice(&counter.to_le_bytes());
    let (mut by_ring, mut by_rustcrypto) = (plaintext.to_vec(), plaintext.to_vec());
    LessSafeKey::new(UnboundKey::new(&CHACHA20_POLY1305, key).unwrap())
        .seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::empty(), &mut by_ring)
        .unwrap();
    let tag = ChaCha20Poly1305::new(key.into()).encrypt_inout_detached(
        &nonce.into(),
        &[],
        by_rustcrypto.as_mut_slice().into(),
    );
    by_rustcrypto.extend(tag.unwrap());
    assert!(by_ring == by_rustcrypto, "the libraries disagree");
    by_ring
}

fn jobs<'a>(keys: &'a [Key], batch: &[Message], buffers: &'a mut [Vec<u8>]) -> Vec<Job<'a>> {
    batch
        .iter()
        .zip(buffers)
        .map(|(it, buffer)| Job::new(&keys[it.key], it.counter, buffer).unwrap())
        .collect()
}

fn check(cipher: &mut Cipher, keys: &[Key], batch: &[Message]) {
    // Each buffer is an allocation of its exact length, so that a sanitizer sees any access beyond it.
    let mut buffers: Vec<_> = batch.iter().map(|it| [&it.plaintext[..], &[0; TAG_LEN]].concat()).collect();
    cipher.seal(&mut jobs(keys, batch, &mut buffers));
    for (at, (message, buffer)) in batch.iter().zip(&mut buffers).enumerate() {
        assert!(*buffer == message.sealed, "message {at} is sealed wrongly");
        message.forged_bit.inspect(|bit| buffer[bit / 8] ^= 1 << (bit % 8));
    }

    let received = buffers.clone();
    let mut opened = jobs(keys, batch, &mut buffers);
    cipher.open(&mut opened);
    assert!(opened.iter().map(Job::is_authentic).eq(batch.iter().map(|it| it.forged_bit.is_none())));
    for (at, (message, buffer)) in batch.iter().zip(&buffers).enumerate() {
        let text = &buffer[..message.plaintext.len()];
        match message.forged_bit {
            None => assert!(text == message.plaintext, "message {at} is opened wrongly"),
            Some(_) => assert!(
                *buffer == received[at] || text.iter().all(|it| *it == 0),
                "forgery {at} is decrypted"
            ),
        }
    }
}
