//! Which charts a set of results has.

use anyhow::Result;

use super::plot::Axis::{Linear, Log};
use super::plot::{self, Axis, Bar, COLOURS, Series};
use crate::compare::figures::{Metric, metrics};
use crate::compare::{Entry, Scenario, TCP_GOODPUT};
use crate::forward::{Case, Figures, PERCENTILES, columns::labels};
use crate::measure::name;
use crate::model::Outcome;
use crate::model::formula::Design;

const GREY: usize = COLOURS.len() - 1;

/// TCP goodput and the packet rate of the smallest datagrams, best first.
pub fn comparison(entries: &[Entry], scenario: Scenario) -> Result<Option<String>> {
    let own: Vec<_> =
        metrics(entries).into_iter().filter(|metric| metric.scenario == Some(scenario)).collect();
    let shown =
        [own.iter().find(|it| it.name == TCP_GOODPUT), own.iter().find(|it| it.name.ends_with("kpps"))];
    let panel = |metric: &&Metric| {
        let bar = |entry: &Entry| {
            let figure = entry.figure(metric)?;
            let parts = vec![(figure.mean(), if entry.is_ours() { 0 } else { GREY })];
            Some(Bar { name: entry.contender.clone(), parts, margin: figure.margin() })
        };
        let mut bars: Vec<_> =
            entries.iter().filter(|it| it.is_ours() || it.is_rival()).filter_map(bar).collect();
        bars.sort_by(|one, other| other.parts[0].0.total_cmp(&one.parts[0].0));
        (format!("{}: {}", name(scenario), metric.name), bars)
    };
    let panels: Vec<_> = shown.into_iter().flatten().map(panel).collect();
    (!panels.is_empty()).then(|| plot::bars(&panels, &[])).transpose()
}

/// Something that rows vary in: the table's columns that show it, its axis, and each row's value on that axis.
type Dimension = (&'static [&'static str], Axis, fn(&Figures) -> Option<f64>);

const DIMENSIONS: [Dimension; 5] = [
    (&["load"], Log("offered load, in peaks"), |row| row.load),
    (&["frames"], Linear("mean frame, in bytes"), |row| Some(row.frames.mean_frame())),
    (&["flows"], Log("flows"), |row| Some(row.flows as f64)),
    (&["peers", "flows"], Log("peers"), |row| Some(row.peers as f64)),
    (&["threads"], Linear("threads"), |row| Some(row.threads as f64)),
];

/// A series for each set of rows that differ only in the dimension.
fn series_along(rows: &[Figures], (columns, _, place): Dimension) -> Vec<Series> {
    let mut all: Vec<Series> = Vec::new();
    for (row, name) in rows.iter().zip(labels(rows, columns)) {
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
        let title = format!("Rate against {}", columns[0]);
        for series in series_along(rows, dimension).chunks(COLOURS.len()) {
            charts.push(plot::lines(&title, [axis, Linear("Mpps")], series)?);
        }
    }
    let labelled = || rows.iter().zip(labels(rows, &[]));
    let stages = labelled().filter_map(|(row, name)| {
        Some(Bar { name, parts: row.stages_in_r?.into_iter().zip(0..).collect(), margin: None })
    });
    let bars: Vec<_> = stages.collect();
    if !bars.is_empty() {
        let panel = ("Where the time goes, in R".into(), bars);
        charts.push(plot::bars(&[panel], &["entrance", "cipher", "exit"])?);
    }
    let latencies = labelled().filter_map(|(row, name)| {
        let points = row.latency_micros.as_ref()?.iter().copied().zip(PERCENTILES).collect();
        Some(Series { name, points, is_line: true })
    });
    for series in latencies.collect::<Vec<_>>().chunks(COLOURS.len()) {
        let axes = [Log("microseconds"), Linear("% of packets that took less")];
        charts.push(plot::lines("Latency", axes, series)?);
    }
    Ok(charts)
}

pub fn model(outcome: &Outcome) -> Result<Vec<String>> {
    let checks = |name: &str, belongs: fn(bool, usize) -> bool| {
        let own = outcome.checks.iter().filter(|check| belongs(check.fitted, check.cores));
        let points = own.map(|it| (it.measured_mpps, it.predicted_mpps)).collect();
        Series { name: name.into(), points, is_line: false }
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
    let scaling = |(design, name): (Design, &str)| {
        let rate =
            |cores| frames.gigabits(outcome.model.predict(&outcome.target, Case::Encrypt, design, cores).0);
        let points = (1..=32).map(|cores| (cores as f64, rate(cores))).collect();
        outcome.uncertainty(design).is_ok().then(|| Series { name: name.into(), points, is_line: true })
    };
    let scaling: Vec<_> = Design::ALL.into_iter().filter_map(scaling).collect();
    let rates = [Linear("measured Mpps"), Linear("predicted Mpps")];
    let cores = [Linear("cores"), Linear("predicted Gbit/s")];
    let predicted = (!scaling.is_empty())
        .then(|| plot::lines(&format!("Prediction: encrypting {frames}"), cores, &scaling));
    [plot::lines("Model against measurement", rates, &against)].into_iter().chain(predicted).collect()
}
