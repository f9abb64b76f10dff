//! From the control thread to the lanes, which pick orders up between batches.

use std::sync::Arc;
use std::sync::mpsc::Sender;

use lanegate_packet::tap::Tap;
use lanegate_packet::tunnel::{ControlOutput, DataPlane};
use lanegate_ports::Underlay;
use lanegate_router::RouterChange;

use crate::counters::Counters;
use crate::inbox::MAX_MESSAGES;
use crate::team::Desk;

/// While this many orders wait, answers to strangers are not sent. A whole inbox may be answered while the lane
/// waits for its CPU, and an honest peer whose cookie is left out loses five seconds.
const MAX_BEFORE_EXPENDABLE: usize = MAX_MESSAGES;

pub enum EngineCommand<P: DataPlane> {
    Protocol(ControlOutput<P::Command>),
    Router(RouterChange),
    /// These two replace the kernel's sockets, or close them. For UDP each lane needs a carrier; in a
    /// pipeline they are on the same sockets.
    UdpUnderlays(Vec<Box<dyn Underlay>>),
    TcpUnderlay(Option<Box<dyn Underlay>>),
    Tap(Option<Arc<dyn Tap>>),
    /// Each lane answers. That also shows that all earlier orders are in force there.
    Report(Sender<Counters>),
}

pub enum WorkerOrder<P: DataPlane> {
    Protocol(ControlOutput<P::Command>),
    Router(RouterChange),
    UdpUnderlay(Option<Box<dyn Underlay>>),
    TcpUnderlay(Option<Box<dyn Underlay>>),
    Tap(Option<Arc<dyn Tap>>),
    Report(Sender<Counters>),
}

/// No lane sees only some of `orders`.
pub fn post<P: DataPlane>(orders: &mut Vec<EngineCommand<P>>, desks: &[Desk<P>]) {
    if orders.is_empty() {
        return;
    }
    for (worker, desk) in desks.iter().enumerate().skip(1).rev() {
        let copy = |order: &mut EngineCommand<P>| match order {
            EngineCommand::Protocol(ControlOutput::Command(it)) => {
                Some(WorkerOrder::Protocol(ControlOutput::Command(it.clone())))
            }
            EngineCommand::Router(change) => Some(WorkerOrder::Router(change.clone())),
            EngineCommand::UdpUnderlays(all) => {
                Some(WorkerOrder::UdpUnderlay((all.len() > worker).then(|| all.remove(worker))))
            }
            EngineCommand::Tap(tap) => Some(WorkerOrder::Tap(tap.clone())),
            EngineCommand::Report(answer) => Some(WorkerOrder::Report(answer.clone())),
            EngineCommand::Protocol(ControlOutput::Send { .. }) | EngineCommand::TcpUnderlay(_) => None,
        };
        deliver(orders.iter_mut().filter_map(copy).collect(), desk);
    }
    // The first lane sends our messages, so it comes last: the others are ready for the answers.
    let own = |order: EngineCommand<P>| match order {
        EngineCommand::Protocol(output) => WorkerOrder::Protocol(output),
        EngineCommand::Router(change) => WorkerOrder::Router(change),
        EngineCommand::UdpUnderlays(all) => WorkerOrder::UdpUnderlay(all.into_iter().next()),
        EngineCommand::TcpUnderlay(carrier) => WorkerOrder::TcpUnderlay(carrier),
        EngineCommand::Tap(tap) => WorkerOrder::Tap(tap),
        EngineCommand::Report(answer) => WorkerOrder::Report(answer),
    };
    deliver(std::mem::take(orders).into_iter().map(own).collect(), &desks[0]);
}

fn deliver<P: DataPlane>(mut orders: Vec<WorkerOrder<P>>, desk: &Desk<P>) {
    if !orders.is_empty() {
        desk.orders.post(&mut orders, |order| match order {
            WorkerOrder::Protocol(ControlOutput::Send { is_expendable: true, .. }) => MAX_BEFORE_EXPENDABLE,
            _ => usize::MAX,
        });
        desk.bell.ring();
    }
}
