//! `lanegate peer` as scripts use it, and what it does when a step fails.

use serde_json::{Value, json};

use crate::onboarding::peers::{Office, value};
use crate::support::how_to::blocks;
use crate::support::lab::{Keys, await_socket};

impl Office {
    /// Runs a script in which `$file` is the gateway's file, and returns the JSON that it prints.
    #[track_caller]
    fn json(&self, script: &str) -> Value {
        let output = self.gateway.run(&format!("file={}; {script}", self.file));
        let object: Value =
            serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{script}: {output:?}"));
        assert!(
            object["version"] == 1 && output.status.success() == object["error"].is_null(),
            "{script}: {output:?}"
        );
        object
    }

    #[track_caller]
    fn assert_refused(&self, script: &str, word: &str) {
        let before = self.text();
        assert_eq!(self.json(script)["error"], word, "{script}");
        assert_eq!(self.text(), before);
    }

    fn up(&self) {
        self.gateway.sh(&format!("lanegate up {}", self.file));
    }

    fn running_prefixes(&self) -> String {
        self.gateway.sh(&format!("wg show {} allowed-ips | cut -f2 | sort | xargs", self.link))
    }
}

#[test]
fn the_guides_commands_work_in_its_order() {
    let office @ Office { gateway, file, lab, .. } = &Office::init("");
    let is_task = |block: &String| block.starts_with("lanegate ");
    let mut tasks = blocks("remote-access", "sh").into_iter().filter(is_task);
    let init = tasks.next().unwrap().replace("init", &format!("init {file}")).replace("eth0", "wan");
    let lines =
        blocks("remote-access", "ini")[0].replace("/var/log/lanegate", lab.path("logs").to_str().unwrap());
    gateway.sh(&format!("rm {file}; {init}"));
    lab.write(file, office.text() + &lines);
    office.up();
    gateway.sh(&tasks.collect::<String>().replace("wg0", file));
    assert!(office.text().contains("Relay = never"));
    assert_eq!(gateway.sh("grep -h DNS carl.conf"), "DNS = 10.1.0.53, corp.example");
    assert_eq!(gateway.sh("grep -h AllowedIPs alice.conf"), "AllowedIPs = 10.1.0.0/16");
    assert_eq!(office.running_prefixes(), "10.9.0.2/32");
}

#[test]
fn each_failure_has_its_word_and_changes_nothing() {
    let office @ Office { file, lab, .. } = &Office::init("--address 10.9.0.1/29");
    let twins =
        [(); 2].map(|()| format!("[Peer]\nName = twin\nPublicKey = {}\n", Keys::new().public)).concat();
    lab.write(file, office.text() + &twins);
    let key = office.json("lanegate peer add $file a --json")["peers"][0]["public_key"].take();
    lab.write("broken.conf", "[Peer]\n");
    for (script, word) in [
        ("peer add $file b --expires friday --json", "usage"),
        ("peer add $file b --permit '10.1.0.5 ssh' --json", "usage"),
        ("peer add $file '\"b\"' --json", "usage"),
        ("peer set $file a --json", "usage"),
        ("peer list missing.conf --json", "unreadable_file"),
        ("peer add missing.conf a --json", "unreadable_file"),
        ("peer list broken.conf --json", "invalid_file"),
        ("peer disable $file a b --json", "no_such_peer"),
        ("peer show $file twin --json", "ambiguous_peer"),
        ("peer set $file a --name twin --json", "name_taken"),
        (&format!("peer add $file b --public-key {key} --json"), "key_taken"),
        (&format!("peer rotate $file a --public-key {key} --json"), "key_taken"),
        ("peer add $file b --network 10.9.0.2 --json", "address_taken"),
        ("peer add $file b c d e f --json", "no_free_address"),
        (r#"peer batch $file <<< $'["remove", "a"]\n["add", "b", "--colour"]'"#, "usage"),
        (r#"peer batch $file <<< $'["remove", "a"]\n["rotate", "a"]'"#, "no_such_peer"),
        ("flows $file --json", "not_running"),
    ] {
        office.assert_refused(&format!("lanegate {script}"), word);
    }
    office.gateway.fails(&format!("lanegate peer add {file} b c"));
    office.up();
    office.assert_refused("lanegate flows $file --peer b --json", "no_such_peer");
    office.assert_refused(
        "mkdir copy; cp $file copy; lanegate peer add copy/$file b --json",
        "gateway_refuses",
    );
    // The host has a route to this network already, so the gateway refuses after the file has been written.
    office.assert_refused("lanegate peer add $file b --network 198.51.100.0/24 --json", "gateway_refuses");
    let before = office.text();
    office.gateway.fails(&format!("lanegate peer rotate {file} a > /dev/full"));
    assert_eq!(office.text(), before);
    assert_eq!(office.gateway.status(&format!("{} --peer a", office.link))["peers"][0]["public_key"], key);
}

#[test]
fn a_revocation_stays_in_the_file_when_the_gateway_refuses_it() {
    let office @ Office { file, lab, .. } = &Office::init("");
    office.json("lanegate peer add $file a --json");
    office.up();
    // The host has a route to this network already.
    lab.write(file, office.text().replace("10.9.0.2/32", "10.9.0.2/32, 198.51.100.0/24"));
    assert_eq!(office.json("lanegate peer disable $file a --json")["error"], "partly_applied");
    assert!(office.text().contains("Disabled = on"));
}

#[test]
fn a_warning_tells_of_default_rules_that_a_peer_loses() {
    let office @ Office { file, lab, .. } = &Office::init("");
    lab.write(file, office.text().replace("[Interface]", "[Interface]\nDeny = 10.2.0.0/16"));
    let warnings = |script| office.json(script)["warnings"].to_string();
    assert_eq!(warnings("lanegate peer add $file a --permit 10.1.0.5 --json"), "[]");
    assert!(
        warnings("lanegate peer set $file a --deny 10.3.0.0/16 --json").contains("own Deny rules replace")
    );
    assert_eq!(warnings("lanegate peer set $file a --deny 10.4.0.0/16 --json"), "[]");
}

#[test]
fn a_key_in_the_wrong_place_is_not_repeated() {
    let (Office { file, gateway, .. }, key) = (&Office::init(""), Keys::new().private);
    for arguments in
        [format!("add {file} a --expires {key} --json"), format!("list {file} {key}"), key.clone()]
    {
        let output = gateway.run(&format!("lanegate peer {arguments} 2>&1"));
        let said = String::from_utf8(output.stdout).unwrap();
        assert!(said.contains("may be a key") && !said.contains(&key[4..20]), "{said}");
    }
}

#[test]
fn a_batch_is_one_change_and_commands_may_run_at_once() {
    let office @ Office { gateway, link, lab, .. } = &Office::init("--address 10.9.0.1/16");
    office.up();
    let add = |number| {
        json!(["add", format!("p{number}"), "--rate-limit", format!("{}mbit", number + 1)]).to_string() + "\n"
    };
    let rest = [
        json!(["rotate", "p0"]),
        json!(["set", "p1", "--name", "one"]),
        json!(["disable", "one", "p2"]),
        json!(["remove", "p3"]),
    ];
    lab.write("batch", (0..300).map(add).chain(rest.map(|line| format!("\n{line}"))).collect::<String>());
    let result = office.json("lanegate peer batch $file < batch");
    let peers = result["peers"].as_array().unwrap();
    assert!(
        result["running"] == true
            && peers.len() == 299
            && peers.iter().all(|it| it["client_file"].is_string())
    );

    gateway.sh(&format!("seq 10 21 | xargs -P 12 -I N lanegate peer set {link}.conf pN --permit 10.1.0.N"));
    let (listed, status) = (office.json("lanegate peer list $file --json"), gateway.status(link));
    assert_eq!([&listed, &status].map(|it| it["peers"].as_array().unwrap().len()), [299; 2]);
    for (at, listed) in listed["peers"].as_array().unwrap().iter().enumerate() {
        let running = status["peers"]
            .as_array()
            .unwrap()
            .iter()
            .find(|it| it["public_key"] == listed["public_key"])
            .unwrap();
        let fields = ["name", "state", "allowed_ips", "permit", "rate_limit_bits_per_second"];
        assert_eq!(fields.map(|it| &listed[it]), fields.map(|it| &running[it]));
        assert_eq!(listed["state"] == "disabled", at == 1 || at == 2);
        let permit: Vec<_> =
            (9..21).contains(&at).then(|| format!("10.1.0.{}/32", at + 1)).into_iter().collect();
        assert_eq!(listed["permit"], json!(permit));
    }
    let table = gateway.sh(&format!("lanegate peer list {link}.conf | grep -w 'peer\\|p10' | tr -s ' '"));
    assert_eq!(
        table,
        "peer addresses networks state expires policy\np10 10.9.0.12 - enabled never permit 10.1.0.10/32; 11mbit"
    );
}

#[test]
fn a_client_file_is_printed_again_and_wg_quick_still_reads_the_gateways() {
    let office @ Office { gateway, file, lab, .. } = &Office::init("");
    lab.write(file, office.text() + "SaveConfig = true\n");
    let options = "--address 10.9.0.7,10.8.0.7 --network 10.9.0.8,10.2.0.0/24 --route 10.1.0.0/16 --endpoint vpn.example:7";
    let output = gateway
        .run(&format!("lanegate peer add {file} a --no-qr {options} --dns 10.1.0.2,corp.example,10.3.0.2"));
    let [first, warnings] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(
        [value(&first, "DNS"), value(&first, "Address")],
        ["10.1.0.2, 10.3.0.2, corp.example", "10.9.0.7/32, 10.8.0.7/32"]
    );
    assert!(
        warnings.contains("name server 10.3.0.2 is outside") && !warnings.contains("10.1.0.2"),
        "{warnings}"
    );
    gateway.sh(&format!("lanegate up {file}; lanegate down {file}"));
    let private_line = format!("PrivateKey = {}\n", value(&first, "PrivateKey"));
    assert_eq!(gateway.sh(&format!("lanegate peer show {file} a")), first.replace(&private_line, "").trim());

    gateway.sh(&format!("lanegate peer set {file} a --name b --clear dns,network --route 10.4.0.0/16"));
    let second = gateway.sh(&format!("lanegate peer rotate {file} b --no-qr"));
    assert!(!second.contains("DNS") && value(&second, "AllowedIPs") == "10.4.0.0/16");
    assert!(
        value(&second, "Endpoint") == "vpn.example:7"
            && value(&second, "PresharedKey") != value(&first, "PresharedKey")
    );
    let link = &office.link;
    lab.spawn(gateway, &format!("lanegate -f {link}"));
    await_socket(link);
    gateway.sh(&format!("wg-quick strip ./{file} > stock; wg setconf {link} stock"));
    assert_eq!(office.running_prefixes(), "10.9.0.7/32 10.8.0.7/32");

    // The link has no file, so it would let the peer in without its restriction.
    for change in ["add $file c --permit 10.1.0.5", "set $file b --expires 2999-01-01", "disable $file b"] {
        office.assert_refused(&format!("lanegate peer {change} --json"), "gateway_has_no_file");
    }
    let key = office.json("lanegate peer rotate $file b --json")["peers"][0]["public_key"].take();
    assert_eq!(gateway.sh(&format!("wg show {link} peers")), key);
}

#[test]
fn an_address_that_wg_has_given_away_is_not_given_again() {
    let office @ Office { gateway, link, .. } = &Office::init("");
    office.up();
    gateway.sh(&format!("wg set {link} peer {} allowed-ips 10.9.0.2/32,10.9.0.4/31", Keys::new().public));
    office.assert_refused("lanegate peer add $file a --address 10.9.0.2 --json", "address_taken");
    office.json("lanegate peer add $file a b --json");
    assert_eq!(office.running_prefixes(), "10.9.0.2/32 10.9.0.4/31 10.9.0.3/32 10.9.0.6/32");
}

#[test]
fn a_bind_mounted_file_works_and_a_full_disk_prints_nothing() {
    let office @ Office { gateway, file, .. } = &Office::init("");
    // Each script has a mount namespace of its own. The folder is read-only, as in a container.
    let mounted = format!(
        "mkdir -p box; mount -t tmpfs box box; touch box/{file}; mount --bind {file} box/{file}; mount -o remount,ro box"
    );
    gateway.sh(&format!("{mounted}; seq 4 | xargs -P 4 -I N lanegate peer add box/{file} pN; lanegate peer remove box/{file} p2"));
    assert_eq!(office.json("lanegate peer list $file --json")["peers"].as_array().unwrap().len(), 3);

    let full = format!(
        "mkdir -p disk; mount -t tmpfs -o size=8k disk disk; cp {file} disk; ! cat /dev/zero > disk/filling"
    );
    for (mount, target) in
        [("true", format!("disk/{file}")), (&format!("mount --bind disk/{file} {file}"), file.clone())]
    {
        let long = format!(
            "--route {}",
            (0..400).map(|at| format!("10.1.{}.{}", at / 256, at % 256)).collect::<Vec<_>>().join(",")
        );
        let script = format!(
            "{full}; {mount}; cp {target} before; ! lanegate peer add {target} late {long}; cmp before {target}"
        );
        let output = gateway.run(&script);
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.success() && output.stdout.is_empty() && said.contains("cannot write"),
            "{output:?}"
        );
    }
}
