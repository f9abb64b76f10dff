//! What commands print: into a pipe whose reader has left, and about a key that is misspelt.

use crate::support::lab::{Keys, Lab};

#[test]
fn a_closed_pipe_is_no_error() {
    let lab = Lab::new();
    let (host, link) = (lab.host("a"), lab.link("g"));
    let peers: String = (0..300).map(|_| format!("[Peer]\nPublicKey = {}\n", Keys::new().public)).collect();
    let file = lab.up(
        &host,
        &link,
        &format!(
            "[Interface]\nPrivateKey = {}\nListenPort = 51820\nAddress = 10.9.0.1/24\n{peers}",
            Keys::new().private
        ),
    );
    // Descriptor 4 is a pipe whose only reader has closed it.
    let run = |command: &str| {
        let output =
            host.run(&format!("rm -f pipe; mkfifo pipe; exec 3<>pipe 4>pipe 3<&-; lanegate {command} >&4"));
        let said =
            String::from_utf8_lossy(&output.stderr).replace(&format!("lanegate: capturing on {link}\n"), "");
        (output.status.code(), said)
    };
    for command in [
        "status LINK",
        "status LINK --json",
        "status LINK --watch",
        "capture LINK",
        "check FILE",
        "strip FILE",
        "init new.conf",
        "--help",
    ] {
        let outcome = run(&command.replace("LINK", &link).replace("FILE", &file));
        assert_eq!(outcome, (Some(0), String::new()), "{command}");
    }
    assert_eq!(run(&format!("status {}", lab.link("z"))), (Some(1), String::new()), "it is still unhealthy");
    // The client's private key would be lost, so this is the one command for which it is an error.
    let (code, said) = run(&format!("peer add {file} phone --endpoint 192.0.2.1"));
    assert!(code == Some(1) && said.contains("cannot print the client's file"), "{said}");
}

#[test]
fn a_long_unknown_key_is_named() {
    let lab = Lab::new();
    let host = lab.host("a");
    for value in ["com.example.app", ""] {
        let file = lab.write("wg0.conf", format!("[Interface]\nExcludedApplications = {value}\n"));
        let said = host.fails(&format!("lanegate check {file}"));
        assert!(said.contains("`ExcludedApplications` is no key of [Interface]"), "{said}");
    }
}
