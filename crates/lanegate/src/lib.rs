//! The `lanegate` program.
//!
//! This crate is a part of Lanegate, not a library: its items may change in any release.
#![doc(hidden)]
#![forbid(unsafe_code)]

mod accept;
mod audit;
mod commands;
mod config;
mod control;
mod daemon;
mod folder_lock;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod gate;
mod host;
mod ipsec;
mod link_name;
mod log_queue;
mod logging;
mod metrics;
mod pcap;
mod pcapng;
mod probe;
mod program;
mod replace_file;
mod resolve;
mod shim;
mod status;
mod supervisor;
mod table;
mod tunnels;
mod wall_clock;
mod wireguard;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use tracing::level_filters::LevelFilter;

use crate::control::Task;
use crate::daemon::StartMode;
use crate::link_name::LinkName;

const AFTER_HELP: &str = "\
NAME as a file means /etc/wireguard/NAME.conf. Every file for wg-quick(8) is valid.
Peers' endpoints are saved in /var/lib/lanegate. The package has the manual in /usr/share/doc/lanegate.";

/// A fast WireGuard gateway for Linux.
#[derive(Parser)]
#[command(version, args_conflicts_with_subcommands = true, arg_required_else_help = true)]
#[command(after_help = AFTER_HELP)]
struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
    /// Make an unconfigured link, as wireguard-go does
    name: Option<LinkName>,
    /// Do not go to the background
    #[arg(short, long, requires = "name")]
    foreground: bool,
}

#[derive(clap::Args)]
struct Target {
    #[arg(value_name = "NAME|FILE")]
    target: PathBuf,
}

#[derive(Subcommand)]
enum Command {
    /// Start a gateway from its file, and return once traffic can flow
    Up {
        /// Do not go to the background
        #[arg(short, long)]
        foreground: bool,
        #[command(flatten)]
        file: Target,
    },
    /// Stop a gateway, and undo all that `up` did
    Down(Target),
    /// Read a running gateway's file again, and apply the difference
    Reload(Target),
    /// Check a gateway's file, then restart it as this program, and call its peers
    Restart(Target),
    /// Hand a running gateway over to this program, with its link, sessions and flows. Runs no hooks
    Upgrade(Target),
    /// Withdraw a node's service address from its AnnounceTable. Clients are served meanwhile
    Drain(Target),
    /// Announce the service address of a drained node again
    Resume(Target),
    /// Show ports, peers, rates, drops and threads. Exits with 1 when unhealthy
    Status(commands::status::Arguments),
    /// Write inner and outer packets as pcapng, with the reasons for drops
    Capture(commands::capture::Arguments),
    /// Print a file as it is understood, or every error in it
    Check {
        /// Check it against this host instead, and list every obstacle with its cure. Changes nothing
        #[arg(long)]
        host: bool,
        #[command(flatten)]
        file: Target,
    },
    /// Print a file without Lanegate's own keys, for wg-quick
    Strip(Target),
    /// Write a first configuration
    Init(commands::init::Arguments),
    /// List the NAT's flows
    Flows(commands::flows::Arguments),
    /// List, add, change, disable and remove peers
    #[command(subcommand)]
    Peer(commands::peer::Command),
}

pub fn main() -> ExitCode {
    // A copy started through /proc/self/exe would be listed as "exe".
    let _ = rustix::thread::set_name(c"lanegate");
    lanegate_sys::memory::return_large_blocks();
    lanegate_dataplane::secrecy::forbid_core_dumps();
    let first = std::env::args_os().nth(1).unwrap_or_default();
    let outcome = if first == supervisor::PACKET_PROCESS_FLAG {
        logging::start(LevelFilter::INFO);
        lanegate_dataplane::main().map(|()| ExitCode::SUCCESS)
    } else if first == shim::FLAG {
        shim::main()
    } else if let Some(folder) = std::env::args_os().nth(2).filter(|_| first == commands::manuals::FLAG) {
        commands::manuals::write(Arguments::command(), folder.as_ref()).map(|()| ExitCode::SUCCESS)
    } else {
        match Arguments::try_parse().map_err(commands::failure::without_keys) {
            Ok(arguments) => run(arguments),
            Err(error) => {
                commands::failure::report_usage_error(&error);
                return commands::output::unless_closed(error.print())
                    .map_or(ExitCode::FAILURE, |_| ExitCode::from(u8::from(error.use_stderr())));
            }
        }
    };
    let code = outcome.unwrap_or_else(|error| {
        logging::fatal(&error);
        ExitCode::FAILURE
    });
    logging::flush();
    code
}

fn run(arguments: Arguments) -> Result<ExitCode> {
    logging::start(if arguments.command.is_some() { LevelFilter::INFO } else { LevelFilter::WARN });
    match (arguments.command, arguments.name) {
        // A successor has its predecessor's arguments only so that `ps` shows them.
        _ if daemon::is_successor() => return daemon::run_successor(supervisor::run_successor),
        (None, None) => Arguments::command().print_help()?,
        (None, Some(name)) => {
            let foreground =
                arguments.foreground || std::env::var_os("WG_PROCESS_FOREGROUND").is_some_and(|it| it == "1");
            return StartMode::run(foreground, |mode| supervisor::run_bare(&name, mode));
        }
        (Some(Command::Up { foreground, file }), _) => {
            return StartMode::run(foreground, |mode| {
                supervisor::run_file(&config::locate(&file.target), mode)
            });
        }
        (Some(Command::Down(file)), _) => commands::down(&file.target)?,
        (Some(Command::Reload(file)), _) => commands::reload(&file.target)?,
        (Some(Command::Restart(file)), _) => commands::restart(&file.target)?,
        (Some(Command::Upgrade(file)), _) => commands::upgrade(&file.target)?,
        (Some(Command::Drain(file)), _) => commands::drain_or_resume(&file.target, Task::Drain)?,
        (Some(Command::Resume(file)), _) => commands::drain_or_resume(&file.target, Task::Resume)?,
        (Some(Command::Status(arguments)), _) => return commands::status::run(&arguments),
        (Some(Command::Capture(arguments)), _) => commands::capture::run(arguments)?,
        (Some(Command::Check { host: true, file }), _) => return commands::check_host(&file.target),
        (Some(Command::Check { file, .. }), _) => commands::check(&file.target)?,
        (Some(Command::Strip(file)), _) => commands::strip(&file.target)?,
        (Some(Command::Init(arguments)), _) => commands::init::run(arguments)?,
        (Some(Command::Flows(arguments)), _) => commands::flows::run(arguments)?,
        (Some(Command::Peer(command)), _) => commands::peer::run(command)?,
    }
    Ok(ExitCode::SUCCESS)
}
