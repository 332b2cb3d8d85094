//! The docs and the console know every key and value that the log can hold. The schema lists those, and a unit test
//! holds the schema to the writer's types.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::rig::schema;

const DOCS: &str = include_str!("../../docs/audit.md");

fn listed_findings() -> BTreeSet<&'static str> {
    let rows = include_str!("../../docs/findings.md").lines();
    rows.filter_map(|row| Some(row.strip_prefix("| `")?.split_once("` |")?.0)).collect()
}

/// Collects the keys and the listed values of `schema` and of all schemas inside it.
fn collect_names<'s>(schema: &'s Value, names: &mut BTreeSet<&'s str>) {
    for example in schema["examples"].as_array().into_iter().flatten() {
        names.insert(example.as_str().unwrap());
    }
    for (key, inner) in schema["properties"].as_object().into_iter().flatten() {
        names.insert(key);
        collect_names(inner, names);
    }
    let definitions = schema["$defs"].as_object().into_iter().flat_map(|definitions| definitions.values());
    for inner in definitions.chain(schema.get("items")).chain(schema.get("additionalProperties")) {
        collect_names(inner, names);
    }
}

#[test]
fn the_docs_name_every_key_and_value() {
    let schema = schema();
    let mut names = BTreeSet::new();
    collect_names(&schema, &mut names);
    for nested in ["unclean_stop", "no_unit", "limit_offset", "connect_refused", "torn_bytes", "served_as"] {
        assert!(names.contains(nested), "{nested} was not found in the schema");
    }
    let is_named = |name: &str| DOCS.contains(&format!("`{name}`")) || listed_findings().contains(name);
    let missing: Vec<_> = names.iter().filter(|name| !is_named(name)).collect();
    assert!(missing.is_empty(), "docs/audit.md lacks {missing:?}");
}

#[test]
fn the_docs_and_the_console_list_every_finding_code_and_no_other() {
    let schema = schema();
    let codes = schema["$defs"]["finding"]["properties"]["code"]["examples"].as_array().unwrap();
    let codes: BTreeSet<_> = codes.iter().map(|code| code.as_str().unwrap()).collect();
    let script = include_str!("../../src/proxy/admin/page/findings.js");
    let titled = script.lines().filter_map(|line| Some(line.strip_prefix("  ")?.split_once(": [\"")?.0));
    assert_eq!(titled.collect::<BTreeSet<_>>(), codes);
    assert_eq!(listed_findings(), codes);
}
