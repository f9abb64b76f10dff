//! The benchmark runs to its end, which takes a real handshake and right packets. Its times are not judged.

use std::process::Command;

fn rows(arguments: &str, first_words: &[&str]) -> Vec<String> {
    let output =
        Command::new(env!("CARGO_BIN_EXE_lanegate-bench")).args(arguments.split(' ')).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let is_row = |line: &&str| first_words.iter().any(|word| line.trim_start().starts_with(word));
    String::from_utf8(output.stdout).unwrap().lines().filter(is_row).map(str::to_owned).collect()
}

#[test]
fn all_three_ciphers_agree() {
    let rows = rows("aead --sizes 1420 --rounds 1", &["1420"]);
    assert_eq!(rows.len(), 3, "is libsodium installed? {rows:?}");
}

fn assert_forwards(driver: &str) {
    let rows = rows(
        &format!("forward --drivers {driver} --cases encrypt,decrypt,relay,nat --frames 1001 --rounds 1"),
        &[driver],
    );
    assert!(rows.len() == 4 && rows.iter().all(|row| !row.contains("lost")), "{rows:?}");
}

#[test]
fn every_packet_crosses_memory_ports() {
    assert_forwards("memory");
}

#[test]
#[cfg_attr(not(feature = "dpdk"), ignore = "NOT RUN: needs --features dpdk")]
fn every_packet_crosses_memif_links() {
    assert_forwards("memif");
}
