//! The sections, and the keys that each takes.

use super::problem::quoted;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Section {
    Interface,
    Port,
    Peer,
}

macro_rules! keys {
    ($($key:ident)*) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        #[allow(clippy::upper_case_acronyms, clippy::enum_variant_names, reason = "these are the file's spellings")]
        pub enum Key { $($key,)* }

        impl Key {
            pub fn name(self) -> &'static str {
                match self { $(Self::$key => stringify!($key),)* }
            }
        }
    };
}

keys! {
    PrivateKey ListenPort FwMark Address DNS MTU Table PreUp PostUp PreDown PostDown SaveConfig
    CPUs Threads Architecture HostFirewall EAL
    Relay NAT NATAddress NATPorts Forward Permit Deny RateLimit ListenTCP Metrics FailoverAddress
    Name Driver Device Gateway Role VLAN Queues Route Neighbor
    PublicKey PresharedKey AllowedIPs Endpoint PersistentKeepalive
}

impl Section {
    const ALL: [Self; 3] = [Self::Interface, Self::Port, Self::Peer];

    pub fn named(name: &str) -> Result<Self, String> {
        let found = Self::ALL.into_iter().find(|section| format!("{section:?}").eq_ignore_ascii_case(name));
        found.ok_or_else(|| format!("{} is no section; write [Interface], [Peer] or [Port]", quoted(name)))
    }

    /// Those that wg-quick knows.
    pub fn stock_keys(self) -> &'static [Key] {
        use Key::*;
        match self {
            Self::Interface => &[
                PrivateKey, ListenPort, FwMark, Address, DNS, MTU, Table, PreUp, PostUp, PreDown, PostDown,
                SaveConfig,
            ],
            Self::Port => &[],
            Self::Peer => &[PublicKey, AllowedIPs, PresharedKey, Endpoint, PersistentKeepalive],
        }
    }

    fn keys(self) -> impl Iterator<Item = Key> {
        use Key::*;
        let own: &[Key] = match self {
            Self::Interface => &[
                CPUs,
                Threads,
                Architecture,
                HostFirewall,
                EAL,
                Relay,
                NAT,
                NATAddress,
                NATPorts,
                Forward,
                Permit,
                Deny,
                RateLimit,
                ListenTCP,
                Metrics,
                FailoverAddress,
            ],
            Self::Port => &[Name, Driver, Device, Address, Gateway, Role, MTU, VLAN, Queues, Route, Neighbor],
            Self::Peer => &[Name, Permit, Deny, RateLimit],
        };
        self.stock_keys().iter().chain(own).copied()
    }

    pub fn key(self, name: &str) -> Option<Key> {
        self.keys().find(|key| key.name().eq_ignore_ascii_case(name))
    }

    /// Why `name` is no key here, and what to write instead.
    pub fn explain_unknown(self, name: &str) -> String {
        if let Some((section, key)) =
            Self::ALL.into_iter().find_map(|section| Some((section, section.key(name)?)))
        {
            return format!("{} does not belong in [{self:?}]; move it under [{section:?}]", key.name());
        }
        let start: String = name.chars().take(40).collect::<String>().to_lowercase();
        let distance = |key: &Key| strsim::damerau_levenshtein(&key.name().to_lowercase(), &start);
        match self.keys().min_by_key(distance).filter(|key| distance(key) <= key.name().len() / 3) {
            Some(key) => format!("{} is no key of [{self:?}]; did you mean {}?", quoted(name), key.name()),
            None => format!(
                "{} is no key of [{self:?}]; remove the line, or start it with # if it is a comment",
                quoted(name)
            ),
        }
    }
}

impl Key {
    /// Its lines add up. Of any other key, the last line counts.
    pub fn repeats(self) -> bool {
        use Key::*;
        self.is_hook()
            || matches!(
                self,
                Address
                    | DNS
                    | CPUs
                    | EAL
                    | Gateway
                    | Route
                    | Neighbor
                    | AllowedIPs
                    | NATAddress
                    | FailoverAddress
                    | Forward
                    | Permit
                    | Deny
            )
    }

    pub fn is_hook(self) -> bool {
        matches!(self, Self::PreUp | Self::PostUp | Self::PreDown | Self::PostDown)
    }
}
