//! Why a peer does not connect, in words, for the status and for the log.

use std::time::Duration;

use lanegate_packet::Path;
use lanegate_wireguard::{HandshakeFailure, PeerStatus, UnknownSender, UnknownSenders};

use crate::config::{Endpoint, PeerState};
use crate::status::Access;

pub fn show_path(path: &Path) -> String {
    match path.via {
        lanegate_esp::NATIVE => path.remote.ip().to_string(),
        via => format!("{}{}", if via.is_tcp() { "tcp://" } else { "" }, path.socket_address()),
    }
}

pub fn explain_failure(failure: HandshakeFailure, status: &PeerStatus) -> String {
    let endpoint = status.endpoint.as_ref().map_or("its endpoint".into(), show_path);
    match failure {
        HandshakeFailure::StaleTimestamp => {
            "its handshake is no newer than an earlier one: a replay, or its clock went back; \
                                    set its clock, or remove the peer and add it again"
                .into()
        }
        HandshakeFailure::BadResponse => {
            format!("the answer from {endpoint} does not decrypt; the PresharedKey differs")
        }
        HandshakeFailure::WeakKey => {
            "its PublicKey is not one that any private key has; copy it from the peer again".into()
        }
        HandshakeFailure::Silent => format!(
            "it went silent at {endpoint}; it has left or is switched off, or the path to it is broken"
        ),
        HandshakeFailure::Unconfirmed => format!(
            "its handshakes arrive from {endpoint}, but it does not take our answers; the PresharedKey differs, \
             or our packets do not reach it"
        ),
        HandshakeFailure::Unanswered => format!(
            "{endpoint} does not answer our handshakes; it is down or unreachable, a firewall is in the way, or one \
             side has the wrong PublicKey for the other"
        ),
    }
}

/// `None` for a peer that may connect.
pub fn explain_state(access: &Access) -> Option<String> {
    match access.state {
        PeerState::Enabled => None,
        PeerState::Disabled => Some("it is disabled; `lanegate peer enable` lets it connect again".into()),
        PeerState::Expired => Some(format!(
            "it has expired at {}; `lanegate peer set --expires` gives it more time",
            access.expires?
        )),
    }
}

/// Why a peer is not connected although the gateway itself is in order. `configured` is its `Endpoint` in the file.
pub fn explain(status: &PeerStatus, configured: Option<&Endpoint>, listen_port: u16) -> String {
    match (status.failure, status.endpoint, configured) {
        (Some(failure), ..) => explain_failure(failure, status),
        _ if status.unanswered_initiations > 0 => "we have sent a handshake, and wait for the answer".into(),
        _ if status.last_handshake.is_some() => "it is idle; the next packet starts a handshake".into(),
        (_, Some(_), _) => "no handshake is complete yet; the next packet starts one".into(),
        (_, None, Some(endpoint)) => {
            format!(
                "the name of its endpoint {endpoint} does not resolve; check the name, and the host's resolver"
            )
        }
        (_, None, None) => format!(
            "it has no Endpoint, so it must call first, and no handshake has come with its key; check that UDP \
             port {listen_port} reaches us, and look for it among the strangers"
        ),
    }
}

/// For each kind of handshake that came from no peer: the Unix time of the latest, and what was wrong with it.
pub fn explain_unknown_senders(senders: &UnknownSenders) -> [Option<(Duration, String)>; 2] {
    let explain = |it: UnknownSender, fault: &str| {
        (it.seen, format!("a handshake from {} {fault}", show_path(&it.path)))
    };
    let wrong_mac1 = |it| explain(it, "is meant for another public key than this gateway's");
    let unknown = |(it, key)| explain(it, &format!("names the public key {key}, which is no peer's"));
    [senders.wrong_mac1.map(wrong_mac1), senders.unknown.map(unknown)]
}
