//! Batched UDP I/O by `sendmmsg` and `recvmmsg`, with each message's addresses, traffic class and GSO or GRO size.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::os::fd::{AsRawFd, BorrowedFd};

use arrayvec::ArrayVec;
use libc::{c_int, cmsghdr, in_pktinfo, in6_pktinfo, mmsghdr, sockaddr_in, sockaddr_in6};

use crate::check;

pub const MAX_MESSAGES: usize = 64;

/// A message's remote address and ancillary data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Metadata {
    pub remote: SocketAddr,
    /// The local address. When sending, `None` lets the kernel choose it.
    pub local: Option<IpAddr>,
    /// The index of the link that the message arrived on. Ignored when sending.
    pub link: u32,
    pub class: u8,
    /// If not zero, the message is a series of datagrams of this length (GSO or GRO). The last may be shorter.
    pub segment_len: u16,
}

#[repr(C)]
union Sockaddr {
    v4: sockaddr_in,
    v6: sockaddr_in6,
}

/// [`Metadata`] in the kernel's format.
#[repr(C, align(8))]
struct RawMetadata {
    ancillary: [u8; 96],
    name: Sockaddr,
}

const ANCILLARY_HEADER_LEN: usize = size_of::<cmsghdr>().next_multiple_of(size_of::<usize>());

/// # Safety
/// The type has no padding, and every bit pattern is a value of it.
unsafe trait Pod: Copy {}
// SAFETY: an integer.
unsafe impl Pod for c_int {}
// SAFETY: an integer.
unsafe impl Pod for u16 {}
// SAFETY: three 32-bit integers.
unsafe impl Pod for in_pktinfo {}
// SAFETY: sixteen bytes and a 32-bit integer.
unsafe impl Pod for in6_pktinfo {}
// SAFETY: a pointer-sized length (with musl, two 32-bit halves) and two 32-bit integers, so there is no padding.
unsafe impl Pod for cmsghdr {}

fn read<T: Pod>(bytes: &[u8]) -> Option<T> {
    // SAFETY: there are enough bytes, and any bytes are a `T`.
    (bytes.len() >= size_of::<T>()).then(|| unsafe { bytes.as_ptr().cast::<T>().read_unaligned() })
}

fn write<T: Pod>(bytes: &mut [u8], value: T) {
    // SAFETY: the slice has the size of a `T`, and a `T` has no uninitialised bytes.
    unsafe { bytes[..size_of::<T>()].as_mut_ptr().cast::<T>().write_unaligned(value) }
}

impl RawMetadata {
    fn zeroed() -> Self {
        // SAFETY: both fields consist of integers, for which zero is valid.
        unsafe { std::mem::zeroed() }
    }

    /// Writes one control message at offset `at`, and returns the offset for the next.
    fn append<T: Pod>(&mut self, at: usize, level: c_int, kind: c_int, value: T) -> usize {
        let mut header: cmsghdr = read(&[0; ANCILLARY_HEADER_LEN]).expect("a header's length");
        header.cmsg_len = (ANCILLARY_HEADER_LEN + size_of::<T>()) as _;
        (header.cmsg_level, header.cmsg_type) = (level, kind);
        write(&mut self.ancillary[at..], header);
        write(&mut self.ancillary[at + ANCILLARY_HEADER_LEN..], value);
        at + ANCILLARY_HEADER_LEN + size_of::<T>().next_multiple_of(size_of::<usize>())
    }

    /// Stores `metadata`, and returns the length of the ancillary data.
    fn encode(&mut self, metadata: &Metadata) -> usize {
        let sin_port = metadata.remote.port().to_be();
        let mut end = 0;
        let in_addr = |ip: Ipv4Addr| libc::in_addr { s_addr: ip.to_bits().to_be() };
        let in6_addr = |ip: Ipv6Addr| libc::in6_addr { s6_addr: ip.octets() };
        let (level, class_kind) = match metadata.remote {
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
        match metadata.local {
            Some(IpAddr::V4(ip)) => {
                let source = in_pktinfo { ipi_ifindex: 0, ipi_spec_dst: in_addr(ip), ipi_addr: in_addr(ip) };
                end = self.append(end, level, libc::IP_PKTINFO, source);
            }
            Some(IpAddr::V6(ip)) => {
                let source = in6_pktinfo { ipi6_addr: in6_addr(ip), ipi6_ifindex: 0 };
                end = self.append(end, level, libc::IPV6_PKTINFO, source);
            }
            None => {}
        }
        if metadata.class != 0 {
            end = self.append(end, level, class_kind, c_int::from(metadata.class));
        }
        if metadata.segment_len != 0 {
            end = self.append(end, libc::SOL_UDP, libc::UDP_SEGMENT, metadata.segment_len);
        }
        end
    }

    fn decode(&self, ancillary_len: usize) -> Option<Metadata> {
        // SAFETY: `zeroed` initialised the whole union, and any bytes are a valid value of either field.
        let (v4, v6) = unsafe { (self.name.v4, self.name.v6) };
        let remote = match c_int::from(v4.sin_family) {
            libc::AF_INET => (v4.sin_addr.s_addr.to_ne_bytes(), u16::from_be(v4.sin_port)).into(),
            _ => {
                let ip = v6.sin6_addr.s6_addr.into();
                SocketAddrV6::new(ip, u16::from_be(v6.sin6_port), 0, v6.sin6_scope_id).into()
            }
        };
        let mut metadata = Metadata { remote, local: None, link: 0, class: 0, segment_len: 0 };
        let mut rest = self.ancillary.get(..ancillary_len)?;
        while let Some(header) = read::<cmsghdr>(rest) {
            let len: usize = header.cmsg_len as _;
            let value = rest.get(ANCILLARY_HEADER_LEN..len)?;
            match (header.cmsg_level, header.cmsg_type) {
                (libc::IPPROTO_IP, libc::IP_PKTINFO) => {
                    let info: in_pktinfo = read(value)?;
                    metadata.local = Some(info.ipi_spec_dst.s_addr.to_ne_bytes().into());
                    metadata.link = info.ipi_ifindex as u32;
                }
                (libc::IPPROTO_IPV6, libc::IPV6_PKTINFO) => {
                    let info: in6_pktinfo = read(value)?;
                    metadata.local = Some(info.ipi6_addr.s6_addr.into());
                    metadata.link = info.ipi6_ifindex;
                }
                (libc::IPPROTO_IP, libc::IP_TOS) => metadata.class = *value.first()?,
                (libc::IPPROTO_IPV6, libc::IPV6_TCLASS) => metadata.class = read::<c_int>(value)? as u8,
                (libc::SOL_UDP, libc::UDP_GRO) => metadata.segment_len = read::<c_int>(value)? as u16,
                _ => {}
            }
            rest = rest.get(len.next_multiple_of(size_of::<usize>())..).unwrap_or_default();
        }
        Some(metadata)
    }

    /// The result holds raw pointers into `self` and to `iovecs`, so neither may move while it is in use.
    fn header(&mut self, ancillary_len: usize, iovecs: *const libc::iovec, count: usize) -> mmsghdr {
        // SAFETY: an `mmsghdr` holds only integers and raw pointers, for which zero is valid.
        let mut header: mmsghdr = unsafe { MaybeUninit::zeroed().assume_init() };
        let message = &mut header.msg_hdr;
        (message.msg_name, message.msg_namelen) = ((&raw mut self.name).cast(), size_of::<Sockaddr>() as _);
        (message.msg_control, message.msg_controllen) =
            (self.ancillary.as_mut_ptr().cast(), ancillary_len as _);
        (message.msg_iov, message.msg_iovlen) = (iovecs.cast_mut(), count as _);
        header
    }
}

/// Sends up to [`MAX_MESSAGES`] without blocking, and returns how many it sent. An error means that the first failed.
pub fn send<'a>(
    socket: BorrowedFd,
    messages: impl Iterator<Item = (Metadata, &'a [IoSlice<'a>])>,
) -> io::Result<usize> {
    let mut slots = [const { MaybeUninit::<RawMetadata>::uninit() }; MAX_MESSAGES];
    let mut headers = ArrayVec::<mmsghdr, MAX_MESSAGES>::new();
    for (slot, (metadata, iovecs)) in slots.iter_mut().zip(messages) {
        let encoded = slot.write(RawMetadata::zeroed());
        let ancillary_len = encoded.encode(&metadata);
        headers.push(encoded.header(ancillary_len, iovecs.as_ptr().cast(), iovecs.len()));
    }
    let flags = libc::MSG_DONTWAIT as _;
    // SAFETY: each header points into `slots` and at the caller's slices, which all outlive the call and
    // are only read. An `IoSlice` has the layout of an `iovec`.
    check(unsafe { libc::sendmmsg(socket.as_raw_fd(), headers.as_mut_ptr(), headers.len() as _, flags) })
}

/// Receives one message into each `slot_len` bytes of `memory`, without blocking, and returns how many. `each` gets
/// `None` for a message that was truncated or whose ancillary data is malformed.
pub fn receive(
    socket: BorrowedFd,
    memory: &mut [u8],
    slot_len: usize,
    mut each: impl FnMut(Option<(Metadata, &[u8])>),
) -> io::Result<usize> {
    let mut iovecs = ArrayVec::<libc::iovec, MAX_MESSAGES>::new();
    let slots = memory.chunks_exact_mut(slot_len).take(MAX_MESSAGES);
    iovecs.extend(slots.map(|slot| libc::iovec { iov_base: slot.as_mut_ptr().cast(), iov_len: slot_len }));
    let mut encoded: ArrayVec<RawMetadata, MAX_MESSAGES> =
        iovecs.iter().map(|_| RawMetadata::zeroed()).collect();
    let mut headers: ArrayVec<mmsghdr, MAX_MESSAGES> = encoded
        .iter_mut()
        .zip(&iovecs)
        .map(|(encoded, iovec)| encoded.header(encoded.ancillary.len(), iovec, 1))
        .collect();
    let descriptor = socket.as_raw_fd();
    let flags = libc::MSG_DONTWAIT as _;
    // SAFETY: the headers point to disjoint parts of `encoded` and `memory`, with their true lengths. Both outlive the
    // call, and nothing else accesses them during it.
    let count = check(unsafe {
        libc::recvmmsg(descriptor, headers.as_mut_ptr(), headers.len() as _, flags, std::ptr::null_mut())
    })?;
    for ((header, encoded), slot) in headers[..count].iter().zip(&encoded).zip(memory.chunks_exact(slot_len))
    {
        let is_complete = header.msg_hdr.msg_flags & (libc::MSG_TRUNC | libc::MSG_CTRUNC) == 0;
        let metadata = encoded.decode(header.msg_hdr.msg_controllen as _).filter(|_| is_complete);
        each(metadata.zip(slot.get(..header.msg_len as usize)));
    }
    Ok(count)
}
