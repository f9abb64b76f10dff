//! The TAP devices of DPDK ports that have a `HostLink`. Each copies its port's MAC address and carrier.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use anyhow::{Context, Result};
use lanegate_packet::ethernet::Mac;
use lanegate_sys::tun;

use super::Supervisor;
use crate::host::netlink::Netlink;

#[derive(Clone)]
pub struct HostLink {
    pub name: String,
    pub index: u32,
    pub tap: Arc<OwnedFd>,
    /// The port's MAC address, and the packet process's index of the TAP device. `None` until the port is open.
    pub opened: Option<(Mac, usize)>,
}

impl HostLink {
    /// Takes a persistent TAP device of that name, or makes one that goes with the gateway.
    pub fn open(name: &str, mtu: usize) -> Result<Self> {
        let cannot =
            || format!("cannot make the HostLink {name}; a link of that name must be an unused TAP device");
        let link = Self::adopt(name, tun::open_tap(name).with_context(cannot)?)?;
        Netlink::open()?.set_mtu(link.index, mtu as u32).with_context(cannot)?;
        Ok(link)
    }

    pub fn adopt(name: &str, tap: OwnedFd) -> Result<Self> {
        // Another program may have renamed the link.
        let present_name = tun::describe(&tap)?.name;
        let info =
            Netlink::open()?.link(&present_name)?.with_context(|| format!("the HostLink {name} is gone"))?;
        Ok(Self { name: name.into(), index: info.index, tap: Arc::new(tap), opened: None })
    }
}

impl Supervisor {
    pub(super) fn raise_host_links(&mut self) -> Result<()> {
        self.copy_macs_to_host_links()?;
        let mut links = self.routing.ports.iter().filter_map(|port| port.host_link.as_ref());
        links.try_for_each(|it| {
            self.setup.netlink.set_up(it.index).with_context(|| format!("cannot raise {}", it.name))
        })
    }

    /// The TAP device must have the NIC's MAC address, but udev overwrites that of every new virtual link.
    pub(super) fn copy_macs_to_host_links(&mut self) -> Result<()> {
        for HostLink { name, index, opened, .. } in
            self.routing.ports.iter().filter_map(|it| it.host_link.as_ref())
        {
            if let Some(((mac, _), info)) = opened.zip(self.setup.netlink.link_at(*index)?)
                && info.mac != Some(mac)
            {
                self.setup
                    .netlink
                    .set_mac(*index, mac)
                    .with_context(|| format!("cannot give {name} its MAC address"))?;
            }
        }
        Ok(())
    }

    /// So the routing daemon, and the mirror of the kernel's routes, leave out a port whose cable is pulled.
    pub(super) fn copy_carriers_to_host_links(&mut self) -> Result<()> {
        if self.routing.ports.iter().all(|port| port.host_link.is_none()) {
            return Ok(());
        }
        let devices = self.packet_process.statistics()?.devices;
        for port in &self.routing.ports {
            let Some((link, stats)) = port.host_link.as_ref().zip(devices.get(port.device_index)) else {
                continue;
            };
            // DPDK's AF_PACKET driver says "up" whatever has become of its link.
            let beneath = stats.kernel_link.map(|index| self.setup.netlink.link_at(index)).transpose()?;
            let is_up = beneath.map_or(!stats.is_link_down, |it| it.is_some_and(|it| it.has_carrier));
            tun::set_carrier(link.tap.as_fd(), is_up && !stats.is_being_reset)?;
        }
        Ok(())
    }
}
