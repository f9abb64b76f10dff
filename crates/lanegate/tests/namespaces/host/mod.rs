//! What a gateway changes on its host: links, routes, rules, firewall and DNS.

mod kernel_nat;
mod name_servers;
pub mod wg_quick;
