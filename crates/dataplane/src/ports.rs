//! Opens the bypass ports.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result};
use lanegate_engine::{EngineConfig, FrameSender, MirrorSupport};
use lanegate_packet::Address;
use lanegate_packet::tunnel::ControlPlane;
use lanegate_ports::dpdk_request::Request;
use lanegate_ports::xdp::EarlyFragments;
use lanegate_ports::{DeviceControl, tap, xdp};
use lanegate_router::{DeviceInfo, PortConfig};
use rustix::net::SendFlags;

use crate::devices::Devices;
use crate::messages::{MAX_NEIGHBOUR_REQUEST_LEN, NeighbourRequest, OpenPort, PortDevice, StartRequest};

pub const NO_DPDK: &str =
    "this program was built without DPDK; build it with `make build`, or with `--features dpdk`";

/// The opened ports of one driver in the file's order, and its devices.
type Opened = (Vec<(DeviceInfo, OpenPort)>, Vec<Box<dyn DeviceControl>>);

pub struct Ports {
    pub open: Vec<OpenPort>,
    pub devices: Devices,
    pub xdp: Option<XdpParts>,
}

pub struct XdpParts {
    pub early_fragments: EarlyFragments,
    /// The supervisor keeps these for the next packet process.
    pub descriptors: Vec<OwnedFd>,
}

/// Takes the ports' descriptors from the end of `descriptors`.
pub fn open(
    request: &StartRequest,
    descriptors: &mut Vec<OwnedFd>,
    engine: &mut EngineConfig,
) -> Result<Ports> {
    if request.ports.iter().any(|(device, _)| device.mirrored_link().is_some()) {
        let resolve_neighbour = neighbour_resolver(descriptors.pop().context("a descriptor is missing")?);
        engine.mirror_support = Some(MirrorSupport { resolve_neighbour, echo_ids: None });
    }
    let ((xdp, mut controls), xdp_parts) = open_xdp(request, descriptors, engine)?;
    let (dpdk, dpdk_controls) = open_dpdk(request, engine)?;
    controls.extend(dpdk_controls);
    let (mut xdp, mut dpdk, mut open) = (xdp.into_iter(), dpdk.into_iter(), Vec::new());
    let has_host_link =
        |(device, _): &&(PortDevice, _)| matches!(device, PortDevice::Dpdk { host_link: Some(_), .. });
    let first_tap = descriptors.len().saturating_sub(request.ports.iter().filter(has_host_link).count());
    let mut taps = descriptors.split_off(first_tap).into_iter();
    for (requested, config) in &request.ports {
        let next = if requested.xdp().is_some() { xdp.next() } else { dpdk.next() };
        let (mut device, mut port) = next.context("a port has not been opened")?;
        if let PortDevice::Dpdk { host_link: Some(link), .. } = *requested {
            let (queue, control) = tap::open(taps.next().context("a TAP device is missing")?)?;
            let index = engine.devices.len();
            (device.kernel_link, device.host_link, port.host_link) =
                (Some(link), Some(index), Some((device.mac, index)));
            engine.devices.push(vec![queue]);
            controls.push(control);
        }
        tracing::debug!("{device:?}");
        engine.ports.push((config.clone(), device));
        open.push(port);
    }
    Ok(Ports { open, devices: Devices::new(controls, engine.ports.clone()), xdp: xdp_parts })
}

/// A request that finds the socket full is lost, but the router repeats it a second later.
fn neighbour_resolver(socket: OwnedFd) -> Box<dyn Fn(u16, Address) + Send + Sync> {
    Box::new(move |port, address| {
        let mut buffer = [0; MAX_NEIGHBOUR_REQUEST_LEN];
        if let Ok(bytes) = postcard::to_slice::<NeighbourRequest>(&(port, address), &mut buffer) {
            let _ = rustix::net::send(&socket, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        }
    })
}

/// Starts a thread that gives the engine the fragments that have overtaken their packet's first one. They are rare, so
/// the workers do not poll for them.
pub fn pass_on_early_fragments<C: ControlPlane>(
    mut fragments: EarlyFragments,
    request: &StartRequest,
    ports: &[OpenPort],
    sender: FrameSender<C>,
) -> Result<()> {
    let links =
        request.ports.iter().zip(ports).filter_map(|((it, _), port)| Some((it.xdp()?.link, port.device)));
    let devices: HashMap<u32, usize> = links.collect();
    let pass_on = move || loop {
        let frames = fragments.receive().into_iter();
        sender.send(frames.filter_map(|(link, frame)| Some((*devices.get(&link)?, frame))).collect());
    };
    std::thread::Builder::new()
        .name("fragments".into())
        .spawn(pass_on)
        .map(drop)
        .context("cannot start a thread")
}

fn open_xdp(
    request: &StartRequest,
    descriptors: &mut Vec<OwnedFd>,
    engine: &mut EngineConfig,
) -> Result<(Opened, Option<XdpParts>)> {
    let ports = request.ports.iter().filter_map(|(device, _)| match device {
        PortDevice::Xdp(request, mac) => Some((request.clone(), *mac)),
        PortDevice::Dpdk { .. } => None,
    });
    let (requests, macs): (Vec<_>, Vec<_>) = ports.unzip();
    if requests.is_empty() {
        return Ok(Default::default());
    }
    let mut next = || descriptors.pop().context("a descriptor for XDP is missing");
    let (early_fragments, echo_ids, sockets) = (next()?, next()?, next()?);
    let echo_ids =
        lanegate_sys::memory::map_bpf_counters(echo_ids.as_fd()).context("cannot map an XDP table")?;
    engine.mirror_support.iter_mut().for_each(|support| support.echo_ids = Some(echo_ids));
    let mut opened = if request.adopted_xdp.is_empty() {
        xdp::open(&requests, sockets, request.plan.queues(), request.plan.held_frames())?
    } else {
        let count = 1 + requests.iter().map(|it| usize::from(it.queues)).sum::<usize>();
        let adopted = descriptors.split_off(descriptors.len().saturating_sub(count));
        xdp::adopt(&requests, &request.adopted_xdp, sockets, adopted)?
    };
    let descriptors = opened.iter_mut().flat_map(|it| std::mem::take(&mut it.descriptors)).collect();
    let describe = |((opened, request), mac): ((xdp::Opened, &xdp::LinkSpec), _)| {
        let index = engine.devices.len();
        let xdp::Opened { is_zero_copy, layout, .. } = opened;
        let port = OpenPort {
            device: index,
            queues: opened.queues.len(),
            is_zero_copy,
            xdp_layout: Some(layout),
            host_link: None,
        };
        engine.devices.push(opened.queues);
        let device = DeviceInfo {
            index,
            mac,
            finishes_checksums: false,
            kernel_link: Some(request.link),
            host_link: None,
        };
        ((device, port), opened.control)
    };
    let opened = opened.into_iter().zip(&requests).zip(macs).map(describe).unzip();
    Ok((opened, Some(XdpParts { early_fragments: EarlyFragments::open(early_fragments)?, descriptors })))
}

/// One request for each DPDK device, and for each DPDK port the index of its request. Ports with different VLAN tags
/// share a device, which gets the most that any of them asks for.
pub fn dpdk_requests(ports: &[(PortDevice, PortConfig)]) -> Result<(Vec<Request>, Vec<usize>)> {
    let (mut requests, mut indices) = (Vec::<Request>::new(), Vec::new());
    for (device, config) in ports {
        let PortDevice::Dpdk { name, queues, tuning, host_link } = device else { continue };
        let device = name.parse().map_err(|()| anyhow::anyhow!("{name} is no DPDK device"))?;
        let index = requests.iter().position(|known| known.device == device).unwrap_or_else(|| {
            requests.push(Request::new(device, 0));
            requests.len() - 1
        });
        let known = &mut requests[index];
        (known.mtu, known.queues) = (known.mtu.max(config.mtu as u16), known.queues.max(*queues));
        known.vlans.extend(config.vlan);
        known.has_ipv6 |=
            host_link.is_some() || config.addresses.iter().any(|address| address.addr().is_ipv6());
        known.tuning.descriptors = known.tuning.descriptors.max(tuning.descriptors);
        known.tuning.always_polls |= tuning.always_polls;
        known.tuning.avoids_checksum_offload |= tuning.avoids_checksum_offload;
        indices.push(index);
    }
    Ok((requests, indices))
}

#[cfg(feature = "dpdk")]
fn open_dpdk(request: &StartRequest, engine: &mut EngineConfig) -> Result<Opened> {
    use lanegate_ports::dpdk;

    let (devices, indices) = dpdk_requests(&request.ports)?;
    if devices.is_empty() {
        return Ok(Opened::default());
    }
    if devices.iter().any(|it| it.device.is_nic()) {
        // A NIC's threads nap for some tens of microseconds, to which the kernel would add up to 50 by default.
        rustix::thread::set_current_timer_slack(std::num::NonZeroU64::new(1000))?;
    }
    let opened = dpdk::open(&devices, request.plan.held_frames(), &request.eal)?;
    let describe = |index: usize| {
        let dpdk::Opened { ref queues, mac, finishes_checksums, .. } = opened[index];
        let index = engine.devices.len() + index;
        let port = OpenPort {
            device: index,
            queues: queues.len(),
            is_zero_copy: true,
            xdp_layout: None,
            host_link: None,
        };
        (DeviceInfo { index, mac, finishes_checksums, kernel_link: None, host_link: None }, port)
    };
    let ports = indices.into_iter().map(describe).collect();
    let (queues, controls): (Vec<_>, _) = opened.into_iter().map(|it| (it.queues, it.control)).unzip();
    engine.devices.extend(queues);
    Ok((ports, controls))
}

#[cfg(not(feature = "dpdk"))]
fn open_dpdk(request: &StartRequest, _: &mut EngineConfig) -> Result<Opened> {
    anyhow::ensure!(request.ports.iter().all(|(device, _)| device.xdp().is_some()), NO_DPDK);
    Ok(Opened::default())
}
