//! Changes a running gateway's host at random, from fixed seeds. After each change traffic must flow again, or the
//! status must say why not. From then on, a wiretap on the uplink must see nothing in the clear.
//!
//! `HOST_CHANGES` sets how many changes each test makes. With `--nocapture`, each prints its slowest recovery.

use std::time::{Duration, Instant};

use crate::host::repair::DELETE_RULES;
use crate::host::wg_quick::{EVERYTHING, FAR, distant_site_on};
use crate::support::hub::{Hub, SERVER};
use crate::support::lab::{Host, eventually};
use crate::support::variant::Driver;

const DEFAULT_CHANGES: usize = 10;
/// The uplink's default routes, of which the one for IPv4 uses a nexthop object.
const ROUTE_UPLINK: &str =
    "ip address replace 198.51.100.1/24 dev wan; ip address replace 2001:db8::1/64 dev wan
    ip nexthop replace id 7 via 198.51.100.2 dev wan; ip route replace default nhid 7
    ip route replace default via 2001:db8::2";

/// Changes after which traffic must flow again by itself: they touch only our own objects, or nothing that we need.
const SURVIVED: [&str; 15] = [
    // On a busy host, `ip` is slow enough to find the address restored, and deletes it up to ten times.
    "strace -o /dev/null -e inject=sendto:delay_enter=50000 ip -4 address flush dev %i",
    "ip -4 address flush dev %i",
    "ip -6 address flush dev %i",
    "ip route flush dev %i",
    "ip -6 route flush dev %i",
    "ip route flush type unreachable table all",
    "ip link set %i down; ip link set %i up",
    "nft flush ruleset",
    "lanegate reload %i",
    "ip link add spare up type bridge; ip address add 172.16.0.1/24 dev spare",
    "ip link delete spare",
    "ip nexthop replace id 8 blackhole; ip route replace 172.17.0.0/16 nhid 8",
    "ip nexthop delete id 8",
    "ip rule add to 172.18.0.0/16 prohibit",
    "nft 'add table inet other; add chain inet other in { type filter hook input priority 0; }'",
];
const OF_A_FULL_TUNNEL: [&str; 6] = [
    DELETE_RULES,
    "ip -6 rule delete not fwmark 51820 table 51820",
    "ip route flush table 51820",
    "ip -6 route flush table 51820",
    "ip route replace default via 198.51.100.2 dev wan table 51820",
    "sysctl net.ipv4.conf.all.src_valid_mark=0",
];
const OF_A_NAT: [&str; 4] = [
    "sysctl net.ipv4.ip_forward=0",
    "sysctl net.ipv6.conf.all.forwarding=0",
    "ip address delete 198.51.100.8/32 dev wan",
    "echo > /proc/sys/net/ipv4/ip_local_reserved_ports",
];
/// Changes that we must not undo: each with its undoing, and with words of which the status must have one.
const OUTAGES: [(&str, &str, &[&str]); 6] = [
    ("ip link set %i down", "ip link set %i up", &["is down"]),
    ("ip link set wan down", "ip link set wan up", &["is down", "no route"]),
    ("ip address delete 198.51.100.1/24 dev wan", "", &["lost its IPv4", "no route", "no address"]),
    ("ip nexthop delete id 7", "", &["default route", "no route"]),
    ("ip rule add priority 9 prohibit", "ip rule delete priority 9", &["default route", "no route"]),
    (
        "nft 'add table inet strict; add chain inet strict c { type filter hook forward priority 0; policy drop; }'",
        "nft delete table inet strict",
        &["drops forwarded packets"],
    ),
];

struct Scene<'a> {
    gateway: &'a Host,
    link: &'a str,
    /// The hosts that send, and the addresses that they must reach.
    senders: &'a [&'a Host],
    targets: [&'a str; 2],
    /// The far end of the uplink, and what it must never see, as nftables conditions.
    wiretap: (&'a Host, [String; 2]),
    own_changes: &'a [&'a str],
}

impl Scene<'_> {
    fn does_traffic_flow(&self) -> bool {
        let [v4, v6] = self.targets.map(|target| format!("ping -n -c 1 -W 0.2 {target}"));
        let script = format!("{v4} & first=$!; {v6} || failed=1; wait $first; [[ ! $failed ]]");
        self.senders.iter().filter(|sender| !sender.succeeds(&script)).count() == 0
    }

    fn does_status_name(&self, words: &[&str]) -> bool {
        let peer = self.gateway.sh(&format!("wg show {} peers | sed -n 1p", self.link));
        let said = self.gateway.status(&format!("{} --peer {peer}", self.link)).to_string();
        words.iter().any(|word| said.contains(word))
    }

    fn change_at_random(&self, seed: u64) {
        let (wiretap, conditions) = &self.wiretap;
        let counts = conditions.each_ref().map(|condition| wiretap.count_arrivals("eth0", condition));
        let leaks = || counts.iter().map(|count| count()).sum::<usize>();
        let mut slowest = (Duration::ZERO, String::new());
        // A change may fail, as when it deletes what is not there.
        let mut apply = |change: &str, explanations: &[&str]| {
            self.gateway.run(&change.replace("%i", self.link));
            let changed = Instant::now();
            eventually(
                &format!("traffic flows after `{change}`, or the status says one of {explanations:?}"),
                || {
                    // Until the repair, pings may also be answered in the clear.
                    let before = leaks();
                    self.does_traffic_flow() && leaks() == before
                        || !explanations.is_empty() && self.does_status_name(explanations)
                },
            );
            slowest = slowest.clone().max((changed.elapsed(), change.into()));
            if explanations.is_empty() {
                self.gateway.await_healthy(self.link);
            }
            let before = leaks();
            self.does_traffic_flow();
            assert_eq!(leaks(), before, "packets have left in the clear after `{change}`");
        };
        apply(ROUTE_UPLINK, &[]);
        let (mut random, survived) = (fastrand::Rng::with_seed(seed), [&SURVIVED, self.own_changes].concat());
        for done in 0..std::env::var("HOST_CHANGES").map_or(DEFAULT_CHANGES, |count| count.parse().unwrap()) {
            // The repair backs off from an object that is removed more than twenty times, until a reload.
            if done % 10 == 9 {
                apply("lanegate reload %i", &[]);
            }
            if random.u8(..4) > 0 {
                apply(random.choice(&survived).unwrap(), &[]);
            } else {
                let (outage, end, explanations) = random.choice(OUTAGES).unwrap();
                apply(outage, explanations);
                apply(&format!("{end}\n{ROUTE_UPLINK}"), &[]);
            }
        }
        println!("the slowest recovery took {:.2?}, after `{}`", slowest.0, slowest.1);
    }
}

fn change_a_full_tunnels_host(driver: Driver, seed: u64) {
    let site = distant_site_on(driver, "");
    site.lab.up(&site.gateway, &site.link, &(site.config.clone() + EVERYTHING));
    let scene = Scene {
        gateway: &site.gateway,
        link: &site.link,
        senders: &[&site.gateway, &site.host],
        targets: FAR,
        wiretap: (&site.remote, [format!("ip daddr {}", FAR[0]), format!("ip6 daddr {}", FAR[1])]),
        own_changes: &OF_A_FULL_TUNNEL,
    };
    scene.change_at_random(seed);
}

fn change_a_nats_host(driver: Driver, seed: u64) {
    let hub = Hub::new(driver, "NAT = wan\nNATAddress = 198.51.100.8", "");
    let scene = Scene {
        gateway: &hub.gateway,
        link: &hub.link,
        senders: &[&hub.alice],
        targets: SERVER,
        wiretap: (&hub.internet, ["ip saddr 10.9.0.0/24", "ip6 saddr fd09::/64"].map(Into::into)),
        own_changes: &OF_A_NAT,
    };
    scene.change_at_random(seed);
}

#[test]
fn a_full_tunnel_on_the_kernel_path() {
    change_a_full_tunnels_host(Driver::Kernel, 1);
}

#[test]
fn a_full_tunnel_on_xdp() {
    change_a_full_tunnels_host(Driver::Xdp, 2);
}

#[test]
fn a_nat_on_the_kernel_path() {
    change_a_nats_host(Driver::Kernel, 3);
}

#[test]
fn a_nat_on_xdp() {
    change_a_nats_host(Driver::Xdp, 4);
}
