//! Follows the flows that the kernel's source NAT begins and ends. A thread reads them as they come, because the
//! kernel's messages carry no time, and its queue is short.

use std::io::{self, PipeWriter};
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use lanegate_engine::clock;
use lanegate_packet::{Time, lock};
use lanegate_router::Mapping;
use lanegate_sys::socket;
use netlink_packet_core::NetlinkPayload;
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_NETFILTER;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

use super::conntrack::Entry;
use super::messages;

/// The multicast groups for new flows, and for destroyed ones.
const GROUPS: [u32; 2] = [1, 3];
const SOCKET_BUFFER: i32 = 32 << 20;
const MAX_EVENTS: usize = 1 << 17;
/// How many messages are read under one lock.
const BATCH: usize = 4096;
/// The thread rests this long after it has emptied the socket, so that it does not wake for every flow.
const REST: Duration = Duration::from_millis(5);

pub struct FlowEvent {
    pub time: Time,
    pub is_new: bool,
    pub mapping: Mapping,
    pub remote: SocketAddr,
}

#[derive(Default)]
struct Waiting {
    events: Vec<FlowEvent>,
    lost: u64,
    /// The socket's count of drops, as far as `lost` has had it.
    known_drops: u32,
    is_overflowing: bool,
}

struct Shared {
    socket: Socket,
    waiting: Mutex<Waiting>,
}

pub struct FlowEvents {
    shared: Arc<Shared>,
    /// Closing this ends the thread.
    _alive: PipeWriter,
}

/// A warning if the host has turned the events off.
pub fn warning() -> Option<String> {
    let setting = std::fs::read_to_string("/proc/sys/net/netfilter/nf_conntrack_events").ok()?;
    (setting.trim() == "0")
        .then(|| "AuditFlows learns of no flow; run `sysctl net.netfilter.nf_conntrack_events=1`".into())
}

impl FlowEvents {
    pub fn listen() -> io::Result<Self> {
        let mut socket = Socket::new(NETLINK_NETFILTER)?;
        socket.bind_auto()?;
        socket.set_non_blocking(true)?;
        // In a user namespace the host's limit cannot be exceeded.
        socket::set_receive_buffer(&socket, SOCKET_BUFFER)?;
        GROUPS.into_iter().try_for_each(|group| socket.add_membership(group))?;
        let (shared, (ended, alive)) = (Arc::new(Shared { socket, waiting: Mutex::default() }), io::pipe()?);
        let reader = shared.clone();
        std::thread::Builder::new().name("conntrack".into()).spawn(move || {
            let mut sources =
                [reader.socket.as_fd(), ended.as_fd()].map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN));
            while poll(&mut sources, None).is_err() || sources[1].revents().is_empty() {
                if reader.read_batch(&mut lock(&reader.waiting)) {
                    std::thread::sleep(REST);
                }
            }
        })?;
        Ok(Self { shared, _alive: alive })
    }

    /// The events so far, and how many more the kernel or we have had no room for.
    pub fn take(&self) -> (Vec<FlowEvent>, u64) {
        let mut waiting = lock(&self.shared.waiting);
        (0..MAX_EVENTS / BATCH).any(|_| self.shared.read_batch(&mut waiting));
        (std::mem::take(&mut waiting.events), std::mem::take(&mut waiting.lost))
    }
}

impl Shared {
    /// Returns whether the socket is empty.
    fn read_batch(&self, waiting: &mut Waiting) -> bool {
        let (mut buffer, time) = (Vec::with_capacity(8 << 10), clock::time());
        let mut has_overflowed = false;
        let is_empty = (0..BATCH).any(|_| {
            buffer.clear();
            if let Err(error) = self.socket.recv(&mut buffer, 0) {
                let is_overflow = Errno::from_io_error(&error) == Some(Errno::NOBUFS);
                has_overflowed |= is_overflow;
                return !is_overflow;
            }
            for event in messages(&buffer).filter_map(|it| event_of(it.payload, time)) {
                if waiting.events.len() < MAX_EVENTS { waiting.events.push(event) } else { waiting.lost += 1 }
            }
            false
        });
        waiting.is_overflowing |= has_overflowed;
        // The kernel tells of an overflow once, and then drops every message until the socket is empty.
        if waiting.is_overflowing {
            let drops = socket::receive_drops(&self.socket).unwrap_or(waiting.known_drops.wrapping_add(1));
            waiting.lost += u64::from(drops.wrapping_sub(std::mem::replace(&mut waiting.known_drops, drops)));
            waiting.is_overflowing = !is_empty;
        }
        is_empty
    }
}

fn event_of(payload: NetlinkPayload<Entry>, time: Time) -> Option<FlowEvent> {
    let NetlinkPayload::InnerMessage(entry) = payload else { return None };
    let (mapping, remote) = entry.flow.source_nat()?;
    Some(FlowEvent { time, is_new: !entry.is_deleted, mapping, remote })
}
