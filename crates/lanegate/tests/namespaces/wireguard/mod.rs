//! Lanegate as a WireGuard implementation, held against the behaviour of the others.

mod compatibility;
mod control_socket;
mod endpoint_names;
mod names_past_the_tunnel;
mod reconnect;
mod selftest_paths;
mod selftest_settings;
mod selftest_sources;
