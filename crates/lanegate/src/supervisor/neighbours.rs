//! The neighbours of mirrored ports. The kernel does ARP and NDP there, but never sees our packets leave, so we tell it
//! which neighbours are in use, and pass the MAC addresses that it learns to the router.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use anyhow::Result;
use lanegate_dataplane::messages::{Change, MAX_NEIGHBOUR_REQUEST_LEN, NeighbourRequest};
use lanegate_router::RouterChange;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::RecvFlags;

use super::events::Handle;
use super::ports::Port;
use crate::host::netlink::{Neighbour, NeighbourNotifications, Netlink};

/// How many netlink notifications, and how many requests, are read before the router gets the results.
const BATCH: usize = 256;

struct Follower {
    /// Each mirrored port's index among the ports, and its link's ifindex.
    ports: Vec<(u16, u32)>,
    requests: OwnedFd,
    notices: NeighbourNotifications,
    netlink: Netlink,
}

/// Starts the neighbour thread. It ends when the packet process closes the other end of `requests`.
pub fn follow(ports: &[Port], requests: OwnedFd, handle: Handle) -> Result<()> {
    let ports =
        (0..).zip(ports).filter_map(|(position, port)| Some((position, port.mirrored_link()?))).collect();
    let mut follower =
        Follower { ports, requests, notices: NeighbourNotifications::open()?, netlink: Netlink::open()? };
    std::thread::Builder::new().name("neighbours".into()).spawn(move || {
        while let Ok(changes) = follower.next_changes() {
            if !changes.is_empty() && handle.call(|it| it.packet_process.apply(changes, &[])).is_err() {
                return;
            }
        }
    })?;
    Ok(())
}

impl Follower {
    fn next_changes(&mut self) -> io::Result<Vec<Change>> {
        let sources = [self.requests.as_fd(), self.notices.descriptor()];
        let _ = poll(&mut sources.map(|source| PollFd::from_borrowed_fd(source, PollFlags::IN)), None);
        // A lost notification does no harm, as the router asks again for each neighbour in use.
        let mut neighbours = self.notices.read(BATCH);
        for _ in 0..BATCH {
            let mut bytes = [0; MAX_NEIGHBOUR_REQUEST_LEN];
            match rustix::net::recv(&self.requests, &mut bytes, RecvFlags::DONTWAIT) {
                Ok((0, _)) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok((len, _)) => neighbours
                    .extend(postcard::from_bytes(&bytes[..len]).ok().and_then(|it| self.resolve(it))),
                Err(Errno::AGAIN | Errno::INTR) => break,
                Err(errno) => return Err(errno.into()),
            }
        }
        let change = |Neighbour { link, ip, mac, .. }| {
            let (position, _) = self.ports.iter().find(|(_, known)| *known == link)?;
            Some(Change::Router(RouterChange::Neighbour(*position, ip, mac)))
        };
        Ok(neighbours.into_iter().filter_map(change).collect())
    }

    /// Has the kernel resolve or confirm the neighbour, and returns its present entry. If that entry turns out to be
    /// stale, the kernel sends a notification.
    fn resolve(&mut self, (position, address): NeighbourRequest) -> Option<Neighbour> {
        let (&(_, link), ip) = (self.ports.iter().find(|(known, _)| *known == position)?, address.ip());
        let known = self.netlink.neighbour(link, ip);
        // Marking a permanent entry as used would make it an ordinary one, which expires.
        if known.as_ref().is_none_or(|it| !it.is_managed_elsewhere)
            && let Err(error) = self.netlink.use_neighbour(link, ip)
        {
            tracing::debug!("cannot have the kernel ask for {ip}: {error}");
        }
        known
    }
}
