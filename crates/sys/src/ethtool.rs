//! What a link's driver says of itself. Nothing here changes it.

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;

use crate::{checked, request_for};

const GET_DRIVER: u32 = 0x03;
const GET_RINGS: u32 = 0x10;
const GET_FLAGS: u32 = 0x25;
const GET_CHANNELS: u32 = 0x3c;
const STRIPS_VLAN_TAGS: u32 = 1 << 8;
/// The driver's description is the longest of these answers.
const ANSWER_WORDS: usize = 49;

/// The answer's first word is the command.
fn ask(link: &str, command: u32) -> io::Result<[u32; ANSWER_WORDS]> {
    let (socket, mut request, mut answer) = (UnixDatagram::unbound()?, request_for(link)?, [0; ANSWER_WORDS]);
    answer[0] = command;
    request.ifr_ifru.ifru_data = answer.as_mut_ptr().cast();
    // SAFETY: for each of our commands the kernel writes a structure of fixed size, which `answer` holds.
    checked(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request) })?;
    Ok(answer)
}

#[derive(Clone, Debug, Default)]
pub struct Driver {
    pub name: String,
    /// A PCI address, if it has one.
    pub bus: String,
    pub strips_vlan_tags: bool,
    /// How many it has, and how many it could have.
    pub receive_queues: Option<(u32, u32)>,
    /// The slots of each.
    pub receive_ring: u32,
}

/// What the driver does not tell is left blank.
pub fn describe(link: &str) -> Driver {
    let text = |words: &[u32]| {
        let bytes: Vec<_> = words.iter().flat_map(|it| it.to_ne_bytes()).take_while(|it| *it != 0).collect();
        String::from_utf8_lossy(&bytes).into_owned()
    };
    let about = ask(link, GET_DRIVER).unwrap_or([0; _]);
    let channels = ask(link, GET_CHANNELS).ok().map(|it| (it[5] + it[8], it[1].max(it[4])));
    Driver {
        name: text(&about[1..9]),
        bus: text(&about[25..33]),
        strips_vlan_tags: ask(link, GET_FLAGS).is_ok_and(|it| it[1] & STRIPS_VLAN_TAGS != 0),
        receive_queues: channels.filter(|(now, _)| *now > 0),
        receive_ring: ask(link, GET_RINGS).map_or(0, |it| it[5]),
    }
}
