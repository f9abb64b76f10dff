//! Resolves endpoints as the user wrote them: DNS names, and the links that link-local addresses name.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, ToSocketAddrs};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use lanegate_packet::Path;

use crate::config::Endpoint;
use crate::host::netlink::Netlink;

const PARALLEL_LOOKUPS: usize = 16;
/// `up` and `reload` wait this long for DNS, and then go on without the unresolved names.
const FIRST_LOOKUP_TIMEOUT: Duration = Duration::from_secs(10);

/// The links that a link-local address may name: the bypass ports, and the host's links too unless DPDK carries
/// all of the underlay.
#[derive(Clone, Default)]
pub struct Scopes {
    ports: Vec<(String, u32)>,
    excludes_host: bool,
}

impl Scopes {
    /// `kernel_links` has, for each port, the index of its link if it is an XDP port.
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

    /// A path for each endpoint, except for those whose name does not resolve in time. Those get a warning.
    pub fn paths(
        &self,
        endpoints: &[Option<&Endpoint>],
        warnings: &mut Vec<String>,
    ) -> Result<Vec<Option<Path>>> {
        let named = endpoints.iter().flatten().filter(|it| it.literal().is_none());
        let names: HashSet<_> = named.map(|it| it.host.clone()).collect();
        let lookups = look_up(names.clone(), FIRST_LOOKUP_TIMEOUT);
        for name in names.iter().filter(|name| !matches!(lookups.get(*name), Some(Ok(_)))).take(20) {
            let cause =
                lookups.get(name).and_then(|it| it.as_ref().err()).map_or("no answer", String::as_str);
            warnings.push(format!("cannot look up {name} ({cause}); it is tried again in the background"));
        }
        let path = |endpoint: &Endpoint| {
            let looked_up = || Some(Ok(endpoint.path(*lookups.get(&endpoint.host)?.as_ref().ok()?.first()?)));
            self.literal(endpoint).or_else(looked_up)
        };
        endpoints.iter().map(|endpoint| endpoint.and_then(path).transpose()).collect()
    }
}

/// Each name's addresses in the resolver's order, or why it has none.
pub type Lookups = HashMap<Box<str>, Result<Vec<IpAddr>, String>>;

/// Names that have no answer within `timeout` are left out.
pub fn look_up(names: HashSet<Box<str>>, timeout: Duration) -> Lookups {
    let (deadline, workers) = (Instant::now() + timeout, names.len().min(PARALLEL_LOOKUPS));
    let (names, (sender, answers)) = (Arc::new(Mutex::new(names.into_iter())), mpsc::channel());
    for _ in 0..workers {
        let (names, sender) = (names.clone(), sender.clone());
        let next = move || lanegate_packet::lock(&names).next();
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
