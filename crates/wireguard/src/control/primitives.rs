//! The hash, MAC, key derivation and key agreement of the handshake, all from libraries.

use blake2::digest::consts::U16;
use blake2::digest::{Digest, KeyInit, Mac as _};
use blake2::{Blake2s256, Blake2sMac};
use hmac::SimpleHmac;
use x25519_dalek::StaticSecret;
use zeroize::Zeroizing;

use crate::message::Mac;

pub type Secret = Zeroizing<[u8; 32]>;

pub fn hash(first: &[u8], second: &[u8]) -> [u8; 32] {
    Blake2s256::new().chain_update(first).chain_update(second).finalize().into()
}

pub fn mac(key: &[u8], message: &[u8]) -> Mac {
    let mac = Blake2sMac::<U16>::new_from_slice(key).expect("keys have at most 32 bytes");
    mac.chain_update(message).finalize().into_bytes().into()
}

fn hmac(key: &[u8; 32], first: &[u8], second: &[u8]) -> Secret {
    let mac = SimpleHmac::<Blake2s256>::new_from_slice(key).expect("HMAC takes any key");
    Zeroizing::new(mac.chain_update(first).chain_update(second).finalize().into_bytes().into())
}

/// HKDF with `N` outputs.
pub fn kdf<const N: usize>(chaining_key: &[u8; 32], input: &[u8]) -> [Secret; N] {
    let extracted = hmac(chaining_key, input, &[]);
    let mut outputs: [Secret; N] = std::array::from_fn(|_| Secret::default());
    for at in 0..N {
        let previous: &[u8] = if at == 0 { &[] } else { outputs[at - 1].as_slice() };
        outputs[at] = hmac(&extracted, previous, &[at as u8 + 1]);
    }
    outputs
}

/// X25519. `None` for a public key of low order, which would make the result known to everyone.
pub fn agree(secret: &StaticSecret, public: &[u8; 32]) -> Option<Secret> {
    let shared = secret.diffie_hellman(&(*public).into());
    shared.was_contributory().then(|| Zeroizing::new(shared.to_bytes()))
}
