//! The packet process gives up root once its ports are open.

use anyhow::{Context, Result};
use nix::unistd::{Gid, Uid, User, setgroups, setresgid, setresuid};
use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities, set_keep_capabilities};
use serde::{Deserialize, Serialize};

/// The Debian package creates this user. Without it the packet process runs as `nobody`.
const OWN_USER: &str = "lanegate";
const NOBODY: u32 = 65_534;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Account {
    user: u32,
    group: u32,
}

impl Account {
    pub fn choose() -> Self {
        let own = User::from_name(OWN_USER).ok().flatten();
        let own = own.filter(|user| !user.uid.is_root() && user.gid.as_raw() != 0);
        let (user, group) = own.map_or((NOBODY, NOBODY), |own| (own.uid.as_raw(), own.gid.as_raw()));
        Self { user, group }
    }

    /// `locks_memory` keeps the one capability that a PCI driver needs to map more memory for its device.
    pub(crate) fn switch_to(self, locks_memory: bool) -> Result<()> {
        let held = capabilities(None).context("cannot read the capabilities")?.permitted;
        let kept = if locks_memory { held & CapabilitySet::IPC_LOCK } else { CapabilitySet::empty() };
        if !kept.is_empty() {
            set_keep_capabilities(true).context("cannot keep CAP_IPC_LOCK")?;
        }
        if Uid::effective().is_root()
            && let Err(errno) = self.switch_all_threads(held)
        {
            tracing::warn!(
                "the packet process cannot become user {} ({}), so it stays root, and only DPDK's threads keep \
                 capabilities; in a container, allow SETUID, SETGID and KILL",
                self.user,
                errno.desc()
            );
        }
        let sets = CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() };
        set_capabilities(None, sets).context("cannot give up the capabilities")?;
        crate::secrecy::forbid_core_dumps();
        Ok(())
    }

    /// The C library's calls switch every thread, including those that DPDK has started.
    fn switch_all_threads(self, held: CapabilitySet) -> nix::Result<()> {
        // The supervisor has our capabilities, and without CAP_KILL it could not end another user's process.
        if !held.contains(CapabilitySet::KILL) {
            return Err(nix::Error::EPERM);
        }
        let (user, group) = (Uid::from_raw(self.user), Gid::from_raw(self.group));
        setgroups(&[])?;
        setresgid(group, group, group)?;
        setresuid(user, user, user)
    }
}
