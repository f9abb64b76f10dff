//! Follows the kernel's XFRM for the IPsec tunnels, and gives the packet process and the XDP program what it finds.

mod daemon;
mod status;

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use lanegate_dataplane::esp::Change;
use lanegate_dataplane::messages;
use lanegate_engine::clock;
use lanegate_esp::{SaId, SaReport};
use lanegate_packet::Time;
use lanegate_router::RouterChange;
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};

use self::daemon::IkeRequest;
use super::Supervisor;
use super::events::Handle;
use crate::config::IPsec;
use crate::host::netlink::Netlink;
use crate::ipsec::diagnosis::link_has_id;
use crate::ipsec::model::Model;
use crate::ipsec::xfrm::requests::Request;
use crate::ipsec::xfrm::socket::Xfrm;

/// The packet process may have been taken over, so it cannot wake us more often than this.
const NOTICE_PAUSE: Duration = Duration::from_millis(2);

#[derive(Default)]
pub struct Ipsec {
    pub model: Model,
    /// `None` until the gateway has had an IPsec tunnel.
    xfrm: Option<Xfrm>,
    /// Why XFRM could not be read, until it can again.
    failure: Option<String>,
    /// What the IKE daemon has lately been asked for, and when.
    asked: HashMap<IkeRequest, Time>,
    /// The counts that the kernel's SAs have been given.
    written: HashMap<SaId, SaReport>,
    /// By interface id, why a tunnel is down, as last logged.
    logged: HashMap<u32, String>,
}

pub fn open_xfrm() -> Result<Xfrm> {
    Xfrm::open().context("cannot follow the kernel's XFRM, which [IPsec] needs; load the module xfrm_user")
}

/// Fails if the kernel would use the SAs of one of the sections too.
pub fn check_no_link_has_id(netlink: &mut Netlink, sections: &[IPsec]) -> Result<()> {
    for link in netlink.links()? {
        if let Some(id) = link.xfrm_id.filter(|id| sections.iter().any(|it| it.interface_id == *id)) {
            bail!(link_has_id(&link.name, id));
        }
    }
    Ok(())
}

/// Calls the supervisor whenever XFRM has events or the packet process has notices, until the supervisor is gone.
fn watch(events: &OwnedFd, notices: &OwnedFd, handle: &Handle) {
    loop {
        let mut sources = [PollFd::new(events, PollFlags::IN), PollFd::new(notices, PollFlags::IN)];
        let _ = poll(&mut sources, None);
        let has_notices = rustix::io::read(notices, &mut [0; 8]).is_ok();
        let follow = move |supervisor: &mut Supervisor| {
            supervisor.follow_xfrm();
            has_notices.then(|| supervisor.pass_on_notices());
            Ok(supervisor.ipsec.failure.is_some())
        };
        let Ok(has_failed) = handle.call(follow) else { return };
        if has_notices || has_failed {
            std::thread::sleep(NOTICE_PAUSE);
        }
    }
}

impl Supervisor {
    /// Checks the sections' ids, opens XFRM, and starts its thread. None of that has to be undone after a later
    /// failure.
    pub(super) fn prepare_ipsec(&mut self, sections: &[IPsec]) -> Result<()> {
        if sections.is_empty() {
            return Ok(());
        }
        check_no_link_has_id(&mut self.setup.netlink, sections)?;
        if self.ipsec.xfrm.is_none() {
            let (xfrm, notices) = (open_xfrm()?, eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
            self.packet_process.wake_for_notices(notices.as_fd())?;
            let (events, handle) = (xfrm.event_descriptor().try_clone_to_owned()?, self.inbox.handle.clone());
            std::thread::Builder::new()
                .name("xfrm".into())
                .spawn(move || watch(&events, &notices, &handle))?;
            self.ipsec.xfrm = Some(xfrm);
        }
        Ok(())
    }

    /// Takes the kernel's events, and passes on what they change.
    pub(super) fn follow_xfrm(&mut self) {
        let Ipsec { model, xfrm: Some(xfrm), failure, .. } = &mut self.ipsec else { return };
        let (follower, now) = (&mut model.follower, clock::time());
        let mut read = || {
            // An event from before the lost ones must not be applied after the dump.
            let has_read_all = xfrm.read_events(|event| follower.take_event(event, now))?;
            if has_read_all && follower.needs_dump {
                let mut all = Vec::new();
                Request::dumps().iter().try_for_each(|dump| xfrm.ask(dump, |message| all.push(message)))?;
                follower.take_dump(all, now);
            }
            io::Result::Ok(())
        };
        let new_failure = read()
            .err()
            .map(|error| format!("cannot read the kernel's IPsec SAs: {error}; it is tried again"));
        new_failure.as_ref().filter(|_| failure.is_none()).inspect(|failure| tracing::error!("{failure}"));
        *failure = new_failure;

        let listeners = Some(follower.update_listeners()).filter(|new| *new != self.routing.listeners);
        let changed = std::mem::take(&mut follower.changed);
        let set =
            |id| Some(Change::SetTunnel(model.tunnel(id)?, model.follower.view(id)?.config().into()).into());
        let mut changes: Vec<messages::Change> = changed.into_iter().filter_map(set).collect();
        changes
            .extend(listeners.clone().map(|it| messages::Change::Router(RouterChange::Listeners(it.into()))));
        // An error means that the packet process has ended, which the supervisor learns separately.
        let _ = self.packet_process.apply(changes, &[]);
        if let Some(listeners) = listeners {
            self.routing.listeners = listeners;
            self.xdp_tables
                .iter_mut()
                .for_each(|it| it.follow_listeners(&self.routing, self.underlay.port, &self.tunnels));
        }
    }

    /// For a change of the host's links: stops each tunnel whose id an xfrm interface has.
    pub(super) fn follow_xfrm_links(&mut self) -> Result<()> {
        if self.ipsec.model.is_empty() {
            return Ok(());
        }
        let links = self.setup.netlink.links()?.into_iter();
        let mut names: HashMap<_, _> = links.filter_map(|link| Some((link.xfrm_id?, link.name))).collect();
        let follower = &mut self.ipsec.model.follower;
        for id in follower.views().map(|view| view.interface_id).collect::<Vec<_>>() {
            follower.set_kernel_link(id, names.remove(&id));
        }
        self.follow_xfrm();
        Ok(())
    }

    /// Runs once a second.
    pub(super) fn poll_ipsec(&mut self) {
        // The events come first, so that no key which the packet process has from a predecessor counts as unknown.
        self.follow_xfrm();
        if self.ipsec.xfrm.is_none() || self.ipsec.failure.is_some() || self.upgrade_part.is_some() {
            return;
        }
        let Ok(reports) = self.packet_process.sa_reports() else { return };
        let follower = &mut self.ipsec.model.follower;
        follower.forget_old_keys(clock::time());
        let unknown = reports.keys().filter(|id| !follower.knows(id));
        let _ = self.packet_process.apply(unknown.map(|id| Change::Forget(*id).into()).collect(), &[]);
        self.write_back(&reports);
        self.replace_stale_sas();
        self.log_ipsec_faults();
    }
}
