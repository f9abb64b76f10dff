//! `check --host`: all that would keep a file from working on this host, and what would be slow. It changes nothing.

mod advice;
mod held;
mod ports;

use std::collections::HashSet;
use std::path::Path;

use anyhow::Result;
use lanegate_packet::ip::V6_MIN_MTU;
use rustix::fs::Access;
use rustix::thread::{CapabilitySet, capabilities};

pub use self::held::Held;
use super::ipsec;
use super::underlay::Underlay;
use crate::config::{Config, Stage, Table};
use crate::host::netlink::{Netlink, V6_DEFAULT_METRIC};
use crate::host::plan::{self, Item};
use crate::host::{dns, link, nat_ports, ruleset, tool};
use crate::link_name::LinkName;

const IPV6_OFF: &str = "/proc/sys/net/ipv6/conf/default/disable_ipv6";

/// Each entry is a sentence with its cure. Indented commands may follow it.
#[derive(Default)]
pub struct HostReport {
    /// What makes `up` fail.
    pub obstacles: Vec<String>,
    /// What lets the gateway start, and makes it unhealthy.
    pub faults: Vec<String>,
    pub advice: Vec<String>,
    /// What the check has had to leave out.
    pub unchecked: Vec<String>,
}

struct Check<'a> {
    name: &'a LinkName,
    config: &'a Config,
    is_running: bool,
    /// `None` if a gateway runs and has not told what it holds. Whatever is taken may then be its own.
    held: Option<Held>,
    netlink: Netlink,
    report: HostReport,
}

/// `held` is given by a gateway that is about to restart.
pub fn check_host(name: &LinkName, config: &Config, held: Option<Held>) -> Result<HostReport> {
    // A user who may not reach the control socket gets an obstacle for that below.
    let is_running = held.is_some() || matches!(name.connect(), Ok(Some(_)));
    let held = held.or((!is_running).then(Held::default));
    let mut check =
        Check { name, config, is_running, held, netlink: Netlink::open()?, report: HostReport::default() };
    check.privileges()?;
    check.name_and_listening_ports()?;
    if config.interface.hooks.iter().any(|hook| hook.stage == Stage::PreUp) {
        check
            .report
            .unchecked
            .push("the PreUp hooks have not run, and may remove some of the obstacles".into());
    }
    check.programs();
    check.report.obstacles.extend(config.interface.audit_log.as_deref().and_then(crate::audit::obstacle));
    check.routes()?;
    check.nat()?;
    check.ipsec();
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
        // Some file systems have no limit on blocks or files, and report 0 of them.
        let space = rustix::fs::statvfs(folder)?;
        if space.f_blocks > 0 && space.f_bfree == 0 || space.f_files > 0 && space.f_ffree < 2 {
            obstacles.push(format!(
                "{} is full, and the gateway keeps its journal there; make room",
                folder.display()
            ));
        }
        Ok(())
    }

    fn name_and_listening_ports(&mut self) -> Result<()> {
        let (name, interface) = (self.name, &self.config.interface);
        let Some(Held { udp_ports, tcp_ports, .. }) = &self.held else {
            let note = format!(
                "{name} is running, so its name, listening ports, XDP links and huge pages count as free"
            );
            self.report.unchecked.push(note);
            return Ok(());
        };
        let udp = Some(interface.listen_port).filter(|port| !udp_ports.contains(port));
        let tcp = interface.listen_tcp.filter(|port| !tcp_ports.contains(port));
        let metrics = interface.metrics.filter(|address| !tcp_ports.contains(&address.port()));
        if !self.is_running && self.netlink.link(name.as_str())?.is_some() {
            self.report.obstacles.push(link::name_taken(name));
        }
        let underlay = Underlay::new(self.config.uses_kernel().into());
        // The sockets stay open together, as the gateway's would.
        let _sockets = (
            self.note_obstacle(underlay.bind_udp(udp, 0, true)),
            self.note_obstacle(underlay.bind_tcp(tcp)),
            metrics.map(|address| self.note_obstacle(crate::metrics::listen(address))),
        );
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
        let is_ipv6_on = std::fs::read_to_string(IPV6_OFF).is_ok_and(|value| value.trim() == "0");
        if let Some(mtu) =
            self.config.interface.mtu.filter(|mtu| usize::from(*mtu) < V6_MIN_MTU && is_ipv6_on)
            && planned.iter().any(|(prefix, _)| prefix.addr().is_ipv6())
        {
            self.report.obstacles.push(format!(
                "a link with an MTU of {mtu} takes no IPv6 route; \
                 raise MTU to {V6_MIN_MTU}, or remove the IPv6 AllowedIPs"
            ));
        }
        let own_link = self.netlink.link(self.name.as_str())?.map(|it| it.index);
        let obstacles = &mut self.report.obstacles;
        Ok(self.netlink.routes(|route| {
            let our_metric = if route.prefix.addr().is_ipv4() { 0 } else { V6_DEFAULT_METRIC };
            let is_hooks = self.held.as_ref().is_some_and(|held| held.hook_routes.contains(&route.prefix));
            let is_ours = is_hooks || own_link.is_some() && route.link == own_link;
            if route.metric == our_metric && !is_ours && planned.contains(&(route.prefix, route.table)) {
                obstacles.push(plan::route_taken(route.prefix));
            }
        })?)
    }

    fn ipsec(&mut self) {
        if !self.config.ipsec.is_empty() {
            self.note_obstacle(ipsec::open_xfrm());
            let is_free = ipsec::check_no_link_has_id(&mut self.netlink, &self.config.ipsec);
            self.note_obstacle(is_free);
        }
    }

    fn nat(&mut self) -> Result<()> {
        let interface = &self.config.interface;
        if self.config.has_mirrored_nat() {
            self.note_obstacle(nat_ports::to_reserve(&interface.nat, |_| false));
            let own: Vec<_> = interface.listen_tcp.into_iter().chain([interface.listen_port]).collect();
            self.report.advice.extend(nat_ports::clash(&interface.nat, &own));
        } else if interface.nat.egress.is_some() && self.config.ports.is_empty() {
            for name in self.config.nat_names() {
                if self.netlink.link(name)?.is_none() {
                    let fault =
                        format!("the NAT's link {name} does not exist; create it, or correct the NAT line");
                    self.report.faults.push(fault);
                }
            }
            self.report.advice.extend(ruleset::forward_policy_warning(self.name, &ruleset::list_all()));
        }
        Ok(())
    }
}
