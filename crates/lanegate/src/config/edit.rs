//! Changes to a file's text that leave the rest of it, comments included, as it is.

use std::collections::HashMap;
use std::fs::{File, Permissions};
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result};
use lanegate_wireguard::{PublicKey, SecretKey};
use zeroize::Zeroizing;

use super::keys::{Key, Section};
use super::render::{Secrets, Writer};
use super::syntax::{Entry, Line, bare, classify, comment, squeeze};
use super::values::{self, Sign};
use super::{Endpoint, Peer, Source, Table, text};

/// Names the comment `# PublicEndpoint = HOST:PORT`, the address that `lanegate peer add` gives to new clients.
#[allow(dead_code)]
pub const ENDPOINT_NOTE: &str = "PublicEndpoint";

pub type Text = Zeroizing<Vec<u8>>;

/// A section's header and what follows it, in lines.
struct Block {
    section: Option<Section>,
    /// From the header to the last key.
    lines: Range<usize>,
    public_key: Option<PublicKey>,
    has_own_keys: bool,
}

/// The value of a comment like `# Name = phone`, which wg-quick skips.
fn note(line: &[u8], name: &str) -> Option<String> {
    match classify(line.trim_ascii_start().strip_prefix(b"#")?) {
        Line::Entry(entry) if entry.key.eq_ignore_ascii_case(name) => Some(bare(&entry.value).to_owned()),
        _ => None,
    }
}

impl Source {
    fn lines(&self) -> Vec<&[u8]> {
        text::lines(&self.text).collect()
    }

    fn blocks(&self) -> Vec<Block> {
        let mut blocks = Vec::<Block>::new();
        for (at, line) in text::lines(&self.text).enumerate() {
            match (classify(line), blocks.last_mut()) {
                (Line::Section(name), _) => {
                    let section = Section::named(&name).ok();
                    blocks.push(Block { section, lines: at..at + 1, public_key: None, has_own_keys: false });
                }
                (Line::Entry(entry), Some(block @ Block { section: Some(_), .. })) => {
                    let (section, key) = block.section.map(|it| (it, it.key(&entry.key))).unzip();
                    block.lines.end = at + 1;
                    block.has_own_keys |=
                        section.zip(key.flatten()).is_some_and(|(it, key)| !it.stock_keys().contains(&key));
                    if key.flatten() == Some(Key::PublicKey) {
                        block.public_key = values::key(bare(&entry.value)).ok();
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

    /// From the comments like `# Name = phone` in peers' sections.
    pub fn noted_names(&self) -> HashMap<PublicKey, String> {
        if self.note("Name").is_none() {
            return HashMap::new();
        }
        let lines = self.lines();
        let noted = |block: Block| {
            Some((block.public_key?, lines[block.lines].iter().find_map(|line| note(line, "Name"))?))
        };
        self.blocks().into_iter().filter_map(noted).collect()
    }

    pub fn peers_noted_as(&self, name: &str) -> Vec<PublicKey> {
        self.noted_names().into_iter().filter(|(_, noted)| noted == name).map(|(key, _)| key).collect()
    }

    /// This text, with the peers' noted names and the note `heading` that `old` has.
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
        let mut writer = Writer { out: Vec::with_capacity(4096), secrets: Secrets::Shown };
        writer.peer(peer)?;
        let added = Zeroizing::new(writer.out);
        // A file that wg-quick can read stays so.
        let is_stock = !self.blocks().iter().any(|block| block.has_own_keys);
        let first = text::lines(&self.text).next().unwrap_or_default();
        let ending =
            [&b"\r\n"[..], b"\r"].into_iter().find(|ending| first.ends_with(ending)).unwrap_or(b"\n");
        let mut text = Text::new(Vec::with_capacity(self.text.len() + 2 * added.len()));
        text.extend_from_slice(&self.text);
        if !text.is_empty() && !text.ends_with(&ending[ending.len() - 1..]) {
            text.extend_from_slice(ending);
        }
        for line in text::lines(&added) {
            let prefix: &[u8] = if is_stock && line.starts_with(b"Name") { b"# " } else { b"" };
            [prefix, line.trim_ascii_end(), ending].iter().for_each(|part| text.extend_from_slice(part));
        }
        Ok(text)
    }

    /// Comments before and after the peer's section stay.
    pub fn without_peer(&self, key: &PublicKey) -> Text {
        let mut lines = self.lines();
        for block in self.blocks().into_iter().rev().filter(|block| block.public_key == Some(*key)) {
            let has_gap = block.lines.start > 0 && lines[block.lines.start - 1].trim_ascii().is_empty();
            lines.drain(block.lines.start - usize::from(has_gap)..block.lines.end);
        }
        Text::new(lines.concat())
    }

    /// The file as wg-quick reads it, and the keys that had to go. The file must be valid.
    pub fn for_wg_quick(&self) -> (Text, Vec<&'static str>) {
        let (mut text, mut removed) = (Text::new(Vec::with_capacity(2 * self.text.len())), Vec::new());
        let mut section = Section::Interface;
        for raw in text::lines(&self.text) {
            let (line, mut comment) = (classify(raw), comment(raw));
            let start = text.len();
            match line {
                Line::Section(name) => {
                    section = Section::named(&name).unwrap_or(section);
                    if section == Section::Port {
                        removed.push("[Port]");
                        continue;
                    }
                    text.extend(format!("[{section:?}]").bytes());
                }
                Line::Entry(entry) => match section.key(&entry.key) {
                    Some(Key::Endpoint) if is_over_tcp(&entry) => {
                        removed.push("tcp:// endpoints");
                        continue;
                    }
                    Some(key) if section.stock_keys().contains(&key) => {
                        let value = stock_value(key, &entry);
                        // An empty MTU undoes an earlier line.
                        if !value.is_empty() || key == Key::MTU {
                            [key.name().as_bytes(), b" = ", &value]
                                .iter()
                                .for_each(|part| text.extend_from_slice(part));
                        }
                        comment = comment.filter(|_| !key.is_hook());
                    }
                    key => {
                        removed.extend(key.filter(|_| section != Section::Port).map(Key::name));
                        continue;
                    }
                },
                Line::Blank | Line::Stray(_) => {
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
                [gap, comment].iter().for_each(|part| text.extend_from_slice(part));
            }
            text.push(b'\n');
        }
        removed.sort_unstable();
        removed.dedup();
        (text, removed)
    }
}

fn is_over_tcp(entry: &Entry) -> bool {
    bare(&entry.value).parse().is_ok_and(|endpoint: Endpoint| endpoint.over_tcp)
}

/// The value without the slips that we forgive and wg does not.
fn stock_value(key: Key, entry: &Entry) -> Text {
    let value = bare(&entry.value);
    let joined = |items: values::Parsed<Vec<String>>| items.unwrap_or_default().join(", ");
    let signed = |item: &str| {
        let (sign, prefix) = values::signed_prefix(item)?;
        Ok(format!("{}{prefix}", if sign == Sign::None { "" } else { &item[..1] }))
    };
    let clean = match key {
        _ if key.is_hook() => return Text::new(entry.raw_value.to_vec()),
        Key::Address => joined(values::spaced_list(value, signed)),
        Key::AllowedIPs => joined(values::list(value, signed)),
        Key::DNS => {
            joined(values::spaced_list(value, |item| values::dns(item).map(|_| item.replace(['[', ']'], ""))))
        }
        Key::PrivateKey | Key::PublicKey | Key::PresharedKey => {
            values::key::<SecretKey>(value).unwrap_or_default().expose_base64().to_string()
        }
        Key::SaveConfig => squeeze(value).trim_end_matches('.').to_owned(),
        Key::Table if matches!(values::table(value), Ok(Table::Off)) => "off".into(),
        Key::Table if value.is_empty() || matches!(values::table(value), Ok(Table::Auto)) => "auto".into(),
        Key::Table => value.to_owned(),
        Key::FwMark => squeeze(value).to_lowercase(),
        _ => squeeze(value).trim_start_matches('+').to_owned(),
    };
    Text::new(clean.into_bytes())
}

/// Keeps other writers of files in the same folder waiting until it is dropped.
pub fn lock_folder(path: &Path) -> Result<File> {
    let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
    let folder = path.parent().unwrap_or(&path);
    let lock = File::open(folder).and_then(|folder| folder.lock().map(|()| folder));
    lock.with_context(|| format!("cannot lock the folder {}", folder.display()))
}

/// Replaces the file whole or not at all, with mode 0600. A symbolic link stays one, and the owner stays.
pub fn write_atomically(path: &Path, text: &[u8]) -> Result<()> {
    let write = || -> std::io::Result<()> {
        let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
        let folder = path.parent().unwrap_or(&path);
        let mut file =
            tempfile::Builder::new().permissions(Permissions::from_mode(0o600)).tempfile_in(folder)?;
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
