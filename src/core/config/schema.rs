//! Generates `config/tokenweir.schema.json` from the raw types. `UPDATE_DOCS=1 cargo test` rewrites the file.
//!
//! The functions here describe the fields whose Rust types say less than the file's format does.

use std::borrow::Cow;

use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde_json::{Map, Value, json};
use strum::{VariantArray, VariantNames};

use super::Preset;
use super::located::Located;
use super::raw::RawConfig;
use crate::core::engine::{Endpoint, EngineFamily, Param, ParamKind};

fn generate() -> Value {
    let mut settings = SchemaSettings::draft07().with_transform(RecursiveTransform(adapt_to_toml));
    settings.inline_subschemas = true;
    let mut generator = settings.into_generator();
    generator.definitions_mut().extend(definitions());
    generator.into_root_schema_for::<RawConfig>().to_value()
}

/// Removes what TOML cannot write (null), and what tells an editor nothing (empty defaults, Rust's number formats).
fn adapt_to_toml(schema: &mut Schema) {
    for keyword in ["type", "enum"] {
        if let Some(Value::Array(choices)) = schema.get_mut(keyword) {
            choices.retain(|choice| !choice.is_null() && choice != "null");
        }
    }
    if let Some(Value::Array(types)) = schema.get("type")
        && let [only] = &types[..]
    {
        schema.insert("type".into(), only.clone());
    }
    if schema.get("default").is_some_and(|default| [Value::Null, json!([]), json!({})].contains(default)) {
        schema.remove("default");
    }
    schema.remove("format");
}

/// Returns the schemas that many tables refer to.
fn definitions() -> Map<String, Value> {
    let names: Vec<_> = Param::ALL.iter().map(|param| param.name()).chain(["vllm_xargs"]).collect();
    let mut types = Map::new();
    for param in Param::core() {
        let kind = match param.kind() {
            ParamKind::Integer => "integer",
            ParamKind::Number => "number",
            other => panic!("{param} is {other}; give it a type here"),
        };
        types.insert(param.name().into(), json!({"type": kind}));
    }
    types["seed"] = json!({"type": ["integer", "string"], "pattern": "^random$"});
    let parameter = reference("parameter");
    let bounds = reference("bounds");
    let definitions = json!({
        "parameter": {"description": "A sampling parameter, under vLLM's name.", "type": "string", "enum": names},
        "values": {"type": "object", "propertyNames": parameter, "properties": types},
        "bounds": {
            "type": "object",
            "additionalProperties": false,
            "properties": {"min": {"type": "number"}, "max": {"type": "number"}},
            "minProperties": 1,
        },
        "clamps": {"type": "object", "propertyNames": parameter, "additionalProperties": bounds},
        "allowances": {
            "type": "object",
            "propertyNames": parameter,
            "additionalProperties": {"anyOf": [bounds, {"type": "array", "minItems": 1}]},
        },
    });
    serde_json::from_value(definitions).unwrap()
}

fn reference(definition: &str) -> Schema {
    Schema::new_ref(format!("#/definitions/{definition}"))
}

pub fn values(_: &mut SchemaGenerator) -> Schema {
    reference("values")
}

pub fn clamps(_: &mut SchemaGenerator) -> Schema {
    reference("clamps")
}

pub fn allowances(_: &mut SchemaGenerator) -> Schema {
    reference("allowances")
}

pub fn parameters(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "array", "items": reference("parameter")})
}

pub fn secret(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "string", "pattern": "^(env|file):"})
}

pub fn secret_or_hash(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "string", "pattern": "^(env:|file:|sha256:[0-9a-fA-F]{64}$)"})
}

pub fn secrets(generator: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "array", "items": secret_or_hash(generator)})
}

pub fn pool_names(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": ["string", "array"], "items": {"type": "string"}})
}

pub fn string_or_strings(generator: &mut SchemaGenerator) -> Schema {
    pool_names(generator)
}

pub fn string_or_integer(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": ["string", "integer"]})
}

pub fn preset(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "string", "enum": Preset::all().keys().collect::<Vec<_>>()})
}

/// Offers the families only as examples, because a version and flags may follow.
pub fn engine(_: &mut SchemaGenerator) -> Schema {
    let families: Vec<_> = EngineFamily::VARIANTS.iter().map(ToString::to_string).collect();
    json_schema!({"type": "string", "examples": families})
}

pub fn surfaces(_: &mut SchemaGenerator) -> Schema {
    let mut surfaces = Vec::new();
    for endpoint in Endpoint::generating() {
        if !surfaces.contains(&endpoint.surface) {
            surfaces.push(endpoint.surface);
        }
    }
    json_schema!({"type": "array", "items": {"type": "string", "enum": surfaces}})
}

pub fn guards(_: &mut SchemaGenerator) -> Schema {
    let direction = json!({"type": "string", "enum": ["higher", "lower"]});
    let table = json!({
        "type": "object",
        "additionalProperties": false,
        "required": ["better"],
        "properties": {"better": direction, "margin": {"type": "number", "minimum": 0}, "warn_only": {"type": "boolean"}},
    });
    json_schema!({"type": "object", "additionalProperties": {"anyOf": [direction, table]}})
}

pub fn variant<T: VariantNames>(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "string", "enum": T::VARIANTS})
}

impl<T: JsonSchema> JsonSchema for Located<T> {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        T::schema_name()
    }

    fn schema_id() -> Cow<'static, str> {
        format!("Located<{}>", T::schema_id()).into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        T::json_schema(generator)
    }
}

mod tests;
