//! One Ethernet port as the router sees it: its addresses, its neighbours and the frames about to leave.

use std::time::Duration;

use lanegate_packet::ethernet::{self, EthernetHeader, Mac, VlanTag};
use lanegate_packet::tunnel::Context;
use lanegate_packet::{Address, DropReason, Frame, Time, TokenBucket};
use zerocopy::IntoBytes;

use crate::Origin;
use crate::config::{DeviceInfo, PortConfig, Route};
use crate::neighbours::{Due, Evidence, Neighbours, Report};
use crate::prefix::PrefixTable;

/// RFC 5227, section 2.3.
const ANNOUNCEMENTS: u8 = 2;
const ANNOUNCEMENT_GAP: Duration = Duration::from_secs(2);
/// For passing on what a neighbour says unasked, if this router does not know it.
const HEARSAY_COST: Duration = Duration::from_millis(1);
const HEARSAY_BURST: u32 = 256;

pub struct Interface {
    pub config: PortConfig,
    pub device: DeviceInfo,
    /// The port's name in a path.
    pub link: u32,
    /// The configured ones, then an IPv6 link-local one if the port speaks IPv6 and is ours alone.
    pub addresses: Vec<Address>,
    /// The NAT's addresses that are not among those. Sorted.
    borrowed: Vec<Address>,
    pub outgoing: Vec<Frame>,
    pub next_listener_report: Time,
    routes: PrefixTable<Option<Address>>,
    pub neighbours: Neighbours,
    /// For the team's other routers.
    pub heard: Vec<Report>,
    hearsay_allowance: TokenBucket,
    /// On a shared port, the neighbours that the kernel is to ask for.
    pub wanted: Vec<Address>,
    /// One router of a team speaks for all.
    announces: bool,
    announcements_left: u8,
    next_announcement: Time,
}

/// RFC 4291, appendix A.
fn link_local(Mac([a, b, c, d, e, f]): Mac) -> Address {
    Address::v6(0xfe80 << 112 | u128::from(u64::from_be_bytes([a ^ 2, b, c, 0xff, 0xfe, d, e, f])))
}

impl Interface {
    pub fn new(config: PortConfig, device: DeviceInfo, link: u32, is_first_router: bool) -> Self {
        let announces = is_first_router && device.kernel_link.is_none();
        let mut port = Self {
            config: config.clone(),
            device,
            link,
            addresses: Vec::new(),
            borrowed: Vec::new(),
            outgoing: Vec::new(),
            next_listener_report: Time::default(),
            routes: PrefixTable::default(),
            neighbours: Neighbours::default(),
            heard: Vec::new(),
            hearsay_allowance: TokenBucket::default(),
            wanted: Vec::new(),
            announces,
            announcements_left: if announces { ANNOUNCEMENTS } else { 0 },
            next_announcement: Time::default(),
        };
        port.configure(config);
        port
    }

    pub fn configure(&mut self, config: PortConfig) {
        self.addresses = config.addresses.iter().map(|address| address.addr().into()).collect();
        if !self.is_shared() && self.addresses.iter().any(|address| !address.is_v4()) {
            self.addresses.push(link_local(self.device.mac));
        }
        for &(ip, mac) in &config.neighbours {
            self.neighbours.insert_static(ip.into(), mac);
        }
        (self.config, self.routes) = (config, PrefixTable::default());
        for route in self.all_routes() {
            self.routes.insert(route.prefix, route.via.map(Address::from));
        }
    }

    /// The kernel has the link too. It speaks to the neighbours, and owns the addresses.
    #[inline]
    pub fn is_shared(&self) -> bool {
        self.device.kernel_link.is_some()
    }

    /// The configured routes, then the subnets. The kernel has routes for those that it wants.
    pub fn all_routes(&self) -> Vec<Route> {
        let subnets = self
            .config
            .addresses
            .iter()
            .filter(|_| !self.is_shared())
            .map(|&prefix| Route { prefix, via: None });
        self.config.routes.iter().copied().chain(subnets).collect()
    }

    /// Makes the port answer for further addresses, and announce them.
    pub fn answer_for(&mut self, mut addresses: Vec<Address>) {
        addresses.retain(|address| !self.addresses.contains(address));
        addresses.sort_unstable();
        if !addresses.is_empty() && self.announces {
            (self.announcements_left, self.next_listener_report) = (ANNOUNCEMENTS, Time::default());
        }
        self.borrowed = addresses;
    }

    /// The link-local one, if any, is last.
    pub fn all_addresses(&self) -> Vec<Address> {
        [&self.borrowed[..], &self.addresses].concat()
    }

    #[inline]
    pub fn owns(&self, address: Address) -> bool {
        self.addresses.contains(&address) || self.borrowed.binary_search(&address).is_ok()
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

    /// Our address on the subnet of `other`, or else one of its version and scope, or else of its version.
    pub fn address_for(&self, other: Address) -> Option<Address> {
        let on_subnet = self.config.addresses.iter().find(|subnet| subnet.contains(&other.ip()));
        let of_version = || self.addresses.iter().copied().filter(|ours| ours.is_v4() == other.is_v4());
        let in_scope = || of_version().find(|ours| ours.is_link_local() == other.is_link_local());
        on_subnet.map(|subnet| subnet.addr().into()).or_else(in_scope).or_else(|| of_version().next())
    }

    #[inline]
    pub fn emit(&mut self, mut frame: Frame, destination: Mac, mut ethertype: u16, context: &mut Context) {
        if let Some(id) = self.config.vlan {
            let tag = VlanTag {
                priority_and_id: id.into(),
                ethertype: std::mem::replace(&mut ethertype, ethernet::VLAN).into(),
            };
            match frame.push_front(size_of::<VlanTag>()) {
                Some(room) => room.copy_from_slice(tag.as_bytes()),
                None => return context.sink.discard(frame, DropReason::NoBuffer),
            }
        }
        let header = EthernetHeader { destination, source: self.device.mac, ethertype: ethertype.into() };
        match frame.push_front(ethernet::HEADER_LEN) {
            Some(room) => room.copy_from_slice(header.as_bytes()),
            None => return context.sink.discard(frame, DropReason::NoBuffer),
        }
        if frame.len() < ethernet::MIN_FRAME_LEN
            && let Some(padding) = frame.push_back(ethernet::MIN_FRAME_LEN - frame.len())
        {
            padding.fill(0);
        }
        self.outgoing.push(frame);
    }

    #[inline]
    pub fn emit_ip(&mut self, frame: Frame, destination: Mac, context: &mut Context) {
        let is_v4 = frame.first().is_some_and(|first| first >> 4 == 4);
        self.emit(frame, destination, if is_v4 { ethernet::IPV4 } else { ethernet::IPV6 }, context);
    }

    /// Sends an IP packet. If the next hop never answers, `origin` is told.
    #[inline]
    pub fn transmit(
        &mut self,
        frame: Frame,
        next_hop: Address,
        origin: Option<Origin>,
        context: &mut Context,
    ) {
        match self.neighbours.resolve(next_hop, context.now) {
            Some(mac) => self.emit_ip(frame, mac, context),
            None => self.hold(frame, next_hop, origin, context),
        }
    }

    #[cold]
    fn hold(&mut self, frame: Frame, next_hop: Address, origin: Option<Origin>, context: &mut Context) {
        let lost = self.neighbours.wait(next_hop, self.is_gateway(next_hop), &frame, origin, context.now);
        context.sink.drops.add(DropReason::NoNeighbour, lost);
        context.sink.recycle(frame);
    }

    pub fn learn(&mut self, address: Address, mac: Option<Mac>, evidence: Evidence, context: &mut Context) {
        let report = Report { address, mac, evidence };
        if self.take_report(report, context).is_some() {
            self.heard.push(report);
        }
    }

    /// `None` if the report is not believed.
    pub fn take_report(
        &mut self,
        Report { address, mac, evidence }: Report,
        context: &mut Context,
    ) -> Option<()> {
        let is_on_link = self.next_hop(address) == Some(address) || self.is_gateway(address);
        if !is_on_link
            || !address.is_unicast()
            || self.owns(address)
            || mac.is_some_and(|mac| !mac.is_station())
        {
            return None;
        }
        // Another router may have asked, or may know the neighbour.
        let Some((mac, waiting)) = self.neighbours.learn(address, mac, evidence, context.now) else {
            let is_news = evidence.confirms
                || (evidence.may_change
                    && self.hearsay_allowance.take(context.now, HEARSAY_COST, HEARSAY_BURST));
            return is_news.then_some(());
        };
        for packet in waiting {
            match context.allocator.copy(&packet.bytes) {
                Some(mut frame) => {
                    frame.set_checksum(packet.checksum);
                    self.emit_ip(frame, mac, context);
                }
                None => context.sink.drops.add(DropReason::NoBuffer, 1),
            }
        }
        Some(())
    }

    pub fn next_deadline(&self) -> Option<Time> {
        let announcement = (self.announcements_left > 0).then_some(self.next_announcement);
        announcement.into_iter().chain(self.neighbours.next_deadline()).min()
    }

    /// Returns the packets whose next hop did not answer.
    pub fn on_deadline(&mut self, context: &mut Context) -> Vec<(Origin, Frame)> {
        if self.announcements_left > 0 && context.now >= self.next_announcement {
            self.announcements_left -= 1;
            self.next_announcement = context.now + ANNOUNCEMENT_GAP;
            self.announce(context);
        }
        let mut undeliverable = Vec::new();
        while let Some(due) = self.neighbours.pop_due(context.now) {
            match due {
                Due::Ask(target, _) if self.is_shared() => self.wanted.push(target),
                Due::Ask(target, mac) if target.is_v4() => self.send_arp_request(target, mac, context),
                Due::Ask(target, mac) => self.solicit(target, mac, context),
                Due::Failed(waiting) => {
                    for packet in waiting {
                        match packet
                            .origin
                            .and_then(|origin| Some((origin, context.allocator.copy(&packet.bytes)?)))
                        {
                            Some(returned) => undeliverable.push(returned),
                            None => context.sink.drops.add(DropReason::NoNeighbour, 1),
                        }
                    }
                }
            }
        }
        undeliverable
    }

    /// Tells switches and neighbours where our addresses now are.
    fn announce(&mut self, context: &mut Context) {
        self.report_groups(context);
        for address in self.all_addresses() {
            if address.is_v4() {
                self.announce_by_arp(address, context);
            } else {
                self.advertise(address, None, context);
            }
        }
    }
}
