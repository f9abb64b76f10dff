//! The UDP underlay, between two sets of sockets on the loopback link.

use lanegate_packet::Pool;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::*;

/// The sockets listen on every address, so they are confined to the loopback link.
fn on_loopback(domain: Domain) -> io::Result<Socket> {
    let socket = Socket::new(domain, Type::DGRAM, None)?;
    socket.bind_device(Some(b"lo")).map(|()| socket)
}

struct Pair {
    sender: UdpUnderlay,
    receiver: UdpUnderlay,
    context: Context,
}

impl Pair {
    fn new() -> Self {
        let [sender, receiver] =
            [(); 2].map(|()| UdpUnderlay::new(Sockets::bind_with(0, 0, on_loopback).unwrap()));
        Self { sender, receiver, context: Context::new(Pool::new().allocator()) }
    }

    fn path(&self, ip: &str) -> Path {
        Path::to(SocketAddr::new(ip.parse().unwrap(), self.receiver.sockets.port().unwrap()))
    }

    /// Checks that datagrams of these lengths arrive whole and in order.
    fn transfer(&mut self, path: Path, class: u8, lens: &[usize]) -> Vec<Datagram> {
        let sent: Vec<_> = lens.iter().enumerate().map(|(mark, &len)| vec![mark as u8; len]).collect();
        let datagram =
            |bytes: &Vec<u8>| Datagram { frame: self.context.allocator.copy(bytes).unwrap(), path, class };
        let (mut datagrams, version) =
            (sent.iter().map(datagram).collect(), usize::from(!path.remote.is_v4()));
        self.sender.send(&mut datagrams, &mut self.context);
        while datagrams.len() < sent.len() {
            let mut socket = [PollFd::new(&self.receiver.sockets.0[version], PollFlags::IN)];
            assert_eq!(
                poll(&mut socket, Some(&Timespec { tv_sec: 5, tv_nsec: 0 })),
                Ok(1),
                "{:?}",
                self.context.sink.drops
            );
            self.receiver.receive(version, &mut datagrams, &mut self.context);
        }
        assert!(datagrams.iter().map(|it| &*it.frame).eq(sent.iter().map(Vec::as_slice)));
        datagrams
    }
}

#[test]
fn mixed_sizes_keep_their_order_and_their_class() {
    let lens =
        [&[1452; 50][..], &[96, 96, 1452, 80, 1452, 1452, 1451, 1451, 40_000, 40_000], &[32; 70]].concat();
    let mut pair = Pair::new();
    for ip in ["127.0.0.1", "::1"] {
        let path = pair.path(ip);
        for datagram in pair.transfer(path, 0x8a, &lens) {
            assert_eq!((datagram.class, datagram.path.local), (0x8a, path.remote));
        }
    }
    assert!(pair.sender.has_gso && pair.sender.gso_refusals.is_empty());
}

#[test]
fn the_source_address_is_kept_until_it_is_gone() {
    let mut pair = Pair::new();
    for (sticky, seen) in [([127, 0, 0, 9], [127, 0, 0, 9]), ([192, 0, 2, 77], [127, 0, 0, 1])] {
        let path = Path { local: Ipv4Addr::from(sticky).into(), ..pair.path("127.0.0.1") };
        assert_eq!(pair.transfer(path, 0, &[100; 3])[2].path.remote, Ipv4Addr::from(seen).into());
    }
    assert!(pair.sender.gso_refusals.is_empty());
}

#[test]
fn datagrams_are_sent_singly_after_any_gso_error() {
    for errno in [Errno::IO, Errno::INVAL, Errno::MSGSIZE] {
        let mut pair = Pair::new();
        let path = pair.path("127.0.0.1");
        let metadata =
            Metadata { remote: path.socket_address(), local: None, link: 0, class: 0, segment_len: 9 };
        let parts = [IoSlice::new(&[0; 9]); 5];
        assert_eq!(pair.sender.resend(metadata, &parts, &errno.into(), Time(1)), 5);

        let datagram = |_| Datagram { frame: pair.context.allocator.frame(9).unwrap(), path, class: 0 };
        let datagrams: Vec<_> = (0..5).map(datagram).collect();
        for (now, messages) in [(Time(2), 5), (Time(1) + GSO_RETRY_INTERVAL, 1)] {
            pair.sender.group_into_messages(&datagrams, now);
            assert_eq!(pair.sender.outgoing.drain(..).len(), messages);
        }
    }
}

#[test]
fn a_host_without_ipv6_runs_on_ipv4() {
    let open =
        |domain| if domain == Domain::IPV6 { Err(Errno::AFNOSUPPORT.into()) } else { on_loopback(domain) };
    let mut pair = Pair { sender: UdpUnderlay::new(Sockets::bind_with(0, 0, open).unwrap()), ..Pair::new() };
    let frame = pair.context.allocator.frame(32).unwrap();
    let unsendable = Datagram { frame, path: pair.path("::1"), class: 0 };
    pair.sender.send(&mut vec![unsendable], &mut pair.context);
    assert_eq!(pair.context.sink.drops.get(DropReason::SendFailed), 1);
    pair.transfer(pair.path("127.0.0.1"), 0, &[32]);
}
