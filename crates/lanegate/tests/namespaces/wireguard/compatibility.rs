//! Lanegate against boringtun, GotaTun and Linux's own WireGuard. Each of them routes for a network.
//!
//! ```text
//! host ─────────── lan  gateway  wan ─────────── eth0  remote  eth1 ─────────── far
//! 10.1.0.2    10.1.0.1      198.51.100.1    198.51.100.2       10.2.0.1    10.2.0.2
//! fd01::2      fd01::1       2001:db8::1    2001:db8::2        fd02::1      fd02::2
//! ```

use crate::support::guest::{Guest, Machine, Model, Nic};
use crate::support::lab::{Host, Keys, Lab, await_socket, tool};
use crate::support::variant::{Driver, Variant};

const FILE_LEN: usize = 4 << 20;

#[derive(Clone, Copy)]
enum Remote {
    Program(&'static str),
    Linux,
}

#[derive(Clone, Copy, PartialEq)]
enum Initiator {
    Lanegate,
    Remote,
}

macro_rules! against {
    ($($name:ident: $remote:expr),* $(,)?) => {$(
        mod $name {
            use super::*;

            against!(@test responds_over_ipv4, $remote, Lanegate, ["198.51.100.1", "198.51.100.2"]);
            against!(@test initiates_over_ipv6, $remote, Remote, ["[2001:db8::1]", "[2001:db8::2]"]);
        }
    )*};
    (@test $name:ident, $remote:expr, $initiator:ident, $outside:expr) => {
        mod $name {
            use super::*;

            #[test]
            #[ignore = "NOT RUN: needs `make test-compatibility`"]
            fn kernel() {
                assert_compatible(Driver::Kernel, $remote, Initiator::$initiator, $outside);
            }

            #[test]
            #[cfg(feature = "dpdk")]
            #[ignore = "NOT RUN: needs `make test-compatibility`"]
            fn dpdk() {
                assert_compatible(Driver::Dpdk, $remote, Initiator::$initiator, $outside);
            }
        }
    };
}

against!(
    boringtun: Remote::Program("boringtun-cli"),
    gotatun: Remote::Program("gotatun"),
    linux: Remote::Linux,
);

/// `outside` has the gateway's address and the remote's.
fn assert_compatible(driver: Driver, kind: Remote, initiator: Initiator, outside: [&str; 2]) {
    let lab = Lab::new();
    let [host, gateway, remote, far] = ["host", "gateway", "remote", "far"].map(|name| lab.host(name));
    let lan = Variant::from(driver).attach(&gateway, "lan", &["10.1.0.1/24", "fd01::1/64"], &[], &host);
    let routers = ["198.51.100.2", "2001:db8::2"];
    let wan = Variant::from(driver).attach(
        &gateway,
        "wan",
        &["198.51.100.1/24", "2001:db8::1/64"],
        &routers,
        &remote,
    );
    remote.connect("eth1", &far, "eth0");
    for (end, net) in [(&host, 1), (&far, 2)] {
        end.add_addresses("eth0", &[&format!("10.{net}.0.2/24"), &format!("fd0{net}::2/64")]);
        end.sh(&format!("ip route add default via 10.{net}.0.1; ip route add default via fd0{net}::1"));
    }

    // Only the initiator knows where the other side is.
    let (our_endpoint, their_endpoint) = (format!("{}:51820", outside[0]), format!("{}:51821", outside[1]));
    let (our_line, their_line) = match initiator {
        Initiator::Lanegate => (format!("Endpoint = {their_endpoint}"), String::new()),
        Initiator::Remote => (String::new(), format!("Endpoint = {our_endpoint}")),
    };
    let (ours, theirs, preshared) = (Keys::new(), Keys::new(), Keys::new().private);
    lab.write(
        "remote.wg",
        format!(
            "[Interface]\nPrivateKey = {}\nListenPort = 51821\n\
             [Peer]\nPublicKey = {}\nPresharedKey = {preshared}\n\
             AllowedIPs = 10.1.0.0/24, fd01::/64\n{their_line}\n",
            theirs.private, ours.public
        ),
    );
    match kind {
        Remote::Program(name) => start_program(&lab, &remote, name),
        Remote::Linux => boot_linux(&lab, &remote),
    }
    let link = lab.link("g");
    let config = format!(
        "[Interface]\nPrivateKey = {}\nListenPort = 51820\nAddress = 10.9.0.1/24, fd09::1/64\n{lan}{wan}\
         [Peer]\nPublicKey = {}\nPresharedKey = {preshared}\n\
         AllowedIPs = 10.2.0.0/24, fd02::/64\n{our_line}\n",
        ours.private, theirs.public
    );
    lab.up(&gateway, &link, &config);
    let show = |what: &str| gateway.sh(&format!("wg show {link} {what} | cut -f2-"));
    assert_eq!(show("latest-handshakes"), "0");

    match initiator {
        Initiator::Lanegate => host.ping("10.2.0.2"),
        Initiator::Remote => far.ping("10.1.0.2"),
    }
    for (near_address, far_address) in [("10.1.0.2", "10.2.0.2"), ("fd01::2", "fd02::2")] {
        host.ping(far_address);
        far.ping(near_address);
        assert_eq!(host.exchange_file(&far, far_address, FILE_LEN).to_string(), near_address);
    }
    assert_eq!([show("endpoints"), show("preshared-keys")], [their_endpoint, preshared]);
    let transfer = show("transfer");
    let went_through = |bytes: &str| bytes.parse::<usize>().unwrap() > 2 * FILE_LEN;
    assert!(transfer.split('\t').all(went_through), "the files went around the tunnel: {transfer}");
}

/// A script that makes the remote a router, given its tunnel's link. It must also run under busybox.
fn router_script(link: &str) -> String {
    format!(
        "wg setconf {link} remote.wg
         ip link set {link} mtu 1420 up; ip link set eth0 up; ip link set eth1 up
         ip address add 198.51.100.2/24 dev eth0; ip address add 2001:db8::2/64 dev eth0
         ip address add 10.2.0.1/24 dev eth1; ip address add fd02::1/64 dev eth1
         ip route add 10.1.0.0/24 dev {link}; ip -6 route add fd01::/64 dev {link}
         echo 1 > /proc/sys/net/ipv4/ip_forward; echo 1 > /proc/sys/net/ipv6/conf/all/forwarding"
    )
}

fn start_program(lab: &Lab, remote: &Host, name: &str) {
    let link = lab.link("r");
    lab.spawn(remote, &format!("{} --disable-drop-privileges --foreground {link}", tool(name).display()));
    await_socket(&link);
    remote.sh(&router_script(&link));
}

/// The guest takes the remote's place: each of its links is bridged to the remote's of the same name.
fn boot_linux(lab: &Lab, remote: &Host) {
    let nics = [Nic::new("eth0", Model::Virtio, "10.0"), Nic::new("eth1", Model::Virtio, "11.0")];
    let guest =
        Guest::boot(lab, remote, &Machine { nics: &nics, files: &["remote.wg"], ..Machine::default() });
    guest.sh(&format!(
        "for link in eth0 eth1; do echo 0 > /proc/sys/net/ipv6/conf/$link/accept_dad; done
         modprobe wireguard; ip link add wg0 type wireguard
         {}",
        router_script("wg0")
    ));
    // This proves that the kernel's driver runs: a user-space implementation's link would be a TUN device.
    let said = guest.sh("cat /sys/class/net/wg0/uevent; dmesg | grep wireguard:");
    for proof in ["DEVTYPE=wireguard", "wireguard: WireGuard 1.0.0 loaded"] {
        assert!(said.contains(proof), "the guest does not use its kernel's WireGuard");
    }
}
