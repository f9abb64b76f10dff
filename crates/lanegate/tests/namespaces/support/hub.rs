//! A gateway with two wireguard-go clients, across a small internet that also has a server.
//!
//! ```text
//! gateway  wan ──────── internet ──────── alice  192.0.2.2, and 10.9.0.2 and fd09::2 in the tunnel
//! 198.51.100.1       198.51.100.2   └──── bob    192.0.2.6, and 10.9.0.3 and fd09::3
//! 2001:db8::1        server: 203.0.113.9, 2001:db8:9::9
//! ```

use crate::support::lab::{Host, Keys, Lab};
use crate::support::variant::Variant;

pub const SERVER: [&str; 2] = ["203.0.113.9", "2001:db8:9::9"];
pub const GATEWAY: [&str; 2] = ["198.51.100.1", "2001:db8::1"];
/// The prefixes that the clients route into the tunnel. The last two are for NAT addresses other than the endpoint.
const ROUTES: [&str; 6] =
    ["10.9.0.0/24", "fd09::/64", "203.0.113.0/24", "2001:db8:9::/64", "198.51.100.8/29", "2001:db8::8/125"];

/// Joins a new host to the internet, as its client number 0 or 1.
pub fn connect_client(lab: &Lab, internet: &Host, name: &str, number: u8) -> Host {
    let (client, near, far) =
        (lab.host(name), format!("192.0.2.{}", 4 * number + 1), format!("192.0.2.{}", 4 * number + 2));
    internet.connect(name, &client, "eth0");
    internet.add_addresses(name, &[&format!("{near}/30")]);
    client.add_addresses("eth0", &[&format!("{far}/30")]);
    client.sh(&format!("ip route add default via {near}"));
    client
}

pub fn make_internet(internet: &Host) {
    internet.add_addresses("eth0", &["198.51.100.2/24", "2001:db8::2/64"]);
    internet.add_addresses("lo", &SERVER);
    internet.forward();
}

pub struct Hub {
    pub gateway: Host,
    pub internet: Host,
    pub alice: Host,
    pub bob: Host,
    pub link: String,
    pub gateway_keys: Keys,
    pub alice_keys: Keys,
    pub config: String,
    pub lab: Lab,
}

impl Hub {
    /// `interface` and `alice` are extra lines for those sections. Both clients are connected.
    pub fn new(variant: impl Into<Variant>, interface: &str, alice: &str) -> Self {
        let hub = Self::before_up(variant, interface, alice);
        hub.up();
        hub
    }

    pub fn up(&self) {
        self.lab.up(&self.gateway, &self.link, &self.config);
        for (client, name) in [(&self.alice, "a"), (&self.bob, "b")] {
            let link = self.lab.link(name);
            client.sh(&format!("wg set {link} peer {} persistent-keepalive 25", self.gateway_keys.public));
            let is_connected = format!("wg show {link} latest-handshakes | grep -vq '\t0$'");
            crate::support::lab::eventually("the client connects", || client.succeeds(&is_connected));
        }
    }

    pub fn before_up(variant: impl Into<Variant>, interface: &str, alices_lines: &str) -> Self {
        let (lab, variant) = (Lab::new(), variant.into());
        let [gateway, internet] = ["gateway", "internet"].map(|name| lab.host(name));
        let port = variant.attach(
            &gateway,
            "wan",
            &["198.51.100.1/24", "2001:db8::1/64"],
            &["198.51.100.2", "2001:db8::2"],
            &internet,
        );
        gateway.sh("echo 0 > /proc/sys/net/ipv4/ip_forward; echo 0 > /proc/sys/net/ipv6/conf/all/forwarding");
        make_internet(&internet);
        let [gateway_keys, alice_keys, bob_keys] = [(); 3].map(|()| Keys::new());
        let mut config = format!(
            "[Interface]\nPrivateKey = {}\nListenPort = 51820\nAddress = 10.9.0.1/24, fd09::1/64\n{}{interface}\n{port}",
            gateway_keys.private,
            variant.lines()
        );
        let [alice, bob] = [("a", 0, &alice_keys, alices_lines), ("b", 1, &bob_keys, "")].map(|(name, number, keys, lines)| {
            let (client, link) = (connect_client(&lab, &internet, &format!("to-{name}"), number), lab.link(name));
            let addresses = [format!("10.9.0.{}", number + 2), format!("fd09::{}", number + 2)];
            let own = format!(
                "[Interface]\nPrivateKey = {}\n[Peer]\nPublicKey = {}\nEndpoint = 198.51.100.1:51820\nAllowedIPs = {}\n",
                keys.private, gateway_keys.public, ROUTES.join(",")
            );
            lab.wireguard_go(&client, &link, &own, &[&addresses[0], &addresses[1]]);
            client.sh(&ROUTES.map(|route| format!("ip route add {route} dev {link}\n")).concat());
            config += &format!("[Peer]\nPublicKey = {}\nAllowedIPs = {}\n{lines}\n", keys.public, addresses.join(","));
            client
        });
        Self { gateway, internet, alice, bob, link: lab.link("g"), gateway_keys, alice_keys, config, lab }
    }

    pub fn reload(&self, config: &str) {
        self.lab.write(&format!("{}.conf", self.link), config);
        self.gateway.sh(&format!("lanegate reload {}", self.link));
    }
}
