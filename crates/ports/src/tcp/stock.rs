//! Sockets to dial with. The packet process may neither open a socket nor mark one, so a thread with the
//! privileges keeps a few ready in a queue for each IP version.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, SocketType};
use socket2::{Domain, Socket, Type};

/// Room for some dozens of sockets.
const QUEUE_BYTES: usize = 12 << 10;
/// When no socket can be opened.
const RETRY_GAP: Duration = Duration::from_secs(1);

/// The receiving ends: for IPv4, then for IPv6. Closing them ends the supply.
pub struct SocketSupply(pub [OwnedFd; 2]);

impl SocketSupply {
    pub fn supply(mark: u32) -> io::Result<Self> {
        // Those in the queues count against it, together with those of the user's other gateways.
        super::raise_descriptor_limit()?;
        Ok(Self([keep_filled(Domain::IPV4, mark)?, keep_filled(Domain::IPV6, mark)?]))
    }

    pub(super) fn take(&self, is_v4: bool) -> io::Result<Socket> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut ancillary, flags) =
            (RecvAncillaryBuffer::new(&mut space), RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC);
        rustix::net::recvmsg(
            &self.0[usize::from(!is_v4)],
            &mut [IoSliceMut::new(&mut [0])],
            &mut ancillary,
            flags,
        )?;
        let socket = ancillary.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        });
        socket.map(Socket::from).ok_or(io::ErrorKind::UnexpectedEof.into())
    }
}

fn keep_filled(domain: Domain, mark: u32) -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let (queue, far_end) = rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
    rustix::net::sockopt::set_socket_send_buffer_size(&queue, QUEUE_BYTES)?;
    // The first dial may come at once.
    let mut obstacle = fill(&queue, domain, mark);
    std::thread::Builder::new().name("sockets".into()).spawn(move || {
        loop {
            if obstacle.kind() != io::ErrorKind::WouldBlock {
                std::thread::sleep(RETRY_GAP);
            }
            let mut watched = [PollFd::new(&queue, PollFlags::OUT)];
            if poll(&mut watched, None).is_ok() && watched[0].revents().contains(PollFlags::HUP) {
                return;
            }
            obstacle = fill(&queue, domain, mark);
        }
    })?;
    Ok(far_end)
}

/// Returns what stopped it.
fn fill(queue: &OwnedFd, domain: Domain, mark: u32) -> io::Error {
    let add = || {
        let socket = Socket::new(domain, Type::STREAM.nonblocking(), None)?;
        if mark != 0 {
            socket.set_mark(mark)?;
        }
        let (mut space, descriptors) =
            ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [socket.as_fd()]);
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
