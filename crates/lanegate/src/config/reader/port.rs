//! The checks on a `[Port]` section as a whole.

use super::Lines;
use crate::config::keys::PortDraft;
use crate::config::problem::Problems;
use crate::config::schema::{Key, Property};
use crate::config::values::Parsed;
use crate::config::{Driver, Port};

const MAX_PORTS: usize = 32;
/// A port may have this many addresses, this many routes and this many neighbours.
const MAX_ENTRIES: usize = 4096;

impl PortDraft {
    pub(super) fn check_size(&self) -> Parsed<()> {
        let most = self.addresses.len().max(self.routes.len()).max(self.neighbours.len());
        if most > MAX_ENTRIES { Err(format!("the limit is {MAX_ENTRIES} for one port")) } else { Ok(()) }
    }

    pub(super) fn finish(self, earlier_ports: usize, lines: &Lines, problems: &mut Problems) -> Option<Port> {
        if earlier_ports == MAX_PORTS {
            problems.error(lines.header, format!("the limit is {MAX_PORTS} ports"));
            return None;
        }
        let required: &[_] = match self.is_xdp {
            None => &[(Port::Driver, "xdp"), (Port::Device, "eth0")],
            Some(true) => &[(Port::Device, "eth0")],
            Some(false) if self.host_link.is_some() => &[(Port::Device, "0000:03:00.0")],
            Some(false) => &[(Port::Device, "0000:03:00.0"), (Port::Address, "198.51.100.2/24")],
        };
        for (key, example) in required.iter().filter(|(key, _)| !lines.keys.contains_key(key)) {
            let message = format!("this port has no {key}; add a line like `{key} = {example}`");
            problems.error(lines.header, message);
        }
        let (name, device, tuning) = (self.name.clone(), self.device.clone()?, self.tuning);
        if self.is_xdp? {
            refuse_dpdk_keys("an XDP port", |_| true, lines, problems);
            if let Some(line) = lines.keys.get(Port::HostLink) {
                problems.error(*line, "an XDP port shares its Device with the host already; remove the line");
            }
        } else if let Some(line) = lines.keys.get(Port::ZeroCopy) {
            problems.error(*line, "ZeroCopy is for XDP ports; remove the line");
        }
        if self.is_xdp == Some(false) && self.host_link.is_some() {
            let is_mirrored =
                |key: &str| [Port::Address, Port::Gateway, Port::Route, Port::Neighbor].contains(&key);
            refuse_dpdk_keys("a port with a HostLink", is_mirrored, lines, problems);
        }
        let report = |error| problems.error(lines.of(Port::Device), format!("Device: {error}"));
        let driver = self.into_driver(&device).map_err(report).ok()?;
        let name = name.unwrap_or_else(|| match &driver {
            Driver::Xdp { link, .. } => link.clone(),
            Driver::Dpdk { host_link: Some(link), .. } => link.name.clone(),
            Driver::Dpdk { .. } => format!("port{earlier_ports}"),
        });
        Some(Port { name, driver, tuning })
    }
}

fn refuse_dpdk_keys(
    subject: &str,
    is_refused: impl Fn(&str) -> bool,
    lines: &Lines,
    problems: &mut Problems,
) {
    for Key { name, properties, .. } in Port::KEYS.iter().filter(|key| is_refused(key.name)) {
        for property in *properties {
            if let (Property::DpdkOnly(command), Some(line)) = (property, lines.keys.get(name)) {
                let advice = format!("remove the line, and set it with `{command}`");
                problems.error(*line, format!("{subject} takes its {name} from the kernel; {advice}"));
            }
        }
    }
}
