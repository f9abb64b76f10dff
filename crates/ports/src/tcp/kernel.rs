//! The TCP underlay on non-blocking kernel sockets. Each call of `receive` reads each connection at most once.

use std::io;
use std::mem::MaybeUninit;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use arrayvec::ArrayVec;
use lanegate_handover::ports::TcpConnection;
use lanegate_packet::tunnel::{Context, Datagram};
use lanegate_packet::{BURST, DropReason, Path, Time, Via};
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::SendFlags;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};

use super::connections::{Connections, Entry, Id};
use super::framing::{self, Deframer};
use super::in_transit::{InTransit, Losses};
use super::{BUFFER_LEN, KEEPALIVE_TIME, SocketSupply};
use crate::{MAX_UNDERLAY_DESCRIPTORS, Underlay};

pub const MAX_CONNECTIONS: u64 = 4096;
/// The descriptors reserved for everything else that the process has open.
const OTHER_DESCRIPTORS: u64 = 64;
/// The epoll token of all listening sockets. A connection's token is its identifier, which is never 0.
const LISTENER_TOKEN: Id = 0;
const EVENTS_PER_CALL: usize = 16;

/// One listening socket for each IP version that the host has.
pub fn listen(port: u16) -> io::Result<Vec<OwnedFd>> {
    let listen = |address: SocketAddr| {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
        socket.set_reuse_address(true)?;
        if address.is_ipv6() {
            socket.set_only_v6(true)?;
        }
        socket.bind(&address.into()).and_then(|()| socket.listen(1024)).map(|()| OwnedFd::from(socket))
    };
    let v4 = listen((Ipv4Addr::UNSPECIFIED, port).into())?;
    match listen((Ipv6Addr::UNSPECIFIED, port).into()) {
        Ok(v6) => Ok(vec![v4, v6]),
        Err(error) if error.kind() == io::ErrorKind::AddrInUse => Err(error),
        Err(_) => Ok(vec![v4]),
    }
}

/// Sets the listener's firewall mark, which the connections that it accepts inherit.
pub fn set_mark(listener: &OwnedFd, mark: u32) -> io::Result<()> {
    let listener = SockRef::from(listener);
    if listener.mark()? == mark { Ok(()) } else { listener.set_mark(mark) }
}

/// Raises `RLIMIT_NOFILE` to fit the most connections and `further` descriptors, as far as the hard limit allows.
pub fn raise_descriptor_limit(further: usize) -> io::Result<()> {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wanted = maximum.unwrap_or(u64::MAX).min(MAX_CONNECTIONS + OTHER_DESCRIPTORS + further as u64);
    Ok(setrlimit(Resource::Nofile, Rlimit { current: current.map(|it| it.max(wanted)), maximum })?)
}

struct Connection {
    socket: Arc<OwnedFd>,
    deframer: Deframer,
    unsent: Vec<u8>,
    /// The socket did not take all of `unsent`, so epoll watches for it to become writable.
    is_blocked: bool,
    in_transit: InTransit,
}

pub struct KernelTcp {
    epoll: OwnedFd,
    listeners: Vec<Socket>,
    supply: SocketSupply,
    connections: Connections<Connection>,
    buffer: Vec<u8>,
    to_flush: Vec<Id>,
    losses: Losses,
}

impl KernelTcp {
    pub fn new(listeners: Vec<OwnedFd>, supply: SocketSupply) -> io::Result<Self> {
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        let listeners: Vec<_> = listeners.into_iter().map(Socket::from).collect();
        for listener in &listeners {
            epoll::add(&epoll, listener, EventData::new_u64(LISTENER_TOKEN), EventFlags::IN)?;
        }
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let descriptors = descriptors.min(MAX_CONNECTIONS + OTHER_DESCRIPTORS);
        let connections = Connections::new(descriptors.saturating_sub(OTHER_DESCRIPTORS) as usize);
        Ok(Self {
            epoll,
            listeners,
            supply,
            connections,
            buffer: vec![0; BUFFER_LEN],
            to_flush: Vec::new(),
            losses: Losses::default(),
        })
    }

    fn register(&mut self, socket: Socket, path: Path) -> io::Result<Id> {
        socket.set_tcp_nodelay(true)?;
        let keepalive = TcpKeepalive::new().with_time(KEEPALIVE_TIME).with_interval(KEEPALIVE_TIME / 4);
        socket.set_tcp_keepalive(&keepalive)?;
        socket.set_tcp_user_timeout(Some(2 * KEEPALIVE_TIME))?;
        // Data queued in the kernel only adds latency for the flows inside the tunnel, so keep that queue short.
        socket.set_tcp_notsent_lowat(BUFFER_LEN as u32)?;
        let connection = Connection {
            socket: Arc::new(socket.into()),
            deframer: Deframer::default(),
            unsent: Vec::new(),
            is_blocked: false,
            in_transit: self.losses.for_connection(),
        };
        let id = self.connections.insert(path, connection);
        let entry = self.connections.get(id).ok_or(Errno::NOENT)?;
        let socket = &entry.connection.socket;
        if let Err(errno) = epoll::add(&self.epoll, socket, EventData::new_u64(id), EventFlags::IN) {
            self.connections.remove(id);
            return Err(errno.into());
        }
        Ok(id)
    }

    /// Nothing is read or sent here, as the earlier process may yet go on with the connection.
    fn adopt(&mut self, record: TcpConnection, socket: OwnedFd) -> Option<()> {
        let deframer = Deframer::with_partial(record.received)?;
        if record.unsent.len() > BUFFER_LEN || !self.connections.make_room(Time::default()) {
            return None;
        }
        let id = self.register(socket.into(), record.path.into()).ok()?;
        self.connections.protect(id, record.protected_until.into());
        let connection = &mut self.connections.get(id)?.connection;
        connection.in_transit.is_receiving = deframer.is_within_datagram();
        (connection.deframer, connection.unsent) = (deframer, record.unsent);
        if !connection.unsent.is_empty() {
            connection
                .unsent
                .chunks(u16::MAX.into())
                .for_each(|it| connection.in_transit.on_queued(it.len()));
            connection.is_blocked = true;
            let events = EventFlags::IN | EventFlags::OUT;
            epoll::modify(&self.epoll, &connection.socket, EventData::new_u64(id), events).ok()?;
        }
        Some(())
    }

    fn accept(&mut self, now: Time) {
        for at in 0..self.listeners.len() {
            if let Ok((socket, remote)) = self.listeners[at].accept()
                && let Some(remote) = remote.as_socket()
                && socket.set_nonblocking(true).is_ok()
                && self.connections.make_room(now)
            {
                // On failure the socket is dropped, so the client sees its connection close.
                let _ = self.register(socket, Path { via: Via::AcceptedTcp, ..Path::to(remote) });
            }
        }
    }

    fn dial(&mut self, path: &Path) -> io::Result<Id> {
        let socket = self.supply.take(path.remote.is_v4())?;
        match socket.connect(&path.socket_address().into()) {
            Err(error) if Errno::from_io_error(&error) != Some(Errno::INPROGRESS) => Err(error),
            _ => self.register(socket, path.without_source()),
        }
    }

    fn read(&mut self, id: Id, datagrams: &mut Vec<Datagram>, context: &mut Context) {
        let Some(Entry { connection, path, .. }) = self.connections.get(id) else { return };
        match rustix::io::read(&connection.socket, self.buffer.as_mut_slice()) {
            Ok(len @ 1..) => {
                connection.deframer.feed(&self.buffer[..len], *path, datagrams, context);
                connection.in_transit.is_receiving = connection.deframer.is_within_datagram();
            }
            Err(Errno::AGAIN) => {}
            Ok(0) | Err(_) => drop(self.connections.remove(id)),
        }
    }

    fn flush(&mut self, id: Id) {
        let entry = self.connections.get(id).filter(|it| !it.connection.unsent.is_empty());
        let Some(Entry { connection, .. }) = entry else { return };
        let flushed = match rustix::net::send(&connection.socket, &connection.unsent, SendFlags::NOSIGNAL) {
            Ok(sent) => Ok(sent),
            Err(Errno::AGAIN) => Ok(0),
            Err(errno) => Err(errno),
        };
        let result = flushed.and_then(|sent| {
            connection.unsent.drain(..sent);
            connection.in_transit.on_sent(connection.unsent.len());
            let is_blocked = !connection.unsent.is_empty();
            if std::mem::replace(&mut connection.is_blocked, is_blocked) == is_blocked {
                return Ok(());
            }
            let events = if is_blocked { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
            epoll::modify(&self.epoll, &connection.socket, EventData::new_u64(id), events)
        });
        if result.is_err() {
            self.connections.remove(id);
        }
    }

    fn enqueue(&mut self, Datagram { frame, path, .. }: &Datagram, now: Time) -> Option<()> {
        let id = match self.connections.find(path.remote, path.port) {
            None if path.via == Via::DialedTcp && self.connections.may_dial(path, now) => {
                self.dial(path).ok()?
            }
            id => id?,
        };
        let has_room = |it: &Connection| it.unsent.len() + framing::PREFIX_LEN + frame.len() <= BUFFER_LEN;
        if self.connections.get(id).is_some_and(|it| !has_room(&it.connection) && !it.connection.is_blocked) {
            self.flush(id);
        }
        let connection = Some(&mut self.connections.get(id)?.connection).filter(|it| has_room(it))?;
        if connection.unsent.is_empty() {
            self.to_flush.push(id);
        }
        connection.unsent.extend(framing::prefix(frame)?);
        connection.unsent.extend_from_slice(frame);
        connection.in_transit.on_queued(framing::PREFIX_LEN + frame.len());
        Some(())
    }
}

impl Underlay for KernelTcp {
    fn descriptors(&self) -> ArrayVec<BorrowedFd<'_>, MAX_UNDERLAY_DESCRIPTORS> {
        [self.epoll.as_fd()].into_iter().collect()
    }

    fn receive(&mut self, _: usize, datagrams: &mut Vec<Datagram>, context: &mut Context) {
        let mut events = [MaybeUninit::uninit(); EVENTS_PER_CALL];
        let Ok((events, _)) = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default())) else {
            return;
        };
        for &mut epoll::Event { flags, data, .. } in events {
            match data.u64() {
                LISTENER_TOKEN => self.accept(context.now),
                id => {
                    if flags.contains(EventFlags::OUT) {
                        self.flush(id);
                    }
                    // epoll is level-triggered, so a connection that is skipped here is reported again.
                    if flags != EventFlags::OUT && datagrams.len() < 16 * BURST {
                        self.read(id, datagrams, context);
                    }
                }
            }
        }
        self.losses.count(context);
    }

    fn send(&mut self, datagrams: &mut Vec<Datagram>, context: &mut Context) {
        for datagram in datagrams.drain(..) {
            match self.enqueue(&datagram, context.now) {
                Some(()) => context.sink.recycle(datagram.frame),
                None => context.sink.discard_datagram(datagram, DropReason::SendFailed),
            }
        }
        while let Some(id) = self.to_flush.pop() {
            self.connections.on_sent(id, context.now);
            self.flush(id);
        }
        self.losses.count(context);
    }

    fn close(self: Box<Self>, context: &mut Context) {
        drop(self.connections);
        self.losses.count(context);
    }

    fn export(&self) -> Vec<(TcpConnection, Arc<OwnedFd>)> {
        let export = |Entry { connection, path, protected_until }: &Entry<Connection>| {
            let record = TcpConnection {
                path: (*path).into(),
                protected_until: (*protected_until).into(),
                received: connection.deframer.partial().to_vec(),
                unsent: connection.unsent.clone(),
            };
            (record, connection.socket.clone())
        };
        self.connections.iter().map(export).collect()
    }

    fn import(&mut self, connections: Vec<(TcpConnection, OwnedFd)>) {
        // A connection that cannot be adopted closes with the earlier process, and its peer or we dial again.
        connections.into_iter().for_each(|(record, socket)| _ = self.adopt(record, socket));
    }
}
