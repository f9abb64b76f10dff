//! The messages between the supervisor and the packet process. Both run the same program file, so the format needs no
//! version. Each request gets one reply.

use std::time::Duration;

use lanegate_engine::{Counters, ThreadPlan};
use lanegate_handover::Moment;
use lanegate_packet::Address;
use lanegate_packet::ethernet::Mac;
use lanegate_packet::tunnel::TunnelId;
use lanegate_ports::{DeviceStats, Tuning, xdp};
use lanegate_router::{MAX_NAT_FLOWS, MirrorChanges, PortConfig, RouterChange};
use serde::{Deserialize, Serialize};

use crate::account::Account;
use crate::recorder::Filter;
use crate::{esp, peers, wireguard};

/// The first request, whose reply is a [`StartReply`]. Its descriptors are the TUN device's queues; the host links' TAP
/// devices; with XDP ports, those to adopt and the XDP program's three shared tables; and with any mirrored port, a
/// socket for [`NeighbourRequest`]s.
#[derive(Serialize, Deserialize)]
pub struct StartRequest {
    pub ports: Vec<(PortDevice, PortConfig)>,
    pub eal: Vec<String>,
    pub plan: ThreadPlan,
    /// The packet threads are assigned to these sets of CPUs, round robin.
    pub cpu_sets: Vec<Vec<usize>>,
    pub numa_node: Option<usize>,
    pub account: Account,
    /// In an upgrade the process starts paused, and waits for [`Request::Import`] and [`Request::Resume`].
    pub is_paused: bool,
    /// In an upgrade, each XDP port's layout if the old process's sockets are adopted. Otherwise empty.
    pub adopted_xdp: Vec<xdp::Layout>,
}

/// One entry for each port, or why the process could not start. The descriptors are those that the next process needs
/// to adopt the XDP ports.
pub type StartReply = Result<Vec<OpenPort>, String>;

#[derive(Clone, Serialize, Deserialize)]
pub enum PortDevice {
    /// `host_link` is the interface index of the port's TAP device.
    Dpdk {
        name: String,
        queues: u16,
        tuning: Tuning,
        host_link: Option<u32>,
    },
    Xdp(xdp::LinkSpec, Mac),
}

impl PortDevice {
    pub fn xdp(&self) -> Option<&xdp::LinkSpec> {
        if let Self::Xdp(request, _) = self { Some(request) } else { None }
    }

    /// The index of the kernel's link whose addresses, routes and neighbours the port follows.
    pub fn mirrored_link(&self) -> Option<u32> {
        match self {
            Self::Dpdk { host_link, .. } => *host_link,
            Self::Xdp(spec, _) => Some(spec.link),
        }
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct OpenPort {
    /// The index of the port's device. Ports with different VLAN tags share one.
    pub device: usize,
    pub queues: usize,
    pub is_zero_copy: bool,
    pub xdp_layout: Option<xdp::Layout>,
    /// For a port with a host link, its MAC address and the index of the TAP device.
    pub host_link: Option<(Mac, usize)>,
}

/// A mirrored port's index among the ports, and the address of a neighbour there that the kernel should resolve.
pub type NeighbourRequest = (u16, Address);
pub const MAX_NEIGHBOUR_REQUEST_LEN: usize = 32;

/// A worker lists this many slots of its NAT table between two batches.
pub(crate) const SLOTS_PER_PAGE: usize = 4096;
pub const MAX_NAT_PAGES: usize = MAX_NAT_FLOWS / SLOTS_PER_PAGE + 1;

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Each worker applies all of the changes between two batches. The reply, `()`, comes when every worker has.
    Apply(Vec<Change>),
    /// Changes the mirror of the kernel's routes. The reply, `()`, comes when every worker uses the result.
    Mirror(MirrorChanges),
    /// The reply is a [`Statistics`].
    Statistics,
    /// The reply has each of these tunnels that has dropped packets, with its `DropReport`. The counts date from the
    /// last request that every worker has answered, such as the one for [`Statistics`].
    TunnelDrops(Vec<TunnelId>),
    /// Captures from now on with this filter, or stops. The reply is the `Recording` since the last such request.
    Capture(Option<Filter>),
    /// The reply has the `NatFlow`s of one page of the NAT's table, and whether there are more pages.
    NatFlows {
        page: usize,
    },
    /// Logs the NAT's mappings from now on, or stops. The reply is the `MappingEvents` since the last such request.
    LogMappings(bool),
    Peers(peers::Query),
    Esp(esp::Request),
    /// Pauses the process for an upgrade. A successful [`ExportReply`] is followed by a message with the encoded
    /// `PacketState`, whose descriptors are the TCP connections.
    Export,
    /// Such a message follows this request. The reply is an [`ImportReply`].
    Import {
        are_tunnels_up: bool,
    },
    /// Ends the pause. Of the two processes that have a state, only one may ever get this. The reply is `()`.
    Resume,
}

/// After an error the process is not paused.
pub type ExportReply = Result<(), String>;
/// When the exporter has paused, or why the state is refused.
pub type ImportReply = Result<Moment, String>;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Change {
    /// Whether tunnels may send and answer.
    TunnelsUp(bool),
    /// The request's descriptors replace the UDP underlay's sockets. They form this many sets of equal size.
    UdpSockets(usize),
    /// Replaces the TCP underlay, and must be its request's only change. The descriptors are the listeners, and then
    /// the `SocketSupply` for outgoing connections. Without descriptors, the TCP underlay closes.
    TcpSockets,
    Router(RouterChange),
    WireGuard(wireguard::Change),
    Esp(esp::Change),
}

impl From<esp::Change> for Change {
    fn from(change: esp::Change) -> Self {
        Self::Esp(change)
    }
}

impl From<wireguard::Change> for Change {
    fn from(change: wireguard::Change) -> Self {
        Self::WireGuard(change)
    }
}

#[derive(Serialize, Deserialize)]
pub struct Statistics {
    pub counters: Counters,
    pub devices: Vec<DeviceStats>,
    /// For each packet thread, how long it has had work.
    pub busy_times: Vec<Duration>,
    pub frames_in_use: usize,
}
