//! Structured output: one constraint, which each engine and route keeps in another place and form.
//! The gateway holds it in vLLM's form: `{"regex": "a+"}`.

use super::{ParamReading, Value};
use crate::core::wire::json::{Json, Kind, quote};

/// The fields other than `structured_outputs` that can hold a constraint.
pub const PLACES: &[&str] = &[
    "response_format",
    "text.format",
    "output_config.format",
    "json_schema",
    "regex",
    "ebnf",
    "grammar",
    "structural_tag",
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
];
const KINDS: [&str; 6] = ["json", "regex", "choice", "grammar", "json_object", "structural_tag"];

/// How a field holds a constraint.
enum ConstraintForm {
    /// The field is `{KIND: …}`, with options beside it.
    Keyed,
    /// The field is `{"type": "json_schema", …}`, with the schema at this path.
    Typed(&'static str),
    /// The field is just the constraint, which is of this kind.
    Bare(&'static str),
}

fn form(place: &str) -> ConstraintForm {
    match place {
        "response_format" => ConstraintForm::Typed("json_schema.schema"),
        "text.format" | "output_config.format" => ConstraintForm::Typed("schema"),
        "json_schema" | "guided_json" => ConstraintForm::Bare("json"),
        "regex" | "guided_regex" => ConstraintForm::Bare("regex"),
        "ebnf" | "grammar" | "guided_grammar" => ConstraintForm::Bare("grammar"),
        "guided_choice" => ConstraintForm::Bare("choice"),
        "structural_tag" => ConstraintForm::Bare("structural_tag"),
        _ => ConstraintForm::Keyed,
    }
}

/// Reads the constraint in the field `place`.
pub fn read(place: &str, json: Json) -> ParamReading {
    match form(place) {
        ConstraintForm::Bare(_) if json.raw() == "\"\"" => ParamReading::Doubtful,
        ConstraintForm::Bare(kind) => of_kind(kind, json),
        _ if json.kind() != Kind::Object => ParamReading::Wrong,
        ConstraintForm::Keyed => {
            match KINDS.iter().filter_map(|kind| Some((kind, json.at(kind)?))).collect::<Vec<_>>()[..] {
                [] => ParamReading::Doubtful,
                [_] => ParamReading::Plain(Value::compound(json.compact(), true)),
                _ => ParamReading::Wrong,
            }
        }
        ConstraintForm::Typed(schema) => {
            match (json.at("type").and_then(Json::str).as_deref(), json.at(schema)) {
                (Some("text"), _) => ParamReading::Plain(Value::Off),
                (Some("json_object"), _) if json.at("schema").is_none() => {
                    ParamReading::Plain(Value::compound(r#"{"json_object":true}"#.into(), true))
                }
                (Some("json_schema"), Some(schema)) => of_kind("json", schema),
                (Some("structural_tag"), _) => {
                    let tag = quote(&json.compact());
                    ParamReading::Plain(Value::compound([r#"{"structural_tag":"#, &tag, "}"].concat(), true))
                }
                _ => ParamReading::Doubtful,
            }
        }
    }
}

/// Returns the constraint `{KIND: value}`. It is written in place, because a schema may be as large as a body.
fn of_kind(kind: &str, value: Json) -> ParamReading {
    let mut text = String::with_capacity(kind.len() + value.raw().len() + r#"{"":}"#.len());
    text.extend(["{\"", kind, "\":"]);
    value.compact_into(&mut text);
    text.push('}');
    ParamReading::Plain(Value::compound(text, true))
}

/// Returns the kind of a constraint, such as `regex`.
pub fn kind(constraint: &Value) -> Option<&'static str> {
    let json = Json::parse(constraint.compound_text()?.as_bytes()).ok()?;
    KINDS.into_iter().find(|kind| json.at(kind).is_some())
}

/// Returns the JSON text for the field `place`, or `None` if that field cannot hold this kind of constraint.
pub fn write(place: &str, constraint: &Value, schema_as_text: bool) -> Option<String> {
    let kind = kind(constraint)?;
    let text = constraint.compound_text()?;
    let given = Json::parse(text.as_bytes()).ok()?.at(kind)?;
    // vLLM takes a schema or a tag as an object or as a string that holds one.
    let object = || match given.str() {
        Some(inner) => Json::parse(inner.as_bytes()).ok().map(Json::compact),
        None => Some(given.compact()),
    };
    let schema = || match kind {
        "json" => object(),
        "json_object" => Some(r#"{"type":"object"}"#.to_owned()),
        _ => None,
    };
    match (form(place), place) {
        (ConstraintForm::Keyed, _) => Some(text.to_owned()),
        (ConstraintForm::Bare("json"), _) => {
            schema().map(|schema| if schema_as_text { quote(&schema) } else { schema })
        }
        (ConstraintForm::Bare(holds), _) => (holds == kind).then(|| given.compact()),
        (ConstraintForm::Typed(_), "response_format") if kind == "structural_tag" => object(),
        (ConstraintForm::Typed(_), "response_format") => Some(format!(
            r#"{{"type":"json_schema","json_schema":{{"name":"output","schema":{}}}}}"#,
            schema()?
        )),
        (ConstraintForm::Typed(_), "text.format") => {
            Some(format!(r#"{{"type":"json_schema","name":"output","schema":{}}}"#, schema()?))
        }
        (ConstraintForm::Typed(_), _) => Some(format!(r#"{{"type":"json_schema","schema":{}}}"#, schema()?)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn value(place: &str, text: &str) -> ParamReading {
        read(place, Json::parse(text.as_bytes()).unwrap())
    }

    #[test]
    fn a_schema_written_anywhere_reads_back_the_same() {
        let ParamReading::Plain(schema) = value("structured_outputs", r#"{"json": {"type": "integer"}}"#)
        else {
            panic!()
        };
        for place in
            ["structured_outputs", "response_format", "text.format", "output_config.format", "json_schema"]
        {
            assert_eq!(
                value(place, &write(place, &schema, false).unwrap()),
                ParamReading::Plain(schema.clone()),
                "{place}"
            );
        }
        assert_eq!(write("json_schema", &schema, true).unwrap(), r#""{\"type\":\"integer\"}""#);
        assert_eq!(write("regex", &schema, false), None);
    }

    #[test]
    fn there_is_one_constraint_at_a_time() {
        assert_eq!(value("structured_outputs", r#"{"regex":"a","choice":["a"]}"#), ParamReading::Wrong);
        assert_eq!(value("response_format", r#"{"type":"text"}"#), ParamReading::Plain(Value::Off));
    }
}
