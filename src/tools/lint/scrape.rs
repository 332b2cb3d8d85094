//! The names in a /metrics page.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::LazyLock;

use regex::Regex;

use super::catalogue::{Kind, splits};
use super::names::{family, pattern};

static SAMPLE: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r"^[A-Za-z_:][A-Za-z0-9_:]*(?:\s*\{.*\}\s*|\s+)[-+]?(?:[0-9.][0-9.eE+-]*|NaN|Inf)(?:\s|$)")
});
/// Every program exports some names of these families, so one scrape cannot speak for them.
const SHARED: [&str; 7] = ["process", "python", "http", "go", "promhttp", "scrape", "up"];

#[derive(Default)]
pub struct Scrape {
    pub series: HashSet<String>,
    /// By stem. A labelled metric may be declared before it has a series.
    pub declared: HashMap<String, Kind>,
    pub families: BTreeSet<String>,
    /// The HELP lines that say "deprecated", by name.
    deprecations: HashMap<String, String>,
}

impl Scrape {
    /// An error page must not read as "everything is missing".
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let (mut scrape, mut good, mut bad) = (Self::default(), 0, 0);
        for line in text.split(['\n', '\r']).map(str::trim).filter(|line| !line.is_empty()) {
            let comment = |word| line.strip_prefix(word).and_then(|rest: &str| rest.split_once(' '));
            if let Some((name, help)) = comment("# HELP ") {
                if help.to_ascii_lowercase().contains("deprecated") {
                    scrape.deprecations.insert(name.to_owned(), help.chars().take(200).collect());
                }
            } else if let Some((name, kind)) = comment("# TYPE ") {
                let kind = match kind {
                    "counter" if name.ends_with("_total") => Kind::Counter,
                    "histogram" => Kind::Histogram,
                    "gauge" => Kind::Gauge,
                    _ => continue,
                };
                scrape.declared.insert(kind.stem(name).to_owned(), kind);
            } else if SAMPLE.is_match(line) {
                scrape.series.extend(line.split(['{', ' ', '\t']).next().map(str::to_owned));
                good += 1;
            } else if !line.starts_with('#') {
                bad += 1;
            }
        }
        let families = scrape.series.iter().chain(scrape.declared.keys()).map(|name| family(name));
        scrape.families = families.filter(|family| !SHARED.contains(family)).map(str::to_owned).collect();
        match (good, bad) {
            (0, 0) => Err("it has no samples"),
            _ if bad > good => Err("it is not in Prometheus's text format"),
            _ => Ok(scrape),
        }
    }

    pub fn deprecation(&self, series: &str) -> Option<&String> {
        splits(series).find_map(|(stem, _)| self.deprecations.get(stem))
    }

    pub fn declares(&self, series: &str) -> bool {
        let has =
            |(stem, suffix)| self.declared.get(stem).is_some_and(|kind| kind.suffixes().contains(&suffix));
        splits(series).any(has)
    }
}
