//! Which names each release exports. `catalogue.csv` has the engines' metrics, spelled as they are
//! scraped; the gateway's own are passed in.

use std::collections::HashMap;
use std::fmt;
use std::sync::LazyLock;

use serde::Deserialize;

pub const GATEWAY_FAMILY: &str = "tokenweir";
/// Each engine's oldest and newest release in the table.
pub const ENGINES: [(&str, &str, &str); 2] = [("vllm", "0.2.7", "0.36.0"), ("sglang", "0.3.4", "1.0.1")];
const SUFFIXES: [&str; 5] = ["_total", "_bucket", "_sum", "_count", "_created"];

/// The engines' metrics alone. The scanners use it to tell where a name ends, before any source is consulted.
pub static BUILT_IN: LazyLock<MetricCatalogue> = LazyLock::new(|| MetricCatalogue::new(Vec::new()));

pub struct MetricCatalogue {
    metrics: Vec<CatalogueEntry>,
    /// The indexes into `metrics` for each stem, which is a name without its suffix.
    stems: HashMap<String, Vec<usize>>,
}

/// A row of `catalogue.csv`: one metric, and the releases in which it came and went.
#[derive(Default, Deserialize)]
pub struct CatalogueEntry {
    pub name: String,
    pub kind: MetricType,
    pub since: Option<Release>,
    /// The condition under which it exists, worded to follow "is present only".
    pub only: Option<String>,
    pub deprecated: Option<Release>,
    pub hidden: Option<Release>,
    pub removed: Option<Release>,
    pub successor: Option<ReplacementKind>,
    pub replacement: String,
    pub note: Option<String>,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MetricType {
    Counter,
    Gauge,
    Histogram,
    Summary,
    /// The engine picks the type at run time, so any suffix passes.
    #[default]
    Unknown,
}

/// How a metric's replacement relates to it.
#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ReplacementKind {
    Rename,
    Expression,
    Approximate,
}

/// A release's major, minor, patch and post numbers. An engine's `Version` lacks the last, and SGLang has
/// removed a metric in a post release.
#[derive(Clone, Copy, PartialEq, PartialOrd, Deserialize)]
#[serde(try_from = "String")]
pub struct Release([u32; 4]);

impl MetricCatalogue {
    /// Reads the table and adds `own`: the gateway's names, each with whether it is a histogram.
    pub fn new(own: Vec<(String, bool)>) -> Self {
        let own = own.into_iter().map(|(name, histogram)| {
            let scalar_type = if name.ends_with("_total") { MetricType::Counter } else { MetricType::Gauge };
            CatalogueEntry {
                name,
                kind: if histogram { MetricType::Histogram } else { scalar_type },
                ..CatalogueEntry::default()
            }
        });
        let rows = csv::Reader::from_reader(&include_bytes!("catalogue.csv")[..]).into_deserialize();
        let metrics: Vec<CatalogueEntry> =
            rows.map(|row| row.expect("the table is valid")).chain(own).collect();
        let mut stems = HashMap::<_, Vec<_>>::new();
        for (index, metric) in metrics.iter().enumerate() {
            stems.entry(metric.stem().to_owned()).or_default().push(index);
        }
        Self { metrics, stems }
    }

    /// Returns the metric that has a series of this name, in any release.
    pub fn find_by_series(&self, name: &str) -> Option<&CatalogueEntry> {
        self.related(name)
            .find(|(metric, suffix)| metric.kind.suffixes().contains(suffix))
            .map(|found| found.0)
    }

    /// Returns whether `start` is no series itself, but the prefix of a name that the newest releases export.
    pub fn is_prefix_of_current(&self, start: &str) -> bool {
        let mut current = self.metrics.iter().filter(|metric| metric.removed.is_none());
        self.find_by_series(start).is_none() && current.any(|metric| metric.name.starts_with(start))
    }

    /// Returns what a series was called before its metric was renamed.
    pub fn former_name(&self, series: &str) -> Option<String> {
        self.entries().filter(|metric| metric.successor == Some(ReplacementKind::Rename)).find_map(|metric| {
            let suffix = series.strip_prefix(metric.kind.stem(&metric.replacement))?;
            metric.kind.suffixes().contains(&suffix).then(|| format!("{}{suffix}", metric.stem()))
        })
    }

    pub fn entries(&self) -> impl Iterator<Item = &CatalogueEntry> {
        self.metrics.iter()
    }

    /// Returns the metrics that differ from `name` by a suffix at most, each with the suffix that `name` has.
    pub fn related<'a>(&'a self, name: &str) -> impl Iterator<Item = (&'a CatalogueEntry, &'static str)> {
        stem_suffix_splits(name).flat_map(move |(stem, suffix)| {
            self.stems.get(stem).into_iter().flatten().map(move |&index| (&self.metrics[index], suffix))
        })
    }
}

/// Returns each way to read a name as a stem and a suffix.
pub fn stem_suffix_splits(name: &str) -> impl Iterator<Item = (&str, &'static str)> {
    [""].into_iter().chain(SUFFIXES).filter_map(move |suffix| Some((name.strip_suffix(suffix)?, suffix)))
}

impl CatalogueEntry {
    pub fn stem(&self) -> &str {
        self.kind.stem(&self.name)
    }

    /// Returns the new spelling of one of this metric's series, if only the name has changed.
    pub fn renamed(&self, series: &str) -> Option<String> {
        if self.successor != Some(ReplacementKind::Rename) {
            return None;
        }
        let suffix = series.strip_prefix(self.stem())?;
        let suffix = if suffix.is_empty() && self.kind == MetricType::Counter { "_total" } else { suffix };
        Some(format!("{}{suffix}", self.kind.stem(&self.replacement)))
    }
}

impl MetricType {
    /// Returns the suffixes of this type's series, the usual one first.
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
        if self == Self::Counter { name.strip_suffix("_total").unwrap_or(name) } else { name }
    }
}

impl TryFrom<String> for Release {
    type Error = crate::core::engine::ParseEngineError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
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
        let catalogue = MetricCatalogue::new(Vec::new());
        let mut checked = 0;
        for metric in &catalogue.metrics {
            assert_eq!(metric.successor.is_none(), metric.replacement.is_empty(), "{}", metric.name);
            for (range, _) in names::find(&metric.replacement) {
                let mut related = catalogue.related(&metric.replacement[range]);
                assert!(related.any(|(new, _)| new.removed.is_none()), "{}", metric.name);
                checked += 1;
            }
        }
        assert!(checked > 40);
    }
}
