//! Peers' endpoints and handshake timestamps, kept for the next start. The file holds no secret and no counter.

use std::collections::{HashMap, HashSet};
use std::fs::{self, DirBuilder};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path as FilePath, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lanegate_engine::clock;
use lanegate_packet::{Address, Path, Via};
use lanegate_wireguard::{PeerStatus, PublicKey, SavedPeer, Timestamps};
use serde::{Deserialize, Serialize};

use crate::config::edit::write_atomically;
use crate::gateway::{Gateway, SharedGateway};
use crate::host::netlink::Netlink;
use crate::link_name::LinkName;

const VERSION: u32 = 1;
const FOLDER: &str = "/var/lib/lanegate";
const FOLDER_VARIABLE: &str = "LANEGATE_STATE_DIRECTORY";
/// A peer whose last handshake is older has no session with us, and may be anywhere by now.
const RECENT: Duration = Duration::from_secs(600);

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
    /// Ours, to which the peer sent.
    local_address: Option<IpAddr>,
    /// What the gateway's file said at the time. If it says something else now, that counts.
    #[serde(skip_serializing_if = "Option::is_none")]
    configured_endpoint: Option<String>,
    last_handshake_unix_seconds: Option<u64>,
    /// TAI64N, in hexadecimal.
    their_timestamp: String,
    our_timestamp_unix_nanoseconds: u64,
}

/// What was read, and has not been given to a peer yet.
#[derive(Default)]
pub struct Remembered(HashMap<PublicKey, Entry>);

struct Inner {
    path: PathBuf,
    /// Until the gateway is up it must not overwrite what it has yet to recall.
    may_save: bool,
    has_warned: bool,
    /// Those of earlier runs, so that two restarts in a row forget nothing.
    handshakes: HashMap<PublicKey, u64>,
}

#[derive(Clone)]
pub struct SavedState(Arc<Mutex<Inner>>);

fn parse(bytes: &[u8]) -> Result<Remembered> {
    let contents: Contents = serde_json::from_slice(bytes)?;
    ensure!(contents.version == VERSION, "it has format version {}", contents.version);
    let keyed = |entry: Entry| Ok((entry.public_key.parse().context("a public key is damaged")?, entry));
    contents.peers.into_iter().map(keyed).collect::<Result<_>>().map(Remembered)
}

fn configured_endpoint(gateway: &Gateway, key: &PublicKey) -> Option<String> {
    gateway.roles.endpoints.get(key).map(ToString::to_string)
}

impl Entry {
    fn new(
        gateway: &Gateway,
        key: &PublicKey,
        status: &PeerStatus,
        earlier_handshake: Option<u64>,
    ) -> Option<Self> {
        // A connection that the peer opened, or a link's number, means nothing in another run.
        let path =
            status.endpoint.filter(|path| path.via != Via::AcceptedTcp && !path.remote.is_link_local());
        (path.is_some() || status.timestamps != Timestamps::default()).then(|| Self {
            public_key: key.to_string(),
            endpoint: path.map(|path| path.socket_address()),
            over_tcp: path.is_some_and(|path| path.via == Via::DialedTcp),
            local_address: path
                .map(|path| path.local)
                .filter(|it| *it != Address::UNSPECIFIED)
                .map(Address::ip),
            configured_endpoint: configured_endpoint(gateway, key),
            last_handshake_unix_seconds: status
                .last_handshake
                .map(|time| time.as_secs())
                .or(earlier_handshake),
            their_timestamp: hex::encode(status.timestamps.theirs),
            our_timestamp_unix_nanoseconds: status.timestamps.ours.as_nanos().try_into().unwrap_or(0),
        })
    }

    /// `configured` is the file's endpoint. If that is a name that does not resolve, the peer has none yet.
    fn memory(
        &self,
        configured: Option<String>,
        has_endpoint: bool,
        own_addresses: &HashSet<IpAddr>,
        now: Duration,
    ) -> SavedPeer {
        let is_recent = self
            .last_handshake_unix_seconds
            .is_some_and(|it| now.as_secs().saturating_sub(it) < RECENT.as_secs());
        let is_better =
            configured == self.configured_endpoint && (is_recent || configured.is_none() || !has_endpoint);
        let path = |remote: SocketAddr| {
            let local = self
                .local_address
                .filter(|it| own_addresses.contains(it) && it.is_ipv4() == remote.is_ipv4());
            let via = if self.over_tcp { Via::DialedTcp } else { Via::Udp };
            Path { local: local.map(Address::from).unwrap_or_default(), via, ..Path::to(remote) }
        };
        let theirs = hex::decode(&self.their_timestamp).ok().and_then(|bytes| bytes.try_into().ok());
        let ours = Duration::from_nanos(self.our_timestamp_unix_nanoseconds);
        SavedPeer {
            timestamps: Timestamps { theirs: theirs.unwrap_or_default(), ours },
            endpoint: self.endpoint.filter(|_| is_better).map(path),
            needs_call: is_recent,
        }
    }
}

impl SavedState {
    pub fn new(name: &LinkName) -> Result<Self> {
        let folder = std::env::var_os(FOLDER_VARIABLE).filter(|it| !it.is_empty()).unwrap_or(FOLDER.into());
        let path = std::path::absolute(FilePath::new(&folder).join(format!("{name}.json")))?;
        Ok(Self(Arc::new(Mutex::new(Inner {
            path,
            may_save: false,
            has_warned: false,
            handshakes: HashMap::new(),
        }))))
    }

    /// Taken before the gateway's lock.
    fn lock(&self) -> MutexGuard<'_, Inner> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A gateway can do without, so a file that cannot be used is only put aside.
    pub fn load(&self) -> Remembered {
        let mut inner = self.lock();
        let remembered = match fs::read(&inner.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Remembered::default()),
            bytes => bytes.map_err(Into::into).and_then(|bytes| parse(&bytes)),
        };
        let remembered = remembered.unwrap_or_else(|error| {
            // In a takeover it may be a copy that is still being written.
            let aside = inner.path.with_extension("json.unread");
            let is_moved = !inner.may_save && fs::rename(&inner.path, &aside).is_ok();
            let fate = if is_moved { format!("; it is now {}", aside.display()) } else { String::new() };
            tracing::warn!("cannot use {}: {error:#}{fate}", inner.path.display());
            Remembered::default()
        });
        let handshakes =
            remembered.0.iter().filter_map(|(key, it)| Some((*key, it.last_handshake_unix_seconds?)));
        inner.handshakes = handshakes.collect();
        remembered
    }

    pub fn allow_saving(&self) {
        self.lock().may_save = true;
    }

    /// A standby saves nothing, so that its file can be a copy of the active gateway's. Returns how many
    /// peers it has saved.
    pub fn save(&self, gateway: &SharedGateway) -> usize {
        let mut inner = self.lock();
        let mut gateway = gateway.lock();
        if !inner.may_save || gateway.is_standby {
            return 0;
        }
        let keys: Vec<_> = gateway.model.peers().iter().map(|peer| peer.public_key).collect();
        // Without a packet process, the last file stands.
        let Ok(statuses) = gateway.statuses(&keys) else { return 0 };
        let entry = |(key, status)| Entry::new(&gateway, key, status, inner.handshakes.get(key).copied());
        let contents = Contents {
            version: VERSION,
            peers: keys.iter().zip(statuses.iter().flatten()).filter_map(entry).collect(),
        };
        drop(gateway);
        let written = write(&inner.path, &contents);
        if let (Err(error), false) = (&written, std::mem::replace(&mut inner.has_warned, written.is_err())) {
            tracing::warn!("{error:#}; after a restart, peers without an Endpoint must call first");
        }
        contents.peers.len()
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

impl Remembered {
    /// Hands over what concerns the peers that the gateway has by now. With `calls_all`, it then calls each one
    /// whose endpoint it knows, however long ago they met.
    pub fn recall(&mut self, gateway: &mut Gateway, calls_all: bool) -> Result<()> {
        let peers =
            gateway.model.peers().into_iter().filter(|it| calls_all || self.0.contains_key(&it.public_key));
        let (keys, tunnels): (Vec<_>, Vec<_>) = peers.map(|peer| (peer.public_key, peer.tunnel)).unzip();
        if keys.is_empty() {
            return Ok(());
        }
        // Without sockets, an answer to one of the host's addresses would never reach us.
        let on_host = if gateway.has_sockets() { Netlink::open()?.usable_addresses()? } else { Vec::new() };
        let own_addresses = on_host.into_iter().chain(gateway.port_addresses()).collect();
        let now = clock::now().wall;
        let statuses = gateway.statuses(&keys)?;
        let memory = |(key, status): (&PublicKey, PeerStatus)| {
            let entry = self.0.remove(key).unwrap_or_default();
            let memory = entry.memory(
                configured_endpoint(gateway, key),
                status.endpoint.is_some(),
                &own_addresses,
                now,
            );
            SavedPeer { needs_call: memory.needs_call || calls_all, ..memory }
        };
        let memories =
            tunnels.into_iter().zip(keys.iter().zip(statuses.into_iter().flatten()).map(memory)).collect();
        gateway.recall(memories)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = r#"{"version":1,"peers":[{"public_key":"BwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwc=",
        "endpoint":"192.0.2.7:4000","local_address":"198.51.100.1","configured_endpoint":"a.example:51820",
        "last_handshake_unix_seconds":1000,"their_timestamp":"40000000000003f201000000",
        "our_timestamp_unix_nanoseconds":999000000000}]}"#;

    fn recalled(configured: Option<&str>, has_endpoint: bool, own: &str, now: u64) -> SavedPeer {
        let entry = &parse(VERSION_1.as_bytes()).unwrap().0[&PublicKey([7; 32])];
        entry.memory(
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
        let expected =
            SavedPeer { timestamps, endpoint: Some(Path { local, ..Path::to(remote) }), needs_call: true };
        assert_eq!(recalled(Some("a.example:51820"), true, "198.51.100.1", 1100), expected);
        assert!(parse(VERSION_1.replace(":1,", ":2,").as_bytes()).is_err());
    }

    #[test]
    fn the_files_endpoint_wins_if_it_has_changed_or_the_saved_one_is_old() {
        let endpoint =
            |configured, resolves, now| recalled(configured, resolves, "198.51.100.9", now).endpoint;
        let saved = Some(Path::to("192.0.2.7:4000".parse().unwrap()));
        assert_eq!(endpoint(Some("a.example:51820"), true, 1100), saved);
        assert_eq!(endpoint(Some("b.example:51820"), true, 1100), None);
        assert_eq!(endpoint(None, false, 1100), None);
        assert_eq!(endpoint(Some("a.example:51820"), true, 9000), None);
        assert_eq!(endpoint(Some("a.example:51820"), false, 9000), saved);
        assert!(!recalled(None, false, "198.51.100.9", 9000).needs_call);
    }
}
