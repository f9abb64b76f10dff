//! Each command runs to its end, which takes real handshakes and correct packets. The times are not judged.

use std::process::Command;

use serde_json::Value;

fn rows(arguments: &str, first_words: &[&str]) -> Vec<String> {
    let output =
        Command::new(env!("CARGO_BIN_EXE_lanegate-bench")).args(arguments.split(' ')).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let is_row = |line: &&str| first_words.iter().any(|word| line.trim_start().starts_with(word));
    String::from_utf8(output.stdout).unwrap().lines().filter(is_row).map(str::to_owned).collect()
}

#[test]
fn all_ciphers_agree() {
    let rows = rows("aead --frames 1437 --rounds 1", &["1437"]);
    // The fourth is ipsec-mb on x86-64, and the NEON kernel on Arm.
    assert_eq!(rows.len(), 4, "are libsodium and ipsec-mb installed? {rows:?}");
}

fn assert_forwards(driver: &str, more: &str, count: usize) -> Vec<String> {
    let rows = rows(&format!("forward --drivers {driver} --rounds 1 {more}"), &[driver]);
    assert_eq!(rows.len(), count, "{rows:?}");
    rows
}

fn assert_forwards_all(driver: &str, more: &str, count: usize) {
    let rows = assert_forwards(driver, more, count);
    assert!(rows.iter().all(|row| !row.contains("lost") && !row.contains("reordered")), "{rows:?}");
}

const ROLES: &str = "--cases encrypt,decrypt,relay,nat";

#[test]
fn every_packet_crosses_memory_ports() {
    assert_forwards_all(
        "memory",
        &format!("{ROLES} --frames 1001+1518 --peers 3 --architectures single,pipeline --threads 4"),
        8,
    );
}

#[test]
fn every_packet_crosses_with_each_feature_and_for_remote_access() {
    assert_forwards_all("memory", "--features other-rules,rules,rate-limit,ipv6,vlan --frames 1438", 10);
    assert_forwards_all("memory", "--cases remote-access", 1);
}

#[test]
fn every_packet_crosses_in_esp() {
    assert_forwards_all(
        "memory",
        &format!("{ROLES} --protocols esp-aes128gcm --frames 1001+1438 --peers 3"),
        4,
    );
    assert_forwards_all("memory", "--protocols esp-aes256gcm --features ipv6 --frames 1438", 2);
    assert!(
        rows("aead --protocols esp-aes256gcm --frames 1437 --rounds 1", &["1437"])[0]
            .contains("esp-aes256gcm")
    );
}

#[test]
fn every_packet_crosses_real_threads_under_each_lock() {
    assert_forwards_all(
        "filled",
        "--cases encrypt --frames imix --architectures workers --locks none,mutex,spin",
        3,
    );
}

#[test]
fn overload_loses_packets_and_keeps_their_order() {
    let rows =
        assert_forwards("filled", "--cases decrypt --frames 1000 --architectures pipeline --loads 50", 2);
    assert!(
        rows[1].contains("lost")
            && rows[1].contains("handshakes")
            && !rows[1].contains(" of 0 handshakes")
            && !rows[1].contains("reordered"),
        "{rows:?}"
    );
}

#[test]
#[cfg_attr(not(feature = "dpdk"), ignore = "NOT RUN: needs --features dpdk")]
fn every_packet_crosses_memif_links() {
    assert_forwards_all("memif", &format!("{ROLES} --frames 1001"), 4);
    assert_forwards_all("memif", "--cases decrypt --features rules,ipv6,vlan --frames 1438", 3);
}

#[test]
fn real_gateways_take_the_load_on_veth_links() {
    assert_forwards("xdp", "--cases relay,nat --frames 1438", 2);
    assert_forwards("kernel", "--cases decrypt --frames 1438 --programs lanegate,wireguard-go", 2);
}

#[test]
fn a_comparison_carries_traffic_in_each_scenario() {
    let arguments = "compare --rounds 1 --seconds 1 --udp-sizes 64 --pinning on --contenders";
    let arguments = format!("{arguments} lanegate-kernel,wireguard-go");
    let (rows, entries) = shown_and_stored(&arguments, &["lanegate-", "wireguard-go"]);
    assert_eq!(rows.len(), 8, "three scenarios and the start, for each: {rows:?}");
    // A transfer that carries nothing is a failure.
    assert!(
        [&entries[0], &entries[1]].iter().all(|it| it["failure"].is_null() && it["figures"][0].is_object()),
        "{entries}"
    );
}

/// Returns the rows, and what the JSON holds under the command's name.
fn shown_and_stored(arguments: &str, first_words: &[&str]) -> (Vec<String>, Value) {
    let (file, command) = (tempfile::NamedTempFile::new().unwrap(), arguments.split(' ').next().unwrap());
    let shown = rows(&format!("{arguments} --json {}", file.path().display()), first_words);
    (shown, serde_json::from_reader::<_, Value>(file).unwrap()[command].take())
}

fn stored(command: &str, arguments: &str) -> Value {
    let (shown, mut results) = shown_and_stored(&format!("{command} {arguments}"), &["gateway's drops"]);
    assert_eq!(shown.len(), 1);
    results[0].take()
}

/// The rate is one that a debug build bears on a busy machine.
#[test]
fn a_peer_connects_through_a_flood_and_no_established_packet_is_lost() {
    for (flag, counted, absent) in
        [("", "bad_handshake", "bad_mac1"), (" --wrong-mac1", "bad_mac1", "bad_handshake")]
    {
        let figures = stored("flood", &format!("--rate 500 --rounds 1 --callers 1{flag}"));
        assert_ne!(figures["connect_seconds"].as_array().unwrap().len(), 0, "{figures}");
        assert_eq!(figures["lost_packets"], 0, "{figures}");
        assert!(figures["drops"][counted].is_u64() && figures["drops"][absent].is_null(), "{figures}");
    }
}

/// The soak's exit code says that no packet was lost and that every frame went back to its pool.
#[test]
fn a_short_soak_rekeys_and_reloads_without_a_loss() {
    for driver in ["kernel", "xdp", "dpdk"].into_iter().filter(|it| *it != "dpdk" || cfg!(feature = "dpdk")) {
        let arguments = "--seconds 3 --peers 20 --rate 100 --rekey-seconds 1 --reload-seconds 1";
        let outcome = stored("soak", &format!("{arguments} --driver {driver}"));
        let count = |pointer: &str| outcome.pointer(pointer).and_then(|it| it.as_u64()).unwrap();
        assert!(
            count("/handshakes") > 20 && count("/on_old_session") > 0 && count("/reloads") > 0,
            "{outcome}"
        );
        assert!(count("/to_server/received") > 0 && count("/to_peers/received") > 0, "{outcome}");
    }
}

#[test]
fn each_measurement_of_fairness_carries_its_traffic() {
    for (arguments, first_word, count) in [
        ("dead-peers --peers 300 --later 0 --rounds 1", "300", 2),
        ("rate-limit --rates 20 --round-trips 20 --congestion-controls reno --seconds 0", "20mbit", 1),
        ("busy-peer --cases slow-link --seconds 1", "slow-link", 1),
    ] {
        let rows = rows(&format!("fairness {arguments}"), &[first_word]);
        assert!(rows.len() == count && !rows[0].contains("100.00%"), "{rows:?}");
    }
}

#[test]
fn pings_are_answered_beside_a_table_and_a_flapping_route() {
    let rows = rows("routes --routes 600 --rounds 1 --seconds 1 --full-tunnel", &["0 ", "600 "]);
    assert_eq!(rows.len(), 2, "the baseline and the table: {rows:?}");
}

#[test]
fn each_peer_that_comes_or_goes_changes_the_announce_table() {
    assert_eq!(rows("announce --peers 300 --rounds 3", &["300"]).len(), 1);
}

#[test]
fn the_audit_log_gets_the_loads_flows() {
    let (rows, results) = shown_and_stored("audit --driver xdp --new-flows 100 --rounds 1", &["xdp"]);
    // The steady flows are 1,024. The others' first packets compete with the load.
    assert!(rows.len() == 1 && results[0]["logged_flows"].as_u64() >= Some(1024), "{results}");
}

#[test]
fn peers_are_listed_and_changed() {
    assert_eq!(rows("peer-commands --peers 300 --rounds 2", &["300"]).len(), 1);
}

#[test]
fn packets_cross_by_the_kernels_next_hops() {
    assert_eq!(rows("forward --frames 64 --features ecmp,routed-ips --rounds 1", &["memory"]).len(), 4);
}

#[test]
fn every_session_and_flow_outlasts_an_upgrade() {
    for driver in ["kernel", "xdp"] {
        assert_eq!(rows(&format!("upgrade --driver {driver} --peers 300 --rounds 2"), &[driver]).len(), 1);
    }
}
