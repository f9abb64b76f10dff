//! Prints a configuration in one canonical form, which reads back as the same configuration.

use std::fmt::Display;
use std::io::{self, Write};

use lanegate_router::Route;
use lanegate_wireguard::SecretKey;

use super::problem::{is_base64, may_hold_key};
use super::schema::Key;
use super::{Config, IPsec, Interface, Peer, Port};

#[derive(Clone, Copy, PartialEq)]
pub enum Secrets {
    Hidden,
    Shown,
}

const HIDDEN: &str = "(hidden)";
/// A key in base64 has this many digits before its `=`.
const KEY_DIGITS: usize = 43;

pub struct Writer<W> {
    pub out: W,
    pub secrets: Secrets,
}

impl<W: Write> Writer<W> {
    pub fn config(&mut self, config: &Config) -> io::Result<()> {
        writeln!(self.out, "[Interface]")?;
        Interface::KEYS.iter().try_for_each(|key| Interface::print(&config.interface, &mut self.key(key)))?;
        for port in &config.ports {
            writeln!(self.out, "\n[Port]")?;
            Port::KEYS.iter().try_for_each(|key| Port::print(port, &mut self.key(key)))?;
        }
        for section in &config.ipsec {
            writeln!(self.out, "\n[IPsec]")?;
            IPsec::KEYS.iter().try_for_each(|key| IPsec::print(section, &mut self.key(key)))?;
        }
        config.peers.iter().try_for_each(|peer| self.peer(peer))?;
        self.out.flush()
    }

    pub fn peer(&mut self, peer: &Peer) -> io::Result<()> {
        writeln!(self.out, "\n[Peer]")?;
        Peer::KEYS.iter().try_for_each(|key| Peer::print(peer, &mut self.key(key)))
    }

    pub(super) fn key(&mut self, key: &Key) -> KeyWriter<'_> {
        KeyWriter { key: key.name, out: &mut self.out, hides_secrets: self.secrets == Secrets::Hidden }
    }
}

/// Prints the lines of one key. Each method prints nothing if it is given no items, such as `None`.
pub(super) struct KeyWriter<'a> {
    pub key: &'static str,
    out: &'a mut dyn Write,
    hides_secrets: bool,
}

impl KeyWriter<'_> {
    /// One line for each item.
    pub fn lines(&mut self, items: impl IntoIterator<Item: Display>) -> io::Result<()> {
        items.into_iter().try_for_each(|item| writeln!(self.out, "{} = {item}", self.key))
    }

    /// One line, with commas between the items.
    pub fn list(&mut self, items: impl IntoIterator<Item: Display>) -> io::Result<()> {
        let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
        self.lines((!items.is_empty()).then(|| items.join(", ")))
    }

    /// As [`Self::list`], but an item that looks like a secret key is hidden whenever secrets are.
    pub fn names(&mut self, items: impl Iterator<Item = String>) -> io::Result<()> {
        let hides = self.hides_secrets;
        self.list(items.map(|item| if hides && may_hold_key(item.as_bytes()) { HIDDEN.into() } else { item }))
    }

    pub fn secret(&mut self, secret: &SecretKey) -> io::Result<()> {
        match self.hides_secrets {
            _ if !secret.is_set() => Ok(()),
            true => self.lines([HIDDEN]),
            false => self.lines([&*secret.expose_base64()]),
        }
    }

    /// One line for each free text, such as a command. A part that looks like a key is hidden whenever secrets are.
    pub fn texts(&mut self, texts: impl IntoIterator<Item: AsRef<[u8]>>) -> io::Result<()> {
        for text in texts {
            write!(self.out, "{} = ", self.key)?;
            for part in text.as_ref().split_inclusive(|byte| !is_base64(char::from(*byte))) {
                let is_key = (part.len() > KEY_DIGITS && part.ends_with(b"=")) || may_hold_key(part);
                self.out.write_all(if is_key && self.hides_secrets { HIDDEN.as_bytes() } else { part })?;
            }
            writeln!(self.out)?;
        }
        Ok(())
    }

    /// A default route with a next hop is printed as a `Gateway` line.
    pub fn route(&mut self, Route { prefix, via }: &Route) -> io::Result<()> {
        match via {
            Some(via) if prefix.prefix_len() == 0 => writeln!(self.out, "{} = {via}", Port::Gateway),
            Some(via) => self.lines([format!("{prefix} via {via}")]),
            None => self.lines([prefix]),
        }
    }
}
