//! The random source that the caller supplies.

use std::time::Duration;

use x25519_dalek::StaticSecret;

use super::primitives::Secret;
use crate::limits::MAX_JITTER_MILLIS;

type Fill = dyn FnMut(&mut [u8]) + Send;

pub struct Entropy(Box<Fill>);

impl Entropy {
    /// Outside tests, `fill` must be cryptographically secure.
    pub fn new(fill: impl FnMut(&mut [u8]) + Send + 'static) -> Self {
        Self(Box::new(fill))
    }

    pub(crate) fn fill(&mut self, bytes: &mut [u8]) {
        self.0(bytes);
    }

    pub(crate) fn word(&mut self) -> u32 {
        let mut bytes = [0; 4];
        self.fill(&mut bytes);
        u32::from_le_bytes(bytes)
    }

    pub(crate) fn jitter(&mut self) -> Duration {
        Duration::from_millis((self.word() % (MAX_JITTER_MILLIS + 1)).into())
    }

    pub(crate) fn ephemeral(&mut self) -> StaticSecret {
        let mut bytes = Secret::default();
        self.fill(bytes.as_mut_slice());
        StaticSecret::from(*bytes)
    }
}
