//! A thread that asks the packet process for news each second. It logs what happens to peers and saves their
//! state. The question also shows up a packet thread that is stuck.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use anyhow::Result;
use lanegate_engine::clock;
use lanegate_packet::TokenBucket;
use lanegate_packet::tunnel::TunnelId;
use lanegate_wireguard::{HandshakeFailure, PeerStatus, PublicKey, Strangers};

use super::saved_state::SavedState;
use crate::gateway::{Gateway, SharedGateway};
use crate::status::diagnosis::{explain_failure, explain_strangers, show_path};

const NEWS_GAP: Duration = Duration::from_secs(1);
/// Saving costs time for each peer, so it gets at most this share of ours.
const SAVE_SHARE: u32 = 20;
/// The file is written whole, so a larger one is written less often.
const SAVE_GAP_FOR_A_PEER: Duration = Duration::from_millis(3);
const SAVE_GAPS: RangeInclusive<Duration> = Duration::from_millis(1500)..=Duration::from_secs(9);
/// For all peers together: a burst, then five lines a second.
const LINE_COST: Duration = Duration::from_millis(200);
const LINE_BURST: u32 = 200;
/// For each kind of stranger.
const STRANGER_GAP: Duration = Duration::from_secs(60);

/// What the log last said of a peer.
#[derive(Clone, PartialEq)]
enum Condition {
    Unknown,
    Connected(String),
    Failing(HandshakeFailure),
}

#[derive(Default)]
struct Chronicle {
    peers: HashMap<TunnelId, (PublicKey, Condition)>,
    allowance: TokenBucket,
    left_out: u64,
    /// When the stranger of each kind that was last logged had been seen.
    strangers: [Duration; 2],
    stranger_allowances: [TokenBucket; 2],
}

/// The thread ends with the packet process.
pub fn start(shared: SharedGateway, state: Option<SavedState>) -> Result<()> {
    let (mut chronicle, mut is_unsaved, mut next_save) = (Chronicle::default(), false, Instant::now());
    let observe = move || {
        loop {
            std::thread::sleep(NEWS_GAP);
            let mut gateway = shared.lock();
            let Ok(news) = gateway.packets.news() else { return };
            // Retries to a peer that is gone would wear the disk for nothing.
            is_unsaved |=
                news.peers.iter().any(|(_, status)| status.failure != Some(HandshakeFailure::Unanswered));
            let lines: Vec<_> =
                news.peers.iter().filter_map(|(tunnel, it)| chronicle.line(&gateway, *tunnel, it)).collect();
            drop(gateway);
            for (is_failure, line) in lines {
                if is_failure { tracing::warn!("{line}") } else { tracing::info!("{line}") }
            }
            chronicle.log_rest(&news.strangers);
            let now = Instant::now();
            if let Some(state) =
                state.as_ref().filter(|_| now >= next_save && std::mem::take(&mut is_unsaved))
            {
                let gap = (SAVE_GAP_FOR_A_PEER * state.save(&shared) as u32)
                    .clamp(*SAVE_GAPS.start(), *SAVE_GAPS.end());
                next_save = now + gap.max(now.elapsed() * SAVE_SHARE);
            }
        }
    };
    std::thread::Builder::new().name("observer".into()).spawn(observe)?;
    Ok(())
}

impl Chronicle {
    /// With whether it tells of a failure.
    fn line(&mut self, gateway: &Gateway, tunnel: TunnelId, status: &PeerStatus) -> Option<(bool, String)> {
        let key = gateway.model.peer_at(tunnel)?.public_key;
        let condition = match (status.endpoint.filter(|_| status.is_connected), status.failure) {
            (Some(path), _) => Condition::Connected(show_path(&path)),
            (None, Some(failure)) => Condition::Failing(failure),
            (None, None) => Condition::Unknown,
        };
        let earlier = self.peers.insert(tunnel, (key, condition.clone())).filter(|(known, _)| *known == key);
        let (is_failure, event) = match (earlier.map_or(Condition::Unknown, |(_, it)| it), condition) {
            (earlier, condition) if earlier == condition => return None,
            (_, Condition::Unknown) => return None,
            (Condition::Connected(from), Condition::Connected(to)) => {
                (false, format!("has roamed from {from} to {to}"))
            }
            (_, Condition::Connected(at)) => (false, format!("is connected at {at}")),
            (_, Condition::Failing(failure)) => {
                (true, format!("cannot connect: {}", explain_failure(failure, status)))
            }
        };
        let is_allowed = self.allowance.take(clock::time(), LINE_COST, LINE_BURST);
        self.left_out += u64::from(!is_allowed);
        is_allowed.then(|| (is_failure, format!("peer {} {event}", gateway.label(&key))))
    }

    fn log_rest(&mut self, strangers: &Strangers) {
        let now = clock::time();
        if self.left_out > 0 {
            tracing::info!(
                "{} more events of peers are left out; `lanegate status` shows each peer",
                std::mem::take(&mut self.left_out)
            );
        }
        for (kind, latest) in explain_strangers(strangers).into_iter().enumerate() {
            if let Some((stranger, message)) = latest
                && stranger.seen != self.strangers[kind]
                && self.stranger_allowances[kind].take(now, STRANGER_GAP, 1)
            {
                self.strangers[kind] = stranger.seen;
                tracing::info!("{message}");
            }
        }
    }
}
