//! Reads the saved state of a pool's other nodes, which the operator copies into a folder beside our own.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use lanegate_dataplane::wireguard::{Change, Sighting};
use lanegate_engine::clock;
use lanegate_packet::Path;
use lanegate_wireguard::{ENDPOINT_LIFETIME, PublicKey};

use super::Supervisor;
use crate::wireguard::saved_state::{Client, SavedPeers};

const CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// After reading, the thread rests this many times as long as that took.
const PAUSE_FACTOR: u32 = 4;
/// The control thread makes no handshake while it takes one request, so a request has at most this many clients.
const CLIENTS_PER_REQUEST: usize = 2000;

struct Reader {
    folder: PathBuf,
    service_addresses: BTreeSet<IpAddr>,
    /// When each file was last changed, as of our last reading.
    files: HashMap<PathBuf, SystemTime>,
    /// For each client, the entry with the newest handshake. Its node is the one that the client has used last.
    newest: HashMap<PublicKey, Client>,
}

impl Reader {
    fn changed_files(&mut self) -> Vec<PathBuf> {
        let paths = std::fs::read_dir(&self.folder).into_iter().flatten().flatten().map(|entry| entry.path());
        let with_time =
            |path: PathBuf| path.metadata().and_then(|it| it.modified()).ok().map(|time| (path, time));
        let present =
            paths.filter(|path| path.extension().is_some_and(|it| it == "json")).filter_map(with_time);
        let earlier = std::mem::replace(&mut self.files, present.collect());
        self.files
            .iter()
            .filter(|(path, time)| earlier.get(*path) != Some(time))
            .map(|(it, _)| it.clone())
            .collect()
    }

    fn news(&mut self, own_key: PublicKey) -> Vec<Client> {
        let mut news = Vec::new();
        for path in self.changed_files() {
            match self.news_in(&path, own_key) {
                Ok(clients) => news.extend(clients),
                Err(error) => tracing::warn!("cannot use {}: {error:#}", path.display()),
            }
        }
        news
    }

    /// The file's entries that tell something new. It counts only if it was written under `own_key`.
    fn news_in(&mut self, path: &std::path::Path, own_key: PublicKey) -> Result<Vec<Client>> {
        let (key, mut clients) = SavedPeers::read_clients(path, &self.service_addresses)?;
        anyhow::ensure!(key == Some(own_key), "it is from a gateway with another PrivateKey");
        let now = clock::now().wall;
        self.newest.retain(|_, client| now < client.handshake.saturating_add(ENDPOINT_LIFETIME));
        clients.retain(|new| {
            self.newest.get(&new.key).is_none_or(|old| new.handshake >= old.handshake && new != old)
        });
        self.newest.extend(clients.iter().map(|client| (client.key, client.clone())));
        Ok(clients)
    }
}

impl Supervisor {
    /// Starts a thread that reads each file whenever it changes, and ends with the supervisor.
    pub(super) fn follow_other_nodes(&self) -> Result<()> {
        let service_addresses = self.config.interface.service_addresses.clone();
        if service_addresses.is_empty() {
            return Ok(());
        }
        let (folder, handle) = (self.saved_state.path.with_extension("nodes"), self.inbox.handle.clone());
        let mut reader = Reader { folder, service_addresses, files: HashMap::new(), newest: HashMap::new() };
        let follow = move || {
            while let Ok(own_key) = handle.call(|supervisor| Ok(supervisor.wireguard.last_public_key)) {
                let started = Instant::now();
                let news = own_key.map(|key| reader.news(key)).unwrap_or_default();
                for clients in news.chunks(CLIENTS_PER_REQUEST).map(<[_]>::to_vec) {
                    // This fails only if the gateway is ending.
                    let _ = handle.call(|supervisor| supervisor.learn_clients(clients));
                }
                std::thread::sleep(CHECK_INTERVAL.max(started.elapsed() * PAUSE_FACTOR));
            }
        };
        Ok(std::thread::Builder::new().name("other-nodes".into()).spawn(follow).map(drop)?)
    }

    fn learn_clients(&mut self, clients: Vec<Client>) -> Result<()> {
        let now = clock::now().wall;
        let change = |Client { key, endpoint, service_address, timestamps, handshake }| {
            let endpoint = Path { local: service_address.into(), ..Path::to(endpoint) };
            let sighting = Sighting { endpoint, timestamps, age: now.saturating_sub(handshake) };
            Some(Change::SeenByOtherNode(*self.wireguard.by_key.get(&key)?, sighting.into()).into())
        };
        let changes = clients.into_iter().filter_map(change).collect();
        self.packet_process.apply(changes, &[])
    }
}
