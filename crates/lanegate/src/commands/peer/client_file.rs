//! The file that a peer's client needs, and its QR code.

use std::cell::OnceCell;
use std::io::{self, IsTerminal, Write};
use std::net::{IpAddr, Ipv4Addr};

use anyhow::Result;
use ipnet::IpNet;
use lanegate_packet::Address;
use lanegate_router::Role;
use lanegate_wireguard::{PublicKey, SecretKey};
use qrcode::render::unicode::Dense1x2;
use qrcode::{EcLevel, QrCode};
use zeroize::Zeroizing;

use crate::commands::failure::ErrorWord;
use crate::config::render::{Secrets, Writer};
use crate::config::{Client, Config, ENDPOINT_NOTE, Endpoint, Interface, Peer, Source, values};
use crate::host::netlink::Netlink;
use crate::host::plan::{dpdk_ports, inside_networks};

/// The clients' `PersistentKeepalive`, in seconds. It is short enough for the NAT that most clients are behind.
const CLIENT_KEEPALIVE: u16 = 25;

pub struct ClientFiles<'a> {
    source: &'a Source,
    config: &'a Config,
    gateway_key: Option<PublicKey>,
    default_endpoint: OnceCell<Endpoint>,
}

/// The peer's single addresses in the tunnel's subnets, or if it has none there, all of its single addresses.
pub fn default_addresses(interface: &Interface, allowed_ips: &[IpNet]) -> Vec<IpAddr> {
    let single = allowed_ips.iter().filter(|it| it.prefix_len() == it.max_prefix_len()).map(IpNet::addr);
    let (inside, others): (Vec<_>, _) =
        single.partition(|ip| interface.addresses.iter().any(|it| it.contains(ip)));
    if inside.is_empty() { others } else { inside }
}

/// The addresses that the peer's client gives its own link.
pub fn addresses(interface: &Interface, peer: &Peer) -> Vec<IpAddr> {
    let given = peer.client.iter().map(|client| client.addresses.clone()).find(|it| !it.is_empty());
    given.unwrap_or_else(|| default_addresses(interface, &peer.allowed_ips))
}

fn default_routes(config: &Config) -> Vec<IpNet> {
    // Route both IP versions even if the tunnel has only one, or the other would bypass the tunnel in the clear.
    if config.interface.nat.egress.is_some() {
        return vec![IpNet::V4(Default::default()), IpNet::V6(Default::default())];
    }
    let subnets = config.interface.addresses.iter().filter(|it| !Address::from(it.addr()).is_link_local());
    let mut routes: Vec<_> = subnets.map(IpNet::trunc).chain(inside_networks(config)).collect();
    routes.dedup();
    routes
}

/// The peer's client settings, with the defaults for what it lacks. The endpoint may still be missing.
pub fn settings(config: &Config, peer: &Peer) -> Client {
    let (own, defaults) = (peer.client.as_deref().cloned().unwrap_or_default(), &config.interface.client);
    let routes = [own.routes, defaults.routes.clone()].into_iter().find(|routes| !routes.is_empty());
    Client {
        addresses: addresses(&config.interface, peer),
        routes: routes.unwrap_or_else(|| default_routes(config)),
        dns: if own.dns.is_empty() { defaults.dns.clone() } else { own.dns },
        endpoint: own.endpoint,
    }
}

/// A warning for each name server that the client would not reach through the tunnel.
pub fn dns_warnings(client: &Client) -> impl Iterator<Item = String> {
    let servers = client.dns.iter().filter_map(|item| Some(values::dns(item).ok()??.address));
    servers.filter(|ip| !client.routes.iter().any(|route| route.contains(ip))).map(|ip| {
        format!("the name server {ip} is outside the client's routes, so its queries go past the tunnel; add it to --route")
    })
}

impl<'a> ClientFiles<'a> {
    pub fn new(source: &'a Source, config: &'a Config) -> Self {
        Self {
            source,
            config,
            gateway_key: config.interface.private_key.public_key(),
            default_endpoint: OnceCell::new(),
        }
    }

    /// An unset `private_key` is left out.
    pub fn text(&self, peer: &Peer, private_key: SecretKey) -> Result<Zeroizing<String>> {
        let no_key =
            || ErrorWord::InvalidFile.because(format!("{} has no PrivateKey", self.source.path.display()));
        let (gateway_key, client) = (self.gateway_key.ok_or_else(no_key)?, settings(self.config, peer));
        let gateway = Peer {
            preshared_key: peer.preshared_key.clone(),
            allowed_ips: client.routes,
            endpoint: Some(client.endpoint.map_or_else(|| self.default_endpoint(), Ok)?),
            persistent_keepalive: CLIENT_KEEPALIVE,
            ..Peer::new(gateway_key)
        };
        let (addresses, mtu) =
            (client.addresses.into_iter().map(Into::into).collect(), self.config.interface.mtu);
        let mut interface = Interface { private_key, addresses, mtu, ..Interface::default() };
        values::add_dns(&mut interface.dns_servers, &mut interface.dns_domains, &client.dns.join(","))
            .map_err(anyhow::Error::msg)?;
        let mut writer = Writer { out: Vec::with_capacity(1024), secrets: Secrets::Shown };
        writer.config(&Config { interface, peers: vec![gateway], ..Config::default() })?;
        Ok(Zeroizing::new(String::from_utf8(writer.out)?))
    }

    fn default_endpoint(&self) -> Result<Endpoint> {
        if let Some(known) = self.default_endpoint.get() {
            return Ok(known.clone());
        }
        let host = self.source.note(ENDPOINT_NOTE).map_or_else(|| own_address(self.config), Ok)?;
        let endpoint = public_endpoint(&host, self.config.interface.listen_port)?;
        Ok(self.default_endpoint.get_or_init(|| endpoint).clone())
    }
}

pub fn public_endpoint(text: &str, port: u16) -> Result<Endpoint> {
    let with_port = || format!("{text}:{port}").parse::<Endpoint>();
    let parsed = if text.parse::<IpAddr>().is_ok() {
        with_port()
    } else {
        text.parse().or_else(|error| with_port().map_err(|_| error))
    };
    let endpoint = parsed.map_err(|error| ErrorWord::Usage.because(format!("--endpoint: {error}")))?;
    let no_port = || "the file has no ListenPort, so clients cannot know the port; add one".into();
    ErrorWord::NoEndpoint.unless(endpoint.port != 0, no_port).map(|()| endpoint)
}

/// The address of the gateway that clients are most likely to reach.
fn own_address(config: &Config) -> Result<String> {
    let outside = dpdk_ports(config, Role::Outside).find_map(|port| port.addresses.first());
    // The kernel is only asked which source it would choose. Nothing is sent.
    let far_away: [IpAddr; 2] =
        [Ipv4Addr::new(203, 0, 113, 1).into(), Address::v6(0x2001_0db8 << 96 | 1).ip()];
    let source_for = |ip| Netlink::open().ok()?.route_to(ip, None, config.interface.fwmark)?.source;
    let ip = (config.interface.service_addresses.first().copied())
        .or(config.interface.failover_addresses.first().copied())
        .or(outside.map(IpNet::addr))
        .or_else(|| far_away.into_iter().find_map(source_for))
        .ok_or_else(|| {
            ErrorWord::NoEndpoint
                .because("the host has no default route; say with --endpoint where clients reach it")
        })?;
    let is_private = match ip {
        // The second is 100.64.0.0/10, the shared space of carrier-grade NAT.
        IpAddr::V4(ip) => ip.is_private() || ip.to_bits() >> 22 == 0x191,
        IpAddr::V6(ip) => ip.is_unique_local(),
    };
    if is_private {
        tracing::warn!(
            "the client is told to connect to {ip}, a private address; if it is elsewhere, use --endpoint"
        );
    }
    Ok(ip.to_string())
}

/// Prints on standard error, so that the client's file on standard output can be redirected.
pub fn print_qr_code(text: &[u8]) {
    let Ok(code) = QrCode::with_error_correction_level(text, EcLevel::L) else {
        return tracing::warn!("the client's file is too long for a QR code");
    };
    // Block characters draw the code's light modules. On a terminal, white on black makes sure that they are light.
    let picture =
        Zeroizing::new(code.render().dark_color(Dense1x2::Light).light_color(Dense1x2::Dark).build());
    let (start, end) = if io::stderr().is_terminal() { ("\x1b[97;40m", "\x1b[0m") } else { ("", "") };
    let _ = picture.lines().try_for_each(|line| writeln!(io::stderr(), "{start}{line}{end}"));
}
