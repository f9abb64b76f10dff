//! What a gateway changes on its host: links, routes, rules, firewall and DNS.

mod kernel_nat;
pub mod wg_quick;
