//! A WireGuard initiator that shares no code with the gateway: its handshake is `snow`'s, its cipher `ring`'s.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use blake2::digest::consts::U16;
use blake2::digest::{Digest, KeyInit, Mac};
use blake2::{Blake2s256, Blake2sMac};
use chacha20::ChaCha20;
use chacha20::cipher::{KeyIvInit, StreamCipher, StreamCipherSeek};
use chacha20poly1305::{AeadInOut, XChaCha20Poly1305};
use ring::aead::LessSafeKey;
use snow::HandshakeState;

use crate::keys;
use crate::measure::{nonce_bytes, ring_key, ring_open, ring_seal};

/// How long a standard client waits for a response before it tries again.
pub const REKEY_TIMEOUT: Duration = Duration::from_secs(5);
pub const INITIATION_LEN: usize = 148;
pub const RESPONSE_LEN: usize = 92;
pub const HEADER_LEN: usize = 16;
const TAG_LEN: usize = 16;
const MAC1_AT: usize = INITIATION_LEN - 32;
const MAC2_AT: usize = INITIATION_LEN - 16;
const TAI64_EPOCH: u64 = (1 << 62) + 10;

pub type Cookie = [u8; 16];

fn labelled_key(label: &[u8]) -> [u8; 32] {
    Blake2s256::new().chain_update(label).chain_update(keys::GATEWAY.0).finalize().into()
}

fn write_mac(initiation: &mut [u8], at: usize, key: &[u8]) -> Result<()> {
    let mac = Blake2sMac::<U16>::new_from_slice(key)?.chain_update(&initiation[..at]).finalize().into_bytes();
    initiation[at..][..mac.len()].copy_from_slice(&mac);
    Ok(())
}

pub fn write_mac1(initiation: &mut [u8]) -> Result<()> {
    write_mac(initiation, MAC1_AT, &labelled_key(b"mac1----"))
}

pub fn write_mac2(initiation: &mut [u8], cookie: &Cookie) -> Result<()> {
    write_mac(initiation, MAC2_AT, cookie)
}

/// Our index, in a response, a cookie reply or a data message.
pub fn receiver_index(message: &[u8]) -> Option<u32> {
    let at = if message.first() == Some(&2) { 8 } else { 4 };
    Some(u32::from_le_bytes(*message.get(at..)?.first_chunk()?))
}

pub struct Initiator {
    noise: HandshakeState,
    mac1: [u8; 16],
}

impl Initiator {
    /// Starts a handshake of the numbered `peer` with the gateway. Also returns the initiation to send.
    pub fn new(peer: u32, index: u32) -> Result<(Self, Vec<u8>)> {
        let private = keys::secret("peer", peer);
        let mut noise = snow::Builder::new("Noise_IKpsk2_25519_ChaChaPoly_BLAKE2s".parse()?)
            .prologue(b"WireGuard v1 zx2c4 Jason@zx2c4.com")?
            .local_private_key(private.expose())?
            .remote_public_key(&keys::GATEWAY.0)?
            .psk(2, &[0; 32])?
            .build_initiator()?;
        let now = SystemTime::UNIX_EPOCH.elapsed()?;
        let timestamp =
            [&(TAI64_EPOCH + now.as_secs()).to_be_bytes()[..], &now.subsec_nanos().to_be_bytes()].concat();
        let mut body = [0; 256];
        let len = noise.write_message(&timestamp, &mut body)?;
        let mut message = [&1u32.to_le_bytes(), &index.to_le_bytes(), &body[..len]].concat();
        message.resize(INITIATION_LEN, 0);
        write_mac1(&mut message)?;
        Ok((Self { noise, mac1: message[MAC1_AT..MAC2_AT].try_into()? }, message))
    }

    /// `None` unless `reply` is an authentic cookie reply to this initiation.
    pub fn open_cookie(&self, reply: &[u8]) -> Option<Cookie> {
        let (nonce, sealed) = reply.strip_prefix(&3u32.to_le_bytes())?.get(4..)?.split_first_chunk::<24>()?;
        let (cookie, tag) = sealed.split_first_chunk()?;
        let (mut cookie, tag): (Cookie, [u8; TAG_LEN]) = (*cookie, tag.try_into().ok()?);
        XChaCha20Poly1305::new(&labelled_key(b"cookie--").into())
            .decrypt_inout_detached(&(*nonce).into(), &self.mac1, cookie.as_mut_slice().into(), &tag.into())
            .ok()?;
        Some(cookie)
    }

    pub fn finish(mut self, response: &[u8; RESPONSE_LEN]) -> Result<Session> {
        let read = self.noise.read_message(&response[12..60], &mut []);
        read.context("the gateway's response is not authentic")?;
        let (send, receive) = self.noise.dangerously_get_raw_split();
        Ok(Session {
            send: ring_key(&send),
            receive: ring_key(&receive),
            receive_bytes: receive,
            receiver: response[4..8].try_into()?,
            counter: 0,
        })
    }
}

pub struct Session {
    send: LessSafeKey,
    receive: LessSafeKey,
    receive_bytes: [u8; 32],
    receiver: [u8; 4],
    counter: u64,
}

pub fn sealed_len(packet_len: usize, mtu: usize) -> usize {
    HEADER_LEN + packet_len.next_multiple_of(16).min(mtu) + TAG_LEN
}

impl Session {
    pub fn seal(&mut self, packet: &[u8], mtu: usize) -> Vec<u8> {
        let mut message = Vec::with_capacity(sealed_len(packet.len(), mtu));
        for part in [&4u32.to_le_bytes()[..], &self.receiver, &self.counter.to_le_bytes(), packet] {
            message.extend_from_slice(part);
        }
        message.resize(sealed_len(packet.len(), mtu), 0);
        ring_seal(&self.send, self.counter, &mut message[HEADER_LEN..]);
        self.counter += 1;
        message
    }

    /// Decrypts the start of a message in place, without checking it, and returns the start of its packet.
    pub fn peek<'a>(&self, start: &'a mut [u8]) -> Option<&'a [u8]> {
        let (header, text) = start.split_first_chunk_mut::<HEADER_LEN>()?;
        let nonce = nonce_bytes(u64::from_le_bytes(*header.last_chunk()?));
        let mut stream = ChaCha20::new(&self.receive_bytes.into(), &nonce.into());
        stream.seek(64);
        stream.apply_keystream(text);
        Some(text)
    }

    /// Checks and decrypts a data message. Returns the packet with its padding.
    pub fn open(&self, message: &[u8]) -> Option<Vec<u8>> {
        let (header, sealed) =
            message.split_first_chunk::<HEADER_LEN>().filter(|(header, _)| header[..4] == [4, 0, 0, 0])?;
        ring_open(&self.receive, u64::from_le_bytes(*header.last_chunk()?), &mut sealed.to_vec())
            .map(|packet| packet.to_vec())
    }
}
