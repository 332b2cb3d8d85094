//! The schema and the docs name every key and value that the code can write. The library exports no
//! types, so these are read from its source.

use std::collections::BTreeSet;
use std::fs;

use serde_json::Value;

const REQUEST: &str = "/$defs/request/properties";
const DECISION: &str = "/$defs/decision/properties";

fn read(path: &str) -> String {
    fs::read_to_string(format!("{}/{path}", env!("CARGO_MANIFEST_DIR"))).expect(path)
}

/// The variants or fields of `item`, such as `enum Code`, as serde spells them.
fn names(file: &str, item: &str) -> BTreeSet<String> {
    let source = read(&format!("src/{file}.rs"));
    let opens = |line: &str| [" {", "<"].iter().any(|next| line.starts_with(&format!("pub {item}{next}")));
    let body = source.lines().skip_while(|line| !opens(line)).skip(1).take_while(|line| *line != "}");
    let (mut names, mut renamed, mut skipped) = (BTreeSet::new(), None, false);
    for line in body.filter_map(|line| line.strip_prefix("    ")) {
        renamed =
            renamed.or(line.strip_prefix("#[serde(rename = \"").and_then(|rest| rest.split('"').next()));
        skipped |= line == "#[serde(skip)]";
        let name = line.trim_start_matches("pub ").split(|c: char| !c.is_alphanumeric() && c != '_').next();
        let Some(name) = name.filter(|name| !name.is_empty()) else { continue };
        let spell = |c: char| if c.is_uppercase() { format!("_{}", c.to_lowercase()) } else { c.into() };
        let name: String = renamed.take().unwrap_or(name).chars().map(spell).collect();
        if !std::mem::take(&mut skipped) {
            names.insert(name.trim_start_matches('_').to_owned());
        }
    }
    assert!(!names.is_empty(), "{item} is no longer in src/{file}.rs");
    names
}

fn assert_described(names: &BTreeSet<String>, pointer: &str) {
    let schema: Value = serde_json::from_str(&read("config/audit.schema.json")).unwrap();
    let listed: BTreeSet<_> = match schema.pointer(pointer) {
        Some(Value::Array(values)) => values.iter().map(|value| value.as_str().unwrap().to_owned()).collect(),
        Some(Value::Object(keys)) => keys.keys().cloned().collect(),
        _ => BTreeSet::new(),
    };
    let apart: Vec<_> = names.symmetric_difference(&listed).collect();
    assert!(apart.is_empty(), "the code and {pointer} in config/audit.schema.json differ in {apart:?}");
    let docs = read("docs/audit.md");
    let missing: Vec<_> = names.iter().filter(|name| !docs.contains(&format!("`{name}`"))).collect();
    assert!(missing.is_empty(), "docs/audit.md lacks {missing:?}");
}

#[test]
fn every_value_is_in_the_schema_and_the_docs() {
    for (file, name, parent, key) in [
        ("api/surface", "Surface", REQUEST, "surface"),
        ("api/failure", "Outcome", REQUEST, "outcome"),
        ("api/failure", "Cause", REQUEST, "error/properties/code"),
        ("experiment", "Reason", REQUEST, "experiments/additionalProperties/properties/reason"),
        ("routing/policy", "Reason", REQUEST, "route/properties/reason"),
        ("sampling/warning", "Code", REQUEST, "warnings/items/properties/code"),
        ("sampling/decision", "Sampling", REQUEST, "sampling"),
        ("sampling/decision", "Action", DECISION, "action"),
        ("sampling/decision", "Rewrite", DECISION, "rewrite"),
        ("config/rules", "Source", DECISION, "source"),
        ("api/settings", "Evidence", DECISION, "evidence"),
    ] {
        assert_described(&names(file, &format!("enum {name}")), &format!("{parent}/{key}/examples"));
    }
    let modes = &names("config/mode", "enum Mode") | &["unknown".to_owned()].into();
    assert_described(&modes, &format!("{REQUEST}/mode/examples"));
    let types = &names("record", "enum Entry") | &names("audit/chain", "enum Note");
    assert!(read("src/record.rs").contains(r#"#[serde(tag = "type", rename = "request")]"#));
    assert_described(&(&types | &["request".to_owned()].into()), "/properties/type/examples");
}

#[test]
fn every_key_is_in_the_schema_and_the_docs() {
    for (file, name, key) in [
        ("record", "Routing", "route"),
        ("record", "Usage", "usage"),
        ("api/failure", "Failure", "error"),
        ("experiment", "Exposure", "experiments/additionalProperties"),
        ("sampling/warning", "Warning", "warnings/items"),
    ] {
        assert_described(&names(file, &format!("struct {name}")), &format!("{REQUEST}/{key}/properties"));
    }
    assert_described(&names("sampling/decision", "struct Decision"), DECISION);
    assert_described(&(&names("record", "struct Record") - &["time".to_owned()].into()), REQUEST);
    let finding = &names("record", "struct Finding") | &["cleared".to_owned()].into();
    assert_described(&finding, "/$defs/finding/properties");
}
