//! Chooses the addresses at which a peer may answer pings.

use std::io::{BufReader, Write};
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use ipnet::IpNet;
use lanegate_packet::Address;
use lanegate_wireguard::PublicKey;

use crate::link_name::LinkName;
use crate::status::Peer;
use crate::wireguard::uapi::Lines;

const MAX_TARGETS: usize = 8;
const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct AllowedIps {
    of_peer: Vec<IpNet>,
    of_others: Vec<IpNet>,
}

/// A subnet's addresses, from the one that its router usually has.
fn hosts(subnet: &IpNet) -> impl Iterator<Item = IpAddr> {
    subnet.hosts().skip(usize::from(subnet.addr().is_ipv6() && subnet.prefix_len() < 127))
}

fn is_private(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => address.is_private(),
        IpAddr::V6(address) => address.is_unique_local(),
    }
}

impl AllowedIps {
    /// Asks the gateway as `wg show` does, which every release answers. That leaves IPsec tunnels out.
    pub fn ask(name: &LinkName, peer: &Peer) -> Result<Self> {
        let wanted = peer.public_key.parse::<PublicKey>().ok().map(|key| hex::encode(key.0));
        let of_peer = if wanted.is_none() { peer.access.allowed_ips.clone() } else { Vec::new() };
        let mut stream = name.connect()?.with_context(|| format!("{name} is not running"))?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        stream.write_all(b"get=1\n\n")?;
        let (mut lines, mut all, mut is_wanted) =
            (Lines::new(BufReader::new(stream)), Self { of_peer, ..Self::default() }, false);
        while let Some(line) = lines.next()? {
            match line.split_once('=') {
                Some(("public_key", key)) => is_wanted = Some(key) == wanted.as_deref(),
                Some(("allowed_ip", prefix)) if is_wanted => all.of_peer.push(prefix.parse()?),
                Some(("allowed_ip", prefix)) => all.of_others.push(prefix.parse()?),
                _ => {}
            }
        }
        Ok(all)
    }

    pub fn has_version(&self, is_v4: bool) -> bool {
        self.of_peer.iter().any(|prefix| prefix.addr().is_ipv4() == is_v4)
    }

    pub fn lead_to_peer(&self, address: IpAddr) -> bool {
        let longest =
            |all: &[IpNet]| all.iter().filter(|it| it.contains(&address)).map(IpNet::prefix_len).max();
        longest(&self.of_peer) > longest(&self.of_others)
    }

    /// The peer's single addresses. If it has none, guesses: the first two addresses of the link's subnets, and the
    /// first of each of the peer's private networks. An address on the Internet is never guessed.
    pub fn targets(&self, is_v4: bool, link_addresses: &[IpNet]) -> Vec<IpAddr> {
        let is_usable = |address: &IpAddr| {
            address.is_ipv4() == is_v4
                && Address::from(*address).is_routable()
                && link_addresses.iter().all(|own| own.addr() != *address)
        };
        let single = self.of_peer.iter().filter(|it| it.prefix_len() == it.max_prefix_len()).map(IpNet::addr);
        let mut targets: Vec<_> = single.filter(is_usable).take(MAX_TARGETS).collect();
        if targets.is_empty() {
            let on_link = link_addresses.iter().flat_map(|subnet| hosts(subnet).take(2));
            let routers = self.of_peer.iter().filter_map(|it| hosts(it).next()).filter(|it| is_private(*it));
            let guesses = on_link.chain(routers).filter(|it| is_usable(it) && self.lead_to_peer(*it));
            targets.extend(guesses.take(MAX_TARGETS));
        }
        targets.sort_unstable();
        targets.dedup();
        targets
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_addresses_that_lead_to_the_peer_are_pinged() {
        let nets = |text: &str| text.split_whitespace().map(|it| it.parse().unwrap()).collect::<Vec<IpNet>>();
        for (link, of_peer, of_others, expected) in [
            ("10.9.0.1/24", "10.2.0.0/16 10.9.0.7/32 fd09::7/128", "", "10.9.0.7 fd09::7"),
            ("10.9.0.5/24 fd09::5/64", "0.0.0.0/0 ::/0", "10.9.0.2/32", "10.9.0.1 fd09::1 fd09::2"),
            ("10.9.0.1/24", "10.9.0.0/24 10.2.0.0/16 203.0.113.0/24", "", "10.2.0.1 10.9.0.2"),
            ("10.9.0.5/32", "0.0.0.0/1 128.0.0.0/1", "", ""),
        ] {
            let allowed = AllowedIps { of_peer: nets(of_peer), of_others: nets(of_others) };
            let targets = [true, false].into_iter().flat_map(|is_v4| allowed.targets(is_v4, &nets(link)));
            assert_eq!(targets.map(|it| it.to_string()).collect::<Vec<_>>().join(" "), expected);
        }
    }
}
