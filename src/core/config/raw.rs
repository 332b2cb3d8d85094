//! The file as it is written, before validation. Smaller tables have their raw types beside their valid ones.
//!
//! The doc comments on the fields of raw types are the descriptions in `config/tokenweir.schema.json`, so they are
//! written for operators. The types avoid `flatten` and tagged enums, which would lose the positions of errors.

use std::collections::BTreeMap;

use serde::Deserialize;
use toml::Value;

use super::audit::RawAudit;
use super::discovery::RawService;
use super::expect::RawExpect;
use super::experiment::RawExperiment;
use super::jwt::RawJwt;
use super::limits::{RawDeadlines, RawLimits, RawShutdown};
use super::located::Located;
use super::mirror::RawMirror;
use super::quantity::{RawQuantity, RawTime};
use super::routing::{RawQueue, RawRouting};
#[cfg(test)]
use super::schema;
use super::share::RawShare;
use super::tls::RawTls;
use super::{Mode, Switch};

/// A string with its position in the file.
pub(super) type Text = Located<String>;
/// A table whose keys the operator chooses.
pub(super) type Named<T> = BTreeMap<Text, T>;
/// A table from parameters' names to values or bounds.
pub(super) type ParamTable = Named<Located<Value>>;

/// Declares a table that has the five verbs (`default`, `force`, `clamp`, `allow`, `forbid`) beside its own keys.
macro_rules! with_verbs {
    ($(#[$table_attribute:meta])* struct $name:ident { $($keys:tt)* }) => {
        #[derive(Default, Deserialize)]
        #[cfg_attr(test, derive(schemars::JsonSchema))]
        #[serde(default, deny_unknown_fields)]
        $(#[$table_attribute])*
        pub(super) struct $name {
            $($keys)*
            /// Values for the parameters that the client leaves out.
            #[cfg_attr(test, schemars(schema_with = "schema::values"))]
            default: ParamTable,
            /// Values that run whatever the client sends.
            #[cfg_attr(test, schemars(schema_with = "schema::values"))]
            force: ParamTable,
            /// Bounds. A value outside them is moved to the nearest one.
            #[cfg_attr(test, schemars(schema_with = "schema::clamps"))]
            clamp: ParamTable,
            /// Bounds or a list of values. A client that sends any other value gets a 400.
            #[cfg_attr(test, schemars(schema_with = "schema::allowances"))]
            allow: ParamTable,
            /// A client that sends one of these parameters gets a 400.
            #[cfg_attr(test, schemars(schema_with = "schema::parameters"))]
            forbid: Vec<Text>,
        }

        impl $name {
            pub fn verbs(&self) -> RawVerbs<'_> {
                let Self { default, force, clamp, allow, forbid, .. } = self;
                RawVerbs { default, force, clamp, allow, forbid }
            }
        }
    };
}

/// The five verbs of one table.
pub(super) struct RawVerbs<'a> {
    pub default: &'a ParamTable,
    pub force: &'a ParamTable,
    pub clamp: &'a ParamTable,
    pub allow: &'a ParamTable,
    pub forbid: &'a [Text],
}

#[derive(Default, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(title = "tokenweir configuration"))]
#[serde(default, deny_unknown_fields)]
pub(super) struct RawConfig {
    /// The address that clients connect to.
    #[cfg_attr(test, schemars(extend("default" = "127.0.0.1:8080")))]
    pub listen: Option<Text>,
    /// The address for metrics, health checks and the console.
    #[cfg_attr(test, schemars(extend("default" = "127.0.0.1:8081")))]
    pub admin: Option<Text>,
    /// The token that all admin routes but metrics and health require, as env:NAME, file:PATH or a hash.
    #[cfg_attr(test, schemars(schema_with = "schema::secret_or_hash"))]
    pub admin_token: Option<Text>,
    /// The host names that the admin port answers to, besides localhost and IP addresses.
    pub admin_hosts: Vec<Text>,
    /// The gateway's certificate, and the authorities that it trusts.
    pub tls: RawTls,
    /// Whether a warning about what the client sent becomes a 400.
    pub strict: bool,
    /// Whether a request without a key passes even though keys are defined, or a pool has an api_key beyond loopback.
    pub anonymous: bool,
    /// The names under which callers without a key may reach the clients' port, besides localhost and IP addresses.
    pub hosts: Vec<Text>,
    /// The origins whose pages may use the clients' port without a key, besides local ones. * allows all.
    pub origins: Option<Vec<Text>>,
    /// The identity provider whose tokens stand for keys.
    pub jwt: Option<RawJwt>,
    /// A prefix, such as /llm, that a load balancer leaves on the path. Paths without it are served too.
    pub root_path: Option<Text>,
    /// More paths to forward. No rule applies on them.
    pub pass_paths: Vec<Text>,
    /// The engine control headers that clients may set.
    pub pass_headers: Vec<Text>,
    /// Engine controls that clients may send, such as `kv_transfer_params`, for a gateway that stands behind another router.
    pub pass_fields: Vec<Text>,
    /// How a backend is chosen for a request.
    pub routing: RawRouting,
    /// The queue of requests that wait at the gateway.
    pub queue: RawQueue,
    /// Limits on sizes and connections.
    pub limits: RawLimits,
    /// How long each stage of a request may take.
    pub deadlines: RawDeadlines,
    /// What happens after SIGTERM.
    pub shutdown: RawShutdown,
    /// The audit log.
    pub audit: RawAudit,
    /// The export of OpenTelemetry spans.
    pub traces: Option<RawTraces>,
    /// The Valkey or Redis through which replicas tell each other what they send.
    pub share: Option<RawShare>,
    /// Groups of backends, by name.
    pub pools: Named<RawPool>,
    /// Models, by the name that clients send; * takes any other. Quote a name with a dot or a slash.
    pub models: Named<RawModel>,
    /// Callers, by name.
    pub keys: Named<RawKey>,
    /// A/B tests, by name.
    pub experiments: Named<RawExperiment>,
    /// Copies of live requests whose replies nobody sees, by name.
    pub mirrors: Named<RawMirror>,
}

#[derive(Default, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub(super) struct RawTraces {
    /// An OTLP/HTTP collector, such as `http://collector:4318`. Without it, the `OTEL_*` variables say where.
    pub endpoint: Option<Text>,
}

#[derive(Default, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub(super) struct RawPool {
    /// The engines' addresses.
    pub backends: Vec<Text>,
    /// A name and a port, in place of backends. Each of the name's addresses is a backend.
    pub dns: Option<Text>,
    /// A Service whose EndpointSlices are watched, in place of backends.
    pub kubernetes: Option<RawService>,
    /// The engine that the backends run, optionally with a version, such as vllm@0.35.0.
    #[cfg_attr(test, schemars(schema_with = "schema::engine"))]
    pub engine: Option<Text>,
    /// A file with the defaults that the engine does not reveal.
    pub generation_config: Option<Text>,
    /// The key that is sent to the engines in place of the client's, as env:NAME or file:PATH.
    #[cfg_attr(test, schemars(schema_with = "schema::secret"))]
    pub api_key: Option<Text>,
    /// The share of requests whose values are confirmed with the engine.
    #[cfg_attr(test, schemars(range(min = 0, max = 1), extend("default" = 0.01)))]
    pub confirm: Option<Located<f64>>,
    /// How often a backend's settings and counters are read.
    #[cfg_attr(test, schemars(extend("default" = "5s")))]
    pub check_every: Option<RawTime>,
    /// The settings that the backends are meant to run with. A difference raises a finding.
    pub expect: RawExpect,
    /// Whether a backend that differs from expect gets no requests.
    #[cfg_attr(test, schemars(extend("default" = false)))]
    pub exclude_drifted: Option<Located<bool>>,
    /// vLLM's `--max-num-seqs`, which it does not state. Without it, the gateway learns it when an engine is first full.
    #[cfg_attr(test, schemars(range(min = 1)))]
    pub max_sequences: Option<Located<i64>>,
    /// The pool of vLLM prefill workers whose decode side this one is.
    pub prefill: Option<Text>,
    /// A prompt with fewer uncached tokens than this is prefilled by the decode worker itself.
    #[cfg_attr(test, schemars(range(min = 1), extend("default" = super::prefill::DEFAULT_PREFILL_MIN_TOKENS)))]
    pub prefill_min_tokens: Option<Located<i64>>,
    /// Whether others use these engines too, so that traffic which bypasses the gateway is no finding.
    pub shared: bool,
    /// Whether the gateway sends prompts of its own, to measure what the backends really run.
    #[cfg_attr(test, schemars(extend("default" = true)))]
    pub measure: Option<bool>,
    /// How often a sampler is measured again, where the budget allows.
    #[cfg_attr(test, schemars(extend("default" = "2m")))]
    pub measure_every: Option<RawTime>,
    /// Whether the weights change on purpose, as in RL training, so that other weights are recorded and are no finding.
    #[cfg_attr(test, schemars(extend("default" = false)))]
    pub weights_change: Option<Located<bool>>,
}

with_verbs! {
    struct RawModel {
        /// The pool that serves the model, or a list of pools. By default all do.
        #[cfg_attr(test, schemars(schema_with = "schema::pool_names"))]
        pub pool: Option<Located<Value>>,
        /// The engine's name for the model.
        pub served_as: Option<String>,
        /// A built-in set of the vendor's values and thinking switch.
        #[cfg_attr(test, schemars(schema_with = "schema::preset"))]
        pub preset: Option<Text>,
        /// The mode that runs whatever the client asks for.
        pub mode: Option<Located<Mode>>,
        /// How the model's thinking is switched on and off.
        pub switch: Option<Located<Switch>>,
        /// Whether a warning about what the client sent becomes a 400.
        pub strict: bool,
        /// Rules for requests in thinking mode.
        pub thinking: RawRules,
        /// Rules for requests in non-thinking mode.
        pub non_thinking: RawRules,
        /// Rules on trial. Their effect is recorded and counted, and never applied.
        pub shadow: RawRules,
    }
}

with_verbs! {
    struct RawKey {
        /// The key's secrets, each as env:NAME, file:PATH or a hash. Several allow rotation.
        #[cfg_attr(test, schemars(schema_with = "schema::secrets"))]
        pub secrets: Vec<Text>,
        /// The values of a token's claim that name this key. By default its own name does.
        pub claim_values: Option<Vec<Text>>,
        /// When the key stops working: a date, which starts in UTC, or a time with its offset.
        #[cfg_attr(test, schemars(with = "Option<Text>"))]
        pub expires: Option<Located<Value>>,
        /// The models that the key may use. By default it may use all.
        pub models: Option<Vec<Text>>,
        /// Whether a warning about what the client sent becomes a 400.
        pub strict: bool,
        /// Whether a request runs exactly the values that it sent, or gets a 400.
        pub exact: bool,
        /// The group of keys whose prefix cache this key shares. By default it has its own.
        pub cache: Option<Text>,
        /// Whether its feedback counts for other keys' requests too.
        pub scores_others: bool,
        /// The most requests that may be open at once on each replica.
        #[cfg_attr(test, schemars(range(min = 1)))]
        pub concurrency: Option<Located<i64>>,
        /// How long a request over concurrency waits for room, such as 30s. By default it gets a 429 at once.
        pub max_wait: Option<RawTime>,
        /// The most requests that may wait for room. By default it is 256.
        #[cfg_attr(test, schemars(range(min = 1)))]
        pub max_waiting: Option<Located<i64>>,
        /// The budget of prompt and output tokens, such as 2000000/day, or a list of budgets.
        #[cfg_attr(test, schemars(schema_with = "schema::string_or_strings"))]
        pub tokens: Option<Located<Value>>,
        /// The rate limit, such as 10/s or 600/min.
        pub rate: Option<Located<RawQuantity>>,
        /// The most requests that may arrive together. By default it is the number in rate.
        #[cfg_attr(test, schemars(range(min = 1)))]
        pub burst: Option<Located<i64>>,
        /// Keys with a higher priority are served first.
        #[cfg_attr(test, schemars(range(min = -1000, max = 1000), extend("default" = 0)))]
        pub priority: Option<Located<i64>>,
        /// The key's share of the tokens, beside other keys of its priority.
        #[cfg_attr(test, schemars(range(min = 0.001, max = 1_000_000), extend("default" = 1)))]
        pub weight: Option<Located<f64>>,
    }
}

with_verbs! {
    /// One table of `presets.toml`.
    struct RawPreset {
        pub checkpoints: String,
        pub source: String,
        /// The month in which `source` was read.
        pub read: String,
        pub switch: Option<Switch>,
        pub thinking: RawRules,
        pub non_thinking: RawRules,
    }
}

with_verbs! {
    struct RawRules {}
}
