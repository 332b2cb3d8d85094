//! A mirror's report in words, and as a page.

use std::cmp::Reverse;

use maud::html;

use super::{Counts, GreedyPairs, MirrorPhase, MirrorReport, PairedResult};
use crate::core::record::PairSide;
use crate::core::words::{count, percent};
use crate::tools::page::document;
use crate::tools::report::ValidityVerdict;
use crate::tools::report::format::{amount, difference, list, minute, reasons};
use crate::tools::report::results::Significance;

pub const COLUMNS: [&str; 6] = ["metric", "pairs", "originals", "copies", "difference", "result"];
const METHOD: &str = "Each pair counts once. The 95% intervals are corrected for multiple comparisons, and \
                      stay valid however often you run this report.";
const MAX_PLACES_SHOWN: usize = 4;
/// The findings that are bad whatever the mirror is for.
const HARMS: [(&str, Significance); 3] = [
    ("error", Significance::Higher),
    ("json_parses", Significance::Lower),
    ("tool_calls_parse", Significance::Lower),
];

impl MirrorReport {
    pub fn title(&self) -> String {
        format!("mirror {}, {}", self.mirror, describe(&self.phase))
    }

    pub fn headline(&self) -> String {
        match (self.harms(), self.verdict) {
            (Some(harms), _) => format!("HARM SHOWN: the copies are worse than their originals in {harms}."),
            (None, ValidityVerdict::Valid) => format!(
                "VALID COMPARISON: the copies differed in {}. This does not say that they are safe to ship.",
                list(self.differ_in.0.keys().cloned())
            ),
            (None, _) => "UNPROVEN: the log does not show what the copies would do differently.".into(),
        }
    }

    /// Returns the lines that follow the headline.
    pub fn findings(&self) -> Vec<String> {
        let GreedyPairs { pairs, same_answer } = self.greedy;
        let greedy = if pairs == 0 {
            "No pair was greedy on both sides, so no answers can be expected to be equal.".to_owned()
        } else {
            let share = percent(same_answer as f64 / pairs as f64);
            format!(
                "Equal answers where both were greedy: {} of {} ({share}).",
                count(same_answer),
                count(pairs)
            )
        };
        let places = [("Originals", &self.originals_ran_on), ("Copies", &self.copies_ran_on)];
        let places = places.into_iter().filter(|(_, places)| !places.0.is_empty());
        let places = places.map(|(who, places)| format!("{who} ran on {}.", most_common(places)));
        let dropped =
            (!self.dropped.0.is_empty()).then(|| format!("Dropped copies: {}.", reasons(&self.dropped.0)));
        self.problems
            .iter()
            .map(|problem| problem.message.clone())
            .chain([greedy])
            .chain(places)
            .chain(dropped)
            .collect()
    }

    pub fn rows(&self) -> impl Iterator<Item = Vec<String>> {
        self.metrics.iter().map(
            |PairedResult { label, scale, pairs, original, copy, difference: by, .. }| {
                let (by, finding) = difference(by, *scale);
                let finding = finding.replace(" units", " pairs");
                vec![
                    label.to_string(),
                    count(*pairs),
                    amount(*original, *scale),
                    amount(*copy, *scale),
                    by,
                    finding,
                ]
            },
        )
    }

    pub fn footnotes(&self) -> Vec<String> {
        let phases =
            self.other_phases.iter().map(|other| format!("This report leaves out {}.", describe(other)));
        [METHOD.to_owned()]
            .into_iter()
            .chain(self.notes.iter().map(|note| note.message.clone()))
            .chain(phases)
            .collect()
    }

    /// maud escapes all text from the log.
    pub fn page(&self) -> String {
        let tone = match (self.harms(), self.verdict) {
            (Some(_), _) => "harm",
            (None, ValidityVerdict::Valid) => "valid",
            (None, _) => "unproven",
        };
        let body = html! {
            h1 { (self.mirror) }
            p.quiet { (self.title()) }
            section.verdict.(tone) {
                strong { (self.headline()) }
                @for line in self.findings() { p { (line) } }
            }
            h2 { "Copies against their originals" }
            div.scroll { table {
                tr { @for column in COLUMNS { th { (column) } } }
                @for row in self.rows() { tr { @for cell in row { td { (cell) } } } }
            } }
            h2 { "Notes" }
            ul { @for line in self.footnotes() { li { (line) } } }
        };
        document(&format!("{} · tokenweir report", self.mirror), &body)
    }

    fn harms(&self) -> Option<String> {
        let harmed =
            self.metrics.iter().filter(|result| HARMS.contains(&(result.name, result.difference.finding)));
        Some(list(harmed.map(|result| result.name.to_owned()))).filter(|names| !names.is_empty())
    }
}

/// Says where one request of a pair ran.
pub(super) fn place(side: &PairSide) -> String {
    let [pool, model, weights] =
        [&side.pool, &side.served_model, &side.weights].map(|it| it.as_deref().unwrap_or("unknown"));
    format!("pool {pool}, model {model}, weights {weights}")
}

fn most_common(places: &Counts) -> String {
    let all: u64 = places.0.values().sum();
    let mut sorted = Vec::from_iter(&places.0);
    sorted.sort_by_key(|(_, pairs)| Reverse(**pairs));
    let shown = sorted.into_iter().take(MAX_PLACES_SHOWN);
    Vec::from_iter(shown.map(|(place, pairs)| format!("{place} ({})", percent(*pairs as f64 / all as f64))))
        .join("; ")
}

fn describe(MirrorPhase { id, first, last, pairs }: &MirrorPhase) -> String {
    format!("phase {id}: {} pairs, {} to {} UTC", count(*pairs), minute(first), minute(last))
}
