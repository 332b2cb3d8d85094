//! Checks the tables in `docs/engines.md` against the dialects. `UPDATE_DOCS=1 cargo test` rewrites them.

use std::fmt::Write;

use super::settings::DefaultsLayer;
use super::*;

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/engines.md");
const MARK: &str = "<!-- What follows is generated from src/core/engine/dialects. -->\n";

fn cell(param: Param, field: &Field) -> String {
    let spelling =
        if field.names == [param.name()] { "yes".into() } else { format!("`{}`", field.names.join("`, `")) };
    let support = match field.support {
        Support::Honoured => spelling,
        Support::Unverified => "unverified".into(),
        Support::Ignored => "ignored".into(),
    };
    let layers = field
        .default
        .iter()
        .map(|layer| if *layer == DefaultsLayer::Model { "M".into() } else { "P".into() });
    let defaults: Vec<String> =
        layers.chain([field.builtin(param).map_or("?".into(), |value| value.to_string())]).collect();
    if param.is_core() { format!("{support} ({})", defaults.join(", ")) } else { support }
}

fn table(engine: &str) -> Result<String, std::fmt::Error> {
    let dialect = Dialect::of(engine.parse().unwrap());
    let routes: Vec<_> = Endpoint::generating()
        .filter_map(|endpoint| Some((endpoint.path, dialect.route(endpoint)?)))
        .collect();
    let paths: Vec<_> = routes.iter().map(|(path, _)| format!("`{path}`")).collect();
    let mut text =
        format!("\n### {}\n\n| parameter | range on chat | {} |\n", dialect.engine, paths.join(" | "));
    writeln!(text, "|{}", "---|".repeat(routes.len() + 2))?;
    let mut ignored = Vec::new();
    for &param in Param::ALL {
        if routes.iter().all(|(_, route)| route.fields[param].support == Support::Ignored) {
            ignored.push(format!("`{param}`"));
            continue;
        }
        let cells: Vec<_> = routes.iter().map(|(_, route)| cell(param, &route.fields[param])).collect();
        let range = routes[0].1.fields[param].range.to_string().replace("any number", "");
        let range = if param == Param::Seed && !range.is_empty() { "64 bits, signed" } else { &range };
        writeln!(text, "| `{param}` | {range} | {} |", cells.join(" | "))?;
    }
    if !ignored.is_empty() {
        writeln!(text, "\nIgnored on every route: {}.", ignored.join(", "))?;
    }
    Ok(text)
}

#[test]
fn the_docs_tables_of_parameters_are_the_dialects() {
    let tables = ["vllm", "vllm+rust", "sglang", "sglang+rust", "llama_cpp", "openai"]
        .map(|engine| table(engine).unwrap())
        .concat();
    let page = std::fs::read_to_string(PAGE).unwrap();
    let (prose, written) = page.split_once(MARK).unwrap();
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(PAGE, [prose, MARK, &tables].concat()).unwrap();
    }
    assert!(written == tables, "docs/engines.md was out of date; UPDATE_DOCS=1 cargo test rewrites it");
}
