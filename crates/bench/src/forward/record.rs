//! Records what comes out of the gateway. During the timing only the start of each frame is kept. Afterwards every
//! packet is matched with the one that was sent, and a sample is checked byte for byte.

use std::collections::HashMap;
use std::net::SocketAddrV4;

use anyhow::{Context, Result, ensure};
use etherparse::{NetSlice, SlicedPacket, TransportSlice};
use lanegate_packet::Time;
use lanegate_packet::ethernet::HEADER_LEN;

use super::network::{INSIDE, NAT_ADDRESSES, OUTSIDE};
use super::setup::Case;
use super::traffic::{DISCARD_PORT, RoundInput, Traffic, UDP_AND_IP_LEN, peer_of_index, udp_payload};
use crate::initiator::{self, receiver_index};

/// One frame in this many is checked whole. A prime, so that the sample covers every flow and every place in a batch.
const SAMPLE_GAP: usize = 509;
/// Where a frame's UDP payload starts: the test data, or the WireGuard message.
const PAYLOAD: usize = HEADER_LEN + UDP_AND_IP_LEN;
const NUMBERS_LEN: usize = 8;
const PLAINTEXT_HEAD: usize = PAYLOAD + NUMBERS_LEN;
const SEALED_HEAD: usize = PAYLOAD + initiator::HEADER_LEN + UDP_AND_IP_LEN + NUMBERS_LEN;

pub struct Record {
    case: Case,
    heads: Vec<([u8; SEALED_HEAD], Time)>,
    samples: Vec<Vec<u8>>,
    pub probes_answered: usize,
    /// When each frame of the round was offered, if the round had a set rate.
    pub offered_at: Vec<Time>,
}

pub struct Audit {
    pub delivered: usize,
    /// Packets that came after a later one of their flow.
    pub reordered: usize,
    /// In nanoseconds.
    pub latencies: Vec<u32>,
}

impl Record {
    pub fn new(case: Case, count: usize) -> Self {
        // Write to the memory now, so that no page fault falls within the timing.
        let mut heads = vec![([1; SEALED_HEAD], Time(1)); count];
        heads.clear();
        Self { case, heads, samples: Vec::new(), probes_answered: 0, offered_at: Vec::new() }
    }

    pub fn len(&self) -> usize {
        self.heads.len()
    }

    /// Records a frame of the test traffic. ARP, keepalives and the gateway's own handshakes are ignored.
    #[inline]
    pub fn note(&mut self, side: usize, frame: &[u8], time: Time) {
        let Some(start) =
            frame.first_chunk::<PLAINTEXT_HEAD>().filter(|it| it[12..14] == [8, 0] && it[23] == 17)
        else {
            return;
        };
        let mut head = [0; SEALED_HEAD];
        match (start[PAYLOAD - 6..PAYLOAD - 4] == DISCARD_PORT.to_be_bytes(), frame.first_chunk()) {
            (true, _) if !self.case.leaves_sealed() && (side == INSIDE) == (self.case == Case::Decrypt) => {
                head[..PLAINTEXT_HEAD].copy_from_slice(start)
            }
            (false, Some(sealed)) if self.case.leaves_sealed() && side == OUTSIDE && start[PAYLOAD] == 4 => {
                head = *sealed
            }
            (false, _) => return self.probes_answered += usize::from(side == OUTSIDE && start[PAYLOAD] == 2),
            _ => return,
        }
        if self.heads.len().is_multiple_of(SAMPLE_GAP) {
            self.samples.push(frame.to_vec());
        }
        self.heads.push((head, time));
    }

    /// When the last packet came.
    pub fn end(&self) -> Option<Time> {
        self.heads.iter().map(|(_, time)| *time).max()
    }

    pub fn audit(mut self, traffic: &Traffic, input: &RoundInput) -> Result<Audit> {
        let are_correct = self.samples.iter().all(|it| self.is_correct(it, traffic, input) == Some(true));
        ensure!(are_correct, "the gateway has put out a wrong packet");
        let mut newest_of_flow = HashMap::new();
        let mut is_seen = vec![false; input.items.len()];
        let mut audit = Audit { delivered: 0, reordered: 0, latencies: Vec::new() };
        for (head, time) in &mut self.heads {
            let data = match self.case.leaves_sealed() {
                true => session_of(&head[PAYLOAD..], traffic)
                    .and_then(|it| it.peek(&mut head[PAYLOAD..])?.get(UDP_AND_IP_LEN..)),
                false => head.get(PAYLOAD..),
            };
            let (round, number) =
                data.and_then(numbers).context("the gateway has used an unknown session")?;
            // A late packet of an earlier round has been counted as lost there.
            let Some(item) = input.items.get(number as usize).filter(|_| round == input.round) else {
                continue;
            };
            let is_repeated = std::mem::replace(&mut is_seen[number as usize], true);
            ensure!(!is_repeated, "the gateway has repeated a packet");
            let newest = newest_of_flow.entry(item.flow).or_insert(number);
            audit.delivered += 1;
            audit.reordered += usize::from(number < *newest);
            *newest = number.max(*newest);
            let latency = self.offered_at.get(number as usize).map(|offered| time.since(*offered));
            audit.latencies.extend(latency.map(|it| it.as_nanos().min(u32::MAX.into()) as u32));
        }
        Ok(audit)
    }

    fn is_correct(&self, frame: &[u8], traffic: &Traffic, input: &RoundInput) -> Option<bool> {
        let plaintext = match udp_payload(frame).filter(|_| self.case.leaves_sealed()) {
            Some(message) => session_of(message, traffic)?.open(message)?,
            None => frame[HEADER_LEN..].to_vec(),
        };
        let parsed = SlicedPacket::from_ip(&plaintext).ok()?;
        let (Some(NetSlice::Ipv4(ip)), Some(TransportSlice::Udp(udp))) = (parsed.net, parsed.transport)
        else {
            return None;
        };
        let (round, number) = numbers(udp.payload())?;
        if round != input.round {
            return Some(round < input.round);
        }
        let source = SocketAddrV4::new(ip.header().source_addr(), udp.source_port());
        let translated = NAT_ADDRESSES.contains(source.ip()).then_some(source);
        let item = input.items.get(number as usize)?;
        let mut expected = Vec::new();
        traffic.packet(self.case, (round, number, item), 63, translated, &mut expected).ok()?;
        // A kernel that merges and splits datagrams gives them new identifiers, and so header checksums.
        let is_same = |range: std::ops::Range<usize>| plaintext.get(range.clone()) == expected.get(range);
        let is_intact = ip.header().to_header().calc_header_checksum() == ip.header().header_checksum();
        let is_unchanged = [0..4, 6..10, 12..expected.len()].into_iter().all(is_same);
        Some(translated.is_some() == self.case.is_nat() && is_intact && is_unchanged)
    }
}

fn session_of<'a>(message: &[u8], traffic: &'a Traffic) -> Option<&'a initiator::Session> {
    traffic.sessions.get(&peer_of_index(receiver_index(message)?))
}

/// Reads the round's number and the packet's from the start of the test data.
fn numbers(data: &[u8]) -> Option<(u32, u32)> {
    Some((u32::from_be_bytes(*data.first_chunk()?), u32::from_be_bytes(*data.get(4..)?.first_chunk()?)))
}
