//! `lanegate peer`: lists a file's peers and changes them, also on the running gateway.

mod addresses;
mod arguments;
mod change;
mod client_file;
mod draft;
mod gateway;
mod listing;

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Parser;
use lanegate_wireguard::SecretKey;
use zeroize::Zeroizing;

pub use self::arguments::Command;
use self::arguments::{Call, Operation};
use self::client_file::ClientFiles;
pub use self::client_file::public_endpoint;
use self::draft::Draft;
use self::listing::Listing;
use super::failure::{self, ErrorWord};
use super::{LONGEST_WAIT, output, status};
use crate::config::{Config, Source, locate};
use crate::link_name::LinkName;

pub fn run(command: Command) -> Result<()> {
    match command {
        Command::List(Call { target, json, .. }) => failure::reported(json, list(&target, json)),
        Command::Show(Call { target, rest, json }) => {
            failure::reported(json, show(&target, &rest.peers, json))
        }
        Command::Add(call) => change(call, Operation::Add),
        Command::Set(call) => change(call, Operation::Set),
        Command::Rotate(call) => change(call, Operation::Rotate),
        Command::Disable(call) => change(call, Operation::Disable),
        Command::Enable(call) => change(call, Operation::Enable),
        Command::Remove(call) => change(call, Operation::Remove),
        Command::Batch(Call { target, .. }) => failure::reported(true, batch(&target)),
    }
}

fn link_and_file(target: &Path) -> Result<(LinkName, PathBuf)> {
    let file = std::path::absolute(locate(target))?;
    Ok((LinkName::of_file(&file).map_err(|error| ErrorWord::Usage.because(error))?, file))
}

fn parse(file: &Path, bytes: Zeroizing<Vec<u8>>) -> Result<(Source, Config)> {
    let parsed =
        Source::new(file, bytes).and_then(|source| source.parse_with_notes().map(|config| (source, config)));
    parsed.map_err(|error| ErrorWord::InvalidFile.because(error))
}

fn read(file: &Path) -> Result<(Source, Config)> {
    parse(file, Source::read_bytes(file).map_err(|error| ErrorWord::UnreadableFile.because(error))?)
}

fn change<T: clap::Args>(Call { target, rest, json }: Call<T>, operation: fn(T) -> Operation) -> Result<()> {
    let outcome = link_and_file(&target)
        .and_then(|(link, file)| change::run(&link, &file, &[(None, operation(rest))], json));
    failure::reported(json, outcome)
}

fn batch(target: &Path) -> Result<()> {
    let ((link, file), mut operations) = (link_and_file(target)?, Vec::new());
    for (number, line) in (1..).zip(std::io::stdin().lines()) {
        let (line, place) = (line.context("cannot read standard input")?, format!("line {number}"));
        if line.trim().is_empty() {
            continue;
        }
        let words = serde_json::from_str::<Vec<String>>(&line)
            .map_err(|_| r#"write a JSON list of texts, like ["add", "carol"]"#.into());
        let operation = words.and_then(|words| {
            Operation::try_parse_from(words).map_err(|it| failure::usage_message(&failure::without_keys(it)))
        });
        let operation = operation.map_err(|fault| ErrorWord::Usage.because(format!("{place}: {fault}")))?;
        operations.push((Some(place), operation));
    }
    change::run(&link, &file, &operations, true)
}

fn list(target: &Path, as_json: bool) -> Result<()> {
    let (link, file) = link_and_file(target)?;
    let (_, config) = read(&file)?;
    let mut listing = Listing::new(&config);
    let status = status::ask(&link, None, LONGEST_WAIT).unwrap_or_else(|error| {
        listing.warnings.push(format!("cannot tell who is connected: {error:#}"));
        None
    });
    listing.running = status.as_ref().map(|status| !status.threads.is_empty());
    let running = status.into_iter().flat_map(|status| status.peers);
    let mut running: HashMap<_, _> = running.map(|peer| (peer.public_key.clone(), peer)).collect();
    for peer in &config.peers {
        let entry = listing.add(&config, peer);
        entry.set_status(running.remove(entry.public_key()));
    }
    if !running.is_empty() {
        listing
            .warnings
            .push(format!("{link} also runs peers that the file lacks; `lanegate status {link}` shows them"));
    }
    listing.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    output::print(|out| if as_json { listing.write_json(out) } else { listing.write_table(out) }).map(drop)
}

fn show(target: &Path, names: &[String], as_json: bool) -> Result<()> {
    ErrorWord::Usage.unless(as_json || names.len() == 1, || {
        "several client files can be printed only with --json".into()
    })?;
    let (source, config) = read(&link_and_file(target)?.1)?;
    let (draft, files, mut listing) =
        (Draft::new(&config, Vec::new()), ClientFiles::new(&source, &config), Listing::new(&config));
    for name in names {
        let (_, peer) = draft.find(name)?;
        listing.add(&config, peer).client_file = Some(files.text(peer, SecretKey::default())?);
    }
    output::print(|out| if as_json { listing.write_json(out) } else { listing.write_client_files(out) })?;
    if !as_json {
        tracing::info!(
            "the client's PrivateKey is stored nowhere here; if it is lost, use `lanegate peer rotate`"
        );
    }
    Ok(())
}
