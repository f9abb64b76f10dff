//! From nothing to a connected client with `init`, `up` and `peer add`.

use std::collections::HashSet;

use crate::support::lab::{Host, Keys, Lab, await_socket};

pub struct Office {
    pub gateway: Host,
    phone: Host,
    pub link: String,
    pub file: String,
    pub lab: Lab,
}

impl Office {
    pub fn init(options: &str) -> Self {
        let lab = Lab::new();
        let [gateway, phone] = ["gateway", "phone"].map(|name| lab.host(name));
        gateway.connect("wan", &phone, "eth0");
        gateway.add_addresses("wan", &["198.51.100.1/24"]);
        gateway.sh("ip route add default via 198.51.100.2");
        phone.add_addresses("eth0", &["198.51.100.2/24"]);
        let link = lab.link("g");
        let file = format!("{link}.conf");
        gateway.sh(&format!("lanegate init {file} {options}"));
        Self { gateway, phone, link, file, lab }
    }

    /// Runs `peer add`, and returns the client's file.
    #[track_caller]
    fn add(&self, arguments: &str) -> String {
        self.gateway.sh(&format!("lanegate peer add {} {arguments}", self.file))
    }

    pub fn text(&self) -> String {
        std::fs::read_to_string(self.lab.path(&self.file)).unwrap()
    }

    /// Connects the client, which runs the stock tools and wireguard-go.
    fn connect(&self, client_file: &str) {
        self.lab.write("phone.conf", format!("{client_file}\n"));
        let (link, config) = (self.lab.link("p"), self.phone.sh("wg-quick strip ./phone.conf"));
        let addresses: Vec<_> = value(client_file, "Address").split(", ").collect();
        self.lab.wireguard_go(&self.phone, &link, &config, &addresses);
        for prefix in value(client_file, "AllowedIPs").split(", ") {
            self.phone.sh(&format!("ip route add {prefix} dev {link}"));
        }
    }

    fn assert_peer_comes_and_goes(&self) {
        self.connect(&self.add("phone"));
        assert_eq!(self.phone.exchange_file(&self.gateway, "10.9.0.1", 64 << 10).to_string(), "10.9.0.2");
        self.gateway.sh(&format!("lanegate peer remove {} phone", self.file));
        assert_eq!(self.gateway.sh(&format!("wg show {} peers", self.link)), "");
        self.phone.cannot_ping("10.9.0.1");
    }
}

#[track_caller]
pub fn value<'a>(file: &'a str, key: &str) -> &'a str {
    file.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(" = ")).unwrap()
}

#[test]
fn three_commands_connect_a_client() {
    let office = Office::init("");
    office.gateway.sh(&format!("lanegate up {}", office.file));
    office.assert_peer_comes_and_goes();
}

#[test]
fn a_gateway_started_bare_gets_the_change_too() {
    let office @ Office { gateway, link, file, lab, .. } = &Office::init("");
    lab.spawn(gateway, &format!("lanegate -f {link}"));
    await_socket(link);
    gateway.sh(&format!("wg-quick strip ./{file} > stock; wg setconf {link} stock"));
    gateway.add_addresses(link, &["10.9.0.1/24"]);
    office.assert_peer_comes_and_goes();
}

#[test]
fn a_peer_added_before_the_start_connects_over_both_versions() {
    let office = Office::init("--address 10.7.0.1/24,fd07::1/64 --port 7000");
    let client = office.add("phone");
    assert_eq!(value(&client, "Address"), "10.7.0.2/32, fd07::2/128");
    assert!(!office.text().contains(value(&client, "PrivateKey")));
    office.gateway.sh(&format!("lanegate up {}", office.file));
    office.connect(&client);
    ["10.7.0.1", "fd07::1"].iter().for_each(|address| office.phone.ping(address));
}

#[test]
fn init_avoids_what_is_in_use_and_overwrites_nothing() {
    let office @ Office { gateway, file, .. } = &Office::init("--endpoint vpn.example");
    let first = office.text();
    assert!(gateway.fails(&format!("lanegate init {file}")).contains("exists already"));
    assert_eq!(office.text(), first);
    let second = gateway.sh("ip route add 10.10.0.0/16 dev wan; lanegate init two.conf >&2; cat two.conf");
    assert_eq!([value(&second, "Address"), value(&second, "ListenPort")], ["10.11.0.1/24", "51821"]);
    assert_eq!(gateway.sh("stat -c %a two.conf"), "600");
    assert_eq!(value(&office.add("phone"), "Endpoint"), "vpn.example:51820");
}

#[test]
fn addresses_are_free_ones_and_a_refusal_changes_nothing() {
    let office @ Office { gateway, file, .. } = &Office::init("--address 10.9.0.2/29");
    let address = |arguments| value(&office.add(arguments), "Address").to_owned();
    assert_eq!(address("a --network 10.9.0.4/31"), "10.9.0.1/32");
    assert_eq!([address("b"), address("c")], ["10.9.0.3/32", "10.9.0.6/32"]);
    let full = office.text();
    for (command, cause) in [
        ("add $file d", "no free address"),
        ("add $file a --address 10.8.0.1", "already"),
        ("add $file d --address 10.9.0.3", "belongs to"),
        ("add $file d --address 10.9.0.2", "gateway's own"),
        ("add $file d --address 10.8.0.1 > /dev/full", "cannot print"),
        ("remove $file d", "no peer"),
    ] {
        let said = gateway.fails(&format!("file={file}; lanegate peer {command}"));
        assert!(said.contains(cause), "{said}");
        assert_eq!(office.text(), full);
    }
    gateway.sh(&format!("lanegate peer remove {file} b"));
    assert_eq!(address("d"), "10.9.0.3/32");
}

#[test]
fn the_file_keeps_its_comments_and_becomes_private() {
    let office @ Office { gateway, file, lab, .. } = &Office::init("");
    let old_peer = format!("\n# Paris\n[Peer] # since May\nPublicKey = {}\n# the end\n", Keys::new().public);
    let original = format!("# Büro\n{}{old_peer}", office.text());
    for text in [original.replace('\n', "\r\n"), original.replace("# since May", "\nName = paris"), original]
    {
        lab.write(file, &text);
        gateway.sh(&format!("chmod 644 {file}"));
        office.add("\"Bob's phone\"");
        assert!(office.text().starts_with(&text) && office.text().contains("Name = Bob's phone"));
        assert_eq!(gateway.sh(&format!("stat -c %a {file}")), "600");
        gateway.sh(&format!("lanegate peer remove {file} \"Bob's phone\""));
        assert_eq!(office.text(), text);
    }
}

#[test]
fn names_and_the_public_endpoint_outlast_save_config() {
    let office @ Office { gateway, file, .. } = &Office::init("--endpoint vpn.example");
    gateway.sh(&format!("echo 'SaveConfig = true' >> {file}; lanegate up {file}"));
    office.add("phone");
    gateway.sh(&format!("lanegate down {file}; lanegate peer remove {file} phone"));
    assert_eq!(value(&office.add("laptop"), "Endpoint"), "vpn.example:51820");
}

#[test]
fn concurrent_additions_all_arrive() {
    let office @ Office { gateway, link, file, .. } = &Office::init("");
    gateway.sh(&format!("lanegate up {file}"));
    gateway.sh(&format!("seq 12 | xargs -P 12 -I N lanegate peer add {file} phoneN --no-qr"));
    let expected: HashSet<_> = (2..14).map(|host| format!("10.9.0.{host}/32")).collect();
    let running = gateway.sh(&format!("wg show {link} allowed-ips | cut -f2"));
    assert_eq!(running.lines().map(str::to_owned).collect::<HashSet<_>>(), expected);
    assert!(expected.iter().all(|prefix| office.text().contains(prefix)));
}

#[test]
fn the_qr_code_holds_the_clients_file() {
    const SCALE: usize = 4;
    let office = Office::init("");
    let output = office.gateway.run(&format!("lanegate peer add {} phone --dns 10.9.0.1", office.file));
    let said = String::from_utf8(output.stderr).unwrap();
    let rows: Vec<Vec<_>> =
        said.lines().filter(|line| line.starts_with('█')).map(|line| line.chars().collect()).collect();
    // One character is two QR modules high, and its filled parts are the light modules.
    let shade = |x: usize, y: usize| match (rows[y / SCALE / 2][x / SCALE], y / SCALE % 2) {
        ('█', _) | ('▀', 0) | ('▄', 1) => 255,
        _ => 0,
    };
    let mut image =
        rqrr::PreparedImage::prepare_from_greyscale(rows[0].len() * SCALE, rows.len() * 2 * SCALE, shade);
    let (_, decoded) = image.detect_grids()[0].decode().unwrap();
    assert_eq!(value(&decoded, "DNS"), "10.9.0.1");
    assert_eq!(decoded.as_bytes(), output.stdout);
}
