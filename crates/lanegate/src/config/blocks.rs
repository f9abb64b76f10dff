//! Where each section, key and note stands in a file's text.
//!
//! A *note* is a comment of the form `# Name = phone`: a setting that Lanegate reads and wg-quick skips. A peer's notes
//! stand between its header and its last key.

use std::ops::Range;

use lanegate_wireguard::PublicKey;

use super::schema::{Key, Property, Section};
use super::syntax::{Entry, Line, classify};
use super::{Peer, Source, text, values};

/// One section of the text.
pub struct Block {
    pub section: Option<Section>,
    /// The indices of its lines, from the header to the last key.
    pub lines: Range<usize>,
    pub public_key: Option<PublicKey>,
    pub settings: Vec<Setting>,
}

/// A line that is a key, or a peer's note.
pub struct Setting {
    pub line: usize,
    pub key: &'static Key,
    pub is_note: bool,
}

/// What a comment line would be without its `#`.
pub fn uncommented(line: &[u8]) -> Option<Entry<'_>> {
    if let Line::Entry(entry) = classify(line.trim_ascii_start().strip_prefix(b"#")?) {
        Some(entry)
    } else {
        None
    }
}

impl Block {
    pub fn notes(&self) -> impl Iterator<Item = &Setting> {
        self.settings.iter().filter(|it| it.is_note && self.lines.contains(&it.line))
    }

    pub fn keys(&self) -> impl Iterator<Item = &Setting> {
        self.settings.iter().filter(|it| !it.is_note)
    }
}

impl Source {
    pub(super) fn blocks(&self) -> Vec<Block> {
        let mut blocks = Vec::<Block>::new();
        for (line, bytes) in text::lines(&self.text).enumerate() {
            match (classify(bytes), blocks.last_mut()) {
                (Line::Section(name), _) => {
                    let section = Section::named(&name).ok();
                    blocks.push(Block {
                        section,
                        lines: line..line + 1,
                        public_key: None,
                        settings: Vec::new(),
                    });
                }
                (Line::Entry(entry), Some(block)) => {
                    block.lines.end = line + 1;
                    let Some(key) = block.section.and_then(|section| section.key(&entry.key)) else {
                        continue;
                    };
                    block.settings.push(Setting { line, key, is_note: false });
                    if key.name == Peer::PublicKey {
                        block.public_key = values::key(entry.bare_value()).ok();
                    }
                }
                (Line::Blank, Some(block)) => {
                    let key = uncommented(bytes).and_then(|entry| block.section?.key(&entry.key));
                    let note = key.filter(|key| key.has(Property::MayBeNote));
                    block.settings.extend(note.map(|key| Setting { line, key, is_note: true }));
                }
                _ => {}
            }
        }
        blocks
    }
}
