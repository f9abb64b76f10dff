//! The sentences at the top of a report: the rates, the driver to choose, and the cores needed.

use clap::ValueEnum;

use crate::compare::figures::{Metric, metrics};
use crate::compare::{Entry, Scenario, TCP_GOODPUT};
use crate::forward::{Case, Driver, Feature, Figures, Lock};
use crate::model::Outcome;
use crate::model::formula::Design;
use crate::results::Results;

/// Leaves out whatever the results have no figures for.
pub fn sentences(results: &Results) -> Vec<String> {
    let rows: Vec<_> = results.forward.iter().flatten().collect();
    let rates = Driver::value_variants().iter().filter_map(|driver| rates_of(*driver, &rows));
    let compared = compared_metrics(&results.compare);
    let leads = compared.iter().filter_map(|(metric, traffic)| lead(&results.compare, metric, traffic));
    let choice = driver_choice(&results.compare, &compared);
    rates.chain(leads).chain(choice).chain(results.model.iter().flat_map(cores_needed)).collect()
}

fn rates_of(driver: Driver, rows: &[&Figures]) -> Option<String> {
    let is_usual = |row: &&&Figures| {
        (row.driver, row.feature, row.lock, row.threads, row.peers)
            == (driver, Feature::Plain, Lock::None, 1, 1)
            && row.load.is_none()
            && row.protocol == Default::default()
            && matches!(row.program.as_str(), "lanegate" | "external")
    };
    let rate = |frames: &str| {
        let of_size = rows.iter().filter(is_usual).filter(|row| row.frames.to_string() == frames);
        let row = of_size
            .filter(|row| matches!(row.case, Case::Encrypt | Case::Decrypt))
            .min_by(|a, b| a.mpps.total_cmp(&b.mpps))?;
        Some(match frames {
            "64" => format!("{:.1} million 64-byte frames a second", row.mpps),
            "imix" => format!("{:.1} Gbit/s of mixed sizes (IMIX)", row.frames.gigabits(row.mpps)),
            _ => format!("{:.1} Gbit/s of {frames}-byte frames", row.frames.gigabits(row.mpps)),
        })
    };
    let rates: Vec<_> = ["64", "imix", "1438"].into_iter().filter_map(rate).collect();
    let carrier = match driver {
        Driver::Memory => "One core, without the cost of any port,",
        Driver::Filled => "One core, with its frames waiting in memory,",
        Driver::Memif => "One core, between DPDK memif ports,",
        Driver::Xdp => "One core, between XDP ports on veth,",
        Driver::Kernel => "One packet thread, through the kernel,",
        Driver::External => "The external gateway",
    };
    (!rates.is_empty())
        .then(|| format!("{carrier} carried {}, in the slower direction.", rates.join(", or ")))
}

/// TCP's goodput and the first packet rate of UDP between two sites, each with its traffic in words.
fn compared_metrics(entries: &[Entry]) -> Vec<(&Metric, String)> {
    let all: Vec<_> = metrics(entries).into_iter().filter(|it| it.scenario == Some(Scenario::Site)).collect();
    let tcp = all.iter().find(|it| it.name == TCP_GOODPUT).map(|it| (*it, "bulk TCP".into()));
    let udp = all.iter().find_map(|it| {
        let len = it.name.strip_prefix("UDP ")?.strip_suffix(" kpps")?;
        Some((*it, format!("{len}-byte UDP")))
    });
    tcp.into_iter().chain(udp).collect()
}

fn fastest<'a>(entries: &'a [Entry], metric: &Metric, among: fn(&Entry) -> bool) -> Option<(&'a str, f64)> {
    let means = entries
        .iter()
        .filter(|it| among(it))
        .filter_map(|it| Some((&*it.contender, it.figure(metric)?.mean())));
    means.max_by(|one, other| one.1.total_cmp(&other.1))
}

fn lead(entries: &[Entry], metric: &Metric, traffic: &str) -> Option<String> {
    let (ours, rate) = fastest(entries, metric, Entry::is_ours)?;
    let shown = match metric.name == TCP_GOODPUT {
        true => format!("{rate:.1} Gbit/s"),
        false => format!("{rate:.0} thousand packets a second"),
    };
    let rival = fastest(entries, metric, Entry::is_rival)
        .map(|(rival, theirs)| format!(", which is {:.1} times the best rival, {rival}", rate / theirs));
    Some(format!("Between two sites, {ours} carried {shown} of {traffic}{}.", rival.unwrap_or_default()))
}

fn driver_choice(entries: &[Entry], compared: &[(&Metric, String)]) -> Option<String> {
    let choice = |(metric, traffic): &(&Metric, String)| {
        let measured = entries.iter().filter(|it| it.is_ours() && it.figure(metric).is_some());
        let driver = match fastest(entries, metric, Entry::is_ours).filter(|_| measured.count() > 1)?.0 {
            "lanegate-kernel" => "the kernel path (no [Port] section)",
            "lanegate-xdp" => "`Driver = xdp`",
            _ => "`Driver = dpdk`",
        };
        Some((driver, traffic.clone()))
    };
    let choices: Vec<_> = compared.iter().filter_map(choice).collect();
    let advice = match &choices[..] {
        [] => return None,
        [(driver, _), rest @ ..] if !rest.is_empty() && rest.iter().all(|it| it.0 == *driver) => {
            driver.to_string()
        }
        _ => choices
            .iter()
            .map(|(driver, traffic)| format!("{driver} for {traffic}"))
            .collect::<Vec<_>>()
            .join(", and "),
    };
    Some(format!(
        "On virtual links like these, choose {advice}. For a NIC, measure with `forward --drivers external`."
    ))
}

fn cores_needed(outcome: &Outcome) -> [String; 2] {
    let (gigabits, frames) = (outcome.gigabits, &outcome.target.frames);
    let rate = |case: &Case| outcome.model.predict(&outcome.target, *case, Design::Workers, 1).0;
    let slower = if rate(&Case::Encrypt) < rate(&Case::Decrypt) { Case::Encrypt } else { Case::Decrypt };
    [(Design::Workers, "over many peers"), (Design::Pipeline, "in one tunnel")].map(|(design, load)| {
        let traffic = format!("{gigabits} Gbit/s of {frames} frames {load}");
        match outcome.answer(slower, design) {
            Ok(cores) => format!("Predicted for {traffic}, without the cost of a NIC: {cores}."),
            Err(reason) => format!("There is no prediction of the cores for {traffic}: {reason}."),
        }
    })
}
