//! The load generator: a set of real WireGuard or ESP peers. It makes a round's frames before the timing starts.

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use etherparse::{SlicedPacket, TransportSlice};
use lanegate_packet::ethernet::HEADER_LEN;

use super::network::*;
use super::setup::{Case, Protocol, Setup, Workload};
use super::testbed::Testbed;
use crate::esp_peer;
use crate::initiator::{self, Initiator, receiver_index};

/// How many hosts are behind the first loaded peer. Further flows differ in their ports.
const HOSTS: usize = 32_768;
const FIRST_PORT: u16 = 10_000;
pub const DISCARD_PORT: u16 = 9;
/// The test data starts with two numbers of four bytes.
pub const NUMBERS_LEN: usize = 8;
/// Handshakes in flight at once: few enough that no gateway counts as under load and asks for cookies.
const HANDSHAKE_WINDOW: usize = 16;
const RETRY_AFTER: Duration = Duration::from_millis(300);
const MAX_TRIES: u32 = 40;
/// Sessions are renewed at this age, because a gateway stops using one after three minutes.
const SESSION_LIFE: Duration = Duration::from_secs(120);
/// Our indices have the peer's number in this many low bits.
const PEER_BITS: u32 = 20;

/// The length of the IP and UDP headers.
pub const fn headers_len(is_ipv6: bool) -> usize {
    if is_ipv6 { 48 } else { 28 }
}

pub fn peer_of_index(index: u32) -> usize {
    index as usize & ((1 << PEER_BITS) - 1)
}

/// The peer that the data message in an untagged IPv4 frame is for. Fixed offsets, as this runs within the timing.
pub fn receiving_peer(frame: &[u8]) -> Option<usize> {
    let message = frame.get(HEADER_LEN + headers_len(false)..)?;
    let is_data = frame[12..14] == [8, 0] && message.starts_with(&[4, 0, 0, 0]);
    receiver_index(message).filter(|_| is_data).map(peer_of_index)
}

pub fn udp_payload(frame: &[u8]) -> Option<&[u8]> {
    match SlicedPacket::from_ethernet(frame).ok()?.transport? {
        TransportSlice::Udp(udp) => Some(udp.payload()),
        _ => None,
    }
}

pub enum Session {
    WireGuard(Box<initiator::Session>),
    Esp(esp_peer::Session),
}

impl Session {
    fn seal(&mut self, packet: &[u8], mtu: usize) -> Vec<u8> {
        match self {
            Self::WireGuard(session) => session.seal(packet, mtu),
            Self::Esp(session) => session.seal(packet),
        }
    }

    pub fn peek<'a>(&self, start: &'a mut [u8]) -> Option<&'a [u8]> {
        match self {
            Self::WireGuard(session) => session.peek(start),
            Self::Esp(session) => session.peek(start),
        }
    }

    pub fn open(&self, message: &[u8]) -> Option<Vec<u8>> {
        match self {
            Self::WireGuard(session) => session.open(message),
            Self::Esp(session) => session.open(message),
        }
    }
}

pub struct InputFrame {
    span: Range<usize>,
    pub flow: u32,
    pub packet_len: u16,
    /// Whether this is the server's reply to a flow that the NAT has translated.
    pub is_reply: bool,
    /// What RSS would hash to choose a queue: the peer if the frame is encrypted, or else the flow.
    pub rss_hash: u32,
}

/// One round's frames. Each packet's data starts with the round's number and its own.
#[derive(Default)]
pub struct RoundInput {
    bytes: Vec<u8>,
    pub items: Vec<InputFrame>,
    pub round: u32,
    /// The side on which the frames enter the gateway.
    pub side: usize,
    /// Initiations, to be sent to the outside port at intervals during the round.
    pub probes: Vec<Vec<u8>>,
}

impl RoundInput {
    pub fn frame(&self, number: usize) -> &[u8] {
        &self.bytes[self.items[number].span.clone()]
    }
}

#[derive(Default)]
pub struct Traffic {
    pub macs: Macs,
    pub setup: Setup,
    /// By flow, the source that the NAT has given it. An IPv6 address is held as its [`ipv4_part`].
    pub translated: HashMap<u32, SocketAddrV4>,
    pub sessions: HashMap<usize, Session>,
    connected: Option<Instant>,
    flows_seen: usize,
    rounds: u32,
}

impl Traffic {
    pub fn new(setup: &Setup, macs: Macs) -> Self {
        let esp_session =
            |peer| Some((peer, Session::Esp(esp_peer::Session::new(peer, setup.protocol.aes_key_len()?))));
        let sessions = (RELAY_TARGET..FIRST_LOADED + setup.peers).map_while(esp_session).collect();
        Self { macs, setup: setup.clone(), sessions, ..Self::default() }
    }

    /// The session of a message that the gateway has sent.
    pub fn session_of(&self, message: &[u8]) -> Option<&Session> {
        let spi = || message.first_chunk().map(|spi| u32::from_be_bytes(*spi));
        let index = if self.setup.protocol == Protocol::Wireguard { receiver_index(message) } else { spi() };
        self.sessions.get(&peer_of_index(index?))
    }

    fn encapsulate(&self, peer: usize, message: &[u8], frames: &mut Vec<u8>) -> Result<()> {
        let is_ipv6 = self.setup.is_ipv6_outside(peer);
        let from = (in_version(endpoint(peer), is_ipv6), FIRST_PORT + peer as u16);
        let to = (in_version(GATEWAY_ADDRESSES[OUTSIDE], is_ipv6), LISTEN_PORT);
        self.macs.write_header(OUTSIDE, self.setup.vlan(OUTSIDE), is_ipv6, frames);
        if let Some(Session::Esp(_)) = self.sessions.get(&peer) {
            return Ok(ip_builder(from.0, to.0, 64)?.write(frames, esp_peer::IP_PROTOCOL.into(), message)?);
        }
        write_udp(from.into(), to.into(), 64, message, frames)
    }

    fn frame(&self, peer: usize, message: &[u8]) -> Result<Vec<u8>> {
        let mut frame = Vec::new();
        self.encapsulate(peer, message, &mut frame).map(|()| frame)
    }

    fn initiation(&self, peer: usize) -> Result<(Initiator, u32, Vec<u8>)> {
        let index = fastrand::u32(..) << PEER_BITS | peer as u32;
        let (initiator, message) = Initiator::new(peer as u32, index)?;
        Ok((initiator, index, self.frame(peer, &message)?))
    }

    fn keepalive(&mut self, peer: usize) -> Result<Vec<u8>> {
        let message =
            self.sessions.get_mut(&peer).context("there is no session")?.seal(&[], self.setup.tunnel_mtu);
        self.frame(peer, &message)
    }

    /// Gives every peer a fresh enough session, and sends keepalives so that the gateway starts no handshake itself.
    pub fn refresh_sessions(&mut self, testbed: &mut dyn Testbed) -> Result<()> {
        // ESP's keys are fixed, and it has no keepalive.
        let all = RELAY_TARGET..if self.setup.protocol == Protocol::Wireguard {
            FIRST_LOADED + self.setup.peers
        } else {
            0
        };
        if self.connected.is_none_or(|since| since.elapsed() > SESSION_LIFE) {
            self.connected = Some(Instant::now());
            self.connect(all.clone(), testbed)?;
        }
        for some in all.collect::<Vec<_>>().chunks(128) {
            testbed.exchange(&some.iter().map(|peer| self.keepalive(*peer)).collect::<Result<Vec<_>>>()?)?;
        }
        std::thread::sleep(Duration::from_millis(2));
        testbed.exchange(&[]).map(drop)
    }

    fn connect(&mut self, mut waiting: Range<usize>, testbed: &mut dyn Testbed) -> Result<()> {
        // By our index: the handshake, when it was sent, and which try it is.
        let mut attempts: HashMap<u32, (Initiator, Instant, u32)> = HashMap::new();
        let mut outgoing = Vec::new();
        while !waiting.is_empty() || !attempts.is_empty() {
            // Retry, because the links may not be up yet.
            let overdue = attempts.extract_if(|_, (_, sent, _)| sent.elapsed() > RETRY_AFTER);
            let mut due: Vec<_> = overdue.map(|(index, (.., tries))| (peer_of_index(index), tries)).collect();
            let room = HANDSHAKE_WINDOW - attempts.len() - due.len();
            due.extend(waiting.by_ref().take(room).map(|peer| (peer, 0)));
            for (peer, tries) in due {
                ensure!(tries < MAX_TRIES, "the gateway does not answer the handshake");
                let (initiator, index, frame) = self.initiation(peer)?;
                attempts.insert(index, (initiator, Instant::now(), tries + 1));
                outgoing.push(frame);
            }
            for frame in testbed.exchange(&std::mem::take(&mut outgoing))? {
                let Some(response @ [2, ..]) = udp_payload(&frame) else { continue };
                let Some(index) = receiver_index(response) else { continue };
                let Some((initiator, ..)) = attempts.remove(&index) else { continue };
                let session = initiator.finish(response.try_into()?)?;
                self.sessions.insert(peer_of_index(index), Session::WireGuard(session.into()));
                outgoing.push(self.keepalive(peer_of_index(index))?);
            }
        }
        testbed.exchange(&outgoing).map(drop)
    }

    fn peer_of(&self, flow: usize) -> usize {
        FIRST_LOADED + flow % self.setup.peers
    }

    /// Appends the IP packet of `item` to `bytes`. `translated` replaces the peer's end of the flow, as a NAT would.
    pub fn packet(
        &self,
        case: Case,
        (round, number, item): (u32, u32, &InputFrame),
        ttl: u8,
        translated: Option<SocketAddr>,
        bytes: &mut Vec<u8>,
    ) -> Result<()> {
        const FILLING: [u8; 1500] = [0x5a; 1500];
        let first_host =
            |peer: usize| prefix(peer).map_or(0, |it| it.addr().to_bits() + u32::from(peer == FIRST_LOADED));
        let peer = self.peer_of(item.flow as usize);
        let own_flow = item.flow as usize / self.setup.peers;
        let host = if peer == FIRST_LOADED { own_flow % HOSTS } else { 0 };
        let remote = Ipv4Addr::from_bits(first_host(peer) + host as u32);
        let (from, to) = match case {
            Case::Encrypt => (LOAD_ADDRESSES[INSIDE], remote),
            Case::Decrypt => (remote, LOAD_ADDRESSES[INSIDE]),
            Case::Relay => (remote, Ipv4Addr::from_bits(first_host(RELAY_TARGET))),
            Case::Nat | Case::NatMillion | Case::RemoteAccess => (remote, SERVER),
        };
        let port = FIRST_PORT + (own_flow % HOSTS + own_flow / HOSTS) as u16;
        let is_ipv6 = self.setup.is_ipv6_inside(item.flow as usize);
        let from = translated.unwrap_or((in_version(from, is_ipv6), port).into());
        let to = (in_version(to, is_ipv6), DISCARD_PORT).into();
        let (from, to) = if item.is_reply { (to, from) } else { (from, to) };
        let filling =
            &FILLING[..usize::from(item.packet_len).saturating_sub(headers_len(is_ipv6) + NUMBERS_LEN)];
        write_udp(from, to, ttl, &[&round.to_be_bytes(), &number.to_be_bytes(), filling].concat(), bytes)
    }

    /// One frame of a flow through the NAT: from its peer, or with the flow's `translated` source, the server's reply.
    pub fn nat_frame(
        &mut self,
        flow: usize,
        packet_len: u16,
        translated: Option<SocketAddr>,
    ) -> Result<Vec<u8>> {
        let item = InputFrame {
            span: 0..0,
            flow: flow as u32,
            packet_len,
            is_reply: translated.is_some(),
            rss_hash: 0,
        };
        let (peer, mut bytes) = (self.peer_of(flow), Vec::new());
        if item.is_reply {
            self.macs.write_header(OUTSIDE, None, false, &mut bytes);
        }
        self.packet(Case::Nat, (0, 0, &item), 64, translated, &mut bytes)?;
        if item.is_reply {
            return Ok(bytes);
        }
        let message =
            self.sessions.get_mut(&peer).context("there is no session")?.seal(&bytes, self.setup.tunnel_mtu);
        self.frame(peer, &message)
    }

    /// Whether every flow of the workload has been sent once.
    pub fn has_seen_all(&self, workload: &Workload) -> bool {
        self.flows_seen >= workload.flows
    }

    /// Makes the next round's `count` frames. Each flow comes once before any is drawn at random.
    pub fn generate(
        &mut self,
        input: &mut RoundInput,
        workload: &Workload,
        count: usize,
        with_probes: bool,
    ) -> Result<()> {
        self.rounds += 1;
        input.round = self.rounds;
        input.side = if workload.case == Case::Encrypt { INSIDE } else { OUTSIDE };
        input.bytes.clear();
        input.items.clear();
        let mut packet = Vec::new();
        for number in 0..count as u32 {
            let flow =
                if self.has_seen_all(workload) { fastrand::usize(..workload.flows) } else { self.flows_seen };
            self.flows_seen += usize::from(flow == self.flows_seen);
            let start = input.bytes.len();
            let peer = self.peer_of(flow);
            let packet_len = workload.frames.random_packet_len() as u16;
            let rss_hash = if input.side == INSIDE { flow } else { peer - FIRST_LOADED } as u32;
            let is_ipv6 = self.setup.is_ipv6_inside(flow);
            let replied_to = self.translated.get(&(flow as u32)).filter(|_| fastrand::bool());
            let replied_to = replied_to.map(|it| (in_version(*it.ip(), is_ipv6), it.port()).into());
            let item = InputFrame {
                span: 0..0,
                flow: flow as u32,
                packet_len,
                is_reply: replied_to.is_some(),
                rss_hash,
            };
            packet.clear();
            self.packet(workload.case, (input.round, number, &item), 64, replied_to, &mut packet)?;
            if input.side == INSIDE || item.is_reply {
                self.macs.write_header(input.side, self.setup.vlan(input.side), is_ipv6, &mut input.bytes);
                input.bytes.extend_from_slice(&packet);
            } else {
                let message = self
                    .sessions
                    .get_mut(&peer)
                    .context("there is no session")?
                    .seal(&packet, self.setup.tunnel_mtu);
                self.encapsulate(peer, &message, &mut input.bytes)?;
            }
            input.items.push(InputFrame { span: start..input.bytes.len(), ..item });
        }
        let probe_peers = (0..PROBE_PEERS).filter(|_| with_probes);
        input.probes = probe_peers.map(|peer| Ok(self.initiation(peer)?.2)).collect::<Result<_>>()?;
        Ok(())
    }
}
