//! From the control thread to the lanes, which pick orders up between batches.

use std::sync::Arc;
use std::sync::mpsc::Sender;

use lanegate_packet::tap::Tap;
use lanegate_packet::tunnel::{DataPlane, Output};
use lanegate_ports::Carrier;
use lanegate_router::Change;

use crate::counters::Counters;
use crate::inbox::MAX_MESSAGES;
use crate::team::Desk;

/// While this many orders wait, answers to strangers are not sent. A whole inbox may be answered while the lane
/// waits for its CPU, and an honest peer whose cookie is left out loses five seconds.
const MAX_BEFORE_EXPENDABLE: usize = MAX_MESSAGES;

pub enum Order<P: DataPlane> {
    Protocol(Output<P::Command>),
    Router(Change),
    /// These two replace the kernel's sockets, or close them. For UDP each lane needs a carrier; in a
    /// pipeline they are on the same sockets.
    UdpCarriers(Vec<Box<dyn Carrier>>),
    TcpCarrier(Option<Box<dyn Carrier>>),
    Tap(Option<Arc<dyn Tap>>),
    /// Each lane answers. That also shows that all earlier orders are in force there.
    Report(Sender<Counters>),
}

pub enum LaneOrder<P: DataPlane> {
    Protocol(Output<P::Command>),
    Router(Change),
    UdpCarrier(Option<Box<dyn Carrier>>),
    TcpCarrier(Option<Box<dyn Carrier>>),
    Tap(Option<Arc<dyn Tap>>),
    Report(Sender<Counters>),
}

/// No lane sees only some of `orders`.
pub fn post<P: DataPlane>(orders: &mut Vec<Order<P>>, desks: &[Desk<P>]) {
    if orders.is_empty() {
        return;
    }
    for (lane, desk) in desks.iter().enumerate().skip(1).rev() {
        let copy = |order: &mut Order<P>| match order {
            Order::Protocol(Output::Command(it)) => Some(LaneOrder::Protocol(Output::Command(it.clone()))),
            Order::Router(change) => Some(LaneOrder::Router(change.clone())),
            Order::UdpCarriers(all) => {
                Some(LaneOrder::UdpCarrier((all.len() > lane).then(|| all.remove(lane))))
            }
            Order::Tap(tap) => Some(LaneOrder::Tap(tap.clone())),
            Order::Report(answer) => Some(LaneOrder::Report(answer.clone())),
            Order::Protocol(Output::Send { .. }) | Order::TcpCarrier(_) => None,
        };
        deliver(orders.iter_mut().filter_map(copy).collect(), desk);
    }
    // The first lane sends our messages, so it comes last: the others are ready for the answers.
    let own = |order: Order<P>| match order {
        Order::Protocol(output) => LaneOrder::Protocol(output),
        Order::Router(change) => LaneOrder::Router(change),
        Order::UdpCarriers(all) => LaneOrder::UdpCarrier(all.into_iter().next()),
        Order::TcpCarrier(carrier) => LaneOrder::TcpCarrier(carrier),
        Order::Tap(tap) => LaneOrder::Tap(tap),
        Order::Report(answer) => LaneOrder::Report(answer),
    };
    deliver(std::mem::take(orders).into_iter().map(own).collect(), &desks[0]);
}

fn deliver<P: DataPlane>(mut orders: Vec<LaneOrder<P>>, desk: &Desk<P>) {
    if !orders.is_empty() {
        desk.orders.post(&mut orders, |order| match order {
            LaneOrder::Protocol(Output::Send { is_expendable: true, .. }) => MAX_BEFORE_EXPENDABLE,
            _ => usize::MAX,
        });
        desk.bell.ring();
    }
}
