//! XFRM, the kernel's IPsec, over netlink.

mod abi;
pub mod messages;
pub mod requests;
pub mod socket;
