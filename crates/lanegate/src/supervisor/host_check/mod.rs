//! `check --host`: all that would keep a file from working on this host, and what would be slow. It changes nothing.

mod advice;
mod ports;

use std::collections::HashSet;
use std::path::Path;

use anyhow::Result;
use rustix::fs::Access;
use rustix::thread::{CapabilitySet, capabilities};

use super::underlay::Underlay;
use crate::config::{Config, Stage, Table};
use crate::host::netlink::{Netlink, V6_DEFAULT_METRIC};
use crate::host::plan::{self, Item};
use crate::host::{dns, link, nat_ports, ruleset, tool};
use crate::link_name::LinkName;

/// Each entry is a sentence with its cure. Indented commands may follow it.
#[derive(Default)]
pub struct HostReport {
    pub obstacles: Vec<String>,
    pub advice: Vec<String>,
    /// What the check has had to leave out.
    pub unchecked: Vec<String>,
}

struct Check<'a> {
    name: &'a LinkName,
    config: &'a Config,
    /// A running gateway holds its name, its sockets and its devices, and gives them up in a restart.
    is_running: bool,
    netlink: Netlink,
    report: HostReport,
}

pub fn check_host(name: &LinkName, config: &Config) -> Result<HostReport> {
    // A user who may not reach the control socket gets an obstacle for that below.
    let is_running = matches!(name.connect(), Ok(Some(_)));
    let mut check =
        Check { name, config, is_running, netlink: Netlink::open()?, report: HostReport::default() };
    check.privileges()?;
    if is_running {
        let note = format!(
            "{name} is running, so its name, listening ports, XDP links and huge pages count as free"
        );
        check.report.unchecked.push(note);
    } else {
        check.name_and_listening_ports()?;
    }
    if config.interface.hooks.iter().any(|hook| hook.stage == Stage::PreUp) {
        check
            .report
            .unchecked
            .push("the PreUp hooks have not run, and may remove some of the obstacles".into());
    }
    check.programs();
    check.routes()?;
    check.nat()?;
    let layout = check.ports()?;
    check.advise(&layout)?;
    Ok(check.report)
}

impl Check<'_> {
    /// Notes an error as an obstacle.
    fn note_obstacle<T>(&mut self, outcome: Result<T, impl Into<anyhow::Error>>) -> Option<T> {
        outcome.map_err(|error| self.report.obstacles.push(format!("{:#}", error.into()))).ok()
    }

    fn privileges(&mut self) -> Result<()> {
        let obstacles = &mut self.report.obstacles;
        if !capabilities(None)?.effective.contains(CapabilitySet::NET_ADMIN) {
            obstacles.push(
                "this user may not change the network; run as root, and in a container with NET_ADMIN".into(),
            );
        }
        obstacles.extend(link::device_obstacle());
        let socket = self.name.socket_path();
        let folder = socket.ancestors().skip(1).find(|it| it.exists()).unwrap_or(Path::new("/"));
        if let Err(error) = rustix::fs::access(folder, Access::WRITE_OK) {
            let folder = folder.display();
            obstacles.push(format!(
                "cannot make the control socket in {folder}: {error}; run as root, with it writable"
            ));
        }
        Ok(())
    }

    fn name_and_listening_ports(&mut self) -> Result<()> {
        let (name, interface) = (self.name, &self.config.interface);
        if self.netlink.link(name.as_str())?.is_some() {
            self.report.obstacles.push(link::name_taken(name));
        }
        let uses_kernel =
            self.config.ports.is_empty() || self.config.ports.iter().any(|it| it.router().is_none());
        let underlay = Underlay::new(uses_kernel.into());
        self.note_obstacle(underlay.bind_udp(Some(interface.listen_port), 0, true));
        self.note_obstacle(underlay.bind_tcp(interface.listen_tcp));
        interface.metrics.inspect(|address| drop(self.note_obstacle(crate::metrics::listen(*address))));
        Ok(())
    }

    fn programs(&mut self) {
        let interface = &self.config.interface;
        if !interface.dns_servers.is_empty() {
            self.note_obstacle(dns::find_resolvconf());
        }
        if interface.nat.egress.is_some() && self.config.ports.is_empty() {
            self.note_obstacle(tool::find_nft());
        }
    }

    /// The kernel refuses a route that differs from one of its own only in the link.
    fn routes(&mut self) -> Result<()> {
        if matches!(self.config.interface.table, Table::Unknown(_)) {
            return Ok(());
        }
        let prefixes: Vec<_> = self.config.prefixes().collect();
        let route =
            |item| if let Item::Route { prefix, table } = item { Some((prefix, table)) } else { None };
        let planned: HashSet<_> =
            plan::items(self.config, &prefixes, 0, 0)?.into_iter().filter_map(route).collect();
        let own_link = self.netlink.link(self.name.as_str())?.map(|it| it.index);
        let obstacles = &mut self.report.obstacles;
        Ok(self.netlink.routes(|route| {
            let our_metric = if route.prefix.addr().is_ipv4() { 0 } else { V6_DEFAULT_METRIC };
            let is_ours = own_link.is_some() && route.link == own_link;
            if route.metric == our_metric && !is_ours && planned.contains(&(route.prefix, route.table)) {
                obstacles.push(plan::route_taken(route.prefix));
            }
        })?)
    }

    fn nat(&mut self) -> Result<()> {
        let (interface, Some(egress)) = (&self.config.interface, &self.config.interface.nat.egress) else {
            return Ok(());
        };
        match self.config.nat_port() {
            Some((_, port)) if port.kernel_link().is_some() => {
                self.note_obstacle(nat_ports::to_reserve(&interface.nat, |_| false));
                let own: Vec<_> = interface.listen_tcp.into_iter().chain([interface.listen_port]).collect();
                self.report.advice.extend(nat_ports::clash(&interface.nat, &own));
            }
            Some(_) => {}
            None => {
                if self.netlink.link(egress)?.is_none() {
                    let obstacle =
                        format!("the NAT's link {egress} does not exist; create it, or correct the NAT line");
                    self.report.obstacles.push(obstacle);
                }
                self.report.advice.extend(ruleset::forward_policy_warning(self.name, &ruleset::list_all()));
            }
        }
        Ok(())
    }
}
