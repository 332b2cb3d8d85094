//! Weighs each mention: how its name stands, and whether that matters where it is used.

use std::collections::{HashMap, HashSet};

use super::catalogue::{Catalogue, Kind, OWN};
use super::document::{Context, Document, Group, Mention};
use super::names::{self, family, has_colon, is_catalogued, respelled};
use super::repair;
use super::report::{Finding, Level, Report, Skipped, Verdict};
use super::source::{Source, Standing, plain};

const VLLM_RATIO: &str =
    "sum(rate(vllm:prefix_cache_hits_total[5m])) / sum(rate(vllm:prefix_cache_queries_total[5m]))";
const SGLANG_RATIO: &str =
    "sum(rate(sglang:cached_tokens_total[5m])) / sum(rate(sglang:prompt_tokens_total[5m]))";
/// Gauges that read like a hit rate over time: the name, what it is, and what to ask instead.
const MISLEADING: [(&str, &str, &str); 2] = [
    ("sglang:cache_hit_rate", "holds the last prefill batch only", SGLANG_RATIO),
    (
        "vllm:gpu_prefix_cache_hit_rate",
        "is a ready-made ratio, which cannot be summed or windowed",
        VLLM_RATIO,
    ),
];

pub struct Judge {
    pub catalogue: Catalogue,
    pub sources: Vec<Source>,
    /// Names, or prefixes that end in `*`.
    pub ignored: Vec<String>,
}

struct Hearing<'a> {
    judge: &'a Judge,
    /// The file that supplies each name.
    supplied: HashMap<&'a str, &'a str>,
    standings: HashMap<&'a str, Option<Standing>>,
    report: Report,
}

impl Judge {
    pub fn report(&self, documents: &[(&str, &Document)]) -> Report {
        let real = documents.iter().filter(|(_, document)| !document.is_example);
        let supplied =
            real.flat_map(|(file, document)| document.supplies.iter().map(|name| (&**name, *file)));
        let mentions =
            documents.iter().flat_map(|(_, document)| &document.groups).flat_map(|group| &group.mentions);
        let names: HashSet<_> = mentions.map(|mention| &*mention.name).collect();
        let standings = names.into_iter().map(|name| (name, self.standing(name))).collect();
        let mut hearing =
            Hearing { judge: self, supplied: supplied.collect(), standings, report: Report::default() };
        for (file, document) in documents {
            hearing.report.checked.queries += document.queries;
            document.groups.iter().for_each(|group| hearing.group(file, document, group));
            let flaw = document.flaw.clone().map(|why| Skipped { file: file.to_string(), why });
            hearing.report.unchecked.files.extend(flaw);
        }
        let mut report = hearing.report;
        report.checked.files = documents.len();
        report.against = self.sources.iter().map(|source| source.label.clone()).collect();
        report.unchecked.caveats = self.sources.iter().filter_map(|source| source.caveat.clone()).collect();
        report
    }

    /// One Prometheus scrapes them all, so a name lives if it does in any source.
    fn standing(&self, name: &str) -> Option<Standing> {
        let standings = self.sources.iter().filter_map(|source| source.standing(name, &self.catalogue));
        standings.min_by_key(|standing| standing.verdict)
    }

    fn ignores(&self, name: &str) -> bool {
        let covers = |ignored: &String| {
            ignored.strip_suffix('*').map_or(ignored == name, |start| name.starts_with(start))
        };
        self.ignored.iter().any(covers)
    }

    /// Whether two names are spellings of one quantity, or one has succeeded the other.
    fn are_akin(&self, one: &str, other: &str) -> bool {
        let lineage = |name: &str| {
            let spellings = [name.to_owned(), respelled(name)];
            let mut stems = spellings.to_vec();
            for (metric, _) in spellings.iter().flat_map(|name| self.catalogue.related(name)) {
                let successors = names::find(&metric.replacement)
                    .flat_map(|(range, _)| self.catalogue.related(&metric.replacement[range]));
                stems.extend(successors.map(|found| found.0).chain([metric]).map(|of| of.stem().to_owned()));
            }
            stems
        };
        let theirs = lineage(other);
        lineage(one).iter().any(|stem| theirs.contains(stem))
    }

    fn is_counter(&self, name: &str) -> bool {
        let metric = self.catalogue.exporting(name).or_else(|| self.catalogue.exporting(&respelled(name)));
        metric.is_some_and(|metric| matches!(metric.kind, Kind::Counter | Kind::Histogram | Kind::Summary))
    }
}

impl Hearing<'_> {
    fn group(&mut self, file: &str, document: &Document, group: &Group) {
        let standings: Vec<_> =
            group.mentions.iter().map(|mention| self.standing(file, document, mention)).collect();
        let mut unparsed = group.unparsed.as_ref();
        for (mention, standing) in group.mentions.iter().zip(&standings) {
            let name = &*mention.name;
            if !self.is_metric(group, mention) {
                continue;
            }
            if mention.ignored || self.judge.ignores(name) {
                self.report.unchecked.ignored += 1;
                continue;
            }
            let mut said = Vec::new();
            if let Some(why) = unparsed.take() {
                let message =
                    format!("is in a query that does not parse ({why}); only its names were checked");
                // Without a name that a source knows, it may well be SQL or LogQL.
                let level = if standings.iter().any(Option::is_some) { Level::Warning } else { Level::Note };
                said.push((level, plain(Verdict::Unparsed, message), None));
            }
            match standing {
                None if mention.open => _ = self.report.unchecked.patterns.insert(name.to_owned()),
                None => {
                    let names = self.report.unchecked.families.entry(family(name).to_owned());
                    names.or_default().insert(name.to_owned());
                }
                Some(standing) => {
                    self.report.checked.names += 1;
                    said.extend(self.weigh(group, mention, standing, &standings));
                }
            }
            said.extend(
                self.advice(group, mention, standing.as_ref()).map(|advice| (Level::Warning, advice, None)),
            );
            self.report.findings.extend(said.into_iter().map(|(level, standing, fix)| Finding {
                file: file.to_owned(),
                line: mention.line,
                column: mention.column,
                level,
                verdict: standing.verdict,
                context: group.context,
                name: name.to_owned(),
                message: format!("`{name}` {}", standing.message),
                replacement: standing.replacement,
                fix,
            }));
        }
    }

    fn standing(&self, file: &str, document: &Document, mention: &Mention) -> Option<Standing> {
        let name = &*mention.name;
        let own = (document.is_example && document.supplies.contains(&mention.name)).then_some(file);
        match (self.standings.get(name).cloned().flatten(), self.supplied.get(name).copied().or(own)) {
            _ if mention.open => None,
            (Some(standing), _) if standing.verdict == Verdict::Present => Some(standing),
            (_, Some(file)) => Some(plain(Verdict::Supplied, format!("is supplied by a rule in {file}"))),
            (standing, None) => standing,
        }
    }

    /// Outside a parsed query, `vllm:latest` is an image and `vllm_xargs` a field.
    fn is_metric(&self, group: &Group, mention: &Mention) -> bool {
        let name = &*mention.name;
        let known = |name: &str| self.judge.catalogue.related(name).next().is_some();
        let wordy = name.get(family(name).len() + 1..).is_some_and(|rest| rest.contains(['_', ':']));
        match group.context {
            Context::Query if group.unparsed.is_none() || !is_catalogued(name) => name.contains([':', '_']),
            Context::Query => name != family(name),
            Context::Prose if mention.open => false,
            _ if known(name) || known(&respelled(name)) => true,
            Context::Prose => wordy && (has_colon(name) || family(name) == OWN),
            Context::Setting => has_colon(name) && (wordy || mention.open),
        }
    }

    fn weigh(
        &self,
        group: &Group,
        mention: &Mention,
        standing: &Standing,
        all: &[Option<Standing>],
    ) -> Option<(Level, Standing, Option<repair::Edit>)> {
        // Another engine's name after `or` does not help those who run this one.
        let serves = |names: &Vec<usize>| {
            names.iter().any(|&other| family(&group.mentions[other].name) == family(&mention.name))
                && names.iter().all(|&other| all[other].as_ref().is_none_or(|other| other.verdict.is_alive()))
        };
        let is_histogram = standing.respelling.as_ref().is_some_and(|right| right.ends_with("_bucket"));
        let level = match (standing.verdict, group.context) {
            (Verdict::Present, _) | (Verdict::Conditional | Verdict::Supplied, Context::Prose) => {
                return None;
            }
            // Prose and Cloud Monitoring name a metric, not its series.
            (Verdict::Suffix, Context::Prose) if standing.respelling.is_some() => return None,
            (Verdict::Suffix, Context::Setting) if is_histogram => return None,
            (Verdict::Conditional | Verdict::Supplied, _) => Level::Note,
            _ if mention.role.alternatives.iter().any(serves) => {
                let mut others = mention.role.alternatives.iter().filter(|names| serves(names)).flatten();
                let akin =
                    others.any(|&other| self.judge.are_akin(&mention.name, &group.mentions[other].name));
                let (level, rest) = match akin {
                    true => (Level::Note, "the query has a fallback that works"),
                    false => {
                        (Level::Warning, "the query returns only its other part, which is another metric")
                    }
                };
                let message = format!("{}; {rest}", standing.message);
                return Some((level, Standing { message, ..standing.clone() }, None));
            }
            // An autoscaler sees its adapter's alias, which may be defined out of sight.
            (Verdict::Separator, Context::Setting) => return Some((Level::Warning, standing.clone(), None)),
            (Verdict::Deprecated, _) | (_, Context::Prose) => Level::Warning,
            _ => Level::Error,
        };
        // A rule that records the new name from the old one must not come to read itself.
        let usable = |name: &str| {
            let fits = |new: Standing| {
                new.verdict.is_alive() || group.context == Context::Setting && new.verdict == Verdict::Suffix
            };
            !self.supplied.contains_key(name) && self.judge.standing(name).is_some_and(fits)
        };
        Some((level, standing.clone(), repair::edit(group, mention, standing, usable)))
    }

    /// What returns data, but not the data that was meant.
    fn advice(&self, group: &Group, mention: &Mention, standing: Option<&Standing>) -> Option<Standing> {
        let name = &*mention.name;
        let divisor = mention.role.divisor.map(|divisor| &*group.mentions[divisor].name);
        if divisor.is_some_and(|divisor| self.judge.is_counter(name) && self.judge.is_counter(divisor)) {
            let message = "is divided by another raw counter, which averages over all the time since the start; take `rate` of both";
            return Some(plain(Verdict::RawRatio, message.into()));
        }
        if group.context == Context::Prose || standing.is_some_and(|standing| !standing.verdict.is_alive()) {
            return None;
        }
        let (_, what, instead) =
            MISLEADING.iter().find(|gauge| gauge.0 == name || gauge.0 == respelled(name))?;
        let advice = plain(Verdict::MisleadingGauge, format!("{what}; use `{instead}`"));
        Some(Standing { replacement: Some(instead.to_string()), ..advice })
    }
}
