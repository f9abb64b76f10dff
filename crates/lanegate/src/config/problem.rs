//! Errors and warnings about a file. They never show text that may be a secret key.

use std::path::Path;

use anyhow::{Result, bail};
use zeroize::Zeroizing;

/// A file with more problems than this is probably no configuration at all.
const MAX_SHOWN: usize = 100;
/// This many base64 digits in a row may be part of a secret key. `CERTAIN_RUN` of them count as one.
const SUSPICIOUS_RUN: usize = 20;
const CERTAIN_RUN: usize = 32;
const LONGEST_QUOTE: usize = 80;
/// The abbreviations in the names of settings, which would not pass for words.
const ABBREVIATIONS: [&str; 13] =
    ["IPv4", "IPv6", "IPs", "IP", "DNS", "MTU", "TCP", "UDP", "NAT", "CPUs", "CPU", "VLAN", "MAC"];
/// The longest text that may pass for words. A WireGuard key has 43 base64 digits, so a whole key never does.
const LONGEST_WORDS: usize = 40;

pub fn is_base64(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || matches!(letter, '+' | '/')
}

/// Whether `len` or more base64 digits in a row mix upper and lower case. Keys do that; words and paths do not.
fn has_mixed_run(text: &[u8], len: usize) -> bool {
    let is_mixed = |run: &[u8]| {
        run.iter().filter(|it| it.is_ascii_uppercase()).count() > 3 && run.iter().any(u8::is_ascii_lowercase)
    };
    text.split(|byte| !is_base64(char::from(*byte))).any(|run| run.len() >= len && is_mixed(run))
}

/// Whether the text holds most of a key, or the end of one. That is certain enough to refuse the value.
pub fn holds_key(text: &[u8]) -> bool {
    let is_tail = |part: &[u8]| part.ends_with(b"=") && has_mixed_run(part, SUSPICIOUS_RUN / 2);
    has_mixed_run(text, CERTAIN_RUN) || text.split_inclusive(|it| !is_base64(char::from(*it))).any(is_tail)
}

/// A looser test than [`holds_key`]: such text is accepted, but never shown.
pub fn may_hold_key(text: &[u8]) -> bool {
    holds_key(text) || has_mixed_run(text, SUSPICIOUS_RUN)
}

/// Whether base64 digits are words run together, like `ExcludedApplications`: only letters, mostly of one case, and
/// with the vowels that words need. Fewer than one in 500 pieces of keys pass, of those with 20 digits or more.
pub fn reads_as_words(run: &str) -> bool {
    let rest = Zeroizing::new(ABBREVIATIONS.iter().fold(run.to_owned(), |rest, it| rest.replace(it, "")));
    let capitals = rest.bytes().filter(u8::is_ascii_uppercase).count();
    let vowels = rest.bytes().filter(|it| b"aeiouy".contains(&it.to_ascii_lowercase())).count();
    run.len() <= LONGEST_WORDS
        && rest.bytes().all(|it| it.is_ascii_alphabetic())
        && (4 * capitals <= rest.len() || capitals == rest.len())
        && 4 * vowels >= rest.len()
}

/// Quotes text from the file for a message, unless it may hold a key.
fn quoted(text: &str) -> String {
    let squeezed = super::syntax::squeeze(text);
    let is_suspicious =
        |run: &str| (run.len() >= SUSPICIOUS_RUN || has_mixed_run(run.as_bytes(), 0)) && !reads_as_words(run);
    if squeezed.contains('=') || squeezed.split(|letter| !is_base64(letter)).any(is_suspicious) {
        return "this text (not shown, as it may be a key)".into();
    }
    let shown: String =
        text.chars().take(LONGEST_QUOTE).map(|it| if it.is_control() { '\u{fffd}' } else { it }).collect();
    format!("`{shown}{}`", if text.chars().nth(LONGEST_QUOTE).is_some() { "…" } else { "" })
}

/// A message about text from the file, such as "`10.9.0` is no IP address".
pub fn complaint(text: &str, fault: &str) -> String {
    format!("{} {fault}", quoted(text))
}

#[derive(Default)]
pub struct Problems {
    errors: Vec<(usize, String)>,
    warnings: Vec<(usize, String)>,
    unshown_warnings: usize,
    /// The file has too many peers or prefixes, so the rest of it is not read.
    pub is_over_limit: bool,
}

impl Problems {
    pub fn error(&mut self, line: usize, message: impl Into<String>) {
        if self.errors.len() < MAX_SHOWN {
            self.errors.push((line, message.into()));
        }
    }

    pub fn warn(&mut self, line: usize, message: impl Into<String>) {
        match self.warnings.len() {
            MAX_SHOWN => self.unshown_warnings += 1,
            _ => self.warnings.push((line, message.into())),
        }
    }

    pub fn must_stop(&self) -> bool {
        self.is_over_limit || self.errors.len() >= MAX_SHOWN
    }

    /// One line for each warning, or an error that has one line for each error.
    pub fn into_result(self, path: &Path) -> Result<Vec<String>> {
        let path = path.display();
        let describe = |mut problems: Vec<(usize, String)>, ending: Option<String>| -> Vec<String> {
            problems.sort_by_key(|(line, _)| *line);
            let lines = problems.into_iter().map(|(line, message)| format!("{path}:{line}: {message}"));
            lines.chain(ending.map(|ending| format!("{path}: {ending}"))).collect()
        };
        if !self.errors.is_empty() {
            let ending = (self.errors.len() == MAX_SHOWN).then(|| "further errors are not shown".to_owned());
            bail!("{path} is not usable:\n{}", describe(self.errors, ending).join("\n"));
        }
        let more = self.unshown_warnings;
        Ok(describe(self.warnings, (more > 0).then(|| format!("{more} more warnings are not shown"))))
    }
}

#[cfg(test)]
mod tests {
    use lanegate_wireguard::SecretKey;

    use super::*;

    #[test]
    fn the_name_of_a_setting_is_shown_however_long() {
        let names = "ExcludedApplications IncludedApplications PersistentKeepAliveInterval excludedapplications \
            PERSISTENTKEEPALIVES DNSServers AllowedIPAddresses DisallowedIPv6Networks ExcludePrivateIPsFromTunnel";
        for name in names.split(' ') {
            assert_eq!(quoted(name), format!("`{name}`"));
        }
    }

    #[test]
    fn a_key_is_never_shown_and_a_long_piece_of_one_hardly_ever() {
        let mut random = fastrand::Rng::with_seed(1);
        let keys: Vec<_> = (0..20_000)
            .map(|_| SecretKey::new(&std::array::from_fn(|_| random.u8(..))).expose_base64())
            .collect();
        let shown = |len: usize| keys.iter().filter(|key| quoted(&key[..len]).starts_with('`')).count();
        assert!(shown(SUSPICIOUS_RUN) < keys.len() / 500);
        assert_eq!([CERTAIN_RUN, 43, 44].map(shown), [0; 3]);
    }
}
