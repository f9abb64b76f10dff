//! The gateway on DPDK memif links, with the load in a second process on another core. The gateway is the
//! zero-copy end, so as with a NIC the other side writes into its buffers.

use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use lanegate_packet::{BURST, Pool};
use lanegate_ports::{Queue, dpdk};
use serde::{Deserialize, Serialize};

use super::load::Load;
use super::rig::Gateway;
use super::{Bench, Round, Workload};
use crate::measure::{nanos_each, pin_to};

/// The load keeps this many frames under way: enough that the gateway never waits, too few to overflow a ring.
const WINDOW: usize = 512;
/// Frames that take longer count as lost.
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
enum Order {
    Start(Workload),
    Prepare,
    Run,
}

#[derive(clap::Args)]
pub struct LoadArguments {
    socket: PathBuf,
    cpu: usize,
}

fn open_links(socket: &Path, role: &str) -> Result<[Queue; 2]> {
    let device = |id: u8| {
        let text = format!("net_memif{id},id={id},{role},socket-abstract=no,socket={}", socket.display());
        Ok(dpdk::Request {
            device: text.parse().map_err(|()| anyhow!("{text} is no device"))?,
            mtu: 1500,
            queues: 1,
        })
    };
    let ports = dpdk::open(
        &[0, 1].into_iter().map(device).collect::<Result<Vec<_>>>()?,
        0,
        &["--single-file-segments".into()],
    )?;
    ports
        .into_iter()
        .flat_map(|port| port.queues)
        .collect::<Vec<_>>()
        .try_into()
        .ok()
        .context("two ports were asked for")
}

/// Answers each order on standard input with one line.
pub fn run_load(arguments: &LoadArguments) -> Result<()> {
    let mut load = Load::new(open_links(&arguments.socket, "role=server")?, Pool::new());
    pin_to(arguments.cpu)?;
    let answer = |round: Round| anyhow::Ok(writeln!(io::stdout(), "{}", serde_json::to_string(&round)?)?);
    answer(Round::default())?;
    let mut count = 0;
    for line in io::stdin().lines() {
        let mut round = Round::default();
        match serde_json::from_str(&line?)? {
            Order::Start(workload) => load.start(workload, || Ok(()))?,
            Order::Prepare => count = load.prepare()?,
            Order::Run => round = run_round(&mut load, count)?,
        }
        answer(round)?;
    }
    Ok(())
}

fn run_round(load: &mut Load, count: usize) -> Result<Round> {
    let start = Instant::now();
    let (mut offered, mut collected, mut last_arrival) = (0, 0, start);
    while collected < count && last_arrival.elapsed() < PATIENCE {
        if offered < count && offered < collected + WINDOW {
            load.offer(BURST)?;
            offered += BURST;
        }
        if let more @ 1.. = load.collect()? {
            (collected, last_arrival) = (collected + more, Instant::now());
        }
    }
    ensure!(collected > 0, "nothing came out of the gateway");
    Ok(Round { nanos: nanos_each(last_arrival - start, collected), lost: count - collected, idle_share: 0.0 })
}

/// Ends when its standard input closes.
struct LoadProcess {
    child: Child,
    answers: Receiver<Round>,
}

impl Drop for LoadProcess {
    fn drop(&mut self) {
        drop(self.child.stdin.take());
        let _ = self.child.wait();
    }
}

pub struct MemifBench {
    gateway: Gateway,
    load: LoadProcess,
    _folder: tempfile::TempDir,
}

impl MemifBench {
    pub fn new(cpus: &[usize]) -> Result<Self> {
        ensure!(cpus.len() >= 2, "memif needs two CPUs, one for the gateway and one for the load");
        let folder = tempfile::tempdir()?;
        let socket = folder.path().join("memif");
        let mut command = Command::new(std::env::current_exe()?);
        let mut child = command
            .arg("memif-load")
            .arg(&socket)
            .arg(cpus[0].to_string())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let (lines, (sender, answers)) =
            (BufReader::new(child.stdout.take().context("no pipe")?).lines(), mpsc::channel());
        std::thread::spawn(move || {
            lines
                .map_while(Result::ok)
                .filter_map(|it| serde_json::from_str(&it).ok())
                .try_for_each(|it| sender.send(it))
        });
        let load = LoadProcess { child, answers };
        load.answers.recv().context("the load did not start")?;
        let ports = open_links(&socket, "role=client,zero-copy=yes")?;
        Ok(Self { gateway: Gateway::new(ports, Pool::new())?, load, _folder: folder })
    }

    /// Runs the gateway until the load has answered.
    fn order(&mut self, order: &Order) -> Result<Round> {
        writeln!(self.load.child.stdin.as_ref().context("no pipe")?, "{}", serde_json::to_string(order)?)?;
        // The time before the first frame and after the last is not the round's.
        let (mut busy, mut span, mut last) = (Duration::ZERO, None, Instant::now());
        loop {
            let (was_busy, now) = (self.gateway.engine.step()?, Instant::now());
            if was_busy {
                busy += now - last;
                span = Some((span.map_or(last, |(first, _)| first), now));
            }
            last = now;
            match self.load.answers.try_recv() {
                Ok(round) => {
                    let idle_share =
                        span.map_or(0.0, |(first, last)| 1.0 - busy.div_duration_f64(last - first));
                    return Ok(Round { idle_share, ..round });
                }
                Err(TryRecvError::Empty) => {}
                Err(TryRecvError::Disconnected) => {
                    bail!("the load has stopped; the gateway dropped {:?}", self.gateway.engine.drops())
                }
            }
        }
    }
}

impl Bench for MemifBench {
    fn gateway(&self) -> &Gateway {
        &self.gateway
    }

    fn start(&mut self, workload: Workload) -> Result<()> {
        self.gateway.configure(workload.case);
        self.order(&Order::Start(workload)).map(drop)
    }

    fn round(&mut self) -> Result<Round> {
        self.order(&Order::Prepare).and_then(|_| self.order(&Order::Run))
    }
}
