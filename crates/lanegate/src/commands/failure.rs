//! Failures under `--json`: an object on standard output, with a word that scripts can rely on.

use std::fmt::Display;
use std::io::Write;

use anyhow::Result;
use clap::error::{ContextKind, ContextValue};
use serde::Serialize;

use super::output;
use crate::config::may_hold_key;

/// The version of the JSON that `peer` and `flows` print.
pub const JSON_VERSION: u32 = 1;

/// Words may be added, but none may go or change its meaning.
#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ErrorWord {
    Usage,
    UnreadableFile,
    InvalidFile,
    NoSuchPeer,
    AmbiguousPeer,
    NameTaken,
    KeyTaken,
    AddressTaken,
    NoFreeAddress,
    NoEndpoint,
    Busy,
    NotRunning,
    GatewayTooOld,
    GatewayHasNoFile,
    GatewayRefuses,
    CannotWrite,
    /// The file has a change that the running gateway may lack.
    PartlyApplied,
    Failed,
}

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
struct Failure {
    word: ErrorWord,
    message: String,
}

impl ErrorWord {
    /// `cause` may be an error, whose own causes are kept.
    pub fn because(self, cause: impl Display) -> anyhow::Error {
        Failure { word: self, message: format!("{cause:#}") }.into()
    }

    pub fn unless(self, holds: bool, cause: impl FnOnce() -> String) -> Result<()> {
        if holds { Ok(()) } else { Err(self.because(cause())) }
    }
}

/// With `as_json`, also prints a failure as JSON.
pub fn reported(as_json: bool, outcome: Result<()>) -> Result<()> {
    outcome.inspect_err(|error| {
        let word = error.downcast_ref::<Failure>().map_or(ErrorWord::Failed, |failure| failure.word);
        as_json.then(|| print(word, &format!("{error:#}")));
    })
}

/// clap quotes a wrong argument, which may be a private key in the wrong place.
pub fn without_keys(mut error: clap::Error) -> clap::Error {
    for kind in [ContextKind::InvalidValue, ContextKind::InvalidArg, ContextKind::InvalidSubcommand] {
        if error.get(kind).is_some_and(|value| may_hold_key(value.to_string().as_bytes())) {
            error.insert(kind, ContextValue::String("(not shown, as it may be a key)".into()));
            // The advice may quote the argument too.
            error.remove(ContextKind::Suggested);
        }
    }
    error
}

/// The arguments could not be read, so whether JSON is wanted is told from their text.
pub fn report_usage_error(error: &clap::Error) {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let has_error_words = arguments.first().is_some_and(|command| command == "peer" || command == "flows");
    if error.use_stderr() && has_error_words && arguments.iter().any(|it| it == "--json") {
        print(ErrorWord::Usage, &usage_message(error));
    }
}

/// clap's message, without its label and its advice on usage.
pub fn usage_message(error: &clap::Error) -> String {
    let text = error.to_string();
    text.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ").trim_end().to_owned()
}

fn print(word: ErrorWord, message: &str) {
    let object = serde_json::json!({ "version": JSON_VERSION, "error": word, "message": message });
    // Standard error gets the message too, so nothing is lost if this fails.
    let _ = output::print(|out| writeln!(out, "{object}"));
}
