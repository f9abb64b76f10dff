//! The layout of WireGuard's four messages (section 5.4 of the paper).

use lanegate_packet::Path;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

pub const INITIATION: u32 = 1;
pub const RESPONSE: u32 = 2;
pub const COOKIE_REPLY: u32 = 3;
pub const DATA: u32 = 4;

/// DSCP AF41, with which Linux marks initiations and responses.
pub const HANDSHAKE_CLASS: u8 = 0x88;

pub type Mac = [u8; 16];

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Initiation {
    pub kind: U32,
    pub sender: U32,
    pub ephemeral: [u8; 32],
    pub sealed_static: [u8; 48],
    pub sealed_timestamp: [u8; 28],
    pub macs: [Mac; 2],
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Response {
    pub kind: U32,
    pub sender: U32,
    pub receiver: U32,
    pub ephemeral: [u8; 32],
    pub sealed_nothing: [u8; 16],
    pub macs: [Mac; 2],
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct CookieReply {
    pub kind: U32,
    pub receiver: U32,
    pub nonce: [u8; 24],
    pub cookie: Mac,
    pub tag: [u8; 16],
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct DataHeader {
    pub kind: U32,
    pub receiver: U32,
    pub counter: U64,
}

pub const DATA_HEADER_LEN: usize = size_of::<DataHeader>();
pub const KEEPALIVE_LEN: usize = DATA_HEADER_LEN + lanegate_aead::TAG_LEN;

pub enum Body {
    Initiation(Initiation),
    Response(Response),
    CookieReply(CookieReply),
}

/// A handshake message for the control plane. It is a copy, so it holds no receive buffer while it is queued.
pub struct HandshakeMessage {
    pub(crate) body: Body,
    pub(crate) path: Path,
    pub(crate) class: u8,
}

impl Body {
    pub fn as_bytes(&self) -> &[u8] {
        match self {
            Self::Initiation(body) => body.as_bytes(),
            Self::Response(body) => body.as_bytes(),
            Self::CookieReply(body) => body.as_bytes(),
        }
    }

    pub fn parse(bytes: &[u8]) -> Option<Self> {
        match u32::from_le_bytes(*bytes.first_chunk()?) {
            INITIATION => Initiation::read_from_bytes(bytes).ok().map(Self::Initiation),
            RESPONSE => Response::read_from_bytes(bytes).ok().map(Self::Response),
            COOKIE_REPLY => CookieReply::read_from_bytes(bytes).ok().map(Self::CookieReply),
            _ => None,
        }
    }
}
