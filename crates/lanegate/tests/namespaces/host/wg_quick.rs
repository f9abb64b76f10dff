//! `up` and `down` do to the host what wg-quick does.

use rustix::process::{Signal, kill_process};

use crate::support::lab::{Host, Keys, Lab, eventually};
use crate::support::site::{Extra, INITIATING, Site};
use crate::support::variant::Driver;

/// Addresses of the remote that the gateway reaches only by a default route.
pub const FAR: [&str; 2] = ["192.0.2.7", "2001:db8:7::7"];
pub const IN_TUNNEL: [&str; 2] = ["10.9.0.1", "fd09::1"];
pub const IN_CLEAR: [&str; 2] = ["198.51.100.1", "2001:db8::1"];
pub const EVERYTHING: &str = "AllowedIPs = 0.0.0.0/0, ::/0\n";

/// A site that is not up yet. The endpoint lies behind the default route, and the reverse-path filter is strict.
pub fn distant_site(interface: &str) -> Site {
    distant_site_on(Driver::Kernel, interface)
}

pub fn distant_site_on(driver: Driver, interface: &str) -> Site {
    let extra = Extra { interface, peer: "Endpoint = 203.0.113.2:51821", ..Extra::default() };
    let site = Site::before_up(driver, extra);
    site.remote.add_addresses("lo", &["203.0.113.2", FAR[0], FAR[1]]);
    site.remote.sh("echo 2 > /proc/sys/net/ipv4/conf/all/arp_announce
                    ip route add 198.51.100.1 dev eth0 src 203.0.113.2");
    site.gateway.sh("cd /proc/sys/net/ipv4/conf; echo 0 > all/src_valid_mark; echo 1 | tee */rp_filter");
    mock_resolvconf(&site.lab, &site.gateway);
    site
}

/// The source addresses under which the gateway's own connections arrive far away.
pub fn seen_as(site: &Site) -> [String; 2] {
    FAR.map(|address| site.gateway.exchange_file(&site.remote, address, 64 << 10).to_string())
}

/// Installs a mock resolvconf, which keeps its record in the lab's file `dns`, and its arguments in `dns-calls`.
pub fn mock_resolvconf(lab: &Lab, host: &Host) {
    let dns = lab.path("dns").display().to_string();
    let script = format!("#!/bin/sh\necho \"$*\" >> {dns}-calls\nif [ $1 = -a ]; then cat; fi > {dns}\n");
    lab.script("bin/resolvconf", &script);
    host.sh("touch dns");
}

/// Wraps a command so that it finds no `nft`, by a mount that no other process sees.
pub fn without_nft(command: &str) -> String {
    format!("unshare --mount bash -ec 'mount --bind /dev/null $(command -v nft); {command}'")
}

pub fn iptables_rules(host: &Host) -> String {
    host.sh("(iptables-save; ip6tables-save) | sed -n '/^-A/p'")
}

/// A host on its own, with a default route that leads nowhere.
pub struct LoneHost {
    pub host: Host,
    pub link: String,
    pub lab: Lab,
}

impl LoneHost {
    pub fn new() -> Self {
        let lab = Lab::new();
        let host = lab.host("host");
        host.connect("wan", &lab.host("far"), "eth0");
        host.add_addresses("wan", &["198.51.100.1/24"]);
        host.sh("ip route add default via 198.51.100.2");
        mock_resolvconf(&lab, &host);
        Self { host, link: lab.link("a"), lab }
    }

    /// Writes the configuration with these extra lines, in which `$LAB` stands for the lab's folder.
    pub fn write(&self, interface: &str, peer: &str) -> String {
        let (private, public) = (Keys::new().private, Keys::new().public);
        let text = format!(
            "[Interface]\nPrivateKey = {private}\n{interface}\n[Peer]\nPublicKey = {public}\n{peer}\n"
        );
        self.lab
            .write(&format!("{}.conf", self.link), text.replace("$LAB/", self.lab.path("").to_str().unwrap()))
    }

    pub fn up(&self, interface: &str, peer: &str) {
        self.host.sh(&format!("lanegate up {}", self.write(interface, peer)));
    }

    pub fn down(&self) -> String {
        self.host.sh(&format!("lanegate down {} 2>&1", self.link))
    }

    pub fn routes(&self, table: &str) -> Vec<String> {
        let listed = self.host.sh(&format!(
            "for v in 4 6; do ip -$v route show table {table} dev {} || true; done | cut -d' ' -f1",
            self.link
        ));
        listed.lines().filter(|route| !route.starts_with("fe80")).map(str::to_owned).collect()
    }
}

#[test]
fn addresses_and_routes_come_and_go() {
    let lone @ LoneHost { host, link, .. } = &LoneHost::new();
    let before = host.state();
    lone.up(
        "Address = 10.9.0.1/24, 10.8.0.1\nAddress = fd09::1/64",
        "AllowedIPs = 10.9.0.2, 10.2.0.0/16, fd09::2, fd02::/48",
    );
    let addresses = host.sh(&format!("ip -o address show {link} up scope global | awk '{{print $4}}'"));
    assert_eq!(addresses, "10.9.0.1/24\n10.8.0.1/32\nfd09::1/64");
    assert_eq!(lone.routes("main"), ["10.2.0.0/16", "10.9.0.0/24", "fd02::/48", "fd09::/64"]);
    assert_eq!(host.sh(&format!("wg show {link} fwmark")), "off");

    let running = host.state();
    host.fails(&format!("lanegate up {link}.conf"));
    assert_eq!(host.state(), running);
    lone.down();
    assert_eq!(host.state(), before);
    assert!(host.fails(&format!("lanegate down {link}")).contains("not running"));
}

#[test]
fn the_mtu_fits_the_route_to_the_endpoint() {
    let lone @ LoneHost { host, link, .. } = &LoneHost::new();
    host.sh("ip link set wan mtu 9000; ip route add 203.0.113.0/24 via 198.51.100.2 mtu 1400");
    let mtu = |interface, peer| {
        lone.up(interface, peer);
        let mtu = host.sh(&format!("cat /sys/class/net/{link}/mtu"));
        lone.down();
        mtu
    };
    assert_eq!(mtu("", "Endpoint = 203.0.113.2:1"), "1320");
    assert_eq!(mtu("", "Endpoint = 198.51.100.2:1"), "8920");
    assert_eq!(mtu("", ""), "8920");
    assert_eq!(mtu("MTU = 1300", "Endpoint = 198.51.100.2:1"), "1300");
    host.sh("ip route del default");
    assert_eq!(mtu("", ""), "1420");
}

#[test]
fn table_chooses_where_routes_go() {
    let lone @ LoneHost { host, .. } = &LoneHost::new();
    let (before, rules) = (host.state(), host.sh("ip rule"));
    for (table, expected) in [("off", &[][..]), ("1234", &["default", "10.9.0.2"])] {
        lone.up(&format!("Address = 10.9.0.1/24\nTable = {table}"), "AllowedIPs = 0.0.0.0/0, 10.9.0.2");
        assert_eq!(lone.routes("main"), ["10.9.0.0/24"]);
        assert_eq!(lone.routes("1234"), expected);
        assert_eq!([host.sh("ip rule"), host.sh("nft list ruleset")], [&rules, ""]);
        lone.down();
        assert_eq!(host.state(), before);
    }
}

#[test]
fn a_default_route_takes_the_files_mark_or_a_free_table() {
    let lone @ LoneHost { host, link, .. } = &LoneHost::new();
    host.sh("ip route add 10.77.0.0/16 dev wan table 51820");
    for (interface, table, mark) in [("", "51821", "0xca6d"), ("FwMark = 0x99", "153", "0x99")] {
        lone.up(interface, "AllowedIPs = 0.0.0.0/0");
        assert_eq!(lone.routes(table), ["default"]);
        assert_eq!(host.sh(&format!("wg show {link} fwmark")), mark);
        lone.down();
    }
}

fn assert_tunnels_everything(site: &Site) {
    assert_eq!(seen_as(site), IN_TUNNEL);
    assert_eq!(site.show("endpoints"), "203.0.113.2:51821");
    site.gateway.ping("10.1.0.2");
    // Other links do not reach the tunnel's addresses.
    IN_TUNNEL.iter().for_each(|address| drop(site.host.cannot_ping(address)));
}

#[test]
fn a_default_route_works_under_a_strict_filter_with_nft() {
    let site = distant_site("");
    let before = site.gateway.state();
    site.lab.up(&site.gateway, &site.link, &(site.config.clone() + EVERYTHING));
    assert_tunnels_everything(&site);
    site.gateway.sh(&format!("lanegate down {}", site.link));
    assert_eq!(site.gateway.state(), before);
    assert_eq!(seen_as(&site), IN_CLEAR);
}

#[test]
fn a_default_route_works_under_a_strict_filter_with_iptables() {
    let site = distant_site("");
    site.gateway.sh(&format!("printf '{EVERYTHING}' >> {}", site.file));
    site.gateway.sh(&without_nft(&format!("lanegate up {}", site.file)));
    assert_eq!(iptables_rules(&site.gateway).lines().count(), 6);
    assert_tunnels_everything(&site);
    site.gateway.sh(&format!("lanegate down {}", site.link));
    assert_eq!(iptables_rules(&site.gateway), "");
}

#[test]
fn name_servers_go_to_resolvconf() {
    let lone @ LoneHost { host, link, .. } = &LoneHost::new();
    lone.up("DNS = corp.example", "");
    lone.down();
    host.fails("test -e dns-calls");

    lone.up("DNS = 10.9.0.53, corp.example\nDNS = fd09::53 lab.example", "");
    assert_eq!(
        host.sh("cat dns"),
        "nameserver 10.9.0.53\nnameserver fd09::53\nsearch corp.example lab.example"
    );
    lone.down();
    // On Debian the record's name has a prefix.
    assert_eq!(host.sh(r"sed 's/ [^ ]*\./ /' dns-calls"), format!("-a {link} -m 0 -x\n-d {link} -f"));

    let before = host.state();
    host.sh("printf '#!/bin/sh\necho out of order >&2; exit 1' > bin/resolvconf");
    let file = lone.write("Address = 10.9.0.1/24\nDNS = 10.9.0.53", "");
    assert!(host.fails(&format!("lanegate up {file}")).contains("out of order"));
    assert_eq!(host.state(), before);
}

#[test]
fn hooks_run_in_order_and_see_the_link_at_their_stage() {
    let lone @ LoneHost { host, link, .. } = &LoneHost::new();
    let hook = |stage| format!("{stage} = echo {stage} $(ip -o -4 address | grep -c %i) >> $LAB/hooks\n");
    let hooks = ["PostDown", "PostUp", "PreDown", "PreUp"].map(hook).concat();
    let more = "PostUp = [[ a ]] && echo '%i#%i' >> $LAB/hooks # a note\nPostDown = echo farewell";
    lone.up(&format!("Address = 10.9.0.1/24\n{hooks}{more}"), "");
    assert_eq!(lone.down(), "farewell");
    assert_eq!(host.sh("cat hooks"), format!("PreUp 0\nPostUp 1\n{link}#{link}\nPreDown 1\nPostDown 0"));
}

#[test]
fn a_hook_can_give_the_private_key() {
    for stage in ["PreUp", "PostUp"] {
        let site = Site::before_up(Driver::Kernel, INITIATING);
        let key = &site.gateway_keys.private;
        let hook = format!("{stage} = wg set %i private-key {}", site.lab.write("key", key));
        site.lab.up(&site.gateway, &site.link, &site.config.replace(&format!("PrivateKey = {key}"), &hook));
        site.gateway.sh(&format!("lanegate reload {}", site.link));
        site.host.ping("10.9.0.2");
    }
}

#[test]
fn a_failing_hook_aborts() {
    let lone @ LoneHost { host, link, .. } = &LoneHost::new();
    let before = host.state();
    for stage in ["PreUp", "PostUp"] {
        let lines =
            format!("DNS = 10.9.0.53\n{stage} = true\n{stage} = false; true\nPostUp = touch $LAB/late");
        let said = host.fails(&format!("lanegate up {}", lone.write(&lines, EVERYTHING)));
        assert!(said.contains(&format!("{stage} command 2")), "{said}");
        assert_eq!([&host.state(), &host.sh("test ! -e late; cat dns")], [&before, ""]);
    }
    lone.up("PreDown = test -e $LAB/ready", EVERYTHING);
    let running = host.state();
    assert!(host.fails(&format!("lanegate down {link}")).contains("stays up"));
    assert_eq!(host.state(), running);
    host.sh("touch ready");
    lone.down();
    assert_eq!(host.state(), before);
}

#[test]
fn save_config_writes_the_running_state() {
    let lone @ LoneHost { host, link, .. } = &LoneHost::new();
    let kept = ["SaveConfig = true", "DNS = 10.9.0.53, corp.example", "PostUp = true '%i#'"];
    lone.up(&format!("Address = 10.9.0.1/24\n{}", kept.join("\n")), &format!("Name = berlin\n{EVERYTHING}"));
    let added = Keys::new().public;
    host.sh(&format!("wg set {link} peer {added} allowed-ips 10.9.0.3 endpoint 198.51.100.2:7"));
    host.add_addresses(link, &["10.8.0.1/24"]);
    let running = host.sh(&format!("wg showconf {link}"));
    lone.down();

    let saved = host.sh(&format!("cat {link}.conf"));
    for line in kept.iter().chain(&["Name = berlin", "Address = 10.9.0.1/24, 10.8.0.1/24"]) {
        assert!(saved.lines().any(|it| it == *line), "{line} is not in\n{saved}");
    }
    assert_eq!(host.sh(&format!("stat -c %a {link}.conf")), "600");
    assert_eq!(host.sh(&format!("lanegate up {link}.conf; wg showconf {link}")), running);
}

pub fn crash(site: &Site) {
    for pid in site.gateway.processes("lanegate up") {
        kill_process(pid, Signal::KILL).unwrap();
    }
    eventually("the link is gone", || !site.gateway.succeeds(&format!("ip link show {}", site.link)));
}

#[test]
fn after_a_crash_nothing_leaves_in_the_clear_and_up_and_down_work() {
    for prefixes in [EVERYTHING, "AllowedIPs = 192.0.2.0/24, 2001:db8:7::/48\n"] {
        let site = distant_site("DNS = 10.9.0.53\nPostDown = echo farewell");
        let (before, config) = (site.gateway.state(), site.config.clone() + prefixes);
        for _ in 0..2 {
            site.lab.up(&site.gateway, &site.link, &config);
            assert_eq!(seen_as(&site), IN_TUNNEL);
            crash(&site);
            for address in FAR.iter().chain(&["10.9.0.2", "fd09::2"]) {
                let said = site.gateway.cannot_ping(address);
                assert!(said.contains("connect: No route to host"), "{said}");
            }
        }
        assert_eq!(site.gateway.sh(&format!("lanegate down {}; cat dns", site.link)), "farewell");
        assert_eq!(site.gateway.state(), before);
        assert_eq!(seen_as(&site), IN_CLEAR);
    }
}

#[test]
fn a_stripped_file_suits_the_stock_tools() {
    let lone @ LoneHost { host, link, lab } = &LoneHost::new();
    let file = lone.write(
        "; pasted\nListenPort ＝ “51820”;\nFwMark = 0XCA\nCPUs = 0\nAddress = 10.9.0.1/255.255.255.0\nMTU =\n\
         PostUp = echo 'a#b'\n[Port]\nDriver = dpdk\nDevice = net_null0\nAddress = 10.1.0.1/24",
        "Name = berlin\nAllowed\u{a0}IPs = 10.9.0.2 fd09::2,\nAllowedIPs =\nEndpoint = '198.51.100.2：7' # office",
    );
    let text = format!("\u{feff}{}", std::fs::read_to_string(file).unwrap().replace('\n', "\r\n"));
    lab.write("wide.conf", text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    let stock = host.sh("umask 077; lanegate strip wide.conf > stock.conf; wg-quick strip ./stock.conf");
    lab.wireguard_go(host, link, &stock, &[]);
    let dump = host.sh(&format!("wg show {link} dump | cut -f3,4"));
    assert_eq!(dump, "51820\t0xca\n198.51.100.2:7\t10.9.0.2/32,fd09::2/128");
    assert_eq!(host.sh("grep Address stock.conf"), "Address = 10.9.0.1/24");
}

#[test]
fn down_ends_even_if_resolvconf_asks_the_gateway_meanwhile() {
    let lone @ LoneHost { host, link, .. } = &LoneHost::new();
    lone.up("DNS = 10.9.0.53", "");
    host.sh(&format!("printf '#!/bin/sh\nwg show {link}; touch %s/asked' $PWD > bin/resolvconf"));
    host.sh(&format!("timeout 30 lanegate down {link}; test -e asked"));
}
