//! One receive queue's part of a flood: frames that arrive by the clock, and the answers to them.
//!
//! This runs on the gateway's thread, so the copy of each frame counts against the gateway.

use std::net::Ipv4Addr;

use lanegate_engine::clock;
use lanegate_packet::ethernet::HEADER_LEN;
use lanegate_packet::tunnel::Context;
use lanegate_packet::{BURST, Frame, Time};

use super::RING_LEN;
use crate::forward::network::{FLOOD_SOURCES, NEW_PEER_ADDRESSES};

struct Pace {
    start: Time,
    rate: f64,
    /// How many frames have been delivered, or missed by a full ring.
    passed: usize,
}

#[derive(Default)]
pub struct Flood {
    /// The frames to repeat, all of one length and stored back to back.
    frames: Vec<u8>,
    frame_len: usize,
    pace: Option<Pace>,
    pub delivered: usize,
    /// How many of the flood's initiations the gateway has answered.
    pub answered: usize,
    /// The gateway's replies to new peers. They are kept apart from a round's frames, as one may come after the round.
    pub new_peer_replies: Vec<(Vec<u8>, Time)>,
}

fn destination(frame: &[u8]) -> Option<Ipv4Addr> {
    let octets: &[u8; 4] = frame.get(HEADER_LEN + 16..)?.first_chunk()?;
    (frame[HEADER_LEN - 2..HEADER_LEN] == [8, 0]).then_some((*octets).into())
}

impl Flood {
    pub(super) fn new(frames: &[Vec<u8>]) -> Self {
        Self { frames: frames.concat(), frame_len: frames[0].len(), ..Self::default() }
    }

    pub(super) fn set_rate(&mut self, rate: Option<f64>) {
        self.pace = rate.map(|rate| Pace { start: clock::time(), rate, passed: 0 });
    }

    /// Appends up to a burst of what is due. Returns whether the flood is on.
    pub(super) fn arrive(&mut self, frames: &mut Vec<Frame>, context: &mut Context) -> bool {
        let Some(Pace { start, rate, passed }) = &mut self.pace else { return false };
        let due = (context.now.since(*start).as_secs_f64() * *rate) as usize;
        *passed = due.saturating_sub(RING_LEN).max(*passed);
        for _ in 0..due.saturating_sub(*passed).min(BURST) {
            let at = self.delivered * self.frame_len % self.frames.len();
            let Some(frame) = context.allocator.copy(&self.frames[at..][..self.frame_len]) else { break };
            frames.push(frame);
            *passed += 1;
            self.delivered += 1;
        }
        true
    }

    /// Takes the replies to the flood and to the new peers out of `frames`.
    pub(super) fn take_answers(&mut self, frames: &mut Vec<Frame>, now: Time, context: &mut Context) {
        let is_for =
            |frame: &[u8], whom: ipnet::Ipv4Net| destination(frame).is_some_and(|it| whom.contains(&it));
        for frame in
            frames.extract_if(.., |frame| is_for(frame, FLOOD_SOURCES) || is_for(frame, NEW_PEER_ADDRESSES))
        {
            if is_for(&frame, NEW_PEER_ADDRESSES) {
                self.new_peer_replies.push((frame.to_vec(), now));
            } else {
                self.answered += 1;
            }
            context.sink.recycle(frame);
        }
    }
}
