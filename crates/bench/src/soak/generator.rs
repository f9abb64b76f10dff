//! The soak's traffic generator: the peers and the server that they exchange packets with, all on one thread.

use std::collections::{BTreeSet, HashMap};
use std::io::ErrorKind;
use std::net::{SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use etherparse::{PacketBuilder, SlicedPacket, TransportSlice};

use super::gateway::SERVER;
use super::tracker::Tracker;
use crate::initiator::{Initiator, REKEY_TIMEOUT, Session, receiver_index};
use crate::peers::{MTU, WINDOW, address};

const TICK: Duration = Duration::from_millis(1);
/// After a longer stall of this thread, the packets due are skipped: a burst of them all would overflow any queue.
const MAX_LAG: Duration = Duration::from_millis(20);
/// How long to wait for a step that should take a moment.
const TIMEOUT: Duration = Duration::from_secs(12);

#[derive(Default)]
struct Peer {
    /// The pending handshake and the two sessions, each with our index for it.
    attempt: Option<(u32, Box<Initiator>)>,
    current: Option<(u32, Session)>,
    previous: Option<(u32, Session)>,
    next_initiation: Option<Instant>,
}

pub struct Generator {
    /// The socket that all peers share. It is connected to the gateway.
    outside: UdpSocket,
    server: UdpSocket,
    peers: Vec<Peer>,
    /// The peer of each index that is in use.
    owners: HashMap<u32, u32>,
    last_index: u32,
    schedule: BTreeSet<(Instant, u32)>,
    rekey_gap: Duration,
    pub to_server: Tracker,
    pub to_peers: Tracker,
    pub initiations: u64,
    pub handshakes: u64,
    /// Packets, in either direction, on a session that their peer had already replaced.
    pub on_old_session: u64,
}

fn try_receive<'a>(socket: &UdpSocket, buffer: &'a mut [u8]) -> Result<Option<(&'a [u8], SocketAddr)>> {
    match socket.recv_from(buffer) {
        Ok((len, sender)) => Ok(Some((&buffer[..len], sender))),
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        Err(error) => Err(error).context("the gateway is out of reach"),
    }
}

impl Generator {
    pub fn new([outside, server]: [UdpSocket; 2], count: u32, rekey_gap: Duration) -> Result<Self> {
        for socket in [&outside, &server] {
            socket.set_nonblocking(true)?;
            lanegate_sys::socket::set_buffers(socket, 16 << 20)?;
        }
        Ok(Self {
            outside,
            server,
            peers: (0..count).map(|_| Peer::default()).collect(),
            owners: HashMap::new(),
            last_index: 0,
            schedule: BTreeSet::new(),
            rekey_gap,
            to_server: Tracker::default(),
            to_peers: Tracker::default(),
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
                |generator: &Self| some.iter().all(|peer| generator.peers[*peer as usize].current.is_some());
            ensure!(self.serve_until(is_done)?, "the gateway does not answer the handshake");
        }
        Ok(())
    }

    /// Sends `rate` packets a second each way, to and from each peer in turn, for as long as `keep_going`.
    pub fn exchange(&mut self, rate: u32, keep_going: impl Fn() -> bool) -> Result<()> {
        let start = Instant::now();
        let count = self.peers.len() as u32;
        // The first waits too, as the gateway ignores an initiation within 20 ms of the peer's last.
        (0..count)
            .for_each(|peer| self.schedule_initiation(peer, start + self.rekey_gap * (peer + 1) / count));
        let mut next_packet = start;
        let mut peer = 0;
        while keep_going() {
            let now = Instant::now();
            next_packet = next_packet.max(now - MAX_LAG);
            while next_packet <= now {
                let message = self.seal_for_server(peer)?;
                self.outside.send(&message)?;
                self.send_to_peer(peer)?;
                next_packet += Duration::from_secs(1) / rate;
                peer = (peer + 1) % count;
            }
            self.serve()?;
        }
        // Stop rekeying, and wait for what is still in flight.
        self.rekey_gap = 2 * TIMEOUT;
        self.schedule.clear();
        let is_complete = |generator: &Self| {
            generator.to_server.is_complete()
                && generator.to_peers.is_complete()
                && generator.peers.iter().all(|peer| peer.attempt.is_none())
        };
        self.serve_until(is_complete).map(drop)
    }

    /// Returns whether `holds` came true before the timeout.
    fn serve_until(&mut self, holds: impl Fn(&Self) -> bool) -> Result<bool> {
        let deadline = Instant::now() + TIMEOUT;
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

    fn schedule_initiation(&mut self, peer: u32, time: Instant) {
        if let Some(old) = self.peers[peer as usize].next_initiation.replace(time) {
            self.schedule.remove(&(old, peer));
        }
        self.schedule.insert((time, peer));
    }

    fn initiate(&mut self, peer: u32) -> Result<()> {
        self.last_index += 1;
        let (initiator, message) = Initiator::new(peer, self.last_index)?;
        let attempt = &mut self.peers[peer as usize].attempt;
        if let Some((old, _)) = attempt.replace((self.last_index, initiator.into())) {
            self.owners.remove(&old);
        }
        self.owners.insert(self.last_index, peer);
        self.schedule_initiation(peer, Instant::now() + REKEY_TIMEOUT);
        self.initiations += 1;
        Ok(self.outside.send(&message).map(drop)?)
    }

    fn seal_for_server(&mut self, peer: u32) -> Result<Vec<u8>> {
        let mut packet = Vec::new();
        PacketBuilder::ipv4(address(peer).octets(), SERVER.ip().octets(), 64)
            .udp(SERVER.port(), SERVER.port())
            .write(&mut packet, &self.to_server.send(peer))?;
        let (_, session) = self.peers[peer as usize].current.as_mut().context("there is no session")?;
        Ok(session.seal(&packet, MTU))
    }

    fn send_to_peer(&mut self, peer: u32) -> Result<()> {
        Ok(self.server.send_to(&self.to_peers.send(peer), (address(peer), SERVER.port())).map(drop)?)
    }

    fn on_message(&mut self, message: &[u8]) -> Result<()> {
        let owner = receiver_index(message).and_then(|it| self.owners.get_key_value(&it));
        let Some((&index, &peer)) = owner else { return Ok(()) };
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

    /// Starts using a new session. A rekey would seldom meet a packet by chance, so one is sent each way on the old
    /// one.
    fn switch_session(&mut self, peer: u32, index: u32, mut session: Session) -> Result<()> {
        let mut late_packet = None;
        if self.peers[peer as usize].current.is_some() {
            late_packet = Some(self.seal_for_server(peer)?);
            self.send_to_peer(peer)?;
            self.on_old_session += 1;
        }
        for message in [session.seal(&[], MTU)].into_iter().chain(late_packet) {
            self.outside.send(&message)?;
        }
        let Peer { current, previous, .. } = &mut self.peers[peer as usize];
        if let Some((oldest, _)) = std::mem::replace(previous, current.replace((index, session))) {
            self.owners.remove(&oldest);
        }
        self.handshakes += 1;
        self.schedule_initiation(peer, Instant::now() + self.rekey_gap);
        Ok(())
    }
}
