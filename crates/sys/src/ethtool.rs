//! Read-only ethtool queries about a link: its driver, offloads, queues and ring size.

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;

use crate::{check, ifreq_for};

const ETHTOOL_GDRVINFO: u32 = 0x03;
const ETHTOOL_GRINGPARAM: u32 = 0x10;
const ETHTOOL_GSTRINGS: u32 = 0x1b;
const ETHTOOL_GFLAGS: u32 = 0x25;
const ETHTOOL_GRXRINGS: u32 = 0x2d;
const ETHTOOL_GSSET_INFO: u32 = 0x37;
const ETHTOOL_GFEATURES: u32 = 0x3a;
const ETHTOOL_GCHANNELS: u32 = 0x3c;
const ETH_FLAG_RXVLAN: u32 = 1 << 8;
const ETH_SS_FEATURES: u32 = 4;
/// The size of `struct ethtool_drvinfo` in 32-bit words. It is the largest of the structures of fixed size here.
const FIXED_WORDS: usize = 49;
const WORDS_PER_NAME: usize = 8;

/// Returns the command's structure from `linux/ethtool.h` as 32-bit words. `request` is its start, from the command on.
///
/// # Safety
/// The kernel writes at most `FIXED_WORDS + more_words` words for this request.
unsafe fn query_long(link: &str, request: &[u32], more_words: usize) -> io::Result<Vec<u32>> {
    let (socket, mut call, mut reply) = (UnixDatagram::unbound()?, ifreq_for(link)?, request.to_vec());
    reply.resize(FIXED_WORDS + more_words, 0);
    call.ifr_ifru.ifru_data = reply.as_mut_ptr().cast();
    // SAFETY: the caller guarantees that the reply fits.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut call) })?;
    Ok(reply)
}

fn text(words: &[u32]) -> String {
    let bytes: Vec<_> = words.iter().flat_map(|it| it.to_ne_bytes()).take_while(|it| *it != 0).collect();
    String::from_utf8_lossy(&bytes).into_owned()
}

#[derive(Clone, Debug, Default)]
pub struct Driver {
    pub name: String,
    /// The bus address. For a PCI device it is the PCI address.
    pub bus: String,
    pub strips_vlan_tags: bool,
    pub receive_queues: Option<u32>,
    /// `None` if `ethtool -L` cannot change the queues.
    pub channels: Option<Channels>,
    /// The number of descriptors in each receive ring.
    pub receive_ring_size: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct Channels {
    pub most: u32,
    /// Whether a channel is a receive queue and a transmit queue together.
    pub are_combined: bool,
}

/// A field that the driver does not report keeps its default value.
pub fn describe(link: &str) -> Driver {
    // SAFETY: each of the commands below has a structure of fixed size.
    let query = |command| unsafe { query_long(link, &[command], 0) }.ok();
    let info = query(ETHTOOL_GDRVINFO).unwrap_or(vec![0; FIXED_WORDS]);
    let channels = query(ETHTOOL_GCHANNELS).filter(|it| it[5] + it[8] > 0);
    let rings = || query(ETHTOOL_GRXRINGS).map(|it| it[2]).filter(|count| *count > 0);
    Driver {
        name: text(&info[1..9]),
        bus: text(&info[25..33]),
        strips_vlan_tags: query(ETHTOOL_GFLAGS).is_some_and(|it| it[1] & ETH_FLAG_RXVLAN != 0),
        receive_queues: channels.as_ref().map(|it| it[5] + it[8]).or_else(rings),
        channels: channels.map(|it| Channels { most: it[1].max(it[4]), are_combined: it[4] > 0 }),
        receive_ring_size: query(ETHTOOL_GRINGPARAM).map_or(0, |it| it[5]),
    }
}

/// The offloads that are on, under the kernel's own names, such as `rx-gro`.
pub fn active_features(link: &str) -> io::Result<Vec<String>> {
    // SAFETY: one set of names is asked for, so one count comes back. The number of features is fixed when the kernel
    // is built, and each has one name. Each block of 32 has four words, and no more come back than were asked for.
    let (count, names, blocks) = unsafe {
        let count = query_long(link, &[ETHTOOL_GSSET_INFO, 0, 1 << ETH_SS_FEATURES], 0)?[4];
        let (len, blocks) = (count as usize, count.div_ceil(32));
        let names = query_long(link, &[ETHTOOL_GSTRINGS, ETH_SS_FEATURES, count], len * WORDS_PER_NAME)?;
        (len, names, query_long(link, &[ETHTOOL_GFEATURES, blocks], 4 * blocks as usize)?)
    };
    let is_active = |feature: &usize| blocks[2 + 4 * (feature / 32) + 2] >> (feature % 32) & 1 == 1;
    Ok((0..count)
        .filter(is_active)
        .map(|at| text(&names[3 + at * WORDS_PER_NAME..][..WORDS_PER_NAME]))
        .collect())
}
