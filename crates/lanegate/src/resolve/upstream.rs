//! Finds the name servers of the network that the host is on, and asks them outside the tunnel.
//!
//! While a tunnel that carries the host's DNS is down, the system's resolver cannot look up that tunnel's endpoint. Its
//! queries, and those of a local stub such as systemd-resolved, go into the tunnel or are refused. Ours have the
//! underlay's fwmark, so the routing rules let them out as they do the tunnel's datagrams, and nothing else.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use anyhow::{Result, anyhow};
use resolv_conf::ScopedIp;

use super::Scopes;
use super::query::Server;
use crate::config::Interface;
use crate::config::values::NameServer;

const RESOLV_CONF: &str = "/etc/resolv.conf";
/// Where systemd-resolved, NetworkManager and Debian's dnsmasq list the servers that their local stubs forward to.
const BEHIND_STUBS: [&str; 3] = [
    "/run/systemd/resolve/resolv.conf",
    "/run/NetworkManager/no-stub-resolv.conf",
    "/run/dnsmasq/resolv.conf",
];
/// Where Debian's resolvconf and the versions of openresolv keep each link's servers, even while `DNS` overrides them.
const RESOLVCONF_RECORDS: [&str; 3] =
    ["/run/resolvconf/interface", "/run/resolvconf/interfaces", "/run/resolvconf/keys"];
const DNS_PORT: u16 = 53;
/// Each server that does not answer delays a lookup, so no more than these are asked.
const MAX_SERVERS: usize = 8;

/// A file in the format of resolv.conf(5).
#[derive(Clone, Default)]
pub struct ResolvConf(resolv_conf::Config);

impl From<&[u8]> for ResolvConf {
    /// Lines that make no sense are skipped, as the C library does.
    fn from(text: &[u8]) -> Self {
        Self(resolv_conf::Config::parse_with_errors(text).0)
    }
}

impl fmt::Display for ResolvConf {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(out)
    }
}

impl ResolvConf {
    pub fn of_host() -> Self {
        Self::read(Path::new(RESOLV_CONF))
    }

    /// A file that cannot be read names no server.
    fn read(path: &Path) -> Self {
        Self::from(&fs::read(path).unwrap_or_default()[..])
    }

    fn servers(&self) -> impl Iterator<Item = NameServer> {
        self.0.nameservers.iter().map(|server| match server {
            ScopedIp::V4(ip) => NameServer::from(IpAddr::V4(*ip)),
            ScopedIp::V6(ip, zone) => NameServer { address: IpAddr::V6(*ip), zone: zone.clone() },
        })
    }

    /// The full names that `name` may stand for, in the order in which to try them. `skipped` are search domains.
    fn full_names(&self, name: &str, skipped: &[String]) -> Vec<String> {
        if let Some(absolute) = name.strip_suffix('.') {
            return vec![absolute.into()];
        }
        let domains = self.0.get_last_search_or_domain().filter(|it| *it != "." && !skipped.contains(it));
        let mut names: Vec<_> = domains.map(|it| format!("{name}.{}", it.trim_end_matches('.'))).collect();
        let goes_first = name.matches('.').count() >= self.0.ndots as usize;
        names.insert(if goes_first { 0 } else { names.len() }, name.into());
        names
    }
}

/// What a lookup outside the tunnel needs to know.
#[derive(Clone)]
pub struct Upstream {
    mark: u32,
    /// The host's resolv.conf from before the tunnel came up. `DNS` or a hook may have replaced it since.
    original: ResolvConf,
    tunnel_servers: Vec<NameServer>,
    tunnel_domains: Vec<String>,
}

impl Upstream {
    pub fn new(mark: u32, original: ResolvConf, interface: &Interface) -> Self {
        let (tunnel_servers, tunnel_domains) = (interface.dns_servers.clone(), interface.dns_domains.clone());
        Self { mark, original, tunnel_servers, tunnel_domains }
    }

    /// Each server once, with the file that names it. The files are read anew, as the host may have changed networks.
    fn servers(&self) -> Vec<(NameServer, ResolvConf)> {
        let records = RESOLVCONF_RECORDS.iter().flat_map(fs::read_dir).flatten().flatten();
        let paths =
            [RESOLV_CONF].iter().chain(&BEHIND_STUBS).map(PathBuf::from).chain(records.map(|it| it.path()));
        let mut servers = Vec::<(NameServer, ResolvConf)>::new();
        for file in paths.map(|path| ResolvConf::read(&path)).chain([self.original.clone()]) {
            for server in file.servers().filter(|it| !self.tunnel_servers.contains(it)) {
                if servers.iter().all(|(known, _)| *known != server) {
                    servers.push((server, file.clone()));
                }
            }
        }
        // The servers of `DNS` come last. Only those that are public can be reached without the tunnel.
        servers.extend(self.tunnel_servers.iter().map(|server| (server.clone(), ResolvConf::default())));
        servers.retain(|(server, _)| !server.address.is_loopback() && !server.address.is_unspecified());
        servers.truncate(MAX_SERVERS);
        servers
    }

    /// Asks one server after another. A server that does not know the name may be another VPN's, so the next is asked
    /// too.
    pub fn addresses(&self, name: &str) -> Result<Vec<IpAddr>> {
        let mut failures = Vec::new();
        for (server, file) in self.servers() {
            match self.ask(&server, &file, name) {
                Ok(found) if found.is_empty() => failures.push(format!("{server} does not know the name")),
                Ok(found) => return Ok(found),
                Err(error) => failures.push(format!("{server}: {error:#}")),
            }
        }
        let why = if failures.is_empty() { "no name server is known".into() } else { failures.join(", ") };
        Err(anyhow!(why))
    }

    fn ask(&self, server: &NameServer, file: &ResolvConf, name: &str) -> Result<Vec<IpAddr>> {
        let address = match (server.address, &server.zone) {
            (IpAddr::V6(ip), Some(zone)) => {
                SocketAddrV6::new(ip, DNS_PORT, 0, Scopes::default().index(zone)?).into()
            }
            (ip, _) => SocketAddr::new(ip, DNS_PORT),
        };
        let server = Server { address, mark: self.mark, needs_tcp: file.0.use_vc };
        let mut answers =
            file.full_names(name, &self.tunnel_domains).into_iter().map(|it| server.addresses(&it));
        answers.find(|answer| !answer.as_ref().is_ok_and(Vec::is_empty)).unwrap_or(Ok(Vec::new()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn search_domains_apply_as_in_the_c_library_except_for_the_tunnels_own() {
        let file =
            ResolvConf(resolv_conf::Config::parse("search corp.example lan.\noptions ndots:2").unwrap());
        let names = |name| file.full_names(name, &["corp.example".into()]);
        assert_eq!(names("vpn.a"), ["vpn.a.lan", "vpn.a"]);
        assert_eq!(names("vpn.a.example"), ["vpn.a.example", "vpn.a.example.lan"]);
        assert_eq!(names("vpn."), ["vpn"]);
    }
}
