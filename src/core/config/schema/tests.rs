//! Holds the committed schema to the generated one, and what is annotated by hand to the parser and the docs.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::LazyLock;

use serde_json::{Value, json};

use crate::core::config::tests::parse;
use crate::core::config::{Config, ConfigError};

static SCHEMA: LazyLock<Value> = LazyLock::new(super::generate);

/// A valid file, with an entry named `x` wherever the operator chooses the name.
const BASE: &str = "
audit.content.dir = 'content'
pools.x = { backends = ['a:1'], prefill = 'y' }
pools.y.backends = ['b:1']
share.url = 'a'
models.x.switch.keys = ['thinking']
keys.x.secrets = ['env:K']
jwt = { issuer = 'i', audience = 'a', jwks = 'https://i.test/keys', claim = 'c' }
mirrors.y.served_as = 'other'
experiments.x = { unit = ['key'], arms.x.force.top_k = 1, arms.y.force.top_k = 2 }";

/// Returns each key that the schema describes, as a dotted path, with its own schema.
fn keys() -> Vec<(String, &'static Value)> {
    let mut keys = Vec::new();
    collect_keys("", &SCHEMA, &mut keys);
    keys
}

fn collect_keys(prefix: &str, table: &'static Value, keys: &mut Vec<(String, &'static Value)>) {
    let properties = table["properties"].as_object().into_iter().flatten();
    let mut children: Vec<_> = properties.map(|(key, node)| (key.as_str(), node)).collect();
    if table["additionalProperties"]["properties"].is_object() {
        // A mirror cannot have an experiment's name.
        children.push((if prefix == "mirrors." { "y" } else { "x" }, &table["additionalProperties"]));
    }
    for (key, mut node) in children {
        if let Some(reference) = node["allOf"][0]["$ref"].as_str() {
            node = SCHEMA.pointer(&reference[1..]).unwrap();
        }
        keys.push((format!("{prefix}{key}"), node));
        collect_keys(&format!("{prefix}{key}."), node, keys);
    }
}

/// Parses [`BASE`] with `value` at `path`.
fn parse_with(path: &str, value: Value) -> Result<Config, ConfigError> {
    let mut file: Value = toml::from_str(BASE).unwrap();
    *path.split('.').fold(&mut file, |table, key| &mut table[key]) = value;
    parse(&toml::to_string(&file).unwrap())
}

/// Returns the text of each file in one of the project's folders that has this extension.
fn read_all(folder: &str, extension: &str) -> Vec<String> {
    let entries = std::fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(folder)).unwrap();
    let paths = entries.map(|entry| entry.unwrap().path());
    let paths = paths.filter(|path| path.extension().is_some_and(|found| found == extension));
    paths.map(|path| std::fs::read_to_string(path).unwrap()).collect()
}

fn validator() -> impl Fn(&str) -> Result<(), String> {
    let mut schemas = boon::Schemas::new();
    let mut compiler = boon::Compiler::new();
    compiler.add_resource("urn:config", SCHEMA.clone()).unwrap();
    let schema = compiler.compile("urn:config", &mut schemas).unwrap();
    move |text| schemas.validate(&toml::from_str(text).unwrap(), schema).map_err(|error| format!("{error:#}"))
}

#[test]
fn the_committed_file_is_the_generated_one() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/config/tokenweir.schema.json");
    let generated = format!("{:#}\n", *SCHEMA);
    let committed = std::fs::read_to_string(path).unwrap();
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(path, &generated).unwrap();
    }
    assert!(
        committed == generated,
        "config/tokenweir.schema.json was out of date; UPDATE_DOCS=1 cargo test rewrites it"
    );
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
    for (path, node) in keys() {
        for (types, sample) in &samples {
            let error = parse_with(&path, sample.clone()).err().map(|error| error.message);
            // serde also reads a table from a list, which no editor need offer.
            let is_table_as_list = node["type"] == "object" && sample.is_array();
            if types.split(' ').any(|name| node["type"].to_string().contains(name)) {
                assert!(!error.is_some_and(|error| error.starts_with("wrong type")), "{path} = {sample}");
            } else if !is_table_as_list {
                assert!(error.is_some(), "{path} = {sample}");
            }
        }
    }
}

#[test]
fn it_has_the_parsers_defaults() {
    let positions = regex::Regex::new(r"span: \d+\.\.\d+|position: \d+").unwrap();
    let meaning = |config: Result<Config, ConfigError>| {
        let config = Config { digest: String::new(), source: toml::Table::new(), ..config.unwrap() };
        positions.replace_all(&format!("{config:?}"), "").into_owned()
    };
    let expected = meaning(parse(BASE));
    let with_default: Vec<_> = keys().into_iter().filter(|(_, node)| !node["default"].is_null()).collect();
    assert!(with_default.len() >= 40);
    for (path, node) in with_default {
        assert!(meaning(parse_with(&path, node["default"].clone())) == expected, "{path}");
    }
}

#[test]
fn the_docs_name_each_of_its_keys() {
    let docs = read_all("docs", "md").concat();
    let code = docs.split('`').skip(1).step_by(2);
    let words: BTreeSet<_> =
        code.flat_map(|code| code.split(|c: char| !c.is_alphanumeric() && c != '_')).collect();
    let keys = keys();
    assert!(keys.iter().any(|(path, _)| path == "experiments.x.arms.x.force.top_k"));
    for (path, _) in keys {
        assert!(
            path.split('.').all(|key| ["x", "y"].contains(&key) || words.contains(key)),
            "no page in docs/ has `{path}`"
        );
    }
}

#[test]
fn it_accepts_the_examples_in_the_docs_and_in_config() {
    let validate = validator();
    let docs = read_all("docs", "md").concat();
    let blocks = docs.split("```toml\n").skip(1).filter_map(|block| block.split("```").next());
    for example in read_all("config", "toml").iter().map(String::as_str).chain(blocks).chain([BASE]) {
        assert_eq!(validate(example), Ok(()), "{example}");
    }
}

#[test]
fn it_refuses_the_mistakes_that_the_parser_does() {
    let validate = validator();
    for mistake in [
        "limit.body = 1",
        "limits.connections = 0",
        "deadlines.read = 60",
        "admin_token = 'pasted'",
        "routing.policy = 'random'",
        "queue.order = 'lifo'",
        "share.name = 'a'",
        "pools.p = { backends = ['a:1'], confirm = 2 }",
        "models.m.force.topk = 1",
        "models.m.force.top_k = 0.5",
        "models.m.clamp.n = 4",
        "models.m.clamp.n = {}",
        "models.m.allow.n = []",
        "models.m.shadow.forbid = ['topk']",
        "models.m.preset = 'qwen-3'",
        "models.m.mode = 'fast'",
        "jwt.issuer = 'a'",
        "keys.k.secrets = ['sha256:abc']",
        "keys.k.secrets = ['pasted']",
        "experiments.e.arms = { a = {}, b = {} }",
        "experiments.e = { unit = ['key'], surfaces = ['embeddings'], arms = { a = {}, b = {} } }",
    ] {
        assert!(validate(mistake).is_err() && parse(mistake).is_err(), "{mistake}");
    }
}
