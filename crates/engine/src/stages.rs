//! The way of a batch from the router through the tunnel protocol and back. No I/O happens here.

use lanegate_packet::tunnel::{Context, DataPlane, Datagram, Inner, Output};
use lanegate_packet::{Allocator, DropReason};
use lanegate_router::Router;

use crate::loops::LoopGuard;

pub struct Stages<P: DataPlane> {
    pub router: Router,
    pub protocol: P,
    pub context: Context,
    /// Ready for the carrier.
    pub sealed: Vec<Datagram>,
    cipher: P::Cipher,
    inbound: P::Inbound,
    outbound: P::Outbound,
    opened: Vec<Inner>,
    loops: LoopGuard,
}

impl<P: DataPlane> Stages<P> {
    pub fn new(router: Router, protocol: P, allocator: Allocator) -> Self {
        let (cipher, inbound, outbound) = Default::default();
        let context = Context::new(allocator);
        Self {
            router,
            protocol,
            context,
            sealed: Vec::new(),
            cipher,
            inbound,
            outbound,
            opened: Vec::new(),
            loops: LoopGuard::default(),
        }
    }

    /// Opens and routes what the carrier brought, then seals all that is bound for a tunnel.
    pub fn run(&mut self) {
        let Self { router, protocol, context, cipher, inbound, outbound, .. } = self;
        if !router.received.is_empty() {
            protocol.admit(&mut router.received, inbound, context);
            P::open(cipher, inbound);
            protocol.accept(inbound, &mut self.opened, context);
            router.take_from_tunnels(&mut self.opened, context);
        }
        for (packet, destination) in router.nested.drain(..) {
            if self.loops.closes_a_loop(&destination, packet.tunnel, context.now, |it| protocol.endpoint(it))
            {
                context.bin.discard(packet.frame, DropReason::RoutingLoop);
            } else {
                router.to_tunnels.push(packet);
            }
        }
        if !router.to_tunnels.is_empty() || protocol.has_backlog() {
            let mtu = router.tunnel_mtu();
            protocol.number(&mut router.to_tunnels, mtu, outbound, context);
            P::seal(cipher, outbound);
            P::dispatch(outbound, &mut self.sealed);
        }
    }

    pub fn follow(&mut self, output: Output<P::Command>) {
        match output {
            Output::Command(command) => self.protocol.apply(command),
            Output::Send { message, path, class } => match self.context.allocator.copy(&message) {
                Some(frame) => self.sealed.push(Datagram { frame, path, class }),
                None => self.context.bin.drops.add(DropReason::NoBuffer, 1),
            },
        }
    }
}
