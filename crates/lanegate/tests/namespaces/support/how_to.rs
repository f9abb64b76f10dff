//! Reads the configurations that the how-to pages print.

use crate::support::lab::Keys;

/// The page's code blocks in this language.
pub fn blocks(page: &str, language: &str) -> Vec<String> {
    let path = format!("{}/../../docs/how-to/{page}.md", env!("CARGO_MANIFEST_DIR"));
    let (text, start) = (std::fs::read_to_string(path).unwrap(), format!("```{language}\n"));
    text.split(&start).skip(1).map(|block| block.split("```").next().unwrap().to_owned()).collect()
}

/// The page's `ini` blocks, with a key pair for each name.
pub fn files(page: &str, keys: &[(&str, &Keys)]) -> Vec<String> {
    let with_keys = |text: String, (name, keys): &(&str, &Keys)| {
        text.replace(&format!("<{name}'s private key>"), &keys.private)
            .replace(&format!("<{name}'s public key>"), &keys.public)
    };
    blocks(page, "ini").into_iter().map(|block| keys.iter().fold(block, with_keys)).collect()
}
