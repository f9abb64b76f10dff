//! The queues between the router and the engine's other stages.

use lanegate_packet::flow_tuple::TransportAddress;
use lanegate_packet::ip::IpView;
use lanegate_packet::tunnel::{Context, Datagram, Inner, TunnelId};
use lanegate_packet::{Address, DropReason, Frame, Path, Time};

use crate::Origin;
use crate::flows::Direction;
use crate::neighbours::Report;

/// The packets that a worker is processing, each in the queue of the stage that it goes to next. The engine owns the
/// batch and empties the queues. The router only appends to them.
pub struct Batch {
    pub context: Context,
    /// Tunnel datagrams without their outer headers.
    pub to_decrypt: Vec<Datagram>,
    /// IP packets of TCP connections that carry a tunnel, from DPDK ports, where our own TCP stack runs.
    pub to_tcp_stack: Vec<Frame>,
    /// IP packets that were routed into a tunnel.
    pub to_encrypt: Vec<Inner>,
    /// Our own tunnel datagrams that the kernel has routed into a tunnel again, each with its destination.
    pub to_loop_check: Vec<(Inner, Path)>,
    /// Tunnel datagrams for which no bypass port has a route.
    pub to_udp_socket: Vec<Datagram>,
    /// Ethernet frames that are ready to transmit, for each device.
    pub to_devices: Vec<Vec<Frame>>,
    /// IP packets for the TUN device.
    pub to_host: Vec<Frame>,
    /// Packets that need state which another worker owns, each with that worker's number.
    pub to_other_worker: Vec<(usize, PacketHandoff)>,
    pub to_all_workers: Vec<Notice>,
    /// Neighbours that the kernel is to resolve, each with the index of its mirrored port.
    pub neighbour_requests: Vec<(u16, Address)>,
}

impl Batch {
    pub fn new(devices: usize, context: Context) -> Self {
        Self {
            context,
            to_decrypt: Vec::new(),
            to_tcp_stack: Vec::new(),
            to_encrypt: Vec::new(),
            to_loop_check: Vec::new(),
            to_udp_socket: Vec::new(),
            to_devices: (0..devices).map(|_| Vec::new()).collect(),
            to_host: Vec::new(),
            to_other_worker: Vec::new(),
            to_all_workers: Vec::new(),
            neighbour_requests: Vec::new(),
        }
    }

    #[inline]
    pub(crate) fn discard(&mut self, frame: Frame, reason: DropReason) {
        self.context.sink.discard(frame, reason);
    }

    /// Drops an IP packet. If it came out of a tunnel, it counts for that tunnel too.
    #[cold]
    pub(crate) fn discard_from(&mut self, origin: Origin, mut frame: Frame, reason: DropReason) {
        let Origin::Tunnel(tunnel) = origin else { return self.discard(frame, reason) };
        // Hosts send router solicitations into every link, so a link-local source says nothing about the peer.
        if reason == DropReason::SourceNotAllowed
            && let Ok(packet) = IpView::parse(&mut frame)
            && packet.source().is_routable()
        {
            self.context.sink.by_tunnel.note_refused_source(tunnel, packet.source());
        }
        self.context.sink.discard_for(tunnel, frame, reason);
    }
}

/// What the router knows about a packet besides its bytes.
#[derive(Clone, Copy)]
pub(crate) struct Metadata {
    pub origin: Origin,
    pub now: Time,
    /// For a packet that we have reassembled, the length of its longest fragment. Otherwise `usize::MAX`.
    pub longest_fragment: usize,
    /// The direction of the last rate limit that the packet has waited for, and must not be charged to again.
    pub waited_for: Option<Direction>,
}

/// A partly routed packet, for the worker that owns the state it needs.
pub struct PacketHandoff {
    pub frame: Frame,
    pub(crate) meta: Metadata,
    pub(crate) resume_at: ResumeAt,
    /// For the source and the destination tunnel, how often the sending worker has seen its identifier freed.
    pub(crate) generations: [u16; 2],
}

impl PacketHandoff {
    /// Drops the packet on the worker that has made the handoff.
    pub fn discard(self, reason: DropReason, batch: &mut Batch) {
        match self.resume_at {
            ResumeAt::TunnelPolicy(to) | ResumeAt::LoopCheck(to) | ResumeAt::Encryption(to, _) => {
                batch.context.sink.discard_for(to, self.frame, reason)
            }
            _ => batch.discard_from(self.meta.origin, self.frame, reason),
        }
    }
}

/// The step at which the receiving worker goes on with a [`PacketHandoff`].
#[derive(Clone, Copy)]
pub(crate) enum ResumeAt {
    /// The first step after decryption, except that the outer ECN mark has been copied already.
    FromTunnel,
    /// Translation of a packet for one of the NAT's addresses.
    InboundNat,
    /// The policy of the tunnel that the packet goes into, which is the last step.
    TunnelPolicy(TunnelId),
    /// The check for a routing loop, of one of our own datagrams that goes into this tunnel.
    LoopCheck(TunnelId),
    Reassembly,
    /// The packet is routed into this tunnel, and has these ECN bits.
    Encryption(TunnelId, u8),
}

/// What one worker has learned from the network and all need, since a reply may arrive on any receive queue.
#[derive(Clone, Copy)]
pub enum Notice {
    /// An ARP or NDP message on the port with this index.
    Neighbour(u16, Report),
    /// An ICMPv6 "packet too big" about a datagram to this endpoint, with the MTU that it names.
    PathMtu(TransportAddress, usize),
}
