//! Which requests `list` and `export` take. Different flags must all hold; a repeated one means "or".

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::ControlFlow;
use std::{io, mem};

use jiff::tz::TimeZone;
use jiff::{Span, Timestamp, civil};
use serde::Deserialize;
use serde_json::value::RawValue;
use xxhash_rust::xxh3::Xxh3DefaultBuilder;

use crate::cli::{Exit, Ran, printable};
use crate::core::config::BaseUrl;
use crate::core::engine::Param;
use crate::core::record::clip;
use crate::proxy::audit::row::{self, Row, Text, present};
use crate::proxy::audit::{Piece, Place, Sequence, Shortfall, Skipped, warn};

/// Bytes of `params` texts that are remembered. At the bound, all are forgotten.
const MAX_REMEMBERED: usize = 4 << 20;
/// Of the outcomes, warnings and surfaces that are noted, to tell a typo from what never happened.
const MAX_WORDS: usize = 64;

#[derive(clap::Args)]
pub struct Filter {
    /// From this time on: 2026-12-25, 2026-12-25T09:30 (both UTC), a time with its offset, or an age like 2h
    #[arg(long, value_name = "TIME", value_parser = time)]
    since: Option<Timestamp>,
    /// Before this time
    #[arg(long, value_name = "TIME", value_parser = time)]
    until: Option<Timestamp>,
    /// The client's or the engine's name for the model
    #[arg(long, value_name = "NAME")]
    model: Vec<String>,
    /// In this arm, of one experiment or of any
    #[arg(long, value_name = "[EXPERIMENT=]ARM")]
    arm: Vec<String>,
    /// The name of the caller's key
    #[arg(long, value_name = "NAME")]
    key: Vec<String>,
    /// ok, refused, engine_error, truncated, client_closed, timeout, unavailable or shed
    #[arg(long)]
    outcome: Vec<String>,
    /// chat, completions, responses, messages, feedback and so on
    #[arg(long)]
    surface: Vec<String>,
    /// The backend that took it
    #[arg(long, value_name = "URL", value_parser = backend)]
    backend: Vec<String>,
    /// An effective value, like temperature=0.2, 'top_k>20' or seed=unknown; several must all hold
    #[arg(long, value_name = "NAME=VALUE", value_parser = condition)]
    param: Vec<Condition>,
    /// With a warning of this code, or `any`
    #[arg(long, value_name = "CODE")]
    warning: Vec<String>,
}

#[derive(Clone)]
struct Condition {
    name: String,
    sign: &'static str,
    value: String,
}

/// Applies a filter to the pieces of a log.
pub struct Sieve {
    filter: Filter,
    pub skipped: Skipped,
    sequence: Sequence,
    /// For each of [`Filter::words`], what the log has.
    words: [BTreeSet<String>; 3],
    short: String,
    known: HashMap<Box<str>, Option<Values>, Xxh3DefaultBuilder>,
    remembered: usize,
    /// The first failure to write.
    written: io::Result<()>,
}

/// The effective values that `list` shows, as JSON text.
pub type Values = [Option<Box<str>>; SHOWN.len()];
const SHOWN: [&str; 3] = ["temperature", "top_p", "top_k"];

#[derive(Deserialize)]
struct Decision<'a> {
    /// `null` is a value here.
    #[serde(borrow, default, deserialize_with = "present")]
    effective: Option<&'a RawValue>,
}

impl Sieve {
    pub fn new(filter: Filter) -> Self {
        let (skipped, sequence, words, short, known) = Default::default();
        Self { filter, skipped, sequence, words, short, known, remembered: 0, written: Ok(()) }
    }

    /// Calls `take` with a request that passes, and warns of a line that cannot be read.
    pub fn sift(
        &mut self,
        place: Place,
        piece: Piece,
        take: impl FnOnce(&str, &Row, &Values) -> io::Result<()>,
    ) -> ControlFlow<()> {
        let Some(line) = self.skipped.line(place, piece) else { return ControlFlow::Continue(()) };
        self.sequence.note(line);
        let mut short = mem::take(&mut self.short);
        let line = str::from_utf8(line).map_err(|_| "the line is not UTF-8".to_owned());
        if let Err(why) = line.and_then(|line| self.line(line, &mut short, take)) {
            self.skipped.warn(place, why);
        }
        self.short = short;
        if self.written.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    }

    /// How writing has gone since this was last asked.
    pub fn take_written(&mut self) -> io::Result<()> {
        std::mem::replace(&mut self.written, Ok(()))
    }

    /// A reader that has seen enough, such as `head`, is no error. Damage is a finding: requests may be lost in it.
    pub fn end(self, written: io::Result<()>) -> Ran {
        match written {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => return Err(error.into()),
            Err(_) => {}
            Ok(()) => self.remark(),
        }
        Ok(if self.skipped.damaged { Exit::Findings } else { Exit::Fine })
    }

    fn remark(&self) {
        let Shortfall { missing, repeated, .. } = self.sequence.shortfall();
        for (count, what) in [(missing, "missing from"), (repeated, "repeated in")] {
            if count > 0 {
                warn(format_args!("lines {what} this log: {count}; `tokenweir audit verify` names them"));
            }
        }
        for ((flag, wanted), there) in self.filter.words().into_iter().zip(&self.words) {
            for word in wanted.iter().filter(|word| !there.contains(*word) && *word != "any") {
                let there = there.iter().map(String::as_str).collect::<Vec<_>>().join(", ");
                let there = if there.is_empty() { "none" } else { &there };
                eprintln!("{}", printable(&format!("no request has the {flag} {word}; the log has {there}")));
            }
        }
    }

    fn note_words(&mut self, row: &Row) {
        let warnings = row.warnings.iter().map(|warning| (2, &warning.code));
        for (at, word) in [(0, &row.outcome), (1, &row.surface)].into_iter().chain(warnings) {
            let there = &mut self.words[at];
            if !self.filter.words()[at].1.is_empty() && there.len() < MAX_WORDS && !there.contains(&*word.0) {
                there.insert(clip(&word.0));
            }
        }
    }

    fn line(
        &mut self,
        line: &str,
        short: &mut String,
        take: impl FnOnce(&str, &Row, &Values) -> io::Result<()>,
    ) -> Result<(), String> {
        let params = row::without_params(line, short).filter(|params| self.learn(params).is_ok());
        let quick = params.and_then(|params| Some((Row::read(short).ok()??, params)));
        let (row, params) =
            match quick.filter(|(row, _)| row.params.map(RawValue::get) == Some(row::STAND_IN)) {
                Some(quick) => quick,
                None => {
                    let Some(row) = Row::read(line)? else { return Ok(()) };
                    let params = row.params.map_or("{}", RawValue::get);
                    self.learn(params).map_err(|_| "the request's params cannot be read")?;
                    (row, params)
                }
            };
        self.note_words(&row);
        if self.filter.takes(&row)?
            && let Some(Some(values)) = self.known.get(params)
        {
            self.written = take(line, &row, values);
        }
        Ok(())
    }

    fn learn(&mut self, text: &str) -> serde_json::Result<()> {
        if self.known.contains_key(text) {
            return Ok(());
        }
        let params: BTreeMap<Text, Decision> = serde_json::from_str(text)?;
        let effective =
            |name: &str| params.iter().find(|(key, _)| key.0 == name)?.1.effective.map(RawValue::get);
        let passes = self.filter.param.iter().all(|condition| condition.holds(effective(&condition.name)));
        self.remembered += text.len();
        if self.remembered > MAX_REMEMBERED {
            self.known.clear();
            self.remembered = text.len();
        }
        self.known.insert(text.into(), passes.then(|| SHOWN.map(|name| effective(name).map(Into::into))));
        Ok(())
    }
}

impl Filter {
    fn words(&self) -> [(&str, &[String]); 3] {
        [("outcome", &self.outcome), ("surface", &self.surface), ("warning", &self.warning)]
    }

    fn takes(&self, row: &Row) -> Result<bool, String> {
        if self.since.is_some() || self.until.is_some() {
            let time = row.time.0.parse::<Timestamp>().map_err(|_| "the request's time cannot be read")?;
            if self.since.is_some_and(|since| time < since) || self.until.is_some_and(|until| time >= until) {
                return Ok(false);
            }
        }
        let is = |text: &Option<Text>, wanted: &str| text.as_ref().is_some_and(|text| text.0 == wanted);
        let in_arm =
            |wanted: &str| row.arms().any(|both| both.1 == wanted || Some(both) == wanted.split_once('='));
        Ok(one_of(&self.model, |model| is(&row.model, model) || is(&row.served_model, model))
            && one_of(&self.arm, in_arm)
            && one_of(&self.key, |key| is(&row.key, key))
            && one_of(&self.outcome, |outcome| row.outcome.0 == outcome)
            && one_of(&self.surface, |surface| row.surface.0 == surface)
            && one_of(&self.backend, |url| row.backend.as_ref().is_some_and(|own| bare(&own.0) == bare(url)))
            && one_of(&self.warning, |code| {
                row.warnings.iter().any(|own| code == "any" || own.code.0 == code)
            }))
    }
}

impl Condition {
    fn holds(&self, effective: Option<&str>) -> bool {
        let Some(text) = effective else {
            return if self.value == "unknown" { self.sign == "=" } else { false };
        };
        // Seeds are too wide for a float.
        let whole = text.parse::<i128>().ok().zip(self.value.parse().ok()).map(|(a, b)| a.cmp(&b));
        let order = whole.or_else(|| text.parse::<f64>().ok()?.partial_cmp(&self.value.parse().ok()?));
        let equal = order.map_or(text.trim_matches('"') == self.value, |order| order.is_eq());
        match self.sign {
            "=" => equal,
            "!=" => !equal,
            "<" => order.is_some_and(|order| order.is_lt()),
            "<=" => order.is_some_and(|order| order.is_le()),
            ">" => order.is_some_and(|order| order.is_gt()),
            _ => order.is_some_and(|order| order.is_ge()),
        }
    }
}

fn one_of(wanted: &[String], holds: impl Fn(&str) -> bool) -> bool {
    wanted.is_empty() || wanted.iter().any(|wanted| holds(wanted))
}

/// As the configuration would read it, unless it is no address.
fn backend(text: &str) -> Result<String, std::convert::Infallible> {
    Ok(text.parse::<BaseUrl>().as_ref().map_or(text, BaseUrl::as_str).to_owned())
}

fn bare(url: &str) -> &str {
    url.trim_start_matches("http://").trim_end_matches('/')
}

fn condition(text: &str) -> Result<Condition, String> {
    let split =
        ["!=", "<=", ">=", "=", "<", ">"].into_iter().find_map(|sign| Some((sign, text.split_once(sign)?)));
    let (sign, (name, value)) =
        split.ok_or("write a name, one of = != < <= > >=, and a value: temperature=0.2")?;
    let (name, value) = (name.trim(), value.trim());
    let param = Param::spelt(name).ok_or(format!("{name} is not a sampling parameter"))?;
    let is_word = value.starts_with(|first: char| first.is_alphabetic()) && matches!(sign, "=" | "!=");
    if !is_word && !value.parse::<f64>().is_ok_and(f64::is_finite) {
        return Err(format!("`{value}` is not a number like 0.2"));
    }
    Ok(Condition { name: param.to_string(), sign, value: value.to_owned() })
}

fn time(text: &str) -> Result<Timestamp, String> {
    let in_utc =
        |_| text.parse::<civil::DateTime>()?.to_zoned_datetime(TimeZone::UTC).map(|time| time.timestamp());
    let ago = |_| {
        let then = Timestamp::now().to_zoned_datetime(TimeZone::UTC).checked_sub(text.parse::<Span>()?.abs());
        then.map(|time| time.timestamp())
    };
    let time = text.parse::<Timestamp>().or_else(in_utc).or_else(ago);
    time.map_err(|_| "write a time like 2026-12-25 or 2026-12-25T09:30:00Z, or an age like 2h".into())
}
