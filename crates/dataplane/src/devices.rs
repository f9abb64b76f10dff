//! Looks after the bypass ports' devices, between the supervisor's requests.

use std::io;
use std::time::Instant;

use lanegate_handover::Mismatch;
use lanegate_handover::ports::{self as record, Losses};
use lanegate_packet::ethernet::Mac;
use lanegate_ports::{DeviceControl, DeviceStats, MONITOR_INTERVAL};
use lanegate_router::{DeviceInfo, NatConfig, PortConfig, multicast_groups};

use crate::totals::MAX_IMPORTED;

pub struct Devices {
    controls: Vec<Box<dyn DeviceControl>>,
    ports: Vec<(PortConfig, DeviceInfo)>,
    /// For each device, what it had lost before it was last opened.
    earlier_losses: Vec<Losses>,
    /// `None` if no device needs monitoring.
    pub next_monitoring: Option<Instant>,
}

impl Devices {
    /// `controls` has one entry for each device.
    pub fn new(controls: Vec<Box<dyn DeviceControl>>, ports: Vec<(PortConfig, DeviceInfo)>) -> Self {
        let next_monitoring = controls.iter().any(|it| it.needs_monitoring()).then(Instant::now);
        let earlier_losses = vec![Losses::default(); controls.len()];
        let mut devices = Self { controls, ports, earlier_losses, next_monitoring };
        devices.join_groups(None);
        devices
    }

    /// Makes each device receive neighbour discovery for the addresses of its ports, and for those of `nat`.
    pub fn join_groups(&mut self, nat: Option<&NatConfig>) {
        let mut groups: Vec<Vec<Mac>> = vec![Vec::new(); self.controls.len()];
        for (index, (config, device)) in (0..).zip(&self.ports) {
            let of_nat = nat.and_then(|nat| nat.addresses_on(index)).unwrap_or_default();
            for group in multicast_groups(config, device.mac, of_nat) {
                if !groups[device.index].contains(&group) {
                    groups[device.index].push(group);
                }
            }
        }
        self.controls.iter_mut().zip(groups).for_each(|(control, groups)| control.set_multicast(groups));
    }

    pub fn len(&self) -> usize {
        self.controls.len()
    }

    pub fn stats(&mut self) -> Vec<DeviceStats> {
        let with_earlier = |(control, earlier): (&mut Box<dyn DeviceControl>, &Losses)| {
            let stats = control.stats();
            DeviceStats {
                missed: stats.missed + earlier.missed,
                refused: stats.refused + earlier.refused,
                ..stats
            }
        };
        self.controls.iter_mut().zip(&self.earlier_losses).map(with_earlier).collect()
    }

    pub fn export(&mut self) -> Vec<record::Device> {
        let export = |(control, earlier): (&mut Box<dyn DeviceControl>, &Losses)| {
            let DeviceStats { missed, refused, .. } = control.stats();
            record::Device {
                losses: Losses { missed, refused },
                earlier_losses: *earlier,
                xdp: control.export(),
            }
        };
        self.controls.iter_mut().zip(&self.earlier_losses).map(export).collect()
    }

    pub fn import(&mut self, records: &[record::Device]) -> Result<(), Mismatch> {
        if records.len() != self.controls.len() {
            return Err(Mismatch("it has other devices"));
        }
        for ((control, earlier), record) in
            self.controls.iter_mut().zip(&mut self.earlier_losses).zip(records)
        {
            let goes_on = control.import(record.xdp.as_ref())?;
            let last = if goes_on { Losses::default() } else { record.losses };
            let sum =
                |of: fn(Losses) -> u64| of(record.earlier_losses).saturating_add(of(last)).min(MAX_IMPORTED);
            *earlier = Losses { missed: sum(|it| it.missed), refused: sum(|it| it.refused) };
        }
        Ok(())
    }

    pub fn monitor(&mut self) -> io::Result<()> {
        self.controls.iter_mut().try_for_each(|control| control.monitor())?;
        self.next_monitoring = Some(Instant::now() + MONITOR_INTERVAL);
        Ok(())
    }
}
