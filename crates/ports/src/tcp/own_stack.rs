//! The TCP carrier on bypass ports, through smoltcp. It does no I/O: IP packets go in and come out.
//!
//! smoltcp looks at every socket for every packet, so each connection has an interface to itself, and we
//! find it by its remote end.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::ops::RangeInclusive;
use std::time::Duration;

use lanegate_packet::ip::IpView;
use lanegate_packet::transport::{TcpHeader, tcp};
use lanegate_packet::tunnel::{Context, Datagram};
use lanegate_packet::{Address, Allocator, DropReason, Frame, Path, Time, Via};
use smoltcp::iface::{Config, Interface, SocketHandle, SocketSet};
use smoltcp::phy::{self, DeviceCapabilities, Medium};
use smoltcp::socket::tcp::{CongestionControl, Socket, SocketBuffer, State};
use smoltcp::time::Instant;
use smoltcp::wire::{HardwareAddress, IpAddress, IpCidr};
use zerocopy::FromBytes;

use super::connections::{Connections, Entry, Id};
use super::framing::{self, Deframer};
use super::{BUFFER_LEN, PROBE_TIME};

const MAX_CONNECTIONS: usize = 1024;
/// Each SYN from a stranger costs this much credit, so that a flood takes a bounded share of the thread.
const SYN_COST: Duration = Duration::from_micros(200);
const SYN_CREDIT: Duration = Duration::from_millis(200);

/// Our address towards a remote one, and the MTU on the way.
pub type FindRoute<'a> = &'a mut dyn FnMut(&Path) -> Option<(Address, usize)>;

/// smoltcp's view of the network for one call.
struct Wire<'a> {
    incoming: Option<&'a [u8]>,
    outgoing: &'a mut Vec<Frame>,
    allocator: &'a mut Allocator,
    mtu: usize,
}

struct Incoming<'a>(&'a [u8]);
struct Outgoing<'a>(&'a mut Vec<Frame>, &'a mut Allocator);

impl phy::RxToken for Incoming<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0)
    }
}

impl phy::TxToken for Outgoing<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, fill: F) -> R {
        let Some(frame) = self.1.frame(len) else { return fill(&mut vec![0; len]) };
        let frame = self.0.push_mut(frame);
        frame.fill(0);
        fill(frame)
    }
}

impl phy::Device for Wire<'_> {
    type RxToken<'a>
        = Incoming<'a>
    where
        Self: 'a;
    type TxToken<'a>
        = Outgoing<'a>
    where
        Self: 'a;

    fn receive(&mut self, _: Instant) -> Option<(Incoming<'_>, Outgoing<'_>)> {
        Some((Incoming(self.incoming.take()?), Outgoing(self.outgoing, self.allocator)))
    }

    fn transmit(&mut self, _: Instant) -> Option<Outgoing<'_>> {
        Some(Outgoing(self.outgoing, self.allocator))
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        (capabilities.medium, capabilities.max_transmission_unit) = (Medium::Ip, self.mtu);
        capabilities
    }
}

fn instant(time: Time) -> Instant {
    Instant::from_micros((time.0 / 1000) as i64)
}

fn ip_address(address: Address) -> IpAddress {
    address.ip().into()
}

struct Connection {
    interface: Interface,
    sockets: SocketSet<'static>,
    handle: SocketHandle,
    mtu: usize,
    deframer: Deframer,
    /// The sequence number up to which we have read, near enough.
    read_up_to: u32,
    scheduled: Option<Time>,
    /// The newest datagram from before the connection was open.
    early: Vec<u8>,
}

impl Connection {
    fn socket(&mut self) -> &mut Socket<'static> {
        self.sockets.get_mut(self.handle)
    }

    /// smoltcp can panic on a sequence number half the circle away, and reuses old state if a reset has sent
    /// its socket back to listening. So it gets to see neither.
    fn may_see(&mut self, sequence: u32, is_new: bool) -> bool {
        match self.socket().state() {
            State::Listen if !is_new => false,
            State::Listen | State::SynSent => {
                self.read_up_to = sequence;
                true
            }
            _ => (sequence.wrapping_sub(self.read_up_to) as i32).unsigned_abs() < 1 << 29,
        }
    }
}

pub struct UserTcp {
    pub listen_port: Option<u16>,
    /// IP packets that are ready to be routed.
    pub segments: Vec<Frame>,
    dial_ports: RangeInclusive<u16>,
    connections: Connections<Connection>,
    /// It may name connections that are gone, for as long as a timeout lasts.
    schedule: BTreeSet<(Time, Id)>,
    touched: Vec<Id>,
    syns_paid_until: Time,
    seeds: (RandomState, u64),
}

impl UserTcp {
    pub fn new(dial_ports: RangeInclusive<u16>) -> Self {
        let (segments, schedule, touched, syns_paid_until, seeds) = Default::default();
        let connections = Connections::new(MAX_CONNECTIONS);
        Self {
            listen_port: None,
            segments,
            dial_ports,
            connections,
            schedule,
            touched,
            syns_paid_until,
            seeds,
        }
    }

    fn random(&mut self) -> u64 {
        self.seeds.1 += 1;
        self.seeds.0.hash_one(self.seeds.1)
    }

    fn connection(
        &mut self,
        local: Address,
        mtu: usize,
        buffer_len: usize,
        context: &mut Context,
    ) -> Connection {
        let mut config = Config::new(HardwareAddress::Ip);
        config.random_seed = self.random();
        let mut wire =
            Wire { incoming: None, outgoing: &mut self.segments, allocator: &mut context.allocator, mtu };
        let mut interface = Interface::new(config, &mut wire, instant(context.now));
        // With a prefix of length zero, every remote address is on the link. The router does the routing.
        interface.update_ip_addrs(|addresses| addresses.extend([IpCidr::new(ip_address(local), 0)]));
        // Right after the handshake smoltcp accepts 65,535 bytes times the window scale. That fits the buffer
        // only if its length is just below a power of two.
        let [incoming, outgoing] =
            [buffer_len.saturating_sub(1), buffer_len].map(|len| SocketBuffer::new(vec![0; len]));
        let mut socket = Socket::new(incoming, outgoing);
        socket.set_nagle_enabled(false);
        socket.set_congestion_control(CongestionControl::Cubic);
        socket.set_keep_alive(Some(PROBE_TIME.into()));
        socket.set_timeout(Some((2 * PROBE_TIME).into()));
        let mut sockets = SocketSet::new(Vec::new());
        Connection {
            interface,
            handle: sockets.add(socket),
            sockets,
            mtu,
            deframer: Deframer::default(),
            read_up_to: 0,
            scheduled: None,
            early: Vec::new(),
        }
    }

    /// Takes TCP packets for our addresses.
    pub fn receive(&mut self, frames: &mut Vec<Frame>, route: FindRoute, context: &mut Context) {
        for mut frame in frames.drain(..) {
            match self.receive_one(&mut frame, route, context) {
                Some(()) => context.sink.recycle(frame),
                None => context.sink.discard(frame, DropReason::Stranger),
            }
        }
    }

    fn receive_one(&mut self, bytes: &mut [u8], route: FindRoute, context: &mut Context) -> Option<()> {
        let packet = IpView::parse(bytes).ok()?;
        let ends = packet.flow_tuple()?;
        let (header, _) = TcpHeader::read_from_prefix(packet.payload(&ends.upper)).ok()?;
        let is_syn = header.flags & (tcp::SYN | tcp::ACK | tcp::RST) == tcp::SYN;
        let (remote, local) = (ends.source, ends.destination);
        let mut unknown = None;
        let known = self.connections.find(remote.address, remote.port);
        let connection = match known {
            Some(id) => {
                self.touched.push(id);
                &mut self.connections.get(id)?.connection
            }
            None if self.listen_port != Some(local.port)
                || self.syns_paid_until > context.now + SYN_CREDIT =>
            {
                return None;
            }
            None => {
                self.syns_paid_until = context.now.max(self.syns_paid_until) + SYN_COST;
                let path = Path {
                    remote: remote.address,
                    local: local.address,
                    link: 0,
                    port: remote.port,
                    via: Via::AcceptedTcp,
                };
                let (_, mtu) = route(&path)?;
                if is_syn
                    && packet.transport_sum(&ends.upper).is_valid()
                    && self.connections.make_room(context.now)
                {
                    let mut connection = self.connection(local.address, mtu, BUFFER_LEN, context);
                    connection.socket().listen(local.port).ok()?;
                    let id = self.connections.insert(path, connection);
                    self.touched.push(id);
                    &mut self.connections.get(id)?.connection
                } else {
                    // Its socket is closed, so it answers with a reset, as after a restart it should.
                    unknown.insert(self.connection(local.address, mtu, 0, context))
                }
            }
        };
        if known.is_some() || is_syn {
            connection.may_see(header.sequence.get(), known.is_none()).then_some(())?;
        }
        let mut wire = Wire {
            incoming: Some(bytes),
            outgoing: &mut self.segments,
            allocator: &mut context.allocator,
            mtu: connection.mtu,
        };
        connection.interface.poll_ingress_single(instant(context.now), &mut wire, &mut connection.sockets);
        unknown.is_none().then_some(())
    }

    pub fn send(&mut self, datagrams: &mut Vec<Datagram>, route: FindRoute, context: &mut Context) {
        for Datagram { frame, path, .. } in datagrams.drain(..) {
            match self.queue(&frame, &path, route, context) {
                Some(()) => context.sink.recycle(frame),
                None => context.sink.discard(frame, DropReason::SendFailed),
            }
        }
    }

    fn queue(&mut self, datagram: &[u8], path: &Path, route: FindRoute, context: &mut Context) -> Option<()> {
        let id = match self.connections.find(path.remote, path.port) {
            None if path.via == Via::DialedTcp && self.connections.may_dial(path, context.now) => {
                self.dial(path, route, context)?
            }
            id => id?,
        };
        self.connections.on_answered(id, context.now);
        self.touched.push(id);
        let Connection { sockets, handle, early, .. } = &mut self.connections.get(id)?.connection;
        let (socket, prefix) = (sockets.get_mut::<Socket>(*handle), framing::prefix(datagram)?);
        if socket.state() == State::SynSent {
            // smoltcp takes no data yet, and losing the first message would cost a handshake's timeout.
            *early = [&prefix[..], datagram].concat();
            return Some(());
        }
        let has_room = socket.send_capacity() - socket.send_queue() >= prefix.len() + datagram.len();
        has_room.then(|| socket.send_slice(&prefix).and_then(|_| socket.send_slice(datagram)).ok())?.map(drop)
    }

    fn dial(&mut self, path: &Path, route: FindRoute, context: &mut Context) -> Option<Id> {
        let (local, mtu) = route(path)?;
        let local_port = self.dial_ports.clone().nth(self.random() as usize % self.dial_ports.len())?;
        let mut connection = self.connection(local, mtu, BUFFER_LEN, context);
        let socket = connection.sockets.get_mut::<Socket>(connection.handle);
        socket
            .connect(
                connection.interface.context(),
                (ip_address(path.remote), path.port),
                (ip_address(local), local_port),
            )
            .ok()?;
        Some(self.connections.insert(path.without_source(), connection))
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.schedule.first().map(|(deadline, _)| *deadline)
    }

    /// Reads from, and sends for, each connection that had a packet or a datagram, or whose timer is due.
    pub fn advance(&mut self, datagrams: &mut Vec<Datagram>, context: &mut Context) {
        while self.next_deadline().is_some_and(|deadline| deadline <= context.now) {
            self.touched.extend(self.schedule.pop_first().map(|(_, id)| id));
        }
        self.touched.sort_unstable();
        self.touched.dedup();
        while let Some(id) = self.touched.pop() {
            let Some(Entry { connection, path, .. }) = self.connections.get(id) else { continue };
            let Connection { interface, sockets, handle, mtu, deframer, read_up_to, scheduled, early } =
                connection;
            let socket = sockets.get_mut::<Socket>(*handle);
            *read_up_to = read_up_to.wrapping_add(socket.recv_queue() as u32);
            while socket.can_recv()
                && socket.recv(|bytes| (bytes.len(), deframer.feed(bytes, *path, datagrams, context))).is_ok()
            {
            }
            if socket.may_send() && socket.send_slice(&std::mem::take(early)).is_ok() && !socket.may_recv() {
                socket.close();
            }
            let mut wire = Wire {
                incoming: None,
                outgoing: &mut self.segments,
                allocator: &mut context.allocator,
                mtu: *mtu,
            };
            interface.poll(instant(context.now), &mut wire, sockets);

            let is_over = !sockets.get::<Socket>(*handle).is_active();
            let deadline = interface.poll_at(instant(context.now), sockets).filter(|_| !is_over);
            let deadline = deadline
                .map(|at| Time(at.total_micros() as u64 * 1000).max(context.now + Duration::from_micros(50)));
            if let Some(earlier) = std::mem::replace(scheduled, deadline) {
                self.schedule.remove(&(earlier, id));
            }
            self.schedule.extend(deadline.map(|deadline| (deadline, id)));
            if is_over {
                self.connections.remove(id);
            }
        }
    }
}

#[cfg(test)]
mod tests;
