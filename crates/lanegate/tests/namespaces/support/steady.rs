//! Steady traffic that runs while a test changes the gateway, and is checked afterwards.

use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr, TcpStream, UdpSocket};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::time::{Duration, Instant};

use socket2::{Domain, Protocol, Socket, Type};

use crate::support::lab::{Host, PATIENCE};
use crate::support::traffic::{SILENCE, uninterrupted};

/// On a busy machine any program on the way may stall, so no more pings are outstanding than each can queue.
const MAX_OUTSTANDING: u32 = 200;

/// Sets its flag when dropped, also by a panic, so that a scope's threads end.
pub struct SetOnDrop<'a>(pub &'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

#[derive(Debug)]
pub struct Pings {
    pub sent: u32,
    pub lost: u32,
    /// The longest time without a reply.
    pub longest_gap: Duration,
}

impl Host {
    /// Pings an IPv4 address at this interval while `work` runs.
    pub fn ping_during(&self, target: &str, interval: Duration, work: impl FnOnce()) -> Pings {
        self.ping(target);
        self.sh("echo 0 0 > /proc/sys/net/ipv4/ping_group_range");
        let socket: UdpSocket =
            self.enter(|| Socket::new(Domain::IPV4, Type::DGRAM, Some(Protocol::ICMPV4))).unwrap().into();
        let target = SocketAddr::new(target.parse::<IpAddr>().unwrap(), 0);
        lanegate_sys::socket::set_receive_buffer(&socket, 4 << 20)
            .and(socket.set_read_timeout(Some(SILENCE / 7)))
            .unwrap();
        let (is_over, sent, newest_answered) = (AtomicBool::new(false), AtomicU32::new(0), AtomicU32::new(0));
        let send = || {
            let (mut due, mut last_sent) = (Instant::now(), Instant::now());
            while !is_over.load(SeqCst) {
                let is_held = sent.load(SeqCst) - newest_answered.load(SeqCst) >= MAX_OUTSTANDING;
                if !is_held || last_sent.elapsed() > SILENCE / 7 {
                    let number = sent.fetch_add(1, SeqCst) + 1;
                    let _ = socket
                        .send_to(&[&[8, 0, 0, 0, 0, 0, 0, 0][..], &number.to_be_bytes()].concat(), target);
                    last_sent = Instant::now();
                }
                due = (due + interval).max(Instant::now() - 10 * interval);
                std::thread::sleep(due.saturating_duration_since(Instant::now()));
            }
        };
        let receive = || {
            let (mut answered, mut longest_gap, mut last, mut reply) =
                (0, Duration::ZERO, Instant::now(), [0; 12]);
            let mut ended: Option<Instant> = None;
            // While the last ping is unanswered, a program on the way may only have stalled.
            let grace =
                || if newest_answered.load(SeqCst) < sent.load(SeqCst) { PATIENCE / 3 } else { 4 * SILENCE };
            while ended.is_none_or(|at| answered < sent.load(SeqCst) && at.elapsed() < grace()) {
                if uninterrupted(|| socket.recv(&mut reply)).is_ok() {
                    newest_answered.fetch_max(u32::from_be_bytes(*reply.last_chunk().unwrap()), SeqCst);
                    (answered, longest_gap, last) =
                        (answered + 1, longest_gap.max(last.elapsed()), Instant::now());
                }
                if ended.is_none() && is_over.load(SeqCst) {
                    (ended, longest_gap) = (Some(Instant::now()), longest_gap.max(last.elapsed()));
                    // The sender may be about to send its last.
                    std::thread::sleep(SILENCE / 7);
                }
            }
            let sent = sent.load(SeqCst);
            Pings { sent, lost: sent - answered, longest_gap }
        };
        std::thread::scope(|scope| {
            let (stopper, _, receiver) = (SetOnDrop(&is_over), scope.spawn(send), scope.spawn(receive));
            work();
            drop(stopper);
            receiver.join().unwrap()
        })
    }

    /// Downloads from `address` of `server` at up to 30 Mbit/s while `work` runs, and checks every byte.
    pub fn download_during<T>(&self, server: &Host, address: &str, work: impl FnOnce() -> T) -> T {
        self.paced_download_during(server, address, Duration::from_millis(4), work)
    }

    /// At about 1 Mbit/s.
    pub fn slow_download_during<T>(&self, server: &Host, address: &str, work: impl FnOnce() -> T) -> T {
        self.paced_download_during(server, address, Duration::from_millis(120), work)
    }

    fn paced_download_during<T>(
        &self,
        server: &Host,
        address: &str,
        gap: Duration,
        work: impl FnOnce() -> T,
    ) -> T {
        const BLOCK: usize = 16 << 10;
        let listener = server.listen((address, 0));
        let mut client =
            self.enter(|| TcpStream::connect_timeout(&listener.local_addr()?, PATIENCE)).unwrap();
        let (mut accepted, is_over) = (listener.accept().unwrap().0, &AtomicBool::new(false));
        client.set_read_timeout(Some(PATIENCE)).and(accepted.set_write_timeout(Some(PATIENCE))).unwrap();
        std::thread::scope(|scope| {
            let stopper = SetOnDrop(is_over);
            let sender = scope.spawn(move || {
                let mut blocks = 0u64;
                // Some blocks follow the work, so that a connection that it has broken shows.
                for _ in std::iter::repeat(()).take_while(|()| !is_over.load(SeqCst)).chain([(); 8]) {
                    accepted.write_all(&[blocks as u8; BLOCK]).expect("the download goes on");
                    blocks += 1;
                    std::thread::sleep(gap);
                }
                blocks
            });
            let receiver = scope.spawn(move || {
                let (mut block, mut blocks) = ([0; BLOCK], 0u64);
                while client.read_exact(&mut block).is_ok() {
                    assert!(block == [blocks as u8; BLOCK], "block {blocks} is damaged");
                    blocks += 1;
                }
                blocks
            });
            let result = work();
            drop(stopper);
            assert_eq!(receiver.join().unwrap(), sender.join().unwrap(), "the download has broken off");
            result
        })
    }
}
