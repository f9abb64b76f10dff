//! mac1, mac2 and cookies: cheap proof that a sender knows our public key and owns its address (paper, section 5.3).

use std::time::Duration;

use chacha20::{R20, hchacha};
use chacha20poly1305::{AeadInOut, KeyInit, XChaCha20Poly1305};
use lanegate_handover::Moment;
use lanegate_packet::{Path, Time};
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, Nonce, UnboundKey};
use subtle::ConstantTimeEq;

use super::Entropy;
use super::primitives::{Secret, hash, mac};
use crate::key::PublicKey;
use crate::message::{COOKIE_REPLY, CookieReply, Mac};

const SECRET_LIFE: Duration = Duration::from_secs(120);
/// Shorter than the issuer's secret lives, to allow for the round trip.
const COOKIE_LIFE: Duration = Duration::from_secs(115);
/// How many nonces are drawn at once. A call to the random source for each would be much of a cookie reply's cost.
const NONCE_BATCH: usize = 128;

fn mac1_key(recipient: &PublicKey) -> [u8; 32] {
    hash(b"mac1----", &recipient.0)
}

fn cookie_key(issuer: &PublicKey) -> [u8; 32] {
    hash(b"cookie--", &issuer.0)
}

/// XChaCha20-Poly1305, built on `ring`. A flood needs this for every message, and the `chacha20poly1305` crate, which
/// decrypts cookies, takes several times as long for so short a text.
fn seal(key: &[u8; 32], nonce: &[u8; 24], mac1: &Mac, cookie: &mut Mac) -> [u8; 16] {
    let for_key = nonce.first_chunk::<16>().expect("the nonce has 24 bytes");
    let mut rest = [0; 12];
    rest[4..].copy_from_slice(&nonce[16..]);
    let key = UnboundKey::new(&CHACHA20_POLY1305, &hchacha::<R20>(key.into(), for_key.into()));
    let key = LessSafeKey::new(key.expect("the key has 32 bytes"));
    let tag = key.seal_in_place_separate_tag(Nonce::assume_unique_for_key(rest), Aad::from(mac1), cookie);
    tag.expect("the text is short").as_ref().try_into().expect("a tag has 16 bytes")
}

/// Whether the last 16 bytes are the MAC of all before them.
fn ends_with_mac(key: &[u8], message: &[u8]) -> bool {
    message.split_last_chunk::<16>().is_some_and(|(covered, given)| mac(key, covered).ct_eq(given).into())
}

/// Checks the MACs on messages to us, and issues cookies.
pub struct CookieChecker {
    mac1_key: [u8; 32],
    cookie_key: [u8; 32],
    nonces: Vec<[u8; 24]>,
    secret: Secret,
    secret_expiry: Time,
}

impl CookieChecker {
    pub fn new(us: &PublicKey) -> Self {
        Self {
            mac1_key: mac1_key(us),
            cookie_key: cookie_key(us),
            nonces: Vec::new(),
            secret: Secret::default(),
            secret_expiry: Time(0),
        }
    }

    pub fn export(&self) -> (Secret, Moment) {
        (self.secret.clone(), self.secret_expiry.into())
    }

    pub fn import(&mut self, (secret, expiry): &(Secret, Moment)) {
        (self.secret, self.secret_expiry) = (secret.clone(), (*expiry).into());
    }

    pub fn has_valid_mac1(&self, message: &[u8]) -> bool {
        ends_with_mac(&self.mac1_key, &message[..message.len() - size_of::<Mac>()])
    }

    /// If the message's mac2 is not valid, returns the cookie that the sender should have used.
    pub fn check_mac2(&mut self, bytes: &[u8], from: &Path, now: Time, entropy: &mut Entropy) -> Option<Mac> {
        if now >= self.secret_expiry {
            entropy.fill(self.secret.as_mut_slice());
            self.secret_expiry = now + SECRET_LIFE;
        }
        let mut source = [0; 18];
        source[..16].copy_from_slice(&from.remote.bits().to_be_bytes());
        source[16..].copy_from_slice(&from.port.to_be_bytes());
        Some(mac(self.secret.as_slice(), &source)).filter(|cookie| !ends_with_mac(cookie, bytes))
    }

    pub fn reply(&mut self, mut cookie: Mac, sender: u32, mac1: &Mac, entropy: &mut Entropy) -> CookieReply {
        if self.nonces.is_empty() {
            self.nonces.resize(NONCE_BATCH, [0; _]);
            entropy.fill(self.nonces.as_flattened_mut());
        }
        let nonce = self.nonces.pop().expect("nonces were just drawn");
        let tag = seal(&self.cookie_key, &nonce, mac1, &mut cookie);
        CookieReply { kind: COOKIE_REPLY.into(), receiver: sender.into(), nonce, cookie, tag }
    }
}

/// Writes mac1 and mac2 on handshake messages to one peer, and keeps the cookie that this peer has issued.
#[derive(Default)]
pub struct PeerCookie {
    pub last_mac1: Option<Mac>,
    /// With the time at which it came.
    pub cookie: Option<(Mac, Time)>,
}

impl PeerCookie {
    pub fn write_macs(&mut self, message: &mut [u8], peer: &PublicKey, now: Time) {
        let (mac1_at, mac2_at) = (message.len() - 32, message.len() - 16);
        let mac1 = mac(&mac1_key(peer), &message[..mac1_at]);
        message[mac1_at..mac2_at].copy_from_slice(&mac1);
        self.last_mac1 = Some(mac1);
        if let Some((cookie, _)) = self.cookie.filter(|(_, received)| now < *received + COOKIE_LIFE) {
            let mac2 = mac(&cookie, &message[..mac2_at]);
            message[mac2_at..].copy_from_slice(&mac2);
        }
    }

    /// Stores the cookie. Only one reply is accepted, and only to the last message sent.
    pub fn store(&mut self, reply: &CookieReply, peer: &PublicKey, now: Time) -> Option<()> {
        let mac1 = self.last_mac1?;
        let mut cookie = reply.cookie;
        let buffer = cookie.as_mut_slice().into();
        XChaCha20Poly1305::new(&cookie_key(peer).into())
            .decrypt_inout_detached(&reply.nonce.into(), &mac1, buffer, &reply.tag.into())
            .ok()?;
        *self = Self { last_mac1: None, cookie: Some((cookie, now)) };
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn each_reply_has_a_nonce_of_its_own_and_opens_with_the_other_library() {
        let us = PublicKey([7; 32]);
        let mac1 = [9; 16];
        let mut checker = CookieChecker::new(&us);
        let mut entropy = Entropy::new(fastrand::fill);
        let mut nonces = HashSet::new();
        for number in 0..3 * NONCE_BATCH as u128 {
            let reply = checker.reply(number.to_le_bytes(), 1, &mac1, &mut entropy);
            let mut stored = PeerCookie { last_mac1: Some(mac1), cookie: None };
            stored.store(&reply, &us, Time(0));
            assert_eq!(stored.cookie, Some((number.to_le_bytes(), Time(0))));
            assert!(nonces.insert(reply.nonce));
        }
    }
}
