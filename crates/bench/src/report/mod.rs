//! Results as text, and as one HTML page that needs nothing else.

mod charts;
mod plot;
mod summary;

use std::io::Write;

use anyhow::{Context, Result};
use clap::ValueEnum;

use crate::compare::{Scenario, figures};
use crate::results::Results;
use crate::table::Table;
use crate::{aead, announce, forward, model, peer_commands, routes, upgrade};

const STYLE: &str = "body{font:15px/1.45 system-ui,sans-serif;margin:2em auto;max-width:1180px;padding:0 1em;color:#222}\
    svg{vertical-align:top;margin:.6em 0}div{overflow-x:auto}table{border-collapse:collapse;font-size:13px}\
    th,td{padding:.2em .7em;text-align:left;border-bottom:1px solid #ddd}td{white-space:nowrap}h2{margin-top:2em}";
const R_MEANS: &str =
    "R is the time that the library ring takes, in the same run, only to seal the same packet.";

/// A part of the report. Only the page shows charts.
enum Part {
    Heading(String),
    Text(String),
    List(String, Vec<String>),
    Table(Table),
    Charts(Vec<String>),
}

fn parts(results: &Results) -> Result<Vec<Part>> {
    let mut parts = vec![Part::List("Summary".into(), summary::sentences(results))];
    if !results.compare.is_empty() {
        let entries = &results.compare;
        let charts =
            Scenario::value_variants().iter().filter_map(|it| charts::comparison(entries, *it).transpose());
        parts.extend([
            Part::Heading("Beside other gateways".into()),
            Part::Text("Means with 95% confidence intervals. All gateways and both ends of the traffic share this machine.".into()),
            Part::Charts(charts.collect::<Result<_>>()?),
        ]);
        parts.extend(figures::tables(entries).into_iter().map(Part::Table));
        parts.push(Part::List("Where Lanegate does not lead".into(), figures::losses(entries)));
        parts.push(Part::List("Left out".into(), figures::failures(entries)));
    }
    if !results.forward.is_empty() {
        parts.extend([Part::Heading("Forwarding".into()), Part::Text(format!("Medians. {R_MEANS}"))]);
    }
    for rows in results.forward.iter().filter(|rows| !rows.is_empty()) {
        parts.extend([Part::Charts(charts::forward(rows)?), Part::Table(forward::columns::table(rows))]);
    }
    for figures in &results.flood {
        parts.extend([Part::Heading("Under a flood of handshakes".into()), Part::Table(figures.table())]);
    }
    for figures in &results.fairness {
        parts.extend([Part::Heading("Fairness".into()), Part::Table(figures.table())]);
    }
    for outcome in &results.soak {
        parts.push(Part::Heading("Soak".into()));
        parts.extend(outcome.tables().map(Part::Table));
    }
    for rows in &results.routes {
        parts
            .extend([Part::Heading("Beside a large routing table".into()), Part::Table(routes::table(rows))]);
    }
    for rows in &results.announce {
        parts.extend([Part::Heading("Announcing".into()), Part::Table(announce::table(rows))]);
    }
    for figures in &results.audit {
        parts.extend([Part::Heading("The audit log".into()), Part::Table(figures.table())]);
    }
    for rows in &results.peer_commands {
        parts.extend([Part::Heading("Managing peers".into()), Part::Table(peer_commands::table(rows))]);
    }
    for rows in &results.upgrade {
        parts.extend([Part::Heading("Upgrades".into()), Part::Table(upgrade::table(rows))]);
    }
    if let Some(outcome) = &results.model {
        parts.extend([Part::Heading("The cost model".into()), Part::Charts(charts::model(outcome)?)]);
        parts.extend(outcome.tables().map(Part::Table));
        parts.push(Part::Text(model::CAVEAT.into()));
    }
    if !results.aead.is_empty() {
        parts.push(Part::Heading("The cipher alone".into()));
        parts.push(Part::Text(format!("Medians, in batches. {R_MEANS}")));
        parts.push(Part::Table(aead::table(&results.aead)));
    }
    parts.retain(|part| !matches!(part, Part::List(_, items) if items.is_empty()));
    Ok(parts)
}

pub fn print(results: &Results) -> Result<()> {
    let parts = parts(results)?;
    crate::output::print(|out| {
        writeln!(out, "{}", results.machine.describe())?;
        parts.iter().try_for_each(|part| match part {
            Part::Heading(text) => writeln!(out, "\n== {text}"),
            Part::Text(text) => writeln!(out, "{text}"),
            Part::List(title, items) => writeln!(out, "\n{title}:\n- {}", items.join("\n- ")),
            Part::Table(table) => table.write(out),
            Part::Charts(_) => Ok(()),
        })
    })
}

fn tagged(tag: &str, text: &str) -> String {
    format!("<{tag}>{}</{tag}>", text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;"))
}

pub fn page(results: &Results) -> Result<String> {
    let mut page = format!(
        "<!DOCTYPE html>\n<html lang=en><meta charset=utf-8><title>Lanegate benchmark</title><style>{STYLE}</style>\n\
         <h1>Lanegate benchmark</h1>{}\n",
        tagged("p", &results.machine.describe())
    );
    let list = |items: &[String]| {
        format!("<ul>{}</ul>", items.iter().map(|it| tagged("li", it)).collect::<String>())
    };
    for part in parts(results)?.into_iter().chain([Part::List("Commands".into(), results.commands.clone())]) {
        page += &match part {
            Part::Heading(text) => tagged("h2", &text),
            Part::Text(text) => tagged("p", &text),
            Part::List(title, items) => tagged("h3", &title) + &list(&items),
            Part::Table(Table { title, rows }) => {
                let row = |(at, cells): (usize, &Vec<String>)| {
                    let cells = cells.iter().map(|cell| tagged(if at == 0 { "th" } else { "td" }, cell));
                    format!("<tr>{}</tr>\n", cells.collect::<String>())
                };
                let rows: String = rows.iter().enumerate().map(row).collect();
                let title = if title.is_empty() { title } else { tagged("h3", &title) };
                format!("{title}<div><table>{rows}</table></div>")
            }
            Part::Charts(charts) => format!("<div>{}</div>", charts.concat()),
        };
        page.push('\n');
    }
    Ok(page)
}

pub fn headline(results: &Results) -> Result<String> {
    charts::comparison(&results.compare, Scenario::Site)?
        .context("the headline chart needs `compare` with the scenario `site`")
}
