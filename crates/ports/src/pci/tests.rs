//! The readiness checks, against a fake sysfs in a temporary folder.

use std::fs;
use std::os::unix::fs::symlink;

use tempfile::TempDir;

use super::*;

const NIC: &str = "0000:03:00.0";
const OTHER: &str = "0000:03:00.1";
const PAGES: &str = "sys/kernel/mm/hugepages";

struct Machine(TempDir);

impl Machine {
    /// A machine with all that [`NIC`] and 64 MB of huge pages need.
    fn ready() -> Self {
        let machine = Self(tempfile::tempdir().unwrap());
        machine.write("sys/bus/pci/drivers/vfio-pci/bind", "");
        machine.pages(PAGES, 2048, 32, 32);
        machine.add(NIC, "0x020000", Some(VFIO), Some(7));
        machine
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, text: &str) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), format!("{text}\n")).unwrap();
    }

    fn set(&self, address: &str, attribute: &str, text: &str) {
        self.write(&format!("{DEVICES}/{address}/{attribute}"), text);
    }

    fn pages(&self, folder: &str, size: usize, total: usize, free: usize) {
        self.write(&format!("{folder}/hugepages-{size}kB/nr_hugepages"), &total.to_string());
        self.write(&format!("{folder}/hugepages-{size}kB/free_hugepages"), &free.to_string());
    }

    /// Replaces any device at that address.
    fn add(&self, address: &str, class: &str, driver: Option<&str>, group: Option<u32>) {
        let folder = self.path(DEVICES).join(address);
        let _ = fs::remove_dir_all(&folder);
        self.set(address, "class", class);
        self.set(address, "numa_node", "-1");
        if let Some(driver) = driver {
            symlink(format!("../../drivers/{driver}"), folder.join("driver")).unwrap();
        }
        if let Some(group) = group.map(|number| format!("sys/kernel/iommu_groups/{number}")) {
            self.write(&format!("{group}/devices/{address}"), "");
            symlink(self.path(&group), folder.join("iommu_group")).unwrap();
        }
    }

    fn obstacles_for(&self, devices: &[&str], eal: &[&str]) -> Vec<String> {
        let devices: Vec<_> = devices.iter().map(|device| device.parse().unwrap()).collect();
        obstacles(self.0.path(), &devices, 64, 0, &eal.iter().map(|it| it.to_string()).collect::<Vec<_>>())
    }

    /// Asserts that [`NIC`] has one obstacle for each text in `expected`, and that it contains that text.
    #[track_caller]
    fn expect(&self, expected: &[&str]) -> Vec<String> {
        let found = self.obstacles_for(&[NIC], &[]);
        assert_says(&found, expected);
        found
    }
}

#[track_caller]
fn assert_says(found: &[String], expected: &[&str]) {
    let agree = found.iter().zip(expected).all(|(found, expected)| found.contains(expected));
    assert!(agree && found.len() == expected.len(), "{found:#?}");
}

fn commands(obstacles: &[String]) -> Vec<&str> {
    obstacles.iter().flat_map(|it| it.lines()).filter_map(|line| line.strip_prefix("    ")).collect()
}

#[test]
fn a_prepared_machine_has_no_obstacles() {
    assert_says(&Machine::ready().obstacles_for(&["03:00.0,x=1", "net_tap0"], &[]), &[]);
}

#[test]
fn every_obstacle_is_named_with_commands_in_working_order() {
    let machine = Machine::ready();
    fs::remove_dir_all(machine.path("sys/bus/pci/drivers")).unwrap();
    machine.pages(PAGES, 2048, 10, 4);
    machine.add(NIC, "0x020000", Some("virtio-pci"), Some(7));
    machine.set(NIC, "virtio2/net/ens3/mtu", "1500");
    let found = machine.expect(&[
        "64 MB of huge pages, and 8 MB are free",
        "vfio-pci is not loaded",
        "driver virtio-pci; if DPDK takes it, the kernel loses the link ens3",
    ]);
    let expected = [
        "echo 38 > /sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages",
        "modprobe vfio-pci",
        "echo vfio-pci > /sys/bus/pci/devices/0000:03:00.0/driver_override",
        "echo 0000:03:00.0 > /sys/bus/pci/devices/0000:03:00.0/driver/unbind",
        "echo 0000:03:00.0 > /sys/bus/pci/drivers_probe",
    ];
    assert_eq!(commands(&found), expected);
}

#[test]
fn a_wrong_address_gets_a_list_of_nics_and_no_commands() {
    let machine = Machine::ready();
    machine.set(NIC, "net/eth0/mtu", "1500");
    machine.add(OTHER, "0x010802", Some("nvme"), Some(8));
    let expected = [
        "0000:09:00.0 is no PCI device of this machine; the network devices are 0000:03:00.0 (eth0)",
        "0000:03:00.1 is not a network device; the network devices are 0000:03:00.0 (eth0)",
    ];
    assert_eq!(machine.obstacles_for(&["09:00.0", OTHER], &[]), expected);
}

#[test]
fn a_device_without_a_driver_gets_no_unbind_command() {
    let machine = Machine::ready();
    machine.add(NIC, "0x020000", None, Some(7));
    let found = machine.expect(&["no driver. Use `dpdk-devbind.py --bind vfio-pci 0000:03:00.0`"]);
    assert!(!found[0].contains("unbind"));
}

#[test]
fn some_nics_stay_with_the_kernels_driver() {
    for (vendor, device, driver, rdma) in [
        ("0x15b3", "0x1007", "mlx4_core", "mlx4_ib"),
        ("0x15b3", "0x1017", "mlx5_core", "mlx5_ib"),
        ("0x1414", "0x00ba", "mana", "mana_ib"),
    ] {
        let machine = Machine::ready();
        for (bound, advice) in [(VFIO, format!("echo {driver} >")), (driver, format!("{rdma} ib_uverbs"))] {
            machine.add(NIC, "0x020000", Some(bound), None);
            machine.set(NIC, "vendor", vendor);
            machine.set(NIC, "device", device);
            machine.expect(&[&advice]);
        }
        machine.set(NIC, "infiniband_verbs/uverbs0/dev", "231:192");
        machine.expect(&[]);
    }
}

#[test]
fn without_an_iommu_the_advice_is_to_enable_it_or_use_uio() {
    let machine = Machine::ready();
    machine.add(NIC, "0x020000", Some("e1000"), None);
    for (vendor, remedy) in [("GenuineIntel", "intel_iommu=on"), ("AuthenticAMD", "AMD-Vi"), ("", "firmware")]
    {
        machine.write("proc/cpuinfo", &format!("vendor_id\t: {vendor}"));
        let found = machine.expect(&[remedy, "modprobe uio_pci_generic", "echo uio_pci_generic >"]);
        assert!(found[0].contains("overwrite any memory"));
    }
    machine.write("sys/module/vfio/parameters/enable_unsafe_noiommu_mode", "Y");
    machine.expect(&["echo vfio-pci >"]);
}

#[test]
fn ena_and_virtual_functions_get_vfio_without_an_iommu() {
    for (vendor, device) in
        [("0x1d0f", "0xec20"), ("0x8086", "0x154c"), ("0x8086", "0x10ed"), ("0x1ae0", "0x0042")]
    {
        let machine = Machine::ready();
        for driver in ["kernels", UIO, "igb_uio"] {
            machine.add(NIC, "0x020000", Some(driver), None);
            machine.set(NIC, "vendor", vendor);
            machine.set(NIC, "device", device);
            if driver == "igb_uio" {
                machine.expect(&[]);
            } else {
                let found = machine.expect(&["no-IOMMU mode", "echo vfio-pci >"]);
                assert_eq!(commands(&found)[..2], ["modprobe vfio", &format!("echo 1 > /{NO_IOMMU_MODE}")]);
            }
        }
    }
}

#[test]
fn a_kernel_without_the_no_iommu_mode_leaves_ena_only_igb_uio() {
    let machine = Machine::ready();
    machine.add(NIC, "0x020000", Some("ena"), None);
    machine.set(NIC, "vendor", "0x1d0f");
    machine.set(NIC, "device", "0xec20");
    machine.write("sys/module/vfio/refcnt", "0");
    machine.expect(&["dpdk-kmods-dkms", "modprobe igb_uio", "echo igb_uio >"]);
}

#[test]
fn a_vmbus_device_must_be_bound_to_its_uio_driver() {
    let (machine, uuid) = (Machine::ready(), "000d3a6e-4548-000d-3a6e-4548000d3a6e");
    assert_says(&machine.obstacles_for(&[uuid], &[]), &["is no VMBus device"]);
    let (folder, driver) = (format!("sys/bus/vmbus/devices/{uuid}"), |name| format!("../../drivers/{name}"));
    machine.write(&format!("{folder}/net/eth1/mtu"), "1500");
    let link = machine.path(&folder).join("driver");
    symlink(driver("hv_netvsc"), &link).unwrap();
    let found = machine.obstacles_for(&[uuid], &[]);
    assert_says(&found, &["the kernel loses the link eth1"]);
    assert_eq!(commands(&found)[2], format!("echo {uuid} > /sys/bus/vmbus/drivers/hv_netvsc/unbind"));
    fs::remove_file(&link).and_then(|()| symlink(driver(VMBUS_UIO), &link)).unwrap();
    assert_says(&machine.obstacles_for(&[uuid], &[]), &[]);
}

#[test]
fn the_main_lcore_is_on_the_nics_node_or_else_needs_pages_on_its_own() {
    let (machine, devices) = (Machine::ready(), [NIC.parse().unwrap()]);
    machine.set(NIC, "numa_node", "1");
    for (cpu, node) in [(0, 0), (1, 0), (2, 1), (3, 1)] {
        machine.write(&format!("sys/devices/system/cpu/cpu{cpu}/node{node}"), "");
        machine.pages(&format!("sys/devices/system/node/node{node}/hugepages"), 2048, 32 * node, 32 * node);
    }
    let root = machine.0.path();
    assert_eq!([&[0, 1, 2, 3][..], &[1]].map(|allowed| main_cpu(root, &devices, allowed)), [2, 1]);
    assert_says(&obstacles(root, &devices, 64, 2, &[]), &[]);
    assert_says(&obstacles(root, &devices, 64, 1, &[]), &["on NUMA node 0"]);
}

#[test]
fn uio_is_accepted_unless_an_iommu_translates() {
    let machine = Machine::ready();
    machine.add(NIC, "0x020000", Some(UIO), None);
    machine.expect(&[]);
    machine.add(NIC, "0x020000", Some(UIO), Some(7));
    machine.add(OTHER, "0x020000", Some("ixgbe"), Some(7));
    machine.set(NIC, "iommu_group/type", "identity");
    machine.expect(&[]);
    machine.set(NIC, "iommu_group/type", "DMA-FQ");
    machine.expect(&["while the IOMMU translates", "shares its IOMMU group"]);
}

#[test]
fn other_devices_in_the_iommu_group_must_be_unbound() {
    let machine = Machine::ready();
    machine.add("0000:00:01.0", "0x060400", Some("pcieport"), Some(7));
    machine.add("0000:03:00.2", "0x020000", None, Some(7));
    machine.add("0000:04:00.0", "0x020000", Some("ixgbe"), Some(8));
    machine.add(OTHER, "0x020000", Some("ixgbe"), Some(7));
    machine.set(OTHER, "net/eth1/mtu", "1500");
    let found = machine.expect(&["with 0000:03:00.1, which is bound to ixgbe"]);
    assert!(found[0].contains("loses the link eth1"));
    assert_eq!(commands(&found), ["echo 0000:03:00.1 > /sys/bus/pci/devices/0000:03:00.1/driver/unbind"]);
    // A group member that DPDK takes too is unbound only once, because a second unbind would fail.
    assert_says(
        &machine.obstacles_for(&[NIC, OTHER], &[]),
        &["0000:03:00.1 is bound to the kernel's driver ixgbe"],
    );
    assert_says(&machine.obstacles_for(&[NIC, "03:00.2"], &[]), &["no driver", "shares its IOMMU group"]);
}

#[test]
fn huge_pages_count_on_the_devices_node_and_in_any_size() {
    let (machine, node) = (Machine::ready(), "sys/devices/system/node/node1/hugepages");
    machine.set(NIC, "numa_node", "1");
    machine.expect(&[]);
    machine.pages(node, 2048, 0, 0);
    machine.pages(node, 1 << 20, 0, 0);
    let found = machine.expect(&["on NUMA node 1, and 0 MB are free"]);
    assert_eq!(commands(&found), [format!("echo 32 > /{node}/hugepages-2048kB/nr_hugepages")]);
    machine.pages(node, 1 << 20, 1, 1);
    machine.pages(PAGES, 1 << 20, 1, 1);
    machine.expect(&[]);
}

#[test]
fn reserved_pages_do_not_count_and_overcommitted_ones_do() {
    let machine = Machine::ready();
    machine.write(&format!("{PAGES}/hugepages-2048kB/resv_hugepages"), "1");
    machine.expect(&["echo 33 >"]);
    machine.write(&format!("{PAGES}/hugepages-2048kB/nr_overcommit_hugepages"), "1");
    machine.expect(&[]);
}

#[test]
fn huge_pages_are_needed_only_if_dpdk_will_use_them() {
    let machine = Machine::ready();
    fs::remove_dir_all(machine.path(PAGES)).unwrap();
    machine.expect(&["CONFIG_HUGETLBFS"]);
    assert_says(&machine.obstacles_for(&[NIC], &["--no-huge"]), &[]);
    assert_says(&machine.obstacles_for(&["net_tap0"], &[]), &[]);
    assert_says(&machine.obstacles_for(&["net_tap0"], &["--in-memory"]), &["no huge pages"]);
}

#[test]
fn a_bond_is_checked_through_its_members() {
    let (machine, bond) = (Machine::ready(), "net_bonding0,slave=03:00.0,member=03:00.1,member=09:00.0");
    machine.add(OTHER, "0x020000", Some("ice"), Some(8));
    let expected = ["0000:09:00.0, a member of net_bonding0, is no PCI device", "0000:03:00.1 is bound to"];
    assert_says(&machine.obstacles_for(&[bond], &[]), &expected);
    assert_says(&machine.obstacles_for(&["net_bonding0,mode=6,slave=03:00.0"], &[]), &["has mode 6"]);
    machine.set(OTHER, "numa_node", "1");
    let nodes = [bond, OTHER, NIC, "net_tap0"].map(|it| numa_node(machine.0.path(), &it.parse().unwrap()));
    assert_eq!(nodes, [Some(1), Some(1), None, None]);
}
