//! The neighbours of XDP ports. The kernel speaks ARP and NDP there, but never sees our packets leave, so we
//! tell it which neighbours are in use. What it learns goes to the router.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use anyhow::Result;
use lanegate_router::RouterChange;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::RecvFlags;

use super::kernel_ports::KernelPort;
use crate::gateway::SharedGateway;
use crate::host::netlink::{Neighbour, NeighbourNotices, Netlink};
use crate::packet_process::protocol::{MAX_WISH_LEN, Wish};

const PER_TURN: usize = 256;

struct Follower {
    /// Each port's position and link.
    ports: Vec<(u16, u32)>,
    wishes: OwnedFd,
    notices: NeighbourNotices,
    netlink: Netlink,
}

/// The thread ends with the packet process, which has the other end of `wishes`.
pub fn follow(ports: &[KernelPort], wishes: OwnedFd, gateway: SharedGateway) -> Result<()> {
    let ports = ports.iter().map(|port| (port.position, port.link)).collect();
    let mut follower =
        Follower { ports, wishes, notices: NeighbourNotices::open()?, netlink: Netlink::open()? };
    std::thread::Builder::new().name("neighbours".into()).spawn(move || {
        while let Ok(changes) = follower.next_changes() {
            if !changes.is_empty() && gateway.lock().tell_router(changes).is_err() {
                return;
            }
        }
    })?;
    Ok(())
}

impl Follower {
    fn next_changes(&mut self) -> io::Result<Vec<RouterChange>> {
        let sources = [self.wishes.as_fd(), self.notices.descriptor()];
        let _ = poll(&mut sources.map(|source| PollFd::from_borrowed_fd(source, PollFlags::IN)), None);
        // A lost notice is made up for: the router asks again for each neighbour in use.
        let mut neighbours = self.notices.read(PER_TURN);
        for _ in 0..PER_TURN {
            let mut bytes = [0; MAX_WISH_LEN];
            match rustix::net::recv(&self.wishes, &mut bytes, RecvFlags::DONTWAIT) {
                Ok((0, _)) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok((len, _)) => {
                    neighbours.extend(postcard::from_bytes(&bytes[..len]).ok().and_then(|it| self.grant(it)))
                }
                Err(Errno::AGAIN | Errno::INTR) => break,
                Err(errno) => return Err(errno.into()),
            }
        }
        let change = |Neighbour { link, ip, mac, .. }| {
            let (position, _) = self.ports.iter().find(|(_, known)| *known == link)?;
            Some(RouterChange::Neighbour(*position, ip, mac))
        };
        Ok(neighbours.into_iter().filter_map(change).collect())
    }

    /// Returns what the kernel knows now. If that turns out to be stale, a notice follows.
    fn grant(&mut self, (position, address): Wish) -> Option<Neighbour> {
        let (&(_, link), ip) = (self.ports.iter().find(|(known, _)| *known == position)?, address.ip());
        let known = self.netlink.neighbour(link, ip);
        // Using an entry this way would take away its being permanent.
        if known.as_ref().is_none_or(|it| !it.is_kept)
            && let Err(error) = self.netlink.use_neighbour(link, ip)
        {
            tracing::debug!("cannot have the kernel ask for {ip}: {error}");
        }
        known
    }
}
