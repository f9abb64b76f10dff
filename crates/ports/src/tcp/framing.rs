//! The length-prefix framing that carries datagrams in a TCP stream.

use lanegate_packet::tunnel::{Context, Datagram};
use lanegate_packet::{DropReason, Path};

pub const PREFIX_LEN: usize = 2;
/// The reference implementation reads a datagram and its prefix into 65,535 bytes.
const MAX_DATAGRAM_LEN: usize = 65_533;

pub fn prefix(datagram: &[u8]) -> Option<[u8; PREFIX_LEN]> {
    (datagram.len() <= MAX_DATAGRAM_LEN).then(|| (datagram.len() as u16).to_be_bytes())
}

/// Splits a stream into datagrams, and buffers at most one that is incomplete.
#[derive(Default)]
pub struct Deframer {
    partial: Vec<u8>,
}

/// The length of the prefix and datagram that begin at `start`, or of the prefix alone while that is incomplete.
fn record_len(start: &[u8]) -> usize {
    PREFIX_LEN + start.first_chunk().map_or(0, |prefix| usize::from(u16::from_be_bytes(*prefix)))
}

impl Deframer {
    /// `None` if `partial` holds a whole datagram.
    pub fn with_partial(partial: Vec<u8>) -> Option<Self> {
        (partial.len() < record_len(&partial)).then_some(Self { partial })
    }

    pub fn partial(&self) -> &[u8] {
        &self.partial
    }

    pub fn is_within_datagram(&self) -> bool {
        !self.partial.is_empty()
    }

    fn split(&mut self, mut bytes: &[u8], mut each: impl FnMut(&[u8])) {
        while !bytes.is_empty() {
            if self.partial.is_empty()
                && let Some(record) = bytes.split_off(..record_len(bytes))
            {
                each(&record[PREFIX_LEN..]);
                continue;
            }
            let (part, rest) =
                bytes.split_at(bytes.len().min(record_len(&self.partial) - self.partial.len()));
            self.partial.extend_from_slice(part);
            bytes = rest;
            if self.partial.len() == record_len(&self.partial) {
                each(&self.partial[PREFIX_LEN..]);
                self.partial.clear();
            }
        }
    }

    pub fn feed(&mut self, bytes: &[u8], path: Path, datagrams: &mut Vec<Datagram>, context: &mut Context) {
        self.split(bytes, |datagram| {
            // No tunnel protocol has messages this short, and one read full of them would exhaust the frame pool.
            let frame = if datagram.len() < 16 {
                Err(DropReason::Malformed)
            } else {
                context.allocator.copy(datagram).ok_or(DropReason::NoBuffer)
            };
            match frame {
                Ok(frame) => datagrams.push(Datagram { frame, path, class: 0 }),
                Err(reason) => context.sink.drops.add(reason, 1),
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn datagrams_come_out_whole_however_the_stream_is_cut(
            lens in vec(prop_oneof![0usize..5, 250usize..260, Just(MAX_DATAGRAM_LEN)], 0..8),
            cuts in vec(prop_oneof![1usize..5, 1usize..100_000], 1..8),
        ) {
            let sent: Vec<Vec<u8>> = lens.iter().map(|&len| (0..len).map(|at| (at * 7) as u8).collect()).collect();
            let stream: Vec<u8> = sent.iter().flat_map(|it| [&prefix(it).unwrap()[..], it].concat()).collect();
            let (mut deframer, mut received, mut rest) = (Deframer::default(), Vec::new(), stream.as_slice());
            for cut in cuts.iter().cycle() {
                let Some(part) = rest.split_off(..rest.len().min(*cut)).filter(|part| !part.is_empty()) else { break };
                deframer.split(part, |datagram| received.push(datagram.to_vec()));
            }
            prop_assert!(received == sent && deframer.partial.is_empty());
        }
    }

    #[test]
    fn the_prefix_is_big_endian() {
        assert_eq!([prefix(&[0; 258]), prefix(&[0; MAX_DATAGRAM_LEN + 1])], [Some([1, 2]), None]);
    }
}
