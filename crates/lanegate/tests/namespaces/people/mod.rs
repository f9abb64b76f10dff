//! A gateway that is run for people: a peer's life, scripts, and the audit log.

mod audit;
mod audit_disk;
mod contractor;
mod scripts;

use std::time::Duration;

use jiff::Timestamp;
use serde_json::Value;

use crate::support::hub::Hub;
use crate::support::lab::{Host, Lab};

const DAY: Duration = Duration::from_secs(86_400);

/// The machine's time in so long, as the audit log writes times.
fn time_in(span: Duration) -> String {
    format!("{:.3}", Timestamp::now() + span)
}

fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).expect(line)).collect()
}

/// The line for `[Interface]`. The log goes to the lab's folder.
fn audit_line(lab: &Lab) -> String {
    format!("AuditLog = {}\n", lab.path("logs/audit.jsonl").display())
}

fn audit_records(lab: &Lab) -> Vec<Value> {
    let text = std::fs::read_to_string(lab.path("logs/audit.jsonl")).unwrap_or_default();
    // The gateway may be in the middle of a write.
    json_lines(text.rsplit_once('\n').unwrap_or_default().0)
}

impl Hub {
    fn file(&self) -> String {
        format!("{}.conf", self.link)
    }

    /// Runs `lanegate peer COMMAND FILE ARGUMENTS --json`.
    #[track_caller]
    fn peer(&self, command: &str, arguments: &str) -> Value {
        let said = self.gateway.sh(&format!("lanegate peer {command} {} {arguments} --json", self.file()));
        serde_json::from_str(&said).unwrap()
    }

    fn flows(&self, arguments: &str) -> Vec<Value> {
        let said = self.gateway.sh(&format!("lanegate flows {} {arguments} --json", self.link));
        serde_json::from_str::<Value>(&said).unwrap()["flows"].as_array().unwrap().clone()
    }

    /// Gives one of the hub's clients the keys of a client file.
    fn use_client_file(&self, client: &Host, link: &str, file: &Value) {
        self.lab.write("client.conf", file.as_str().unwrap());
        client.sh(&format!("wg-quick strip ./client.conf > stock; wg setconf {} stock", self.lab.link(link)));
    }
}
