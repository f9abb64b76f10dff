//! The fragments for a NAT address that have overtaken their packet's first fragment.
//!
//! Only the first fragment tells whether a packet is for the NAT or for the host. So the XDP program passes an earlier
//! one to the kernel, and puts a copy in a ring buffer. Whichever of the kernel and the router gets the first fragment
//! can then reassemble the packet.

use std::io;
use std::os::fd::OwnedFd;

use aya::maps::{Map, MapData, RingBuf};
use lanegate_packet::BURST;
use rustix::event::{PollFd, PollFlags, poll};

use super::XdpError;

pub struct EarlyFragments(RingBuf<MapData>);

/// Reads a `struct early_fragment` of `steer.c`.
fn parse(record: &[u8]) -> Option<(u32, Vec<u8>)> {
    let (link, rest) = record.split_first_chunk()?;
    let (len, bytes) = rest.split_first_chunk()?;
    Some((u32::from_ne_bytes(*link), bytes.get(..u32::from_ne_bytes(*len) as usize)?.to_vec()))
}

impl EarlyFragments {
    pub fn open(table: OwnedFd) -> Result<Self, XdpError> {
        let ring = MapData::from_fd(table).and_then(|table| RingBuf::try_from(Map::RingBuf(table)));
        ring.map(Self).map_err(|error| XdpError::Table("early fragments", io::Error::other(error)))
    }

    /// Waits for the next Ethernet frames, and returns each with the index of the link that it arrived on.
    pub fn receive(&mut self) -> Vec<(u32, Vec<u8>)> {
        loop {
            let frames: Vec<_> = std::iter::from_fn(|| parse(&self.0.next()?)).take(BURST).collect();
            if !frames.is_empty() {
                return frames;
            }
            let _ = poll(&mut [PollFd::new(&self.0, PollFlags::IN)], None);
        }
    }
}
