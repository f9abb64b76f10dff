//! DPDK's PCI drivers, on the emulated NICs of a guest that is prepared only by what `up` prints.
//!
//! ```text
//! host ─────────── lan  guest  wan ─────────────── remote, with wireguard-go
//! 10.1.0.2    10.1.0.1  10.9.0.1  198.51.100.1    198.51.100.2, and 10.9.0.2 in the tunnel
//! fd01::2      fd01::1  fd09::1   2001:db8::1     2001:db8::2,  and fd09::2
//! ```

use crate::support::guest::{Guest, Machine, Model, Nic};
use crate::support::lab::{Host, Keys, Lab};

const FILE_LEN: usize = 2 << 20;
const UP: &str = "lanegate up /wg0.conf";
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

/// The guest's kernel is also much older than that of most machines that run the other tests.
#[test]
#[ignore = "NOT RUN: needs `make test-pci`"]
fn xdp_natively_on_virtio_and_generically_on_e1000() {
    let bench = GuestSite::new([Model::Virtio, Model::E1000], false);
    let [lan, wan] = [0, 1].map(|at| bench.guest.link_of(&bench.nics[at]));
    bench.guest.sh(&format!(
        "ip link set {lan} up; ip address add 10.1.0.1/24 dev {lan}; ip address add fd01::1/64 dev {lan}
         ip link set {wan} up; ip address add 198.51.100.1/24 dev {wan}; ip route add default via 198.51.100.2
         sed -i '/^.Port/,/^Gateway/d' wg0.conf
         printf '[Port]\\nDriver = xdp\\nDevice = %s\\n' {lan} {wan} >> wg0.conf"
    ));
    let said = bench.guest.sh(UP);
    for mode in [format!("native XDP on {lan}, copy mode, 2 queues"), format!("generic XDP on {wan}")] {
        assert!(said.contains(&mode), "{said}");
    }
    bench.assert_carries_traffic("198.51.100.1");
}

struct GuestSite {
    host: Host,
    remote: Host,
    remote_link: String,
    guest: Guest,
    /// The inside port, the outside port, and a NIC that is in the former's IOMMU group but not in the file.
    nics: [Nic; 3],
    has_iommu: bool,
    _lab: Lab,
}

impl GuestSite {
    fn new([inside, outside]: [Model; 2], has_iommu: bool) -> Self {
        if !cfg!(feature = "dpdk") {
            panic!("CANNOT RUN: this test needs --features dpdk");
        }
        let lab = Lab::new();
        let [host, gateway, remote] = ["host", "gateway", "remote"].map(|name| lab.host(name));
        gateway.connect("lan", &host, "eth0");
        gateway.connect("wan", &remote, "eth0");
        gateway.connect("spare", &remote, "eth1");
        host.add_addresses("eth0", &["10.1.0.2/24", "fd01::2/64"]);
        host.sh("ip route add default via 10.1.0.1; ip route add default via fd01::1");
        remote.add_addresses("eth0", &["198.51.100.2/24", "2001:db8::2/64"]);

        let (remote_link, ours, theirs) = (lab.link("r"), Keys::new(), Keys::new());
        let remote_config = format!(
            "[Interface]\nPrivateKey = {}\nListenPort = 51821\n\
             [Peer]\nPublicKey = {}\nAllowedIPs = 10.9.0.0/24, fd09::/64, 10.1.0.0/24, fd01::/64\n",
            theirs.private, ours.public
        );
        lab.wireguard_go(&remote, &remote_link, &remote_config, &["10.9.0.2/24", "fd09::2/64"]);
        remote.sh(&format!("for net in 10.1.0.0/24 fd01::/64; do ip route add $net dev {remote_link}; done"));

        // Traffic must not be lost in a queue that Lanegate leaves unused.
        let queues = if inside == Model::Virtio { 2 } else { 1 };
        let nics = [
            Nic { queues, ..Nic::new("lan", inside, "10.0") },
            Nic::new("wan", outside, "11.0"),
            Nic::new("spare", Model::E1000, "10.1"),
        ];
        let config = format!(
            "[Interface]\nPrivateKey = {}\nListenPort = 51820\nAddress = 10.9.0.1/24, fd09::1/64\n\
             [Port]\nName = lan\nDriver = dpdk\nDevice = {}\nAddress = 10.1.0.1/24, fd01::1/64\n\
             [Port]\nName = wan\nDriver = dpdk\nDevice = {}\nAddress = 198.51.100.1/24, 2001:db8::1/64\n\
             Gateway = 198.51.100.2, 2001:db8::2\n\
             [Peer]\nPublicKey = {}\nAllowedIPs = 10.9.0.2/32, fd09::2/128\nEndpoint = 198.51.100.2:51821\n",
            ours.private,
            nics[0].address(),
            nics[1].address(),
            theirs.public
        );
        lab.write("wg0.conf", config);
        let machine = Machine { nics: &nics, files: &["wg0.conf"], has_iommu, has_lanegate: true, cpus: 2 };
        let guest = Guest::boot(&lab, &gateway, &machine);
        Self { host, remote, remote_link, guest, nics, has_iommu, _lab: lab }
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

    fn follow(&self, advice: &str) {
        let commands: Vec<_> = advice.lines().filter(|line| line.starts_with("    ")).collect();
        self.guest.sh(&commands.join("\n"));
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

    fn assert_carries_traffic(&self, outside: &str) {
        let Self { host, remote, remote_link, .. } = self;
        for [near, gateway, far] in [["10.1.0.2", "10.9.0.1", "10.9.0.2"], ["fd01::2", "fd09::1", "fd09::2"]]
        {
            host.ping(far);
            remote.ping(near);
            remote.ping(gateway);
            assert_eq!(host.exchange_file(remote, far, FILE_LEN).to_string(), near);
        }
        let endpoint = remote.sh(&format!("wg show {remote_link} endpoints | cut -f2"));
        assert_eq!(endpoint, format!("{outside}:51820"));
    }
}
