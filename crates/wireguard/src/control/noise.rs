//! The Noise IKpsk2 handshake. Each step works on a copy, so a forged message changes nothing.

use std::sync::LazyLock;

use chacha20poly1305::{AeadInOut, ChaCha20Poly1305, KeyInit, Nonce, Tag};
use lanegate_aead::{Key, TAG_LEN};
use lanegate_handover::wireguard as record;
use x25519_dalek::StaticSecret;
use zerocopy::FromZeros;

use super::primitives::{Secret, agree, hash, kdf};
use super::timestamp::Timestamp;
use crate::key::{PublicKey, SecretKey};
use crate::message::{INITIATION, Initiation, RESPONSE, Response};
use crate::session::SessionKeys;

/// Our static key pair.
pub struct Identity {
    secret: StaticSecret,
    pub public: PublicKey,
}

impl Identity {
    pub fn new(private: &SecretKey) -> Option<Self> {
        Some(Self { public: private.public_key()?, secret: StaticSecret::from(*private.expose()) })
    }

    pub fn agree(&self, peer: &PublicKey) -> Option<Secret> {
        agree(&self.secret, &peer.0)
    }
}

/// Noise's symmetric state: the paper's chaining key C and hash H.
#[derive(Clone)]
struct SymmetricState {
    chaining_key: Secret,
    hash: [u8; 32],
}

impl SymmetricState {
    fn new(responder: &PublicKey) -> Self {
        static START: LazyLock<SymmetricState> = LazyLock::new(|| {
            let chaining_key = hash(b"Noise_IKpsk2_25519_ChaChaPoly_BLAKE2s", &[]);
            SymmetricState {
                chaining_key: chaining_key.into(),
                hash: hash(&chaining_key, b"WireGuard v1 zx2c4 Jason@zx2c4.com"),
            }
        });
        let mut state = START.clone();
        state.mix_hash(&responder.0);
        state
    }

    fn mix_hash(&mut self, bytes: &[u8]) {
        self.hash = hash(&self.hash, bytes);
    }

    fn mix_chaining_key(&mut self, input: &[u8; 32]) {
        [self.chaining_key] = kdf(&self.chaining_key, input);
    }

    fn mix_ephemeral(&mut self, public: &[u8; 32]) {
        self.mix_chaining_key(public);
        self.mix_hash(public);
    }

    fn mix_key(&mut self, shared: &[u8; 32]) -> ChaCha20Poly1305 {
        let [chaining_key, key] = kdf(&self.chaining_key, shared);
        self.chaining_key = chaining_key;
        ChaCha20Poly1305::new((&*key).into())
    }

    fn mix_preshared(&mut self, preshared: &SecretKey) -> ChaCha20Poly1305 {
        let [chaining_key, mixed, key] = kdf(&self.chaining_key, preshared.expose());
        self.chaining_key = chaining_key;
        self.mix_hash(mixed.as_slice());
        ChaCha20Poly1305::new((&*key).into())
    }

    /// Consumes the cipher: the nonce is always zero, so its key must not be used again.
    fn seal(&mut self, cipher: ChaCha20Poly1305, plaintext: &[u8], sealed: &mut [u8]) {
        let (text, tag) = sealed.split_at_mut(plaintext.len());
        text.copy_from_slice(plaintext);
        let computed = cipher.encrypt_inout_detached(&Nonce::default(), &self.hash, text.into());
        tag.copy_from_slice(&computed.expect("the text is short"));
        self.mix_hash(sealed);
    }

    fn open<const N: usize>(&mut self, cipher: ChaCha20Poly1305, sealed: &[u8]) -> Option<[u8; N]> {
        let (text, tag) = sealed.split_last_chunk::<TAG_LEN>()?;
        let mut plaintext: [u8; N] = text.try_into().ok()?;
        let buffer = plaintext.as_mut_slice().into();
        cipher.decrypt_inout_detached(&Nonce::default(), &self.hash, buffer, &Tag::from(*tag)).ok()?;
        self.mix_hash(sealed);
        Some(plaintext)
    }

    /// Derives the session's keys: the initiator's sending key, then the responder's.
    fn split(self) -> [Key; 2] {
        kdf::<2>(&self.chaining_key, &[]).each_ref().map(|key| Key::new(key))
    }
}

/// A handshake in which we have sent the initiation, and await the response.
pub struct Pending {
    pub index: u32,
    ephemeral: StaticSecret,
    state: SymmetricState,
}

impl Pending {
    /// The caller must still write the message's mac1 and mac2.
    pub fn initiate(
        us: &Identity,
        peer: &PublicKey,
        static_secret: &Secret,
        ephemeral: StaticSecret,
        timestamp: Timestamp,
        index: u32,
    ) -> Option<(Self, Initiation)> {
        let mut message = Initiation::new_zeroed();
        message.kind = INITIATION.into();
        message.sender = index.into();
        message.ephemeral = x25519_dalek::PublicKey::from(&ephemeral).to_bytes();
        let mut state = SymmetricState::new(peer);
        state.mix_ephemeral(&message.ephemeral);
        let cipher = state.mix_key(&*agree(&ephemeral, &peer.0)?);
        state.seal(cipher, &us.public.0, &mut message.sealed_static);
        let cipher = state.mix_key(static_secret);
        state.seal(cipher, &timestamp.0, &mut message.sealed_timestamp);
        Some((Self { index, ephemeral, state }, message))
    }

    pub fn complete(&self, us: &Identity, preshared: &SecretKey, response: &Response) -> Option<SessionKeys> {
        let mut state = self.state.clone();
        state.mix_ephemeral(&response.ephemeral);
        state.mix_chaining_key(&*agree(&self.ephemeral, &response.ephemeral)?);
        state.mix_chaining_key(&*agree(&us.secret, &response.ephemeral)?);
        let cipher = state.mix_preshared(preshared);
        state.open::<0>(cipher, &response.sealed_nothing)?;
        let [send, receive] = state.split();
        Some(SessionKeys { send, receive })
    }

    pub fn export(&self) -> record::Initiation {
        let SymmetricState { chaining_key, hash } = self.state.clone();
        record::Initiation {
            index: self.index,
            ephemeral: self.ephemeral.to_bytes().into(),
            chaining_key,
            hash,
        }
    }

    pub fn import(record: &record::Initiation) -> Self {
        let state = SymmetricState { chaining_key: record.chaining_key.clone(), hash: record.hash };
        Self { index: record.index, ephemeral: StaticSecret::from(*record.ephemeral), state }
    }
}

/// An initiation whose static key has been decrypted. That proves nothing yet: anyone can put any key there.
pub struct UnverifiedInitiation<'a> {
    pub peer: PublicKey,
    message: &'a Initiation,
    state: SymmetricState,
}

/// An initiation that the holder of its static key really made. It may still be a replay.
pub struct VerifiedInitiation<'a> {
    pub timestamp: Timestamp,
    unverified: UnverifiedInitiation<'a>,
}

impl<'a> UnverifiedInitiation<'a> {
    pub fn read(us: &Identity, message: &'a Initiation) -> Option<Self> {
        let mut state = SymmetricState::new(&us.public);
        state.mix_ephemeral(&message.ephemeral);
        let cipher = state.mix_key(&*agree(&us.secret, &message.ephemeral)?);
        let peer = PublicKey(state.open(cipher, &message.sealed_static)?);
        Some(Self { peer, message, state })
    }

    pub fn verify(mut self, static_secret: &Secret) -> Option<VerifiedInitiation<'a>> {
        let cipher = self.state.mix_key(static_secret);
        let timestamp = Timestamp(self.state.open(cipher, &self.message.sealed_timestamp)?);
        Some(VerifiedInitiation { timestamp, unverified: self })
    }
}

impl VerifiedInitiation<'_> {
    /// The caller must still write the message's mac1 and mac2.
    pub fn respond(
        self,
        preshared: &SecretKey,
        ephemeral: StaticSecret,
        index: u32,
    ) -> Option<(SessionKeys, Response)> {
        let UnverifiedInitiation { peer, message: initiation, mut state } = self.unverified;
        let mut message = Response::new_zeroed();
        message.kind = RESPONSE.into();
        message.sender = index.into();
        message.receiver = initiation.sender;
        message.ephemeral = x25519_dalek::PublicKey::from(&ephemeral).to_bytes();
        state.mix_ephemeral(&message.ephemeral);
        state.mix_chaining_key(&*agree(&ephemeral, &initiation.ephemeral)?);
        state.mix_chaining_key(&*agree(&ephemeral, &peer.0)?);
        let cipher = state.mix_preshared(preshared);
        state.seal(cipher, &[], &mut message.sealed_nothing);
        let [receive, send] = state.split();
        Some((SessionKeys { send, receive }, message))
    }
}
