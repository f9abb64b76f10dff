//! The whole program, in network namespaces, against other implementations.

mod bare;
mod bypass;
mod control_socket;
mod ecn;
mod field_faults;
mod lab;
mod process_contract;
mod reconnect;
mod selftest_paths;
mod selftest_settings;
mod selftest_sources;
mod site;
mod site_to_site;
mod traffic;
