//! Times the cipher alone. Each implementation seals a batch and opens it again, and must agree with `ring`.
//! ESP's ciphers are timed on whole ESP packets.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use lanegate_aead::{Cipher, Job, Kernel, Key, TAG_LEN};
use lanegate_dataplane::esp::choose_library;
use lanegate_esp::{self as esp, GcmLibrary, Keys, Suite};
use lanegate_packet::MAX_BATCH;
use lanegate_sys::aes_gcm::VectorAesGcm;
use lanegate_sys::ipsec_mb::IpsecMb;
use lanegate_sys::sodium::Sodium;
use ring::aead::LessSafeKey;
use serde::{Deserialize, Serialize};

use crate::esp_peer;
use crate::forward::Protocol;
use crate::measure::{
    QuickRounds, Rounds, median, name, nanos_each, nonce_bytes, ring_key, ring_open, ring_seal,
};
use crate::mix::Mix;
use crate::table::Table;

const KEY: [u8; 32] = [0x5a; 32];

#[derive(clap::Parser)]
pub struct Arguments {
    /// As for `forward`. What is sealed is the frame's IP packet, padded to 16 bytes
    #[arg(long, value_delimiter = ',', default_value = "64,274,530,imix,1438")]
    frames: Vec<Mix>,
    /// Whose cipher to time
    #[arg(long, value_delimiter = ',', default_value = "wireguard")]
    protocols: Vec<Protocol>,
    #[command(flatten)]
    pub rounds: Rounds,
}

/// Part of the results' format. Each pair is for sealing and for opening.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Figures {
    #[serde(default)]
    pub protocol: Protocol,
    pub cipher: String,
    pub frames: Mix,
    pub nanos: [f64; 2],
    pub in_r: [f64; 2],
    /// Zero in stored results that lack it.
    #[serde(default)]
    pub quick_rounds: [QuickRounds; 2],
}

enum Implementation {
    Lanegate(Cipher, Key),
    Ring(Box<LessSafeKey>),
    Sodium(Sodium),
    IpsecMb(IpsecMb),
    /// With the key's length.
    Esp(esp::Cipher, usize),
}

fn esp_cipher(key_len: usize, library: GcmLibrary) -> Implementation {
    let keys = Keys::new(Suite::AesGcm, &[&KEY[..key_len], b"salt"].concat(), &[]);
    let cipher = keys.and_then(|keys| esp::Cipher::new(&keys, library, &[0; _]));
    Implementation::Esp(cipher.expect("the key has 16 or 32 bytes"), key_len)
}

fn jobs<'a>(key: &'a Key, messages: &'a mut [Vec<u8>]) -> Vec<Job<'a>> {
    let mut jobs = Vec::with_capacity(messages.len());
    jobs.extend((0..).zip(messages).filter_map(|(counter, message)| Job::new(key, counter, message)));
    jobs
}

/// Each message's nonce, text and tag.
fn parts(messages: &mut [Vec<u8>]) -> impl Iterator<Item = ([u8; 12], &mut [u8], &mut [u8; TAG_LEN])> {
    let parts = messages.iter_mut().filter_map(|it| it.split_last_chunk_mut());
    (0..).zip(parts).map(|(counter, (text, tag))| (nonce_bytes(counter), text, tag))
}

impl Implementation {
    fn seal(&mut self, messages: &mut [Vec<u8>]) {
        match self {
            Self::Lanegate(cipher, key) => cipher.seal(&mut jobs(key, messages)),
            Self::Ring(key) => {
                (0..).zip(messages).for_each(|(counter, message)| ring_seal(key, counter, message))
            }
            Self::Sodium(sodium) => {
                parts(messages).for_each(|(nonce, text, tag)| sodium.seal(&KEY, &nonce, text, tag))
            }
            Self::IpsecMb(library) => {
                parts(messages).for_each(|(nonce, text, tag)| library.seal(&KEY, &nonce, text, tag))
            }
            Self::Esp(cipher, _) => {
                (0..).zip(messages).for_each(|(iv, message)| cipher.seal(iv, None, message))
            }
        }
    }

    /// Returns whether all messages were authentic.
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
            Self::Sodium(sodium) => {
                parts(messages).all(|(nonce, text, tag)| sodium.open(&KEY, &nonce, text, tag))
            }
            Self::IpsecMb(library) => {
                parts(messages).all(|(nonce, text, tag)| library.open(&KEY, &nonce, text, tag))
            }
            Self::Esp(cipher, _) => messages.iter_mut().all(|message| cipher.open(None, message)),
        }
    }

    /// Nanoseconds a packet, to seal and to open.
    fn round(&mut self, frames: &Mix) -> Result<[f64; 2]> {
        // The batch has whole sets of the mix, so that its mean is the mix's.
        let set = frames.packet_lens().count();
        let mut lens: Vec<_> = frames.packet_lens().cycle().take((MAX_BATCH / set).max(1) * set).collect();
        fastrand::shuffle(&mut lens);
        let (mut reference, text_len): (_, fn(usize) -> usize) = match self {
            Self::Esp(_, key_len) => (esp_cipher(*key_len, GcmLibrary::Ring), |len| {
                esp_peer::HEADER_LEN + (len + 2).next_multiple_of(4)
            }),
            _ => (Self::Ring(ring_key(&KEY).into()), |len| len.next_multiple_of(16)),
        };
        let message = |(fill, len): (usize, usize)| vec![fill as u8; text_len(len) + TAG_LEN];
        let mut messages: Vec<_> = lens.into_iter().enumerate().map(message).collect();
        let mut expected = messages.clone();
        reference.seal(&mut expected);
        let repeats = 1 + 60_000 / (frames.mean_frame() as usize + 300);
        let mut times = [Duration::ZERO; 2];
        for repeat in 0..repeats {
            let start = Instant::now();
            self.seal(&mut messages);
            times[0] += start.elapsed();
            ensure!(repeat > 0 || messages == expected, "the ciphers disagree on frames of {frames}");
            let start = Instant::now();
            ensure!(self.open(&mut messages), "a cipher refuses its own packet among frames of {frames}");
            times[1] += start.elapsed();
        }
        Ok(times.map(|time| nanos_each(time, repeats * messages.len())))
    }
}

/// The one that the gateway uses comes first.
fn implementations(protocol: Protocol) -> Vec<(&'static str, Implementation)> {
    if let Some(key_len) = protocol.aes_key_len() {
        let mut libraries = vec![choose_library(), GcmLibrary::Ring];
        libraries.dedup_by_key(|library| library.name());
        VectorAesGcm::get().err().inspect(|cause| eprintln!("ipsec-mb is left out: {cause}"));
        return libraries.into_iter().map(|library| (library.name(), esp_cipher(key_len, library))).collect();
    }
    let ours = |cipher| Implementation::Lanegate(cipher, Key::new(&KEY));
    let mut ciphers = vec![("lanegate", ours(Cipher::default()))];
    // An opt-in kernel has rows of its own, so that one run shows whether to turn it on.
    let opt_in = Kernel::available().into_iter().filter(|kernel| kernel.is_opt_in());
    ciphers.extend(opt_in.map(|kernel| (kernel.name(), ours(Cipher::new(kernel)))));
    ciphers.push(("ring", Implementation::Ring(ring_key(&KEY).into())));
    let libraries = [
        ("libsodium", Sodium::load().map(Implementation::Sodium).map_err(Into::into)),
        ("ipsec-mb", IpsecMb::load().map(Implementation::IpsecMb)),
    ];
    for (name, loaded) in libraries {
        match loaded {
            Ok(library) => ciphers.push((name, library)),
            Err(error) => eprintln!("{name} is left out, as it does not load: {error}"),
        }
    }
    ciphers
}

pub fn run(arguments: &Arguments) -> Result<Vec<Figures>> {
    let of_protocol =
        |&protocol| implementations(protocol).into_iter().map(move |(name, it)| ((protocol, name), it));
    let mut ciphers: Vec<_> = arguments.protocols.iter().flat_map(of_protocol).collect();
    let mut rounds = vec![vec![Vec::new(); ciphers.len()]; arguments.frames.len()];
    for _ in 0..arguments.rounds.rounds {
        for (frames, rounds) in arguments.frames.iter().zip(&mut rounds) {
            for ((_, cipher), rounds) in ciphers.iter_mut().zip(rounds) {
                rounds.push((cipher.round(frames)?, frames.reference_time()));
            }
        }
    }
    let all = arguments.frames.iter().zip(&rounds).flat_map(|(frames, rounds)| {
        ciphers.iter().zip(rounds).map(|(((protocol, name), _), rounds)| Figures {
            protocol: *protocol,
            cipher: name.to_string(),
            frames: frames.clone(),
            nanos: [0, 1].map(|step| median(rounds.iter().map(|it| it.0[step]))),
            in_r: [0, 1].map(|step| median(rounds.iter().map(|it| it.0[step] / it.1))),
            quick_rounds: [0, 1].map(|step| QuickRounds::of(rounds.iter().map(|it| it.0[step]))),
        })
    });
    Ok(all.collect())
}

pub fn table(rows: &[Figures]) -> Table {
    let row = |Figures { protocol, cipher, frames, nanos, in_r, .. }: &Figures| {
        let times = [0, 1].map(|step| [format!("{:.1}", nanos[step]), format!("{:.2}", in_r[step])]);
        let cipher = if *protocol == Protocol::Wireguard {
            cipher.clone()
        } else {
            format!("{}, {cipher}", name(*protocol))
        };
        [&[frames.to_string(), cipher], times.as_flattened()].concat()
    };
    Table::new("", &["frames", "cipher", "seal ns", "in R", "open ns", "in R"], rows.iter().map(row))
}
