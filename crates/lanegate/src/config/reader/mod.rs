//! Reads a file line by line, and collects every problem instead of stopping at the first.

mod interface;
mod peer;
mod port;

pub use self::interface::MIN_MTU;
use self::peer::{PeerDraft, Peers};
use self::port::PortDraft;
use super::keys::{Key, Section};
use super::problem::{Problems, holds_key, is_base64};
use super::syntax::{Entry, Line, bare, classify, squeeze};
use super::values::Parsed;
use super::{Config, consistency, text};

/// The line on which each of a section's keys last stood.
#[derive(Default)]
pub struct Lines {
    pub header: usize,
    keys: Vec<(Key, usize)>,
}

impl Lines {
    fn find(&self, key: Key) -> Option<usize> {
        self.keys.iter().find(|(known, _)| *known == key).map(|(_, line)| *line)
    }

    /// The header's, if the key is absent.
    pub fn of(&self, key: Key) -> usize {
        self.find(key).unwrap_or(self.header)
    }

    fn record(&mut self, key: Key, line: usize) -> Option<usize> {
        let earlier = self.find(key);
        self.keys.retain(|(known, _)| *known != key);
        self.keys.push((key, line));
        earlier
    }
}

enum Open {
    Nothing,
    /// After an unknown section's header, which is error enough.
    Ignored,
    Interface,
    Port(Box<PortDraft>),
    Peer(PeerDraft),
}

struct Reader {
    config: Config,
    open: Open,
    interface_lines: Lines,
    /// Of the open port or peer.
    lines: Lines,
    port_lines: Vec<Lines>,
    peers: Peers,
    problems: Problems,
}

pub fn read(text: &[u8]) -> (Config, Problems) {
    let (config, interface_lines, lines, port_lines, peers, problems) = Default::default();
    let mut reader =
        Reader { config, open: Open::Nothing, interface_lines, lines, port_lines, peers, problems };
    for (number, line) in (1..).zip(text::lines(text)) {
        if let Err(message) = reader.take(number, classify(line)) {
            reader.problems.error(number, message);
        }
        if reader.problems.is_hopeless() || reader.peers.is_over_limit {
            return (reader.config, reader.problems);
        }
    }
    reader.close();
    let Reader { mut config, interface_lines, port_lines, peers, mut problems, .. } = reader;
    config.peers = peers.finish(&config.interface.private_key, &mut problems);
    consistency::check(&config, &interface_lines, &port_lines, &mut problems);
    (config, problems)
}

const LOOSE_KEY: &str =
    "this looks like a key, or the end of one, without a name; join it to the line before";

impl Reader {
    fn take(&mut self, number: usize, line: Line) -> Parsed<()> {
        match line {
            Line::Blank => Ok(()),
            Line::Section(name) => self.start(number, &name),
            Line::Entry(entry)
                if entry.key.chars().all(is_base64)
                    && bare(&entry.value).is_empty()
                    && self.is_unknown(&entry.key) =>
            {
                Err(LOOSE_KEY.into())
            }
            Line::Entry(entry) => self.set(number, &entry),
            Line::Stray(text) if text.starts_with('[') => {
                Err("a section's header stands alone on its line, like [Peer]".into())
            }
            Line::Stray(_) => {
                Err("this line has no `=`; write `Key = value`, join it to the line before if it was \
                                   wrapped, or start it with # if it is a comment"
                    .into())
            }
        }
    }

    fn is_unknown(&self, name: &str) -> bool {
        [Section::Interface, Section::Port, Section::Peer].iter().all(|section| section.key(name).is_none())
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
            Section::Peer => Open::Peer(PeerDraft::default()),
        };
        Ok(())
    }

    fn close(&mut self) {
        let lines = std::mem::take(&mut self.lines);
        match std::mem::replace(&mut self.open, Open::Ignored) {
            Open::Peer(draft) => self.peers.add(draft, &lines, &mut self.problems),
            Open::Port(draft) => {
                if let Some(port) = draft.finish(self.config.ports.len(), &lines, &mut self.problems) {
                    self.config.ports.push(port);
                    self.port_lines.push(lines);
                }
            }
            Open::Nothing | Open::Ignored | Open::Interface => {}
        }
    }

    fn set(&mut self, number: usize, entry: &Entry) -> Parsed<()> {
        let (section, lines) = match self.open {
            Open::Nothing => {
                return Err("this key stands before any section; put [Interface] or [Peer] above it".into());
            }
            Open::Ignored => return Ok(()),
            Open::Interface => (Section::Interface, &mut self.interface_lines),
            Open::Port(_) => (Section::Port, &mut self.lines),
            Open::Peer(_) => (Section::Peer, &mut self.lines),
        };
        let key = section.key(&entry.key).ok_or_else(|| section.explain_unknown(&entry.key))?;
        let name = key.name();
        if let Some(earlier) = lines.record(key, number).filter(|_| !key.repeats()) {
            let hint = if key == Key::PublicKey { "; is a [Peer] line missing?" } else { "" };
            self.problems.warn(number, format!("this {name} replaces the one on line {earlier}{hint}"));
        }
        let value = bare(&entry.value);
        let squeezed = squeeze(value);
        if squeezed.is_empty() && !key.repeats() && !matches!(key, Key::MTU | Key::Table) {
            return Err(format!("{name} has no value; give it one, or remove the line"));
        }
        // These take free text, which would carry a key into logs and to the resolver.
        let is_free = matches!(key, Key::Name | Key::DNS | Key::Endpoint | Key::EAL | Key::Device | Key::NAT);
        let is_joined_key = key == Key::Endpoint && holds_key(squeezed.as_bytes());
        if is_joined_key || is_free && holds_key(value.as_bytes()) {
            return Err(format!(
                "{name} seems to have a key in it; remove that, or give it a line of its own"
            ));
        }
        let result = match &mut self.open {
            Open::Port(draft) => draft.set(key, value),
            Open::Peer(draft) => draft.set(key, value, number, &mut self.peers, &mut self.problems),
            _ => interface::set(&mut self.config.interface, key, value, entry),
        };
        result.map_err(|message| format!("{name}: {message}"))
    }
}
