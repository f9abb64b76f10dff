//! A QEMU guest with Debian's kernel, which takes the place of one of a lab's hosts.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use crate::support::lab::{Host, LANEGATE, Lab, eventually, tool};

/// The timeout for booting, and for each script. An emulated machine is slow, all the more beside other tests.
const ANSWER_TIME: Duration = Duration::from_secs(300);
/// The guest ends by itself even if the test is killed.
const LIFE: Duration = Duration::from_secs(900);
/// `scripts/guest-init.sh` puts this between a script's output and its exit status.
const END: &str = "The script ended with ";
/// The DPDK drivers that the guest gets. All of DPDK's would take long to copy and to load.
const DPDK_DRIVERS: &str = "bus_pci,bus_vdev,mempool_ring,net_bond,net_e1000,net_virtio,net_vmxnet3";

#[derive(Clone, Copy, PartialEq)]
pub enum Model {
    Virtio,
    /// As under KVM: the host and the guest may leave checksums to each other.
    VirtioWithOffloads,
    E1000,
    E1000e,
    Vmxnet3,
}

#[derive(Clone, Copy)]
pub struct Nic {
    /// The host's link to which the NIC is bridged.
    pub link: &'static str,
    pub model: Model,
    /// Slot and function, such as `10.0`. The functions of a slot share an IOMMU group.
    pub slot: &'static str,
    /// Only virtio can have more than one queue.
    pub queues: usize,
    /// With a number above 128, the NIC is alone on that bus, which belongs to NUMA node 1. The NICs of a machine must
    /// count up from 129.
    pub bus: u8,
}

impl Nic {
    pub fn new(link: &'static str, model: Model, slot: &'static str) -> Self {
        Self { link, model, slot, queues: 1, bus: 0 }
    }

    /// Its PCI address in the guest.
    pub fn address(&self) -> String {
        format!("0000:{:02x}:{}", self.bus, self.slot)
    }

    /// Bridges a new TAP device to the link, and returns QEMU's arguments.
    fn plug_in(&self, host: &Host, has_iommu: bool) -> String {
        let Self { link, model, slot, queues, bus } = *self;
        let mode = if queues > 1 { "tap multi_queue" } else { "tap" };
        host.sh(&format!(
            "ip link add br-{link} up type bridge mcast_snooping 0; ip tuntap add tap-{link} mode {mode}
             ip link set tap-{link} master br-{link} up; ip link set {link} master br-{link}"
        ));
        let on = |is_on: bool| if is_on { "on" } else { "off" };
        let device = match model {
            // Without `iommu_platform`, virtio bypasses the IOMMU. It needs two interrupts a queue, and two more.
            Model::Virtio | Model::VirtioWithOffloads => format!(
                "virtio-net-pci,disable-legacy=on,iommu_platform={},mq={},vectors={}",
                on(has_iommu),
                on(queues > 1),
                2 * queues + 2
            ),
            Model::E1000 => "e1000".into(),
            Model::E1000e => "e1000e".into(),
            Model::Vmxnet3 => "vmxnet3".into(),
        };
        let (root_port, bus) = match bus {
            0 => (String::new(), "pcie.0".to_owned()),
            _ => {
                (format!(" -device pcie-root-port,id=bus{bus},bus=node1,chassis={bus}"), format!("bus{bus}"))
            }
        };
        // With no virtio header the TAP device has no offloads, so packets are as on a wire.
        format!(
            "{root_port} -netdev tap,id={link},ifname=tap-{link},script=no,downscript=no,queues={queues},vnet_hdr={} \
             -device {device},netdev={link},bus={bus},addr={slot},multifunction=on,romfile=",
            on(model == Model::VirtioWithOffloads)
        )
    }
}

pub struct Machine<'a> {
    pub nics: &'a [Nic],
    /// Files of the lab, which the guest gets in `/`, where scripts run.
    pub files: &'a [&'a str],
    /// Programs and shared libraries of this machine, which the guest gets at the same paths. The shell expands them.
    pub programs: &'a [&'a str],
    pub cpus: usize,
    pub has_iommu: bool,
    /// Whether the guest gets the program under test, with DPDK's drivers if that feature is on.
    pub has_lanegate: bool,
    pub has_bench: bool,
    /// Whether the CPUs and the memory are split between two NUMA nodes.
    pub has_two_nodes: bool,
    pub kernel: Kernel,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kernel {
    /// The distribution's own, which on Debian 12 is 6.1.
    Usual,
    Linux6_12,
}

impl Kernel {
    fn file(self, name: &str) -> String {
        let folder = if self == Self::Usual { "guest" } else { "guest-6.12" };
        tool(&format!("../{folder}/{name}")).display().to_string()
    }
}

impl Default for Machine<'_> {
    fn default() -> Self {
        Self {
            nics: &[],
            files: &[],
            programs: &[],
            cpus: 1,
            has_iommu: false,
            has_lanegate: false,
            has_bench: false,
            has_two_nodes: false,
            kernel: Kernel::Usual,
        }
    }
}

impl Machine<'_> {
    /// Writes `NAME.initramfs`.
    fn pack(&self, host: &Host, name: &str) {
        let mut script = format!("umask 022; mkdir -p {name}/bin\n");
        script.extend(self.files.iter().map(|file| format!("cp {file} {name}\n")));
        let copy = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/copy-programs.sh");
        script.extend(
            self.programs.iter().map(|path| format!("{copy} {name} {path}; ln -s {path} {name}/bin\n")),
        );
        if self.has_lanegate {
            script += &format!("{copy} {name} {LANEGATE}; ln -s {LANEGATE} {name}/bin\n");
            if self.has_bench {
                let bench = Path::new(LANEGATE).with_file_name("lanegate-bench");
                script += &format!("{copy} {name} {0}; ln -s {0} {name}/bin\n", bench.display());
            }
            if cfg!(feature = "dpdk") {
                let folder = "$(pkg-config --variable=libdir libdpdk)/dpdk/pmds-*";
                script += &format!("{copy} {name} {folder}/librte_{{{DPDK_DRIVERS}}}.so\n");
            }
        }
        // The kernel unpacks one archive after another.
        host.sh(&format!(
            "{script}(cat {}; cd {name}; find . | cpio --quiet --create --format newc) > {name}.initramfs",
            self.kernel.file("initramfs")
        ));
    }
}

/// A running guest, which ends with the lab. Its console goes to the lab's log.
pub struct Guest {
    shell: UnixStream,
}

impl Guest {
    pub fn boot(lab: &Lab, host: &Host, machine: &Machine) -> Self {
        let name = &host.namespace;
        machine.pack(host, name);
        // QEMU 7.2 emulates vector AES wrongly in the upper half of a register.
        let mut qemu = format!(
            "timeout {0} qemu-system-x86_64 -accel tcg -machine q35 -cpu max,vaes=off -smp {1},sockets={1} -m 2G \
             -nodefaults -display none -no-reboot -serial stdio -serial unix:{name}.shell,server=on \
             -kernel {2} -initrd {name}.initramfs -append 'console=ttyS0 quiet panic=-1 intel_iommu=on'",
            LIFE.as_secs(),
            machine.cpus,
            machine.kernel.file("kernel")
        );
        if machine.has_iommu {
            qemu += " -device intel-iommu,intremap=on";
        }
        if machine.has_two_nodes {
            for node in 0..2 {
                let (first, last) = (node * machine.cpus / 2, (node + 1) * machine.cpus / 2 - 1);
                qemu += &format!(
                    " -object memory-backend-ram,id=ram{node},size=1G \
                     -numa node,nodeid={node},cpus={first}-{last},memdev=ram{node}"
                );
            }
            qemu += " -device pxb-pcie,id=node1,bus_nr=128,numa_node=1,bus=pcie.0";
        }
        qemu.extend(machine.nics.iter().map(|nic| nic.plug_in(host, machine.has_iommu)));
        lab.spawn(host, &qemu);

        let mut shell = None;
        eventually("QEMU listens", || {
            shell = UnixStream::connect(lab.path(&format!("{name}.shell"))).ok();
            shell.is_some()
        });
        let guest = Self { shell: shell.unwrap() };
        guest.shell.set_read_timeout(Some(ANSWER_TIME)).unwrap();
        guest.read_until("ready");
        guest
    }

    /// Returns the lines before the one that starts with `mark`, and the rest of that one.
    fn read_until(&self, mark: &str) -> (String, String) {
        let mut before = String::new();
        // The guest is silent after the mark, so dropping the reader's buffer loses nothing.
        for line in BufReader::new(&self.shell).lines().map_while(Result::ok) {
            match line.strip_prefix(mark) {
                Some(rest) => return (before.trim().to_owned(), rest.to_owned()),
                None => before += &format!("{line}\n"),
            }
        }
        panic!("the guest does not answer\n{before}");
    }

    /// Whether the script succeeds, and all that it prints. The guest has bash, busybox, ethtool, ip, modprobe and wg.
    pub fn run(&self, script: &str) -> (bool, String) {
        write!(&self.shell, "{script}\0").expect("the guest runs");
        let (output, status) = self.read_until(END);
        (status == "0", output)
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let (succeeded, output) = self.run(script);
        assert!(succeeded, "`{script}` failed in the guest\n{output}");
        output
    }

    #[track_caller]
    pub fn fails(&self, script: &str) -> String {
        let (succeeded, output) = self.run(script);
        assert!(!succeeded, "`{script}` should have failed in the guest\n{output}");
        output
    }

    /// The name that the guest's kernel has for a NIC that it drives.
    pub fn link_of(&self, nic: &Nic) -> String {
        self.sh(&format!("ls $(find /sys/bus/pci/devices/{}/ -name net)", nic.address()))
    }
}
