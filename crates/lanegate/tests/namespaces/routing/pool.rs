//! The pool of the how-to page: a node on each driver behind one router, with 30 wireguard-go clients.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use rustix::process::{Signal, kill_process};

use super::{Daemon, Prober, echo};
use crate::support::bird::Bird;
use crate::support::how_to;
use crate::support::lab::{Host, Keys, Lab, eventually};
use crate::support::steady::SetOnDrop;
use crate::support::variant::{Driver, Variant};

const CLIENTS: usize = 30;
/// The first is reached through NAT, and the second without.
const SERVERS: [&str; 2] = ["203.0.113.9:7", "10.20.0.9:7"];

/// BIRD cannot make a resilient group, so this script copies its next hops for the service address into one.
const RESILIENT_HASHING: &str = r#"#!/bin/bash
for node in 1 2 3; do ip nexthop add id $node via 10.0.$node.2 dev wan$node; done
while sleep 0.05; do
  group=$(ip route show table 200 2>/dev/null | grep -o 'dev wan.' | cut -c8 | sort | paste -sd/)
  [[ -z $group || $group == "$last" ]] && continue
  ip nexthop replace id 9 group "$group" type resilient buckets 96 idle_timer 0 && last=$group
  ip route replace 192.0.2.1 nhid 9
done
"#;

struct Node {
    host: Host,
    link: String,
    config: String,
    number: usize,
}

impl Node {
    fn start(&self, lab: &Lab, daemon: Option<Daemon>) {
        let Self { host, link, config, number } = self;
        lab.up(host, link, config);
        let renumber = |text: &str| {
            text.replace("10.0.1.", &format!("10.0.{number}.")).replace("10.1.1.", &format!("10.1.{number}."))
        };
        daemon.inspect(|daemon| daemon.start(lab, host, "pool", renumber));
    }
}

struct Pool {
    router: Host,
    nodes: Vec<Node>,
    probers: Vec<[Prober; 2]>,
    lab: Lab,
}

fn router_config() -> String {
    let sessions = (1..=3).map(|node| {
        format!(
            "protocol bgp wan{node} from node {{ neighbor 10.0.{node}.2 as 65001; ipv4 {{ table service; import all; export none; }}; }}\n\
             protocol bgp lan{node} from node {{ neighbor 10.1.{node}.2 as 65001; ipv4 {{ import all; export none; }}; }}\n"
        )
    });
    "router id 10.20.0.9;\nipv4 table service;\nprotocol device {}\nprotocol kernel { ipv4 { export all; }; }\n\
     protocol kernel { kernel table 200; merge paths; ipv4 { table service; export all; }; }\n\
     protocol bfd { interface \"*\" { interval 300 ms; multiplier 3; }; }\n\
     template bgp node { local as 65000; bfd on; connect delay time 1; error wait time 1, 2; }\n"
        .to_owned()
        + &sessions.collect::<String>()
}

impl Pool {
    fn new(daemon: Daemon) -> Self {
        let (lab, keys) = (Lab::new(), Keys::new());
        let (router, mut config) = (lab.host("router"), how_to::files("pool", &[("pool", &keys)]).remove(0));
        config.extend(matches!(daemon, Daemon::Frr).then(|| how_to::blocks("pool", "ini").remove(1)));
        router.sh("ip link add clients up type bridge; ip address add 198.51.100.254/24 dev clients");
        router.add_addresses("lo", &["203.0.113.9", "10.20.0.9"]);
        router.forward();
        let client = |number: usize| {
            let (host, own, link) =
                (lab.host(&format!("c{number}")), Keys::new(), lab.link(&format!("c{number}")));
            router.connect(&format!("c{number}"), &host, "eth0");
            router.sh(&format!("ip link set c{number} master clients"));
            let file = format!(
                "[Interface]\nPrivateKey = {}\n[Peer]\nPublicKey = {}\nEndpoint = 192.0.2.1:51820\nAllowedIPs = 0.0.0.0/0\n",
                own.private, keys.public
            );
            lab.wireguard_go(&host, &link, &file, &[&format!("10.9.1.{number}")]);
            host.sh(&format!(
                "ip address add 198.51.100.{number}/24 dev eth0; ethtool -K eth0 tx off
                 ip route add 192.0.2.1 via 198.51.100.254; ip route add default dev {link}"
            ));
            config += &format!("[Peer]\nPublicKey = {}\nAllowedIPs = 10.9.1.{number}\n", own.public);
            SERVERS.map(|server| Prober::new(&host, server))
        };
        let probers = (1..=CLIENTS).map(client).collect();
        let node = |(number, driver): (usize, Driver)| {
            let (host, variant) = (lab.host(&format!("n{number}")), Variant::from(driver));
            let ports = ["wan", "lan"].into_iter().enumerate().map(|(side, name)| {
                let far_link = format!("{name}{number}");
                let section = variant.attach_mirrored(
                    &host,
                    name,
                    &format!("10.{side}.{number}.2/24"),
                    &router,
                    &far_link,
                );
                router.add_addresses(&far_link, &[&format!("10.{side}.{number}.1/24")]);
                section
            });
            let config = format!(
                "{config}{}[Interface]\n{}PostUp = ip route replace default via 10.0.{number}.1\n\
                 PostUp = ip route replace 10.20.0.0/16 via 10.1.{number}.1\n",
                ports.collect::<String>(),
                variant.lines()
            );
            let node = Node { host, link: lab.link(&format!("n{number}")), config, number };
            node.start(&lab, Some(daemon));
            node
        };
        let nodes = (1..).zip([Driver::Kernel, Driver::Xdp, Driver::Dpdk]).map(node).collect();
        Bird::start(&lab, &router, &router_config());
        lab.spawn(&router, &lab.script("hashing", RESILIENT_HASHING));
        let pool = Self { router, nodes, probers, lab };
        pool.await_nodes(3);
        pool
    }

    fn await_nodes(&self, count: usize) {
        eventually("the router knows which nodes serve", || {
            let group = self.router.sh("ip nexthop show groups");
            group.split(' ').nth(3).is_some_and(|members| members.split('/').count() == count)
        });
    }

    /// For each client, the position of the node that the router sends its replies to.
    fn owners(&self) -> Vec<usize> {
        let routes = self.router.sh("ip route show root 10.9.0.0/16");
        let owner =
            |number| routes.split_once(&format!("10.9.1.{number} via 10.1."))?.1[..1].parse::<usize>().ok();
        (1..=CLIENTS).map(|number| owner(number).expect(&routes) - 1).collect()
    }

    fn await_traffic(&self) {
        std::thread::sleep(Duration::from_secs(2));
        eventually("every client's traffic flows", || self.probers.iter().flatten().all(Prober::is_steady));
    }

    /// Checks that only the clients of `node`, before or after, lose anything, and for less than `limit`.
    fn disturb(&self, what: &str, node: usize, serving: usize, limit: Duration, change: impl FnOnce()) {
        let (before, started) = (self.owners(), Instant::now());
        change();
        self.await_nodes(serving);
        self.await_traffic();
        let (after, mut longest) = (self.owners(), [Duration::ZERO; 2]);
        for (at, probers) in self.probers.iter().enumerate() {
            let is_its_own = [before[at], after[at]].contains(&node);
            probers.iter().for_each(|it| {
                longest[usize::from(is_its_own)] = longest[usize::from(is_its_own)].max(it.outage(started))
            });
        }
        let counts = [0, 1, 2].map(|node| after.iter().filter(|it| **it == node).count());
        println!(
            "{what} node {node}: others lose {:?}, its own {:?}; clients now {counts:?}",
            longest[0], longest[1]
        );
        assert!(longest[0].is_zero() && longest[1] < limit);
        assert_eq!(counts[node] > 0, serving == 3);
    }

    /// FRR ends with the gateway, as under the systemd unit of the how-to page. BIRD runs on.
    fn kill(&self, node: usize, limit: Duration) {
        let processes = ["lanegate up ", "--packet-process", "--vty_socket"]
            .map(|it| self.nodes[node].host.processes(it))
            .concat();
        self.disturb("killing", node, 2, limit, || {
            processes.iter().for_each(|pid| _ = kill_process(*pid, Signal::KILL))
        });
    }

    fn with_traffic(&self, shares_state: bool, work: impl FnOnce()) {
        let (is_over, servers) = (&AtomicBool::new(false), SERVERS.map(|server| self.router.udp(server)));
        let (probers, nodes) = (self.probers.iter().flatten().collect::<Vec<_>>(), &self.nodes);
        std::thread::scope(|scope| {
            let _stopper = SetOnDrop(is_over);
            servers.iter().for_each(|socket| drop(scope.spawn(|| echo(socket, is_over))));
            scope.spawn(|| Prober::run(&probers, is_over));
            scope.spawn(|| {
                while shares_state && !is_over.load(SeqCst) {
                    copy_saved_states(nodes);
                    std::thread::sleep(Duration::from_millis(500));
                }
            });
            self.await_traffic();
            assert!((0..3).all(|node| self.owners().contains(&node)), "each node carries some");
            work();
        });
    }
}

fn copy_saved_states(nodes: &[Node]) {
    for (from, to) in nodes.iter().flat_map(|from| nodes.iter().map(move |to| (from, to))) {
        let folder = to.host.state_folder().join(format!("{}.nodes", to.link));
        let (source, temporary) =
            (from.host.state_folder().join(format!("{}.json", from.link)), folder.join("new"));
        std::fs::create_dir_all(&folder).unwrap();
        if from.link != to.link && std::fs::copy(source, &temporary).is_ok() {
            std::fs::rename(temporary, folder.join(format!("{}.json", from.link))).unwrap();
        }
    }
}

fn with_shared_state(daemon: Daemon) {
    let (pool, seconds) = (Pool::new(daemon), Duration::from_secs);
    pool.with_traffic(true, || {
        for (at, node @ Node { host, link, .. }) in pool.nodes.iter().enumerate() {
            for (command, serving) in [("drain", 2), ("resume", 3)] {
                pool.disturb(command, at, serving, seconds(2), || {
                    drop(host.sh(&format!("lanegate {command} {link}")))
                });
            }
            pool.kill(at, seconds(3));
            node.start(&pool.lab, matches!(daemon, Daemon::Frr).then_some(daemon));
            pool.await_nodes(3);
            pool.await_traffic();
        }
    });
}

#[test]
#[ignore = "NOT RUN: needs `make test-routing`"]
fn under_bird_a_client_moves_at_once() {
    with_shared_state(Daemon::Bird);
}

#[test]
#[ignore = "NOT RUN: needs `make test-routing`"]
fn under_frr_a_client_moves_at_once() {
    with_shared_state(Daemon::Frr);
}

#[test]
#[ignore = "NOT RUN: needs `make test-routing`"]
fn without_shared_state_a_client_finds_its_new_node_by_itself() {
    let pool = Pool::new(Daemon::Bird);
    pool.with_traffic(false, || pool.kill(1, Duration::from_secs(20)));
}
