//! The Noise IKpsk2 handshake. Each step works on a copy, so a forged message changes nothing.

use std::sync::LazyLock;

use chacha20poly1305::{AeadInOut, ChaCha20Poly1305, KeyInit, Nonce, Tag};
use lanegate_aead::{Key, TAG_LEN};
use x25519_dalek::StaticSecret;
use zerocopy::FromZeros;

use super::primitives::{Secret, agree, hash, kdf};
use super::timestamp::Timestamp;
use crate::key::{PublicKey, SecretKey};
use crate::message::{INITIATION, Initiation, RESPONSE, Response};
use crate::session::SessionKeys;

/// Our static key.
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

#[derive(Clone)]
struct Transcript {
    chain: Secret,
    hash: [u8; 32],
}

impl Transcript {
    fn new(responder: &PublicKey) -> Self {
        static START: LazyLock<Transcript> = LazyLock::new(|| {
            let chain = hash(b"Noise_IKpsk2_25519_ChaChaPoly_BLAKE2s", &[]);
            Transcript { chain: chain.into(), hash: hash(&chain, b"WireGuard v1 zx2c4 Jason@zx2c4.com") }
        });
        let mut transcript = START.clone();
        transcript.mix_hash(&responder.0);
        transcript
    }

    fn mix_hash(&mut self, bytes: &[u8]) {
        self.hash = hash(&self.hash, bytes);
    }

    fn mix_chain(&mut self, input: &[u8; 32]) {
        [self.chain] = kdf(&self.chain, input);
    }

    fn mix_ephemeral(&mut self, public: &[u8; 32]) {
        self.mix_chain(public);
        self.mix_hash(public);
    }

    fn mix_key(&mut self, shared: &[u8; 32]) -> ChaCha20Poly1305 {
        let [chain, key] = kdf(&self.chain, shared);
        self.chain = chain;
        ChaCha20Poly1305::new((&*key).into())
    }

    fn mix_preshared(&mut self, preshared: &SecretKey) -> ChaCha20Poly1305 {
        let [chain, mixed, key] = kdf(&self.chain, preshared.expose());
        self.chain = chain;
        self.mix_hash(mixed.as_slice());
        ChaCha20Poly1305::new((&*key).into())
    }

    /// Takes the cipher, because its one nonce is zero.
    fn seal(&mut self, cipher: ChaCha20Poly1305, plain: &[u8], sealed: &mut [u8]) {
        let (text, tag) = sealed.split_at_mut(plain.len());
        text.copy_from_slice(plain);
        let computed = cipher.encrypt_inout_detached(&Nonce::default(), &self.hash, text.into());
        tag.copy_from_slice(&computed.expect("the text is short"));
        self.mix_hash(sealed);
    }

    fn open<const N: usize>(&mut self, cipher: ChaCha20Poly1305, sealed: &[u8]) -> Option<[u8; N]> {
        let (text, tag) = sealed.split_last_chunk::<TAG_LEN>()?;
        let mut plain: [u8; N] = text.try_into().ok()?;
        let buffer = plain.as_mut_slice().into();
        cipher.decrypt_inout_detached(&Nonce::default(), &self.hash, buffer, &Tag::from(*tag)).ok()?;
        self.mix_hash(sealed);
        Some(plain)
    }

    /// The initiator's sending key, then the responder's.
    fn split(self) -> [Key; 2] {
        kdf::<2>(&self.chain, &[]).each_ref().map(|key| Key::new(key))
    }
}

/// We have sent an initiation, and await the response.
pub struct Pending {
    pub index: u32,
    ephemeral: StaticSecret,
    transcript: Transcript,
}

impl Pending {
    /// The message's MACs are left for the caller.
    pub fn initiate(
        us: &Identity,
        peer: &PublicKey,
        static_secret: &Secret,
        ephemeral: StaticSecret,
        timestamp: Timestamp,
        index: u32,
    ) -> Option<(Self, Initiation)> {
        let mut message = Initiation::new_zeroed();
        (message.kind, message.sender) = (INITIATION.into(), index.into());
        message.ephemeral = x25519_dalek::PublicKey::from(&ephemeral).to_bytes();
        let mut transcript = Transcript::new(peer);
        transcript.mix_ephemeral(&message.ephemeral);
        let cipher = transcript.mix_key(&*agree(&ephemeral, &peer.0)?);
        transcript.seal(cipher, &us.public.0, &mut message.sealed_static);
        let cipher = transcript.mix_key(static_secret);
        transcript.seal(cipher, &timestamp.0, &mut message.sealed_timestamp);
        Some((Self { index, ephemeral, transcript }, message))
    }

    pub fn complete(&self, us: &Identity, preshared: &SecretKey, response: &Response) -> Option<SessionKeys> {
        let mut transcript = self.transcript.clone();
        transcript.mix_ephemeral(&response.ephemeral);
        transcript.mix_chain(&*agree(&self.ephemeral, &response.ephemeral)?);
        transcript.mix_chain(&*agree(&us.secret, &response.ephemeral)?);
        let cipher = transcript.mix_preshared(preshared);
        transcript.open::<0>(cipher, &response.sealed_nothing)?;
        let [send, receive] = transcript.split();
        Some(SessionKeys { send, receive })
    }
}

/// An initiation that names its sender. Anyone can make one in any name.
pub struct Claimed<'a> {
    pub peer: PublicKey,
    message: &'a Initiation,
    transcript: Transcript,
}

/// An initiation that its sender really made, though perhaps long ago.
pub struct Proven<'a> {
    pub timestamp: Timestamp,
    claim: Claimed<'a>,
}

impl<'a> Claimed<'a> {
    pub fn read(us: &Identity, message: &'a Initiation) -> Option<Self> {
        let mut transcript = Transcript::new(&us.public);
        transcript.mix_ephemeral(&message.ephemeral);
        let cipher = transcript.mix_key(&*agree(&us.secret, &message.ephemeral)?);
        let peer = PublicKey(transcript.open(cipher, &message.sealed_static)?);
        Some(Self { peer, message, transcript })
    }

    pub fn prove(mut self, static_secret: &Secret) -> Option<Proven<'a>> {
        let cipher = self.transcript.mix_key(static_secret);
        let timestamp = Timestamp(self.transcript.open(cipher, &self.message.sealed_timestamp)?);
        Some(Proven { timestamp, claim: self })
    }
}

impl Proven<'_> {
    /// The message's MACs are left for the caller.
    pub fn respond(
        self,
        preshared: &SecretKey,
        ephemeral: StaticSecret,
        index: u32,
    ) -> Option<(SessionKeys, Response)> {
        let Claimed { peer, message: initiation, mut transcript } = self.claim;
        let mut message = Response::new_zeroed();
        (message.kind, message.sender, message.receiver) = (RESPONSE.into(), index.into(), initiation.sender);
        message.ephemeral = x25519_dalek::PublicKey::from(&ephemeral).to_bytes();
        transcript.mix_ephemeral(&message.ephemeral);
        transcript.mix_chain(&*agree(&ephemeral, &initiation.ephemeral)?);
        transcript.mix_chain(&*agree(&ephemeral, &peer.0)?);
        let cipher = transcript.mix_preshared(preshared);
        transcript.seal(cipher, &[], &mut message.sealed_nothing);
        let [receive, send] = transcript.split();
        Some((SessionKeys { send, receive }, message))
    }
}
