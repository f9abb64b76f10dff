//! Reads a file line by line, and collects every problem instead of stopping at the first.

mod ipsec;
mod peer;
mod port;

use std::collections::BTreeMap;

pub use self::ipsec::add_networks;
pub use self::peer::PeerDraft;
use self::peer::Peers;
use super::keys::PortDraft;
use super::problem::{Problems, holds_key, is_base64, reads_as_words};
use super::schema::{Property, Section};
use super::syntax::{Entry, Line, classify, squeeze};
use super::values::Parsed;
use super::{Config, IPsec, Interface, Peer, Port, consistency, text};

/// The line that a key's `read` is given, for the few keys that need more than the value.
pub struct KeyLine<'a> {
    pub entry: &'a Entry<'a>,
    number: usize,
    problems: &'a mut Problems,
}

/// The line numbers of a section's header, and of the last occurrence of each of its keys.
#[derive(Default)]
pub struct Lines {
    header: usize,
    keys: BTreeMap<&'static str, usize>,
}

impl Lines {
    /// The key's line, or the header's if the section lacks the key.
    pub fn of(&self, key: &str) -> usize {
        self.keys.get(key).copied().unwrap_or(self.header)
    }
}

/// The section that is being read.
#[derive(Default)]
enum Open<'a> {
    #[default]
    Nothing,
    /// The section's header is unknown. That one error is enough, so its keys are skipped.
    Ignored,
    Interface,
    Port(Box<PortDraft>),
    Peer(Box<PeerDraft<'a>>),
    IPsec(Box<IPsec>),
}

#[derive(Default)]
struct Reader<'a> {
    config: Config,
    open: Open<'a>,
    interface_lines: Lines,
    /// The lines of the open section, unless that is `[Interface]`.
    lines: Lines,
    port_lines: Vec<Lines>,
    ipsec_lines: Vec<Lines>,
    peers: Peers,
    problems: Problems,
}

pub fn read(text: &[u8]) -> (Config, Problems) {
    let mut reader = Reader::default();
    for (number, line) in (1..).zip(text::lines(text)) {
        if let Err(message) = reader.take(number, classify(line)) {
            reader.problems.error(number, message);
        }
        if reader.problems.must_stop() {
            return (reader.config, reader.problems);
        }
    }
    reader.close();
    let Reader { mut config, interface_lines, port_lines, ipsec_lines, peers, mut problems, .. } = reader;
    config.peers = peers.finish(&config.interface.private_key, &mut problems);
    consistency::check(&config, &interface_lines, &port_lines, &mut problems);
    ipsec::check(&config, &interface_lines, &ipsec_lines, &mut problems);
    (config, problems)
}

const LOOSE_KEY: &str =
    "this looks like a key, or the end of one, without a name; join it to the line before";
const BAD_HEADER: &str = "a section's header stands alone on its line, like [Peer]";
const NO_SECTION: &str = "this key stands before any section; put [Interface] or [Peer] above it";
const NO_EQUALS_SIGN: &str = "this line has no `=`; write `Key = value`, join it to the line before if it was wrapped, \
    or start it with # if it is a comment";

/// A base64 key on a line of its own ends in `=`, and so looks like an unknown name without a value.
fn is_loose_key(line: &Entry) -> bool {
    let is_name =
        Section::with_key(&line.key).is_some() || (line.key.len() >= 8 && reads_as_words(&line.key));
    line.key.chars().all(is_base64) && line.bare_value().is_empty() && !is_name
}

impl<'a> Reader<'a> {
    fn take(&mut self, number: usize, line: Line<'a>) -> Parsed<()> {
        match line {
            Line::Blank => Ok(()),
            Line::Section(name) => self.start(number, &name),
            Line::Entry(entry) if is_loose_key(&entry) => Err(LOOSE_KEY.into()),
            Line::Entry(entry) => self.set(number, entry),
            Line::Stray(text) => Err(if text.starts_with('[') { BAD_HEADER } else { NO_EQUALS_SIGN }.into()),
        }
    }

    fn start(&mut self, number: usize, name: &str) -> Parsed<()> {
        self.close();
        self.lines.header = number;
        self.open = match Section::named(name)? {
            Section::Interface => {
                self.interface_lines.header = number;
                Open::Interface
            }
            Section::Port => Open::Port(Box::default()),
            Section::Peer => Open::Peer(Box::new(self.peers.draft())),
            Section::IPsec if self.config.ipsec.len() == ipsec::MAX_SECTIONS => {
                self.problems.is_over_limit = true;
                return Err(format!("the limit is {} [IPsec] sections", ipsec::MAX_SECTIONS));
            }
            Section::IPsec => Open::IPsec(Box::default()),
        };
        Ok(())
    }

    fn close(&mut self) {
        let lines = std::mem::take(&mut self.lines);
        match std::mem::replace(&mut self.open, Open::Ignored) {
            Open::Peer(draft) => self.peers.add(*draft, &lines, &mut self.problems),
            Open::Port(draft) => {
                if let Some(port) = draft.finish(self.config.ports.len(), &lines, &mut self.problems) {
                    self.config.ports.push(port);
                    self.port_lines.push(lines);
                }
            }
            Open::IPsec(section) => {
                self.config.ipsec.push(*section);
                self.ipsec_lines.push(lines);
            }
            Open::Nothing | Open::Ignored | Open::Interface => {}
        }
    }

    fn set(&mut self, number: usize, entry: Entry<'a>) -> Parsed<()> {
        let (section, lines) = match self.open {
            Open::Nothing => return Err(NO_SECTION.into()),
            Open::Ignored => return Ok(()),
            Open::Interface => (Section::Interface, &mut self.interface_lines),
            Open::Port(_) => (Section::Port, &mut self.lines),
            Open::Peer(_) => (Section::Peer, &mut self.lines),
            Open::IPsec(_) => (Section::IPsec, &mut self.lines),
        };
        let key = section.key(&entry.key).ok_or_else(|| section.explain_unknown(&entry.key))?;
        let name = key.name;
        if let Some(earlier) = lines.keys.insert(name, number).filter(|_| !key.has(Property::Repeats)) {
            let hint = if name == Peer::PublicKey { "; is a [Peer] line missing?" } else { "" };
            self.problems.warn(number, format!("this {name} replaces the one on line {earlier}{hint}"));
        }
        let squeezed = squeeze(entry.bare_value());
        if squeezed.is_empty() && !key.has(Property::Repeats) && !key.has(Property::MayBeEmpty) {
            return Err(format!("{name} has no value; give it one, or remove the line"));
        }
        // Parsing an endpoint removes its spaces, which can join the pieces of a secret key.
        let is_joined_key =
            [Peer::Endpoint, Peer::ClientEndpoint].contains(&name) && holds_key(squeezed.as_bytes());
        if is_joined_key || key.has(Property::FreeText) && holds_key(entry.bare_value().as_bytes()) {
            let advice = "remove that, or give it a line of its own";
            return Err(format!("{name} seems to have a key in it; {advice}"));
        }
        let line = &mut KeyLine { entry: &entry, number, problems: &mut self.problems };
        let result = match &mut self.open {
            Open::Port(draft) => Port::read(name, draft, line).and_then(|()| draft.check_size()),
            Open::Peer(draft) => Peer::read(name, draft, line).map(|()| draft.entries.push((name, entry))),
            Open::IPsec(section) => IPsec::read(name, section, line),
            _ => Interface::read(name, &mut self.config.interface, line),
        };
        result.map_err(|message| format!("{name}: {message}"))
    }
}
