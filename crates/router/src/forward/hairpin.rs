//! A packet that a peer sends to an outside address of the NAT may end at another peer. That is relaying, so `Relay`
//! and the sender's rules apply to where the packet really goes.

use lanegate_packet::DropReason;
use lanegate_packet::tunnel::TunnelId;

use crate::flows::FlowKey;
use crate::nat::{Nat, Translation};
use crate::policy::Policies;

/// A packet whose source has been translated, and whose destination is about to be.
pub struct Hairpin<'a> {
    pub sender: TunnelId,
    pub receiver: TunnelId,
    /// `inside` is the receiver's outside address and port, and `remote` the sender's.
    pub key: &'a FlowKey,
    /// The receiver's own address and port.
    pub target: &'a Translation,
}

impl Hairpin<'_> {
    /// This runs in the receiver's shard, so it can use the rules and the port forwards, but none of the sender's
    /// flows.
    #[cold]
    pub fn check(&self, relays: bool, policies: &Policies, nat: &Nat) -> Result<(), DropReason> {
        let Self { sender, receiver, key, target } = *self;
        if sender != receiver && !relays {
            return Err(DropReason::RelayOff);
        }
        // A peer may always answer a connection that the receiver was entitled to open to its forwarded port.
        let is_reply = || {
            let service = nat.find_inside(&FlowKey { inside: key.remote, remote: key.inside, ..*key });
            let service = service.filter(|it| it.flow.is_none() && target.flow.is_some());
            service.is_some_and(|it| policies.may_open(receiver, key.protocol, it.to))
        };
        if policies.may_open(sender, key.protocol, target.to) || is_reply() {
            Ok(())
        } else {
            Err(DropReason::Denied)
        }
    }
}
