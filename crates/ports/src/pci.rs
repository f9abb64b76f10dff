//! Checks through sysfs whether the machine is ready for DPDK: devices, driver bindings, IOMMU, huge pages. Read-only.
//!
//! Each obstacle is reported as a message, then the indented commands that remove it. Run in order, they work,
//! unless they show that the kernel lacks something.

mod huge_pages;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use rustix::thread::{CpuSet, sched_getaffinity};

use crate::dpdk_device::{DpdkDevice, eal_arguments};
use crate::nics::{self, Binding, Nic};

const DEVICES: &str = "sys/bus/pci/devices";
const VFIO: &str = "vfio-pci";
const UIO: &str = "uio_pci_generic";
/// DPDK's own module, which is no part of the kernel.
const IGB_UIO: &str = "igb_uio";
/// The base class of network controllers.
const NETWORK_CLASS: &str = "0x02";
const NO_IOMMU_MODE: &str = "sys/module/vfio/parameters/enable_unsafe_noiommu_mode";
const VMBUS_UIO: &str = "uio_hv_generic";
/// The VMBus class of network devices.
const NETVSC_CLASS: &str = "f8615163-df3e-46c5-913f-f2d2f965ed0e";

/// Everything that is missing for `devices` and `megabytes` of memory, on the machine whose `/` is `root`. `cpu` is the
/// [`main_cpu`].
pub fn obstacles(
    root: &Path,
    devices: &[DpdkDevice],
    megabytes: usize,
    cpu: usize,
    eal: &[String],
) -> Vec<String> {
    let mut found: Vec<String> = Vec::new();
    let mut nics: Vec<Function> = Vec::new();
    for device in devices {
        if device.is_adaptive_bond() {
            found.push(format!(
                "{} has mode 6, in which DPDK corrupts buffers; use 1 (active-backup), 2 (XOR) or 4 (LACP)",
                device.name()
            ));
        }
        found.extend(device.is_vmbus().then(|| vmbus_obstacle(root, device.name())).flatten());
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
    if !eal_arguments(devices, megabytes, &[], eal).iter().any(|argument| argument == "--no-huge") {
        let nodes = memory_nodes(root, devices, cpu);
        if nodes.is_empty() {
            found.extend(huge_pages::obstacle(root, None, megabytes));
        }
        found.extend(nodes.into_iter().filter_map(|node| huge_pages::obstacle(root, Some(node), megabytes)));
    }
    found.extend(binding_obstacles(root, &nics));
    found
}

/// The device's NUMA node. For a bond, it is that of the first member that has one.
pub fn numa_node(root: &Path, device: &DpdkDevice) -> Option<usize> {
    functions(root, device).iter().find_map(Function::numa_node)
}

/// What we know of the device, or of a bond's first member.
pub fn nic(root: &Path, device: &DpdkDevice) -> Option<&'static Nic> {
    if device.is_vmbus() {
        nics::of_dpdk_driver("net_netvsc")
    } else {
        functions(root, device).first()?.nic()
    }
}

pub fn allowed_cpus() -> Vec<usize> {
    let set = sched_getaffinity(None).unwrap_or_default();
    (0..CpuSet::MAX_CPU).filter(|cpu| set.is_set(*cpu)).collect()
}

/// `None` on a machine with one node, where it does not matter.
fn node_of_cpu(root: &Path, cpu: usize) -> Option<usize> {
    let node_in = |folder: &str| {
        names_in(root.join(folder)).into_iter().filter_map(|name| name.strip_prefix("node")?.parse().ok())
    };
    node_in("sys/devices/system/node").nth(1)?;
    node_in(&format!("sys/devices/system/cpu/cpu{cpu}")).next()
}

/// The NUMA nodes on which DPDK needs memory: those of the NICs, and that of the [`main_cpu`].
pub fn memory_nodes(root: &Path, devices: &[DpdkDevice], cpu: usize) -> Vec<usize> {
    let of_nics = devices.iter().flat_map(|device| functions(root, device)).filter_map(|it| it.numa_node());
    of_nics.chain(node_of_cpu(root, cpu)).collect::<BTreeSet<_>>().into_iter().collect()
}

/// The CPU for DPDK's main lcore. DPDK keeps data of its own on that CPU's NUMA node, so it should be the NICs'.
pub fn main_cpu(root: &Path, devices: &[DpdkDevice], allowed: &[usize]) -> usize {
    let node = devices.iter().find_map(|device| numa_node(root, device));
    let near = node.and_then(|node| allowed.iter().find(|cpu| node_of_cpu(root, **cpu) == Some(node)));
    near.or(allowed.first()).copied().unwrap_or(0)
}

fn vmbus_obstacle(root: &Path, uuid: &str) -> Option<String> {
    let device = Function { address: uuid.into(), folder: root.join("sys/bus/vmbus/devices").join(uuid) };
    if !device.folder.exists() {
        return Some(format!(
            "{uuid} is no VMBus device of this machine; see `readlink /sys/class/net/*/device`"
        ));
    }
    let drivers = "/sys/bus/vmbus/drivers";
    let mut commands = vec![format!("modprobe {VMBUS_UIO}")];
    // The kernel refuses a class that the driver knows already.
    commands.push(format!("echo {NETVSC_CLASS} > {drivers}/{VMBUS_UIO}/new_id || true"));
    commands.extend(device.driver().map(|driver| format!("echo {uuid} > {drivers}/{driver}/unbind")));
    commands.push(format!("echo {uuid} > {drivers}/{VMBUS_UIO}/bind"));
    let message = format!("{uuid} must be bound to {VMBUS_UIO}; then {}:", device.unbind_effect());
    (device.driver().as_deref() != Some(VMBUS_UIO)).then(|| with_commands(message, commands))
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

    fn nic(&self) -> Option<&'static Nic> {
        let id = |attribute| u16::from_str_radix(self.read(attribute).strip_prefix("0x")?, 16).ok();
        nics::of_pci_id(id("vendor")?, id("device")?)
    }

    fn binding(&self) -> Binding {
        self.nic().unwrap_or(&nics::OTHER).binding
    }

    /// For a NIC that DPDK drives through its kernel driver, returns that driver and its RDMA module.
    fn bifurcated_driver(&self) -> Option<(&'static str, &'static str)> {
        if let Binding::Bifurcated { driver, rdma } = self.binding() { Some((driver, rdma)) } else { None }
    }

    /// UIO gives the NIC physical addresses, which an IOMMU that translates would refuse.
    fn is_bound_for_dpdk(&self) -> bool {
        match self.driver().as_deref() {
            Some(VFIO) => true,
            Some(UIO) if self.binding() == Binding::NotGenericUio => false,
            Some(UIO | IGB_UIO) => !self.read("iommu_group/type").starts_with("DMA"),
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

fn binding_obstacles(root: &Path, nics: &[Function]) -> Vec<String> {
    let mut found: Vec<_> = nics.iter().filter_map(bifurcated_driver_obstacle).collect();
    let exclusive: Vec<_> = nics.iter().filter(|nic| nic.bifurcated_driver().is_none()).collect();
    let vfio_needs_iommu = read(root.join(NO_IOMMU_MODE)) != "Y";
    let lacks_iommu = |nic: &Function| nic.iommu_group().is_none() && vfio_needs_iommu;
    let lacks_no_iommu_mode = root.join("sys/module/vfio").exists() && !root.join(NO_IOMMU_MODE).exists();
    let best_driver = |nic: &Function| match nic.binding() {
        _ if !lacks_iommu(nic) => VFIO,
        Binding::NotGenericUio if lacks_no_iommu_mode => IGB_UIO,
        Binding::NotGenericUio => VFIO,
        _ => UIO,
    };
    let unready = exclusive.iter().filter(|nic| !nic.is_bound_for_dpdk());
    let rebinds: Vec<_> = unready.map(|nic| (nic, best_driver(nic))).collect();

    let drivers: BTreeSet<_> = rebinds.iter().map(|(_, driver)| *driver).collect();
    let unconfined: Vec<_> =
        rebinds.iter().filter(|(nic, _)| lacks_iommu(nic)).map(|(_, driver)| *driver).collect();
    let most_demanding = [VFIO, IGB_UIO, UIO].into_iter().find(|driver| unconfined.contains(driver));
    found.extend(most_demanding.map(|driver| no_iommu_obstacle(root, driver)));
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
        Some(UIO) if nic.binding() == Binding::NotGenericUio => format!("{UIO}, which cannot drive it"),
        Some(uio @ (UIO | IGB_UIO)) => format!("{uio}, which cannot work while the IOMMU translates"),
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

fn no_iommu_obstacle(root: &Path, driver: &str) -> String {
    let cpu = read(root.join("proc/cpuinfo"));
    let remedy = if cpu.contains("GenuineIntel") {
        "Turn on VT-d in the firmware, and boot with `intel_iommu=on iommu=pt` on the kernel's command line"
    } else if cpu.contains("AuthenticAMD") {
        "Turn on AMD-Vi in the firmware, and boot with `iommu=pt` and without `amd_iommu=off` on the \
         kernel's command line"
    } else {
        "Turn it on in the firmware"
    };
    let means = match driver {
        VFIO => {
            "VFIO's no-IOMMU mode. If the kernel lacks that, the `echo` fails, and the next check advises igb_uio"
        }
        IGB_UIO => "igb_uio, which Debian has in the package dpdk-kmods-dkms",
        _ => driver,
    };
    let message = format!(
        "there is no IOMMU, which {VFIO} needs. {remedy}.\n\
         Where there can be none, as on most cloud machines, the commands below use {means}. Then nothing \
         confines the NIC, so a fault in it or in Lanegate can overwrite any memory."
    );
    let commands = ["modprobe vfio".to_owned(), format!("echo 1 > /{NO_IOMMU_MODE}")];
    with_commands(message, commands.into_iter().filter(|_| driver == VFIO))
}
