//! Lanegate as a WireGuard implementation, held against the behaviour of the others.

mod compatibility;
mod control_socket;
mod endpoint_names;
mod reconnect;
mod selftest_paths;
mod selftest_settings;
mod selftest_sources;
