//! The UDP underlay on kernel sockets, with batched system calls, GSO and GRO.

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
use lanegate_sys::mmsg::{self, Metadata};
use lanegate_sys::socket;
use rustix::io::Errno;
use socket2::{Domain, SockRef, Socket, Type};

use crate::{MAX_UNDERLAY_DESCRIPTORS, Underlay};

const RECEIVE_BUFFER_BYTES: i32 = 4 << 20;
/// A datagram counts against the send buffer until it has left the host. If that buffer could fill, those that wait for
/// one slow link or silent neighbour would stop all others. So only the kernel's queue for that link or neighbour
/// limits them, as it does for forwarded packets.
const SEND_BUFFER_BYTES: i32 = 512 << 20;
const SLOT_LEN: usize = 1 << 16;
const MAX_SLOTS: usize = 32;
/// The most segments that the oldest kernels with UDP GSO accept in one message.
const MAX_SEGMENTS: usize = 64;
const MAX_MESSAGE_LEN: usize = 65_507;
const DATAGRAMS_PER_CALL: usize = 256;
/// After a path has refused GSO, it is tried again this much later, as its MTU may have grown.
const GSO_RETRY_INTERVAL: Duration = Duration::from_secs(600);
/// The bound on remembered refusals. On reaching it, all are forgotten.
const MAX_GSO_REFUSALS: usize = 16_384;

/// One socket for each IP version that the host has, IPv4 first, all on the same UDP port.
pub struct Sockets(pub Vec<OwnedFd>);

impl Sockets {
    /// Returns `queues` sets of sockets, over which `SO_REUSEPORT` spreads the senders. UDP port 0 picks a free one.
    pub fn bind(port: u16, mark: u32, queues: usize) -> io::Result<Vec<Self>> {
        let open = |domain| Socket::new(domain, Type::DGRAM, None);
        // The first set binds without `SO_REUSEPORT`, so that binding fails if another program has the UDP port.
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
            // The router recognises our own datagrams by this TTL if the host routes them back into the tunnel.
            let ttl = DEFAULT_TTL.into();
            if address.is_ipv4() { socket.set_ttl_v4(ttl) } else { socket.set_unicast_hops_v6(ttl) }?;
            socket::enable_packet_info(&socket, address.is_ipv4())?;
            socket::set_receive_buffer(&socket, RECEIVE_BUFFER_BYTES)?;
            socket::set_send_buffer(&socket, SEND_BUFFER_BYTES)?;
            // GRO is optional: without it, each message holds one datagram.
            let _ = socket::enable_gro(&socket);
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
        self.0.iter().filter_map(|it| socket::receive_drops(it).ok()).map(u64::from).sum()
    }

    pub fn set_mark(&self, mark: u32) -> io::Result<()> {
        self.0.iter().try_for_each(|socket| SockRef::from(socket).set_mark(mark))
    }
}

/// Consecutive datagrams that can be sent as one GSO message.
struct Message {
    range: Range<usize>,
    metadata: Metadata,
}

pub struct UdpUnderlay {
    sockets: Sockets,
    /// The receive buffer, with one slot for each message. Slots that are never used take no physical memory.
    memory: Vec<u8>,
    /// The slots offered to each receive call: fewer while GRO fills each with many datagrams, to stay in the cache.
    slots: usize,
    has_gso: bool,
    /// For each address whose path refused GSO, the time until which its datagrams are sent singly.
    gso_refusals: HashMap<Address, Time>,
    has_logged_refusal: bool,
    outgoing: Vec<Message>,
}

impl UdpUnderlay {
    pub fn new(sockets: Sockets) -> Self {
        Self {
            has_gso: sockets.0.iter().all(socket::has_gso),
            sockets,
            memory: vec![0; MAX_SLOTS * SLOT_LEN],
            slots: 2,
            gso_refusals: HashMap::new(),
            has_logged_refusal: false,
            outgoing: Vec::new(),
        }
    }

    fn group_into_messages(&mut self, datagrams: &[Datagram], now: Time) {
        let mut start = 0;
        while let Some(Datagram { frame, path, class }) = datagrams.get(start) {
            let may_segment =
                self.has_gso && self.gso_refusals.get(&path.remote).is_none_or(|until| now >= *until);
            let max_count =
                if may_segment { (MAX_MESSAGE_LEN / frame.len().max(1)).clamp(1, MAX_SEGMENTS) } else { 1 };
            // Only the last segment may be shorter.
            let joins = |pair: &&[Datagram]| {
                let fits =
                    pair[0].frame.len() == frame.len() && (1..=frame.len()).contains(&pair[1].frame.len());
                fits && pair[1].path == *path && pair[1].class == *class
            };
            let count = 1 + datagrams[start..].windows(2).take(max_count - 1).take_while(joins).count();
            let metadata = Metadata {
                remote: path.socket_address(),
                local: (path.local != Address::UNSPECIFIED).then(|| path.local.ip()),
                link: 0,
                class: *class,
                segment_len: if count > 1 { frame.len() as u16 } else { 0 },
            };
            self.outgoing.push(Message { range: start..start + count, metadata });
            start += count;
        }
    }

    /// Returns how many datagrams could not be sent.
    fn send_chunk(&mut self, datagrams: &[Datagram], now: Time) -> usize {
        let parts: ArrayVec<IoSlice, DATAGRAMS_PER_CALL> =
            datagrams.iter().map(|it| IoSlice::new(&it.frame)).collect();
        self.group_into_messages(datagrams, now);
        let mut outgoing = std::mem::take(&mut self.outgoing);
        let mut rest = outgoing.as_slice();
        let mut lost = 0;
        while let Some(first) = rest.first() {
            let same_version =
                rest.iter().take_while(|it| it.metadata.remote.is_ipv4() == first.metadata.remote.is_ipv4());
            let messages = same_version.map(|it| (it.metadata, &parts[it.range.clone()]));
            match self.send_messages(&first.metadata, messages) {
                Ok(sent) => rest = &rest[sent.max(1)..],
                Err(error) => {
                    let sent = self.resend(first.metadata, &parts[first.range.clone()], &error, now);
                    lost += first.range.len() - sent;
                    rest = &rest[1..];
                }
            }
        }
        outgoing.clear();
        self.outgoing = outgoing;
        lost
    }

    fn send_messages<'a>(
        &self,
        first: &Metadata,
        messages: impl Iterator<Item = (Metadata, &'a [IoSlice<'a>])>,
    ) -> io::Result<usize> {
        let socket = self.sockets.0.get(usize::from(first.remote.is_ipv6())).ok_or(Errno::AFNOSUPPORT)?;
        mmsg::send(socket.as_fd(), messages)
    }

    /// Retries a failed message without GSO, without its source address, then without both: the error does not tell
    /// whether the path refuses GSO or the address is gone. Returns how many datagrams were sent.
    #[cold]
    fn resend(&mut self, metadata: Metadata, parts: &[IoSlice], error: &io::Error, now: Time) -> usize {
        const RETRYABLE: [Errno; 6] =
            [Errno::INVAL, Errno::IO, Errno::MSGSIZE, Errno::NETUNREACH, Errno::ADDRNOTAVAIL, Errno::NODEV];
        if !Errno::from_io_error(error).is_some_and(|errno| RETRYABLE.contains(&errno)) {
            return 0;
        }
        let singly = |metadata: Metadata| {
            let metadata = Metadata { segment_len: 0, ..metadata };
            self.send_messages(&metadata, parts.chunks(1).map(|part| (metadata, part))).ok()
        };
        let mut sent = if parts.len() > 1 { singly(metadata) } else { None };
        if sent.is_none() && metadata.local.is_some() {
            let metadata = Metadata { local: None, ..metadata };
            if self.send_messages(&metadata, std::iter::once((metadata, parts))).is_ok() {
                return parts.len();
            }
            sent = if parts.len() > 1 { singly(metadata) } else { None };
        }
        if sent.is_some() {
            self.remember_refusal(metadata.remote, error, now);
        }
        sent.unwrap_or(0)
    }

    fn remember_refusal(&mut self, remote: SocketAddr, error: &io::Error, now: Time) {
        if self.gso_refusals.len() >= MAX_GSO_REFUSALS {
            self.gso_refusals.clear();
        }
        self.gso_refusals.insert(remote.ip().into(), now + GSO_RETRY_INTERVAL);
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
        let messages = mmsg::receive(self.sockets.0[ready].as_fd(), memory, SLOT_LEN, |message| {
            let Some((metadata, bytes)) = message.filter(|(_, bytes)| !bytes.is_empty()) else {
                return context.sink.drops.add(DropReason::Malformed, 1);
            };
            let local = metadata.local.filter(|local| !local.is_multicast()).map(Address::from);
            let path =
                Path { local: local.unwrap_or_default(), link: metadata.link, ..Path::to(metadata.remote) };
            let segment_len =
                if metadata.segment_len == 0 { bytes.len() } else { metadata.segment_len.into() };
            for segment in bytes.chunks(segment_len) {
                match context.allocator.copy(segment) {
                    Some(frame) => datagrams.push(Datagram { frame, path, class: metadata.class }),
                    None => context.sink.drops.add(DropReason::NoBuffer, 1),
                }
            }
        });
        if let Ok(messages @ 1..) = messages {
            let slots_for_batch = 2 * BURST * messages / (datagrams.len() - before).max(1);
            self.slots = slots_for_batch.min(2 * messages).clamp(2, MAX_SLOTS);
        }
    }

    fn is_nearly_full(&self, position: usize) -> bool {
        let usage = self.sockets.0.get(position).and_then(|it| socket::receive_buffer_use(it).ok());
        usage.is_some_and(|(used, size)| used > crate::nearly_full_level(size))
    }

    fn send(&mut self, datagrams: &mut Vec<Datagram>, context: &mut Context) {
        for chunk in datagrams.chunks(DATAGRAMS_PER_CALL) {
            context.sink.drops.add(DropReason::SendFailed, self.send_chunk(chunk, context.now));
        }
        datagrams.drain(..).for_each(|datagram| context.sink.recycle(datagram.frame));
    }
}

#[cfg(test)]
mod tests;
