//! Reads what the kernel tells of its SAs and policies, in events and in dumps.

use std::net::IpAddr;

use ipnet::IpNet;
use lanegate_esp::{IN_UDP, IP_PROTOCOL, Keys, NATIVE, PortMask, Sa, Selector, Suite, Usage};
use lanegate_packet::Path;
use zerocopy::FromBytes;

use super::abi::{self, attribute, kind};
use crate::host::netlink::Attributes;

const ALGORITHM_NAME_LEN: usize = 64;
const TAG_BITS: u32 = 128;
const SUITES: &str =
    "choose aes128gcm16, aes256gcm16, chacha20poly1305, or AES-CBC with sha256 in esp_proposals";
const ZERO_KEYS: &str =
    "the kernel hides its keys, as under `lockdown=confidentiality`; use `lockdown=integrity`";

/// What the kernel finds an SA by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SaAddress {
    pub destination: IpAddr,
    pub spi: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Direction {
    In,
    Out,
}

pub struct KernelSa {
    pub address: SaAddress,
    pub source: IpAddr,
    pub interface_id: u32,
    /// The source port and the destination port, for ESP in UDP.
    pub udp_ports: Option<[u16; 2]>,
    /// An error is a sentence on why Lanegate cannot carry the SA.
    pub keys: Result<Keys, String>,
    /// The kernel has counted packets of it, or has been told of some.
    pub is_used: bool,
    copies_dscp: bool,
    pub(super) info: abi::SaInfo,
    /// `None` if the SA has the old kind of replay state, which has no bitmap of its own.
    pub(super) replay_bitmap: Option<abi::ReplayBitmap>,
}

/// Which SAs a policy is for.
#[derive(Clone, Copy)]
pub struct Template {
    /// The SPI is zero in an inbound policy, and in an outbound one that waits for its first packet.
    pub address: SaAddress,
    pub reqid: u32,
    pub(super) raw: abi::Template,
}

pub struct KernelPolicy {
    pub interface_id: u32,
    pub direction: Direction,
    pub selector: Selector,
    /// `None` if the policy protects nothing. An error is a sentence on why Lanegate cannot follow it.
    pub template: Result<Option<Template>, String>,
    pub(super) info: abi::PolicyInfo,
}

pub enum Message {
    Sa(Box<KernelSa>),
    SaDeleted(Box<KernelSa>),
    /// The kernel has deleted the SA at its hard limit. It comes with its interface id.
    SaExpired(SaAddress, u32),
    Policy(Box<KernelPolicy>),
    /// The policy's index, and its interface id.
    PolicyDeleted(u32, u32),
    /// Any SAs or policies may be gone.
    Flushed,
    /// Ends the reply to the request with this sequence number, with zero or a negative errno.
    End {
        sequence: u32,
        code: i32,
    },
}

impl KernelSa {
    pub fn reqid(&self) -> u32 {
        self.info.reqid
    }

    /// Our own UDP port, for ESP in UDP.
    pub fn local_port(&self, direction: Direction) -> Option<u16> {
        self.udp_ports.map(|ports| ports[usize::from(direction == Direction::In)])
    }

    pub fn settings(&self, direction: Direction) -> Option<Sa> {
        let (abi::SaInfo { limits, flags, replay_window, .. }, far) =
            (self.info, usize::from(direction == Direction::Out));
        let ends = [self.source, self.address.destination];
        let (port, via) = self.udp_ports.map_or((0, NATIVE), |ports| (ports[far], IN_UDP));
        Some(Sa {
            spi: self.address.spi,
            keys: self.keys.as_ref().ok()?.clone(),
            path: Path { remote: ends[far].into(), local: ends[1 - far].into(), link: 0, port, via },
            has_esn: flags & abi::FLAG_ESN != 0,
            checks_replay: self.replay_bitmap.map_or(replay_window.into(), |it| it.window) != 0,
            copies_ecn: flags & abi::FLAG_NO_ECN == 0,
            copies_dscp: self.copies_dscp,
            soft_limit: Usage { packets: limits.soft_packets, bytes: limits.soft_bytes },
            hard_limit: Usage { packets: limits.hard_packets, bytes: limits.hard_bytes },
        })
    }
}

impl KernelPolicy {
    pub fn index(&self) -> u32 {
        self.info.index
    }

    /// The lowest wins.
    pub fn priority(&self) -> u32 {
        self.info.priority
    }
}

fn interface_id(attributes: Attributes) -> u32 {
    attributes.get(attribute::INTERFACE_ID).unwrap_or(0)
}

/// The first feature in use that Lanegate lacks, with the setting of swanctl.conf that asks for it.
fn unsupported(attributes: Attributes, mode: u8) -> Result<(), String> {
    let has = |kind| attributes.bytes(kind).is_some();
    let features = [
        (mode != abi::TUNNEL_MODE, "another mode than tunnel mode", "mode"),
        (has(attribute::MARK), "a mark", "mark_in and mark_out"),
        (has(attribute::SECURITY_CONTEXT), "a security label", "label"),
        (has(attribute::TFC_PADDING), "TFC padding", "tfc_padding"),
        (has(attribute::OFFLOAD_DEVICE), "offload to a NIC", "hw_offload"),
    ];
    let found = features.into_iter().find(|(is_used, ..)| *is_used);
    found.map_or(Ok(()), |(_, feature, setting)| Err(lacking(feature, &format!("remove {setting}"))))
}

fn lacking(feature: &str, cure: &str) -> String {
    format!("the IKE daemon has negotiated {feature}, which Lanegate does not support; {cure}")
}

/// An `xfrm_algo`, or with `has_tag` one of the two structures that also have the tag's length.
struct Algorithm<'a> {
    name: String,
    tag_bits: u32,
    key: &'a [u8],
}

impl<'a> Algorithm<'a> {
    fn read(bytes: &'a [u8], has_tag: bool) -> Option<Self> {
        let (name, rest) = bytes.split_first_chunk::<ALGORITHM_NAME_LEN>()?;
        let (key_bits, rest) = u32::read_from_prefix(rest).ok()?;
        let (tag_bits, rest) = if has_tag { u32::read_from_prefix(rest).ok()? } else { (0, rest) };
        let name = name.split(|byte| *byte == 0).next()?.escape_ascii().to_string();
        Some(Self { name, tag_bits, key: rest.get(..key_bits as usize / 8)? })
    }

    fn describe(&self) -> String {
        let tag = if self.tag_bits == 0 { String::new() } else { format!(" and a tag of {}", self.tag_bits) };
        format!("{} with {} bits of key material{tag}", self.name, 8 * self.key.len())
    }
}

/// `None` for an SA that has only its SPI so far.
fn keys(attributes: Attributes) -> Option<Result<Keys, String>> {
    let read = |kind, has_tag| Algorithm::read(attributes.bytes(kind)?, has_tag);
    let cipher = read(attribute::AEAD, true).or_else(|| read(attribute::CIPHER, false))?;
    let mac = read(attribute::TRUNCATED_MAC, true);
    let suite = match (&*cipher.name, cipher.tag_bits, mac.as_ref().map(|mac| (&*mac.name, mac.tag_bits))) {
        ("rfc4106(gcm(aes))", TAG_BITS, None) => Some(Suite::AesGcm),
        ("rfc7539esp(chacha20,poly1305)", TAG_BITS, None) => Some(Suite::ChaCha20Poly1305),
        ("cbc(aes)", 0, Some(("hmac(sha256)", TAG_BITS))) => Some(Suite::AesCbcHmacSha256),
        _ => None,
    };
    let keys = suite.and_then(|suite| Keys::new(suite, cipher.key, mac.as_ref().map_or(&[], |mac| mac.key)));
    let parts = || [&cipher].into_iter().chain(&mac);
    Some(match keys {
        None => Err(lacking(&parts().map(Algorithm::describe).collect::<Vec<_>>().join(", and "), SUITES)),
        Some(_) if parts().any(|part| part.key.iter().all(|byte| *byte == 0)) => Err(ZERO_KEYS.into()),
        Some(keys) => Ok(keys),
    })
}

fn sa_address(info: &abi::SaInfo) -> Option<SaAddress> {
    let destination = info.id.destination.ip(info.family).filter(|_| info.id.protocol == IP_PROTOCOL)?;
    Some(SaAddress { destination, spi: info.id.spi.get() })
}

fn sa(info: abi::SaInfo, attributes: Attributes) -> Option<Box<KernelSa>> {
    let encapsulation = attributes.get::<abi::Encapsulation>(attribute::ENCAPSULATION);
    let is_in_tcp = encapsulation.is_some_and(|it| it.kind != abi::ESP_IN_UDP);
    let transport = if is_in_tcp { Err(lacking("ESP in TCP", "let it use UDP")) } else { Ok(()) };
    let replay_bitmap = attributes.get::<abi::ReplayBitmap>(attribute::REPLAY_BITMAP);
    let numbers = match replay_bitmap {
        Some(it) => it.sent | it.sent_high | it.received | it.received_high,
        None => attributes.get(attribute::REPLAY).map_or(0, |it: abi::Replay| it.sent | it.received),
    };
    Some(Box::new(KernelSa {
        address: sa_address(&info)?,
        source: info.source.ip(info.family)?,
        interface_id: interface_id(attributes),
        udp_ports: encapsulation.map(|it| [it.source_port.get(), it.destination_port.get()]),
        keys: transport.and(unsupported(attributes, info.mode)).and(keys(attributes)?),
        is_used: numbers != 0 || info.usage.packets != 0,
        copies_dscp: attributes
            .get(attribute::EXTRA_FLAGS)
            .is_none_or(|it: u32| it & abi::EXTRA_FLAG_NO_DSCP == 0),
        info,
        replay_bitmap,
    }))
}

fn selector(raw: &abi::Selector) -> Option<Selector> {
    let prefix =
        |address: abi::Address, len| IpNet::new(address.ip(raw.family)?, len).ok().map(|it| it.trunc());
    Some(Selector {
        source: prefix(raw.source, raw.source_len)?,
        destination: prefix(raw.destination, raw.destination_len)?,
        protocol: raw.protocol,
        source_port: PortMask { port: raw.source_port.get(), mask: raw.source_port_mask.get() },
        destination_port: PortMask {
            port: raw.destination_port.get(),
            mask: raw.destination_port_mask.get(),
        },
    })
}

fn template(info: &abi::PolicyInfo, attributes: Attributes) -> Result<Option<Template>, String> {
    let templates = attributes.bytes(attribute::TEMPLATES).filter(|_| info.action == abi::ACTION_ALLOW);
    let Some(Ok((raw, others))) = templates.map(abi::Template::read_from_prefix) else { return Ok(None) };
    if !others.is_empty() || raw.id.protocol != IP_PROTOCOL {
        return Err(lacking("IPComp or AH", "remove ipcomp and ah_proposals"));
    }
    if info.selector.link != 0 {
        return Err(lacking("a policy for one link", "remove interface"));
    }
    unsupported(attributes, raw.mode)?;
    let address = |destination| SaAddress { destination, spi: raw.id.spi.get() };
    Ok(raw.id.destination.ip(raw.family).map(|ip| Template { address: address(ip), reqid: raw.reqid, raw }))
}

/// `None` for a forwarding policy, as the IKE daemon makes those like the inbound ones, and for a socket's policy.
fn policy(info: abi::PolicyInfo, attributes: Attributes) -> Option<Box<KernelPolicy>> {
    let direction = match info.direction {
        abi::DIRECTION_IN => Direction::In,
        abi::DIRECTION_OUT => Direction::Out,
        _ => return None,
    };
    let (interface_id, template) = (interface_id(attributes), template(&info, attributes));
    Some(Box::new(KernelPolicy {
        interface_id,
        direction,
        selector: selector(&info.selector)?,
        template,
        info,
    }))
}

fn split<T: FromBytes>(body: &[u8]) -> Option<(T, Attributes<'_>)> {
    T::read_from_prefix(body).ok().map(|(fixed, rest)| (fixed, Attributes(rest)))
}

fn message(header: abi::Header, body: &[u8]) -> Option<Message> {
    match header.kind {
        kind::ERROR | kind::DONE => {
            split(body).map(|(code, _)| Message::End { sequence: header.sequence, code })
        }
        kind::NEW_SA | kind::UPDATE_SA => {
            split(body).and_then(|(info, rest)| sa(info, rest)).map(Message::Sa)
        }
        kind::DELETE_SA => {
            let (_, attributes) = split::<abi::SaId>(body)?;
            sa(attributes.get(attribute::SA)?, attributes).map(Message::SaDeleted)
        }
        kind::EXPIRE => {
            let (expiry, attributes) = split::<abi::SaExpiry>(body).filter(|(it, _)| it.is_hard != 0)?;
            Some(Message::SaExpired(sa_address(&expiry.sa)?, interface_id(attributes)))
        }
        kind::NEW_POLICY | kind::UPDATE_POLICY => {
            split(body).and_then(|(info, rest)| policy(info, rest)).map(Message::Policy)
        }
        kind::DELETE_POLICY => {
            let (_, attributes) = split::<abi::PolicyId>(body)?;
            let info: abi::PolicyInfo = attributes.get(attribute::POLICY)?;
            Some(Message::PolicyDeleted(info.index, interface_id(attributes)))
        }
        kind::EXPIRE_POLICY => {
            let (expiry, attributes) = split::<abi::PolicyExpiry>(body).filter(|(it, _)| it.is_hard != 0)?;
            Some(Message::PolicyDeleted(expiry.policy.index, interface_id(attributes)))
        }
        kind::FLUSH_SAS | kind::FLUSH_POLICIES => Some(Message::Flushed),
        _ => None,
    }
}

/// The messages of a netlink datagram that concern us.
pub fn read(mut datagram: &[u8]) -> impl Iterator<Item = Message> {
    let next = move || {
        let (header, _) = abi::Header::read_from_prefix(datagram).ok()?;
        let body = datagram.get(size_of::<abi::Header>()..header.len as usize)?;
        datagram = datagram.get((header.len as usize).next_multiple_of(4)..).unwrap_or_default();
        Some(message(header, body))
    };
    std::iter::from_fn(next).flatten()
}
