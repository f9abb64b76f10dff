//! The `lanegate-bench` program.
#![forbid(unsafe_code)]

mod aead;
mod announce;
mod compare;
mod esp_peer;
mod fairness;
mod flood;
mod forward;
mod host;
mod initiator;
mod keys;
mod machine;
mod measure;
mod mix;
mod model;
mod output;
mod peer_commands;
mod peers;
mod quick;
mod report;
mod results;
mod routes;
mod soak;
mod table;
mod upgrade;
mod wireguard;

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use clap::{Parser, Subcommand};

use crate::results::Results;

/// Measures Lanegate and its rivals. Without a command it takes about two minutes, and writes
/// lanegate-bench.html and lanegate-bench.json.
///
/// Times drift between runs, so each is also given in R: the time that the library `ring` takes, in the same
/// run, only to seal the same packet.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
    /// Also store the results here
    #[arg(long, global = true, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Also write a report with charts here
    #[arg(long, global = true, value_name = "FILE")]
    html: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Command {
    /// The cipher alone, beside ring, libsodium and ipsec-mb
    Aead(aead::Arguments),
    /// A whole gateway, under load from real WireGuard peers
    Forward(Box<forward::Arguments>),
    /// Established traffic and new peers under a flood of handshakes, over ports in memory
    Flood(flood::Arguments),
    /// What one peer can cost another, and what TCP gets of a RateLimit. It needs root
    #[command(subcommand)]
    Fairness(fairness::Command),
    /// Many peers that rekey while the file is reloaded. It fails on loss or a leak, and needs root
    Soak(soak::Arguments),
    /// Start-up time, memory and a ping's worst time beside a full routing table. It needs root
    Routes(routes::Arguments),
    /// For how long `lanegate upgrade` holds packets up, with many sessions and NAT flows. It needs root
    Upgrade(upgrade::Arguments),
    /// How soon a peer's coming or going shows in the AnnounceTable, beside many others. It needs root
    Announce(announce::Arguments),
    /// What AuditFlows costs the NAT while flows begin and end. It needs root
    Audit(forward::audit::Arguments),
    /// How the time of `lanegate peer list` and `set` grows with the peers. It needs root
    PeerCommands(peer_commands::Arguments),
    /// Lanegate beside other gateways, end to end in network namespaces. It needs root
    Compare(compare::Arguments),
    /// Fit a cost model on this machine, and predict what other hardware will carry
    Model(model::Arguments),
    /// Show stored results again, as one report
    Report {
        #[arg(required = true, value_name = "JSON")]
        files: Vec<PathBuf>,
        /// Also write the comparison's first chart here, as SVG
        #[arg(long, value_name = "FILE")]
        headline: Option<PathBuf>,
    },
    /// Many peers for a gateway: their configuration, and their first contact
    #[command(subcommand)]
    Peers(peers::Command),
}

/// Reads the arguments of a command that another one runs. `line` starts with the command's name.
fn parse_line<T: Parser>(line: &str) -> Result<T> {
    Ok(T::try_parse_from(line.split_whitespace())?)
}

fn write(path: &Path, text: &str) -> Result<()> {
    std::fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))?;
    eprintln!("Wrote {}", path.display());
    Ok(())
}

fn main() -> Result<()> {
    lanegate_sys::memory::return_large_blocks();
    let Arguments { command, mut json, mut html } = Arguments::parse();
    // Check the paths now, rather than fail after an hour of measuring.
    for path in json.iter().chain(&html) {
        let has_place = std::path::absolute(path)?.parent().is_some_and(Path::is_dir) && !path.is_dir();
        ensure!(has_place, "cannot write {}: name a file in a folder that exists", path.display());
    }
    let mut results = Results::new()?;
    let mut verdict = Ok(());
    match command {
        None => {
            quick::run(&mut results)?;
            json.get_or_insert("lanegate-bench.json".into());
            html.get_or_insert("lanegate-bench.html".into());
        }
        Some(Command::Aead(arguments)) => results.aead = aead::run(&arguments)?,
        Some(Command::Forward(arguments)) if arguments.print_setup => {
            return output::print(|out| write!(out, "{}", arguments.external_setup()));
        }
        Some(Command::Forward(arguments)) => results.forward.push(forward::run(&[*arguments])?),
        Some(Command::Flood(arguments)) => results.flood.push(flood::run(&arguments)?),
        Some(Command::Fairness(command)) => results.fairness.push(fairness::run(&command)?),
        Some(Command::Soak(arguments)) => {
            let outcome = soak::run(&arguments)?;
            let faults = outcome.faults();
            if !faults.is_empty() {
                verdict = Err(anyhow!("the soak has failed: {}", faults.join("; ")));
            }
            results.soak.push(outcome);
        }
        Some(Command::Routes(arguments)) => results.routes.push(routes::run(&arguments)?),
        Some(Command::Announce(arguments)) => results.announce.push(announce::run(&arguments)?),
        Some(Command::Audit(arguments)) => results.audit.push(forward::audit::run(&arguments)?),
        Some(Command::PeerCommands(arguments)) => results.peer_commands.push(peer_commands::run(&arguments)?),
        Some(Command::Upgrade(arguments)) => results.upgrade.push(upgrade::run(&arguments)?),
        Some(Command::Compare(arguments)) => results.compare = compare::run(&arguments)?,
        Some(Command::Model(arguments)) => results.model = Some(model::run(&arguments, &results.machine)?.0),
        Some(Command::Report { files, headline }) => {
            results = Results::load(&files[0])?;
            results = files[1..].iter().try_fold(results, |all, file| all.merge(Results::load(file)?))?;
            headline.map_or(Ok(()), |path| write(&path, &report::headline(&results)?))?;
        }
        Some(Command::Peers(command)) => return peers::run(&command),
    }
    let stored = json.map_or(Ok(()), |path| write(&path, &serde_json::to_string_pretty(&results)?));
    let shown = html.map_or(Ok(()), |path| write(&path, &report::page(&results)?));
    report::print(&results).and(stored).and(shown).and(verdict)
}
