//! Turns mentions into findings: looks each name up in the sources, and rates the result by where it is used.

use std::collections::{HashMap, HashSet};

use super::catalogue::{GATEWAY_FAMILY, MetricCatalogue, MetricType};
use super::document::{Mention, MentionContext, MentionGroup, ScannedDocument};
use super::names::{self, family, has_colon, is_catalogued, swap_separator};
use super::report::{LintFinding, LintReport, LintVerdict, Severity, SkippedFile};
use super::source::{MetricSource, NameStatus};
use super::{advice, fix};

const VLLM_RATIO: &str =
    "sum(rate(vllm:prefix_cache_hits_total[5m])) / sum(rate(vllm:prefix_cache_queries_total[5m]))";
const SGLANG_RATIO: &str =
    "sum(rate(sglang:cached_tokens_total[5m])) / sum(rate(sglang:prompt_tokens_total[5m]))";
/// Gauges that read like a hit rate over time: the name, what it is, and what to ask instead.
const MISLEADING_GAUGES: [(&str, &str, &str); 2] = [
    ("sglang:cache_hit_rate", "holds the last prefill batch only", SGLANG_RATIO),
    (
        "vllm:gpu_prefix_cache_hit_rate",
        "is a ready-made ratio, which cannot be summed or windowed",
        VLLM_RATIO,
    ),
];

/// Checks scanned files against sources of metric names.
///
/// A name passes if any source exports it, or if a rule in one of the files defines it. A name whose family
/// no source covers is listed as unchecked, and is never a finding. Findings come in the order of the files
/// and of their text, which `--fix` relies on.
pub struct Linter {
    pub catalogue: MetricCatalogue,
    pub sources: Vec<MetricSource>,
    /// The names to skip. One that ends in `*` is a prefix.
    pub ignored: Vec<String>,
}

/// The state of one call of [`Linter::report`].
struct LintRun<'a> {
    linter: &'a Linter,
    /// The file that supplies each name.
    supplied: HashMap<&'a str, &'a str>,
    /// The sources' answer for each name that is mentioned, or `None` where no source covers it.
    statuses: HashMap<&'a str, Option<NameStatus>>,
    report: LintReport,
}

impl Linter {
    /// Checks the files, each given with the name that its findings will carry.
    pub fn report(&self, documents: &[(&str, &ScannedDocument)]) -> LintReport {
        let deployed = documents.iter().filter(|(_, document)| !document.is_example);
        let supplied =
            deployed.flat_map(|(file, document)| document.supplies.iter().map(|name| (&**name, *file)));
        let mentions =
            documents.iter().flat_map(|(_, document)| &document.groups).flat_map(|group| &group.mentions);
        let names: HashSet<_> = mentions.map(|mention| &*mention.name).collect();
        let statuses = names.into_iter().map(|name| (name, self.status(name))).collect();
        let mut run =
            LintRun { linter: self, supplied: supplied.collect(), statuses, report: LintReport::default() };
        for (file, document) in documents {
            run.report.checked.queries += document.queries;
            for group in &document.groups {
                run.check_group(file, document, group);
            }
            let read_problem =
                document.read_problem.clone().map(|why| SkippedFile { file: file.to_string(), why });
            run.report.unchecked.files.extend(read_problem);
        }
        let mut report = run.report;
        report.checked.files = documents.len();
        report.against = self.sources.iter().map(|source| source.label.clone()).collect();
        report.unchecked.caveats = self.sources.iter().filter_map(|source| source.caveat.clone()).collect();
        report
    }

    /// Returns the best status that any source gives the name, since one Prometheus scrapes them all.
    pub(super) fn status(&self, name: &str) -> Option<NameStatus> {
        let statuses = self.sources.iter().filter_map(|source| source.status(name, &self.catalogue));
        statuses.min_by_key(|status| status.verdict)
    }

    fn ignores(&self, name: &str) -> bool {
        let covers = |ignored: &String| {
            ignored.strip_suffix('*').map_or(ignored == name, |start| name.starts_with(start))
        };
        self.ignored.iter().any(covers)
    }

    /// Returns whether two names are spellings of one quantity, or one has succeeded the other.
    fn are_related(&self, one: &str, other: &str) -> bool {
        let lineage = |name: &str| {
            let spellings = [names::as_catalogued(name), swap_separator(name)];
            let mut stems = spellings.to_vec();
            for (metric, _) in spellings.iter().flat_map(|name| self.catalogue.related(name)) {
                let successors = names::find(&metric.replacement)
                    .flat_map(|(range, _)| self.catalogue.related(&metric.replacement[range]));
                stems.extend(
                    successors.map(|found| found.0).chain([metric]).map(|metric| metric.stem().to_owned()),
                );
            }
            stems
        };
        let other_lineage = lineage(other);
        lineage(one).iter().any(|stem| other_lineage.contains(stem))
    }

    fn is_counter(&self, name: &str) -> bool {
        let metric = self
            .catalogue
            .find_by_series(&names::as_catalogued(name))
            .or_else(|| self.catalogue.find_by_series(&swap_separator(name)));
        metric.is_some_and(|metric| {
            matches!(metric.kind, MetricType::Counter | MetricType::Histogram | MetricType::Summary)
        })
    }
}

impl LintRun<'_> {
    fn check_group(&mut self, file: &str, document: &ScannedDocument, group: &MentionGroup) {
        let statuses: Vec<_> =
            group.mentions.iter().map(|mention| self.mention_status(file, document, mention)).collect();
        let mut parse_error = group.parse_error.as_ref();
        for (mention, status) in group.mentions.iter().zip(&statuses) {
            let name = &*mention.name;
            if !self.is_metric(group, mention) {
                continue;
            }
            if mention.ignored || self.linter.ignores(name) {
                self.report.unchecked.ignored += 1;
                continue;
            }
            let mut problems = Vec::new();
            if let Some(why) = parse_error.take() {
                let message =
                    format!("is in a query that does not parse ({why}); only its names were checked");
                // Without a name that a source knows, it may well be SQL or LogQL.
                let level =
                    if statuses.iter().any(Option::is_some) { Severity::Warning } else { Severity::Note };
                problems.push((level, NameStatus::new(LintVerdict::Unparsed, message), None));
            }
            match status {
                None if mention.is_partial => _ = self.report.unchecked.patterns.insert(name.to_owned()),
                None => {
                    let names = self.report.unchecked.families.entry(family(name).to_owned());
                    names.or_default().insert(name.to_owned());
                }
                Some(status) => {
                    self.report.checked.names += 1;
                    problems.extend(self.assess(group, mention, status, &statuses));
                }
            }
            problems.extend(
                self.misuse_warning(group, mention, status.as_ref())
                    .map(|misuse_warning| (Severity::Warning, misuse_warning, None)),
            );
            let problems = problems.into_iter().map(|(level, status, fix)| {
                (level, advice::fit(self.linter, name, group.context, status), fix)
            });
            self.report.findings.extend(problems.map(|(level, status, fix)| LintFinding {
                file: file.to_owned(),
                line: mention.line,
                column: mention.column,
                level,
                verdict: status.verdict,
                context: group.context,
                name: name.to_owned(),
                message: format!("`{name}` {}", status.message),
                replacement: status.replacement,
                fix,
            }));
        }
    }

    /// Returns the status of a mention's name, counting the names that the files' own rules define.
    fn mention_status(
        &self,
        file: &str,
        document: &ScannedDocument,
        mention: &Mention,
    ) -> Option<NameStatus> {
        if mention.is_partial {
            return None;
        }
        let name = &*mention.name;
        let status = self.statuses.get(name).cloned().flatten();
        if status.as_ref().is_some_and(|status| status.verdict == LintVerdict::Present) {
            return status;
        }
        let supplier = match self.supplied.get(name) {
            Some(other_file) => *other_file,
            None if document.is_example && document.supplies.contains(&mention.name) => file,
            None => return status,
        };
        Some(NameStatus::new(LintVerdict::Supplied, format!("is supplied by a rule in {supplier}")))
    }

    /// Returns whether a mention is a metric's name at all. Outside a parsed query, `vllm:latest` is an image
    /// and `vllm_xargs` a field.
    fn is_metric(&self, group: &MentionGroup, mention: &Mention) -> bool {
        let name = &*mention.name;
        let known = |name: &str| self.linter.catalogue.related(name).next().is_some();
        let has_several_words =
            name.get(family(name).len() + 1..).is_some_and(|rest| rest.contains(['_', ':']));
        match group.context {
            MentionContext::Query if group.parse_error.is_none() || !is_catalogued(name) => {
                name.contains([':', '_'])
            }
            MentionContext::Query => name != family(name),
            MentionContext::Prose if mention.is_partial => false,
            _ if known(&names::as_catalogued(name)) || known(&swap_separator(name)) => true,
            MentionContext::Prose => has_several_words && (has_colon(name) || family(name) == GATEWAY_FAMILY),
            MentionContext::Setting => has_colon(name) && (has_several_words || mention.is_partial),
        }
    }

    /// Returns the severity, status and fix of a mention's finding, or `None` if there is nothing to report.
    /// `group_statuses` has the status of each mention in the group.
    fn assess(
        &self,
        group: &MentionGroup,
        mention: &Mention,
        status: &NameStatus,
        group_statuses: &[Option<NameStatus>],
    ) -> Option<(Severity, NameStatus, Option<fix::TextEdit>)> {
        // Another engine's name after `or` does not help those who run this one.
        let is_working_fallback = |names: &Vec<usize>| {
            names.iter().any(|&other| family(&group.mentions[other].name) == family(&mention.name))
                && names.iter().all(|&other| {
                    group_statuses[other].as_ref().is_none_or(|other| other.verdict.returns_data())
                })
        };
        let is_histogram = status.respelling.as_ref().is_some_and(|right| right.ends_with("_bucket"));
        let level = match (status.verdict, group.context) {
            (LintVerdict::Present, _)
            | (LintVerdict::Conditional | LintVerdict::Supplied, MentionContext::Prose) => {
                return None;
            }
            // Prose and Cloud Monitoring name a metric, not its series.
            (LintVerdict::Suffix, MentionContext::Prose) if status.respelling.is_some() => return None,
            (LintVerdict::Suffix, MentionContext::Setting) if is_histogram => return None,
            (LintVerdict::Conditional | LintVerdict::Supplied, _) => Severity::Note,
            _ if mention.role.alternatives.iter().any(is_working_fallback) => {
                let mut others =
                    mention.role.alternatives.iter().filter(|names| is_working_fallback(names)).flatten();
                let is_related =
                    others.any(|&other| self.linter.are_related(&mention.name, &group.mentions[other].name));
                let (level, rest) = if is_related {
                    (Severity::Note, "the query has a fallback that works")
                } else {
                    (Severity::Warning, "the query returns only its other part, which is another metric")
                };
                let message = format!("{}; {rest}", status.message);
                return Some((level, NameStatus { message, ..status.clone() }, None));
            }
            // An autoscaler sees its adapter's alias, which may be defined out of sight.
            (LintVerdict::Separator, MentionContext::Setting) => {
                return Some((Severity::Warning, status.clone(), None));
            }
            (LintVerdict::Deprecated, _) | (_, MentionContext::Prose) => Severity::Warning,
            _ => Severity::Error,
        };
        // A rule that records the new name from the old one must not come to read itself.
        let usable = |name: &str| {
            let fits = |new: NameStatus| {
                new.verdict.returns_data()
                    || group.context == MentionContext::Setting && new.verdict == LintVerdict::Suffix
            };
            !self.supplied.contains_key(name) && self.linter.status(name).is_some_and(fits)
        };
        Some((level, status.clone(), fix::safe_edit(group, mention, status, usable)))
    }

    /// Returns a warning for a name that yields data, but probably not the data that was meant.
    fn misuse_warning(
        &self,
        group: &MentionGroup,
        mention: &Mention,
        status: Option<&NameStatus>,
    ) -> Option<NameStatus> {
        let name = &*mention.name;
        let divisor = mention.role.divisor.map(|divisor| &*group.mentions[divisor].name);
        if divisor.is_some_and(|divisor| self.linter.is_counter(name) && self.linter.is_counter(divisor)) {
            let message = "is divided by another raw counter, which averages over all the time since the start; take `rate` of both";
            return Some(NameStatus::new(LintVerdict::RawRatio, message.into()));
        }
        if group.context == MentionContext::Prose
            || status.is_some_and(|status| !status.verdict.returns_data())
        {
            return None;
        }
        let spellings = [names::as_catalogued(name), swap_separator(name)];
        let (_, what, instead) =
            MISLEADING_GAUGES.iter().find(|gauge| spellings.iter().any(|name| name == gauge.0))?;
        let misuse_warning =
            NameStatus::new(LintVerdict::MisleadingGauge, format!("{what}; use `{instead}`"));
        Some(NameStatus { replacement: Some(instead.to_string()), ..misuse_warning })
    }
}
