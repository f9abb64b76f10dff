//! The requests that we make of XFRM. The kernel passes some on to the IKE daemon, as if they were its own events.

use lanegate_esp::SaReport;
use netlink_packet_core::{NLM_F_ACK, NLM_F_DUMP, NLM_F_REPLACE, NLM_F_REQUEST};
use zerocopy::{Immutable, IntoBytes};

use super::abi::{self, attribute, kind};
use super::messages::{KernelPolicy, KernelSa, Template};

/// The kernel's own limit on a replay window, in words of 32 bits.
const MAX_BITMAP_WORDS: u32 = 128;

pub struct Request {
    kind: u16,
    flags: u16,
    body: Vec<u8>,
}

impl Request {
    fn new(kind: u16, flags: u16, fixed: &(impl IntoBytes + Immutable)) -> Self {
        Self { kind, flags, body: fixed.as_bytes().to_vec() }
    }

    /// Each attribute that we send has a whole number of words, and so needs no padding.
    fn with(mut self, kind: u16, payload: &[u8]) -> Self {
        self.body.extend([[4 + payload.len() as u16, kind].as_bytes(), payload].concat());
        self
    }

    pub fn encode(&self, sequence: u32) -> Vec<u8> {
        let len = (size_of::<abi::Header>() + self.body.len()) as u32;
        let header =
            abi::Header { len, kind: self.kind, flags: NLM_F_REQUEST | self.flags, sequence, port: 0 };
        [header.as_bytes(), &self.body].concat()
    }

    /// One for the SAs, and one for the policies.
    pub fn dumps() -> [Self; 2] {
        [kind::GET_SA, kind::GET_POLICY].map(|kind| Self::new(kind, NLM_F_DUMP, &()))
    }

    /// Has the IKE daemon negotiate an SA for a policy.
    pub fn acquire(policy: &KernelPolicy, Template { raw, .. }: &Template) -> Self {
        let acquire = abi::Acquire {
            id: raw.id,
            source: raw.source,
            selector: policy.info.selector,
            policy: policy.info,
            algorithms: raw.algorithms,
            sequence: 0,
        };
        let request =
            Self::new(kind::ACQUIRE, NLM_F_ACK, &acquire).with(attribute::TEMPLATES, raw.as_bytes());
        request.with(attribute::INTERFACE_ID, policy.interface_id.as_bytes())
    }

    /// After a soft expiry the IKE daemon replaces the SA. A hard one deletes it at once.
    pub fn expire(sa: &KernelSa, is_hard: bool) -> Self {
        Self::new(
            kind::EXPIRE,
            NLM_F_ACK,
            &abi::SaExpiry { sa: sa.info, is_hard: is_hard.into(), padding: [0; _] },
        )
    }

    /// Gives the kernel's SA our counts. The kernel then takes no packet up to `highest_received`, so that no one can
    /// move the SA to another address with an old one.
    pub fn set_counters(sa: &KernelSa, SaReport { usage, last_sent, highest_received }: SaReport) -> Self {
        let abi::SaInfo { id, family, source, reqid, .. } = sa.info;
        let id =
            abi::SaId { destination: id.destination, spi: id.spi, family, protocol: id.protocol, padding: 0 };
        // The times stay, as an SA that seems to have been added at zero expires at once.
        let usage = abi::Usage { bytes: usage.bytes, packets: usage.packets, ..sa.info.usage };
        let request = Self::new(
            kind::SET_COUNTERS,
            NLM_F_ACK | NLM_F_REPLACE,
            &abi::CountersId { sa: id, source, flags: 0, reqid },
        );
        let request = request.with(attribute::USAGE, usage.as_bytes());
        let [(sent_high, sent), (received_high, received)] =
            [last_sent, highest_received].map(|it| ((it >> 32) as u32, it as u32));
        let bitmap = if highest_received == 0 { 0 } else { u32::MAX };
        let Some(state) = sa.replay_bitmap else {
            return request.with(attribute::REPLAY, abi::Replay { sent, received, bitmap }.as_bytes());
        };
        let state = abi::ReplayBitmap { sent, received, sent_high, received_high, ..state };
        let words = vec![bitmap; state.words.min(MAX_BITMAP_WORDS) as usize];
        request.with(attribute::REPLAY_BITMAP, &[state.as_bytes(), words.as_bytes()].concat())
    }
}
