//! The figures as Markdown, with tokenweir's beside their targets.

use std::collections::BTreeMap;
use std::fmt;

use crate::proxy::Contender;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Row {
    /// The CPU time of a request of this many KB.
    Request(usize),
    Seeded,
    Event,
    StreamMemory,
    MemoryAfterLoad,
    /// The added latency at this percentile.
    Latency(u8),
    /// The memory with this many streams open.
    CrowdMemory(usize),
    CrowdEvent(usize),
}

enum Target {
    OfBestRouter(f64),
    OfNginx(f64),
    AtMost(f64),
}

pub struct Table<'c> {
    contenders: &'c [Contender],
    /// Each row has, for each contender, a figure from each round.
    rows: BTreeMap<Row, Vec<Vec<f64>>>,
}

impl Row {
    fn describe(self) -> (String, Option<Target>) {
        match self {
            Self::Request(size) => (
                format!("{size} KB request, CPU µs"),
                Some(Target::OfBestRouter(if size == 1 { 0.4 } else { 0.25 })),
            ),
            Self::Seeded => ("1 KB request with its own seed, CPU µs".into(), None),
            Self::Event => ("streamed event, CPU µs".into(), Some(Target::OfNginx(1.15))),
            Self::StreamMemory => ("each open stream, KB".into(), Some(Target::AtMost(28.0))),
            Self::MemoryAfterLoad => ("after the load runs, MB".into(), Some(Target::AtMost(64.0))),
            Self::Latency(percentile) => (format!("added latency at p{percentile}, µs"), None),
            Self::CrowdMemory(streams) => (format!("{streams} streams, MB"), None),
            Self::CrowdEvent(streams) => (format!("{streams} streams, CPU µs an event"), None),
        }
    }
}

impl<'c> Table<'c> {
    pub fn new(contenders: &'c [Contender]) -> Self {
        Self { contenders, rows: BTreeMap::new() }
    }

    pub fn add(&mut self, row: Row, contender: usize, figure: f64) {
        self.rows.entry(row).or_insert_with(|| vec![Vec::new(); self.contenders.len()])[contender]
            .push(figure);
    }

    /// Says whether the last contender, which is tokenweir, meets `target`. Returns `None` if the peer to compare
    /// with has not run.
    fn judge(&self, target: &Target, figures: &[Vec<f64>]) -> Option<String> {
        let ours = percentile(figures.last()?, 50);
        let best = |nginx: bool| {
            let peers = self.contenders.iter().zip(figures).filter(
                |(contender, _)| matches!(contender, Contender::Peer(name) if (name == "nginx") == nginx),
            );
            peers.map(|(_, figures)| percentile(figures, 50)).min_by(f64::total_cmp)
        };
        let (figure, limit, unit) = match *target {
            Target::OfBestRouter(limit) => (ours / best(false)?, limit, " of the best router"),
            Target::OfNginx(limit) => (ours / best(true)?, limit, " of nginx"),
            Target::AtMost(limit) => (ours, limit, ""),
        };
        let verdict = if figure <= limit { "met" } else { "**missed**" };
        let ratio = if unit.is_empty() { String::new() } else { format!(" at {figure:.2}") };
        Some(format!("{limit}{unit}: {verdict}{ratio}"))
    }
}

impl fmt::Display for Table<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let names: Vec<_> = self.contenders.iter().map(Contender::to_string).collect();
        writeln!(f, "| | {} | target |\n|---|{}---|", names.join(" | "), "---|".repeat(names.len()))?;
        for (row, figures) in &self.rows {
            let (title, target) = row.describe();
            let cells: Vec<_> = figures.iter().map(|figures| cell(figures)).collect();
            let verdict = target.and_then(|target| self.judge(&target, figures)).unwrap_or_default();
            writeln!(f, "| {title} | {} | {verdict} |", cells.join(" | "))?;
        }
        Ok(())
    }
}

impl fmt::Display for Contender {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Peer(name) => name.fmt(f),
            Self::Tokenweir(binary) => binary.file_name().unwrap_or_default().display().fmt(f),
        }
    }
}

/// Returns a percentile by nearest rank. `figures` must not be empty.
pub fn percentile(figures: &[f64], percent: u8) -> f64 {
    let mut sorted = figures.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[(sorted.len() * usize::from(percent)).div_ceil(100).max(1) - 1]
}

/// Formats the median and the range.
fn cell(figures: &[f64]) -> String {
    if figures.is_empty() {
        return "failed".into();
    }
    let [least, median, most] = [0, 50, 100].map(|percent| percentile(figures, percent));
    let digits = usize::from(median < 100.0);
    match figures.len() {
        1 => format!("{median:.digits$}"),
        _ => format!("{median:.digits$} ({least:.0} to {most:.0})"),
    }
}
