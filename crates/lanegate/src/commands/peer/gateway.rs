//! The running gateway, as far as `lanegate peer` must know it: what it can take, and how to give it a change.

use std::collections::HashSet;
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::Path;

use anyhow::{Context, Result, bail};
use lanegate_wireguard::PublicKey;
use rustix::io::Errno;

use crate::commands::failure::ErrorWord;
use crate::commands::random_key;
use crate::config::Peer;
use crate::config::edit::PeerEdit;
use crate::control::client::{self, Refusal, Reply};
use crate::control::{Request, Task};
use crate::link_name::LinkName;

/// The keys of `[Peer]` that release 0.1.0 knows besides wg-quick's. It cannot be asked for them.
const KEYS_OF_FIRST_RELEASE: [&str; 4] = ["Name", "Permit", "Deny", "RateLimit"];

pub enum Gateway {
    Down,
    /// It runs the file, and knows these keys of `[Peer]`.
    Current(Vec<String>),
    /// It runs the file, and is release 0.1.0.
    FirstRelease,
    /// It has no file, as when wg-quick has started it. It may be another implementation.
    Bare,
}

/// The public keys of the edited peers, from before and after each edit.
fn edited_public_keys(edits: &[PeerEdit]) -> impl Iterator<Item = PublicKey> {
    edits.iter().flat_map(|edit| [edit.old, edit.new]).flatten().map(|peer| peer.public_key)
}

impl Gateway {
    pub fn find(link: &LinkName, file: &Path) -> Result<Self> {
        match client::ask_within(link, &Request::PeerKeys(file.to_owned()), None)? {
            Reply::Done(json) => {
                return Ok(Self::Current(serde_json::from_reader(json).context("its answer is cut off")?));
            }
            Reply::NotRunning => return Ok(Self::Down),
            Reply::Unsupported => {}
        }
        // Reloading a peer that does not exist changes nothing. Only a gateway that can read its file accepts that.
        let no_peer = random_key()?.clamped().public_key().context("the new key is zero")?;
        Ok(match client::ask(link, Task::ReloadPeer(no_peer, file.to_owned()))? {
            Reply::Done(_) => Self::FirstRelease,
            Reply::NotRunning => Self::Down,
            Reply::Unsupported => Self::Bare,
        })
    }

    /// Fails if the gateway would run the peer without one of its restrictions, or could not read the file.
    pub fn check(&self, link: &LinkName, peer: &Peer) -> Result<()> {
        let knows = |key: &str| match self {
            Self::Down => true,
            Self::Current(keys) => keys.iter().any(|known| known == key),
            Self::FirstRelease => KEYS_OF_FIRST_RELEASE.contains(&key),
            Self::Bare => false,
        };
        let Some((key, _)) = peer.needed_keys().find(|(key, is_stock)| !is_stock && !knows(key)) else {
            return Ok(());
        };
        Err(match self {
            Self::Bare => ErrorWord::GatewayHasNoFile.because(format!(
                "{link} was not started by `lanegate up`, so it would not apply {key}; stop it, and run `lanegate up {link}`"
            )),
            _ => {
                let cure = if matches!(self, Self::FirstRelease) { "restart" } else { "upgrade" };
                ErrorWord::GatewayTooOld.because(format!("the running {link} is too old for {key}; run `lanegate {cure} {link}` first"))
            }
        })
    }

    /// Whether an error of [`Self::tell`] says that the gateway has refused the whole change.
    pub fn has_changed_nothing(error: &anyhow::Error) -> bool {
        error.downcast_ref::<Refusal>().is_some_and(|refusal| refusal.errno == Errno::INVAL.raw_os_error())
    }

    /// Call this once the file has the edits. Returns whether the gateway is running.
    pub fn tell(&self, link: &LinkName, file: &Path, edits: &[PeerEdit]) -> Result<bool> {
        let is_done = |reply: Reply| match reply {
            Reply::Done(_) => Ok(true),
            Reply::NotRunning => Ok(false),
            Reply::Unsupported => bail!("{link} does not answer"),
        };
        match self {
            // It may have been started since it was looked for, and have read the file before the edits.
            Self::Down => match Self::find(link, file)? {
                Self::Down => Ok(false),
                started => started.tell(link, file, edits),
            },
            Self::Current(_) => is_done(client::ask(
                link,
                Task::ReloadPeers(edited_public_keys(edits).collect(), file.to_owned()),
            )?),
            Self::FirstRelease => {
                let mut told = HashSet::new();
                let mut keys = edited_public_keys(edits).filter(|key| told.insert(*key));
                keys.try_fold(true, |_, key| {
                    is_done(client::ask(link, Task::ReloadPeer(key, file.to_owned()))?)
                })
            }
            Self::Bare => {
                let keeps_key =
                    |edit: &PeerEdit| edit.old.map(|it| it.public_key) == edit.new.map(|it| it.public_key);
                let removed: Vec<_> = edits
                    .iter()
                    .filter(|it| !keeps_key(it))
                    .filter_map(|it| Some(it.old?.public_key))
                    .collect();
                let peers = edits.iter().filter_map(|edit| Some((edit.new?, keeps_key(edit))));
                let peers = peers
                    .map(|(peer, is_running)| Ok((peer, if is_running { None } else { endpoint(peer)? })));
                is_done(client::set_peers(link, &removed, &peers.collect::<Result<Vec<_>>>()?)?)
            }
        }
    }
}

fn endpoint(peer: &Peer) -> Result<Option<SocketAddr>> {
    let Some(endpoint) = &peer.endpoint else { return Ok(None) };
    let addresses = (&*endpoint.host, endpoint.port).to_socket_addrs();
    Ok(addresses.with_context(|| format!("cannot resolve {endpoint}"))?.next())
}
