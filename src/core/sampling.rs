//! Applies the operator's sampling rules to a request, and works out which values the engine will run.
//!
//! Rules, a dialect and a request go in. Out comes a [`SamplingPlan`]: the edits to the client's bytes and the
//! effective values, or a refusal.

mod adapter;
mod batch;
mod client_value;
mod decision;
mod delivery;
mod echo;
mod engine_state;
mod fit;
mod header;
mod isolation;
mod mode;
mod overrides;
mod pair;
mod plan_cache;
mod profile;
mod prompt_signs;
mod random_seed;
mod request;
mod review;
mod rewrite;
mod rule_value;
mod skeleton;
mod think_tag;
mod unknown_fields;
mod warning;

pub use adapter::AdapterChoice;
pub use decision::{Action, ParamDecision, Params, Rewrite, Sampling, Would};
pub use echo::Mismatch;
pub use engine_state::{leave_no_trace, stateful_field};
pub use fit::MaxTokensFit;
pub use isolation::{CacheIsolation, CacheRecord, Isolation, PriorityRecord};
pub use plan_cache::PlanCache;
pub use random_seed::RandomSeed;
pub use request::{RequestBody, is_batch};
pub use review::{PlanFn, RemarkCode, RuleRemark, minimal_bodies, review};
pub use warning::{Warning, WarningCode, Warnings};

use self::prompt_signs::PromptSigns;
use crate::core::config::{Key, Mode, Model, Rules, Scopes, Size, Source};
use crate::core::engine::{Cause, EngineSettings, Failure, FieldClasses, Param, Route, Value};
use crate::core::wire::edit::{Edited, Edits, Prefixes};
use crate::core::wire::json::{Json, Kind, quote};

/// The rules and options that apply to one request.
#[derive(Clone, Default)]
pub struct RuleContext<'a> {
    pub model: Option<&'a Model>,
    pub key: Option<&'a Key>,
    /// The rules of the experiment arms that the request is enrolled in.
    pub arms: Vec<&'a Rules>,
    /// The rules of the mirror whose copy the request is.
    pub mirror: Option<&'a Rules>,
    pub seed: RandomSeed,
    /// The mode that an arm sets, which beats the model's.
    pub mode: Option<Mode>,
    /// The cache salt, which names the arms whose caches are kept apart.
    pub salt: Option<String>,
    /// Whether the request asked for warnings about what it sent to be refusals.
    pub strict: bool,
    /// Whether the gateway made the request up to try the rules, so that `strict` does not apply.
    pub lenient: bool,
    /// The warnings about the request's headers, with which the plan's warnings start.
    pub warnings: Warnings,
    /// The engine's name for the model, where the client's differs.
    pub served_as: Option<String>,
    pub adapter: AdapterChoice,
    /// The lower output limit for a second attempt, after the engine refused one that a rule set.
    pub fit: Option<MaxTokensFit>,
    /// The cache in which [`Self::plan`] keeps plans.
    pub plans: Option<&'a PlanCache>,
}

/// What happens to one request on one kind of backend: the bytes to send, and the values that will run.
///
/// A plan is a pure function of the request, the [`RuleContext`] and the backend's [`EngineSettings`]. It is
/// valid only for those settings, so a request that moves to a backend with other settings needs another plan.
///
/// # How a plan is made
///
/// 1. The body is checked for duplicate keys and for parameters that cannot be read.
/// 2. The thinking mode is resolved, because it selects the rules.
/// 3. Each parameter is decided by itself: the client's value is read, the rules are applied, and the result is
///    spelt as this engine reads it.
/// 4. Fields that the engine would ignore are warned of.
/// 5. Overriders and the engine's own rewrites are applied, and values are checked against each other. If a `default` rule
///    clashes with another value, planning starts again without that default.
/// 6. Usage reporting and the cache salt are added, and `strict` and `exact` turn warnings into refusals.
///
/// # How to use it
///
/// - If [`refusal`](Self::refusal) is set, send nothing and answer with it. The plan then has no edits, and
///   `params` shows only what was requested.
/// - Otherwise send [`body`](Self::body). Every byte that no edit names is the client's own. If
///   [`hides_usage`](Self::hides_usage) is set, keep the stream's usage event from the client.
/// - Plans are shared between requests. Clone `params` before adding what one reply shows.
///
/// # Guarantees
///
/// - An effective value is never a guess: one that the dialect and the settings do not determine is absent.
/// - A `force`, `clamp`, `allow` or `forbid` rule holds, or the request is refused. The exception is a clamp over
///   an engine default that is not known, which gets a warning.
/// - A `default` that cannot be delivered is left out, with a warning.
#[derive(Clone, Default)]
pub struct SamplingPlan {
    pub mode: Option<Mode>,
    /// Whether the request's mode is known, or it has a switch whose effect we cannot vouch for.
    pub has_mode: bool,
    pub params: Params,
    pub warnings: Warnings,
    /// The paths of the edits that do not set a parameter's value.
    pub edited: Vec<String>,
    /// Whether we asked for a stream's usage and the client did not.
    pub hides_usage: bool,
    pub refusal: Option<Failure>,
    /// It is `None` without `[keys]`, and in the plan cache.
    pub isolation: Option<Box<Isolation>>,
    /// Whether a rule says `seed = "random"`, so that the plan holds for one request only.
    draws_seed: bool,
    /// Whether a rule may treat one client's seed otherwise than another's.
    is_seed_ruled: bool,
    edits: Edits,
}

/// A plan that is being made, with all its inputs. Each step of planning adds its methods in its own file.
struct PlanBuilder<'a> {
    request: &'a RequestBody<'a>,
    rules: &'a RuleContext<'a>,
    settings: &'a EngineSettings,
    route: &'a Route,
    classes: &'a FieldClasses,
    scopes: Scopes<'a>,
    /// The parameters whose `default` rule clashed with another value in an earlier round.
    left_out: &'a [Param],
    plan: SamplingPlan,
}

/// Why a round of planning ends early.
enum EarlyExit {
    Refused(Failure),
    /// Plan again without this parameter's default, which clashes with another value for the reason given.
    LeaveOut(Param, String),
}

impl<'a> RuleContext<'a> {
    fn scopes(&self, mode: Option<Mode>) -> Scopes<'a> {
        Scopes::new(self.key, self.model, mode).with_arms(&self.arms).with_mirror(self.mirror)
    }

    /// Returns what the prompt says about the mode, as far as this model reads it.
    fn signs(&self, request: &RequestBody) -> PromptSigns {
        let Some(switch) = self.model.and_then(|model| model.switch.as_ref()) else {
            return PromptSigns::default();
        };
        let has_no_other = switch.keys.is_empty() && switch.effort.is_none() && switch.default.is_none();
        PromptSigns {
            tag: if switch.text || has_no_other { request.tag() } else { None },
            last_turn: request.last_turn(),
        }
    }

    /// Returns the mode that an arm or the model imposes.
    fn fixed_mode(&self) -> Option<Mode> {
        self.mode.or(self.model?.mode)
    }
}

impl SamplingPlan {
    /// Returns the `n` that will run, or `None` if it is not a number.
    pub fn samples(&self) -> Option<f64> {
        let n = self.params.get(Param::N).and_then(|n| n.effective.as_ref().or(n.sent.as_ref()));
        n.map_or(Some(1.0), Value::number)
    }

    /// Returns the most tokens that each sequence may generate, if a limit is known.
    pub fn max_output(&self) -> Option<u64> {
        let limit = self.params.get(Param::MaxTokens)?;
        let tokens = limit.effective.as_ref().or(limit.sent.as_ref())?.number()?;
        // To llama.cpp, a negative limit is none.
        (tokens >= 0.0).then_some(tokens as u64)
    }

    /// Plans a request for a backend with these settings. A request that does not generate gets no rules.
    pub fn new(request: &RequestBody, rules: &RuleContext, settings: &EngineSettings) -> Self {
        if settings.dialect.route(request.endpoint).is_some_and(|route| route.lists_per_prompt)
            && let Some(plan) = batch::plan(request, rules, settings)
        {
            return plan;
        }
        let mut plan = Self { warnings: rules.warnings.clone(), ..Self::default() };
        if let Some(name) = &rules.served_as {
            plan.edit("model", quote(name));
        }
        let adapter = plan.deliver_adapter(&rules.adapter, request, settings);
        if !request.endpoint.generates() {
            return if let Err(failure) = adapter { plan.refused(failure) } else { plan };
        }
        let Some(route) = settings.dialect.route(request.endpoint) else {
            let message = format!("{} has no {}", settings.dialect.engine, request.endpoint.path);
            return plan.refused(Failure::new(Cause::UnknownPath, message));
        };
        let mut left_out = Vec::new();
        loop {
            let mut builder = PlanBuilder {
                request,
                rules,
                settings,
                route,
                classes: settings.dialect.classes(request.endpoint),
                scopes: rules.scopes(None),
                left_out: &left_out,
                plan: plan.clone(),
            };
            // The parameters are read even if the adapter is refused, so that the record shows them.
            let built = builder.build();
            match adapter.clone().map_err(EarlyExit::Refused).and(built) {
                Ok(()) => return builder.plan,
                Err(EarlyExit::Refused(failure)) => return builder.plan.refused(failure),
                Err(EarlyExit::LeaveOut(param, why)) => {
                    plan.warnings.push(
                        WarningCode::LeftOut,
                        param,
                        format!("the default for {param} is left out: {why}"),
                    );
                    left_out.push(param);
                }
            }
        }
    }

    /// Returns the bytes to send, or `None` if they are the client's own.
    ///
    /// `request` must be the one that was planned. Without `isolation`, one with the same skeleton will do.
    pub fn body<'r>(&self, request: &'r RequestBody) -> Option<Edited<'r>> {
        let none = Prefixes::default();
        let prefixes = self.isolation.as_ref().map_or(&none, |isolation| &isolation.prefixes);
        let is_edited = !self.edits.is_empty() || !prefixes.is_empty();
        is_edited.then(|| self.edits.apply_with(prefixes, request.bytes, request.document.json()))
    }

    pub fn edits(&self) -> &Edits {
        &self.edits
    }

    /// Sets a field that holds for one attempt only, and that the record shows elsewhere.
    pub fn set_field(&mut self, path: &str, json: String) {
        self.edits.set(path, json);
    }

    /// Returns the bytes that the plan's copies of lists, objects and edited values take.
    pub fn heap_size(&self) -> usize {
        let values = self.params.iter().flat_map(|(_, it)| [&it.requested, &it.sent, &it.effective]);
        let mut texts: Vec<&str> = values.flatten().filter_map(Value::compound_text).collect();
        // One parameter's values mostly share their text.
        texts.dedup_by_key(|text| text.as_ptr());
        texts.iter().map(|text| text.len()).sum::<usize>() + self.edits.heap_size()
    }

    /// Returns how many of the values that the client or a rule asked for this backend would not run.
    pub fn shortfall(&self) -> usize {
        self.warnings.iter().filter(|warning| warning.code.is_shortfall()).count()
    }

    pub fn is_reuse_off(&self) -> bool {
        self.isolation.as_ref().is_some_and(|isolation| isolation.is_reuse_off())
    }

    pub fn edit(&mut self, path: &str, json: impl Into<String>) {
        self.edits.set(path, json);
        self.note_edit(path);
    }

    pub fn remove(&mut self, path: &str) {
        self.edits.remove(path);
        self.note_edit(path);
    }

    pub fn note_edit(&mut self, path: &str) {
        if !self.edited.iter().any(|edited| edited == path) {
            self.edited.push(path.to_owned());
        }
    }

    pub fn refused(mut self, failure: Failure) -> Self {
        self.params.refuse(failure.param.as_deref().and_then(Param::spelt));
        Self {
            refusal: Some(failure),
            edited: Vec::new(),
            edits: Edits::default(),
            hides_usage: false,
            ..self
        }
    }
}

impl PlanBuilder<'_> {
    fn build(&mut self) -> Result<(), EarlyExit> {
        let shape = self.check_shape();
        let mode = self.resolve_mode();
        self.scopes = self.rules.scopes(self.plan.mode);
        let has_seed_rule =
            |scopes: &Scopes| scopes.enforce(Param::Seed) || scopes.default(Param::Seed).is_some();
        self.plan.is_seed_ruled = has_seed_rule(&self.scopes)
            || self.shadow_rules().is_some_and(|shadow| has_seed_rule(&self.scopes.with_shadow(shadow)));
        let forced_effort = mode.as_ref().ok().and_then(Option::as_ref);
        // Every parameter is read even after a refusal, so that the record shows all that was requested.
        let mut decided = Ok(());
        for &param in Param::ALL {
            decided = decided.and(self.decide(param, forced_effort));
        }
        shape?;
        mode?;
        decided?;
        self.check_unknown_fields()?;
        self.check_own_ranges()?;
        self.remove_spoiling_nulls();
        self.secure_forced_constraint();
        self.apply_overrides()?;
        self.apply_rewrites()?;
        self.compare_profiles();
        self.respell_stream();
        self.ask_for_usage();
        self.salt_cache()?;
        Ok(self.enforce_strict_and_exact()?)
    }

    fn is_exact(&self) -> bool {
        self.rules.key.is_some_and(|key| key.exact)
    }

    /// Returns whether any rule applies. We must then be certain of what the engine will read.
    fn has_rules(&self) -> bool {
        !self.scopes.0.is_empty() || self.is_exact() || self.switch().is_some()
    }

    fn shadow_rules(&self) -> Option<&Rules> {
        self.rules.model.map(|model| &model.shadow).filter(|shadow| !shadow.is_empty())
    }

    /// Refuses the request if any rule applies to it, and otherwise warns.
    fn refuse_or_warn(
        &mut self,
        code: WarningCode,
        field: &str,
        message: String,
        got: Option<&str>,
    ) -> Result<(), Failure> {
        if self.has_rules() {
            let failure = Failure::about(Cause::InvalidValue, field, message);
            return Err(if let Some(got) = got { failure.got(got) } else { failure });
        }
        self.plan.warnings.push(code, field, message);
        Ok(())
    }

    fn check_shape(&mut self) -> Result<(), Failure> {
        for name in self.request.duplicates() {
            self.refuse_or_warn(
                WarningCode::Duplicate,
                &name,
                format!("{name} is given more than once; send it once"),
                None,
            )?;
        }
        match self.request.unreadable_nest() {
            Some(nest) => {
                let mut message = format!("{nest} must be one object");
                if self.route.lists_per_prompt {
                    message += &format!(
                        ", or a list of at most {} objects in a body with under {} beside them and the prompts",
                        batch::MAX_ENTRIES,
                        Size(batch::MAX_SHARED_BYTES as u64)
                    );
                }
                self.refuse_or_warn(WarningCode::Unreadable, nest, message, None)
            }
            None => Ok(()),
        }
    }

    fn remove_spoiling_nulls(&mut self) {
        for name in &self.route.spoiled_by_null {
            if self.request.body.get(name).is_some_and(|json| json.non_null().is_none()) {
                self.plan.remove(name);
            }
        }
    }

    /// Some engines stream for `"true"` or 1 and some do not, so all are sent `true`.
    fn respell_stream(&mut self) {
        if self.request.streams() && self.request.body.at("stream").and_then(Json::bool).is_none() {
            self.plan.edit("stream", "true");
            self.plan.warnings.push(
                WarningCode::Translated,
                "stream",
                "stream was translated: it is sent as true",
            );
        }
    }

    fn ask_for_usage(&mut self) {
        let options = self.request.body.at("stream_options");
        let asked = self.request.body.at("stream_options.include_usage");
        let is_unrequested = options.is_none_or(|options| options.kind() == Kind::Object)
            && asked.map_or(!self.route.usage_by_default, |asked| asked.bool() == Some(false));
        if self.route.usage_on_request && self.request.streams() && is_unrequested {
            self.plan.edit("stream_options.include_usage", "true");
            self.plan.hides_usage = true;
            if let Some(path) = &self.route.woken_by_usage
                && self.request.body.at(path).is_some_and(|option| option.bool() != Some(false))
            {
                self.plan.edit(path, "false");
            }
        }
    }

    /// Sets the engine's salt to a hash of ours and the client's, so that the client's still keeps its cache apart.
    fn salt_cache(&mut self) -> Result<(), Failure> {
        let Some(salt) = &self.rules.salt else { return Ok(()) };
        let field = self.settings.dialect.tenancy(self.request.endpoint).salt_field();
        let client_salt = self.request.body.at(field).map_or(Some([].as_slice().into()), Json::bytes);
        let (Some(client_salt), true) = (client_salt, self.route.salts) else {
            let message = format!(
                "the gateway cannot set {field} for {} on {}",
                self.settings.dialect.engine, self.request.endpoint.path
            );
            return Err(Failure::about(Cause::Undeliverable, field, message));
        };
        // The salt is hex, because vLLM refuses some of base64's characters.
        self.plan.edit(field, quote(&blake3::hash(&[salt.as_bytes(), &client_salt].concat()).to_hex()[..32]));
        Ok(())
    }

    fn enforce_strict_and_exact(&self) -> Result<(), Failure> {
        let strict = self.rules.strict
            || self.rules.model.is_some_and(|model| model.strict)
            || self.rules.key.is_some_and(|key| key.strict);
        let refuse = |cause, warning: &Warning| Err(Failure::about(cause, &warning.field, &warning.message));
        for warning in self.plan.warnings.iter() {
            if self.is_exact() && warning.code.breaks_exactness() {
                return refuse(Cause::NotExact, warning);
            } else if strict && !self.rules.lenient && warning.code.is_about_client() {
                return refuse(Cause::Strict, warning);
            }
        }
        if !self.is_exact() {
            return Ok(());
        }
        let is_rewritten = |(_, decision): &(Param, &ParamDecision)| {
            decision.source == Source::Client && decision.rewrite.is_some()
        };
        if let Some((param, decision)) = self.plan.params.iter().find(is_rewritten)
            && let Some(runs) = &decision.effective
        {
            let message = format!("this key is exact, and the engine would run {param} as {runs}; send that");
            return Err(Failure::about(Cause::NotExact, param, message));
        }
        Ok(())
    }
}

impl From<Failure> for EarlyExit {
    fn from(failure: Failure) -> Self {
        Self::Refused(failure)
    }
}

#[cfg(test)]
mod tests;
