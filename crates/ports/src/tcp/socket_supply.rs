//! Supplies unconnected TCP sockets to the packet process, which may neither open a socket nor set its mark. For each
//! IP version, a thread of the supervisor keeps a few queued on a Unix socket, passed by `SCM_RIGHTS`.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, SocketType};
use socket2::{Domain, Socket, Type};

/// The Unix socket's send buffer, which limits the queue to a few dozen sockets.
const QUEUE_BYTES: usize = 12 << 10;
/// How long to wait before trying again when no socket can be opened.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// The Unix sockets to receive from: for IPv4, then for IPv6. Closing one ends its supplying thread.
pub struct SocketSupply(pub [OwnedFd; 2]);

impl SocketSupply {
    pub fn supply(mark: u32) -> io::Result<Self> {
        // Queued descriptors count against `RLIMIT_NOFILE`, together with those of the user's other gateways.
        super::raise_descriptor_limit(0)?;
        Ok(Self([spawn_supplier(Domain::IPV4, mark)?, spawn_supplier(Domain::IPV6, mark)?]))
    }

    pub(super) fn take(&self, is_v4: bool) -> io::Result<Socket> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut ancillary = RecvAncillaryBuffer::new(&mut space);
        let queue = &self.0[usize::from(!is_v4)];
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        rustix::net::recvmsg(queue, &mut [IoSliceMut::new(&mut [0])], &mut ancillary, flags)?;
        let socket = ancillary.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        });
        socket.map(Socket::from).ok_or(io::ErrorKind::UnexpectedEof.into())
    }
}

fn spawn_supplier(domain: Domain, mark: u32) -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let (queue, receiver) = rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
    rustix::net::sockopt::set_socket_send_buffer_size(&queue, QUEUE_BYTES)?;
    // Fill the queue before returning, because the packet process may dial at once.
    let mut last_error = fill(&queue, domain, mark);
    std::thread::Builder::new().name("sockets".into()).spawn(move || {
        loop {
            if last_error.kind() != io::ErrorKind::WouldBlock {
                std::thread::sleep(RETRY_INTERVAL);
            }
            let mut watched = [PollFd::new(&queue, PollFlags::OUT)];
            if poll(&mut watched, None).is_ok() && watched[0].revents().contains(PollFlags::HUP) {
                return;
            }
            last_error = fill(&queue, domain, mark);
        }
    })?;
    Ok(receiver)
}

/// Queues sockets until an error occurs, and returns it. `WouldBlock` means that the queue is full.
fn fill(queue: &OwnedFd, domain: Domain, mark: u32) -> io::Error {
    let add = || {
        let socket = Socket::new(domain, Type::STREAM.nonblocking(), None)?;
        if mark != 0 {
            socket.set_mark(mark)?;
        }
        let descriptors = [socket.as_fd()];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut ancillary = SendAncillaryBuffer::new(&mut space);
        ancillary.push(SendAncillaryMessage::ScmRights(&descriptors));
        Ok(rustix::net::sendmsg(queue, &[IoSlice::new(&[0])], &mut ancillary, SendFlags::NOSIGNAL)?)
    };
    loop {
        if let Err(error) = add() {
            return error;
        }
    }
}
