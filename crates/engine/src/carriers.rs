//! Which way each sealed datagram takes: UDP or TCP, through the kernel or through the router's ports.

use lanegate_packet::tunnel::{Context, Datagram};
use lanegate_packet::{DropReason, Via};
use lanegate_ports::Carrier;
use lanegate_ports::tcp::OwnStreams;
use lanegate_router::{DIAL_PORTS, Router};

pub struct Carriers {
    /// The kernel's sockets: UDP, then TCP.
    pub kernel: [Option<Box<dyn Carrier>>; 2],
    /// TCP on the router's ports, if it has any.
    pub streams: Option<OwnStreams>,
    over_tcp: Vec<Datagram>,
}

impl Carriers {
    pub fn new(has_ports: bool) -> Self {
        Self {
            kernel: [None, None],
            streams: has_ports.then(|| OwnStreams::new(DIAL_PORTS)),
            over_tcp: Vec::new(),
        }
    }

    /// Turns the router's TCP segments into datagrams, and serves the connections' timers.
    #[inline]
    pub fn take_segments(&mut self, router: &mut Router, context: &mut Context) {
        let Some(streams) = &mut self.streams else { return };
        let now = context.now;
        if !router.to_streams.is_empty() || streams.next_deadline().is_some_and(|deadline| deadline <= now) {
            let mut segments = std::mem::take(&mut router.to_streams);
            streams.receive(&mut segments, &mut |path| router.source_and_mtu(path, now), context);
            router.to_streams = segments;
            streams.advance(&mut router.received, context);
            router.send_segments(&mut streams.segments, context);
        }
    }

    #[inline]
    pub fn send(&mut self, sealed: &mut Vec<Datagram>, router: &mut Router, context: &mut Context) {
        if sealed.iter().any(|datagram| datagram.path.via != Via::Udp) {
            self.over_tcp.extend(sealed.extract_if(.., |datagram| datagram.path.via != Via::Udp));
            self.send_over_tcp(router, context);
        }
        match &mut self.kernel[0] {
            Some(sockets) => sockets.send(sealed, context),
            None => router.send_datagrams(sealed, context),
        }
    }

    fn send_over_tcp(&mut self, router: &mut Router, context: &mut Context) {
        let now = context.now;
        match (&mut self.kernel[1], &mut self.streams) {
            (Some(sockets), _) => sockets.send(&mut self.over_tcp, context),
            (None, Some(streams)) => {
                streams.send(&mut self.over_tcp, &mut |path| router.source_and_mtu(path, now), context);
                streams.advance(&mut router.received, context);
                router.send_segments(&mut streams.segments, context);
            }
            (None, None) => {
                self.over_tcp.drain(..).for_each(|it| context.bin.discard(it.frame, DropReason::NoRoute))
            }
        }
    }
}
