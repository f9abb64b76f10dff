//! The cipher alone. Each contender seals a batch and opens it again, and must agree with `ring`.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use lanegate_aead::{Cipher, Job, Kernel, Key, TAG_LEN};
use lanegate_packet::BURST;
use lanegate_sys::sodium::Sodium;
use ring::aead::LessSafeKey;

use crate::measure::{self, Rounds, median, nanos_each, nonce_bytes, ring_key, ring_open, ring_seal};

const KEY: [u8; 32] = [0x5a; 32];

#[derive(clap::Args)]
pub struct Arguments {
    /// Bytes sealed in each packet
    #[arg(long, value_delimiter = ',', default_values_t = [48, 256, 512, 1424])]
    sizes: Vec<u16>,
    #[command(flatten)]
    rounds: Rounds,
}

enum Contender {
    Lanegate(Cipher, Key),
    Ring(Box<LessSafeKey>),
    Sodium(Sodium),
}

fn jobs<'a>(key: &'a Key, messages: &'a mut [Vec<u8>]) -> Vec<Job<'a>> {
    let mut jobs = Vec::with_capacity(messages.len());
    jobs.extend((0..).zip(messages).filter_map(|(counter, message)| Job::new(key, counter, message)));
    jobs
}

impl Contender {
    fn seal(&mut self, messages: &mut [Vec<u8>]) {
        match self {
            Self::Lanegate(cipher, key) => cipher.seal(&mut jobs(key, messages)),
            Self::Ring(key) => {
                (0..).zip(messages).for_each(|(counter, message)| ring_seal(key, counter, message))
            }
            Self::Sodium(sodium) => {
                for (counter, (text, tag)) in
                    (0..).zip(messages.iter_mut().filter_map(|it| it.split_last_chunk_mut()))
                {
                    sodium.seal(&KEY, &nonce_bytes(counter), text, tag);
                }
            }
        }
    }

    /// Whether all were authentic.
    fn open(&mut self, messages: &mut [Vec<u8>]) -> bool {
        match self {
            Self::Lanegate(cipher, key) => {
                let mut jobs = jobs(key, messages);
                cipher.open(&mut jobs);
                jobs.iter().all(Job::is_authentic)
            }
            Self::Ring(key) => {
                (0..).zip(messages).all(|(counter, message)| ring_open(key, counter, message).is_some())
            }
            Self::Sodium(sodium) => (0..).zip(messages).all(|(counter, message)| {
                message
                    .split_last_chunk_mut()
                    .is_some_and(|(text, tag)| sodium.open(&KEY, &nonce_bytes(counter), text, tag))
            }),
        }
    }

    /// Nanoseconds a packet, to seal and to open.
    fn round(&mut self, len: usize) -> Result<[f64; 2]> {
        let mut messages: Vec<_> = (0..BURST).map(|fill| vec![fill as u8; len + TAG_LEN]).collect();
        let mut expected = messages.clone();
        Self::Ring(ring_key(&KEY).into()).seal(&mut expected);
        let (repeats, mut times) = (1 + 120_000 / (len + 300), [Duration::ZERO; 2]);
        for repeat in 0..repeats {
            let start = Instant::now();
            self.seal(&mut messages);
            times[0] += start.elapsed();
            ensure!(repeat > 0 || messages == expected, "the ciphers disagree on {len} bytes");
            let start = Instant::now();
            ensure!(self.open(&mut messages), "a cipher refuses its own packet of {len} bytes");
            times[1] += start.elapsed();
        }
        Ok(times.map(|time| nanos_each(time, repeats * BURST)))
    }
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let kernel = Kernel::choose().kernel;
    measure::print_heading(kernel, &arguments.rounds);
    let mut contenders = vec![
        ("lanegate", Contender::Lanegate(Cipher::new(kernel), Key::new(&KEY))),
        ("ring", Contender::Ring(ring_key(&KEY).into())),
    ];
    match Sodium::load() {
        Ok(sodium) => contenders.push(("libsodium", Contender::Sodium(sodium))),
        Err(error) => println!("libsodium is left out, as it does not load: {error}"),
    }
    println!("Batches of {BURST} packets.\n\nbytes  cipher      seal ns   in R   open ns   in R");
    for len in arguments.sizes.iter().map(|len| usize::from(*len)) {
        let mut rounds = vec![Vec::new(); contenders.len()];
        for _ in 0..arguments.rounds.rounds {
            for ((_, contender), rounds) in contenders.iter_mut().zip(&mut rounds) {
                rounds.push((contender.round(len)?, measure::yardstick(len)));
            }
        }
        for ((name, _), rounds) in contenders.iter().zip(&rounds) {
            let [seal, open] = [0, 1].map(|step| {
                let (nanos, ratio) = (
                    median(rounds.iter().map(|it| it.0[step])),
                    median(rounds.iter().map(|it| it.0[step] / it.1)),
                );
                format!("{nanos:10.1} {ratio:6.2}")
            });
            println!("{len:5}  {name:9}{seal}{open}");
        }
    }
    Ok(())
}
