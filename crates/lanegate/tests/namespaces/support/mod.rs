//! The harness: namespaces, the usual topologies, traffic, drivers and guests. It holds no tests.

pub mod bare;
pub mod bird;
pub mod frr;
pub mod guest;
pub mod guest_site;
pub mod health;
pub mod how_to;
pub mod hub;
pub mod lab;
pub mod name_server;
pub mod site;
pub mod steady;
pub mod traffic;
pub mod variant;
