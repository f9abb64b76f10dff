//! `lanegate status --probe`: pings a peer through its tunnel, to find the largest packet that gets there and back.
//!
//! The command itself sends the pings, into the gateway's TUN link. So they take the way of the host's own packets on
//! every driver, the supervisor reads no packet, and the gateway may be of an older release.

mod ping;
mod targets;

use std::net::IpAddr;

use anyhow::{Context, Result, bail};
use ipnet::IpNet;

use self::ping::Pinger;
use self::targets::AllowedIps;
use crate::host::netlink::Netlink;
use crate::link_name::LinkName;
use crate::status::{Peer, Probe};

struct Route<'a> {
    link: &'a LinkName,
    mtu: usize,
    /// The link's own addresses.
    addresses: Vec<IpNet>,
    allowed_ips: AllowedIps,
}

/// One probe for each IP version that the peer has, or only of `wanted` if that is given.
pub fn run(name: &LinkName, peer: &Peer, wanted: Option<IpAddr>) -> Result<Vec<Probe>> {
    let mut netlink = Netlink::open()?;
    let link = netlink.link(name.as_str())?.with_context(|| {
        format!(
            "cannot probe, as this network namespace has no link called {name}; run the command in the link's"
        )
    })?;
    let addresses = netlink.addresses()?.into_iter().filter(|(index, _)| *index == link.index);
    let route = Route {
        link: name,
        mtu: link.mtu as usize,
        addresses: addresses.map(|(_, address)| address).collect(),
        allowed_ips: AllowedIps::ask(name, peer)?,
    };
    let versions: Vec<_> = match wanted {
        Some(address) if route.allowed_ips.lead_to_peer(address) => vec![address.is_ipv4()],
        Some(address) => bail!("{address} does not lead to this peer; name an address from its AllowedIPs"),
        None => [true, false].into_iter().filter(|is_v4| route.allowed_ips.has_version(*is_v4)).collect(),
    };
    if versions.is_empty() {
        bail!("cannot probe, as the peer has no AllowedIPs; give it an address");
    }
    // Both IP versions run at once, as each may have to wait for a peer that does not answer.
    Ok(std::thread::scope(|scope| {
        let route = &route;
        let threads: Vec<_> =
            versions.into_iter().map(|is_v4| scope.spawn(move || route.probe(is_v4, wanted))).collect();
        threads.into_iter().filter_map(|thread| thread.join().ok()).collect()
    }))
}

impl Route<'_> {
    fn probe(&self, is_v4: bool, wanted: Option<IpAddr>) -> Probe {
        let (mtu, found) = (self.mtu, self.find_largest(is_v4, wanted));
        let message = match &found {
            Ok((address, largest)) if *largest == mtu => {
                format!("packets of {mtu} bytes, the link's MTU, get through to {address} and back")
            }
            Ok((address, largest)) => format!(
                "the largest packet that gets through to {address} and back has {largest} bytes, but the link's MTU is \
                 {mtu}: an MTU black hole; set `MTU = {largest}` on both sides"
            ),
            Err(cause) => format!("cannot tell: {cause:#}"),
        };
        let (address, largest_packet) = found.ok().unzip();
        Probe { ip_version: if is_v4 { 4 } else { 6 }, address, mtu, largest_packet, message }
    }

    fn find_largest(&self, is_v4: bool, wanted: Option<IpAddr>) -> Result<(IpAddr, usize)> {
        let targets = wanted.map_or_else(|| self.allowed_ips.targets(is_v4, &self.addresses), |it| vec![it]);
        if targets.is_empty() {
            bail!("its AllowedIPs show no address to ping; name one with --to");
        }
        let mut pinger = Pinger::open(self.link, is_v4)?;
        let Some(target) = pinger.first_to_answer(&targets)? else {
            let targets: Vec<_> = targets.iter().map(IpAddr::to_string).collect();
            bail!(
                "even small pings to {} get no reply; the peer must be connected, answer pings, and have our address \
                 in its AllowedIPs, or else name another address with --to",
                targets.join(", ")
            );
        };
        let (mut passing, mut failing, mut len) = (ping::SMALL_LEN, self.mtu + 1, self.mtu);
        while passing + 1 < failing {
            *(if pinger.gets_through(target, len)? { &mut passing } else { &mut failing }) = len;
            len = passing.midpoint(failing);
        }
        Ok((target, passing))
    }
}
