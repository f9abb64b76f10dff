//! The carrier over the kernel's UDP sockets.

use std::collections::HashMap;
use std::io::{self, IoSlice};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use arrayvec::ArrayVec;
use lanegate_packet::ip::DEFAULT_TTL;
use lanegate_packet::tunnel::{Context, Datagram};
use lanegate_packet::{Address, BURST, DropReason, Path, Time};
use lanegate_sys::messages::{self, Envelope};
use lanegate_sys::socket;
use rustix::io::Errno;
use socket2::{Domain, SockRef, Socket, Type};

use crate::{MAX_UNDERLAY_DESCRIPTORS, Underlay};

const SOCKET_BUFFER_BYTES: i32 = 4 << 20;
const SLOT_LEN: usize = 1 << 16;
const MAX_SLOTS: usize = 32;
/// What the oldest kernels with segmentation accept in one message.
const MAX_SEGMENTS: usize = 64;
const MAX_MESSAGE_LEN: usize = 65_507;
const DATAGRAMS_PER_CALL: usize = 256;
/// A path that refused segmentation is tried again after this long, as its MTU may have grown.
const REFUSAL_MEMORY: Duration = Duration::from_secs(600);
/// When this many paths have refused, all are forgotten.
const MAX_REFUSALS: usize = 16_384;

/// One socket for each IP version that the host has, IPv4 first, on one port.
pub struct Sockets(pub Vec<OwnedFd>);

impl Sockets {
    /// Port 0 picks a free one.
    /// The kernel spreads the senders over the `queues` sets that this returns.
    pub fn bind(port: u16, mark: u32, queues: usize) -> io::Result<Vec<Self>> {
        let open = |domain| Socket::new(domain, Type::DGRAM, None);
        // The first set binds without sharing, so that a port that another program has is still refused.
        let mut sets = vec![Self::bind_with(port, mark, open)?];
        let port = sets[0].port()?;
        for _ in 1..queues {
            sets[0].0.iter().try_for_each(|socket| SockRef::from(socket).set_reuse_port(true))?;
            let open_shared = |domain| open(domain).and_then(|it| it.set_reuse_port(true).map(|()| it));
            sets.push(Self::bind_with(port, mark, open_shared)?);
        }
        Ok(sets)
    }

    fn bind_with(port: u16, mark: u32, open: impl Fn(Domain) -> io::Result<Socket>) -> io::Result<Self> {
        let bind = |address: SocketAddr| {
            let socket = open(Domain::for_address(address))?;
            if address.is_ipv4() { socket::allow_fragments(&socket) } else { socket.set_only_v6(true) }?;
            // The router knows our datagrams by this TTL when the host routes them back to us.
            let ttl = DEFAULT_TTL.into();
            if address.is_ipv4() { socket.set_ttl_v4(ttl) } else { socket.set_unicast_hops_v6(ttl) }?;
            socket::report_arrival(&socket, address.is_ipv4())?;
            socket::set_buffers(&socket, SOCKET_BUFFER_BYTES)?;
            // Without it, datagrams arrive one by one.
            let _ = socket::enable_coalescing(&socket);
            if mark != 0 {
                socket.set_mark(mark)?;
            }
            socket.bind(&address.into()).map(|()| OwnedFd::from(socket))
        };
        let mut tries_left = if port == 0 { 100 } else { 0 };
        loop {
            let mut sockets = Self(vec![bind((Ipv4Addr::UNSPECIFIED, port).into())?]);
            match bind((Ipv6Addr::UNSPECIFIED, sockets.port()?).into()) {
                Ok(v6) => sockets.0.push(v6),
                Err(error) => match Errno::from_io_error(&error) {
                    Some(Errno::AFNOSUPPORT | Errno::PROTONOSUPPORT | Errno::ADDRNOTAVAIL) => {}
                    Some(Errno::ADDRINUSE) if tries_left > 0 => {
                        tries_left -= 1;
                        continue;
                    }
                    _ => return Err(error),
                },
            }
            return Ok(sockets);
        }
    }

    pub fn port(&self) -> io::Result<u16> {
        Ok(SockRef::from(&self.0[0]).local_addr()?.as_socket().map_or(0, |address| address.port()))
    }

    /// How many messages the kernel has dropped because we did not read them in time.
    pub fn missed(&self) -> u64 {
        self.0.iter().filter_map(|it| socket::overflows(it).ok()).map(u64::from).sum()
    }

    pub fn set_mark(&self, mark: u32) -> io::Result<()> {
        self.0.iter().try_for_each(|socket| SockRef::from(socket).set_mark(mark))
    }
}

/// Datagrams in a row that can leave as one message.
struct Run {
    range: Range<usize>,
    envelope: Envelope,
}

pub struct UdpUnderlay {
    sockets: Sockets,
    /// Untouched pages cost nothing, so only the slots in use count.
    memory: Vec<u8>,
    /// Fewer while messages hold many datagrams each, so that a batch stays in the cache.
    slots: usize,
    has_segmentation: bool,
    /// Until when each address gets its datagrams singly.
    refusals: HashMap<Address, Time>,
    has_logged_refusal: bool,
    runs: Vec<Run>,
}

impl UdpUnderlay {
    pub fn new(sockets: Sockets) -> Self {
        Self {
            has_segmentation: sockets.0.iter().all(socket::has_segmentation),
            sockets,
            memory: vec![0; MAX_SLOTS * SLOT_LEN],
            slots: 2,
            refusals: HashMap::new(),
            has_logged_refusal: false,
            runs: Vec::new(),
        }
    }

    fn plan(&mut self, datagrams: &[Datagram], now: Time) {
        let mut start = 0;
        while let Some(Datagram { frame, path, class }) = datagrams.get(start) {
            let may_segment =
                self.has_segmentation && self.refusals.get(&path.remote).is_none_or(|until| now >= *until);
            let most =
                if may_segment { (MAX_MESSAGE_LEN / frame.len().max(1)).clamp(1, MAX_SEGMENTS) } else { 1 };
            // Only the last segment may be shorter.
            let joins = |pair: &&[Datagram]| {
                let fits =
                    pair[0].frame.len() == frame.len() && (1..=frame.len()).contains(&pair[1].frame.len());
                fits && pair[1].path == *path && pair[1].class == *class
            };
            let count = 1 + datagrams[start..].windows(2).take(most - 1).take_while(joins).count();
            let envelope = Envelope {
                remote: path.socket_address(),
                local: (path.local != Address::UNSPECIFIED).then(|| path.local.ip()),
                interface: 0,
                class: *class,
                segment_len: if count > 1 { frame.len() as u16 } else { 0 },
            };
            self.runs.push(Run { range: start..start + count, envelope });
            start += count;
        }
    }

    /// Returns how many datagrams could not be sent.
    fn send_some(&mut self, datagrams: &[Datagram], now: Time) -> usize {
        let parts: ArrayVec<IoSlice, DATAGRAMS_PER_CALL> =
            datagrams.iter().map(|it| IoSlice::new(&it.frame)).collect();
        self.plan(datagrams, now);
        let mut runs = std::mem::take(&mut self.runs);
        let (mut rest, mut lost) = (runs.as_slice(), 0);
        while let Some(first) = rest.first() {
            let same_version = rest
                .iter()
                .take_while(|run| run.envelope.remote.is_ipv4() == first.envelope.remote.is_ipv4());
            match self.send_messages(
                &first.envelope,
                same_version.map(|run| (run.envelope, &parts[run.range.clone()])),
            ) {
                Ok(sent) => rest = &rest[sent.max(1)..],
                Err(error) => {
                    lost += first.range.len()
                        - self.send_another_way(first.envelope, &parts[first.range.clone()], &error, now);
                    rest = &rest[1..];
                }
            }
        }
        runs.clear();
        self.runs = runs;
        lost
    }

    fn send_messages<'a>(
        &self,
        like: &Envelope,
        messages: impl Iterator<Item = (Envelope, &'a [IoSlice<'a>])>,
    ) -> io::Result<usize> {
        let socket = self.sockets.0.get(usize::from(like.remote.is_ipv6())).ok_or(Errno::AFNOSUPPORT)?;
        messages::send(socket.as_fd(), messages)
    }

    /// The path may refuse segmentation, or our source address may be gone, and the error does not say
    /// which. Returns how many datagrams left.
    #[cold]
    fn send_another_way(
        &mut self,
        envelope: Envelope,
        parts: &[IoSlice],
        error: &io::Error,
        now: Time,
    ) -> usize {
        const CURABLE: [Errno; 6] =
            [Errno::INVAL, Errno::IO, Errno::MSGSIZE, Errno::NETUNREACH, Errno::ADDRNOTAVAIL, Errno::NODEV];
        if !Errno::from_io_error(error).is_some_and(|errno| CURABLE.contains(&errno)) {
            return 0;
        }
        let singly = |envelope: Envelope| {
            let envelope = Envelope { segment_len: 0, ..envelope };
            self.send_messages(&envelope, parts.chunks(1).map(|part| (envelope, part))).ok()
        };
        let mut sent = if parts.len() > 1 { singly(envelope) } else { None };
        if sent.is_none() && envelope.local.is_some() {
            let envelope = Envelope { local: None, ..envelope };
            if self.send_messages(&envelope, std::iter::once((envelope, parts))).is_ok() {
                return parts.len();
            }
            sent = if parts.len() > 1 { singly(envelope) } else { None };
        }
        if sent.is_some() {
            self.remember_refusal(envelope.remote, error, now);
        }
        sent.unwrap_or(0)
    }

    fn remember_refusal(&mut self, remote: SocketAddr, error: &io::Error, now: Time) {
        if self.refusals.len() >= MAX_REFUSALS {
            self.refusals.clear();
        }
        self.refusals.insert(remote.ip().into(), now + REFUSAL_MEMORY);
        if !std::mem::replace(&mut self.has_logged_refusal, true) {
            tracing::warn!(
                "the path to {remote} refuses UDP segmentation ({error}), so datagrams on it and on paths like it \
                 leave one by one; if its MTU is too small for the tunnel's, a lower MTU will be faster"
            );
        }
    }
}

impl Underlay for UdpUnderlay {
    fn descriptors(&self) -> ArrayVec<BorrowedFd<'_>, MAX_UNDERLAY_DESCRIPTORS> {
        self.sockets.0.iter().map(AsFd::as_fd).collect()
    }

    fn receive(&mut self, ready: usize, datagrams: &mut Vec<Datagram>, context: &mut Context) {
        let before = datagrams.len();
        let memory = &mut self.memory[..self.slots * SLOT_LEN];
        let messages = messages::receive(self.sockets.0[ready].as_fd(), memory, SLOT_LEN, |message| {
            let Some((envelope, bytes)) = message.filter(|(_, bytes)| !bytes.is_empty()) else {
                return context.sink.drops.add(DropReason::Malformed, 1);
            };
            let local = envelope.local.filter(|local| !local.is_multicast()).map(Address::from);
            let path = Path {
                local: local.unwrap_or_default(),
                link: envelope.interface,
                ..Path::to(envelope.remote)
            };
            let segment_len =
                if envelope.segment_len == 0 { bytes.len() } else { envelope.segment_len.into() };
            for segment in bytes.chunks(segment_len) {
                match context.allocator.copy(segment) {
                    Some(frame) => datagrams.push(Datagram { frame, path, class: envelope.class }),
                    None => context.sink.drops.add(DropReason::NoBuffer, 1),
                }
            }
        });
        if let Ok(messages @ 1..) = messages {
            let for_a_batch = 2 * BURST * messages / (datagrams.len() - before).max(1);
            self.slots = for_a_batch.min(2 * messages).clamp(2, MAX_SLOTS);
        }
    }

    fn is_nearly_full(&self, position: usize) -> bool {
        let usage = self.sockets.0.get(position).and_then(|it| socket::receive_buffer_use(it).ok());
        usage.is_some_and(|(used, size)| used > crate::nearly_full_level(size))
    }

    fn send(&mut self, datagrams: &mut Vec<Datagram>, context: &mut Context) {
        for some in datagrams.chunks(DATAGRAMS_PER_CALL) {
            context.sink.drops.add(DropReason::SendFailed, self.send_some(some, context.now));
        }
        datagrams.drain(..).for_each(|datagram| context.sink.recycle(datagram.frame));
    }
}

#[cfg(test)]
mod tests;
