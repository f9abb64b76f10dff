//! What is measured of every VPN. Traffic is bounded by time, and stays in the namespaces.

use std::io::ErrorKind;
use std::net::UdpSocket;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::network::{Network, Scenario};
use crate::host::Host;
use crate::measure;

const ECHO_PORT: u16 = 7;
const CONNECT_TIME: Duration = Duration::from_secs(20);
const PING_GAP: Duration = Duration::from_micros(500);
const PINGS: usize = 300;
/// Pings beside a transfer are this rare, so that they take nothing from it.
const LOADED_PING_GAP: Duration = Duration::from_millis(20);
const LOADED_TIMEOUT: Duration = Duration::from_millis(200);

/// A UDP echo client and its server. One thread holds both, so that no thread's wake-up is in the round trip.
pub struct Echo {
    client: UdpSocket,
    server: UdpSocket,
}

impl Echo {
    pub fn new(network: &Network, scenario: Scenario) -> Result<Self> {
        let server = network.servers[scenario as usize]
            .enter(|| Ok(UdpSocket::bind((scenario.target(), ECHO_PORT))?))?;
        let client = network.client.enter(|| Ok(UdpSocket::bind("0.0.0.0:0")?))?;
        Ok(Self { client, server })
    }

    /// `None` if either direction takes longer than `timeout`. With `accepts_any`, a reply to an earlier ping counts.
    fn round_trip(&self, number: u32, timeout: Duration, accepts_any: bool) -> Result<Option<Duration>> {
        let start = Instant::now();
        let mut payload = [0; 4];
        let mut receive = |socket: &UdpSocket| loop {
            socket.set_read_timeout(Some(timeout))?;
            match socket.recv_from(&mut payload) {
                Ok((_, sender)) if accepts_any || payload == number.to_be_bytes() => {
                    return Ok(Some((payload, sender)));
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return anyhow::Ok(None),
                _ => {}
            }
        };
        self.client.send_to(&number.to_be_bytes(), self.server.local_addr()?)?;
        let ping = receive(&self.server)?;
        if let Some((ping, sender)) = ping {
            self.server.send_to(&ping, sender)?;
        }
        Ok(if ping.is_some() || accepts_any { receive(&self.client)?.map(|_| start.elapsed()) } else { None })
    }

    /// Pings until a reply comes.
    pub fn await_reply(&self) -> Result<()> {
        let deadline = Instant::now() + CONNECT_TIME;
        self.client.set_nonblocking(true).and(self.server.set_nonblocking(true))?;
        while self.round_trip(0, PING_GAP, true)?.is_none() {
            ensure!(Instant::now() < deadline, "no packet has come back in {} s", CONNECT_TIME.as_secs());
            std::thread::sleep(PING_GAP);
        }
        Ok(self.client.set_nonblocking(false).and(self.server.set_nonblocking(false))?)
    }

    /// Runs `load`, and also returns the median round trip in microseconds meanwhile. A lost ping counts as the timeout.
    pub fn beside<T>(&self, load: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
        let is_over = AtomicBool::new(false);
        let ping = || {
            let mut times = Vec::new();
            while times.is_empty() || !is_over.load(Relaxed) {
                std::thread::sleep(LOADED_PING_GAP);
                let time = self.round_trip((1 + PINGS + times.len()) as u32, LOADED_TIMEOUT, false)?;
                times.push(time.unwrap_or(LOADED_TIMEOUT).as_secs_f64() * 1e6);
            }
            anyhow::Ok(measure::median(times.into_iter()))
        };
        std::thread::scope(|scope| {
            let (pinger, outcome) = (scope.spawn(ping), load());
            is_over.store(true, Relaxed);
            Ok((outcome?, pinger.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?))
        })
    }

    /// Round-trip times in microseconds: the median, the 99th percentile, and the mean change from one to the next.
    pub fn round_trips(&self) -> Result<[f64; 3]> {
        let mut times = Vec::new();
        for number in 1..=PINGS as u32 {
            std::thread::sleep(2 * PING_GAP);
            let time = self.round_trip(number, Duration::from_millis(50), false)?;
            times.extend(time.map(|it| it.as_secs_f64() * 1e6));
        }
        ensure!(times.len() > PINGS / 2, "most pings were lost");
        let jitter =
            times.windows(2).map(|pair| (pair[1] - pair[0]).abs()).sum::<f64>() / (times.len() - 1) as f64;
        times.sort_by(f64::total_cmp);
        Ok([times[times.len() / 2], times[times.len() * 99 / 100], jitter])
    }
}

pub struct Transfer {
    pub seconds: u16,
    pub streams: u16,
}

pub struct Outcome {
    pub gigabits_a_second: f64,
    pub retransmissions: f64,
    /// The time of all CPUs together, including that of iperf3's sender and receiver.
    pub cpu_seconds_a_gigabit: f64,
}

impl Transfer {
    /// Runs iperf3 over TCP or, given `udp_len`, over UDP at full speed with that payload. What arrives is counted.
    pub fn run(&self, network: &mut Network, scenario: Scenario, udp_len: Option<usize>) -> Result<Outcome> {
        let Self { seconds, streams } = self;
        let server = &mut network.servers[scenario as usize];
        // Each transfer has a port of its own, so that one that hangs does not hold up the next.
        let port = fastrand::u16(10_000..30_000);
        server.spawn(&format!("timeout {} iperf3 --server --one-off --port {port}", seconds + 30))?;
        let is_listening =
            |host: &Host| host.sh(&format!("ss -Hltn 'sport = {port}'")).is_ok_and(|it| !it.is_empty());
        server.wait_until("iperf3 listens", is_listening)?;
        let udp = udp_len.map(|len| format!("--udp --bitrate 0 --length {len}")).unwrap_or_default();
        let busy = || anyhow::Ok(measure::cpu_busy_times()?.into_iter().sum::<Duration>());
        let before = busy()?;
        let report = network.client.sh(&format!(
            "timeout {} iperf3 --json --client {} --port {port} --time {seconds} --parallel {streams} {udp}",
            seconds + 20,
            scenario.target()
        ))?;
        let busy = busy()? - before;
        let report: Value = serde_json::from_str(&report)?;
        let figure = |sum: &str, name: &str| report["end"][sum][name].as_f64();
        let received =
            figure("sum_received", "bytes").zip(figure("sum_received", "seconds")).filter(|it| it.0 > 0.0);
        let (bytes, time) =
            received.with_context(|| format!("iperf3 has received nothing: {}", report["error"]))?;
        Ok(Outcome {
            gigabits_a_second: bytes * 8e-9 / time,
            retransmissions: figure("sum_sent", "retransmits").unwrap_or(0.0) / (bytes * 8e-9),
            cpu_seconds_a_gigabit: busy.as_secs_f64() / (bytes * 8e-9),
        })
    }
}

/// The peak memory of all the host's processes together. What the kernel holds for them is not counted.
pub fn peak_megabytes(host: &Host) -> f64 {
    let peak = |pid: rustix::process::Pid| measure::memory_bytes(pid.as_raw_pid(), "VmHWM:").ok();
    host.processes().into_iter().filter_map(peak).sum::<usize>() as f64 / 1e6
}
