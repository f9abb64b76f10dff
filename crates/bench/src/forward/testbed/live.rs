//! The testbed for a gateway in another process or machine. The load generator runs beside it, on a core of its own.

use std::time::Duration;

use anyhow::{Context as _, Result};
use lanegate_engine::clock;
use lanegate_packet::ethernet::Mac;
use lanegate_packet::tunnel::Context;
use lanegate_packet::{BURST, Frame, Pool};
use lanegate_ports::Queue;
use lanegate_ports::xdp::{self, PortEntry, Program, class};
use rustix::process::Signal;

use super::{PROBE_GAP, Run, Testbed};
use crate::forward::network::OUTSIDE;
use crate::forward::record::Record;
use crate::forward::traffic::RoundInput;
use crate::host::Host;
use crate::measure;

/// Frames that take longer count as lost.
const LOSS_TIMEOUT: Duration = Duration::from_millis(100);
/// A lossless link drops nothing within the window, so a silence there only means that the machine has stalled.
const STALL_TIMEOUT: Duration = Duration::from_secs(10);
/// If the load has had to wait for less than this share of the time, the gateway could have taken more.
const MIN_WAITING_SHARE: f64 = 0.05;

/// The load generator's NIC or virtual NIC on one side.
pub struct Device {
    queues: Vec<Queue>,
    pub mac: Mac,
    _program: Option<Program>,
}

/// Opens a kernel link with AF_XDP. It takes all IPv4 frames for the link's own MAC address, on every queue.
fn open_link(name: &str, mtu: usize) -> Result<Device> {
    let output = std::process::Command::new("ip").args(["-json", "link", "show", "dev", name]).output()?;
    let about: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
    let found = about[0]["ifindex"].as_u64().zip(about[0]["address"].as_str().and_then(|it| it.parse().ok()));
    let (link, mac) = found.with_context(|| format!("there is no Ethernet link {name}"))?;
    let link = link as u32;
    let mut program = Program::load().context("cannot load the XDP program")?;
    let is_native = program.attach(link, true).is_ok();
    if !is_native {
        program.attach(link, false).with_context(|| format!("cannot attach the XDP program to {name}"))?;
    }
    let request = xdp::LinkSpec::new(name, link, mtu, &lanegate_sys::ethtool::describe(name), is_native);
    let queues = request.queues;
    let opened = xdp::open(&[request], program.shared_maps()[0].try_clone_to_owned()?, 1, 0)?.remove(0);
    program.set_destination(Default::default(), Some(class::TUNNEL))?;
    program.set_port(link, &PortEntry { mac, queues, ..PortEntry::default() })?;
    Ok(Device { queues: opened.queues, mac, _program: Some(program) })
}

#[cfg(feature = "dpdk")]
fn open_dpdk(devices: Vec<lanegate_ports::dpdk_device::DpdkDevice>, mtu: usize) -> Result<Vec<Device>> {
    use lanegate_ports::dpdk;
    use lanegate_ports::dpdk_request::Request;

    let requests: Vec<_> = devices.into_iter().map(|device| Request::new(device, mtu as u16)).collect();
    let opened = dpdk::open(&requests, 0, &["--single-file-segments".into()])?;
    Ok(opened.into_iter().map(|it| Device { queues: it.queues, mac: it.mac, _program: None }).collect())
}

#[cfg(not(feature = "dpdk"))]
fn open_dpdk(_: Vec<lanegate_ports::dpdk_device::DpdkDevice>, _: usize) -> Result<Vec<Device>> {
    anyhow::bail!("this needs DPDK; build with `make build`, or with `--features dpdk`")
}

/// Either all names are DPDK devices, which a process can open only once, or all are kernel links.
pub fn open_devices(names: &[String], mtu: usize) -> Result<Vec<Device>> {
    match names.iter().map(|name| name.parse()).collect() {
        Ok(devices) if !names.is_empty() => open_dpdk(devices, mtu),
        _ => names.iter().map(|name| open_link(name, mtu)).collect(),
    }
}

pub struct LiveTestbed {
    /// The namespaces that we have made, if any. The gateway's is the first.
    hosts: Vec<Host>,
    /// By side.
    devices: [Device; 2],
    /// How many frames are kept in flight: enough that the gateway never waits, too few to overflow a queue.
    window: usize,
    is_lossless: bool,
    context: Context,
    frames: Vec<Frame>,
}

impl LiveTestbed {
    pub fn new(mut devices: [Device; 2], hosts: Vec<Host>, window: usize) -> Self {
        devices.iter_mut().flat_map(|device| &mut device.queues).for_each(|queue| queue.receiver.attach());
        let context = Context::new(Pool::new().allocator());
        Self { hosts, devices, window, is_lossless: false, context, frames: Vec::new() }
    }

    pub fn lossless(self) -> Self {
        Self { is_lossless: true, ..self }
    }

    pub fn gateway(&mut self) -> Result<&mut Host> {
        self.hosts.first_mut().context("the gateway is on another machine")
    }

    /// For `span`, keeps the outside port busy with the `steady` frames, over and over, and spreads the `paced` ones
    /// evenly among them. Returns how many frames come out each second.
    pub fn sustain(&mut self, steady: &[Vec<u8>], paced: &[Vec<u8>], span: Duration) -> Result<f64> {
        let (start, mut steady) = (clock::time(), steady.iter().map(Vec::as_slice).cycle());
        let (mut offered, mut paced_sent, mut delivered, mut last_progress) = (0, 0, 0, start);
        loop {
            let now = clock::time();
            if paced_sent == paced.len() && now.since(start) >= span {
                return Ok(delivered as f64 / now.since(start).as_secs_f64());
            }
            if now.since(last_progress) > LOSS_TIMEOUT {
                (offered, last_progress) = (delivered, now);
            }
            if offered + BURST <= delivered + self.window {
                let due = (paced.len() as f64 * now.since(start).div_duration_f64(span)) as usize;
                let due = &paced[paced_sent..due.clamp(paced_sent, paced.len().min(paced_sent + BURST))];
                self.offer(OUTSIDE, due.iter().map(Vec::as_slice).chain(steady.by_ref()).take(BURST))?;
                (offered, paced_sent) = (offered + BURST, paced_sent + due.len());
            }
            let before = delivered;
            self.collect(|_, _| delivered += 1)?;
            if delivered > before {
                last_progress = now;
            } else {
                // The kernel may need this core to receive for us.
                std::thread::yield_now();
            }
        }
    }

    fn offer<'a>(&mut self, side: usize, frames: impl Iterator<Item = &'a [u8]>) -> Result<()> {
        let sender = &mut self.devices[side].queues[0].sender;
        for bytes in frames {
            let mut frame =
                sender.frame(bytes.len(), &mut self.context).context("the load is out of buffers")?;
            frame.copy_from_slice(bytes);
            self.frames.push(frame);
        }
        sender.send(&mut self.frames, &mut self.context);
        Ok(())
    }

    /// Takes one burst from each queue.
    fn collect(&mut self, mut each: impl FnMut(usize, &[u8])) -> Result<()> {
        for (side, device) in self.devices.iter_mut().enumerate() {
            for queue in &mut device.queues {
                queue.sender.resume();
                queue.receiver.receive(&mut self.frames, &mut self.context)?;
                self.frames.iter().for_each(|frame| each(side, frame));
                Frame::recycle(&mut self.frames);
            }
        }
        self.context.sink.flush();
        Ok(())
    }
}

impl Testbed for LiveTestbed {
    fn exchange(&mut self, frames: &[Vec<u8>]) -> Result<Vec<Vec<u8>>> {
        self.offer(OUTSIDE, frames.iter().map(Vec::as_slice))?;
        std::thread::sleep(Duration::from_micros(100 + 10 * frames.len() as u64));
        let mut answers = Vec::new();
        let mut earlier = usize::MAX;
        while std::mem::replace(&mut earlier, answers.len()) != answers.len() {
            self.collect(|_, frame| answers.push(frame.to_vec()))?;
        }
        Ok(answers)
    }

    fn run(&mut self, input: &RoundInput, rate: Option<f64>, record: &mut Record) -> Result<Run> {
        let count = input.items.len();
        record.offered_at.reserve(count);
        let busy_before = measure::cpu_busy_times()?;
        let start = clock::time();
        let mut now = start;
        let mut last_progress = start;
        let mut last_offer = start;
        let mut offered = 0;
        let mut probes = 0;
        // Frames that have timed out, and so no longer count against the window.
        let mut written_off = 0;
        let mut waiting = Duration::ZERO;
        let is_lossless = self.is_lossless && rate.is_none();
        while record.len() < count {
            // Until the first frame is back, a silence may only mean that the gateway has yet to get a CPU.
            let is_first = record.len() + written_off == 0;
            if now.since(last_progress) >= if is_lossless || is_first { STALL_TIMEOUT } else { LOSS_TIMEOUT }
            {
                if offered == count {
                    break;
                }
                written_off = offered.saturating_sub(record.len());
                last_progress = now;
            }
            let more = match rate {
                Some(rate) => ((now.since(start).as_secs_f64() * rate) as usize + 1).saturating_sub(offered),
                None => usize::from(offered + BURST <= record.len() + written_off + self.window) * BURST,
            };
            let more = more.min(BURST).min(count - offered);
            let collected = record.len();
            if more > 0 {
                self.offer(input.side, (offered..offered + more).map(|number| input.frame(number)))?;
                record.offered_at.extend(std::iter::repeat_n(now, more).filter(|_| rate.is_some()));
                offered += more;
                (last_offer, last_progress) = (now, now);
                let probe_time = start + PROBE_GAP * probes as u32 + PROBE_GAP / 2;
                if let Some(probe) = input.probes.get(probes).filter(|_| now >= probe_time) {
                    self.offer(OUTSIDE, [probe.as_slice()].into_iter())?;
                    probes += 1;
                }
            }
            let before = std::mem::replace(&mut now, clock::time());
            self.collect(|side, frame| record.note(side, frame, now))?;
            if record.len() > collected {
                last_progress = now;
                now = clock::time();
            } else if more == 0 && offered < count {
                // The kernel may need this core to receive for us.
                std::thread::yield_now();
                waiting += now.since(before);
            }
        }
        let offering = last_offer.since(start).as_secs_f64();
        let is_limited_by_load = match rate {
            Some(rate) => offering > count as f64 / rate * (1.0 + MIN_WAITING_SHARE),
            None => waiting.as_secs_f64() < offering * MIN_WAITING_SHARE,
        };
        let time = record.end().unwrap_or(start).since(start);
        // The final wait for late frames is no part of the round, so no CPU counts as busy for longer than `time`.
        let busy = measure::cpu_busy_times()?.into_iter().zip(busy_before);
        let busy_times = busy.map(|(now, then)| now.saturating_sub(then).min(time)).collect();
        Ok(Run { time, offered: count, probes, busy_times, is_limited_by_load, ..Run::default() })
    }

    fn set_paused(&mut self, is_paused: bool) {
        let signal = if is_paused { Signal::STOP } else { Signal::CONT };
        self.hosts.first().inspect(|gateway| gateway.signal(signal));
    }
}
