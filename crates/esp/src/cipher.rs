//! The suites, from libraries: AES-GCM (RFC 4106), ChaCha20-Poly1305 (RFC 7634), and AES-CBC (RFC 3602) with
//! HMAC-SHA-256 (RFC 4868).
//!
//! ```text
//! SPI │ sequence number │ IV │ inner packet, padding, its length, next header │ tag
//! 4   │ 4               │8/16│ encrypted                                      │ 16
//! ```

use aes::cipher::consts::U16;
use aes::cipher::{
    Array, BlockCipherDecrypt, BlockCipherEncrypt, BlockModeDecrypt, BlockModeEncrypt, InnerIvInit, KeyInit,
};
use aes::{Aes128, Aes192, Aes256};
use lanegate_sys::aes_gcm::{self, NONCE_LEN, TAG_LEN, VectorAesGcm};
use ring::aead::{AES_128_GCM, AES_256_GCM, Aad, CHACHA20_POLY1305, LessSafeKey, Nonce, UnboundKey};
use ring::hmac;
use subtle::ConstantTimeEq;

use crate::config::{Keys, SALT_LEN, Suite};

pub const HEADER_LEN: usize = 8;
/// The padding's length, and the next header.
pub const TRAILER_LEN: usize = 2;
const AEAD_IV_LEN: usize = 8;
const BLOCK_LEN: usize = 16;
/// The most bytes that any suite adds to a packet.
pub const MAX_OVERHEAD: usize = HEADER_LEN + BLOCK_LEN + (BLOCK_LEN - 1) + TRAILER_LEN + TAG_LEN;

/// Whose code does AES-GCM.
#[derive(Clone, Copy, Default)]
pub enum GcmLibrary {
    #[default]
    Ring,
    IpsecMb(&'static VectorAesGcm),
}

impl GcmLibrary {
    pub fn name(self) -> &'static str {
        if let Self::Ring = self { "ring" } else { "ipsec-mb" }
    }

    /// Returns the library only if it agrees with `ring`.
    pub fn checked(library: &'static VectorAesGcm) -> Option<Self> {
        let agrees = |key_len: usize, len: usize, high: Option<u32>| {
            let material: Vec<u8> = (1..=key_len as u8).collect();
            let keys = Keys::new(Suite::AesGcm, &material, &[])?;
            let (ours, theirs) = (
                Cipher::new(&keys, Self::IpsecMb(library), &[0; _])?,
                Cipher::new(&keys, Self::Ring, &[0; _])?,
            );
            let mut sealed: [Vec<u8>; 2] = [(); 2].map(|()| (0..len).map(|at| at as u8).collect());
            ours.seal(7, high, &mut sealed[0]);
            theirs.seal(7, high, &mut sealed[1]);
            let is_same = sealed[0] == sealed[1]
                && ours.open(high, &mut sealed[0])
                && theirs.open(high, &mut sealed[1]);
            (is_same && sealed[0] == sealed[1]).then_some(())
        };
        for len in [36, 80, 290, 804, 1460] {
            agrees(20, len, None).and(agrees(36, len, Some(1)))?;
        }
        Some(Self::IpsecMb(library))
    }
}

enum Aes {
    Bits128(Aes128),
    Bits192(Aes192),
    Bits256(Aes256),
}

struct Cbc {
    aes: Aes,
    mac: hmac::Key,
    /// CBC's IVs must be unpredictable, so each is a counter that is encrypted under this key, which only we have.
    iv_key: Aes128,
}

enum Kind {
    VectorGcm(aes_gcm::Key),
    Ring(Box<LessSafeKey>),
    Cbc(Box<Cbc>),
}

/// One SA's keys, ready for use.
pub struct Cipher {
    kind: Kind,
    salt: [u8; SALT_LEN],
}

/// The parts of a packet for an AEAD suite.
struct AeadParts<'a> {
    nonce: [u8; NONCE_LEN],
    associated: [u8; 12],
    associated_len: usize,
    text: &'a mut [u8],
    tag: &'a mut [u8; TAG_LEN],
}

impl Cipher {
    /// `iv_key` must be random and secret. `None` if the keys are not as [`Keys::new`] makes them.
    pub fn new(keys: &Keys, library: GcmLibrary, iv_key: &[u8; 16]) -> Option<Self> {
        if keys.suite == Suite::AesCbcHmacSha256 {
            let aes = match keys.encryption.len() {
                16 => Aes::Bits128(Aes128::new_from_slice(&keys.encryption).ok()?),
                24 => Aes::Bits192(Aes192::new_from_slice(&keys.encryption).ok()?),
                _ => Aes::Bits256(Aes256::new_from_slice(&keys.encryption).ok()?),
            };
            let (mac, iv_key) =
                (hmac::Key::new(hmac::HMAC_SHA256, &keys.integrity), Aes128::new(iv_key.into()));
            return Some(Self { kind: Kind::Cbc(Box::new(Cbc { aes, mac, iv_key })), salt: [0; _] });
        }
        let (key, salt) = keys.encryption.split_last_chunk()?;
        let of_ring =
            |algorithm| Some(Kind::Ring(LessSafeKey::new(UnboundKey::new(algorithm, key).ok()?).into()));
        let kind = match (keys.suite, library) {
            (Suite::AesGcm, GcmLibrary::IpsecMb(library)) => Kind::VectorGcm(library.key(key)?),
            (Suite::AesGcm, GcmLibrary::Ring) => {
                of_ring(if key.len() == 16 { &AES_128_GCM } else { &AES_256_GCM })?
            }
            _ => of_ring(&CHACHA20_POLY1305)?,
        };
        Some(Self { kind, salt: *salt })
    }

    /// The bytes before the inner packet.
    #[inline]
    pub fn front_len(&self) -> usize {
        HEADER_LEN + if let Kind::Cbc(_) = self.kind { BLOCK_LEN } else { AEAD_IV_LEN }
    }

    /// What the encrypted part's length is a multiple of: a power of two.
    #[inline]
    pub fn alignment(&self) -> usize {
        if let Kind::Cbc(_) = self.kind { BLOCK_LEN } else { 4 }
    }

    /// `high` is the upper half of an extended sequence number, which is authenticated and not sent.
    #[inline(always)]
    fn aead_parts<'a>(&self, high: Option<u32>, packet: &'a mut [u8]) -> Option<AeadParts<'a>> {
        let (front, rest) = packet.split_first_chunk_mut::<{ HEADER_LEN + AEAD_IV_LEN }>()?;
        let (text, tag) = rest.split_last_chunk_mut()?;
        let (mut nonce, mut associated) = ([0; NONCE_LEN], [0; 12]);
        nonce[..SALT_LEN].copy_from_slice(&self.salt);
        nonce[SALT_LEN..].copy_from_slice(&front[HEADER_LEN..]);
        associated[..HEADER_LEN].copy_from_slice(&front[..HEADER_LEN]);
        if let Some(high) = high {
            associated[4..8].copy_from_slice(&high.to_be_bytes());
            associated[8..].copy_from_slice(&front[4..HEADER_LEN]);
        }
        Some(AeadParts { nonce, associated, associated_len: high.map_or(HEADER_LEN, |_| 12), text, tag })
    }

    /// Writes the IV and the tag, and encrypts. `iv` must never repeat under one key. The caller has written the
    /// header, the padding and the trailer.
    #[inline(always)]
    pub fn seal(&self, iv: u64, high: Option<u32>, packet: &mut [u8]) {
        if let Kind::Cbc(cbc) = &self.kind {
            return cbc.seal(iv, high, packet);
        }
        packet[HEADER_LEN..][..AEAD_IV_LEN].copy_from_slice(&iv.to_be_bytes());
        let AeadParts { nonce, associated, associated_len, text, tag } =
            self.aead_parts(high, packet).expect("the packet has room for the tag");
        let associated = &associated[..associated_len];
        match &self.kind {
            Kind::VectorGcm(key) => key.seal(&nonce, associated, text, tag),
            Kind::Ring(key) => {
                let sealed = key.seal_in_place_separate_tag(
                    Nonce::assume_unique_for_key(nonce),
                    Aad::from(associated),
                    text,
                );
                tag.copy_from_slice(sealed.expect("a packet is shorter than 64 GiB").as_ref());
            }
            Kind::Cbc(_) => {}
        }
    }

    /// Returns whether the packet is authentic. If it is not, nothing decrypted is left in it.
    #[inline(always)]
    pub fn open(&self, high: Option<u32>, packet: &mut [u8]) -> bool {
        if let Kind::Cbc(cbc) = &self.kind {
            return cbc.open(high, packet).is_some();
        }
        let Some(AeadParts { nonce, associated, associated_len, text, tag }) = self.aead_parts(high, packet)
        else {
            return false;
        };
        let associated = &associated[..associated_len];
        let is_authentic = match &self.kind {
            Kind::VectorGcm(key) => {
                let expected = key.decrypt(&nonce, associated, text);
                u128::from_ne_bytes(expected).ct_eq(&u128::from_ne_bytes(*tag)).into()
            }
            Kind::Ring(key) => {
                let (nonce, associated) = (Nonce::assume_unique_for_key(nonce), Aad::from(associated));
                key.open_in_place_separate_tag(nonce, associated, (*tag).into(), text, 0..).is_ok()
            }
            Kind::Cbc(_) => false,
        };
        if !is_authentic {
            text.fill(0);
        }
        is_authentic
    }
}

type Block = Array<u8, U16>;

fn encrypt_blocks(aes: &impl BlockCipherEncrypt<BlockSize = U16>, iv: &Block, blocks: &mut [Block]) {
    cbc::Encryptor::inner_iv_init(aes, iv).encrypt_blocks(blocks);
}

fn decrypt_blocks(aes: &impl BlockCipherDecrypt<BlockSize = U16>, iv: &Block, blocks: &mut [Block]) {
    cbc::Decryptor::inner_iv_init(aes, iv).decrypt_blocks(blocks);
}

impl Cbc {
    fn tag(&self, authenticated: &[u8], high: Option<u32>) -> hmac::Tag {
        let mut mac = hmac::Context::with_key(&self.mac);
        mac.update(authenticated);
        high.inspect(|high| mac.update(&high.to_be_bytes()));
        mac.sign()
    }

    #[inline(never)]
    fn seal(&self, counter: u64, high: Option<u32>, packet: &mut [u8]) {
        let (authenticated, tag) = packet.split_at_mut(packet.len() - TAG_LEN);
        let ([iv, blocks @ ..], []) = Block::slice_as_chunks_mut(&mut authenticated[HEADER_LEN..]) else {
            unreachable!("the packet has an IV, and is padded to whole blocks")
        };
        *iv = u128::from(counter).to_be_bytes().into();
        self.iv_key.encrypt_block(iv);
        match &self.aes {
            Aes::Bits128(aes) => encrypt_blocks(aes, iv, blocks),
            Aes::Bits192(aes) => encrypt_blocks(aes, iv, blocks),
            Aes::Bits256(aes) => encrypt_blocks(aes, iv, blocks),
        }
        tag.copy_from_slice(&self.tag(authenticated, high).as_ref()[..TAG_LEN]);
    }

    /// Decrypts only after the tag has been verified.
    #[inline(never)]
    fn open(&self, high: Option<u32>, packet: &mut [u8]) -> Option<()> {
        let (authenticated, tag) = packet.split_last_chunk_mut::<TAG_LEN>()?;
        bool::from(self.tag(authenticated, high).as_ref()[..TAG_LEN].ct_eq(&tag[..])).then_some(())?;
        let ([iv, blocks @ ..], []) = Block::slice_as_chunks_mut(authenticated.get_mut(HEADER_LEN..)?) else {
            return None;
        };
        match &self.aes {
            Aes::Bits128(aes) => decrypt_blocks(aes, iv, blocks),
            Aes::Bits192(aes) => decrypt_blocks(aes, iv, blocks),
            Aes::Bits256(aes) => decrypt_blocks(aes, iv, blocks),
        }
        Some(())
    }
}
