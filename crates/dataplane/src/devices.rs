//! Looks after the bypass ports' devices, between the supervisor's requests.

use std::io;
use std::time::Instant;

use lanegate_packet::ethernet::Mac;
use lanegate_ports::{DeviceControl, DeviceStats, MONITOR_INTERVAL};
use lanegate_router::{DeviceInfo, NatConfig, PortConfig, multicast_groups};

pub struct Devices {
    controls: Vec<Box<dyn DeviceControl>>,
    ports: Vec<(PortConfig, DeviceInfo)>,
    /// `None` if no device needs monitoring.
    pub next_monitoring: Option<Instant>,
}

impl Devices {
    /// `controls` has one entry for each device.
    pub fn new(controls: Vec<Box<dyn DeviceControl>>, ports: Vec<(PortConfig, DeviceInfo)>) -> Self {
        let next_monitoring = controls.iter().any(|it| it.needs_monitoring()).then(Instant::now);
        let mut devices = Self { controls, ports, next_monitoring };
        devices.join_groups(None);
        devices
    }

    /// Makes each device receive neighbour discovery for the addresses of its ports, and for those of `nat`.
    pub fn join_groups(&mut self, nat: Option<&NatConfig>) {
        let mut groups: Vec<Vec<Mac>> = vec![Vec::new(); self.controls.len()];
        for (index, (config, device)) in (0..).zip(&self.ports) {
            let of_nat = nat.filter(|nat| nat.port == index).map_or(&[][..], |nat| &nat.addresses);
            for group in multicast_groups(config, device.mac, of_nat) {
                if !groups[device.index].contains(&group) {
                    groups[device.index].push(group);
                }
            }
        }
        self.controls.iter_mut().zip(groups).for_each(|(control, groups)| control.set_multicast(groups));
    }

    pub fn stats(&mut self) -> Vec<DeviceStats> {
        self.controls.iter_mut().map(|control| control.stats()).collect()
    }

    pub fn monitor(&mut self) -> io::Result<()> {
        self.controls.iter_mut().try_for_each(|control| control.monitor())?;
        self.next_monitoring = Some(Instant::now() + MONITOR_INTERVAL);
        Ok(())
    }
}
