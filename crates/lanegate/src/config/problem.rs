//! Errors and warnings about a file. They never show a key.

use std::path::Path;

/// A file with more problems than this is probably no configuration at all.
const MAX_SHOWN: usize = 100;
/// A run of this many base64 digits could be part of a key.
const SUSPICIOUS_RUN: usize = 20;
const LONGEST_QUOTE: usize = 80;

pub fn is_base64(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || matches!(letter, '+' | '/')
}

/// The user's text for a message, unless it may hold a key.
pub fn quoted(text: &str) -> String {
    let squeezed = super::syntax::squeeze(text);
    if squeezed.split(|letter| !is_base64(letter)).any(|run| run.len() >= SUSPICIOUS_RUN)
        || squeezed.ends_with('=')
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
