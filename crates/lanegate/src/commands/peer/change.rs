//! Takes a change through the file, the running gateway and standard output. If a step fails, the earlier ones are
//! undone: a new private key is stored nowhere, so a peer is of no use unless its file has been printed. Only
//! a change that takes access away is never undone.

use std::collections::HashMap;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use anyhow::{Context, Result};
use lanegate_router::Policy;

use super::arguments::Operation;
use super::client_file::{self, ClientFiles};
use super::draft::Draft;
use super::gateway::Gateway;
use super::listing::Listing;
use super::parse;
use crate::audit::{Actor, Event, Identity, LogFile, PeerSettings, Record, User, Via};
use crate::commands::await_turn;
use crate::commands::failure::ErrorWord;
use crate::config::edit::PeerEdit;
use crate::config::{Config, Peer, PeerState, Source};
use crate::control::client;
use crate::folder_lock::FolderLock;
use crate::link_name::LinkName;
use crate::replace_file::replace_file;

/// Each operation comes with what to put before its error, such as its line in a batch.
pub fn run(
    link: &LinkName,
    file: &Path,
    operations: &[(Option<String>, Operation)],
    as_json: bool,
) -> Result<()> {
    let _turn = await_turn(link).map_err(|error| ErrorWord::Busy.because(error))?;
    file.metadata().map_err(|error| {
        ErrorWord::UnreadableFile.because(format!("cannot read {}: {error}", file.display()))
    })?;
    // A gateway that is saving its file needs the folder's lock before it can answer, so we never ask with that held.
    let refused = |error| ErrorWord::GatewayRefuses.because(error);
    let gateway = Gateway::find(link, file).map_err(refused)?;
    let claims_prefixes = |(_, operation): &(_, Operation)| match operation {
        Operation::Set(set) => !set.settings.network.is_empty(),
        other => matches!(other, Operation::Add(_)),
    };
    let running = operations.iter().any(claims_prefixes).then(|| client::running_peers(link));
    let running = running.transpose().map_err(refused)?.unwrap_or_default();

    let lock = FolderLock::around(file).map_err(|error| ErrorWord::CannotWrite.because(error))?;
    let old_bytes = Source::read_bytes(file).map_err(|error| ErrorWord::UnreadableFile.because(error))?;
    let (source, config) = parse(file, old_bytes.clone())?;
    let mut draft = Draft::new(&config, running);
    for (place, operation) in operations {
        draft
            .apply(operation)
            .map_err(|error| place.iter().fold(error, |error, place| error.context(place.clone())))?;
    }
    let edits: Vec<_> = draft.edits().map(|(edit, _)| edit).collect();
    edits.iter().filter_map(|edit| edit.new).try_for_each(|peer| gateway.check(link, peer))?;
    let mut listing = describe(&draft, &source, &config)?;
    let has_one_file = listing.peers.iter().filter(|it| it.client_file.is_some()).count() <= 1;
    ErrorWord::Usage
        .unless(as_json || has_one_file, || "several client files can be printed only with --json".into())?;
    let text = source.edited(&edits);
    check_reads_back(&Source::new(file, text.clone())?, &edits)?;
    replace_file(file, &text).map_err(|error| ErrorWord::CannotWrite.because(error))?;
    drop(lock);

    let undo: Vec<_> = edits.iter().map(|edit| PeerEdit { old: edit.new, new: edit.old }).collect();
    let announce = |edits: &[PeerEdit], listing: &Listing| {
        let is_running = gateway.tell(link, file, edits)?;
        if !is_running {
            audit(link, &config, edits, listing);
        }
        anyhow::Ok(is_running)
    };
    let told = announce(&edits, &listing);
    let is_gateway_unchanged = told.as_ref().is_err_and(Gateway::has_changed_nothing);
    listing.running = told.as_ref().ok().copied();
    if let Err(error) = told.map_err(refused).and_then(|_| print(&listing, as_json)) {
        if edits.iter().all(is_revocation) {
            let cure = format!("the file keeps the change; run `lanegate reload {link}`");
            return Err(ErrorWord::PartlyApplied.because(format!("{error:#}\n{cure}")));
        }
        let restored = restore(file, &text, &old_bytes);
        // A gateway that has failed in another way than by refusing may have taken a part of the change.
        let untold = restored.and_then(|()| match announce(&undo, &listing) {
            Err(_) if is_gateway_unchanged => Ok(()),
            outcome => outcome.map(drop),
        });
        return Err(match untold {
            Ok(()) => error.context("nothing is changed"),
            Err(later) => {
                ErrorWord::PartlyApplied.because(format!("{error:#}; the change cannot be undone: {later:#}"))
            }
        });
    }
    listing.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    for ((_, client), entry) in draft.edits().zip(&listing.peers).filter(|_| !as_json) {
        let shown = entry.client_file.as_ref().filter(|_| client.is_some_and(|it| it.wants_qr_code));
        shown.inspect(|text| client_file::print_qr_code(text.as_bytes()));
    }
    match listing.running {
        Some(true) => tracing::info!("{link} has the change"),
        _ => tracing::info!("{link} is not running, and gets the change when it starts"),
    }
    Ok(())
}

/// Access that was meant to end must not come back because the gateway could not be told.
fn is_revocation(edit: &PeerEdit) -> bool {
    edit.new.is_none_or(|new| edit.old.is_some_and(|old| *new == Peer { is_disabled: true, ..old.clone() }))
}

/// A peer's own `Permit` or `Deny` rules replace those of `[Interface]`, which may be meant to hold for all.
fn displaced_defaults(config: &Config, old: Option<&Peer>, new: &Peer) -> impl Iterator<Item = String> {
    let has_rules = |policy: Option<&Policy>| {
        policy.map_or([false; 2], |it| [&it.permit, &it.deny].map(|it| !it.is_empty()))
    };
    let [defaults, had, has] =
        [Some(&config.interface.policy), old.and_then(|it| it.policy.as_deref()), new.policy.as_deref()]
            .map(has_rules);
    let displaced = ["Permit", "Deny"]
        .into_iter()
        .enumerate()
        .filter(move |&(at, _)| defaults[at] && has[at] && !had[at]);
    displaced.map(|(_, key)| {
        format!("its own {key} rules replace those of [Interface]; repeat those that should still hold")
    })
}

fn describe(draft: &Draft, source: &Source, config: &Config) -> Result<Listing> {
    let (mut listing, files) = (Listing::new(config), ClientFiles::new(source, config));
    for (edit, client) in draft.edits() {
        let Some(peer) = edit.new else {
            edit.old.inspect(|old| listing.add(config, old).removed = true);
            continue;
        };
        listing.add(config, peer).client_file =
            client.map(|it| files.text(peer, it.private_key.clone())).transpose()?;
        let (mut warnings, settings) = (Vec::new(), client_file::settings(config, peer));
        if edit.old.is_none_or(|old| old.client != peer.client) {
            warnings.extend(client_file::dns_warnings(&settings));
        }
        warnings.extend(displaced_defaults(config, edit.old, peer));
        if peer.state(listing.now) == PeerState::Expired {
            warnings.push(
                "it has expired, and cannot connect; `lanegate peer set --expires` gives it more time".into(),
            );
        }
        let forwards = config.interface.nat.forwards.iter().filter(|_| edit.old.is_none());
        for forward in forwards.filter(|it| settings.addresses.contains(&it.target.ip())) {
            warnings.push(format!("a Forward line opens {} to the outside", forward.target));
        }
        listing
            .warnings
            .extend(warnings.into_iter().map(|warning| format!("peer {}: {warning}", peer.label())));
    }
    Ok(listing)
}

/// Parses the edited file, and fails if a peer reads back differently, as one with a quoted name would.
fn check_reads_back(edited: &Source, edits: &[PeerEdit]) -> Result<()> {
    let config = edited
        .parse_with_notes()
        .map_err(|error| ErrorWord::Usage.because(error.context("with the change")))?;
    let by_key: HashMap<_, _> = config.peers.iter().map(|peer| (peer.public_key, peer)).collect();
    edits.iter().filter_map(|edit| edit.new).try_for_each(|peer| {
        // `AllowedIPs` are not compared: of two peers with one prefix the later owns it, so removing that one changes
        // the other's.
        let read = by_key
            .get(&peer.public_key)
            .map(|it| Peer { allowed_ips: peer.allowed_ips.clone(), ..(*it).clone() });
        ErrorWord::Usage.unless(read.as_ref() == Some(peer), || {
            format!("peer {} would not read back the same; use a plainer name", peer.label())
        })
    })
}

/// Unlike other output, a client's file must reach its reader.
fn print(listing: &Listing, as_json: bool) -> Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    let printed = if as_json { listing.write_json(&mut out) } else { listing.write_client_files(&mut out) };
    let has_file = listing.peers.iter().any(|it| it.client_file.is_some());
    printed
        .and_then(|()| out.flush())
        .or_else(|it| if has_file { Err(it) } else { Ok(()) })
        .context("cannot print the client's file")
}

fn restore(file: &Path, ours: &[u8], old: &[u8]) -> Result<()> {
    let _lock = FolderLock::around(file)?;
    anyhow::ensure!(**Source::read_bytes(file)? == *ours, "{} has been changed again", file.display());
    replace_file(file, old)
}

/// Logs the edits for a gateway that is down, and so cannot.
fn audit(link: &LinkName, config: &Config, edits: &[PeerEdit], listing: &Listing) {
    let Some(path) = &config.interface.audit_log else { return };
    let (by, mut lines) = (Actor { via: Via::Peer, user: Some(User::of_this_process()) }, Vec::new());
    let settings = |peer: &Peer| PeerSettings {
        identity: Identity { peer: peer.label(), public_key: peer.public_key.to_string() },
        access: listing.access(peer),
        endpoint: peer.endpoint.as_ref().map(ToString::to_string),
        persistent_keepalive: peer.persistent_keepalive,
        preshared_key: peer.preshared_key.clone(),
    };
    for edit in edits {
        let [old, new] = [edit.old, edit.new].map(|peer| peer.map(settings));
        let has_same_key = edit.old.map(|it| it.public_key) == edit.new.map(|it| it.public_key);
        let (old, new) = (old.as_ref(), new.as_ref());
        let pairs = if has_same_key { [(old, new), (None, None)] } else { [(None, new), (old, None)] };
        for event in pairs.into_iter().filter_map(|(old, new)| Event::of_change(old, new, Some(&by))) {
            Record(listing.now, event).append_line(link.as_str(), &mut lines);
        }
    }
    // Revoking access must work on a full disk too, so this is only a warning.
    if let Err(error) = LogFile::at(path).append(&mut &lines[..]) {
        tracing::warn!("the change is missing from the AuditLog {}: {error}", path.display());
    }
}
