//! The far end of an ESP tunnel with AES-GCM. It shares no code with the gateway, and its cipher is RustCrypto's.

use aes::cipher::BlockCipherEncrypt;
use aes::{Aes128, Aes256};
use aes_gcm::{AeadInOut, Aes128Gcm, Aes256Gcm, KeyInit};

use crate::keys;

pub const IP_PROTOCOL: u8 = 50;
/// The SPI, the sequence number and the IV.
pub const HEADER_LEN: usize = 16;
const TAG_LEN: usize = 16;
const SALT: [u8; 4] = *b"salt";

#[derive(Clone, Copy)]
pub enum Towards {
    Gateway = 1,
    Peer = 2,
}

/// Its low bits are the peer's number.
pub fn spi(peer: usize, towards: Towards) -> u32 {
    (towards as u32) << 28 | peer as u32
}

/// The key of `key_len` bytes, and then the salt.
pub fn key_material(peer: usize, towards: Towards, key_len: usize) -> Vec<u8> {
    [&keys::secret("esp", spi(peer, towards)).expose()[..key_len], &SALT].concat()
}

enum Key {
    Bits128(Box<(Aes128Gcm, Aes128)>),
    Bits256(Box<(Aes256Gcm, Aes256)>),
}

impl Key {
    fn new(material: &[u8]) -> Self {
        fn both<A: KeyInit, B: KeyInit>(key: &[u8]) -> Box<(A, B)> {
            Box::new(
                A::new_from_slice(key)
                    .ok()
                    .zip(B::new_from_slice(key).ok())
                    .expect("the key has 16 or 32 bytes"),
            )
        }
        let key = &material[..material.len() - SALT.len()];
        if key.len() == 16 { Self::Bits128(both(key)) } else { Self::Bits256(both(key)) }
    }
}

fn nonce(header: &[u8; HEADER_LEN]) -> [u8; 12] {
    std::array::from_fn(|at| if at < SALT.len() { SALT[at] } else { header[4 + at] })
}

pub struct Session {
    send: Key,
    receive: Key,
    spi: u32,
    sequence: u32,
}

impl Session {
    pub fn new(peer: usize, key_len: usize) -> Self {
        let [send, receive] =
            [Towards::Gateway, Towards::Peer].map(|it| Key::new(&key_material(peer, it, key_len)));
        Self { send, receive, spi: spi(peer, Towards::Gateway), sequence: 0 }
    }

    pub fn seal(&mut self, packet: &[u8]) -> Vec<u8> {
        self.sequence += 1;
        let header =
            (u128::from(self.spi) << 96 | u128::from(self.sequence) << 64 | u128::from(self.sequence))
                .to_be_bytes();
        let padding = ((packet.len() + 2).next_multiple_of(4) - packet.len() - 2) as u8;
        let next_header = if packet[0] >> 4 == 4 { 4 } else { 41 };
        let mut message = [&header, packet].concat();
        message.extend((1..=padding).chain([padding, next_header]));
        let (nonce, associated, text) =
            (nonce(&header).into(), &header[..8], (&mut message[HEADER_LEN..]).into());
        let tag = match &self.send {
            Key::Bits128(key) => key.0.encrypt_inout_detached(&nonce, associated, text),
            Key::Bits256(key) => key.0.encrypt_inout_detached(&nonce, associated, text),
        };
        message.extend(tag.expect("a packet is short"));
        message
    }

    /// Decrypts the start of a message in place, without checking it, and returns the start of its packet.
    pub fn peek<'a>(&self, start: &'a mut [u8]) -> Option<&'a [u8]> {
        let (header, text) = start.split_first_chunk_mut::<HEADER_LEN>()?;
        // GCM's first counter is for the tag.
        for (counter, piece) in (2u32..).zip(text.chunks_mut(16)) {
            let mut block =
                aes::Block::try_from(&[&nonce(header)[..], &counter.to_be_bytes()].concat()[..]).ok()?;
            match &self.receive {
                Key::Bits128(key) => key.1.encrypt_block(&mut block),
                Key::Bits256(key) => key.1.encrypt_block(&mut block),
            }
            piece.iter_mut().zip(block).for_each(|(byte, key)| *byte ^= key);
        }
        Some(text)
    }

    /// Checks and decrypts a message. Returns the packet with its trailer.
    pub fn open(&self, message: &[u8]) -> Option<Vec<u8>> {
        let (header, rest) = message.split_first_chunk::<HEADER_LEN>()?;
        let (text, tag) = rest.split_last_chunk::<TAG_LEN>()?;
        let (mut packet, nonce, tag) = (text.to_vec(), nonce(header).into(), (*tag).into());
        let opened = match &self.receive {
            Key::Bits128(key) => {
                key.0.decrypt_inout_detached(&nonce, &header[..8], packet.as_mut_slice().into(), &tag)
            }
            Key::Bits256(key) => {
                key.0.decrypt_inout_detached(&nonce, &header[..8], packet.as_mut_slice().into(), &tag)
            }
        };
        opened.ok().map(|()| packet)
    }
}
