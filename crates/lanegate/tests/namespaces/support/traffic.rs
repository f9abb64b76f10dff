//! Bounded traffic between a lab's hosts.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpListener, TcpStream, ToSocketAddrs, UdpSocket};
use std::time::{Duration, Instant};

use lanegate_packet::Pool;
use lanegate_packet::tunnel::Context;
use lanegate_ports::xdp;

use crate::support::lab::{Host, PATIENCE, eventually};

/// How long to listen for a packet that must not arrive.
pub const SILENCE: Duration = Duration::from_millis(700);

/// A peer that hears nothing starts a handshake after 15 s. If traffic resumes sooner, the gateway has started one.
pub const BEFORE_THE_PEER_NOTICES: Duration = Duration::from_secs(13);

impl Host {
    #[track_caller]
    pub fn ping(&self, address: &str) {
        self.sh(&format!("ping -n -c 1 -i 0.2 -w {} {address}", PATIENCE.as_secs()));
    }

    /// How long after `event` a ping is answered again.
    #[track_caller]
    pub fn time_to_resume(&self, address: &str, event: Instant) -> Duration {
        eventually("traffic resumes", || self.succeeds(&format!("ping -n -c 1 -W 0.1 {address}")));
        event.elapsed()
    }

    /// Asserts that a ping fails, and returns what it printed. `target` may start with options.
    #[track_caller]
    pub fn cannot_ping(&self, target: &str) -> String {
        self.fails(&format!("ping -n -c 2 -i 0.2 -W 0.7 {target}"))
    }

    /// Pings until an ICMP error comes back, and returns what ping printed. `target` may start with options.
    #[track_caller]
    pub fn ping_error(&self, target: &str) -> String {
        self.fails(&format!("ping -n -c 1 -i 0.2 -w {} {target}", PATIENCE.as_secs()))
    }

    /// Whether one ping to this IPv4 address is soon refused as prohibited. No answer at all does not count.
    pub fn is_ping_filtered(&self, address: &str) -> bool {
        self.sh(&format!("ping -n -c 1 -W 0.3 {address} || true")).contains("Packet filtered")
    }

    /// A socket that was just closed may still hold its port: a program that another test is starting has a copy of
    /// every descriptor until it runs.
    fn bind<T: Send>(&self, bind: impl Fn() -> io::Result<T> + Sync) -> T {
        let mut outcome = None;
        eventually("the port is free", || {
            !outcome
                .insert(self.enter(&bind))
                .as_ref()
                .is_err_and(|error| error.kind() == ErrorKind::AddrInUse)
        });
        outcome.unwrap().unwrap()
    }

    pub fn listen(&self, address: impl ToSocketAddrs + Sync) -> TcpListener {
        self.bind(|| TcpListener::bind(&address))
    }

    pub fn udp(&self, address: &str) -> UdpSocket {
        let socket = self.bind(|| UdpSocket::bind(address));
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket
    }

    /// Under `RateLimit = 1kbit`, nearly all that passes is the burst of 128 KiB, however long this takes.
    #[track_caller]
    pub fn assert_only_a_burst_reaches(&self, server: &Host, address: &str) {
        let (sender, receiver) = (self.udp("0.0.0.0:0"), server.udp(address));
        lanegate_sys::socket::set_receive_buffer(&receiver, 1 << 20).unwrap();
        for _ in 0..400 {
            sender.send_to(&[0; 996], address).unwrap();
            std::thread::sleep(Duration::from_millis(2));
        }
        (0..100).for_each(|_| assert_eq!(receive(&receiver).0.len(), 996));
        let arrived = 100 + (0..).take_while(|_| !stays_silent(&receiver)).count();
        assert!(arrived <= 135, "{arrived} packets of 1 KiB arrived");
    }

    /// Sends a file of random bytes to `server` and back, and returns the address that the server saw.
    #[track_caller]
    pub fn exchange_file(&self, server: &Host, address: &str, len: usize) -> IpAddr {
        let listener = server.listen((address, 0));
        self.exchange_file_at(listener.local_addr().unwrap(), &listener, len)
    }

    /// As [`Host::exchange_file`], where `target` is translated to the listener's address.
    #[track_caller]
    pub fn exchange_file_at(&self, target: SocketAddr, listener: &TcpListener, len: usize) -> IpAddr {
        let client =
            self.enter(|| TcpStream::connect_timeout(&target, PATIENCE)).expect("the connection opens");
        let (accepted, seen) = listener.accept().unwrap();
        let mut file = vec![0; len];
        fastrand::fill(&mut file);
        for (mut from, to) in [(&client, &accepted), (&accepted, &client)] {
            from.set_write_timeout(Some(PATIENCE)).and(to.set_read_timeout(Some(PATIENCE))).unwrap();
            let mut arrived = Vec::new();
            std::thread::scope(|scope| {
                scope.spawn(|| from.write_all(&file).and_then(|()| from.shutdown(Shutdown::Write)).unwrap());
                let deadline = Instant::now() + 2 * PATIENCE;
                while to.take(4096).read_to_end(&mut arrived).expect("the transfer goes on") > 0 {
                    assert!(Instant::now() < deadline, "the transfer crawls");
                }
            });
            assert_eq!(hash(&arrived), hash(&file), "{} of {len} bytes arrived", arrived.len());
        }
        seen.ip()
    }
}

/// Broadcasts one Ethernet frame on the link.
pub fn send_frame(host: &Host, link: &str, ether_type: u16, payload: &[u8]) {
    let mut frame = [&[0xff; 6][..], &[2; 6], &ether_type.to_be_bytes(), payload].concat();
    frame.resize(frame.len().max(60), 0);
    send_frames(host, link, &[frame]);
}

/// Opens an AF_XDP socket on the link's first queue. No program directs packets to it.
pub fn open_xdp(host: &Host, link: &str) -> xdp::Opened {
    let index = host.sh(&format!("cat /sys/class/net/{link}/ifindex")).parse().unwrap();
    let request = xdp::LinkSpec::new(link, index, 1500, &Default::default(), false);
    let table = xdp::Program::load().unwrap().shared_maps()[0].try_clone_to_owned().unwrap();
    host.enter(|| xdp::open(&[request], table, 1, 0).unwrap()).remove(0)
}

/// Sends whole Ethernet frames on the link.
pub fn send_frames(host: &Host, link: &str, frames: &[Vec<u8>]) {
    let mut wire = open_xdp(host, link).queues.remove(0);
    let mut context = Context::new(Pool::new().allocator());
    let mut frames = frames.iter().map(|bytes| context.allocator.copy(bytes).unwrap()).collect();
    wire.sender.send(&mut frames, &mut context);
}

fn hash(bytes: &[u8]) -> String {
    hex::encode(ring::digest::digest(&ring::digest::SHA256, bytes))
}

/// Retries a socket call after EINTR. Any test's SIGCHLD can interrupt any thread waiting on a socket with a timeout.
pub fn uninterrupted<T>(mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match call() {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            result => return result,
        }
    }
}

pub fn is_refused(socket: &UdpSocket) -> bool {
    uninterrupted(|| socket.recv(&mut [0])).is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
}

#[track_caller]
pub fn receive(socket: &UdpSocket) -> (Vec<u8>, SocketAddr) {
    let mut bytes = vec![0; 65_536];
    let (len, sender) = uninterrupted(|| socket.recv_from(&mut bytes)).expect("a datagram arrives");
    (bytes[..len].to_vec(), sender)
}

pub fn stays_silent(socket: &UdpSocket) -> bool {
    socket.set_read_timeout(Some(SILENCE)).unwrap();
    let is_silent = uninterrupted(|| socket.recv(&mut [0])).is_err();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    is_silent
}

impl Host {
    /// Counts the packets that arrive on a link and meet an nftables condition. Returns a function that reads the
    /// count.
    pub fn count_arrivals(&self, link: &str, condition: &str) -> impl Fn() -> usize + use<'_> {
        let table = format!("netdev t{}", fastrand::u32(..));
        self.sh(&format!(
            "nft 'add table {table}; add chain {table} c {{ type filter hook ingress device {link} priority 0; }}
                  add rule {table} c {condition} counter'"
        ));
        move || {
            self.sh(&format!("nft list table {table} | grep -o 'packets [0-9]*' | cut -c9-")).parse().unwrap()
        }
    }
}
