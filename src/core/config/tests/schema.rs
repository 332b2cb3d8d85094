//! Holds `config/tokenweir.schema.json` to the parser. The parser's own errors list the keys of each table, so a key
//! or a table that it gains fails here until the schema and the docs have it.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::{Value, json};

use super::parse;
use crate::core::config::{Config, ConfigError};

const SCHEMA: &str = include_str!("../../../../config/tokenweir.schema.json");
/// Valid, with an entry named `x` wherever the operator chooses the name.
const BASE: &str = "
audit.content.dir = 'content'
pools.x.backends = ['a:1']
share.url = 'a'
models.x = {}
keys.x.secrets = ['env:K']
experiments.x = { unit = ['key'], arms.x.force.top_k = 1, arms.y.force.top_k = 2 }";
const NO_SUCH: &str = "????";

/// Each place that the schema describes, as a dotted path, with what it says of it.
fn places() -> Vec<(String, Value)> {
    let mut places = vec![(String::new(), serde_json::from_str::<Value>(SCHEMA).unwrap())];
    let mut next = 0;
    while let Some((path, node)) = places.get(next).cloned() {
        let named = Some(&node["additionalProperties"]).filter(|entry| entry["properties"].is_object());
        let own = node["properties"].as_object().into_iter().flatten().map(|(key, node)| (&**key, node));
        for (key, node) in own.chain(named.map(|entry| ("x", entry))) {
            places.push((join(&path, key), resolved(node)));
        }
        next += 1;
    }
    places
}

fn resolved(node: &Value) -> Value {
    let Some(reference) = node["$ref"].as_str() else { return node.clone() };
    serde_json::from_str::<Value>(SCHEMA).unwrap().pointer(&reference[1..]).unwrap().clone()
}

fn join(path: &str, key: &str) -> String {
    format!("{path}.{key}").trim_start_matches('.').to_owned()
}

/// [`BASE`] with `value` at `path`.
fn with(path: &str, value: Value) -> Result<Config, ConfigError> {
    let mut file: Value = toml::from_str(BASE).unwrap();
    *path.split('.').fold(&mut file, |table, key| &mut table[key]) = value;
    parse(&toml::to_string(&file).unwrap())
}

/// `attempt` puts a name where one of `listed` belongs.
fn assert_names(path: &str, listed: Vec<&str>, attempt: impl Fn(&str) -> Result<Config, ConfigError>) {
    let message = attempt(NO_SUCH).unwrap_err().message;
    let known = message.split_once("there are: ").unwrap_or_else(|| panic!("{path}: {message}")).1;
    let missing: Vec<_> =
        known.split([',', ';']).map(str::trim).filter(|name| !listed.contains(name)).collect();
    assert!(missing.is_empty(), "add {missing:?} under `{path}` in config/tokenweir.schema.json");
    let is_unknown = |name: &&&str| {
        attempt(name).is_err_and(|error| {
            error.message.starts_with("unknown") && error.message.contains(&format!("`{name}`;"))
        })
    };
    assert_eq!(listed.iter().find(is_unknown), None, "the parser does not know this under `{path}`");
}

fn choices(node: &Value) -> Option<Vec<&str>> {
    Some(node["enum"].as_array()?.iter().filter_map(Value::as_str).collect())
}

#[test]
fn it_has_the_parsers_keys_and_choices_and_no_others() {
    for (path, node) in places() {
        let (names, items) = (resolved(&node["propertyNames"]), resolved(&node["items"]));
        let closed = node["properties"].as_object().filter(|_| node["additionalProperties"] == false);
        if let Some(keys) = choices(&names).or(closed.map(|keys| keys.keys().map(String::as_str).collect())) {
            assert_names(&path, keys, |key| with(&join(&path, key), json!(1)));
        } else if let Some(values) = choices(&node) {
            assert_names(&path, values, |value| with(&path, json!(value)));
        } else if let Some(values) = choices(&items) {
            assert_names(&path, values, |value| with(&path, json!([value])));
        } else {
            let is_named = node["additionalProperties"]["properties"].is_object();
            assert!(node["type"] != "object" || is_named, "list the keys of `{path}`, and allow no others");
        }
    }
}

#[test]
fn it_has_the_parsers_types() {
    let samples = [
        ("string", json!("x")),
        ("integer number", json!(4096)),
        ("number", json!(0.5)),
        ("boolean", json!(true)),
        ("array", json!([])),
        ("object", json!({})),
    ];
    for (path, node) in places().into_iter().skip(1) {
        for (types, sample) in &samples {
            let error = with(&path, sample.clone()).err().map(|error| error.message);
            match types.split(' ').any(|name| node["type"].to_string().contains(name)) {
                true => {
                    assert!(!error.is_some_and(|error| error.starts_with("wrong type")), "{path} = {sample}")
                }
                // serde also reads a table from a list, which no editor need offer.
                false if node["type"] == "object" && sample.is_array() => {}
                false => assert!(error.is_some(), "{path} = {sample}"),
            }
        }
    }
}

#[test]
fn it_has_the_parsers_defaults() {
    let positions = regex::Regex::new(r"span: \d+\.\.\d+|position: \d+").unwrap();
    let meaning = |config: Result<Config, ConfigError>| {
        let config = Config { digest: String::new(), written: toml::Table::new(), ..config.unwrap() };
        positions.replace_all(&format!("{config:?}"), "").into_owned()
    };
    let usual = meaning(with("models.x", json!({})));
    for (path, node) in places().into_iter().filter(|(_, node)| !node["default"].is_null()) {
        assert!(meaning(with(&path, node["default"].clone())) == usual, "{path}");
    }
}

#[test]
fn the_docs_name_each_of_its_keys_and_it_takes_their_examples() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let texts = |folder: &str, extension: &str| -> Vec<_> {
        let paths = std::fs::read_dir(root.join(folder)).unwrap().map(|entry| entry.unwrap().path());
        let paths = paths.filter(|path| path.extension().is_some_and(|its| its == extension));
        paths.map(|path| std::fs::read_to_string(path).unwrap()).collect()
    };
    let docs = texts("docs", "md").concat();
    let code = docs.split('`').skip(1).step_by(2);
    let words: BTreeSet<_> =
        code.flat_map(|code| code.split(|c: char| !c.is_alphanumeric() && c != '_')).collect();
    for (path, _) in places() {
        assert!(
            path.split('.').all(|key| key == "x" || words.contains(key)),
            "no page in docs/ has `{path}`"
        );
    }

    let (mut schemas, mut compiler) = (boon::Schemas::new(), boon::Compiler::new());
    compiler.add_resource("urn:config", serde_json::from_str(SCHEMA).unwrap()).unwrap();
    let schema = compiler.compile("urn:config", &mut schemas).unwrap();
    let takes = |text: &str| {
        schemas.validate(&toml::from_str(text).unwrap(), schema).map_err(|error| format!("{error:#}"))
    };
    let blocks = docs.split("```toml\n").skip(1).filter_map(|block| block.split("```").next());
    for example in texts("config", "toml").iter().map(String::as_str).chain(blocks) {
        assert_eq!(takes(example), Ok(()), "{example}");
    }
    for slip in
        ["models.m.force.topk = 1", "models.m.clamp.n = 4", "admin_token = 'pasted'", "limit.body = 1"]
    {
        assert!(takes(slip).is_err(), "{slip}");
    }
}
