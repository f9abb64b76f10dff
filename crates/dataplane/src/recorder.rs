//! For `lanegate capture`: keeps copies of the packets that match a filter, until the supervisor fetches them.

use std::net::IpAddr;
use std::sync::Mutex;
use std::time::Duration;

use etherparse::{LaxNetSlice, LaxSlicedPacket};
use ipnet::IpNet;
use lanegate_engine::clock;
use lanegate_packet::tap::{Disposition, Layer, Tap};
use lanegate_packet::tunnel::{DataPlane, TunnelId};
use lanegate_packet::{Path, lock};
use lanegate_wireguard::WireGuardData;
use serde::{Deserialize, Serialize};

/// Once this much waits to be fetched, further packets are only counted. Forwarding never waits for a capture.
const MAX_BYTES: usize = 8 << 20;

#[derive(Default, Serialize, Deserialize)]
pub struct Filter {
    pub only_drops: bool,
    pub peer: Option<PeerFilter>,
}

#[derive(Serialize, Deserialize)]
pub struct PeerFilter {
    pub tunnel: TunnelId,
    pub prefixes: Vec<IpNet>,
}

#[derive(Serialize, Deserialize)]
pub struct Record {
    /// When the packet was seen, since the Unix epoch.
    pub time: Duration,
    pub layer: Layer,
    pub disposition: Disposition,
    pub bytes: Vec<u8>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Recording {
    pub records: Vec<Record>,
    /// How many more packets matched, but found no room.
    pub missed: u64,
}

#[derive(Default)]
struct State {
    filter: Filter,
    /// The endpoint of the filter's peer.
    endpoint: Option<Path>,
    recording: Recording,
    bytes: usize,
}

#[derive(Default)]
pub struct Recorder(Mutex<State>);

/// Guesses whether a packet that the router dropped starts with an IP header or, if not, an Ethernet header.
pub fn is_ip(bytes: &[u8]) -> bool {
    let word = |at: usize| bytes.get(at..at + 2).map_or(0, |it| usize::from(it[0]) << 8 | usize::from(it[1]));
    let claimed_len = match word(0) >> 12 {
        4 => word(2),
        6 => word(4) + 40,
        _ => return false,
    };
    let has_that_len = (claimed_len..claimed_len + 32).contains(&bytes.len());
    has_that_len || !matches!(word(12), 0x0800 | 0x0806 | 0x8100 | 0x86dd)
}

fn addresses(bytes: &[u8]) -> Option<[IpAddr; 2]> {
    let packet = if is_ip(bytes) {
        LaxSlicedPacket::from_ip(bytes).ok()
    } else {
        LaxSlicedPacket::from_ethernet(bytes).ok()
    };
    match packet?.net? {
        LaxNetSlice::Ipv4(ip) => Some([ip.header().source(), ip.header().destination()].map(IpAddr::from)),
        LaxNetSlice::Ipv6(ip) => Some([ip.header().source(), ip.header().destination()].map(IpAddr::from)),
        _ => None,
    }
}

fn leads_to(path: &Path, endpoint: Option<Path>) -> bool {
    endpoint.is_some_and(|endpoint| (endpoint.remote, endpoint.port) == (path.remote, path.port))
}

impl State {
    fn may_want(&self, layer: Layer, disposition: Disposition, bytes: &[u8]) -> bool {
        let is_of = |peer: &PeerFilter| match layer {
            Layer::Inner(tunnel) => tunnel == peer.tunnel,
            // A handshake may change the peer's endpoint, so `take` filters these once the endpoint is known.
            Layer::Outer(_) if self.endpoint.is_none() || WireGuardData::is_control(bytes) => true,
            Layer::Outer(path) => leads_to(&path, self.endpoint),
            Layer::Router => {
                addresses(bytes).iter().flatten().any(|ip| peer.prefixes.iter().any(|it| it.contains(ip)))
            }
        };
        (!self.filter.only_drops || matches!(disposition, Disposition::Dropped(_)))
            && self.filter.peer.as_ref().is_none_or(is_of)
    }
}

impl Recorder {
    /// Returns the records so far, and goes on with `filter`, whose peer now has this `endpoint`.
    pub fn take(&self, filter: Option<Filter>, endpoint: Option<Path>) -> Recording {
        let fresh = State { filter: filter.unwrap_or_default(), endpoint, ..State::default() };
        let mut old = std::mem::replace(&mut *lock(&self.0), fresh);
        old.recording.records.retain(|record| match &record.layer {
            Layer::Outer(path) if old.filter.peer.is_some() => {
                leads_to(path, old.endpoint) || leads_to(path, endpoint)
            }
            _ => true,
        });
        old.recording
    }
}

impl Tap for Recorder {
    fn see(&self, layer: Layer, disposition: Disposition, bytes: &[u8]) {
        let mut state = lock(&self.0);
        if !state.may_want(layer, disposition, bytes) {
            return;
        }
        if state.bytes < MAX_BYTES {
            state.bytes += size_of::<Record>() + bytes.len();
            let record = Record { time: clock::now().wall, layer, disposition, bytes: bytes.to_vec() };
            state.recording.records.push(record);
        } else {
            state.recording.missed += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_not_fetched_in_time_is_only_counted() {
        let recorder = Recorder::default();
        (0..1000).for_each(|_| recorder.see(Layer::Router, Disposition::ToPeer, &[0; 60_000]));
        let recording = recorder.take(None, None);
        assert!(recording.records.len() <= MAX_BYTES / 60_000 + 1);
        assert_eq!(recording.records.len() as u64 + recording.missed, 1000);
    }

    #[test]
    fn a_frame_whose_address_looks_like_an_ip_header_is_still_a_frame() {
        let (mut frame, builder) =
            (Vec::new(), etherparse::PacketBuilder::ethernet2([2; 6], [0x46, 0, 1, 2, 3, 4]));
        builder.ipv4([8, 0, 0, 1], [10, 0, 0, 2], 64).udp(1, 2).write(&mut frame, b"hello").unwrap();
        assert!(!is_ip(&frame) && is_ip(&frame[14..]));
        assert_eq!(addresses(&frame), Some([[8, 0, 0, 1].into(), [10, 0, 0, 2].into()]));
    }
}
