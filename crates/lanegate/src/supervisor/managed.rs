//! A gateway that runs a file: `up`, and what happens while it runs.

use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::io::Errno;

use super::ending::REFUSED;
use super::endpoints::Names;
use super::launch::Launch;
use super::saved_state::SavedState;
use super::{Event, Supervisor};
use crate::config::{Config, Stage};
use crate::gateway::{Roles, Update};
use crate::host::hooks::Hooks;
use crate::host::link::Link;
use crate::host::plan::Item;
use crate::host::predecessor::{self, Process};
use crate::host::{Setup, nat, nat_ports, plan};
use crate::link_name::LinkName;
use crate::metrics;
use crate::process::Place;
use crate::uapi::{Answer, ControlSocket, Task};

pub(super) struct Managed {
    pub name: LinkName,
    pub file: PathBuf,
    pub config: Config,
    pub supervisor: Supervisor,
    pub setup: Setup,
    pub names: Names,
    /// The table and mark that we chose for a default route.
    pub automatic_mark: Option<u32>,
    pub state: SavedState,
    pub metrics: Option<metrics::Server>,
    /// Those that the host had when we last looked.
    pub failover_addresses: Option<Vec<IpAddr>>,
}

pub fn run(file: &Path, place: Place) -> Result<()> {
    let name = LinkName::of_file(file)?;
    let (config, warnings) = Config::load(file)?;
    warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    let mut gateway = Managed::start(name.clone(), std::path::absolute(file)?, config)?;
    let was_fenced = !gateway.setup.is_empty();
    match gateway.bring_up().and_then(|()| place.report_ready(&name)) {
        Ok(()) => gateway.state.allow_saving(),
        Err(error) if was_fenced => {
            gateway.stop();
            gateway.setup.undo_all_but_fences();
            return Err(anyhow!("{error:#}; {REFUSED}"));
        }
        Err(error) => {
            gateway.dismantle();
            return Err(error);
        }
    }
    tracing::info!("{name} is up");
    gateway.serve()
}

impl Managed {
    fn start(name: LinkName, file: PathBuf, config: Config) -> Result<Self> {
        predecessor::await_end(&name);
        let mut socket = ControlSocket::bind(&name)?;
        // Beside ports, the link has little to carry.
        let without_ports = config.ports.is_empty().then(|| Launch::prepare(&config)).transpose()?;
        let link = Link::create(&name, without_ports.as_ref().map_or(1, |it| it.start.plan.queues()))?;
        let (mut setup, has_crashed) = Setup::take_over(&name, file.clone(), link.index()?)?;
        if has_crashed || without_ports.is_none() {
            // No one serves the socket yet, so `wg` in a hook must not find it.
            drop(socket);
            let hooks = Hooks { link: &name, file: &file, all: &config.interface.hooks };
            if has_crashed {
                hooks.run_after_crash();
            }
            // A hook may have to prepare the devices.
            if without_ports.is_none() {
                hooks.run(Stage::PreUp, None)?;
            }
            socket = ControlSocket::bind(&name)?;
        }
        let launch = without_ports.map_or_else(|| Launch::prepare(&config), Ok)?;
        let state = SavedState::new(&name)?;
        let supervisor = Supervisor::start(&name, link, socket, launch, Some(state.clone()))?;
        let ids = [std::process::id(), supervisor.gateway.lock().packets.id()];
        setup.processes = ids.into_iter().filter_map(Process::find).collect();
        let (names, automatic_mark, metrics, failover_addresses) = Default::default();
        Ok(Self {
            name,
            file,
            config,
            supervisor,
            setup,
            names,
            automatic_mark,
            state,
            metrics,
            failover_addresses,
        })
    }

    pub(super) fn hooks(&self) -> Hooks<'_> {
        Hooks { link: &self.name, file: &self.file, all: &self.config.interface.hooks }
    }

    #[inline(never)]
    fn bring_up(&mut self) -> Result<()> {
        if self.config.ports.is_empty() {
            self.hooks().run(Stage::PreUp, None)?;
        }
        self.serve_metrics(self.config.interface.metrics)?;
        let (interface, link) = (&self.config.interface, self.supervisor.link.index()?);
        let mut warnings = Vec::new();
        let endpoints = self.names.first_paths(
            self.config.peers.iter().map(Some),
            &self.supervisor.scopes,
            &mut warnings,
        )?;
        warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        if !warnings.is_empty() && self.setup.mark().is_some() {
            tracing::warn!(
                "lookups are refused until the tunnel works; if no saved endpoint answers, run `down` and `up`"
            );
        }
        let remotes: HashSet<_> = endpoints.iter().flatten().map(|path| path.remote.ip()).collect();
        // What the file leaves out stays as a PreUp hook may have set it.
        let update = Update {
            private_key: interface.private_key.is_set().then(|| interface.private_key.clone()),
            listen_port: (interface.listen_port != 0).then_some(interface.listen_port),
            fwmark: (interface.fwmark != 0).then_some(interface.fwmark),
            replace_peers: false,
            roles: Some(Roles::of(&self.config)),
            peers: self
                .config
                .peers
                .iter()
                .zip(endpoints)
                .map(|(peer, path)| super::reload::describe(peer, path, true))
                .collect(),
        };
        let mut remembered = self.state.load();
        let mut gateway = self.supervisor.gateway.lock();
        if !interface.failover_addresses.is_empty() {
            gateway.set_failover_addresses(Vec::new())?;
        }
        gateway.update(update)?;
        remembered.recall(&mut gateway, false)?;
        self.names.track(&self.config);

        let prefixes: Vec<_> = gateway.model.all_prefixes().collect();
        if gateway.fwmark == 0 && plan::needs_mark(&self.config, &prefixes) {
            // Rules that an earlier gateway has left let only its own mark pass.
            self.automatic_mark =
                Some(self.setup.mark().map_or_else(|| plan::free_table(&mut self.setup.netlink), Ok)?);
            gateway.update(Update { fwmark: self.automatic_mark, ..Update::default() })?;
        }
        let mtu = plan::mtu(&self.config, &remotes, gateway.fwmark, link, &mut self.setup.netlink)?;
        self.setup.netlink.set_mtu(link, mtu).with_context(|| format!("cannot set the MTU to {mtu}"))?;
        let mut items = plan::items(&self.config, &prefixes, gateway.fwmark, link);
        items.extend(self.setup.nat_items(&self.config)?);
        drop(gateway);
        // Before the kernel has a route into the tunnel, by which it could forward a stranger's packets.
        self.supervisor.follow_routes()?;
        let (items, mut gateway) = (self.with_direct_answers(items), self.supervisor.gateway.lock());
        gateway.open_steering()?;
        self.setup.change_to(items, || Ok(gateway.follow_link()?))?;
        drop(gateway);
        self.supervisor.follow_routes()?;
        self.hooks().run(Stage::PostUp, None)?;
        // For peers that a hook has added.
        remembered.recall(&mut self.supervisor.gateway.lock(), false)?;
        self.nat_obstacle().inspect(|warning| tracing::warn!("{warning}"));
        self.follow_failover_addresses()
    }

    /// The old listener closes first, as the new one may need its port.
    pub(super) fn serve_metrics(&mut self, address: Option<SocketAddr>) -> Result<()> {
        self.metrics = None;
        self.metrics =
            address.map(|it| metrics::Server::start(it, self.supervisor.reporter.clone())).transpose()?;
        Ok(())
    }

    pub(super) fn with_direct_answers(&self, items: Vec<Item>) -> Vec<Item> {
        plan::with_direct_answers(items, &self.supervisor.outside_addresses())
    }

    pub(super) fn nat_obstacle(&self) -> Option<String> {
        let interface = &self.config.interface;
        match self.config.nat_port() {
            Some((_, port)) => {
                let own = [self.supervisor.gateway.lock().listen_port, interface.listen_tcp.unwrap_or(0)];
                port.kernel_link().and_then(|_| nat_ports::clash(&interface.nat, &own))
            }
            None => interface.nat.exit.as_ref().and_then(|_| nat::obstacle(&self.name)),
        }
    }

    fn serve(mut self) -> Result<()> {
        let mut followed = Vec::new();
        loop {
            let addresses = self.supervisor.outside_addresses();
            if std::mem::replace(&mut followed, addresses) != followed
                && let Err(error) = self.setup.follow_outside_addresses(&followed)
            {
                tracing::warn!("{error:#}");
            }
            if let Err(error) = self.follow_failover_addresses() {
                tracing::error!("cannot follow the FailoverAddress: {error:#}");
            }
            self.names.look_again(&self.supervisor);
            crate::secrecy::wipe_stack();
            match self.supervisor.next_event(self.names.next_check()) {
                Some(Event::Resolved(answers)) => self.names.on_answers(&answers, &self.supervisor),
                Some(Event::Hangup) => self.answer_reload(None, None),
                Some(Event::Task(Task::Reload, answer)) => self.answer_reload(None, Some(answer)),
                Some(Event::Task(Task::ReloadPeer(key, file), answer)) => {
                    self.answer_reload(Some((key, file)), Some(answer))
                }
                Some(Event::Task(Task::Down, answer)) => {
                    let mut notes = Vec::new();
                    match self.prepare_down(&mut notes) {
                        Ok(()) => return self.finish_down(Some((answer, notes))),
                        Err(error) => self.refuse_to_stop(answer, &notes, &error),
                    }
                }
                Some(Event::Task(Task::Restart(program), answer)) => {
                    let mut notes = Vec::new();
                    match self.prepare_restart(&program, &mut notes) {
                        Ok(()) => return self.finish_restart(&program, answer, notes),
                        Err(error) => self.refuse_to_stop(answer, &notes, &error),
                    }
                }
                // A signal cannot be refused.
                Some(Event::Stop) => {
                    let prepared = self.hooks().run(Stage::PreDown, None).and(self.save());
                    return prepared.and(self.finish_down(None));
                }
                // Whoever removed it, such as `wg-quick down`, runs the hooks.
                Some(Event::Removed) => {
                    self.dismantle();
                    return Ok(());
                }
                Some(Event::PacketProcessEnded) => {
                    let ending = self.supervisor.gateway.lock().packets.ending();
                    return self.fail(&ending.to_string());
                }
                Some(Event::PortGone(link)) => {
                    return self.fail(&format!("the XDP port's link {link} is gone"));
                }
                Some(Event::HostChanged) | None => {}
            }
        }
    }

    fn refuse_to_stop(&self, answer: Answer, notes: &[String], error: &anyhow::Error) {
        answer.send(notes, Err((Errno::IO, format!("{error:#}; {} stays up", self.name))));
    }

    #[inline(never)]
    fn answer_reload(
        &mut self,
        only: Option<(lanegate_wireguard::PublicKey, PathBuf)>,
        answer: Option<Answer>,
    ) {
        let mut warnings = Vec::new();
        let outcome = match only {
            None => self.reload(None, &mut warnings),
            Some((key, file)) => self.is_own_file(&file).and_then(|()| self.reload(Some(key), &mut warnings)),
        };
        let outcome = outcome.map_err(|error| format!("{error:#}\n{} runs on unchanged", self.name));
        match &outcome {
            Ok(()) => tracing::info!("reloaded {}", self.file.display()),
            Err(error) => tracing::error!("{error}"),
        }
        match answer {
            None => warnings.iter().for_each(|warning| tracing::warn!("{warning}")),
            Some(answer) => {
                let notes: Vec<_> =
                    warnings.iter().map(|warning| format!("lanegate: warning: {warning}")).collect();
                answer.send(&notes, outcome.map_err(|error| (Errno::INVAL, error)));
            }
        }
    }

    fn is_own_file(&self, file: &Path) -> Result<()> {
        ensure!(
            file.canonicalize()? == self.file.canonicalize()?,
            "{} runs another file, {}",
            self.name,
            self.file.display()
        );
        Ok(())
    }
}
