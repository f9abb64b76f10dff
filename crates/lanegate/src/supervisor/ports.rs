//! The bypass ports, and what they and the packet threads need before the packet process can start.

use std::path::Path;

use anyhow::Result;
use lanegate_dataplane::account::Account;
use lanegate_dataplane::messages::{OpenPort, PortDevice, StartRequest};
use lanegate_engine::MAX_THREADS;
use lanegate_ports::pci;
use lanegate_ports::xdp::Program;
use lanegate_router::{PortConfig, Role};

use super::threads::Machine;
use crate::config::{Config, Driver};
use crate::host::xdp::{self, XdpLink};

#[derive(Clone)]
pub struct Port {
    pub name: String,
    pub device: PortDevice,
    /// From the file for a DPDK port. An XDP port has its link's addresses here, and its routes in the mirror.
    pub config: PortConfig,
    /// The packet process's index of the device. Ports with different VLAN tags share one.
    pub device_index: usize,
    /// An XDP port's role, once the file or a default route has set it. Losing that route must not make it `inside`.
    pub fixed_role: Option<Role>,
    pub logged_role: Option<Role>,
}

impl Port {
    /// The index of an XDP port's link.
    pub fn xdp_link(&self) -> Option<u32> {
        self.device.xdp().map(|request| request.link)
    }

    pub fn on_opened(&mut self, opened: &OpenPort) {
        self.device_index = opened.device;
        let name = &self.name;
        let queues = if opened.queues == 1 { "1 queue".into() } else { format!("{} queues", opened.queues) };
        match &self.device {
            PortDevice::Dpdk { queues: asked, .. } if usize::from(*asked) > opened.queues => {
                tracing::info!("port {name}: DPDK, {queues}, which is all that the device has")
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
    /// The XDP program. It is attached to the XDP ports' links, and takes no packets yet.
    pub program: Option<Program>,
}

pub fn prepare(config: &Config) -> Result<PreparedPorts> {
    let links = config.ports.iter().map(|port| port.kernel_link().map(XdpLink::find).transpose());
    let links: Vec<_> = links.collect::<Result<_>>()?;
    let nodes_and_queues = config.ports.iter().zip(&links).map(|(port, link)| match (&port.driver, link) {
        (Driver::Dpdk { device, queues, .. }, _) => {
            let presumed = if device.is_virtual() { 1 } else { MAX_THREADS };
            (pci::numa_node(Path::new("/"), device), queues.map_or(presumed, usize::from))
        }
        (_, link) => link.as_ref().map_or((None, 1), |link| (link.numa_node(), link.queues().into())),
    });
    let (nodes, queues): (Vec<_>, Vec<_>) = nodes_and_queues.unzip();
    let numa_node = nodes.into_iter().flatten().next();
    let machine = Machine::detect(numa_node, queues.into_iter().max().unwrap_or(MAX_THREADS))?;
    let choice = machine.choose(&config.interface, config.peers.len())?;
    tracing::info!("{}", choice.summary);
    choice.warning.inspect(|warning| tracing::warn!("{warning}"));

    let (mut ports, mut program) = (Vec::<Port>::new(), None);
    for (position, (port, link)) in config.ports.iter().zip(links).enumerate() {
        let (device, config, fixed_role) = match (&port.driver, link) {
            (Driver::Dpdk { device, queues, router }, _) => {
                let queues = queues.unwrap_or(choice.plan.queues() as u16);
                (PortDevice::Dpdk { name: device.to_string(), queues }, router.clone(), None)
            }
            (Driver::Xdp { role, .. }, Some(link)) => {
                let program = match &mut program {
                    Some(program) => program,
                    none => none.insert(xdp::load()?),
                };
                let first_socket = ports.iter().filter_map(|it| Some(it.device.xdp()?.queues)).sum();
                let request = link.attach(program, first_socket, choice.plan.threads())?;
                // Until we have read the kernel's routes, the port is `outside` and has no address.
                let closed = PortConfig {
                    role: Role::Outside,
                    mtu: link.mtu,
                    vlan: None,
                    addresses: Vec::new(),
                    routes: Vec::new(),
                    neighbours: Vec::new(),
                };
                let is_nat_port = config.nat_port().is_some_and(|(at, _)| at == position);
                (PortDevice::Xdp(request, link.mac), closed, role.or(is_nat_port.then_some(Role::Outside)))
            }
            (Driver::Xdp { .. }, None) => unreachable!("each XDP port has its link"),
        };
        let name = port.name.clone();
        ports.push(Port { name, device, config, device_index: 0, fixed_role, logged_role: None });
    }
    let request = StartRequest {
        ports: ports.iter().map(|port| (port.device.clone(), port.config.clone())).collect(),
        eal: config.interface.eal.clone(),
        plan: choice.plan,
        cpu_sets: choice.cpu_sets,
        numa_node,
        account: Account::choose(),
    };
    Ok(PreparedPorts { request, ports, program })
}
