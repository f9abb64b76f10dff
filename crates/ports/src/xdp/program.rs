//! Loads the XDP program `steer.c`, attaches it to links and fills its maps. The layouts here must match those there.

use std::io;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use aya::maps::lpm_trie::{Key, LpmTrie};
use aya::maps::{Array, HashMap, Map, MapData};
use aya::programs::{ProgramError, Xdp};
use aya::{Ebpf, EbpfLoader};
use ipnet::IpNet;
use lanegate_packet::ethernet::Mac;
use lanegate_sys::bpf;
use zerocopy::IntoBytes;

/// Flags that classify a destination prefix. Packets to a destination with none go to the kernel.
pub mod class {
    pub const KERNEL: u8 = 0;
    pub const TUNNEL: u8 = 1;
    pub const OWN: u8 = 2;
    pub const NAT: u8 = 4;
    /// The NAT's port forwards apply to this address.
    pub const FORWARDS: u8 = 8;
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PortEntry {
    pub mac: Mac,
    pub first_socket: u16,
    pub queues: u16,
    pub listen_udp: u16,
    pub listen_tcp: u16,
    /// The UDP port for ESP in UDP. With 0, all ESP is the kernel's.
    pub listen_esp: u16,
    pub nat_ports: Option<RangeInclusive<u16>>,
    pub is_bridge: bool,
}

pub struct Program {
    ebpf: Ebpf,
    /// The BPF links. Closing one detaches the program, so a crash detaches it too.
    pub attachments: Vec<OwnedFd>,
    ports: HashMap<MapData, u32, [u16; 12]>,
    destinations: LpmTrie<MapData, [u8; 20], u8>,
    forwards: HashMap<MapData, u32, u8>,
    spis_of_host: HashMap<MapData, u32, u8>,
    missed: Array<MapData, u64>,
}

/// Keeps the OS error code if the chain of causes has one, so that the caller can match on it.
fn to_io_error(error: impl std::error::Error + 'static) -> io::Error {
    let causes = || std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
    let code = causes().find_map(|cause| cause.downcast_ref::<io::Error>()?.raw_os_error());
    let text = || causes().map(ToString::to_string).collect::<Vec<_>>().join(": ");
    code.map_or_else(|| io::Error::other(text()), io::Error::from_raw_os_error)
}

fn take_map<M: TryFrom<Map, Error: std::error::Error + 'static>>(
    ebpf: &mut Ebpf,
    name: &str,
) -> io::Result<M> {
    M::try_from(ebpf.take_map(name).expect("steer.c has this table")).map_err(to_io_error)
}

fn xdp(ebpf: &mut Ebpf) -> &mut Xdp {
    ebpf.program_mut("lanegate").and_then(|it| it.try_into().ok()).expect("steer.c has this program")
}

impl Program {
    /// Loads the program into the kernel. It passes all of a link's packets on until that link has a [`PortEntry`].
    pub fn load() -> io::Result<Self> {
        let object = aya::include_bytes_aligned!("steer.o");
        let mut ebpf = EbpfLoader::new().btf(None).load(object).map_err(to_io_error)?;
        xdp(&mut ebpf).load().map_err(|error| match error {
            ProgramError::LoadError { io_error, verifier_log } => {
                tracing::debug!("{verifier_log}");
                io_error
            }
            other => to_io_error(other),
        })?;
        Ok(Self {
            ports: take_map(&mut ebpf, "ports")?,
            destinations: take_map(&mut ebpf, "destinations")?,
            forwards: take_map(&mut ebpf, "forwards")?,
            spis_of_host: take_map(&mut ebpf, "spis_of_host")?,
            missed: take_map(&mut ebpf, "missed")?,
            attachments: Vec::new(),
            ebpf,
        })
    }

    /// In native mode the program runs in the driver, before the kernel allocates an skb. Otherwise it is generic XDP.
    pub fn attach(&mut self, link: u32, is_native: bool) -> io::Result<()> {
        let program = xdp(&mut self.ebpf).fd().map_err(to_io_error)?;
        self.attachments.push(bpf::attach_xdp(program.as_fd(), link, is_native)?);
        Ok(())
    }

    /// Puts this program in the place of the one that each of `attachments` has now, with no gap between the two.
    pub fn replace_attached(&mut self) -> io::Result<()> {
        let program = xdp(&mut self.ebpf).fd().map_err(to_io_error)?;
        self.attachments.iter().try_for_each(|it| bpf::replace_program(it.as_fd(), program.as_fd()))
    }

    /// The maps that the packet process needs: the sockets, for [`super::open`], the NAT's ICMP identifiers, and
    /// the ring buffer for [`super::EarlyFragments`].
    pub fn shared_maps(&self) -> [BorrowedFd<'_>; 3] {
        ["sockets", "echo_ids", "early_fragments"].map(|name| match self.ebpf.map(name) {
            Some(Map::XskMap(table) | Map::Array(table) | Map::RingBuf(table)) => table.fd().as_fd(),
            _ => unreachable!("steer.c has these tables"),
        })
    }

    /// How many packets the program could not hand to the port whose sockets begin at this index.
    pub fn missed_packets(&self, first_socket: u16) -> u64 {
        self.missed.get(&first_socket.into(), 0).unwrap_or(0)
    }

    /// Starts the count of [`Self::missed_packets`] where that of an earlier program has ended.
    pub fn set_missed(&mut self, first_socket: u16, packets: u64) {
        // The call fails only for an index that no port has.
        let _ = self.missed.set(first_socket.into(), packets, 0);
    }

    pub fn set_port(&mut self, link: u32, port: &PortEntry) -> io::Result<()> {
        let PortEntry { mac, first_socket, queues, listen_udp, listen_tcp, listen_esp, is_bridge, .. } =
            *port;
        let has_nat = port.nat_ports.is_some().into();
        let (first, last) = port.nat_ports.clone().map_or((0, 0), RangeInclusive::into_inner);
        // `struct port` is a MAC address and then these 16-bit fields.
        let fields = [
            first_socket,
            queues,
            listen_udp,
            listen_tcp,
            has_nat,
            first,
            last,
            is_bridge.into(),
            listen_esp,
        ];
        let mut entry = [0u16; 12];
        entry[..3].as_mut_bytes().copy_from_slice(&mac.0);
        entry[3..].copy_from_slice(&fields);
        self.ports.insert(link, entry, 0).map_err(to_io_error)
    }

    /// Sets the [`class`] of a prefix, or with `None` removes one that was set. The longest matching prefix applies.
    pub fn set_destination(&mut self, prefix: IpNet, class: Option<u8>) -> io::Result<()> {
        let mut bytes = [0; 20];
        let (version, address) = match prefix.network() {
            IpAddr::V4(ip) => (4u32, u128::from(ip.to_bits()) << 96),
            IpAddr::V6(ip) => (6, ip.to_bits()),
        };
        bytes[..4].copy_from_slice(&version.to_ne_bytes());
        bytes[4..].copy_from_slice(&address.to_be_bytes());
        let key = Key::new(32 + u32::from(prefix.prefix_len()), bytes);
        match class {
            Some(class) => self.destinations.insert(&key, class, 0),
            None => self.destinations.remove(&key),
        }
        .map_err(to_io_error)
    }

    pub fn set_spi_of_host(&mut self, spi: u32, is_of_host: bool) -> io::Result<()> {
        if is_of_host { self.spis_of_host.insert(spi, 1, 0) } else { self.spis_of_host.remove(&spi) }
            .map_err(to_io_error)
    }

    pub fn set_forward(
        &mut self,
        is_v4: bool,
        protocol: u8,
        port: u16,
        is_forwarded: bool,
    ) -> io::Result<()> {
        let key = if is_v4 { 4 } else { 6 } << 24 | u32::from(protocol) << 16 | u32::from(port);
        if is_forwarded { self.forwards.insert(key, 1, 0) } else { self.forwards.remove(&key) }
            .map_err(to_io_error)
    }
}
