//! Reads the host's links.

use std::io;

use lanegate_packet::ethernet::Mac;
use netlink_packet_core::NLM_F_DUMP;
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::link::{
    InfoData, InfoKind, InfoXfrm, LinkAttribute, LinkFlags, LinkInfo as Detail, LinkLayerType, LinkMessage,
    LinkXdp,
};
use rustix::io::Errno;

use super::{Netlink, about_link};

#[derive(Default)]
pub struct LinkInfo {
    pub index: u32,
    pub name: String,
    pub is_up: bool,
    pub has_carrier: bool,
    /// Packets that the NIC had no room for.
    pub rx_missed: u64,
    /// For a TUN device, the packets that its reader did not take in time.
    pub tx_dropped: u64,
    pub mtu: u32,
    /// `None` unless the link is Ethernet.
    pub mac: Option<Mac>,
    /// The link has no device, and gets its packets from links beneath it.
    pub is_stacked: bool,
    pub is_vlan: bool,
    /// The link is one of the kernel's own WireGuard.
    pub is_wireguard: bool,
    /// The interface id, if the link is an xfrm interface.
    pub xfrm_id: Option<u32>,
    /// The link that a VLAN or the like is made on, if that is in this namespace.
    pub parent: Option<u32>,
    /// The bond or bridge that has this link as a member.
    pub master: Option<u32>,
    /// How many receive queues the link was made with. A NIC may use fewer.
    pub receive_queues: u32,
    pub has_xdp_program: bool,
}

fn xfrm_id(detail: &Detail) -> Option<u32> {
    let Detail::Data(InfoData::Xfrm(settings)) = detail else { return None };
    settings.iter().find_map(|it| if let InfoXfrm::IfId(id) = it { Some(*id) } else { None })
}

fn describe_link(reply: Message) -> Option<LinkInfo> {
    use InfoKind::*;
    let Message::NewLink(LinkMessage { header, attributes, .. }) = reply else { return None };
    let mut info = LinkInfo {
        index: header.index,
        is_up: header.flags.contains(LinkFlags::Up),
        has_carrier: header.flags.contains(LinkFlags::LowerUp),
        ..LinkInfo::default()
    };
    let mut is_parent_elsewhere = false;
    for attribute in attributes {
        match attribute {
            LinkAttribute::IfName(name) => info.name = name,
            LinkAttribute::Mtu(mtu) => info.mtu = mtu,
            LinkAttribute::Address(bytes) if header.link_layer_type == LinkLayerType::Ether => {
                info.mac = bytes.try_into().ok().map(Mac)
            }
            LinkAttribute::Stats64(it) => {
                (info.rx_missed, info.tx_dropped) = (it.rx_missed_errors, it.tx_dropped)
            }
            LinkAttribute::LinkInfo(details) => {
                let is = |kind| details.contains(&Detail::Kind(kind));
                (info.is_vlan, info.is_wireguard) = (is(Vlan), is(Wireguard));
                info.xfrm_id = details.iter().find_map(xfrm_id);
                info.is_stacked = [Bond, Bridge, Vlan, MacVlan, IpVlan].into_iter().any(is);
            }
            LinkAttribute::Link(parent) => info.parent = Some(parent),
            LinkAttribute::LinkNetNsId(_) => is_parent_elsewhere = true,
            LinkAttribute::Controller(master) => info.master = Some(master),
            LinkAttribute::NumRxQueues(queues) => info.receive_queues = queues,
            LinkAttribute::Xdp(details) => {
                info.has_xdp_program = details.iter().any(|it| matches!(it, LinkXdp::ProgId(_)))
            }
            _ => {}
        }
    }
    // For a veth, the same attribute names its other end.
    info.parent = info.parent.filter(|_| info.is_stacked && !is_parent_elsewhere);
    Some(info)
}

impl Netlink {
    fn find_link(&mut self, request: LinkMessage) -> io::Result<Option<LinkInfo>> {
        let mut found = None;
        match self.ask(Message::GetLink(request), 0, |reply| found = describe_link(reply)) {
            Err(error) if Errno::from_io_error(&error) == Some(Errno::NODEV) => Ok(None),
            asked => asked.and_then(|()| {
                found.map(Some).ok_or_else(|| io::Error::other("the kernel's answer is unreadable"))
            }),
        }
    }

    pub fn link(&mut self, name: &str) -> io::Result<Option<LinkInfo>> {
        let mut request = LinkMessage::default();
        request.attributes.push(LinkAttribute::IfName(name.to_owned()));
        self.find_link(request)
    }

    pub fn link_at(&mut self, index: u32) -> io::Result<Option<LinkInfo>> {
        self.find_link(about_link(index))
    }

    pub fn links(&mut self) -> io::Result<Vec<LinkInfo>> {
        let mut links = Vec::new();
        self.ask(Message::GetLink(LinkMessage::default()), NLM_F_DUMP, |reply| {
            links.extend(describe_link(reply))
        })?;
        Ok(links)
    }
}
