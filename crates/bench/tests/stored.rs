//! Stored results open in every later release, and every released flag is still accepted.

#[path = "../../lanegate/tests/releases/recording.rs"]
mod recording;

use std::path::Path;
use std::process::{Command, Output};

use self::recording::{assert_contains, for_each_release};

const VERSION_1: &str = include_str!("stored/version-1.json");

fn report(folder: &Path, text: &str) -> Output {
    std::fs::write(folder.join("in.json"), text).unwrap();
    let arguments = "report in.json --json out.json --html out.html --headline out.svg".split(' ');
    Command::new(env!("CARGO_BIN_EXE_lanegate-bench")).args(arguments).current_dir(folder).output().unwrap()
}

/// Whether `new` has every value of `old`. Later releases may add fields.
fn holds(new: &serde_json::Value, old: &serde_json::Value) -> bool {
    use serde_json::Value::{Array, Number, Object};
    match (new, old) {
        (Object(_), Object(old)) => old.iter().all(|(key, old)| holds(&new[key], old)),
        (Array(new), Array(old)) => new.len() == old.len() && new.iter().zip(old).all(|(a, b)| holds(a, b)),
        (Number(new), Number(old)) => (new.as_f64().unwrap() - old.as_f64().unwrap()).abs() < 1e-6,
        _ => new == old,
    }
}

#[test]
fn version_1_opens_whole_and_makes_a_page_that_stands_alone() {
    let folder = tempfile::tempdir().unwrap();
    let output = report(folder.path(), VERSION_1);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let read = |name| std::fs::read_to_string(folder.path().join(name)).unwrap();
    assert!(holds(
        &serde_json::from_str(&read("out.json")).unwrap(),
        &serde_json::from_str(VERSION_1).unwrap()
    ));
    let page = read("out.html");
    assert!(
        page.contains("<svg") && page.contains("These are predictions") && read("out.svg").contains("<svg")
    );
    assert!(!page.contains("src=") && !page.contains("href="));
}

#[test]
fn a_report_begins_with_the_rates_and_the_cores() {
    let one_thread = VERSION_1.replacen(r#""threads": 4"#, r#""threads": 1"#, 1);
    let text = String::from_utf8(report(tempfile::tempdir().unwrap().path(), &one_thread).stdout).unwrap();
    let summary = text.split("\n==").next().unwrap();
    for expected in
        ["5.2 million 64-byte frames", "2.5 times the best rival", "without the cost of a NIC: 16 cores"]
    {
        assert!(summary.contains(expected), "{summary}");
    }
}

#[test]
fn stored_text_stays_text() {
    let folder = tempfile::tempdir().unwrap();
    let text = VERSION_1.replace("wireguard-go", "<script>").replace("EPYC", "<script>");
    assert!(report(folder.path(), &text).status.success());
    let page = std::fs::read_to_string(folder.path().join("out.html")).unwrap();
    assert!(page.contains("&lt;script") && !page.contains("<script"));
}

#[test]
fn an_unknown_version_or_a_cut_file_is_refused_by_name() {
    let folder = tempfile::tempdir().unwrap();
    for (text, cause) in [(r#"{"version": 99}"#, "version 99"), (&VERSION_1[..200], "EOF")] {
        let output = report(folder.path(), text);
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(
            !output.status.success() && message.contains("in.json") && message.contains(cause),
            "{message}"
        );
    }
}

#[test]
fn each_releases_results_open_whole() {
    for_each_release(|recording| {
        let (folder, stored) = (tempfile::tempdir().unwrap(), recording.read("output/benchmarks.json"));
        let output = report(folder.path(), &stored);
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let stored_again = std::fs::read_to_string(folder.path().join("out.json")).unwrap();
        let [new, old] = [stored_again, stored].map(|text| serde_json::from_str(&text).unwrap());
        assert_contains(&new, &old, "results");
    });
}

#[test]
fn every_command_and_flag_is_still_accepted() {
    let program = env!("CARGO_BIN_EXE_lanegate-bench");
    for_each_release(|recording| recording.assert_command_line_is_accepted("lanegate-bench", program));
}
