//! The TCP underlay on AF_XDP and DPDK ports, by the user-space stack smoltcp. It takes and returns IP packets.
//!
//! A smoltcp interface scans all its sockets for every packet. So each connection has an interface of its own, which we
//! look up by the remote address and TCP port.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::ops::RangeInclusive;
use std::time::Duration;

use lanegate_packet::ip::IpView;
use lanegate_packet::transport::{TcpHeader, tcp};
use lanegate_packet::tunnel::{Context, Datagram};
use lanegate_packet::{Address, Allocator, DropReason, Frame, Path, Time, TokenBucket, Via};
use smoltcp::iface::{Config, Interface, SocketHandle, SocketSet};
use smoltcp::phy::{self, DeviceCapabilities, Medium};
use smoltcp::socket::tcp::{CongestionControl, Socket, SocketBuffer, State};
use smoltcp::time::Instant;
use smoltcp::wire::{HardwareAddress, IpAddress, IpCidr};
use zerocopy::FromBytes;

use super::connections::{Connections, Entry, Id};
use super::framing::{self, Deframer};
use super::in_transit::{InTransit, Losses};
use super::syn_cookies::{Segment, SynCookies, renumber};
use super::{BUFFER_LEN, KEEPALIVE_TIME};

const MAX_CONNECTIONS: usize = 1024;
/// The rate limit on accepting connections, each of which takes large buffers, and a separate one on sending resets.
const STRANGER_INTERVAL: Duration = Duration::from_micros(200);
const STRANGER_BURST: u32 = 1000;

/// Looks up our source address and the MTU for a path.
pub type FindRoute<'a> = &'a mut dyn FnMut(&Path) -> Option<(Address, usize)>;

/// What smoltcp takes for its network during one call: at most one packet in, any number out.
struct PacketIo<'a> {
    incoming: Option<&'a [u8]>,
    outgoing: &'a mut Vec<Frame>,
    allocator: &'a mut Allocator,
    mtu: usize,
}

impl<'a> PacketIo<'a> {
    fn new(outgoing: &'a mut Vec<Frame>, allocator: &'a mut Allocator, mtu: usize) -> Self {
        Self { incoming: None, outgoing, allocator, mtu }
    }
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

impl phy::Device for PacketIo<'_> {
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

fn accepted_path(Segment { source, destination, .. }: &Segment) -> Path {
    Path {
        remote: source.address,
        local: destination.address,
        link: 0,
        port: source.port,
        via: Via::AcceptedTcp,
    }
}

fn renumber_outgoing(segments: &mut [Frame], offset: u32) {
    segments.iter_mut().for_each(|segment| _ = renumber(segment, |it| &mut it.sequence, offset));
}

struct Connection {
    interface: Interface,
    sockets: SocketSet<'static>,
    handle: SocketHandle,
    mtu: usize,
    /// Our sequence numbers on the wire, which start at the SYN cookie, less those that smoltcp uses.
    sequence_offset: u32,
    deframer: Deframer,
    /// The approximate sequence number up to which we have read, for `may_deliver`.
    read_up_to: u32,
    scheduled: Option<Time>,
    /// The datagrams, with their prefixes, that were queued before the TCP handshake completed.
    pending: Vec<u8>,
    in_transit: InTransit,
}

impl Connection {
    fn socket(&mut self) -> &mut Socket<'static> {
        self.sockets.get_mut(self.handle)
    }

    /// Whether smoltcp may be given this segment. It can panic on a sequence number about 2^31 from its window, and it
    /// reuses old state once a reset has returned its socket to `Listen`. Both cases are filtered out here.
    fn may_deliver(&mut self, sequence: u32) -> bool {
        match self.socket().state() {
            State::Listen => false,
            State::SynSent => {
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
    /// Each connection's next timer. An entry may outlive its connection, until the timer is due.
    schedule: BTreeSet<(Time, Id)>,
    to_poll: Vec<Id>,
    losses: Losses,
    syn_cookies: SynCookies,
    accept_limit: TokenBucket,
    reset_limit: TokenBucket,
    random_key: RandomState,
    random_counter: u64,
}

impl UserTcp {
    pub fn new(dial_ports: RangeInclusive<u16>) -> Self {
        Self {
            listen_port: None,
            segments: Vec::new(),
            dial_ports,
            connections: Connections::new(MAX_CONNECTIONS),
            schedule: BTreeSet::new(),
            to_poll: Vec::new(),
            losses: Losses::default(),
            syn_cookies: SynCookies::default(),
            accept_limit: TokenBucket::default(),
            reset_limit: TokenBucket::default(),
            random_key: RandomState::new(),
            random_counter: 0,
        }
    }

    fn random(&mut self) -> u64 {
        self.random_counter += 1;
        self.random_key.hash_one(self.random_counter)
    }

    fn new_connection(&mut self, local: Address, mtu: usize, context: &mut Context) -> Connection {
        let mut config = Config::new(HardwareAddress::Ip);
        config.random_seed = self.random();
        let mut io = PacketIo::new(&mut self.segments, &mut context.allocator, mtu);
        let mut interface = Interface::new(config, &mut io, instant(context.now));
        // A zero-length prefix makes every remote address on-link for smoltcp. Our router does the routing.
        interface.update_ip_addrs(|addresses| addresses.extend([IpCidr::new(ip_address(local), 0)]));
        // Right after the handshake smoltcp accepts 65,535 bytes times the window scale. That fits the buffer
        // only if its length is just below a power of two.
        let [incoming, outgoing] = [BUFFER_LEN - 1, BUFFER_LEN].map(|len| SocketBuffer::new(vec![0; len]));
        let mut socket = Socket::new(incoming, outgoing);
        socket.set_nagle_enabled(false);
        socket.set_congestion_control(CongestionControl::Cubic);
        socket.set_keep_alive(Some(KEEPALIVE_TIME.into()));
        socket.set_timeout(Some((2 * KEEPALIVE_TIME).into()));
        let mut sockets = SocketSet::new(Vec::new());
        Connection {
            interface,
            handle: sockets.add(socket),
            sockets,
            mtu,
            sequence_offset: 0,
            deframer: Deframer::default(),
            read_up_to: 0,
            scheduled: None,
            pending: Vec::new(),
            in_transit: self.losses.for_connection(),
        }
    }

    /// Consumes TCP packets that are addressed to the gateway.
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
        let flow = packet.flow_tuple()?;
        let (header, _) = TcpHeader::read_from_prefix(packet.payload(&flow.upper)).ok()?;
        let id = match self.connections.find(flow.source.address, flow.source.port) {
            Some(id) => id,
            None if self.listen_port != Some(flow.destination.port) => return None,
            None if header.flags & (tcp::SYN | tcp::ACK | tcp::RST) == tcp::SYN => {
                let syn = Segment::parse(&packet)?;
                let answer = self.syn_cookies.answer(&syn, route(&accepted_path(&syn))?.1, context.now);
                return answer.to_frame(&mut context.allocator).map(|frame| self.segments.push(frame));
            }
            None if header.flags & (tcp::ACK | tcp::RST) != tcp::ACK => return None,
            None => self.accept_or_reset(&Segment::parse(&packet)?, route, context)?,
        };
        self.to_poll.push(id);
        let connection = &mut self.connections.get(id)?.connection;
        connection.may_deliver(header.sequence.get()).then_some(())?;
        renumber(bytes, |it| &mut it.acknowledged, connection.sequence_offset.wrapping_neg())?;
        let first_answer = self.segments.len();
        let mut io = PacketIo::new(&mut self.segments, &mut context.allocator, connection.mtu);
        io.incoming = Some(bytes);
        connection.interface.poll_ingress_single(instant(context.now), &mut io, &mut connection.sockets);
        renumber_outgoing(&mut self.segments[first_answer..], connection.sequence_offset);
        Some(())
    }

    /// Makes a connection if `ack` returns a SYN cookie. Any other acknowledgement gets a reset, so that a client from
    /// before a restart reconnects.
    fn accept_or_reset(&mut self, ack: &Segment, route: FindRoute, context: &mut Context) -> Option<Id> {
        let now = context.now;
        if let Some((syn, cookie)) = self.syn_cookies.verify(ack, now) {
            self.accept_limit.take(now, STRANGER_INTERVAL, STRANGER_BURST).then_some(())?;
            if self.connections.make_room(now) {
                return self.accept(&syn, cookie, route, context);
            }
        }
        if self.reset_limit.take(now, STRANGER_INTERVAL, STRANGER_BURST) {
            self.segments.extend(ack.reset()?.to_frame(&mut context.allocator));
        }
        None
    }

    /// Gives smoltcp the client's SYN. Its SYN-ACK is not sent, as the client has had the one with the cookie.
    fn accept(&mut self, syn: &Segment, cookie: u32, route: FindRoute, context: &mut Context) -> Option<Id> {
        let path = accepted_path(syn);
        let mut connection = self.new_connection(path.local, route(&path)?.1, context);
        connection.socket().listen(syn.destination.port).ok()?;
        let (frame, mut answers) = (syn.to_frame(&mut context.allocator)?, Vec::new());
        let mut io = PacketIo::new(&mut answers, &mut context.allocator, connection.mtu);
        io.incoming = Some(&frame);
        connection.interface.poll(instant(context.now), &mut io, &mut connection.sockets);
        let syn_ack = Segment::parse(&IpView::parse(answers.first_mut()?).ok()?)?;
        connection.sequence_offset = cookie.wrapping_sub(syn_ack.header.seq_number.0 as u32);
        connection.read_up_to = syn.header.seq_number.0 as u32;
        Some(self.connections.insert(path, connection))
    }

    pub fn send(&mut self, datagrams: &mut Vec<Datagram>, route: FindRoute, context: &mut Context) {
        for Datagram { frame, path, .. } in datagrams.drain(..) {
            match self.write(&frame, &path, route, context) {
                Some(()) => context.sink.recycle(frame),
                None => context.sink.discard(frame, DropReason::SendFailed),
            }
        }
    }

    fn write(&mut self, datagram: &[u8], path: &Path, route: FindRoute, context: &mut Context) -> Option<()> {
        let id = match self.connections.find(path.remote, path.port) {
            None if path.via == Via::DialedTcp && self.connections.may_dial(path, context.now) => {
                self.dial(path, route, context)?
            }
            id => id?,
        };
        self.connections.on_sent(id, context.now);
        self.to_poll.push(id);
        let Connection { sockets, handle, pending, in_transit, .. } =
            &mut self.connections.get(id)?.connection;
        let socket = sockets.get_mut::<Socket>(*handle);
        let prefix = framing::prefix(datagram)?;
        let len = prefix.len() + datagram.len();
        (pending.len() + socket.send_queue() + len <= socket.send_capacity()).then_some(())?;
        if socket.state() == State::SynSent {
            // smoltcp accepts no data yet, and losing this datagram would cost a tunnel handshake's timeout.
            pending.extend(prefix.iter().chain(datagram));
        } else {
            socket.send_slice(&prefix).and_then(|_| socket.send_slice(datagram)).ok()?;
        }
        in_transit.on_queued(len);
        Some(())
    }

    fn dial(&mut self, path: &Path, route: FindRoute, context: &mut Context) -> Option<Id> {
        let (local, mtu) = route(path)?;
        let local_port = self.dial_ports.clone().nth(self.random() as usize % self.dial_ports.len())?;
        let mut connection = self.new_connection(local, mtu, context);
        let socket = connection.sockets.get_mut::<Socket>(connection.handle);
        let remote = (ip_address(path.remote), path.port);
        socket.connect(connection.interface.context(), remote, (ip_address(local), local_port)).ok()?;
        Some(self.connections.insert(path.without_source(), connection))
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.schedule.first().map(|(deadline, _)| *deadline)
    }

    /// Polls each connection that got a segment or a datagram, or whose timer is due. Datagrams that have arrived are
    /// appended to `datagrams`, and packets to send to `self.segments`.
    pub fn advance(&mut self, datagrams: &mut Vec<Datagram>, context: &mut Context) {
        while self.next_deadline().is_some_and(|deadline| deadline <= context.now) {
            self.to_poll.extend(self.schedule.pop_first().map(|(_, id)| id));
        }
        self.to_poll.sort_unstable();
        self.to_poll.dedup();
        while let Some(id) = self.to_poll.pop() {
            let Some(Entry { connection, path, .. }) = self.connections.get(id) else { continue };
            let Connection {
                interface,
                sockets,
                handle,
                mtu,
                deframer,
                read_up_to,
                scheduled,
                pending,
                in_transit,
                sequence_offset,
            } = connection;
            let socket = sockets.get_mut::<Socket>(*handle);
            *read_up_to = read_up_to.wrapping_add(socket.recv_queue() as u32);
            while socket.can_recv()
                && socket.recv(|bytes| (bytes.len(), deframer.feed(bytes, *path, datagrams, context))).is_ok()
            {
            }
            if socket.may_send() && socket.send_slice(&std::mem::take(pending)).is_ok() && !socket.may_recv()
            {
                socket.close();
            }
            let first_segment = self.segments.len();
            let mut io = PacketIo::new(&mut self.segments, &mut context.allocator, *mtu);
            interface.poll(instant(context.now), &mut io, sockets);
            renumber_outgoing(&mut self.segments[first_segment..], *sequence_offset);

            in_transit.on_sent(pending.len() + sockets.get::<Socket>(*handle).send_queue());
            in_transit.is_receiving = deframer.is_within_datagram();
            let is_closed = !sockets.get::<Socket>(*handle).is_active();
            let deadline = interface.poll_at(instant(context.now), sockets).filter(|_| !is_closed);
            let deadline = deadline
                .map(|at| Time(at.total_micros() as u64 * 1000).max(context.now + Duration::from_micros(50)));
            if let Some(earlier) = std::mem::replace(scheduled, deadline) {
                self.schedule.remove(&(earlier, id));
            }
            self.schedule.extend(deadline.map(|deadline| (deadline, id)));
            if is_closed {
                self.connections.remove(id);
            }
        }
        self.losses.count(context);
    }
}

#[cfg(test)]
mod tests;
