//! What the catalogue says of a metric's presence, against scrapes of real engines with their default features.

use std::collections::BTreeSet;
use std::fs;

use super::folder::*;

const CATALOGUE: &str = include_str!("../../src/tools/lint/catalogue.csv");
/// SGLang 0.5.15 defines this gauge and never sets it. Release 1.0.1 has it from the start.
const UNSET: (&str, &str) = ("sglang@0.5.15", "sglang:max_running_requests_under_SLO");

#[test]
fn a_name_passes_without_a_word_only_if_the_engine_exports_it_and_no_exported_name_needs_a_flag() {
    let captures = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/captures/metrics")).unwrap();
    let captures: Vec<_> = captures.map(|entry| entry.unwrap().path()).collect();
    assert!(captures.len() >= 3);
    for path in captures {
        let release = path.file_stem().unwrap().to_str().unwrap().replace('-', "@");
        let family = format!("{}:", release.split('@').next().unwrap());
        let scrape = fs::read_to_string(&path).unwrap();
        let samples = scrape.lines().filter(|line| line.starts_with(&family));
        let exported: BTreeSet<_> = samples.map(|line| line.split(' ').next().unwrap().to_owned()).collect();
        let listed = CATALOGUE.lines().filter(|row| row.starts_with(&family)).map(|row| {
            let (name, rest) = row.split_once(',').unwrap();
            let has_sum = rest.starts_with("histogram") || rest.starts_with("summary");
            format!("{name}{}", if has_sum { "_sum" } else { "" })
        });
        let names: BTreeSet<_> = listed.chain(exported.clone()).collect();
        let folder = Folder::with_queries(&names.iter().map(String::as_str).collect::<Vec<_>>());
        let findings = folder.findings(&format!("--against {release}"), "name verdict message");
        for name in &names {
            let finding = findings.iter().find_map(|finding| finding.strip_prefix(name)?.strip_prefix(' '));
            let agrees = match finding {
                None => exported.contains(name) || (release.as_str(), name.as_str()) == UNSET,
                Some(finding) if finding.contains("present only after") => true,
                Some(finding) if finding.starts_with("misleading_gauge") => exported.contains(name),
                Some(finding) if finding.starts_with("deprecated") => true,
                Some(_) => !exported.contains(name),
            };
            assert!(agrees, "{release}, {name}: {finding:?}");
        }
    }
}
