//! The stages that a batch passes, and the threads that run them. It reaches the tunnel protocol only
//! through the traits of `lanegate_packet::tunnel`.
//!
//! This crate is a part of Lanegate, not a library: its items may change in any release.
#![doc(hidden)]
#![forbid(unsafe_code)]

mod carriers;
pub mod clock;
mod control;
mod inbox;
mod loops;
mod orders;
mod pace;
mod single;
mod stages;

use std::io;
use std::sync::Arc;

use lanegate_packet::Pool;
use lanegate_packet::tunnel::ControlPlane;
use lanegate_ports::Port;
use lanegate_router::{Device, PortConfig, Router};

pub use crate::control::Handle;
pub use crate::orders::Order;
pub use crate::single::Single;

pub struct Layout {
    pub host: Option<Box<dyn Port>>,
    /// With none, the carrier is the kernel's, and arrives as an [`Order`].
    pub ports: Vec<(PortConfig, Device)>,
    pub devices: Vec<Box<dyn Port>>,
    pub tunnel_mtu: usize,
    pub pool: &'static Pool,
}

/// Starts the control thread. The caller runs the [`Single`] on a thread of its choice.
pub fn start<C: ControlPlane>(
    control: C,
    data: C::Data,
    layout: Layout,
) -> io::Result<(Handle<C>, Single<C>)> {
    let stages =
        stages::Stages::new(Router::new(layout.ports, layout.tunnel_mtu), data, layout.pool.allocator());
    let (inbox, orders) = (Arc::new(inbox::Inbox::default()), Arc::new(orders::Orders::new()?));
    let handle = Handle::spawn(control, inbox.clone(), orders.clone())?;
    Ok((handle, Single::new(stages, layout.host, layout.devices, inbox, orders)))
}
