//! From an endpoint as the user wrote it to paths.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, ToSocketAddrs};
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use lanegate_packet::Path;

use crate::config::Endpoint;
use crate::host::netlink::Netlink;

const PARALLEL_LOOKUPS: usize = 16;

/// The links that a link-local address may name: the bypass ports, and the host's if the kernel has a part in
/// the carrier.
#[derive(Clone, Default)]
pub struct Scopes {
    pub ports: Vec<(String, u32)>,
    excludes_host: bool,
}

impl Scopes {
    /// `kernel_links` has the kernel's index for each port that it shares.
    pub fn new(names: Vec<String>, kernel_links: Vec<Option<u32>>) -> Self {
        let excludes_host = !names.is_empty() && kernel_links.iter().all(Option::is_none);
        Self {
            ports: names.into_iter().zip(lanegate_router::link_numbers(&kernel_links)).collect(),
            excludes_host,
        }
    }

    fn index(&self, link: &str) -> Result<u32> {
        match (link.parse(), self.ports.iter().find(|(name, _)| name == link)) {
            (Ok(index), _) | (_, Some(&(_, index))) => Ok(index),
            _ if self.excludes_host => bail!("there is no such port"),
            _ => Ok(Netlink::open()?.link(link)?.context("there is no such link")?.index),
        }
    }

    /// `None` if the endpoint's host is a name.
    pub fn literal(&self, endpoint: &Endpoint) -> Option<Result<Path>> {
        let (ip, link) = endpoint.literal()?;
        let link = link
            .map_or(Ok(0), |link| self.index(link))
            .with_context(|| format!("cannot use the endpoint {endpoint}"));
        Some(link.map(|link| Path { link, ..endpoint.path(ip) }))
    }
}

/// Each name's addresses in the resolver's order, or why it has none.
pub type Answers = HashMap<Box<str>, Result<Vec<IpAddr>, String>>;

/// Names that have no answer within `patience` are left out.
pub fn look_up(names: HashSet<Box<str>>, patience: Duration) -> Answers {
    let (deadline, workers) = (Instant::now() + patience, names.len().min(PARALLEL_LOOKUPS));
    let (names, (sender, answers)) = (Arc::new(Mutex::new(names.into_iter())), mpsc::channel());
    for _ in 0..workers {
        let (names, sender) = (names.clone(), sender.clone());
        let next = move || names.lock().unwrap_or_else(PoisonError::into_inner).next();
        std::thread::spawn(move || {
            std::iter::from_fn(next).try_for_each(|name| sender.send((name.clone(), addresses(&name))))
        });
    }
    drop(sender);
    std::iter::from_fn(|| answers.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok())
        .collect()
}

fn addresses(name: &str) -> Result<Vec<IpAddr>, String> {
    let found = (name, 0).to_socket_addrs().map_err(|error| error.to_string())?;
    let mut seen = HashSet::new();
    Ok(found.map(|address| address.ip().to_canonical()).filter(|ip| seen.insert(*ip)).collect())
}
