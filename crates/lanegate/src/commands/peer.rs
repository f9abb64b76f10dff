//! Adds a peer to a file or removes one, and tells the running gateway.

use std::collections::BTreeSet;
use std::io::{self, IsTerminal, Write};
use std::net::{IpAddr, Ipv4Addr};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use ipnet::IpNet;
use lanegate_packet::Address;
use lanegate_router::Role;
use lanegate_wireguard::{PublicKey, SecretKey};
use qrcode::render::unicode::Dense1x2;
use qrcode::{EcLevel, QrCode};
use zeroize::Zeroizing;

use crate::config::render::{Secrets, Writer};
use crate::config::{Config, Endpoint, Interface, Peer, Source, edit, locate, values};
use crate::control::Task;
use crate::control::client::{self, Reply};
use crate::folder_lock::FolderLock;
use crate::host::netlink::Netlink;
use crate::host::plan::{dpdk_ports, inside_networks};
use crate::link_name::LinkName;

/// The clients' `PersistentKeepalive`, in seconds. It is short enough for the NAT that most clients are behind.
const CLIENT_KEEPALIVE: u16 = 25;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Add a peer, and print its client file and a QR code of it
    Add(Add),
    /// Remove a peer
    Remove {
        #[arg(value_name = "NAME|FILE")]
        target: PathBuf,
        /// The peer's name or public key
        peer: String,
    },
}

#[derive(clap::Args)]
pub struct Add {
    #[arg(value_name = "NAME|FILE")]
    target: PathBuf,
    /// What to call the peer
    #[arg(value_parser = values::name)]
    peer: String,
    /// The peer's address inside the tunnel [default: the first free one of each IP version]
    #[arg(long, value_name = "IP", value_delimiter = ',')]
    address: Vec<IpAddr>,
    /// A network behind the peer
    #[arg(long, value_name = "PREFIX", value_parser = values::prefix, value_delimiter = ',')]
    network: Vec<IpNet>,
    /// What the client sends into the tunnel [default: everything with NAT, else the tunnel's subnets and those of
    /// inside ports]
    #[arg(long, value_name = "PREFIX", value_parser = values::prefix, value_delimiter = ',')]
    route: Vec<IpNet>,
    /// A name server for the client
    #[arg(long, value_name = "IP", value_delimiter = ',')]
    dns: Vec<IpAddr>,
    /// Where the client reaches the gateway [default: as given to `init`, or the host's address]
    #[arg(long, value_name = "HOST[:PORT]")]
    endpoint: Option<String>,
    /// The peer has its own key pair; its file then lacks the PrivateKey line
    #[arg(long, value_name = "KEY")]
    public_key: Option<PublicKey>,
    /// Print no QR code
    #[arg(long)]
    no_qr: bool,
}

pub fn run(command: Command) -> Result<()> {
    let (Command::Add(Add { target, .. }) | Command::Remove { target, .. }) = &command;
    let file = std::path::absolute(locate(target))?;
    let link = LinkName::of_file(&file)?;
    let _turn = super::await_turn(&link)?;
    let lock = FolderLock::around(&file)?;
    let source = Source::read(&file)?;
    let (config, _) = source.parse()?;
    let (key, peer) = match command {
        Command::Add(arguments) => {
            add(&arguments, &source, &config).map(|peer| (peer.public_key, Some(peer)))?
        }
        Command::Remove { peer, .. } => (remove(&peer, &source, &config)?, None),
    };
    // A gateway that is saving its file needs the lock before it can answer.
    drop(lock);
    tell_gateway(&link, &file, key, peer.as_ref())
        .context("the file has the change, but the running gateway does not")
}

fn tell_gateway(link: &LinkName, file: &Path, key: PublicKey, peer: Option<&Peer>) -> Result<()> {
    let reply = match client::ask(link, Task::ReloadPeer(key, file.to_owned()))? {
        Reply::Unsupported => client::set_peer(link, &key, peer)?,
        reply => reply,
    };
    match reply {
        Reply::Done(_) => tracing::info!("{link} has the change"),
        Reply::NotRunning => tracing::info!("{link} is not running, and gets the change when it starts"),
        Reply::Unsupported => bail!("it does not answer"),
    }
    Ok(())
}

fn named(name: &str, source: &Source, config: &Config) -> Vec<PublicKey> {
    let mut keys = source.peers_noted_as(name);
    let is_meant = |peer: &&Peer| peer.name.as_deref() == Some(name) || name.parse() == Ok(peer.public_key);
    keys.extend(config.peers.iter().filter(is_meant).map(|peer| peer.public_key));
    keys.dedup();
    keys
}

fn remove(name: &str, source: &Source, config: &Config) -> Result<PublicKey> {
    match named(name, source, config)[..] {
        [key] => edit::write_atomically(&source.path, &source.without_peer(&key)).map(|()| key),
        [] => bail!("{} has no peer with that name or public key", source.path.display()),
        _ => bail!("{} has several peers of that name; give the public key instead", source.path.display()),
    }
}

fn add(arguments: &Add, source: &Source, config: &Config) -> Result<Peer> {
    let file = source.path.display();
    let gateway_key =
        config.interface.private_key.public_key().with_context(|| format!("{file} has no PrivateKey"))?;
    let name = arguments.peer.as_str();
    ensure!(named(name, source, config).is_empty(), "{file} has a peer called {name} already");
    let private_key =
        if arguments.public_key.is_some() { SecretKey::default() } else { super::random_key()?.clamped() };
    let public_key = arguments.public_key.or(private_key.public_key()).context("the new key is zero")?;
    let is_known = public_key == gateway_key || config.peers.iter().any(|peer| peer.public_key == public_key);
    ensure!(!is_known, "{file} has that public key already");

    let addresses =
        if arguments.address.is_empty() { free_addresses(config)? } else { arguments.address.clone() };
    let addresses: Vec<_> = addresses.into_iter().map(IpNet::from).collect();
    let allowed_ips: Vec<_> = addresses.iter().chain(&arguments.network).map(IpNet::trunc).collect();
    for prefix in &allowed_ips {
        if let Some(owner) = config.peers.iter().find(|peer| peer.allowed_ips.contains(prefix)) {
            bail!("{prefix} belongs to peer {}", owner.label());
        }
        let is_own = config.interface.addresses.iter().any(|own| IpNet::from(own.addr()) == *prefix);
        ensure!(!is_own, "{prefix} is the gateway's own");
    }
    let preshared_key = super::random_key()?;
    let gateway = Peer {
        preshared_key: preshared_key.clone(),
        allowed_ips: if arguments.route.is_empty() { client_routes(config) } else { arguments.route.clone() },
        endpoint: Some(find_endpoint(arguments, source, config)?),
        persistent_keepalive: CLIENT_KEEPALIVE,
        ..Peer::new(gateway_key)
    };
    let (dns_servers, mtu) = (arguments.dns.iter().map(|&ip| ip.into()).collect(), config.interface.mtu);
    let interface = Interface { private_key, addresses, dns_servers, mtu, ..Interface::default() };
    let mut client_file = Zeroizing::new(Vec::with_capacity(4096));
    let client = Config { interface, ports: vec![], peers: vec![gateway] };
    Writer { out: &mut *client_file, secrets: Secrets::Shown }.config(&client)?;

    let peer = Peer { name: Some(name.into()), preshared_key, allowed_ips, ..Peer::new(public_key) };
    let text = source.with_peer(&peer)?;
    let changed = Source::new(&source.path, text.clone())?;
    ensure!(
        named(name, &changed, &changed.parse()?.0) == [public_key],
        "the name would not read back the same; use a plainer one"
    );
    // The client's private key is stored nowhere, so the peer is added only once it has been handed over.
    let printed = io::stdout().write_all(&client_file).and_then(|()| io::stdout().flush());
    printed.context("cannot print the client's file")?;
    edit::write_atomically(&source.path, &text)?;
    if !arguments.no_qr && arguments.public_key.is_none() {
        print_qr_code(&client_file);
    }
    Ok(peer)
}

/// Prints on standard error, so that the client's file on standard output can be redirected.
fn print_qr_code(text: &[u8]) {
    let Ok(code) = QrCode::with_error_correction_level(text, EcLevel::L) else {
        return tracing::warn!("the client's file is too long for a QR code");
    };
    // Block characters draw the code's light modules. On a terminal, white on black makes sure that they are light.
    let picture =
        Zeroizing::new(code.render().dark_color(Dense1x2::Light).light_color(Dense1x2::Dark).build());
    let (start, end) = if io::stderr().is_terminal() { ("\x1b[97;40m", "\x1b[0m") } else { ("", "") };
    let _ = picture.lines().try_for_each(|line| writeln!(io::stderr(), "{start}{line}{end}"));
}

fn client_routes(config: &Config) -> Vec<IpNet> {
    // Route both IP versions even if the tunnel has only one, or the other would bypass the tunnel in the clear.
    if config.interface.nat.egress.is_some() {
        return vec![IpNet::V4(Default::default()), IpNet::V6(Default::default())];
    }
    let subnets = config.interface.addresses.iter().filter(|it| !Address::from(it.addr()).is_link_local());
    let mut routes: Vec<_> = subnets.map(IpNet::trunc).chain(inside_networks(config)).collect();
    routes.dedup();
    routes
}

/// One free address of each IP version, from the first subnet that has one left.
fn free_addresses(config: &Config) -> Result<Vec<IpAddr>> {
    let own = &config.interface.addresses;
    let mut addresses = Vec::new();
    for is_v4 in [true, false] {
        let is_usable = |it: &&IpNet| {
            it.addr().is_ipv4() == is_v4
                && it.prefix_len() < it.max_prefix_len()
                && Address::from(it.addr()).is_routable()
        };
        let subnets: Vec<_> = own.iter().filter(is_usable).collect();
        let taken = || config.prefixes().chain(own.iter().map(|address| address.addr().into()));
        if let Some(subnet) = subnets.first() {
            let free = subnets.iter().find_map(|subnet| first_free(subnet, taken()));
            addresses.push(free.with_context(|| {
                format!("{} has no free address left; widen the subnet in Address", subnet.trunc())
            })?);
        }
    }
    ensure!(
        !addresses.is_empty(),
        "Address has no subnet to pick from; give it one, like 10.9.0.1/24, or use --address"
    );
    Ok(addresses)
}

/// The subnet's lowest free address. A prefix that covers the whole subnet, such as a default route, takes none.
fn first_free(subnet: &IpNet, taken: impl Iterator<Item = IpNet>) -> Option<IpAddr> {
    let bits = |ip: IpAddr| Address::from(ip).bits();
    let within = taken.filter(|prefix| subnet.contains(prefix) && prefix.prefix_len() > subnet.prefix_len());
    let ranges: BTreeSet<_> =
        within.map(|prefix| (bits(prefix.network()), bits(prefix.broadcast()))).collect();
    let mut free = bits(subnet.network()) + u128::from(subnet.max_prefix_len() - subnet.prefix_len() > 1);
    for (first, last) in ranges {
        if first <= free {
            free = free.max(last.checked_add(1)?);
        }
    }
    let has_broadcast = subnet.addr().is_ipv4() && subnet.prefix_len() < 31;
    (free <= bits(subnet.broadcast()) - u128::from(has_broadcast)).then(|| Address::v6(free).ip())
}

pub fn public_endpoint(text: &str, port: u16) -> Result<Endpoint> {
    let with_port = || format!("{text}:{port}").parse::<Endpoint>();
    let parsed = if text.parse::<IpAddr>().is_ok() {
        with_port()
    } else {
        text.parse().or_else(|error| with_port().map_err(|_| error))
    };
    let endpoint = parsed.map_err(|error| anyhow!("--endpoint: {error}"))?;
    ensure!(endpoint.port != 0, "the file has no ListenPort, so clients cannot know the port; add one");
    Ok(endpoint)
}

fn find_endpoint(arguments: &Add, source: &Source, config: &Config) -> Result<Endpoint> {
    let port = config.interface.listen_port;
    if let Some(text) = arguments.endpoint.clone().or_else(|| source.note(edit::ENDPOINT_NOTE)) {
        return public_endpoint(&text, port);
    }
    let outside = dpdk_ports(config, Role::Outside).find_map(|port| port.addresses.first());
    // The kernel is only asked which source it would choose. Nothing is sent.
    let far_away: [IpAddr; 2] =
        [Ipv4Addr::new(203, 0, 113, 1).into(), Address::v6(0x2001_0db8 << 96 | 1).ip()];
    let source_for = |ip| Netlink::open().ok()?.route_to(ip, None, config.interface.fwmark)?.source;
    let ip = (config.interface.service_addresses.first().copied())
        .or(config.interface.failover_addresses.first().copied())
        .or(outside.map(IpNet::addr))
        .or_else(|| far_away.into_iter().find_map(source_for))
        .context("the host has no default route; say with --endpoint where clients reach it")?;
    let is_private = match ip {
        IpAddr::V4(ip) => ip.is_private() || ip.to_bits() >> 22 == 0x191,
        IpAddr::V6(ip) => ip.is_unique_local(),
    };
    if is_private {
        tracing::warn!(
            "the client is told to connect to {ip}, a private address; if it is elsewhere, use --endpoint"
        );
    }
    public_endpoint(&ip.to_string(), port)
}
