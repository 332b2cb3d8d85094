//! What one engine, at one version, does with each field on each route.
//!
//! The facts are in `dialects/*.toml`, as layers. A layer applies where its `when` holds, and
//! overwrites the earlier ones key by key. The fields of [`Route`] and [`Field`] are its keys.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use enum_map::EnumMap;
use serde::Deserialize;
use toml::Table;

use super::identity::Version;
use super::settings::DefaultsLayer;
use super::{Endpoint, Engine, EngineFamily, Flag, Interval, Overrider, Param, Surface, Value};

/// What one engine, at one version and with its start-up flags, does with each field on each route.
///
/// A dialect holds only what is true of every server of that kind. What differs from one server to the next,
/// such as its model's defaults and its context length, is in [`EngineSettings`](super::EngineSettings).
///
/// - It is built by [`of`](Self::of), or by [`of_unknown_version`](Self::of_unknown_version), from tables that are
///   compiled in. Building merges TOML, so a dialect is built once for a backend and shared by `Arc`. It never
///   changes.
/// - [`route`](Self::route) returns the facts for one endpoint, or `None` where the engine does not generate.
/// - A [`Route`] has a [`Field`] for every [`Param`]. A parameter that no table mentions is
///   [`Support::Ignored`], so nothing counts as honoured unless a table says so.
/// - A version that is, or may be, newer than the tables gets the newest facts and sets
///   [`untested`](Self::untested). Its built-in defaults then count as unknown.
///
/// Planning reads these tables, so supporting a new version of an engine means adding a layer to them.
#[derive(Debug)]
pub struct Dialect {
    pub engine: Engine,
    /// The newest version that the tables describe, if the engine is or may be newer.
    pub untested: Option<&'static Version>,
    routes: EnumMap<Surface, Option<Box<Route>>>,
}

/// What an engine does on one generating endpoint, apart from what it does with each field.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Route {
    /// The engine's path for this surface, where the engines' paths differ.
    path: Option<String>,
    /// Whether the engine lacks this surface.
    absent: bool,
    #[serde(skip)]
    pub fields: EnumMap<Param, Field>,
    /// The engine's other fields, which need no warning.
    #[serde(skip)]
    pub accepts: BTreeSet<&'static str>,
    /// Whether an unknown key among the parameters is a 400.
    pub closed: bool,
    pub wrong_types: WrongTypes,
    /// The parameters that the engine drops when any field has a wrong type.
    pub spoiled_by_wrong_type: Vec<String>,
    /// The fields that are not parameters and whose `null` counts as a wrong type. We remove such a `null`.
    pub spoiled_by_null: Vec<String>,
    #[serde(skip)]
    pub overriders: BTreeMap<&'static str, &'static Overrider>,
    /// The fields with which the model's own chat template is not applied.
    pub skips_template: Vec<String>,
    /// A temperature above 0 is raised to this.
    pub min_temperature: f64,
    /// A temperature below this, or at most 0, is greedy.
    pub greedy_below: f64,
    /// Whether `n` must be 1 at temperature 0.
    pub greedy_needs_single: bool,
    /// Whether `prompt_logprobs` is refused on a stream, and `logprob_token_ids` needs `logprobs` and replaces it.
    pub ties_logprobs: bool,
    /// Whether the range of `top_k` goes unchecked under greedy sampling.
    pub greedy_skips_top_k_check: bool,
    /// Whether temperature 0 runs as temperature 1 when a `top_k` is given.
    pub top_k_defeats_greedy: bool,
    /// Whether a request must give an output limit.
    pub limit_required: bool,
    /// The number that the engine adds to the output limit.
    pub limit_offset: i64,
    /// Whether the server's cap on the output limit applies.
    pub capped: bool,
    /// Whether that cap may apply, so that a limit above it is unknown.
    pub perhaps_capped: bool,
    /// Whether a limit that does not fit beside the prompt is lowered, and not refused.
    pub lowers_limit: bool,
    /// Whether a limit of 0 still yields a token.
    pub always_one_token: bool,
    /// The magnitude to which the engine clamps each `logit_bias`.
    pub bias_limit: Option<f64>,
    /// Whether a stream reports usage only with `stream_options.include_usage`.
    pub usage_on_request: bool,
    /// Whether a stream reports it also if `include_usage` is left out.
    pub usage_by_default: bool,
    /// An option that does nothing until `include_usage` is set.
    pub woken_by_usage: Option<String>,
    /// The member that `include_usage` moves from the event that finishes an answer to the usage event.
    pub moves_to_usage: Option<String>,
    /// Whether the engine reports each choice's usage, where the API has their sum.
    pub usage_per_choice: bool,
    /// Whether a reply leaves out a count of 0 cached tokens, so that a miss looks as if reports were off.
    pub omits_zero_cached: bool,
    pub switch: SwitchForm,
    /// Whether requests with different `cache_salt` share no cache.
    pub salts: bool,
    /// The object in which a reply reports the resolved values. `""` is the reply itself.
    pub echo_at: Option<String>,
    /// The names of the values that it reports there.
    pub echoes: Vec<String>,
    /// Whether `PATH/render` resolves a request without running it, if the server allows.
    pub renders: bool,
}

/// What an engine does with one parameter on one route.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Field {
    pub support: Support,
    /// The spellings that the engine reads, the winning one first. By default, the parameter's name.
    pub names: Vec<String>,
    /// The spelling for a value that we add. By default, the first.
    write: Option<String>,
    /// The values that the engine accepts. Any other makes it refuse the request or crash.
    pub range: Interval,
    /// The values that are known to run as sent. What any other runs as depends on the build.
    pub sure: Interval,
    /// The largest number or count that the server accepts, unless it was started otherwise.
    pub usual_max: Option<f64>,
    /// The values that the engine reads as "off".
    pub off: Vec<Interval>,
    /// The value by which "off" is sent. If there is none, or it is out of range, the field is left out.
    write_off: Option<i64>,
    /// A value that the engine reads as it reads `null`.
    pub silent: Option<i64>,
    pub null: Null,
    /// Where the engine looks for a default, in order.
    pub default: Vec<DefaultsLayer>,
    /// The default after those layers: a number, "neutral" or "unknown". Without it, the neutral value applies.
    builtin: Option<toml::Value>,
    /// The field that holds the number, if this field is only a switch.
    pub count_at: Option<String>,
    /// Whether the engine takes only a list, and not a single string.
    pub list_only: bool,
    /// Whether the engine refuses a list that holds an empty string.
    pub no_empty_string: bool,
    /// Whether a JSON schema must be sent as a string.
    pub schema_as_text: bool,
    /// The kinds of constraint that are accepted and constrain nothing.
    pub lacks: Vec<String>,
}

/// Whether an engine reads a field.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Support {
    Honoured,
    /// The engine may read it; nobody has shown that it does.
    Unverified,
    #[default]
    Ignored,
}

/// What an engine makes of `null` in a field.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Null {
    /// The engine treats the field as absent.
    #[default]
    Absent,
    /// The engine answers 400, or fails, so we remove the field.
    Refused,
    /// The parameter does nothing, whatever the server's default.
    Neutral,
    /// The model's default applies, where an absent field would get a fixed one.
    Model,
}

/// What an engine does with a value of the wrong JSON type.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WrongTypes {
    /// What Python can convert passes; the rest is a 400.
    Coerced,
    Refused,
    #[default]
    Accepted,
}

/// How a request tells the chat template whether to think.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SwitchForm {
    #[default]
    None,
    TemplateKwargs,
    ThinkingType,
}

/// One of the files in `dialects/`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct DialectFile {
    newest: Option<Version>,
    layer: Vec<DialectLayer>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct DialectLayer {
    when: LayerCondition,
    accepts: String,
    route: Table,
    overriders: BTreeMap<String, Overrider>,
    /// A key names one parameter, or several with spaces between.
    params: Table,
}

/// The conditions under which a layer applies.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct LayerCondition {
    on: Vec<Surface>,
    from: Option<Version>,
    before: Option<Version>,
    with: BTreeSet<Flag>,
    without: BTreeSet<Flag>,
}

/// The reason why loading a dialect cannot fail.
const TESTED: &str = "a test loads every dialect";

fn dialect_file(family: EngineFamily) -> &'static DialectFile {
    static FILES: LazyLock<[DialectFile; 4]> = LazyLock::new(|| {
        [
            include_str!("dialects/vllm.toml"),
            include_str!("dialects/sglang.toml"),
            include_str!("dialects/llama_cpp.toml"),
            include_str!("dialects/openai.toml"),
        ]
        .map(|text| toml::from_str(text).expect(TESTED))
    });
    &FILES[family as usize]
}

impl Dialect {
    /// Returns an engine's dialect. An engine without a version gets the newest known one.
    pub fn of(mut engine: Engine) -> Self {
        let file = dialect_file(engine.family);
        engine.version = engine.version.or_else(|| file.newest.clone());
        let numbers = engine.version.as_ref().map_or([0; 3], |version| version.numbers);
        let routes = EnumMap::from_fn(|surface: Surface| {
            if !surface.generates() {
                return None;
            }
            let layers = file.layer.iter().filter(|layer| layer.when.holds(surface, numbers, &engine.flags));
            let route = Route::merge(layers);
            (!route.absent).then(|| Box::new(route))
        });
        Self { untested: file.newest.as_ref().filter(|newest| numbers > newest.numbers), engine, routes }
    }

    /// Returns the dialect of a running engine that does not report its version, and so may be of any.
    pub fn of_unknown_version(engine: Engine) -> Self {
        Self {
            untested: dialect_file(engine.family).newest.as_ref(),
            engine: engine.clone(),
            ..Self::of(engine)
        }
    }

    /// Returns the facts for an endpoint, or `None` if this engine does not generate there.
    pub fn route(&self, endpoint: &Endpoint) -> Option<&Route> {
        self.routes[endpoint.surface]
            .as_deref()
            .filter(|route| route.path.as_ref().is_none_or(|path| path == endpoint.path))
    }
}

impl LayerCondition {
    fn holds(&self, surface: Surface, version: [u32; 3], flags: &BTreeSet<Flag>) -> bool {
        (self.on.is_empty() || self.on.contains(&surface))
            && self.from.as_ref().is_none_or(|from| version >= from.numbers)
            && self.before.as_ref().is_none_or(|before| version < before.numbers)
            && self.with.is_subset(flags)
            && self.without.is_disjoint(flags)
    }
}

impl Route {
    fn merge(layers: impl Iterator<Item = &'static DialectLayer>) -> Self {
        let mut route = Table::new();
        let mut fields = EnumMap::<Param, Table>::default();
        let mut accepts = BTreeSet::new();
        let mut overriders = BTreeMap::new();
        for layer in layers {
            route.extend(layer.route.clone());
            overriders.extend(layer.overriders.iter().map(|(name, overrider)| (name.as_str(), overrider)));
            accepts.extend(layer.accepts.split_whitespace());
            for (names, keys) in &layer.params {
                for name in names.split_whitespace() {
                    fields[name.parse().expect(TESTED)].extend(keys.as_table().expect(TESTED).clone());
                }
            }
        }
        let fields = fields.map(|param, table| {
            let mut field: Field = table.try_into().expect(TESTED);
            if field.names.is_empty() {
                field.names.push(param.to_string());
            }
            field
        });
        Self { fields, accepts, overriders, ..route.try_into().expect(TESTED) }
    }
}

impl Field {
    /// Returns the name under which we add this field.
    pub fn written_as(&self) -> &str {
        self.write.as_ref().unwrap_or(&self.names[0])
    }

    /// Returns the value that switches the parameter off, or `None` if the field has to be left out.
    pub fn written_off(&self) -> Option<Value> {
        self.write_off.map(|off| Value::Integer(off.into())).filter(|off| self.range.contains(off))
    }

    /// Returns whether the engine reads the parameter under this name.
    pub fn reads(&self, name: &str) -> bool {
        self.support != Support::Ignored && self.names.iter().chain(&self.count_at).any(|read| read == name)
    }

    /// Returns where the engine looks for a default, in order, when the field is absent or is `null`.
    pub fn default_layers(&self, null: bool) -> &[DefaultsLayer] {
        match self.null {
            Null::Neutral if null => &[],
            Null::Model if null => &[DefaultsLayer::Model],
            _ => &self.default,
        }
    }

    pub fn has_builtin(&self) -> bool {
        self.builtin.is_some()
    }

    pub(super) fn builtin(&self, param: Param) -> Option<Value> {
        match &self.builtin {
            None => Some(param.neutral()),
            Some(toml::Value::Integer(integer)) => Some(Value::Integer((*integer).into())),
            Some(toml::Value::Float(number)) => Some(Value::Number(*number)),
            Some(toml::Value::String(word)) if word == "neutral" => Some(param.neutral()),
            Some(_) => None,
        }
    }

    /// Returns the effective value for one that was sent, in which every spelling of "off" is the same.
    pub fn meaning(&self, param: Param, sent: &Value) -> Value {
        let off = sent.number().is_some() && self.off.iter().any(|off| off.contains(sent));
        if off { param.off() } else { sent.clone() }
    }
}

#[cfg(test)]
mod tests {
    use strum::VariantArray;

    use super::*;

    #[test]
    fn every_layer_of_every_dialect_loads_and_uses_known_spellings() {
        for &family in EngineFamily::VARIANTS {
            for layer in &dialect_file(family).layer {
                let route = Route::merge([layer].into_iter());
                for (param, field) in &route.fields {
                    for name in field.names.iter().chain(&field.write).chain(&field.count_at) {
                        assert_eq!(Param::spelt(name), Some(param), "{family}: {name}");
                    }
                    let word = field.builtin.as_ref().and_then(toml::Value::as_str);
                    assert!(matches!(word, None | Some("unknown" | "neutral")), "{family}: {param}");
                }
                let named = route.spoiled_by_wrong_type.iter().chain(&route.echoes);
                for name in named {
                    assert!(Param::spelt(name).is_some(), "{family}: {name}");
                }
            }
        }
    }

    #[test]
    fn a_newer_or_unknown_version_is_untested() {
        let untested = |engine: &str| Dialect::of(engine.parse().unwrap()).untested.is_some();
        assert!(untested("vllm@0.35.1") && untested("sglang@2"));
        assert!(!untested("vllm") && !untested("vllm@0.19.1") && !untested("llama_cpp@b9999"));
        assert!(Dialect::of_unknown_version(Engine::new(EngineFamily::Vllm)).untested.is_some());
    }
}
