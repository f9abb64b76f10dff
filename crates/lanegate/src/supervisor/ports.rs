//! The bypass ports, and what they and the packet threads need before the packet process can start.

use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use lanegate_dataplane::account::Account;
use lanegate_dataplane::messages::{OpenPort, PortDevice, StartRequest};
use lanegate_engine::{MAX_THREADS, ThreadPlan};
use lanegate_packet::ethernet::Mac;
use lanegate_ports::pci;
use lanegate_ports::xdp::{Layout, LinkSpec, Program};
use lanegate_router::{PortConfig, Role};

use super::host_links::HostLink;
use super::threads::Machine;
use crate::config::{self, Config, Driver};
use crate::host::xdp::{self, XdpLink};

#[derive(Clone)]
pub struct Port {
    pub name: String,
    pub device: PortDevice,
    pub host_link: Option<HostLink>,
    /// From the file, unless the port is mirrored. Then it has its link's addresses here, and its routes in the mirror.
    pub config: PortConfig,
    /// The packet process's index of the device. Ports with different VLAN tags share one.
    pub device_index: usize,
    /// A mirrored port's role, once the file or a default route has set it. Losing the route must not make it `inside`.
    pub fixed_role: Option<Role>,
    pub logged_role: Option<Role>,
    pub xdp_layout: Option<Layout>,
}

impl Port {
    /// The index of an XDP port's link.
    pub fn xdp_link(&self) -> Option<u32> {
        self.device.xdp().map(|request| request.link)
    }

    pub fn xdp_mac(&self) -> Option<Mac> {
        if let PortDevice::Xdp(_, mac) = self.device { Some(mac) } else { None }
    }

    pub fn mirrored_link(&self) -> Option<u32> {
        self.device.mirrored_link()
    }

    pub fn on_opened(&mut self, opened: &OpenPort) {
        self.host_link.iter_mut().for_each(|link| link.opened = opened.host_link);
        (self.device_index, self.xdp_layout) = (opened.device, opened.xdp_layout);
        let name = &self.name;
        let queues = if opened.queues == 1 { "1 queue".into() } else { format!("{} queues", opened.queues) };
        match &self.device {
            PortDevice::Dpdk { queues: asked, .. } if usize::from(*asked) > opened.queues => {
                tracing::info!("port {name}: DPDK, {queues}, which is the most that the device takes")
            }
            PortDevice::Dpdk { .. } => tracing::info!("port {name}: DPDK, {queues}"),
            PortDevice::Xdp(request, _) => {
                let mode = if request.is_native { "native" } else { "generic" };
                let copying = if opened.is_zero_copy { "zero-copy" } else { "copy mode" };
                tracing::info!("port {name}: {mode} XDP on {}, {copying}, {queues}", request.name)
            }
        }
    }
}

pub struct PreparedPorts {
    pub request: StartRequest,
    pub ports: Vec<Port>,
    /// The XDP program, which takes no packets yet.
    pub program: Option<Program>,
    /// In an upgrade, the descriptors that go with `request.adopted_xdp`.
    pub xdp_sockets: Vec<OwnedFd>,
}

/// `links` are those of the XDP ports. One that is missing counts as having one queue.
pub fn detect_machine(config: &Config, links: &[XdpLink]) -> Result<Machine> {
    let nodes_and_queues = config.ports.iter().map(|port| match &port.driver {
        Driver::Dpdk { device, queues, .. } => {
            let presumed = if device.is_virtual() { 1 } else { MAX_THREADS };
            (pci::numa_node(Path::new("/"), device), queues.map_or(presumed, usize::from))
        }
        Driver::Xdp { link, .. } => links
            .iter()
            .find(|it| it.name == *link)
            .map_or((None, 1), |it| (it.numa_node(), it.queues().into())),
    });
    let (nodes, queues): (Vec<_>, Vec<_>) = nodes_and_queues.unzip();
    Machine::detect(nodes.into_iter().flatten().next(), queues.into_iter().max().unwrap_or(MAX_THREADS))
}

/// `None` for an XDP port.
pub fn dpdk_port(
    port: &config::Port,
    plan: ThreadPlan,
    host_link: Option<u32>,
) -> Option<(PortDevice, PortConfig)> {
    let Driver::Dpdk { device, queues, router, .. } = &port.driver else { return None };
    let queues = queues.unwrap_or(plan.queues() as u16);
    // Until we have read the kernel's routes, a mirrored port is `outside`.
    let config = PortConfig { role: host_link.map_or(router.role, |_| Role::Outside), ..router.clone() };
    Some((PortDevice::Dpdk { name: device.to_string(), queues, tuning: port.tuning, host_link }, config))
}

/// The kernel refuses a program beneath a link that has one, so the lowest links come first.
fn attach_all(
    program: &mut Program,
    mut links: Vec<XdpLink>,
    threads: usize,
) -> Result<Vec<(LinkSpec, Mac)>> {
    links.sort_by_key(|link| link.links_beneath);
    let mut attached = Vec::<(LinkSpec, Mac)>::new();
    for link in links {
        let first_socket = attached.iter().map(|(spec, _)| spec.queues).sum();
        attached.push((LinkSpec { first_socket, ..link.attach(program, threads)? }, link.mac));
    }
    Ok(attached)
}

pub fn prepare(config: &Config) -> Result<PreparedPorts> {
    let links = config.ports.iter().filter_map(|port| port.xdp_link()).map(XdpLink::find);
    let links: Vec<_> = links.collect::<Result<_>>()?;
    let obstacles: Vec<_> = links.iter().flat_map(XdpLink::obstacles).collect();
    ensure!(obstacles.is_empty(), "the links are not ready for XDP:\n{}", obstacles.join("\n"));
    let machine = detect_machine(config, &links)?;
    let choice = machine.choose(&config.interface, config.peers.len() + config.ipsec.len())?;
    tracing::info!("{}", choice.summary);
    choice.warning.inspect(|warning| tracing::warn!("{warning}"));

    let mut program = (!links.is_empty()).then(xdp::load).transpose()?;
    let attached =
        program.as_mut().map_or(Ok(Vec::new()), |it| attach_all(it, links, choice.plan.threads()))?;
    let open = |port: &config::Port| Some(HostLink::open(port.host_link()?, port.router()?.mtu));
    let host_links = config.ports.iter().filter_map(open).collect::<Result<Vec<_>>>()?;
    Ok(PreparedPorts {
        program,
        ..PreparedPorts::new(config, &attached, &host_links, choice.plan, choice.cpu_sets, machine.numa_node)?
    })
}

impl PreparedPorts {
    /// `links` are those of the XDP ports. The result has no program.
    pub fn new(
        config: &Config,
        links: &[(LinkSpec, Mac)],
        host_links: &[HostLink],
        plan: ThreadPlan,
        cpu_sets: Vec<Vec<usize>>,
        numa_node: Option<usize>,
    ) -> Result<Self> {
        let mut ports = Vec::new();
        for port in &config.ports {
            let host_link =
                host_links.iter().find(|link| Some(link.name.as_str()) == port.host_link()).cloned();
            let is_uplink = config.nat_names().contains(&port.name.as_str());
            let fixed_role = port.mirrored_link().and(port.role().or(is_uplink.then_some(Role::Outside)));
            let link = links.iter().find(|(spec, _)| Some(spec.name.as_str()) == port.xdp_link());
            let (device, config) = match (dpdk_port(port, plan, host_link.as_ref().map(|it| it.index)), link)
            {
                (Some(dpdk), _) => dpdk,
                (None, Some((spec, mac))) => {
                    // Until we have read the kernel's routes, the port is `outside` and has no address.
                    let closed = PortConfig {
                        role: Role::Outside,
                        mtu: spec.mtu,
                        vlan: None,
                        addresses: Vec::new(),
                        routes: Vec::new(),
                        neighbours: Vec::new(),
                    };
                    let device = PortDevice::Xdp(LinkSpec { tuning: port.tuning, ..spec.clone() }, *mac);
                    (device, closed)
                }
                (None, None) => bail!("the XDP port {} has no link", port.name),
            };
            let name = port.name.clone();
            ports.push(Port {
                name,
                device,
                host_link,
                config,
                device_index: 0,
                fixed_role,
                logged_role: None,
                xdp_layout: None,
            });
        }
        let request = StartRequest {
            ports: ports.iter().map(|port| (port.device.clone(), port.config.clone())).collect(),
            eal: config.interface.eal.clone(),
            plan,
            cpu_sets,
            numa_node,
            account: Account::choose(),
            is_paused: false,
            adopted_xdp: Vec::new(),
        };
        Ok(Self { request, ports, program: None, xdp_sockets: Vec::new() })
    }
}
