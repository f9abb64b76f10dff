//! Why a peer does not connect, in words, for the status and for the log.

use lanegate_packet::{Path, Via};
use lanegate_wireguard::{HandshakeFailure, PeerStatus, PublicKey, Stranger, Strangers};

use crate::gateway::Gateway;

pub fn show_path(path: &Path) -> String {
    format!("{}{}", if path.via == Via::Udp { "" } else { "tcp://" }, path.socket_address())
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
        HandshakeFailure::WeakKey => "its PublicKey is not one that any private key has".into(),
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

/// `None` if the peer is connected.
pub fn explain(gateway: &Gateway, key: &PublicKey, status: &PeerStatus) -> Option<String> {
    let text = match (status.failure, status.endpoint, gateway.roles.endpoints.get(key)) {
        _ if status.is_connected => return None,
        _ if gateway.model.public_key.is_none() => "this gateway has no private key".into(),
        _ if !gateway.is_link_up() => "this gateway's link is down".into(),
        _ if gateway.is_standby => "this gateway is the standby".into(),
        (Some(failure), ..) => explain_failure(failure, status),
        _ if status.unanswered_initiations > 0 => "we have sent a handshake, and wait for the answer".into(),
        _ if status.last_handshake.is_some() => "it is idle; the next packet starts a handshake".into(),
        (_, Some(_), _) => "no handshake is complete yet; the next packet starts one".into(),
        (_, None, Some(endpoint)) => format!("the name of its endpoint {endpoint} does not resolve"),
        (_, None, None) => format!(
            "it has no Endpoint, so it must call first, and no handshake has come with its key; check that UDP \
             port {} reaches us, and look for it among the strangers",
            gateway.listen_port
        ),
    };
    Some(text)
}

/// One for each kind of stranger.
pub fn explain_strangers(strangers: &Strangers) -> [Option<(Stranger, String)>; 2] {
    let misaddressed = |it: Stranger| {
        (
            it,
            format!(
                "a handshake from {} is meant for another public key than this gateway's",
                show_path(&it.path)
            ),
        )
    };
    let unknown = |(it, key): (Stranger, PublicKey)| {
        (
            it,
            format!(
                "a handshake from {} names the public key {key}, which is no peer's",
                show_path(&it.path)
            ),
        )
    };
    [strangers.misaddressed.map(misaddressed), strangers.unknown.map(unknown)]
}
