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
use super::settings::Layer as DefaultsLayer;
use super::{Endpoint, Engine, EngineFamily, Flag, Interval, Overrider, Param, Surface, Value};

#[derive(Debug)]
pub struct Dialect {
    pub engine: Engine,
    /// The newest version that the tables describe, if the engine is or may be newer.
    pub untested: Option<&'static Version>,
    routes: EnumMap<Surface, Option<Box<Route>>>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Route {
    /// Only where the engines' paths for this surface differ.
    path: Option<String>,
    absent: bool,
    #[serde(skip)]
    pub fields: EnumMap<Param, Field>,
    /// The engine's other fields, which need no warning.
    #[serde(skip)]
    pub accepts: BTreeSet<&'static str>,
    /// An unknown key among the parameters is a 400.
    pub closed: bool,
    pub wrong_types: WrongTypes,
    /// What the engine drops when any field has a wrong type.
    pub spoiled_by_wrong_type: Vec<String>,
    /// Fields outside the table whose `null` counts as a wrong type there. We take it out.
    pub spoiled_by_null: Vec<String>,
    #[serde(skip)]
    pub overriders: BTreeMap<&'static str, &'static Overrider>,
    /// Fields with which the model's own chat template is not applied.
    pub skips_template: Vec<String>,
    /// A temperature above 0 is raised to this.
    pub min_temperature: f64,
    /// A temperature below this, or at most 0, is greedy.
    pub greedy_below: f64,
    pub greedy_needs_single: bool,
    /// `prompt_logprobs` needs a whole reply, and `logprob_token_ids` needs `logprobs` and replaces it.
    pub ties_logprobs: bool,
    pub greedy_skips_top_k_check: bool,
    /// With a `top_k` given, temperature 0 runs as temperature 1.
    pub top_k_defeats_greedy: bool,
    pub limit_required: bool,
    /// Added to the output limit.
    pub limit_offset: i64,
    /// The server's cap on the output limit applies.
    pub capped: bool,
    pub perhaps_capped: bool,
    /// A limit that does not fit beside the prompt is lowered, not refused.
    pub lowers_limit: bool,
    /// A limit of 0 still yields a token.
    pub always_one_token: bool,
    pub bias_limit: Option<f64>,
    /// A stream reports usage only with `stream_options.include_usage`.
    pub usage_on_request: bool,
    /// With cache reports switched on, a miss looks as if they were off.
    pub omits_zero_cached: bool,
    pub switch: SwitchForm,
    /// Requests with different `cache_salt` share no cache.
    pub salts: bool,
    /// The reply reports resolved values in this object; `""` is the reply itself.
    pub echo_at: Option<String>,
    pub echoes: Vec<String>,
    /// `PATH/render` resolves a request without running it, if the server allows.
    pub renders: bool,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Field {
    pub support: Support,
    /// The spellings that the engine reads, the winning one first. By default, the parameter's name.
    pub names: Vec<String>,
    /// The spelling for a value that we add. By default, the first.
    write: Option<String>,
    /// Outside it, the engine refuses the request or crashes.
    pub range: Interval,
    /// Outside it, the engine accepts the request, and what runs depends on the build.
    pub sure: Interval,
    /// The server refuses more, as a number or a count, unless it was started otherwise.
    pub usual_max: Option<f64>,
    /// The values that the engine reads as "off".
    pub off: Vec<Interval>,
    /// How "off" is sent. Without it, or if it is out of range, by leaving the field out.
    write_off: Option<i64>,
    /// The engine reads this value as it reads `null`.
    pub silent: Option<i64>,
    pub null: Null,
    /// Where the engine looks for a default, in order.
    pub default: Vec<DefaultsLayer>,
    /// The default after those: a number or "unknown". Without it, the neutral value.
    builtin: Option<toml::Value>,
    /// The field is a switch, and this one has the number.
    pub count_at: Option<String>,
    pub list_only: bool,
    pub no_empty_string: bool,
    pub schema_as_text: bool,
    /// Kinds of constraint that are accepted and constrain nothing.
    pub lacks: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Support {
    Honoured,
    /// The engine may read it; nobody has shown that it does.
    Unverified,
    #[default]
    Ignored,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Null {
    #[default]
    Absent,
    /// A 400, or worse: we take the field out.
    Refused,
    /// The parameter does nothing, whatever the server's default.
    Neutral,
    /// The model's default, where absence means a fixed one.
    Model,
}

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

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Source {
    newest: Option<Version>,
    layer: Vec<Layer>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Layer {
    when: When,
    accepts: String,
    route: Table,
    overriders: BTreeMap<String, Overrider>,
    /// A key names one parameter, or several with spaces between.
    params: Table,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct When {
    on: Vec<Surface>,
    from: Option<Version>,
    before: Option<Version>,
    with: BTreeSet<Flag>,
    without: BTreeSet<Flag>,
}

const TESTED: &str = "a test loads every dialect";

fn source(family: EngineFamily) -> &'static Source {
    static SOURCES: LazyLock<[Source; 4]> = LazyLock::new(|| {
        [
            include_str!("dialects/vllm.toml"),
            include_str!("dialects/sglang.toml"),
            include_str!("dialects/llama_cpp.toml"),
            include_str!("dialects/openai.toml"),
        ]
        .map(|text| toml::from_str(text).expect(TESTED))
    });
    &SOURCES[family as usize]
}

impl Dialect {
    /// Without a version, the newest known one.
    pub fn of(mut engine: Engine) -> Self {
        let source = source(engine.family);
        engine.version = engine.version.or_else(|| source.newest.clone());
        let numbers = engine.version.as_ref().map_or([0; 3], |version| version.numbers);
        let routes = EnumMap::from_fn(|surface: Surface| {
            let applies = |layer: &&Layer| layer.when.holds(surface, numbers, &engine.flags);

            surface
                .generates()
                .then(|| Box::new(Route::merge(source.layer.iter().filter(applies))))
                .filter(|route| !route.absent)
        });
        Self { untested: source.newest.as_ref().filter(|newest| numbers > newest.numbers), engine, routes }
    }

    /// For a running engine that does not tell its version: it may be any.
    pub fn of_unknown_version(engine: Engine) -> Self {
        Self { untested: source(engine.family).newest.as_ref(), engine: engine.clone(), ..Self::of(engine) }
    }

    /// `None` if this engine does not generate at that path.
    pub fn route(&self, endpoint: &Endpoint) -> Option<&Route> {
        self.routes[endpoint.surface]
            .as_deref()
            .filter(|route| route.path.iter().all(|path| path == endpoint.path))
    }
}

impl When {
    fn holds(&self, surface: Surface, version: [u32; 3], flags: &BTreeSet<Flag>) -> bool {
        (self.on.is_empty() || self.on.contains(&surface))
            && self.from.iter().all(|from| version >= from.numbers)
            && self.before.iter().all(|before| version < before.numbers)
            && self.with.is_subset(flags)
            && self.without.is_disjoint(flags)
    }
}

impl Route {
    fn merge(layers: impl Iterator<Item = &'static Layer>) -> Self {
        let (mut route, mut fields, mut accepts) =
            (Table::new(), EnumMap::<Param, Table>::default(), BTreeSet::new());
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
    pub fn written_as(&self) -> &str {
        self.write.as_ref().unwrap_or(&self.names[0])
    }

    pub fn written_off(&self) -> Option<Value> {
        self.write_off.map(|off| Value::Integer(off.into())).filter(|off| self.range.contains(off))
    }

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

    /// A value as sent, in the one form of effective values.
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
            for layer in &source(family).layer {
                let route = Route::merge([layer].into_iter());
                for (param, field) in &route.fields {
                    for name in field.names.iter().chain(&field.write).chain(&field.count_at) {
                        assert_eq!(Param::spelt(name), Some(param), "{family}: {name}");
                    }
                    let word = field.builtin.as_ref().and_then(toml::Value::as_str);
                    assert!(matches!(word, None | Some("unknown" | "neutral")), "{family}: {param}");
                }
                let named = route.spoiled_by_wrong_type.iter().chain(&route.echoes);
                named.for_each(|name| assert!(Param::spelt(name).is_some(), "{family}: {name}"));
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
