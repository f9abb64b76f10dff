//! The `lanegate-bench` program.
#![forbid(unsafe_code)]

mod aead;
mod forward;
mod host;
mod initiator;
mod measure;
mod mix;
mod peers;
mod wireguard;

use anyhow::Result;
use clap::Parser;
use lanegate_aead::Kernel;

/// Measures Lanegate. Times drift between runs, so each is also given in R: the time that the library
/// `ring` takes, in the same run, only to seal the same packet.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// The cipher alone, beside ring and libsodium
    Aead(aead::Arguments),
    /// A whole gateway, under load from real WireGuard peers
    Forward(Box<forward::Arguments>),
    /// Many peers for a gateway: their configuration, and their first contact
    #[command(subcommand)]
    Peers(peers::Command),
}

fn main() -> Result<()> {
    lanegate_sys::memory::return_large_blocks();
    match Command::parse() {
        Command::Aead(arguments) => aead::run(&arguments),
        Command::Forward(arguments) if arguments.print_setup => {
            arguments.external_setup().map(|it| print!("{it}"))
        }
        Command::Forward(arguments) => {
            measure::print_heading(Kernel::choose().kernel, &arguments.rounds);
            forward::run(&arguments).map(|rows| measure::print_table(&forward::table::cells(&rows)))
        }
        Command::Peers(command) => peers::run(&command),
    }
}
