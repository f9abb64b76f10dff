//! What goes into a client's file, and means nothing to the gateway itself.

use std::net::IpAddr;

use ipnet::IpNet;

use super::Peer;
use super::values::{self, Endpoint, Parsed};

/// An empty field leaves the choice to the default.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Client {
    pub addresses: Vec<IpAddr>,
    pub routes: Vec<IpNet>,
    /// Name servers and search domains.
    pub dns: Vec<String>,
    pub endpoint: Option<Endpoint>,
}

impl Client {
    /// Takes the value of one of a peer's `Client...` keys.
    pub(super) fn read(&mut self, key: &str, value: &str) -> Parsed<()> {
        match key {
            Peer::ClientAddress => self.addresses.extend(values::spaced_list(value, values::address)?),
            Peer::ClientRoutes => self.routes.extend(values::list(value, values::prefix)?),
            Peer::ClientDNS => self.dns.extend(values::spaced_list(value, values::dns_item)?),
            _ => self.endpoint = Some(value.parse()?),
        }
        Ok(())
    }
}
