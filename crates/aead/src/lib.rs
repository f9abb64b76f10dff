//! ChaCha20-Poly1305 (RFC 8439) over batches of packets, by a SIMD kernel of ours or by the library `ring`.
//!
//! The nonce is four zero bytes and a little-endian 64-bit counter, and there is no associated data.
//! No branch or address depends on a key or on a packet's content. Copies of keys stay below the stack pointer, so a
//! thread must erase its stack to forget one.
//!
//! This crate is a part of Lanegate, not a library: its items may change in any release.
#![doc(hidden)]

#[cfg_attr(not(any(target_arch = "x86_64", target_arch = "aarch64")), allow(dead_code, unused_macros))]
#[macro_use]
mod vector;
#[cfg(target_arch = "x86_64")]
#[macro_use]
mod x86;

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod batch;
mod kernel;
mod library;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod multibuf;
#[cfg(target_arch = "aarch64")]
mod neon;
#[cfg_attr(not(any(target_arch = "x86_64", target_arch = "aarch64")), allow(dead_code))]
mod poly1305;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod poly1305_lanes;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod stream;

pub use kernel::{Choice, Kernel};
use zeroize::Zeroize;

pub const TAG_LEN: usize = 16;

/// The bytes are held in words, because wiping takes one store for each element.
#[derive(Clone)]
pub struct Key([u64; 4]);

impl Drop for Key {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.iter_mut().for_each(Zeroize::zeroize);
    }
}

impl Key {
    pub fn new(bytes: &[u8; 32]) -> Self {
        Self(zerocopy::transmute!(*bytes))
    }

    #[inline(always)]
    pub fn bytes(&self) -> &[u8; 32] {
        zerocopy::transmute_ref!(&self.0)
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn half(&self, index: usize) -> &[u8; 16] {
        &self.bytes().as_chunks().0[index]
    }
}

/// One packet to seal or open in place.
pub struct Job<'a> {
    key: &'a Key,
    counter: u64,
    text: &'a mut [u8],
    tag: &'a mut [u8; TAG_LEN],
    authentic: bool,
}

impl<'a> Job<'a> {
    /// `message` is the text followed by its tag, or by room for one. Returns `None` if it is shorter than a tag. It
    /// must be shorter than 4 GiB.
    #[inline]
    pub fn new(key: &'a Key, counter: u64, message: &'a mut [u8]) -> Option<Self> {
        let (text, tag) = message.split_last_chunk_mut()?;
        Some(Self { key, counter, text, tag, authentic: false })
    }

    /// Whether [`Cipher::open`] accepted the tag. If not, the message holds no plaintext.
    #[inline]
    pub fn is_authentic(&self) -> bool {
        self.authentic
    }
}

/// Seals and opens batches with one [`Kernel`]. It holds a keystream buffer, so each thread needs its own.
pub struct Cipher {
    kernel: Kernel,
    keystream: Vec<vector::Block>,
}

impl Cipher {
    pub fn new(kernel: Kernel) -> Self {
        Self { kernel, keystream: Vec::new() }
    }

    pub fn seal(&mut self, jobs: &mut [Job]) {
        self.kernel.run::<true>(jobs, &mut self.keystream);
    }

    pub fn open(&mut self, jobs: &mut [Job]) {
        self.kernel.run::<false>(jobs, &mut self.keystream);
    }
}

impl Default for Cipher {
    /// Uses the kernel that [`Kernel::choose`] gives.
    fn default() -> Self {
        Self::new(Kernel::choose().kernel)
    }
}
