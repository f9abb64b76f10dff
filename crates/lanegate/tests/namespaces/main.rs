//! The whole program, in network namespaces, against other implementations.

mod bypass;
mod lab;
mod site;
mod site_to_site;
mod traffic;
