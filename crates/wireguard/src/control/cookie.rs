//! mac1, mac2 and cookies: cheap proof that a sender knows our key and owns its address.

use std::time::Duration;

use chacha20poly1305::{AeadInOut, KeyInit, XChaCha20Poly1305};
use lanegate_packet::{Path, Time};
use subtle::ConstantTimeEq;
use zerocopy::FromZeros;

use super::Entropy;
use super::primitives::{Secret, hash, mac};
use crate::key::PublicKey;
use crate::message::{COOKIE_REPLY, CookieReply, Mac};

const SECRET_LIFE: Duration = Duration::from_secs(120);
/// Shorter than the secret's, to allow for the way here and back.
const COOKIE_LIFE: Duration = Duration::from_secs(115);

fn mac1_key(recipient: &PublicKey) -> [u8; 32] {
    hash(b"mac1----", &recipient.0)
}

fn cookie_cipher(issuer: &PublicKey) -> XChaCha20Poly1305 {
    XChaCha20Poly1305::new(&hash(b"cookie--", &issuer.0).into())
}

/// Whether the last 16 bytes are the MAC of all before them.
fn ends_with_mac(key: &[u8], message: &[u8]) -> bool {
    message.split_last_chunk::<16>().is_some_and(|(covered, given)| mac(key, covered).ct_eq(given).into())
}

/// Checks the MACs on messages to us, and issues cookies.
pub struct Doorkeeper {
    mac1_key: [u8; 32],
    cipher: XChaCha20Poly1305,
    secret: Secret,
    secret_expiry: Time,
}

impl Doorkeeper {
    pub fn new(us: &PublicKey) -> Self {
        Self {
            mac1_key: mac1_key(us),
            cipher: cookie_cipher(us),
            secret: Secret::default(),
            secret_expiry: Time(0),
        }
    }

    pub fn has_valid_mac1(&self, message: &[u8]) -> bool {
        ends_with_mac(&self.mac1_key, &message[..message.len() - size_of::<Mac>()])
    }

    /// The cookie that the sender lacks, if its mac2 is not valid.
    pub fn missing_cookie(
        &mut self,
        message: &[u8],
        from: &Path,
        now: Time,
        entropy: &mut Entropy,
    ) -> Option<Mac> {
        if now >= self.secret_expiry {
            entropy.fill(self.secret.as_mut_slice());
            self.secret_expiry = now + SECRET_LIFE;
        }
        let mut source = [0; 18];
        source[..16].copy_from_slice(&from.remote.bits().to_be_bytes());
        source[16..].copy_from_slice(&from.port.to_be_bytes());
        Some(mac(self.secret.as_slice(), &source)).filter(|cookie| !ends_with_mac(cookie, message))
    }

    pub fn reply(&self, cookie: Mac, sender: u32, mac1: &Mac, entropy: &mut Entropy) -> CookieReply {
        let mut reply = CookieReply {
            kind: COOKIE_REPLY.into(),
            receiver: sender.into(),
            cookie,
            ..FromZeros::new_zeroed()
        };
        entropy.fill(&mut reply.nonce);
        let tag =
            self.cipher.encrypt_inout_detached(&reply.nonce.into(), mac1, reply.cookie.as_mut_slice().into());
        reply.tag = tag.expect("the text is short").into();
        reply
    }
}

/// Puts the MACs on messages to one peer, and keeps its cookie.
#[derive(Default)]
pub struct CookieJar {
    last_mac1: Option<Mac>,
    cookie: Option<(Mac, Time)>,
}

impl CookieJar {
    pub fn sign(&mut self, message: &mut [u8], peer: &PublicKey, now: Time) {
        let (mac1_at, mac2_at) = (message.len() - 32, message.len() - 16);
        let mac1 = mac(&mac1_key(peer), &message[..mac1_at]);
        message[mac1_at..mac2_at].copy_from_slice(&mac1);
        self.last_mac1 = Some(mac1);
        if let Some((cookie, _)) = self.cookie.filter(|(_, received)| now < *received + COOKIE_LIFE) {
            let mac2 = mac(&cookie, &message[..mac2_at]);
            message[mac2_at..].copy_from_slice(&mac2);
        }
    }

    /// Accepts one reply to the last message signed.
    pub fn store(&mut self, reply: &CookieReply, peer: &PublicKey, now: Time) -> Option<()> {
        let (mut cookie, mac1) = (reply.cookie, self.last_mac1?);
        let buffer = cookie.as_mut_slice().into();
        cookie_cipher(peer)
            .decrypt_inout_detached(&reply.nonce.into(), &mac1, buffer, &reply.tag.into())
            .ok()?;
        *self = Self { last_mac1: None, cookie: Some((cookie, now)) };
        Some(())
    }
}
