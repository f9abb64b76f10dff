//! The structures and numbers of `linux/xfrm.h`, as 64-bit Linux lays them out.

use std::net::IpAddr;

use zerocopy::{FromBytes, Immutable, IntoBytes, big_endian};

pub mod kind {
    pub const ERROR: u16 = 2;
    pub const DONE: u16 = 3;
    pub const NEW_SA: u16 = 16;
    pub const DELETE_SA: u16 = 17;
    pub const GET_SA: u16 = 18;
    pub const NEW_POLICY: u16 = 19;
    pub const DELETE_POLICY: u16 = 20;
    pub const GET_POLICY: u16 = 21;
    pub const ACQUIRE: u16 = 23;
    pub const EXPIRE: u16 = 24;
    pub const UPDATE_POLICY: u16 = 25;
    pub const UPDATE_SA: u16 = 26;
    pub const EXPIRE_POLICY: u16 = 27;
    pub const FLUSH_SAS: u16 = 28;
    pub const FLUSH_POLICIES: u16 = 29;
    pub const SET_COUNTERS: u16 = 30;
}

pub mod attribute {
    pub const CIPHER: u16 = 2;
    pub const ENCAPSULATION: u16 = 4;
    pub const TEMPLATES: u16 = 5;
    pub const SA: u16 = 6;
    pub const POLICY: u16 = 7;
    pub const SECURITY_CONTEXT: u16 = 8;
    pub const USAGE: u16 = 9;
    pub const REPLAY: u16 = 10;
    pub const AEAD: u16 = 18;
    pub const TRUNCATED_MAC: u16 = 20;
    pub const MARK: u16 = 21;
    pub const TFC_PADDING: u16 = 22;
    pub const REPLAY_BITMAP: u16 = 23;
    pub const EXTRA_FLAGS: u16 = 24;
    pub const OFFLOAD_DEVICE: u16 = 28;
    pub const INTERFACE_ID: u16 = 31;
}

/// The multicast groups of expiries, of SAs and of policies.
pub const GROUPS: [u32; 3] = [2, 3, 4];
pub const TUNNEL_MODE: u8 = 1;
pub const ESP_IN_UDP: u16 = 2;
pub const DIRECTION_IN: u8 = 0;
pub const DIRECTION_OUT: u8 = 1;
pub const ACTION_ALLOW: u8 = 0;
pub const FLAG_NO_ECN: u8 = 1;
pub const FLAG_ESN: u8 = 128;
pub const EXTRA_FLAG_NO_DSCP: u32 = 1;
const AF_INET: u16 = 2;
const AF_INET6: u16 = 10;

macro_rules! structures {
    ($($(#[$doc:meta])* $name:ident, $size:literal { $($field:ident: $type:ty,)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
        #[repr(C)]
        pub struct $name { $(pub $field: $type,)* }

        const _: () = assert!(size_of::<$name>() == $size);
    )*};
}

structures! {
    /// `nlmsghdr`
    Header, 16 { len: u32, kind: u16, flags: u16, sequence: u32, port: u32, }
    /// `xfrm_address_t`
    Address, 16 { bytes: [u8; 16], }
    /// `xfrm_selector`
    Selector, 56 {
        destination: Address, source: Address,
        destination_port: big_endian::U16, destination_port_mask: big_endian::U16,
        source_port: big_endian::U16, source_port_mask: big_endian::U16,
        family: u16, destination_len: u8, source_len: u8, protocol: u8, padding: [u8; 3], link: u32, user: u32,
    }
    /// `xfrm_id`
    Id, 24 { destination: Address, spi: big_endian::U32, protocol: u8, padding: [u8; 3], }
    /// `xfrm_usersa_id`
    SaId, 24 { destination: Address, spi: big_endian::U32, family: u16, protocol: u8, padding: u8, }
    /// `xfrm_lifetime_cfg`
    Limits, 64 { soft_bytes: u64, hard_bytes: u64, soft_packets: u64, hard_packets: u64, seconds: [u64; 4], }
    /// `xfrm_lifetime_cur`
    Usage, 32 { bytes: u64, packets: u64, added_at: u64, first_used_at: u64, }
    /// `xfrm_usersa_info`
    SaInfo, 224 {
        selector: Selector, id: Id, source: Address, limits: Limits, usage: Usage, errors: [u32; 3], sequence: u32,
        reqid: u32, family: u16, mode: u8, replay_window: u8, flags: u8, padding: [u8; 7],
    }
    /// `xfrm_userpolicy_info`
    PolicyInfo, 168 {
        selector: Selector, limits: Limits, usage: Usage, priority: u32, index: u32, direction: u8, action: u8,
        flags: u8, share: u8, padding: [u8; 4],
    }
    /// `xfrm_userpolicy_id`
    PolicyId, 64 { selector: Selector, index: u32, direction: u8, padding: [u8; 3], }
    /// `xfrm_user_tmpl`
    Template, 64 {
        id: Id, family: u16, padding: u16, source: Address, reqid: u32, mode: u8, share: u8, is_optional: u8,
        more_padding: u8, algorithms: [u32; 3],
    }
    /// `xfrm_user_expire`
    SaExpiry, 232 { sa: SaInfo, is_hard: u8, padding: [u8; 7], }
    /// `xfrm_user_polexpire`
    PolicyExpiry, 176 { policy: PolicyInfo, is_hard: u8, padding: [u8; 7], }
    /// `xfrm_user_acquire`
    Acquire, 280 {
        id: Id, source: Address, selector: Selector, policy: PolicyInfo, algorithms: [u32; 3], sequence: u32,
    }
    /// `xfrm_aevent_id`
    CountersId, 48 { sa: SaId, source: Address, flags: u32, reqid: u32, }
    /// `xfrm_encap_tmpl`
    Encapsulation, 24 {
        kind: u16, source_port: big_endian::U16, destination_port: big_endian::U16, padding: u16, original: Address,
    }
    /// `xfrm_replay_state`
    Replay, 12 { sent: u32, received: u32, bitmap: u32, }
    /// `xfrm_replay_state_esn`, which `words` words of bitmap follow.
    ReplayBitmap, 24 { words: u32, sent: u32, received: u32, sent_high: u32, received_high: u32, window: u32, }
}

impl Address {
    pub fn ip(self, family: u16) -> Option<IpAddr> {
        match family {
            AF_INET => Some(IpAddr::from(*self.bytes.first_chunk::<4>()?)),
            AF_INET6 => Some(IpAddr::from(self.bytes)),
            _ => None,
        }
    }
}
