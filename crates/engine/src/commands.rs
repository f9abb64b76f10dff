//! What the control thread tells the workers, which take their commands between batches.

use std::sync::Arc;
use std::sync::mpsc::Sender;

use lanegate_packet::TunnelDrops;
use lanegate_packet::tap::Tap;
use lanegate_packet::tunnel::{ControlOutput, DataPlane, TunnelId};
use lanegate_ports::Underlay;
use lanegate_router::{Batch, MirrorVersion, Router, RouterChange};

use crate::counters::Counters;
use crate::worker::{Mode, Progress};

/// The state of one worker that a [`EngineCommand::Visit`] may read and change.
pub struct WorkerParts<'a> {
    pub router: &'a mut Router,
    pub batch: &'a mut Batch,
    /// The kernel's TCP sockets, which only one worker has.
    pub tcp_underlay: Option<&'a mut Box<dyn Underlay>>,
    pub progress: Progress,
}

pub enum EngineCommand<P: DataPlane> {
    Protocol(ControlOutput<P::Command>),
    Router(RouterChange),
    Mirror(MirrorVersion),
    /// Ethernet frames to treat as received, each with its device. The worker acknowledges them by dropping the
    /// `Sender`.
    Frames(Vec<(usize, Vec<u8>)>, Sender<()>),
    /// Replaces the kernel's UDP sockets, with one entry for each worker. An empty list closes them.
    UdpUnderlays(Vec<Box<dyn Underlay>>),
    /// Replaces or closes the kernel's TCP sockets.
    TcpUnderlay(Option<Box<dyn Underlay>>),
    /// Starts or stops a capture.
    Tap(Option<Arc<dyn Tap>>),
    /// Each worker answers with its counters, and with each tunnel's drops since the last report. That also shows that
    /// it has carried out all earlier commands.
    Report(Sender<(Counters, TunnelDrops)>),
    Mode(Mode),
    /// Each worker calls the function once it has carried out all earlier commands.
    Visit(Arc<dyn Fn(WorkerParts) + Send + Sync>),
}

impl<P: DataPlane> EngineCommand<P> {
    pub(crate) fn removed_tunnel(&self) -> Option<TunnelId> {
        if let Self::Router(RouterChange::TunnelRemoved(tunnel)) = self { Some(*tunnel) } else { None }
    }

    /// A copy of the command for a worker other than `CONTROL_SENDER`, or `None` if only that one needs it. Call it
    /// from the last worker down, as it takes UDP sockets from the end of their list.
    pub(crate) fn split_for(&mut self, worker: usize) -> Option<Self> {
        Some(match self {
            Self::Protocol(ControlOutput::Send { .. }) | Self::TcpUnderlay(_) | Self::Frames(..) => {
                return None;
            }
            Self::Protocol(ControlOutput::Command(it)) => Self::Protocol(ControlOutput::Command(it.clone())),
            Self::Router(change) => Self::Router(change.clone()),
            Self::Mirror(version) => Self::Mirror(version.clone()),
            Self::UdpUnderlays(all) => Self::UdpUnderlays(all.split_off(worker.min(all.len()))),
            Self::Tap(tap) => Self::Tap(tap.clone()),
            Self::Report(answer) => Self::Report(answer.clone()),
            Self::Mode(mode) => Self::Mode(*mode),
            Self::Visit(visit) => Self::Visit(visit.clone()),
        })
    }
}
