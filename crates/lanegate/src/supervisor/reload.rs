//! Makes the running state what the file says, or leaves all of it as it is.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, ensure};
use lanegate_packet::Path;
use lanegate_wireguard::PublicKey;

use super::managed::Managed;
use crate::config::{Config, Peer};
use crate::gateway::{Gateway, PeerUpdate, PrefixUpdate, Roles, Update};
use crate::host::plan;

/// With `keeps_unnamed_key`, a preshared key stays if the file has none.
pub fn describe(peer: &Peer, endpoint: Option<Path>, keeps_unnamed_key: bool) -> PeerUpdate {
    PeerUpdate {
        preshared_key: (peer.preshared_key.is_set() || !keeps_unnamed_key)
            .then(|| peer.preshared_key.clone()),
        endpoint,
        persistent_keepalive: Some(peer.persistent_keepalive),
        replace_prefixes: true,
        prefixes: peer.allowed_ips.iter().copied().map(PrefixUpdate::Add).collect(),
        ..PeerUpdate::new(peer.public_key)
    }
}

fn check_no_restart_needed(old: &Config, new: &Config) -> Result<()> {
    let differences = [
        ("[Port]", old.ports != new.ports),
        ("CPUs", old.interface.cpus != new.interface.cpus),
        ("Threads", old.interface.threads != new.interface.threads),
        ("Architecture", old.interface.architecture != new.interface.architecture),
        ("FailoverAddress", old.interface.failover_addresses != new.interface.failover_addresses),
        ("EAL", old.interface.eal != new.interface.eal),
    ];
    let changed: Vec<_> =
        differences.into_iter().filter_map(|(name, differs)| differs.then_some(name)).collect();
    ensure!(
        changed.is_empty(),
        "the change to {} needs a restart; run `lanegate restart`",
        changed.join(" and ")
    );
    Ok(())
}

/// The old configuration, with one peer as the new one has it.
fn with_one_peer(old: &Config, new: Config, key: PublicKey) -> Config {
    let mut config = old.clone();
    config.peers.retain(|peer| peer.public_key != key);
    if let Some(peer) = new.peers.into_iter().find(|peer| peer.public_key == key) {
        let taken: HashSet<_> = peer.allowed_ips.iter().collect();
        config.peers.iter_mut().for_each(|other| other.allowed_ips.retain(|prefix| !taken.contains(prefix)));
        config.peers.push(peer);
    }
    config
}

fn is_running_as(gateway: &Gateway, peer: &Peer) -> bool {
    gateway.model.peer(&peer.public_key).is_some_and(|running| {
        running.preshared_key == peer.preshared_key
            && running.persistent_keepalive == peer.persistent_keepalive
            && gateway.model.prefixes_of(running.tunnel).eq(peer.allowed_ips.iter().copied())
    })
}

impl Managed {
    pub(super) fn reload(&mut self, only: Option<PublicKey>, warnings: &mut Vec<String>) -> Result<()> {
        let (new, file_warnings) = Config::load(&self.file)?;
        // An editor or a script may be halfway through writing it.
        ensure!(only.is_some() || new != Config::default(), "{} is empty", self.file.display());
        let new = match only {
            Some(key) => with_one_peer(&self.config, new, key),
            None => {
                *warnings = file_warnings;
                new
            }
        };
        check_no_restart_needed(&self.config, &new)?;
        let update = self.difference(&new, only, warnings)?;
        let (old_metrics, new_metrics) = (self.config.interface.metrics, new.interface.metrics);
        let served = if old_metrics == new_metrics { Ok(()) } else { self.serve_metrics(new_metrics) };
        let switched = served.and_then(|()| self.switch_to(&new, update, only.is_some()));
        if switched.is_err() && old_metrics != new_metrics {
            warnings.extend(self.serve_metrics(old_metrics).err().map(|error| format!("{error:#}")));
        }
        switched?;
        if only.is_none() {
            warnings.extend(self.setup.restore_link().err().map(|error| format!("{error:#}")));
        }
        self.names.track(&new);
        self.config = new;
        warnings.extend(self.nat_obstacle());
        Ok(())
    }

    fn difference(
        &mut self,
        new: &Config,
        only: Option<PublicKey>,
        warnings: &mut Vec<String>,
    ) -> Result<Update> {
        let old: HashMap<_, _> = self.config.peers.iter().map(|peer| (peer.public_key, peer)).collect();
        let is_meant = |key: &PublicKey| only.is_none_or(|only| only == *key);
        // An endpoint that the file has not changed stays where the peer has roamed to.
        let gateway = self.supervisor.gateway.lock();
        let is_settled = |peer: &Peer| {
            gateway.model.peer(&peer.public_key).is_some()
                && old.get(&peer.public_key).is_some_and(|it| it.endpoint == peer.endpoint)
        };
        let unsettled: Vec<_> =
            new.peers.iter().map(|it| (is_meant(&it.public_key) && !is_settled(it)).then_some(it)).collect();
        drop(gateway);
        let endpoints = self.names.first_paths(unsettled.into_iter(), &self.supervisor.scopes, warnings)?;

        // A reload runs no hooks, so it must not take away a key that only a hook can give.
        let has_hooks = !new.interface.hooks.is_empty();
        let (gateway, wanted) = (
            self.supervisor.gateway.lock(),
            new.peers.iter().map(|it| it.public_key).collect::<HashSet<_>>(),
        );
        let running = gateway.model.peers().into_iter().map(|peer| peer.public_key);
        let mut peers: Vec<_> =
            running.filter(|key| is_meant(key) && !wanted.contains(key)).map(PeerUpdate::removal).collect();
        for (peer, endpoint) in new.peers.iter().zip(endpoints) {
            if is_meant(&peer.public_key) && (endpoint.is_some() || !is_running_as(&gateway, peer)) {
                let had_key = old.get(&peer.public_key).is_some_and(|old| old.preshared_key.is_set());
                peers.push(describe(peer, endpoint, has_hooks && !had_key));
            }
        }
        let (interface, is_whole) = (&new.interface, only.is_none());
        let names_key =
            interface.private_key.is_set() || self.config.interface.private_key.is_set() || !has_hooks;
        Ok(Update {
            private_key: (is_whole && names_key).then(|| interface.private_key.clone()),
            listen_port: (is_whole && interface.listen_port != 0).then_some(interface.listen_port),
            fwmark: None,
            replace_peers: false,
            roles: Some(Roles::of(new)),
            peers,
        })
    }

    fn switch_to(&mut self, new: &Config, update: Update, keeps_mark: bool) -> Result<()> {
        let (link, prefixes) = (self.supervisor.link.index()?, new.prefixes().collect::<Vec<_>>());
        let mut gateway = self.supervisor.gateway.lock();
        let old_mark = gateway.fwmark;
        let keeps_mark = keeps_mark
            || (new.interface.fwmark == 0
                && self.config.interface.fwmark == 0
                && !new.interface.hooks.is_empty());
        let given_mark =
            if keeps_mark && self.automatic_mark != Some(old_mark) { old_mark } else { new.interface.fwmark };
        let automatic_mark = match self.automatic_mark {
            _ if given_mark != 0 || !plan::needs_mark(new, &prefixes) => None,
            Some(mark) => Some(mark),
            None => Some(plan::free_table(&mut self.setup.netlink)?),
        };
        let mark = automatic_mark.unwrap_or(given_mark);

        let old_mtu = self.supervisor.link.state()?.context("the link is gone")?.mtu;
        let mtu = if new.interface.mtu.is_none() && self.config.interface.mtu.is_none() {
            old_mtu
        } else {
            let keys: Vec<_> = new
                .peers
                .iter()
                .map(|peer| peer.public_key)
                .take_while(|_| new.interface.mtu.is_none())
                .collect();
            let paths = gateway.statuses(&keys)?.into_iter().filter_map(|status| status?.endpoint);
            plan::mtu(
                new,
                &paths.map(|path| path.remote.ip()).collect(),
                old_mark,
                link,
                &mut self.setup.netlink,
            )?
        };

        let mut items = plan::items(new, &prefixes, mark, link);
        items.extend(self.setup.nat_items(new)?);
        let items = self.with_direct_answers(items);

        // The carrier must wear its mark while any rule asks for it, and IPv6 addresses need their MTU first.
        let set_mark = |gateway: &mut Gateway, mark: u32| {
            gateway.update(Update { fwmark: Some(mark), ..Update::default() })
        };
        set_mark(&mut gateway, if mark == 0 { old_mark } else { mark })?;
        let switched = self
            .setup
            .netlink
            .set_mtu(link, mtu.max(old_mtu))
            .context("cannot set the MTU")
            .and_then(|()| self.setup.change_to(items, || Ok(gateway.update(update)?)));
        let (mark, mtu) = if switched.is_ok() { (mark, mtu) } else { (old_mark, old_mtu) };
        set_mark(&mut gateway, mark)?;
        self.setup.netlink.set_mtu(link, mtu)?;
        switched?;
        self.automatic_mark = automatic_mark;
        gateway.follow_link()?;
        drop(gateway);
        self.supervisor.follow_routes()
    }
}
