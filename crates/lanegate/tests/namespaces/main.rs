//! The whole program, in network namespaces, against other implementations.

mod faults;
mod forwarding;
mod host;
mod ipsec;
mod lifecycle;
mod monitoring;
mod onboarding;
mod people;
mod ports;
mod releases;
mod routing;
mod support;
mod upgrade;
mod wireguard;
