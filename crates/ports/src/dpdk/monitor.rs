//! Keeps a started DPDK port working: runs its driver's timers, recovers from a reset, and reconnects a memif client.

use std::io;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use lanegate_packet::ethernet::Mac;
use rustix::io::Errno;

use super::port::Port;
use super::setup::{self, Setup};
use super::{ffi, pool};
use crate::dpdk_device::DpdkDevice;
use crate::dpdk_request::nap_for_ring;
use crate::{DeviceControl, DeviceStats, LONGEST_NAP};

/// A physical function that resets its virtual ones is itself unavailable for a while, so a failed reset is repeated.
const RESET_TIMEOUT: Duration = Duration::from_secs(30);
/// A memif server that has taken the connection gets this long to accept the client.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq)]
enum State {
    Running,
    /// The device has asked for a reset at this time, and has not started since.
    Resetting(Instant),
    /// A memif client whose server has left. DPDK's interrupt thread may still be disconnecting it.
    Lost,
    /// A memif client, which is stopped.
    Disconnected,
    /// A memif client, which has reached its server at this time.
    Connecting(Instant),
}

pub fn warn_of_absent_server(device: &DpdkDevice) {
    let is_file = device.argument("socket-abstract").any(|value| value == "no");
    let need =
        if is_file { ", if the packet process's unprivileged user may write to its socket" } else { "" };
    tracing::warn!("the DPDK device {device} has no server, and connects when there is one{need}");
}

pub struct PortMonitor {
    port: Arc<Port>,
    setup: Setup,
    state: State,
    mac: Mac,
    always_polls: bool,
    /// Starts a `Disconnected` memif client. That blocks if the server listens and does not accept.
    starting: Option<JoinHandle<bool>>,
    /// A reset clears the device's count of missed packets.
    missed_before_reset: u64,
    missed_since_reset: u64,
    recycled_frames: i64,
}

impl PortMonitor {
    /// `is_started` is false only for a memif client that has found no server.
    pub fn new(port: Arc<Port>, setup: Setup, mac: Mac, always_polls: bool, is_started: bool) -> Self {
        let state = match setup.device.is_memif_client() {
            false => State::Running,
            true if is_started => State::Connecting(Instant::now()),
            true => State::Disconnected,
        };
        port.set_running(is_started);
        let monitor = Self {
            port,
            setup,
            state,
            mac,
            always_polls,
            starting: None,
            missed_before_reset: 0,
            missed_since_reset: 0,
            recycled_frames: 0,
        };
        monitor.follow_link_speed();
        monitor
    }

    fn is_link_down(&self) -> bool {
        let is_stopped = matches!(self.state, State::Resetting(_) | State::Lost | State::Disconnected);
        // SAFETY: the port is started, and only this value controls it.
        is_stopped || unsafe { ffi::lg_is_link_down(self.port.id) }
    }

    fn follow_link_speed(&self) {
        self.port.set_longest_nap(match self.setup.device.is_nic() {
            _ if self.always_polls => Duration::ZERO,
            // SAFETY: a NIC's port is started here, and only this value controls it.
            true => nap_for_ring(self.setup.settings.ring_size, unsafe { ffi::lg_link_speed(self.port.id) }),
            false => LONGEST_NAP,
        });
    }

    fn fatal(&self, what: &str) -> io::Error {
        io::Error::other(format!("the DPDK device {} {what}", self.setup.device))
    }

    fn reset(&mut self, since: Instant) -> io::Result<()> {
        let (id, device) = (self.port.id, self.setup.device.clone());
        // SAFETY: `Resetting` has paused the rings, and DPDK stops the port before it resets it.
        let outcome = unsafe {
            match ffi::rte_eth_dev_reset(id) {
                error if -error == Errno::NOTSUP.raw_os_error() => return Err(self.fatal("cannot be reset")),
                result => setup::check(&device, "reset", result)
                    .and_then(|()| self.setup.configure())
                    .and_then(|()| self.setup.start())
                    .and_then(|()| self.setup.mac()),
            }
        };
        match outcome {
            Ok(mac) if mac != self.mac => return Err(self.fatal("has a new MAC address after its reset")),
            Ok(_) => {
                tracing::info!("the DPDK device {device} works again");
                self.state = State::Running;
                self.port.set_running(true);
            }
            Err(error) if since.elapsed() > RESET_TIMEOUT => return Err(io::Error::other(error)),
            Err(error) => tracing::debug!("{error}"),
        }
        Ok(())
    }

    /// DPDK's memif driver connects only when its port starts.
    fn follow_memif_server(&mut self) -> io::Result<()> {
        let device = &self.setup.device;
        match self.state {
            State::Connecting(_) if !self.is_link_down() => self.state = State::Running,
            State::Connecting(since) if since.elapsed() < HANDSHAKE_TIMEOUT => {}
            State::Running if !self.is_link_down() => {}
            // The driver has closed the files of our memory, and has lost the mbufs that were in the rings.
            _ if device.is_zero_copy_memif() => return Err(self.fatal("has lost its server")),
            State::Running | State::Connecting(_) => {
                if self.state == State::Running {
                    warn_of_absent_server(device);
                }
                self.port.set_running(false);
                self.state = State::Lost;
            }
            State::Lost | State::Resetting(_) => {
                // SAFETY: no thread is in a burst, and only this value controls the port.
                unsafe { ffi::rte_eth_dev_stop(self.port.id) };
                self.state = State::Disconnected;
            }
            State::Disconnected => {
                let finished = self.starting.take_if(|thread| thread.is_finished());
                if finished.is_some_and(|thread| thread.join().unwrap_or(false)) {
                    self.state = State::Connecting(Instant::now());
                    self.port.set_running(true);
                } else if self.starting.is_none() {
                    let id = self.port.id;
                    let start = move || {
                        // The driver would log each attempt as an error.
                        ffi::set_memif_quiet(true);
                        // SAFETY: the port is stopped. Nothing else uses it until this thread has been joined.
                        let result = unsafe { ffi::rte_eth_dev_start(id) };
                        ffi::set_memif_quiet(false);
                        result == 0
                    };
                    self.starting = std::thread::Builder::new().name("memif".into()).spawn(start).ok();
                }
            }
        }
        Ok(())
    }
}

impl DeviceControl for PortMonitor {
    fn stats(&mut self) -> DeviceStats {
        let (id, link) = (self.port.id, self.port.kernel_link.as_ref());
        if self.state == State::Running {
            // SAFETY: the port is started, and only this value controls it.
            self.missed_since_reset = unsafe { ffi::lg_missed(id) };
        }
        self.recycled_frames += pool::take_recycled_count();
        let balances = self.port.rings.as_flattened().iter().map(|ring| ring.frames.get());
        DeviceStats {
            missed: self.missed_before_reset + self.missed_since_reset + link.map_or(0, |link| link.missed()),
            // Some other drivers' errors include the frames that they did not take, which are counted already.
            // SAFETY: the port exists, and only this value controls it.
            refused: link.map_or(0, |_| unsafe { ffi::lg_send_errors(id) }),
            is_link_down: self.is_link_down(),
            is_being_reset: matches!(self.state, State::Resetting(_)),
            kernel_link: link.map(|link| link.index),
            frame_balance: balances.sum::<i64>() - self.recycled_frames,
        }
    }

    fn set_multicast(&mut self, groups: Vec<Mac>) {
        if std::mem::replace(&mut self.setup.multicast, groups) != self.setup.multicast
            && self.state == State::Running
        {
            self.setup.join_groups();
        }
    }

    fn needs_monitoring(&self) -> bool {
        true
    }

    fn monitor(&mut self) -> io::Result<()> {
        // SAFETY: DPDK has started, and has these ports. Timers belong to the calling thread.
        let (events, has_member_failed) = unsafe {
            ffi::lg_run_timers();
            (
                ffi::lg_take_events(self.port.id),
                self.setup.members.iter().any(|id| ffi::lg_take_events(*id) != 0),
            )
        };
        if events & ffi::EVENT_LOST != 0 {
            return Err(self.fatal("has been removed, or has failed"));
        } else if has_member_failed {
            return Err(self.fatal("has a member that has been removed, or needs a reset"));
        } else if events & ffi::EVENT_RESET != 0 && self.state == State::Running {
            tracing::warn!("the DPDK device {} needs a reset", self.setup.device);
            self.port.set_running(false);
            self.state = State::Resetting(Instant::now());
            self.missed_before_reset += std::mem::take(&mut self.missed_since_reset);
        }
        match self.state {
            State::Resetting(since) => self.reset(since)?,
            _ if self.setup.device.is_memif_client() => self.follow_memif_server()?,
            _ => self.follow_link_speed(),
        }
        Ok(())
    }
}
