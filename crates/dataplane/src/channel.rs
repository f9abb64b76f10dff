//! The socket between the supervisor and the packet process. A message is its length and its bytes in postcard's
//! format, and may bring descriptors along.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Instant;

use rustix::net::sockopt::Timeout;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use serde::Serialize;
use serde::de::DeserializeOwned;
use zeroize::Zeroizing;

use crate::deadline::Deadline;

/// The kernel's limit for one message, `SCM_MAX_FD`.
const MAX_DESCRIPTORS: usize = 253;
/// More than the largest configuration needs.
const MAX_MESSAGE_BYTES: usize = 512 << 20;

/// Whether an error of a [`Channel`] means that the other process has closed it.
pub fn is_hang_up(error: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), UnexpectedEof | ConnectionReset | BrokenPipe)
}

pub struct Channel {
    pub socket: UnixStream,
    /// After this moment, sending and receiving fail with `TimedOut`.
    pub deadline: Option<Instant>,
    /// A longer message from the other process is an error of the kind `InvalidData`.
    pub max_len: usize,
}

impl Channel {
    pub fn new(socket: UnixStream) -> Self {
        Self { socket, deadline: None, max_len: MAX_MESSAGE_BYTES }
    }

    pub fn send(&mut self, message: &impl Serialize, descriptors: &[BorrowedFd]) -> io::Result<()> {
        let len = postcard::experimental::serialized_size(message).map_err(io::Error::other)?;
        let mut bytes = Zeroizing::new(vec![0; len]);
        postcard::to_slice(message, &mut bytes).map_err(io::Error::other)?;

        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut ancillary = SendAncillaryBuffer::new(&mut space);
        assert!(descriptors.is_empty() || ancillary.push(SendAncillaryMessage::ScmRights(descriptors)));
        let header = len.to_ne_bytes();
        let mut stream = Deadline::new(&self.socket, self.deadline);
        let sent = stream.call(Timeout::Send, |socket| {
            rustix::net::sendmsg(socket, &[IoSlice::new(&header)], &mut ancillary, SendFlags::NOSIGNAL)
        })?;
        stream.write_all(&header[sent..])?;
        stream.write_all(&bytes)
    }

    /// The end of the stream is an error of the kind `UnexpectedEof`.
    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<(T, Vec<OwnedFd>)> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let (mut ancillary, mut header) = (RecvAncillaryBuffer::new(&mut space), [0; size_of::<usize>()]);
        let (mut stream, flags) = (Deadline::new(&self.socket, self.deadline), RecvFlags::CMSG_CLOEXEC);
        let received = stream.call(Timeout::Recv, |socket| {
            rustix::net::recvmsg(socket, &mut [IoSliceMut::new(&mut header)], &mut ancillary, flags)
        })?;
        stream.read_exact(&mut header[received.bytes..])?;
        let rights = ancillary.drain().filter_map(|message| match message {
            RecvAncillaryMessage::ScmRights(descriptors) => Some(descriptors),
            _ => None,
        });
        let descriptors = rights.flatten().collect();

        let len = usize::from_ne_bytes(header);
        if len > self.max_len {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let mut bytes = Zeroizing::new(vec![0; len]);
        stream.read_exact(&mut bytes)?;
        Ok((postcard::from_bytes(&bytes).map_err(io::Error::other)?, descriptors))
    }
}
