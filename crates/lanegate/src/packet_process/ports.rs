//! Opens the bypass ports.

use anyhow::Result;
use lanegate_engine::EthernetPort;

use super::protocol::Start;

pub fn open(request: &Start) -> Result<Vec<EthernetPort>> {
    if request.ports.is_empty() { Ok(Vec::new()) } else { open_dpdk(request) }
}

#[cfg(feature = "dpdk")]
fn open_dpdk(request: &Start) -> Result<Vec<EthernetPort>> {
    let device = |(device, config): &(String, lanegate_router::PortConfig)| {
        Ok((device.parse().map_err(|()| anyhow::anyhow!("{device} is no DPDK device"))?, config.mtu as u16))
    };
    let devices = request.ports.iter().map(device).collect::<Result<Vec<_>>>()?;
    let ports = lanegate_ports::dpdk::open(&devices, &request.eal)?.into_iter().zip(&request.ports);
    let describe =
        |(port, (name, config)): (lanegate_ports::dpdk::DpdkPort, &(String, lanegate_router::PortConfig))| {
            let device =
                lanegate_router::Device { mac: port.mac, finishes_checksums: port.finishes_checksums };
            tracing::debug!("{name}: {device:?}");
            EthernetPort { port: Box::new(port), config: config.clone(), device }
        };
    Ok(ports.map(describe).collect())
}

#[cfg(not(feature = "dpdk"))]
fn open_dpdk(_: &Start) -> Result<Vec<EthernetPort>> {
    anyhow::bail!(
        "this program was built without DPDK; build it with `make build`, or with `--features dpdk`"
    )
}
