//! The packet process's part in an upgrade: the old one pauses and exports its state, and the new one imports that
//! while it is still paused.

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use anyhow::{Result, anyhow, ensure};
use lanegate_engine::clock;
use lanegate_handover::{Mismatch, Moment, PacketState};
use lanegate_packet::lock;

use crate::channel::{Bytes, MAX_MESSAGE_BYTES};
use crate::server::Server;

impl Server {
    /// Returns the state and the TCP connections. The engine stays paused, unless this fails.
    pub(crate) fn export(&mut self) -> Result<(Bytes, Vec<Arc<OwnedFd>>)> {
        let paused_at = clock::time().into();
        self.engine.pause().map_err(|_| anyhow!("it cannot finish the packets that it has read"))?;
        self.export_while_paused(paused_at).inspect_err(|_| self.engine.resume())
    }

    fn export_while_paused(&mut self, paused_at: Moment) -> Result<(Bytes, Vec<Arc<OwnedFd>>)> {
        let (wireguard, esp) = self.engine.call(|it, _, _| (it.wireguard.export(), it.esp.export()));
        let mut state = PacketState {
            paused_at,
            wireguard,
            esp,
            totals: self.export_totals(),
            devices: self.devices.export(),
            ..PacketState::default()
        };
        let of_workers = self.engine.on_workers(|worker| {
            let connections = worker.tcp_underlay.map(|underlay| underlay.export()).unwrap_or_default();
            (worker.router.export(), connections)
        });
        let mut sockets = Vec::new();
        for (routing, connections) in of_workers {
            state.routing.append(routing);
            for (connection, socket) in connections {
                state.tcp_connections.push(connection);
                sockets.push(socket);
            }
        }
        let bytes = state.encode()?;
        ensure!(bytes.len() <= MAX_MESSAGE_BYTES, "its state is larger than {} MiB", MAX_MESSAGE_BYTES >> 20);
        Ok((bytes, sockets))
    }

    /// Returns when the exporter has paused. The engine stays paused.
    pub(crate) fn import(&mut self, bytes: &[u8], sockets: Vec<OwnedFd>, is_up: bool) -> Result<Moment> {
        let PacketState { paused_at, wireguard, routing, tcp_connections, devices, totals, esp } =
            PacketState::decode(bytes)?;
        ensure!(tcp_connections.len() == sockets.len(), Mismatch("its TCP connections lack their sockets"));
        let last_tunnel =
            wireguard.peers.last().map(|it| it.tunnel).max(esp.tunnels.last().map(|it| it.tunnel));
        let tunnels = last_tunnel.map_or(0, |tunnel| tunnel.saturating_add(1));
        self.engine.call(move |it, now, _| {
            it.wireguard.import(&wireguard, is_up, now.time).and_then(|()| it.esp.import(&esp, is_up, now))
        })?;
        self.devices.import(&devices)?;
        self.import_totals(totals, tunnels);

        let connections = Mutex::new(tcp_connections.into_iter().zip(sockets).collect());
        self.engine.on_workers(move |worker| {
            worker.router.import(&routing, tunnels, worker.batch);
            worker.tcp_underlay.map(|underlay| underlay.import(std::mem::take(&mut *lock(&connections))))
        });
        Ok(paused_at)
    }
}
