//! Serves one capture on a connection of the control socket.

use std::collections::HashMap;
use std::io::BufWriter;
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, bail, ensure};
use lanegate_packet::tap::Layer;
use lanegate_wireguard::PublicKey;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::pcapng::Writer;
use super::recorder::{Filter, PeerFilter};
use crate::gateway::{Gateway, SharedGateway};

const FETCH_GAP: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };

#[derive(Debug, Default, PartialEq)]
pub struct Options {
    /// A name or a public key.
    pub peer: Option<String>,
    pub only_drops: bool,
    pub count: Option<u64>,
}

/// The capture runs for as long as this lives.
pub struct Capture<'a> {
    gateway: &'a SharedGateway,
    peer: Option<PublicKey>,
    only_drops: bool,
    remaining: u64,
}

impl<'a> Capture<'a> {
    pub fn start(shared: &'a SharedGateway, options: Options) -> Result<Self> {
        let mut gateway = shared.lock();
        let peer = match options.peer.map(|peer| gateway.find_peers(&peer)).transpose()?.as_deref() {
            None => None,
            Some([key]) => Some(*key),
            Some(_) => bail!("several peers have this name; give the public key of one"),
        };
        ensure!(
            !std::mem::replace(&mut gateway.is_capturing, true),
            "another capture is running; stop it first"
        );
        drop(gateway);
        let remaining = options.count.unwrap_or(u64::MAX);
        let capture = Self { gateway: shared, peer, only_drops: options.only_drops, remaining };
        let mut gateway = shared.lock();
        let started = capture.filter(&gateway).and_then(|filter| gateway.packets.capture(Some(filter)));
        drop(gateway);
        started.map(|_| capture)
    }

    fn filter(&self, gateway: &Gateway) -> Result<Filter> {
        let of_peer = |key: &PublicKey| {
            let tunnel = gateway.model.peer(key).context("the peer has been removed")?.tunnel;
            anyhow::Ok(PeerFilter { tunnel, prefixes: gateway.model.prefixes_of(tunnel).collect() })
        };
        Ok(Filter { only_drops: self.only_drops, peer: self.peer.as_ref().map(of_peer).transpose()? })
    }

    /// Until it has enough packets, or the client closes its side.
    pub fn stream(mut self, client: &UnixStream) -> Result<()> {
        let (mut writer, mut missed, mut is_last) = (Writer::new(BufWriter::new(client))?, 0, false);
        writer.flush()?;
        while !is_last && self.remaining > 0 {
            is_last = poll(&mut [PollFd::new(client, PollFlags::IN)], Some(&FETCH_GAP))
                .is_ok_and(|ready| ready > 0);
            let (mut gateway, mut labels) = (self.gateway.lock(), HashMap::new());
            let filter = self.filter(&gateway)?;
            let (catch, listen_port) = (gateway.packets.capture(Some(filter))?, gateway.listen_port);
            let tunnel_of = |layer: Layer| if let Layer::Inner(tunnel) = layer { Some(tunnel) } else { None };
            for tunnel in catch.records.iter().filter_map(|record| tunnel_of(record.layer)) {
                labels
                    .entry(tunnel)
                    .or_insert_with(|| Some(gateway.label(&gateway.model.peer_at(tunnel)?.public_key)));
            }
            drop(gateway);
            for record in catch.records.into_iter().take(self.remaining.try_into().unwrap_or(usize::MAX)) {
                let label = tunnel_of(record.layer).and_then(|tunnel| labels.get(&tunnel)?.as_deref());
                writer.write(record, label, listen_port, std::mem::take(&mut missed))?;
                self.remaining -= 1;
            }
            missed += catch.missed;
            writer.flush()?;
        }
        Ok(())
    }
}

impl Drop for Capture<'_> {
    fn drop(&mut self) {
        let mut gateway = self.gateway.lock();
        // It fails only if the packet process is gone.
        let _ = gateway.packets.capture(None);
        gateway.is_capturing = false;
    }
}
