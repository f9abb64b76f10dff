//! The status as tables for a terminal.

use std::io::{self, Write};

use super::{Peer, Port, Status};
use crate::config::PeerState;

/// Formats a value with an SI prefix.
fn scaled(value: f64, unit: &str) -> String {
    match ["", "k", "M", "G", "T", "P"].iter().zip(0..6).rfind(|(_, step)| value >= 1000f64.powi(*step)) {
        Some((prefix, step @ 1..)) => format!("{:.1} {prefix}{unit}", value / 1000f64.powi(step)),
        _ => format!("{value:.0} {unit}"),
    }
}

fn span(seconds: u64) -> String {
    match seconds {
        0..120 => format!("{seconds} s"),
        120..7200 => format!("{} min", seconds / 60),
        7200..172_800 => format!("{} h", seconds / 3600),
        _ => format!("{} days", seconds / 86_400),
    }
}

/// A table without rows is left out.
fn table<const N: usize>(
    out: &mut impl Write,
    headings: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> io::Result<()> {
    let mut rows = rows.peekable();
    if rows.peek().is_none() {
        return Ok(());
    }
    writeln!(out).and_then(|()| crate::table::write(out, headings, rows))
}

fn port_row(port: &Port) -> [String; 8] {
    let rate = |bits: f64, packets: f64| format!("{}, {}", scaled(bits, "bit/s"), scaled(packets, "pps"));
    [
        port.name.clone(),
        port.driver.clone(),
        if port.up { "up" } else { "down" }.into(),
        rate(port.rx_bits_per_second, port.rx_packets_per_second),
        rate(port.tx_bits_per_second, port.tx_packets_per_second),
        port.rx_packets.to_string(),
        port.tx_packets.to_string(),
        port.missed_packets.to_string(),
    ]
}

fn peer_row(peer: &Peer, ago: impl Fn(u64) -> String) -> [String; 6] {
    let traffic = |bits: f64, bytes: u64| format!("{}, {}", scaled(bits, "bit/s"), scaled(bytes as f64, "B"));
    [
        peer.label().into(),
        peer.endpoint.as_deref().unwrap_or("none").into(),
        peer.last_handshake_unix_seconds.map_or("never".into(), ago),
        traffic(peer.rx_bits_per_second, peer.rx_bytes),
        traffic(peer.tx_bits_per_second, peer.tx_bytes),
        match &peer.diagnosis {
            _ if peer.access.state != PeerState::Enabled => peer.access.state.name().into(),
            Some(why) => format!("not connected: {why}"),
            None if peer.findings.is_empty() && !peer.fails_probe() => "connected".into(),
            None => "connected, but see below".into(),
        },
    ]
}

fn drop_rows(peer: &Peer) -> impl Iterator<Item = [String; 3]> {
    peer.drops.iter().map(|(reason, count)| [peer.label().into(), reason.clone(), count.to_string()])
}

fn sa_rows(peer: &Peer) -> impl Iterator<Item = [String; 5]> {
    peer.sas.iter().map(|sa| {
        let suite =
            [sa.suite.as_str(), if sa.esn { ", ESN" } else { "" }, if sa.in_udp { ", in UDP" } else { "" }];
        let name = format!("{} {}", sa.spi, sa.direction);
        [peer.label().into(), name, suite.concat(), sa.packets.to_string(), sa.selectors.join("; ")]
    })
}

fn finding_rows(peer: &Peer) -> impl Iterator<Item = [String; 2]> {
    let probes = peer.probes.iter().map(|probe| format!("IPv{} probe: {}", probe.ip_version, probe.message));
    peer.findings.iter().cloned().chain(probes).map(|finding| [peer.label().into(), finding])
}

/// `now` is in seconds since the Unix epoch.
pub fn write(status: &Status, now: u64, out: &mut impl Write) -> io::Result<()> {
    let state = if status.standby {
        ", standby"
    } else if status.drained {
        ", drained"
    } else {
        ""
    };
    match status.healthy {
        true => writeln!(out, "{}: healthy{state}", status.name)?,
        false => writeln!(out, "{}: unhealthy{state}: {}", status.name, status.problems.join("\n  also: "))?,
    }
    status.warnings.iter().try_for_each(|warning| writeln!(out, "warning: {warning}"))?;
    if status.threads.is_empty() {
        return Ok(());
    }
    let (key, uptime) = (status.public_key.as_deref().unwrap_or("none"), span(status.uptime_seconds as u64));
    let Status { program_version, listen_port, .. } = status;
    writeln!(out, "Lanegate {program_version}, up for {uptime}, port {listen_port}, public key {key}")?;
    if status.nat_flows > 0 {
        writeln!(out, "NAT flows: {}", status.nat_flows)?;
    }
    let ago = |time: u64| format!("{} ago", span(now.saturating_sub(time)));
    let ports = status.ports.iter().map(port_row);
    table(out, ["port", "driver", "link", "in", "out", "packets in", "packets out", "missed"], ports)?;
    let threads = status.threads.iter().map(|it| [it.name.clone(), format!("{:.0}%", 100.0 * it.load)]);
    table(out, ["thread", "load"], threads)?;
    let drops = status.drops.iter().filter(|(_, count)| **count > 0);
    table(out, ["dropped", "packets"], drops.map(|(reason, count)| [reason.clone(), count.to_string()]))?;
    let peers = status.peers.iter().map(|peer| peer_row(peer, ago));
    table(out, ["peer", "endpoint", "handshake", "in", "out", "state"], peers)?;
    table(out, ["peer", "SA", "suite", "packets", "selectors"], status.peers.iter().flat_map(sa_rows))?;
    table(out, ["peer", "dropped", "packets"], status.peers.iter().flat_map(drop_rows))?;
    table(out, ["peer", "finding"], status.peers.iter().flat_map(finding_rows))?;
    let strangers = status.strangers.iter().map(|it| [ago(it.seen_unix_seconds), it.message.clone()]);
    table(out, ["strangers", ""], strangers)
}
