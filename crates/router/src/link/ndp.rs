//! Neighbour discovery (NDP, RFC 4861), and the multicast listener reports (MLD, RFC 3810) without which a snooping
//! switch would not pass us solicitations.

use std::net::IpAddr;
use std::time::Duration;

use lanegate_packet::ethernet::Mac;
use lanegate_packet::ip::{self, IpHeader, IpView, Upper};
use lanegate_packet::transport::{IcmpHeader, icmp6};
use lanegate_packet::{Address, DropReason};
use zerocopy::FromBytes;

use super::{Port, link_local};
use crate::batch::Batch;
use crate::config::PortConfig;
use crate::icmp;
use crate::neighbours::Evidence;

/// NDP requires this hop limit, which proves that no router has forwarded the packet.
const LINK_TTL: u8 = 255;
const SOURCE_MAC_OPTION: u8 = 1;
const TARGET_MAC_OPTION: u8 = 2;
const ROUTER: u32 = 1 << 31;
const SOLICITED: u32 = 1 << 30;
const OVERRIDE: u32 = 1 << 29;
const ALL_NODES: Address = Address::v6(0xff02 << 112 | 1);
const ALL_LISTENER_ROUTERS: Address = Address::v6(0xff02 << 112 | 0x16);
const REPORT_GAP: Duration = Duration::from_secs(1);
/// As many multicast groups as fit a packet of IPv6's minimum MTU.
const GROUPS_PER_REPORT: usize = 60;

fn solicited_group(address: Address) -> Address {
    Address::v6(0xff02 << 112 | 0x1_ff00_0000 | u128::from(address.low_bits() & 0xff_ffff))
}

fn group_mac(group: Address) -> Mac {
    let [a, b, c, d] = group.low_bits().to_be_bytes();
    Mac([0x33, 0x33, a, b, c, d])
}

/// The groups that a port must receive for neighbour discovery. Its own come first, as a NIC's list may be short.
pub fn multicast_groups(config: &PortConfig, mac: Mac, nat_addresses: &[IpAddr]) -> Vec<Mac> {
    let all = config.addresses.iter().map(|it| it.addr()).chain(nat_addresses.iter().copied());
    let solicited: Vec<_> = all.filter(IpAddr::is_ipv6).map(|ip| solicited_group(ip.into())).collect();
    let standing =
        [ALL_NODES, solicited_group(link_local(mac))].into_iter().filter(|_| !solicited.is_empty());
    standing.chain(solicited.iter().copied()).map(group_mac).collect()
}

fn mac_option(mut options: &[u8], wanted: u8) -> Result<Option<Mac>, DropReason> {
    let mut found = None;
    while let [kind, words, ..] = *options {
        let option =
            options.split_off(..8 * usize::from(words)).filter(|_| words > 0).ok_or(DropReason::Malformed)?;
        if kind == wanted {
            found = Mac::read_from_bytes(&option[2..]).ok();
        }
    }
    Ok(found)
}

impl Port {
    /// Handles neighbour discovery and multicast listener queries. Any other ICMPv6 message gives `NotForUs`.
    pub fn on_icmpv6(
        &mut self,
        packet: &IpView,
        upper: &Upper,
        sender: Mac,
        batch: &mut Batch,
    ) -> Result<(), DropReason> {
        let (header, body) =
            IcmpHeader::read_from_prefix(packet.payload(upper)).map_err(|_| DropReason::Malformed)?;
        if !matches!(header.kind, icmp6::SOLICITATION | icmp6::ADVERTISEMENT | icmp6::LISTENER_QUERY) {
            return Err(DropReason::NotForUs);
        }
        if !packet.transport_sum(upper).is_valid() {
            return Err(DropReason::BadChecksum);
        }
        if header.kind == icmp6::LISTENER_QUERY {
            self.report_groups(batch);
            return Ok(());
        }
        let (target, options) = body.split_first_chunk().ok_or(DropReason::Malformed)?;
        let target = Address::v6(u128::from_be_bytes(*target));
        if packet.ttl() != LINK_TTL || header.code != 0 || target.is_v4() || !target.is_unicast() {
            return Err(DropReason::Malformed);
        }
        if header.kind == icmp6::SOLICITATION {
            let mac = mac_option(options, SOURCE_MAC_OPTION)?;
            return self.on_solicitation(packet, target, mac, sender, batch);
        }
        let confirms = header.parameter.get() & SOLICITED != 0;
        let may_change = header.parameter.get() & OVERRIDE != 0;
        if confirms && !packet.destination().is_unicast() {
            return Err(DropReason::Malformed);
        }
        let evidence = Evidence { may_create: false, may_change, confirms };
        self.learn(target, mac_option(options, TARGET_MAC_OPTION)?, evidence, batch);
        Ok(())
    }

    fn on_solicitation(
        &mut self,
        packet: &IpView,
        target: Address,
        mac: Option<Mac>,
        sender: Mac,
        batch: &mut Batch,
    ) -> Result<(), DropReason> {
        if !self.owns(target) {
            return Err(DropReason::NotForUs);
        }
        if packet.source().is_unicast() {
            let evidence = Evidence { may_create: true, may_change: true, confirms: false };
            self.learn(packet.source(), mac, evidence, batch);
            self.advertise(target, Some((packet.source(), sender)), batch);
        } else if packet.source() == Address::UNSPECIFIED
            && packet.destination() == solicited_group(target)
            && mac.is_none()
        {
            self.advertise(target, None, batch);
        } else {
            return Err(DropReason::Malformed);
        }
        Ok(())
    }

    /// Sends a neighbour advertisement to the host that has asked, or without one to all nodes.
    pub(super) fn advertise(&self, target: Address, asker: Option<(Address, Mac)>, batch: &mut Batch) {
        let flags = ROUTER | OVERRIDE | if asker.is_some() { SOLICITED } else { 0 };
        let to = asker.unwrap_or((ALL_NODES, group_mac(ALL_NODES)));
        self.send_ndp(IcmpHeader::new(icmp6::ADVERTISEMENT, 0, flags), target, target, to, batch);
    }

    pub(super) fn solicit(&self, target: Address, known: Option<Mac>, batch: &mut Batch) {
        let Some(source) = self.address_for(target) else { return };
        let group = solicited_group(target);
        let to = known.map_or((group, group_mac(group)), |mac| (target, mac));
        self.send_ndp(IcmpHeader::new(icmp6::SOLICITATION, 0, 0), source, target, to, batch);
    }

    fn send_ndp(
        &self,
        header: IcmpHeader,
        source: Address,
        target: Address,
        to: (Address, Mac),
        batch: &mut Batch,
    ) {
        let option = if header.kind == icmp6::SOLICITATION { SOURCE_MAC_OPTION } else { TARGET_MAC_OPTION };
        let body = [&target.bits().to_be_bytes()[..], &[option, 1], &self.device.mac.0].concat();
        let ip = IpHeader { ttl: LINK_TTL, ..IpHeader::new(source, to.0, ip::ICMPV6) };
        if let Some(mut frame) = icmp::message(&ip, header, &body, &mut batch.context)
            && ip.push(&mut frame).is_some()
        {
            self.send_ip(frame, to.1, batch);
        }
    }

    pub(super) fn report_groups(&mut self, batch: &mut Batch) {
        const EXCLUDE_NO_SOURCE: [u8; 4] = [2, 0, 0, 0];
        const ROUTER_ALERT: [u8; 8] = [ip::ICMPV6, 0, 5, 2, 0, 0, 1, 0];
        if batch.context.now < self.next_listener_report {
            return;
        }
        self.next_listener_report = batch.context.now + REPORT_GAP;
        let ours: Vec<_> = self.all_addresses().into_iter().filter(|address| !address.is_v4()).collect();
        let Some(&link_local) = ours.last() else { return };
        for addresses in ours.chunks(GROUPS_PER_REPORT) {
            let record =
                |&address| EXCLUDE_NO_SOURCE.into_iter().chain(solicited_group(address).bits().to_be_bytes());
            let records: Vec<u8> = addresses.iter().flat_map(record).collect();
            let header = IcmpHeader::new(icmp6::LISTENER_REPORT, 0, addresses.len() as u32);
            let ip = IpHeader { ttl: 1, ..IpHeader::new(link_local, ALL_LISTENER_ROUTERS, ip::ICMPV6) };
            if let Some(mut frame) = icmp::message(&ip, header, &records, &mut batch.context)
                && frame
                    .push_front(ROUTER_ALERT.len())
                    .map(|room| room.copy_from_slice(&ROUTER_ALERT))
                    .is_some()
                && (IpHeader { protocol: ip::HOP_BY_HOP, ..ip }).push(&mut frame).is_some()
            {
                self.send_ip(frame, group_mac(ALL_LISTENER_ROUTERS), batch);
            }
        }
    }
}
