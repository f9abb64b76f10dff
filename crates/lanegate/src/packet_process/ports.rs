//! Opens the bypass ports.

use anyhow::Result;
use lanegate_engine::Layout;

use super::protocol::Start;

#[cfg(feature = "dpdk")]
pub fn open(request: &Start, layout: &mut Layout) -> Result<()> {
    // Ports with different VLAN tags share a device, which then needs the largest of their MTUs.
    let (mut devices, mut indices) = (Vec::new(), Vec::new());
    for (text, config) in &request.ports {
        let device = text.parse().map_err(|()| anyhow::anyhow!("{text} is no DPDK device"))?;
        let index = devices.iter().position(|(known, _)| *known == device).unwrap_or_else(|| {
            devices.push((device, 0));
            devices.len() - 1
        });
        devices[index].1 = u16::max(devices[index].1, config.mtu as u16);
        indices.push(index);
    }
    let opened = lanegate_ports::dpdk::open(&devices, &request.eal)?;
    for ((text, config), index) in request.ports.iter().zip(indices) {
        let (mac, finishes_checksums) = (opened[index].mac, opened[index].finishes_checksums);
        let device = lanegate_router::Device { index, mac, finishes_checksums };
        tracing::debug!("{text}: {device:?}");
        layout.ports.push((config.clone(), device));
    }
    layout.devices.extend(opened.into_iter().map(|port| Box::new(port) as _));
    Ok(())
}

#[cfg(not(feature = "dpdk"))]
pub fn open(_: &Start, _: &mut Layout) -> Result<()> {
    anyhow::bail!(
        "this program was built without DPDK; build it with `make build`, or with `--features dpdk`"
    )
}
