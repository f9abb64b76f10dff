//! Changes to a file's text that leave the rest of it, comments included, as it is.
//!
//! A *note* is a comment of the form `# Name = phone`: a setting that Lanegate reads and wg-quick skips.

use std::collections::HashMap;
use std::fs::{File, Permissions};
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result};
use lanegate_wireguard::PublicKey;
use zeroize::Zeroizing;

use super::render::{Secrets, Writer};
use super::schema::{Property, Section};
use super::syntax::{Line, classify};
use super::{Peer, Source, text, values};

/// The note that holds the endpoint which `lanegate peer add` gives to new clients.
pub const ENDPOINT_NOTE: &str = "PublicEndpoint";

pub type Text = Zeroizing<Vec<u8>>;

/// One section of the file's text.
struct Block {
    /// The indices of its lines, from the header to the last key.
    lines: Range<usize>,
    public_key: Option<PublicKey>,
    has_lanegate_keys: bool,
}

/// The value of the note `name`, if this line is that note.
fn note(line: &[u8], name: &str) -> Option<String> {
    let Line::Entry(entry) = classify(line.trim_ascii_start().strip_prefix(b"#")?) else { return None };
    entry.key.eq_ignore_ascii_case(name).then(|| entry.bare_value().to_owned())
}

impl Source {
    fn blocks(&self) -> Vec<Block> {
        let mut blocks = Vec::<Block>::new();
        let mut section = None;
        for (at, line) in text::lines(&self.text).enumerate() {
            match (classify(line), section.zip(blocks.last_mut())) {
                (Line::Section(name), _) => {
                    section = Section::named(&name).ok();
                    blocks.push(Block { lines: at..at + 1, public_key: None, has_lanegate_keys: false });
                }
                (Line::Entry(entry), Some((section, block))) => {
                    block.lines.end = at + 1;
                    let Some(key) = section.key(&entry.key) else { continue };
                    block.has_lanegate_keys |= !key.has(Property::WgQuick);
                    if key.name == Peer::PublicKey {
                        block.public_key = values::key(entry.bare_value()).ok();
                    }
                }
                _ => {}
            }
        }
        blocks
    }

    pub fn note(&self, name: &str) -> Option<String> {
        text::lines(&self.text).find_map(|line| note(line, name))
    }

    /// The peers that have a `Name` note in their section, with that name.
    pub fn noted_names(&self) -> HashMap<PublicKey, String> {
        if self.note("Name").is_none() {
            return HashMap::new();
        }
        let lines: Vec<_> = text::lines(&self.text).collect();
        let noted = |block: Block| {
            Some((block.public_key?, lines[block.lines].iter().find_map(|line| note(line, "Name"))?))
        };
        self.blocks().into_iter().filter_map(noted).collect()
    }

    pub fn peers_noted_as(&self, name: &str) -> Vec<PublicKey> {
        self.noted_names().into_iter().filter(|(_, noted)| noted == name).map(|(key, _)| key).collect()
    }

    /// This text, with notes copied from `old`: the one called `heading` at the top, and each peer's `Name`.
    pub fn with_notes_of(&self, old: &Self, heading: &str) -> Text {
        let names = old.noted_names();
        let name_at = |block: Block| Some((block.lines.start, names.get(&block.public_key?)?));
        let headers: HashMap<_, _> = self.blocks().into_iter().filter_map(name_at).collect();
        let mut text = Text::new(Vec::with_capacity(self.text.len() + old.text.len()));
        text.extend(old.note(heading).iter().flat_map(|it| format!("# {heading} = {it}\n\n").into_bytes()));
        for (at, line) in text::lines(&self.text).enumerate() {
            text.extend_from_slice(line);
            text.extend(headers.get(&at).iter().flat_map(|name| format!("# Name = {name}\n").into_bytes()));
        }
        text
    }

    pub fn with_peer(&self, peer: &Peer) -> Result<Text> {
        let mut added = Text::default();
        Writer { out: &mut *added, secrets: Secrets::Shown }.peer(peer)?;
        // If wg-quick can read the file, the peer's name is written as a note, so that it still can.
        let suits_wg_quick = !self.blocks().iter().any(|block| block.has_lanegate_keys);
        let first = text::lines(&self.text).next().unwrap_or_default();
        let ending = [&b"\r\n"[..], b"\r"].into_iter().find(|it| first.ends_with(it)).unwrap_or(b"\n");
        let mut text = self.text.clone();
        if !text.is_empty() && !text.ends_with(&ending[ending.len() - 1..]) {
            text.extend_from_slice(ending);
        }
        for line in text::lines(&added) {
            let prefix: &[u8] = if suits_wg_quick && line.starts_with(b"Name =") { b"# " } else { b"" };
            [prefix, line.trim_ascii_end(), ending].iter().for_each(|part| text.extend_from_slice(part));
        }
        Ok(text)
    }

    /// This text without the peer's sections. Comments before and after them stay.
    pub fn without_peer(&self, key: &PublicKey) -> Text {
        let mut lines: Vec<_> = text::lines(&self.text).collect();
        for block in self.blocks().into_iter().rev().filter(|block| block.public_key == Some(*key)) {
            let has_gap = block.lines.start > 0 && lines[block.lines.start - 1].trim_ascii().is_empty();
            lines.drain(block.lines.start - usize::from(has_gap)..block.lines.end);
        }
        Text::new(lines.concat())
    }
}

/// Replaces the file whole or not at all, with mode 0600. It follows a symbolic link, and keeps the owner.
pub fn write_atomically(path: &Path, text: &[u8]) -> Result<()> {
    let write = || -> std::io::Result<()> {
        let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
        let folder = path.parent().unwrap_or(&path);
        let private = Permissions::from_mode(0o600);
        let mut file = tempfile::Builder::new().permissions(private).tempfile_in(folder)?;
        if let Ok(old) = path.metadata() {
            // Only root may give a file away; anyone else who may replace it becomes its owner.
            let _ = std::os::unix::fs::fchown(&file, Some(old.uid()), Some(old.gid()));
        }
        file.write_all(text)?;
        file.as_file().sync_all()?;
        file.persist(&path)?;
        File::open(folder)?.sync_all()
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
