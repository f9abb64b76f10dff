//! The queries about tunnels and their far ends, whichever their protocol.

use std::time::Duration;

use lanegate_esp::TunnelStatus;
use lanegate_packet::Time;
use lanegate_packet::tunnel::TunnelId;
use lanegate_wireguard::PeerStatus;
use serde::{Deserialize, Serialize};

use crate::Engine;
use crate::channel::Channel;
use crate::protocols::Protocols;

/// How many peers one reply to [`Query::Moves`] has at most.
pub const MAX_MOVES: usize = 2000;

#[derive(Serialize, Deserialize)]
pub enum Query {
    /// The reply has a `PeerStatus` for each of these tunnels, in the same order.
    Statuses(Vec<TunnelId>),
    /// The reply has each tunnel whose endpoint, handshakes or presence have changed since the last such query,
    /// with its `PeerStatus`, and then the `UnknownSenders`. It comes only if the control thread and every worker are
    /// alive.
    Events,
    /// The reply is the `UnknownSenders`: the latest handshakes that came from no peer.
    UnknownSenders,
    /// The reply has tunnels whose peer has come or gone, each with the Unix time since which it is here, if it is.
    Moves,
}

/// An IPsec tunnel's peer is here for as long as the tunnel has SAs, which only a fresh IKE exchange gives it.
fn as_peer(status: TunnelStatus) -> PeerStatus {
    PeerStatus {
        endpoint: status.endpoint,
        last_handshake: status.last_keyed,
        is_connected: status.is_connected,
        here_since: status.connected_since,
        rx_bytes: status.received_bytes,
        tx_bytes: status.sent_bytes,
        ..PeerStatus::default()
    }
}

impl Protocols {
    pub(crate) fn status(&self, tunnel: TunnelId, now: Time) -> PeerStatus {
        self.wireguard
            .status(tunnel, now)
            .or_else(|| self.esp.status(tunnel).map(as_peer))
            .unwrap_or_default()
    }

    fn take_changed(&mut self, now: Time) -> Vec<(TunnelId, PeerStatus)> {
        let mut changed = self.wireguard.take_changed_peers(now);
        changed.extend(self.esp.take_changed().into_iter().map(|tunnel| (tunnel, self.status(tunnel, now))));
        changed
    }

    fn take_moves(&mut self, now: Time) -> Vec<(TunnelId, Option<Duration>)> {
        let mut moves = self.wireguard.take_moved_peers(MAX_MOVES);
        while moves.len() < MAX_MOVES
            && let Some(tunnel) = self.esp.take_moved()
        {
            moves.push((tunnel, None));
        }
        // A removed tunnel's identifier may have gone to the other protocol, so only the present owner counts.
        moves.iter_mut().filter(|it| it.1.is_none()).for_each(|it| it.1 = self.status(it.0, now).here_since);
        moves
    }
}

impl Query {
    pub(crate) fn answer(self, engine: &Engine, channel: &mut Channel) -> std::io::Result<()> {
        match self {
            Self::Statuses(tunnels) => {
                let statuses: Vec<_> = engine.call(move |protocols, now, _| {
                    tunnels.into_iter().map(|tunnel| protocols.status(tunnel, now.time)).collect()
                });
                channel.send(&statuses, &[])
            }
            Self::Events => {
                engine.synchronize();
                let events =
                    engine.call(|it, now, _| (it.take_changed(now.time), it.wireguard.unknown_senders()));
                channel.send(&events, &[])
            }
            Self::Moves => {
                channel.send(&engine.call(|protocols, now, _| protocols.take_moves(now.time)), &[])
            }
            Self::UnknownSenders => {
                channel.send(&engine.call(|protocols, _, _| protocols.wireguard.unknown_senders()), &[])
            }
        }
    }
}
