//! The configuration file: what is accepted reads back the same when written or stripped, and nothing that is
//! said about a file shows a secret.

mod text;

use std::path::Path;

use lanegate::fuzzing::{Config, Interface, Peer, PeerEdit, Secrets, Source, Writer};
use lanegate_wireguard::PublicKey;

use crate::support::choices::Choices;

/// Damage can cut a key into pieces that no one could tell from words. One of this length must be noticed.
const TELLING_LEN: usize = 24;

pub fn run(bytes: &[u8]) {
    let file = text::file(&mut Choices(bytes));
    let (source, config, warnings) = match read(&file) {
        Ok(accepted) => accepted,
        Err(message) => return assert_no_secret(&message, &file),
    };
    // Damage can leave a secret as a well-formed public key, which no reader could notice.
    if !config.peers.iter().any(|peer| shows_secret(&peer.public_key.to_string())) {
        assert_no_secret(&warnings.join("\n"), &file);
        assert_no_secret(&String::from_utf8_lossy(&render(&config, Secrets::Hidden)), &file);
    }
    assert_reads_as(&render(&config, Secrets::Shown), &config, &file);

    let (stripped, removed) = source.for_wg_quick();
    let mut expected = stock_part(&config);
    // Stripping removes a TCP endpoint, and an earlier `Endpoint` line that it had replaced then counts again.
    if let Some((_, actual, _)) = read(&stripped).ok().filter(|_| removed.contains(&"tcp:// endpoints")) {
        for (peer, actual) in expected.peers.iter_mut().zip(actual.peers) {
            peer.endpoint = peer.endpoint.take().or(actual.endpoint);
        }
    }
    let stripped = assert_reads_as(&stripped, &expected, &file);
    assert_eq!(stripped.for_wg_quick().1, [""; 0]);

    let peer = Peer::new(PublicKey([7; 32]));
    if config.peers.iter().all(|other| other.public_key != peer.public_key) {
        let larger =
            Config { peers: [&config.peers[..], std::slice::from_ref(&peer)].concat(), ..config.clone() };
        let edited =
            assert_reads_as(&source.edited(&[PeerEdit { old: None, new: Some(&peer) }]), &larger, &file);
        assert_reads_as(&edited.edited(&[PeerEdit { old: Some(&peer), new: None }]), &config, &file);
        assert_change_reads_back(&source, peer.public_key, &file);
    }
}

/// Changes a peer as `peer rotate`, `disable` and `set` would.
fn assert_change_reads_back(source: &Source, new_key: PublicKey, file: &[u8]) {
    let mut config = source.parse_with_notes().unwrap();
    let Some(old) = config.peers.first().cloned() else { return };
    let new = &mut config.peers[0];
    (new.public_key, new.is_disabled, new.policy) = (new_key, !old.is_disabled, None);
    new.client.get_or_insert_default().dns.push("corp.example".into());
    let text = source.edited(&[PeerEdit { old: Some(&old), new: Some(new) }]);
    let edited = Source::new(&source.path, text.clone()).and_then(|it| it.parse_with_notes());
    assert_eq!(
        edited.ok(),
        Some(config),
        "{:?} from {:?}",
        String::from_utf8_lossy(&text),
        String::from_utf8_lossy(file)
    );
}

fn read(file: &[u8]) -> Result<(Source, Config, Vec<String>), String> {
    let source =
        Source::new(Path::new("wg0.conf"), file.to_vec().into()).map_err(|error| format!("{error:#}"))?;
    let (mut config, warnings) = source.parse().map_err(|error| format!("{error:#}"))?;
    // The order of hooks matters only within a stage.
    config.interface.hooks.sort_by_key(|hook| hook.stage as u8);
    Ok((source, config, warnings))
}

fn render(config: &Config, secrets: Secrets) -> Vec<u8> {
    let mut writer = Writer { out: Vec::new(), secrets };
    writer.config(config).unwrap();
    writer.out
}

#[track_caller]
fn assert_reads_as(derived: &[u8], expected: &Config, original: &[u8]) -> Source {
    let story = || {
        format!(
            "{:?}\nwas made from\n{:?}",
            String::from_utf8_lossy(derived),
            String::from_utf8_lossy(original)
        )
    };
    let (source, config, _) = read(derived).unwrap_or_else(|error| panic!("{error}\n{}", story()));
    assert_eq!(config, *expected, "{}", story());
    source
}

fn shows_secret(said: &str) -> bool {
    text::SECRETS
        .iter()
        .any(|secret| (0..=secret.len() - TELLING_LEN).any(|at| said.contains(&secret[at..at + TELLING_LEN])))
}

#[track_caller]
fn assert_no_secret(said: &str, file: &[u8]) {
    assert!(!shows_secret(said), "{said}\nwas said of\n{:?}", String::from_utf8_lossy(file));
}

/// The part of a configuration that wg-quick understands.
fn stock_part(config: &Config) -> Config {
    let Interface {
        private_key,
        listen_port,
        fwmark,
        addresses,
        dns_servers,
        dns_domains,
        mtu,
        table,
        hooks,
        save_config,
        ..
    } = config.interface.clone();
    let interface = Interface {
        private_key,
        listen_port,
        fwmark,
        addresses,
        dns_servers,
        dns_domains,
        mtu,
        table,
        hooks,
        save_config,
        ..Interface::default()
    };
    let peer = |peer: &Peer| {
        let endpoint = peer.endpoint.clone().filter(|endpoint| !endpoint.over_tcp);
        let Peer { public_key, preshared_key, allowed_ips, persistent_keepalive, .. } = peer.clone();
        Peer { preshared_key, allowed_ips, endpoint, persistent_keepalive, ..Peer::new(public_key) }
    };
    Config { interface, peers: config.peers.iter().map(peer).collect(), ..Config::default() }
}
