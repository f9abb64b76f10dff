//! The link layer of one bypass port: its addresses and routes, Ethernet headers, and neighbour resolution.

mod arp;
mod ndp;

use std::time::Duration;

use lanegate_packet::ethernet::{self, EthernetHeader, Mac, VlanTag};
use lanegate_packet::ip::{self, IpView};
use lanegate_packet::{Address, DropReason, Frame, Time, TokenBucket};
use zerocopy::IntoBytes;

pub use self::ndp::multicast_groups;
use crate::Origin;
use crate::batch::{Batch, Notice};
use crate::config::{DeviceInfo, PortConfig, Route};
use crate::forward::HostLinkLimits;
use crate::neighbours::{Due, Evidence, Neighbours, Report};
use crate::prefix::PrefixTable;

/// How often a new address is announced, and how far apart (RFC 5227, section 2.3).
const ANNOUNCEMENTS: u8 = 2;
const ANNOUNCEMENT_GAP: Duration = Duration::from_secs(2);
/// The rate limit for passing unsolicited ARP and NDP about unknown neighbours on to the other workers.
const UNSOLICITED_INTERVAL: Duration = Duration::from_millis(1);
const UNSOLICITED_BURST: u32 = 256;

pub struct Port {
    /// The port's position in the configuration.
    pub index: u16,
    pub config: PortConfig,
    pub device: DeviceInfo,
    /// The number by which a `Path` names this port.
    pub link: u32,
    /// The configured addresses, followed by a link-local one if the port has IPv6 and is not mirrored.
    addresses: Vec<Address>,
    /// The NAT's addresses on this port that are not in `addresses`, sorted.
    nat_addresses: Vec<Address>,
    next_listener_report: Time,
    routes: PrefixTable<Option<Address>>,
    pub neighbours: Neighbours,
    unsolicited_limit: TokenBucket,
    pub host_link_limits: HostLinkLimits,
    /// Whether this router announces the addresses. Only one worker's does, and on a mirrored port the kernel does.
    announces: bool,
    announcements_left: u8,
    next_announcement: Time,
}

/// The link-local address with a modified EUI-64 identifier (RFC 4291, appendix A).
fn link_local(Mac([a, b, c, d, e, f]): Mac) -> Address {
    Address::v6(0xfe80 << 112 | u128::from(u64::from_be_bytes([a ^ 2, b, c, 0xff, 0xfe, d, e, f])))
}

impl Port {
    pub fn new(index: u16, config: PortConfig, device: DeviceInfo, link: u32, is_announcer: bool) -> Self {
        let announces = is_announcer && device.kernel_link.is_none();
        let mut port = Self {
            index,
            config: config.clone(),
            device,
            link,
            addresses: Vec::new(),
            nat_addresses: Vec::new(),
            next_listener_report: Time::default(),
            routes: PrefixTable::default(),
            neighbours: Neighbours::default(),
            unsolicited_limit: TokenBucket::default(),
            host_link_limits: HostLinkLimits::default(),
            announces,
            announcements_left: if announces { ANNOUNCEMENTS } else { 0 },
            next_announcement: Time::default(),
        };
        port.configure(config);
        port
    }

    pub fn configure(&mut self, config: PortConfig) {
        self.addresses = config.addresses.iter().map(|address| address.addr().into()).collect();
        if !self.is_mirrored() && self.addresses.iter().any(|address| !address.is_v4()) {
            self.addresses.push(link_local(self.device.mac));
        }
        for &(ip, mac) in &config.neighbours {
            self.neighbours.insert_static(ip.into(), mac);
        }
        self.config = config;
        self.routes = PrefixTable::default();
        for route in self.all_routes() {
            self.routes.insert(route.prefix, route.via.map(Address::from));
        }
    }

    /// Whether the port copies a kernel link's addresses and routes, as with XDP. The kernel then does ARP and NDP.
    #[inline]
    pub fn is_mirrored(&self) -> bool {
        self.device.kernel_link.is_some()
    }

    /// The configured routes, then the connected subnets. A mirrored port has its subnets among the kernel's routes.
    pub fn all_routes(&self) -> Vec<Route> {
        let subnets = self
            .config
            .addresses
            .iter()
            .filter(|_| !self.is_mirrored())
            .map(|&prefix| Route { prefix, via: None });
        self.config.routes.iter().copied().chain(subnets).collect()
    }

    /// Makes the port answer ARP and NDP for the NAT's addresses, and announce them.
    pub fn set_nat_addresses(&mut self, mut addresses: Vec<Address>) {
        addresses.retain(|address| !self.addresses.contains(address));
        addresses.sort_unstable();
        if !addresses.is_empty() && addresses != self.nat_addresses && self.announces {
            (self.announcements_left, self.next_listener_report) = (ANNOUNCEMENTS, Time::default());
        }
        self.nat_addresses = addresses;
    }

    /// The NAT's addresses and the port's own. The link-local address, if there is one, is last.
    pub fn all_addresses(&self) -> Vec<Address> {
        [&self.nat_addresses[..], &self.addresses].concat()
    }

    #[inline]
    pub fn owns(&self, address: Address) -> bool {
        self.addresses.contains(&address) || self.nat_addresses.binary_search(&address).is_ok()
    }

    pub fn next_hop(&self, destination: Address) -> Option<Address> {
        if destination.is_link_local() {
            return Some(destination);
        }
        self.routes.lookup(destination).map(|route| route.value.unwrap_or(destination))
    }

    fn is_gateway(&self, address: Address) -> bool {
        self.config.routes.iter().any(|route| route.via == Some(address.ip()))
    }

    /// Our source address towards `other`: one on its subnet, else of its IP version and scope, else of its version.
    pub fn address_for(&self, other: Address) -> Option<Address> {
        let on_subnet = self.config.addresses.iter().find(|subnet| subnet.contains(&other.ip()));
        let of_version = || self.addresses.iter().copied().filter(|ours| ours.is_v4() == other.is_v4());
        let in_scope = || of_version().find(|ours| ours.is_link_local() == other.is_link_local());
        on_subnet.map(|subnet| subnet.addr().into()).or_else(in_scope).or_else(|| of_version().next())
    }

    #[inline(always)]
    pub fn send_frame(&self, mut frame: Frame, destination: Mac, mut ethertype: u16, batch: &mut Batch) {
        if let Some(id) = self.config.vlan {
            let tag = VlanTag {
                priority_and_id: id.into(),
                ethertype: std::mem::replace(&mut ethertype, ethernet::VLAN).into(),
            };
            match frame.push_front(size_of::<VlanTag>()) {
                Some(room) => room.copy_from_slice(tag.as_bytes()),
                None => return batch.discard(frame, DropReason::NoBuffer),
            }
        }
        let header = EthernetHeader { destination, source: self.device.mac, ethertype: ethertype.into() };
        match frame.push_front(ethernet::HEADER_LEN) {
            Some(room) => room.copy_from_slice(header.as_bytes()),
            None => return batch.discard(frame, DropReason::NoBuffer),
        }
        if frame.len() < ethernet::MIN_FRAME_LEN
            && let Some(padding) = frame.push_back(ethernet::MIN_FRAME_LEN - frame.len())
        {
            padding.fill(0);
        }
        batch.to_devices[self.device.index].push(frame);
    }

    #[inline]
    pub fn send_ip(&self, frame: Frame, destination: Mac, batch: &mut Batch) {
        let is_v4 = frame.first().is_some_and(|first| first >> 4 == 4);
        self.send_frame(frame, destination, if is_v4 { ethernet::IPV4 } else { ethernet::IPV6 }, batch);
    }

    /// Sends an IP packet to a next hop, resolving that first if needed. If that fails, `origin` gets an ICMP error.
    #[inline]
    pub fn send_via(&mut self, frame: Frame, next_hop: Address, origin: Option<Origin>, batch: &mut Batch) {
        match self.neighbours.resolve(next_hop, batch.context.now) {
            Some(mac) => self.send_ip(frame, mac, batch),
            None => self.hold(frame, next_hop, origin, batch),
        }
    }

    #[cold]
    fn hold(&mut self, mut frame: Frame, next_hop: Address, origin: Option<Origin>, batch: &mut Batch) {
        let is_gateway = IpView::parse(&mut frame).is_ok_and(|packet| packet.destination() != next_hop)
            || self.is_gateway(next_hop);
        let lost = self.neighbours.wait(next_hop, is_gateway, &frame, origin, batch.context.now);
        batch.context.sink.drops.add(DropReason::NoNeighbour, lost);
        batch.context.sink.recycle(frame);
    }

    /// Handles a frame that is not unicast IP for this port. Of those, only ARP, NDP and MLD queries are of use.
    #[cold]
    pub fn on_link_traffic(
        &mut self,
        header: &EthernetHeader,
        bytes: &mut [u8],
        batch: &mut Batch,
    ) -> Result<(), DropReason> {
        if !header.source.is_station()
            || !(header.destination.is_group() || header.destination == self.device.mac)
        {
            return Err(DropReason::NotForUs);
        }
        match header.ethertype.get() {
            ethernet::ARP => self.on_arp(bytes, batch),
            ethernet::IPV6 => {
                let packet = IpView::parse(bytes)?;
                let upper = packet
                    .upper()
                    .filter(|it| !packet.is_v4() && it.protocol == ip::ICMPV6 && it.fragment.is_none());
                self.on_icmpv6(&packet, &upper.ok_or(DropReason::NotForUs)?, header.source, batch)
            }
            _ => Err(DropReason::NotForUs),
        }
    }

    fn learn(&mut self, address: Address, mac: Option<Mac>, evidence: Evidence, batch: &mut Batch) {
        let report = Report { address, mac, evidence };
        if self.apply_report(report, batch).is_some() {
            batch.to_all_workers.push(Notice::Neighbour(self.index, report));
        }
    }

    /// Enters a report in the neighbour table. Returns `None` if the other workers need not hear of it.
    pub fn apply_report(&mut self, report: Report, batch: &mut Batch) -> Option<()> {
        let Report { address, mac, evidence } = report;
        // A mirrored port's reports come from the kernel, which knows what is on its link.
        let is_on_link =
            self.is_mirrored() || self.next_hop(address) == Some(address) || self.is_gateway(address);
        if !is_on_link
            || !address.is_unicast()
            || self.owns(address)
            || mac.is_some_and(|mac| !mac.is_station())
        {
            return None;
        }
        // A report that this table ignores may still matter to another worker, which has asked or knows the neighbour.
        let Some((mac, waiting)) = self.neighbours.learn(address, mac, evidence, batch.context.now) else {
            let is_worth_sharing = evidence.confirms
                || (evidence.may_change
                    && self.unsolicited_limit.take(
                        batch.context.now,
                        UNSOLICITED_INTERVAL,
                        UNSOLICITED_BURST,
                    ));
            return is_worth_sharing.then_some(());
        };
        for packet in waiting {
            match batch.context.allocator.copy(&packet.bytes) {
                Some(mut frame) => {
                    frame.set_checksum(packet.checksum);
                    self.send_ip(frame, mac, batch);
                }
                None => batch.context.sink.drops.add(DropReason::NoBuffer, 1),
            }
        }
        Some(())
    }

    pub fn next_deadline(&self) -> Option<Time> {
        let announcement = (self.announcements_left > 0).then_some(self.next_announcement);
        announcement.into_iter().chain(self.neighbours.next_deadline()).min()
    }

    /// Sends the announcements and probes that are due. Returns the packets whose next hop has not answered.
    pub fn on_deadline(&mut self, batch: &mut Batch) -> Vec<(Origin, Frame)> {
        if self.announcements_left > 0 && batch.context.now >= self.next_announcement {
            self.announcements_left -= 1;
            self.next_announcement = batch.context.now + ANNOUNCEMENT_GAP;
            self.announce(batch);
        }
        let mut undeliverable = Vec::new();
        while let Some(due) = self.neighbours.pop_due(batch.context.now) {
            match due {
                Due::Probe(target, _) if self.is_mirrored() => {
                    batch.neighbour_requests.push((self.index, target))
                }
                Due::Probe(target, mac) if target.is_v4() => self.send_arp_request(target, mac, batch),
                Due::Probe(target, mac) => self.solicit(target, mac, batch),
                Due::Failed(waiting) => {
                    for packet in waiting {
                        let mut copy = || batch.context.allocator.copy(&packet.bytes);
                        match packet.origin.and_then(|origin| Some((origin, copy()?))) {
                            Some(returned) => undeliverable.push(returned),
                            None => batch.context.sink.drops.add(DropReason::NoNeighbour, 1),
                        }
                    }
                }
            }
        }
        undeliverable
    }

    /// Tells switches and neighbours where our addresses now are.
    fn announce(&mut self, batch: &mut Batch) {
        self.report_groups(batch);
        for address in self.all_addresses() {
            if address.is_v4() {
                self.announce_by_arp(address, batch);
            } else {
                self.advertise(address, None, batch);
            }
        }
    }
}
