//! What the declaration of a key consists of, and how a key is found by its name. The keys are in `keys.rs`.

use super::problem::complaint;
use super::{IPsec, Interface, Peer, Port};

#[cfg_attr(not(test), expect(dead_code, reason = "a test generates the manual from the last three fields"))]
pub struct Key {
    pub name: &'static str,
    pub properties: &'static [Property],
    /// For wg-quick's keys: the value without the typing errors that Lanegate forgives and wg does not.
    pub strip: fn(&str) -> String,
    pub syntax: &'static str,
    pub default: &'static str,
    pub description: &'static str,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Property {
    /// wg-quick knows the key, so `strip` keeps it. All other keys are Lanegate's own.
    WgQuick,
    /// The key may repeat, and its lines add up. Of any other key, the last line counts.
    Repeats,
    /// A reload refuses a change to this key of `[Interface]`. A change to any key of `[Port]` is always refused.
    NeedsRestart,
    /// `read` decides what an empty value means. Otherwise, only a key that repeats may be empty.
    MayBeEmpty,
    /// The value is text that reaches logs or the resolver, so it is refused if a secret seems pasted into it.
    FreeText,
    /// The key of `[Peer]` also counts when it is written as a comment, which wg-quick skips.
    MayBeNote,
    /// The value is a shell command: the whole rest of the line, untouched, and with any `#`.
    Command,
    /// An XDP port refuses the key, as it takes the setting from the kernel. This command sets it there.
    DpdkOnly(&'static str),
}

impl Key {
    pub fn has(&self, property: Property) -> bool {
        self.properties.contains(&property)
    }
}

/// Declares the keys of a section. The first line names the variables that the entries use. An entry has:
///
/// - a doc comment, which is the key's description in the manual, in Markdown;
/// - the key's name, its syntax and default as the manual shows them, and its [`Property`] list;
/// - `read`, which stores one line's value in the draft, and may fail with `?`;
/// - `print`, which gives the field to a method of [`KeyWriter`](super::render::KeyWriter), unless it is the default;
/// - `strip`, for a key of wg-quick's for which [`strip::number`](super::strip::number) is not right.
macro_rules! keys {
    (
        $section:ident: read($draft:ident: $draft_type:ty, $value:ident, $line:ident), print($it:ident, $out:ident);
        $(
            $(#[doc = $description:literal])+
            $name:ident = $syntax:literal, default $default:literal, $properties:expr;
            read: $read:expr;
            print: $print:expr;
            $(strip: $strip:expr;)?
        )+
    ) => {
        #[allow(non_upper_case_globals, reason = "a key's constant is spelled as in the file")]
        impl $section {
            $(pub(super) const $name: &str = stringify!($name);)+

            pub(super) const KEYS: &[super::schema::Key] = &[$(super::schema::Key {
                name: Self::$name,
                properties: &$properties,
                strip: [$(|$value: &str| $strip,)? super::strip::number][0], // The key's own, or else the default.
                syntax: $syntax,
                default: $default,
                description: concat!($($description),+),
            }),+];

            pub(super) fn read(key: &str, $draft: &mut $draft_type, $line: &mut super::reader::KeyLine) -> Parsed<()> {
                let $value = $line.entry.bare_value();
                $(if key == Self::$name { $read; })+
                Ok(())
            }

            pub(super) fn print($it: &Self, $out: &mut super::render::KeyWriter) -> std::io::Result<()> {
                $(if $out.key == Self::$name { $print?; })+
                Ok(())
            }
        }
    };
}
pub(super) use keys;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Section {
    Interface,
    Port,
    Peer,
    IPsec,
}

impl Section {
    pub const ALL: [Self; 4] = [Self::Interface, Self::Port, Self::Peer, Self::IPsec];

    pub fn named(name: &str) -> Result<Self, String> {
        let found = Self::ALL.into_iter().find(|section| format!("{section:?}").eq_ignore_ascii_case(name));
        found.ok_or_else(|| complaint(name, "is no section; write [Interface], [Peer], [Port] or [IPsec]"))
    }

    pub fn keys(self) -> &'static [Key] {
        match self {
            Self::Interface => Interface::KEYS,
            Self::Port => Port::KEYS,
            Self::Peer => Peer::KEYS,
            Self::IPsec => IPsec::KEYS,
        }
    }

    /// The header of a section that wg-quick does not know.
    pub fn own_header(self) -> Option<&'static str> {
        match self {
            Self::Interface | Self::Peer => None,
            Self::Port => Some("[Port]"),
            Self::IPsec => Some("[IPsec]"),
        }
    }

    pub fn key(self, name: &str) -> Option<&'static Key> {
        self.keys().iter().find(|key| key.name.eq_ignore_ascii_case(name))
    }

    /// The first section that has a key of this name.
    pub fn with_key(name: &str) -> Option<(Self, &'static Key)> {
        Self::ALL.into_iter().find_map(|section| Some((section, section.key(name)?)))
    }

    /// Says why `name` is not a key of this section, and what to write instead.
    pub fn explain_unknown(self, name: &str) -> String {
        if let Some((section, key)) = Self::with_key(name) {
            return format!("{} does not belong in [{self:?}]; move it under [{section:?}]", key.name);
        }
        let start: String = name.chars().take(40).collect::<String>().to_lowercase();
        let distance = |key: &&Key| strsim::damerau_levenshtein(&key.name.to_lowercase(), &start);
        let advice = match self.keys().iter().min_by_key(distance) {
            Some(key) if distance(&key) <= key.name.len() / 3 => format!("did you mean {}?", key.name),
            _ => "remove the line, or start it with # if it is a comment".into(),
        };
        complaint(name, &format!("is no key of [{self:?}]; {advice}"))
    }
}
