//! The Prometheus endpoint.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use crate::support::lab::{Host, Keys, PATIENCE, eventually, while_stopped};
use crate::support::site::{Extra, INITIATING, Site};
use crate::support::variant::Driver;

pub const SCRAPE: &str = "GET /metrics HTTP/1.1\r\nHost: gateway\r\n\r\n";

/// Sends an HTTP request, and returns the whole response, which is empty if there is none.
pub fn ask(host: &Host, address: &str, request: &str) -> String {
    let mut reply = String::new();
    if let Ok(mut stream) = host.enter(|| TcpStream::connect(address)) {
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        let _ = stream.write_all(request.as_bytes()).and_then(|()| stream.read_to_string(&mut reply));
    }
    reply
}

fn value(page: &str, series: &str) -> f64 {
    let value = page.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
    value.unwrap_or_else(|| panic!("{series} is not in\n{page}")).parse().unwrap()
}

#[test]
fn it_counts_by_port_thread_peer_and_reason() {
    let peer = format!("{}\nName = a\"b\\}} 1", INITIATING.peer);
    let site = Site::before_up(
        Driver::Xdp,
        Extra { interface: "Metrics = 127.0.0.1:9586", peer: &peer, ..INITIATING },
    );
    let other = Keys::new().public;
    site.lab.up(&site.gateway, &site.link, &format!("{}[Peer]\nPublicKey = {other}\n", site.config));
    site.remote.udp("198.51.100.2:0").send_to(b"no message", "198.51.100.1:51820").unwrap();
    site.host.exchange_file(&site.remote, "10.9.0.2", 100_000);

    let page = ask(&site.gateway, "127.0.0.1:9586", SCRAPE);
    assert!(page.starts_with("HTTP/1.1 200 OK\r\n"), "{page}");
    let peer = format!(r#"{{peer="a\"b\\}} 1",public_key="{}"}}"#, site.remote_keys.public);
    for (series, least) in [
        (r#"lanegate_port_received_bytes_total{port="lan",driver="xdp"}"#, 1e5),
        (r#"lanegate_port_sent_bytes_total{port="wan",driver="xdp"}"#, 1e5),
        (r#"lanegate_port_missed_packets_total{port="wan",driver="xdp"}"#, 0.0),
        (r#"lanegate_thread_busy_seconds_total{thread="packets 0"}"#, 1e-6),
        (r#"lanegate_dropped_packets_total{reason="unknown_message"}"#, 1.0),
        (&format!("lanegate_peer_sent_bytes_total{peer}"), 1e5),
        (&format!("lanegate_peer_connected{peer}"), 1.0),
        ("lanegate_healthy", 1.0),
    ] {
        assert!(value(&page, series) >= least, "{series} in\n{page}");
    }
    assert_eq!(
        value(&page, &format!(r#"lanegate_peer_connected{{peer="{other}",public_key="{other}"}}"#)),
        0.0
    );
    assert!(!page.contains(&site.gateway_keys.private));
}

#[test]
fn a_signal_cuts_no_scrape_short() {
    let site = Site::before_up(Driver::Kernel, Extra { interface: "Metrics = 127.0.0.1:9586", ..INITIATING });
    let file = site.lab.write(&format!("{}.conf", site.link), &site.config);
    let pid = site.lab.spawn(&site.gateway, &format!("lanegate up -f {file}"));
    eventually("it serves", || ask(&site.gateway, "127.0.0.1:9586", SCRAPE).starts_with("HTTP/1.1 200"));
    let mut stream = site.gateway.enter(|| TcpStream::connect("127.0.0.1:9586").unwrap());
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    for part in SCRAPE.as_bytes().chunks(14) {
        // Gives the server time to block in its read of the next part.
        std::thread::sleep(Duration::from_millis(50));
        while_stopped(pid, || {});
        stream.write_all(part).unwrap();
    }
    let mut reply = String::new();
    stream.read_to_string(&mut reply).unwrap();
    assert!(reply.starts_with("HTTP/1.1 200"), "{reply}");
}

#[test]
fn it_follows_a_reload_and_outlasts_bad_clients() {
    // The tunnel's address is not there yet when the metrics server starts to listen.
    let site = Site::new(Driver::Kernel, Extra { interface: "Metrics = 10.9.0.1:9586", ..INITIATING });
    let (gateway, link) = (&site.gateway, &site.link);
    let status =
        |address: &str, request: &str| ask(gateway, address, request).split(' ').nth(1).map(str::to_owned);
    let long = format!("GET /{}", "a".repeat(8187));
    for (request, code) in [
        ("GET /x HTTP/1.1\r\n\r\n", "404"),
        ("POST / HTTP/1.1\r\n\r\n", "405"),
        ("\0\n", "400"),
        (&long, "400"),
    ] {
        assert_eq!(status("10.9.0.1:9586", request).as_deref(), Some(code));
    }
    let stalled: Vec<_> =
        (0..40).map(|_| gateway.enter(|| TcpStream::connect("10.9.0.1:9586").unwrap())).collect();
    site.host.ping("10.9.0.2");
    eventually("the stalled clients are gone", || status("10.9.0.1:9586", SCRAPE).as_deref() == Some("200"));
    drop(stalled);

    let reload = |address: &str| {
        site.lab.write(&format!("{link}.conf"), site.config.replace("10.9.0.1:9586", address));
        gateway.succeeds(&format!("lanegate reload {link}"))
    };
    let _taken = gateway.listen("127.0.0.1:9587");
    assert!(!reload("127.0.0.1:9587") && status("10.9.0.1:9586", SCRAPE).is_some());
    assert!(reload("0.0.0.0:9586") && status("127.0.0.1:9586", SCRAPE).is_some());
    assert!(reload("[::1]:9586") && status("[::1]:9586", SCRAPE).is_some());
    assert!(reload("off") && status("[::1]:9586", SCRAPE).is_none());
}
