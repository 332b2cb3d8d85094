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
use super::layer::{LayerCondition, TESTED};
use super::{
    AdapterForm, Endpoint, Engine, EngineFamily, Field, FieldClass, FieldClasses, Param, Surface, Tenancy,
};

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
///   [`Support::Ignored`](super::Support::Ignored), so nothing counts as honoured unless a table says so.
/// - [`classes`](Self::classes) says what the other fields do, on every endpoint.
/// - A version that is, or may be, newer than the tables, or a build that was never tried, gets the newest facts and sets
///   [`untested`](Self::untested). Its built-in defaults then count as unknown.
///
/// Planning reads these tables, so supporting a new version of an engine means adding a layer to them.
#[derive(Debug)]
pub struct Dialect {
    pub engine: Engine,
    /// The newest version that the tables describe, if the engine is one that they were not tested on.
    pub untested: Option<&'static Version>,
    routes: EnumMap<Surface, Option<Box<Route>>>,
    classes: EnumMap<Surface, FieldClasses>,
    tenancy: EnumMap<Surface, Tenancy>,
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
    /// Whether an unknown key among the parameters is a 400.
    pub closed: bool,
    pub wrong_types: WrongTypes,
    /// The parameters that the engine drops when any field has a wrong type.
    pub spoiled_by_wrong_type: Vec<String>,
    /// The fields that are not parameters and whose `null` counts as a wrong type. We remove such a `null`.
    pub spoiled_by_null: Vec<String>,
    pub adapter: AdapterForm,
    /// The ends of a conversation that the engine continues, without the generation prompt that switches the mode.
    pub continues: Vec<LastTurn>,
    /// The `tool_choice` that switches tools off, on a route where they can also arrive inside the prompt.
    pub no_tool_choice: Option<String>,
    /// The flag without which a reasoning parser holds a constraint back, on a route that takes a raw prompt.
    pub starts_constraint: Option<String>,
    /// Whether a batch may give a list with an entry for each prompt, for the parameters and for other fields.
    pub lists_per_prompt: bool,
    /// The field that names a data-parallel rank, on a route that does not read the header for it.
    pub rank_field: Option<String>,
    /// A temperature above 0 is raised to this.
    pub min_temperature: f64,
    /// A temperature below this, or at most 0, is greedy.
    pub greedy_below: f64,
    /// Whether all `n` samples of a seeded request get that one seed, and so come out equal.
    pub samples_share_seed: bool,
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
    /// Whether requests with different salts share no cache. [`Tenancy::salt_field`] says where the salt goes.
    pub salts: bool,
    /// The object in which a reply reports the resolved values. `""` is the reply itself.
    pub echo_at: Option<String>,
    /// The names of the values that it reports there.
    pub echoes: Vec<String>,
    /// Whether `PATH/render` resolves a request without running it, if the server allows.
    pub renders: bool,
    /// Whether logprobs come after the penalties and the temperature, and so give away the model's defaults for them.
    pub logprobs_show_defaults: bool,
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

/// A kind of last message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LastTurn {
    /// A message of the assistant's. That includes the next kind.
    Assistant,
    /// An item of the Responses API whose `status` says that it was cut short.
    Unfinished,
}

/// One of the files in `dialects/`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct DialectFile {
    newest: Option<Version>,
    /// The builds that were tried, for an engine whose builds cannot be ordered. It stands in place of `newest`.
    #[serde(default)]
    tested: Vec<Version>,
    /// How an adapter is asked for on the paths that do not generate.
    #[serde(default)]
    adapters: BTreeMap<String, AdapterForm>,
    layer: Vec<DialectLayer>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct DialectLayer {
    when: LayerCondition,
    route: Table,
    /// A key names one parameter, or several with spaces between.
    params: Table,
}

impl DialectFile {
    fn newest(&self) -> Option<&Version> {
        self.newest.as_ref().or(self.tested.iter().max_by_key(|build| build.numbers))
    }

    fn has_tested(&self, version: &Version) -> bool {
        match &self.newest {
            Some(newest) => version.numbers <= newest.numbers,
            None => self.tested.iter().any(|build| build.names_build(version)),
        }
    }
}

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
        let is_tested = engine.version.as_ref().is_none_or(|version| file.has_tested(version));
        engine.version = engine.version.or_else(|| file.newest.clone());
        let described = engine.version.as_ref().filter(|_| is_tested).or(file.newest());
        let numbers = described.map_or([0; 3], |version| version.numbers);
        let routes: EnumMap<Surface, Option<Box<Route>>> = EnumMap::from_fn(|surface: Surface| {
            if !surface.generates() {
                return None;
            }
            let layers = file.layer.iter().filter(|layer| layer.when.holds(surface, numbers, &engine.flags));
            let route = Route::merge(layers);
            (!route.absent).then(|| Box::new(route))
        });
        let classes =
            EnumMap::from_fn(|surface| FieldClasses::of(engine.family, surface, numbers, &engine.flags));
        let tenancy = EnumMap::from_fn(|surface| {
            Tenancy::of(engine.family, surface, numbers, &engine.flags, routes[surface].as_deref())
        });
        Self { untested: if is_tested { None } else { file.newest() }, engine, routes, classes, tenancy }
    }

    /// Returns the dialect of a running engine that does not report its version, and so may be of any.
    pub fn of_unknown_version(engine: Engine) -> Self {
        Self { untested: dialect_file(engine.family).newest(), engine: engine.clone(), ..Self::of(engine) }
    }

    /// Returns the facts for an endpoint, or `None` if this engine does not generate there.
    pub fn route(&self, endpoint: &Endpoint) -> Option<&Route> {
        self.routes[endpoint.surface]
            .as_deref()
            .filter(|route| route.path.as_ref().is_none_or(|path| path == endpoint.path))
    }

    pub fn classes(&self, endpoint: &Endpoint) -> &FieldClasses {
        &self.classes[endpoint.surface]
    }

    pub fn tenancy(&self, endpoint: &Endpoint) -> &Tenancy {
        &self.tenancy[endpoint.surface]
    }

    /// Returns every field that is known on an endpoint with its classes, the spellings of parameters included.
    pub fn classified_fields(&self, endpoint: &Endpoint) -> BTreeMap<String, BTreeSet<FieldClass>> {
        let mut fields: BTreeMap<String, BTreeSet<FieldClass>> = BTreeMap::new();
        let route = self.route(endpoint);
        // Feedback reaches no engine, and no rule applies to the fields of an audio form.
        if endpoint.generates() && route.is_none()
            || matches!(endpoint.surface, Surface::Feedback | Surface::Audio)
        {
            return fields;
        }
        for (path, class) in self.classes(endpoint).iter() {
            fields.entry(path.to_owned()).or_default().insert(class);
        }
        for field in route.iter().flat_map(|route| route.fields.values()) {
            for name in field.names.iter().chain(&field.count_at).filter(|name| field.reads(name)) {
                fields.entry(endpoint.place(name)).or_default().insert(FieldClass::Parameter);
            }
        }
        fields
    }

    pub(super) fn other_adapter_form(&self, endpoint: &Endpoint) -> Option<AdapterForm> {
        dialect_file(self.engine.family).adapters.get(endpoint.path).copied()
    }
}

impl Route {
    fn merge(layers: impl Iterator<Item = &'static DialectLayer>) -> Self {
        let mut route = Table::new();
        let mut fields = EnumMap::<Param, Table>::default();
        for layer in layers {
            route.extend(layer.route.clone());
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
        Self { fields, ..route.try_into().expect(TESTED) }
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
        assert!(untested("vllm@0.36.1") && untested("sglang@2"));
        assert!(
            untested("llama_cpp@b9999") && untested("llama_cpp@b9000") && untested("llama_cpp@b1-0000000")
        );
        assert!(
            !untested("vllm") && !untested("vllm@0.19.1") && !untested("llama_cpp") && !untested("openai@1")
        );
        assert!(!untested("llama_cpp@b9222-9a532ae4b") && !untested("llama_cpp@b1-3c585b3"));
        assert!(Dialect::of_unknown_version(Engine::new(EngineFamily::Vllm)).untested.is_some());
    }
}
