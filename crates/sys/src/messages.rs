//! Many UDP messages in one system call, with their addresses, traffic class and segment size.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::os::fd::{AsRawFd, BorrowedFd};

use arrayvec::ArrayVec;
use libc::{c_int, cmsghdr, in_pktinfo, in6_pktinfo, mmsghdr, sockaddr_in, sockaddr_in6};

use crate::checked;

pub const MAX_MESSAGES: usize = 64;

/// All about a message but its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    pub remote: SocketAddr,
    /// Sending: `None` lets the kernel choose.
    pub local: Option<IpAddr>,
    /// Receiving only.
    pub interface: u32,
    pub class: u8,
    /// If not zero, the message is datagrams of this length; the last may be shorter.
    pub segment_len: u16,
}

#[repr(C)]
union Name {
    v4: sockaddr_in,
    v6: sockaddr_in6,
}

/// A message's address and ancillary data, in the kernel's format.
#[repr(C, align(8))]
struct Encoded {
    ancillary: [u8; 96],
    name: Name,
}

const ANCILLARY_HEADER_LEN: usize = size_of::<cmsghdr>().next_multiple_of(size_of::<usize>());

/// # Safety
/// The type has no padding, and every bit pattern is a value of it.
unsafe trait Plain: Copy {}
// SAFETY: an integer.
unsafe impl Plain for c_int {}
// SAFETY: an integer.
unsafe impl Plain for u16 {}
// SAFETY: three 32-bit integers.
unsafe impl Plain for in_pktinfo {}
// SAFETY: sixteen bytes and a 32-bit integer.
unsafe impl Plain for in6_pktinfo {}
// SAFETY: a length of pointer size, or its two halves, and two 32-bit integers.
unsafe impl Plain for cmsghdr {}

fn read<T: Plain>(bytes: &[u8]) -> Option<T> {
    // SAFETY: there are enough bytes, and any bytes are a `T`.
    (bytes.len() >= size_of::<T>()).then(|| unsafe { bytes.as_ptr().cast::<T>().read_unaligned() })
}

fn write<T: Plain>(bytes: &mut [u8], value: T) {
    // SAFETY: the slice has the size of a `T`, and a `T` has no uninitialised bytes.
    unsafe { bytes[..size_of::<T>()].as_mut_ptr().cast::<T>().write_unaligned(value) }
}

impl Encoded {
    fn blank() -> Self {
        // SAFETY: all zeros is a value of both fields.
        unsafe { std::mem::zeroed() }
    }

    /// Returns where the ancillary data now ends.
    fn append<T: Plain>(&mut self, at: usize, level: c_int, kind: c_int, value: T) -> usize {
        let mut header: cmsghdr = read(&[0; ANCILLARY_HEADER_LEN]).expect("a header's length");
        (header.cmsg_len, header.cmsg_level, header.cmsg_type) =
            ((ANCILLARY_HEADER_LEN + size_of::<T>()) as _, level, kind);
        write(&mut self.ancillary[at..], header);
        write(&mut self.ancillary[at + ANCILLARY_HEADER_LEN..], value);
        at + ANCILLARY_HEADER_LEN + size_of::<T>().next_multiple_of(size_of::<usize>())
    }

    /// Returns the length of the ancillary data.
    fn encode(&mut self, envelope: &Envelope) -> usize {
        let (sin_port, mut end) = (envelope.remote.port().to_be(), 0);
        let in_addr = |ip: Ipv4Addr| libc::in_addr { s_addr: ip.to_bits().to_be() };
        let in6_addr = |ip: Ipv6Addr| libc::in6_addr { s6_addr: ip.octets() };
        let (level, class_kind) = match envelope.remote {
            SocketAddr::V4(remote) => {
                let (sin_family, sin_addr) = (libc::AF_INET as _, in_addr(*remote.ip()));
                self.name.v4 = sockaddr_in { sin_family, sin_port, sin_addr, sin_zero: [0; 8] };
                (libc::IPPROTO_IP, libc::IP_TOS)
            }
            SocketAddr::V6(remote) => {
                self.name.v6 = sockaddr_in6 {
                    sin6_family: libc::AF_INET6 as _,
                    sin6_port: sin_port,
                    sin6_flowinfo: 0,
                    sin6_addr: in6_addr(*remote.ip()),
                    sin6_scope_id: remote.scope_id(),
                };
                (libc::IPPROTO_IPV6, libc::IPV6_TCLASS)
            }
        };
        match envelope.local {
            Some(IpAddr::V4(ip)) => {
                let source = in_pktinfo { ipi_ifindex: 0, ipi_spec_dst: in_addr(ip), ipi_addr: in_addr(ip) };
                end = self.append(end, level, libc::IP_PKTINFO, source);
            }
            Some(IpAddr::V6(ip)) => {
                end = self.append(
                    end,
                    level,
                    libc::IPV6_PKTINFO,
                    in6_pktinfo { ipi6_addr: in6_addr(ip), ipi6_ifindex: 0 },
                );
            }
            None => {}
        }
        if envelope.class != 0 {
            end = self.append(end, level, class_kind, c_int::from(envelope.class));
        }
        if envelope.segment_len != 0 {
            end = self.append(end, libc::SOL_UDP, libc::UDP_SEGMENT, envelope.segment_len);
        }
        end
    }

    fn decode(&self, ancillary_len: usize) -> Option<Envelope> {
        // SAFETY: the union began as zeros, and any bytes are a value of either field.
        let (v4, v6) = unsafe { (self.name.v4, self.name.v6) };
        let remote = match c_int::from(v4.sin_family) {
            libc::AF_INET => (v4.sin_addr.s_addr.to_ne_bytes(), u16::from_be(v4.sin_port)).into(),
            _ => SocketAddrV6::new(
                v6.sin6_addr.s6_addr.into(),
                u16::from_be(v6.sin6_port),
                0,
                v6.sin6_scope_id,
            )
            .into(),
        };
        let mut envelope = Envelope { remote, local: None, interface: 0, class: 0, segment_len: 0 };
        let mut rest = self.ancillary.get(..ancillary_len)?;
        while let Some(header) = read::<cmsghdr>(rest) {
            let len: usize = header.cmsg_len as _;
            let value = rest.get(ANCILLARY_HEADER_LEN..len)?;
            match (header.cmsg_level, header.cmsg_type) {
                (libc::IPPROTO_IP, libc::IP_PKTINFO) => {
                    let info: in_pktinfo = read(value)?;
                    envelope.local = Some(info.ipi_spec_dst.s_addr.to_ne_bytes().into());
                    envelope.interface = info.ipi_ifindex as u32;
                }
                (libc::IPPROTO_IPV6, libc::IPV6_PKTINFO) => {
                    let info: in6_pktinfo = read(value)?;
                    (envelope.local, envelope.interface) =
                        (Some(info.ipi6_addr.s6_addr.into()), info.ipi6_ifindex);
                }
                (libc::IPPROTO_IP, libc::IP_TOS) => envelope.class = *value.first()?,
                (libc::IPPROTO_IPV6, libc::IPV6_TCLASS) => envelope.class = read::<c_int>(value)? as u8,
                (libc::SOL_UDP, libc::UDP_GRO) => envelope.segment_len = read::<c_int>(value)? as u16,
                _ => {}
            }
            rest = rest.get(len.next_multiple_of(size_of::<usize>())..).unwrap_or_default();
        }
        Some(envelope)
    }

    /// The header points into `self` and at `parts`.
    fn header(&mut self, ancillary_len: usize, parts: *const libc::iovec, count: usize) -> mmsghdr {
        // SAFETY: all zeros is a valid `mmsghdr`.
        let mut header: mmsghdr = unsafe { MaybeUninit::zeroed().assume_init() };
        let message = &mut header.msg_hdr;
        (message.msg_name, message.msg_namelen) = ((&raw mut self.name).cast(), size_of::<Name>() as _);
        (message.msg_control, message.msg_controllen) =
            (self.ancillary.as_mut_ptr().cast(), ancillary_len as _);
        (message.msg_iov, message.msg_iovlen) = (parts.cast_mut(), count as _);
        header
    }
}

/// Sends up to [`MAX_MESSAGES`] without blocking, and returns how many. An error is about the first.
pub fn send<'a>(
    socket: BorrowedFd,
    messages: impl Iterator<Item = (Envelope, &'a [IoSlice<'a>])>,
) -> io::Result<usize> {
    let mut slots = [const { MaybeUninit::<Encoded>::uninit() }; MAX_MESSAGES];
    let mut headers = ArrayVec::<mmsghdr, MAX_MESSAGES>::new();
    for (slot, (envelope, parts)) in slots.iter_mut().zip(messages) {
        let encoded = slot.write(Encoded::blank());
        let ancillary_len = encoded.encode(&envelope);
        headers.push(encoded.header(ancillary_len, parts.as_ptr().cast(), parts.len()));
    }
    let flags = libc::MSG_DONTWAIT as _;
    // SAFETY: each header points into `slots` and at the caller's slices, which all outlive the call and
    // are only read. An `IoSlice` has the layout of an `iovec`.
    checked(unsafe { libc::sendmmsg(socket.as_raw_fd(), headers.as_mut_ptr(), headers.len() as _, flags) })
}

/// Receives one message into each `slot_len` bytes of `memory`, without blocking. A message that does not
/// fit, or whose envelope is unreadable, is handed over as `None`.
pub fn receive(
    socket: BorrowedFd,
    memory: &mut [u8],
    slot_len: usize,
    mut each: impl FnMut(Option<(Envelope, &[u8])>),
) -> io::Result<usize> {
    let mut parts = ArrayVec::<libc::iovec, MAX_MESSAGES>::new();
    let slots = memory.chunks_exact_mut(slot_len).take(MAX_MESSAGES);
    parts.extend(slots.map(|slot| libc::iovec { iov_base: slot.as_mut_ptr().cast(), iov_len: slot_len }));
    let mut encoded: ArrayVec<Encoded, MAX_MESSAGES> = parts.iter().map(|_| Encoded::blank()).collect();
    let mut headers: ArrayVec<mmsghdr, MAX_MESSAGES> = encoded
        .iter_mut()
        .zip(&parts)
        .map(|(encoded, part)| encoded.header(encoded.ancillary.len(), part, 1))
        .collect();
    let (descriptor, flags) = (socket.as_raw_fd(), libc::MSG_DONTWAIT as _);
    // SAFETY: each header points at its own parts of `encoded` and `memory`, with their true lengths.
    let count = checked(unsafe {
        libc::recvmmsg(descriptor, headers.as_mut_ptr(), headers.len() as _, flags, std::ptr::null_mut())
    })?;
    for ((header, encoded), slot) in headers[..count].iter().zip(&encoded).zip(memory.chunks_exact(slot_len))
    {
        let is_whole = header.msg_hdr.msg_flags & (libc::MSG_TRUNC | libc::MSG_CTRUNC) == 0;
        let envelope = encoded.decode(header.msg_hdr.msg_controllen as _).filter(|_| is_whole);
        each(envelope.zip(slot.get(..header.msg_len as usize)));
    }
    Ok(count)
}
