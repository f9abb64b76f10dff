//! A tunnel's SAs and policies, as the IKE daemon has negotiated them.

use std::fmt;

use lanegate_packet::{Path, Via};
use ring::digest::{Context, SHA256};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::selector::Selector;

pub const IP_PROTOCOL: u8 = 50;
/// ESP directly after the IP header, and in UDP (RFC 3948), by their positions in the router's table of listeners.
pub const NATIVE: Via = Via::Listener(0);
pub const IN_UDP: Via = Via::Listener(1);

/// The AEAD suites have a tag of 16 bytes, and the HMAC is cut to that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Suite {
    AesGcm,
    ChaCha20Poly1305,
    AesCbcHmacSha256,
}

/// An AEAD suite's key material ends with this many bytes of salt.
pub(crate) const SALT_LEN: usize = 4;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Keys {
    pub(crate) suite: Suite,
    pub(crate) encryption: Zeroizing<Vec<u8>>,
    pub(crate) integrity: Zeroizing<Vec<u8>>,
}

/// Identifies an SA by a hash of its keys. So one key has one counter, even if its SA is deleted and added again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SaId(pub [u8; 16]);

impl Keys {
    /// `None` if a length does not suit the suite. An AEAD suite has no key for `integrity`.
    pub fn new(suite: Suite, encryption: &[u8], integrity: &[u8]) -> Option<Self> {
        let fits = matches!(
            (suite, encryption.len(), integrity.len()),
            (Suite::AesGcm, 20 | 36, 0)
                | (Suite::ChaCha20Poly1305, 36, 0)
                | (Suite::AesCbcHmacSha256, 16 | 24 | 32, 32)
        );
        fits.then(|| Self {
            suite,
            encryption: encryption.to_vec().into(),
            integrity: integrity.to_vec().into(),
        })
    }

    pub fn id(&self) -> SaId {
        let mut hash = Context::new(&SHA256);
        [&b"Lanegate SA id"[..], &self.encryption, &self.integrity].iter().for_each(|part| hash.update(part));
        SaId(*hash.finish().as_ref().first_chunk().expect("SHA-256 has 32 bytes"))
    }

    /// The suite's name, with the key's length.
    pub fn name(&self) -> String {
        match self.suite {
            Suite::AesGcm => format!("AES-{}-GCM", 8 * (self.encryption.len() - SALT_LEN)),
            Suite::ChaCha20Poly1305 => "ChaCha20-Poly1305".into(),
            Suite::AesCbcHmacSha256 => format!("AES-{}-CBC with HMAC-SHA-256", 8 * self.encryption.len()),
        }
    }
}

impl fmt::Debug for Keys {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.name())
    }
}

/// Inner packets, and their bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub packets: u64,
    pub bytes: u64,
}

impl Usage {
    pub const UNLIMITED: Self = Self { packets: u64::MAX, bytes: u64::MAX };

    #[inline]
    pub(crate) fn has_reached(self, limit: Self) -> bool {
        self.packets >= limit.packets || self.bytes >= limit.bytes
    }
}

/// One direction of a tunnel, under one key.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sa {
    pub spi: u32,
    pub keys: Keys,
    /// The way to the far end, whichever the SA's direction. Its `via` is [`NATIVE`] or [`IN_UDP`].
    pub path: Path,
    /// Extended sequence numbers have 64 bits, of which only the low half is sent.
    pub has_esn: bool,
    pub checks_replay: bool,
    pub copies_ecn: bool,
    pub copies_dscp: bool,
    /// At the soft limit a new SA is asked for. At the hard limit this one carries no more.
    pub soft_limit: Usage,
    pub hard_limit: Usage,
}

impl Sa {
    /// An SA without limits or ESN.
    pub fn new(spi: u32, keys: Keys, path: Path) -> Self {
        Self {
            spi,
            keys,
            path,
            has_esn: false,
            checks_replay: true,
            copies_ecn: true,
            copies_dscp: true,
            soft_limit: Usage::UNLIMITED,
            hard_limit: Usage::UNLIMITED,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct InboundSa {
    pub sa: Sa,
    /// The first selector that matches a decrypted packet says whether it may pass. With none, it may not.
    pub selectors: Vec<(Selector, bool)>,
}

/// What becomes of the outbound packets that a selector matches.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Action {
    Protect(Sa),
    /// They are dropped, and a [`Notice::Acquire`](crate::Notice::Acquire) with this policy index asks for an SA.
    Acquire(u32),
    Discard,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TunnelConfig {
    pub inbound: Vec<InboundSa>,
    /// The first policy whose selector matches a packet applies.
    pub outbound: Vec<(Selector, Action)>,
}
