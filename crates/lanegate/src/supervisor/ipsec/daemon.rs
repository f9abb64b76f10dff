//! Tells the IKE daemon what the kernel would if it carried the packets: the SAs' counts, and when an SA is wanted, is
//! used up, or has moved.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use etherparse::PacketBuilder;
use lanegate_engine::clock;
use lanegate_esp::{MAX_NOTICES, Notice, SaId, SaReport};
use lanegate_packet::Path;
use lanegate_packet::ip::DEFAULT_TTL;
use rustix::io::Errno;
use socket2::{Domain, Protocol, Socket, Type};

use super::Ipsec;
use crate::ipsec::xfrm::messages::KernelSa;
use crate::ipsec::xfrm::requests::Request;
use crate::supervisor::Supervisor;

/// The IKE daemon is not asked for the same thing more often than this.
const REPEAT_INTERVAL: Duration = Duration::from_secs(2);
/// A raw socket of this protocol sends whole IP packets.
const IPPROTO_RAW: i32 = 255;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum IkeRequest {
    /// An SA for the policy with this index.
    Acquire(u32),
    Rekey(SaId),
    Delete(SaId),
    /// To move the SA to the far end's new address.
    Move(SaId),
}

impl Ipsec {
    /// A request may come too late for its SA, which is no fault.
    fn send(&mut self, request: &Request) {
        let outcome = self.xfrm.as_mut().map_or(Ok(()), |xfrm| xfrm.ask(request, drop));
        if let Err(error) = outcome
            && !matches!(Errno::from_io_error(&error), Some(Errno::SRCH | Errno::NOENT))
        {
            tracing::warn!("the kernel's XFRM refuses a request: {error}");
        }
    }

    /// Whether the daemon may be asked this now. If so, it counts as asked.
    fn may_ask(&mut self, kind: IkeRequest) -> bool {
        let now = clock::time();
        let is_due = self.asked.get(&kind).is_none_or(|last| now.since(*last) >= REPEAT_INTERVAL);
        self.asked.extend(is_due.then_some((kind, now)));
        is_due
    }

    fn ask_for(&mut self, kind: IkeRequest, request: &Request) {
        if self.may_ask(kind) {
            self.send(request);
        }
    }

    /// The kernel tells the IKE daemon of a NAT's new mapping only when it sees an authentic packet from there. So it
    /// gets this one, which it then drops for lack of an interface.
    fn show_to_kernel(&mut self, id: SaId, sequence: u64, path: Path, datagram: &[u8]) -> Option<()> {
        let sa = self
            .model
            .follower
            .fresh_sa(id)
            .filter(|sa| datagram.starts_with(&sa.address.spi.to_be_bytes()))?;
        let (from, to) = (path.socket_address(), SocketAddr::new(sa.address.destination, sa.udp_ports?[1]));
        let before = SaReport {
            highest_received: sequence.checked_sub(1)?,
            ..self.written.get(&id).copied().unwrap_or_default()
        };
        let request = Request::set_counters(sa, before);
        self.may_ask(IkeRequest::Move(id)).then(|| self.send(&request))?;
        self.written.remove(&id);
        send_to_host(from, to, datagram)
            .inspect_err(|error| tracing::warn!("cannot tell of an IPsec peer's new address: {error}"))
            .ok()
    }
}

/// Sends a UDP datagram to one of the host's own addresses, as if it came from `from`.
fn send_to_host(from: SocketAddr, to: SocketAddr, datagram: &[u8]) -> io::Result<()> {
    let builder = match (from.ip(), to.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => PacketBuilder::ipv4(from.octets(), to.octets(), DEFAULT_TTL),
        (IpAddr::V6(from), IpAddr::V6(to)) => PacketBuilder::ipv6(from.octets(), to.octets(), DEFAULT_TTL),
        _ => return Err(io::ErrorKind::InvalidInput.into()),
    };
    let mut packet = Vec::new();
    builder.udp(from.port(), to.port()).write(&mut packet, datagram).map_err(io::Error::other)?;
    let socket =
        Socket::new(Domain::for_address(to), Type::RAW.nonblocking(), Some(Protocol::from(IPPROTO_RAW)))?;
    socket.send_to(&packet, &SocketAddr::new(to.ip(), 0).into()).map(drop)
}

impl Supervisor {
    /// Passes the workers' notices to the IKE daemon. During an upgrade they are discarded: writing counters to a new
    /// SA would make the successor treat its key as stale. The workers repeat their notices.
    pub(super) fn pass_on_notices(&mut self) {
        // An error means that the packet process has ended, which the supervisor learns separately.
        let notices = self.packet_process.notices().unwrap_or_default();
        let ipsec = &mut self.ipsec;
        for notice in notices.into_iter().take(MAX_NOTICES).filter(|_| self.upgrade_part.is_none()) {
            let asked = match notice {
                Notice::Acquire(tunnel, index) => {
                    let view = ipsec.model.interface_id(tunnel).and_then(|id| ipsec.model.follower.view(id));
                    let policy = view.and_then(|view| view.waiting_policy(index));
                    policy.map(|(policy, template)| {
                        (IkeRequest::Acquire(index), Request::acquire(policy, template))
                    })
                }
                Notice::SoftLimit(id) | Notice::HardLimit(id) => {
                    let is_hard = matches!(notice, Notice::HardLimit(_));
                    let kind = if is_hard { IkeRequest::Delete(id) } else { IkeRequest::Rekey(id) };
                    ipsec.model.follower.fresh_sa(id).map(|sa| (kind, Request::expire(sa, is_hard)))
                }
                Notice::NewPath { sa, sequence, path, datagram } => {
                    ipsec.show_to_kernel(sa, sequence, path, &datagram).and(None)
                }
            };
            asked.inspect(|(kind, request)| ipsec.ask_for(*kind, request));
        }
    }

    /// Copies each SA's changed counters to the kernel, where the IKE daemon reads them.
    pub(super) fn write_back(&mut self, reports: &HashMap<SaId, SaReport>) {
        let Ipsec { model, written, asked, .. } = &mut self.ipsec;
        let now = clock::time();
        asked.retain(|_, last| now.since(*last) < REPEAT_INTERVAL);
        written.retain(|id, _| reports.contains_key(id));
        let outdated = |(id, sa): (SaId, &KernelSa)| {
            let report = *reports.get(&id)?;
            (written.insert(id, report).unwrap_or_default() != report)
                .then(|| Request::set_counters(sa, report))
        };
        let requests: Vec<_> =
            model.follower.views().flat_map(|view| view.fresh_sas()).filter_map(outdated).collect();
        requests.iter().for_each(|request| self.ipsec.send(request));
    }

    /// A standby asks for nothing, and nor does a gateway whose hooks have yet to let IKE through.
    pub(in crate::supervisor) fn replace_stale_sas(&mut self) {
        let views = self.ipsec.model.follower.views().filter(|_| self.is_up && self.wants_tunnels_up());
        let stale = views.flat_map(|view| view.stale_sas());
        let rekeys: Vec<_> = stale
            .filter_map(|it| Some((IkeRequest::Rekey(it.key?), Request::expire(&it.sa, false))))
            .collect();
        rekeys.iter().for_each(|(kind, request)| self.ipsec.ask_for(*kind, request));
    }
}
