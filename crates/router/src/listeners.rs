//! Tells the listeners' datagrams from the host's own packets on the same IP protocols and UDP ports.

use lanegate_packet::ip;

use crate::config::{Listener, Listeners};

/// Anything shorter is the host's, such as a keepalive for a NAT on the way.
const SHORTEST_DATAGRAM: usize = 8;

impl Listener {
    #[inline]
    pub(crate) fn ip_protocol(self) -> u8 {
        if let Self::Ip(protocol) = self { protocol } else { ip::UDP }
    }

    #[inline]
    pub(crate) fn udp_port(self) -> Option<u16> {
        if let Self::Udp(port) = self { Some(port) } else { None }
    }
}

impl Listeners {
    /// The position in `table` of the listener `at`, or `None` if it is not listed or the datagram is the host's. The
    /// first 32 bits decide: for ESP they are the SPI, and zero marks IKE on port 4500 (RFC 3948).
    #[inline]
    pub(crate) fn find(&self, at: Listener, datagram: &[u8]) -> Option<u8> {
        let position = self.table.iter().position(|listener| *listener == at)?;
        let &[a, b, c, d, ..] = datagram.first_chunk::<SHORTEST_DATAGRAM>()?;
        let number = u32::from_be_bytes([a, b, c, d]);
        let is_of_host =
            number == 0 || (!self.numbers_of_host.is_empty() && self.numbers_of_host.contains(&number));
        (!is_of_host).then_some(position as u8)
    }

    #[inline]
    pub(crate) fn get(&self, position: u8) -> Option<Listener> {
        self.table.get(usize::from(position)).copied()
    }

    pub(crate) fn uses_ip_protocol(&self, protocol: u8) -> bool {
        self.table.iter().any(|listener| listener.ip_protocol() == protocol)
    }

    pub fn udp_port(&self) -> Option<u16> {
        self.table.iter().find_map(|listener| listener.udp_port())
    }
}
