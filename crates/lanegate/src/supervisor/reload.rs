//! Reloading: builds the desired state from the configuration file, and passes it to `reconcile`.

use std::collections::HashSet;
use std::net::IpAddr;
use std::path::Path;
use std::rc::Rc;

use anyhow::{Context, Result, anyhow, ensure};
use ipnet::IpNet;
use rustix::io::Errno;

use super::Supervisor;
use super::reconcile::{Desired, Incomplete};
use super::routing::Settings;
use crate::audit::{Actor, Via};
use crate::config::{Config, Interface};
use crate::control::Responder;
use crate::host::nat_ports;
use crate::host::plan::{self, Item};
use crate::wireguard::file::{FileChange, Load};
use crate::wireguard::model::Update;

impl Supervisor {
    /// `edited` is the file that `lanegate peer` has changed, which must be ours. A SIGHUP has no `client`.
    #[inline(never)]
    pub(super) fn answer_reload(&mut self, load: Load, edited: Option<&Path>, client: Option<Responder>) {
        let mut warnings = Vec::new();
        let (via, user) = (
            if edited.is_some() { Via::Peer } else { Via::Reload },
            client.as_ref().and_then(|it| it.user.clone()),
        );
        let outcome = self.reload(load, edited, Actor { via, user }, &mut warnings);
        let is_incomplete = outcome.as_ref().is_err_and(|error| error.is::<Incomplete>());
        let errno = if is_incomplete && edited.is_some() { Errno::IO } else { Errno::INVAL };
        let outcome = outcome.map_err(|error| {
            let state = if is_incomplete { "with the new file" } else { "unchanged" };
            anyhow!("{error:#}\n{} runs on {state}", self.name)
        });
        match &outcome {
            Ok(()) => tracing::info!("reloaded {}", self.file.display()),
            Err(error) => tracing::error!("{error}"),
        }
        let Some(mut client) = client else {
            return warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        };
        client.notes.extend(warnings.iter().map(|warning| format!("lanegate: warning: {warning}")));
        // A client that does not read must not hold up `wg`.
        let _ = self.wait_for(|| client.report(errno, outcome));
    }

    pub(super) fn check_is_our_file(&self, edited: &Path) -> Result<()> {
        let is_ours = edited.canonicalize()? == self.file.canonicalize()?;
        ensure!(is_ours, "{} runs another file, {}", self.name, self.file.display());
        Ok(())
    }

    fn reload(
        &mut self,
        load: Load,
        edited: Option<&Path>,
        by: Actor,
        warnings: &mut Vec<String>,
    ) -> Result<()> {
        let (file, old) = (self.file.clone(), self.config.clone());
        edited.map_or(Ok(()), |edited| self.check_is_our_file(edited))?;
        let (new, file_warnings) = self.wait_for(|| Config::load(&file))?;
        if load == Load::Reload {
            // An editor or a script may be halfway through writing the file.
            ensure!(new != Config::default(), "{} is empty", file.display());
            *warnings = file_warnings;
        }
        let new = load.select(&old, new);
        let changed = old.changes_needing_restart(&new).join(" and ");
        ensure!(changed.is_empty(), "the change to {changed} needs a restart; run `lanegate restart`");

        let audit_file = self.open_audit_file(&new)?;
        let dropped = (load == Load::Reload).then(|| self.dropped_peers_warning(&new)).flatten();
        let wireguard = self.file_update(FileChange::new(&old, &new, load), warnings)?;
        let prefixes: Vec<_> = new.prefixes().collect();
        let (mark, automatic_mark) = self.mark_for(&new, &prefixes, load)?;
        let nat_addresses = self.setup.nat_addresses_to_add(&new)?;
        let desired = Desired {
            wireguard: Update { fwmark: Some(mark), ..wireguard },
            ipsec: (load == Load::Reload).then(|| new.ipsec.clone()),
            settings: Some(Settings::of(&new)),
            mtu: self.mtu_for(&new)?,
            host_items: Some(self.host_items(&new, &prefixes, mark, &nat_addresses)?),
            by: Some(by.clone()),
            ..Desired::default()
        };
        let outcome = match self.reconcile(desired) {
            Err(error) if !error.is::<Incomplete>() => return Err(error),
            outcome => outcome,
        };
        (self.automatic_mark, self.nat_addresses_to_add) = (automatic_mark, nat_addresses);
        self.setup.hook_changes.mtu.take_if(|_| new.interface.mtu != old.interface.mtu);
        self.endpoint_names.reset(&new);
        self.config = Rc::new(new);
        warnings.extend(dropped);
        let audited = self.follow_audit_settings(audit_file, Some(&by));
        outcome.and(self.sync_kernel_routes().and(audited).context(Incomplete))?;
        if load == Load::Reload {
            warnings.extend(self.repair_now().unwrap_or_else(|error| vec![format!("{error:#}")]));
        }
        warnings.extend(self.nat_warning());
        warnings.extend(self.loop_warnings().context(Incomplete)?);
        Ok(())
    }

    /// Names the running peers that neither the loaded file nor `new` has. They have come from `wg`, or from a hook.
    pub(super) fn dropped_peers_warning(&self, new: &Config) -> Option<String> {
        let in_files: HashSet<_> =
            self.config.peers.iter().chain(&new.peers).map(|peer| peer.public_key).collect();
        let mut dropped = self.wireguard.public_keys().filter(|key| !in_files.contains(key));
        let (first, others) = (dropped.next()?, dropped.count());
        let others = if others > 0 { format!(" and {others} more") } else { String::new() };
        Some(format!(
            "the file lacks the peer {first}{others}, which came from `wg`; \
             such peers are removed, unless a hook adds them again"
        ))
    }

    /// The update that makes the keys and peers those of the new file. Looking up names may take seconds.
    pub(super) fn file_update(&mut self, change: FileChange, warnings: &mut Vec<String>) -> Result<Update> {
        let (endpoints, scopes) = (change.endpoints_to_set(&self.wireguard), self.routing.scopes());
        let upstream = self.upstream();
        let paths = self.wait_for(|| scopes.paths(&endpoints, upstream, warnings))?;
        Ok(change.update(&self.wireguard, &self.tunnels, paths))
    }

    pub(super) fn host_items(
        &mut self,
        config: &Config,
        prefixes: &[IpNet],
        mark: u32,
        nat_addresses: &[IpAddr],
    ) -> Result<Vec<Item>> {
        let mut items = plan::items(config, prefixes, mark, self.setup.link)?;
        items.extend(self.setup.service_items(config)?);
        items.extend(self.setup.nat_items(config, nat_addresses)?);
        Ok(plan::with_reply_rules(items, &self.routing.outside_addresses()))
    }

    /// Returns the underlay's fwmark, and the new value of `automatic_mark`.
    fn mark_for(&mut self, new: &Config, prefixes: &[IpNet], load: Load) -> Result<(u32, Option<u32>)> {
        let (running, interface) = (self.underlay.mark, &new.interface);
        // A mark that neither the old file nor the new one names may come from a hook.
        let may_be_from_hook =
            interface.fwmark == 0 && self.config.interface.fwmark == 0 && !interface.hooks.is_empty();
        let keeps_running =
            (load != Load::Reload || may_be_from_hook) && self.automatic_mark != Some(running);
        let given = if keeps_running { running } else { interface.fwmark };
        if given != 0 || !plan::needs_mark(new, prefixes) {
            return Ok((given, None));
        }
        let chosen = self.automatic_mark.map_or_else(|| self.setup.free_table(), Ok)?;
        Ok((chosen, Some(chosen)))
    }

    /// The link's new MTU. With `None` it keeps its own, as neither file names one and the default is the same.
    fn mtu_for(&mut self, new: &Config) -> Result<Option<u32>> {
        if self.setup.hook_changes.mtu.is_some() && new.interface.mtu == self.config.interface.mtu {
            return Ok(self.setup.hook_changes.mtu);
        }
        let has_same_default = new.ipsec.is_empty() == self.config.ipsec.is_empty();
        if new.interface.mtu.is_some() || (self.config.interface.mtu.is_none() && has_same_default) {
            return Ok(new.interface.mtu.map(Into::into));
        }
        let statuses = self.packet_process.statuses(self.wireguard.tunnels_in(new))?;
        let endpoints =
            statuses.iter().filter_map(|(_, status)| Some(status.endpoint?.remote.ip())).collect();
        self.setup.mtu_for(new, &endpoints, self.underlay.mark).map(Some)
    }

    /// A warning if a NAT on a mirrored port takes a port that the host uses.
    pub(super) fn nat_warning(&self) -> Option<String> {
        let Interface { nat, listen_tcp, .. } = &self.config.interface;
        self.config.has_mirrored_nat().then_some(())?;
        nat_ports::clash(nat, &[self.underlay.port, listen_tcp.unwrap_or(0)])
    }
}
