//! Checks through sysfs whether the machine is ready for DPDK: devices, driver bindings, IOMMU, huge pages. Read-only.
//!
//! Each obstacle is reported as a message, then the indented commands that remove it. Run in order, they all work.

#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::dpdk_device::{DpdkDevice, eal_arguments};

const DEVICES: &str = "sys/bus/pci/devices";
const VFIO: &str = "vfio-pci";
const UIO: &str = "uio_pci_generic";
/// The base class of network controllers.
const NETWORK_CLASS: &str = "0x02";
/// The huge page size to recommend, because a running machine can most easily allocate it.
const USUAL_PAGE_KB: usize = 2048;

/// Everything that is missing for `devices` and `megabytes` of memory, on the machine whose `/` is `root`.
pub fn obstacles(root: &Path, devices: &[DpdkDevice], megabytes: usize, eal: &[String]) -> Vec<String> {
    let mut found: Vec<String> = Vec::new();
    let mut nics: Vec<Function> = Vec::new();
    for device in devices {
        for function in functions(root, device) {
            let title = match device.is_virtual() {
                true => format!("{}, a member of {},", function.address, device.name()),
                false => function.address.clone(),
            };
            if !function.folder.exists() {
                found.push(format!("{title} is no PCI device of this machine; {}", list_nics(root)));
            } else if !function.is_nic() {
                found.push(format!("{title} is not a network device; {}", list_nics(root)));
            } else if nics.iter().all(|nic| nic.address != function.address) {
                nics.push(function);
            }
        }
    }
    if !eal_arguments(devices, megabytes, eal).iter().any(|argument| argument == "--no-huge") {
        let nodes: BTreeSet<_> = nics.iter().filter_map(Function::numa_node).collect();
        if nodes.is_empty() {
            found.extend(huge_page_obstacle(root, None, megabytes));
        }
        found.extend(nodes.into_iter().filter_map(|node| huge_page_obstacle(root, Some(node), megabytes)));
    }
    found.extend(binding_obstacles(root, &nics));
    found
}

/// The device's NUMA node. For a bond, it is that of the first member that has one.
pub fn numa_node(root: &Path, device: &DpdkDevice) -> Option<usize> {
    functions(root, device).iter().find_map(Function::numa_node)
}

fn functions(root: &Path, device: &DpdkDevice) -> Vec<Function> {
    let with_arguments = device.pci_devices();
    with_arguments.iter().filter_map(|it| it.split(',').next()).map(|it| Function::new(root, it)).collect()
}

fn read(file: PathBuf) -> String {
    std::fs::read_to_string(file).unwrap_or_default().trim().to_owned()
}

/// The names of a folder's entries, sorted. Empty if the folder does not exist.
fn names_in(folder: PathBuf) -> Vec<String> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
    names.sort();
    names
}

fn with_commands(message: String, commands: impl IntoIterator<Item = String>) -> String {
    commands.into_iter().fold(message, |text, command| format!("{text}\n    {command}"))
}

/// A PCI function, as sysfs shows it.
struct Function {
    address: String,
    folder: PathBuf,
}

impl Function {
    fn new(root: &Path, address: &str) -> Self {
        Self { address: address.to_owned(), folder: root.join(DEVICES).join(address) }
    }

    fn read(&self, attribute: &str) -> String {
        read(self.folder.join(attribute))
    }

    fn link_target(&self, link: &str) -> Option<String> {
        Some(self.folder.join(link).read_link().ok()?.file_name()?.to_string_lossy().into_owned())
    }

    fn driver(&self) -> Option<String> {
        self.link_target("driver")
    }

    fn iommu_group(&self) -> Option<String> {
        self.link_target("iommu_group")
    }

    fn is_nic(&self) -> bool {
        self.read("class").starts_with(NETWORK_CLASS)
    }

    /// The kernel writes -1 for none.
    fn numa_node(&self) -> Option<usize> {
        self.read("numa_node").parse().ok()
    }

    /// The kernel links of this function. For virtio, sysfs puts them below an intermediate `virtioN` device.
    fn links(&self) -> Vec<String> {
        let inner = names_in(self.folder.clone()).into_iter().filter(|name| name.starts_with("virtio"));
        let folders = inner.map(|name| self.folder.join(name)).chain([self.folder.clone()]);
        folders.flat_map(|folder| names_in(folder.join("net"))).collect()
    }

    /// For a NIC that DPDK drives through its kernel driver, returns that driver and its RDMA module.
    fn bifurcated_driver(&self) -> Option<(&'static str, &'static str)> {
        match (self.read("vendor").as_str(), self.read("device").as_str()) {
            ("0x15b3", "0x1003" | "0x1004" | "0x1007") => Some(("mlx4_core", "mlx4_ib")),
            ("0x15b3", _) => Some(("mlx5_core", "mlx5_ib")),
            ("0x1414", "0x00b9" | "0x00ba") => Some(("mana", "mana_ib")),
            _ => None,
        }
    }

    /// UIO gives the NIC physical addresses, which an IOMMU that translates would refuse.
    fn is_bound_for_dpdk(&self) -> bool {
        match self.driver().as_deref() {
            Some(VFIO) => true,
            Some(UIO | "igb_uio") => !self.read("iommu_group/type").starts_with("DMA"),
            _ => false,
        }
    }

    /// Tells the user what the kernel loses when this function is unbound.
    fn unbind_effect(&self) -> String {
        match self.links().join(", ") {
            links if links.is_empty() => "the kernel loses the device".to_owned(),
            links => format!("the kernel loses the link {links}, so reach this machine by another"),
        }
    }

    fn unbind(&self) -> String {
        format!("echo {0} > /{DEVICES}/{0}/driver/unbind", self.address)
    }

    fn bind(&self, driver: &str) -> Vec<String> {
        let mut commands = vec![format!("echo {driver} > /{DEVICES}/{}/driver_override", self.address)];
        commands.extend(self.driver().map(|_| self.unbind()));
        commands.push(format!("echo {} > /sys/bus/pci/drivers_probe", self.address));
        commands
    }
}

fn list_nics(root: &Path) -> String {
    let all = names_in(root.join(DEVICES)).into_iter().map(|address| Function::new(root, &address));
    let describe = |nic: Function| match nic.links().join(", ") {
        links if links.is_empty() => nic.address,
        links => format!("{} ({links})", nic.address),
    };
    match all.filter(Function::is_nic).map(describe).collect::<Vec<_>>().join(", ") {
        nics if nics.is_empty() => "the machine has no PCI network device".to_owned(),
        nics => format!("the network devices are {nics}"),
    }
}

fn huge_page_obstacle(root: &Path, node: Option<usize>, megabytes: usize) -> Option<String> {
    const MACHINE: &str = "sys/kernel/mm/hugepages";
    // A kernel without NUMA has no folders for nodes.
    let local = node.map(|node| (node, format!("sys/devices/system/node/node{node}/hugepages")));
    let (place, folder) = match local.filter(|(_, folder)| root.join(folder).exists()) {
        Some((node, folder)) => (format!(" on NUMA node {node}"), folder),
        None => (String::new(), MACHINE.to_owned()),
    };
    let size_of = |name: &String| name.strip_prefix("hugepages-")?.strip_suffix("kB")?.parse().ok();
    let sizes: Vec<usize> = names_in(root.join(&folder)).iter().filter_map(size_of).collect();
    let Some(&page_kb) = sizes.iter().min_by_key(|size| size.abs_diff(USUAL_PAGE_KB)) else {
        return Some("the kernel has no huge pages; boot one that is built with CONFIG_HUGETLBFS".to_owned());
    };
    let count = |folder: &str, size: usize, what: &str| {
        let file = root.join(format!("{folder}/hugepages-{size}kB/{what}_hugepages"));
        read(file).parse::<usize>().unwrap_or(0)
    };
    // The kernel counts pages that another process has reserved as free, and may allocate more on demand.
    let available_kb = |&size: &usize| {
        let unreserved = count(MACHINE, size, "free").saturating_sub(count(MACHINE, size, "resv"));
        let on_demand = count(MACHINE, size, "nr_overcommit").saturating_sub(count(MACHINE, size, "surplus"));
        count(&folder, size, "free").min(unreserved).saturating_add(on_demand).saturating_mul(size)
    };
    let free_kb = sizes.iter().map(available_kb).fold(0, usize::saturating_add);
    let missing = (megabytes * 1024).saturating_sub(free_kb).div_ceil(page_kb);
    let total = count(&folder, page_kb, "nr") + missing;
    let message =
        format!("DPDK needs {megabytes} MB of huge pages{place}, and {} MB are free:", free_kb / 1024);
    let command = format!("echo {total} > /{folder}/hugepages-{page_kb}kB/nr_hugepages");
    (missing > 0).then(|| with_commands(message, [command]))
}

fn binding_obstacles(root: &Path, nics: &[Function]) -> Vec<String> {
    let mut found: Vec<_> = nics.iter().filter_map(bifurcated_driver_obstacle).collect();
    let exclusive: Vec<_> = nics.iter().filter(|nic| nic.bifurcated_driver().is_none()).collect();
    let vfio_needs_iommu = read(root.join("sys/module/vfio/parameters/enable_unsafe_noiommu_mode")) != "Y";
    let best_driver =
        |nic: &Function| if nic.iommu_group().is_none() && vfio_needs_iommu { UIO } else { VFIO };
    let unready = exclusive.iter().filter(|nic| !nic.is_bound_for_dpdk());
    let rebinds: Vec<_> = unready.map(|nic| (nic, best_driver(nic))).collect();

    let drivers: BTreeSet<_> = rebinds.iter().map(|(_, driver)| *driver).collect();
    if drivers.contains(UIO) {
        found.push(no_iommu_obstacle(root));
    }
    for driver in drivers.iter().filter(|driver| !root.join("sys/bus/pci/drivers").join(driver).exists()) {
        found.push(with_commands(format!("{driver} is not loaded:"), [format!("modprobe {driver}")]));
    }
    found.extend(rebinds.iter().map(|(nic, driver)| wrong_driver_obstacle(nic, driver)));

    let mut groups = BTreeSet::new();
    let may_use_vfio = |nic: &Function| !nic.is_bound_for_dpdk() || nic.driver().as_deref() == Some(VFIO);
    for nic in exclusive.iter().filter(|nic| may_use_vfio(nic)) {
        if nic.iommu_group().is_some_and(|group| groups.insert(group)) {
            let members = names_in(nic.folder.join("iommu_group/devices"));
            let others =
                members.iter().filter(|member| exclusive.iter().all(|ours| ours.address != **member));
            found.extend(others.filter_map(|member| group_obstacle(nic, &Function::new(root, member))));
        }
    }
    found
}

fn bifurcated_driver_obstacle(nic: &Function) -> Option<String> {
    let (driver, rdma) = nic.bifurcated_driver()?;
    let address = &nic.address;
    let load = format!("modprobe -a {driver} {rdma} ib_uverbs");
    if nic.driver().as_deref() != Some(driver) {
        // In this order the commands work both if the driver is loaded already and if it claims the device on loading.
        let commands = nic.bind(driver).into_iter().chain([load]);
        let message =
            format!("{address} must be bound to {driver}, as DPDK works through that kernel driver:");
        return Some(with_commands(message, commands));
    }
    let message =
        format!("{address} needs no binding, but DPDK reaches it through RDMA, which is not loaded:");
    (!nic.folder.join("infiniband_verbs").exists()).then(|| with_commands(message, [load]))
}

fn wrong_driver_obstacle(nic: &Function, wanted: &str) -> String {
    let state = match nic.driver().as_deref() {
        None => "no driver".to_owned(),
        Some(uio @ (UIO | "igb_uio")) => format!("{uio}, which cannot work while the IOMMU translates"),
        Some(driver) => format!("the kernel's driver {driver}; if DPDK takes it, {}", nic.unbind_effect()),
    };
    let address = &nic.address;
    let message =
        format!("{address} is bound to {state}. Use `dpdk-devbind.py --bind {wanted} {address}`, or:");
    with_commands(message, nic.bind(wanted))
}

/// VFIO opens an IOMMU group only if no other device in it is bound to a kernel driver that may do DMA.
fn group_obstacle(nic: &Function, member: &Function) -> Option<String> {
    let is_harmless = |driver: &str| ["pcieport", "pci-stub"].contains(&driver) || driver.contains("vfio");
    let driver = member.driver().filter(|driver| !is_harmless(driver))?;
    let message = format!(
        "{} shares its IOMMU group with {}, which is bound to {driver}. Move the NIC to another slot, \
         or unbind that one too; then {}:",
        nic.address,
        member.address,
        member.unbind_effect()
    );
    Some(with_commands(message, [member.unbind()]))
}

fn no_iommu_obstacle(root: &Path) -> String {
    let cpu = read(root.join("proc/cpuinfo"));
    let remedy = if cpu.contains("GenuineIntel") {
        "Turn on VT-d in the firmware, and boot with `intel_iommu=on iommu=pt` on the kernel's command line"
    } else if cpu.contains("AuthenticAMD") {
        "Turn on AMD-Vi in the firmware, and boot with `iommu=pt` and without `amd_iommu=off` on the \
         kernel's command line"
    } else {
        "Turn it on in the firmware"
    };
    format!(
        "there is no IOMMU, which {VFIO} needs. {remedy}.\n\
         Where there can be none, as on most cloud machines, the commands below use {UIO}; some kernels \
         also offer `modprobe vfio enable_unsafe_noiommu_mode=1`. Either way nothing confines the NIC, so a \
         fault in it or in Lanegate can overwrite any memory."
    )
}
