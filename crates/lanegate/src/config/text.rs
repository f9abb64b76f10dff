//! Decodes a file's bytes and splits them into lines, whichever editor saved it.

use std::borrow::Cow;

use anyhow::{Result, bail};
use zeroize::Zeroizing;

const DOS_END_OF_FILE: u8 = 0x1a;

/// Turns UTF-16 and UTF-32 into UTF-8, and removes a byte-order mark and any padding after the text.
pub fn decode(mut bytes: Zeroizing<Vec<u8>>) -> Result<Zeroizing<Vec<u8>>> {
    // Without a byte-order mark, the zero bytes around the first character, which is ASCII, show the encoding.
    let wide = match **bytes {
        [0xff, 0xfe, 0, 0, ..] | [1..=255, 0, 0, 0, ..] => Some((4, false)),
        [0, 0, 0xfe, 0xff, ..] | [0, 0, 0, 1..=255, ..] => Some((4, true)),
        [0xff, 0xfe, ..] | [1..=255, 0, ..] => Some((2, false)),
        [0xfe, 0xff, ..] | [0, 1..=255, ..] => Some((2, true)),
        _ => None,
    };
    if let Some((width, is_big_endian)) = wide {
        let Some(text) = from_wide(&bytes, width, is_big_endian) else {
            bail!("it starts as UTF-{} but does not go on so; save it again as UTF-8", 8 * width);
        };
        bytes = text;
    }
    if bytes.starts_with("\u{feff}".as_bytes()) {
        bytes.drain(..3);
    }
    while bytes.pop_if(|last| matches!(*last, 0 | DOS_END_OF_FILE)).is_some() {}
    if let Some(at) = bytes.iter().position(|byte| *byte == 0) {
        let line = lines(&bytes[..=at]).count();
        let advice = "save it again as UTF-8";
        bail!("line {line} has a zero byte, so this is not plain text in one encoding; {advice}");
    }
    if bytes.starts_with(br"{\rtf") {
        bail!("it is rich text; save it again as plain text");
    }
    Ok(bytes)
}

fn from_wide(bytes: &[u8], width: usize, is_big_endian: bool) -> Option<Zeroizing<Vec<u8>>> {
    let shift_in = |unit: u32, byte: &u8| unit << 8 | u32::from(*byte);
    let units = bytes
        .chunks(width)
        .map(|it| if is_big_endian { it.iter().fold(0, shift_in) } else { it.iter().rfold(0, shift_in) });
    let text: Option<String> = match width {
        _ if !bytes.len().is_multiple_of(width) => None,
        2 => char::decode_utf16(units.map(|unit| unit as u16)).map(Result::ok).collect(),
        _ => units.map(char::from_u32).collect(),
    };
    text.map(|text| Zeroizing::new(text.into_bytes()))
}

/// Each line with its ending, which is LF, CR LF, or CR in a file without any LF.
pub fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    let ending = if text.contains(&b'\n') { b'\n' } else { b'\r' };
    text.split_inclusive(move |byte| *byte == ending)
}

/// A line that is not UTF-8 is read as Latin-1, plus the quotes and dashes of Windows-1252.
pub fn as_str(line: &[u8]) -> Cow<'_, str> {
    let letter = |byte: &u8| match *byte {
        0x91 | 0x92 => '\'',
        0x93 | 0x94 => '"',
        0x96 | 0x97 => '-',
        byte => char::from(byte),
    };
    str::from_utf8(line).map_or_else(|_| line.iter().map(letter).collect(), Cow::Borrowed)
}

/// White space, and the zero-width characters that come along when text is pasted.
pub fn is_blank(letter: char) -> bool {
    letter.is_whitespace()
        || matches!(letter, '\u{ad}' | '\u{200b}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2060}'..='\u{2069}' | '\u{feff}')
}

/// Restores the ASCII character that a word processor or an input method replaced. Others stay as they are.
pub fn to_ascii(letter: char) -> char {
    match letter {
        '\u{ff01}'..='\u{ff5e}' => char::from((u32::from(letter) - 0xfee0) as u8),
        '\u{2010}'..='\u{2015}' | '\u{2212}' => '-',
        '\u{2018}'..='\u{201b}' => '\'',
        '\u{201c}'..='\u{201f}' | '«' | '»' | '`' => '"',
        '、' => ',',
        '。' => '.',
        '【' => '[',
        '】' => ']',
        _ if letter.is_whitespace() && !letter.is_ascii() => ' ',
        _ => letter,
    }
}
