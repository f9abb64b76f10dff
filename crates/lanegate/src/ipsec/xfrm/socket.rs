//! The two netlink sockets to XFRM: one for its events, and one for our requests.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_XFRM;
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{RecvFlags, recv};
use zeroize::Zeroize;

use super::abi::GROUPS;
use super::messages::{self, Message};
use super::requests::Request;

/// Room for the events of some thousand tunnels that are rekeyed at once.
const EVENT_BUFFER_LEN: i32 = 16 << 20;
/// The kernel makes no datagram longer than this.
const DATAGRAM_LEN: usize = 64 << 10;
/// A storm of events must not keep the supervisor from its other work.
const MAX_EVENTS_AT_ONCE: usize = 10_000;

pub struct Xfrm {
    events: Socket,
    requests: Socket,
    sequence: u32,
}

/// Reads one datagram. It has keys, so it is wiped.
fn receive(
    socket: &Socket,
    flags: RecvFlags,
    buffer: &mut [u8],
    each: impl FnMut(Message),
) -> Result<(), Errno> {
    let (len, _) = retry_on_intr(|| recv(socket, &mut *buffer, flags))?;
    messages::read(&buffer[..len]).for_each(each);
    buffer[..len].zeroize();
    Ok(())
}

impl Xfrm {
    pub fn open() -> io::Result<Self> {
        let (mut events, requests) = (Socket::new(NETLINK_XFRM)?, Socket::new(NETLINK_XFRM)?);
        events.bind_auto()?;
        GROUPS.into_iter().try_for_each(|group| events.add_membership(group))?;
        lanegate_sys::socket::set_receive_buffer(&events, EVENT_BUFFER_LEN)?;
        Ok(Self { events, requests, sequence: 0 })
    }

    /// Readable while there are events.
    pub fn event_descriptor(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }

    /// Takes events that wait, and returns whether it has taken all. If some were lost for lack of room, a
    /// [`Message::Flushed`] comes, ahead of the older events that still wait.
    pub fn read_events(&self, mut each: impl FnMut(Message)) -> io::Result<bool> {
        let mut buffer = vec![0; DATAGRAM_LEN];
        for _ in 0..MAX_EVENTS_AT_ONCE {
            match receive(&self.events, RecvFlags::DONTWAIT, &mut buffer, &mut each) {
                Err(Errno::AGAIN) => return Ok(true),
                Err(Errno::NOBUFS) => each(Message::Flushed),
                received => received?,
            }
        }
        Ok(false)
    }

    /// `each` gets the messages of the reply.
    pub fn ask(&mut self, request: &Request, mut each: impl FnMut(Message)) -> io::Result<()> {
        self.sequence = self.sequence.wrapping_add(1);
        self.requests.send(&request.encode(self.sequence), 0)?;
        let (mut buffer, mut end) = (vec![0; DATAGRAM_LEN], None);
        while end.is_none() {
            receive(&self.requests, RecvFlags::empty(), &mut buffer, |message| match message {
                Message::End { sequence, code } => end = end.or((sequence == self.sequence).then_some(code)),
                other => each(other),
            })?;
        }
        end.filter(|code| *code != 0)
            .map_or(Ok(()), |code| Err(io::Error::from_raw_os_error(code.saturating_neg())))
    }
}
