//! The keys of `[Port]`.

use std::net::IpAddr;

use ipnet::IpNet;
use lanegate_engine::MAX_THREADS;
use lanegate_packet::ethernet::Mac;
use lanegate_router::{PortConfig, Role, Route};

use super::Lines;
use crate::config::keys::Key;
use crate::config::problem::{Problems, quoted};
use crate::config::syntax::squeeze;
use crate::config::values::{self, Parsed};
use crate::config::{Driver, Port};
use crate::link_name::LinkName;

const MAX_PORTS: usize = 32;
/// Of addresses, of routes and of neighbours.
const MAX_ENTRIES: usize = 4096;
const DEFAULT_MTU: usize = 1500;

/// What an XDP port takes from the kernel, and how to set it there.
const KERNEL_S: [(Key, &str); 7] = [
    (Key::Address, "ip address"),
    (Key::Gateway, "ip route"),
    (Key::Route, "ip route"),
    (Key::Neighbor, "ip neighbour"),
    (Key::MTU, "ip link"),
    (Key::VLAN, "ip link add ... type vlan"),
    (Key::Queues, "ethtool -L"),
];

#[derive(Default)]
pub struct PortDraft {
    name: Option<String>,
    is_xdp: Option<bool>,
    /// The driver, which says how to read it, may come later.
    device: Option<String>,
    queues: Option<u16>,
    role: Option<Role>,
    mtu: Option<usize>,
    vlan: Option<u16>,
    addresses: Vec<IpNet>,
    routes: Vec<Route>,
    neighbours: Vec<(IpAddr, Mac)>,
}

impl PortDraft {
    pub fn set(&mut self, key: Key, value: &str) -> Parsed<()> {
        match key {
            Key::Name => self.name = Some(values::name(value)?),
            Key::Driver => self.is_xdp = Some(values::choice(value, &[("dpdk", false), ("xdp", true)])?),
            Key::Device => self.device = Some(value.to_owned()),
            Key::Address if values::list(value, values::prefix)?.is_empty() => {
                return Err("there is no address; write one like 198.51.100.2/24".into());
            }
            Key::Address => self.addresses.extend(values::list(value, values::prefix)?),
            Key::Gateway => {
                let default_route =
                    |via: IpAddr| Route { prefix: IpNet::new_assert(via, 0).trunc(), via: Some(via) };
                self.routes.extend(values::list(value, values::address)?.into_iter().map(default_route));
            }
            Key::Role => {
                self.role =
                    Some(values::choice(value, &[("inside", Role::Inside), ("outside", Role::Outside)])?)
            }
            Key::MTU => self.mtu = Some(values::number(value, 576..=16_000)?),
            Key::VLAN => self.vlan = Some(values::number(value, 1..=4094)?),
            Key::Queues => self.queues = Some(values::number(value, 1..=MAX_THREADS as u16)?),
            Key::Route => self.routes.push(values::route(value)?),
            Key::Neighbor => self.neighbours.push(values::neighbour(value)?),
            _ => unreachable!("{key:?} is no key of [Port]"),
        }
        if self.addresses.len().max(self.routes.len()).max(self.neighbours.len()) > MAX_ENTRIES {
            return Err(format!("the limit is {MAX_ENTRIES} for one port"));
        }
        Ok(())
    }

    pub fn finish(self, earlier_ports: usize, lines: &Lines, problems: &mut Problems) -> Option<Port> {
        if earlier_ports == MAX_PORTS {
            problems.error(lines.header, format!("the limit is {MAX_PORTS} ports"));
            return None;
        }
        let needed: &[_] = match self.is_xdp {
            None => &[(Key::Driver, "xdp"), (Key::Device, "eth0")],
            Some(true) => &[(Key::Device, "eth0")],
            Some(false) => &[(Key::Device, "0000:03:00.0"), (Key::Address, "198.51.100.2/24")],
        };
        for (key, example) in needed.iter().filter(|(key, _)| lines.find(*key).is_none()) {
            let fault = format!("this port has no {0}; add a line like `{0} = {example}`", key.name());
            problems.error(lines.header, fault);
        }
        let (name, device) = (self.name.clone(), self.device.clone()?);
        let driver = if self.is_xdp? { self.xdp(&device, lines, problems) } else { self.dpdk(&device) };
        let driver =
            driver.map_err(|fault| problems.error(lines.of(Key::Device), format!("Device: {fault}"))).ok()?;
        let name = name.unwrap_or_else(|| match &driver {
            Driver::Xdp { link, .. } => link.clone(),
            Driver::Dpdk { .. } => format!("port{earlier_ports}"),
        });
        Some(Port { name, driver })
    }

    fn xdp(self, device: &str, lines: &Lines, problems: &mut Problems) -> Parsed<Driver> {
        for (key, line, command) in KERNEL_S.iter().filter_map(|(key, it)| Some((key, lines.find(*key)?, it)))
        {
            let cure = format!("remove the line, and set it with `{command}`");
            problems.error(line, format!("an XDP port takes its {} from the kernel; {cure}", key.name()));
        }
        let link: LinkName = squeeze(device)
            .parse()
            .map_err(|_| format!("{} is not the name of a link; write one like eth0", quoted(device)))?;
        Ok(Driver::Xdp { link: link.to_string(), role: self.role })
    }

    fn dpdk(self, device: &str) -> Parsed<Driver> {
        let cure =
            "write a PCI address like 0000:03:00.0, or a virtual device like net_af_packet0,iface=eth1";
        let device = device.parse().map_err(|()| format!("{} is no DPDK device; {cure}", quoted(device)))?;
        let Self { role, mtu, vlan, addresses, routes, neighbours, queues, .. } = self;
        let has_default_route = routes.iter().any(|route| route.prefix.prefix_len() == 0);
        let role = role.unwrap_or(if has_default_route { Role::Outside } else { Role::Inside });
        let router =
            PortConfig { role, mtu: mtu.unwrap_or(DEFAULT_MTU), vlan, addresses, routes, neighbours };
        Ok(Driver::Dpdk { device, queues, router })
    }
}
