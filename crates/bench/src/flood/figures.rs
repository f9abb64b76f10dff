//! What `flood` has found, as it is stored and shown.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::forward::Case;
use crate::measure::{self, median};
use crate::mix::Mix;
use crate::table::{Table, list_counts};

/// Part of the results' format. Rates of the flood are in initiations a second.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Figures {
    pub case: Case,
    pub frames: Mix,
    pub architecture: String,
    pub threads: usize,
    pub valid_mac1: bool,
    pub offered_rate: f64,
    pub delivered_rate: f64,
    pub cookie_reply_rate: f64,
    pub quiet_mpps: f64,
    pub flooded_mpps: f64,
    /// Each flooded round's rate over that of the quiet round before it.
    pub kept_shares: Vec<f64>,
    /// Packets of the established traffic that were lost, in all rounds.
    pub lost_packets: usize,
    pub callers: usize,
    /// How long each new peer that has connected took.
    pub connect_seconds: Vec<f64>,
    pub most_tries: usize,
    pub drops: BTreeMap<String, u64>,
}

impl Figures {
    pub fn table(&self) -> Table {
        let Self { frames, architecture, threads, kept_shares, connect_seconds, .. } = self;
        let case = measure::name(self.case);
        let mac1 = if self.valid_mac1 { "a valid" } else { "a wrong" };
        let title = format!("With {mac1} mac1, beside {case} of {frames} on {architecture} x{threads}");
        let connected = format!("{} of {}", connect_seconds.len(), self.callers);
        let time = match connect_seconds.iter().copied().reduce(f64::max) {
            Some(longest) => format!(
                "{:.2} s in the median, {longest:.2} s at most, in up to {} tries",
                median(connect_seconds.iter().copied()),
                self.most_tries
            ),
            None => "-".into(),
        };
        let kept = format!(
            "{:.1}% in the median, {:.1}% in the worst round",
            100.0 * median(kept_shares.iter().copied()),
            100.0 * kept_shares.iter().copied().fold(f64::INFINITY, f64::min)
        );
        let rows = [
            ("flood offered", format!("{:.0} a second", self.offered_rate)),
            ("flood delivered", format!("{:.0} a second", self.delivered_rate)),
            ("cookie replies", format!("{:.0} a second", self.cookie_reply_rate)),
            ("established, quiet", format!("{:.3} Mpps", self.quiet_mpps)),
            ("established, flooded", format!("{:.3} Mpps", self.flooded_mpps)),
            ("rate kept", kept),
            ("packets lost", self.lost_packets.to_string()),
            ("peers connected", connected),
            ("time to connect", time),
            ("gateway's drops", list_counts(&self.drops)),
        ];
        Table::of_figures(&title, rows)
    }
}
