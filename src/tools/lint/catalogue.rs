//! Which names each release exports. `catalogue.csv` has the engines' metrics, spelled as they are
//! scraped; the gateway's own are passed in.

use std::collections::HashMap;
use std::fmt;
use std::sync::LazyLock;

use serde::Deserialize;

pub const OWN: &str = "tokenweir";
/// Each engine's oldest and newest release in the table.
pub const ENGINES: [(&str, &str, &str); 2] = [("vllm", "0.2.7", "0.35.0"), ("sglang", "0.3.4", "1.0.1")];
const SUFFIXES: [&str; 5] = ["_total", "_bucket", "_sum", "_count", "_created"];

/// For readers, which have to tell where a name ends before any source is asked about it.
pub static BUILT_IN: LazyLock<Catalogue> = LazyLock::new(|| Catalogue::new(Vec::new()));

pub struct Catalogue {
    metrics: Vec<Metric>,
    /// By name without a suffix.
    stems: HashMap<String, Vec<usize>>,
}

#[derive(Default, Deserialize)]
pub struct Metric {
    pub name: String,
    pub kind: Kind,
    pub since: Option<Release>,
    /// Reads on from "present only".
    pub only: Option<String>,
    pub deprecated: Option<Release>,
    pub hidden: Option<Release>,
    pub removed: Option<Release>,
    pub successor: Option<Successor>,
    pub replacement: String,
    pub note: Option<String>,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Counter,
    Gauge,
    Histogram,
    Summary,
    /// The engine picks the type at run time, so any suffix passes.
    #[default]
    Unknown,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Successor {
    Rename,
    Expression,
    Approximate,
}

/// Unlike an engine's `Version`, this orders post releases: SGLang has removed a metric in one.
#[derive(Clone, Copy, PartialEq, PartialOrd, Deserialize)]
#[serde(try_from = "String")]
pub struct Release([u32; 4]);

impl Catalogue {
    /// `own` has the gateway's names, and whether each is a histogram.
    pub fn new(own: Vec<(String, bool)>) -> Self {
        let own = own.into_iter().map(|(name, histogram)| {
            let plain = if name.ends_with("_total") { Kind::Counter } else { Kind::Gauge };
            Metric { name, kind: if histogram { Kind::Histogram } else { plain }, ..Metric::default() }
        });
        let rows = csv::Reader::from_reader(&include_bytes!("catalogue.csv")[..]).into_deserialize();
        let metrics: Vec<Metric> = rows.map(|row| row.expect("the table is valid")).chain(own).collect();
        let mut stems = HashMap::<_, Vec<_>>::new();
        for (index, metric) in metrics.iter().enumerate() {
            stems.entry(metric.stem().to_owned()).or_default().push(index);
        }
        Self { metrics, stems }
    }

    /// The metric that has a series of this name, in any release.
    pub fn exporting(&self, name: &str) -> Option<&Metric> {
        self.related(name)
            .find(|(metric, suffix)| metric.kind.suffixes().contains(suffix))
            .map(|found| found.0)
    }

    /// Whether a search for `start` finds a longer name that the newest releases export.
    pub fn completes(&self, start: &str) -> bool {
        let mut current = self.metrics.iter().filter(|metric| metric.removed.is_none());
        self.exporting(start).is_none() && current.any(|metric| metric.name.starts_with(start))
    }

    /// The metrics that differ from `name` by a suffix at most, each with the suffix that `name` has.
    pub fn related<'a>(&'a self, name: &str) -> impl Iterator<Item = (&'a Metric, &'static str)> {
        splits(name).flat_map(move |(stem, suffix)| {
            self.stems.get(stem).into_iter().flatten().map(move |&index| (&self.metrics[index], suffix))
        })
    }
}

/// Each way to read a name as a stem and a suffix.
pub fn splits(name: &str) -> impl Iterator<Item = (&str, &'static str)> {
    [""].into_iter().chain(SUFFIXES).filter_map(move |suffix| Some((name.strip_suffix(suffix)?, suffix)))
}

impl Metric {
    pub fn stem(&self) -> &str {
        self.kind.stem(&self.name)
    }

    /// The new spelling of one of this metric's series, if only the name has changed.
    pub fn renamed(&self, series: &str) -> Option<String> {
        let suffix =
            series.strip_prefix(self.stem()).filter(|_| self.successor == Some(Successor::Rename))?;
        let suffix = if suffix.is_empty() && self.kind == Kind::Counter { "_total" } else { suffix };
        Some(format!("{}{suffix}", self.kind.stem(&self.replacement)))
    }
}

impl Kind {
    /// The usual one is first.
    pub fn suffixes(self) -> &'static [&'static str] {
        match self {
            Self::Counter => &["_total", "_created"],
            Self::Gauge => &[""],
            Self::Histogram => &["_bucket", "_sum", "_count", "_created"],
            Self::Summary => &["_sum", "_count", "_created"],
            Self::Unknown => &["", "_total", "_bucket", "_sum", "_count", "_created"],
        }
    }

    pub fn stem(self, name: &str) -> &str {
        name.strip_suffix("_total").filter(|_| self == Self::Counter).unwrap_or(name)
    }
}

impl TryFrom<String> for Release {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let engine: crate::core::engine::Engine = format!("vllm@{text}").parse()?;
        let [major, minor, patch] = engine.version.map(|version| version.numbers).unwrap_or_default();
        let post = text.split_once(".post").and_then(|(_, post)| post.parse().ok());
        Ok(Self([major, minor, patch, post.unwrap_or(0)]))
    }
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            [major, minor, patch, 0] => write!(f, "{major}.{minor}.{patch}"),
            [major, minor, patch, post] => write!(f, "{major}.{minor}.{patch}.post{post}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tools::lint::names;

    #[test]
    fn every_replacement_is_exported_by_the_newest_release() {
        let catalogue = Catalogue::new(Vec::new());
        let mut seen = 0;
        for metric in &catalogue.metrics {
            assert_eq!(metric.successor.is_none(), metric.replacement.is_empty(), "{}", metric.name);
            for (range, _) in names::find(&metric.replacement) {
                let mut related = catalogue.related(&metric.replacement[range]);
                assert!(related.any(|(new, _)| new.removed.is_none()), "{}", metric.name);
                seen += 1;
            }
        }
        assert!(seen > 40);
    }
}
