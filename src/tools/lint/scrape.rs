//! Collects the metric names in a /metrics page.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::catalogue::{MetricType, stem_suffix_splits};
use super::names::family;
use crate::core::wire::exposition::ScrapeLine;

/// Every program exports some names of these families, so one scrape cannot speak for them.
const SHARED_FAMILIES: [&str; 7] = ["process", "python", "http", "go", "promhttp", "scrape", "up"];

#[derive(Default)]
pub struct ScrapedNames {
    /// The names that have at least one sample.
    pub series: HashSet<String>,
    /// The type in each TYPE line, by the metric's stem. A labelled metric may be declared before it has a
    /// series.
    pub declared: HashMap<String, MetricType>,
    /// The families whose names this scrape can confirm or deny.
    pub families: BTreeSet<String>,
    /// The HELP lines that say "deprecated", by name.
    deprecations: HashMap<String, String>,
}

#[derive(Debug, thiserror::Error)]
pub enum ScrapeError {
    #[error("it has no samples")]
    Empty,
    #[error("it is not in Prometheus's text format")]
    WrongFormat,
}

impl ScrapedNames {
    /// Parses a page. One that is empty or mostly invalid is refused, or every name would seem to be missing.
    pub fn parse(text: &str) -> Result<Self, ScrapeError> {
        let mut scrape = Self::default();
        let mut samples = 0;
        let mut invalid_lines = 0;
        for line in text.split(['\n', '\r']) {
            match ScrapeLine::parse(line) {
                ScrapeLine::Help { name, text } if text.to_ascii_lowercase().contains("deprecated") => {
                    scrape.deprecations.insert(name.to_owned(), text.chars().take(200).collect());
                }
                ScrapeLine::Type { name, metric_type } => {
                    let kind = match metric_type {
                        "counter" if name.ends_with("_total") => MetricType::Counter,
                        "histogram" => MetricType::Histogram,
                        "gauge" => MetricType::Gauge,
                        _ => continue,
                    };
                    scrape.declared.insert(kind.stem(name).to_owned(), kind);
                }
                ScrapeLine::Sample(sample) => {
                    scrape.series.insert(sample.name.to_owned());
                    samples += 1;
                }
                ScrapeLine::Invalid => invalid_lines += 1,
                ScrapeLine::Help { .. } | ScrapeLine::Ignored => {}
            }
        }
        if invalid_lines > samples {
            return Err(ScrapeError::WrongFormat);
        }
        if samples == 0 {
            return Err(ScrapeError::Empty);
        }
        let families = scrape.series.iter().chain(scrape.declared.keys()).map(|name| family(name));
        scrape.families =
            families.filter(|family| !SHARED_FAMILIES.contains(family)).map(str::to_owned).collect();
        Ok(scrape)
    }

    /// Returns the HELP text of the series' metric, if it says "deprecated".
    pub fn deprecation(&self, series: &str) -> Option<&String> {
        stem_suffix_splits(series).find_map(|(stem, _)| self.deprecations.get(stem))
    }

    /// Returns whether a TYPE line announces this series.
    pub fn declares(&self, series: &str) -> bool {
        let has =
            |(stem, suffix)| self.declared.get(stem).is_some_and(|kind| kind.suffixes().contains(&suffix));
        stem_suffix_splits(series).any(has)
    }
}
