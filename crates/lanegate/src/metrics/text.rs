//! The status in Prometheus's text format.

use std::fmt::Write;

use crate::config::PeerState;
use crate::status::{Peer, Port, Status};

fn labels(pairs: &[(&str, &str)]) -> String {
    let escape = |text: &str| text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
    let pairs: Vec<_> = pairs.iter().map(|(name, value)| format!("{name}=\"{}\"", escape(value))).collect();
    format!("{{{}}}", pairs.join(","))
}

#[derive(Default)]
struct Page(String);

impl Page {
    /// Writes one metric family. Each sample is its formatted labels and its value.
    fn family(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (impl AsRef<str>, impl ToString)>,
    ) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let _ = writeln!(self.0, "# HELP lanegate_{name} {help}\n# TYPE lanegate_{name} {kind}");
        for (labels, value) in samples {
            let _ = writeln!(self.0, "lanegate_{name}{} {}", labels.as_ref(), value.to_string());
        }
    }

    fn families<T>(&mut self, items: &[T], labels: impl Fn(&T) -> String, families: &[Family<T>]) {
        let labels: Vec<_> = items.iter().map(labels).collect();
        for (name, help, value) in families {
            self.family(name, help, labels.iter().zip(items.iter().map(value)));
        }
    }
}

/// A metric's name, its help text, and how to read its value from an item.
type Family<T> = (&'static str, &'static str, fn(&T) -> u64);

const OF_GATEWAY: [Family<Status>; 9] = [
    ("healthy", "1 if `lanegate status` finds no problem.", |it| it.healthy.into()),
    ("standby", "1 while the other gateway of a pair is active.", |it| it.standby.into()),
    ("drained", "1 from `lanegate drain` until `lanegate resume`.", |it| it.drained.into()),
    ("nat_flows", "Translated flows.", |it| it.nat_flows),
    ("nat_ports_used", "Outside ports in use, in the set that has the fewest left.", |it| it.nat_ports_used),
    ("nat_ports_limit", "Outside ports in that set. 0 without NAT.", |it| it.nat_ports_limit),
    ("frames_in_use", "Packet buffers in use.", |it| it.frames_in_use),
    ("dropped_log_lines_total", "Lines that the log did not take.", |it| it.dropped_log_lines),
    ("lost_audit_records_total", "Records that the audit log did not take.", |it| it.lost_audit_records),
];

const OF_PORT: [Family<Port>; 6] = [
    ("port_up", "1 if the link is up.", |it| it.up.into()),
    ("port_received_packets_total", "Packets received.", |it| it.rx_packets),
    ("port_received_bytes_total", "Bytes received.", |it| it.rx_bytes),
    ("port_sent_packets_total", "Packets sent.", |it| it.tx_packets),
    ("port_sent_bytes_total", "Bytes sent.", |it| it.tx_bytes),
    ("port_missed_packets_total", "Packets that the NIC or the kernel had no room for.", |it| {
        it.missed_packets
    }),
];

const OF_PEER: [Family<Peer>; 4] = [
    ("peer_connected", "1 if the peer has a session and answers.", |it| it.connected.into()),
    ("peer_received_bytes_total", "Bytes received, as `wg` counts them.", |it| it.rx_bytes),
    ("peer_sent_bytes_total", "Bytes sent, as `wg` counts them.", |it| it.tx_bytes),
    ("peer_last_handshake_timestamp_seconds", "Unix time, or 0.", |it| {
        it.last_handshake_unix_seconds.unwrap_or(0)
    }),
];

pub fn page(status: &Status) -> String {
    let mut page = Page::default();
    let identity = labels(&[("name", &status.name), ("version", &status.program_version)]);
    page.family("info", "The link's name and the running version.", [(identity, 1)]);
    page.families(std::slice::from_ref(status), |_| String::new(), &OF_GATEWAY);
    page.families(&status.ports, |it| labels(&[("port", &it.name), ("driver", &it.driver)]), &OF_PORT);
    let threads = status.threads.iter().map(|it| (labels(&[("thread", &it.name)]), it.busy_seconds));
    page.family("thread_busy_seconds_total", "Time for which a packet thread has had work.", threads);
    let drops = status.drops.iter().map(|(reason, count)| (labels(&[("reason", reason)]), count));
    page.family("dropped_packets_total", "Packets dropped.", drops);
    // Two peers may have the same name, so the public key is a label too.
    let peer_labels = |it: &Peer| labels(&[("peer", it.label()), ("public_key", &it.public_key)]);
    page.families(&status.peers, peer_labels, &OF_PEER);
    let sites = status.peers.iter().filter(|it| it.access.state == PeerState::Enabled && it.access.is_site());
    let help = "1 for each enabled peer that has a network behind it.";
    page.family("peer_site", help, sites.map(|it| (peer_labels(it), 1)));
    let expiries =
        status.peers.iter().filter_map(|it| Some((peer_labels(it), it.access.expires?.as_second())));
    page.family("peer_expiry_timestamp_seconds", "Unix time, for each peer with `Expires`.", expiries);
    let peer_drops = status.peers.iter().flat_map(|peer| {
        peer.drops.iter().map(|(reason, count)| {
            (labels(&[("peer", peer.label()), ("public_key", &peer.public_key), ("reason", reason)]), count)
        })
    });
    page.family("peer_dropped_packets_total", "A peer's dropped packets. Zero is left out.", peer_drops);
    page.0
}
