//! The keys of the gateway under test and of its peers. Each follows from a name and a number, so none is a secret.

use std::sync::LazyLock;

use blake2::{Blake2s256, Digest};
use lanegate_wireguard::{PublicKey, SecretKey};

pub static GATEWAY: LazyLock<PublicKey> = LazyLock::new(|| public("gateway", 0));

pub fn secret(name: &str, number: u32) -> SecretKey {
    SecretKey::new(&Blake2s256::new().chain_update(name).chain_update(number.to_le_bytes()).finalize().into())
}

pub fn public(name: &str, number: u32) -> PublicKey {
    secret(name, number).public_key().expect("a hash is not all zeros")
}

pub fn gateway_secret() -> SecretKey {
    secret("gateway", 0)
}
