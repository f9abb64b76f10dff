//! What we know of each family of NICs and its drivers. `up` and `check --host` act on this table, and a test writes
//! the table of `docs/nics.md` from it: `UPDATE_REFERENCE=1 cargo test --package lanegate-ports --lib nics`.

#[cfg(test)]
mod page;

use crate::xdp::MAX_MTU;

pub struct Nic {
    pub title: &'static str,
    /// As `ethtool -i` names them.
    pub kernel_drivers: &'static [&'static str],
    /// As `rte_eth_dev_info` names them.
    pub dpdk_drivers: &'static [&'static str],
    /// The PCI vendor and its devices, where the `binding` depends on them. No device means any.
    pub pci_ids: Option<(u16, &'static [u16])>,
    pub xdp: Xdp,
    pub binding: Binding,
    pub checksums: Checksums,
    /// Under DPDK, the device passes only the VLANs that it is told of.
    pub filters_vlans: bool,
    /// What else a user must know to run it under DPDK, as sentences.
    pub dpdk_note: &'static str,
    /// What has been run, and where in the source of Linux and of DPDK the rest was read.
    pub run: &'static str,
    pub read: &'static str,
    pub unknown: &'static str,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Xdp {
    Native(NativeXdp),
    /// The driver has no XDP of its own.
    Absent,
    /// The driver takes our program, and then loses its packets for this reason.
    Unusable(&'static str),
}

#[derive(Clone, Copy, PartialEq)]
pub struct NativeXdp {
    pub max_mtu: usize,
    /// The driver keeps half of its queues for XDP's own sending.
    pub halves_queues: bool,
    /// In zero-copy mode the NIC rounds a buffer's length down to whole KiB, and would use only half of a 2 KiB chunk.
    pub rounds_buffers: bool,
}

/// The kernel driver that a device must be bound to, for DPDK to use it.
#[derive(Clone, Copy, PartialEq)]
pub enum Binding {
    Any,
    /// `uio_pci_generic` needs legacy interrupts, which the device lacks.
    NotGenericUio,
    /// DPDK works through this kernel driver, and its RDMA module.
    Bifurcated {
        driver: &'static str,
        rdma: &'static str,
    },
}

/// Which checksum offloads are worth taking under DPDK, of those that the device offers.
#[derive(Clone, Copy, PartialEq)]
pub enum Checksums {
    Both,
    /// Any transmit offload turns vector transmit off, so it pays only for IPv6, whose datagrams must have a checksum.
    SlowsTransmit,
    ReceiveOnly,
    /// The receive offload lets the other side send partial checksums, which we would forward unfinished.
    TransmitOnly,
    Neither,
}

const NATIVE: NativeXdp = NativeXdp { max_mtu: MAX_MTU, halves_queues: false, rounds_buffers: false };
/// Intel's drivers have receive buffers of 3 KiB.
const INTEL_MTU: usize = 3046;
const INTEL: u16 = 0x8086;
const MELLANOX: u16 = 0x15b3;
const ON_THE_LINKS_BENEATH: Xdp =
    Xdp::Unusable("it would attach the program to the underlying links instead");

/// For a device that the table lacks, native XDP is tried, and all offloads that it offers are used.
pub const OTHER: Nic = Nic {
    title: "Any other",
    kernel_drivers: &[],
    dpdk_drivers: &[],
    pci_ids: None,
    xdp: Xdp::Native(NATIVE),
    binding: Binding::Any,
    checksums: Checksums::Both,
    filters_vlans: false,
    dpdk_note: "",
    run: "",
    read: "",
    unknown: "",
};

pub const ALL: &[Nic] = &[
    Nic {
        title: "NVIDIA ConnectX-3",
        kernel_drivers: &["mlx4_en"],
        dpdk_drivers: &["net_mlx4"],
        pci_ids: Some((MELLANOX, &[0x1003, 0x1004, 0x1007])),
        binding: Binding::Bifurcated { driver: "mlx4_core", rdma: "mlx4_ib" },
        dpdk_note: "Choose one of two ports with `,port=N`. The link's state is read only at the start.",
        read: "DPDK: `mlx4.c`, `mlx4_link_update`",
        unknown: "Whether XDP works",
        ..OTHER
    },
    Nic {
        title: "NVIDIA ConnectX-4 and later",
        kernel_drivers: &["mlx5_core"],
        dpdk_drivers: &["mlx5_pci", "mlx5_auxiliary"],
        pci_ids: Some((MELLANOX, &[])),
        binding: Binding::Bifurcated { driver: "mlx5_core", rdma: "mlx5_ib" },
        read: "Linux: `mlx5e_validate_xsk_param`. DPDK: `mlx5_dev_spawn`, `mlx5_traffic_enable`",
        unknown: "Whether rdma-core works under Lanegate's seccomp filter",
        ..OTHER
    },
    Nic {
        title: "Intel E810",
        kernel_drivers: &["ice"],
        dpdk_drivers: &["net_ice"],
        pci_ids: Some((INTEL, &[0x1591, 0x1592, 0x1593, 0x1599, 0x159a, 0x159b])),
        xdp: Xdp::Native(NativeXdp { max_mtu: INTEL_MTU, ..NATIVE }),
        dpdk_note: "It needs the DDP package, `/lib/firmware/intel/ice/ddp/ice.pkg`.",
        read: "Linux: `ice_xdp_setup_prog`. DPDK: `ice_load_pkg`",
        ..OTHER
    },
    Nic {
        title: "Intel X710, XL710",
        kernel_drivers: &["i40e"],
        dpdk_drivers: &["net_i40e"],
        xdp: Xdp::Native(NativeXdp { max_mtu: INTEL_MTU, ..NATIVE }),
        checksums: Checksums::SlowsTransmit,
        read: "Linux: `i40e_xdp_setup`. DPDK: `i40e_set_tx_function_flag`",
        ..OTHER
    },
    Nic {
        title: "Virtual functions of the Intel E810 and X710",
        kernel_drivers: &["iavf"],
        dpdk_drivers: &["net_iavf"],
        pci_ids: Some((INTEL, &[0x154c, 0x1571, 0x1889, 0x374d, 0x37cd])),
        xdp: Xdp::Absent,
        binding: Binding::NotGenericUio,
        checksums: Checksums::SlowsTransmit,
        filters_vlans: true,
        dpdk_note: "If it is untrusted, its multicast filter may limit the port to about 14 IPv6 addresses.",
        read: "DPDK: `iavf_set_mc_addr_list`, its reset event",
        unknown: "Which VLANs the physical function allows",
        ..OTHER
    },
    Nic {
        title: "Intel 82599, X520 to X550",
        kernel_drivers: &["ixgbe"],
        dpdk_drivers: &["net_ixgbe"],
        xdp: Xdp::Native(NativeXdp { max_mtu: INTEL_MTU, rounds_buffers: true, ..NATIVE }),
        checksums: Checksums::SlowsTransmit,
        read: "Linux: `ixgbe_configure_srrctl`. DPDK: `ixgbe_set_tx_function`",
        ..OTHER
    },
    Nic {
        title: "Virtual functions of the Intel 82599, X520 to X550 and I350",
        kernel_drivers: &["ixgbevf", "igbvf"],
        dpdk_drivers: &["net_ixgbe_vf", "net_e1000_igb_vf"],
        pci_ids: Some((
            INTEL,
            &[
                0x10ca, 0x10ed, 0x1515, 0x1520, 0x152d, 0x152e, 0x152f, 0x1530, 0x1564, 0x1565, 0x15a8,
                0x15a9, 0x15b4, 0x15c5,
            ],
        )),
        xdp: Xdp::Unusable("it cannot redirect to a socket"),
        binding: Binding::NotGenericUio,
        checksums: Checksums::SlowsTransmit,
        filters_vlans: true,
        dpdk_note: "Its multicast filter limits the port to 28 IPv6 addresses.",
        read: "Linux: `ixgbevf_run_xdp`. DPDK: `ixgbevf_mbx_process`, `ixgbevf_dev_rx_init`",
        unknown: "Which VLANs the physical function allows",
        ..OTHER
    },
    Nic {
        title: "Intel I210, I350",
        kernel_drivers: &["igb"],
        dpdk_drivers: &["net_e1000_igb"],
        xdp: Xdp::Native(NativeXdp { max_mtu: INTEL_MTU, rounds_buffers: true, ..NATIVE }),
        read: "Linux: `igb_setup_srrctl`",
        unknown: "Whether DPDK works",
        ..OTHER
    },
    Nic {
        title: "Intel I225, I226",
        kernel_drivers: &["igc"],
        dpdk_drivers: &["net_igc"],
        xdp: Xdp::Native(NativeXdp { max_mtu: 1500, rounds_buffers: true, ..NATIVE }),
        read: "Linux: `igc_configure_rx_ring`",
        unknown: "Whether DPDK works",
        ..OTHER
    },
    Nic {
        title: "AWS: ENA",
        kernel_drivers: &["ena"],
        dpdk_drivers: &["net_ena"],
        pci_ids: Some((0x1d0f, &[0xec20, 0xec21])),
        xdp: Xdp::Native(NativeXdp { halves_queues: true, ..NATIVE }),
        binding: Binding::NotGenericUio,
        checksums: Checksums::ReceiveOnly,
        dpdk_note: "For full speed it needs write combining: `igb_uio` with `wc_activate=1`, or Amazon's build of \
                    `vfio-pci`.",
        read: "Linux: `ena_xdp_set`. DPDK: `eth_ena_prep_pkts`, `ena_start`, `ena.rst`",
        ..OTHER
    },
    Nic {
        title: "Google Cloud: gVNIC",
        kernel_drivers: &["gve"],
        dpdk_drivers: &["net_gve"],
        pci_ids: Some((0x1ae0, &[0x0042])),
        xdp: Xdp::Native(NativeXdp { max_mtu: 2032, halves_queues: true, ..NATIVE }),
        binding: Binding::NotGenericUio,
        dpdk_note: "Set the port's `MTU` to the network's, usually 1460. Newer machine types need DPDK 23.07 or later.",
        read: "Linux: `gve_set_channels`, `gve_set_xdp`. DPDK: `gve_ethdev.c`",
        unknown: "Which machine types have native XDP on which kernel",
        ..OTHER
    },
    Nic {
        title: "Azure, Hyper-V: netvsc",
        kernel_drivers: &["hv_netvsc"],
        dpdk_drivers: &["net_netvsc"],
        xdp: ON_THE_LINKS_BENEATH,
        dpdk_note: "`Device` is the UUID that `readlink /sys/class/net/LINK/device` ends in. For accelerated \
                    networking, add `EAL = --allow=VF_PCI_ADDRESS --vdev=net_vdev_netvsc,ignore=1`. If Azure removes \
                    the virtual function, restart Lanegate to use it again. An MTU above 1500 needs DPDK 23.11.",
        read: "Linux: `netvsc_bpf`. DPDK: `hn_vf_attach`, `netvsc_hotplug_retry`, `netvsc.rst`",
        unknown: "Whether DPDK starts at all",
        ..OTHER
    },
    Nic {
        title: "Azure: MANA",
        kernel_drivers: &["mana"],
        dpdk_drivers: &["net_mana"],
        pci_ids: Some((0x1414, &[0x00b9, 0x00ba])),
        binding: Binding::Bifurcated { driver: "mana", rdma: "mana_ib" },
        dpdk_note: "Use it as netvsc's virtual function, with `,mac=MAC` after its address, or it takes every NIC \
                    of the machine. Debian 12's DPDK lacks the driver.",
        read: "DPDK: `mana.c`",
        unknown: "Whether DPDK starts at all",
        ..OTHER
    },
    Nic {
        title: "KVM: virtio",
        kernel_drivers: &["virtio_net"],
        dpdk_drivers: &["net_virtio", "net_virtio_user", "net_vhost"],
        checksums: Checksums::TransmitOnly,
        run: "In QEMU: DPDK, and XDP in copy mode",
        read: "Linux: `virtnet_xdp_set`",
        ..OTHER
    },
    Nic {
        title: "VMware: vmxnet3",
        kernel_drivers: &["vmxnet3"],
        dpdk_drivers: &["net_vmxnet3"],
        xdp: Xdp::Native(NativeXdp { max_mtu: INTEL_MTU, ..NATIVE }),
        run: "In QEMU: DPDK",
        read: "Linux: `vmxnet3_xdp_set`. DPDK: `vmxnet3_dev_configure`",
        ..OTHER
    },
    Nic {
        title: "Intel e1000, e1000e",
        kernel_drivers: &["e1000", "e1000e"],
        dpdk_drivers: &["net_e1000_em"],
        xdp: Xdp::Absent,
        run: "In QEMU: DPDK and XDP",
        ..OTHER
    },
    Nic {
        title: "Bond",
        kernel_drivers: &["bonding"],
        dpdk_drivers: &["net_bonding"],
        xdp: ON_THE_LINKS_BENEATH,
        // A bond offers what all its members do, and hides which of that is worth taking.
        checksums: Checksums::Neither,
        dpdk_note: "Mode 6 is refused. Members get no VLAN filter, and a memif member does not reconnect.",
        run: "In QEMU: XDP, and DPDK in mode 1. On virtual devices: DPDK in modes 2 and 4",
        read: "Linux: `bond_xdp_set`. DPDK: `rte_eth_bond_pmd.c`",
        unknown: "LACP with a switch",
        ..OTHER
    },
    Nic {
        title: "VLAN link, bridge",
        kernel_drivers: &["802.1Q VLAN Support", "bridge"],
        xdp: Xdp::Absent,
        run: "XDP; the VLAN link in QEMU",
        read: "Linux: `netif_get_rxqueue`, `generic_xdp_install`",
        ..OTHER
    },
];

fn find(matches: impl Fn(&Nic) -> bool) -> Option<&'static Nic> {
    ALL.iter().find(|nic| matches(nic))
}

pub fn of_kernel_driver(name: &str) -> Option<&'static Nic> {
    find(|nic| nic.kernel_drivers.contains(&name))
}

pub fn of_dpdk_driver(name: &str) -> Option<&'static Nic> {
    find(|nic| nic.dpdk_drivers.contains(&name))
}

pub fn of_pci_id(vendor: u16, device: u16) -> Option<&'static Nic> {
    let has =
        |(its, devices): (u16, &[u16])| its == vendor && (devices.is_empty() || devices.contains(&device));
    find(|nic| nic.pci_ids.is_some_and(has))
}

impl Nic {
    pub fn native_xdp(&self) -> Option<NativeXdp> {
        if let Xdp::Native(native) = self.xdp { Some(native) } else { None }
    }
}

impl Checksums {
    /// Whether to take the receive offload, and the transmit offload.
    pub fn offloads(self, sends_ipv6: bool) -> (bool, bool) {
        match self {
            Self::Both => (true, true),
            Self::SlowsTransmit => (true, sends_ipv6),
            Self::ReceiveOnly => (true, false),
            Self::TransmitOnly => (false, true),
            Self::Neither => (false, false),
        }
    }
}
