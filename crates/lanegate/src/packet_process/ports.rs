//! Opens the bypass ports.

use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result};
use lanegate_engine::{EngineConfig, XdpSupport};
use lanegate_ports::{StatsReader, xdp};
use lanegate_router::DeviceInfo;
use rustix::net::SendFlags;

use super::protocol::{MAX_WISH_LEN, OpenPort, PortDevice, Start, Wish};

/// For each port of one driver, in order.
type Found = Vec<(DeviceInfo, OpenPort)>;

/// Takes its own from the end of `descriptors`. There is a gauge for each device.
pub fn open(
    request: &Start,
    descriptors: &mut Vec<OwnedFd>,
    layout: &mut EngineConfig,
) -> Result<(Vec<OpenPort>, Vec<StatsReader>)> {
    let mut stats_readers = Vec::new();
    let mut xdp = open_xdp(request, descriptors, layout, &mut stats_readers)?.into_iter();
    let mut dpdk = open_dpdk(request, layout, &mut stats_readers)?.into_iter();
    let found = request.ports.iter().filter_map(|(device, config)| {
        let (device, port) = if device.xdp().is_some() { xdp.next() } else { dpdk.next() }?;
        tracing::debug!("{device:?}");
        layout.ports.push((config.clone(), device));
        Some(port)
    });
    Ok((found.collect(), stats_readers))
}

fn open_xdp(
    request: &Start,
    descriptors: &mut Vec<OwnedFd>,
    layout: &mut EngineConfig,
    stats_readers: &mut Vec<StatsReader>,
) -> Result<Found> {
    let ports = request.ports.iter().filter_map(|(device, _)| match device {
        PortDevice::Xdp(request, mac) => Some((request.clone(), *mac)),
        PortDevice::Dpdk { .. } => None,
    });
    let (requests, macs): (Vec<_>, Vec<_>) = ports.unzip();
    if requests.is_empty() {
        return Ok(Vec::new());
    }
    let mut next = || descriptors.pop().context("a descriptor for XDP is missing");
    let (wishes, echo_ids, sockets) = (next()?, next()?, next()?);
    // A wish that finds no room is made again a second later.
    let ask = Box::new(move |port, address| {
        if let Ok(wish) = postcard::to_slice::<Wish>(&(port, address), &mut [0; MAX_WISH_LEN]) {
            let _ = rustix::net::send(&wishes, wish, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        }
    });
    let echo_ids =
        lanegate_sys::memory::shared_counters(echo_ids.as_fd()).context("cannot map an XDP table")?;
    layout.xdp_support = Some(XdpSupport { ask, echo_ids });
    let opened = xdp::open(&requests, sockets, request.plan.queues(), request.plan.held_frames())?;
    let describe =
        |((xdp::Opened { queues, is_zero_copy, read_stats }, request), mac): ((_, &xdp::Request), _)| {
            let index = layout.devices.len();
            let port = OpenPort { device: index, queues: queues.len(), is_zero_copy };
            stats_readers.push(read_stats);
            layout.devices.push(queues);
            (DeviceInfo { index, mac, finishes_checksums: false, kernel_link: Some(request.link) }, port)
        };
    Ok(opened.into_iter().zip(&requests).zip(macs).map(describe).collect())
}

#[cfg(feature = "dpdk")]
fn open_dpdk(
    request: &Start,
    layout: &mut EngineConfig,
    stats_readers: &mut Vec<StatsReader>,
) -> Result<Found> {
    use lanegate_ports::dpdk;

    // Ports with different VLAN tags share a device, which then needs the most that any of them does.
    let (mut devices, mut indices) = (Vec::<dpdk::Request>::new(), Vec::new());
    for (device, config) in &request.ports {
        let PortDevice::Dpdk { name, queues } = device else { continue };
        let device = name.parse().map_err(|()| anyhow::anyhow!("{name} is no DPDK device"))?;
        let index = devices.iter().position(|known| known.device == device).unwrap_or_else(|| {
            devices.push(dpdk::Request { device, mtu: 0, queues: 1 });
            devices.len() - 1
        });
        let known = &mut devices[index];
        (known.mtu, known.queues) = (known.mtu.max(config.mtu as u16), known.queues.max(*queues));
        indices.push(index);
    }
    if devices.is_empty() {
        return Ok(Vec::new());
    }
    let opened = dpdk::open(&devices, request.plan.held_frames(), &request.eal)?;
    let describe = |index: usize| {
        let dpdk::Opened { ref queues, mac, finishes_checksums, .. } = opened[index];
        let device =
            DeviceInfo { index: layout.devices.len() + index, mac, finishes_checksums, kernel_link: None };
        let port = OpenPort { device: device.index, queues: queues.len(), is_zero_copy: true };
        (device, port)
    };
    let found = indices.into_iter().map(describe).collect();
    for device in opened {
        layout.devices.push(device.queues);
        stats_readers.push(device.read_stats);
    }
    Ok(found)
}

#[cfg(not(feature = "dpdk"))]
fn open_dpdk(request: &Start, _: &mut EngineConfig, _: &mut Vec<StatsReader>) -> Result<Found> {
    anyhow::ensure!(
        request.ports.iter().all(|(device, _)| device.xdp().is_some()),
        "this program was built without DPDK; build it with `make build`, or with `--features dpdk`"
    );
    Ok(Vec::new())
}
