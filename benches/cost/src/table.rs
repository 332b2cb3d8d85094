//! The figures as Markdown, with tokenweir's as ratios too.

use std::collections::BTreeMap;
use std::fmt;

use crate::backend::Output;
use crate::proxy::Contender;
use crate::secure::HttpVersion;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Row {
    /// The CPU time of a request of this many KB.
    Request(usize),
    Seeded,
    TenExperiments,
    Secure(HttpVersion),
    Event(Output),
    StreamMemory,
    MemoryAfterLoad,
    /// The added latency at this percentile.
    Latency(u8),
    /// The memory with this many streams open.
    CrowdMemory(usize),
    CrowdEvent(usize),
}

/// What tokenweir's figure is divided by.
enum Baseline {
    BestRouter,
    Nginx,
    OwnSmallRequest,
}

pub struct Table<'c> {
    contenders: &'c [Contender],
    /// Each row has, for each contender, a figure from each round.
    rows: BTreeMap<Row, Vec<Vec<f64>>>,
}

impl Row {
    fn describe(self) -> (String, Option<Baseline>) {
        let cpu = |what: &str, baseline| (format!("{what}, CPU µs"), Some(baseline));
        match self {
            Self::Request(size) => cpu(&format!("{size} KB request"), Baseline::BestRouter),
            Self::Seeded => cpu("1 KB request with its own seed", Baseline::OwnSmallRequest),
            Self::TenExperiments => cpu("1 KB request under ten experiments", Baseline::OwnSmallRequest),
            Self::Secure(HttpVersion::One) => cpu("1 KB request over TLS", Baseline::OwnSmallRequest),
            Self::Secure(HttpVersion::Two) => {
                cpu("1 KB request over TLS and HTTP/2", Baseline::OwnSmallRequest)
            }
            Self::Event(Output::Text) => cpu("streamed event of text", Baseline::Nginx),
            Self::Event(Output::Reasoning) => cpu("streamed event of reasoning", Baseline::Nginx),
            Self::Event(Output::ToolCall) => cpu("streamed event of a tool call", Baseline::Nginx),
            Self::StreamMemory => ("each open stream, KB".into(), None),
            Self::MemoryAfterLoad => ("after the load runs, MB".into(), None),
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

    /// Returns the figure of the last contender, which is tokenweir, over the baseline's, if that has run.
    fn ratio(&self, baseline: &Baseline, figures: &[Vec<f64>]) -> Option<String> {
        let best = |nginx: bool| {
            let peers = self.contenders.iter().zip(figures).filter(
                |(contender, _)| matches!(contender, Contender::Peer(name) if (name == "nginx") == nginx),
            );
            peers.map(|(_, figures)| percentile(figures, 50)).min_by(f64::total_cmp)
        };
        let (theirs, name) = match baseline {
            Baseline::BestRouter => (best(false)?, "the cheaper router"),
            Baseline::Nginx => (best(true)?, "nginx"),
            Baseline::OwnSmallRequest => {
                (percentile(self.rows.get(&Row::Request(1))?.last()?, 50), "its own plain one")
            }
        };
        Some(format!("{:.2} of {name}", percentile(figures.last()?, 50) / theirs))
    }
}

impl fmt::Display for Table<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let names: Vec<_> = self.contenders.iter().map(Contender::to_string).collect();
        writeln!(f, "| | {} | ratio |\n|---|{}---|", names.join(" | "), "---|".repeat(names.len()))?;
        for (row, figures) in &self.rows {
            let (title, baseline) = row.describe();
            let cells: Vec<_> = figures.iter().map(|figures| cell(figures)).collect();
            let ratio = baseline.and_then(|baseline| self.ratio(&baseline, figures)).unwrap_or_default();
            writeln!(f, "| {title} | {} | {ratio} |", cells.join(" | "))?;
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
        return "-".into();
    }
    let [least, median, most] = [0, 50, 100].map(|percent| percentile(figures, percent));
    let digits = usize::from(median < 100.0);
    match figures.len() {
        1 => format!("{median:.digits$}"),
        _ => format!("{median:.digits$} ({least:.0} to {most:.0})"),
    }
}
