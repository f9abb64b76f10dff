//! The whole program, in network namespaces, against other implementations.

mod bare;
mod bypass;
mod compatibility;
mod control_socket;
mod ecn;
mod endpoint_names;
mod field_faults;
mod guest;
mod how_to;
mod hub;
mod kernel_nat;
mod lab;
mod over_tcp;
mod pci;
mod peers;
mod process_contract;
mod reconnect;
mod reload;
mod roles;
mod selftest_paths;
mod selftest_settings;
mod selftest_sources;
mod site;
mod site_to_site;
mod traffic;
mod wg_quick;
