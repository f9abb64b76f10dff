//! Records all that the gateway sends to the internet.

use std::collections::HashSet;
use std::net::IpAddr;

use etherparse::{LaxNetSlice, LaxSlicedPacket, TransportSlice};
use pcap_file::pcap::PcapReader;
use rustix::process::{Pid, Signal, kill_process};

use super::network::Network;
use crate::support::lab::eventually;

pub struct Wiretap<'a>(&'a Network, Pid);

impl<'a> Wiretap<'a> {
    pub fn start(network: &'a Network) -> Self {
        let pid = network.lab.spawn(
            &network.internet,
            "tcpdump -i gateway -Q in -s 128 -B 65536 -Z root --immediate-mode -w wire.pcap",
        );
        eventually("tcpdump listens", || network.lab.log().contains("listening on gateway"));
        Self(network, pid)
    }

    /// Asserts that no IV or sequence number has come twice under an SPI, that each SA has left in order, and that no
    /// inner packet has left in the clear. Returns how many SPIs there were.
    pub fn finish(self) -> usize {
        let Self(network, pid) = self;
        kill_process(pid, Signal::INT).unwrap();
        network.lab.wait(pid);
        assert!(network.lab.log().contains("\n0 packets dropped by kernel"));
        let mut reader =
            PcapReader::new(std::fs::File::open(network.lab.path("wire.pcap")).unwrap()).unwrap();
        let (mut ivs, mut latest) = (HashSet::new(), std::collections::HashMap::new());
        while let Some(frame) = reader.next_packet() {
            let frame = frame.unwrap();
            let packet = LaxSlicedPacket::from_ethernet(frame.data()).unwrap();
            let destination: IpAddr = match &packet.net {
                Some(LaxNetSlice::Ipv4(ip)) if ip.header().fragments_offset().value() == 0 => {
                    ip.header().destination().into()
                }
                Some(LaxNetSlice::Ipv6(ip)) => ip.header().destination().into(),
                _ => continue,
            };
            assert!(
                !["10.", "fd"].iter().any(|it| destination.to_string().starts_with(it)),
                "in the clear to {destination}"
            );
            let esp = match (&packet.transport, packet.ip_payload().unwrap()) {
                (Some(TransportSlice::Udp(udp)), _) if udp.source_port() == 4500 => udp.payload(),
                (_, payload) if payload.ip_number.0 == 50 => payload.payload,
                _ => continue,
            };
            let Some(header) = esp.first_chunk::<16>().filter(|header| header[..4] != [0; 4]) else {
                continue;
            };
            let (spi, sequence) =
                (header[..4].to_vec(), u32::from_be_bytes(header[4..8].try_into().unwrap()));
            assert!(ivs.insert((spi.clone(), header[8..].to_vec())), "an IV has come twice: {header:?}");
            assert!(
                latest.insert(spi, sequence).is_none_or(|earlier| earlier < sequence),
                "out of order: {header:?}"
            );
        }
        latest.len()
    }
}
