//! The way of a batch from the router through the tunnel protocol and back. No I/O happens here.

use lanegate_packet::tap::Disposition;
use lanegate_packet::tunnel::{Context, ControlOutput, DataPlane, Datagram, Inner};
use lanegate_packet::{Allocator, DropReason};
use lanegate_router::Router;

use crate::loops::LoopGuard;

/// What needs the cipher and nothing else, so that any thread can do it.
pub struct Job<P: DataPlane> {
    inbound: P::Inbound,
    outbound: P::Outbound,
}

impl<P: DataPlane> Default for Job<P> {
    fn default() -> Self {
        Self { inbound: Default::default(), outbound: Default::default() }
    }
}

impl<P: DataPlane> Job<P> {
    pub fn run(&mut self, cipher: &mut P::Cipher) {
        P::decrypt(cipher, &mut self.inbound);
        P::encrypt(cipher, &mut self.outbound);
    }
}

/// A batch passes `begin`, its job's `run`, and `finish`, which may leave packets that begin again.
pub struct Stages<P: DataPlane> {
    pub router: Router,
    pub protocol: P,
    pub context: Context,
    /// Ready for the carrier.
    pub sealed: Vec<Datagram>,
    pub job: Job<P>,
    opened: Vec<Inner>,
    loops: LoopGuard,
}

impl<P: DataPlane> Stages<P> {
    pub fn new(router: Router, protocol: P, allocator: Allocator) -> Self {
        let (sealed, job, opened, loops) = Default::default();
        Self { router, protocol, context: Context::new(allocator), sealed, job, opened, loops }
    }

    /// How many packets wait for `begin`.
    #[inline]
    pub fn waiting(&self) -> usize {
        self.router.received.len() + self.router.to_tunnels.len() + self.router.nested.len()
    }

    /// Makes the job from what the carrier brought, and from all that is bound for a tunnel.
    pub fn begin(&mut self) {
        let Self { router, protocol, context, job, .. } = self;
        if let Some(tap) = &context.sink.tap {
            tap.see_datagrams(&router.received, Disposition::FromPeer);
            tap.see_inner(&router.to_tunnels, Disposition::ToPeer);
            router
                .nested
                .iter()
                .for_each(|(packet, _)| tap.see_inner(std::slice::from_ref(packet), Disposition::ToPeer));
        }
        protocol.look_up_keys(&mut router.received, &mut job.inbound, context);
        for (packet, destination) in router.nested.drain(..) {
            if self.loops.closes_a_loop(&destination, packet.tunnel, context.now, |it| protocol.endpoint(it))
            {
                context.sink.discard_inner(packet, DropReason::RoutingLoop);
            } else {
                router.to_tunnels.push(packet);
            }
        }
        if !router.to_tunnels.is_empty() || protocol.has_backlog() {
            let mtu = router.tunnel_mtu();
            protocol.assign_nonces(&mut router.to_tunnels, mtu, &mut job.outbound, context);
        }
    }

    /// Empties the job, and routes what it has opened.
    pub fn finish(&mut self) {
        let Self { router, protocol, context, job, .. } = self;
        P::emit(&mut job.outbound, &mut self.sealed);
        protocol.check_replay(&mut job.inbound, &mut self.opened, context);
        if !self.opened.is_empty() {
            if let Some(tap) = &context.sink.tap {
                tap.see_inner(&self.opened, Disposition::FromPeer);
            }
            router.take_from_tunnels(&mut self.opened, context);
        }
    }

    /// In place of `begin`, when no job can be made. Only the control plane's messages get through. Nothing
    /// may wait here, because its tunnel could go to another peer meanwhile.
    pub fn refuse(&mut self) {
        let Self { router, protocol, context, job, .. } = self;
        let data = router.received.extract_if(.., |it| !P::is_control(&it.frame));
        data.for_each(|it| context.sink.discard_datagram(it, DropReason::Overload));
        let inner = router.to_tunnels.drain(..).chain(router.nested.drain(..).map(|(packet, _)| packet));
        inner.for_each(|it| context.sink.discard_inner(it, DropReason::Overload));
        if let Some(tap) = &context.sink.tap {
            tap.see_datagrams(&router.received, Disposition::FromPeer);
        }
        protocol.look_up_keys(&mut router.received, &mut job.inbound, context);
    }

    pub fn follow(&mut self, output: ControlOutput<P::Command>) {
        match output {
            ControlOutput::Command(command) => self.protocol.apply(command),
            ControlOutput::Send { message, path, class, .. } => match self.context.allocator.copy(&message) {
                Some(frame) => self.sealed.push(Datagram { frame, path, class }),
                None => self.context.sink.drops.add(DropReason::NoBuffer, 1),
            },
        }
    }
}
