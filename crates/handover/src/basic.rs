//! The values that several records share.

use std::net::IpAddr;

use lanegate_packet::{Time, Via, replay};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

pub type Secret = Zeroizing<[u8; 32]>;

/// Nanoseconds of `CLOCK_BOOTTIME`, which both processes read.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Moment(pub u64);

impl From<Time> for Moment {
    fn from(time: Time) -> Self {
        Self(time.0)
    }
}

impl From<Moment> for Time {
    /// The limit of 292 years leaves room to add any timeout.
    fn from(moment: Moment) -> Self {
        Self(moment.0.min(u64::MAX / 2))
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Transport {
    Udp,
    AcceptedTcp,
    DialedTcp,
    Listener(u8),
}

/// See [`lanegate_packet::Path`].
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Path {
    remote: IpAddr,
    port: u16,
    local: IpAddr,
    link: u32,
    transport: Transport,
}

impl From<lanegate_packet::Path> for Path {
    fn from(lanegate_packet::Path { remote, local, link, port, via }: lanegate_packet::Path) -> Self {
        let transport = match via {
            Via::Udp => Transport::Udp,
            Via::AcceptedTcp => Transport::AcceptedTcp,
            Via::DialedTcp => Transport::DialedTcp,
            Via::Listener(position) => Transport::Listener(position),
        };
        Self { remote: remote.ip(), port, local: local.ip(), link, transport }
    }
}

impl From<Path> for lanegate_packet::Path {
    fn from(Path { remote, port, local, link, transport }: Path) -> Self {
        let via = match transport {
            Transport::Udp => Via::Udp,
            Transport::AcceptedTcp => Via::AcceptedTcp,
            Transport::DialedTcp => Via::DialedTcp,
            Transport::Listener(position) => Via::Listener(position),
        };
        Self { remote: remote.into(), local: local.into(), link, port, via }
    }
}

#[derive(Serialize, Deserialize)]
pub struct ReplayWindow {
    pub highest: u64,
    /// A bit for each counter that has been received, in aligned words of 64. The first word has the bit of `highest`,
    /// and each further one the counters before. All counters below the last word count as received.
    pub words: Vec<u64>,
}

impl From<&replay::ReplayWindow> for ReplayWindow {
    fn from(window: &replay::ReplayWindow) -> Self {
        Self { highest: window.highest(), words: window.export() }
    }
}

impl ReplayWindow {
    pub fn copy_to(&self, window: &replay::ReplayWindow) {
        window.import(self.highest, &self.words);
    }
}
