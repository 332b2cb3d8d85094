//! What a name is checked against, and how it stands there.

use super::catalogue::{Catalogue, ENGINES, Kind, Metric, OWN, Release, Successor, splits};
use super::names::{family, has_colon, is_catalogued, respelled};
use super::report::Verdict;
use super::scrape::Scrape;

/// The production-stack router's, under the engine's prefix.
const ROUTER: [&str; 4] =
    ["vllm:current_qps", "vllm:healthy_pods_total", "vllm:avg_latency", "vllm:num_incoming_requests_total"];

pub struct Source {
    pub label: String,
    /// What it cannot vouch for.
    pub caveat: Option<String>,
    knows: Knows,
}

enum Knows {
    Release(&'static str, Option<Release>),
    Scrape(Scrape),
}

#[derive(Clone)]
pub struct Standing {
    pub verdict: Verdict,
    /// Reads on from the name.
    pub message: String,
    pub replacement: Option<String>,
    /// The same data under its right name.
    pub respelling: Option<String>,
}

impl Source {
    pub fn newest() -> Vec<Self> {
        ENGINES
            .iter()
            .map(|engine| engine.0)
            .chain([OWN])
            .filter_map(|name| Self::release(name)?.ok())
            .collect()
    }

    /// `None` if `text` is not the like of `vllm`, `vllm@0.35.0` or `tokenweir`.
    pub fn release(text: &str) -> Option<Result<Self, String>> {
        if text == OWN {
            return Some(Ok(Self { label: OWN.into(), caveat: None, knows: Knows::Release(OWN, None) }));
        }
        let (name, version) = text.split_once('@').unwrap_or((text, "latest"));
        let &(name, oldest, newest) = ENGINES.iter().find(|engine| engine.0.eq_ignore_ascii_case(name))?;
        let parse = |text: &str| Release::try_from(text.to_owned());
        let source = || {
            let release = parse(if version == "latest" { newest } else { version })?;
            if release < parse(oldest)? {
                return Err(format!("the catalogue starts at {name}@{oldest}"));
            }
            let caveat = (release > parse(newest)?)
                .then(|| format!("changes after {name}@{newest}, where the catalogue ends; use a scrape"));
            Ok(Self {
                label: format!("{name}@{release}"),
                caveat,
                knows: Knows::Release(name, Some(release)),
            })
        };
        Some(source())
    }

    pub fn scrape(label: String, scrape: Scrape) -> Self {
        let caveat =
            scrape.families.is_empty().then(|| format!("{label} has no metrics of its own to judge by"));
        Self { label, caveat, knows: Knows::Scrape(scrape) }
    }

    /// `None` if the name is not for this source to judge.
    pub fn standing(&self, name: &str, catalogue: &Catalogue) -> Option<Standing> {
        let speaks = match &self.knows {
            Knows::Release(own, _) => family(name) == *own,
            // Elsewhere a colon marks a recording rule, which no scrape has.
            Knows::Scrape(scrape) => {
                scrape.series.contains(name)
                    || scrape.families.contains(family(name)) && (is_catalogued(name) || !name.contains(':'))
            }
        };
        if !speaks {
            return None;
        }
        let spelled = |name: &str| self.exact(name, catalogue).or_else(|| self.misspelled(name, catalogue));
        let other = respelled(name);
        let (own, theirs) = (spelled(name), spelled(&other));
        let scraped = matches!(self.knows, Knows::Scrape(_));
        let has_other = matches!(&self.knows, Knows::Scrape(scrape) if scrape.series.contains(&other));
        Some(match (own, theirs) {
            (Some(own), _) if own.verdict <= Verdict::Deprecated || !has_other => own,
            (_, Some(theirs)) if theirs.verdict.is_alive() => Standing {
                verdict: Verdict::Separator,
                message: format!(
                    "is `{other}` in {}; some routers and collectors rewrite the colon",
                    self.label
                ),
                replacement: Some(other.clone()),
                // Only a scrape shows which spelling reaches Prometheus.
                respelling: scraped.then_some(other),
            },
            (_, Some(theirs)) => Standing { respelling: None, ..theirs },
            // Other exporters use the engines' names as a prefix too.
            _ if family(name) != OWN && is_catalogued(name) && !has_colon(name) => return None,
            _ => self.unknown(name),
        })
    }

    fn exact(&self, name: &str, catalogue: &Catalogue) -> Option<Standing> {
        let metric = catalogue.exporting(name);
        match &self.knows {
            Knows::Release(_, release) => Some(self.in_release(name, metric?, *release)),
            Knows::Scrape(scrape) if scrape.series.contains(name) => {
                let metric = metric.or_else(|| catalogue.exporting(&respelled(name)));
                Some(match scrape.deprecation(name) {
                    Some(help) => {
                        succeeded(Verdict::Deprecated, format!("is deprecated (\"{help}\")"), name, metric)
                    }
                    None => plain(Verdict::Present, String::new()),
                })
            }
            Knows::Scrape(scrape) if scrape.declares(name) => Some(only("after first use")),
            Knows::Scrape(scrape) => {
                // Where the scrape has underscores, the colon is the fault, whatever else is.
                let colons = || scrape.series.iter().any(|had| family(had) == family(name) && has_colon(had));
                let metric = metric.filter(|metric| !has_colon(name) || metric.removed.is_some() || colons());
                let rewritten =
                    || catalogue.exporting(&respelled(name)).filter(|_| !has_colon(name) && !colons());
                let metric = metric.or_else(|| rewritten().filter(|metric| metric.removed.is_none()))?;
                Some(self.not_scraped(name, metric))
            }
        }
    }

    fn in_release(&self, name: &str, metric: &Metric, release: Option<Release>) -> Standing {
        let reached = |when: Option<Release>| when.filter(|when| Some(*when) <= release);
        let (verdict, message) = if let Some(when) = reached(metric.removed) {
            (Verdict::Removed, format!("was removed in {when}"))
        } else if let Some(when) = reached(metric.hidden) {
            (
                Verdict::Removed,
                format!("is hidden since {when}, unless --show-hidden-metrics-for-version is set"),
            )
        } else if let Some(when) = reached(metric.deprecated) {
            (Verdict::Deprecated, format!("is deprecated since {when}"))
        } else if let Some(since) = metric.since.filter(|since| Some(*since) > release) {
            return plain(Verdict::Absent, format!("is not in {}: it arrives in {since}", self.label));
        } else {
            return metric.only.as_deref().map_or(plain(Verdict::Present, String::new()), only);
        };
        succeeded(verdict, message, name, Some(metric))
    }

    fn not_scraped(&self, name: &str, metric: &Metric) -> Standing {
        // vLLM creates its series at the start. SGLang and the gateway wait for the labels' values.
        let lazy = family(name) == OWN || family(name) == "sglang" && metric.kind != Kind::Gauge;
        match (metric.removed, &metric.only, metric.since) {
            (Some(when), ..) => {
                succeeded(Verdict::Removed, format!("was removed in {when}"), name, Some(metric))
            }
            (_, Some(condition), _) => only(condition),
            (_, _, Some(since)) if !lazy => plain(
                Verdict::Absent,
                format!("is not in {}, though releases from {since} define it", self.label),
            ),
            _ => only("after first use"),
        }
    }

    /// A name that is right but for its suffix.
    fn misspelled(&self, name: &str, catalogue: &Catalogue) -> Option<Standing> {
        let mut tries =
            splits(name).flat_map(|(stem, had)| ["_total", "_bucket", ""].map(|new| (stem, had, new)));
        tries.find_map(|(stem, had, suffix)| {
            let right = format!("{stem}{suffix}");
            let standing = self.exact(&right, catalogue)?;
            if !standing.verdict.is_alive() {
                let respelling = catalogue.exporting(&right).and_then(|metric| metric.renamed(name));
                let replacement = respelling.clone().or(standing.replacement.clone());
                let message = match (&standing.replacement, &replacement) {
                    (Some(old), Some(new)) => standing.message.replace(old, new),
                    _ => standing.message.clone(),
                };
                return Some(Standing { message, replacement, respelling, ..standing });
            }
            let message = match suffix {
                "_bucket" => format!("is a histogram: ask for `{right}`, or its `_sum` or `_count`"),
                _ => format!("is exported as `{right}`"),
            };
            let respelling = had.is_empty().then(|| right.clone());
            Some(Standing { verdict: Verdict::Suffix, message, replacement: Some(right), respelling })
        })
    }

    /// No similar name is offered: the nearest spelling is often another quantity.
    fn unknown(&self, name: &str) -> Standing {
        let message = if ROUTER.contains(&name) {
            "is not the engine's but the production-stack router's; add a scrape of that with --against"
                .into()
        } else if name.matches(':').count() > 1 || family(name) == OWN && has_colon(name) {
            "looks like a recording rule, and none of these files records it".into()
        } else {
            match self.knows {
                Knows::Release(family, _) => format!("is in no known release of {family}"),
                Knows::Scrape(_) => format!("is not in {}, nor in the catalogue", self.label),
            }
        };
        plain(Verdict::Unknown, message)
    }
}

pub fn plain(verdict: Verdict, message: String) -> Standing {
    Standing { verdict, message, replacement: None, respelling: None }
}

fn only(condition: &str) -> Standing {
    plain(Verdict::Conditional, format!("is present only {condition}"))
}

fn succeeded(verdict: Verdict, what: String, name: &str, metric: Option<&Metric>) -> Standing {
    let Some(metric) = metric else { return plain(verdict, what) };
    let respelling = metric.renamed(name);
    let replacement = respelling.clone().unwrap_or_else(|| metric.replacement.clone());
    let advice = match metric.successor {
        None => "it has no replacement".into(),
        Some(Successor::Approximate) => format!("the nearest is `{replacement}`, which is not the same"),
        Some(_) => format!("use `{replacement}`"),
    };
    let note = metric.note.as_ref().map(|note| format!(" ({note})")).unwrap_or_default();
    let replacement = metric.successor.map(|_| replacement);
    Standing { verdict, message: format!("{what}; {advice}{note}"), replacement, respelling }
}
