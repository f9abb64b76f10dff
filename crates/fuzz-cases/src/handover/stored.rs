//! Today's program takes the stored states of version 1 whole. They never change.

use lanegate_handover::FormatError;
use serde_json::Value;

use super::*;

/// Later releases may add fields.
fn contains(whole: &Value, part: &Value) -> bool {
    match (whole, part) {
        (_, Value::Object(fields)) => {
            fields.iter().all(|(key, value)| whole.get(key).is_some_and(|it| contains(it, value)))
        }
        // Sets are listed in any order.
        (Value::Array(all), Value::Array(items)) => {
            all.len() == items.len() && items.iter().all(|item| all.iter().any(|it| contains(it, item)))
        }
        _ => whole == part,
    }
}

#[test]
fn the_supervisors_state_loses_no_field() {
    for (stored, ports) in SUPERVISOR_STATES.into_iter().zip([0, 2]) {
        let (config, exported) = read_supervisor_state(stored).unwrap();
        let [exported, stored] =
            [exported.as_bytes(), stored].map(|it| serde_json::from_slice::<Value>(it).unwrap());
        assert!(contains(&exported, &stored), "{exported}");
        let names: Vec<_> = config.peers.iter().map(|peer| peer.shown_name()).collect();
        assert_eq!((config.ports.len(), names), (ports, vec![Some("berlin"), None, Some("phone")]));
    }
}

#[test]
fn the_packet_processs_state_loses_no_session_or_flow() {
    let [kernel, xdp] = PACKET_STATES.map(|stored| PacketState::decode(stored).unwrap());
    assert_eq!((kernel.tcp_connections.len(), xdp.devices.len()), (1, 2));
    assert_eq!((xdp.routing.nat_flows.len(), xdp.routing.policy_flows.len()), (1, 1));
    assert_eq!((xdp.esp.tunnels[0].received_bytes, xdp.esp.sas[0].last_sent), (840, 5));
    for state in [kernel, xdp] {
        let (now, bytes) = (state.paused_at.into(), state.encode().unwrap());
        let control = import_wireguard(&state.wireguard, now).unwrap();
        let [berlin, silent] = [0, 1].map(|tunnel| control.status(TunnelId(tunnel), now).unwrap());
        assert!(berlin.is_connected && berlin.rx_bytes > 500 && berlin.tx_bytes > 300, "{berlin:?}");
        assert_eq!((silent.unanswered_initiations, silent.endpoint.unwrap().port), (1, 9));

        let passed = pass_through_routers(&state.routing, 3, now);
        let routing = routing::State { neighbours: state.routing.neighbours.clone(), ..passed };
        let esp = pass_through_esp(&state.esp, now).unwrap();
        assert!(
            PacketState { wireguard: control.export(), routing, esp, ..state }.encode().unwrap() == bytes
        );
    }
}

#[test]
fn a_later_version_is_refused_by_its_number() {
    let later = [&[2], &PACKET_STATES[0][1..]].concat();
    assert!(matches!(PacketState::decode(&later), Err(FormatError::Version(2))));
    let error = read_supervisor_state(br#"{"version": 2, "name": []}"#).unwrap_err();
    assert!(error.to_string().contains("has version 2"), "{error}");
}
