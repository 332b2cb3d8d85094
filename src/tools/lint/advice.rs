//! Fits a replacement to the name that it replaces and to the sources, so that following advice gives no new error.

use super::catalogue::stem_suffix_splits;
use super::document::MentionContext;
use super::linter::Linter;
use super::names;
use super::report::LintVerdict;
use super::source::NameStatus;

/// A name may need another suffix, another separator and an older or a newer spelling.
const MAX_CORRECTIONS: usize = 4;

/// Returns `status` with a replacement whose names the sources have, or with none.
pub fn fit(linter: &Linter, old: &str, context: MentionContext, status: NameStatus) -> NameStatus {
    let Some(advice) = &status.replacement else { return status };
    let mut fitted = String::new();
    let mut copied = 0;
    for (range, _) in names::find(advice) {
        let Some(name) = working_name(linter, old, context, &advice[range.clone()]) else {
            let message = format!("{}; the sources that were checked lack that", status.message);
            return NameStatus { message, replacement: None, ..status };
        };
        fitted += &advice[copied..range.start];
        fitted += &name;
        copied = range.end;
    }
    fitted += &advice[copied..];
    let message = status.message.replace(&format!("`{advice}`"), &format!("`{fitted}`"));
    NameStatus { message, replacement: Some(fitted), ..status }
}

/// Returns the spelling of `new` that returns data where `old` stood.
fn working_name(linter: &Linter, old: &str, context: MentionContext, new: &str) -> Option<String> {
    let mut name = names::with_prefix_of(old, new);
    for _ in 0..=MAX_CORRECTIONS {
        let Some(status) = linter.status(&name) else { return Some(name) };
        let next = match status.verdict {
            verdict if verdict.returns_data() => return Some(name),
            LintVerdict::Suffix => {
                let suffix = stem_suffix_splits(old).last().map_or("", |(_, suffix)| suffix);
                let like_old = format!("{name}{suffix}");
                if linter.status(&like_old).is_some_and(|status| status.verdict.returns_data()) {
                    return Some(like_old);
                }
                // Prose and Cloud Monitoring name a metric, not its series.
                if suffix.is_empty() && context != MentionContext::Query {
                    return Some(name);
                }
                status.replacement?
            }
            LintVerdict::Separator => status.replacement?,
            LintVerdict::Absent => linter.catalogue.former_name(&names::as_catalogued(&name))?,
            _ => status.respelling?,
        };
        name = names::with_prefix_of(old, &next);
    }
    None
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::tools::lint::catalogue::{CatalogueEntry, MetricType};
    use crate::tools::lint::{
        FileFormat, LintFinding, MetricCatalogue, MetricSource, ScannedDocument, Severity,
    };

    fn findings(linter: &Linter, queries: &BTreeSet<String>) -> Vec<LintFinding> {
        let rules: String = queries.iter().map(|query| format!("- expr: '{query}'\n")).collect();
        let document = ScannedDocument::read(&rules, FileFormat::Yaml);
        assert_eq!(document.queries, queries.len());
        linter.report(&[("a.yml", &document)]).findings
    }

    fn spellings(metric: &CatalogueEntry) -> impl Iterator<Item = String> {
        MetricType::Unknown.suffixes().iter().flat_map(|suffix| {
            let name = format!("{}{suffix}", metric.stem());
            let swapped = names::swap_separator(&name);
            let under_ray = name.starts_with("vllm").then(|| format!("ray_{swapped}"));
            [name, swapped].into_iter().chain(under_ray)
        })
    }

    #[test]
    fn all_advice_passes_for_every_name_and_suffix_in_every_release_that_changed_one() {
        let mut linter =
            Linter { catalogue: MetricCatalogue::new(Vec::new()), sources: Vec::new(), ignored: Vec::new() };
        let catalogue = MetricCatalogue::new(Vec::new());
        let is_replaced = |metric: &&CatalogueEntry| metric.successor.is_some();
        let mut releases = BTreeSet::from(["vllm".to_owned(), "sglang".to_owned()]);
        for metric in catalogue.entries().filter(is_replaced) {
            let changes =
                [metric.since, metric.deprecated, metric.hidden, metric.removed].into_iter().flatten();
            releases.extend(changes.map(|release| format!("{}@{release}", names::family(&metric.name))));
        }
        let mut followed = 0;
        for release in &releases {
            linter.sources = vec![MetricSource::release(release).unwrap().unwrap()];
            let metrics = catalogue.entries().filter(|metric| {
                release.starts_with(names::family(&metric.name))
                    && (is_replaced(metric) || !release.contains('@'))
            });
            let advice = findings(&linter, &metrics.flat_map(spellings).collect());
            let advice: BTreeSet<_> = advice.into_iter().filter_map(|finding| finding.replacement).collect();
            followed += advice.len();
            for finding in findings(&linter, &advice) {
                let passes = finding.level != Severity::Error
                    && matches!(
                        finding.verdict,
                        LintVerdict::Conditional | LintVerdict::Deprecated | LintVerdict::MisleadingGauge
                    );
                assert!(passes, "{release}: {}", finding.message);
            }
        }
        assert!(followed > 1000, "{followed}");
    }
}
