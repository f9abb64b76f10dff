//! What one line is: nothing, a section's start, or a key and its value.

use zeroize::Zeroizing;

use super::text::{as_str, is_blank, plain};

pub enum Line<'a> {
    /// Empty, or a comment.
    Blank,
    Section(String),
    Entry(Entry<'a>),
    /// It has no `=`.
    Stray(Zeroizing<String>),
}

pub struct Entry<'a> {
    pub key: Zeroizing<String>,
    /// Without the comment, and with typographic marks made plain.
    pub value: Zeroizing<String>,
    /// All after the first `=`, untouched.
    pub raw_value: &'a [u8],
}

pub fn squeeze(text: &str) -> Zeroizing<String> {
    let mut squeezed = Zeroizing::new(String::with_capacity(text.len()));
    squeezed.extend(text.chars().filter(|letter| !is_blank(*letter)));
    squeezed
}

/// Without the quotes around a value or the punctuation after it.
pub fn bare(value: &str) -> &str {
    let value = value.trim_matches(is_blank).trim_end_matches(|it| matches!(it, ',' | ';') || is_blank(it));
    const QUOTES: [char; 2] = ['"', '\''];
    value.strip_prefix(QUOTES).and_then(|it| it.strip_suffix(QUOTES)).unwrap_or(value).trim_matches(is_blank)
}

pub fn classify(raw: &[u8]) -> Line<'_> {
    let decoded = as_str(raw);
    let start = decoded.trim_start_matches(is_blank);
    let mut text = Zeroizing::new(String::with_capacity(start.len()));
    text.extend(start.chars().map(plain).take_while(|letter| *letter != '#'));
    // A key in base64 can start with `//`, and must not pass for a comment.
    let is_slashed = text.starts_with("//") && squeeze(&text).len() != 44;
    if text.is_empty() || text.starts_with(';') || is_slashed || start.starts_with("```") {
        return Line::Blank;
    }
    if text.starts_with('[')
        && let Some(name) = bare(&squeeze(&text)).strip_prefix('[').and_then(|name| name.strip_suffix(']'))
    {
        return Line::Section(name.to_owned());
    }
    let Some((key, value)) = text.split_once('=') else { return Line::Stray(text) };
    let raw_value = raw
        .splitn(2, |byte| *byte == b'=')
        .nth(1)
        .filter(|_| !decoded.split('=').next().is_some_and(|it| it.contains('＝')));
    Line::Entry(Entry {
        key: squeeze(key),
        value: Zeroizing::new(value.trim_matches(is_blank).to_owned()),
        raw_value: raw_value.unwrap_or_default().trim_ascii(),
    })
}

/// The comment at the end of a line, from its `#`.
pub fn comment(raw: &[u8]) -> Option<&[u8]> {
    raw.iter().position(|byte| *byte == b'#').map(|at| raw[at..].trim_ascii_end())
}
