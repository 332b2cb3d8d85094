//! A bill as a table, as JSON and as CSV.

use std::error::Error;
use std::iter::repeat_n;

use serde::{Serialize, Serializer};
use serde_json::{Map, Value};

use crate::cli::printable;
use crate::cli::spreadsheet::escape_cell;
use crate::tools::report::format::count;
use crate::tools::usage::{Coverage, Tally, Totals};

const COUNT_NAMES: [&str; 9] = [
    "requests",
    "input_tokens",
    "cached_tokens",
    "output_tokens",
    "estimated_requests",
    "estimated_input_tokens",
    "estimated_cached_tokens",
    "estimated_output_tokens",
    "requests_without_usage",
];
const HEADINGS: [&str; 7] =
    ["requests", "input", "cached", "output", "estimated input", "estimated output", "without usage"];

/// It writes each row as it is made, so that no second copy of them all is held.
struct JsonRows<'a>(&'a Tally);

pub fn text(tally: &Tally) -> String {
    let dimensions = tally.grouping.dimensions();
    let has_cost = !tally.prices.is_empty();
    let headings = dimensions.iter().map(|dimension| dimension.name()).chain(HEADINGS);
    let mut lines = vec![Vec::from_iter(headings.chain(has_cost.then_some("cost")).map(str::to_owned))];
    let figures = |totals: &Totals| {
        let [input, cached, output] = totals.tokens;
        let [estimated_input, _, estimated_output] = totals.estimated;
        let counts = [
            totals.requests,
            input,
            cached,
            output,
            estimated_input,
            estimated_output,
            totals.without_usage(),
        ];
        counts
            .map(count)
            .into_iter()
            .chain(has_cost.then(|| totals.cost().unwrap_or_else(|| "unknown".into())))
    };
    for (group, totals) in &tally.rows {
        let names = group.iter().map(|value| printable(value.as_deref().unwrap_or("-")));
        lines.push(names.chain(figures(totals)).collect());
    }
    let label = ["total".to_owned()].into_iter().chain(repeat_n(String::new(), dimensions.len() - 1));
    lines.push(label.chain(figures(&tally.total())).collect());
    if has_cost {
        align_points(lines.iter_mut().filter_map(|cells| cells.last_mut()).collect());
    }
    let width = |column: usize| lines.iter().map(|cells| cells[column].chars().count()).max().unwrap_or(0);
    let widths = Vec::from_iter((0..lines[0].len()).map(width));
    let line = |cells: &Vec<String>| {
        let padded = cells.iter().zip(&widths).enumerate().map(|(column, (cell, width))| {
            if column < dimensions.len() { format!("{cell:width$}") } else { format!("{cell:>width$}") }
        });
        Vec::from_iter(padded).join("  ")
    };
    Vec::from_iter(lines.iter().map(line)).join("\n")
}

pub fn json(tally: &Tally, coverage: &Coverage, is_complete: bool) -> serde_json::Result<String> {
    #[derive(Serialize)]
    struct Bill<'a> {
        rows: JsonRows<'a>,
        total: Map<String, Value>,
        complete: bool,
        log: &'a Coverage,
    }
    let total = json_row(tally, &[], &tally.total());
    serde_json::to_string(&Bill { rows: JsonRows(tally), total, complete: is_complete, log: coverage })
}

/// It has no row for the total, which a sum over a column would count again.
pub fn csv(tally: &Tally, has_bom: bool) -> Result<String, Box<dyn Error + Send + Sync>> {
    let dimensions = tally.grouping.dimensions();
    let has_cost = !tally.prices.is_empty();
    let mut csv = csv::Writer::from_writer(Vec::from(if has_bom { "\u{feff}" } else { "" }));
    let names = dimensions.iter().map(|dimension| dimension.name());
    csv.write_record(names.chain(COUNT_NAMES).chain(has_cost.then_some("cost")))?;
    for (group, totals) in &tally.rows {
        let values = group.iter().zip(dimensions).map(|(value, dimension)| {
            let value = value.as_deref().unwrap_or_default();
            if dimension.is_name() { escape_cell(value) } else { value.to_owned() }
        });
        let cost = has_cost.then(|| totals.cost().unwrap_or_default());
        csv.write_record(values.chain(counts(totals).map(|count| count.to_string())).chain(cost))?;
    }
    let mut text = String::from_utf8(csv.into_inner().map_err(|error| error.into_error())?)?;
    text.pop();
    Ok(text)
}

impl Serialize for JsonRows<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.rows.iter().map(|(group, totals)| json_row(self.0, group, totals)))
    }
}

fn json_row(tally: &Tally, group: &[Option<String>], totals: &Totals) -> Map<String, Value> {
    let names = tally.grouping.dimensions().iter().map(|dimension| dimension.name());
    let values = names.zip(group.iter().map(|value| Value::from(value.clone())));
    let counts = COUNT_NAMES.into_iter().zip(counts(totals).map(Value::from));
    // The cost is a string, since most readers would round a number.
    let cost = (!tally.prices.is_empty()).then(|| ("cost", Value::from(totals.cost())));
    values.chain(counts).chain(cost).map(|(name, value)| (name.to_owned(), value)).collect()
}

fn counts(totals: &Totals) -> [u64; COUNT_NAMES.len()] {
    let [input, cached, output] = totals.tokens;
    let [estimated_input, estimated_cached, estimated_output] = totals.estimated;
    [
        totals.requests,
        input,
        cached,
        output,
        totals.estimated_requests,
        estimated_input,
        estimated_cached,
        estimated_output,
        totals.without_usage(),
    ]
}

/// Gives all amounts as many decimals as the longest has.
fn align_points(cells: Vec<&mut String>) {
    let decimals = |cell: &str| cell.split_once('.').map(|(_, fraction)| fraction.len());
    let most = cells.iter().filter_map(|cell| decimals(cell)).max().unwrap_or(0);
    for cell in cells {
        let missing = decimals(cell).map_or(0, |own| most - own);
        cell.extend(repeat_n('0', missing));
    }
}
