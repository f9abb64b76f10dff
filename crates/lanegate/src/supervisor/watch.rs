//! Threads that turn signals, and changes on the host, into events.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use anyhow::Result;
use netlink_packet_core::NetlinkBuffer;
use netlink_sys::protocols::NETLINK_ROUTE;
use netlink_sys::{Socket, SocketAddr};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::inotify;
use rustix::io::Errno;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use super::events::{Event, Handle};
use crate::host::link::Link;
use crate::host::netlink::announcements::is_announcement;
use crate::link_name::RUN_FOLDER;

/// The netlink groups that we subscribe to: links, and the addresses, routes and rules of both IP versions.
const NETLINK_GROUPS: u32 = 0x1 | 0x10 | 0x40 | 0x80 | 0x100 | 0x400 | 0x4_0000;
/// The types of the messages about links and addresses are below this one.
const RTM_NEWROUTE: u16 = 24;
const RTM_DELROUTE: u16 = 25;
const HEADER_LEN: usize = 16;
/// How often to poll when notifications may not come: without inotify, or with the link in another namespace.
const POLL_INTERVAL: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

/// From now on, the signals that the gateway acts on wait in the result.
pub fn catch_signals() -> std::io::Result<Signals> {
    Signals::new([SIGINT, SIGTERM, SIGHUP])
}

/// The thread that turns signals into events.
pub struct SignalThread {
    stopper: signal_hook::iterator::Handle,
    thread: JoinHandle<()>,
}

impl SignalThread {
    /// SIGINT and SIGTERM also set `must_stop`.
    pub fn start(mut signals: Signals, handle: Handle, must_stop: &Arc<AtomicBool>) -> Result<Self> {
        for signal in [SIGINT, SIGTERM] {
            signal_hook::flag::register(signal, must_stop.clone())?;
        }
        let send =
            move |signal| _ = handle.send(if signal == SIGHUP { Event::Hangup } else { Event::Terminate });
        let stopper = signals.handle();
        let forward = move || {
            signals.forever().for_each(&send);
            signals.pending().for_each(send);
        };
        Ok(Self { stopper, thread: std::thread::Builder::new().name("signals".into()).spawn(forward)? })
    }

    /// Ends the thread, after it has sent each signal that was caught so far as an event.
    pub fn finish(self) {
        self.stopper.close();
        let _ = self.thread.join();
    }
}

/// What the kernel's notifications were about.
#[derive(Clone, Copy, Default)]
pub struct Changes {
    /// Links or addresses.
    pub links: bool,
    /// Routes or rules.
    pub routes: bool,
}

/// Flags that stay set until the supervisor has acted on them, so that a storm of notifications makes one event.
#[derive(Clone, Default)]
pub struct Pending(Arc<Flags>);

#[derive(Default)]
struct Flags {
    event: AtomicBool,
    links: AtomicBool,
    routes: AtomicBool,
}

impl Pending {
    /// Call this for each [`Event::HostChanged`]. Routes make no further event until [`Pending::watch_routes_again`].
    pub fn take(&self) -> Changes {
        let Flags { event, links, routes } = &*self.0;
        event.store(false, Ordering::SeqCst);
        Changes { links: links.swap(false, Ordering::SeqCst), routes: routes.load(Ordering::SeqCst) }
    }

    pub fn watch_routes_again(&self) {
        self.0.routes.store(false, Ordering::SeqCst);
    }

    /// Returns whether an event must be sent.
    fn set(&self, changes: Changes, has_other_cause: bool) -> bool {
        let Flags { event, links, routes } = &*self.0;
        links.fetch_or(changes.links, Ordering::SeqCst);
        let is_first_route = changes.routes && !routes.swap(true, Ordering::SeqCst);
        (changes.links || is_first_route || has_other_cause) && !event.swap(true, Ordering::SeqCst)
    }
}

fn watch_run_folder() -> rustix::io::Result<OwnedFd> {
    use inotify::{CreateFlags, WatchFlags};
    let files = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
    inotify::add_watch(&files, RUN_FOLDER, WatchFlags::DELETE | WatchFlags::MOVE).map(|_| files)
}

/// Discards the waiting notifications, and returns what they were about. The supervisor reads the state itself.
fn drain(descriptor: impl AsFd) -> Changes {
    let (mut start, mut changes) = ([0; 2 * HEADER_LEN], Changes::default());
    for _ in 0..1024 {
        match rustix::io::read(&descriptor, &mut start)
            .map(|len| (len, NetlinkBuffer::new(&start).message_type()))
        {
            Ok((1.., ..RTM_NEWROUTE)) => changes.links = true,
            Ok((1.., RTM_NEWROUTE | RTM_DELROUTE)) if is_announcement(&start[HEADER_LEN..]) => {}
            Ok((1.., _)) => changes.routes = true,
            Err(Errno::NOBUFS) => changes = Changes { links: true, routes: true },
            _ => break,
        }
    }
    changes
}

fn mentions(files: &OwnedFd, name: &[u8]) -> bool {
    let mut buffer = [MaybeUninit::uninit(); 4096];
    let (mut notices, mut found) = (inotify::Reader::new(files, &mut buffer), false);
    while let Ok(notice) = notices.next() {
        // An inotify event without a file name means that the queue has overflowed.
        found |= notice.file_name().is_none_or(|file| file.to_bytes() == name);
    }
    found
}

pub fn host(link: Arc<Link>, socket_name: Vec<u8>, handle: Handle, pending: Pending) -> Result<()> {
    let mut netlink = Socket::new(NETLINK_ROUTE)?;
    netlink.bind(&SocketAddr::new(0, NETLINK_GROUPS))?;
    netlink.set_non_blocking(true)?;
    let files = watch_run_folder().ok();
    std::thread::Builder::new().name("host".into()).spawn(move || {
        let mut is_moved = false;
        loop {
            if link.is_moved() != is_moved {
                is_moved = !is_moved;
                // Listening to all namespaces needs a capability that we may lack, so a moved link is polled too.
                let _ = netlink.set_listen_all_namespaces(is_moved);
            }
            let changes = drain(&netlink);
            // All gateways share the run folder, so only events for our own socket count.
            let is_ours = files.as_ref().is_none_or(|files| mentions(files, &socket_name));
            if pending.set(changes, is_ours || is_moved) && !handle.send(Event::HostChanged) {
                return;
            }
            let sources = [netlink.as_fd()].into_iter().chain(files.as_ref().map(AsFd::as_fd));
            let mut sources: Vec<_> =
                sources.map(|source| PollFd::from_borrowed_fd(source, PollFlags::IN)).collect();
            let _ = poll(&mut sources, (link.is_moved() || files.is_none()).then_some(&POLL_INTERVAL));
        }
    })?;
    Ok(())
}
