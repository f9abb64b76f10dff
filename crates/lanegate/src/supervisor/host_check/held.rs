//! What a running gateway holds on the host, and gives up in a restart.

use ipnet::IpNet;
use lanegate_dataplane::dpdk_requests;
use lanegate_ports::dpdk_request::PoolSize;
use serde::{Deserialize, Serialize};

use crate::supervisor::Supervisor;

/// A variable of the environment holds at most 128 KiB.
const MAX_HOOK_ROUTES: usize = 2048;

/// A gateway passes this to the program that is to replace it, which may be of a later release. So no field may change
/// its meaning, and each must have a default.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Held {
    pub udp_ports: Vec<u16>,
    pub tcp_ports: Vec<u16>,
    pub xdp_links: Vec<u32>,
    /// The prefixes to which its hooks may have put routes of their own, which the down hooks would remove.
    pub hook_routes: Vec<IpNet>,
    pub huge_page_megabytes: usize,
}

impl Supervisor {
    pub(in crate::supervisor) fn held(&self) -> anyhow::Result<Held> {
        let (settings, ports) = (&self.routing.settings, &self.routing.ports);
        let devices: Vec<_> = ports.iter().map(|port| (port.device.clone(), port.config.clone())).collect();
        let (requests, _) = dpdk_requests(&devices)?;
        let megabytes =
            PoolSize::of(&requests, self.packet_process.request.plan.held_frames()).eal_megabytes();
        let uses_kernel = self.underlay.uses_kernel();
        let tcp_ports = settings.listen_tcp.filter(|_| uses_kernel).into_iter();
        Ok(Held {
            udp_ports: Vec::from_iter(
                (uses_kernel && self.underlay.is_listening()).then_some(self.underlay.port),
            ),
            tcp_ports: tcp_ports.chain(settings.metrics.map(|address| address.port())).collect(),
            xdp_links: ports.iter().filter_map(|port| port.xdp_link()).collect(),
            hook_routes: self.setup.hook_changes.removed_routes().take(MAX_HOOK_ROUTES).collect(),
            huge_page_megabytes: if requests.is_empty() { 0 } else { megabytes },
        })
    }
}
