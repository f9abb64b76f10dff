//! The far ends of the gateway's two ports. It offers frames made beforehand, counts those that come
//! out, and checks a sample of them byte for byte.

use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail, ensure};
use etherparse::{NetSlice, PacketBuilder, SlicedPacket, TransportSlice};
use lanegate_packet::ethernet::HEADER_LEN;
use lanegate_packet::tunnel::Context;
use lanegate_packet::{Frame, Pool};
use lanegate_ports::Queue;

use super::peer::{Initiator, RESPONSE_LEN, Session, sealed_len};
use super::rig::*;
use super::{Case, Workload};

/// Behind the peer. Further flows differ in their ports.
const HOSTS: usize = 32_768;
const FIRST_PORT: u16 = 10_000;
/// A prime, so that the sample visits every flow and every place in a batch.
const SAMPLE_GAP: usize = 509;
const INSIDE: usize = 0;
const OUTSIDE: usize = 1;
const UDP_AND_IP_LEN: usize = 28;
const ROUND_BYTES: usize = 64 << 20;

pub struct Load {
    ports: [Queue; 2],
    context: Context,
    frames: Vec<Frame>,
    run: Option<Run>,
}

struct Run {
    workload: Workload,
    sessions: [Session; 2],
    flows_seen: usize,
    /// Frames of one length, end to end.
    stock: Vec<u8>,
    frame_len: usize,
    offered: usize,
    collected: usize,
}

/// One flow's IP packet, whose data starts with the flow's number. A NAT changes the source.
fn packet(workload: Workload, flow: usize, ttl: u8, source: Option<([u8; 4], u16)>) -> Result<Vec<u8>> {
    let remote = (u32::from_be_bytes(REMOTE_HOSTS) + (flow % HOSTS) as u32).to_be_bytes();
    let (from, to) = match workload.case {
        Case::Encrypt => (INSIDE_HOST, remote),
        Case::Decrypt => (remote, INSIDE_HOST),
        Case::Relay => (remote, RELAYED_HOST),
        Case::Nat | Case::NatMillion => (remote, SERVER),
    };
    let (from, port) = source.unwrap_or((from, FIRST_PORT + (flow % HOSTS + flow / HOSTS) as u16));
    let data = (flow as u32).to_be_bytes().into_iter().chain((0..=u8::MAX).cycle());
    let data: Vec<_> = data.take(workload.packet_len - UDP_AND_IP_LEN).collect();
    let mut bytes = Vec::with_capacity(workload.packet_len);
    PacketBuilder::ipv4(from, to, ttl).udp(port, 9).write(&mut bytes, &data)?;
    Ok(bytes)
}

fn carry(peer: usize, message: &[u8], frames: &mut Vec<u8>) -> Result<()> {
    let ip = PacketBuilder::ethernet2(LOAD_MAC, GATEWAY_MAC).ipv4(PEER_OUTSIDE, GATEWAY_OUTSIDE, 64);
    Ok(ip.udp(LISTEN_PORT + peer as u16, LISTEN_PORT).write(frames, message)?)
}

fn udp_payload(frame: &[u8]) -> Option<&[u8]> {
    match SlicedPacket::from_ethernet(frame).ok()?.transport? {
        TransportSlice::Udp(udp) => Some(udp.payload()),
        _ => None,
    }
}

impl Load {
    pub fn new(mut ports: [Queue; 2], pool: &'static Pool) -> Self {
        ports.iter_mut().for_each(|port| port.receiver.attach());
        Self { ports, context: Context::new(pool.allocator()), frames: Vec::new(), run: None }
    }

    fn send_message(&mut self, peer: usize, message: &[u8]) -> Result<()> {
        let mut bytes = Vec::new();
        carry(peer, message, &mut bytes)?;
        self.frames.extend(self.context.allocator.copy(&bytes));
        self.ports[OUTSIDE].sender.send(&mut self.frames, &mut self.context);
        Ok(())
    }

    /// Shakes hands. `wait` lets the gateway work, if it shares our thread.
    pub fn start(&mut self, workload: Workload, mut wait: impl FnMut() -> Result<()>) -> Result<()> {
        let sessions = [self.connect(0, &mut wait)?, self.connect(1, &mut wait)?];
        // Written to now, so that the gateway's growth in memory can be told from ours.
        let stock = vec![1; ROUND_BYTES + (2 << 20)];
        self.run =
            Some(Run { workload, sessions, flows_seen: 0, stock, frame_len: 0, offered: 0, collected: 0 });
        Ok(())
    }

    fn connect(&mut self, peer: usize, mut wait: impl FnMut() -> Result<()>) -> Result<Session> {
        // The links may not be up yet, and the gateway takes one initiation in 20 ms.
        for _ in 0..50 {
            let (initiator, initiation) = Initiator::new(&PEER_KEYS[peer], &public_key(&GATEWAY_KEY).0)?;
            self.send_message(peer, &initiation)?;
            let deadline = Instant::now() + Duration::from_millis(200);
            while Instant::now() < deadline {
                wait()?;
                self.ports[OUTSIDE].receiver.receive(&mut self.frames, &mut self.context)?;
                let is_answer = |it: &[u8; RESPONSE_LEN]| it[8..12] == initiation[4..8];
                let response = self
                    .frames
                    .drain(..)
                    .find_map(|frame| udp_payload(&frame)?.try_into().ok().filter(is_answer));
                let Some(response) = response else { continue };
                let mut session = initiator.finish(&response)?;
                self.send_message(peer, &session.seal(&[], TUNNEL_MTU))?;
                std::thread::sleep(Duration::from_millis(25));
                return wait().map(|()| session);
            }
        }
        bail!("the gateway does not answer the handshake")
    }

    /// Makes the frames of one round, and returns how many it has. Each flow comes once before any is drawn.
    pub fn prepare(&mut self) -> Result<usize> {
        let Run { workload, sessions, stock, flows_seen, frame_len, offered, collected } =
            self.run.as_mut().context("there is no session")?;
        let (count, flows) =
            ((ROUND_BYTES / (workload.packet_len + 300)).next_multiple_of(1024), workload.case.flows());
        stock.clear();
        let stocked = if workload.case == Case::Encrypt { flows } else { count };
        for _ in 0..stocked {
            let flow = if *flows_seen < flows { *flows_seen } else { fastrand::usize(..flows) };
            *flows_seen += 1;
            let packet = packet(*workload, flow, 64, None)?;
            match workload.case {
                Case::Encrypt => stock.extend([&GATEWAY_MAC[..], &LOAD_MAC, &[8, 0], &packet].concat()),
                _ => carry(0, &sessions[0].seal(&packet, TUNNEL_MTU), stock)?,
            }
        }
        // Frames that are sent again and again keep every flow.
        *flows_seen = if workload.case == Case::Encrypt { 0 } else { *flows_seen };
        (*frame_len, *offered, *collected) = (stock.len() / stocked, 0, 0);
        Ok(count)
    }

    pub fn offer(&mut self, count: usize) -> Result<()> {
        let run = self.run.as_mut().context("there is no session")?;
        let port = &mut self.ports[if run.workload.case == Case::Encrypt { INSIDE } else { OUTSIDE }];
        let mut stock = run.stock.chunks_exact(run.frame_len);
        let stock = stock.nth(run.offered % stock.len()).into_iter().chain(stock);
        for bytes in stock.take(count) {
            let mut frame =
                port.sender.frame(bytes.len(), &mut self.context).context("the load is out of buffers")?;
            frame.copy_from_slice(bytes);
            self.frames.push(frame);
        }
        run.offered += self.frames.len();
        port.sender.send(&mut self.frames, &mut self.context);
        Ok(())
    }

    /// Takes one burst from each port, and returns how many frames were the gateway's output.
    pub fn collect(&mut self) -> Result<usize> {
        let run = self.run.as_mut().context("there is no session")?;
        let Workload { case, packet_len } = run.workload;
        let (exit, expected_len) = match case {
            Case::Encrypt | Case::Relay => {
                (OUTSIDE, HEADER_LEN + UDP_AND_IP_LEN + sealed_len(packet_len, TUNNEL_MTU))
            }
            Case::Decrypt => (INSIDE, HEADER_LEN + packet_len),
            Case::Nat | Case::NatMillion => (OUTSIDE, HEADER_LEN + packet_len),
        };
        let before = run.collected;
        for (side, port) in self.ports.iter_mut().enumerate() {
            port.receiver.receive(&mut self.frames, &mut self.context)?;
            // Announcements and keepalives come out too.
            for frame in self.frames.iter().filter(|it| {
                side == exit && it.len() == expected_len && it.starts_with(&LOAD_MAC) && it[12..14] == [8, 0]
            }) {
                if run.collected.is_multiple_of(SAMPLE_GAP) {
                    ensure!(run.is_right(frame) == Some(true), "the gateway has put out a wrong packet");
                }
                run.collected += 1;
            }
            Frame::recycle(&mut self.frames);
        }
        self.context.bin.empty();
        Ok(run.collected - before)
    }
}

impl Run {
    fn is_right(&self, frame: &[u8]) -> Option<bool> {
        let plain = match self.workload.case {
            Case::Encrypt => self.sessions[0].open(udp_payload(frame)?)?,
            Case::Relay => self.sessions[1].open(udp_payload(frame)?)?,
            _ => frame[HEADER_LEN..].to_vec(),
        };
        let parsed = SlicedPacket::from_ip(&plain).ok()?;
        let (Some(NetSlice::Ipv4(ip)), Some(TransportSlice::Udp(udp))) = (parsed.net, parsed.transport)
        else {
            return None;
        };
        let is_translated = NAT_ADDRESSES.contains(&ip.header().source_addr().to_bits());
        let source = is_translated.then(|| (ip.header().source(), udp.source_port()));
        let expected =
            packet(self.workload, u32::from_be_bytes(*udp.payload().first_chunk()?) as usize, 63, source)
                .ok()?;
        Some(is_translated == self.workload.case.is_nat() && plain.starts_with(&expected))
    }
}
