//! Public, private and preshared keys, and their base64 form.

use std::fmt;
use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;
use zeroize::Zeroizing;

/// Why a text is not a key. The message never quotes the text, which may be a secret.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum KeyError {
    #[error("it has {0} characters, and a key has 44, the last being `=`")]
    Length(usize),
    #[error("it is not base64 for 32 bytes")]
    Encoding,
}

fn decode(text: &str) -> Result<Zeroizing<[u8; 32]>, KeyError> {
    if text.chars().count() != 44 {
        return Err(KeyError::Length(text.chars().count()));
    }
    let mut bytes = Zeroizing::new([0; 32]);
    match STANDARD.decode_slice(text, bytes.as_mut_slice()) {
        Ok(32) => Ok(bytes),
        _ => Err(KeyError::Encoding),
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PublicKey(pub [u8; 32]);

impl FromStr for PublicKey {
    type Err = KeyError;

    fn from_str(text: &str) -> Result<Self, KeyError> {
        decode(text).map(|bytes| Self(*bytes))
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&STANDARD.encode(self.0))
    }
}

impl fmt::Debug for PublicKey {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, out)
    }
}

/// A private or preshared key. All zeros, the default, means none. It is boxed so that moving it leaves no copy.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SecretKey(Option<Box<Zeroizing<[u8; 32]>>>);

impl SecretKey {
    pub fn new(bytes: &[u8; 32]) -> Self {
        Self(Some(Box::new(Zeroizing::new(*bytes))))
    }

    pub fn is_set(&self) -> bool {
        *self != Self::default()
    }

    pub fn expose(&self) -> &[u8; 32] {
        self.0.as_deref().map_or(&[0; 32], |bytes| bytes)
    }

    pub fn expose_base64(&self) -> Zeroizing<String> {
        Zeroizing::new(STANDARD.encode(self.expose()))
    }

    /// Clamps a private key for X25519. An unset key stays unset: clamped zeros would be a key that everyone knows.
    pub fn clamped(mut self) -> Self {
        if self.is_set()
            && let Some(bytes) = &mut self.0
        {
            bytes[0] &= 248;
            bytes[31] = bytes[31] & 127 | 64;
        }
        self
    }

    pub fn public_key(&self) -> Option<PublicKey> {
        let public = || x25519_dalek::PublicKey::from(&x25519_dalek::StaticSecret::from(*self.expose()));
        self.is_set().then(|| PublicKey(public().to_bytes()))
    }
}

impl PartialEq for SecretKey {
    fn eq(&self, other: &Self) -> bool {
        self.expose().ct_eq(other.expose()).into()
    }
}

impl FromStr for SecretKey {
    type Err = KeyError;

    fn from_str(text: &str) -> Result<Self, KeyError> {
        decode(text).map(|bytes| Self::new(&bytes))
    }
}

impl fmt::Debug for SecretKey {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("(hidden)")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_canonical_base64_is_a_key() {
        let text = PublicKey([0xfb; 32]).to_string();
        assert_eq!(text.parse(), Ok(PublicKey([0xfb; 32])));
        assert_eq!(text[1..].parse::<PublicKey>(), Err(KeyError::Length(43)));
        for wrong in
            [text.replace("s=", "t="), text.replace('=', "A"), text.replace('+', "-"), "é".repeat(44)]
        {
            assert_eq!(wrong.parse::<PublicKey>(), Err(KeyError::Encoding), "{wrong}");
        }
    }

    #[test]
    fn zeros_never_become_a_key() {
        assert!(SecretKey::default().clamped().public_key().is_none());
        let clamped = SecretKey::new(&[0xff; 32]).clamped();
        assert_eq!((clamped.expose()[0], clamped.expose()[31]), (0xf8, 0x7f));
    }
}
