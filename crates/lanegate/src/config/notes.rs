//! Reads a file's [notes](super::blocks), and carries them over to a file that replaces it.

use std::collections::HashMap;

use anyhow::Result;
use lanegate_wireguard::PublicKey;

use super::blocks::uncommented;
use super::client::Client;
use super::edit::Text;
use super::problem::holds_key;
use super::{Config, Peer, Source, text, values};

/// The note that holds the endpoint which `lanegate peer add` gives to new clients. It may stand anywhere.
pub const ENDPOINT_NOTE: &str = "PublicEndpoint";

/// Each peer's notes, with their keys' names.
type Notes = HashMap<PublicKey, Vec<(&'static str, String)>>;

impl Source {
    pub fn note(&self, name: &str) -> Option<String> {
        let mut entries = text::lines(&self.text).filter_map(uncommented);
        entries.find(|entry| entry.key.eq_ignore_ascii_case(name)).map(|entry| entry.bare_value().to_owned())
    }

    /// Leaves out a note where the peer has the key itself.
    fn peer_notes(&self) -> Notes {
        let mut notes = Notes::new();
        if !text::lines(&self.text).any(|line| uncommented(line).is_some()) {
            return notes;
        }
        let (lines, blocks): (Vec<_>, _) = (text::lines(&self.text).collect(), self.blocks());
        let of_peers = || blocks.iter().filter_map(|block| Some((block.public_key?, block)));
        for (peer, block) in of_peers() {
            for note in block.notes() {
                let value = uncommented(lines[note.line]).map(|entry| entry.bare_value().to_owned());
                notes.entry(peer).or_default().extend(value.map(|value| (note.key.name, value)));
            }
        }
        for (peer, block) in of_peers() {
            let is_no_key = |(name, _): &(&str, String)| block.keys().all(|it| it.key.name != *name);
            notes.entry(peer).and_modify(|notes| notes.retain(is_no_key));
        }
        notes
    }

    pub(super) fn add_noted_names(&self, config: &mut Config) {
        let notes = self.peer_notes();
        config.peers.iter_mut().for_each(|peer| peer.noted_name = noted_name(&notes, peer));
    }

    /// The configuration as if each note were a key. A note that would be no valid key is an ordinary comment.
    pub fn parse_with_notes(&self) -> Result<Config> {
        let ((mut config, _), notes) = (self.parse()?, self.peer_notes());
        for peer in &mut config.peers {
            peer.name = peer.name.take().or_else(|| noted_name(&notes, peer));
            let mut client = peer.client.take().unwrap_or_default();
            for (key, value) in notes.get(&peer.public_key).into_iter().flatten() {
                if *key != Peer::Name && !holds_key(value.as_bytes()) {
                    let _ = client.read(key, value);
                }
            }
            peer.client = (*client != Client::default()).then_some(client);
        }
        Ok(config)
    }

    /// This text, with the notes of `old`.
    pub fn with_notes_of(&self, old: &Self) -> Text {
        let notes = old.peer_notes();
        let by_header =
            self.blocks().into_iter().filter_map(|it| Some((it.lines.start, notes.get(&it.public_key?)?)));
        let by_header: HashMap<_, _> = by_header.collect();
        let mut text = Text::new(Vec::with_capacity(self.text.len() + old.text.len()));
        text.extend(
            old.note(ENDPOINT_NOTE)
                .iter()
                .flat_map(|it| format!("# {ENDPOINT_NOTE} = {it}\n\n").into_bytes()),
        );
        for (at, line) in text::lines(&self.text).enumerate() {
            text.extend_from_slice(line);
            for (key, value) in by_header.get(&at).copied().into_iter().flatten() {
                text.extend(format!("# {key} = {value}\n").bytes());
            }
        }
        text
    }
}

fn noted_name(notes: &Notes, peer: &Peer) -> Option<Box<str>> {
    let (_, name) = notes.get(&peer.public_key)?.iter().find(|(key, _)| *key == Peer::Name)?;
    values::name(name).ok().map(Into::into)
}
