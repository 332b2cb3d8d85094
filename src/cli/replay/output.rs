//! Replays in words.

use std::collections::BTreeMap;
use std::fmt;

use crate::cli::printable;
use crate::tools::replay::{Replay, Verdict};

/// So many characters are shown before the place where two answers part, and so many after it.
const SHOWN_BEFORE: usize = 30;
const SHOWN_AFTER: usize = 90;

#[derive(Default)]
pub struct Tally(BTreeMap<Verdict, u64>);

impl Tally {
    pub fn add(&mut self, verdict: Verdict) {
        *self.0.entry(verdict).or_default() += 1;
    }

    pub fn are_all_same(&self) -> bool {
        self.0.keys().all(|verdict| *verdict == Verdict::Same)
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counts = Vec::from_iter(self.0.iter().map(|(verdict, count)| format!("{count} {verdict}")));
        write!(f, "replayed: {}", counts.join(", "))
    }
}

/// Returns one line. With `shows_answers`, further ones show where the answers part.
pub fn describe(replay: &Replay, shows_answers: bool) -> String {
    let mut text = format!("{} {}", replay.id, replay.verdict);
    if !replay.notes.is_empty() {
        text += &format!(": {}", replay.notes.join("; "));
    }
    let mut text = printable(&text);
    if shows_answers && matches!(replay.verdict, Verdict::Different | Verdict::Uncompared) {
        let answers = [("then", &replay.original), ("now ", &replay.replayed)];
        let [then, now] = answers.map(|(_, answer)| answer.as_deref().unwrap_or_default());
        let common = then.chars().zip(now.chars()).take_while(|(a, b)| a == b).count();
        let start = common.saturating_sub(SHOWN_BEFORE);
        for (when, answer) in answers.into_iter().filter_map(|(when, answer)| Some((when, answer.as_ref()?)))
        {
            let mut rest = answer.chars().skip(start);
            let shown: String = rest.by_ref().take(SHOWN_BEFORE + SHOWN_AFTER).collect();
            let [before, after] =
                [start > 0, rest.next().is_some()].map(|is_cut| if is_cut { "…" } else { "" });
            text += &format!("\n  {when}: {before}{}{after}", printable(&shown));
        }
    }
    text
}
