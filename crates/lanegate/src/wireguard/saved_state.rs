//! Peers' endpoints and handshake timestamps, kept for the next start. The file holds no secret and no counter.

use std::cell::LazyCell;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::fs::{self, DirBuilder};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path as FilePath, PathBuf};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use lanegate_dataplane::messages;
use lanegate_dataplane::wireguard::Change;
use lanegate_engine::clock;
use lanegate_packet::tunnel::TunnelId;
use lanegate_packet::{Address, Path, Via};
use lanegate_wireguard::{ENDPOINT_LIFETIME, HandshakeFailure, PeerStatus, PublicKey, SavedPeer, Timestamps};
use serde::{Deserialize, Serialize};

use super::model::Model;
use crate::config::MAX_PEERS;
use crate::link_name::LinkName;
use crate::replace_file::replace_file;

const VERSION: u32 = 1;
const FOLDER: &str = "/var/lib/lanegate";
const FOLDER_VARIABLE: &str = "LANEGATE_STATE_DIRECTORY";
/// A peer whose last handshake is older has no session with us, and may be anywhere by now.
const RECENT: Duration = Duration::from_secs(600);
/// The entry of a peer that the gateway does not have stays in the file for this long.
const KEEP_UNUSED: Duration = Duration::from_secs(7 * 24 * 3600);
/// The file is written whole, so a larger one is written less often.
const INTERVAL_PER_PEER: Duration = Duration::from_millis(3);
const MIN_INTERVAL: Duration = Duration::from_millis(1500);
const MAX_INTERVAL: Duration = Duration::from_secs(9);
/// The next write waits at least this many times as long as the last one took.
const TIME_SHARE: u32 = 20;

#[derive(Serialize, Deserialize)]
struct Contents {
    version: u32,
    /// The gateway's own key, for which the peers' timestamps count. Release 0.1.0 did not write it.
    public_key: Option<String>,
    peers: Vec<Entry>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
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
    /// When a gateway first read the entry without having its peer.
    #[serde(skip_serializing_if = "Option::is_none")]
    unused_since_unix_seconds: Option<u64>,
}

/// The peers' entries, as read from the saved state's file.
#[derive(Default)]
pub struct SavedPeers {
    /// The gateway's own key, if the file names it.
    public_key: Option<PublicKey>,
    entries: HashMap<PublicKey, Entry>,
}

/// A peer as another node of the pool has saved it.
#[derive(Clone, PartialEq)]
pub struct Client {
    pub key: PublicKey,
    pub endpoint: SocketAddr,
    pub service_address: IpAddr,
    pub timestamps: Timestamps,
    /// Since the Unix epoch.
    pub handshake: Duration,
}

#[derive(Default)]
pub struct SavedState {
    pub path: PathBuf,
    /// The entries that no peer has taken yet. A hook, `wg set` or a reload may add their peers at any time.
    unused: SavedPeers,
    /// Set once the peers that were running when the file was read have taken their entries.
    has_served_running_peers: bool,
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
    let key = |text: &str| text.parse::<PublicKey>().context("a public key is damaged");
    let entries = contents.peers.into_iter().map(|entry| Ok((key(&entry.public_key)?, entry)));
    Ok(SavedPeers {
        public_key: contents.public_key.as_deref().map(key).transpose()?,
        entries: entries.collect::<Result<_>>()?,
    })
}

fn is_within(age: Duration, unix_seconds: Option<u64>, now: Duration) -> bool {
    unix_seconds.is_some_and(|then| now.as_secs().saturating_sub(then) < age.as_secs())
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
            unused_since_unix_seconds: None,
        })
    }

    fn timestamps(&self) -> Timestamps {
        let theirs = hex::decode(&self.their_timestamp).ok().and_then(|bytes| bytes.try_into().ok());
        Timestamps {
            theirs: theirs.unwrap_or_default(),
            ours: Duration::from_nanos(self.our_timestamp_unix_nanoseconds),
        }
    }

    /// `configured` is the file's `Endpoint`. `has_endpoint` says whether that has resolved, or `wg` has set one.
    fn restore(
        &self,
        configured: Option<String>,
        has_endpoint: bool,
        own_addresses: &HashSet<IpAddr>,
        now: Duration,
    ) -> SavedPeer {
        let is_recent = is_within(RECENT, self.last_handshake_unix_seconds, now);
        let is_better = configured == self.configured_endpoint && (is_recent || !has_endpoint);
        let path = |remote: SocketAddr| {
            let is_usable = |ip: &IpAddr| own_addresses.contains(ip) && ip.is_ipv4() == remote.is_ipv4();
            let local = self.local_address.filter(is_usable).map(Address::from).unwrap_or_default();
            let via = if self.over_tcp { Via::DialedTcp } else { Via::Udp };
            Path { local, via, ..Path::to(remote) }
        };
        SavedPeer {
            timestamps: self.timestamps(),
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

    /// Reads another node's file, and returns its own key and its recent clients of these service addresses.
    pub fn read_clients(
        path: &FilePath,
        service: &BTreeSet<IpAddr>,
    ) -> Result<(Option<PublicKey>, Vec<Client>)> {
        let (Self { public_key, entries }, now) = (parse(&fs::read(path)?)?, clock::now().wall);
        let client = |(key, entry): (PublicKey, Entry)| {
            let service_address =
                entry.local_address.filter(|local| service.contains(local) && !entry.over_tcp)?;
            let handshake =
                entry.last_handshake_unix_seconds.filter(|it| is_within(ENDPOINT_LIFETIME, Some(*it), now));
            let (endpoint, timestamps) = (entry.endpoint?, entry.timestamps());
            Some(Client {
                key,
                endpoint,
                service_address,
                timestamps,
                handshake: Duration::from_secs(handshake?),
            })
        };
        Ok((public_key, entries.into_iter().filter_map(client).collect()))
    }

    /// Drops the peers' timestamps if they were saved under another key of the gateway than `own`.
    fn follow_key(&mut self, own: PublicKey) {
        if self.public_key.replace(own).is_some_and(|saved| saved != own) {
            self.entries.values_mut().for_each(|entry| entry.their_timestamp.clear());
        }
    }

    /// The entries to write again, for peers that may yet be added.
    fn worth_keeping(&self, now: Duration) -> impl Iterator<Item = &Entry> {
        self.entries
            .values()
            .filter(move |entry| is_within(KEEP_UNUSED, entry.unused_since_unix_seconds, now))
    }
}

impl SavedState {
    pub fn new(name: &LinkName) -> Result<Self> {
        let folder = std::env::var_os(FOLDER_VARIABLE).filter(|it| !it.is_empty()).unwrap_or(FOLDER.into());
        let path = std::path::absolute(FilePath::new(&folder).join(format!("{name}.json")))?;
        Ok(Self { path, ..Self::default() })
    }

    /// Takes in what was read from the file. [`Self::restore`] then hands it to the peers.
    pub fn load(&mut self, mut saved: SavedPeers) {
        let wall = clock::now().wall;
        // Release 0.1.0, which did not name its key, also saved timestamps that would lock their peer out for good.
        let unchecked = saved.entries.values_mut().filter(|_| saved.public_key.is_none());
        unchecked
            .filter(|it| it.timestamps().is_theirs_far_ahead_of(wall))
            .for_each(|it| it.their_timestamp.clear());
        let now = wall.as_secs();
        saved.entries.values_mut().for_each(|entry| _ = entry.unused_since_unix_seconds.get_or_insert(now));
        let handshake = |(key, entry): (&PublicKey, &Entry)| Some((*key, entry.last_handshake_unix_seconds?));
        self.earlier_handshakes = saved.entries.iter().filter_map(handshake).collect();
        self.unused = saved;
        self.has_served_running_peers = false;
    }

    /// Appends to `changes` what was saved of the peers that they add, so that no such peer runs for a moment without
    /// its timestamp. A gateway without a key restores nothing until it has one, as the timestamps depend on that.
    /// `own_addresses` gives the addresses that the gateway can send from.
    pub fn restore(
        &mut self,
        model: &Model,
        is_up: bool,
        changes: &mut Vec<messages::Change>,
        own_addresses: impl FnOnce() -> HashSet<IpAddr>,
    ) {
        let Some(own) = model.last_public_key else { return };
        self.unused.follow_key(own);
        let added = |change: &messages::Change| match change {
            messages::Change::WireGuard(Change::AddPeer(_, key)) => Some(*key),
            _ => None,
        };
        let is_later_addition = is_up && self.has_served_running_peers;
        let keys: Vec<_> = if std::mem::replace(&mut self.has_served_running_peers, true) {
            changes.iter().filter_map(added).collect()
        } else {
            self.unused.entries.keys().copied().collect()
        };
        let (own_addresses, now) = (LazyCell::new(own_addresses), clock::now().wall);
        changes.extend(keys.iter().filter_map(|key| {
            let tunnel = *model.by_key.get(key)?;
            let entry = self.unused.entries.remove(key)?;
            let has_endpoint = model.peers[&tunnel].has_endpoint;
            let configured = model.configured_endpoint(key);
            // An endpoint that `wg set` gives a running gateway is newer than any that was saved.
            let is_set_by_hand = is_later_addition && has_endpoint && configured.is_none();
            let mut saved = entry.restore(configured, has_endpoint, &own_addresses, now);
            saved.endpoint.take_if(|_| is_set_by_hand);
            Some(Change::Restore(tunnel, saved.into()).into())
        }));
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

    pub fn finish_writing(&mut self) {
        self.writer.take().map(JoinHandle::join);
    }

    pub fn mark_outdated(&mut self) {
        self.is_outdated = true;
    }

    /// Returns a closure that writes the file, on any thread. `started` is when the caller began to gather `statuses`.
    pub fn prepare_write(
        &mut self,
        statuses: &[(TunnelId, PeerStatus)],
        model: &Model,
        started: Instant,
    ) -> impl FnOnce() -> WriteOutcome + use<> {
        let entry = |(id, status): &_| Entry::new(&model.peers.get(id)?.public_key, status, model, self);
        // Until the gateway has a key, its peers have not taken their entries and have learned nothing new.
        let running = statuses.iter().filter(|_| self.has_served_running_peers).filter_map(entry);
        let peers = running.chain(self.unused.worth_keeping(clock::now().wall).cloned()).take(MAX_PEERS);
        let public_key = self.unused.public_key.map(|key| key.to_string());
        let contents = Contents { version: VERSION, public_key, peers: peers.collect() };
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
    replace_file(path, &serde_json::to_vec(contents)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = r#"{"version":1,"peers":[{"public_key":"BwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwc=",
        "endpoint":"192.0.2.7:4000","local_address":"198.51.100.1","configured_endpoint":"a.example:51820",
        "last_handshake_unix_seconds":1000,"their_timestamp":"40000000000003f201000000",
        "our_timestamp_unix_nanoseconds":999000000000}]}"#;

    fn restored(configured: Option<&str>, has_endpoint: bool, own: &str, now: u64) -> SavedPeer {
        let entry = &parse(VERSION_1.as_bytes()).unwrap().entries[&PublicKey([7; 32])];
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
