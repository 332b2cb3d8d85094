//! Describes, for the generated schema, the fields whose Rust types say less than the format does.

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};

use super::UNKNOWN_MODE;
use super::view::ExperimentView;
use crate::core::config::Mode;

/// The keys of an `experiment` line: those that readers use, and one that none does.
#[derive(JsonSchema)]
#[expect(dead_code, reason = "only its schema is used")]
pub struct ExperimentKeys {
    algorithm: u32,
    #[serde(flatten)]
    view: ExperimentView,
}

/// Describes a keyed digest or a hash of the chain.
pub fn hash(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"$ref": "#/$defs/hash"})
}

pub fn mode_or_unknown(generator: &mut SchemaGenerator) -> Schema {
    let mut schema = Mode::json_schema(generator);
    match schema.get_mut("oneOf") {
        Some(cases) => cases.as_array_mut().unwrap().push(serde_json::json!({"const": UNKNOWN_MODE})),
        None => schema.get_mut("enum").unwrap().as_array_mut().unwrap().push(UNKNOWN_MODE.into()),
    }
    schema
}
