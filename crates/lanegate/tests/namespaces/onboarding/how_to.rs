//! Runs the configurations of the how-to pages as they are printed, but for keys and devices.

use crate::support::how_to::files;
use crate::support::hub::{SERVER, connect_client, make_internet};
use crate::support::lab::{Keys, Lab};
use crate::support::variant::{Driver, Variant, on_each_variant};

on_each_variant!(site_to_site);

fn site_to_site(variant: Variant) {
    let lab = Lab::new();
    let files = files("site-to-site", &[("berlin", &Keys::new()), ("paris", &Keys::new())]);
    let [berlin, paris, in_berlin, in_paris] = ["berlin", "paris", "one", "two"].map(|name| lab.host(name));
    variant.attach(&berlin, "lan", &["10.1.0.1/24"], &[], &in_berlin);
    variant.attach(&berlin, "wan", &["198.51.100.1/24"], &[], &paris);
    paris.add_addresses("eth0", &["198.51.100.2/24"]);
    Variant::from(Driver::Kernel).attach(&paris, "lan", &["10.2.0.1/24"], &[], &in_paris);
    for (host, network) in [(&in_berlin, "10.1.0"), (&in_paris, "10.2.0")] {
        host.sh(&format!("ip address add {network}.2/24 dev eth0; ip route add default via {network}.1"));
    }
    let ports = match variant.driver {
        Driver::Kernel => String::new(),
        Driver::Xdp => files[2].replace("eth1", "lan").replace("eth0", "wan"),
        Driver::Dpdk => files[3]
            .replace("0000:03:00.0", "net_af_packet0,iface=lan")
            .replace("0000:03:00.1", "net_af_packet1,iface=wan"),
    };
    lab.up(&berlin, &lab.link("b"), &format!("{}[Interface]\n{}{ports}", files[0], variant.lines()));
    lab.up(&paris, &lab.link("p"), &files[1]);
    assert_eq!(in_berlin.exchange_file(&in_paris, "10.2.0.2", 1 << 20).to_string(), "10.1.0.2");
}

fn gateway_on_the_internet(
    lab: &Lab,
    config: &str,
) -> (crate::support::lab::Host, crate::support::lab::Host) {
    let [gateway, internet] = ["gateway", "internet"].map(|name| lab.host(name));
    gateway.connect("eth0", &internet, "eth0");
    make_internet(&internet);
    gateway.sh("ip address add 198.51.100.1/24 dev eth0; ip route add default via 198.51.100.2");
    lab.up(&gateway, &lab.link("g"), config);
    (gateway, internet)
}

#[test]
fn hub() {
    let (lab, hub, alice, printer) = (Lab::new(), Keys::new(), Keys::new(), Keys::new());
    let files = files("hub", &[("hub", &hub), ("alice", &alice), ("printer", &printer)]);
    let (_, internet) = gateway_on_the_internet(&lab, &files[0]);
    let printers_file = files[1].replace(&alice.private, &printer.private).replace("10.9.0.2", "10.9.0.3");
    let [alice, printer] =
        [("alice", 0, &files[1]), ("printer", 1, &printers_file)].map(|(name, number, file)| {
            let client = connect_client(&lab, &internet, name, number);
            lab.up(&client, &lab.link(&name[..1]), file);
            client
        });
    alice.ping("10.9.0.3");
    alice.exchange_file(&printer, "10.9.0.3", 200_000);
    printer.cannot_ping("10.9.0.2");
}

#[test]
fn remote_access() {
    for endpoint in ["198.51.100.1:51820", "tcp://198.51.100.1:443"] {
        let lab = Lab::new();
        let files = &files("remote-access", &[("gateway", &Keys::new()), ("laptop", &Keys::new())])[1..];
        let (_, internet) = gateway_on_the_internet(&lab, &files[0]);
        internet.add_addresses("lo", &["192.168.1.1"]);
        let laptop = connect_client(&lab, &internet, "laptop", 0);
        lab.up(&laptop, &lab.link("l"), &files[1].replace("198.51.100.1:51820", endpoint));
        assert_eq!(laptop.exchange_file(&internet, SERVER[0], 1 << 20).to_string(), "198.51.100.1");
        laptop.cannot_ping("192.168.1.1");
        let web_server = laptop.listen("10.9.0.2:80");
        internet.exchange_file_at("198.51.100.1:8080".parse().unwrap(), &web_server, 200_000);
    }
}
