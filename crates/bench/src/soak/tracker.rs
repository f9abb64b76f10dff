//! Tracks the numbered packets of one direction: what each holds, and which are still in flight.

use std::collections::BTreeMap;
use std::time::Instant;

use serde::{Deserialize, Serialize};

const NUMBER_LEN: usize = 8;
/// The longest data, whose packet fills the tunnel's MTU.
const MAX_DATA_LEN: usize = crate::peers::MTU - crate::forward::traffic::headers_len(false);

/// Part of the results' format.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Counts {
    pub sent: u64,
    pub received: u64,
    /// Packets that were repeated, damaged, or another peer's.
    pub wrong: u64,
    /// Seconds into the run at which the first packet was sent that never came.
    pub first_loss: Option<f64>,
}

#[derive(Default)]
pub struct Tracker {
    counts: Counts,
    /// By number: the peer, and when it was sent.
    in_flight: BTreeMap<u64, (u32, Instant)>,
}

fn data(number: u64) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(number);
    let mut data = vec![0; random.usize(NUMBER_LEN..=MAX_DATA_LEN)];
    random.fill(&mut data);
    data[..NUMBER_LEN].copy_from_slice(&number.to_be_bytes());
    data
}

impl Tracker {
    /// Counts a packet from or to `peer` as sent, and returns its data.
    pub fn send(&mut self, peer: u32) -> Vec<u8> {
        let number = self.counts.sent;
        self.counts.sent += 1;
        self.in_flight.insert(number, (peer, Instant::now()));
        data(number)
    }

    pub fn receive(&mut self, peer: u32, arrived: &[u8]) {
        let is_awaited = |number: &u64| self.in_flight.get(number).is_some_and(|(owner, _)| *owner == peer);
        let number = arrived.first_chunk().copied().map(u64::from_be_bytes);
        match number.filter(is_awaited).filter(|number| data(*number) == arrived) {
            Some(number) => {
                self.in_flight.remove(&number);
                self.counts.received += 1;
            }
            None => self.counts.wrong += 1,
        }
    }

    pub fn is_complete(&self) -> bool {
        self.in_flight.is_empty()
    }

    pub fn counts(&self, start: Instant) -> Counts {
        let first_loss = self.in_flight.values().next().map(|(_, sent)| (*sent - start).as_secs_f64());
        Counts { first_loss, ..self.counts }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_packet_counts_once_whole_and_for_its_own_peer() {
        let start = Instant::now();
        let mut tracker = Tracker::default();
        let [repeated, mut damaged, misdelivered] = [1, 2, 3].map(|peer| tracker.send(peer));
        damaged.push(0);
        for (peer, data) in [(1, &repeated), (1, &repeated), (2, &damaged), (1, &misdelivered)] {
            tracker.receive(peer, data);
        }
        let Counts { sent, received, wrong, first_loss } = tracker.counts(start);
        assert_eq!((sent, received, wrong), (3, 1, 3));
        assert!(first_loss.is_some() && !tracker.is_complete());
    }
}
