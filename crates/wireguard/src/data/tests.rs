//! What a worker holds of a peer whose packets go to other workers.

use std::time::Duration;

use lanegate_packet::tunnel::{ControlOutput, ControlPlane};
use lanegate_packet::{Now, Time};

use super::*;
use crate::message::Body;
use crate::{Entropy, SavedPeer, SecretKey, WireGuardControl};

const PEER: TunnelId = TunnelId(0);

fn node(own: u8, other: u8) -> (WireGuardControl, WireGuardData) {
    let (mut control, data) = WireGuardControl::new(Entropy::new(fastrand::fill));
    control.set_private_key(&SecretKey::new(&[own; 32]), Time(0));
    control.set_up(true, Time(0));
    control.add_peer(PEER, SecretKey::new(&[other; 32]).public_key().unwrap());
    (control, data)
}

#[test]
fn an_idle_worker_lets_go_of_a_session_that_has_ended() {
    let path = Path::to(([192, 0, 2, 1], 1).into());
    let (mut responder, mut worker) = node(1, 2);
    let mut shake_hands = |worker: &mut WireGuardData, second: u64| {
        let wall = Duration::from_secs(second);
        let (now, (mut initiator, _)) = (Now { time: Time(0) + wall, wall }, node(2, 1));
        let saved = SavedPeer { endpoint: Some(path), needs_handshake: true, ..SavedPeer::default() };
        initiator.restore_peer(PEER, &saved, now.time);
        initiator.on_deadline(now);
        for output in initiator.outputs().drain(..) {
            if let ControlOutput::Send { message, .. } = output {
                let body = Body::parse(&message).unwrap();
                responder.on_message(now, HandshakeMessage { body, path, class: 0 }, false);
            }
        }
        for output in responder.outputs().drain(..) {
            if let ControlOutput::Command(command) = output {
                worker.apply(command);
            }
        }
    };
    shake_hands(&mut worker, 10);
    worker.apply(Command::Flush(PEER));
    let first = Arc::downgrade(worker.peers[0].as_ref().unwrap().sessions().next().unwrap());
    shake_hands(&mut worker, 20);
    assert!(first.upgrade().is_none(), "the keys are still in memory");
}
