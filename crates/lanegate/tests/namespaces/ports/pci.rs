//! DPDK's PCI drivers, on the emulated NICs of a guest that is prepared only by what `up` prints.

use crate::support::guest::{Machine, Model, Nic};
use crate::support::guest_site::{GuestSite, UP};

/// A script that lists everything that the commands printed by `up` change.
const STATE: &str = "ls /sys/class/net /sys/bus/pci/drivers/*; cat /sys/bus/pci/devices/*/driver_override
                     grep HugePages_Total /proc/meminfo";

#[test]
#[ignore = "NOT RUN: needs `make test-pci`"]
fn vfio_with_virtio_inside_and_e1000e_outside() {
    let bench = GuestSite::new([Model::VirtioWithOffloads, Model::E1000e], true);
    bench.prepare("vfio-pci", ["virtio-pci", "e1000e"]);
    bench.assert_runs_twice();
}

#[test]
#[ignore = "NOT RUN: needs `make test-pci`"]
fn vfio_with_e1000_inside_and_virtio_outside() {
    let bench = GuestSite::new([Model::E1000, Model::VirtioWithOffloads], true);
    bench.prepare("vfio-pci", ["e1000", "virtio-pci"]);
    bench.assert_runs_twice();
}

#[test]
#[ignore = "NOT RUN: needs `make test-pci`"]
fn uio_with_virtio_inside_and_e1000_outside() {
    let bench = GuestSite::new([Model::Virtio, Model::E1000], false);
    let advice = bench.prepare("uio_pci_generic", ["virtio-pci", "e1000"]);
    assert!(advice.contains("there is no IOMMU"), "{advice}");
    bench.assert_runs_twice();
}

#[test]
#[ignore = "NOT RUN: needs `make test-pci`"]
fn vfio_with_vmxnet3() {
    let bench = GuestSite::new([Model::Vmxnet3, Model::Vmxnet3], true);
    bench.prepare("vfio-pci", ["vmxnet3", "vmxnet3"]);
    bench.assert_runs_twice();
}

#[test]
#[ignore = "NOT RUN: needs `make test-pci`"]
fn vfio_with_two_queues_and_no_huge_pages() {
    let bench = GuestSite::new([Model::Virtio, Model::Virtio], true);
    let channels = bench.guest.sh(&format!("ethtool -l {}", bench.guest.link_of(&bench.nics[0])));
    assert!(channels.contains("Combined:\t2"), "{channels}");
    bench.guest.sh("sed -i '/^ListenPort/a EAL = --no-huge' wg0.conf");
    let advice = bench.guest.fails(UP);
    assert!(!advice.contains("huge pages"), "{advice}");
    bench.follow(&advice);
    bench.guest.sh(UP);
    bench.assert_carries_traffic("198.51.100.1");
}

#[test]
#[ignore = "NOT RUN: needs `make test-pci`"]
fn vfio_with_a_bond_outside() {
    // A bond waits for its member's link interrupt, which DPDK cannot enable on the emulated e1000.
    let bench = GuestSite::new([Model::Virtio, Model::Virtio], true);
    let member = bench.nics[1].address();
    bench.guest.sh(&format!("sed -i 's/{member}/net_bonding0,mode=1,slave=&/' wg0.conf"));
    bench.prepare("vfio-pci", ["virtio-pci", "virtio-pci"]);
    bench.assert_runs_twice();
}

#[test]
#[ignore = "NOT RUN: needs `make test-pci`"]
fn vfio_with_a_queue_for_each_worker() {
    let bench = GuestSite::new([Model::Virtio, Model::Virtio], true);
    bench.guest.sh("sed -i '/^ListenPort/a Architecture = workers' wg0.conf");
    bench.follow(&bench.guest.fails(UP));
    let said = bench.guest.sh(UP);
    assert!(said.contains("port lan: DPDK, 2 queues") && said.contains("port wan: DPDK, 1 queue"), "{said}");
    bench.assert_carries_traffic("198.51.100.1");
}

/// A bond's members take no MTU of their own before the bond has started.
#[test]
#[ignore = "NOT RUN: needs `make test-pci`"]
fn uio_with_a_bond_of_two_and_jumbo_frames() {
    let nics = [("lan", "10.0"), ("wan", "11.0"), ("spare", "12.0")]
        .map(|(link, slot)| Nic::new(link, Model::Virtio, slot));
    let bench = GuestSite::boot(nics, Machine { cpus: 2, ..Machine::default() });
    let [first, second] = [1, 2].map(|at| bench.nics[at].address());
    bench.guest.sh(&format!(
        "sed -i 's/{first}/net_bonding0,mode=1,primary=&,slave=&,slave={second}/' wg0.conf
         sed -i 's/^Name = wan/&\\nMTU = 3000\\nDescriptors = 256/' wg0.conf"
    ));
    bench.follow(&bench.guest.fails("lanegate check --host /wg0.conf"));
    bench.guest.sh(&format!("lanegate check --host /wg0.conf; {UP}"));
    bench.assert_carries_traffic("198.51.100.1");
}

/// With queues to spare, virtio adds one for each CPU when it gets an XDP program.
#[test]
#[ignore = "NOT RUN: needs `make test-pci`"]
fn xdp_serves_the_queues_that_virtio_adds() {
    let lan = Nic { queues: 4, ..Nic::new("lan", Model::Virtio, "10.0") };
    let nics = [lan, Nic::new("wan", Model::Virtio, "11.0"), Nic::new("spare", Model::Virtio, "12.0")];
    let bench = GuestSite::boot(nics, Machine { cpus: 2, ..Machine::default() });
    let [lan, wan] = [0, 1].map(|at| bench.guest.link_of(&bench.nics[at]));
    bench.use_xdp(&lan, &wan);
    let said = bench.guest.sh(&format!("{UP}; lanegate status wg0"));
    assert!(said.contains(&format!("native XDP on {lan}, copy mode, 4 queues")), "{said}");
    bench.assert_carries_traffic("198.51.100.1");
}

/// The guest's kernel is also much older than that of most machines that run the other tests.
#[test]
#[ignore = "NOT RUN: needs `make test-pci`"]
fn xdp_natively_on_virtio_and_generically_on_e1000() {
    let bench = GuestSite::new([Model::Virtio, Model::E1000], false);
    let [lan, wan] = [0, 1].map(|at| bench.guest.link_of(&bench.nics[at]));
    bench.use_xdp(&lan, &wan);
    let said = bench.guest.sh(UP);
    for mode in [format!("native XDP on {lan}, copy mode, 2 queues"), format!("generic XDP on {wan}")] {
        assert!(said.contains(&mode), "{said}");
    }
    bench.assert_carries_traffic("198.51.100.1");
}

impl GuestSite {
    fn new([inside, outside]: [Model; 2], has_iommu: bool) -> Self {
        // Traffic must not be lost in a queue that Lanegate leaves unused.
        let queues = if inside == Model::Virtio { 2 } else { 1 };
        let nics = [
            Nic { queues, ..Nic::new("lan", inside, "10.0") },
            Nic::new("wan", outside, "11.0"),
            Nic::new("spare", Model::E1000, "10.1"),
        ];
        Self::boot(nics, Machine { has_iommu, cpus: 2, ..Machine::default() })
    }

    fn driver_of(&self, nic: &Nic) -> String {
        self.guest.sh(&format!("basename $(readlink /sys/bus/pci/devices/{}/driver)", nic.address()))
    }

    /// Runs the commands that a failing `up` prints, and returns all that it printed.
    fn prepare(&self, driver: &str, kernel_drivers: [&str; 2]) -> String {
        let (guest, [ports @ .., spare]) = (&self.guest, &self.nics);
        let before = guest.sh(STATE);
        let advice = guest.fails(UP);
        println!("{advice}");
        assert_eq!(guest.sh(STATE), before, "`up` changed the machine");

        let mut expected = vec!["MB of huge pages".to_owned(), format!("{driver} is not loaded")];
        for (nic, kernel_driver) in ports.iter().zip(kernel_drivers) {
            expected.push(format!("{} is bound to the kernel's driver {kernel_driver};", nic.address()));
            expected.push(format!("the kernel loses the link {},", guest.link_of(nic)));
        }
        expected.iter().for_each(|text| assert!(advice.contains(text), "`up` does not say: {text}"));
        assert_eq!(advice.contains(&format!("IOMMU group with {}", spare.address())), self.has_iommu);

        self.follow(&advice);
        ports.iter().for_each(|nic| assert_eq!(self.driver_of(nic), driver));
        advice
    }

    /// The second run finds the devices as the first left them, and has the tunnel over IPv6.
    fn assert_runs_twice(&self) {
        let free_pages = || self.guest.sh("grep HugePages_Free /proc/meminfo");
        let unused = free_pages();
        for outside in ["198.51.100.1", "[2001:db8::1]"] {
            self.guest.sh(UP);
            assert_ne!(free_pages(), unused);
            self.assert_carries_traffic(outside);
            self.guest.sh("lanegate down wg0");
            self.host.cannot_ping("10.1.0.1");
            assert_eq!(free_pages(), unused);
            self.guest.sh("sed -i 's/^Endpoint.*/Endpoint = [2001:db8::2]:51821/' wg0.conf");
        }
    }
}
