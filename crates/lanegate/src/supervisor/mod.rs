//! The process that keeps the privileges. One [`Supervisor`], on the main thread, owns all of the gateway's state and
//! changes its configuration only in [`Supervisor::reconcile`]. Other threads send it [`events`].

mod announce;
mod audit;
mod clients;
mod down;
mod endpoint_names;
mod event_log;
mod events;
mod expiry;
mod findings;
mod flows;
mod host_changes;
mod host_check;
mod host_links;
mod ipsec;
mod kernel_flows;
mod kernel_routes;
mod mirror;
mod neighbours;
mod other_nodes;
mod pacing;
mod packet_process;
mod ports;
mod reconcile;
mod reload;
mod repair;
mod route_findings;
mod routing;
mod saved_peers;
mod status;
mod threads;
mod underlay;
mod up;
mod upgrade;
mod watch;
mod xdp_tables;

use std::net::IpAddr;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use rustix::io::Errno;

use self::events::Event;
pub use self::host_check::{Held, HostReport, check_host};
pub use self::packet_process::FLAG as PACKET_PROCESS_FLAG;
pub use self::up::{run_bare, run_file};
#[cfg(feature = "fuzzing")]
pub use self::upgrade::State as UpgradeState;
pub use self::upgrade::run_successor;
use crate::config::Config;
use crate::control::{ControlSocket, Task};
use crate::gate::Gate;
use crate::host::Setup;
use crate::host::link::{Link, LinkState};
use crate::link_name::LinkName;
use crate::tunnels::Tunnels;
use crate::wireguard::file::Load;
use crate::wireguard::model::Model;
use crate::wireguard::saved_state::SavedState;

struct Supervisor {
    name: LinkName,
    /// The configuration file's path. Empty for a bare link, which has no file: `wg` and `ip` configure it.
    file: PathBuf,
    /// The file as it was last loaded.
    config: Rc<Config>,
    /// Set from when `lanegate up` has succeeded until the gateway stops. Only then is the saved state overwritten.
    is_up: bool,
    /// Set once the PreDown hooks have run. A change by `wg` would then be lost, so it is refused.
    is_stopping: bool,
    /// Set during an upgrade, while both supervisors must keep to the state that has passed between them.
    upgrade_part: Option<upgrade::Part>,
    /// The fwmark, and the routing table of that number, that we chose for a default route as the file has no `FwMark`.
    automatic_mark: Option<u32>,
    /// The file's NAT addresses that the host did not have by itself, and that we put on the NAT's link.
    nat_addresses_to_add: Vec<IpAddr>,

    // The present state, which `reconcile` changes.
    wireguard: Model,
    ipsec: ipsec::Ipsec,
    tunnels: Tunnels,
    routing: routing::Routing,
    underlay: underlay::Underlay,
    /// The file's failover addresses that this host has. `None` if the gateway is not one of a pair.
    failover_addresses: Option<Vec<IpAddr>>,
    link: Arc<Link>,
    link_state: LinkState,
    setup: Setup,
    xdp_tables: Option<xdp_tables::XdpTables>,
    metrics: Option<crate::metrics::Server>,
    packet_process: packet_process::PacketProcess,

    inbox: events::Inbox,
    host_watch: host_changes::HostWatch,
    repair: repair::Repair,
    flow_counter: kernel_flows::FlowCounter,
    endpoint_names: endpoint_names::EndpointNames,
    event_log: event_log::EventLog,
    saved_state: SavedState,
    /// `None` without an `AnnounceTable`.
    announcer: Option<announce::Announcer>,
    /// `None` without an `AuditLog`.
    audit: Option<audit::Audit>,
    is_capturing: bool,
    gate: Arc<Gate>,
    started: Instant,
    /// The socket's file is removed only when the supervisor is dropped, so that no new gateway starts during clean-up.
    socket: ControlSocket,
}

impl Supervisor {
    /// Handles one event after another, until one ends the gateway.
    fn serve(mut self) -> Result<()> {
        loop {
            self.follow_host();
            self.start_due_lookups();
            lanegate_dataplane::secrecy::wipe_stack();
            let deadline = self.host_watch.deadline().into_iter().chain(self.endpoint_names.next_check).min();
            let Some(event) = self.next_event(deadline) else { continue };
            match event {
                Event::Task(Task::Down, mut client) => match self.prepare_down(&mut client.notes) {
                    Ok(()) => return self.finish_down(Some(client)),
                    Err(error) => self.refuse_to_stop(client, &error),
                },
                Event::Task(Task::Upgrade(program), client) => {
                    if let Some(handed_over) = self.upgrade(program, client)? {
                        self.leave(handed_over)
                    }
                }
                Event::Task(_, client) if self.is_bare() => client.refuse(Errno::NOTSUP, ""),
                Event::Task(Task::Restart(path), mut client) => {
                    match self.prepare_restart(&path, &mut client.notes) {
                        Ok(()) => return self.finish_restart(&path, client),
                        Err(error) => self.refuse_to_stop(client, &error),
                    }
                }
                Event::Task(task @ (Task::Drain | Task::Resume), client) => {
                    let _ = client.report(Errno::INVAL, self.set_drained(task == Task::Drain));
                }
                Event::Task(Task::Reload, client) => self.answer_reload(Load::Reload, None, Some(client)),
                Event::Task(Task::ReloadPeer(peer, file), client) => {
                    self.answer_reload(Load::Peers(&[peer].into()), Some(&file), Some(client))
                }
                Event::Task(Task::ReloadPeers(peers, file), client) => {
                    self.answer_reload(Load::Peers(&peers), Some(&file), Some(client))
                }
                Event::Hangup if self.is_bare() => {}
                Event::Hangup => self.answer_reload(Load::Reload, None, None),
                // Unlike `down`, a signal cannot be refused.
                Event::Terminate => {
                    let prepared = self.run_pre_down(None).and(self.save_config());
                    return prepared.and(self.finish_down(None));
                }
                Event::Resolved(lookups) => self.try_new_addresses(&lookups),
                Event::PacketProcessEnded if !self.link.is_deleted() && self.lost_port_link().is_none() => {
                    let cause = self.packet_process.exit_error().to_string();
                    return self.fail(&cause);
                }
                Event::PacketProcessEnded | Event::HostChanged => {
                    self.host_watch.take_notice();
                    // Whoever has removed the link or the socket, such as `wg-quick down`, runs the hooks.
                    if self.link.is_deleted() || self.socket.is_deleted() {
                        return self.stop_and_clean_up();
                    }
                    if let Some(link) = self.lost_port_link() {
                        return self.fail(&format!("{link} is gone"));
                    }
                    self.follow_link();
                    self.announcer.iter_mut().for_each(announce::Announcer::check_health_soon);
                }
            }
        }
    }

    fn is_bare(&self) -> bool {
        self.file.as_os_str().is_empty()
    }

    fn wants_tunnels_up(&self) -> bool {
        self.underlay.is_listening() && !self.is_standby()
    }

    /// A standby answers nothing and sends nothing, while the other gateway of its pair is active.
    fn is_standby(&self) -> bool {
        self.failover_addresses.as_ref().is_some_and(Vec::is_empty)
    }
}
