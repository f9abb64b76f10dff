//! Makes random changes to a gateway's links, addresses, nexthop objects, routes and rules. After each few, a peer's
//! packets must go where `ip route get` says.
//!
//! The gateway reaches one far host by three links, of which `left` and `right` are XDP ports. The far host has a
//! macvlan link for each next hop, so the link that a packet arrives on tells which next hop it was sent to.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use fastrand::Rng;
use serde_json::Value;
use socket2::{Domain, Socket, Type};

use crate::support::lab::{Host, PATIENCE};
use crate::support::site::{INITIATING, Site};
use crate::support::traffic::receive;
use crate::support::variant::Driver::Xdp;

const LINKS: [&str; 3] = ["left", "right", "other"];
/// Each next hop's link, as an index into `LINKS`, and the last part of its addresses.
const NEXT_HOPS: [(usize, usize); 5] = [(0, 2), (0, 3), (1, 2), (1, 3), (2, 2)];
/// The kernel chooses anew among the next hops of a packet that it is given, so only these are in groups.
const NEXT_HOPS_ON_PORTS: usize = 4;
const PREFIXES: [[&str; 4]; 2] = [
    ["172.16.0.0/12", "172.16.0.0/16", "172.16.1.0/24", "172.17.0.0/16"],
    ["fd70::/16", "fd70::/32", "fd70:0:1::/48", "fd70:1::/32"],
];
const DESTINATIONS: [[&str; 4]; 2] = [
    ["172.18.0.1", "172.16.0.1", "172.16.1.1", "172.17.0.1"],
    ["fd70:2::1", "fd70::1", "fd70:0:1::1", "fd70:1::1"],
];
const PEER: [&str; 2] = ["10.9.0.2", "fd09::2"];
const PORT: u16 = 7000;

/// `version` is 0 for IPv4 and 1 for IPv6.
fn address(version: usize, link: usize, last: usize) -> String {
    [format!("10.2.{link}.{last}"), format!("fd02:{}::{last}", link + 1)][version].clone()
}

fn via(version: usize, next_hop: usize) -> String {
    let (link, last) = NEXT_HOPS[next_hop];
    format!("{} dev {}", address(version, link, last), LINKS[link])
}

fn restore_link(link: usize) -> String {
    let (name, [v4, v6]) = (LINKS[link], [0, 1].map(|version| address(version, link, 1)));
    format!(
        "ip link set {name} up; ip address replace {v4}/24 dev {name}; ip address replace {v6}/64 dev {name} nodad"
    )
}

/// IPv4 routes use the objects 1 to 4 and the group 5, and IPv6 routes those ten higher.
fn change_object(rng: &mut Rng, version: usize) -> String {
    let (first, id) = (10 * version + 1, 10 * version + rng.usize(1..=4));
    match rng.usize(..8) {
        0 => format!("ip nexthop del id {}", first + rng.usize(..5)),
        1 => format!("ip -{} nexthop replace id {id} blackhole", [4, 6][version]),
        2 | 3 => format!("ip nexthop replace id {} group {id},3/{}", first + 4, first + rng.usize(..4)),
        _ => format!("ip nexthop replace id {id} via {}", via(version, rng.usize(..NEXT_HOPS_ON_PORTS))),
    }
}

fn change_route(rng: &mut Rng, version: usize) -> String {
    let (prefix, metric) = (rng.choice(PREFIXES[version]).unwrap(), rng.choice([1, 3]).unwrap());
    let route =
        format!("{prefix} metric {metric} table {}", rng.choice(["main", "main", "main", "7"]).unwrap());
    let on_port = |rng: &mut Rng| via(version, rng.usize(..NEXT_HOPS_ON_PORTS));
    // IPv6 joins a route with others of its metric into a group, unless it replaces them.
    let any_verb = rng.choice([["replace", "append", "prepend"], ["replace"; 3]][version]).unwrap();
    let verb = rng.choice(["replace", "append"]).unwrap();
    let command = match rng.usize(..12) {
        0 => format!("del {route}"),
        1 => format!("del {prefix}"),
        2 => format!("del {route} via {}", on_port(rng)),
        3 => format!(
            "{any_verb} {} {route}",
            rng.choice(["blackhole", "unreachable", "prohibit", "throw"]).unwrap()
        ),
        4 | 5 if version == 0 => {
            format!("{verb} {route} nexthop via {} nexthop via {}", on_port(rng), on_port(rng))
        }
        4..=7 => format!("{any_verb} {route} nhid {}", 10 * version + rng.usize(1..=5)),
        8 if version == 0 => format!("{verb} {route} via inet6 {}", via(1, rng.usize(..NEXT_HOPS.len()))),
        9 if version == 0 => format!("{verb} {route} via {} src 10.3.0.1", on_port(rng)),
        _ if version == 0 => format!("{any_verb} {route} via {}", via(0, rng.usize(..NEXT_HOPS.len()))),
        // The kernel picks by reachability among IPv6 routes of one metric that it cannot join, so these have their own.
        _ => format!("{verb} {prefix} metric 2 nexthop via {} nexthop via {}", on_port(rng), on_port(rng)),
    };
    format!("ip -{} route {command}", [4, 6][version])
}

fn change_rule(rng: &mut Rng, version: usize) -> String {
    let (prefix, peer) = (rng.choice(PREFIXES[version]).unwrap(), PEER[version]);
    let rules = [
        format!("from {peer} table 7"),
        format!("to {prefix} table 7"),
        format!("not to {prefix} table 7"),
        format!("from {peer} to {prefix} prohibit"),
        format!("to {prefix} ipproto udp dport {} table 7", PORT + rng.u16(..2)),
        "not fwmark 9 table 7".into(),
        "fwmark 9 table 7".into(),
        "iif lo table 7".into(),
        // For the IPv6 routes of one nexthop object, the kernel compares the length of whichever it has used first.
        format!("table 7 suppress_prefixlength {}", [16, 0][version]),
    ];
    let (ip, priority) = (format!("ip -{} rule", [4, 6][version]), rng.choice([100, 101, 40_000]).unwrap());
    let add = if rng.bool() {
        format!("{ip} add priority {priority} {}", rng.choice(rules).unwrap())
    } else {
        String::new()
    };
    format!("{ip} del priority {priority}; {add}")
}

/// A script for the gateway. The kernel refuses many of them, which does no harm.
fn change(rng: &mut Rng, far: &Host) -> String {
    let (version, link) = (rng.usize(..2), rng.usize(..LINKS.len()));
    let (name, far) = (LINKS[link], format!("ip -n {} link set", far.namespace));
    match rng.usize(..32) {
        0 => format!("ip link set {name} down"),
        1 => format!("ip link set {name} down; {}", restore_link(link)),
        2 => format!("ip -4 address flush dev {name}; {}", restore_link(link)),
        3 => format!("{far} {name} down"),
        4..=7 => format!("{far} {name} up; {}", restore_link(link)),
        8 => "ip address del 10.3.0.1/32 dev lo; ip address add 10.3.0.1/32 dev lo".into(),
        9 => {
            let folder = format!("/proc/sys/net/ipv{}/conf/{name}", [4, 6][version]);
            format!("echo {} > {folder}/ignore_routes_with_linkdown", rng.u8(..2))
        }
        10..=15 => change_object(rng, version),
        16 | 17 => change_rule(rng, version),
        _ => change_route(rng, version),
    }
}

struct Network {
    site: Site,
    far: Host,
    /// For each of `NEXT_HOPS`.
    listeners: Vec<UdpSocket>,
    senders: [UdpSocket; 2],
    /// Receives on the gateway's own address what the peer sends after its probes.
    end_marker: UdpSocket,
}

impl Network {
    fn new(nexthop_compat_mode: u8) -> Self {
        let site = Site::before_up(Xdp, INITIATING);
        let (far, gateway) = (site.lab.host("far"), &site.gateway);
        far.sh("cd /proc/sys/net/ipv4/conf; echo 1 > all/arp_ignore; echo 0 | tee all/rp_filter default/rp_filter
             echo 1 > ../../ipv6/conf/all/keep_addr_on_down
             ip route add local 172.16.0.0/12 dev lo; ip route add local fd70::/16 dev lo");
        for (link, name) in LINKS.iter().enumerate() {
            gateway.connect(name, &far, name);
            gateway.sh(&restore_link(link));
        }
        let listen = |(number, &(link, last)): (usize, &(usize, usize))| {
            far.sh(&format!("ip link add hop{number} link {} type macvlan", LINKS[link]));
            let [v4, v6] = [0, 1].map(|version| address(version, link, last));
            far.add_addresses(&format!("hop{number}"), &[&format!("{v4}/24"), &format!("{v6}/64")]);
            let socket = far.enter(|| Socket::new(Domain::IPV6, Type::DGRAM, None).unwrap());
            socket.bind_device(Some(format!("hop{number}").as_bytes())).unwrap();
            socket
                .bind(&SocketAddr::from(([0u8; 16], PORT)).into())
                .and(socket.set_nonblocking(true))
                .unwrap();
            socket.into()
        };
        let listeners = NEXT_HOPS.iter().enumerate().map(listen).collect();
        // The kernel forwards only to the link that is no port, so it cannot make up for a route that the mirror lacks.
        gateway.forward();
        gateway.sh(&format!(
            "echo {nexthop_compat_mode} > /proc/sys/net/ipv4/nexthop_compat_mode; ip address add 10.3.0.1/32 dev lo
             nft 'add table inet t; add chain inet t c {{ type filter hook forward priority 0; }}
                  add rule inet t c oifname != other drop'"
        ));
        site.remote.sh(&format!(
            "wg set {0} peer {1} allowed-ips 0.0.0.0/0,::/0
             ip route add 172.16.0.0/12 dev {0}; ip route add fd70::/16 dev {0}",
            site.remote_link, site.gateway_keys.public
        ));
        let ports = "[Port]\nDriver = xdp\nDevice = left\nRole = inside\n[Port]\nDriver = xdp\nDevice = right\nRole = inside\n";
        site.lab.up(gateway, &site.link, &format!("{}{ports}", site.config));
        gateway.ping(PEER[0]);
        let senders = ["10.9.0.2:0", "[fd09::2]:0"].map(|address| site.remote.udp(address));
        Self { end_marker: gateway.udp("10.9.0.1:7000"), site, far, listeners, senders }
    }

    /// For each destination, the next hops that the kernel may choose and that can be reached.
    fn expected(&self) -> BTreeMap<String, BTreeSet<usize>> {
        let ask = |version: usize| {
            let (peer, link) = (PEER[version], &self.site.link);
            DESTINATIONS[version].map(|to| format!("ip -j route get fibmatch {to} from {peer} iif {link} ipproto udp dport {PORT} || echo []\n"))
        };
        let said = self
            .site
            .gateway
            .sh(&format!("ip -j nexthop; ip -j link\n{}", [ask(0), ask(1)].concat().concat()));
        let mut answers =
            serde_json::Deserializer::from_str(&said).into_iter::<Vec<Value>>().map(Result::unwrap);
        let (objects, links) = (answers.next().unwrap(), answers.next().unwrap());
        let has_flag =
            |it: &Value, flag: &str| it["flags"].as_array().is_some_and(|all| all.contains(&flag.into()));
        let object = |id: &Value| objects.iter().find(|it| it["id"] == *id).cloned().unwrap_or_default();
        let hops = |route: &Value| match (object(&route["nhid"]), route["nexthops"].as_array()) {
            (Value::Null, listed) => listed.cloned().unwrap_or_else(|| vec![route.clone()]),
            (found, _) => match found["group"].as_array() {
                Some(members) => members.iter().map(|member| object(&member["id"])).collect(),
                None => vec![found],
            },
        };
        let number = |hop: Value| {
            links.iter().find(|it| {
                it["ifname"] == hop["dev"] && has_flag(it, "LOWER_UP") && !has_flag(&hop, "dead")
            })?;
            let gateway = hop["gateway"].as_str().or(hop["via"]["host"].as_str())?;
            NEXT_HOPS
                .iter()
                .position(|&(link, last)| [0, 1].iter().any(|it| address(*it, link, last) == gateway))
        };
        let next_hops = answers.map(|routes| routes.iter().flat_map(hops).filter_map(number).collect());
        DESTINATIONS.as_flattened().iter().map(|it| it.to_string()).zip(next_hops).collect()
    }

    /// Sends a packet to each destination, and returns the next hops of those that have arrived.
    fn probe(&self, attempt: u32, expected_count: usize) -> BTreeMap<String, usize> {
        for (sender, destinations) in self.senders.iter().zip(DESTINATIONS) {
            for to in destinations {
                sender
                    .send_to(format!("{attempt} {to}").as_bytes(), (to.parse::<IpAddr>().unwrap(), PORT))
                    .unwrap();
            }
        }
        self.senders[0].send_to(b"end", self.end_marker.local_addr().unwrap()).unwrap();
        receive(&self.end_marker);
        let (mut arrived, mut bytes, started) = (BTreeMap::new(), [0; 64], Instant::now());
        // Each attempt waits longer than the last, for a machine that is busy.
        loop {
            std::thread::sleep(Duration::from_millis(5));
            for (number, listener) in self.listeners.iter().enumerate() {
                while let Ok(len) = listener.recv(&mut bytes) {
                    let text = String::from_utf8_lossy(&bytes[..len]);
                    arrived
                        .extend(text.strip_prefix(&format!("{attempt} ")).map(|to| (to.to_owned(), number)));
                }
            }
            if arrived.len() >= expected_count
                || started.elapsed() > Duration::from_millis(20) * (attempt % 1000)
            {
                return arrived;
            }
        }
    }
}

/// `TEST_SEED` and `TEST_ROUNDS` choose another sequence of changes, and a longer one.
fn assert_the_mirror_stays_true(nexthop_compat_mode: u8) {
    let setting = |name: &str, default: u32| std::env::var(name).map_or(default, |it| it.parse().unwrap());
    let mut rng = Rng::with_seed(u64::from(setting("TEST_SEED", 1)) * 2 + u64::from(nexthop_compat_mode));
    let (network, mut history, mut delivered) = (Network::new(nexthop_compat_mode), String::new(), 0);
    for round in 0..setting("TEST_ROUNDS", 40) {
        let script: String = (0..rng.usize(1..8)).map(|_| change(&mut rng, &network.far) + "\n").collect();
        network.site.gateway.sh(&format!("set +e\n{script}true"));
        history += &script;
        let deadline = Instant::now() + PATIENCE;
        for attempt in 1000 * round + 1.. {
            // The kernel may take a second to act on a change of carrier, so it is asked anew each time.
            let expected = network.expected();
            let arrived = network.probe(attempt, expected.values().filter(|hops| !hops.is_empty()).count());
            if expected
                .iter()
                .all(|(to, hops)| arrived.get(to).map_or(hops.is_empty(), |it| hops.contains(it)))
            {
                delivered += arrived.len();
                break;
            }
            let state =
                || network.site.gateway.sh("ip route show table all; ip nexthop; ip rule; ip -6 rule");
            assert!(
                Instant::now() < deadline,
                "{history}\n{}\nexpected {expected:?}\nbut got {arrived:?}",
                state()
            );
        }
    }
    assert!(delivered > 0, "the changes have left no route to test");
    println!("{delivered} packets were delivered");
}

#[test]
fn packets_go_where_ip_route_get_says() {
    assert_the_mirror_stays_true(1);
}

#[test]
fn also_if_routes_name_only_their_nexthop_objects() {
    assert_the_mirror_stays_true(0);
}
