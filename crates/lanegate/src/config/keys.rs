//! Every configuration key, and the field that holds its value. A new key is declared only here.
//!
//! Reading, printing, `strip`, the restart check of `reload` and the reference manual all follow from the tables
//! below, whose form [`keys!`] describes. Keys are printed in table order. After a change, regenerate the manual:
//! `UPDATE_REFERENCE=1 cargo test --package lanegate --lib reference`.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::PathBuf;

use ipnet::IpNet;
use lanegate_engine::{Architecture, MAX_THREADS};
use lanegate_packet::ethernet::Mac;
use lanegate_ports::Tuning;
use lanegate_ports::dpdk_device::DpdkDevice;
use lanegate_router::{Forward, Policy, PortConfig, Role, Route};
use lanegate_wireguard::{PublicKey, SecretKey};

use super::reader::{PeerDraft, add_networks};
use super::schema::Property::*;
use super::schema::keys;
use super::values::{self, Endpoint, Parsed, Table, choice, number};
use super::{Client, Expiry, Hook, MIN_MTU, Stage, nat_and_policy, strip};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Interface {
    pub private_key: SecretKey,
    /// 0 lets the kernel pick a free UDP port.
    pub listen_port: u16,
    pub fwmark: u32,
    pub addresses: Vec<IpNet>,
    pub dns_servers: Vec<values::NameServer>,
    pub dns_domains: Vec<String>,
    pub mtu: Option<u16>,
    pub table: Table,
    pub hooks: Vec<Hook>,
    pub save_config: bool,
    pub cpus: BTreeSet<usize>,
    pub threads: Option<usize>,
    /// `None` means `auto`.
    pub architecture: Option<Architecture>,
    pub relay: Relay,
    pub nat: Nat,
    /// The default for peers. Each of `Permit`, `Deny` and `RateLimit` applies to the peers that do not set it.
    pub policy: Policy,
    pub listen_tcp: Option<u16>,
    pub metrics: Option<SocketAddr>,
    pub failover_addresses: BTreeSet<IpAddr>,
    pub service_addresses: BTreeSet<IpAddr>,
    pub announce_table: Option<u32>,
    pub bypasses_firewall: bool,
    /// What other programs remove from the host is not restored (`Repair = off`).
    pub only_reports_drift: bool,
    pub eal: Vec<String>,
    /// The default routes and DNS of clients' files.
    pub client: Client,
    pub audit_log: Option<PathBuf>,
    pub audits_flows: bool,
}

/// What becomes of a packet from one peer to another.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Relay {
    /// Bypass ports refuse it. Without them, the kernel decides.
    #[default]
    Off,
    On,
    Never,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Nat {
    /// The `NAT` line, which [`super::Config::nat_names`] splits. `None` means no NAT.
    pub egress: Option<String>,
    pub addresses: Vec<IpNet>,
    pub ports: Option<RangeInclusive<u16>>,
    pub forwards: Vec<Forward>,
}

keys! {
    Interface: read(draft: Interface, value, line), print(it, out);

    /// The gateway's private key, from `wg genkey`. Without one, no peer can connect until `wg set` gives one.
    PrivateKey = "KEY", default "none", [WgQuick];
        read: draft.private_key = values::key(value)?;
        print: out.secret(&it.private_key);
        strip: strip::key(value);
    /// The UDP port on which the gateway receives tunnel traffic. 0 picks a free one.
    ListenPort = "PORT", default "`0`", [WgQuick];
        read: draft.listen_port = values::udp_port(value)?;
        print: out.list((it.listen_port != 0).then_some(it.listen_port));
    /// The firewall mark of the encrypted packets that are sent through the kernel: 32 bits, decimal or `0x` hex.
    FwMark = "NUMBER|off", default "`off`", [WgQuick];
        read: draft.fwmark = values::fwmark(value)?;
        print: out.list((it.fwmark != 0).then(|| format!("{:#x}", it.fwmark)));
        strip: strip::number(value).to_lowercase();
    /// The gateway's own addresses inside the tunnel, each with the prefix length of its subnet.
    Address = "PREFIX, ...", default "none", [WgQuick, Repeats];
        read: values::add_addresses(&mut draft.addresses, value)?;
        print: out.list(&it.addresses);
        strip: strip::joined(values::spaced_list(value, strip::prefix));
    /// Name servers and search domains for the host to use while the tunnel is up. A link-local server names its link,
    /// as in `fe80::1%eth0`. Needs resolvconf(8).
    DNS = "ADDRESS|DOMAIN, ...", default "none", [WgQuick, Repeats, FreeText];
        read: values::add_dns(&mut draft.dns_servers, &mut draft.dns_domains, value)?;
        print: out.names(it.dns_servers.iter().map(ToString::to_string).chain(it.dns_domains.clone()));
        strip: strip::joined(values::spaced_list(value, strip::dns));
    /// The MTU of the tunnel's link: 68 to 65535, and at least 1280 with an IPv6 `Address`.
    MTU = "NUMBER", default "the smallest MTU towards the peers, less 80, or with `[IPsec]` less 100", [WgQuick, MayBeEmpty];
        read: draft.mtu = (!value.is_empty()).then(|| number(value, MIN_MTU..=u16::MAX)).transpose()?;
        print: out.list(it.mtu);
    /// The routing table that gets a [route](#routes) for each prefix in `AllowedIPs`. `off` adds no routes.
    Table = "auto|off|NUMBER|NAME", default "`auto`", [WgQuick, MayBeEmpty];
        read: draft.table = values::table(value)?;
        print: match &it.table {
            Table::Auto => Ok(()),
            Table::Off => out.list(["off"]),
            Table::Id(id) => out.list([id]),
            Table::Unknown(name) => out.texts([name]),
        };
        strip: strip::table(value);
    /// A hook that runs before the tunnel is set up.
    PreUp = "COMMAND", default "none", [WgQuick, Repeats, Command];
        read: draft.hooks.extend(values::hook(Stage::PreUp, line.entry)?);
        print: out.texts(it.commands(Stage::PreUp));
    /// A hook that runs after the tunnel is set up.
    PostUp = "COMMAND", default "none", [WgQuick, Repeats, Command];
        read: draft.hooks.extend(values::hook(Stage::PostUp, line.entry)?);
        print: out.texts(it.commands(Stage::PostUp));
    /// A hook that runs before the tunnel is taken down.
    PreDown = "COMMAND", default "none", [WgQuick, Repeats, Command];
        read: draft.hooks.extend(values::hook(Stage::PreDown, line.entry)?);
        print: out.texts(it.commands(Stage::PreDown));
    /// A hook that runs after the tunnel is taken down.
    PostDown = "COMMAND", default "none", [WgQuick, Repeats, Command];
        read: draft.hooks.extend(values::hook(Stage::PostDown, line.entry)?);
        print: out.texts(it.commands(Stage::PostDown));
    /// With `true`, stopping the gateway replaces the file with the running state, changes by `wg set` included.
    SaveConfig = "true|false", default "`false`", [WgQuick];
        read: draft.save_config = choice(value, &[("true", true), ("false", false)])?;
        print: out.list(it.save_config.then_some("true"));
        strip: strip::number(value).trim_end_matches('.').to_owned();
    /// The CPUs to which the [packet threads](#threads) are pinned, such as `2-5, 8`.
    CPUs = "RANGE, ...", default "not pinned", [Repeats, NeedsRestart];
        read: draft.cpus.extend(values::cpus(value)?);
        print: out.list(&it.cpus);
    /// The number of packet threads, from 1 to 64.
    Threads = "NUMBER", default "one for each of `CPUs`; else half of the usable CPUs, at most 8", [NeedsRestart];
        read: draft.threads = Some(number(value, 1..=MAX_THREADS)?);
        print: out.list(it.threads);
    /// How the packet threads [share the work](#threads).
    Architecture = "auto|single|workers|pipeline", default "`auto`", [NeedsRestart];
        read: draft.architecture = values::architecture(value)?;
        print: out.list(it.architecture.map(Architecture::name));
    /// With `on`, Lanegate itself [relays](nat-and-policy.md#relay) from peer to peer. `never` keeps peers apart.
    Relay = "on|off|never", default "`off`", [];
        read: draft.relay = choice(value, &[("on", Relay::On), ("off", Relay::Off), ("never", Relay::Never)])?;
        print: out.list((it.relay != Relay::Off).then_some(if it.relay == Relay::On { "on" } else { "never" }));
    /// Turns on [source NAT](nat-and-policy.md) on these links, such as `eth0`, or on the ports with these names.
    NAT = "NAME, ...", default "no NAT", [FreeText];
        read: draft.nat.egress = Some(values::names(value)?);
        print: out.texts(&it.nat.egress);
    /// The first uplink translates to every address in these prefixes. The limit is 256, with the ports' own.
    NATAddress = "PREFIX, ...", default "the address of the NAT's link or port", [Repeats];
        read: draft.nat.addresses.extend(nat_and_policy::nat_addresses(value)?);
        print: out.list(&it.nat.addresses);
    /// The TCP and UDP source ports that NAT translates to, such as `61000-65535`.
    NATPorts = "RANGE", default "all above 1023; on an XDP port, those above the host's ephemeral ports", [];
        read: draft.nat.ports = Some(values::range(value, 1..=u16::MAX)?);
        print: out.list(it.nat.ports.as_ref().map(nat_and_policy::show_range));
    /// Forwards a TCP or UDP port of the first NAT address to a peer, as in `tcp 8080 10.9.0.2:80`. Needs `NAT`.
    Forward = "tcp|udp PORT ADDRESS:PORT", default "none", [Repeats];
        read: nat_and_policy::add_forward(&mut draft.nat.forwards, value)?;
        print: out.lines(it.nat.forwards.iter().map(nat_and_policy::show_forward));
    /// The `Permit` rules of each peer that has none of its own.
    Permit = "RULE", default "none", [Repeats];
        read: nat_and_policy::add_rules(&mut draft.policy.permit, value)?;
        print: out.lines(it.policy.permit.iter().map(nat_and_policy::show_rule));
    /// The `Deny` rules of each peer that has none of its own.
    Deny = "RULE", default "none", [Repeats];
        read: nat_and_policy::add_rules(&mut draft.policy.deny, value)?;
        print: out.lines(it.policy.deny.iter().map(nat_and_policy::show_rule));
    /// The `RateLimit` of each peer that has none of its own.
    RateLimit = "RATE", default "no limit", [];
        read: draft.policy.bits_per_second = Some(nat_and_policy::rate(value)?);
        print: out.list(it.policy.bits_per_second.map(nat_and_policy::show_rate));
    /// The gateway also accepts [the tunnel over TCP](#the-tunnel-over-tcp) on this TCP port.
    ListenTCP = "NUMBER", default "UDP only", [];
        read: draft.listen_tcp = Some(number(value, 1..=u16::MAX)?);
        print: out.list(it.listen_tcp);
    /// Serves [Prometheus metrics](monitoring.md#metrics) over HTTP at this address, such as `127.0.0.1:9586`.
    Metrics = "ADDRESS:PORT|off", default "`off`", [];
        read: draft.metrics = values::listen_address(value)?;
        print: out.list(it.metrics);
    /// Appends [who was added, changed and connected](audit-log.md) to this file. The path must be absolute.
    AuditLog = "PATH|off", default "`off`", [FreeText];
        read: draft.audit_log = values::log_file(value)?;
        print: out.texts(it.audit_log.iter().map(|path| path.as_os_str().as_encoded_bytes()));
    /// With `on`, the `AuditLog` also gets the start and the end of each NAT mapping.
    AuditFlows = "on|off", default "`off`", [];
        read: draft.audits_flows = choice(value, &[("on", true), ("off", false)])?;
        print: out.list(it.audits_flows.then_some("on"));
    /// What clients send into the tunnel: the `AllowedIPs` of the files that [`lanegate peer`](peers.md) prints.
    ClientRoutes = "PREFIX, ...", default "all with `NAT`; else the tunnel's and inside ports' subnets", [Repeats];
        read: draft.client.read(Peer::ClientRoutes, value)?;
        print: out.list(&it.client.routes);
    /// The name servers and search domains in those files.
    ClientDNS = "ADDRESS|DOMAIN, ...", default "none", [Repeats, FreeText];
        read: draft.client.read(Peer::ClientDNS, value)?;
        print: out.names(it.client.dns.iter().cloned());
    /// The gateway is a silent [standby](how-to/failover.md) while the host has none of these addresses.
    FailoverAddress = "ADDRESS, ...", default "always active", [Repeats, NeedsRestart];
        read: draft.failover_addresses.extend(values::spaced_list(value, values::own_address)?);
        print: out.list(&it.failover_addresses);
    /// The addresses that clients send to, which all nodes of a [pool](pool.md) share.
    ServiceAddress = "ADDRESS, ...", default "none", [Repeats, NeedsRestart];
        read: draft.service_addresses.extend(values::spaced_list(value, values::own_address)?);
        print: out.list(&it.service_addresses);
    /// This routing table [tells a routing daemon](pool.md#announcing) whether the node serves, and which peers it has.
    AnnounceTable = "NUMBER", default "none", [NeedsRestart];
        read: draft.announce_table = Some(number(value, 1..=u32::MAX)?);
        print: out.list(it.announce_table);
    /// Confirms that relayed packets, and those on ports, may bypass the firewall rules that [hooks](#hooks) set.
    HostFirewall = "bypass", default "not confirmed", [];
        read: draft.bypasses_firewall = choice(value, &[("bypass", true)])?;
        print: out.list(it.bypasses_firewall.then_some("bypass"));
    /// With `off`, Lanegate's lost addresses, routes and rules are only reported, and not [restored](repair.md).
    Repair = "on|off", default "`on`", [];
        read: draft.only_reports_drift = choice(value, &[("on", false), ("off", true)])?;
        print: out.list(it.only_reports_drift.then_some("off"));
    /// Further arguments for DPDK's Environment Abstraction Layer, such as `--single-file-segments`.
    EAL = "ARGUMENT ...", default "none", [Repeats, NeedsRestart, FreeText];
        read: draft.eal.extend(values::words(&line.entry.value).into_iter().map(str::to_owned));
        print: out.texts((!it.eal.is_empty()).then(|| it.eal.join(" ")));
}

#[derive(Clone, Debug, PartialEq)]
pub struct Peer {
    pub public_key: PublicKey,
    pub name: Option<Box<str>>,
    /// The name from a `# Name = ...` comment, which keeps the file readable for wg-quick.
    pub noted_name: Option<Box<str>>,
    pub preshared_key: SecretKey,
    /// These prefixes have no host bits, and each belongs to only one peer.
    pub allowed_ips: Vec<IpNet>,
    /// These have no host bits either, but other peers may have them too.
    pub routed_ips: Vec<IpNet>,
    pub endpoint: Option<Endpoint>,
    pub policy: Option<Box<Policy>>,
    pub persistent_keepalive: u16,
    pub expires: Option<Expiry>,
    pub is_disabled: bool,
    pub client: Option<Box<Client>>,
}

impl Peer {
    pub fn new(public_key: PublicKey) -> Self {
        Self {
            public_key,
            name: None,
            noted_name: None,
            preshared_key: SecretKey::default(),
            allowed_ips: Vec::new(),
            routed_ips: Vec::new(),
            endpoint: None,
            policy: None,
            persistent_keepalive: 0,
            expires: None,
            is_disabled: false,
            client: None,
        }
    }
}

keys! {
    Peer: read(draft: PeerDraft, value, line), print(it, out);

    /// The peer's name in the status, logs and metrics, and for `lanegate peer`. It may be a [note](#notes).
    Name = "NAME", default "the public key", [FreeText, MayBeNote];
        read: draft.peer.name = Some(values::name(value)?.into());
        print: out.texts(it.name.as_deref());
    /// The peer's public key, from `wg pubkey`. It identifies the peer.
    PublicKey = "KEY", default "required", [WgQuick];
        read: draft.public_key = Some(values::key(value)?);
        print: out.list([it.public_key]);
        strip: strip::key(value);
    /// A secret from `wg genpsk` that both ends mix into the handshake, as a defence against quantum computers.
    PresharedKey = "KEY", default "none", [WgQuick];
        read: draft.peer.preshared_key = values::key(value)?;
        print: out.secret(&it.preshared_key);
        strip: strip::key(value);
    /// Packets for these prefixes go to this peer, and the peer may send only from them. `0.0.0.0/0, ::/0` is all.
    AllowedIPs = "PREFIX, ...", default "none", [WgQuick, Repeats];
        read: draft.add_allowed_ips(value, line)?;
        print: out.list(&it.allowed_ips);
        strip: strip::joined(values::list(value, strip::prefix));
    /// As `AllowedIPs`, but peers may share these prefixes, and [the kernel's next hop](routed-ips.md) chooses one.
    RoutedIPs = "PREFIX, ...", default "none", [Repeats];
        read: draft.add_routed_ips(value, line)?;
        print: out.list(&it.routed_ips);
    /// Where to reach the peer until it roams. `tcp://` selects [the tunnel over TCP](#the-tunnel-over-tcp).
    Endpoint = "[tcp://]HOST:PORT", default "the peer must connect first", [WgQuick, FreeText];
        read: draft.peer.endpoint = Some(value.parse()?);
        print: out.list(&it.endpoint);
    /// Destinations to which the peer may open connections. With any `Permit`, what matches no rule is refused.
    Permit = "RULE", default "as in `[Interface]`", [Repeats];
        read: nat_and_policy::add_rules(&mut draft.peer.policy.get_or_insert_default().permit, value)?;
        print: out.lines(it.policy.iter().flat_map(|policy| &policy.permit).map(nat_and_policy::show_rule));
    /// Destinations to which the peer may not open connections. The longest prefix decides; `Deny` wins a tie.
    Deny = "RULE", default "as in `[Interface]`", [Repeats];
        read: nat_and_policy::add_rules(&mut draft.peer.policy.get_or_insert_default().deny, value)?;
        print: out.lines(it.policy.iter().flat_map(|policy| &policy.deny).map(nat_and_policy::show_rule));
    /// The peer's bandwidth in each direction, counted on the inner packets. The excess waits briefly, or is dropped.
    RateLimit = "RATE", default "as in `[Interface]`", [];
        read: draft.peer.policy.get_or_insert_default().bits_per_second = Some(nat_and_policy::rate(value)?);
        print: out.list(it.policy.iter().filter_map(|policy| policy.bits_per_second).map(nat_and_policy::show_rate));
    /// Sends a keepalive after this many idle seconds, to hold open a NAT or firewall on the path. 25 suits most.
    PersistentKeepalive = "NUMBER|off", default "`off`", [WgQuick];
        read: draft.peer.persistent_keepalive = values::keepalive(value)?;
        print: out.list((it.persistent_keepalive != 0).then_some(it.persistent_keepalive));
    /// From this time on, the peer [cannot connect](peers.md#disabling-and-expiry). A date means its end in UTC.
    Expires = "DATE|TIME", default "never", [];
        read: draft.peer.expires = Some(value.parse()?);
        print: out.list(it.expires);
    /// With `on`, the peer cannot connect. It keeps its addresses and its other settings.
    Disabled = "on|off", default "`off`", [];
        read: draft.peer.is_disabled = choice(value, &[("on", true), ("off", false)])?;
        print: out.list(it.is_disabled.then_some("on"));
    /// The `Address` in the peer's own file. This key and the next three may be [notes](#notes).
    ClientAddress = "ADDRESS, ...", default "its single `AllowedIPs` in the tunnel's subnets", [Repeats, MayBeNote];
        read: draft.peer.client.get_or_insert_default().read(Peer::ClientAddress, value)?;
        print: out.list(it.client.iter().flat_map(|client| &client.addresses));
    /// The `AllowedIPs` in the peer's own file.
    ClientRoutes = "PREFIX, ...", default "as in `[Interface]`", [Repeats, MayBeNote];
        read: draft.peer.client.get_or_insert_default().read(Peer::ClientRoutes, value)?;
        print: out.list(it.client.iter().flat_map(|client| &client.routes));
    /// The `DNS` in the peer's own file.
    ClientDNS = "ADDRESS|DOMAIN, ...", default "as in `[Interface]`", [Repeats, FreeText, MayBeNote];
        read: draft.peer.client.get_or_insert_default().read(Peer::ClientDNS, value)?;
        print: out.names(it.client.iter().flat_map(|client| client.dns.iter().cloned()));
    /// The `Endpoint` in the peer's own file.
    ClientEndpoint = "[tcp://]HOST:PORT", default "the gateway's public endpoint", [FreeText, MayBeNote];
        read: draft.peer.client.get_or_insert_default().read(Peer::ClientEndpoint, value)?;
        print: out.list(it.client.iter().flat_map(|client| &client.endpoint));
}

/// A tunnel whose SAs an IKE daemon negotiates. Its prefixes are as a [`Peer`]'s.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct IPsec {
    pub name: Option<Box<str>>,
    pub interface_id: u32,
    pub allowed_ips: Vec<IpNet>,
    pub routed_ips: Vec<IpNet>,
    pub policy: Option<Box<Policy>>,
}

keys! {
    IPsec: read(draft: IPsec, value, line), print(it, out);

    /// The tunnel's name in the status, logs and metrics.
    Name = "NAME", default "`ipsec:` and its `InterfaceId`", [FreeText];
        read: draft.name = Some(values::name(value)?.into());
        print: out.texts(it.name.as_deref());
    /// The IKE daemon's `if_id_in` and `if_id_out` for this tunnel. No xfrm interface may have it.
    InterfaceId = "NUMBER", default "required", [];
        read: draft.interface_id = number(value, 1..=u32::MAX)?;
        print: out.list([it.interface_id]);
    /// Packets for these prefixes go into this tunnel, and the far end may send only from them.
    AllowedIPs = "PREFIX, ...", default "none", [Repeats];
        read: add_networks(&mut draft.allowed_ips, value, line)?;
        print: out.list(&it.allowed_ips);
    /// As `AllowedIPs`, but tunnels may share these prefixes, and [the kernel's next hop](routed-ips.md) chooses one.
    RoutedIPs = "PREFIX, ...", default "none", [Repeats];
        read: add_networks(&mut draft.routed_ips, value, line)?;
        print: out.list(&it.routed_ips);
    /// Destinations to which the far end may open connections, as for a `[Peer]`.
    Permit = "RULE", default "as in `[Interface]`", [Repeats];
        read: nat_and_policy::add_rules(&mut draft.policy.get_or_insert_default().permit, value)?;
        print: out.lines(it.policy.iter().flat_map(|policy| &policy.permit).map(nat_and_policy::show_rule));
    /// Destinations to which it may not.
    Deny = "RULE", default "as in `[Interface]`", [Repeats];
        read: nat_and_policy::add_rules(&mut draft.policy.get_or_insert_default().deny, value)?;
        print: out.lines(it.policy.iter().flat_map(|policy| &policy.deny).map(nat_and_policy::show_rule));
    /// The tunnel's bandwidth in each direction, counted on the inner packets.
    RateLimit = "RATE", default "as in `[Interface]`", [];
        read: draft.policy.get_or_insert_default().bits_per_second = Some(nat_and_policy::rate(value)?);
        print: out.list(it.policy.iter().filter_map(|policy| policy.bits_per_second).map(nat_and_policy::show_rate));
}

#[derive(Clone, Debug, PartialEq)]
pub struct Port {
    pub name: String,
    pub driver: Driver,
    pub tuning: Tuning,
}

/// An XDP port has few settings, as it takes its addresses, routes, neighbours and MTU from the kernel.
#[derive(Clone, Debug, PartialEq)]
pub enum Driver {
    Dpdk { device: DpdkDevice, queues: Option<u16>, router: PortConfig, host_link: Option<HostLink> },
    Xdp { link: String, role: Option<Role> },
}

/// With a host link, a DPDK port takes its addresses, routes and neighbours from the kernel too.
#[derive(Clone, Debug, PartialEq)]
pub struct HostLink {
    pub name: String,
    /// The `Role` line. Without it, the kernel's routes decide.
    pub role: Option<Role>,
}

/// A `[Port]` while it is read. `Driver` decides what the other keys mean, and may be the section's last line.
#[derive(Default)]
pub struct PortDraft {
    pub name: Option<String>,
    pub is_xdp: Option<bool>,
    pub device: Option<String>,
    pub queues: Option<u16>,
    pub host_link: Option<String>,
    pub addresses: Vec<IpNet>,
    pub role: Option<Role>,
    pub mtu: Option<usize>,
    pub vlan: Option<u16>,
    pub routes: Vec<Route>,
    pub neighbours: Vec<(IpAddr, Mac)>,
    pub tuning: Tuning,
}

impl PortDraft {
    /// Applies the defaults. It fails only if `device` does not suit the driver.
    pub fn into_driver(self, device: &str) -> Parsed<Driver> {
        let Self { is_xdp, queues, addresses, role, mtu, vlan, routes, neighbours, host_link, .. } = self;
        if is_xdp == Some(true) {
            return Ok(Driver::Xdp { link: values::link_name(device)?, role });
        }
        let host_link = host_link.map(|name| HostLink { name, role });
        let has_default_route = routes.iter().any(|route| route.prefix.prefix_len() == 0);
        let role = role.unwrap_or(if has_default_route { Role::Outside } else { Role::Inside });
        let router = PortConfig { role, mtu: mtu.unwrap_or(1500), vlan, addresses, routes, neighbours };
        Ok(Driver::Dpdk { device: values::dpdk_device(device)?, queues, router, host_link })
    }
}

keys! {
    Port: read(draft: PortDraft, value, _line), print(it, out);

    /// The port's name in the status, logs and metrics, and for `NAT`.
    Name = "NAME", default "an XDP port's link or the `HostLink`; else `port0`, `port1` and so on", [FreeText];
        read: draft.name = Some(values::name(value)?);
        print: out.texts([&it.name]);
    /// `xdp` shares a link with the kernel, by AF_XDP. `dpdk` takes a device for Lanegate alone.
    Driver = "xdp|dpdk", default "required", [];
        read: draft.is_xdp = Some(choice(value, &[("dpdk", false), ("xdp", true)])?);
        print: out.list([if it.xdp_link().is_some() { "xdp" } else { "dpdk" }]);
    /// For XDP, a link such as `eth0`. For DPDK, a [PCI address, UUID or virtual device](#dpdk-devices).
    Device = "DEVICE", default "required", [FreeText];
        read: draft.device = Some(value.to_owned());
        print: match &it.driver {
            Driver::Xdp { link, .. } => out.list([link]),
            Driver::Dpdk { device, .. } => out.texts([device.to_string()]),
        };
    /// The number of receive and transmit queues, from 1 to 64.
    Queues = "NUMBER", default "one for each thread under `workers`; else one", [DpdkOnly("ethtool -L")];
        read: draft.queues = Some(number(value, 1..=MAX_THREADS as u16)?);
        print: out.list(if let Driver::Dpdk { queues, .. } = it.driver { queues } else { None });
    /// Gives the host a [TAP device](bypass-ports.md#host-links) for this port, whose addresses and routes it follows.
    HostLink = "NAME", default "none", [];
        read: draft.host_link = Some(values::link_name(value)?);
        print: out.list(it.host_link());
    /// The port's own addresses, each with the prefix length of its subnet.
    Address = "PREFIX, ...", default "required without `HostLink`", [Repeats, DpdkOnly("ip address")];
        read: draft.addresses.extend(values::port_addresses(value)?);
        print: out.list(it.router().iter().flat_map(|router| &router.addresses));
    /// Whether hosts on this port are [trusted](#roles) to send into the tunnels (`inside`) or not (`outside`).
    Role = "inside|outside", default "`outside` if the port has a default route; else `inside`", [];
        read: draft.role = Some(choice(value, &[("inside", Role::Inside), ("outside", Role::Outside)])?);
        print: out.list(it.role().map(|role| if role == Role::Inside { "inside" } else { "outside" }));
    /// The largest IP packet on this port, from 576 to 16000 bytes.
    MTU = "NUMBER", default "`1500`", [MayBeEmpty, DpdkOnly("ip link")];
        read: draft.mtu = Some(number(value, 576..=16_000)?);
        print: out.list(it.router().map(|router| router.mtu));
    /// The port's 802.1Q tag, from 1 to 4094. Ports with different tags may share a `Device`.
    VLAN = "NUMBER", default "untagged", [DpdkOnly("ip link add ... type vlan")];
        read: draft.vlan = Some(number(value, 1..=4094)?);
        print: out.list(it.router().and_then(|router| router.vlan));
    /// The next hop of the default route, one for each IP version.
    Gateway = "ADDRESS, ...", default "none", [Repeats, DpdkOnly("ip route")];
        read: draft.routes.extend(values::list(value, values::default_route)?);
        print: out.lines(None::<&str>); // `Route` prints the default routes too, so that all routes keep their order.
    /// A static route, such as `10.20.0.0/16 via 198.51.100.9`. Without `via`, the network is directly attached.
    Route = "PREFIX [via ADDRESS]", default "none", [Repeats, DpdkOnly("ip route")];
        read: draft.routes.push(values::route(value)?);
        print: it.router().iter().flat_map(|router| &router.routes).try_for_each(|route| out.route(route));
    /// A static ARP or IPv6 neighbour entry, such as `198.51.100.9 02:00:00:00:00:09`.
    Neighbor = "ADDRESS MAC", default "none", [Repeats, DpdkOnly("ip neighbour")];
        read: draft.neighbours.push(values::neighbour(value)?);
        print: out.lines(it.router().iter().flat_map(|it| &it.neighbours).map(|(ip, mac)| format!("{ip} {mac}")));
    /// How many packets each queue's ring holds: a power of two from 64 to 32768. A DPDK device may round it. On an XDP
    /// port this is the socket's receive ring, and `ethtool -G` sets the NIC's.
    Descriptors = "NUMBER", default "`2048`; `1024` under DPDK without a NIC; `512` for XDP on over 8 queues", [];
        read: draft.tuning.descriptors = Some(values::ring_size(value)?);
        print: out.list(it.tuning.descriptors);
    /// With `always`, a thread that receives on this port never [sleeps](bypass-ports.md#polling).
    Poll = "adaptive|always", default "`adaptive`", [];
        read: draft.tuning.always_polls = choice(value, &[("adaptive", false), ("always", true)])?;
        print: out.list(it.tuning.always_polls.then_some("always"));
    /// With `off`, an XDP port copies its packets even if the driver has a zero-copy mode.
    ZeroCopy = "auto|off", default "`auto`", [];
        read: draft.tuning.avoids_zero_copy = choice(value, &[("auto", false), ("off", true)])?;
        print: out.list(it.tuning.avoids_zero_copy.then_some("off"));
    /// With `off`, the device neither checks nor computes checksums. `auto` depends on [the NIC](nics.md).
    ChecksumOffload = "auto|off", default "`auto`", [DpdkOnly("ethtool -K")];
        read: draft.tuning.avoids_checksum_offload = choice(value, &[("auto", false), ("off", true)])?;
        print: out.list(it.tuning.avoids_checksum_offload.then_some("off"));
}
