//! A request is read to its end and no further, and what is understood of it reads back as the same.

use std::io::{BufReader, Read};

use lanegate::fuzzing::{Incoming, PrefixUpdate, Update, read_request};

use crate::support::choices::Choices;

const MAX_LINE_LEN: usize = 16 << 10;
const KEYS: &[&str] = &[
    "0102030405060708090a0b0c0d0e0f101112131415161718191A1B1C1D1E1F20",
    "0000000000000000000000000000000000000000000000000000000000000000",
];

/// Each key with values that it takes.
type Fields = &'static [(&'static str, &'static [&'static str])];

const INTERFACE: Fields = &[
    ("private_key", KEYS),
    ("listen_port", &["0", "65535"]),
    ("fwmark", &["4294967295"]),
    ("replace_peers", &["true"]),
];
const PEER: Fields = &[
    ("public_key", KEYS),
    ("preshared_key", KEYS),
    ("remove", &["true"]),
    ("update_only", &["true"]),
    (
        "endpoint",
        &["192.0.2.1:51820", "[2001:db8::1]:1", "[fe80::1%wan]:1", "[fe80::1%7]:1", "[::ffff:1.2.3.4]:0"],
    ),
    ("persistent_keepalive_interval", &["0", "25"]),
    ("replace_allowed_ips", &["true"]),
    ("allowed_ip", &["10.0.0.1/8", "-10.0.0.0/8", "::/0", "fd00::1/128"]),
    ("protocol_version", &["1"]),
];
const OTHER_REQUESTS: [(&str, &[&str]); 7] = [
    ("get", &[]),
    ("down", &[]),
    ("reload", &[]),
    ("reload_peer", &["public_key", "file"]),
    ("restart", &["program"]),
    ("status", &["peer"]),
    ("capture", &["peer", "drops", "count"]),
];

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn valid_request(choices: &mut Choices) -> String {
    if choices.one_in(3) {
        let (name, fields) = choices.pick(&OTHER_REQUESTS);
        let field = |key: &&str| match *key {
            "public_key" => format!("{key}={}\n", KEYS[0]),
            "count" => format!("{key}={}\n", hex(choices.u32().to_string().as_bytes())),
            _ => format!("{key}={}\n", hex(choices.bytes(12))),
        };
        return format!("{name}=1\n{}\n", fields.iter().map(field).collect::<String>());
    }
    let mut lines = |fields: Fields, most| {
        let line = |choices: &mut Choices| {
            let (key, values) = choices.pick(fields);
            format!("{key}={}\n", choices.pick(values))
        };
        (0..choices.below(most)).map(|_| line(choices)).collect::<String>()
    };
    format!("set=1\n{}public_key={}\n{}\n", lines(INTERFACE, 4), KEYS[0], lines(PEER, 16))
}

pub fn run(choices: &mut Choices) {
    let (mut bytes, damages) = (valid_request(choices).into_bytes(), choices.below(4));
    for _ in 0..damages {
        let at = choices.below(bytes.len());
        let end = bytes.len().min(at + choices.below(3));
        let new = match choices.below(32) {
            0..16 => vec![choices.pick(b"\n\r=+-0 9:%[]/.\0\xff")],
            16..31 => choices.bytes(24).to_vec(),
            _ => vec![b'0'; MAX_LINE_LEN - choices.below(100)],
        };
        bytes.splice(at..end, new);
    }
    bytes.extend(choices.pick(&["", "get=1\n\n"]).bytes());

    let mut reader = BufReader::with_capacity(choices.pick(&[8192, 1, 7]), bytes.as_slice());
    let request = read_request(&mut reader);
    let is_understood = matches!(request, Ok(Some(Incoming::Get | Incoming::Set(Ok(_)) | Incoming::Own(_))));
    assert!(is_understood || damages > 0, "a valid request is refused");
    let Ok(Some(request)) = request else { return };

    let (own, rest) =
        bytes.split_at(bytes.windows(2).position(|it| it == b"\n\n").map_or(bytes.len(), |at| at + 2));
    let mut unread = Vec::new();
    reader.read_to_end(&mut unread).unwrap();
    assert_eq!(unread, rest);
    let lines = || own.split_inclusive(|byte| *byte == b'\n');
    assert!(lines().all(|line| line.len() <= MAX_LINE_LEN && line.ends_with(b"\n")));
    let read_back = |text: String| read_request(text.as_bytes()).unwrap();
    match request {
        Incoming::Set(Ok(update)) => {
            assert_eq!(update.peers.len(), lines().filter(|line| line.starts_with(b"public_key=")).count());
            assert!(
                matches!(read_back(text(&update)), Some(Incoming::Set(Ok(again))) if again == update),
                "{update:?}"
            );
        }
        // A name that is not UTF-8 grows as it is read, and may then pass the limit.
        Incoming::Own(request) if request.text().len() <= MAX_LINE_LEN => {
            assert!(
                matches!(read_back(request.text()), Some(Incoming::Own(again)) if again == request),
                "{request:?}"
            );
        }
        _ => {}
    }
}

fn text(update: &Update) -> String {
    let flag = |is_set: bool| is_set.then(|| "true".to_owned());
    let mut fields = vec![
        ("private_key", update.private_key.as_ref().map(|key| hex(key.expose()))),
        ("listen_port", update.listen_port.map(|it| it.to_string())),
        ("fwmark", update.fwmark.map(|it| it.to_string())),
        ("replace_peers", flag(update.replace_peers)),
    ];
    for peer in &update.peers {
        let endpoint = peer.endpoint.map(|path| match path.link {
            0 => path.socket_address().to_string(),
            link => format!("[{}%{link}]:{}", std::net::Ipv6Addr::from(path.remote.bits()), path.port),
        });
        fields.extend([
            ("public_key", Some(hex(&peer.public_key.0))),
            ("remove", flag(peer.remove)),
            ("update_only", flag(peer.update_only)),
            ("preshared_key", peer.preshared_key.as_ref().map(|key| hex(key.expose()))),
            ("endpoint", endpoint),
            ("persistent_keepalive_interval", peer.persistent_keepalive.map(|it| it.to_string())),
            ("replace_allowed_ips", flag(peer.replace_prefixes)),
        ]);
        fields.extend(peer.prefixes.iter().map(|change| match change {
            PrefixUpdate::Add(prefix) => ("allowed_ip", Some(prefix.to_string())),
            PrefixUpdate::Remove(prefix) => ("allowed_ip", Some(format!("-{prefix}"))),
        }));
    }
    let lines: String =
        fields.into_iter().filter_map(|(key, value)| Some(format!("{key}={}\n", value?))).collect();
    format!("set=1\n{lines}\n")
}
