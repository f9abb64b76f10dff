//! Answers `lanegate flows`. The flows are fetched a page at a time, so that neither a worker nor the supervisor is
//! held up for long. A flow that begins or ends meanwhile may be missing.

use std::io::{BufWriter, Write};
use std::net::SocketAddr;
use std::os::unix::net::UnixStream;

use anyhow::Result;
use lanegate_packet::tunnel::TunnelId;
use lanegate_router::Mapping;
use rustix::io::Errno;

use super::Supervisor;
use super::events::Handle;
use super::kernel_flows::source_nat_flows;
use crate::control::Responder;
use crate::status::{Flow, protocol_name};

const KERNEL_PAGE: usize = 4096;

impl Supervisor {
    fn describe_flow(&self, tunnel: Option<TunnelId>, mapping: Mapping, remote: SocketAddr) -> Flow {
        let (peer, public_key) =
            (tunnel.and_then(|it| self.label(it)), tunnel.and_then(|it| self.identity(it)));
        let Mapping { protocol, inside, outside } = mapping;
        Flow { peer, public_key, protocol: protocol_name(protocol), inside, outside, remote }
    }
}

/// After the reply, each line has one flow as JSON. An empty line says that the list is whole.
pub fn answer(peer: Option<String>, client: Responder, stream: &UnixStream, handle: &Handle) -> Result<()> {
    let start = handle.call(move |supervisor| {
        let tunnels = peer.map(|peer| supervisor.find_tunnels(&peer)).transpose()?;
        let keys = tunnels.map(|all| all.into_iter().map(|it| supervisor.identity(it)).collect::<Vec<_>>());
        Ok((keys, supervisor.config.ports.is_empty()))
    });
    let (wanted_keys, is_kernel_path) = client.report(Errno::NOENT, start)?;
    let mut out = BufWriter::new(stream);
    let mut write = |flows: Vec<Flow>| {
        let is_wanted =
            |flow: &&Flow| wanted_keys.as_ref().is_none_or(|keys| keys.contains(&flow.public_key));
        flows
            .iter()
            .filter(is_wanted)
            .try_for_each(|flow| anyhow::Ok(writeln!(out, "{}", serde_json::to_string(flow)?)?))
    };
    if is_kernel_path {
        for page in source_nat_flows()?.chunks(KERNEL_PAGE).map(<[_]>::to_vec) {
            write(handle.call(move |it| {
                let describe = |(mapping, remote): (Mapping, _)| {
                    Some(it.describe_flow(
                        it.owner_of_kernel_flow(mapping.inside.ip(), None)?,
                        mapping,
                        remote,
                    ))
                };
                Ok(page.into_iter().filter_map(describe).collect())
            })?)?;
        }
    } else {
        for page in 0.. {
            let (flows, has_more) = handle.call(move |it| {
                let (flows, has_more) = it.packet_process.nat_flows(page)?;
                let flows = flows
                    .into_iter()
                    .map(|flow| it.describe_flow(Some(flow.tunnel), flow.mapping, flow.remote));
                Ok((flows.collect(), has_more))
            })?;
            write(flows)?;
            if !has_more {
                break;
            }
        }
    }
    Ok(writeln!(out).and_then(|()| out.flush())?)
}
