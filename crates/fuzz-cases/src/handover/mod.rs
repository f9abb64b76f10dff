//! The two states of an upgrade: any bytes are refused or imported without a panic, and what was imported can be handed
//! over again.
//!
//! `version-1` has the states of two real gateways, one on the kernel path and one on XDP. Their keys are made up, and
//! so is the second one's IPsec tunnel.

#[cfg(test)]
mod stored;

use std::time::Duration;

use lanegate::fuzzing::read_supervisor_state;
use lanegate_esp::{EspControl, GcmLibrary, TunnelConfig};
use lanegate_handover::{PacketState, esp, routing, wireguard};
use lanegate_packet::tunnel::{ControlPlane, TunnelId};
use lanegate_packet::{Now, Time};
use lanegate_router::{NatConfig, RouterChange, Uplink};
use lanegate_wireguard::{Entropy, PublicKey, SecretKey, WireGuardControl};

use crate::support::choices::Choices;
use crate::support::gateway::{Gateway, ports, with_batch};

const SUPERVISOR_STATES: [&[u8]; 2] =
    [include_bytes!("version-1/kernel.json"), include_bytes!("version-1/xdp.json")];
const PACKET_STATES: [&[u8]; 2] =
    [include_bytes!("version-1/kernel.state"), include_bytes!("version-1/xdp.state")];
const TUNNELS: u32 = 64;
/// That of the stored states.
const NAT_ADDRESS: [u8; 4] = [192, 0, 2, 1];

/// A control plane that has imported the state, and has the peers that the state names.
fn import_wireguard(state: &wireguard::State, now: Time) -> Option<WireGuardControl> {
    let mut random = fastrand::Rng::with_seed(0);
    let (mut control, _) = WireGuardControl::new(Entropy::new(move |bytes| random.fill(bytes)));
    control.set_private_key(&SecretKey::new(&[1; 32]), now);
    for peer in state.peers.iter().filter(|peer| peer.tunnel < TUNNELS) {
        control.add_peer(TunnelId(peer.tunnel), PublicKey(peer.public_key));
    }
    control.import(state, true, now).ok().map(|()| control)
}

/// Imports the state into a control plane that has the tunnels which it names, and returns what that exports.
fn pass_through_esp(state: &esp::State, now: Time) -> Option<esp::State> {
    let (mut control, _) = EspControl::new(GcmLibrary::Ring, |bytes| bytes.fill(1));
    let now = Now { time: now, wall: Duration::ZERO };
    for record in state.tunnels.iter().filter(|record| record.tunnel < TUNNELS) {
        control.set_tunnel(TunnelId(record.tunnel), TunnelConfig::default(), now);
    }
    control.import(state, true, now).ok().map(|()| control.export())
}

/// Imports the state into the routers of `workers` workers, and returns what they export. Then all flows must expire.
fn pass_through_routers(state: &routing::State, workers: usize, now: Time) -> routing::State {
    let mut exported = routing::State::default();
    with_batch(|batch| {
        batch.context.now = now;
        let mut gateway = Gateway::new(ports(), 1420, workers, batch);
        let nat = NatConfig {
            uplinks: vec![Uplink { port: 0, addresses: vec![NAT_ADDRESS.into()] }],
            ports: 1024..=65_535,
            forwards: Vec::new(),
        };
        gateway.apply(RouterChange::Nat(Some(Box::new(nat))));
        for router in &mut gateway.routers {
            router.import(state, TUNNELS, gateway.batch);
            exported.append(router.export());
        }
        gateway.rest();
    });
    exported
}

fn check_packet_state(bytes: &[u8], workers: usize) {
    let Ok(state) = PacketState::decode(bytes) else { return };
    // The importer's clock is its own, whatever the state says of the time.
    let stored = PacketState::decode(PACKET_STATES[1]).expect("the stored state is valid");
    let mut now = Now { time: stored.paused_at.into(), wall: Duration::from_secs(1_800_000_000) };
    if let Some(mut control) = import_wireguard(&state.wireguard, now.time) {
        assert!(import_wireguard(&control.export(), now.time).is_some());
        for _ in 0..20 {
            control.on_deadline(now);
            (0..TUNNELS).for_each(|tunnel| _ = control.status(TunnelId(tunnel), now.time));
            now.time = now.time + Duration::from_secs(30);
        }
    }
    if let Some(once) = pass_through_esp(&state.esp, now.time) {
        assert_eq!(pass_through_esp(&once, now.time).map(|twice| twice.sas.len()), Some(once.sas.len()));
    }
    let once = pass_through_routers(&state.routing, workers, stored.paused_at.into());
    let twice = pass_through_routers(&once, workers, stored.paused_at.into());
    assert!(once.nat_flows.len() <= state.routing.nat_flows.len());
    assert_eq!(
        (twice.nat_flows.len(), twice.policy_flows.len()),
        (once.nat_flows.len(), once.policy_flows.len())
    );
}

fn check_supervisor_state(bytes: &[u8]) {
    let Ok((config, exported)) = read_supervisor_state(bytes) else { return };
    let again = read_supervisor_state(exported.as_bytes()).expect("a successor's own state is valid");
    assert!(again.0 == config);
}

pub fn run(bytes: &[u8]) {
    let mut choices = Choices(bytes);
    let (kind, workers) = (choices.below(8), choices.pick(&[1, 3]));
    let mut state = choices.pick(if kind < 3 { &SUPERVISOR_STATES } else { &PACKET_STATES }).to_vec();
    if matches!(kind, 0 | 3) {
        state = choices.0.to_vec();
    } else {
        // Few changes leave more of the state valid, so that the import is reached.
        let count = 1 + choices.below(4);
        choices.steps(count, |choices| {
            let (at, len) = (choices.below(state.len()), choices.pick(&[1, 1, 1, 0, 2]));
            let new = match choices.below(4) {
                // The largest numbers of postcard's format and of JSON.
                0 if kind < 3 => u64::MAX.to_string().into_bytes(),
                0 => [vec![0xff; choices.pick(&[4, 9])], vec![1]].concat(),
                _ => vec![choices.byte_like(&[0, 1, b'0', b'9'])],
            };
            state.splice(at..state.len().min(at + len), new);
        });
    }
    if kind < 3 { check_supervisor_state(&state) } else { check_packet_state(&state, workers) }
}
