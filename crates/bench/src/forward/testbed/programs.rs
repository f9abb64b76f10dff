//! Starts a real gateway program in a network namespace, on memif or veth links, and returns its testbed.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;

use super::live::{Device, LiveTestbed, open_devices};
use crate::forward::network::{self, *};
use crate::forward::setup::{Case, Driver, Setup};
use crate::host::{Host, fresh_link_name};
use crate::wireguard;

/// Frames in flight. A TUN device queues 500 packets, and a memif 1,024.
pub const VETH_WINDOW: usize = 448;
const MEMIF_WINDOW: usize = 768;

/// A memif's DPDK device string. The gateway is the zero-copy end, so as with a NIC the other side fills its buffers.
pub fn memif(socket: &Path, id: usize, is_gateway: bool) -> String {
    let role = if is_gateway { "client,zero-copy=yes" } else { "server" };
    format!("net_memif{id},id={id},role={role},socket-abstract=no,socket={}", socket.display())
}

/// The gateway gets the last CPUs, as the load generator has the first.
fn gateway_cpus(setup: &Setup, cpus: &[usize]) -> String {
    let others = cpus.iter().skip(usize::from(cpus.len() > 1)).rev().take(setup.plan.threads());
    others.map(usize::to_string).collect::<Vec<_>>().join(",")
}

/// Whether one of `--programs` is a build of Lanegate.
pub fn is_lanegate(program: &str) -> bool {
    Path::new(program).file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"lanegate"))
}

fn start_lanegate(host: &mut Host, setup: &Setup, wan: &str, ports: &str, cpus: &[usize]) -> Result<()> {
    let mut lines = format!(
        "MTU = {}\nAddress = {}\nArchitecture = {}\nThreads = {}\n",
        setup.tunnel_mtu,
        list_of_versions(TUNNEL_ADDRESS, setup),
        setup.plan.architecture().name(),
        setup.plan.threads()
    );
    lines.extend(setup.is_pinned.then(|| format!("CPUs = {}\n", gateway_cpus(setup, cpus))));
    lines.extend((setup.role == Case::Relay).then_some("Relay = on\n"));
    let nat_ports = if setup.driver == Driver::Xdp { "1024-45000" } else { "1024-65535" };
    let nat = format!(
        "NAT = {wan}\nNATAddress = {}\nNATPorts = {nat_ports}\n",
        list_of_versions(NAT_ADDRESSES, setup)
    );
    lines.extend(setup.role.is_nat().then_some(nat));
    let log = host.folder().join("audit.jsonl");
    lines.extend(setup.audits_flows.then(|| format!("AuditLog = {}\nAuditFlows = on\n", log.display())));
    wireguard::start_build(host, &setup.program, &network::wg_config(setup, &(lines + ports))).map(drop)
}

/// `load` has the load generator's ends of the two memifs, which are numbered from `first_id`.
pub fn on_memif(
    setup: &Setup,
    load: [Device; 2],
    socket: &Path,
    first_id: usize,
    cpus: &[usize],
) -> Result<LiveTestbed> {
    let mut gateway = Host::new()?;
    let macs = Macs::default();
    let mut ports = "EAL = --single-file-segments\n".to_owned();
    for side in [INSIDE, OUTSIDE] {
        ports += &format!(
            "[Port]\nName = {}\nDriver = dpdk\nDevice = {},mac={}\nQueues = 1\nMTU = {}\nAddress = {}\n",
            ["lan", "wan"][side],
            memif(socket, first_id + side, true),
            macs.gateway[side],
            setup.link_mtu(),
            list_of_versions(port_subnet(side), setup),
        );
        ports.extend(setup.vlan(side).map(|id| format!("VLAN = {id}\n")));
        for neighbour in in_each_version(LOAD_ADDRESSES[side], setup).iter().map(IpNet::addr) {
            ports += &format!("Neighbor = {neighbour} {}\n", macs.load[side]);
            ports.extend((side == OUTSIDE).then(|| format!("Gateway = {neighbour}\n")));
        }
    }
    start_lanegate(&mut gateway, setup, "wan", &ports, cpus)?;
    Ok(LiveTestbed::new(load, vec![gateway], MEMIF_WINDOW).lossless())
}

/// What a Linux gateway needs around its tunnel, given its two links.
pub fn host_commands(links: [&str; 2], macs: &Macs) -> String {
    let mut commands = String::new();
    for (side, link) in links.into_iter().enumerate() {
        commands += &format!("ip address add {}/24 dev {link}\n", GATEWAY_ADDRESSES[side]);
        let neighbour = LOAD_ADDRESSES[side];
        commands += &format!("ip neighbour add {neighbour} lladdr {} dev {link}\n", macs.load[side]);
    }
    let next_hop = LOAD_ADDRESSES[OUTSIDE];
    commands += &format!("ip route add {SERVER} via {next_hop}\nip route add {ENDPOINTS} via {next_hop}\n");
    commands + "echo 1 > /proc/sys/net/ipv4/ip_forward\n"
}

/// A veth receives on the CPU of whoever sends, so each end would do the other's work. This gives the link a
/// kernel thread on the CPU of its own end, as a NIC's interrupt would be.
fn receive_on(host: &Host, link: &str, cpus: &str) -> Result<()> {
    host.sh(&format!(
        "unshare --mount sh -ec 'mount -t sysfs sys /sys; echo 1 > /sys/class/net/{link}/threaded'
         for name in $(grep -ls '^napi/{link}-' /proc/[0-9]*/comm); do
           taskset --pid --cpu-list {cpus} $(basename $(dirname $name))
         done"
    ))
    .map(drop)
    .context("veth links need Linux 5.13 or later here")
}

pub fn on_veth(setup: &Setup, cpus: &[usize]) -> Result<LiveTestbed> {
    let [mut gateway, load] = [Host::new()?, Host::new()?];
    let macs = Macs::default();
    // The links' names, by side. They must be unique, because `receive_on` finds the kernel's threads by them.
    let [near, far] = [(); 2].map(|()| [(); 2].map(|()| fresh_link_name()));
    for (side, (near, far)) in near.iter().zip(&far).enumerate() {
        gateway.connect(near, &load, far, setup.link_mtu())?;
        gateway.set_mac(near, macs.gateway[side]).and(load.set_mac(far, macs.load[side]))?;
        // As with a NIC: whole packets with their checksums on the wire, and the kernel may merge what arrives.
        gateway.sh(&format!("ethtool -K {near} tx off gro on"))?;
        load.sh(&format!("ethtool -K {far} tx off tso off"))?;
    }
    let [lan, wan] = near.each_ref().map(String::as_str);
    gateway.sh(&host_commands([lan, wan], &macs))?;
    let devices = load.enter(|| open_devices(&far, setup.link_mtu()))?;
    if setup.driver == Driver::Xdp {
        let ports = format!(
            "[Port]\nDriver = xdp\nDevice = {lan}\n[Port]\nDriver = xdp\nDevice = {wan}\nRole = outside\n"
        );
        start_lanegate(&mut gateway, setup, wan, &ports, cpus)?;
    } else if is_lanegate(&setup.program) {
        start_lanegate(&mut gateway, setup, wan, "", cpus)?;
    } else {
        ensure!(!setup.role.is_nat(), "{} has no NAT of its own", setup.program);
        let pinned = setup.is_pinned.then(|| gateway_cpus(setup, cpus));
        let config = network::wg_config(setup, "");
        let link = wireguard::start(&mut gateway, &setup.program, &config, pinned.as_deref())?;
        gateway.sh(&format!(
            "echo 0 | tee /proc/sys/net/ipv4/conf/*/send_redirects
             ip link set {link} mtu {} up; ip address add {TUNNEL_ADDRESS} dev {link}",
            setup.tunnel_mtu
        ))?;
    }
    for (near, far) in near.iter().zip(&far) {
        receive_on(&gateway, near, &gateway_cpus(setup, cpus))?;
        receive_on(&load, far, &cpus[0].to_string())?;
    }
    let devices = devices.try_into().ok().context("two links were opened")?;
    Ok(LiveTestbed::new(devices, vec![gateway, load], VETH_WINDOW))
}
