//! The fallback for CPUs without a SIMD kernel of ours: `ring`, called once for each packet.

use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, Nonce, Tag, UnboundKey};

use crate::Job;

fn key_and_nonce(job: &Job) -> (LessSafeKey, Nonce) {
    let key = UnboundKey::new(&CHACHA20_POLY1305, job.key.bytes()).expect("the key has 32 bytes");
    let mut nonce = [0; 12];
    nonce[4..].copy_from_slice(&job.counter.to_le_bytes());
    (LessSafeKey::new(key), Nonce::assume_unique_for_key(nonce))
}

pub(crate) fn seal(job: &mut Job) {
    let (key, nonce) = key_and_nonce(job);
    let tag = key.seal_in_place_separate_tag(nonce, Aad::empty(), job.text);
    job.tag.copy_from_slice(tag.expect("a packet is shorter than 256 GiB").as_ref());
}

pub(crate) fn open(job: &mut Job) {
    let (key, nonce) = key_and_nonce(job);
    let tag = Tag::from(*job.tag);
    job.authentic = key.open_in_place_separate_tag(nonce, Aad::empty(), tag, job.text, 0..).is_ok();
}
