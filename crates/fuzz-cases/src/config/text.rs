//! Generates configuration files, from valid ones to any bytes.

use crate::support::choices::Choices;

pub const SECRETS: [&str; 2] =
    ["oJ3vQk8ZtW1xHc5RyLm0BdN7uGe2SaPf9iKw4TqXjVE=", "Zr6YhM2cUb9nEo4KxA1sWd7LgT0vJq5FpC8yRi3NtHk="];
const PUBLIC_KEYS: [&str; 3] = [
    "AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQE=",
    "AgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgI=",
    "//////////////////////////////////////////8=",
];

/// Each key with values that it takes.
type Keys = &'static [(&'static str, &'static [&'static str])];

const RULES: &[&str] = &["10.1.0.0/24 tcp 22,8000-8099", "0.0.0.0/0, ::/0", "fd00::/8 icmp", "10.1.0.5 udp"];
const RATES: &[&str] = &["100mbit", "2.5 gbit/s", "1001bit"];
const COMMANDS: &[&str] = &["echo 'a#b' %i", "true # note", "ip route add 10.0.0.0/8 dev %i"];
const INTERFACE: Keys = &[
    ("ListenPort", &["51820", "0", "+1"]),
    ("FwMark", &["0xca6c", "off", "7"]),
    ("Address", &["10.9.0.1/24, fd09::1/64", "10.8.0.1 / 255.255.0.0", "[fd08::1]"]),
    ("DNS", &["10.9.0.53, corp.example", "~corp fd09::53"]),
    ("MTU", &["1380", "65535", ""]),
    ("Table", &["off", "auto", "1234", "main", "0x10"]),
    ("PreUp", COMMANDS),
    ("PostDown", COMMANDS),
    ("SaveConfig", &["true", "false"]),
    ("CPUs", &["2-3", "0, 5"]),
    ("Threads", &["1", "4"]),
    ("Architecture", &["auto", "workers", "pipeline"]),
    ("HostFirewall", &["bypass"]),
    ("EAL", &["--no-telemetry -m 64", "\"a\" b"]),
    ("Relay", &["on", "off", "never"]),
    (
        "NAT",
        &[
            "eth0\nNATAddress = 198.51.100.8/30",
            "wan\nNATPorts = 2000-3000",
            "wan\nForward = tcp 8080 10.9.0.2:80",
        ],
    ),
    ("NAT", &["wan\nForward = udp 53 [fd09::2]:53\nNATAddress = 2001:db8::8/126"]),
    ("Permit", RULES),
    ("Deny", RULES),
    ("RateLimit", RATES),
    ("ListenTCP", &["443"]),
    ("Metrics", &["127.0.0.1:9586", "[::1]:9586", "off"]),
    ("FailoverAddress", &["192.0.2.9/24, 2001:db8::9"]),
    ("ServiceAddress", &["192.0.2.8, 2001:db8::8"]),
    ("AnnounceTable", &["100", "254"]),
    ("AuditLog", &["/var/log/lanegate/wg0.jsonl\nAuditFlows = on", "/a b", "off"]),
    ("ClientRoutes", &["10.1.0.0/16, fd01::/64"]),
    ("ClientDNS", &["10.1.0.53, corp.example"]),
];
const PEER: Keys = &[
    ("Name", &["phone", "Zoë's laptop"]),
    ("PresharedKey", &[SECRETS[1]]),
    ("RoutedIPs", &["172.20.0.0/16, fd20::/48", "0.0.0.0/0", "172.20.0.1/16"]),
    ("AllowedIPs", &["10.9.0.2/32, 10.2.0.0/16", "::/0", "+10.3.0.1/16", "-10.2.0.0/16", ""]),
    ("Endpoint", &["vpn.example:51820", "[2001:db8::3]:1", "tcp://192.0.2.1:443", "[fe80::1%wan]:51820"]),
    ("PersistentKeepalive", &["25", "off"]),
    ("Expires", &["2027-01-08", "2027-01-08T18:00:00+01:00"]),
    ("Disabled", &["on", "off"]),
    ("ClientAddress", &["10.9.0.2, fd09::2"]),
    ("ClientRoutes", &["10.1.0.0/16", ""]),
    ("ClientEndpoint", &["vpn.example:51820"]),
    ("# ClientDNS", &["10.1.0.53, corp.example"]),
    ("# Name", &["tablet"]),
    ("Permit", RULES),
    ("Deny", RULES),
    ("RateLimit", RATES),
];
const DPDK_PORT: Keys = &[
    ("Name", &["wan", "lan"]),
    ("Device", &["0000:03:00.0", "3:0.1,rxq=2"]),
    ("Address", &["2001:db8::2/64"]),
    ("Gateway", &["198.51.100.1"]),
    ("Route", &["10.20.0.0/16 via 198.51.100.9", "10.30.0.0/16", "0.0.0.0/0"]),
    ("Neighbor", &["198.51.100.9 02:00:00:00:00:09"]),
    ("Role", &["inside", "outside"]),
    ("MTU", &["9000", "576"]),
    ("HostLink", &["wan0"]),
    ("VLAN", &["7"]),
    ("Queues", &["2"]),
];
const IPSEC: Keys = &[
    ("Name", &["aws-1"]),
    ("InterfaceId", &["7", "4294967295"]),
    ("AllowedIPs", &["10.50.0.0/16, fd50::/48", "10.2.0.0/16", "169.254.10.1", ""]),
    ("RoutedIPs", &["172.20.0.0/16", "172.20.0.1/16"]),
    ("Permit", RULES),
    ("Deny", RULES),
    ("RateLimit", RATES),
];
const XDP_PORT: Keys = &[("Name", &["wan", "lan"]), ("Role", &["inside"]), ("Device", &["eth1"])];

/// The characters that editors, word processors and typing mistakes put into a file.
const SLIPS: [&str; 32] = [
    " ", "\t", "\n", "\r", "\r\n", "#", ";", ",", "=", "\"", "'", "[", "]", "/", "//", ":", ".", "-", "+",
    "%", "0", "`", "\u{a0}", "\u{200b}", "\u{feff}", "＝", "＃", "“", "。", "\u{1a}", SECRETS[0], SECRETS[1],
];

pub fn file(choices: &mut Choices) -> Vec<u8> {
    let mut text = format!("[Interface]\nPrivateKey = {}\n", SECRETS[0]);
    add_lines(&mut text, INTERFACE, choices);
    for _ in 0..choices.below(5) {
        let (start, keys) = match choices.below(7) {
            0..4 => (format!("\n[Peer]\nPublicKey = {}\n", choices.pick(&PUBLIC_KEYS)), PEER),
            4 => (
                "[Port]\nDriver = dpdk\nDevice = net_af_packet0,iface=eth1\nAddress = 198.51.100.2/24\n"
                    .into(),
                DPDK_PORT,
            ),
            5 => ("[Port]\nDriver = xdp\nDevice = eth2\n[IPsec]\nInterfaceId = 42\n".into(), IPSEC),
            _ => ("[Port]\nDriver = xdp\nDevice = eth0\n".into(), XDP_PORT),
        };
        text += &start;
        add_lines(&mut text, keys, choices);
    }
    let mut bytes = text.into_bytes();
    for _ in 0..choices.pick(&[0, 1, 1, 2, 4, 12]) {
        damage(&mut bytes, choices);
    }
    let text = String::from_utf8_lossy(&bytes);
    match choices.below(32) {
        27 => text.replace('\n', choices.pick(&["\r\n", "\r"])).into(),
        28 => text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        29 => format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_be_bytes).collect(),
        30 => text.chars().flat_map(|letter| u32::from(letter).to_le_bytes()).collect(),
        31 => choices.bytes(255).to_vec(),
        _ => bytes,
    }
}

fn add_lines(text: &mut String, keys: Keys, choices: &mut Choices) {
    for _ in 0..choices.below(6) {
        let (key, values) = choices.pick(keys);
        let value = choices.pick(values);
        let [before, after] = [(); 2].map(|()| if choices.one_in(16) { choices.pick(&SLIPS) } else { "" });
        *text += &format!("{key} = {before}{value}{after}\n");
    }
}

fn damage(bytes: &mut Vec<u8>, choices: &mut Choices) {
    let at = choices.below(bytes.len() + 1);
    let end = bytes.len().min(at + choices.pick(&[0, 0, 1, 1, 3, 20]));
    let new = match choices.below(8) {
        0..4 => choices.pick(&SLIPS).into(),
        4 => Vec::new(),
        5 => bytes[choices.below(bytes.len())..].iter().take(choices.below(60)).copied().collect(),
        _ => choices.bytes(12).to_vec(),
    };
    bytes.splice(at..end, new);
}
