//! DPDK virtual devices between two gateways. Their drivers connect in threads of their own, whenever the peer appears.

use rustix::process::{Signal, kill_process};

use crate::support::lab::{Host, Keys, Lab, eventually, stop, while_stopped};
use crate::support::traffic::send_frame;

const CLIENT: u8 = 9;

/// A gateway whose address is 10.N.0.`number` on network N, and 10.99.0.`number` in the tunnel.
struct Gateway {
    number: u8,
    host: Host,
    link: String,
    keys: Keys,
}

impl Gateway {
    fn new(lab: &Lab, number: u8) -> Self {
        let name = number.to_string();
        Self { number, host: lab.host(&name), link: lab.link(&name), keys: Keys::new() }
    }

    /// Each device leads to one peer. The network between the two has the number of the server.
    fn config(&self, devices: &[(String, &Gateway)]) -> String {
        let (own, key) = (self.number, &self.keys.private);
        let section = |(device, peer): &(String, &Gateway)| {
            let (net, far, key) = (own.min(peer.number), peer.number, &peer.keys.public);
            let endpoint =
                if own == CLIENT { format!("Endpoint = 10.{net}.0.{far}:51820") } else { "".into() };
            format!(
                "[Port]\nDriver = dpdk\nDevice = {device}\nRole = outside\nAddress = 10.{net}.0.{own}/24
                 [Peer]\nPublicKey = {key}\nAllowedIPs = 10.99.0.{far}/32\n{endpoint}\n"
            )
        };
        let sections: String = devices.iter().map(section).collect();
        format!(
            "[Interface]\nPrivateKey = {key}\nAddress = 10.99.0.{own}/24\nListenPort = 51820
             EAL = --single-file-segments\n{sections}"
        )
    }

    fn up(&self, lab: &Lab, devices: &[(String, &Gateway)]) {
        lab.up(&self.host, &self.link, &self.config(devices));
    }

    fn reaches(&self, other: &Gateway) {
        self.host.ping(&format!("10.99.0.{}", other.number));
    }
}

fn memif(lab: &Lab, server: &Gateway, arguments: &str) -> String {
    let socket = lab.path(&format!("memif{}", server.number));
    format!("net_memif{},socket-abstract=no,socket={},{arguments}", server.number, socket.display())
}

#[test]
#[cfg_attr(not(feature = "dpdk"), ignore = "NOT RUN: needs --features dpdk")]
fn a_confined_memif_server_takes_a_client() {
    let lab = Lab::new();
    let [server, client] = [1, CLIENT].map(|number| Gateway::new(&lab, number));
    server.up(&lab, &[(memif(&lab, &server, "role=server"), &client)]);
    client.up(&lab, &[(memif(&lab, &server, "role=client"), &server)]);
    client.reaches(&server);
}

/// Each end leaves in turn, by `down` and by a crash, while the other is busy with its rings.
#[test]
#[cfg_attr(not(feature = "dpdk"), ignore = "NOT RUN: needs --features dpdk")]
fn a_memif_peer_may_come_late_and_go_and_return() {
    let lab = Lab::new();
    let [server, client] = [1, CLIENT].map(|number| Gateway::new(&lab, number));
    let start = |gateway: &Gateway| {
        let (role, peer) = if gateway.number == CLIENT { ("client", &server) } else { ("server", &client) };
        let config = gateway.config(&[(memif(&lab, &server, &format!("role={role}")), peer)]);
        lab.up(&gateway.host, &gateway.link, &config.replace("Role =", "Poll = always\nRole ="));
        // The client connects as the unprivileged user.
        gateway.host.sh("chmod 711 .; chmod -f 666 memif1 || true");
    };
    start(&client);
    client.host.await_problem(&client.link, "is down");
    start(&server);
    client.reaches(&server);
    for (leaving, staying) in [(&server, &client), (&client, &server)] {
        for crashes in [false, true] {
            let process = staying.host.processes("--packet-process");
            match crashes {
                true => kill_process(leaving.host.processes("--packet-process")[0], Signal::KILL).unwrap(),
                false => drop(leaving.host.sh(&format!("lanegate down {}", leaving.link))),
            }
            staying.host.await_problem(&staying.link, "is down");
            eventually("both processes are gone", || leaving.host.processes("lanegate").is_empty());
            start(leaving);
            client.reaches(&server);
            assert_eq!(staying.host.processes("--packet-process"), process);
        }
    }
}

#[test]
#[cfg_attr(not(feature = "dpdk"), ignore = "NOT RUN: needs --features dpdk")]
fn a_zero_copy_memif_client_waits_for_its_server_and_ends_when_that_goes() {
    let lab = Lab::new();
    let [server, client] = [1, CLIENT].map(|number| Gateway::new(&lab, number));
    let config = client.config(&[(memif(&lab, &server, "role=client,zero-copy=yes"), &server)]);
    let file = lab.write(&format!("{}.conf", client.link), config);
    let running = lab.spawn(&client.host, &format!("lanegate up --foreground {file}"));
    eventually("the client starts", || !client.host.processes("--packet-process").is_empty());
    server.up(&lab, &[(memif(&lab, &server, "role=server"), &client)]);
    client.host.await_healthy(&client.link);
    client.reaches(&server);
    server.host.sh(&format!("lanegate down {}", server.link));
    assert_eq!(lab.wait(running), Some(1));
    assert!(lab.log().contains("has lost its server"));
}

/// A server also refuses clients for a moment while it starts.
#[test]
#[cfg_attr(not(feature = "dpdk"), ignore = "NOT RUN: needs --features dpdk")]
fn a_zero_copy_memif_client_tries_again_after_a_refusal() {
    let lab = Lab::new();
    let [refusing, server, client] = [1, 2, CLIENT].map(|number| Gateway::new(&lab, number));
    refusing.up(&lab, &[(memif(&lab, &refusing, "role=server,id=7"), &client)]);
    server.up(&lab, &[(memif(&lab, &server, "role=server"), &client)]);
    let config = client.config(&[(memif(&lab, &refusing, "role=client,zero-copy=yes"), &server)]);
    let file = lab.write(&format!("{}.conf", client.link), config);
    lab.spawn(&client.host, &format!("env LOG_LEVEL=debug lanegate up --foreground {file}"));
    eventually("the client is refused", || lab.log().contains("has refused it"));
    std::fs::rename(lab.path("memif2"), lab.path("memif1")).unwrap();
    client.host.await_healthy(&client.link);
    client.reaches(&server);
}

#[test]
#[cfg_attr(not(feature = "dpdk"), ignore = "NOT RUN: needs --features dpdk")]
fn a_confined_vhost_server_takes_a_client_again_and_again() {
    let lab = Lab::new();
    let [server, client] = [1, CLIENT].map(|number| Gateway::new(&lab, number));
    let socket = lab.path("vhost").display().to_string();
    server.up(&lab, &[(format!("net_vhost0,iface={socket}"), &client)]);
    for _ in 0..2 {
        client.up(&lab, &[(format!("net_virtio_user0,path={socket},mac=02:00:00:00:00:09"), &server)]);
        client.reaches(&server);
        client.host.sh(&format!("lanegate down {}", client.link));
    }
}

#[test]
#[cfg_attr(not(feature = "dpdk"), ignore = "NOT RUN: needs --features dpdk")]
fn a_zero_copy_memif_port_connects_after_another_has() {
    let lab = Lab::new();
    let [quick, slow, client] = [1, 2, CLIENT].map(|number| Gateway::new(&lab, number));
    for server in [&quick, &slow] {
        server.up(&lab, &[(memif(&lab, server, "role=server"), &client)]);
    }
    let asleep = slow.host.processes("--packet-process")[0];
    stop(asleep);
    let devices = [&quick, &slow].map(|it| (memif(&lab, it, "role=client,zero-copy=yes"), it));
    let file = lab.write(&format!("{}.conf", client.link), client.config(&devices));
    let starting = lab.spawn(&client.host, &format!("lanegate up {file}"));
    eventually("the first link is up", || quick.host.status(&quick.link)["ports"][0]["up"] == true);
    kill_process(asleep, Signal::CONT).unwrap();
    assert_eq!(lab.wait(starting), Some(0));
    client.reaches(&quick);
    client.reaches(&slow);
}

#[test]
#[cfg_attr(not(feature = "dpdk"), ignore = "NOT RUN: needs --features dpdk")]
fn a_zero_copy_memif_port_that_is_rejected_stops_the_start() {
    let lab = Lab::new();
    let [server, client] = [1, CLIENT].map(|number| Gateway::new(&lab, number));
    server.up(&lab, &[(memif(&lab, &server, "role=server"), &client)]);
    let config = client.config(&[(memif(&lab, &server, "role=client,zero-copy=yes,id=7"), &server)]);
    let file = lab.write(&format!("{}.conf", client.link), config);
    let told = client.host.fails(&format!("lanegate up {file}"));
    assert!(told.contains("id=7") && told.contains("its server has not accepted it"), "{told}");
    client.up(&lab, &[(memif(&lab, &server, "role=client,zero-copy=yes"), &server)]);
    client.reaches(&server);
}

/// Until LACP has agreed, the server gets no packet, and so has none of its own to send. Its pipeline's exit has no
/// other reason to wake.
#[test]
#[cfg_attr(not(feature = "dpdk"), ignore = "NOT RUN: needs --features dpdk")]
fn an_idle_bond_sends_lacp() {
    let lab = Lab::new();
    let [server, client] = [1, CLIENT].map(|number| Gateway::new(&lab, number));
    server.host.connect("eth0", &client.host, "eth0");
    for (own, peer) in [(&server, &client), (&client, &server)] {
        let config = own.config(&[("net_bonding0,mode=4,slave=net_af_packet0".into(), peer)]);
        let member = "EAL = --vdev=net_af_packet0,iface=eth0\nEAL =";
        // The bond drops broadcasts, since this member cannot be told to take all multicast.
        own.host.sh(&format!("ip link set eth0 address 02:00:00:00:00:0{}", own.number));
        let neighbour = format!("Neighbor = 10.1.0.{0} 02:00:00:00:00:0{0}\nRole =", peer.number);
        let config = config.replace("EAL =", member).replace("Role =", &neighbour);
        lab.up(
            &own.host,
            &own.link,
            &config.replace("ListenPort", "Architecture = pipeline\nThreads = 4\nListenPort"),
        );
    }
    client.reaches(&server);
    // A request would wake the threads, so none may come from the supervisor either.
    let sent = client.host.count_arrivals("eth0", "ether type 0x8809 @nh,0,8 2");
    while_stopped(server.host.processes("lanegate up")[0], || {
        // A marker request, which the bond answers in its next transmit burst.
        let marker = [&[2, 1, 1, 16][..], &[0; 106]].concat();
        eventually("the bond answers three", || {
            send_frame(&client.host, "eth0", 0x8809, &marker);
            sent() >= 3
        });
    });
}
