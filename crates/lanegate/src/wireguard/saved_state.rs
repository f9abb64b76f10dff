//! Peers' endpoints and handshake timestamps, kept for the next start. The file holds no secret and no counter.

use std::collections::{HashMap, HashSet};
use std::fs::{self, DirBuilder};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path as FilePath, PathBuf};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use lanegate_engine::clock;
use lanegate_packet::tunnel::TunnelId;
use lanegate_packet::{Address, Path, Via};
use lanegate_wireguard::{HandshakeFailure, PeerStatus, PublicKey, SavedPeer, Timestamps};
use serde::{Deserialize, Serialize};

use super::model::Model;
use crate::config::edit::write_atomically;
use crate::link_name::LinkName;

const VERSION: u32 = 1;
const FOLDER: &str = "/var/lib/lanegate";
const FOLDER_VARIABLE: &str = "LANEGATE_STATE_DIRECTORY";
/// A peer whose last handshake is older has no session with us, and may be anywhere by now.
const RECENT: Duration = Duration::from_secs(600);
/// The file is written whole, so a larger one is written less often.
const INTERVAL_PER_PEER: Duration = Duration::from_millis(3);
const MIN_INTERVAL: Duration = Duration::from_millis(1500);
const MAX_INTERVAL: Duration = Duration::from_secs(9);
/// The next write waits at least this many times as long as the last one took.
const TIME_SHARE: u32 = 20;

#[derive(Serialize, Deserialize)]
struct Contents {
    version: u32,
    peers: Vec<Entry>,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Entry {
    public_key: String,
    endpoint: Option<SocketAddr>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    over_tcp: bool,
    /// The address of ours that the peer sent to.
    local_address: Option<IpAddr>,
    /// The configuration's `Endpoint` at the time. If that has changed since, it wins over the saved endpoint.
    #[serde(skip_serializing_if = "Option::is_none")]
    configured_endpoint: Option<String>,
    last_handshake_unix_seconds: Option<u64>,
    /// TAI64N, in hexadecimal.
    their_timestamp: String,
    our_timestamp_unix_nanoseconds: u64,
}

/// The entries that were read from the file, and have not been given to a peer yet.
#[derive(Default)]
pub struct SavedPeers(HashMap<PublicKey, Entry>);

#[derive(Default)]
pub struct SavedState {
    pub path: PathBuf,
    /// The handshake times of earlier runs, so that two restarts in a row forget nothing.
    earlier_handshakes: HashMap<PublicKey, u64>,
    is_outdated: bool,
    writer: Option<JoinHandle<WriteOutcome>>,
    last_write: WriteOutcome,
}

#[derive(Default)]
pub struct WriteOutcome {
    has_failed: bool,
    /// The earliest time for the next periodic write.
    next_at: Option<Instant>,
}

fn parse(bytes: &[u8]) -> Result<SavedPeers> {
    let contents: Contents = serde_json::from_slice(bytes)?;
    ensure!(contents.version == VERSION, "it has format version {}", contents.version);
    let keyed = |entry: Entry| Ok((entry.public_key.parse().context("a public key is damaged")?, entry));
    contents.peers.into_iter().map(keyed).collect::<Result<_>>().map(SavedPeers)
}

impl Entry {
    /// `None` if nothing about the peer is worth saving.
    fn new(key: &PublicKey, status: &PeerStatus, model: &Model, state: &SavedState) -> Option<Self> {
        // A connection that the peer opened, or a link's index, means nothing in another run.
        let path =
            status.endpoint.filter(|path| path.via != Via::AcceptedTcp && !path.remote.is_link_local());
        let local_address = path.map(|path| path.local).filter(|it| *it != Address::UNSPECIFIED);
        let handshake = status.last_handshake.map(|time| time.as_secs());
        (path.is_some() || status.timestamps != Timestamps::default()).then(|| Self {
            public_key: key.to_string(),
            endpoint: path.map(|path| path.socket_address()),
            over_tcp: path.is_some_and(|path| path.via == Via::DialedTcp),
            local_address: local_address.map(Address::ip),
            configured_endpoint: model.configured_endpoint(key),
            last_handshake_unix_seconds: handshake.or(state.earlier_handshakes.get(key).copied()),
            their_timestamp: hex::encode(status.timestamps.theirs),
            our_timestamp_unix_nanoseconds: status.timestamps.ours.as_nanos().try_into().unwrap_or(0),
        })
    }

    /// `configured` is the file's `Endpoint`. If that is a name that does not resolve, `has_endpoint` is false.
    fn restore(
        &self,
        configured: Option<String>,
        has_endpoint: bool,
        own_addresses: &HashSet<IpAddr>,
        now: Duration,
    ) -> SavedPeer {
        let age = self.last_handshake_unix_seconds.map(|it| now.as_secs().saturating_sub(it));
        let is_recent = age.is_some_and(|age| age < RECENT.as_secs());
        let is_better =
            configured == self.configured_endpoint && (is_recent || configured.is_none() || !has_endpoint);
        let path = |remote: SocketAddr| {
            let is_usable = |ip: &IpAddr| own_addresses.contains(ip) && ip.is_ipv4() == remote.is_ipv4();
            let local = self.local_address.filter(is_usable).map(Address::from).unwrap_or_default();
            let via = if self.over_tcp { Via::DialedTcp } else { Via::Udp };
            Path { local, via, ..Path::to(remote) }
        };
        let theirs = hex::decode(&self.their_timestamp).ok().and_then(|bytes| bytes.try_into().ok());
        let ours = Duration::from_nanos(self.our_timestamp_unix_nanoseconds);
        SavedPeer {
            timestamps: Timestamps { theirs: theirs.unwrap_or_default(), ours },
            endpoint: self.endpoint.filter(|_| is_better).map(path),
            needs_handshake: is_recent,
        }
    }
}

impl SavedPeers {
    /// A gateway can do without the file, so a damaged one only gets a warning. With `may_rename` it is put aside.
    pub fn read(path: &FilePath, may_rename: bool) -> Self {
        let saved = match fs::read(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Self::default()),
            bytes => bytes.map_err(Into::into).and_then(|bytes| parse(&bytes)),
        };
        saved.unwrap_or_else(|error| {
            let aside = path.with_extension("json.unread");
            let is_moved = may_rename && fs::rename(path, &aside).is_ok();
            let fate = if is_moved { format!("; it is now {}", aside.display()) } else { String::new() };
            tracing::warn!("cannot use {}: {error:#}{fate}", path.display());
            Self::default()
        })
    }

    /// The running tunnels that still have an entry here.
    pub fn tunnels(&self, model: &Model) -> Vec<TunnelId> {
        self.0.keys().filter_map(|key| model.by_key.get(key).copied()).collect()
    }

    /// Takes out what was saved of a tunnel's peer. `sources` are the addresses that the gateway can send from.
    pub fn take(
        &mut self,
        peer: &(TunnelId, PeerStatus),
        model: &Model,
        sources: &HashSet<IpAddr>,
    ) -> SavedPeer {
        let (key, has_endpoint) = (&model.peers[&peer.0].public_key, peer.1.endpoint.is_some());
        let entry = self.0.remove(key).unwrap_or_default();
        entry.restore(model.configured_endpoint(key), has_endpoint, sources, clock::now().wall)
    }
}

impl SavedState {
    pub fn new(name: &LinkName) -> Result<Self> {
        let folder = std::env::var_os(FOLDER_VARIABLE).filter(|it| !it.is_empty()).unwrap_or(FOLDER.into());
        let path = std::path::absolute(FilePath::new(&folder).join(format!("{name}.json")))?;
        Ok(Self { path, ..Self::default() })
    }

    pub fn keep_handshakes_of(&mut self, saved: &SavedPeers) {
        let handshakes = saved.0.iter().filter_map(|(key, it)| Some((*key, it.last_handshake_unix_seconds?)));
        self.earlier_handshakes = handshakes.collect();
    }

    /// Notes the peers that have changed, and returns whether it is time to save.
    pub fn is_due(&mut self, changed: &[(TunnelId, PeerStatus)]) -> bool {
        // Saving each retry to a peer that is gone would wear the disk for nothing.
        self.is_outdated |= changed.iter().any(|(_, it)| it.failure != Some(HandshakeFailure::Unanswered));
        if let Some(Ok(outcome)) = self.writer.take_if(|it| it.is_finished()).map(JoinHandle::join) {
            self.last_write = outcome;
        }
        let is_time = self.last_write.next_at.is_none_or(|it| Instant::now() >= it);
        self.is_outdated && is_time && self.writer.is_none()
    }

    /// Runs `write` on a thread of its own, so that a slow disk holds up no request.
    pub fn write_in_background(&mut self, write: impl FnOnce() -> WriteOutcome + Send + 'static) {
        self.writer = std::thread::Builder::new().spawn(write).ok();
        self.is_outdated = self.writer.is_none();
    }

    /// Returns a closure that writes the file, on any thread. `started` is when the caller began to gather `statuses`.
    pub fn prepare_write(
        &mut self,
        statuses: &[(TunnelId, PeerStatus)],
        model: &Model,
        started: Instant,
    ) -> impl FnOnce() -> WriteOutcome + use<> {
        let entry = |(id, status): &_| Entry::new(&model.peers.get(id)?.public_key, status, model, self);
        let contents = Contents { version: VERSION, peers: statuses.iter().filter_map(entry).collect() };
        let (path, has_warned) = (self.path.clone(), self.last_write.has_failed);
        let earlier_writer = self.writer.take();
        move || {
            let _ = earlier_writer.map(JoinHandle::join);
            let written = write(&path, &contents);
            if let (Err(error), false) = (&written, has_warned) {
                tracing::warn!("{error:#}; after a restart, peers without an Endpoint must call first");
            }
            let interval =
                (INTERVAL_PER_PEER * contents.peers.len() as u32).clamp(MIN_INTERVAL, MAX_INTERVAL);
            let next_at = Some(started + interval.max(started.elapsed() * TIME_SHARE));
            WriteOutcome { has_failed: written.is_err(), next_at }
        }
    }
}

fn write(path: &FilePath, contents: &Contents) -> Result<()> {
    if contents.peers.is_empty() && !path.exists() {
        return Ok(());
    }
    let folder = path.parent().unwrap_or(path);
    let made = DirBuilder::new().recursive(true).mode(0o700).create(folder);
    made.with_context(|| format!("cannot create {}", folder.display()))?;
    write_atomically(path, &serde_json::to_vec(contents)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = r#"{"version":1,"peers":[{"public_key":"BwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwc=",
        "endpoint":"192.0.2.7:4000","local_address":"198.51.100.1","configured_endpoint":"a.example:51820",
        "last_handshake_unix_seconds":1000,"their_timestamp":"40000000000003f201000000",
        "our_timestamp_unix_nanoseconds":999000000000}]}"#;

    fn restored(configured: Option<&str>, has_endpoint: bool, own: &str, now: u64) -> SavedPeer {
        let entry = &parse(VERSION_1.as_bytes()).unwrap().0[&PublicKey([7; 32])];
        entry.restore(
            configured.map(Into::into),
            has_endpoint,
            &[own.parse().unwrap()].into(),
            Duration::from_secs(now),
        )
    }

    #[test]
    fn a_file_of_version_1_opens_whole() {
        let (remote, local) = ("192.0.2.7:4000".parse().unwrap(), IpAddr::from([198, 51, 100, 1]).into());
        let timestamps =
            Timestamps { theirs: [0x40, 0, 0, 0, 0, 0, 3, 0xf2, 1, 0, 0, 0], ours: Duration::from_secs(999) };
        let expected = SavedPeer {
            timestamps,
            endpoint: Some(Path { local, ..Path::to(remote) }),
            needs_handshake: true,
        };
        assert_eq!(restored(Some("a.example:51820"), true, "198.51.100.1", 1100), expected);
        assert!(parse(VERSION_1.replace(":1,", ":2,").as_bytes()).is_err());
    }

    #[test]
    fn the_files_endpoint_wins_if_it_has_changed_or_the_saved_one_is_old() {
        let endpoint =
            |configured, resolves, now| restored(configured, resolves, "198.51.100.9", now).endpoint;
        let saved = Some(Path::to("192.0.2.7:4000".parse().unwrap()));
        assert_eq!(endpoint(Some("a.example:51820"), true, 1100), saved);
        assert_eq!(endpoint(Some("b.example:51820"), true, 1100), None);
        assert_eq!(endpoint(None, false, 1100), None);
        assert_eq!(endpoint(Some("a.example:51820"), true, 9000), None);
        assert_eq!(endpoint(Some("a.example:51820"), false, 9000), saved);
        assert!(!restored(None, false, "198.51.100.9", 9000).needs_handshake);
    }
}
