//! Why packets are dropped, the counts for each reason, and the sink that takes dropped frames.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::tap::{Disposition, Layer, Tap};
use crate::tunnel::{Datagram, Inner, TunnelId};
use crate::{Frame, TunnelDrops};

macro_rules! drop_reasons {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        pub enum DropReason { $($(#[$doc])* $variant,)* }

        impl DropReason {
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            pub fn named(name: &str) -> Option<Self> {
                Self::ALL.iter().copied().find(|reason| reason.name() == name)
            }
        }
    };
}

drop_reasons! {
    /// Too short for its headers, or with impossible lengths.
    Malformed = "malformed",
    BadChecksum = "bad_checksum",
    /// For another MAC address or VLAN, or of a protocol that we do not handle.
    NotForUs = "not_for_us",
    /// The source or the destination is an address that may not cross a router.
    Martian = "martian",
    /// The packet arrived on an outside port, and is neither for a tunnel nor a reply to a NAT flow.
    Stranger = "stranger",
    /// The route back to the packet's source does not lead out of the port that it arrived on.
    WrongSource = "wrong_source",
    /// The packet would go from one port to another, or from a tunnel out of an outside port without NAT.
    NotForwarded = "not_forwarded",
    RelayOff = "relay_off",
    NoRoute = "no_route",
    /// The router cannot tell where the kernel would route the packet, or cannot do what that route asks for.
    RouteUnknown = "route_unknown",
    /// The host routed a tunnel's own datagram back into that tunnel.
    RoutingLoop = "routing_loop",
    ClosedPort = "closed_port",
    TtlExpired = "ttl_expired",
    TooBig = "too_big",
    /// The fragment overlaps or repeats another, or has an impossible length.
    BadFragment = "bad_fragment",
    /// The packet's other fragments did not come in time, or the reassembly table was full.
    FragmentsIncomplete = "fragments_incomplete",
    /// The peer's `Permit` or `Deny` rules forbid the packet.
    Denied = "denied",
    RateLimited = "rate_limited",
    /// Too many connections are open towards a peer that has rules.
    PolicyTableFull = "policy_table_full",
    /// Neither TCP, UDP, nor an ICMP query or error.
    NotTranslatable = "not_translatable",
    NoNatMapping = "no_nat_mapping",
    /// The peer has used up its share of the NAT's outside ports.
    NatPortsExhausted = "nat_ports_exhausted",
    NatTableFull = "nat_table_full",
    /// The outer header had an ECN congestion mark, and the inner packet's sender does not use ECN.
    Congestion = "congestion",
    /// The next hop did not answer, or too much was waiting for it.
    NoNeighbour = "no_neighbour",
    NoBuffer = "no_buffer",
    /// More packets came than the threads could process.
    Overload = "overload",
    /// The device or socket was full, down or closed.
    SendFailed = "send_failed",
    /// The TCP connection that carries a tunnel closed before the datagram was sent or received whole.
    ConnectionClosed = "connection_closed",
    UnknownMessage = "unknown_message",
    UnknownSession = "unknown_session",
    SessionExpired = "session_expired",
    BadTag = "bad_tag",
    Replayed = "replayed",
    /// The source is not among the sending peer's allowed IPs.
    SourceNotAllowed = "source_not_allowed",
    NoEndpoint = "no_endpoint",
    /// The packet waited for a handshake that did not come in time.
    NoSession = "no_session",
    HandshakeQueueFull = "handshake_queue_full",
    /// A handshake message that was made for another public key than ours.
    BadMac1 = "bad_mac1",
    /// Answered with a cookie, because we are under load.
    CookieNeeded = "cookie_needed",
    /// One of our own replies that anyone can provoke, such as a cookie reply, found too many others waiting.
    ReplyQueueFull = "reply_queue_full",
    HandshakeRateLimited = "handshake_rate_limited",
    UnknownPeer = "unknown_peer",
    /// A handshake message that does not decrypt, as when preshared keys differ.
    BadHandshake = "bad_handshake",
    /// A replayed initiation, or a peer whose clock stepped back.
    StaleTimestamp = "stale_timestamp",
    /// A packet for a peer that is disabled or has expired, or a handshake from it.
    PeerDisabled = "peer_disabled",
    /// A packet for an IPsec tunnel that has no SA to send it on.
    NoSa = "no_sa",
    /// An inner packet that an IPsec tunnel's traffic selectors do not cover.
    OutsideSelectors = "outside_selectors",
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(from = "Vec<u64>", into = "Vec<u64>")]
pub struct Drops([u64; DropReason::ALL.len()]);

impl From<Vec<u64>> for Drops {
    fn from(counts: Vec<u64>) -> Self {
        Self(counts.try_into().unwrap_or([0; _]))
    }
}

impl From<Drops> for Vec<u64> {
    fn from(drops: Drops) -> Self {
        drops.0.into()
    }
}

impl Default for Drops {
    fn default() -> Self {
        Self([0; _])
    }
}

impl Drops {
    #[inline]
    pub fn add(&mut self, reason: DropReason, packets: usize) {
        self.0[reason as usize] += packets as u64;
    }

    pub fn merge(&mut self, other: &Self) {
        self.0.iter_mut().zip(other.0).for_each(|(ours, theirs)| *ours += theirs);
    }

    pub fn get(&self, reason: DropReason) -> u64 {
        self.0[reason as usize]
    }

    /// Each reason whose count is not zero, with that count.
    pub fn iter(&self) -> impl Iterator<Item = (DropReason, u64)> {
        DropReason::ALL.iter().copied().zip(self.0).filter(|(_, packets)| *packets > 0)
    }
}

impl std::fmt::Debug for Drops {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.debug_map().entries(self.iter()).finish()
    }
}

/// Collects one thread's finished frames, so that their buffers are recycled in batches.
///
/// Where a packet's tunnel is known, drop it with `discard_inner`, `discard_for` or `count_for`, which also count it
/// for that tunnel. Do not use them if the tunnel may have been removed since, as its identifier may then be another
/// peer's.
#[derive(Default)]
pub struct DropSink {
    pub drops: Drops,
    pub by_tunnel: TunnelDrops,
    pub tap: Option<Arc<dyn Tap>>,
    frames: Vec<Frame>,
}

impl DropSink {
    #[cold]
    pub fn discard(&mut self, frame: Frame, reason: DropReason) {
        self.discard_as(Layer::Router, frame, reason);
    }

    #[cold]
    pub fn discard_datagram(&mut self, datagram: Datagram, reason: DropReason) {
        self.discard_as(Layer::Outer(datagram.path), datagram.frame, reason);
    }

    #[cold]
    pub fn discard_inner(&mut self, packet: Inner, reason: DropReason) {
        self.by_tunnel.add(packet.tunnel, reason, 1);
        self.discard_as(Layer::Inner(packet.tunnel), packet.frame, reason);
    }

    /// As `discard`, for a packet that came out of `tunnel` or was to go into it.
    #[cold]
    pub fn discard_for(&mut self, tunnel: TunnelId, frame: Frame, reason: DropReason) {
        self.by_tunnel.add(tunnel, reason, 1);
        self.discard(frame, reason);
    }

    /// Counts dropped packets of `tunnel` that have no frame.
    #[cold]
    pub fn count_for(&mut self, tunnel: TunnelId, reason: DropReason, packets: usize) {
        self.by_tunnel.add(tunnel, reason, packets);
        self.drops.add(reason, packets);
    }

    /// Counts the packet only for the gateway as a whole, whatever its layer.
    #[inline]
    pub fn discard_as(&mut self, layer: Layer, frame: Frame, reason: DropReason) {
        self.discard_bytes(layer, &frame, reason);
        self.frames.push(frame);
    }

    /// As `discard_as`, for a packet that is no longer in a frame.
    #[inline]
    pub fn discard_bytes(&mut self, layer: Layer, bytes: &[u8], reason: DropReason) {
        if let Some(tap) = &self.tap {
            tap.see(layer, Disposition::Dropped(reason), bytes);
        }
        self.drops.add(reason, 1);
    }

    /// Takes a frame that was consumed and not dropped, such as an ARP request.
    #[inline]
    pub fn recycle(&mut self, frame: Frame) {
        self.frames.push(frame);
    }

    pub fn flush(&mut self) {
        Frame::recycle(&mut self.frames);
    }
}
