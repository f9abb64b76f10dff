//! The program's parsers, for the fuzz targets.

use std::io::{self, BufRead};

use lanegate_packet::Time;

pub use crate::config::edit::PeerEdit;
pub use crate::config::render::{Secrets, Writer};
pub use crate::config::{Config, Interface, Peer, Source};
pub use crate::control::request::Incoming;
pub use crate::ipsec::follower::Follower;
pub use crate::ipsec::xfrm::messages::{Message as XfrmMessage, read as read_xfrm};
pub use crate::ipsec::xfrm::requests::Request as XfrmRequest;
pub use crate::metrics::http::Request as HttpRequest;
use crate::resolve::Scopes;
use crate::supervisor::UpgradeState;
use crate::wireguard::handover::ModelState;
use crate::wireguard::model::Model;
pub use crate::wireguard::model::{PrefixUpdate, Update};
use crate::wireguard::uapi::Lines;

/// Reads one request as the control socket does. The only link is the DPDK port `wan`, so the host is never asked.
pub fn read_request(reader: impl BufRead) -> io::Result<Option<Incoming>> {
    let mut lines = Lines::new(reader);
    let Some(first) = lines.next()?.map(str::to_owned) else { return Ok(None) };
    Incoming::read(&first, &mut lines, &Scopes::new(vec!["wan".into()], vec![None]))
}

/// Reads a supervisor's state as its successor does. Returns the configuration, and the state that the successor
/// would itself hand over, as JSON.
pub fn read_supervisor_state(bytes: &[u8]) -> anyhow::Result<(Config, String)> {
    let (mut state, mut model) = (UpgradeState::decode(bytes)?, Model::default());
    let config = state.config()?;
    let (mut tunnels, update) = state.wireguard.update(&config, state.ipsec.tunnel_ids())?;
    model.apply(update, &mut tunnels, &mut Vec::new());
    let mut ipsec = crate::ipsec::model::Model::default();
    ipsec.apply(state.ipsec.sections(&config)?, true, &mut tunnels, &mut Vec::new());
    ipsec.follower.import_keys(&state.ipsec.keys, Time::default());
    state.ipsec = ipsec.export(&tunnels);
    state.wireguard.complete(&mut model)?;
    state.wireguard = ModelState::of(&model, &tunnels);
    Ok((config, serde_json::to_string(&state)?))
}
