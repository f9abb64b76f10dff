//! Converts a gateway's pcapng stream to classic pcap, as tcpdump reads only one link type in a file.
//!
//! That type is Linux's "cooked" header (`LINKTYPE_LINUX_SLL`), which `tcpdump -i any` writes too. It suits both IP
//! packets and Ethernet frames, and keeps a packet's direction. Comments have no place in it.

use std::io::{self, BufWriter, Read, Write};

use etherparse::{ArpHardwareId, EtherType, Ethernet2Header};
use pcap_file::DataLink;
use pcap_file::pcap::{PcapHeader, PcapPacket, PcapWriteError, PcapWriter};
use pcap_file::pcapng::blocks::enhanced_packet::{EnhancedPacketBlock, EnhancedPacketOption};
use pcap_file::pcapng::{Block, PcapNgReader};

use crate::pcapng::OUTBOUND;

/// tcpdump's own default, which is more than any packet has.
const SNAPLEN: u32 = 262_144;
const PACKET_HOST: u16 = 0;
const PACKET_OUTGOING: u16 = 4;

fn with_cooked_header(packet: &EnhancedPacketBlock, is_ethernet: bool) -> Vec<u8> {
    let (hardware, source, protocol, payload) = match Ethernet2Header::from_slice(&packet.data) {
        Ok((header, rest)) if is_ethernet => {
            (ArpHardwareId::ETHERNET, Some(header.source), header.ether_type, rest)
        }
        _ => {
            let is_v6 = packet.data.first().is_some_and(|first| first >> 4 == 6);
            (ArpHardwareId::NONE, None, if is_v6 { EtherType::IPV6 } else { EtherType::IPV4 }, &*packet.data)
        }
    };
    let is_outbound = packet.options.contains(&EnhancedPacketOption::Flags(OUTBOUND));
    let direction = if is_outbound { PACKET_OUTGOING } else { PACKET_HOST };
    let start = [direction, hardware.0, source.map_or(0, |it| it.len() as u16)].map(u16::to_be_bytes);
    [start.as_flattened(), &source.unwrap_or_default(), &[0; 2], &protocol.0.to_be_bytes(), payload].concat()
}

fn io_error(error: PcapWriteError) -> io::Error {
    match error {
        PcapWriteError::Io(error) | PcapWriteError::FieldWriteFailed(_, error) => error,
        other => io::Error::other(other),
    }
}

/// Writes each packet as soon as it has come. Returns how many packets the gateway has left out of the capture.
pub fn convert(pcapng: impl Read, out: impl Write) -> io::Result<u64> {
    let mut reader = PcapNgReader::new(pcapng).map_err(io::Error::other)?;
    let header = PcapHeader { datalink: DataLink::LINUX_SLL, snaplen: SNAPLEN, ..PcapHeader::default() };
    let mut writer = PcapWriter::with_header(BufWriter::new(out), header).map_err(io_error)?;
    let (mut link_types, mut missed) = (Vec::new(), 0);
    while let Some(block) = reader.next_block() {
        match block.map_err(io::Error::other)?.0 {
            Block::InterfaceDescription(interface) => link_types.push(interface.linktype),
            Block::EnhancedPacket(packet) => {
                let is_ethernet = link_types.get(packet.interface_id as usize) == Some(&DataLink::ETHERNET);
                let data = with_cooked_header(&packet, is_ethernet);
                let cooked =
                    PcapPacket::new(packet.timestamp, data.len() as u32, data).map_err(io::Error::other)?;
                writer.write_packet(&cooked).map_err(io_error)?;
                for option in &packet.options {
                    missed += if let EnhancedPacketOption::DropCount(count) = option { *count } else { 0 };
                }
            }
            _ => {}
        }
        writer.flush().map_err(io_error)?;
    }
    Ok(missed)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use lanegate_dataplane::recorder::Record;
    use lanegate_packet::DropReason;
    use lanegate_packet::tap::{Disposition, Layer};
    use pcap_file::pcap::PcapReader;

    use super::*;
    use crate::pcapng::Writer;

    #[test]
    fn an_ethernet_frame_keeps_its_sender_protocol_and_time() {
        let (mut pcapng, mut pcap, time) =
            (Vec::new(), Vec::new(), Duration::from_micros(1_800_000_000_000_007));
        let bytes = [&[0xff; 6][..], &[2, 0, 0, 0, 0, 9], &[8, 6], b"arp"].concat();
        let record = Record {
            time,
            layer: Layer::Router,
            disposition: Disposition::Dropped(DropReason::NotForUs),
            bytes,
        };
        Writer::new(&mut pcapng).unwrap().write(record, None, Default::default(), 4).unwrap();
        assert_eq!(convert(&*pcapng, &mut pcap).unwrap(), 4);
        let mut reader = PcapReader::new(&*pcap).unwrap();
        let packet = reader.next_packet().unwrap().unwrap();
        let expected = [&[0, 0, 0, 1, 0, 6][..], &[2, 0, 0, 0, 0, 9, 0, 0], &[8, 6], b"arp"].concat();
        assert_eq!((packet.timestamp(), packet.data()), (time, &*expected));
    }
}
