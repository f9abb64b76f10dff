//! Where a lane's results go: its own queues and sockets, or the lane that has what it lacks.

use lanegate_packet::tap::Disposition;
use lanegate_packet::tunnel::{Context, DataPlane, Datagram};
use lanegate_packet::{DropReason, Frame, Time, Via};
use lanegate_ports::tcp::UserTcp;
use lanegate_ports::{Transmit, Underlay};
use lanegate_router::Router;

use crate::counters::{PacketCount, Traffic};
use crate::team::{Desk, MAX_NEWS, MAX_PARCELS, Parcel};

pub const UDP: usize = 0;
pub const TCP: usize = 1;

pub enum Outlet {
    Own(Box<dyn Transmit>),
    Worker(usize),
    Absent,
}

pub struct Outlets {
    /// One for each device, and then the host's.
    devices: Vec<Outlet>,
    /// The kernel's sockets.
    pub underlays: [Option<Box<dyn Underlay>>; 2],
    /// TCP on the ports that the kernel does not know.
    pub streams: Option<UserTcp>,
    is_first_lane: bool,
    has_ports: bool,
    pub over_tcp: Vec<Datagram>,
    /// What other lanes have asked us to send, by device.
    pub borrowed: Vec<Vec<Frame>>,
    /// By lane.
    parcels: Vec<Vec<Parcel>>,
    has_parcels: bool,
    /// Of each device and each carrier. The lane adds what it receives.
    pub device_traffic: Vec<Traffic>,
    pub carrier_traffic: [Traffic; 2],
}

impl Outlets {
    pub fn new(devices: Vec<Outlet>, streams: Option<UserTcp>, worker: usize, workers: usize) -> Self {
        Self {
            has_ports: devices.len() > 1,
            borrowed: devices.iter().map(|_| Vec::new()).collect(),
            device_traffic: vec![Traffic::default(); devices.len()],
            carrier_traffic: Default::default(),
            devices,
            underlays: [None, None],
            streams,
            is_first_lane: worker == 0,
            over_tcp: Vec::new(),
            parcels: (0..workers).map(|_| Vec::new()).collect(),
            has_parcels: false,
        }
    }

    fn own(&mut self) -> impl Iterator<Item = &mut Box<dyn Transmit>> {
        self.devices
            .iter_mut()
            .filter_map(|it| if let Outlet::Own(sender) = it { Some(sender) } else { None })
    }

    pub fn attach(&mut self) {
        self.own().for_each(|sender| sender.attach());
    }

    /// Returns whether a device has still not taken all.
    pub fn resume(&mut self) -> bool {
        self.own().fold(false, |is_behind, sender| sender.resume() | is_behind)
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.streams.as_ref()?.next_deadline()
    }

    fn pass(&mut self, worker: usize, parcels: impl Iterator<Item = Parcel>) {
        self.parcels[worker].extend(parcels);
        self.has_parcels = true;
    }

    /// Turns the router's TCP segments into datagrams, and serves the connections' timers.
    #[inline]
    pub fn take_segments(&mut self, router: &mut Router, context: &mut Context) {
        let (now, has_segments) = (context.now, !router.to_streams.is_empty());
        match &mut self.streams {
            Some(streams) if has_segments || streams.next_deadline().is_some_and(|due| due <= now) => {
                let mut segments = std::mem::take(&mut router.to_streams);
                streams.receive(&mut segments, &mut |path| router.source_and_mtu(path, now), context);
                router.to_streams = segments;
                streams.advance(&mut router.received, context);
                router.send_segments(&mut streams.segments, context);
            }
            None if has_segments => self.pass(0, router.to_streams.drain(..).map(Parcel::Segment)),
            _ => {}
        }
    }

    /// Sends all that is ready.
    #[inline]
    pub fn send(&mut self, sealed: &mut Vec<Datagram>, router: &mut Router, context: &mut Context) {
        if let Some(tap) = &context.sink.tap {
            tap.see_datagrams(sealed, Disposition::ToPeer);
        }
        if sealed.iter().any(|datagram| datagram.path.via != Via::Udp) {
            self.over_tcp.extend(sealed.extract_if(.., |datagram| datagram.path.via != Via::Udp));
        }
        if !self.over_tcp.is_empty() {
            self.send_over_tcp(router, context);
        }
        if self.has_ports {
            router.send_datagrams(sealed, context);
        }
        let for_kernel = if self.has_ports { &mut router.unrouted } else { sealed };
        self.through_kernel(UDP, for_kernel, context);
        router.to_devices().for_each(|(device, frames)| self.send_frames(device, frames, context));
        self.send_frames(self.devices.len() - 1, &mut router.to_host, context);
        for (worker, errand) in router.errands.drain(..) {
            self.pass(worker, std::iter::once(Parcel::Handoff(errand)));
        }
    }

    pub fn send_borrowed(&mut self, context: &mut Context) {
        let mut borrowed = std::mem::take(&mut self.borrowed);
        (0..).zip(&mut borrowed).for_each(|(device, frames)| self.send_frames(device, frames, context));
        self.borrowed = borrowed;
    }

    #[inline]
    fn send_frames(&mut self, device: usize, frames: &mut Vec<Frame>, context: &mut Context) {
        match &mut self.devices[device] {
            _ if frames.is_empty() => {}
            Outlet::Own(sender) => {
                let offered = PacketCount::of(frames.iter().map(|frame| frame.len()));
                self.device_traffic[device]
                    .sent
                    .add_sent(offered, context, |context| sender.send(frames, context));
            }
            &mut Outlet::Worker(worker) => {
                self.pass(worker, frames.drain(..).map(|it| Parcel::Send(device, it)))
            }
            Outlet::Absent => frames.drain(..).for_each(|it| context.sink.discard(it, DropReason::NoRoute)),
        }
    }

    #[inline]
    fn through_kernel(&mut self, which: usize, datagrams: &mut Vec<Datagram>, context: &mut Context) {
        match &mut self.underlays[which] {
            _ if datagrams.is_empty() => {}
            Some(sockets) => {
                let offered = PacketCount::of(datagrams.iter().map(|datagram| datagram.frame.len()));
                self.carrier_traffic[which]
                    .sent
                    .add_sent(offered, context, |context| sockets.send(datagrams, context));
            }
            None => datagrams.drain(..).for_each(|it| context.sink.discard_datagram(it, DropReason::NoRoute)),
        }
    }

    #[cold]
    fn send_over_tcp(&mut self, router: &mut Router, context: &mut Context) {
        let (now, mut datagrams) = (context.now, std::mem::take(&mut self.over_tcp));
        if !self.is_first_lane {
            self.pass(0, datagrams.drain(..).map(Parcel::OverTcp));
        } else if let Some(streams) = &mut self.streams {
            let has_kernel = self.underlays[TCP].is_some();
            let mut own =
                datagrams.extract_if(.., |it| !has_kernel || router.is_own_path(&it.path, now)).collect();
            streams.send(&mut own, &mut |path| router.source_and_mtu(path, now), context);
            streams.advance(&mut router.received, context);
            router.send_segments(&mut streams.segments, context);
        }
        self.through_kernel(TCP, &mut datagrams, context);
        self.over_tcp = datagrams;
    }

    #[inline]
    pub fn post_parcels<P: DataPlane>(&mut self, desks: &[Desk<P>], router: &Router, context: &mut Context) {
        if !std::mem::take(&mut self.has_parcels) {
            return;
        }
        for (parcels, desk) in self.parcels.iter_mut().zip(desks).filter(|(it, _)| !it.is_empty()) {
            let is_news = |parcel: &Parcel| matches!(parcel, Parcel::Handoff(errand) if !errand.is_packet());
            desk.parcels.post(parcels, |parcel| if is_news(parcel) { 0 } else { MAX_PARCELS });
            if !parcels.is_empty() {
                let is_control = |parcel: &mut Parcel| match parcel {
                    Parcel::Send(_, frame) => router.may_be_control(frame, P::is_control),
                    Parcel::OverTcp(datagram) => P::is_control(&datagram.frame),
                    parcel => is_news(parcel),
                };
                let mut news = parcels.extract_if(.., is_control).collect();
                desk.news.post(&mut news, |_| MAX_NEWS);
                parcels.append(&mut news);
            }
            desk.bell.ring();
            let refused = parcels.drain(..).filter_map(Parcel::into_frame);
            refused.for_each(|frame| context.sink.discard(frame, DropReason::Overload));
        }
    }
}
