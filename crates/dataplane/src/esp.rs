//! ESP's part of the packet process: its changes and requests, and how each reaches the protocol.

use std::io;
use std::os::fd::OwnedFd;

use lanegate_engine::EngineCommand;
use lanegate_esp::{EspControl, GcmLibrary, SaId, TunnelConfig};
use lanegate_packet::Now;
use lanegate_packet::tunnel::TunnelId;
use lanegate_router::RouterChange;
use lanegate_sys::aes_gcm::VectorAesGcm;
use serde::{Deserialize, Serialize};

use crate::channel::Channel;
use crate::{Commands, Engine};

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Change {
    /// Adds the tunnel, or replaces its SAs and policies.
    SetTunnel(TunnelId, Box<TunnelConfig>),
    RemoveTunnel(TunnelId),
    /// Frees the counters of a key that will never be set again.
    Forget(SaId),
}

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// The descriptor is an eventfd, which is written whenever a notice begins to wait. The reply is `()`.
    WakeBy,
    /// The reply has the `Notice`s since the last such request.
    Notices,
    /// The reply has each key's `SaId` with its `SaReport`.
    Reports,
}

/// ipsec-mb if it can be used, unless `LANEGATE_CIPHER` is `library`. It opens a file, so call it before confinement.
pub fn choose_library() -> GcmLibrary {
    if std::env::var_os("LANEGATE_CIPHER").is_some_and(|name| name == "library") {
        return GcmLibrary::Ring;
    }
    let loaded = VectorAesGcm::get().inspect_err(|cause| tracing::debug!("ipsec-mb is not used: {cause}"));
    let Ok(library) = loaded else { return GcmLibrary::Ring };
    GcmLibrary::checked(library).unwrap_or_else(|| {
        tracing::error!("ipsec-mb failed its self-check, so AES-GCM is done by ring");
        GcmLibrary::Ring
    })
}

impl Change {
    pub(crate) fn apply(self, protocol: &mut EspControl, now: Now, commands: &mut Commands) {
        match self {
            Self::SetTunnel(tunnel, config) => {
                protocol.set_tunnel(tunnel, *config, now);
                // Otherwise the next struct could copy pieces of a key to the heap in its padding bytes.
                crate::secrecy::wipe_stack();
            }
            Self::RemoveTunnel(tunnel) => {
                protocol.remove_tunnel(tunnel);
                commands.push(EngineCommand::Router(RouterChange::TunnelRemoved(tunnel)));
            }
            Self::Forget(id) => protocol.forget(id),
        }
    }
}

impl Request {
    pub(crate) fn answer(
        self,
        engine: &Engine,
        mut descriptors: Vec<OwnedFd>,
        channel: &mut Channel,
    ) -> io::Result<()> {
        match self {
            Self::WakeBy => {
                let eventfd = descriptors.pop().ok_or(io::ErrorKind::InvalidInput)?;
                // A write fails only if the count is full, and then the supervisor is woken anyway.
                let wake = move || _ = rustix::io::write(&eventfd, &1u64.to_ne_bytes());
                engine.call(|protocols, _, _| protocols.esp.on_notice = Some(Box::new(wake)));
                channel.send(&(), &[])
            }
            Self::Notices => channel.send(&engine.call(|protocols, _, _| protocols.esp.take_notices()), &[]),
            Self::Reports => channel.send(&engine.call(|protocols, _, _| protocols.esp.reports()), &[]),
        }
    }
}
