//! Parses DPDK device names and builds the EAL's arguments. It needs no DPDK, so any build can check a configuration.

use std::fmt;
use std::str::FromStr;

/// A PCI address, the UUID of a VMBus device or a virtual device, with the driver's arguments after a comma.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DpdkDevice {
    name: String,
    arguments: String,
}

/// Parses a PCI address into the long form `0000:03:00.0`, which DPDK uses as the port's name.
fn pci_address(text: &str) -> Option<String> {
    let (rest, function) = text.split_once('.')?;
    let hex = |part: &str, max: u32| {
        let is_all_digits = part.bytes().all(|digit| digit.is_ascii_hexdigit());
        u32::from_str_radix(part, 16).ok().filter(|value| is_all_digits && *value <= max)
    };
    let (domain, bus, slot) = match *rest.split(':').collect::<Vec<_>>() {
        [bus, slot] => ("0", bus, slot),
        [domain, bus, slot] => (domain, bus, slot),
        _ => return None,
    };
    let [domain, bus, slot, function] =
        [hex(domain, u32::MAX)?, hex(bus, 255)?, hex(slot, 31)?, hex(function, 7)?];
    Some(format!("{domain:04x}:{bus:02x}:{slot:02x}.{function}"))
}

fn is_uuid(text: &str) -> bool {
    text.split('-').map(str::len).eq([8, 4, 4, 4, 12])
        && text.bytes().all(|it| it == b'-' || it.is_ascii_hexdigit())
}

impl DpdkDevice {
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn is_virtual(&self) -> bool {
        self.name.starts_with("net_")
    }

    /// The synthetic NIC of Hyper-V and Azure.
    pub fn is_vmbus(&self) -> bool {
        is_uuid(&self.name)
    }

    /// Whether frames come from hardware: the device is a NIC, or a bond of NICs.
    pub fn is_nic(&self) -> bool {
        self.is_vmbus() || !self.pci_devices().is_empty()
    }

    pub fn argument(&self, wanted: &str) -> impl Iterator<Item = &str> {
        let pairs = self.arguments.split(',').filter_map(|pair| pair.split_once('='));
        pairs.filter(move |(key, _)| *key == wanted).map(|(_, value)| value)
    }

    fn has(&self, key: &str, value: &str) -> bool {
        self.argument(key).any(|it| it == value)
    }

    /// The Unix socket on which a virtual device listens. Without root, the driver cannot remove it on closing.
    pub fn listening_socket(&self) -> Option<&str> {
        let key = match &self.name {
            name if name.contains("_vhost") && !self.has("client", "1") => "iface",
            name if name.contains("virtio_user") && self.has("server", "1") => "path",
            _ if self.is_memif_server() && self.has("socket-abstract", "no") => "socket",
            _ => return None,
        };
        self.argument(key).next()
    }

    pub fn is_memif(&self) -> bool {
        self.name.starts_with("net_memif")
    }

    fn is_memif_server(&self) -> bool {
        self.is_memif() && (self.has("role", "server") || self.has("role", "master"))
    }

    pub fn is_memif_client(&self) -> bool {
        self.is_memif() && !self.is_memif_server()
    }

    /// Only a memif client can be zero-copy: a server ignores the argument.
    pub fn is_zero_copy_memif(&self) -> bool {
        self.is_memif_client() && self.has("zero-copy", "yes")
    }

    pub fn is_bond(&self) -> bool {
        self.name.starts_with("net_bonding")
    }

    pub fn is_lacp_bond(&self) -> bool {
        self.is_bond() && self.has("mode", "4")
    }

    /// In this mode, DPDK does not tell which frames a full member has left unsent.
    pub fn is_adaptive_bond(&self) -> bool {
        self.is_bond() && self.has("mode", "6")
    }

    /// The names of a bond's members.
    pub fn members(&self) -> impl Iterator<Item = String> {
        let names = self.argument("slave").chain(self.argument("member"));
        names.map(|name| pci_address(name).unwrap_or_else(|| name.to_owned()))
    }

    /// The kernel's links that an af_packet device uses.
    pub fn kernel_links(&self) -> impl Iterator<Item = &str> {
        self.argument("iface").filter(|_| self.is_af_packet())
    }

    /// The af_packet driver takes the MTU of its kernel link, and refuses to set a larger one.
    pub fn is_af_packet(&self) -> bool {
        self.name.starts_with("net_af_packet")
    }

    /// Adds the arguments that af_packet needs for this MTU and number of queues, unless the user gave them. That
    /// driver fixes its queues at creation, and truncates packets that exceed its ring's frame size.
    pub fn sized_for(&self, mtu: usize, buffer_len: usize, queues: u16) -> Self {
        let lacks = |key: &str| self.is_af_packet() && self.argument(key).next().is_none();
        let mut arguments = self.arguments.clone();
        if mtu > 1900 && lacks("framesz") {
            arguments += &format!(",framesz={buffer_len},blocksz={}", 64 * buffer_len);
        }
        if queues > 1 && lacks("qpairs") {
            arguments += &format!(",qpairs={queues}");
        }
        Self { name: self.name.clone(), arguments }
    }

    /// The PCI devices that DPDK must claim for this device, with their arguments: itself, or a bond's members.
    pub fn pci_devices(&self) -> Vec<String> {
        match pci_address(&self.name) {
            Some(_) => vec![self.to_string()],
            None => self.members().filter_map(|name| pci_address(&name)).collect(),
        }
    }
}

impl FromStr for DpdkDevice {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let mut parts = text.split(',').map(str::trim);
        let name = parts.next().unwrap_or_default();
        let is_virtual =
            name.starts_with("net_") && name.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'_');
        let name = match name {
            _ if is_virtual => name.to_owned(),
            _ if is_uuid(name) => name.to_ascii_lowercase(),
            _ => pci_address(name).ok_or(())?,
        };
        let arguments = parts.filter(|part| !part.is_empty()).collect::<Vec<_>>().join(",");
        if text.contains('\0') { Err(()) } else { Ok(Self { name, arguments }) }
    }
}

impl fmt::Display for DpdkDevice {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}{}{}", self.name, if self.arguments.is_empty() { "" } else { "," }, self.arguments)
    }
}

/// The arguments of `rte_eal_init`. DPDK claims only the named PCI devices, and without a NIC it needs no huge pages.
/// With one, it takes that much memory on each of the NUMA `nodes`, if they are known.
pub fn eal_arguments(
    devices: &[DpdkDevice],
    memory_megabytes: usize,
    nodes: &[usize],
    extra: &[String],
) -> Vec<String> {
    let mut arguments = vec!["--no-telemetry".to_owned(), "--log-level=*:error".to_owned()];
    let pci_devices: Vec<_> = devices.iter().flat_map(DpdkDevice::pci_devices).collect();
    let has_extra =
        |starts: &[&str]| extra.iter().any(|argument| starts.iter().any(|it| argument.starts_with(it)));
    let has_nic = devices.iter().any(DpdkDevice::is_nic);
    // A VMBus device's virtual function is named only among the extra arguments.
    if pci_devices.is_empty() && !(has_nic && has_extra(&["--allow", "-a"])) {
        arguments.push("--no-pci".into());
    }
    let memory = ["-m".to_owned(), memory_megabytes.to_string()];
    // DPDK refuses `--no-huge` beside `--in-memory`.
    if has_extra(&["--no-huge"]) || !has_nic && !has_extra(&["--in-memory", "--huge", "--socket-mem"]) {
        arguments.extend(["--no-huge", "--no-shconf"].map(String::from).into_iter().chain(memory));
    } else {
        arguments.push("--in-memory".into());
        // A driver allocates after a reset, and a bond when a member's link comes up. By then the process is confined,
        // and could not map more memory for a NIC, so it takes all at the start.
        if has_nic && !has_extra(&["-m", "--socket-mem", "--numa-mem"]) {
            let on = |node| if nodes.contains(&node) { memory_megabytes } else { 0 }.to_string();
            match nodes.iter().max() {
                Some(&last) => {
                    arguments.push(format!("--socket-mem={}", Vec::from_iter((0..=last).map(on)).join(",")))
                }
                None => arguments.extend(memory),
            }
        }
    }
    let vmbus_devices = devices.iter().filter(|device| device.is_vmbus());
    arguments.extend(vmbus_devices.map(|device| format!("--allow={device}")));
    arguments.extend(pci_devices.iter().map(|device| format!("--allow={device}")));
    arguments
        .extend(devices.iter().filter(|device| device.is_virtual()).map(|device| format!("--vdev={device}")));
    arguments.extend_from_slice(extra);
    arguments
}

#[cfg(test)]
mod tests {
    use super::*;

    fn arguments(devices: &[&str]) -> String {
        let devices: Vec<_> = devices.iter().map(|device| device.parse().unwrap()).collect();
        eal_arguments(&devices, 64, &[], &[])[2..].join(" ")
    }

    #[test]
    fn virtual_devices_leave_the_pci_bus_and_huge_pages_alone() {
        let expected = "--no-pci --no-huge --no-shconf -m 64 --vdev=net_af_packet0,iface=eth1";
        assert_eq!(arguments(&["net_af_packet0, iface=eth1"]), expected);
    }

    #[test]
    fn only_named_pci_devices_are_taken() {
        assert_eq!(
            arguments(&["3:0A.1,x=1", "net_bonding0,slave=04:00.0,member=0001:04:00.1"]),
            "--in-memory -m 64 --allow=0000:03:0a.1,x=1 --allow=0000:04:00.0 --allow=0001:04:00.1 \
             --vdev=net_bonding0,slave=04:00.0,member=0001:04:00.1"
        );
    }

    #[test]
    fn a_vmbus_device_gets_huge_pages_and_the_pci_bus_only_for_its_virtual_function() {
        let uuid = "000d3a6e-4548-000d-3a6e-4548000d3a6e";
        assert_eq!(arguments(&[&uuid.to_uppercase()]), format!("--no-pci --in-memory -m 64 --allow={uuid}"));
        let with_function =
            eal_arguments(&[uuid.parse().unwrap()], 64, &[1], &["--allow=7870:00:00.0".into()]);
        assert_eq!(
            with_function[2..].join(" "),
            format!("--in-memory --socket-mem=0,64 --allow={uuid} --allow=7870:00:00.0")
        );
    }

    #[test]
    fn only_a_memif_client_is_zero_copy() {
        for (role, expected) in
            [("", true), ("role=client", true), ("role=server", false), ("role=master", false)]
        {
            let device: DpdkDevice = format!("net_memif0,zero-copy=yes,{role}").parse().unwrap();
            assert_eq!(device.is_zero_copy_memif(), expected, "{role}");
        }
    }

    #[test]
    fn other_names_are_refused() {
        for name in ["", "eth0", "03:00", "03:20.0", "03:00.8", "+3:00.0", "net_a b", "net_null0,\0"] {
            assert_eq!(name.parse::<DpdkDevice>(), Err(()), "{name}");
        }
    }
}
