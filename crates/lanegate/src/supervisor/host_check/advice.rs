//! What would make the gateway faster on this host.

use std::net::Ipv4Addr;
use std::path::Path;

use anyhow::Result;
use lanegate_aead::Kernel;
use lanegate_ports::nics::{self, Xdp};
use lanegate_ports::pci;

use super::Check;
use super::ports::Layout;
use crate::config::Driver;
use crate::host::xdp::XdpLink;

/// An address that stands for the internet in a route lookup. No packet is sent to it.
const FAR_ADDRESS: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 254);

impl Check<'_> {
    pub(super) fn advise(&mut self, layout: &Layout) -> Result<()> {
        let mut advice = Vec::new();
        if let Some(threads) = &layout.threads {
            advice.push(format!("it would run with {}", threads.summary));
            advice.extend(threads.warning.clone());
        }
        let (threads, cipher) = (layout.plan().threads(), Kernel::choose().kernel.name());
        if cipher == Kernel::LIBRARY.name() {
            advice.push(
                "the cipher uses no SIMD code, which may be slow; `lanegate-bench aead` measures the choices"
                    .into(),
            );
        }
        for link in &layout.xdp_links {
            let is_native = link.may_be_native() && link.known_mode() != Some(Xdp::Absent);
            advice.extend(link.advice(is_native, threads).into_iter().chain(link.too_few_queues(threads)));
        }
        for port in &self.config.ports {
            let Driver::Dpdk { device, .. } = &port.driver else { continue };
            if device.is_af_packet() {
                advice.push(format!(
                    "{} is slower than the kernel path, and is for trying ports out",
                    device.name()
                ));
            }
            let note = pci::nic(Path::new("/"), device).filter(|nic| !nic.dpdk_note.is_empty());
            advice.extend(note.map(|nic| format!("{} ({}): {}", device.name(), nic.title, nic.dpdk_note)));
        }
        if self.config.ports.is_empty() {
            advice.extend(self.driver_advice()?);
        } else if self.config.interface.cpus.is_empty() {
            advice.extend(layout.machine.cpus_for(threads).map(|cpus| {
                format!(
                    "packet threads that move between CPUs lose packets at high rates; add `CPUs = {cpus}`"
                )
            }));
        }
        self.report.advice.extend(advice);
        Ok(())
    }

    /// For a file without ports: whether the uplink would be faster as one.
    fn driver_advice(&mut self) -> Result<Option<String>> {
        let route = self.netlink.route_to(FAR_ADDRESS.into(), None, self.config.interface.fwmark);
        let Some(index) = route.and_then(|route| route.link) else { return Ok(None) };
        let Some(link) = self.netlink.link_at(index)?.and_then(|it| XdpLink::find(&it.name).ok()) else {
            return Ok(None);
        };
        let (name, nic) = (&link.name, nics::of_kernel_driver(link.driver_name()));
        Ok(Some(match nic.filter(|nic| nic.native_xdp().is_some()) {
            Some(nic) => format!(
                "the uplink {name} ({}) has native XDP, which is faster for small packets; to use it, \
                 add a [Port] with `Driver = xdp` and `Device = {name}`",
                nic.title
            ),
            None => format!("the kernel path suits the uplink {name}, which is not known to have native XDP"),
        }))
    }
}
