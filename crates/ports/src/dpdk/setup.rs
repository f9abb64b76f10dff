//! Chooses a DPDK port's settings from the request and from what the device can do, and starts the port with them.

use std::ffi::{CStr, c_int};
use std::io;

use lanegate_packet::ethernet::Mac;

use super::pool::MbufPool;
use super::{DpdkError, eal, ffi};
use crate::dpdk_device::DpdkDevice;
use crate::dpdk_request::Request;
use crate::nics;

const ETHERNET_MTU: u16 = 1500;
/// The step at which a memif client fails if it has no server.
pub const START: &str = "start";

/// All that is needed to start a port, at first and again after a reset.
pub struct Setup {
    pub id: u16,
    pub device: DpdkDevice,
    pub settings: ffi::Settings,
    /// A bond's members. They are known once the bond has been described.
    pub members: Vec<u16>,
    pub multicast: Vec<Mac>,
    vlans: Vec<u16>,
    pub mbufs: MbufPool,
}

pub(super) fn check(device: &DpdkDevice, step: &str, result: c_int) -> Result<(), DpdkError> {
    let cause = || io::Error::from_raw_os_error(-result);
    if result < 0 {
        Err(DpdkError::Device { device: device.clone(), step: step.into(), cause: cause() })
    } else {
        Ok(())
    }
}

impl Setup {
    /// # Safety
    /// DPDK has this port, and nothing else uses it.
    pub unsafe fn new(id: u16, request: &Request, mbufs: MbufPool) -> Result<Self, DpdkError> {
        let Request { device, tuning, .. } = request;
        let mut capabilities =
            ffi::Capabilities { driver: c"".as_ptr(), max_queues: 0, max_mtu: 0, finishes_checksums: false };
        // SAFETY: the port is ours. `driver` is a NUL-terminated string that lasts, from above or from the driver.
        let driver = unsafe {
            check(
                device,
                "read the capabilities of",
                ffi::lg_port_describe(id, device.is_bond(), &mut capabilities),
            )?;
            CStr::from_ptr(capabilities.driver).to_string_lossy()
        };
        let nic = nics::of_dpdk_driver(&driver).unwrap_or(&nics::OTHER);
        let mtu = if device.is_af_packet() { 0 } else { request.mtu };
        if mtu > capabilities.max_mtu {
            let error = DpdkError::Mtu { device: device.clone(), most: capabilities.max_mtu };
            // The device is never told an MTU up to Ethernet's, so it starts, and only its longest packets are lost.
            if mtu > ETHERNET_MTU { return Err(error) } else { tracing::warn!("{error}") }
        }
        let (verifies_checksums, finishes_checksums) = if tuning.avoids_checksum_offload {
            (false, false)
        } else {
            nic.checksums.offloads(request.has_ipv6)
        };
        let vlans = if nic.filters_vlans { request.vlans.clone() } else { Vec::new() };
        let settings = ffi::Settings {
            queues: request.queues.min(capabilities.max_queues).max(1),
            ring_size: request.ring_size(),
            mtu,
            is_bond: device.is_bond(),
            verifies_checksums,
            finishes_checksums: finishes_checksums && capabilities.finishes_checksums,
            filters_vlans: !vlans.is_empty(),
        };
        // SAFETY: DPDK has started, since it has the port.
        let members = device.members().filter_map(|name| unsafe { eal::find_port(&name) }.ok()).collect();
        let setup =
            Self { id, device: device.clone(), settings, members, multicast: Vec::new(), vlans, mbufs };
        // SAFETY: the ports exist.
        setup.ports().try_for_each(|port| check(device, "watch", unsafe { ffi::lg_port_watch(port) }))?;
        Ok(setup)
    }

    fn ports(&self) -> impl Iterator<Item = u16> {
        [self.id].into_iter().chain(self.members.iter().copied())
    }

    /// The first start. Several drivers take only a power of two of queues, and fail in different ways without.
    ///
    /// # Safety
    /// The port is stopped, and no thread is in a burst on it.
    pub unsafe fn start_with_queue_fallback(&mut self) -> Result<(), DpdkError> {
        let queues = self.settings.queues;
        // SAFETY: the caller guarantees it, and a port that has failed to start is still stopped.
        unsafe {
            match self.configure().and_then(|()| self.start()) {
                Err(_) if !queues.is_power_of_two() && !self.device.is_memif() => {
                    self.settings.queues = 1 << queues.ilog2();
                    self.configure().and_then(|()| self.start())
                }
                outcome => outcome,
            }
        }
    }

    /// # Safety
    /// The port is stopped, and no thread is in a burst on it.
    pub unsafe fn configure(&mut self) -> Result<(), DpdkError> {
        let mut step = c"".as_ptr();
        // SAFETY: the caller guarantees the port's state. `step` always points to a NUL-terminated string literal.
        unsafe {
            let result =
                ffi::lg_port_configure(self.id, self.mbufs.pool.as_ptr(), &mut self.settings, &mut step);
            check(&self.device, &CStr::from_ptr(step).to_string_lossy(), result)
        }
    }

    /// # Safety
    /// The port is configured and stopped, and no thread is in a burst on it.
    pub unsafe fn start(&self) -> Result<(), DpdkError> {
        // SAFETY: the caller guarantees the port's state.
        unsafe {
            check(&self.device, START, ffi::rte_eth_dev_start(self.id))?;
            for &vlan in &self.vlans {
                // The physical function may forbid the filter, and still pass the VLAN.
                let added = ffi::rte_eth_dev_vlan_filter(self.id, vlan, 1);
                check(&self.device, &format!("add VLAN {vlan} to"), added)
                    .unwrap_or_else(|it| tracing::warn!("{it}"));
            }
            // IPv6 neighbour discovery needs multicast. A device that lacks this setting passes multicast anyway.
            ffi::rte_eth_allmulticast_enable(self.id);
        }
        self.join_groups();
        Ok(())
    }

    /// An untrusted virtual function is told that it gets all multicast, and gets only the groups that it lists. A
    /// bond does not pass the list on to its members. A device without such a list refuses it, and needs none.
    pub fn join_groups(&self) {
        for port in self.ports().filter(|_| !self.multicast.is_empty()) {
            // `rte_ether_addr` is aligned to two bytes.
            let mut groups: Vec<[u16; 3]> =
                self.multicast.iter().map(|mac| zerocopy::transmute!(mac.0)).collect();
            // SAFETY: the port exists, and only the owner of this value controls it. `groups` has that many addresses.
            unsafe { ffi::rte_eth_dev_set_mc_addr_list(port, groups.as_mut_ptr(), groups.len() as u32) };
        }
    }

    pub fn mac(&self) -> Result<Mac, DpdkError> {
        let mut mac = [0u16; 3];
        // SAFETY: the port exists, and `mac` has the size and alignment of an `rte_ether_addr`.
        check(&self.device, "read the MAC address of", unsafe {
            ffi::rte_eth_macaddr_get(self.id, &mut mac)
        })?;
        Ok(Mac(zerocopy::transmute!(mac)))
    }
}
