//! `lanegate status`: asks gateways for their counters, and computes rates from two readings.

use std::collections::{BTreeSet, HashMap};
use std::io::{self, IsTerminal, Write};
use std::net::IpAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use lanegate_engine::clock;

use super::output;
use crate::config::locate;
use crate::control::Request;
use crate::control::client::{self, Reply};
use crate::link_name::{LinkName, RUN_FOLDER};
use crate::probe;
use crate::status::{Peer, Probe, Status, text};

const TIMEOUT: Duration = Duration::from_secs(5);
/// The first rates are taken over this time.
const FIRST_INTERVAL: Duration = Duration::from_millis(200);
const WATCH_INTERVAL: Duration = Duration::from_secs(1);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub struct Arguments {
    /// Without it, every gateway on this machine
    #[arg(value_name = "NAME|FILE")]
    target: Option<PathBuf>,
    /// Only this peer, by name or public key. It is unhealthy unless connected
    #[arg(long)]
    peer: Option<String>,
    /// Ping the peer through the tunnel, and find the largest packet that gets through
    #[arg(long, requires_all = ["target", "peer"], conflicts_with = "watch")]
    probe: bool,
    /// The address that --probe pings [default: one from the peer's AllowedIPs]
    #[arg(long, value_name = "ADDRESS", requires = "probe")]
    to: Option<IpAddr>,
    /// Print one line of JSON for each gateway
    #[arg(long)]
    json: bool,
    /// Print it again each second, until interrupted
    #[arg(long)]
    watch: bool,
}

/// Asks one gateway for its status. `None` if a program other than Lanegate answers.
pub(super) fn ask(name: &LinkName, peer: Option<&str>, timeout: Duration) -> Result<Option<Status>> {
    let problem = match client::ask_within(name, &Request::Status(peer.map(str::to_owned)), Some(timeout))? {
        Reply::Done(json) => {
            let cut_off =
                |error| anyhow!("its answer is cut off ({error}); see in its log whether it has stopped");
            return serde_json::from_reader(json).map(Some).map_err(cut_off);
        }
        Reply::Unsupported => return Ok(None),
        Reply::NotRunning if name.journal_path().exists() => {
            format!(
                "it has crashed, and its traffic is refused until `up` or `down` runs; see its log for why, and run \
                 `lanegate up {name}`"
            )
        }
        Reply::NotRunning => format!("it is not running; `lanegate up {name}` starts it"),
    };
    Ok(Some(Status::failed(name.as_str(), problem)))
}

/// The names of the gateways that run, and of those that have crashed.
fn every_name() -> Vec<LinkName> {
    let files = std::fs::read_dir(RUN_FOLDER).into_iter().flatten().flatten();
    let files: Vec<_> = files.filter_map(|file| file.file_name().into_string().ok()).collect();
    let stems: BTreeSet<_> =
        files.iter().filter_map(|it| it.strip_suffix(".sock").or(it.strip_suffix(".journal"))).collect();
    stems.into_iter().filter_map(|stem| stem.parse().ok()).collect()
}

impl Arguments {
    fn gather(&self) -> Result<Vec<Status>> {
        let ask = |name: &LinkName, peer: Option<&str>| {
            ask(name, peer, TIMEOUT)
                .unwrap_or_else(|error| Some(Status::failed(name.as_str(), format!("{error:#}"))))
        };
        let peer = self.peer.as_deref();
        if let Some(target) = &self.target {
            let name = LinkName::of_file(&locate(target))?;
            return Ok(vec![
                ask(&name, peer).with_context(|| format!("{name} does not answer as Lanegate does"))?,
            ]);
        }
        let mut all: Vec<_> = every_name().iter().filter_map(|name| ask(name, peer)).collect();
        ensure!(!all.is_empty() || self.watch, "no gateway is running");
        if peer.is_some() && all.iter().any(|status| !status.peers.is_empty()) {
            all.retain(|status| !status.peers.is_empty());
        }
        Ok(all)
    }

    /// Each probed peer's public key, with its results.
    fn probe(&self, statuses: &[Status]) -> Result<HashMap<String, Vec<Probe>>> {
        let mut probes = HashMap::new();
        for status in statuses.iter().filter(|_| self.probe) {
            let name = status.name.parse().ok().context("the gateway's name is unreadable")?;
            for peer in &status.peers {
                probes.insert(peer.public_key.clone(), probe::run(&name, peer, self.to)?);
            }
        }
        Ok(probes)
    }

    fn write(&self, statuses: &[Status], mut out: impl Write) -> io::Result<()> {
        if self.watch && !self.json {
            write!(out, "{}", if io::stdout().is_terminal() { CLEAR_SCREEN } else { "\n" })?;
        }
        for (at, status) in statuses.iter().enumerate() {
            if self.json {
                serde_json::to_writer(&mut out, status)?;
                writeln!(out)?;
            } else {
                write!(out, "{}", if at > 0 { "\n" } else { "" })?;
                text::write(status, clock::now().wall.as_secs(), &mut out)?;
            }
        }
        Ok(())
    }
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let (mut statuses, mut interval) = (arguments.gather()?, FIRST_INTERVAL);
    // The probe comes before the reading that is printed, as its pings may connect an idle peer.
    let mut probes = arguments.probe(&statuses)?;
    loop {
        if arguments.watch || statuses.iter().any(|status| !status.threads.is_empty()) {
            std::thread::sleep(std::mem::replace(&mut interval, WATCH_INTERVAL));
            let earlier = std::mem::replace(&mut statuses, arguments.gather()?);
            for status in &mut statuses {
                if let Some(earlier) = earlier.iter().find(|it| it.name == status.name) {
                    status.add_rates(earlier);
                }
            }
        }
        for peer in statuses.iter_mut().flat_map(|status| &mut status.peers) {
            peer.probes = probes.remove(&peer.public_key).unwrap_or_default();
        }
        let is_read = output::print(|out| arguments.write(&statuses, out))?;
        if !arguments.watch || !is_read {
            let is_good = |it: &Status| it.healthy && !it.peers.iter().any(Peer::fails_probe);
            return Ok(ExitCode::from(u8::from(!statuses.iter().all(is_good))));
        }
    }
}
