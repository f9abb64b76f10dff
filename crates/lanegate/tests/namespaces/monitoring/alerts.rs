//! The packaged dashboard and alert rules fit the metrics that a gateway serves.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use lanegate_packet::DropReason;
use serde_json::Value;

use super::metrics::{SCRAPE, ask};
use crate::support::hub::{Hub, SERVER};
use crate::support::lab::{eventually, tool};
use crate::support::variant::Driver;

const RULES: &str = include_str!("../../../../../packaging/monitoring/alerts.yml");
const DASHBOARD: &str = include_str!("../../../../../packaging/monitoring/dashboard.json");

/// A gateway that has something to show in every metric.
fn busy_gateway(driver: Driver) -> Hub {
    let interface = "NAT = wan\nNATPorts = 2000-2009\nMetrics = 127.0.0.1:9586";
    let hub = Hub::new(driver, interface, "AllowedIPs = 10.2.0.0/24\nExpires = 2999-01-01\nDeny = 10.9.0.1");
    hub.alice.cannot_ping("10.9.0.1");
    hub.alice.exchange_file(&hub.internet, SERVER[0], 1000);
    hub
}

fn dashboard_queries() -> Vec<String> {
    let dashboard: Value = serde_json::from_str(DASHBOARD).unwrap();
    let targets =
        dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    targets.map(|target| target["expr"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn every_metric_and_drop_reason_that_they_name_exists() {
    let text = [RULES, DASHBOARD].concat();
    let words = text.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
    let named: BTreeSet<_> = words.filter(|word| word.starts_with("lanegate_")).collect();
    assert!(named.len() > 15);
    for driver in [Driver::Kernel, Driver::Xdp] {
        let page = ask(&busy_gateway(driver).gateway, "127.0.0.1:9586", SCRAPE);
        let served: BTreeSet<_> = page.lines().filter_map(|line| line.split(['{', ' ']).next()).collect();
        assert_eq!(named.difference(&served).collect::<Vec<_>>(), [&""; 0]);
        assert!(
            page.contains("\nlanegate_nat_ports_used 1\n")
                && page.contains("\nlanegate_nat_ports_limit 10\n"),
            "{page}"
        );
    }
    let reasons: Vec<_> = text
        .split("reason=~\"")
        .skip(1)
        .flat_map(|rest| rest.split('"').next().unwrap().split('|'))
        .collect();
    assert!(!reasons.is_empty() && reasons.iter().all(|it| DropReason::named(it).is_some()), "{reasons:?}");
}

#[test]
#[ignore = "NOT RUN: needs `make test-alerts`"]
fn prometheus_runs_the_dashboards_queries_and_fires_for_a_broken_gateway() {
    let hub @ Hub { gateway, lab, .. } = &busy_gateway(Driver::Kernel);
    lab.write("alerts.yml", RULES);
    lab.write(
        "prometheus.yml",
        "global: {scrape_interval: 2s, evaluation_interval: 2s}\nrule_files: [alerts.yml]\n\
         scrape_configs: [{job_name: vpn, static_configs: [{targets: ['127.0.0.1:9586']}]}]\n",
    );
    let options = "--config.file prometheus.yml --storage.tsdb.path data --web.listen-address 127.0.0.1:9090";
    lab.spawn(gateway, &format!("{} {options}", tool("prometheus").display()));
    let query = |expression: &str| {
        lab.write("query", expression);
        let command = format!(
            "{} query instant -o json http://127.0.0.1:9090 \"$(cat query)\"",
            tool("promtool").display()
        );
        serde_json::from_slice::<Vec<Value>>(&gateway.run(&command).stdout).unwrap_or_default()
    };
    for expression in dashboard_queries() {
        let variables =
            [("$job", "vpn"), ("$instance", ".*"), ("$__rate_interval", "1m"), ("$__range", "1h")];
        let expression = variables.iter().fold(expression, |text, (name, value)| text.replace(name, value));
        // No packet is missed here, and that panel leaves out a rate of zero.
        let expression =
            if expression.contains("missed") { expression.replace("> 0", ">= 0") } else { expression };
        eventually(&format!("`{expression}` has a result"), || {
            hub.alice.cannot_ping("10.9.0.1");
            !query(&expression).is_empty()
        });
    }
    assert_eq!(query("ALERTS"), [Value::Null; 0]);

    gateway.sh("ip link set wan down");
    let deadline = Instant::now() + Duration::from_secs(120);
    while query(r#"ALERTS{alertname="LanegateUnhealthy", alertstate="firing"}"#).is_empty() {
        assert!(Instant::now() < deadline, "no alert fires: {:?}", query("ALERTS"));
        std::thread::sleep(Duration::from_secs(1));
    }
}
