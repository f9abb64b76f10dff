//! What keeps a link from being an XDP port, or makes it a slow one, and how to cure that.

use anyhow::{Context, Result};
use lanegate_packet::ethernet::Mac;
use lanegate_ports::nics::{self, NativeXdp, Xdp};
use lanegate_ports::xdp::{MAX_MTU, MAX_QUEUES};
use lanegate_sys::ethtool::{self, Channels, Driver};

use super::stack;
use crate::host::netlink::{LinkInfo, Netlink};

const MANY_QUEUES: usize = 16;

#[derive(Default)]
pub struct XdpLink {
    pub name: String,
    pub index: u32,
    pub mtu: usize,
    pub mac: Mac,
    driver: Driver,
    has_vlans: bool,
    pub links_beneath: usize,
    pub has_program: bool,
}

impl XdpLink {
    pub fn find(name: &str) -> Result<Self> {
        let mut netlink = Netlink::open()?;
        let info = netlink.link(name)?.with_context(|| {
            format!("there is no link {name} for the XDP port; correct Device, as `ip link` names the links")
        })?;
        let all = netlink.links()?;
        Ok(Self {
            name: name.to_owned(),
            index: info.index,
            mtu: info.mtu as usize,
            mac: info
                .mac
                .with_context(|| format!("{name} is not an Ethernet link, so it cannot be an XDP port"))?,
            driver: describe_driver(&info),
            has_vlans: all.iter().any(|it| it.is_vlan && it.parent == Some(info.index)),
            links_beneath: stack::links_beneath(all, info.index).len(),
            has_program: info.has_xdp_program,
        })
    }

    pub fn driver_name(&self) -> &str {
        &self.driver.name
    }

    pub fn queues(&self) -> u16 {
        self.driver.receive_queues.unwrap_or(1) as u16
    }

    pub fn numa_node(&self) -> Option<usize> {
        let file = format!("/sys/bus/pci/devices/{}/numa_node", self.driver.bus);
        std::fs::read_to_string(file).ok()?.trim().parse().ok()
    }

    /// `None` if the table of NICs lacks the driver.
    pub fn known_mode(&self) -> Option<Xdp> {
        nics::of_kernel_driver(&self.driver.name).map(|nic| nic.xdp)
    }

    fn native(&self) -> Option<NativeXdp> {
        nics::of_kernel_driver(&self.driver.name).unwrap_or(&nics::OTHER).native_xdp()
    }

    /// Whether to try the driver's own XDP.
    pub fn may_be_native(&self) -> bool {
        match self.known_mode() {
            Some(Xdp::Unusable(_)) => false,
            // A later kernel may have it.
            Some(Xdp::Absent) | None => true,
            Some(Xdp::Native(native)) => self.mtu <= native.max_mtu,
        }
    }

    fn set_queues(&self, count: u32) -> Option<String> {
        let (name, Channels { are_combined, .. }) = (&self.name, self.driver.channels?);
        let counts =
            if are_combined { format!("combined {count}") } else { format!("rx {count} tx {count}") };
        Some(format!("`ethtool -L {name} {counts}`"))
    }

    fn set_mtu(&self) -> String {
        format!("`ip link set {} mtu {}`", self.name, self.native().map_or(MAX_MTU, |it| it.max_mtu))
    }

    /// What makes the start fail.
    pub fn obstacles(&self) -> Vec<String> {
        let (Self { name, mtu, .. }, now) = (self, u32::from(self.queues()));
        let too_long = (*mtu > MAX_MTU).then(|| {
            format!("{name} has an MTU of {mtu}, which is more than XDP takes; run {}", self.set_mtu())
        });
        // Whether gve has native XDP depends on the machine type, so it is tried first and advised afterwards.
        let halved = self
            .driver
            .channels
            .filter(|it| it.are_combined && self.native().is_some_and(|it| it.halves_queues));
        let allowed = halved.map_or(now, |it| it.most / 2).clamp(1, MAX_QUEUES.into());
        let too_many = (now > allowed).then(|| {
            let cure = self
                .set_queues(allowed)
                .map_or("recreate the link with fewer".into(), |it| format!("run {it}"));
            format!("{name} has {now} queues, and XDP can use at most {allowed}; {cure}")
        });
        too_long.into_iter().chain(too_many).collect()
    }

    /// Advice for when the driver refuses the program.
    pub(super) fn likely_fixes(&self) -> String {
        let name = &self.name;
        let mut fixes = Vec::from_iter((self.mtu > 1500).then(|| format!("`ip link set {name} mtu 1500`")));
        match self.driver.channels {
            _ if self.driver.name == "veth" => {
                fixes.push("on the far end, an MTU and a number of queues no larger than here".into())
            }
            Some(Channels { most, .. }) if u32::from(self.queues()) > (most / 2).max(1) => {
                fixes.extend(self.set_queues(most / 2))
            }
            _ => {}
        }
        fixes.push(format!("`ethtool -K {name} lro off rx-gro-hw off`"));
        format!("see `dmesg`, and try {}", fixes.join(", or "))
    }

    /// Why the link uses generic XDP.
    fn generic_cause(&self) -> String {
        match self.known_mode() {
            Some(Xdp::Unusable(reason)) => format!("in its driver's native mode {reason}"),
            Some(Xdp::Native(_)) if !self.may_be_native() => {
                format!(
                    "its driver's native mode does not take an MTU of {}; run {}",
                    self.mtu,
                    self.set_mtu()
                )
            }
            Some(Xdp::Native(_)) => {
                format!("its driver refuses native mode, or lacks it in this kernel; {}", self.likely_fixes())
            }
            Some(Xdp::Absent) | None => "its driver has no native mode".into(),
        }
    }

    /// What makes the port slow. `threads` is the number of packet threads.
    pub fn advice(&self, is_native: bool, threads: usize) -> Vec<String> {
        let (name, mut advice) = (&self.name, Vec::new());
        if !is_native {
            advice.push(format!("{name} uses generic XDP, which is slow: {}", self.generic_cause()));
        }
        if !is_native && (self.known_mode().is_none() || self.driver.name == "bridge") {
            advice.push(format!(
                "{name} drops the TSO and GSO packets of containers or guests on this host; inside each, run \
                 `ethtool -K LINK tso off gso off`"
            ));
        }
        if self.has_vlans && self.driver.strips_vlan_tags {
            advice.push(format!(
                "{name} hides VLAN tags from XDP, which may then take a VLAN's packets; \
                 run `ethtool -K {name} rxvlan off`"
            ));
        }
        let (queues, cure) = (usize::from(self.queues()), self.set_queues(threads as u32));
        if let Some(cure) = cure.filter(|_| queues > threads.max(MANY_QUEUES)) {
            advice.push(format!(
                "{name} has {queues} queues, which cost memory and must each be polled; run {cure}"
            ));
        }
        advice
    }

    /// Advice for a link that could give each of `workers` a queue, and does not.
    pub fn too_few_queues(&self, workers: usize) -> Option<String> {
        let share = if self.native().is_some_and(|it| it.halves_queues) { 2 } else { 1 };
        let (name, wanted) = (&self.name, (self.driver.channels?.most / share).min(workers as u32));
        let cure = self.set_queues(wanted).filter(|_| u32::from(self.queues()) < wanted)?;
        Some(format!(
            "{name} has fewer queues than there are packet threads, so not all can receive; run {cure}"
        ))
    }
}

/// The link's driver. A bond, VLAN or bridge reports no queues to ethtool, but its packets keep the underlying NIC's
/// queue number, so it gets netlink's count.
pub fn describe_driver(link: &LinkInfo) -> Driver {
    let driver = ethtool::describe(&link.name);
    Driver {
        receive_queues: driver.receive_queues.or(link.is_stacked.then_some(link.receive_queues)),
        ..driver
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn link(driver: &str, mtu: usize, now: u32, most: u32) -> XdpLink {
        let channels = Some(Channels { most, are_combined: driver != "gve" });
        let driver = Driver { name: driver.into(), receive_queues: Some(now), channels, ..Driver::default() };
        XdpLink { name: "ens5".into(), mtu, driver, ..XdpLink::default() }
    }

    #[test]
    fn an_ena_with_its_boot_settings_gets_both_fixes() {
        let fixes = link("ena", 9001, 8, 8).obstacles().join("\n");
        assert!(
            fixes.contains("`ip link set ens5 mtu 3498`") && fixes.contains("`ethtool -L ens5 combined 4`")
        );
        assert!(link("ena", 3498, 4, 8).obstacles().is_empty());
        assert_eq!(link("ena", 1500, 4, 8).too_few_queues(8), None);
    }

    #[test]
    fn gve_is_tried_first_and_advised_in_the_form_that_it_takes() {
        let link = link("gve", 1460, 8, 8);
        assert!(link.obstacles().is_empty() && link.likely_fixes().contains("`ethtool -L ens5 rx 4 tx 4`"));
    }

    #[test]
    fn an_mtu_that_the_driver_refuses_is_named_with_the_drivers_limit() {
        assert!(link("ice", 9000, 4, 64).obstacles()[0].contains("mtu 3046`"));
        let ice = link("ice", 3498, 4, 64);
        assert!(ice.obstacles().is_empty() && !ice.may_be_native());
        assert!(ice.advice(false, 4)[0].ends_with("an MTU of 3498; run `ip link set ens5 mtu 3046`"));
        assert!(link("ice", 1500, 4, 64).advice(false, 4)[0].contains("refuses native mode"));
    }

    #[test]
    fn a_driver_that_cannot_redirect_is_not_run_natively() {
        assert!(!link("ixgbevf", 1500, 2, 2).may_be_native() && link("ixgbe", 1500, 2, 2).may_be_native());
    }
}
