//! What a gateway changes on its host: links, routes, rules, firewall and DNS.

mod hooks;
mod kernel_nat;
mod name_servers;
mod nat_flows;
mod random_changes;
mod repair;
mod two_gateways;
pub mod wg_quick;
