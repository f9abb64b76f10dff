//! Gets ready what a file's ports and threads need before the packet process can start.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use lanegate_engine::MAX_THREADS;
use lanegate_ports::pci;
use lanegate_ports::xdp::{self, Program};
use lanegate_router::{PortConfig, Role};

use super::kernel_ports::KernelPort;
use super::threads::Machine;
use crate::config::{Config, Driver};
use crate::host::xdp::{self as host_xdp, XdpLink};
use crate::packet_process::Account;
use crate::packet_process::protocol::{OpenPort, PortDevice, Start};
use crate::status::Device;

#[derive(Default)]
pub struct Launch {
    pub start: Start,
    pub port_names: Vec<String>,
    /// Attached to the links of `kernel_ports`.
    pub program: Option<Program>,
    pub kernel_ports: Vec<KernelPort>,
}

impl Launch {
    /// It attaches the XDP program, which takes no packets yet.
    pub fn prepare(config: &Config) -> Result<Self> {
        let links = config.ports.iter().map(|port| port.kernel_link().map(XdpLink::find).transpose());
        let links: Vec<_> = links.collect::<Result<_>>()?;
        let traits = config.ports.iter().zip(&links).map(|(port, link)| match (&port.driver, link) {
            (Driver::Dpdk { device, queues, .. }, _) => {
                let presumed = if device.is_virtual() { 1 } else { MAX_THREADS };
                (pci::numa_node(Path::new("/"), device), queues.map_or(presumed, usize::from))
            }
            (_, link) => link.as_ref().map_or((None, 1), |link| (link.numa_node(), link.queues().into())),
        });
        let (nodes, queues): (Vec<_>, Vec<_>) = traits.unzip();
        let numa_node = nodes.into_iter().flatten().next();
        let machine = Machine::look(numa_node, queues.into_iter().max().unwrap_or(MAX_THREADS))?;
        let choice = machine.choose(&config.interface, config.peers.len())?;
        tracing::info!("{}", choice.summary);
        choice.warning.inspect(|warning| tracing::warn!("{warning}"));

        let (eal, plan, places) = (config.interface.eal.clone(), choice.plan, choice.places);
        let mut launch = Self {
            start: Start { ports: Vec::new(), eal, plan, places, numa_node, account: Account::choose() },
            port_names: config.ports.iter().map(|port| port.name.clone()).collect(),
            ..Self::default()
        };
        let largest_mtu = links.iter().flatten().map(|link| link.mtu).max().unwrap_or(0);
        for (position, (port, link)) in config.ports.iter().zip(links).enumerate() {
            match (&port.driver, link) {
                (Driver::Dpdk { device, queues, router }, _) => {
                    let (name, queues) = (device.to_string(), queues.unwrap_or(plan.queues() as u16));
                    launch.start.ports.push((PortDevice::Dpdk { name, queues }, router.clone()));
                }
                (Driver::Xdp { role, .. }, Some(link)) => {
                    let is_nat_s = config.nat_port().is_some_and(|(at, _)| at == position);
                    let role = role.or(is_nat_s.then_some(Role::Outside));
                    launch.kernel_ports.push(KernelPort::new(
                        position,
                        &link,
                        role,
                        xdp::mtu_served(largest_mtu),
                    ));
                    launch.add_xdp_port(link)?;
                }
                (Driver::Xdp { .. }, None) => unreachable!("each XDP port has its link"),
            }
        }
        Ok(launch)
    }

    fn add_xdp_port(&mut self, link: XdpLink) -> Result<()> {
        let program = match &mut self.program {
            Some(program) => program,
            none => none.insert(host_xdp::load()?),
        };
        let (is_native, queues) = (link.attach(program)?, link.queues());
        link.warnings(is_native, self.start.plan.threads())
            .iter()
            .for_each(|warning| tracing::warn!("{warning}"));
        let first_socket = self.start.ports.iter().filter_map(|(it, _)| Some(it.xdp()?.queues)).sum();
        let (device_ring, is_bridge) = (link.device_ring(), link.is_bridge());
        let XdpLink { name, index, mtu, mac, .. } = link;
        let request =
            xdp::Request { name, link: index, mtu, queues, first_socket, is_native, is_bridge, device_ring };
        // Closed, until we have looked at the kernel's routes.
        let (addresses, routes, neighbours) = Default::default();
        let config = PortConfig { role: Role::Outside, mtu, vlan: None, addresses, routes, neighbours };
        self.start.ports.push((PortDevice::Xdp(request, mac), config));
        Ok(())
    }

    /// In the order in which the packet process counts them.
    pub fn devices(&self, opened: &[OpenPort]) -> Vec<Device> {
        let mut devices = BTreeMap::new();
        for ((name, (device, _)), port) in self.port_names.iter().zip(&self.start.ports).zip(opened) {
            let unnamed = Device { names: Vec::new(), kernel_link: device.xdp().map(|request| request.link) };
            devices.entry(port.device).or_insert(unnamed).names.push(name.clone());
        }
        devices.into_values().collect()
    }

    pub fn report(&self, opened: &[OpenPort]) {
        for ((name, (device, _)), port) in self.port_names.iter().zip(&self.start.ports).zip(opened) {
            let queues = if port.queues == 1 { "1 queue".into() } else { format!("{} queues", port.queues) };
            match device {
                PortDevice::Dpdk { queues: asked, .. } if usize::from(*asked) > port.queues => {
                    tracing::info!("port {name}: DPDK, {queues}, which is all that the device has")
                }
                PortDevice::Dpdk { .. } => tracing::info!("port {name}: DPDK, {queues}"),
                PortDevice::Xdp(request, _) => {
                    let mode = if request.is_native { "native" } else { "generic" };
                    let copying = if port.is_zero_copy { "zero-copy" } else { "copy mode" };
                    tracing::info!("port {name}: {mode} XDP on {}, {copying}, {queues}", request.name)
                }
            }
        }
    }
}
