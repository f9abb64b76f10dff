//! The numbered packets of one direction: what each holds, and which are still under way.

use std::collections::BTreeMap;
use std::time::Instant;

use serde::{Deserialize, Serialize};

const NUMBER_LEN: usize = 8;
/// It fills the tunnel's MTU.
const MAX_DATA_LEN: usize = crate::peers::MTU - crate::forward::traffic::UDP_AND_IP_LEN;

/// Part of the results' format.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Counts {
    pub sent: u64,
    pub received: u64,
    /// Repeated, damaged, or of another peer.
    pub wrong: u64,
    /// Seconds into the run at which the first packet was sent that never came.
    pub first_loss: Option<f64>,
}

#[derive(Default)]
pub struct Ledger {
    counts: Counts,
    /// By number: the peer, and when it was sent.
    under_way: BTreeMap<u64, (u32, Instant)>,
}

fn data(number: u64) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(number);
    let mut data = vec![0; random.usize(NUMBER_LEN..=MAX_DATA_LEN)];
    random.fill(&mut data);
    data[..NUMBER_LEN].copy_from_slice(&number.to_be_bytes());
    data
}

impl Ledger {
    /// The data of the next packet from or to `peer`.
    pub fn issue(&mut self, peer: u32) -> Vec<u8> {
        let number = self.counts.sent;
        self.counts.sent += 1;
        self.under_way.insert(number, (peer, Instant::now()));
        data(number)
    }

    pub fn receive(&mut self, peer: u32, arrived: &[u8]) {
        let is_awaited = |number: &u64| self.under_way.get(number).is_some_and(|(owner, _)| *owner == peer);
        let number = arrived.first_chunk().copied().map(u64::from_be_bytes);
        match number.filter(is_awaited).filter(|number| data(*number) == arrived) {
            Some(number) => {
                self.under_way.remove(&number);
                self.counts.received += 1;
            }
            None => self.counts.wrong += 1,
        }
    }

    pub fn is_settled(&self) -> bool {
        self.under_way.is_empty()
    }

    pub fn counts(&self, start: Instant) -> Counts {
        let first_loss = self.under_way.values().next().map(|(_, sent)| (*sent - start).as_secs_f64());
        Counts { first_loss, ..self.counts }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_packet_counts_once_whole_and_for_its_own_peer() {
        let (start, mut ledger) = (Instant::now(), Ledger::default());
        let [repeated, mut damaged, misled] = [1, 2, 3].map(|peer| ledger.issue(peer));
        damaged.push(0);
        for (peer, data) in [(1, &repeated), (1, &repeated), (2, &damaged), (1, &misled)] {
            ledger.receive(peer, data);
        }
        let Counts { sent, received, wrong, first_loss } = ledger.counts(start);
        assert_eq!((sent, received, wrong), (3, 1, 3));
        assert!(first_loss.is_some() && !ledger.is_settled());
    }
}
