//! Reading, printing and stripping, on files as people save, type and damage them.

use std::fmt::Write as _;

use lanegate_ports::Tuning;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

use super::render::{Secrets, Writer};
use super::*;

mod nat_and_policy;
mod reference;

const PRIVATE: &str = "iGjgA8N9xNnPp42PAsfXCLEJfAjZD0lHi+d2l1WhjF8=";
const PRESHARED: &str = "qKiaVKw3Fu93K7vqM6JPkFKSnMXNFf05zoCyW7GNvHU=";
const BERLIN: &str = "4L5rrkBJFGHMu/VGztf65lGl8yZKMJZx546yLqbHKkI=";
const PARIS: &str = "mAcGEs2kGykLA1QWs/p94/Jw8FYJb2EVWf5yu5v/D18=";

/// A valid file, written exactly as `check` prints it.
fn clean() -> String {
    format!(
        "[Interface]\nPrivateKey = {PRIVATE}\nListenPort = 51820\nAddress = 10.9.0.1/24, fd09::1/64\n\
         DNS = 10.9.0.53, corp.example\nMTU = 1380\n\n\
         [Peer]\nName = berlin\nPublicKey = {BERLIN}\nPresharedKey = {PRESHARED}\n\
         AllowedIPs = 10.9.0.2/32, 10.2.0.0/16\nEndpoint = vpn-1.example:51820\nPersistentKeepalive = 25\n\n\
         [Peer]\nPublicKey = {PARIS}\nAllowedIPs = fd09::3/128\nEndpoint = [2001:db8::3]:51820\n"
    )
}

/// A file with many kinds of key. Each secret follows a line of free text, so a lost line break joins it to that.
fn elaborate() -> String {
    format!(
        "[Interface]\nPostUp = echo 'a#b' %i\nEAL = --no-telemetry\nPrivateKey = {PRIVATE}\nFwMark = 0xca6c\n\
         Address = 10.9.0.1/24\nDNS = 10.9.0.53, corp.example\nTable = 1234\nSaveConfig = true\nCPUs = 2-3\n\
         HostFirewall = bypass\nThreads = 4\nArchitecture = workers\n\
         [Port]\nDevice = eth2\nDriver = xdp\nRole = inside\nZeroCopy = off\nPoll = always\n\
         [Port]\nName = wan\nDriver = dpdk\nDevice = net_af_packet0,iface=eth1\nAddress = 198.51.100.2/24\n\
         Queues = 2\nGateway = 198.51.100.1\nRoute = 10.20.0.0/16 via 198.51.100.9\n\
         Neighbor = 198.51.100.9 02:00:00:00:00:09\nDescriptors = 4096\nChecksumOffload = off\n\
         [Peer]\nName = berlin\nPresharedKey = {PRESHARED}\nPublicKey = {BERLIN}\nAllowedIPs = 10.2.0.0/16\n\
         [Peer]\nPublicKey = {PARIS}\nAllowedIPs = 10.2.0.0/16\nEndpoint = [fe80::1%wan]:51820\n"
    )
}

fn source(bytes: impl AsRef<[u8]>) -> Result<Source> {
    Source::new(Path::new("wg0.conf"), Zeroizing::new(bytes.as_ref().to_vec()))
}

fn parse(bytes: impl AsRef<[u8]>) -> Result<(Config, Vec<String>), String> {
    source(bytes).and_then(|source| source.parse()).map_err(|error| format!("{error:#}"))
}

#[track_caller]
fn read(bytes: impl AsRef<[u8]>) -> Config {
    match parse(&bytes) {
        Ok((config, _)) => config,
        Err(error) => panic!("{error}\n{}", String::from_utf8_lossy(bytes.as_ref())),
    }
}

fn render(config: &Config, secrets: Secrets) -> String {
    let mut writer = Writer { out: Vec::new(), secrets };
    writer.config(config).unwrap();
    String::from_utf8_lossy(&writer.out).into_owned()
}

/// Everything that `lanegate check` would print for the file.
fn checked(bytes: impl AsRef<[u8]>) -> String {
    parse(bytes)
        .map_or_else(|error| error, |(config, notes)| notes.join("\n") + &render(&config, Secrets::Hidden))
}

fn interface(lines: &str) -> String {
    format!("[Interface]\nPrivateKey = {PRIVATE}\n{lines}\n")
}

fn peer(lines: &str) -> String {
    format!("[Peer]\nPublicKey = {BERLIN}\n{lines}\n")
}

fn nets(list: &str) -> Vec<IpNet> {
    list.split_whitespace().map(|net| net.parse().unwrap()).collect()
}

/// Copies of the clean file, each with one kind of typing or pasting error that the reader forgives.
fn sloppy_files() -> Vec<String> {
    let replacements = [
        ("\n", "\r\n"),
        ("\n", "\r"),
        ("\n", "\r\r\n"),
        ("\n", " \t\n\n   "),
        ("\n", " # a note = [Peer]\n"),
        ("\n", ";\n"),
        ("\n", "\u{200b}\n\u{feff}"),
        ("\n\n", "\n; a note\n// another\n"),
        (" = ", "="),
        (" = ", "\t=\t"),
        (" = ", "\u{a0}=\u{a0}"),
        (" = ", "\u{3000}＝"),
        (", ", ","),
        (", ", " "),
        (", ", " , "),
        (", ", "; "),
        (", ", ",, "),
        (", ", "，"),
        ("/16", "/16,"),
        ("/16", " / 16"),
        ("/16", "/255.255.0.0"),
        ("[Peer]", "[peer]"),
        ("[Peer]", "[ PEER ]"),
        ("[Peer]", "【Peer】"),
        ("AllowedIPs", "AllowedIps"),
        ("AllowedIPs", "Allowed IPs"),
        ("vpn-1", "VPN\u{2011}1"),
        (":51820", " : 51820"),
        (":51820", "：５１８２０"),
        ("1380", "\"1380\""),
        ("berlin", "'berlin'"),
        ("10.9.0.2/32, 10.2.0.0/16", "‘10.9.0.2/32’, “10.2.0.0/16”"),
        (PRIVATE, &format!("“{PRIVATE}”")),
        (PRESHARED, &format!("`{PRESHARED}`")),
        (PARIS, &format!("{} {}.", &PARIS[..20], &PARIS[20..])),
    ];
    let whole = [
        format!("\u{feff}{}", clean().trim_end().replace('\n', "\r\n")),
        format!("```ini\n{}```\n", clean()),
        clean() + "\x1a",
    ];
    replacements.iter().map(|(from, to)| clean().replace(from, to)).chain(whole).collect()
}

#[test]
fn the_clean_file_means_what_it_says() {
    let (config, warnings) = parse(clean()).unwrap();
    assert_eq!(warnings, [""; 0]);
    assert_eq!(config.interface.addresses, nets("10.9.0.1/24 fd09::1/64"));
    assert_eq!(config.interface.dns_domains, ["corp.example"]);
    assert_eq!(config.peers[0].allowed_ips, nets("10.9.0.2/32 10.2.0.0/16"));
    assert_eq!(render(&config, Secrets::Shown), clean());
    let hidden = clean().replace(PRIVATE, "(hidden)").replace(PRESHARED, "(hidden)");
    assert_eq!(checked(clean()), hidden);
}

#[test]
fn endings_spacing_and_pasted_punctuation_read_as_the_clean_file() {
    for text in sloppy_files() {
        assert_eq!(render(&read(&text), Secrets::Shown), clean(), "{text:?}");
    }
}

#[test]
fn every_encoding_reads_as_the_clean_file() {
    for mark in ["", "\u{feff}"] {
        let text = format!("{mark}# Büro 🏠\n{}", clean()).replace('\n', "\r\n");
        let encodings: [Vec<u8>; 5] = [
            text.bytes().collect(),
            text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            text.chars().flat_map(|it| u32::from(it).to_le_bytes()).collect(),
            text.chars().flat_map(|it| u32::from(it).to_be_bytes()).collect(),
        ];
        encodings.iter().for_each(|bytes| assert_eq!(read(bytes), read(clean())));
    }
    let eight_bit =
        [b"# B\xfcro\n", clean().as_bytes(), b"AllowedIPs\xa0= \x93fd09::3\x94 # \x85\xe9\n"].concat();
    assert_eq!(read(eight_bit), read(clean()));
}

#[test]
fn what_is_not_plain_text_is_named() {
    let half_wide = [b"\xff\xfe#\0\n\0", &b"MTU"[..]].concat();
    for (bytes, cause) in [
        (&half_wide[..], "UTF-16"),
        (b"[Interface]\nM\0T\0U\n", "line 2"),
        (br"{\rtf1 [Interface]}", "rich text"),
    ] {
        let error = parse(bytes).unwrap_err();
        assert!(error.contains(cause) && error.contains("save it again"), "{error}");
    }
}

#[test]
fn lists_add_up_and_an_address_needs_no_mask() {
    let config = read(
        interface("Address = 10.9.0.2\nAddress = fd09::2 10.8.0.2/24\nDNS = ::1\nDNS = a.example 10.9.0.53")
            + &peer("AllowedIPs = fd09::1\nAllowedIPs = 10.9.0.1, 10.1.0.0/24\nAllowedIPs ="),
    );
    assert_eq!(config.interface.addresses, nets("10.9.0.2/32 fd09::2/128 10.8.0.2/24"));
    assert_eq!((config.interface.dns_servers.len(), config.interface.dns_domains.len()), (2, 1));
    assert_eq!(config.peers[0].allowed_ips, nets("fd09::1/128 10.9.0.1/32 10.1.0.0/24"));
}

#[test]
fn a_hook_stays_whole_in_any_encoding() {
    let lines = b"PostUp = echo 'a#b'\nPreUp =\npostup=A=1;  echo \"\xfc\"; \r\n";
    let config = read([interface("").as_bytes(), lines].concat());
    let commands: Vec<_> = config.interface.hooks.iter().map(|hook| &hook.command[..]).collect();
    assert_eq!(commands, [&b"echo 'a#b'"[..], b"A=1;  echo \"\xfc\";"]);
}

#[test]
fn each_value_has_the_forms_of_wg_and_wg_quick() {
    let of_interface = [
        ("FwMark = 0xFFffFFff", "FwMark = 4294967295"),
        ("FwMark = 7\nFwMark = OFF", ""),
        ("ListenPort = 1\n[Interface]\nListenPort = 2", "ListenPort = 2"),
        ("Table = off\nTable = auto", ""),
        ("Table = main", "Table = 254"),
        ("SaveConfig = TRUE", "SaveConfig = true"),
        ("SaveConfig = False.", ""),
    ];
    for (written, meant) in of_interface {
        assert_eq!(read(interface(written)), read(interface(meant)), "{written}");
    }
    let of_peer = [
        ("Endpoint = 10.8.0.1:51820 # office", "Endpoint = 10.8.0.1:51820"),
        ("Endpoint = 2001:db8::1:51820", "Endpoint = [2001:db8::1]:51820"),
        ("Endpoint = [vpn.example]:1", "Endpoint = vpn.example:1"),
        ("PersistentKeepalive = 65535\nPersistentKeepalive = Off", ""),
        ("AllowedIPs = 10.1.2.3/16", "AllowedIPs = 10.1.0.0/16"),
        ("AllowedIPs = +10.1.0.0/16, ::/0, -::/0", "AllowedIPs = 10.1.0.0/16"),
    ];
    for (written, meant) in of_peer {
        assert_eq!(read(peer(written)), read(peer(meant)), "{written}");
    }
    assert_eq!(read(peer("") + &interface("")), read(interface("") + &peer("")));
    assert_eq!(read(peer("Name = Bob’s\u{a0}phone")).peers[0].label(), "Bob's phone");
}

#[test]
fn a_repeated_peer_is_updated() {
    let first = peer("AllowedIPs = 10.1.0.0/16\nPersistentKeepalive = 5");
    for (again, expected) in [("10.2.0.0/16", "10.2.0.0/16"), ("+10.2.0.0/16", "10.1.0.0/16 10.2.0.0/16")] {
        let peers = read(first.clone() + &peer(&format!("AllowedIPs = {again}"))).peers;
        assert_eq!((peers.len(), peers[0].persistent_keepalive), (1, 5));
        assert_eq!(peers[0].allowed_ips, nets(expected));
    }
}

#[test]
fn a_prefix_on_two_peers_goes_to_the_later_with_a_warning() {
    let (config, warnings) = parse(clean() + "AllowedIPs = 10.2.0.0/16").unwrap();
    assert_eq!(config.peers[0].allowed_ips, nets("10.9.0.2/32"));
    assert_eq!(config.peers[1].allowed_ips, nets("fd09::3/128 10.2.0.0/16"));
    assert!([":20: ", "berlin", PARIS].iter().all(|part| warnings[0].contains(part)), "{warnings:?}");
}

#[test]
fn what_is_ambiguous_gets_its_line_cause_and_advice() {
    let cases = [
        (interface("Adress = 10.9.0.1"), "no key of", "did you mean Address"),
        (interface("Endpoint = a.example:1"), "does not belong", "under [Peer]"),
        (interface("[Peers]"), "no section", "write [Interface]"),
        (interface("[Peer]"), "no PublicKey", "add it"),
        (interface("10.9.0.1/24"), "no `=`", "join it"),
        (interface("ListenPort ="), "no value", "give it one"),
        (interface("ListenPort = 65536"), "0 to 65535", "write"),
        (interface("ListenPort = off"), "0 to 65535", "write"),
        (interface("MTU = 1,420"), "whole number", "only its digits"),
        (interface("MTU = 1200\nAddress = fd09::1"), "1280", "raise it"),
        (interface("FwMark = 0x100000000"), "no mark", "32-bit"),
        (interface("SaveConfig = yes"), "not possible", "true or false"),
        (interface("Table = nonesuch"), "no routing table", "write auto"),
        (interface("Address = 10.9.0.010"), "octal", "remove it"),
        (interface("Address = 10.9.0.1/33"), "no prefix", "0 to 32"),
        (interface("Address = 10.9.0.1 2"), "no IP address", "write it like"),
        (interface("DNS = corp.example 10.9.0.999"), "no IP address", "write it like"),
        (interface(&format!("EAL = -v PrivateKey = {PRIVATE}")), "a key", "line of its own"),
        (peer("Endpoint = vpn.example"), "no port", "write it like"),
        (peer("Endpoint = 2001:db8::1"), "no port", "write it like"),
        (peer("Endpoint = [fe80::1%]:1"), "no link's name", "write it like"),
        (peer("Endpoint = [fe80::1%a]:1 [fe80::2%b]:1"), "no link's name", "write it like"),
        (peer("Endpoint = AbCdEfGhIjKlMnOpQr StUvWxYzAbCdEfGhIj:1"), "have a key", "remove that"),
        (peer("Endpoint = https://vpn.example:1"), "URL", "write it like"),
        (peer("AllowedIPs = 10.0.0.1-10.0.0.9"), "no IP address", "write it like"),
        (peer("PersistentKeepalive = 25s"), "whole number", "only its digits"),
        (peer(&format!("PresharedKey = {}", &PRESHARED[1..])), "no key", "copy the whole key"),
        (peer(&PRESHARED[30..]), "looks like a key", "join it"),
        ("\n\nMTU = 1400".into(), "before any section", "put [Interface]"),
    ];
    for (text, cause, advice) in cases {
        let said = checked(&text);
        assert!(parse(&text).is_err(), "{said}");
        assert!(["wg0.conf:3: ", cause, advice].iter().all(|part| said.contains(part)), "{text}\n{said}");
    }
}

#[test]
fn every_error_is_listed_up_to_a_limit() {
    let error = parse(interface("MTU = x\n\nListenPort = y")).unwrap_err();
    assert!(error.contains(":3: MTU") && error.contains(":5: ListenPort"), "{error}");
    let error = parse("nonsense\n".repeat(10_000)).unwrap_err();
    assert!(error.lines().count() < 110 && error.ends_with("further errors are not shown"));
}

fn shown_part_of_secret(said: &str) -> Option<&'static str> {
    // A shorter piece can look like a word, above all in a name or a command that is accepted.
    let len = if said.contains("[Interface]\n") { 20 } else { 12 };
    let said = said.to_lowercase();
    let parts = |key: &'static str| (0..=key.len() - len).map(move |at| &key[at..at + len]);
    [PRIVATE, PRESHARED].into_iter().flat_map(parts).find(|part| said.contains(&part.to_lowercase()))
}

#[test]
fn a_secret_pasted_into_any_line_is_not_shown() {
    for file in [clean(), elaborate()] {
        let lines: Vec<_> = file.lines().collect();
        for (at, line) in lines.iter().enumerate() {
            let name = line.split(" = ").next().unwrap();
            for secret in [PRIVATE, PRESHARED, &PRIVATE[..43], &PRESHARED[..43], &PRESHARED[..32]] {
                let pasted =
                    [format!("{name} = {secret}"), format!("{line} {secret}"), format!("{secret}{line}")];
                // A secret's own line is not replaced: without it, nothing shows that the pasted key is a secret.
                for pasted in pasted.iter().filter(|_| !name.ends_with("Key") || name == "PublicKey") {
                    let said = checked([&lines[..at], &[pasted], &lines[at + 1..]].concat().join("\n"));
                    assert_eq!(shown_part_of_secret(&said), None, "{pasted}\n{said}");
                }
            }
        }
    }
}

fn damage(text: &mut Vec<u8>, (kind, at, other, byte): (u8, Index, Index, u8)) {
    const MARKS: [&str; 14] =
        ["\n", "\r", " ", "=", "#", ",", ";", "[", "]", ":", "\"", "＝", "\u{a0}", "\nDNS="];
    let at = at.index(text.len() + 1);
    let end = text.len().min(at + 1 + other.index(60));
    let line_end = text[at..].iter().position(|byte| *byte == b'\n').map(|len| at + len);
    match kind {
        0 => text.insert(at, byte),
        1 | 2 => drop(text.splice(at..at, other.get(&MARKS).bytes())),
        3 => drop(text.drain(at..end)),
        4 => drop(line_end.map(|at| text.remove(at))),
        5 => text.truncate(at),
        _ => {
            let lines: Vec<_> = text.split(|byte| *byte == b'\n').collect();
            let pasted = other.get(&lines).to_vec();
            text.splice(at..at, pasted);
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 10_000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_damaged_file_shows_no_secret_and_reads_back_if_accepted(
        is_elaborate: bool,
        damages in vec((0u8..7, any::<Index>(), any::<Index>(), any::<u8>()), 1..4),
    ) {
        let mut text = if is_elaborate { elaborate() } else { clean() }.into_bytes();
        damages.into_iter().for_each(|it| damage(&mut text, it));
        let (said, shown) = (checked(&text), String::from_utf8_lossy(&text));
        // Deleting text can turn a secret into the value of a `PublicKey`, which no reader could notice.
        let said = said.split_inclusive('\n').filter(|it| !it.starts_with("PublicKey")).collect::<String>();
        prop_assert_eq!(shown_part_of_secret(&said), None, "{}\n{}", shown, said);
        if let Ok((config, _)) = parse(&text) {
            let canonical = render(&config, Secrets::Shown);
            prop_assert_eq!(render(&read(&canonical), Secrets::Shown), canonical);
            let stripped = read(&*source(&text).unwrap().for_wg_quick().0);
            prop_assert!(stripped.prefixes().eq(config.prefixes()));
            prop_assert_eq!(stripped.interface.hooks, config.interface.hooks);
        }
    }
}

#[test]
fn the_canonical_form_reads_back_the_same() {
    let config = read(elaborate());
    assert_eq!(read(render(&config, Secrets::Shown)), config);
}

#[test]
fn ordinary_commands_and_names_are_not_taken_for_secrets() {
    let hook =
        "PostUp = /usr/local/libexec/wireguard/scripts/firewall/start -A POSTROUTING /home/Bob/Scripts";
    assert!(checked(interface(hook)).contains(hook));
    assert!(checked(peer("Endpoint = MyVpnServerAtHomeInBerlin.example:1")).contains("myvpnserverathome"));
}

#[test]
fn a_file_beyond_the_size_limit_is_refused() {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(MAX_FILE_BYTES + 1).unwrap();
    assert!(Config::load(file.path()).unwrap_err().to_string().contains("limit of 256 MiB"));
}

#[test]
fn reading_stops_at_the_limit_on_prefixes() {
    let error = parse(peer(&format!("AllowedIPs = {}::\nnonsense", "::,".repeat(MAX_PREFIXES)))).unwrap_err();
    assert!(error.ends_with(&format!(":3: AllowedIPs: the limit is {MAX_PREFIXES} prefixes in one file")));
}

#[test]
fn reading_stops_at_the_limit_on_peers() {
    let mut text = String::new();
    (0..=MAX_PEERS).for_each(|number| writeln!(text, "[Peer]\nPublicKey={number:042}A=").unwrap());
    let error = parse(text + "[Peer]\nnonsense").unwrap_err();
    assert!(error.ends_with(&format!(":{}: the limit is {MAX_PEERS} peers", 2 * MAX_PEERS + 1)), "{error}");
}

#[test]
fn a_stripped_file_has_only_what_wg_quick_knows() {
    let expected = read(clean().replace("Name = berlin\n", ""));
    for text in sloppy_files() {
        let (stripped, removed) = source(&text).unwrap().for_wg_quick();
        assert_eq!((read(&*stripped), removed), (expected.clone(), vec!["Name"]), "{text:?}");
    }
    let (_, removed) = source(elaborate()).unwrap().for_wg_quick();
    assert_eq!(removed, ["Architecture", "CPUs", "EAL", "HostFirewall", "Name", "Threads", "[Port]"]);
}

#[test]
fn stripping_changes_no_value() {
    for lines in [
        "Address = 10.8.0.1 / 24 10.7.0.1/24",
        "DNS = ~\u{feff}corp fd09::53",
        "MTU = 1380\nMTU =",
        "Table = off\nTable =",
    ] {
        let text = interface(lines);
        assert_eq!(read(&*source(&text).unwrap().for_wg_quick().0), read(&text), "{lines}");
    }
}

#[test]
fn an_empty_list_does_not_undo_the_signs_before_it() {
    let text = peer("AllowedIPs = 10.1.0.0/16") + &peer("AllowedIPs = +10.2.0.0/16\nAllowedIPs =");
    assert_eq!(read(text).peers[0].allowed_ips, nets("10.1.0.0/16 10.2.0.0/16"));
}

#[test]
fn part_of_a_secret_in_a_device_is_not_shown() {
    let port =
        format!("[Port]\nDriver = dpdk\nAddress = 192.0.2.1/24\nDevice = net_tap0,iface={}", &PRIVATE[..24]);
    let said = checked(interface(&port));
    assert!(said.contains("iface=(hidden)"), "{said}");
}

#[test]
fn threads_and_xdp_ports_are_checked() {
    for (lines, fault) in [
        ("Threads = 65", "2: Threads"),
        ("Architecture = single\nThreads = 2", "3: `single` has one thread"),
        ("[Port]\nDriver = xdp\nDevice = 0000:03:00.0", "not the name of a link"),
        (
            "[Port]\nAddress = 10.1.0.1/24\nDriver = xdp\nDevice = eth0",
            "3: an XDP port takes its Address from the kernel",
        ),
        (
            "[Port]\nDriver = xdp\nDevice = eth0\n[Port]\nName = b\nDriver = xdp\nDevice = eth0",
            "another port has the link",
        ),
        ("[Port]\nDevice = eth0\nDriver = dpdk\nAddress = 10.1.0.1/24", "3: Device"),
    ] {
        let error = parse(format!("[Interface]\n{lines}")).unwrap_err();
        assert!(error.contains(fault), "{error}");
    }
    assert!(read("[Interface]\nNAT = eth0\n[Port]\nDriver = xdp\nDevice = eth0").has_mirrored_nat());
}

#[test]
fn a_repeated_peer_keeps_what_the_later_section_does_not_set() {
    let first =
        format!("Name = a\nPresharedKey = {PRESHARED}\nPermit = 10.1.0.0/16\nPersistentKeepalive = 5");
    let later = format!("[Peer]\nPermit = 10.2.0.0/16\nPersistentKeepalive = off\nPublicKey = {BERLIN}\n");
    let merged = format!("Name = a\nPresharedKey = {PRESHARED}\nPermit = 10.1.0.0/16, 10.2.0.0/16");
    assert_eq!(read(peer(&first) + &later), read(peer(&merged)));
}

#[test]
fn only_ports_and_the_keys_declared_so_need_a_restart() {
    let old = read(interface(""));
    let reloadable = interface("ListenPort = 1\nRelay = on\nMetrics = [::1]:1") + &peer("");
    assert_eq!(old.changes_needing_restart(&read(reloadable)), [""; 0]);
    let new = read(interface(
        "EAL = -v\nFailoverAddress = 192.0.2.1\nArchitecture = workers\nThreads = 2\nCPUs = 1\n\
         [Port]\nDriver = xdp\nDevice = eth0",
    ));
    let all = ["[Port]", "CPUs", "Threads", "Architecture", "FailoverAddress", "EAL"];
    assert_eq!(old.changes_needing_restart(&new), all);
    assert_eq!(new.changes_needing_restart(&new), [""; 0]);
}

#[test]
fn a_ports_tuning_is_read_and_must_suit_its_driver() {
    let [xdp, dpdk] = [0, 1].map(|at| read(elaborate()).ports[at].tuning);
    assert_eq!(xdp, Tuning { avoids_zero_copy: true, always_polls: true, ..Tuning::default() });
    assert_eq!(dpdk, Tuning { descriptors: Some(4096), avoids_checksum_offload: true, ..Tuning::default() });
    for (line, wrong, complaint) in [
        ("Descriptors = 4096", "Descriptors = 3000", "a power of two, such as 4096"),
        ("ChecksumOffload = off", "ZeroCopy = off", "ZeroCopy is for XDP ports"),
        ("ZeroCopy = off", "ChecksumOffload = off", "`ethtool -K`"),
    ] {
        let error = parse(elaborate().replace(line, wrong)).unwrap_err();
        assert!(error.contains(complaint), "{error}");
    }
}

#[test]
fn an_ipsec_section_is_read_and_must_fit_the_rest() {
    let tunnel = "[IPsec]\nName = partner\nInterfaceId = 42\nAllowedIPs = 10.50.0.0/16, 10.50.0.0/16\nRoutedIPs = ::/0\n";
    let (port, dpdk) = (
        "[Port]\nDriver = xdp\nDevice = eth0\n",
        "[Port]\nDriver = dpdk\nDevice = 3:0.0\nAddress = 10.1.0.1/24\n",
    );
    let (config, warnings) = parse(format!("{tunnel}{port}")).unwrap();
    assert_eq!((config.ipsec[0].interface_id, &config.ipsec[0].allowed_ips), (42, &nets("10.50.0.0/16")));
    assert!(warnings.is_empty() && config.carries(false));
    assert_eq!(source(format!("{tunnel}{port}")).unwrap().for_wg_quick().1, ["[IPsec]", "[Port]"]);
    for (text, fault) in [
        (
            tunnel.to_owned(),
            "1: Lanegate carries IPsec only on bypass ports; add a [Port], or leave the tunnel to the kernel's own",
        ),
        (format!("{tunnel}{dpdk}"), "give the port a HostLink"),
        (format!("[IPsec]\n{port}"), "1: this tunnel has no InterfaceId"),
        (format!("[IPsec]\nInterfaceId = 0\n{port}"), "2: InterfaceId"),
        (format!("{tunnel}[IPsec]\nInterfaceId = 42\n{port}"), "7: another [IPsec] section has this id"),
        (
            format!("{tunnel}{port}{}", peer("AllowedIPs = 10.50.0.0/16")),
            "4: another tunnel or peer has 10.50.0.0/16",
        ),
        (
            format!("{tunnel}{port}[Interface]\nNAT = eth0\nForward = udp 4500 10.9.0.2:4500"),
            "need UDP port 4500",
        ),
        (format!("{tunnel}Endpoint = 192.0.2.2:500\n{port}"), "move it under [Peer]"),
    ] {
        let error = parse(text).unwrap_err();
        assert!(error.contains(fault), "{error}");
    }
}
