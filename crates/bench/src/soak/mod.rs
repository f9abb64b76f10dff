//! The command `soak`: runs `lanegate` for a long time below its capacity, while peers rekey and the file is reloaded.

mod gateway;
mod generator;
mod outcome;
mod tracker;

use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::value_parser;
use lanegate_engine::MAX_THREADS;

use self::gateway::{Gateway, Status};
use self::generator::Generator;
pub use self::outcome::Outcome;
use self::outcome::Sample;
use crate::forward::count;
use crate::measure;

const MIN_WARM_UP_SECONDS: u32 = 60;
/// If a peer is silent for much longer, the gateway takes the session for lost and starts a handshake.
const MAX_SILENT_SECONDS: u32 = 5;
const TIME_TO_REST: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, clap::ValueEnum)]
enum Driver {
    Kernel,
    Xdp,
    /// On packet sockets of the links
    Dpdk,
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
fn keep_reloading(
    gateway: &Gateway,
    arguments: &Arguments,
    start: Instant,
    end: Receiver<()>,
) -> Result<Vec<Sample>> {
    let progress = measure::progress_bar("soak", arguments.seconds as usize);
    let mut samples = Vec::new();
    for version in 1.. {
        gateway.reload(version)?;
        samples.push(Sample {
            seconds: start.elapsed().as_secs_f64(),
            resident_bytes: gateway.memory("VmRSS:")?,
            anonymous_bytes: gateway.memory("RssAnon:")?,
        });
        progress.set_position(start.elapsed().as_secs());
        let next = Duration::from_secs((version * arguments.reload_seconds).into());
        if end.recv_timeout(next.saturating_sub(start.elapsed())) != Err(RecvTimeoutError::Timeout) {
            break;
        }
    }
    Ok(samples)
}

/// A keepalive may hold a frame just when we look, so this waits a while for the count to return to its first value.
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
    let mut generator = Generator::new(gateway.sockets()?, peers, Duration::from_secs(rekey_seconds.into()))?;
    generator.connect()?;

    let start = Instant::now();
    let memory = std::thread::scope(|scope| {
        let (running, end) = channel();
        let reloader = scope.spawn(|| keep_reloading(&gateway, arguments, start, end));
        let exchanged = generator
            .exchange(rate, || start.elapsed().as_secs() < seconds.into() && !reloader.is_finished());
        drop(running);
        let memory = reloader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        exchanged.map(|()| memory)
    })?;
    let Status { frames_in_use, drops, .. } = status_at_rest(&gateway, frames_before)?;
    Ok(Outcome {
        driver: measure::name(driver),
        threads,
        peers,
        seconds,
        // By then every peer has had a session dropped for a newer one.
        warm_up_seconds: MIN_WARM_UP_SECONDS.max(2 * rekey_seconds),
        to_server: generator.to_server.counts(start),
        to_peers: generator.to_peers.counts(start),
        on_old_session: generator.on_old_session,
        initiations: generator.initiations,
        handshakes: generator.handshakes,
        reloads: memory.len() as u32,
        frames_in_use: [frames_before, frames_in_use],
        drops,
        memory,
    })
}
