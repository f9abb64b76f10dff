//! Endpoints given by DNS name. A name is looked up again while its peer does not answer, and never otherwise.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use anyhow::Result;
use ipnet::IpNet;
use lanegate_packet::tunnel::TunnelId;
use lanegate_wireguard::PeerStatus;

use super::Supervisor;
use super::events::Event;
use super::reconcile::Desired;
use crate::config::Config;
use crate::host::firewall::DefaultRouteRules;
use crate::host::plan::Item;
use crate::resolve::{self, Lookups, ResolvConf, Upstream};
use crate::wireguard::model::Update;

const CHECK_INTERVAL: Duration = Duration::from_secs(2);
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(60);
/// A peer is silent after this many unanswered handshake initiations. The first one's answer may be on its way.
const SILENT_AFTER: u32 = 2;

#[derive(Default)]
pub struct EndpointNames {
    /// When to look for silent peers next. `None` while a lookup runs, or if no endpoint is a DNS name.
    pub next_check: Option<Instant>,
    has_names: bool,
    is_looking_up: bool,
    /// Each tunnel's count of unanswered initiations at its last lookup. The next lookup waits for that to change.
    unanswered: HashMap<TunnelId, u32>,
    /// The host's resolv.conf as it was at the first lookup of `up`, which comes before `DNS` and PostUp change it.
    pub original_resolv_conf: Option<ResolvConf>,
}

fn has_names(config: &Config) -> bool {
    config.peers.iter().filter_map(|it| it.endpoint.as_ref()).any(|it| it.literal().is_none())
}

impl EndpointNames {
    pub fn reset(&mut self, config: &Config) {
        self.has_names = has_names(config);
        self.unanswered.clear();
        self.schedule();
    }

    fn schedule(&mut self) {
        self.next_check = (self.has_names && !self.is_looking_up).then(|| Instant::now() + CHECK_INTERVAL);
    }
}

impl Supervisor {
    /// The tunnels that the host's DNS queries may enter: by a default route, or to reach the servers of `DNS`.
    fn tunnels_with_dns(&self) -> Vec<TunnelId> {
        // Our queries can avoid a default route into the tunnel only by a fwmark. Without a fwmark, the host's own
        // traffic does not use that route.
        let defaults = [IpNet::V4(Default::default()), IpNet::V6(Default::default())];
        let by_default =
            defaults.iter().filter(|_| self.underlay.mark != 0).filter_map(|it| self.tunnels.owner(it));
        let by_server = self
            .config
            .interface
            .dns_servers
            .iter()
            .filter_map(|server| self.tunnels.tunnel_for(server.address));
        by_default.chain(by_server).collect()
    }

    /// How to look names up outside the tunnel. `None` while the tunnel works, or is not in the way of DNS, so that no
    /// name leaves in the clear without need.
    pub(super) fn upstream(&mut self) -> Option<Upstream> {
        let original =
            self.endpoint_names.original_resolv_conf.get_or_insert_with(ResolvConf::of_host).clone();
        let statuses = self.packet_process.statuses(self.tunnels_with_dns()).ok()?;
        // After a crash and in a restart, the earlier gateway's rules refuse DNS before there is any tunnel.
        let is_refused = statuses.is_empty() && self.setup.mark().is_some();
        let is_down = is_refused || statuses.iter().any(|(_, status)| !status.is_connected);
        let mark = self.setup.mark().unwrap_or(self.underlay.mark);
        is_down.then(|| Upstream::new(mark, original, &self.config.interface))
    }

    /// Call this before the first lookup of `up`. Under the routing rules that an earlier gateway has left, IPv4's
    /// reverse-path filter drops a name server's answers, unless our firewall rules give them the mark of the query.
    pub(super) fn admit_dns_answers(&mut self) -> Result<()> {
        let Some(mark) = self.setup.mark().filter(|_| has_names(&self.config)) else { return Ok(()) };
        let rules = Item::Firewall(Box::new(DefaultRouteRules { is_v4: true, addresses: Vec::new(), mark }));
        let host_items = Some(self.setup.items.iter().cloned().chain([rules]).collect());
        self.reconcile(Desired { host_items, ..Desired::default() })
    }

    fn silent_named_tunnels(&mut self) -> Vec<(TunnelId, PeerStatus)> {
        let named = self.tunnels.with_endpoint_name.iter().copied().collect();
        let mut statuses = self.packet_process.statuses(named).unwrap_or_default();
        statuses.retain(|(_, it)| it.endpoint.is_none() || it.unanswered_initiations >= SILENT_AFTER);
        statuses
    }

    /// Starts DNS lookups for silent peers, if a check is due. The results come back as an [`Event::Resolved`].
    pub(super) fn start_due_lookups(&mut self) {
        if self.endpoint_names.next_check.is_none_or(|due| Instant::now() < due) {
            return;
        }
        let mut names = HashSet::new();
        for (tunnel, status) in self.silent_named_tunnels() {
            let earlier = self.endpoint_names.unanswered.insert(tunnel, status.unanswered_initiations);
            if status.endpoint.is_none() || earlier != Some(status.unanswered_initiations) {
                names.extend(self.tunnels.settings(tunnel).endpoint.as_ref().map(|it| it.host.clone()));
            }
        }
        if !names.is_empty() {
            let (handle, upstream) = (self.inbox.handle.clone(), self.upstream());
            let look_up =
                move || handle.send(Event::Resolved(resolve::look_up(names, upstream, LOOKUP_TIMEOUT)));
            self.endpoint_names.is_looking_up =
                std::thread::Builder::new().name("resolver".into()).spawn(look_up).is_ok();
        }
        self.endpoint_names.schedule();
    }

    /// Moves each peer that is still silent to the next address of its name, so that every address gets its turn.
    pub(super) fn try_new_addresses(&mut self, lookups: &Lookups) {
        self.endpoint_names.is_looking_up = false;
        self.endpoint_names.schedule();
        let peers = self.silent_named_tunnels().into_iter().filter_map(|(tunnel, status)| {
            let endpoint = self.tunnels.settings(tunnel).endpoint.as_ref()?;
            let addresses = lookups.get(&endpoint.host)?.as_ref().ok()?;
            let paths: Vec<_> = addresses.iter().map(|&ip| endpoint.path(ip)).collect();
            let current = status.endpoint.map(|path| path.without_source());
            let next =
                paths.iter().position(|path| Some(*path) == current).map_or(0, |at| (at + 1) % paths.len());
            let path = paths.get(next).copied().filter(|path| Some(*path) != current)?;
            tracing::info!("trying {} for {endpoint}", path.socket_address());
            self.wireguard.endpoint_update(tunnel, path)
        });
        let wireguard = Update { peers: peers.collect(), ..Update::default() };
        if let Err(error) = self.reconcile(Desired { wireguard, ..Desired::default() }) {
            tracing::error!("cannot change an endpoint: {error:#}");
        }
    }
}
