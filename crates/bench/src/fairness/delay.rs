//! A UDP relay that delays a tunnel's datagrams, as many kernels are built without netem.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Result;
use lanegate_engine::clock;
use lanegate_packet::tunnel::{Context, Datagram};
use lanegate_packet::{Path, Pool};
use lanegate_ports::Underlay;
use lanegate_ports::udp::{Sockets, UdpUnderlay};
use rustix::event::{PollFd, PollFlags, poll};

/// How often the relay looks whether it should stop.
const LONGEST_WAIT: Duration = Duration::from_millis(50);

/// Passes each datagram from one of `ends` to the other after `delay`, until `must_stop` is set.
pub fn relay(sockets: Sockets, ends: [SocketAddr; 2], delay: Duration, must_stop: &AtomicBool) -> Result<()> {
    let (mut underlay, mut context) = (UdpUnderlay::new(sockets), Context::new(Pool::new().allocator()));
    let (mut waiting, mut burst) = (VecDeque::new(), Vec::new());
    while !must_stop.load(Ordering::Relaxed) {
        underlay.receive(0, &mut burst, &mut context);
        let now = clock::time();
        waiting.extend(burst.drain(..).map(|datagram| {
            let other_end = ends[usize::from(datagram.path.socket_address() == ends[0])];
            (now + delay, Datagram { path: Path::to(other_end), ..datagram })
        }));
        let due = waiting.partition_point(|(departure, _)| *departure <= now);
        burst.extend(waiting.drain(..due).map(|(_, datagram)| datagram));
        underlay.send(&mut burst, &mut context);
        context.sink.flush();

        let timeout = waiting.front().map_or(LONGEST_WAIT, |(departure, _)| departure.since(clock::time()));
        let mut socket = [PollFd::from_borrowed_fd(underlay.descriptors()[0], PollFlags::IN)];
        // A signal only ends the wait early.
        let _ = poll(&mut socket, Some(&timeout.try_into()?));
    }
    Ok(())
}
