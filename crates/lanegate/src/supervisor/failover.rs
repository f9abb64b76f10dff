//! One of two gateways that share a key. Whichever host has the shared address is active. Another program, such
//! as keepalived, moves the address.

use std::net::IpAddr;

use anyhow::Result;

use super::managed::Managed;

impl Managed {
    pub(super) fn follow_failover_addresses(&mut self) -> Result<()> {
        let shared = &self.config.interface.failover_addresses;
        if shared.is_empty() {
            return Ok(());
        }
        let on_host = self.setup.netlink.usable_addresses()?;
        let held: Vec<IpAddr> = shared.iter().copied().filter(|address| on_host.contains(address)).collect();
        if self.failover_addresses.as_ref() == Some(&held) {
            return Ok(());
        }
        // An XDP port must know the address before it can send from it.
        self.supervisor.follow_routes()?;
        let was_active = self.failover_addresses.as_ref().is_some_and(|earlier| !earlier.is_empty());
        // The file may be a copy of the other gateway's, and newer than what we know.
        let remembered = (!held.is_empty() && !was_active).then(|| self.state.load());
        let mut gateway = self.supervisor.gateway.lock();
        if let Some(mut remembered) = remembered {
            remembered.recall(&mut gateway, true)?;
        }
        gateway.set_failover_addresses(held.iter().copied().map(Into::into).collect())?;
        match held.first() {
            Some(address) => tracing::info!("{} is active, as this host has {address}", self.name),
            None => tracing::info!("{} is the standby, until this host has a FailoverAddress", self.name),
        }
        self.failover_addresses = Some(held);
        Ok(())
    }
}
