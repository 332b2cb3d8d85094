//! `tokenweir fields`: the class of each field that an engine reads.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;

use super::{CommandResult, Exit, print, table};
use crate::core::engine::{ClosedField, Dialect, Endpoint, Engine, FieldClass};

#[derive(clap::Args)]
pub struct Args {
    /// The engine, such as vllm or sglang@1.0.1+rust
    engine: Engine,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> CommandResult {
    let dialect = Dialect::of(args.engine);
    let routes = Endpoint::ALL.iter().map(|endpoint| (endpoint.path, dialect.classified_fields(endpoint)));
    let routes = BTreeMap::from_iter(routes.filter(|(_, fields)| !fields.is_empty()));
    let closed = BTreeSet::from_iter(ClosedField::all().iter().map(|field| field.path));
    if args.json {
        print(json!({"engine": dialect.engine.to_string(), "routes": routes, "closed": closed}))?;
        return Ok(Exit::Fine);
    }
    let row = |path: &str, field: &String, classes: &BTreeSet<FieldClass>| {
        let mut words = Vec::from_iter(classes.iter().map(FieldClass::to_string));
        words.extend(closed.contains(field.as_str()).then(|| "closed".into()));
        vec![path.to_owned(), field.clone(), words.join(", ")]
    };
    let rows = routes.iter().flat_map(|(path, fields)| fields.iter().map(|(field, it)| row(path, field, it)));
    print(table(&["ROUTE", "FIELD", "CLASS"], rows).trim_end())?;
    Ok(Exit::Fine)
}
