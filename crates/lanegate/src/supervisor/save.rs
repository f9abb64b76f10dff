//! `SaveConfig`: the running state replaces the file.

use std::collections::HashMap;

use anyhow::Result;
use lanegate_packet::{Address, Path, Via};
use zeroize::Zeroizing;

use super::managed::Managed;
use crate::commands::peer::ENDPOINT_NOTE;
use crate::config::render::{Secrets, Writer};
use crate::config::{Config, Endpoint, Interface, Peer, Source, edit};

fn as_endpoint(path: Path) -> Option<Endpoint> {
    // No one listens at the far end of a connection that we accepted.
    let endpoint = path.socket_address().to_string().parse().ok().filter(|_| path.via != Via::AcceptedTcp)?;
    Some(Endpoint { over_tcp: path.via == Via::DialedTcp, ..endpoint })
}

impl Managed {
    /// Names, Lanegate's own keys and notes, and search domains are kept. Comments are lost, as with wg-quick.
    pub(super) fn save(&mut self) -> Result<()> {
        let old = &self.config.interface;
        if !old.save_config {
            return Ok(());
        }
        let (snapshot, link) = (self.supervisor.gateway.lock().snapshot()?, self.supervisor.link.index()?);
        // The kernel gives a link an IPv6 link-local address by itself.
        let is_ours = |address: &ipnet::IpNet| {
            !Address::from(address.addr()).is_link_local()
                || address.addr().is_ipv4()
                || old.addresses.contains(address)
        };
        let on_link = self.setup.netlink.addresses()?.into_iter().filter(|(index, _)| *index == link);
        let mtu = self.supervisor.link.state()?.and_then(|state| u16::try_from(state.mtu).ok());
        let interface = Interface {
            private_key: snapshot.private_key,
            listen_port: snapshot.listen_port,
            fwmark: if self.automatic_mark == Some(snapshot.fwmark) { 0 } else { snapshot.fwmark },
            addresses: on_link.map(|(_, address)| address).filter(is_ours).collect(),
            mtu: old.mtu.and(mtu),
            ..old.clone()
        };
        let known: HashMap<_, _> = self.config.peers.iter().map(|peer| (peer.public_key, peer)).collect();
        let peers = snapshot.peers.into_iter().map(|(running, allowed_ips, status)| {
            let old = known
                .get(&running.public_key)
                .map_or_else(|| Peer::new(running.public_key), |&peer| peer.clone());
            let is_name = old
                .endpoint
                .as_ref()
                .is_some_and(|endpoint| endpoint.literal().is_none_or(|(_, link)| link.is_some()));
            let endpoint = if is_name { old.endpoint.clone() } else { status.endpoint.and_then(as_endpoint) };
            let (preshared_key, persistent_keepalive) = (running.preshared_key, running.persistent_keepalive);
            Peer { preshared_key, allowed_ips, endpoint, persistent_keepalive, ..old }
        });

        let mut text = Zeroizing::new(Vec::new());
        let config = Config { interface, ports: self.config.ports.clone(), peers: peers.collect() };
        Writer { out: &mut *text, secrets: Secrets::Shown }.config(&config)?;
        let _lock = edit::lock_folder(&self.file)?;
        if let Ok(old) = Source::read(&self.file) {
            text = Source::new(&self.file, text)?.with_notes_of(&old, ENDPOINT_NOTE);
        }
        edit::write_atomically(&self.file, &text)
    }
}
