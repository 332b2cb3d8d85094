//! What a pool runs with, as the lines of its `expect` table.

use super::bare_pool;
use super::pools::Group;
use super::text::quoted;
use crate::core::engine::{Param, Setting};

/// The lines, and the settings that have none because their values are not known.
pub fn lines(group: &Group) -> (Vec<String>, Vec<Setting>) {
    let (mut lines, mut unknown) = (Vec::new(), Vec::new());
    for setting in Setting::all() {
        let runs = group.running().settings.get(&setting);
        // TOML has no way to write "no seed" or "no limit".
        if runs.is_some_and(|runs| runs == "none")
            && matches!(setting, Setting::Default(Param::Seed | Param::MaxTokens))
        {
            continue;
        }
        let line =
            runs.and_then(|runs| value(group, setting, runs)).map(|value| format!("{setting} = {value}"));
        match line.filter(|line| is_met(group, line)) {
            Some(line) => lines.push(line),
            None => unknown.push(setting),
        }
    }
    (lines, unknown)
}

fn value(group: &Group, setting: Setting, runs: &str) -> Option<String> {
    match setting {
        // Only a front end that was recognised is one to expect.
        Setting::Engine => Some(quoted(runs.trim_end_matches("+unknown_frontend"))),
        // Any patch release meets it.
        Setting::Version => Some(quoted(&runs.split('.').take(2).collect::<Vec<_>>().join("."))),
        Setting::Model => group.models().find_map(|served| group.checkpoint(served)).map(quoted),
        Setting::SchedulingPolicy => Some(quoted(runs)),
        _ => (runs.parse::<f64>().is_ok() || runs.parse::<bool>().is_ok()).then(|| runs.to_owned()),
    }
}

/// An engine may report what no configuration can say, such as a `top_p` of 7.
fn is_met(group: &Group, line: &str) -> bool {
    bare_pool(&format!("expect.{line}"))
        .is_ok_and(|pool| group.running().against_expect(&pool.expect).is_none())
}
