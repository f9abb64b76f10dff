//! Whether a link can be an XDP port, and what to do if not. Nothing here changes a link's settings.

mod holder;

use std::io;

use anyhow::{Context, Result, anyhow, bail, ensure};
use lanegate_packet::ethernet::Mac;
use lanegate_ports::xdp::{LinkSpec, MAX_MTU, MAX_QUEUES, Program};
use lanegate_sys::ethtool::{self, Driver};
use rustix::io::Errno;

use super::netlink::Netlink;

const MANY_QUEUES: usize = 16;

pub struct XdpLink {
    name: String,
    index: u32,
    pub mtu: usize,
    pub mac: Mac,
    driver: Driver,
    has_vlans: bool,
}

pub fn load() -> Result<Program> {
    Program::load().map_err(|error| {
        let fix = match Errno::from_io_error(&error) {
            Some(Errno::PERM) => "run as root, and in a container with BPF, PERFMON and NET_ADMIN",
            _ => "it needs Linux 5.10 or later, with CONFIG_BPF_SYSCALL and CONFIG_XDP_SOCKETS",
        };
        anyhow!("cannot load the XDP program: {error}; {fix}")
    })
}

impl XdpLink {
    pub fn find(name: &str) -> Result<Self> {
        let mut netlink = Netlink::open()?;
        let info =
            netlink.link(name)?.with_context(|| format!("there is no link {name} for the XDP port"))?;
        let link = Self {
            name: name.to_owned(),
            index: info.index,
            mtu: info.mtu as usize,
            mac: info
                .mac
                .with_context(|| format!("{name} is not an Ethernet link, so it cannot be an XDP port"))?,
            driver: ethtool::describe(name),
            has_vlans: netlink.has_vlans(info.index)?,
        };
        let fixes = link.known_fixes();
        ensure!(fixes.is_empty(), "{name} is not ready for XDP:\n{}", fixes.join("\n"));
        Ok(link)
    }

    pub fn queues(&self) -> u16 {
        self.driver.receive_queues.map_or(1, |(now, _)| now as u16)
    }

    pub fn numa_node(&self) -> Option<usize> {
        let file = format!("/sys/bus/pci/devices/{}/numa_node", self.driver.bus);
        std::fs::read_to_string(file).ok()?.trim().parse().ok()
    }

    fn fewer_queues(&self, most: u32) -> String {
        format!("ethtool -L {} combined {most}", self.name)
    }

    fn known_fixes(&self) -> Vec<String> {
        let (name, mtu, mut fixes) = (&self.name, self.mtu, Vec::new());
        if mtu > MAX_MTU {
            fixes.push(format!(
                "its MTU is {mtu}, and XDP takes {MAX_MTU}; run `ip link set {name} mtu {MAX_MTU}`"
            ));
        }
        if let Some((now, most)) = self.driver.receive_queues {
            // Amazon's driver keeps half of its queues for XDP's own sending.
            let allowed =
                (if self.driver.name == "ena" { most / 2 } else { now }).clamp(1, MAX_QUEUES.into());
            if now > allowed {
                fixes.push(format!(
                    "it has {now} queues, and XDP allows it {allowed}; run `{}`",
                    self.fewer_queues(allowed)
                ));
            }
        }
        fixes
    }

    /// Advice for when the driver refuses the program. Drivers give their reason only in the kernel's log.
    fn likely_fixes(&self) -> String {
        let name = &self.name;
        let mut fixes = Vec::from_iter((self.mtu > 1500).then(|| format!("`ip link set {name} mtu 1500`")));
        match (self.driver.name.as_str(), self.driver.receive_queues) {
            ("veth", _) => {
                fixes.push("on the far end, an MTU and a number of queues no larger than here".into())
            }
            (_, Some((now, most))) if now > most / 2 && now > 1 => {
                fixes.push(format!("`{}`", self.fewer_queues(most / 2)))
            }
            _ => {}
        }
        fixes.push(format!("`ethtool -K {name} lro off rx-gro-hw off`"));
        format!("see `dmesg`, and try {}", fixes.join(", or "))
    }

    /// Attaches the program and logs any warnings. Returns what the packet process needs to open the link's sockets.
    pub fn attach(&self, program: &mut Program, first_socket: u16, threads: usize) -> Result<LinkSpec> {
        let is_native = self.attach_in_best_mode(program)?;
        self.warnings(is_native, threads).iter().for_each(|warning| tracing::warn!("{warning}"));
        Ok(LinkSpec {
            name: self.name.clone(),
            link: self.index,
            mtu: self.mtu,
            queues: self.queues(),
            first_socket,
            is_native,
            is_bridge: self.driver.name == "bridge",
            device_ring_size: self.driver.receive_ring_size,
        })
    }

    /// Returns whether the program runs natively. A driver that has XDP and refuses the program is an error.
    fn attach_in_best_mode(&self, program: &mut Program) -> Result<bool> {
        let has = |error: &io::Error, errnos: &[Errno]| {
            Errno::from_io_error(error).is_some_and(|it| errnos.contains(&it))
        };
        // These two drivers would run the program on the links beneath, whose indexes are not in its table of ports.
        let is_stacked = ["bonding", "hv_netvsc"].contains(&self.driver.name.as_str());
        let natively =
            if is_stacked { Err(Errno::OPNOTSUPP.into()) } else { program.attach(self.index, true) };
        let (name, attached) = match natively {
            Err(error) if has(&error, &[Errno::OPNOTSUPP]) => {
                (&self.name, program.attach(self.index, false).map(|()| false))
            }
            attached => (&self.name, attached.map(|()| true)),
        };
        match attached {
            Ok(is_native) => Ok(is_native),
            Err(error) if has(&error, &[Errno::BUSY, Errno::EXIST]) => match holder::advice(self.index) {
                Some(advice) => bail!("{name} has an XDP program already, {advice}"),
                None => bail!(
                    "{name} has an XDP program already; stop what put it there, or run `ip link set {name} xdp off`"
                ),
            },
            Err(error) => {
                bail!("the driver of {name} refuses the XDP program: {error}; {}", self.likely_fixes())
            }
        }
    }

    fn warnings(&self, is_native: bool, threads: usize) -> Vec<String> {
        let name = &self.name;
        let generic = (!is_native).then(|| {
            format!(
                "{name} runs XDP generically, which is slow, and loses the oversized packets of a neighbour on this \
                 machine; in such a container or guest, run `ethtool -K LINK tso off gso off`"
            )
        });
        let tags = (self.has_vlans && self.driver.strips_vlan_tags).then(|| {
            format!("{name} hides VLAN tags from XDP, which may then take a VLAN's packets; run `ethtool -K {name} rxvlan off`")
        });
        let queues = (usize::from(self.queues()) > threads.max(MANY_QUEUES)).then(|| {
            let fix = self.fewer_queues(threads as u32);
            format!(
                "{name} has {} queues, which cost memory and must each be polled; run `{fix}`",
                self.queues()
            )
        });
        generic.into_iter().chain(tags).chain(queues).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn link(driver: &str, mtu: usize, queues: (u32, u32)) -> XdpLink {
        let driver = Driver { name: driver.into(), receive_queues: Some(queues), ..Driver::default() };
        XdpLink { name: "ens5".into(), index: 2, mtu, mac: Mac::default(), driver, has_vlans: false }
    }

    #[test]
    fn an_ena_with_its_boot_settings_gets_both_fixes() {
        let fixes = link("ena", 9001, (8, 8)).known_fixes().join("\n");
        assert!(
            fixes.contains("`ip link set ens5 mtu 3498`") && fixes.contains("`ethtool -L ens5 combined 4`")
        );
        assert!(link("ena", 3498, (4, 8)).known_fixes().is_empty());
    }

    #[test]
    fn another_driver_is_tried_first_and_advised_afterwards() {
        let link = link("gve", 1500, (8, 8));
        assert!(
            link.known_fixes().is_empty() && link.likely_fixes().contains("`ethtool -L ens5 combined 4`")
        );
    }
}
