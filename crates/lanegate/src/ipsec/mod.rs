//! IPsec in the supervisor. The user's IKE daemon installs its SAs and policies in the kernel's XFRM, under an
//! interface id that no xfrm interface has, so the kernel never sends on them. We follow them, and carry their packets.

pub mod diagnosis;
pub mod follower;
pub mod model;
mod tunnel;
pub mod xfrm;

/// The UDP port of ESP in UDP, unless an SA says otherwise.
pub const USUAL_UDP_PORT: u16 = 4500;
