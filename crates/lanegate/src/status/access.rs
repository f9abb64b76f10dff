//! What a peer may do, as the status, `peer list` and the audit log show it.

use std::num::NonZeroU64;
use std::sync::Arc;

use ipnet::IpNet;
use jiff::Timestamp;
use lanegate_router::{Policy, Rule};
use serde::{Deserialize, Serialize};

use crate::config::PeerState;
use crate::config::nat_and_policy::show_rule;
use crate::tunnels::TunnelSettings;

/// The policy is the one in effect: the peer's own, with the defaults of `[Interface]` for what that lacks.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Access {
    pub state: PeerState,
    pub expires: Option<Timestamp>,
    pub allowed_ips: Vec<IpNet>,
    pub routed_ips: Vec<IpNet>,
    pub permit: Arc<[String]>,
    pub deny: Arc<[String]>,
    pub rate_limit_bits_per_second: Option<NonZeroU64>,
}

impl Access {
    /// The default policy, to be given to [`Self::of_peer`]. All peers that follow its rules share one copy of them.
    pub fn defaults(policy: &Policy) -> Self {
        Self::default().with_policy(policy)
    }

    fn with_policy(self, policy: &Policy) -> Self {
        let or = |own: &[Rule], default| {
            if own.is_empty() { default } else { own.iter().map(show_rule).collect() }
        };
        Self {
            permit: or(&policy.permit, self.permit),
            deny: or(&policy.deny, self.deny),
            rate_limit_bits_per_second: policy.bits_per_second.or(self.rate_limit_bits_per_second),
            ..self
        }
    }

    pub fn of_peer(
        defaults: &Self,
        settings: &TunnelSettings,
        allowed_ips: Vec<IpNet>,
        now: Timestamp,
    ) -> Self {
        let (state, expires) = (settings.state(now), settings.expires.map(|expiry| expiry.at));
        let access =
            Self { state, expires, allowed_ips, routed_ips: settings.routed_ips.clone(), ..defaults.clone() };
        settings.policy.iter().fold(access, |access, policy| access.with_policy(policy))
    }

    /// Whether a network is behind the peer, and not only its own addresses.
    pub fn is_site(&self) -> bool {
        self.allowed_ips.iter().chain(&self.routed_ips).any(|it| it.prefix_len() < it.max_prefix_len())
    }
}
