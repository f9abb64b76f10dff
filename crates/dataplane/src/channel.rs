//! The socket between two of a gateway's processes. A message is bytes, mostly in postcard's format, and may bring
//! descriptors along.
//!
//! In an upgrade the two ends are of different releases, so the framing must stay: the number of bytes and the number
//! of descriptors, each in four little-endian bytes; a zero byte for each group of descriptors; and then the bytes.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Instant;

use rustix::io::Errno;
use rustix::net::sockopt::Timeout;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use serde::Serialize;
use serde::de::DeserializeOwned;
use zeroize::Zeroizing;

use crate::deadline::Deadline;

/// The most descriptors that one system call passes, `SCM_MAX_FD`.
const GROUP_LEN: usize = 253;
/// More than the largest configuration or state needs.
pub const MAX_MESSAGE_BYTES: usize = 1 << 30;
/// More than a gateway's TCP connections, or its AF_XDP sockets and all its others.
pub const MAX_DESCRIPTORS: usize = 9000;

/// A message may hold keys.
pub type Bytes = Zeroizing<Vec<u8>>;

/// Whether an error of a [`Channel`] means that the other process has closed it.
pub fn is_hang_up(error: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), UnexpectedEof | ConnectionReset | BrokenPipe)
}

pub fn encode(message: &impl Serialize) -> io::Result<Bytes> {
    let len = postcard::experimental::serialized_size(message).map_err(io::Error::other)?;
    let mut bytes = Zeroizing::new(vec![0; len]);
    postcard::to_slice(message, &mut bytes).map_err(io::Error::other)?;
    Ok(bytes)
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
        self.send_bytes(&encode(message)?, descriptors)
    }

    /// The end of the stream is an error of the kind `UnexpectedEof`.
    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<(T, Vec<OwnedFd>)> {
        let (bytes, descriptors) = self.receive_bytes()?;
        Ok((postcard::from_bytes(&bytes).map_err(io::Error::other)?, descriptors))
    }

    pub fn send_bytes(&mut self, bytes: &[u8], descriptors: &[BorrowedFd]) -> io::Result<()> {
        if bytes.len() > MAX_MESSAGE_BYTES || descriptors.len() > MAX_DESCRIPTORS {
            return Err(Errno::MSGSIZE.into());
        }
        let mut stream = Deadline::new(&self.socket, self.deadline);
        stream
            .write_all([bytes.len(), descriptors.len()].map(|it| (it as u32).to_le_bytes()).as_flattened())?;
        for group in descriptors.chunks(GROUP_LEN) {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(GROUP_LEN))];
            let mut ancillary = SendAncillaryBuffer::new(&mut space);
            assert!(ancillary.push(SendAncillaryMessage::ScmRights(group)));
            stream.call(Timeout::Send, |socket| {
                rustix::net::sendmsg(socket, &[IoSlice::new(&[0])], &mut ancillary, SendFlags::NOSIGNAL)
            })?;
        }
        stream.write_all(bytes)
    }

    pub fn receive_bytes(&mut self) -> io::Result<(Bytes, Vec<OwnedFd>)> {
        let (mut stream, mut header) = (Deadline::new(&self.socket, self.deadline), [[0; 4]; 2]);
        stream.read_exact(header.as_flattened_mut())?;
        let [len, count] = header.map(|it| u32::from_le_bytes(it) as usize);
        if len > self.max_len || count > MAX_DESCRIPTORS {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let mut descriptors = Vec::new();
        for _ in 0..count.div_ceil(GROUP_LEN) {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(GROUP_LEN))];
            let (mut ancillary, flags) = (RecvAncillaryBuffer::new(&mut space), RecvFlags::CMSG_CLOEXEC);
            stream.call(Timeout::Recv, |socket| {
                rustix::net::recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut ancillary, flags)
            })?;
            for message in ancillary.drain() {
                if let RecvAncillaryMessage::ScmRights(group) = message {
                    descriptors.extend(group);
                }
            }
        }
        let mut bytes = Zeroizing::new(vec![0; len]);
        stream.read_exact(&mut bytes)?;
        // The kernel leaves out the descriptors for which this process has no room.
        if descriptors.len() == count { Ok((bytes, descriptors)) } else { Err(Errno::MFILE.into()) }
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use super::*;

    #[test]
    fn a_message_brings_more_descriptors_than_one_system_call_takes() {
        let (near, far) = UnixStream::pair().unwrap();
        let (mut near, mut far, (reader, writer)) =
            (Channel::new(near), Channel::new(far), io::pipe().unwrap());
        let descriptors = [vec![reader.as_fd(); GROUP_LEN], vec![writer.as_fd()]].concat();
        near.send(&"one", &descriptors).and(near.send(&"two", &[])).unwrap();

        let (text, received) = far.receive::<String>().unwrap();
        assert_eq!((text.as_str(), received.len()), ("one", GROUP_LEN + 1));
        assert_eq!(rustix::io::write(&received[GROUP_LEN], b"x"), Ok(1));
        assert_eq!(far.receive::<String>().map(|(text, it)| (text, it.len())).unwrap(), ("two".into(), 0));
    }
}
