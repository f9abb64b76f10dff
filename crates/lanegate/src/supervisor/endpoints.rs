//! Endpoints given by name. A name is looked up again while its peer does not answer, and never otherwise.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use anyhow::Result;
use lanegate_packet::Path;
use lanegate_wireguard::{PeerStatus, PublicKey};

use super::{Event, Supervisor};
use crate::config::{Config, Endpoint, Peer};
use crate::gateway::{PeerUpdate, Update};
use crate::resolve::{self, Answers, Scopes};

const CHECK_GAP: Duration = Duration::from_secs(2);
/// `up` and `reload` go on without the names that take longer.
const FIRST_PATIENCE: Duration = Duration::from_secs(10);
const LATER_PATIENCE: Duration = Duration::from_secs(60);
/// One may just be on its way.
const UNANSWERED_INITIATIONS: u32 = 2;

struct Named {
    endpoint: Endpoint,
    /// The count of unanswered initiations at the last lookup. Each further one earns another.
    looked_up_at: u32,
}

#[derive(Default)]
pub struct Names {
    peers: HashMap<PublicKey, Named>,
    /// `None` while a lookup runs, or there are no names.
    next_check: Option<Instant>,
    is_looking: bool,
}

fn is_failing(status: &PeerStatus) -> bool {
    status.endpoint.is_none() || status.unanswered_initiations >= UNANSWERED_INITIATIONS
}

fn name_of(peer: &Peer) -> Option<&Endpoint> {
    peer.endpoint.as_ref().filter(|endpoint| endpoint.literal().is_none())
}

impl Names {
    /// A path for each of `peers` that is given and whose endpoint is known by now.
    pub fn first_paths<'a>(
        &self,
        peers: impl Iterator<Item = Option<&'a Peer>> + Clone,
        scopes: &Scopes,
        warnings: &mut Vec<String>,
    ) -> Result<Vec<Option<Path>>> {
        let names: HashSet<_> =
            peers.clone().flatten().filter_map(name_of).map(|it| it.host.clone()).collect();
        let answers = resolve::look_up(names.clone(), FIRST_PATIENCE);
        for name in names.iter().filter(|name| !matches!(answers.get(*name), Some(Ok(_)))).take(20) {
            let cause = answers
                .get(name)
                .and_then(|answer| answer.as_ref().err())
                .map_or("no answer", String::as_str);
            warnings.push(format!("cannot look up {name} ({cause}); it is tried again in the background"));
        }
        let path = |endpoint: &Endpoint| {
            let looked_up = || Some(Ok(endpoint.path(*answers.get(&endpoint.host)?.as_ref().ok()?.first()?)));
            scopes.literal(endpoint).or_else(looked_up)
        };
        peers.map(|peer| peer.and_then(|peer| path(peer.endpoint.as_ref()?)).transpose()).collect()
    }

    pub fn track(&mut self, config: &Config) {
        let named = |peer: &Peer| {
            Some((peer.public_key, Named { endpoint: name_of(peer)?.clone(), looked_up_at: 0 }))
        };
        self.peers = config.peers.iter().filter_map(named).collect();
        self.schedule();
    }

    fn schedule(&mut self) {
        self.next_check = (!self.peers.is_empty() && !self.is_looking).then(|| Instant::now() + CHECK_GAP);
    }

    pub fn next_check(&self) -> Option<Instant> {
        self.next_check
    }

    fn failing(&self, supervisor: &Supervisor) -> Vec<(PublicKey, PeerStatus)> {
        let keys: Vec<_> = self.peers.keys().copied().collect();
        let statuses = supervisor.gateway.lock().statuses(&keys).unwrap_or_default();
        keys.into_iter()
            .zip(statuses)
            .filter_map(|(key, status)| Some((key, status.filter(is_failing)?)))
            .collect()
    }

    /// Starts the lookups that are due. Their answers come as an event.
    pub(super) fn look_again(&mut self, supervisor: &Supervisor) {
        if self.next_check.is_none_or(|due| Instant::now() < due) {
            return;
        }
        let mut names = HashSet::new();
        for (key, status) in self.failing(supervisor) {
            let Some(named) = self.peers.get_mut(&key) else { continue };
            let earlier = std::mem::replace(&mut named.looked_up_at, status.unanswered_initiations);
            if status.endpoint.is_none() || earlier != status.unanswered_initiations {
                names.insert(named.endpoint.host.clone());
            }
        }
        if !names.is_empty() {
            let sender = supervisor.sender.clone();
            let look_up = move || drop(sender.send(Event::Resolved(resolve::look_up(names, LATER_PATIENCE))));
            self.is_looking = std::thread::Builder::new().name("resolver".into()).spawn(look_up).is_ok();
        }
        self.schedule();
    }

    pub(super) fn on_answers(&mut self, answers: &Answers, supervisor: &Supervisor) {
        self.is_looking = false;
        self.schedule();
        let next_path = |(key, status): (PublicKey, PeerStatus)| {
            let endpoint = &self.peers.get(&key)?.endpoint;
            let addresses = answers.get(&endpoint.host)?.as_ref().ok()?;
            let paths: Vec<_> = addresses.iter().map(|&ip| endpoint.path(ip)).collect();
            // Of several addresses, each gets its turn.
            let current = status.endpoint.map(|path| path.without_source());
            let next =
                paths.iter().position(|path| Some(*path) == current).map_or(0, |at| (at + 1) % paths.len());
            let path = paths.get(next).copied().filter(|path| Some(*path) != current)?;
            tracing::info!("trying {} for {endpoint}", path.socket_address());
            Some(PeerUpdate { endpoint: Some(path), update_only: true, ..PeerUpdate::new(key) })
        };
        let peers = self.failing(supervisor).into_iter().filter_map(next_path).collect();
        if let Err(error) = supervisor.gateway.lock().update(Update { peers, ..Update::default() }) {
            tracing::error!("cannot change an endpoint: {error:#}");
        }
    }
}
