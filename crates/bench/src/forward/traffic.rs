//! The load as a set of real WireGuard peers. It makes a round's frames before the timing starts.

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use etherparse::{PacketBuilder, SlicedPacket, TransportSlice};
use lanegate_packet::ethernet::HEADER_LEN;
use lanegate_wireguard::PublicKey;

use super::network::*;
use super::rig::Rig;
use super::setup::{Case, Setup, Workload};
use crate::initiator::{Initiator, Session};

/// Behind the first peer. Further flows differ in their ports.
const HOSTS: usize = 32_768;
const FIRST_PORT: u16 = 10_000;
pub const DISCARD_PORT: u16 = 9;
pub const UDP_AND_IP_LEN: usize = 28;
/// Few enough that no gateway counts as under load and asks for cookies.
const HANDSHAKE_WINDOW: usize = 16;
const RETRY_AFTER: Duration = Duration::from_millis(300);
const MAX_TRIES: u32 = 40;
/// A gateway stops using a session after three minutes.
const SESSION_LIFE: Duration = Duration::from_secs(120);
/// Our indices have the peer's number in this many low bits.
const PEER_BITS: u32 = 20;

pub fn peer_of_index(index: [u8; 4]) -> usize {
    u32::from_le_bytes(index) as usize & ((1 << PEER_BITS) - 1)
}

/// The peer that the gateway's data message in `frame` is for. Fixed offsets, as this runs within the timing.
pub fn receiving_peer(frame: &[u8]) -> Option<usize> {
    let message = frame.get(HEADER_LEN + UDP_AND_IP_LEN..)?.strip_prefix(&[4, 0, 0, 0])?;
    Some(peer_of_index(*message.first_chunk()?)).filter(|_| frame[12..14] == [8, 0])
}

pub fn udp_payload(frame: &[u8]) -> Option<&[u8]> {
    match SlicedPacket::from_ethernet(frame).ok()?.transport? {
        TransportSlice::Udp(udp) => Some(udp.payload()),
        _ => None,
    }
}

pub struct Item {
    span: Range<usize>,
    pub flow: u32,
    pub packet_len: u16,
    /// What a NIC would hash: the peer if the frame is sealed, or else the flow.
    pub spread: u32,
}

/// One round's frames. Each packet's data starts with the round's number and its own.
#[derive(Default)]
pub struct Stock {
    bytes: Vec<u8>,
    pub items: Vec<Item>,
    pub round: u32,
    /// Where they go in.
    pub side: usize,
    /// Initiations of the visitors, to be sent now and then on the outside.
    pub visits: Vec<Vec<u8>>,
}

impl Stock {
    pub fn frame(&self, number: usize) -> &[u8] {
        &self.bytes[self.items[number].span.clone()]
    }
}

pub struct Traffic {
    pub macs: Macs,
    peers: usize,
    mtu: usize,
    gateway: PublicKey,
    pub sessions: HashMap<usize, Session>,
    connected: Option<Instant>,
    flows_seen: usize,
    rounds: u32,
}

impl Traffic {
    pub fn new(setup: &Setup, macs: Macs) -> Result<Self> {
        let (gateway, sessions) = (crate::peers::public(&gateway_key())?, HashMap::new());
        Ok(Self {
            macs,
            peers: setup.peers,
            mtu: setup.tunnel_mtu,
            gateway,
            sessions,
            connected: None,
            flows_seen: 0,
            rounds: 0,
        })
    }

    fn carry(&self, peer: usize, message: &[u8], frames: &mut Vec<u8>) -> Result<()> {
        self.macs.carry(SocketAddrV4::new(endpoint(peer), FIRST_PORT + peer as u16), message, frames)
    }

    fn frame(&self, peer: usize, message: &[u8]) -> Result<Vec<u8>> {
        let mut frame = Vec::new();
        self.carry(peer, message, &mut frame).map(|()| frame)
    }

    fn initiation(&self, peer: usize) -> Result<(Initiator, u32, Vec<u8>)> {
        let index = fastrand::u32(..) << PEER_BITS | peer as u32;
        let (initiator, message) = Initiator::new(peer_key(peer).expose(), &self.gateway.0, index)?;
        Ok((initiator, index, self.frame(peer, &message)?))
    }

    fn keepalive(&mut self, peer: usize) -> Result<Vec<u8>> {
        let message = self.sessions.get_mut(&peer).context("there is no session")?.seal(&[], self.mtu);
        self.frame(peer, &message)
    }

    /// Sees to it that every peer has a session, and that the gateway has no reason to doubt it.
    pub fn greet(&mut self, rig: &mut dyn Rig) -> Result<()> {
        let all = RELAY_TARGET..FIRST_LOADED + self.peers;
        if self.connected.is_none_or(|since| since.elapsed() > SESSION_LIFE) {
            self.connected = Some(Instant::now());
            self.connect(all.clone(), rig)?;
        }
        for some in all.collect::<Vec<_>>().chunks(128) {
            rig.exchange(&some.iter().map(|peer| self.keepalive(*peer)).collect::<Result<Vec<_>>>()?)?;
        }
        std::thread::sleep(Duration::from_millis(2));
        rig.exchange(&[]).map(drop)
    }

    fn connect(&mut self, mut waiting: Range<usize>, rig: &mut dyn Rig) -> Result<()> {
        let (mut attempts, mut outgoing) = (HashMap::<u32, (Initiator, Instant, u32)>::new(), Vec::new());
        while !waiting.is_empty() || !attempts.is_empty() {
            // The links may not be up yet.
            let overdue = attempts.extract_if(|_, (_, sent, _)| sent.elapsed() > RETRY_AFTER);
            let mut due: Vec<_> =
                overdue.map(|(index, (.., tries))| (peer_of_index(index.to_le_bytes()), tries)).collect();
            due.extend(
                waiting.by_ref().take(HANDSHAKE_WINDOW - attempts.len() - due.len()).map(|peer| (peer, 0)),
            );
            for (peer, tries) in due {
                ensure!(tries < MAX_TRIES, "the gateway does not answer the handshake");
                let (initiator, index, frame) = self.initiation(peer)?;
                attempts.insert(index, (initiator, Instant::now(), tries + 1));
                outgoing.push(frame);
            }
            for frame in rig.exchange(&std::mem::take(&mut outgoing))? {
                let Some(response @ [2, _, _, _, _, _, _, _, a, b, c, d, ..]) = udp_payload(&frame) else {
                    continue;
                };
                let index = [*a, *b, *c, *d];
                let Some((initiator, ..)) = attempts.remove(&u32::from_le_bytes(index)) else { continue };
                self.sessions.insert(peer_of_index(index), initiator.finish(response.try_into()?)?);
                outgoing.push(self.keepalive(peer_of_index(index))?);
            }
        }
        rig.exchange(&outgoing).map(drop)
    }

    fn peer_of(&self, flow: usize) -> usize {
        FIRST_LOADED + flow % self.peers
    }

    /// Appends a flow's IP packet. A NAT changes its source.
    pub fn packet(
        &self,
        case: Case,
        (round, number, item): (u32, u32, &Item),
        ttl: u8,
        source: Option<SocketAddrV4>,
        bytes: &mut Vec<u8>,
    ) -> Result<()> {
        const FILLING: [u8; 1500] = [0x5a; 1500];
        let first_host =
            |peer: usize| prefix(peer).map_or(0, |it| it.addr().to_bits() + u32::from(peer == FIRST_LOADED));
        let (peer, own_flow) = (self.peer_of(item.flow as usize), item.flow as usize / self.peers);
        let host = if peer == FIRST_LOADED { own_flow % HOSTS } else { 0 };
        let remote = Ipv4Addr::from_bits(first_host(peer) + host as u32);
        let (from, to) = match case {
            Case::Encrypt => (LOAD_ADDRESSES[INSIDE], remote),
            Case::Decrypt => (remote, LOAD_ADDRESSES[INSIDE]),
            Case::Relay => (remote, Ipv4Addr::from_bits(first_host(RELAY_TARGET))),
            Case::Nat | Case::NatMillion => (remote, SERVER),
        };
        let from = source
            .unwrap_or(SocketAddrV4::new(from, FIRST_PORT + (own_flow % HOSTS + own_flow / HOSTS) as u16));
        let data = [
            &round.to_be_bytes()[..],
            &number.to_be_bytes(),
            &FILLING[..usize::from(item.packet_len) - UDP_AND_IP_LEN - 8],
        ];
        let udp = PacketBuilder::ipv4(from.ip().octets(), to.octets(), ttl).udp(from.port(), DISCARD_PORT);
        Ok(udp.write(bytes, &data.concat())?)
    }

    /// Whether every flow of the workload has been sent once.
    pub fn has_seen_all(&self, workload: &Workload) -> bool {
        self.flows_seen >= workload.flows
    }

    /// Each flow comes once before any is drawn at random.
    pub fn restock(
        &mut self,
        stock: &mut Stock,
        workload: &Workload,
        count: usize,
        with_visits: bool,
    ) -> Result<()> {
        self.rounds += 1;
        (stock.round, stock.side) =
            (self.rounds, if workload.case == Case::Encrypt { INSIDE } else { OUTSIDE });
        stock.bytes.clear();
        stock.items.clear();
        let mut packet = Vec::new();
        for number in 0..count as u32 {
            let flow =
                if self.has_seen_all(workload) { fastrand::usize(..workload.flows) } else { self.flows_seen };
            self.flows_seen += usize::from(flow == self.flows_seen);
            let (start, peer, packet_len) =
                (stock.bytes.len(), self.peer_of(flow), workload.frames.random_packet_len());
            let spread = if stock.side == INSIDE { flow } else { peer - FIRST_LOADED };
            let item =
                Item { span: 0..0, flow: flow as u32, packet_len: packet_len as u16, spread: spread as u32 };
            packet.clear();
            self.packet(workload.case, (stock.round, number, &item), 64, None, &mut packet)?;
            if stock.side == INSIDE {
                for part in [&self.macs.gateway[INSIDE].0[..], &self.macs.load[INSIDE].0, &[8, 0], &packet] {
                    stock.bytes.extend_from_slice(part);
                }
            } else {
                let message =
                    self.sessions.get_mut(&peer).context("there is no session")?.seal(&packet, self.mtu);
                self.carry(peer, &message, &mut stock.bytes)?;
            }
            stock.items.push(Item { span: start..stock.bytes.len(), ..item });
        }
        let visitors = (0..VISITORS).filter(|_| with_visits);
        stock.visits = visitors.map(|peer| Ok(self.initiation(peer)?.2)).collect::<Result<_>>()?;
        Ok(())
    }
}
