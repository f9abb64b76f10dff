//! The keys of `[Port]`.

use std::net::IpAddr;

use ipnet::IpNet;
use lanegate_packet::ethernet::Mac;
use lanegate_ports::dpdk_device::DpdkDevice;
use lanegate_router::{PortConfig, Role, Route};

use super::Lines;
use crate::config::Port;
use crate::config::keys::Key;
use crate::config::problem::{Problems, quoted};
use crate::config::values::{self, Parsed};

const MAX_PORTS: usize = 32;
/// Of addresses, of routes and of neighbours.
const MAX_ENTRIES: usize = 4096;
const DEFAULT_MTU: usize = 1500;

#[derive(Default)]
pub struct PortDraft {
    name: Option<String>,
    device: Option<DpdkDevice>,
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
            Key::Driver => values::choice(value, &[("dpdk", ())])?,
            Key::Device => {
                let cure = "write a PCI address like 0000:03:00.0, or a virtual device like net_af_packet0,iface=eth1";
                self.device =
                    Some(value.parse().map_err(|()| format!("{} is no DPDK device; {cure}", quoted(value)))?);
            }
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
            Key::Queues => values::choice(value, &[("1", ())])?,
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
        for (key, example) in
            [(Key::Driver, "dpdk"), (Key::Device, "0000:03:00.0"), (Key::Address, "198.51.100.2/24")]
        {
            if lines.find(key).is_none() {
                problems.error(
                    lines.header,
                    format!("this port has no {0}; add a line like `{0} = {example}`", key.name()),
                );
            }
        }
        let Self { name, device, role, mtu, vlan, addresses, routes, neighbours } = self;
        let has_default_route = routes.iter().any(|route| route.prefix.prefix_len() == 0);
        let role = role.unwrap_or(if has_default_route { Role::Outside } else { Role::Inside });
        let router =
            PortConfig { role, mtu: mtu.unwrap_or(DEFAULT_MTU), vlan, addresses, routes, neighbours };
        Some(Port { name: name.unwrap_or_else(|| format!("port{earlier_ports}")), device: device?, router })
    }
}
