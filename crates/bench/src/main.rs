//! The `lanegate-bench` program.
#![forbid(unsafe_code)]

mod aead;
mod forward;
mod measure;
mod peers;

use anyhow::Result;
use clap::Parser;

/// Measures Lanegate. Times drift between runs, so each is also given in R: the time that the library
/// `ring` takes, in the same run, only to seal the same packet.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// The cipher alone, beside ring and libsodium
    Aead(aead::Arguments),
    /// The whole gateway on one core
    Forward(forward::Arguments),
    /// Many peers for a gateway: their configuration, and their first contact
    #[command(subcommand)]
    Peers(peers::Command),
    /// The load at the other end of `forward`'s memif links
    #[cfg(feature = "dpdk")]
    #[command(hide = true)]
    MemifLoad(forward::memif::LoadArguments),
}

fn main() -> Result<()> {
    lanegate_sys::memory::return_large_blocks();
    match Command::parse() {
        Command::Aead(arguments) => aead::run(&arguments),
        Command::Forward(arguments) => forward::run(&arguments),
        Command::Peers(command) => peers::run(&command),
        #[cfg(feature = "dpdk")]
        Command::MemifLoad(arguments) => forward::memif::run_load(&arguments),
    }
}
