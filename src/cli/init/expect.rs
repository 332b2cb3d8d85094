//! What a pool runs with, as the lines of its `expect` table.

use super::parse_pool;
use super::pools::BackendGroup;
use super::text::quoted;
use crate::core::engine::{Param, Setting};

/// Returns the table's lines, and the settings that have no line because their values are not known.
pub fn lines(group: &BackendGroup) -> (Vec<String>, Vec<Setting>) {
    let mut lines = Vec::new();
    let mut unknown = Vec::new();
    for setting in Setting::all() {
        let reported = group.running().settings.get(&setting);
        // TOML has no way to write "no seed" or "no limit".
        if reported.is_some_and(|reported| reported == "none")
            && matches!(setting, Setting::Default(Param::Seed | Param::MaxTokens))
        {
            continue;
        }
        let line = reported
            .and_then(|reported| toml_value(group, setting, reported))
            .map(|value| format!("{setting} = {value}"));
        match line.filter(|line| is_met(group, line)) {
            Some(line) => lines.push(line),
            None => unknown.push(setting),
        }
    }
    (lines, unknown)
}

fn toml_value(group: &BackendGroup, setting: Setting, reported: &str) -> Option<String> {
    match setting {
        // Only a front end that was recognised is one to expect.
        Setting::Engine => Some(quoted(reported.trim_end_matches("+unknown_frontend"))),
        // Any patch release meets it.
        Setting::Version => Some(quoted(&reported.split('.').take(2).collect::<Vec<_>>().join("."))),
        Setting::Model => group.models().find_map(|served| group.checkpoint(served)).map(quoted),
        Setting::SchedulingPolicy => Some(quoted(reported)),
        _ => {
            (reported.parse::<f64>().is_ok() || reported.parse::<bool>().is_ok()).then(|| reported.to_owned())
        }
    }
}

/// Returns whether `line` is valid and the group meets it. An engine may report a value that no configuration
/// accepts, such as a `top_p` of 7.
fn is_met(group: &BackendGroup, line: &str) -> bool {
    parse_pool(&format!("expect.{line}"))
        .is_ok_and(|pool| group.running().against_expect(&pool.expect).is_none())
}
