//! Tunnels over TCP. One worker has all the connections, and the others hand it their packets. The connections run on
//! the kernel's sockets, or on our own TCP stack for a port that the kernel cannot see (DPDK).

use lanegate_packet::Time;
use lanegate_packet::tunnel::Datagram;
use lanegate_ports::tcp::UserTcp;
use lanegate_router::{Batch, DIAL_PORTS, Router};

use crate::handoff::{Handoff, Handoffs};
use crate::plan::TCP_OWNER;

pub struct TcpUnderlay {
    is_owner: bool,
    pub stack: Option<UserTcp>,
    /// Datagrams to send over TCP. After [`TcpUnderlay::encapsulate`], only those for the kernel's sockets are left.
    pub to_socket: Vec<Datagram>,
}

/// Runs the stack's timers, queues the datagrams that it has received, and routes the segments that it sends.
fn run_stack(stack: &mut UserTcp, router: &mut Router, batch: &mut Batch) {
    stack.advance(&mut batch.to_decrypt, &mut batch.context);
    router.route_tcp_segments(&mut stack.segments, batch);
}

impl TcpUnderlay {
    pub fn new(is_owner: bool, needs_stack: bool) -> Self {
        let stack = (is_owner && needs_stack).then(|| UserTcp::new(DIAL_PORTS));
        Self { is_owner, stack, to_socket: Vec::new() }
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.stack.as_ref()?.next_deadline()
    }

    /// Turns the segments in `batch.to_tcp_stack` into datagrams in `batch.to_decrypt`.
    #[inline]
    pub fn decapsulate(&mut self, router: &mut Router, batch: &mut Batch, handoffs: &mut Handoffs) {
        let (now, segments) = (batch.context.now, &mut batch.to_tcp_stack);
        match &mut self.stack {
            Some(stack) if !segments.is_empty() || stack.next_deadline().is_some_and(|due| due <= now) => {
                stack.receive(segments, &mut |path| router.source_and_mtu(path, now), &mut batch.context);
                run_stack(stack, router, batch);
            }
            None if !segments.is_empty() => {
                handoffs.add(TCP_OWNER, segments.drain(..).map(Handoff::TcpSegment))
            }
            _ => {}
        }
    }

    /// Takes the datagrams for peers on TCP out of `encrypted`, and turns those for our own stack into segments.
    #[inline]
    pub fn encapsulate(
        &mut self,
        encrypted: &mut Vec<Datagram>,
        has_sockets: bool,
        router: &mut Router,
        batch: &mut Batch,
        handoffs: &mut Handoffs,
    ) {
        // Checking with `any` first is faster than `extract_if`, and most batches have no datagram for TCP.
        if encrypted.iter().any(|datagram| datagram.path.via.is_tcp()) {
            self.to_socket.extend(encrypted.extract_if(.., |datagram| datagram.path.via.is_tcp()));
        }
        match &mut self.stack {
            _ if self.to_socket.is_empty() => {}
            _ if !self.is_owner => {
                handoffs.add(TCP_OWNER, self.to_socket.drain(..).map(Handoff::TcpDatagram))
            }
            Some(stack) => {
                let now = batch.context.now;
                let is_ours = |it: &mut Datagram| !has_sockets || router.bypasses_kernel(&it.path, now);
                let mut ours = self.to_socket.extract_if(.., is_ours).collect();
                stack.send(&mut ours, &mut |path| router.source_and_mtu(path, now), &mut batch.context);
                run_stack(stack, router, batch);
            }
            None => {}
        }
    }
}
