//! Writes a first configuration.

use std::collections::HashSet;
use std::fs::DirBuilder;
use std::io::Write;
use std::net::Ipv4Addr;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use ipnet::{IpNet, Ipv4Net};
use zeroize::Zeroizing;

use super::peer::public_endpoint;
use crate::config::render::{Secrets, Writer};
use crate::config::{Config, ENDPOINT_NOTE, Interface, Nat, Relay, locate, values};
use crate::folder_lock::FolderLock;
use crate::host::netlink::Netlink;
use crate::link_name::LinkName;
use crate::replace_file::replace_file;

const FIRST_PORT: u16 = 51_820;

#[derive(clap::Args)]
pub struct Arguments {
    /// The link's name, for /etc/wireguard/NAME.conf, or the file to write
    #[arg(value_name = "NAME|FILE", default_value = "wg0")]
    target: PathBuf,
    /// The gateway's address inside the tunnel, with its subnet [default: a free 10.N.0.1/24]
    #[arg(long, value_name = "PREFIX", value_parser = values::prefix, value_delimiter = ',')]
    address: Vec<IpNet>,
    /// The UDP port to listen on [default: 51820, or the next that no file beside this one uses]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    port: Option<u16>,
    /// Where clients reach the gateway [default: the host's address on its default route]
    #[arg(long, value_name = "HOST[:PORT]")]
    endpoint: Option<String>,
    /// Let peers out through this link of the host, under its address
    #[arg(long, value_name = "LINK")]
    nat: Option<LinkName>,
    /// Keep peers from reaching each other
    #[arg(long)]
    isolate: bool,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let file = std::path::absolute(locate(&arguments.target))?;
    let (name, folder) = (LinkName::of_file(&file)?, file.parent().context("the file has no folder")?);
    let created = DirBuilder::new().recursive(true).mode(0o700).create(folder);
    created.with_context(|| format!("cannot create {}", folder.display()))?;
    let _lock = FolderLock::around(&file)?;
    ensure!(
        file.symlink_metadata().is_err(),
        "{} exists already; choose another name, or remove it",
        file.display()
    );

    let files = folder.read_dir()?.flatten().map(|entry| entry.path());
    let files = files.filter(|path| path.is_file() && LinkName::of_file(path).is_ok());
    let others: Vec<_> = files.filter_map(|path| Some(Config::load(&path).ok()?.0.interface)).collect();
    let used_ports: HashSet<_> = others.iter().map(|other| other.listen_port).collect();
    let free_port = (FIRST_PORT..u16::MAX).find(|port| !used_ports.contains(port));
    let listen_port = arguments.port.or(free_port).unwrap_or(FIRST_PORT);
    let addresses =
        if arguments.address.is_empty() { vec![free_subnet(&others)?] } else { arguments.address };
    let interface = Interface {
        private_key: super::random_key()?.clamped(),
        listen_port,
        addresses,
        nat: Nat { egress: arguments.nat.map(|link| link.to_string()), ..Nat::default() },
        relay: if arguments.isolate { Relay::Never } else { Relay::Off },
        ..Interface::default()
    };

    let mut text = Zeroizing::new(Vec::with_capacity(4096));
    if let Some(endpoint) = arguments.endpoint {
        let endpoint = public_endpoint(&endpoint, listen_port)?;
        writeln!(text, "# `lanegate peer add` tells clients to connect here:")?;
        writeln!(text, "# {ENDPOINT_NOTE} = {endpoint}\n")?;
    }
    Writer { out: &mut *text, secrets: Secrets::Shown }.config(&Config { interface, ..Config::default() })?;
    replace_file(&file, &text)?;
    let target = if locate(name.as_str().as_ref()) == file {
        name.to_string()
    } else {
        arguments.target.display().to_string()
    };
    super::output::print(|out| {
        writeln!(
            out,
            "Wrote {}. Let UDP port {listen_port} through your firewall, then run:",
            file.display()
        )?;
        writeln!(out, "  lanegate up {target}\n  lanegate peer add {target} phone")
    })?;
    Ok(())
}

/// A private subnet that overlaps none of the host's routes, and no other tunnel.
fn free_subnet(others: &[Interface]) -> Result<IpNet> {
    let mut used: Vec<IpNet> = others.iter().flat_map(|other| other.addresses.iter().copied()).collect();
    Netlink::open()?.routes(|route| used.extend((route.prefix.prefix_len() >= 8).then_some(route.prefix)))?;
    let in_ten = (9..=255).map(|second| Ipv4Addr::new(10, second, 0, 1));
    let candidates = in_ten.chain((9..=255).map(|third| Ipv4Addr::new(172, 29, third, 1)));
    let mut subnets = candidates.map(|address| IpNet::from(Ipv4Net::new_assert(address, 24)));
    let free = subnets.find(|subnet| !used.iter().any(|it| it.contains(subnet) || subnet.contains(it)));
    free.context("the host's routes leave no private subnet free; choose one with --address")
}
