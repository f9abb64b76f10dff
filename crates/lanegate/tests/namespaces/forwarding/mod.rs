//! Traffic through a running gateway, on each driver and thread architecture.

mod ecn;
mod evasion;
mod over_tcp;
mod roles;
mod site_to_site;
mod threads;
