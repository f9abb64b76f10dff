//! Read-only ethtool queries about a link: its driver, VLAN offload, queues and ring size.

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;

use crate::{check, ifreq_for};

const ETHTOOL_GDRVINFO: u32 = 0x03;
const ETHTOOL_GRINGPARAM: u32 = 0x10;
const ETHTOOL_GFLAGS: u32 = 0x25;
const ETHTOOL_GCHANNELS: u32 = 0x3c;
const ETH_FLAG_RXVLAN: u32 = 1 << 8;
/// The size of `struct ethtool_drvinfo` in 32-bit words. It is the largest reply to these commands.
const REPLY_WORDS: usize = 49;

/// Returns the command's structure from `linux/ethtool.h` as 32-bit words. Word 0 is the command itself.
fn query(link: &str, command: u32) -> io::Result<[u32; REPLY_WORDS]> {
    let socket = UnixDatagram::unbound()?;
    let mut request = ifreq_for(link)?;
    let mut reply = [0; REPLY_WORDS];
    reply[0] = command;
    request.ifr_ifru.ifru_data = reply.as_mut_ptr().cast();
    // SAFETY: each command above makes the kernel write a structure of fixed size, which fits in `reply`.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request) })?;
    Ok(reply)
}

#[derive(Clone, Debug, Default)]
pub struct Driver {
    pub name: String,
    /// The bus address. For a PCI device it is the PCI address.
    pub bus: String,
    pub strips_vlan_tags: bool,
    /// The current and the maximum number of receive queues.
    pub receive_queues: Option<(u32, u32)>,
    /// The number of descriptors in each receive ring.
    pub receive_ring_size: u32,
}

/// A field that the driver does not report keeps its default value.
pub fn describe(link: &str) -> Driver {
    let text = |words: &[u32]| {
        let bytes: Vec<_> = words.iter().flat_map(|it| it.to_ne_bytes()).take_while(|it| *it != 0).collect();
        String::from_utf8_lossy(&bytes).into_owned()
    };
    let info = query(link, ETHTOOL_GDRVINFO).unwrap_or([0; _]);
    let channels = query(link, ETHTOOL_GCHANNELS).ok().map(|it| (it[5] + it[8], it[1].max(it[4])));
    Driver {
        name: text(&info[1..9]),
        bus: text(&info[25..33]),
        strips_vlan_tags: query(link, ETHTOOL_GFLAGS).is_ok_and(|it| it[1] & ETH_FLAG_RXVLAN != 0),
        receive_queues: channels.filter(|(current, _)| *current > 0),
        receive_ring_size: query(link, ETHTOOL_GRINGPARAM).map_or(0, |it| it[5]),
    }
}
