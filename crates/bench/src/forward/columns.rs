//! The columns of `forward`'s table, and the labels of its rows in charts.

use super::row::Figures;
use super::setup::Lock;
use crate::measure::name;
use crate::table::Table;

type Column = (&'static str, fn(&Figures) -> String);

fn optional(value: Option<f64>, digits: usize) -> String {
    value.map(|value| format!("{value:.digits$}")).unwrap_or_default()
}

const ALWAYS: [Column; 3] =
    [("driver", |it| name(it.driver)), ("case", |it| name(it.case)), ("frames", |it| it.frames.to_string())];

/// Shown if the rows differ in them.
const VARIED: [Column; 10] = [
    ("protocol", |it| name(it.protocol)),
    ("feature", |it| name(it.feature)),
    ("program", |it| it.program.clone()),
    ("architecture", |it| it.architecture.clone()),
    ("threads", |it| it.threads.to_string()),
    ("lock", |it| name::<Lock>(it.lock)),
    ("pinned", |it| if it.pinned { "on" } else { "off" }.into()),
    ("peers", |it| it.peers.to_string()),
    ("flows", |it| it.flows.to_string()),
    ("load", |it| it.load.map_or("peak".into(), |load| format!("{load}x"))),
];

/// Shown if any row has them.
const MEASURED: [Column; 12] = [
    ("Mpps", |it| format!("{:.2}", it.mpps)),
    ("Gbit/s", |it| format!("{:.2}", it.frames.gigabits(it.mpps))),
    ("ns", |it| format!("{:.1}", it.nanos)),
    ("R ns", |it| format!("{:.1}", it.r_nanos)),
    ("in R", |it| format!("{:.2}", it.in_r)),
    ("relative rate", |it| optional(Some(it.relative_rate).filter(|rate| *rate != 1.0), 2)),
    ("in decrypts", |it| optional(it.in_decrypts.filter(|cost| *cost != 1.0), 2)),
    ("zero-loss Mpps", |it| optional(it.zero_loss_mpps, 2)),
    ("entrance/cipher/exit R", |it| {
        it.stages_in_r.map(|all| all.map(|it| format!("{it:.3}")).join("/")).unwrap_or_default()
    }),
    ("p50/p99/p99.9 us", |it| {
        let show = |all: &Vec<f64>| format!("{:.0}/{:.0}/{:.0}", all[2], all[4], all[5]);
        it.latency_micros.as_ref().map(show).unwrap_or_default()
    }),
    ("busy %", |it| {
        it.busy_shares.iter().map(|share| format!("{:.0}", 100.0 * share)).collect::<Vec<_>>().join("/")
    }),
    ("notes", notes),
];

fn notes(row: &Figures) -> String {
    let notes = [
        (row.lost_share > 0.0).then(|| format!("{:.3}% lost", 100.0 * row.lost_share)),
        (row.reordered > 0).then(|| format!("{} reordered", row.reordered)),
        row.handshakes.map(|(offered, answered)| match row.handshakes_missed_by_port {
            0 => format!("{answered} of {offered} handshakes"),
            missed => format!("{answered} of {offered} handshakes (the port missed {missed})"),
        }),
        row.memory_growth_megabytes.map(|growth| format!("memory {growth:+.1} MB")),
        row.bytes_a_mapping.map(|bytes| format!("{bytes:.0} bytes a mapping")),
        row.limited_by_load.then(|| "limited by the load generator".into()),
    ];
    notes.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

pub fn table(rows: &[Figures]) -> Table {
    let varied = VARIED.iter().filter(|(_, cell)| rows.iter().any(|row| cell(row) != cell(&rows[0])));
    let measured = MEASURED.iter().filter(|(_, cell)| rows.iter().any(|row| !cell(row).is_empty()));
    let columns: Vec<_> = ALWAYS.iter().chain(varied).chain(measured).collect();
    let headings: Vec<_> = columns.iter().map(|(heading, _)| *heading).collect();
    Table::new("", &headings, rows.iter().map(|row| columns.iter().map(|(_, cell)| cell(row)).collect()))
}

/// For each row, what sets it apart from the others, leaving out the columns `except`.
pub fn labels(rows: &[Figures], except: &[&str]) -> Vec<String> {
    let differs = |(_, cell): &&Column| rows.iter().any(|row| cell(row) != cell(&rows[0]));
    let columns: Vec<_> =
        ALWAYS.iter().chain(&VARIED).filter(differs).filter(|it| !except.contains(&it.0)).collect();
    let label = |row: &Figures| {
        let parts = columns.iter().map(|(heading, cell)| match *heading {
            "threads" | "peers" | "flows" | "pinned" | "lock" => format!("{heading} {}", cell(row)),
            _ => cell(row),
        });
        let label = parts.collect::<Vec<_>>().join(", ");
        if label.is_empty() { name(row.case) } else { label }
    };
    rows.iter().map(label).collect()
}
