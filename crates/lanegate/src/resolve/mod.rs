//! Resolves endpoints as the user wrote them: DNS names, and the links that link-local addresses name.

mod query;
mod upstream;

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::sync::mpsc::RecvTimeoutError;
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use dns_lookup::{LookupError, LookupErrorKind};
use lanegate_packet::Path;

pub use self::upstream::{ResolvConf, Upstream};
use crate::config::Endpoint;
use crate::host::netlink::Netlink;

const PARALLEL_LOOKUPS: usize = 16;
/// `up` and `reload` wait this long for DNS, and then go on without the unresolved names.
const FIRST_LOOKUP_TIMEOUT: Duration = Duration::from_secs(10);
/// The system's resolver has this long before the name servers are asked outside the tunnel. That is enough for
/// `/etc/hosts`, and for a tunnel that was only idle to shake hands, in which case the name does not leave in the
/// clear.
const HEAD_START: Duration = Duration::from_secs(2);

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
        upstream: Option<Upstream>,
        warnings: &mut Vec<String>,
    ) -> Result<Vec<Option<Path>>> {
        let named = endpoints.iter().flatten().filter(|it| it.literal().is_none());
        let names: HashSet<_> = named.map(|it| it.host.clone()).collect();
        let lookups = look_up(names.clone(), upstream, FIRST_LOOKUP_TIMEOUT);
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

/// Names that have no answer within `timeout` are left out. With `upstream`, a name for which the system's resolver
/// gets no answer is looked up outside the tunnel.
pub fn look_up(names: HashSet<Box<str>>, upstream: Option<Upstream>, timeout: Duration) -> Lookups {
    let (deadline, workers) = (Instant::now() + timeout, names.len().min(PARALLEL_LOOKUPS));
    let (names, (sender, answers)) = (Arc::new(Mutex::new(names.into_iter())), mpsc::channel());
    for _ in 0..workers {
        let (names, sender, upstream) = (names.clone(), sender.clone(), upstream.clone());
        let next = move || lanegate_packet::lock(&names).next();
        std::thread::spawn(move || {
            std::iter::from_fn(next)
                .try_for_each(|name| sender.send((name.clone(), addresses(&name, upstream.as_ref()))))
        });
    }
    drop(sender);
    std::iter::from_fn(|| answers.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok())
        .collect()
}

fn addresses(name: &str, upstream: Option<&Upstream>) -> Result<Vec<IpAddr>, String> {
    let found =
        upstream.map_or_else(|| Ok(ask_system(name)?), |upstream| ask_system_then_upstream(name, upstream));
    let (mut found, mut seen) = (found.map_err(|error| format!("{error:#}"))?, HashSet::new());
    found.retain(|ip| seen.insert(*ip));
    Ok(found)
}

fn ask_system(name: &str) -> Result<Vec<IpAddr>, LookupError> {
    Ok(dns_lookup::lookup_host(name)?.map(|address| address.to_canonical()).collect())
}

/// The system's resolver may wait for half a minute on a dead tunnel, so it runs on a thread that can be left behind.
fn ask_system_then_upstream(name: &str, upstream: &Upstream) -> Result<Vec<IpAddr>> {
    let ((sender, answer), owned_name) = (mpsc::channel(), name.to_owned());
    std::thread::Builder::new().spawn(move || sender.send(ask_system(&owned_name)))?;
    loop {
        match answer.recv_timeout(HEAD_START) {
            Ok(Ok(found)) => return Ok(found),
            // "No such name" is an answer, so DNS works, and the name must not leave in the clear.
            Ok(Err(error)) if matches!(error.kind(), LookupErrorKind::NoName | LookupErrorKind::NoData) => {
                return Err(error.into());
            }
            Err(RecvTimeoutError::Timeout) => {
                if let Ok(found) = upstream.addresses(name) {
                    return Ok(found);
                }
            }
            Ok(Err(_)) | Err(RecvTimeoutError::Disconnected) => {
                return upstream.addresses(name).context("past the tunnel");
            }
        }
    }
}
