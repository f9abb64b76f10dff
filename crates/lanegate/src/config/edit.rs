//! Adds, changes and removes peers in a file's text, and leaves the rest of it, comments included, as it is.

use std::collections::HashMap;

use lanegate_wireguard::PublicKey;
use zeroize::Zeroizing;

use super::blocks::Block;
use super::render::{Secrets, Writer};
use super::schema::{Key, Property, Section};
use super::syntax::comment;
use super::{Peer, Source, text};

pub type Text = Zeroizing<Vec<u8>>;

/// A peer before and after, as [`Source::parse_with_notes`] gives it. `None` if it is not in the file.
#[derive(Clone, Copy)]
pub struct PeerEdit<'a> {
    pub old: Option<&'a Peer>,
    pub new: Option<&'a Peer>,
}

impl Peer {
    fn printed(&self, key: &Key) -> Text {
        let mut writer = Writer { out: Vec::new(), secrets: Secrets::Shown };
        Self::print(self, &mut writer.key(key)).expect("a vector takes any write");
        Text::new(writer.out)
    }

    /// The keys that the peer has and that no note can stand for, each with whether wg-quick knows it.
    pub fn needed_keys(&self) -> impl Iterator<Item = (&'static str, bool)> {
        let keys =
            Self::KEYS.iter().filter(|key| !key.has(Property::MayBeNote) && !self.printed(key).is_empty());
        keys.map(|key| (key.name, key.has(Property::WgQuick)))
    }

    pub fn key_names() -> impl Iterator<Item = &'static str> {
        Self::KEYS.iter().map(|key| key.name)
    }
}

struct Editor<'a> {
    lines: Vec<&'a [u8]>,
    ending: &'static [u8],
    suits_wg_quick: bool,
    /// What stands in the place of a line, by its index. It may be nothing.
    replaced: HashMap<usize, Text>,
    /// What follows a line.
    inserted: HashMap<usize, Text>,
}

impl Editor<'_> {
    /// The name is a note only if that keeps the file fit for wg-quick. A client's settings always are, so that they
    /// also suit a gateway that is too old for those keys.
    fn prefers_note(&self, key: &Key) -> bool {
        key.has(Property::MayBeNote) && (self.suits_wg_quick || key.name != Peer::Name)
    }

    fn key_lines(&self, peer: &Peer, key: &Key, as_note: bool) -> Text {
        let (mut out, prefix): (_, &[u8]) = (Text::default(), if as_note { b"# " } else { b"" });
        for line in text::lines(&peer.printed(key)) {
            out.extend([prefix, line.trim_ascii_end(), self.ending].into_iter().flatten());
        }
        out
    }

    fn new_section(&self, peer: &Peer) -> Text {
        let mut out = Text::new([self.ending, b"[Peer]", self.ending].concat());
        let (notes, keys): (Vec<_>, Vec<_>) = Peer::KEYS.iter().partition(|key| self.prefers_note(key));
        for key in notes.into_iter().chain(keys) {
            out.extend_from_slice(&self.key_lines(peer, key, self.prefers_note(key)));
        }
        out
    }

    /// Comments before and after the section stay.
    fn remove(&mut self, block: &Block) {
        let has_gap = block.lines.start > 0 && self.lines[block.lines.start - 1].trim_ascii().is_empty();
        let lines = block.lines.start - usize::from(has_gap)..block.lines.end;
        self.replaced.extend(lines.map(|line| (line, Text::default())));
    }

    /// A comment at the end of the line stays.
    fn replace(&mut self, line: usize, is_note: bool, mut new: Text) {
        let old = self.lines[line];
        if let Some(comment) = comment(if is_note { &old.trim_ascii_start()[1..] } else { old }) {
            let (kept, gap): (_, &[u8]) =
                (new.trim_ascii_end().len(), if new.is_empty() { b"" } else { b" " });
            new.truncate(kept);
            new.extend([gap, comment, self.ending].into_iter().flatten());
        }
        self.replaced.insert(line, new);
    }

    /// `blocks` are the peer's sections, of which there are seldom several.
    fn change(&mut self, blocks: &[&Block], old: &Peer, new: &Peer) {
        let Some(last_block) = blocks.last() else { return };
        let is_changed = |key: &Key| old.printed(key) != new.printed(key);
        for key in Peer::KEYS.iter().filter(|key| is_changed(key)) {
            let of_key =
                blocks.iter().flat_map(|it| it.keys().chain(it.notes())).filter(|it| it.key.name == key.name);
            let earlier: Vec<_> = of_key.collect();
            let as_note =
                if earlier.is_empty() { self.prefers_note(key) } else { earlier.iter().all(|it| it.is_note) };
            let lines = self.key_lines(new, key, as_note);
            // A later section's `AllowedIPs` replace the earlier ones, so the new lines must be in the last.
            let place =
                earlier.iter().find(|it| it.is_note == as_note && last_block.lines.contains(&it.line));
            for setting in &earlier {
                let is_place = key.name == Peer::PublicKey || place.is_some_and(|it| it.line == setting.line);
                self.replace(
                    setting.line,
                    setting.is_note,
                    if is_place { lines.clone() } else { Text::default() },
                );
            }
            if place.is_none() {
                let after = if as_note { last_block.lines.start } else { last_block.lines.end - 1 };
                self.inserted.entry(after).or_default().extend_from_slice(&lines);
            }
        }
        for block in blocks {
            let kept = block.keys().filter(|it| !is_changed(it.key) || it.key.name == Peer::PublicKey);
            let last_kept = kept.map(|it| it.line).max().unwrap_or(0);
            // A note would no longer count if the keys after it are gone, so it moves up to the header.
            let may_lose_keys = block.keys().any(|it| it.line > last_kept);
            for note in block.notes().filter(|note| may_lose_keys && note.line > last_kept) {
                let text = self.replaced.insert(note.line, Text::default());
                let text = text.unwrap_or_else(|| Text::new(self.lines[note.line].to_vec()));
                self.inserted.entry(block.lines.start).or_default().extend_from_slice(&text);
            }
        }
    }

    /// Ends the last line first, if it lacks an ending.
    fn append(&self, text: &mut Text, more: &[u8]) {
        if !more.is_empty() && !text.is_empty() && text.last() != self.ending.last() {
            text.extend_from_slice(self.ending);
        }
        text.extend_from_slice(more);
    }
}

impl Source {
    pub fn edited(&self, edits: &[PeerEdit]) -> Text {
        let (lines, blocks): (Vec<_>, _) = (text::lines(&self.text).collect(), self.blocks());
        let first = lines.first().copied().unwrap_or_default();
        let suits = |it: &Block| {
            it.section.and_then(Section::own_header).is_none()
                && it.keys().all(|it| it.key.has(Property::WgQuick))
        };
        let mut editor = Editor {
            ending: [&b"\r\n"[..], b"\r"].into_iter().find(|it| first.ends_with(it)).unwrap_or(b"\n"),
            suits_wg_quick: blocks.iter().all(suits),
            lines,
            replaced: HashMap::new(),
            inserted: HashMap::new(),
        };
        let mut by_key = HashMap::<PublicKey, Vec<&Block>>::new();
        for (key, block) in blocks.iter().filter_map(|block| Some((block.public_key?, block))) {
            by_key.entry(key).or_default().push(block);
        }
        for (old, new) in edits.iter().filter_map(|edit| Some((edit.old?, edit.new))) {
            let blocks = by_key.remove(&old.public_key).unwrap_or_default();
            match new {
                Some(new) => editor.change(&blocks, old, new),
                None => blocks.iter().for_each(|block| editor.remove(block)),
            }
        }
        let mut text = Text::new(Vec::with_capacity(self.text.len() + 4096));
        for (at, line) in editor.lines.iter().enumerate() {
            text.extend_from_slice(editor.replaced.get(&at).map_or(line, |new| new.as_slice()));
            editor.inserted.get(&at).inspect(|more| editor.append(&mut text, more));
        }
        for peer in edits.iter().filter(|edit| edit.old.is_none()).filter_map(|edit| edit.new) {
            editor.append(&mut text, &editor.new_section(peer));
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::nat_and_policy::add_rules;

    /// Changes the first peer, and checks that the result reads back as that.
    fn change(text: &str, change: impl FnOnce(&mut Peer)) -> String {
        let [one, two] = [1, 2].map(|byte| PublicKey([byte; 32]).to_string());
        let source = |text: &[u8]| Source::new("test".as_ref(), text.to_vec().into()).unwrap();
        let old_source = source(text.replace("ONE", &one).as_bytes());
        let old = old_source.parse_with_notes().unwrap().peers.remove(0);
        let mut new = old.clone();
        change(&mut new);
        let edited = old_source.edited(&[PeerEdit { old: Some(&old), new: Some(&new) }]);
        assert_eq!(source(&edited).parse_with_notes().unwrap().peers[0], new);
        String::from_utf8_lossy(&edited).replace(&one, "ONE").replace(&two, "TWO")
    }

    #[test]
    fn only_the_changed_lines_change_and_their_comments_stay() {
        let text = "[Peer] # Bob\r\npublickey=ONE # from May\r\n# why\r\nPermit = 10.1.0.1 # db\r\n\
                    RateLimit=1mbit\r\nPermit = 10.1.0.2 # wiki\r\n# the end";
        let edited = change(text, |peer| {
            (peer.public_key, peer.is_disabled) = (PublicKey([2; 32]), true);
            let permit = &mut peer.policy.as_mut().unwrap().permit;
            permit.clear();
            add_rules(permit, "10.1.0.3 tcp 22").unwrap();
            peer.client.get_or_insert_default().dns.push("corp.example".into());
        });
        let expected = "[Peer] # Bob\r\n# ClientDNS = corp.example\r\nPublicKey = TWO # from May\r\n# why\r\n\
                        Permit = 10.1.0.3/32 tcp 22 # db\r\nRateLimit=1mbit\r\n# wiki\r\nDisabled = on\r\n# the end";
        assert_eq!(edited, expected);
    }

    #[test]
    fn a_note_outlasts_the_key_after_it() {
        let edited =
            change("[Peer]\nPublicKey = ONE\n# Name = bob\nDisabled = on", |peer| peer.is_disabled = false);
        assert_eq!(edited, "[Peer]\n# Name = bob\nPublicKey = ONE\n");
    }

    #[test]
    fn a_peer_in_two_sections_changes_in_both() {
        let text = "[Peer]\nPublicKey = ONE\nDisabled = on\n[Peer]\nPublicKey = ONE\nAllowedIPs = 10.9.0.2";
        let edited = change(text, |peer| {
            (peer.public_key, peer.is_disabled) = (PublicKey([2; 32]), false);
            peer.expires = "2027-01-08".parse().ok();
        });
        assert_eq!(
            edited,
            "[Peer]\nPublicKey = TWO\n[Peer]\nPublicKey = TWO\nAllowedIPs = 10.9.0.2\nExpires = 2027-01-08\n"
        );
    }
}
