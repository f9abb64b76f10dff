//! Addresses of either IP version in one flat type, so that the same tables and code serve IPv4 and IPv6.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

use serde::{Deserialize, Serialize};

/// IPv4 is held in its mapped form. The IPv6 parser refuses mapped addresses, so the two never mix.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Address {
    high: u64,
    low: u64,
}

const MAPPED: u64 = 0xffff;

impl Address {
    pub const UNSPECIFIED: Self = Self::v6(0);

    #[inline]
    pub const fn v4(bits: u32) -> Self {
        Self { high: 0, low: MAPPED << 32 | bits as u64 }
    }

    #[inline]
    pub const fn v6(bits: u128) -> Self {
        Self { high: (bits >> 64) as u64, low: bits as u64 }
    }

    #[inline]
    pub fn is_v4(self) -> bool {
        self.high == 0 && self.low >> 32 == MAPPED
    }

    /// A whole IPv4 address, or the last 32 bits of an IPv6 one.
    #[inline]
    pub fn low_bits(self) -> u32 {
        self.low as u32
    }

    #[inline]
    pub fn bits(self) -> u128 {
        u128::from(self.high) << 64 | u128::from(self.low)
    }

    #[inline]
    pub fn ip(self) -> IpAddr {
        Ipv6Addr::from(self.bits()).to_canonical()
    }

    #[inline]
    pub fn is_link_local(self) -> bool {
        if self.is_v4() { self.low_bits() >> 16 == 0xa9fe } else { self.high >> 54 == 0xfe80 >> 6 }
    }

    /// Whether this names one host: not unspecified, loopback, multicast, broadcast or reserved (RFC 1812, 5.3.7).
    #[inline]
    pub fn is_unicast(self) -> bool {
        if self.is_v4() {
            !matches!(self.low_bits() >> 24, 0 | 127 | 224..)
        } else {
            self.bits() > 1 && self.high >> 56 != 0xff
        }
    }

    /// Whether a router may forward a packet with this source or destination.
    #[inline]
    pub fn is_routable(self) -> bool {
        self.is_unicast() && !self.is_link_local()
    }
}

impl From<IpAddr> for Address {
    #[inline]
    fn from(ip: IpAddr) -> Self {
        match ip {
            IpAddr::V4(ip) => ip.into(),
            IpAddr::V6(ip) => Self::v6(ip.to_bits()),
        }
    }
}

impl From<Ipv4Addr> for Address {
    #[inline]
    fn from(ip: Ipv4Addr) -> Self {
        Self::v4(ip.to_bits())
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.ip().fmt(out)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Via {
    Udp,
    /// A TCP connection that the peer opened. We never reopen it, so once it has closed nothing can be sent.
    AcceptedTcp,
    /// A TCP connection that we open whenever there is none.
    DialedTcp,
    /// The IP protocol or the UDP port at this position of the router's table of listeners. Only bypass ports carry it.
    Listener(u8),
}

impl Via {
    #[inline]
    pub fn is_tcp(self) -> bool {
        matches!(self, Self::AcceptedTcp | Self::DialedTcp)
    }
}

/// How the underlay reaches a peer: its endpoint, and our side of the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Path {
    pub remote: Address,
    /// Our address that the peer last used, or unspecified to let the routes choose.
    pub local: Address,
    /// The number of the link or port on which the peer was last heard, or 0. It is a link-local `remote`'s scope.
    pub link: u32,
    pub port: u16,
    pub via: Via,
}

impl Path {
    pub fn to(remote: SocketAddr) -> Self {
        let link = if let SocketAddr::V6(remote) = remote { remote.scope_id() } else { 0 };
        Self {
            remote: remote.ip().into(),
            local: Address::UNSPECIFIED,
            link,
            port: remote.port(),
            via: Via::Udp,
        }
    }

    pub fn socket_address(&self) -> SocketAddr {
        match self.remote.ip() {
            IpAddr::V6(ip) if self.remote.is_link_local() => {
                SocketAddrV6::new(ip, self.port, 0, self.link).into()
            }
            ip => SocketAddr::new(ip, self.port),
        }
    }

    pub fn without_source(&self) -> Self {
        Self { via: self.via, ..Self::to(self.socket_address()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(text: &str) -> Address {
        text.parse::<IpAddr>().unwrap().into()
    }

    #[test]
    fn only_ordinary_addresses_are_routable() {
        for text in ["1.0.0.1", "223.255.255.255", "169.255.0.1", "2001:db8::1", "fd00::1", "fec0::1"] {
            assert!(address(text).is_routable(), "{text}");
        }
        for text in ["0.1.2.3", "127.0.0.1", "224.0.0.1", "240.0.0.1", "255.255.255.255", "169.254.1.1"] {
            assert!(!address(text).is_routable(), "{text}");
        }
        for text in ["::", "::1", "ff02::1", "fe80::1", "febf::1"] {
            assert!(!address(text).is_routable(), "{text}");
        }
    }

    #[test]
    fn a_path_keeps_its_scope_only_where_it_means_something() {
        let scoped = Path::to("[fe80::1%7]:5".parse().unwrap());
        assert_eq!(scoped.without_source().socket_address().to_string(), "[fe80::1%7]:5");
        let heard = Path { link: 7, local: address("10.0.0.1"), ..Path::to("10.0.0.2:5".parse().unwrap()) };
        assert_eq!(heard.without_source(), Path::to("10.0.0.2:5".parse().unwrap()));
    }
}
