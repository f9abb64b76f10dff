//! Errors and warnings about a file. They never show a key.

use std::path::Path;

/// A file with more problems than this is probably no configuration at all.
const MAX_SHOWN: usize = 100;
/// A run of this many base64 digits could be part of a key.
const SUSPICIOUS_RUN: usize = 20;
const CERTAIN_RUN: usize = 32;
const LONGEST_QUOTE: usize = 80;

pub fn is_base64(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || matches!(letter, '+' | '/')
}

/// Whether `len` or more base64 digits in a row mix their cases as a key's do, and words and paths do not.
fn has_mixed_run(text: &[u8], len: usize) -> bool {
    let is_mixed = |run: &[u8]| {
        run.iter().filter(|it| it.is_ascii_uppercase()).count() > 3 && run.iter().any(u8::is_ascii_lowercase)
    };
    text.split(|byte| !is_base64(char::from(*byte))).any(|run| run.len() >= len && is_mixed(run))
}

/// Sure enough to refuse a value: most of a key, or the end of one.
pub fn holds_key(text: &[u8]) -> bool {
    let is_tail = |part: &[u8]| part.ends_with(b"=") && has_mixed_run(part, SUSPICIOUS_RUN / 2);
    has_mixed_run(text, CERTAIN_RUN) || text.split_inclusive(|it| !is_base64(char::from(*it))).any(is_tail)
}

/// Sure enough not to show it.
pub fn may_hold_key(text: &[u8]) -> bool {
    holds_key(text) || has_mixed_run(text, SUSPICIOUS_RUN)
}

/// The user's text for a message, unless it may hold a key.
pub fn quoted(text: &str) -> String {
    let squeezed = super::syntax::squeeze(text);
    if squeezed.split(|letter| !is_base64(letter)).any(|run| run.len() >= SUSPICIOUS_RUN)
        || squeezed.contains('=')
        || has_mixed_run(squeezed.as_bytes(), 0)
    {
        return "this text (not shown, as it may be a key)".into();
    }
    let shown: String =
        text.chars().take(LONGEST_QUOTE).map(|it| if it.is_control() { '\u{fffd}' } else { it }).collect();
    format!("`{shown}{}`", if text.chars().nth(LONGEST_QUOTE).is_some() { "…" } else { "" })
}

#[derive(Default)]
pub struct Problems {
    errors: Vec<(usize, String)>,
    warnings: Vec<(usize, String)>,
    unshown_warnings: usize,
}

impl Problems {
    pub fn error(&mut self, line: usize, message: impl Into<String>) {
        if !self.is_hopeless() {
            self.errors.push((line, message.into()));
        }
    }

    pub fn warn(&mut self, line: usize, message: impl Into<String>) {
        match self.warnings.len() {
            MAX_SHOWN => self.unshown_warnings += 1,
            _ => self.warnings.push((line, message.into())),
        }
    }

    pub fn has_errors(&self) -> bool {
        !self.errors.is_empty()
    }

    pub fn is_hopeless(&self) -> bool {
        self.errors.len() >= MAX_SHOWN
    }

    /// The errors, or else the warnings.
    pub fn describe(self, path: &Path) -> Vec<String> {
        let ending = match (self.is_hopeless(), self.has_errors(), self.unshown_warnings) {
            (true, ..) => Some("further errors are not shown".to_owned()),
            (_, false, more @ 1..) => Some(format!("{more} more warnings are not shown")),
            _ => None,
        };
        let mut problems = if self.has_errors() { self.errors } else { self.warnings };
        problems.sort_by_key(|(line, _)| *line);
        let lines =
            problems.into_iter().map(|(line, message)| format!("{}:{line}: {message}", path.display()));
        lines.chain(ending.map(|ending| format!("{}: {ending}", path.display()))).collect()
    }
}
