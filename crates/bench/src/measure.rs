//! What all measurements share: the reference time R, medians, and the use of CPUs and memory.

use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use lanegate_aead::TAG_LEN;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, Nonce, UnboundKey};
use rustix::thread::{CpuSet, sched_getaffinity};
use serde::{Deserialize, Serialize};

#[derive(clap::Args)]
pub struct Rounds {
    /// How many rounds to take the median of
    #[arg(long, default_value_t = 21, value_parser = clap::value_parser!(u16).range(1..=201))]
    pub rounds: u16,
}

pub fn ring_key(bytes: &[u8; 32]) -> LessSafeKey {
    LessSafeKey::new(UnboundKey::new(&CHACHA20_POLY1305, bytes).expect("the key has 32 bytes"))
}

pub fn nonce_bytes(counter: u64) -> [u8; 12] {
    let mut nonce = [0; 12];
    nonce[4..].copy_from_slice(&counter.to_le_bytes());
    nonce
}

/// `message` ends in room for the tag.
pub fn ring_seal(key: &LessSafeKey, counter: u64, message: &mut [u8]) {
    let (text, tag) = message.split_at_mut(message.len() - TAG_LEN);
    let nonce = Nonce::assume_unique_for_key(nonce_bytes(counter));
    let computed = key.seal_in_place_separate_tag(nonce, Aad::empty(), text);
    tag.copy_from_slice(computed.expect("the packet is short").as_ref());
}

pub fn ring_open<'a>(key: &LessSafeKey, counter: u64, message: &'a mut [u8]) -> Option<&'a mut [u8]> {
    key.open_in_place(Nonce::assume_unique_for_key(nonce_bytes(counter)), Aad::empty(), message).ok()
}

pub fn nanos_each(time: Duration, packets: usize) -> f64 {
    time.as_secs_f64() * 1e9 / packets as f64
}

/// R: nanoseconds for `ring` to seal `len` bytes in place, with its key ready and the packet in the cache.
pub fn reference_time(len: usize) -> f64 {
    let key = ring_key(&[7; 32]);
    let mut messages = vec![vec![0; len + TAG_LEN]; 8];
    let repeats = 1 + 1_000_000 / (len + 300);
    let start = Instant::now();
    for counter in 0..repeats {
        for message in &mut messages {
            ring_seal(&key, counter as u64, std::hint::black_box(message));
        }
    }
    nanos_each(start.elapsed(), repeats * messages.len())
}

pub fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

/// The fastest quarter of some rounds. Other work on the machine only ever slows a round, so these show the core itself.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct QuickRounds {
    pub nanos: f64,
    /// The range of their times, as a share of `nanos`.
    pub spread: f64,
}

impl QuickRounds {
    /// Takes at least two rounds, if there are two.
    pub fn of(times: impl Iterator<Item = f64>) -> Self {
        let mut times: Vec<_> = times.collect();
        times.sort_by(f64::total_cmp);
        times.truncate(times.len().div_ceil(4).max(2));
        let nanos = median(times.iter().copied());
        Self { nanos, spread: (times[times.len() - 1] - times[0]) / nanos }
    }
}

pub fn allowed_cpus() -> Result<Vec<usize>> {
    let allowed = sched_getaffinity(None)?;
    Ok((0..CpuSet::MAX_CPU).filter(|cpu| allowed.is_set(*cpu)).collect())
}

/// How long each CPU has been busy for, in the kernel's ticks of 10 ms. Time that the hypervisor took is left out.
pub fn cpu_busy_times() -> Result<Vec<Duration>> {
    let busy = |line: &str| {
        let mut fields = line.strip_prefix("cpu").filter(|rest| !rest.starts_with(' '))?.split(' ').skip(1);
        let [user, nice, system, _, _, irq, softirq] =
            std::array::from_fn(|_| fields.next()?.parse::<u64>().ok());
        Some(Duration::from_millis(10 * (user? + nice? + system? + irq? + softirq?)))
    };
    Ok(std::fs::read_to_string("/proc/stat")?.lines().filter_map(busy).collect())
}

/// The name of a flag's value, as it is written on the command line.
pub fn name<T: clap::ValueEnum>(value: T) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

/// The bar shows only on a terminal, and is drawn only between rounds, so it disturbs no timing.
pub fn progress_bar(title: &'static str, steps: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{prefix:8} {wide_bar} {percent:>3}% {eta:>4} {msg}");
    let bar = ProgressBar::new(steps as u64).with_prefix(title).with_finish(ProgressFinish::AndClear);
    bar.with_style(style.expect("the template is valid"))
}

pub fn resident_bytes() -> Result<usize> {
    memory_bytes("self", "VmRSS:")
}

/// Reads a `field` of `/proc/PROCESS/status` that is in kB.
pub fn memory_bytes(process: impl std::fmt::Display, field: &str) -> Result<usize> {
    let status = std::fs::read_to_string(format!("/proc/{process}/status"))?;
    let kibibytes = status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next());
    Ok(kibibytes.unwrap_or_default().parse::<usize>()? << 10)
}
