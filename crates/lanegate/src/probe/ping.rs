//! ICMP echo on a raw socket that is bound to the tunnel's link. Every length here is that of a whole IP packet.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use etherparse::{IcmpEchoHeader, Icmpv4Header, Icmpv4Type, Icmpv6Header, Icmpv6Type, Ipv4Slice};
use lanegate_packet::ip::IpHeader;
use lanegate_packet::transport::ICMP_HEADER_LEN;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::RecvFlags;
use rustix::net::sockopt::{self, Ipv4PathMtuDiscovery, Ipv6PathMtuDiscovery};
use socket2::{Domain, Protocol, Socket, Type};

use crate::link_name::LinkName;

/// Every path carries a packet of this length.
pub const SMALL_LEN: usize = 64;
/// Together these outlast the 5 s after which a lost handshake is sent again.
const FIRST_PINGS: u32 = 12;
const FIRST_PING_INTERVAL: Duration = Duration::from_millis(500);
/// A length fails once this many pings of it have been lost while the small ping behind each came back.
const LOSSES_TO_FAIL: u32 = 4;
/// How long after that small ping's reply the large one's may still come.
const REORDERING_TIME: Duration = Duration::from_millis(20);
const REPLY_TIMEOUT: Duration = Duration::from_secs(2);
const TIMEOUTS_TO_GIVE_UP: u32 = 5;

pub struct Pinger {
    socket: Socket,
    id: u16,
    sequence: u16,
    buffer: Vec<u8>,
}

struct Reply {
    from: IpAddr,
    sequence: u16,
    len: usize,
}

fn headers_len(address: IpAddr) -> usize {
    IpHeader::len_for(address.into()) + ICMP_HEADER_LEN
}

impl Pinger {
    pub fn open(link: &LinkName, is_v4: bool) -> Result<Self> {
        let open = || {
            let (domain, protocol) =
                if is_v4 { (Domain::IPV4, Protocol::ICMPV4) } else { (Domain::IPV6, Protocol::ICMPV6) };
            let socket = Socket::new(domain, Type::RAW, Some(protocol))?;
            socket.bind_device(Some(link.as_str().as_bytes()))?;
            // Otherwise the kernel would fragment our pings to a path MTU that it has learned before.
            match is_v4 {
                true => sockopt::set_ip_mtu_discover(&socket, Ipv4PathMtuDiscovery::PROBE)?,
                false => sockopt::set_ipv6_mtu_discover(&socket, Ipv6PathMtuDiscovery::PROBE)?,
            }
            io::Result::Ok(socket)
        };
        let socket = open().context("no raw socket opens; run as root, and in a container with NET_RAW")?;
        Ok(Self { socket, id: getrandom::u32()? as u16, sequence: 0, buffer: vec![0; 1 << 16] })
    }

    /// Returns the ping's sequence number.
    fn send(&mut self, to: IpAddr, len: usize) -> Result<u16> {
        self.sequence = self.sequence.wrapping_add(1);
        let echo = IcmpEchoHeader { id: self.id, seq: self.sequence };
        let payload = vec![0; len - headers_len(to)];
        let header = match to {
            IpAddr::V4(_) => {
                Icmpv4Header::with_checksum(Icmpv4Type::EchoRequest(echo), &payload).to_bytes().to_vec()
            }
            // The kernel fills in ICMPv6's checksum.
            IpAddr::V6(_) => Icmpv6Header::new(Icmpv6Type::EchoRequest(echo)).to_bytes().to_vec(),
        };
        let sent = self.socket.send_to(&[header, payload].concat(), &SocketAddr::new(to, 0).into());
        sent.with_context(|| format!("this host needs an address and a route into the tunnel to ping {to}"))?;
        Ok(self.sequence)
    }

    /// The next reply to one of our pings, unless `deadline` comes first.
    fn receive(&mut self, deadline: Instant) -> Result<Option<Reply>> {
        loop {
            let left = deadline.saturating_duration_since(Instant::now());
            if poll(&mut [PollFd::new(&self.socket, PollFlags::IN)], Some(&Timespec::try_from(left)?))? == 0 {
                return Ok(None);
            }
            let (len, _, from) =
                rustix::net::recvfrom(&self.socket, self.buffer.as_mut_slice(), RecvFlags::empty())?;
            let from = from.and_then(|it| SocketAddr::try_from(it).ok());
            let reply = from.and_then(|from| self.parse(from.ip(), &self.buffer[..len]));
            if reply.is_some() || left.is_zero() {
                return Ok(reply);
            }
        }
    }

    fn parse(&self, from: IpAddr, bytes: &[u8]) -> Option<Reply> {
        // A raw socket gives the IP header for IPv4 only.
        let (echo, payload) = if from.is_ipv4() {
            let (header, payload) =
                Icmpv4Header::from_slice(Ipv4Slice::from_slice(bytes).ok()?.payload().payload).ok()?;
            let Icmpv4Type::EchoReply(echo) = header.icmp_type else { return None };
            (echo, payload)
        } else {
            let (header, payload) = Icmpv6Header::from_slice(bytes).ok()?;
            let Icmpv6Type::EchoReply(echo) = header.icmp_type else { return None };
            (echo, payload)
        };
        (echo.id == self.id).then(|| Reply {
            from,
            sequence: echo.seq,
            len: headers_len(from) + payload.len(),
        })
    }

    pub fn first_to_answer(&mut self, targets: &[IpAddr]) -> Result<Option<IpAddr>> {
        for _ in 0..FIRST_PINGS {
            // It is enough that the host has a route to one of the targets.
            let sent = targets.iter().map(|target| self.send(*target, SMALL_LEN));
            sent.reduce(Result::or).transpose()?;
            let deadline = Instant::now() + FIRST_PING_INTERVAL;
            while let Some(reply) = self.receive(deadline)? {
                if targets.contains(&reply.from) {
                    return Ok(Some(reply.from));
                }
            }
        }
        Ok(None)
    }

    /// A small ping follows each large one. Its reply shows that the large one was lost for its length and not to an
    /// outage, and that there is no need to wait longer.
    pub fn gets_through(&mut self, target: IpAddr, len: usize) -> Result<bool> {
        let (mut losses, mut timeouts) = (0, 0);
        while losses < LOSSES_TO_FAIL {
            self.send(target, len)?;
            let small = self.send(target, SMALL_LEN)?;
            let (mut deadline, mut is_small_back) = (Instant::now() + REPLY_TIMEOUT, false);
            while let Some(reply) = self.receive(deadline)? {
                if (reply.from, reply.len) == (target, len) {
                    return Ok(true);
                }
                if reply.sequence == small && !std::mem::replace(&mut is_small_back, true) {
                    deadline = Instant::now() + REORDERING_TIME;
                }
            }
            *(if is_small_back { &mut losses } else { &mut timeouts }) += 1;
            if timeouts == TIMEOUTS_TO_GIVE_UP {
                bail!("{target} has stopped answering even small pings; try again when the path loses less");
            }
        }
        Ok(false)
    }
}
