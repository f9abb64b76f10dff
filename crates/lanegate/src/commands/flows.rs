//! `lanegate flows`: lists the NAT's flows of a running gateway.

use std::io::{BufRead, Write};
use std::path::PathBuf;

use anyhow::{Result, bail};
use rustix::io::Errno;
use serde::Serialize;

use super::failure::{self, ErrorWord, JSON_VERSION};
use super::{LONGEST_WAIT, not_running, output};
use crate::config::locate;
use crate::control::Request;
use crate::control::client::{self, Refusal, Reply};
use crate::link_name::LinkName;
use crate::status::Flow;
use crate::table;

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(value_name = "NAME|FILE")]
    target: PathBuf,
    /// Only this peer's, by name or public key
    #[arg(long)]
    peer: Option<String>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Listing {
    version: u32,
    flows: Vec<Flow>,
}

fn fetch(name: &LinkName, peer: Option<String>) -> Result<Vec<Flow>> {
    let lines = match client::ask_within(name, &Request::Flows(peer), Some(LONGEST_WAIT)) {
        Ok(Reply::Done(reader)) => reader.lines(),
        Ok(Reply::NotRunning) => return Err(not_running(name)),
        Ok(Reply::Unsupported) => {
            return Err(ErrorWord::GatewayTooOld
                .because(format!("{name} runs release 0.1.0, or is not Lanegate, so it lists no flows")));
        }
        Err(error)
            if error.downcast_ref().is_some_and(|it: &Refusal| it.errno == Errno::NOENT.raw_os_error()) =>
        {
            return Err(ErrorWord::NoSuchPeer.because(error));
        }
        Err(error) => return Err(error),
    };
    let mut flows = Vec::new();
    for line in lines.map_while(Result::ok) {
        if line.is_empty() {
            return Ok(flows);
        }
        flows.extend(serde_json::from_str::<Flow>(&line));
    }
    bail!("the answer of {name} is cut off; see its log, and try again")
}

fn list(Arguments { target, peer, json }: Arguments) -> Result<()> {
    let name = LinkName::of_file(&locate(&target)).map_err(|error| ErrorWord::Usage.because(error))?;
    let mut flows = fetch(&name, peer)?;
    flows.sort_by(|one, other| (&one.peer, one.inside).cmp(&(&other.peer, other.inside)));
    let row = |it: &Flow| {
        let [inside, outside, remote] = [it.inside, it.outside, it.remote].map(|end| end.to_string());
        [it.peer.as_deref().unwrap_or("unknown").into(), it.protocol.to_string(), inside, outside, remote]
    };
    output::print(|out| match json {
        true => serde_json::to_writer(&mut *out, &Listing { version: JSON_VERSION, flows })
            .map(|()| writeln!(out))?,
        false => {
            table::write(out, ["peer", "protocol", "inside", "outside", "remote"], flows.iter().map(row))
        }
    })
    .map(drop)
}

pub fn run(arguments: Arguments) -> Result<()> {
    failure::reported(arguments.json, list(arguments))
}
