//! The obstacles to the bypass ports and the packet threads.

use std::path::Path;

use anyhow::Result;
use lanegate_dataplane::{NO_DPDK, dpdk_requests};
use lanegate_engine::ThreadPlan;
use lanegate_ports::dpdk_request::PoolSize;
use lanegate_ports::pci;

use super::Check;
use crate::host::xdp::{self, XdpLink};
use crate::supervisor::ports::{detect_machine, dpdk_port};
use crate::supervisor::threads::{Choice, Machine};

/// How the gateway would run.
pub struct Layout {
    pub machine: Machine,
    /// `None` if the file's CPUs are an obstacle.
    pub threads: Option<Choice>,
    pub xdp_links: Vec<XdpLink>,
}

impl Layout {
    pub fn plan(&self) -> ThreadPlan {
        self.threads.as_ref().map(|it| it.plan).unwrap_or_default()
    }
}

impl Check<'_> {
    pub(super) fn ports(&mut self) -> Result<Layout> {
        let config = self.config;
        let find = |name| self.note_obstacle(XdpLink::find(name));
        let xdp_links: Vec<_> = config.ports.iter().filter_map(|it| it.xdp_link()).filter_map(find).collect();
        for link in &xdp_links {
            let is_anothers = self.held.as_ref().is_some_and(|held| !held.xdp_links.contains(&link.index));
            self.report.obstacles.extend(link.obstacles());
            self.report.obstacles.extend((link.has_program && is_anothers).then(|| link.taken()));
            self.report.faults.extend(xdp::gro_problem(&mut self.netlink, &link.name, link.index)?);
        }
        if config.ports.iter().any(|port| port.xdp_link().is_some()) {
            // A program that is not attached does nothing, and goes when it is dropped.
            self.note_obstacle(xdp::load());
            self.report
                .unchecked
                .push("whether each link's driver takes the XDP program, as only attaching tells".into());
        }
        let machine = detect_machine(config, &xdp_links)?;
        let threads =
            self.note_obstacle(machine.choose(&config.interface, config.peers.len() + config.ipsec.len()));
        let layout = Layout { machine, threads, xdp_links };
        self.dpdk_ports(layout.plan())?;
        Ok(layout)
    }

    fn dpdk_ports(&mut self, plan: ThreadPlan) -> Result<()> {
        let ports: Vec<_> = self.config.ports.iter().filter_map(|port| dpdk_port(port, plan, None)).collect();
        let (requests, _) = dpdk_requests(&ports)?;
        if requests.is_empty() {
            return Ok(());
        }
        let (root, obstacles) = (Path::new("/"), &mut self.report.obstacles);
        obstacles.extend((!cfg!(feature = "dpdk")).then(|| NO_DPDK.into()));
        let needed = PoolSize::of(&requests, plan.held_frames()).eal_megabytes();
        let megabytes = self.held.as_ref().map_or(0, |held| needed.saturating_sub(held.huge_page_megabytes));
        let devices: Vec<_> = requests.into_iter().map(|request| request.device).collect();
        let cpu = pci::main_cpu(root, &devices, &pci::allowed_cpus());
        obstacles.extend(pci::obstacles(root, &devices, megabytes, cpu, &self.config.interface.eal));
        for device in &devices {
            for link in device.kernel_links() {
                if self.netlink.link(link)?.is_none() {
                    obstacles
                        .push(format!("there is no link {link} for {}; correct its `iface`", device.name()));
                }
            }
        }
        self.report
            .unchecked
            .push("whether DPDK's driver starts each device, as only starting it tells".into());
        Ok(())
    }
}
