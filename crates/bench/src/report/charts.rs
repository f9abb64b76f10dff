//! Which charts a set of results has.

use anyhow::Result;

use super::plot::{self, Axis, Bar, COLOURS, Series};
use crate::compare::figures::{Metric, metrics};
use crate::compare::{Entry, Scenario, TCP_GOODPUT};
use crate::forward::{Case, Figures, PERCENTILES, table};
use crate::measure::name;
use crate::model::Outcome;
use crate::model::formula::Design;

const GREY: usize = COLOURS.len() - 1;

fn linear(title: &'static str) -> Axis {
    Axis { title, is_log: false }
}

fn log(title: &'static str) -> Axis {
    Axis { title, is_log: true }
}

/// TCP goodput and the packet rate of the smallest datagrams, best first.
pub fn comparison(entries: &[Entry], scenario: Scenario) -> Result<Option<String>> {
    let own: Vec<_> =
        metrics(entries).into_iter().filter(|metric| metric.scenario == Some(scenario)).collect();
    let shown =
        [own.iter().find(|it| it.name == TCP_GOODPUT), own.iter().find(|it| it.name.ends_with("kpps"))];
    let panel = |metric: &&Metric| {
        let bar = |entry: &Entry| {
            let (figure, colour) = (entry.figure(metric)?, if entry.is_ours() { 0 } else { GREY });
            Some(Bar {
                name: entry.contender.clone(),
                parts: vec![(figure.mean(), colour)],
                margin: figure.margin(),
            })
        };
        let mut bars: Vec<_> =
            entries.iter().filter(|it| it.is_ours() || it.is_rival()).filter_map(bar).collect();
        bars.sort_by(|one, other| other.parts[0].0.total_cmp(&one.parts[0].0));
        (format!("{}: {}", name(scenario), metric.name), bars)
    };
    let panels: Vec<_> = shown.into_iter().flatten().map(panel).collect();
    (!panels.is_empty()).then(|| plot::bars(&panels, &[])).transpose()
}

/// The columns that stand for one thing, its axis, and each row's place on that.
type Dimension = (&'static [&'static str], fn() -> Axis, fn(&Figures) -> Option<f64>);

const DIMENSIONS: [Dimension; 5] = [
    (&["load"], || log("offered load, in peaks"), |row| row.load),
    (&["frames"], || linear("mean frame, in bytes"), |row| Some(row.frames.mean_frame())),
    (&["flows"], || log("flows"), |row| Some(row.flows as f64)),
    (&["peers", "flows"], || log("peers"), |row| Some(row.peers as f64)),
    (&["threads"], || linear("threads"), |row| Some(row.threads as f64)),
];

/// A series for each set of rows that differ only in the dimension.
fn series_along(rows: &[Figures], (columns, _, place): Dimension) -> Vec<Series> {
    let mut all: Vec<Series> = Vec::new();
    for (row, name) in rows.iter().zip(table::labels(rows, columns)) {
        let Some(x) = place(row).filter(|_| row.load.is_none() || columns == ["load"]) else { continue };
        match all.iter_mut().find(|series| series.name == name) {
            Some(series) => series.points.push((x, row.mpps)),
            None => all.push(Series { name, points: vec![(x, row.mpps)], is_line: true }),
        }
    }
    all.iter_mut().for_each(|series| series.points.sort_by(|one, other| one.0.total_cmp(&other.0)));
    all.retain(|series| series.points[0].0 < series.points[series.points.len() - 1].0);
    all
}

pub fn forward(rows: &[Figures]) -> Result<Vec<String>> {
    let mut charts = Vec::new();
    for dimension @ (columns, axis, _) in DIMENSIONS {
        for series in series_along(rows, dimension).chunks(COLOURS.len()) {
            charts.push(plot::lines(
                &format!("Rate against {}", columns[0]),
                [axis(), linear("Mpps")],
                series,
            )?);
        }
    }
    let labelled = || rows.iter().zip(table::labels(rows, &[]));
    let stages = labelled().filter_map(|(row, name)| {
        Some(Bar { name, parts: row.stages_in_r?.into_iter().zip(0..).collect(), margin: None })
    });
    let bars: Vec<_> = stages.collect();
    if !bars.is_empty() {
        charts.push(plot::bars(
            &[("Where the time goes, in R".into(), bars)],
            &["entrance", "cipher", "exit"],
        )?);
    }
    let latencies = labelled().filter_map(|(row, name)| {
        Some(Series {
            name,
            points: row.latency_micros.as_ref()?.iter().copied().zip(PERCENTILES).collect(),
            is_line: true,
        })
    });
    for series in latencies.collect::<Vec<_>>().chunks(COLOURS.len()) {
        charts.push(plot::lines(
            "Latency",
            [log("microseconds"), linear("% of packets that took less")],
            series,
        )?);
    }
    Ok(charts)
}

pub fn model(outcome: &Outcome) -> Result<Vec<String>> {
    let checks = |name: &str, belongs: fn(bool, usize) -> bool| {
        let own = outcome.checks.iter().filter(|check| belongs(check.fitted, check.cores));
        Series {
            name: name.into(),
            points: own.map(|it| (it.measured_mpps, it.predicted_mpps)).collect(),
            is_line: false,
        }
    };
    let most = outcome.checks.iter().map(|check| check.measured_mpps).fold(0.0, f64::max);
    let mut against = vec![
        checks("fitted", |fitted, _| fitted),
        checks("not fitted, one core", |fitted, cores| !fitted && cores == 1),
        checks("not fitted, pipeline on two cores", |_, cores| cores > 1),
        Series { name: "a perfect model".into(), points: vec![(0.0, 0.0), (most, most)], is_line: true },
    ];
    against.retain(|series| !series.points.is_empty());
    let frames = &outcome.target.frames;
    let scaling = Design::ALL.map(|(design, name)| {
        let rate =
            |cores| frames.gigabits(outcome.model.predict(&outcome.target, Case::Encrypt, design, cores).0);
        Series {
            name: name.into(),
            points: (1..=32).map(|cores| (cores as f64, rate(cores))).collect(),
            is_line: true,
        }
    });
    Ok(vec![
        plot::lines(
            "Model against measurement",
            [linear("measured Mpps"), linear("predicted Mpps")],
            &against,
        )?,
        plot::lines(
            &format!("Prediction: encrypting {frames}"),
            [linear("cores"), linear("predicted Gbit/s")],
            &scaling,
        )?,
    ])
}
