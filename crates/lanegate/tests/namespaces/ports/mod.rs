//! `[Port]` sections: the XDP and DPDK drivers, which bypass the kernel.

mod bypass;
mod host_check;
mod pci;
mod quirks;
mod random_routes;
mod routes;
mod servers;
mod tuning;
mod virtual_links;
mod xdp;
mod xdp_faults;
