//! Reads the host's addresses, and the settings of the mirrored ports' links, into the form that the router needs.

use anyhow::{Context, Result};
use ipnet::IpNet;
use lanegate_dataplane::messages::PortDevice;
use lanegate_packet::Address;
use lanegate_ports::xdp;
use lanegate_router::{HostView, Role};

use super::Supervisor;
use super::ports::Port;
use super::routing::KernelRoutes;
use crate::host::netlink::LinkInfo;
use crate::host::xdp::{describe_driver, gro_problem};

pub fn is_routable(prefix: &IpNet) -> bool {
    prefix.prefix_len() < 8 || Address::from(prefix.addr()).is_routable()
}

impl Supervisor {
    pub(super) fn read_addresses(&mut self) -> Result<KernelRoutes> {
        let own_link = (!self.link.is_moved()).then(|| self.link.index()).transpose()?;
        let addresses = self.setup.netlink.addresses()?;
        let follows_kernel_routes = self.routing.settings.follows_kernel_routes;
        let service_addresses = self.config.interface.service_addresses.iter().copied().collect();
        let mut host = HostView { service_addresses, follows_kernel_routes, ..HostView::default() };
        for &(link, address) in addresses.iter().filter(|(_, address)| is_routable(address)) {
            if Some(link) == own_link {
                host.addresses.push(address)
            } else {
                host.other_addresses.push(address)
            }
        }
        let (mut ports, max_mtu) = (self.routing.ports.clone(), self.max_xdp_mtu());
        for (port, configured) in ports.iter_mut().zip(&self.config.ports) {
            let Some(link) = &port.mirrored_link() else { continue };
            let info = self
                .setup
                .netlink
                .link_at(*link)?
                .with_context(|| format!("the link of {} is gone", port.name))?;
            let is_uplink = self.host_watch.mirror.as_ref().is_some_and(|mirror| mirror.is_uplink(*link));
            // A DPDK device has been opened for the file's MTU.
            let max_mtu = configured.router().map_or(max_mtu, |router| router.mtu);
            port.config.addresses =
                addresses.iter().filter(|(on, _)| on == link).map(|(_, it)| *it).collect();
            port.follow_link(&info, max_mtu, is_uplink);
        }
        Ok(KernelRoutes { host, ports })
    }

    /// The size of the XDP ports' frames was chosen at the start, for the one that needed the largest.
    fn max_xdp_mtu(&self) -> usize {
        xdp::max_mtu_for(self.routing.ports.iter().filter_map(|port| port.device.xdp()))
    }

    /// How many packets for this device the XDP program has had no socket or no room for.
    pub(super) fn missed_by_xdp(&self, device: usize) -> u64 {
        let port = self.routing.ports.iter().find(|port| port.device_index == device);
        let link = port.and_then(|port| port.device.xdp());
        link.zip(self.xdp_tables.as_ref()).map_or(0, |(link, tables)| tables.missed_packets(link))
    }

    /// The settings of the XDP ports' links that lose packets.
    pub(super) fn xdp_link_problems(&mut self) -> Vec<String> {
        let (mut problems, max_mtu) = (Vec::new(), self.max_xdp_mtu());
        for xdp::LinkSpec { name, link, queues, is_native, .. } in
            self.routing.ports.iter().filter_map(|it| it.device.xdp())
        {
            let Ok(Some(info)) = self.setup.netlink.link_at(*link) else { continue };
            if !is_native {
                problems.extend(gro_problem(&mut self.setup.netlink, name, *link).unwrap_or_default());
            }
            let (present_queues, mtu) = (describe_driver(&info).receive_queues.unwrap_or(1), info.mtu);
            if present_queues > u32::from(*queues) {
                problems.push(format!(
                    "{name} has {present_queues} receive queues, and the packets of all but the first {queues} are \
                     lost; run `lanegate restart`, or undo the change with `ethtool -L`"
                ));
            }
            if mtu as usize > max_mtu {
                problems.push(format!(
                    "{name} has an MTU of {mtu}, and packets of more than {max_mtu} bytes are lost; run \
                     `lanegate restart`, or `ip link set {name} mtu {max_mtu}`"
                ));
            }
        }
        problems
    }
}

impl Port {
    /// Gives a mirrored port its link's MTU, and the role that follows from its addresses and routes.
    fn follow_link(&mut self, info: &LinkInfo, max_mtu: usize, is_uplink: bool) {
        if let PortDevice::Xdp(_, mac) = &mut self.device {
            *mac = info.mac.unwrap_or_default();
        }
        let (name, config) = (&info.name, &mut self.config);
        config.mtu = max_mtu.min(info.mtu as usize);
        self.fixed_role = self.fixed_role.or(is_uplink.then_some(Role::Outside));
        // A link without an address may be an uplink that still waits for its DHCP lease.
        let has_address = config.addresses.iter().any(|it| Address::from(it.addr()).is_routable());
        config.role = self.fixed_role.unwrap_or(if has_address { Role::Inside } else { Role::Outside });
        if self.logged_role.replace(config.role) != Some(config.role) {
            let role = if config.role == Role::Inside { "inside" } else { "outside" };
            tracing::info!("{name} is an {role} port");
        }
    }
}
