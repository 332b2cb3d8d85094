//! Generates `config/audit.schema.json` from the writer's types. `UPDATE_DOCS=1 cargo test` rewrites the file.

use std::borrow::Cow;
use std::collections::HashSet;

use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde_json::{Map, Value, json};

use super::chain::InternalEntry;
use crate::core::engine::{self, Param};
use crate::core::record::view::LineType;
use crate::core::record::{FORMAT, LogEntry, Millis, RequestRecord, Time};
use crate::core::sampling::{ParamDecision, Params, Would};

const PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/config/audit.schema.json");

/// Lets a type that serializes itself by hand stand for one of the schema's `$defs`.
macro_rules! defined_as {
    ($($type:ty => $name:literal,)*) => {$(
        impl JsonSchema for $type {
            fn schema_name() -> Cow<'static, str> {
                $name.into()
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                json_schema!({"$ref": concat!("#/$defs/", $name)})
            }
        }
    )*};
}

defined_as! {
    Time => "time",
    Millis => "milliseconds",
    Params => "params",
    engine::Value => "value",
    Would => "value",
}

fn generate() -> Value {
    let mut definitions = json!({
        "time": {"type": "string", "pattern": r"^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z$"},
        "milliseconds": {"type": "number"},
        "hash": {"type": "string", "pattern": "^[0-9a-f]{32}$"},
        "value": {"description": "Any JSON. null is off. Users' text and long values are {count, digest}."},
        "params": {
            "type": "object",
            "additionalProperties": {"$ref": "#/$defs/decision"},
            "required": Param::core().collect::<Vec<_>>(),
        },
        "decision": schema_of::<ParamDecision>(),
    });
    let line_types = line_types();
    let mut cases = Vec::new();
    for (name, schema) in &line_types {
        definitions[name] = schema.clone();
        let definition = format!("#/$defs/{name}");
        cases.push(json!({"if": {"properties": {"type": {"const": name}}}, "then": {"$ref": definition}}));
    }
    json!({
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "A line of tokenweir's audit log",
        "description": "Keys, line types and values may be added within a version, so lists of values are given as examples.",
        "type": "object",
        "required": ["v", "instance", "seq", "type", "time", "chain"],
        "properties": {
            "v": {"const": FORMAT},
            "instance": {"type": "string"},
            "seq": {"type": "integer", "minimum": 0},
            "type": {"type": "string", "examples": line_types.keys().collect::<Vec<_>>()},
            "time": {"$ref": "#/$defs/time"},
            "chain": {"$ref": "#/$defs/hash"},
        },
        "allOf": cases,
        "$defs": definitions,
    })
}

/// Returns the schema of each type of line by its name, without the keys that all lines have.
fn line_types() -> Map<String, Value> {
    let mut types = Map::new();
    types.insert("request".into(), schema_of::<RequestRecord>());
    for tagged in [schema_of::<LogEntry>(), schema_of::<InternalEntry>()] {
        for variant in tagged["oneOf"].as_array().unwrap() {
            types.insert(variant["properties"]["type"]["const"].as_str().unwrap().into(), variant.clone());
        }
    }
    let is_common = |key: &str| key == "type" || key == "time";
    for schema in types.values_mut() {
        schema["properties"].as_object_mut().unwrap().retain(|key, _| !is_common(key));
        // A flattened type may repeat a key of its variant, and `required` must not.
        let mut seen = HashSet::new();
        let required = schema["required"].as_array_mut().unwrap();
        required.retain(|key| !is_common(key.as_str().unwrap()) && seen.insert(key.clone()));
    }
    types
}

fn schema_of<T: JsonSchema>() -> Value {
    let mut settings = SchemaSettings::draft2020_12().for_serialize();
    settings.inline_subschemas = true;
    settings.meta_schema = None;
    let settings = settings
        .with_transform(RecursiveTransform(forbid_null))
        .with_transform(RecursiveTransform(open_enum))
        .with_transform(RecursiveTransform(drop_annotations));
    settings.into_generator().into_root_schema_for::<T>().to_value()
}

/// The writer leaves out a key that has no value, so an `Option` is never `null`.
fn forbid_null(schema: &mut Schema) {
    if let Some(Value::Array(types)) = schema.get("type") {
        let own = types.iter().find(|name| *name != "null").unwrap().clone();
        schema.insert("type".into(), own);
    }
    if let Some(Value::Array(values)) = schema.get_mut("enum") {
        values.retain(|value| !value.is_null());
    }
    if let Some(Value::Array(cases)) = schema.remove("anyOf") {
        let [Value::Object(own), null] = &cases[..] else { panic!("{cases:?} is no Option") };
        assert_eq!(null["type"], "null");
        schema.ensure_object().extend(own.clone());
    }
}

/// A later release may add values to an enum, so its values become examples.
fn open_enum(schema: &mut Schema) {
    if let Some(values) = enum_values(schema.as_value()) {
        *schema = json_schema!({"type": "string", "examples": values});
    }
}

/// schemars lists the documented variants of an enum apart from the others. The values are sorted, so that a doc
/// comment does not change the schema.
fn enum_values(schema: &Value) -> Option<Vec<String>> {
    let mut values = Vec::new();
    for case in schema["oneOf"].as_array().map_or(std::slice::from_ref(schema), Vec::as_slice) {
        match (&case["enum"], &case["const"]) {
            (Value::Array(names), _) => {
                values.extend(names.iter().map(|name| name.as_str().unwrap().to_owned()))
            }
            (_, Value::String(name)) if schema.get("oneOf").is_some() => values.push(name.clone()),
            _ => return None,
        }
    }
    values.sort();
    Some(values)
}

/// These come from Rust's names, doc comments and integer widths, which are no part of the format.
fn drop_annotations(schema: &mut Schema) {
    for keyword in ["title", "description", "default", "format", "maximum"] {
        schema.remove(keyword);
    }
}

#[test]
fn the_committed_schema_is_that_of_the_types() {
    let generated = format!("{:#}\n", generate());
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(PATH, &generated).unwrap();
    }
    let committed = std::fs::read_to_string(PATH).unwrap();
    assert!(
        committed == generated,
        "config/audit.schema.json is out of date; UPDATE_DOCS=1 cargo test rewrites it"
    );
}

#[test]
fn readers_know_every_type_of_line_that_is_written() {
    let mut written: Vec<_> = line_types().keys().cloned().collect();
    written.sort();
    assert_eq!(schema_of::<LineType>()["examples"], json!(written));
}
