//! Formats the report for a terminal, or for GitHub Actions.

use std::collections::HashSet;

use crate::cli::printable;
use crate::tools::lint::{LintFinding, LintReport, Severity};

/// The most items of a list that are printed. `--json` has them all.
const MAX_LISTED: usize = 12;

pub fn text(report: &LintReport, github: bool) -> String {
    let fixed = report.fixed.iter().filter_map(|finding| {
        Some(format!(
            "{}: fixed: `{}` is now `{}`",
            position(finding),
            finding.name,
            finding.fix.as_ref()?.text
        ))
    });
    // A note is the same for every use of a name, so it is shown once.
    let mut noted = HashSet::new();
    let shown =
        report.findings.iter().filter(|found| found.level != Severity::Note || noted.insert(&found.message));
    let findings = shown.map(if github { annotation } else { finding_line });
    let unchecked = unchecked_lines(report).into_iter().map(|what| format!("not checked: {what}"));
    let lines = fixed.chain(findings).chain(unchecked).chain([summary(report)]);
    lines.map(|line| printable(&line)).collect::<Vec<_>>().join("\n")
}

fn finding_line(finding: &LintFinding) -> String {
    format!("{}: {}[{}]: {}", position(finding), finding.level, finding.verdict, finding.message)
}

fn position(finding: &LintFinding) -> String {
    format!("{}:{}:{}", finding.file, finding.line, finding.column)
}

fn annotation(finding: &LintFinding) -> String {
    let escape = |text: &str| text.replace('%', "%25").replace('\r', "%0D").replace('\n', "%0A");
    let LintFinding { line, column, verdict, level, .. } = finding;
    let file = escape(&finding.file).replace(':', "%3A").replace(',', "%2C");
    let level = if *level == Severity::Note { "notice".into() } else { level.to_string() };
    format!("::{level} file={file},line={line},col={column},title={verdict}::{}", escape(&finding.message))
}

fn unchecked_lines(report: &LintReport) -> Vec<String> {
    let unchecked = &report.unchecked;
    let mut lines = unchecked.caveats.clone();
    if !unchecked.families.is_empty() {
        let families = unchecked.families.iter().map(|(family, names)| format!("{family} ({})", names.len()));
        lines.push(format!(
            "names whose prefix no release or scrape of --against covers: {}",
            truncated_list(families)
        ));
    }
    if !unchecked.patterns.is_empty() {
        let patterns = truncated_list(unchecked.patterns.iter().cloned());
        lines.push(format!("names that a variable or a wildcard completes: {patterns}"));
    }
    lines.extend(unchecked.files.iter().map(|skipped| format!("{}: {}", skipped.file, skipped.why)));
    if unchecked.other_files > 0 {
        lines.push(format!("{} of other kinds", pluralize(unchecked.other_files, "file", "files")));
    }
    if unchecked.ignored > 0 {
        lines.push(format!("{} ignored on request", pluralize(unchecked.ignored, "name", "names")));
    }
    lines
}

fn summary(report: &LintReport) -> String {
    let fixable = report.findings.iter().filter(|finding| finding.fix.is_some()).count();
    format!(
        "{}, {}: checked {} and {} in {} against {}{}",
        pluralize(report.count(Severity::Error), "error", "errors"),
        pluralize(report.count(Severity::Warning), "warning", "warnings"),
        pluralize(report.checked.names, "name", "names"),
        pluralize(report.checked.queries, "query", "queries"),
        pluralize(report.checked.files, "file", "files"),
        report.against.join(", "),
        if fixable > 0 { format!("; --fix mends {fixable}") } else { String::new() },
    )
}

fn truncated_list(items: impl ExactSizeIterator<Item = String>) -> String {
    let more = (items.len() > MAX_LISTED).then(|| format!("and {} more", items.len() - MAX_LISTED));
    items.take(MAX_LISTED).chain(more).collect::<Vec<_>>().join(", ")
}

fn pluralize(count: usize, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}
