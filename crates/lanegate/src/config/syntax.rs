//! Classifies one line: blank, a section header, or a key and its value.

use zeroize::Zeroizing;

use super::text::{as_str, is_blank, to_ascii};

pub enum Line<'a> {
    /// Empty, or a comment.
    Blank,
    Section(String),
    Entry(Entry<'a>),
    /// Text that is neither a comment nor a header, and has no `=`.
    Stray(Zeroizing<String>),
}

pub struct Entry<'a> {
    pub key: Zeroizing<String>,
    /// The value without its comment, and with typographic punctuation turned into ASCII.
    pub value: Zeroizing<String>,
    /// Everything after the first `=`, untouched. Empty if the line has a full-width `＝` instead.
    pub raw_value: &'a [u8],
}

impl Entry<'_> {
    pub fn bare_value(&self) -> &str {
        bare(&self.value)
    }
}

/// Removes all white space, as wg(8) does.
pub fn squeeze(text: &str) -> Zeroizing<String> {
    Zeroizing::new(text.replace(is_blank, ""))
}

/// Removes the quotes around a value, and commas or semicolons after it.
pub fn bare(value: &str) -> &str {
    let value = value.trim_matches(is_blank).trim_end_matches(|it| matches!(it, ',' | ';') || is_blank(it));
    const QUOTES: [char; 2] = ['"', '\''];
    value.strip_prefix(QUOTES).and_then(|it| it.strip_suffix(QUOTES)).unwrap_or(value).trim_matches(is_blank)
}

pub fn classify(raw: &[u8]) -> Line<'_> {
    let decoded = as_str(raw);
    let start = decoded.trim_start_matches(is_blank);
    let text = Zeroizing::new(start.chars().map(to_ascii).take_while(|it| *it != '#').collect::<String>());
    // A key in base64 can start with `//`, and must not pass for a comment.
    let is_slash_comment = text.starts_with("//") && squeeze(&text).len() != 44;
    if text.is_empty() || text.starts_with(';') || is_slash_comment || start.starts_with("```") {
        return Line::Blank;
    }
    if text.starts_with('[')
        && let Some(name) = bare(&squeeze(&text)).strip_prefix('[').and_then(|name| name.strip_suffix(']'))
    {
        return Line::Section(name.to_owned());
    }
    let Some((key, value)) = text.split_once('=') else { return Line::Stray(text) };
    let is_full_width = decoded.split('=').next().is_some_and(|key| key.contains('＝'));
    let raw_value = raw.splitn(2, |byte| *byte == b'=').nth(1).filter(|_| !is_full_width);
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
