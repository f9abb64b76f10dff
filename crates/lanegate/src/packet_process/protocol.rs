//! The messages between the supervisor and the packet process. Both are the same program file, so the
//! format needs no version. Each request gets one reply.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use lanegate_engine::{Counters, ThreadPlan};
use lanegate_packet::ethernet::Mac;
use lanegate_packet::tunnel::TunnelId;
use lanegate_packet::{Address, Path};
use lanegate_ports::{DeviceStats, xdp};
use lanegate_router::PortConfig;
use lanegate_wireguard::{PeerStatus, PublicKey, SavedPeer, SecretKey, Strangers};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use super::Account;
use crate::capture::Filter;

/// The kernel's limit.
const MAX_DESCRIPTORS: usize = 253;
/// More than the largest configuration needs.
const MAX_MESSAGE_BYTES: usize = 512 << 20;

/// The first request. The TUN device's queues come with it; with XDP ports, then the program's two shared
/// tables and a socket for [`Wish`]es. The reply is a [`Started`].
#[derive(Default, Serialize, Deserialize)]
pub struct Start {
    pub ports: Vec<(PortDevice, PortConfig)>,
    pub eal: Vec<String>,
    pub plan: ThreadPlan,
    /// The packet threads take turns at these sets of CPUs.
    pub places: Vec<Vec<usize>>,
    pub numa_node: Option<usize>,
    pub account: Account,
}

#[derive(Serialize, Deserialize)]
pub enum PortDevice {
    Dpdk { name: String, queues: u16 },
    Xdp(xdp::Request, Mac),
}

impl PortDevice {
    pub fn xdp(&self) -> Option<&xdp::Request> {
        if let Self::Xdp(request, _) = self { Some(request) } else { None }
    }
}

/// For each port.
pub type Started = Result<Vec<OpenPort>, String>;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct OpenPort {
    /// Ports with different VLAN tags share one.
    pub device: usize,
    pub queues: usize,
    pub is_zero_copy: bool,
}

/// A port's position, and a neighbour there that the kernel should ask for.
pub type Wish = (u16, Address);
pub const MAX_WISH_LEN: usize = 32;

#[derive(Serialize, Deserialize)]
pub enum Request<Changes = Vec<Change>> {
    /// Packets see all of the changes at once. The reply, `()`, comes when they do.
    Apply(Changes),
    /// The reply is a [`Statuses`], in the same order.
    Status(Vec<TunnelId>),
    /// The reply is a [`Report`].
    Report,
    /// The reply is a [`News`]. It comes only if the control thread and every lane are alive.
    News,
    /// Captures from now on with this filter, or stops. The reply is the [`crate::capture::Catch`] since the last.
    Capture(Option<Filter>),
}

#[derive(Serialize, Deserialize)]
pub struct Report {
    pub counters: Counters,
    /// For each device.
    pub readings: Vec<DeviceStats>,
    pub busy_times: Vec<Duration>,
    pub frames_in_use: usize,
    pub strangers: Strangers,
}

#[derive(Serialize, Deserialize)]
pub struct News {
    /// Those whose endpoint or handshakes have changed.
    pub peers: Vec<(TunnelId, PeerStatus)>,
    pub strangers: Strangers,
}

pub type Statuses = Vec<PeerStatus>;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Change {
    PrivateKey(SecretKey),
    LinkUp(bool),
    /// The descriptors that come with the request replace the UDP carrier's sockets. Each of the `sets` has
    /// equally many.
    Sockets {
        sets: usize,
    },
    /// Alone in its request, whose descriptors are the listeners and then a stock of sockets. Without any, the
    /// TCP carrier closes.
    Streams,
    AddPeer(TunnelId, PublicKey),
    RemovePeer(TunnelId),
    PresharedKey(TunnelId, SecretKey),
    Endpoint(TunnelId, Path),
    Keepalive(TunnelId, u16),
    ForgetSource(TunnelId),
    Sources(Vec<Address>),
    Recall(TunnelId, Box<SavedPeer>),
    Router(lanegate_router::RouterChange),
}

/// Whether an error of a [`Channel`] means that the other process has closed it.
pub fn is_hang_up(error: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), UnexpectedEof | ConnectionReset | BrokenPipe)
}

pub struct Channel(pub UnixStream);

impl Channel {
    pub fn send(&mut self, message: &impl Serialize, descriptors: &[BorrowedFd]) -> io::Result<()> {
        let len = postcard::experimental::serialized_size(message).map_err(io::Error::other)?;
        let mut bytes = Zeroizing::new(vec![0; len]);
        postcard::to_slice(message, &mut bytes).map_err(io::Error::other)?;

        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut ancillary = SendAncillaryBuffer::new(&mut space);
        assert!(descriptors.is_empty() || ancillary.push(SendAncillaryMessage::ScmRights(descriptors)));
        let header = len.to_ne_bytes();
        let send =
            || rustix::net::sendmsg(&self.0, &[IoSlice::new(&header)], &mut ancillary, SendFlags::NOSIGNAL);
        let sent = rustix::io::retry_on_intr(send)?;
        self.0.write_all(&header[sent..])?;
        self.0.write_all(&bytes)
    }

    /// The end of the stream is an error of the kind `UnexpectedEof`.
    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<(T, Vec<OwnedFd>)> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let (mut ancillary, mut header) = (RecvAncillaryBuffer::new(&mut space), [0; size_of::<usize>()]);
        let flags = RecvFlags::CMSG_CLOEXEC;
        let receive =
            || rustix::net::recvmsg(&self.0, &mut [IoSliceMut::new(&mut header)], &mut ancillary, flags);
        let received = rustix::io::retry_on_intr(receive)?.bytes;
        self.0.read_exact(&mut header[received..])?;
        let rights = ancillary.drain().filter_map(|message| match message {
            RecvAncillaryMessage::ScmRights(descriptors) => Some(descriptors),
            _ => None,
        });
        let descriptors = rights.flatten().collect();

        let len = usize::from_ne_bytes(header);
        if len > MAX_MESSAGE_BYTES {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let mut bytes = Zeroizing::new(vec![0; len]);
        self.0.read_exact(&mut bytes)?;
        Ok((postcard::from_bytes(&bytes).map_err(io::Error::other)?, descriptors))
    }
}
