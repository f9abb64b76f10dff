//! The far ends of the gateway's two ports. It offers frames made beforehand, counts those that come
//! out, and checks a sample of them byte for byte.

use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail, ensure};
use etherparse::{PacketBuilder, SlicedPacket, TransportSlice};
use lanegate_packet::ethernet::HEADER_LEN;
use lanegate_packet::tunnel::Context;
use lanegate_packet::{Frame, Pool};
use lanegate_ports::Port;

use super::peer::{Initiator, RESPONSE_LEN, Session, sealed_len};
use super::rig::*;
use super::{Case, Workload};

pub const FLOWS: usize = 1024;
const FIRST_PORT: u16 = 10_000;
/// A prime, so that the sample visits every flow and every place in a batch.
const SAMPLE_GAP: usize = 509;
const INSIDE: usize = 0;
const OUTSIDE: usize = 1;
const UDP_AND_IP_LEN: usize = 28;
const ROUND_BYTES: usize = 64 << 20;

/// A port, and a way to get frames that it can send as they are.
pub trait LoadPort: Port {
    fn frame(&self, len: usize, context: &mut Context) -> Option<Frame>;
}

pub struct Load<P> {
    ports: [P; 2],
    context: Context,
    frames: Vec<Frame>,
    run: Option<Run>,
}

struct Run {
    workload: Workload,
    session: Session,
    /// Frames of one length, end to end.
    stock: Vec<u8>,
    frame_len: usize,
    offered: usize,
    collected: usize,
}

/// One flow's IP packet, before or after the gateway has lowered its TTL.
fn packet(workload: Workload, flow: usize, ttl: u8) -> Result<Vec<u8>> {
    let remote = (u32::from_be_bytes(REMOTE_HOSTS) + flow as u32).to_be_bytes();
    let (source, destination) =
        if workload.case == Case::Encrypt { (INSIDE_HOST, remote) } else { (remote, INSIDE_HOST) };
    let data: Vec<_> = (0..workload.packet_len - UDP_AND_IP_LEN).map(|at| (at + flow) as u8).collect();
    let mut bytes = Vec::new();
    PacketBuilder::ipv4(source, destination, ttl)
        .udp(FIRST_PORT + flow as u16, 9)
        .write(&mut bytes, &data)?;
    Ok(bytes)
}

fn carry(message: &[u8], frames: &mut Vec<u8>) -> Result<()> {
    let ip = PacketBuilder::ethernet2(LOAD_MAC, GATEWAY_MAC).ipv4(PEER_OUTSIDE, GATEWAY_OUTSIDE, 64);
    Ok(ip.udp(LISTEN_PORT, LISTEN_PORT).write(frames, message)?)
}

fn udp_payload(frame: &[u8]) -> Option<&[u8]> {
    match SlicedPacket::from_ethernet(frame).ok()?.transport? {
        TransportSlice::Udp(udp) => Some(udp.payload()),
        _ => None,
    }
}

impl<P: LoadPort> Load<P> {
    pub fn new(mut ports: [P; 2], pool: &'static Pool) -> Self {
        ports.iter_mut().for_each(Port::attach);
        Self { ports, context: Context::new(pool.allocator()), frames: Vec::new(), run: None }
    }

    fn send_message(&mut self, message: &[u8]) -> Result<()> {
        let mut bytes = Vec::new();
        carry(message, &mut bytes)?;
        self.frames.extend(self.context.allocator.copy(&bytes));
        self.ports[OUTSIDE].send(&mut self.frames, &mut self.context);
        Ok(())
    }

    /// Shakes hands. `wait` lets the gateway work, if it shares our thread.
    pub fn start(&mut self, workload: Workload, mut wait: impl FnMut() -> Result<()>) -> Result<()> {
        // The links may not be up yet, and the gateway takes one initiation in 20 ms.
        for _ in 0..50 {
            let (initiator, initiation) = Initiator::new(&PEER_KEY, &public_key(&GATEWAY_KEY).0)?;
            self.send_message(&initiation)?;
            let deadline = Instant::now() + Duration::from_millis(200);
            while Instant::now() < deadline {
                wait()?;
                self.ports[OUTSIDE].receive(&mut self.frames, &mut self.context)?;
                let is_answer = |it: &[u8; RESPONSE_LEN]| it[8..12] == initiation[4..8];
                let response = self
                    .frames
                    .drain(..)
                    .find_map(|frame| udp_payload(&frame)?.try_into().ok().filter(is_answer));
                let Some(response) = response else { continue };
                let mut session = initiator.finish(&response)?;
                self.send_message(&session.seal(&[], TUNNEL_MTU))?;
                std::thread::sleep(Duration::from_millis(25));
                self.run = Some(Run {
                    workload,
                    session,
                    stock: Vec::new(),
                    frame_len: 0,
                    offered: 0,
                    collected: 0,
                });
                return wait();
            }
        }
        bail!("the gateway does not answer the handshake")
    }

    /// Makes the frames of one round, and returns how many it has.
    pub fn prepare(&mut self) -> Result<usize> {
        let run = self.run.as_mut().context("there is no session")?;
        let count = (ROUND_BYTES / (run.workload.packet_len + 300)).next_multiple_of(FLOWS);
        let packets = (0..FLOWS).map(|flow| packet(run.workload, flow, 64)).collect::<Result<Vec<_>>>()?;
        run.stock.clear();
        let stocked = if run.workload.case == Case::Encrypt { FLOWS } else { count };
        for packet in packets.iter().cycle().take(stocked) {
            match run.workload.case {
                Case::Encrypt => run.stock.extend([&GATEWAY_MAC[..], &LOAD_MAC, &[8, 0], packet].concat()),
                Case::Decrypt => carry(&run.session.seal(packet, TUNNEL_MTU), &mut run.stock)?,
            }
        }
        (run.frame_len, run.offered, run.collected) = (run.stock.len() / stocked, 0, 0);
        Ok(count)
    }

    pub fn offer(&mut self, count: usize) -> Result<()> {
        let run = self.run.as_mut().context("there is no session")?;
        let port = &mut self.ports[if run.workload.case == Case::Encrypt { INSIDE } else { OUTSIDE }];
        let mut stock = run.stock.chunks_exact(run.frame_len);
        let stock = stock.nth(run.offered % stock.len()).into_iter().chain(stock);
        for bytes in stock.take(count) {
            let mut frame =
                port.frame(bytes.len(), &mut self.context).context("the load is out of buffers")?;
            frame.copy_from_slice(bytes);
            self.frames.push(frame);
        }
        run.offered += self.frames.len();
        port.send(&mut self.frames, &mut self.context);
        Ok(())
    }

    /// Takes one burst from each port, and returns how many frames were the gateway's output.
    pub fn collect(&mut self) -> Result<usize> {
        let run = self.run.as_mut().context("there is no session")?;
        let Workload { case, packet_len } = run.workload;
        let (exit, expected_len) = match case {
            Case::Encrypt => (OUTSIDE, HEADER_LEN + UDP_AND_IP_LEN + sealed_len(packet_len, TUNNEL_MTU)),
            Case::Decrypt => (INSIDE, HEADER_LEN + packet_len),
        };
        let before = run.collected;
        for (side, port) in self.ports.iter_mut().enumerate() {
            port.receive(&mut self.frames, &mut self.context)?;
            // Announcements and keepalives come out too.
            for frame in self
                .frames
                .iter()
                .filter(|it| side == exit && it.len() == expected_len && it.starts_with(&LOAD_MAC))
            {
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
            Case::Encrypt => self.session.open(udp_payload(frame)?)?,
            Case::Decrypt => frame[HEADER_LEN..].to_vec(),
        };
        let Some(TransportSlice::Udp(udp)) = SlicedPacket::from_ip(&plain).ok()?.transport else {
            return None;
        };
        Some(
            plain.starts_with(
                &packet(self.workload, udp.source_port().checked_sub(FIRST_PORT)?.into(), 63).ok()?,
            ),
        )
    }
}
