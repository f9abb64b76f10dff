//! `lanegate strip`: a valid file without Lanegate's own keys, and with each value in a form that wg-quick reads.

use jiff::Timestamp;
use lanegate_router::Policy;
use lanegate_wireguard::SecretKey;
use zeroize::Zeroizing;

use super::edit::Text;
use super::schema::{Property, Section};
use super::syntax::{Line, classify, comment, squeeze};
use super::values::{self, Endpoint, Parsed, Sign, Table};
use super::{Config, Peer, PeerState, Relay, Source, text};

impl Config {
    /// One sentence for each peer or default that wg-quick would not restrict as Lanegate does.
    pub fn lost_restrictions(&self, now: Timestamp) -> Vec<String> {
        let of_policy = |policy: &Policy| {
            [
                (Peer::Permit, !policy.permit.is_empty()),
                (Peer::Deny, !policy.deny.is_empty()),
                (Peer::RateLimit, policy.bits_per_second.is_some()),
            ]
        };
        let sentence = |subject: &str, keys: Vec<(&str, bool)>| {
            let lost: Vec<_> = keys.into_iter().filter(|(_, is_set)| *is_set).map(|(key, _)| key).collect();
            (!lost.is_empty()).then(|| format!("{subject} no longer restricted by {}", lost.join(", ")))
        };
        let of_peer = |peer: &Peer| match peer.state(now) {
            PeerState::Enabled => {
                let keys = peer.policy.as_deref().into_iter().flat_map(of_policy);
                let keys = keys.chain([(Peer::Expires, peer.expires.is_some())]);
                sentence(&format!("peer {} is", peer.label()), keys.collect())
            }
            state => Some(format!("peer {} is {}, and so left out", peer.label(), state.name())),
        };
        let isolation = ("Relay = never", self.interface.relay == Relay::Never);
        let of_all = sentence(
            "the peers are",
            of_policy(&self.interface.policy).into_iter().chain([isolation]).collect(),
        );
        of_all.into_iter().chain(self.peers.iter().filter_map(of_peer)).collect()
    }
}

impl Source {
    /// The file as wg-quick can read it, and the names of what was removed. The file must be valid.
    pub fn for_wg_quick(&self) -> (Text, Vec<&'static str>) {
        let mut text = Text::new(Vec::with_capacity(2 * self.text.len()));
        let mut removed = Vec::new();
        let mut section = Section::Interface;
        for raw in text::lines(&self.text) {
            let mut comment = comment(raw);
            let start = text.len();
            match classify(raw) {
                Line::Section(name) => {
                    section = Section::named(&name).unwrap_or(section);
                    if let Some(header) = section.own_header() {
                        removed.push(header);
                        continue;
                    }
                    text.extend(format!("[{section:?}]").bytes());
                }
                Line::Entry(_) if section.own_header().is_some() => continue,
                Line::Entry(entry) => {
                    let Some(key) = section.key(&entry.key) else { continue };
                    let is_over_tcp = || entry.bare_value().parse().is_ok_and(|it: Endpoint| it.over_tcp);
                    let is_ours = !key.has(Property::WgQuick);
                    if is_ours || key.name == Peer::Endpoint && is_over_tcp() {
                        removed.push(if is_ours { key.name } else { "tcp:// endpoints" });
                        continue;
                    }
                    let value = Zeroizing::new(if key.has(Property::Command) {
                        comment = None;
                        entry.raw_value.to_vec()
                    } else {
                        (key.strip)(entry.bare_value()).into_bytes()
                    });
                    if !value.is_empty() || key.has(Property::MayBeEmpty) {
                        text.extend([key.name.as_bytes(), b" = ", &value].into_iter().flatten());
                    }
                }
                Line::Blank | Line::Stray(_) => {
                    // wg-quick knows only `#` comments, so the other kinds are turned into that.
                    let words = text::as_str(raw);
                    let words = words.trim_matches(text::is_blank);
                    if !words.is_empty() && !words.starts_with('#') {
                        text.extend(format!("# {words}").bytes());
                        comment = None;
                    }
                }
            }
            if let Some(comment) = comment {
                let gap: &[u8] = if text.len() > start { b" " } else { b"" };
                text.extend(gap.iter().chain(comment));
            }
            text.push(b'\n');
        }
        removed.sort_unstable();
        removed.dedup();
        (text, removed)
    }
}

/// Removes spaces and a leading `+`. That suits most values that are not lists, endpoints included.
pub fn number(value: &str) -> String {
    squeeze(value).trim_start_matches('+').to_owned()
}

pub fn key(value: &str) -> String {
    values::key::<SecretKey>(value).unwrap_or_default().expose_base64().to_string()
}

pub fn table(value: &str) -> String {
    match values::table(value) {
        Ok(Table::Auto) => "auto".into(),
        Ok(Table::Off) => "off".into(),
        _ => value.to_owned(),
    }
}

pub fn dns(item: &str) -> Parsed<String> {
    values::dns(item).map(|_| item.replace(['[', ']'], ""))
}

pub fn prefix(item: &str) -> Parsed<String> {
    let (sign, prefix) = values::signed_prefix(item)?;
    Ok(format!("{}{prefix}", if sign == Sign::None { "" } else { &item[..1] }))
}

pub fn joined(items: Parsed<Vec<String>>) -> String {
    items.unwrap_or_default().join(", ")
}
