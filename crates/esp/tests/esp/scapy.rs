//! Each suite against an independent implementation, in both directions.

use std::io::Write;
use std::process::{Command, Stdio};

use lanegate_esp::{Sa, Suite};

use crate::end::*;

fn ask_scapy(lines: &[String]) -> Vec<Vec<u8>> {
    // Debian's packages are for its own Python, which need not be the first in the PATH.
    let mut python = Command::new("/usr/bin/python3");
    python.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/esp/scapy_end.py"));
    let mut child =
        python.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().expect("CANNOT RUN: needs Python");
    let mut input = child.stdin.take().unwrap();
    let output = std::thread::scope(|scope| {
        scope.spawn(move || input.write_all(lines.concat().as_bytes()));
        child.wait_with_output().unwrap()
    });
    assert!(output.status.success(), "Scapy has refused a packet, or CANNOT RUN without python3-scapy");
    String::from_utf8(output.stdout).unwrap().lines().map(|line| hex::decode(line).unwrap()).collect()
}

#[test]
fn scapy_opens_our_packets_and_we_open_its() {
    let with_len = |len: usize| match len % 3 {
        0 => udp("[fd01::2]:7001", "[fd02::2]:7002", &material(1, len)),
        _ => udp("10.1.0.2:7001", "10.2.0.2:7002", &material(1, len)),
    };
    let packets: Vec<_> = (0..17).chain([1300, 8000]).map(with_len).collect();
    let (mut ends, mut lines) = (Vec::new(), Vec::new());
    for (spi, suite @ (kind, key_len, mac_len)) in (0x1000..).zip(SUITES) {
        // Scapy leaves the high half of an extended number out of an HMAC. `make test-ipsec` has that against Linux.
        let modes =
            [(false, 0), (true, (5 << 32) + 9)].into_iter().filter(|(has_esn, _)| !has_esn || mac_len == 0);
        for ((has_esn, start), library) in
            modes.flat_map(|mode| libraries().into_iter().map(move |it| (mode, it)))
        {
            let sa = Sa { has_esn, ..sa_of_suite(spi, suite) };
            let mut end = End::with(library, config(std::slice::from_ref(&sa), &sa));
            end.skip_to(start);
            let cipher = match kind {
                Suite::AesGcm => "AES-GCM",
                Suite::ChaCha20Poly1305 => "CHACHA20-POLY1305",
                Suite::AesCbcHmacSha256 => "AES-CBC",
            };
            let key = hex::encode(material(spi, key_len));
            let mac_key = if mac_len == 0 { "-".into() } else { hex::encode(material(!spi, mac_len)) };
            for (step, all) in [("open", &end.send(&packets)), ("seal", &packets)] {
                let line = |(number, it)| {
                    format!("{step} {cipher} {key} {mac_key} {spi} {number} {has_esn} {}\n", hex::encode(it))
                };
                lines.extend((start + 1..).zip(all).map(line));
            }
            ends.push(end);
        }
    }
    let answers = ask_scapy(&lines);
    assert_eq!(answers.len(), 2 * packets.len() * ends.len());
    for (end, answers) in ends.iter_mut().zip(answers.chunks(2 * packets.len())) {
        let (opened, sealed) = answers.split_at(packets.len());
        assert!(opened == packets && end.receive(sealed) == packets, "{:?}", end.drops());
    }
}
