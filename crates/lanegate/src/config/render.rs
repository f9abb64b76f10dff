//! A configuration as text, in one canonical form that reads back as the same.

use std::fmt::Display;
use std::io::{self, Write};

use lanegate_engine::Architecture;
use lanegate_router::{Policy, Role};
use lanegate_wireguard::SecretKey;

use super::problem::{is_base64, may_hold_key};
use super::role_values::{protocol_name, show_range, show_rate, show_rule};
use super::{Config, Driver, Interface, Peer, Port, Stage, Table};

#[derive(Clone, Copy, PartialEq)]
pub enum Secrets {
    Hidden,
    Shown,
}

const HIDDEN: &str = "(hidden)";
const KEY_DIGITS: usize = 43;

pub struct Writer<W> {
    pub out: W,
    pub secrets: Secrets,
}

impl<W: Write> Writer<W> {
    pub fn config(&mut self, config: &Config) -> io::Result<()> {
        self.interface(&config.interface)?;
        config.ports.iter().try_for_each(|port| self.port(port))?;
        config.peers.iter().try_for_each(|peer| self.peer(peer))?;
        self.out.flush()
    }

    /// Writes nothing for no items.
    fn list(&mut self, key: &str, items: impl IntoIterator<Item = impl Display>) -> io::Result<()> {
        let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
        if items.is_empty() { Ok(()) } else { writeln!(self.out, "{key} = {}", items.join(", ")) }
    }

    fn secret(&mut self, key: &str, secret: &SecretKey) -> io::Result<()> {
        match self.secrets {
            _ if !secret.is_set() => Ok(()),
            Secrets::Hidden => writeln!(self.out, "{key} = {HIDDEN}"),
            Secrets::Shown => writeln!(self.out, "{key} = {}", *secret.expose_base64()),
        }
    }

    /// Free text, such as a command, may have a key in it.
    fn text(&mut self, key: &str, text: &[u8]) -> io::Result<()> {
        write!(self.out, "{key} = ")?;
        for part in text.split_inclusive(|byte| !is_base64(char::from(*byte))) {
            let is_key = self.secrets == Secrets::Hidden
                && ((part.len() > KEY_DIGITS && part.ends_with(b"=")) || may_hold_key(part));
            self.out.write_all(if is_key { HIDDEN.as_bytes() } else { part })?;
        }
        writeln!(self.out)
    }

    fn interface(&mut self, interface: &Interface) -> io::Result<()> {
        writeln!(self.out, "[Interface]")?;
        self.secret("PrivateKey", &interface.private_key)?;
        self.list("ListenPort", (interface.listen_port != 0).then_some(interface.listen_port))?;
        self.list("FwMark", (interface.fwmark != 0).then(|| format!("{:#x}", interface.fwmark)))?;
        self.list("Address", &interface.addresses)?;
        let hides = self.secrets == Secrets::Hidden;
        let shown =
            |it: &String| if hides && may_hold_key(it.as_bytes()) { HIDDEN.into() } else { it.clone() };
        self.list(
            "DNS",
            interface
                .dns_servers
                .iter()
                .map(ToString::to_string)
                .chain(interface.dns_domains.iter().map(shown)),
        )?;
        self.list("MTU", interface.mtu)?;
        match interface.table {
            Table::Auto => {}
            Table::Off => self.list("Table", ["off"])?,
            Table::Id(id) => self.list("Table", [id])?,
        }
        for stage in [Stage::PreUp, Stage::PostUp, Stage::PreDown, Stage::PostDown] {
            let mut hooks = interface.hooks.iter().filter(|hook| hook.stage == stage);
            hooks.try_for_each(|hook| self.text(&format!("{stage:?}"), &hook.command))?;
        }
        self.list("SaveConfig", interface.save_config.then_some("true"))?;
        self.list("CPUs", &interface.cpus)?;
        self.list("Threads", interface.threads)?;
        self.list("Architecture", interface.architecture.map(Architecture::name))?;
        self.list("Relay", interface.relays.then_some("on"))?;
        interface.nat.exit.iter().try_for_each(|exit| self.text("NAT", exit.as_bytes()))?;
        self.list("NATAddress", &interface.nat.addresses)?;
        self.list("NATPorts", interface.nat.ports.as_ref().map(show_range))?;
        for forward in &interface.nat.forwards {
            writeln!(
                self.out,
                "Forward = {} {} {}",
                protocol_name(forward.protocol),
                forward.port,
                forward.target
            )?;
        }
        self.policy(&interface.policy)?;
        self.list("ListenTCP", interface.listen_tcp)?;
        self.list("Metrics", interface.metrics)?;
        self.list("FailoverAddress", &interface.failover_addresses)?;
        self.list("HostFirewall", interface.bypasses_firewall.then_some("bypass"))?;
        if interface.eal.is_empty() { Ok(()) } else { self.text("EAL", interface.eal.join(" ").as_bytes()) }
    }

    fn policy(&mut self, policy: &Policy) -> io::Result<()> {
        policy.permit.iter().try_for_each(|rule| self.list("Permit", [show_rule(rule)]))?;
        policy.deny.iter().try_for_each(|rule| self.list("Deny", [show_rule(rule)]))?;
        self.list("RateLimit", policy.bits_per_second.map(show_rate))
    }

    fn port(&mut self, Port { name, driver }: &Port) -> io::Result<()> {
        writeln!(self.out, "\n[Port]")?;
        self.text("Name", name.as_bytes())?;
        let role_name = |role: Role| if role == Role::Inside { "inside" } else { "outside" };
        let (device, queues, router) = match driver {
            Driver::Dpdk { device, queues, router } => (device, queues, router),
            Driver::Xdp { link, role } => {
                writeln!(self.out, "Driver = xdp\nDevice = {link}")?;
                return self.list("Role", role.map(role_name));
            }
        };
        writeln!(self.out, "Driver = dpdk\nDevice = {device}")?;
        self.list("Queues", queues)?;
        self.list("Address", &router.addresses)?;
        self.list("Role", [role_name(router.role)])?;
        self.list("MTU", [router.mtu])?;
        self.list("VLAN", router.vlan)?;
        for route in &router.routes {
            match route.via {
                Some(via) if route.prefix.prefix_len() == 0 => self.list("Gateway", [via])?,
                Some(via) => writeln!(self.out, "Route = {} via {via}", route.prefix)?,
                None => self.list("Route", [route.prefix])?,
            }
        }
        router.neighbours.iter().try_for_each(|(ip, mac)| writeln!(self.out, "Neighbor = {ip} {mac}"))
    }

    pub fn peer(&mut self, peer: &Peer) -> io::Result<()> {
        writeln!(self.out, "\n[Peer]")?;
        peer.name.iter().try_for_each(|name| self.text("Name", name.as_bytes()))?;
        self.list("PublicKey", [peer.public_key])?;
        self.secret("PresharedKey", &peer.preshared_key)?;
        self.list("AllowedIPs", &peer.allowed_ips)?;
        self.list("Endpoint", &peer.endpoint)?;
        peer.policy.iter().try_for_each(|policy| self.policy(policy))?;
        self.list(
            "PersistentKeepalive",
            (peer.persistent_keepalive != 0).then_some(peer.persistent_keepalive),
        )
    }
}
