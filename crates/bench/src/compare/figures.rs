//! A comparison's figures, their confidence intervals, and who leads in each.

use serde::{Deserialize, Serialize};

use super::network::Scenario;
use super::vpns::NO_TUNNEL;
use crate::measure::name;
use crate::table::Table;

/// Student's t for 95%, by degrees of freedom. More than ten use the last value.
const T_95: [f64; 10] = [12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23];

/// Part of the results' format.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    /// The VPN's name, as `--contenders` takes it.
    pub contender: String,
    pub pinned: bool,
    /// Why the VPN could not run, or why a round has failed.
    pub failure: Option<String>,
    pub figures: Vec<Figure>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Metric {
    /// `None` for a metric that does not depend on the scenario.
    pub scenario: Option<Scenario>,
    /// The name includes the unit.
    pub name: String,
    pub more_is_better: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Figure {
    pub metric: Metric,
    /// One for each round.
    pub samples: Vec<f64>,
}

impl Figure {
    pub fn mean(&self) -> f64 {
        self.samples.iter().sum::<f64>() / self.samples.len() as f64
    }

    /// Half of the mean's 95% confidence interval. One sample has none.
    pub fn margin(&self) -> Option<f64> {
        let count = self.samples.len();
        let mean = self.mean();
        let t = T_95[count.checked_sub(2)?.min(T_95.len() - 1)];
        let squares: f64 = self.samples.iter().map(|sample| (sample - mean).powi(2)).sum();
        Some(t * (squares / (count - 1) as f64 / count as f64).sqrt())
    }

    fn show(&self) -> String {
        let digits = match self.mean() {
            100.0.. => 0,
            10.0.. => 1,
            _ => 2,
        };
        let margin = self.margin().map(|margin| format!(" ±{margin:.digits$}"));
        format!("{:.digits$}{}", self.mean(), margin.unwrap_or_default())
    }

    fn score(&self) -> f64 {
        if self.metric.more_is_better { self.mean() } else { -self.mean() }
    }
}

impl Entry {
    pub fn figure(&self, metric: &Metric) -> Option<&Figure> {
        self.figures.iter().find(|figure| figure.metric == *metric)
    }

    pub fn add(&mut self, metric: Metric, sample: f64) {
        match self.figures.iter_mut().find(|figure| figure.metric == metric) {
            Some(figure) => figure.samples.push(sample),
            None => self.figures.push(Figure { metric, samples: vec![sample] }),
        }
    }

    pub fn is_ours(&self) -> bool {
        self.contender.starts_with("lanegate")
    }

    pub fn is_rival(&self) -> bool {
        !self.is_ours() && self.contender != NO_TUNNEL
    }
}

pub fn metrics(entries: &[Entry]) -> Vec<&Metric> {
    let mut all = Vec::new();
    for Figure { metric, .. } in entries.iter().flat_map(|entry| &entry.figures) {
        all.extend((!all.contains(&metric)).then_some(metric));
    }
    all
}

fn title(scenario: Option<Scenario>) -> String {
    scenario.map_or("start and memory".into(), name)
}

/// One table for each scenario.
pub fn tables(entries: &[Entry]) -> Vec<Table> {
    let mut metrics = metrics(entries);
    metrics.sort_by_key(|metric| metric.scenario.map_or(usize::MAX, |it| it as usize));
    let table = |metrics: &[&Metric]| {
        let headings: Vec<_> = ["contender"].into_iter().chain(metrics.iter().map(|it| &*it.name)).collect();
        let row = |entry: &Entry| {
            let cells =
                metrics.iter().map(|metric| entry.figure(metric).map(Figure::show).unwrap_or_default());
            let name = entry.contender.clone() + if entry.pinned { ", pinned" } else { "" };
            [name].into_iter().chain(cells).collect()
        };
        let rows = entries.iter().filter(|entry| !entry.figures.is_empty()).map(row);
        Table::new(&title(metrics[0].scenario), &headings, rows)
    };
    metrics.chunk_by(|one, other| one.scenario == other.scenario).map(table).collect()
}

pub fn failures(entries: &[Entry]) -> Vec<String> {
    let describe = |entry: &Entry| {
        let what = if entry.figures.is_empty() { "cannot run" } else { "lacks a round" };
        Some(format!("{} {what}: {}", entry.contender, entry.failure.as_ref()?))
    };
    entries.iter().filter_map(describe).collect()
}

/// Every figure in which the best rival beats Lanegate on its best driver.
pub fn losses(entries: &[Entry]) -> Vec<String> {
    let loss = |metric: &Metric| {
        let best = |among: fn(&Entry) -> bool| {
            let chosen = entries.iter().filter(|it| among(it));
            let figures = chosen.filter_map(|it| Some((&it.contender, it.figure(metric)?)));
            figures.max_by(|one, other| one.1.score().total_cmp(&other.1.score()))
        };
        let (ours, our) = best(Entry::is_ours)?;
        let (rival, their) = best(Entry::is_rival)?;
        let lead = Some(their.score() - our.score()).filter(|lead| *lead > 0.0)?;
        let is_close = our.margin().zip(their.margin()).is_some_and(|(our, their)| lead <= our + their);
        let doubt = if is_close { ", within the intervals" } else { "" };
        let scores = format!("{rival} {} against {ours} {}", their.show(), our.show());
        Some(format!("{}, {}: {scores}{doubt}", title(metric.scenario), metric.name))
    };
    metrics(entries).into_iter().filter_map(loss).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(vpn: &str, rate: &[f64], delay: &[f64]) -> Entry {
        let figure = |name: &str, more_is_better, samples: &[f64]| Figure {
            metric: Metric { scenario: Some(Scenario::Site), name: name.into(), more_is_better },
            samples: samples.into(),
        };
        let figures = vec![figure("rate", true, rate), figure("delay", false, delay)];
        Entry { contender: vpn.into(), pinned: false, failure: None, figures }
    }

    #[test]
    fn only_a_rival_s_lead_over_our_best_driver_is_a_loss() {
        let entries = [
            entry(NO_TUNNEL, &[99.0; 3], &[1.0; 3]),
            entry("lanegate-kernel", &[1.0; 3], &[20.0, 21.0, 22.0]),
            entry("lanegate-xdp", &[5.0; 3], &[30.0; 3]),
            entry("other", &[4.0; 3], &[10.0, 11.0, 12.0]),
        ];
        assert_eq!(losses(&entries), ["site, delay: other 11.0 ±2.5 against lanegate-kernel 21.0 ±2.5"]);
    }
}
