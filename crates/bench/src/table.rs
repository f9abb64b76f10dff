//! A table of results as text cells, which the report prints or turns into HTML.

use std::collections::BTreeMap;
use std::io::{self, Write};

pub struct Table {
    /// May be empty.
    pub title: String,
    /// The first row has the headings.
    pub rows: Vec<Vec<String>>,
}

impl Table {
    pub fn new(title: &str, headings: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> Self {
        let headings = headings.iter().map(|it| it.to_string()).collect();
        Self { title: title.into(), rows: [headings].into_iter().chain(rows).collect() }
    }

    /// A table with a row for each figure's name and value.
    pub fn of_figures(title: &str, figures: impl IntoIterator<Item = (&'static str, String)>) -> Self {
        let rows = figures.into_iter().map(|(name, value)| vec![name.into(), value]);
        Self::new(title, &["figure", "value"], rows)
    }

    pub fn write(&self, out: &mut impl Write) -> io::Result<()> {
        writeln!(out, "{}{}", if self.title.is_empty() { "" } else { "\n" }, self.title)?;
        let width = |column: usize| self.rows.iter().map(|row| row[column].chars().count()).max();
        for row in &self.rows {
            let cells = row.iter().enumerate().map(|(at, cell)| format!("{cell:0$}", width(at).unwrap_or(0)));
            writeln!(out, "{}", cells.collect::<Vec<_>>().join("  ").trim_end())?;
        }
        Ok(())
    }
}

/// One cell that lists the counts that are not zero.
pub fn list_counts(counts: &BTreeMap<String, u64>) -> String {
    let nonzero = counts.iter().filter(|(_, count)| **count > 0);
    let listed: Vec<_> = nonzero.map(|(name, count)| format!("{name} {count}")).collect();
    if listed.is_empty() { "none".into() } else { listed.join(", ") }
}
