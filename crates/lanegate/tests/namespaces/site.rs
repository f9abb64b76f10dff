//! The usual layout: a host behind Lanegate, and wireguard-go on the outside.
//!
//! ```text
//! host ─────────── lan  gateway  wan ─────────────── remote
//! 10.1.0.2    10.1.0.1  10.9.0.1  198.51.100.1    198.51.100.2, and 10.9.0.2 in the tunnel
//! fd01::2      fd01::1  fd09::1   2001:db8::1     2001:db8::2,  and fd09::2
//! ```

use crate::lab::{Host, Keys, Lab};

#[derive(Clone, Copy, PartialEq)]
pub enum Driver {
    Kernel,
    Dpdk,
}

/// Makes a test for each driver from each function that takes one.
macro_rules! on_each_driver {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[test]
            fn kernel() {
                super::$test($crate::site::Driver::Kernel);
            }

            #[test]
            #[cfg_attr(not(feature = "dpdk"), ignore = "NOT RUN: needs --features dpdk")]
            fn dpdk() {
                super::$test($crate::site::Driver::Dpdk);
            }
        }
    )*};
}
pub(crate) use on_each_driver;

impl Driver {
    /// Joins the gateway's link `name` to `eth0` of `far`. Returns the `[Port]` section for it, if any.
    pub fn attach(
        self,
        gateway: &Host,
        name: &str,
        addresses: &[&str],
        routers: &[&str],
        far: &Host,
    ) -> String {
        gateway.connect(name, far, "eth0");
        if self == Self::Kernel {
            gateway.add_addresses(name, addresses);
            gateway.forward();
            routers.iter().for_each(|router| drop(gateway.sh(&format!("ip route add default via {router}"))));
            return String::new();
        }
        // The kernel must keep out of it, and a veth must deliver packets as a wire would.
        gateway.sh(&format!("echo 1 > /proc/sys/net/ipv6/conf/{name}/disable_ipv6"));
        gateway.sh(&format!("nft 'add table netdev {name}; add chain netdev {name} deaf {{ type filter hook ingress device {name} priority 0; policy drop; }}'"));
        far.sh("ethtool -K eth0 tx off tso off gso off");
        let (addresses, routers) = (addresses.join(", "), routers.join(", "));
        format!(
            "[Port]\nName = {name}\nDriver = dpdk\nDevice = net_af_packet_{name},iface={name}\nAddress = {addresses}\nGateway = {routers}\n"
        )
    }
}

/// Extra lines for the two configurations.
#[derive(Default)]
pub struct Extra<'a> {
    pub interface: &'a str,
    pub peer: &'a str,
    pub remotes_peer: &'a str,
}

/// The gateway knows where the remote is.
pub const CALLING: Extra = Extra { interface: "", peer: "Endpoint = 198.51.100.2:51821", remotes_peer: "" };

pub struct Site {
    pub host: Host,
    pub gateway: Host,
    pub remote: Host,
    pub link: String,
    pub remote_link: String,
    pub gateway_keys: Keys,
    pub remote_keys: Keys,
    /// The gateway's configuration, and its path.
    pub config: String,
    pub file: String,
    pub lab: Lab,
}

impl Site {
    pub fn new(driver: Driver, extra: Extra) -> Self {
        let site = Self::before_up(driver, extra);
        site.lab.up(&site.gateway, &site.link, &site.config);
        site
    }

    /// The gateway's file is written, but Lanegate does not run yet.
    pub fn before_up(driver: Driver, extra: Extra) -> Self {
        let lab = Lab::new();
        let [host, gateway, remote] = ["host", "gateway", "remote"].map(|name| lab.host(name));
        let lan = driver.attach(&gateway, "lan", &["10.1.0.1/24", "fd01::1/64"], &[], &host);
        let wan = driver.attach(
            &gateway,
            "wan",
            &["198.51.100.1/24", "2001:db8::1/64"],
            &["198.51.100.2", "2001:db8::2"],
            &remote,
        );
        host.add_addresses("eth0", &["10.1.0.2/24", "fd01::2/64"]);
        host.sh("ip route add default via 10.1.0.1; ip route add default via fd01::1");
        remote.add_addresses("eth0", &["198.51.100.2/24", "2001:db8::2/64"]);

        let (link, remote_link, gateway_keys, remote_keys) =
            (lab.link("g"), lab.link("r"), Keys::new(), Keys::new());
        let remote_config = format!(
            "[Interface]\nPrivateKey = {}\nListenPort = 51821\n\
             [Peer]\nPublicKey = {}\nAllowedIPs = 10.9.0.0/24, fd09::/64, 10.1.0.0/24, fd01::/64\n{}\n",
            remote_keys.private, gateway_keys.public, extra.remotes_peer
        );
        lab.wireguard_go(&remote, &remote_link, &remote_config, &["10.9.0.2/24", "fd09::2/64"]);
        remote.sh(&format!(
            "ip route add 10.1.0.0/24 dev {remote_link}; ip route add fd01::/64 dev {remote_link}"
        ));
        let config = format!(
            "[Interface]\nPrivateKey = {}\nListenPort = 51820\nAddress = 10.9.0.1/24, fd09::1/64\n{}\n{lan}{wan}\
             [Peer]\nPublicKey = {}\nAllowedIPs = 10.9.0.2/32, fd09::2/128\n{}\n",
            gateway_keys.private, extra.interface, remote_keys.public, extra.peer
        );
        let file = lab.write(&format!("{link}.conf"), &config);
        Self { host, gateway, remote, link, remote_link, gateway_keys, remote_keys, config, file, lab }
    }

    /// What `wg show LINK WHAT` says of the gateway's first peer, without the peer's key.
    pub fn show(&self, what: &str) -> String {
        self.gateway.sh(&format!("wg show {} {what} | sed -n 1p | cut -f2-", self.link))
    }
}
