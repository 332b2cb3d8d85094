//! The releases and scrapes that names are checked against.

use super::catalogue::{
    CatalogueEntry, ENGINES, GATEWAY_FAMILY, MetricCatalogue, MetricType, Release, ReplacementKind,
    stem_suffix_splits,
};
use super::names::{family, has_colon, is_catalogued, swap_separator, with_prefix_of, without_ray_prefix};
use super::report::LintVerdict;
use super::scrape::ScrapedNames;
use crate::core::engine::ParseEngineError;

/// The metrics that the production-stack router exports under vLLM's prefix.
const ROUTER_METRICS: [&str; 4] =
    ["vllm:current_qps", "vllm:healthy_pods_total", "vllm:avg_latency", "vllm:num_incoming_requests_total"];

/// One `--against` value: a release of an engine, this gateway, or a scrape.
pub struct MetricSource {
    pub label: String,
    /// What the source cannot vouch for, to be listed under "not checked".
    pub caveat: Option<String>,
    kind: SourceKind,
}

enum SourceKind {
    /// A family, and its release. The gateway's own family has none.
    Release(&'static str, Option<Release>),
    Scrape(ScrapedNames),
}

/// A source's answer about one name.
#[derive(Clone)]
pub struct NameStatus {
    pub verdict: LintVerdict,
    /// The rest of a sentence that starts with the name.
    pub message: String,
    /// What to use instead, which may be an expression or only an approximation.
    pub replacement: Option<String>,
    /// The name under which the same data is exported. `--fix` may write this one.
    pub respelling: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum ReleaseError {
    #[error(transparent)]
    Invalid(ParseEngineError),
    #[error("the catalogue starts at {name}@{oldest}")]
    TooOld { name: &'static str, oldest: &'static str },
}

impl MetricSource {
    /// Returns the default sources: each engine's newest known release, and this gateway.
    pub fn newest() -> Vec<Self> {
        ENGINES
            .iter()
            .map(|engine| engine.0)
            .chain([GATEWAY_FAMILY])
            .filter_map(|name| Self::release(name)?.ok())
            .collect()
    }

    /// Parses `vllm`, `vllm@0.35.0`, `tokenweir` and the like. Returns `None` if `text` names no known
    /// family.
    pub fn release(text: &str) -> Option<Result<Self, ReleaseError>> {
        if text == GATEWAY_FAMILY {
            return Some(Ok(Self {
                label: GATEWAY_FAMILY.into(),
                caveat: None,
                kind: SourceKind::Release(GATEWAY_FAMILY, None),
            }));
        }
        let (name, version) = text.split_once('@').unwrap_or((text, "latest"));
        let &(name, oldest, newest) = ENGINES.iter().find(|engine| engine.0.eq_ignore_ascii_case(name))?;
        let parse = |text: &str| Release::try_from(text.to_owned()).map_err(ReleaseError::Invalid);
        let source = || {
            let release = parse(if version == "latest" { newest } else { version })?;
            if release < parse(oldest)? {
                return Err(ReleaseError::TooOld { name, oldest });
            }
            let caveat = (release > parse(newest)?)
                .then(|| format!("changes after {name}@{newest}, where the catalogue ends; use a scrape"));
            Ok(Self {
                label: format!("{name}@{release}"),
                caveat,
                kind: SourceKind::Release(name, Some(release)),
            })
        };
        Some(source())
    }

    pub fn scrape(label: String, scrape: ScrapedNames) -> Self {
        let caveat =
            scrape.families.is_empty().then(|| format!("{label} has no metrics of its own to judge by"));
        Self { label, caveat, kind: SourceKind::Scrape(scrape) }
    }

    /// Returns the name's status, or `None` if this source does not cover its family.
    pub fn status(&self, name: &str, catalogue: &MetricCatalogue) -> Option<NameStatus> {
        let Some(own_name) = without_ray_prefix(name) else { return self.plain_status(name, catalogue) };
        let status = self.ray_status(name, &own_name, catalogue)?;
        Some(NameStatus { respelling: status.respelling.map(|new| with_prefix_of(name, &new)), ..status })
    }

    /// Returns the status of `name`, under which Ray exports vLLM's metric `own_name`.
    fn ray_status(&self, name: &str, own_name: &str, catalogue: &MetricCatalogue) -> Option<NameStatus> {
        if let SourceKind::Scrape(_) = self.kind {
            let status = self.plain_status(name, catalogue)?;
            return Some(match catalogue.find_by_series(own_name) {
                Some(metric) if status.verdict == LintVerdict::Unknown => self.not_scraped(own_name, metric),
                _ => status,
            });
        }
        let status = self.plain_status(own_name, catalogue)?;
        // Any program on Ray may use the prefix, and some releases of Ray export a counter without `_total` too.
        let may_exist = match status.verdict {
            LintVerdict::Unknown => true,
            LintVerdict::Suffix => status.respelling.as_ref().is_some_and(|right| right.ends_with("_total")),
            _ => false,
        };
        (!may_exist).then_some(status)
    }

    fn plain_status(&self, name: &str, catalogue: &MetricCatalogue) -> Option<NameStatus> {
        let is_covered = match &self.kind {
            SourceKind::Release(own, _) => family(name) == *own,
            // Elsewhere a colon marks a recording rule, which no scrape has.
            SourceKind::Scrape(scrape) => {
                scrape.series.contains(name)
                    || scrape.families.contains(family(name)) && (is_catalogued(name) || !name.contains(':'))
            }
        };
        if !is_covered {
            return None;
        }
        let look_up =
            |name: &str| self.exact_status(name, catalogue).or_else(|| self.suffix_status(name, catalogue));
        let swapped_name = swap_separator(name);
        let own = look_up(name);
        let swapped = look_up(&swapped_name);
        let is_scrape = matches!(self.kind, SourceKind::Scrape(_));
        let has_swapped =
            matches!(&self.kind, SourceKind::Scrape(scrape) if scrape.series.contains(&swapped_name));
        Some(match (own, swapped) {
            (Some(own), _) if own.verdict <= LintVerdict::Deprecated || !has_swapped => own,
            (_, Some(swapped)) if swapped.verdict.returns_data() => NameStatus {
                verdict: LintVerdict::Separator,
                message: format!(
                    "is `{swapped_name}` in {}; some routers and collectors rewrite the colon",
                    self.label
                ),
                replacement: Some(swapped_name.clone()),
                // Only a scrape shows which spelling reaches Prometheus.
                respelling: is_scrape.then_some(swapped_name),
            },
            (_, Some(swapped)) => NameStatus { respelling: None, ..swapped },
            // Other exporters use the engines' names as a prefix too.
            _ if family(name) != GATEWAY_FAMILY && is_catalogued(name) && !has_colon(name) => return None,
            _ => self.unknown(name),
        })
    }

    /// Returns the status of the name exactly as it is spelled, if the source or the catalogue knows it.
    fn exact_status(&self, name: &str, catalogue: &MetricCatalogue) -> Option<NameStatus> {
        let metric = catalogue.find_by_series(name);
        match &self.kind {
            SourceKind::Release(_, release) => Some(self.in_release(name, metric?, *release)),
            SourceKind::Scrape(scrape) if scrape.series.contains(name) => {
                let metric = metric.or_else(|| catalogue.find_by_series(&swap_separator(name)));
                Some(match scrape.deprecation(name) {
                    Some(help) => with_replacement(
                        LintVerdict::Deprecated,
                        format!("is deprecated (\"{help}\")"),
                        name,
                        metric,
                    ),
                    None => NameStatus::new(LintVerdict::Present, String::new()),
                })
            }
            SourceKind::Scrape(scrape) if scrape.declares(name) => Some(conditional("after first use")),
            SourceKind::Scrape(scrape) => {
                // Where the scrape has underscores, the colon is the fault, whatever else is.
                let scrape_uses_colons = || {
                    scrape
                        .series
                        .iter()
                        .any(|existing| family(existing) == family(name) && has_colon(existing))
                };
                if let Some(metric) = metric
                    && (!has_colon(name) || metric.removed.is_some() || scrape_uses_colons())
                {
                    return Some(self.not_scraped(name, metric));
                }
                if has_colon(name) || scrape_uses_colons() {
                    return None;
                }
                // The scrape and the name both have an underscore where the catalogue has a colon.
                let metric = catalogue
                    .find_by_series(&swap_separator(name))
                    .filter(|metric| metric.removed.is_none())?;
                Some(self.not_scraped(name, metric))
            }
        }
    }

    fn in_release(&self, name: &str, metric: &CatalogueEntry, release: Option<Release>) -> NameStatus {
        let reached = |when: Option<Release>| when.filter(|when| Some(*when) <= release);
        let (verdict, message) = if let Some(when) = reached(metric.removed) {
            (LintVerdict::Removed, format!("was removed in {when}"))
        } else if let Some(when) = reached(metric.hidden) {
            (
                LintVerdict::Removed,
                format!("is hidden since {when}, unless --show-hidden-metrics-for-version is set"),
            )
        } else if let Some(when) = reached(metric.deprecated) {
            (LintVerdict::Deprecated, format!("is deprecated since {when}"))
        } else if let Some(since) = metric.since.filter(|since| Some(*since) > release) {
            return NameStatus::new(
                LintVerdict::Absent,
                format!("is not in {}: it arrives in {since}", self.label),
            );
        } else {
            return metric
                .only
                .as_deref()
                .map_or(NameStatus::new(LintVerdict::Present, String::new()), conditional);
        };
        with_replacement(verdict, message, name, Some(metric))
    }

    /// Returns the status of a name that the catalogue has and the scrape lacks.
    fn not_scraped(&self, name: &str, metric: &CatalogueEntry) -> NameStatus {
        // vLLM creates its series at the start. SGLang and the gateway wait for the labels' values.
        let is_created_on_use =
            family(name) == GATEWAY_FAMILY || family(name) == "sglang" && metric.kind != MetricType::Gauge;
        match (metric.removed, &metric.only, metric.since) {
            (Some(when), ..) => {
                with_replacement(LintVerdict::Removed, format!("was removed in {when}"), name, Some(metric))
            }
            (_, Some(condition), _) => conditional(condition),
            (_, _, Some(since)) if !is_created_on_use => NameStatus::new(
                LintVerdict::Absent,
                format!("is not in {}, though releases from {since} define it", self.label),
            ),
            _ => conditional("after first use"),
        }
    }

    /// Returns the status of a name that would be known with another suffix.
    fn suffix_status(&self, name: &str, catalogue: &MetricCatalogue) -> Option<NameStatus> {
        let mut candidates = stem_suffix_splits(name)
            .flat_map(|(stem, existing)| ["_total", "_bucket", ""].map(|new| (stem, existing, new)));
        candidates.find_map(|(stem, existing, suffix)| {
            let corrected = format!("{stem}{suffix}");
            let status = self.exact_status(&corrected, catalogue)?;
            if !status.verdict.returns_data() {
                let respelling = catalogue.find_by_series(&corrected).and_then(|metric| metric.renamed(name));
                let replacement = respelling.clone().or(status.replacement.clone());
                let message = match (&status.replacement, &replacement) {
                    (Some(old), Some(new)) => status.message.replace(old, new),
                    _ => status.message.clone(),
                };
                return Some(NameStatus { message, replacement, respelling, ..status });
            }
            let message = match suffix {
                "_bucket" => format!("is a histogram: ask for `{corrected}`, or its `_sum` or `_count`"),
                _ => format!("is exported as `{corrected}`"),
            };
            let respelling = existing.is_empty().then(|| corrected.clone());
            Some(NameStatus {
                verdict: LintVerdict::Suffix,
                message,
                replacement: Some(corrected),
                respelling,
            })
        })
    }

    /// Returns the status of a name that nothing knows. No similar name is offered, since the
    /// nearest spelling is often another quantity.
    fn unknown(&self, name: &str) -> NameStatus {
        let message = if ROUTER_METRICS.contains(&name) {
            "is not the engine's but the production-stack router's; add a scrape of that with --against"
                .into()
        } else if name.matches(':').count() > 1 || family(name) == GATEWAY_FAMILY && has_colon(name) {
            "looks like a recording rule, and none of these files records it".into()
        } else {
            match self.kind {
                SourceKind::Release(family, _) => format!("is in no known release of {family}"),
                SourceKind::Scrape(_) => format!("is not in {}, nor in the catalogue", self.label),
            }
        };
        NameStatus::new(LintVerdict::Unknown, message)
    }
}

impl NameStatus {
    pub fn new(verdict: LintVerdict, message: String) -> Self {
        Self { verdict, message, replacement: None, respelling: None }
    }
}

fn conditional(condition: &str) -> NameStatus {
    NameStatus::new(LintVerdict::Conditional, format!("is present only {condition}"))
}

/// Returns the status of a deprecated or removed name: `what` happened to it, and what replaces it.
fn with_replacement(
    verdict: LintVerdict,
    what: String,
    name: &str,
    metric: Option<&CatalogueEntry>,
) -> NameStatus {
    let Some(metric) = metric else { return NameStatus::new(verdict, what) };
    let respelling = metric.renamed(name);
    let replacement = respelling.clone().unwrap_or_else(|| metric.replacement.clone());
    let advice = match metric.successor {
        None => "it has no replacement".into(),
        Some(ReplacementKind::Approximate) => {
            format!("the nearest is `{replacement}`, which is not the same")
        }
        Some(_) => format!("use `{replacement}`"),
    };
    let note = metric.note.as_ref().map(|note| format!(" ({note})")).unwrap_or_default();
    let replacement = metric.successor.map(|_| replacement);
    NameStatus { verdict, message: format!("{what}; {advice}{note}"), replacement, respelling }
}
