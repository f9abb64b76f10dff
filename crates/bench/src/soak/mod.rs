//! The real program for a long time below its capacity, while peers rekey and the file is reloaded.

mod crowd;
mod gateway;
mod ledger;
mod outcome;

use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::value_parser;
use lanegate_engine::MAX_THREADS;

use self::crowd::Crowd;
use self::gateway::{Gateway, Status};
pub use self::outcome::Outcome;
use self::outcome::Sample;
use crate::forward::count;
use crate::measure;

const MIN_WARM_UP_SECONDS: u32 = 60;
/// A peer that is silent for much longer makes the gateway doubt its session.
const MAX_SILENT_SECONDS: u32 = 5;
const TIME_TO_REST: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, clap::ValueEnum)]
enum Driver {
    Kernel,
    Xdp,
}

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(long, default_value_t = 900, value_parser = value_parser!(u32).range(1..=86_400))]
    seconds: u32,
    #[arg(long, default_value_t = 1000, value_parser = value_parser!(u32).range(1..=10_000))]
    peers: u32,
    /// Packets a second in each direction, of all peers together
    #[arg(long, default_value_t = 2000, value_parser = value_parser!(u32).range(1..=20_000))]
    rate: u32,
    /// How long each peer uses a session
    #[arg(long, default_value_t = 120, value_parser = value_parser!(u32).range(1..=120))]
    rekey_seconds: u32,
    /// The time from one reload to the next
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u32).range(1..=60))]
    reload_seconds: u32,
    #[arg(long, default_value = "kernel")]
    driver: Driver,
    /// The gateway's packet threads
    #[arg(long, default_value = "1", value_parser = count(MAX_THREADS))]
    threads: usize,
}

/// Reloads until the sender of `end` is dropped. Returns the memory after each reload.
fn operate(
    gateway: &Gateway,
    arguments: &Arguments,
    start: Instant,
    end: Receiver<()>,
) -> Result<Vec<Sample>> {
    let (progress, mut samples) = (measure::progress_bar("soak", arguments.seconds as usize), Vec::new());
    for edition in 1.. {
        gateway.reload(edition)?;
        samples.push(Sample {
            seconds: start.elapsed().as_secs_f64(),
            resident_bytes: gateway.memory("VmRSS:")?,
            anonymous_bytes: gateway.memory("RssAnon:")?,
        });
        progress.set_position(start.elapsed().as_secs());
        let next = Duration::from_secs((edition * arguments.reload_seconds).into());
        if end.recv_timeout(next.saturating_sub(start.elapsed())) != Err(RecvTimeoutError::Timeout) {
            break;
        }
    }
    Ok(samples)
}

/// A keepalive or the like may have a frame just when we look, so a higher count gets time to go.
fn status_at_rest(gateway: &Gateway, frames_before: u64) -> Result<Status> {
    let deadline = Instant::now() + TIME_TO_REST;
    loop {
        let status = gateway.status()?;
        if status.frames_in_use == frames_before || Instant::now() > deadline {
            return Ok(status);
        }
        std::thread::sleep(TIME_TO_REST / 20);
    }
}

pub fn run(arguments: &Arguments) -> Result<Outcome> {
    let &Arguments { seconds, peers, rate, rekey_seconds, driver, threads, .. } = arguments;
    let least_rate = peers.div_ceil(MAX_SILENT_SECONDS);
    ensure!(rate >= least_rate, "{peers} peers need a --rate of at least {least_rate}");
    let gateway = Gateway::start(driver, threads, peers)?;
    let frames_before = gateway.status()?.frames_in_use;
    let mut crowd = Crowd::new(gateway.sockets()?, peers, Duration::from_secs(rekey_seconds.into()))?;
    crowd.connect()?;

    let start = Instant::now();
    let memory = std::thread::scope(|scope| {
        let (running, end) = channel();
        let operator = scope.spawn(|| operate(&gateway, arguments, start, end));
        let talked =
            crowd.talk(rate, || start.elapsed().as_secs() < seconds.into() && !operator.is_finished());
        drop(running);
        let memory = operator.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        talked.map(|()| memory)
    })?;
    let Status { frames_in_use, drops, .. } = status_at_rest(&gateway, frames_before)?;
    Ok(Outcome {
        driver: measure::name(driver),
        threads,
        peers,
        seconds,
        // By then every peer has had a session dropped for a newer one.
        warm_up_seconds: MIN_WARM_UP_SECONDS.max(2 * rekey_seconds),
        to_server: crowd.to_server.counts(start),
        to_peers: crowd.to_peers.counts(start),
        on_old_session: crowd.on_old_session,
        initiations: crowd.initiations,
        handshakes: crowd.handshakes,
        reloads: memory.len() as u32,
        frames_in_use: [frames_before, frames_in_use],
        drops,
        memory,
    })
}
