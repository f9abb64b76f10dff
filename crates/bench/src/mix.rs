//! Frame sizes: one, or several in fixed shares.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::measure;

/// Ethernet's header and check sequence.
const FRAME_OVERHEAD: usize = 18;
const IMIX: &str = "64x7+594x4+1438";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Mix {
    name: String,
    /// The frame sizes, each repeated as often as its share says.
    frames: Vec<usize>,
}

impl FromStr for Mix {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let part = |part: &str| {
            let (frame, share) = part.split_once('x').unwrap_or((part, "1"));
            let frame = frame.parse().ok().filter(|frame| (64..=1518).contains(frame))?;
            Some(vec![frame; share.parse().ok().filter(|share| (1..=100).contains(share))?])
        };
        let name = text.to_lowercase();
        let parts: Option<Vec<_>> =
            (if name == "imix" { IMIX } else { &name }).split('+').map(part).collect();
        let parts = parts.ok_or(format!("write a size from 64 to 1518, `imix`, or a mix like {IMIX}"))?;
        Ok(Self { frames: parts.concat(), name })
    }
}

impl TryFrom<String> for Mix {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Mix> for String {
    fn from(mix: Mix) -> String {
        mix.name
    }
}

impl fmt::Display for Mix {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.pad(&self.name)
    }
}

impl Mix {
    pub fn imix() -> Self {
        "imix".parse().expect("it is a mix's name")
    }

    pub fn packet_lens(&self) -> impl Iterator<Item = usize> + Clone {
        self.frames.iter().map(|frame| frame - FRAME_OVERHEAD)
    }

    pub fn random_packet_len(&self) -> usize {
        self.frames[fastrand::usize(..self.frames.len())] - FRAME_OVERHEAD
    }

    pub fn mean_frame(&self) -> f64 {
        self.frames.iter().sum::<usize>() as f64 / self.frames.len() as f64
    }

    pub fn gigabits(&self, mpps: f64) -> f64 {
        mpps * self.mean_frame() * 8e-3
    }

    /// The mean length of the plaintext: the IP packet, padded to 16 bytes.
    pub fn mean_padded_len(&self) -> f64 {
        let total: usize = self.packet_lens().map(|len| len.next_multiple_of(16)).sum();
        total as f64 / self.frames.len() as f64
    }

    /// The mean number of ChaCha20's 64-byte blocks that the plaintext begins.
    pub fn mean_blocks(&self) -> f64 {
        self.packet_lens().map(|len| len.div_ceil(64)).sum::<usize>() as f64 / self.frames.len() as f64
    }

    pub fn is_mixed(&self) -> bool {
        self.frames.iter().any(|frame| *frame != self.frames[0])
    }

    /// Measures R, as the mean over the mix's padded packets.
    pub fn reference_time(&self) -> f64 {
        let same = self.frames.chunk_by(|one, other| one == other);
        let padded = |frame: usize| (frame - FRAME_OVERHEAD).next_multiple_of(16);
        let times = same.map(|it| it.len() as f64 * measure::reference_time(padded(it[0])));
        times.sum::<f64>() / self.frames.len() as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mixes_are_read_with_their_shares() {
        assert_eq!("IMIX".parse::<Mix>().unwrap().mean_frame(), (64.0 * 7.0 + 594.0 * 4.0 + 1438.0) / 12.0);
        assert!("100x2+1518".parse::<Mix>().unwrap().packet_lens().eq([82, 82, 1500]));
        for wrong in ["", "63", "1519", "64x0", "64+", "64x"] {
            assert!(wrong.parse::<Mix>().is_err(), "{wrong}");
        }
    }
}
