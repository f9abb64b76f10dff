//! `[Port]` sections: the XDP and DPDK drivers, which bypass the kernel.

mod bypass;
mod pci;
mod virtual_links;
mod xdp;
