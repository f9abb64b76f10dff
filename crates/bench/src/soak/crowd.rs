//! The soak's peers and the server that they talk to, all on one thread.

use std::collections::{BTreeSet, HashMap};
use std::io::ErrorKind;
use std::net::{SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use etherparse::{PacketBuilder, SlicedPacket, TransportSlice};
use lanegate_wireguard::PublicKey;

use super::gateway::SERVER;
use super::ledger::Ledger;
use crate::initiator::{Initiator, REKEY_TIMEOUT, Session, receiver_index};
use crate::peers::{MTU, WINDOW, address, key, public};

const TICK: Duration = Duration::from_millis(1);
/// After a longer pause of ours the rest is not made up for, as such a burst would be above any capacity.
const MAX_ARREARS: Duration = Duration::from_millis(20);
/// For a step that should take a moment.
const PATIENCE: Duration = Duration::from_secs(12);

#[derive(Default)]
struct Peer {
    /// These three have their index with them.
    attempt: Option<(u32, Box<Initiator>)>,
    current: Option<(u32, Session)>,
    previous: Option<(u32, Session)>,
    next_initiation: Option<Instant>,
}

pub struct Crowd {
    /// The peers share it. It is connected to the gateway.
    outside: UdpSocket,
    server: UdpSocket,
    gateway: PublicKey,
    peers: Vec<Peer>,
    /// Of the indices that are in use.
    owners: HashMap<u32, u32>,
    last_index: u32,
    schedule: BTreeSet<(Instant, u32)>,
    rekey_gap: Duration,
    pub to_server: Ledger,
    pub to_peers: Ledger,
    pub initiations: u64,
    pub handshakes: u64,
    /// Packets, either way, of a session that its peer had replaced by then.
    pub on_old_session: u64,
}

fn try_receive<'a>(socket: &UdpSocket, buffer: &'a mut [u8]) -> Result<Option<(&'a [u8], SocketAddr)>> {
    match socket.recv_from(buffer) {
        Ok((len, sender)) => Ok(Some((&buffer[..len], sender))),
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        Err(error) => Err(error).context("the gateway is out of reach"),
    }
}

impl Crowd {
    pub fn new([outside, server]: [UdpSocket; 2], count: u32, rekey_gap: Duration) -> Result<Self> {
        for socket in [&outside, &server] {
            socket.set_nonblocking(true)?;
            lanegate_sys::socket::set_buffers(socket, 16 << 20)?;
        }
        Ok(Self {
            outside,
            server,
            gateway: public(&key("gateway", 0))?,
            peers: (0..count).map(|_| Peer::default()).collect(),
            owners: HashMap::new(),
            last_index: 0,
            schedule: BTreeSet::new(),
            rekey_gap,
            to_server: Ledger::default(),
            to_peers: Ledger::default(),
            initiations: 0,
            handshakes: 0,
            on_old_session: 0,
        })
    }

    /// Gives each peer its first session.
    pub fn connect(&mut self) -> Result<()> {
        let all: Vec<_> = (0..self.peers.len() as u32).collect();
        for some in all.chunks(WINDOW) {
            some.iter().try_for_each(|peer| self.initiate(*peer))?;
            let is_done =
                |crowd: &Self| some.iter().all(|peer| crowd.peers[*peer as usize].current.is_some());
            ensure!(self.serve_until(is_done)?, "the gateway does not answer the handshake");
        }
        Ok(())
    }

    /// Sends `rate` packets a second each way, to and from each peer in turn, for as long as `goes_on`.
    pub fn talk(&mut self, rate: u32, goes_on: impl Fn() -> bool) -> Result<()> {
        let (start, count) = (Instant::now(), self.peers.len() as u32);
        (0..count).for_each(|peer| self.plan(peer, start + self.rekey_gap * peer / count));
        let (mut next_packet, mut peer) = (start, 0);
        while goes_on() {
            let now = Instant::now();
            next_packet = next_packet.max(now - MAX_ARREARS);
            while next_packet <= now {
                let message = self.seal_for_server(peer)?;
                self.outside.send(&message)?;
                self.send_to_peer(peer)?;
                (next_packet, peer) = (next_packet + Duration::from_secs(1) / rate, (peer + 1) % count);
            }
            self.serve()?;
        }
        // No more rekeys, and what is under way gets its time.
        self.rekey_gap = 2 * PATIENCE;
        self.schedule.clear();
        let is_settled = |crowd: &Self| {
            crowd.to_server.is_settled()
                && crowd.to_peers.is_settled()
                && crowd.peers.iter().all(|peer| peer.attempt.is_none())
        };
        self.serve_until(is_settled).map(drop)
    }

    /// Returns whether it has come true in time.
    fn serve_until(&mut self, holds: impl Fn(&Self) -> bool) -> Result<bool> {
        let deadline = Instant::now() + PATIENCE;
        while !holds(self) && Instant::now() < deadline {
            self.serve()?;
        }
        Ok(holds(self))
    }

    /// Waits a tick, takes what has come, and starts handshakes that are due.
    fn serve(&mut self) -> Result<()> {
        std::thread::sleep(TICK);
        let mut buffer = [0; 2048];
        while let Some((message, _)) = try_receive(&self.outside, &mut buffer)? {
            self.on_message(message)?;
        }
        while let Some((data, sender)) = try_receive(&self.server, &mut buffer)? {
            let SocketAddr::V4(sender) = sender else { continue };
            self.to_server.receive(sender.ip().to_bits().wrapping_sub(address(0).to_bits()), data);
        }
        match self.schedule.first() {
            Some(&(time, peer)) if time <= Instant::now() => self.initiate(peer),
            _ => Ok(()),
        }
    }

    fn plan(&mut self, peer: u32, time: Instant) {
        if let Some(old) = self.peers[peer as usize].next_initiation.replace(time) {
            self.schedule.remove(&(old, peer));
        }
        self.schedule.insert((time, peer));
    }

    fn initiate(&mut self, peer: u32) -> Result<()> {
        self.last_index += 1;
        let (initiator, message) =
            Initiator::new(key("peer", peer).expose(), &self.gateway.0, self.last_index)?;
        if let Some((old, _)) = self.peers[peer as usize].attempt.replace((self.last_index, initiator.into()))
        {
            self.owners.remove(&old);
        }
        self.owners.insert(self.last_index, peer);
        self.plan(peer, Instant::now() + REKEY_TIMEOUT);
        self.initiations += 1;
        Ok(self.outside.send(&message).map(drop)?)
    }

    fn seal_for_server(&mut self, peer: u32) -> Result<Vec<u8>> {
        let mut packet = Vec::new();
        PacketBuilder::ipv4(address(peer).octets(), SERVER.ip().octets(), 64)
            .udp(SERVER.port(), SERVER.port())
            .write(&mut packet, &self.to_server.issue(peer))?;
        let (_, session) = self.peers[peer as usize].current.as_mut().context("there is no session")?;
        Ok(session.seal(&packet, MTU))
    }

    fn send_to_peer(&mut self, peer: u32) -> Result<()> {
        Ok(self.server.send_to(&self.to_peers.issue(peer), (address(peer), SERVER.port())).map(drop)?)
    }

    fn on_message(&mut self, message: &[u8]) -> Result<()> {
        let Some((&index, &peer)) = receiver_index(message).and_then(|it| self.owners.get_key_value(&it))
        else {
            return Ok(());
        };
        let Peer { attempt, current, previous, .. } = &mut self.peers[peer as usize];
        if let Ok(response) = message.try_into()
            && let Some((_, initiator)) = attempt.take_if(|it| it.0 == index)
        {
            return self.switch_session(peer, index, initiator.finish(response)?);
        }
        let Some((_, session)) = current.iter().chain(&*previous).find(|it| it.0 == index) else {
            return Ok(());
        };
        let packet = session.open(message);
        if packet.as_ref().is_some_and(Vec::is_empty) {
            return Ok(());
        }
        self.on_old_session += u64::from(previous.as_ref().is_some_and(|it| it.0 == index));
        let data = packet.as_ref().and_then(|packet| match SlicedPacket::from_ip(packet).ok()?.transport? {
            TransportSlice::Udp(udp) => Some(udp.payload()),
            _ => None,
        });
        self.to_peers.receive(peer, data.unwrap_or_default());
        Ok(())
    }

    /// At a modest rate a rekey would seldom meet a packet, so each is made to cross one in either direction.
    fn switch_session(&mut self, peer: u32, index: u32, mut session: Session) -> Result<()> {
        let mut straggler = None;
        if self.peers[peer as usize].current.is_some() {
            straggler = Some(self.seal_for_server(peer)?);
            self.send_to_peer(peer)?;
            self.on_old_session += 1;
        }
        for message in [session.seal(&[], MTU)].into_iter().chain(straggler) {
            self.outside.send(&message)?;
        }
        let Peer { current, previous, .. } = &mut self.peers[peer as usize];
        if let Some((oldest, _)) = std::mem::replace(previous, current.replace((index, session))) {
            self.owners.remove(&oldest);
        }
        self.handshakes += 1;
        self.plan(peer, Instant::now() + self.rekey_gap);
        Ok(())
    }
}
