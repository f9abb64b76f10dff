//! Writes captured packets as pcapng. Each has a comment with its peer, and with the reason if it was dropped.

use std::io::Write;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::Result;
use etherparse::PacketBuilder;
use lanegate_dataplane::recorder::{Record, is_ip};
use lanegate_esp::{IN_UDP, IP_PROTOCOL, NATIVE};
use lanegate_packet::ip::DEFAULT_TTL;
use lanegate_packet::tap::{Disposition, Layer};
use lanegate_packet::{DropReason, Path};
use pcap_file::DataLink;
use pcap_file::pcapng::PcapNgWriter;
use pcap_file::pcapng::blocks::enhanced_packet::{EnhancedPacketBlock, EnhancedPacketOption};
use pcap_file::pcapng::blocks::interface_description::{
    InterfaceDescriptionBlock, InterfaceDescriptionOption,
};
use pcap_file::pcapng::blocks::opt_common::CommonOption;

const INTERFACES: [(&str, DataLink); 4] = [
    ("inner", DataLink::RAW),
    ("outer", DataLink::RAW),
    ("router", DataLink::RAW),
    ("port", DataLink::ETHERNET),
];
const INBOUND: u32 = 1;
pub const OUTBOUND: u32 = 2;
const MAX_UDP_PAYLOAD: usize = 65_507;

/// The UDP ports of our own side.
#[derive(Clone, Copy, Default)]
pub struct LocalPorts {
    pub wireguard: u16,
    pub esp: u16,
}

pub struct Writer<W: Write>(PcapNgWriter<W>);

/// An outer packet is recorded without its IP and UDP headers, so this rebuilds them from its path.
fn with_headers(message: &[u8], path: &Path, ports: LocalPorts, is_outbound: bool) -> Result<Vec<u8>> {
    fn oriented<T>(local: T, remote: T, is_outbound: bool) -> (T, T) {
        if is_outbound { (local, remote) } else { (remote, local) }
    }
    let builder = match (path.local.ip(), path.remote.ip()) {
        (local, IpAddr::V4(remote)) => {
            let local = if let IpAddr::V4(local) = local { local } else { Ipv4Addr::UNSPECIFIED };
            let (from, to) = oriented(local, remote, is_outbound);
            PacketBuilder::ipv4(from.octets(), to.octets(), DEFAULT_TTL)
        }
        (local, IpAddr::V6(remote)) => {
            let local = if let IpAddr::V6(local) = local { local } else { Ipv6Addr::UNSPECIFIED };
            let (from, to) = oriented(local, remote, is_outbound);
            PacketBuilder::ipv6(from.octets(), to.octets(), DEFAULT_TTL)
        }
    };
    let (message, mut packet) = (&message[..message.len().min(MAX_UDP_PAYLOAD)], Vec::new());
    let (from, to) =
        oriented(if path.via == IN_UDP { ports.esp } else { ports.wireguard }, path.port, is_outbound);
    match path.via {
        NATIVE => builder.write(&mut packet, IP_PROTOCOL.into(), message)?,
        _ => builder.udp(from, to).write(&mut packet, message)?,
    }
    Ok(packet)
}

/// Whether an outer packet was on its way to a peer.
fn is_outbound(disposition: Disposition) -> bool {
    matches!(
        disposition,
        Disposition::ToPeer | Disposition::Dropped(DropReason::SendFailed | DropReason::NoRoute)
    )
}

impl<W: Write> Writer<W> {
    pub fn new(out: W) -> Result<Self> {
        let mut writer = PcapNgWriter::new(out)?;
        for (name, linktype) in INTERFACES {
            let options = vec![InterfaceDescriptionOption::IfName(name.into())];
            writer.write_pcapng_block(InterfaceDescriptionBlock { linktype, snaplen: 0, options })?;
        }
        Ok(Self(writer))
    }

    /// `missed` counts the packets that were not recorded since the last one.
    pub fn write(
        &mut self,
        record: Record,
        peer: Option<&str>,
        ports: LocalPorts,
        missed: u64,
    ) -> Result<()> {
        let Record { time, layer, disposition, bytes } = record;
        let (mut options, mut remarks) = (Vec::new(), Vec::new());
        match disposition {
            Disposition::FromPeer => options.push(EnhancedPacketOption::Flags(INBOUND)),
            Disposition::ToPeer => options.push(EnhancedPacketOption::Flags(OUTBOUND)),
            Disposition::Dropped(reason) => remarks.push(format!("dropped: {}", reason.name())),
        }
        remarks.extend(peer.map(|peer| format!("peer: {peer}")));
        let (interface_id, data) = match layer {
            Layer::Inner(_) => (0, bytes),
            Layer::Outer(path) => {
                remarks.extend(path.via.is_tcp().then(|| "over TCP".to_owned()));
                (1, with_headers(&bytes, &path, ports, is_outbound(disposition))?)
            }
            Layer::Router => (if is_ip(&bytes) { 2 } else { 3 }, bytes),
        };
        if missed > 0 {
            options.push(EnhancedPacketOption::DropCount(missed));
            remarks.push(format!("the capture has missed {missed} packets"));
        }
        if !remarks.is_empty() {
            options.push(EnhancedPacketOption::Common(CommonOption::Comment(remarks.join("; ").into())));
        }
        let (original_len, data) = (data.len() as u32, data.into());
        let block = EnhancedPacketBlock { interface_id, timestamp: time, original_len, data, options };
        Ok(self.0.write_pcapng_block(block).map(drop)?)
    }

    pub fn flush(&mut self) -> std::io::Result<()> {
        self.0.get_mut().flush()
    }
}
