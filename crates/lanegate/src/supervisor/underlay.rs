//! The kernel's sockets for the outer UDP and TCP packets. The supervisor opens them, and the packet process uses them.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::{Context, Result};
use lanegate_dataplane::messages::Change;
use lanegate_ports::tcp::{self, SocketSupply};
use lanegate_ports::udp::Sockets;

use super::packet_process::PacketProcess;
use super::routing::Settings;

const FIRST_EPHEMERAL_PORT: u16 = 0xc000;

#[derive(Debug, thiserror::Error)]
pub enum SocketError {
    #[error("cannot listen on UDP port {0}: {1}; stop what uses it, or choose another ListenPort")]
    Udp(u16, io::Error),
    #[error("cannot listen on TCP port {0}: {1}; stop what uses it, or choose another ListenTCP")]
    Tcp(u16, io::Error),
    #[error("cannot mark packets with {0:#x}: {1}")]
    Mark(u32, io::Error),
}

#[derive(Default)]
pub struct Underlay {
    /// The UDP port. If it is 0, one is chosen when the link comes up.
    pub port: u16,
    pub mark: u32,
    /// How many sets of UDP sockets to open; 0 with only DPDK ports. With XDP ports, the sockets get only what the
    /// kernel has reassembled from fragments, or has received on other links.
    socket_sets: usize,
    /// The sets of UDP sockets. `None` while the link is down.
    udp: Option<Vec<Sockets>>,
    pub tcp_listeners: Vec<OwnedFd>,
    /// The listening port and the mark of the packet process's TCP underlay, if it has one.
    tcp_in_use: Option<(Option<u16>, u32)>,
}

/// Sockets that are bound and not yet in use. For a field that is `None`, the underlay keeps its present sockets.
pub struct NewSockets {
    port: u16,
    should_listen: bool,
    udp: Option<Vec<Sockets>>,
    pub tcp_listeners: Option<Vec<OwnedFd>>,
}

impl Underlay {
    pub fn new(socket_sets: usize) -> Self {
        Self { socket_sets, ..Self::default() }
    }

    /// Takes the sockets of the supervisor before us. The packet process does not have them yet.
    pub fn inherit(&mut self, port: u16, mark: u32, udp: Option<Vec<Sockets>>, tcp_listeners: Vec<OwnedFd>) {
        *self = Self { port, mark, udp, tcp_listeners, ..Self::new(self.socket_sets) };
    }

    pub fn udp_sets(&self) -> Option<&[Sockets]> {
        self.udp.as_deref()
    }

    pub fn uses_kernel(&self) -> bool {
        self.socket_sets > 0
    }

    pub fn is_listening(&self) -> bool {
        self.udp.is_some()
    }

    pub fn missed_datagrams(&self) -> u64 {
        self.udp.iter().flatten().map(Sockets::missed).sum()
    }

    pub fn udp_descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.udp.iter().flatten().flat_map(|sockets| &sockets.0).map(AsFd::as_fd).collect()
    }

    /// Binds new UDP sockets if they are needed. Without `port`, the UDP port stays the same.
    pub fn bind_udp(
        &self,
        port: Option<u16>,
        mark: u32,
        should_listen: bool,
    ) -> Result<NewSockets, SocketError> {
        let port = port.unwrap_or(self.port);
        let without_sockets = NewSockets { port, should_listen, udp: None, tcp_listeners: None };
        if !should_listen || (self.is_listening() && port == self.port) {
            return Ok(without_sockets);
        }
        let bind = || {
            let sockets =
                if self.uses_kernel() { Sockets::bind(port, mark, self.socket_sets)? } else { Vec::new() };
            let port = match (sockets.first(), port) {
                (Some(sockets), _) => sockets.port()?,
                (None, 0) => getrandom::u32().map_err(io::Error::other)? as u16 | FIRST_EPHEMERAL_PORT,
                (None, _) => port,
            };
            Ok(NewSockets { port, udp: Some(sockets), ..without_sockets })
        };
        bind().map_err(|cause| SocketError::Udp(port, cause))
    }

    pub fn bind_tcp(&self, port: Option<u16>) -> Result<Vec<OwnedFd>, SocketError> {
        let listen = |port| tcp::listen(port).map_err(|cause| SocketError::Tcp(port, cause));
        port.filter(|_| self.uses_kernel()).map_or(Ok(Vec::new()), listen)
    }

    /// If the UDP sockets change, returns the change that hands [`Self::udp_descriptors`] to the packet process.
    pub fn adopt(&mut self, new: NewSockets) -> Option<Change> {
        self.port = new.port;
        if let Some(listeners) = new.tcp_listeners {
            self.tcp_listeners = listeners;
        }
        (new.udp.is_some() || new.should_listen != self.is_listening()).then(|| {
            self.udp = new.udp;
            Change::UdpSockets(self.udp.as_ref().map_or(0, Vec::len))
        })
    }

    pub fn set_mark(&mut self, mark: u32) -> Result<(), SocketError> {
        let marked = self.udp.iter().flatten().try_for_each(|sockets| sockets.set_mark(mark));
        marked.map(|()| self.mark = mark).map_err(|cause| SocketError::Mark(mark, cause))
    }

    /// Opens, replaces or closes the packet process's TCP underlay, if it is not as it should be.
    pub fn sync_tcp(&mut self, settings: &Settings, packet_process: &mut PacketProcess) -> Result<()> {
        let is_wanted = self.is_listening() && settings.uses_tcp && self.uses_kernel();
        let wanted = is_wanted.then_some((settings.listen_tcp, self.mark));
        if self.tcp_in_use == wanted {
            return Ok(());
        }
        if !is_wanted {
            self.tcp_in_use = None;
            return packet_process.apply(vec![Change::TcpSockets], &[]);
        }
        self.tcp_listeners.iter().try_for_each(|listener| tcp::set_mark(listener, self.mark))?;
        let supply = SocketSupply::supply(self.mark).context("cannot open TCP sockets")?;
        self.tcp_in_use = wanted;
        let descriptors: Vec<_> = self.tcp_listeners.iter().chain(&supply.0).map(AsFd::as_fd).collect();
        packet_process.apply(vec![Change::TcpSockets], &descriptors)
    }

    pub fn close(&mut self) {
        self.udp = None;
        self.tcp_listeners.clear();
    }
}
