//! Which requests `list`, `export` and `replay` take. Different flags must all hold; a repeated one means "or".

use jiff::tz::TimeZone;
use jiff::{Span, Timestamp, civil};

use crate::core::config::BaseUrl;
use crate::core::engine::Param;
use crate::core::record::view::{RequestView, Text};
use crate::proxy::audit::UnreadableLine;

#[derive(clap::Args)]
#[command(next_help_heading = "Filters")]
pub struct RequestFilter {
    /// From this time on: 2026-12-25, 2026-12-25T09:30 (both UTC), a time with its offset, or an age like 2h
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<Timestamp>,
    /// Before this time
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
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
    /// One user's requests, by the value of an experiment's unit or by a JWT's subject; this needs the audit key
    #[arg(long, value_name = "VALUE")]
    pub(super) unit: Vec<String>,
    /// What stands for those values in the log, under each of its keys.
    #[arg(skip)]
    pub(super) unit_digests: Vec<String>,
    /// The copies of requests that this mirror sent
    #[arg(long, value_name = "NAME")]
    mirror: Vec<String>,
    /// ok, refused, engine_error, truncated, client_closed, timeout, unavailable or shed
    #[arg(long)]
    pub outcome: Vec<String>,
    /// chat, completions, responses, messages, feedback and so on
    #[arg(long)]
    pub surface: Vec<String>,
    /// The backend that took it, or that prefilled it
    #[arg(long, value_name = "URL", value_parser = parse_backend)]
    backend: Vec<String>,
    /// An effective value, like temperature=0.2, 'top_k>20' or seed=unknown; several must all hold
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_condition)]
    param: Vec<ParamCondition>,
    /// With a warning of this code, or `any`
    #[arg(long, value_name = "CODE")]
    pub warning: Vec<String>,
}

#[derive(Clone)]
struct ParamCondition {
    name: String,
    operator: &'static str,
    value: String,
}

impl RequestFilter {
    /// Returns whether a request passes every flag but `--param`.
    pub fn accepts(&self, request: &RequestView) -> Result<bool, UnreadableLine> {
        if self.since.is_some() || self.until.is_some() {
            let time = request.time.parse::<Timestamp>().map_err(UnreadableLine::Time)?;
            if self.since.is_some_and(|since| time < since) || self.until.is_some_and(|until| time >= until) {
                return Ok(false);
            }
        }
        let is = |text: &Option<Text>, wanted: &str| text.as_deref() == Some(wanted);
        let is_of_a_unit = || {
            let mut units = request.experiments.iter().filter_map(|(_, exposure)| exposure.unit.as_deref());
            units.any(|unit| self.unit_digests.iter().any(|digest| digest == unit))
                || self.unit.iter().any(|unit| is(&request.subject, unit))
        };
        // These flags are compared as text, so that they find a value that a later release wrote.
        let has_warning =
            |code: &str| request.warnings.iter().any(|own| code == "any" || own.code.as_str() == code);
        Ok(one_of(&self.model, |model| request.is_for_model(model))
            && one_of(&self.arm, |arm| request.is_in_arm(arm))
            && one_of(&self.key, |key| is(&request.key, key))
            && (self.unit.is_empty() || is_of_a_unit())
            && one_of(&self.mirror, |name| request.mirror.as_ref().is_some_and(|mirror| mirror.name == name))
            && one_of(&self.outcome, |outcome| request.outcome.as_str() == outcome)
            && one_of(&self.surface, |surface| request.surface.as_str() == surface)
            && one_of(&self.backend, |backend| request.ran_on(backend))
            && one_of(&self.warning, has_warning))
    }

    /// Returns whether every `--param` holds. `effective` gives a parameter's value as JSON text, if it is known.
    pub fn accepts_params<'v>(&self, effective: impl Fn(&str) -> Option<&'v str>) -> bool {
        self.param.iter().all(|condition| condition.holds(effective(&condition.name)))
    }
}

impl ParamCondition {
    fn holds(&self, effective: Option<&str>) -> bool {
        let Some(text) = effective else {
            return self.value == "unknown" && self.operator == "=";
        };
        // Seeds are too wide for a float.
        let whole = text.parse::<i128>().ok().zip(self.value.parse().ok()).map(|(a, b)| a.cmp(&b));
        let order = whole.or_else(|| text.parse::<f64>().ok()?.partial_cmp(&self.value.parse().ok()?));
        let equal = order.map_or(text.trim_matches('"') == self.value, |order| order.is_eq());
        match self.operator {
            "=" => equal,
            "!=" => !equal,
            "<" => order.is_some_and(|order| order.is_lt()),
            "<=" => order.is_some_and(|order| order.is_le()),
            ">" => order.is_some_and(|order| order.is_gt()),
            _ => order.is_some_and(|order| order.is_ge()),
        }
    }
}

/// Returns whether the value is one that the flag names. A flag that was not given accepts everything.
fn one_of(wanted: &[String], holds: impl Fn(&str) -> bool) -> bool {
    wanted.is_empty() || wanted.iter().any(|wanted| holds(wanted))
}

/// Normalizes an address as the configuration would. Other text, such as the name of a pod, stays as it is.
fn parse_backend(text: &str) -> Result<String, std::convert::Infallible> {
    Ok(text.parse::<BaseUrl>().as_ref().map_or(text, BaseUrl::as_str).to_owned())
}

fn parse_condition(text: &str) -> Result<ParamCondition, String> {
    let split = ["!=", "<=", ">=", "=", "<", ">"]
        .into_iter()
        .find_map(|operator| Some((operator, text.split_once(operator)?)));
    let (operator, (name, value)) =
        split.ok_or("write a name, one of = != < <= > >=, and a value: temperature=0.2")?;
    let name = name.trim();
    let value = value.trim();
    let param = Param::spelt(name).ok_or(format!("{name} is not a sampling parameter"))?;
    let is_word = value.starts_with(|first: char| first.is_alphabetic()) && matches!(operator, "=" | "!=");
    if !is_word && !value.parse::<f64>().is_ok_and(f64::is_finite) {
        return Err(format!("`{value}` is not a number like 0.2"));
    }
    Ok(ParamCondition { name: param.to_string(), operator, value: value.to_owned() })
}

pub fn parse_time(text: &str) -> Result<Timestamp, String> {
    let in_utc =
        |_| text.parse::<civil::DateTime>()?.to_zoned_datetime(TimeZone::UTC).map(|time| time.timestamp());
    let ago = |_| {
        let then = Timestamp::now().to_zoned_datetime(TimeZone::UTC).checked_sub(text.parse::<Span>()?.abs());
        then.map(|time| time.timestamp())
    };
    let time = text.parse::<Timestamp>().or_else(in_utc).or_else(ago);
    time.map_err(|_| "write a time like 2026-12-25 or 2026-12-25T09:30:00Z, or an age like 2h".into())
}
