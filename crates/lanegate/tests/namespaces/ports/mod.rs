//! `[Port]` sections: the XDP and DPDK drivers, which bypass the kernel.

mod bypass;
mod pci;
mod random_routes;
mod routes;
mod virtual_links;
mod xdp;
mod xdp_faults;
