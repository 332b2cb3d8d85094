//! Rules, a dialect and a request go in. Out come the edits to the client's bytes and the values
//! that will run, or a refusal.
//!
//! [`SamplingPlan::new`] reads in the order of the work: the mode, then each parameter by itself, then what the
//! engine makes of them together.

mod asked;
mod choice;
mod decision;
mod delivery;
mod echo;
mod fit;
mod header;
mod mode;
mod plan_cache;
mod profile;
mod request;
mod review;
mod rewrite;
mod skeleton;
mod strays;
mod tag;
mod warning;

pub use decision::{Action, ParamDecision, Params, Rewrite, Sampling, Would};
pub use echo::Mismatch;
pub use fit::MaxTokensFit;
pub use plan_cache::PlanCache;
pub use request::RequestBody;
pub use review::{PlanFn, RemarkCode, RuleRemark, minimal_bodies, review};
pub use warning::{Warning, WarningCode, Warnings};

use crate::core::config::{Key, Mode, Model, Rules, Scopes, Source};
use crate::core::engine::{Cause, EngineSettings, Failure, Param, Route};
use crate::core::wire::edit::{Edited, Edits};
use crate::core::wire::json::{Json, Kind, quote};

/// What the operator wants for one request.
#[derive(Clone, Default)]
pub struct RuleContext<'a> {
    pub model: Option<&'a Model>,
    pub key: Option<&'a Key>,
    pub arms: Vec<&'a Rules>,
    /// An arm's, which beats the model's.
    pub mode: Option<Mode>,
    /// Names the arms whose caches are kept apart.
    pub salt: Option<String>,
    pub strict: bool,
    /// The request is our own, made up to try the rules, so nothing in it is a client's fault.
    pub lenient: bool,
    /// About the request's headers.
    pub warnings: Warnings,
    /// The engine's name for the model, where the client's differs.
    pub served_as: Option<String>,
    /// For the second attempt, after the engine refused an output limit of ours.
    pub fit: Option<MaxTokensFit>,
    /// Where [`Self::plan`] remembers plans.
    pub plans: Option<&'a PlanCache>,
}

/// What happens to one request on one kind of backend.
#[derive(Clone, Default)]
pub struct SamplingPlan {
    pub mode: Option<Mode>,
    /// Its mode is known, or it has a switch that we cannot vouch for.
    pub names_mode: bool,
    pub params: Params,
    pub warnings: Warnings,
    /// The changes that are not to a parameter's value.
    pub edited: Vec<String>,
    /// We asked for a stream's usage and the client did not.
    pub hides_usage: bool,
    pub refusal: Option<Failure>,
    edits: Edits,
}

/// A plan in the making, with all that it is made from.
struct PlanBuilder<'a> {
    request: &'a RequestBody<'a>,
    policy: &'a RuleContext<'a>,
    settings: &'a EngineSettings,
    route: &'a Route,
    scopes: Scopes<'a>,
    /// Defaults that clashed with the client's values in an earlier draft.
    left_out: &'a [Param],
    plan: SamplingPlan,
}

/// Why a draft ends early.
enum Stop {
    Refused(Failure),
    /// Draft again without this default, which does not go with the rest for the reason given.
    LeaveOut(Param, String),
}

impl<'a> RuleContext<'a> {
    fn scopes(&self, mode: Option<Mode>) -> Scopes<'a> {
        Scopes::new(self.key, self.model, mode).with_arms(&self.arms)
    }

    /// The mode that the prompt's own text asks for, if this model reads that.
    fn tag(&self, request: &RequestBody) -> Option<Mode> {
        let switch = self.model?.switch.as_ref()?;
        let has_no_other = switch.keys.is_empty() && switch.effort.is_none() && switch.default.is_none();
        (switch.text || has_no_other).then(|| request.tag())?
    }

    fn fixed_mode(&self) -> Option<Mode> {
        self.mode.or(self.model?.mode)
    }
}

impl SamplingPlan {
    pub fn new(request: &RequestBody, policy: &RuleContext, settings: &EngineSettings) -> Self {
        let mut plan = Self { warnings: policy.warnings.clone(), ..Self::default() };
        if let Some(name) = &policy.served_as {
            plan.edit("model", quote(name));
        }
        if !request.endpoint.generates() {
            return plan;
        }
        let Some(route) = settings.dialect.route(request.endpoint) else {
            let message = format!("{} has no {}", settings.dialect.engine, request.endpoint.path);
            return plan.refused(Failure::new(Cause::UnknownPath, message));
        };
        let mut left_out = Vec::new();
        loop {
            let scopes = policy.scopes(None);
            let mut draft = PlanBuilder {
                request,
                policy,
                settings,
                route,
                scopes,
                left_out: &left_out,
                plan: plan.clone(),
            };
            match draft.write() {
                Ok(()) => return draft.plan,
                Err(Stop::Refused(failure)) => return draft.plan.refused(failure),
                Err(Stop::LeaveOut(param, why)) => {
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

    /// The bytes to send, or `None` if they are the client's own.
    pub fn body<'r>(&self, request: &'r RequestBody) -> Option<Edited<'r>> {
        (!self.edits.is_empty()).then(|| self.edits.apply(request.bytes, request.document.json()))
    }

    /// How many of the values that someone asked for this backend would not run.
    pub fn shortfall(&self) -> usize {
        self.warnings.iter().filter(|warning| warning.code.is_shortfall()).count()
    }

    fn edit(&mut self, path: &str, json: impl Into<String>) {
        self.edits.set(path, json);
        self.edited.push(path.to_owned());
    }

    fn refused(mut self, failure: Failure) -> Self {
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
    fn write(&mut self) -> Result<(), Stop> {
        let readable = self.check_shape();
        let effort = self.settle_mode();
        self.scopes = self.policy.scopes(self.plan.mode);
        // Every parameter is read even after a refusal, so that the record shows all that was asked.
        let decided =
            Param::ALL.iter().map(|&param| self.decide(param, effort.as_ref().ok().and_then(Option::as_ref)));
        let decided = decided.fold(Ok(()), Result::and);
        readable.and(effort.map(drop)).and(decided)?;
        self.name_strays()?;
        self.apply_rewrites()?;
        self.compare_profiles();
        self.ask_for_usage();
        self.salt_cache()?;
        Ok(self.hold_to_strictness()?)
    }

    fn is_exact(&self) -> bool {
        self.policy.key.is_some_and(|key| key.exact)
    }

    /// Under any rule we must be certain of what the engine will read.
    fn is_ruled(&self) -> bool {
        !self.scopes.0.is_empty() || self.is_exact() || self.switch().is_some()
    }

    fn shadow(&self) -> Option<&Rules> {
        self.policy.model.map(|model| &model.shadow).filter(|shadow| !shadow.is_empty())
    }

    /// A refusal under a rule, and a warning otherwise.
    fn doubt(
        &mut self,
        code: WarningCode,
        field: &str,
        message: String,
        got: Option<&str>,
    ) -> Result<(), Failure> {
        if self.is_ruled() {
            let failure = Failure::about(Cause::InvalidValue, field, message);
            return Err(if let Some(got) = got { failure.got(got) } else { failure });
        }
        self.plan.warnings.push(code, field, message);
        Ok(())
    }

    fn check_shape(&mut self) -> Result<(), Failure> {
        for name in self.request.duplicates() {
            self.doubt(
                WarningCode::Duplicate,
                &name,
                format!("{name} is given more than once; send it once"),
                None,
            )?;
        }
        match self.request.unreadable_nest() {
            Some(nest) => {
                self.doubt(WarningCode::Unreadable, nest, format!("{nest} must be one object"), None)
            }
            None => Ok(()),
        }
    }

    fn ask_for_usage(&mut self) {
        let options = self.request.body.at("stream_options");
        let asked = self.request.body.at("stream_options.include_usage");
        let unasked = options.is_none_or(|options| options.kind() == Kind::Object)
            && asked.is_none_or(|asked| asked.bool() == Some(false));
        if self.route.usage_on_request && self.request.streams() && unasked {
            self.plan.edit("stream_options.include_usage", "true");
            self.plan.hides_usage = true;
        }
    }

    /// The client's own salt still keeps its cache apart from other clients'.
    fn salt_cache(&mut self) -> Result<(), Failure> {
        let Some(salt) = &self.policy.salt else { return Ok(()) };
        let own = self.request.body.at("cache_salt").map_or(Some([].as_slice().into()), Json::bytes);
        let Some(own) = own.filter(|_| self.route.salts) else {
            let message = format!(
                "{} takes no cache_salt of ours on {}",
                self.settings.dialect.engine, self.request.endpoint.path
            );
            return Err(Failure::about(Cause::Undeliverable, "cache_salt", message));
        };
        // Hex, because vLLM refuses some of base64's characters.
        self.plan.edit("cache_salt", quote(&blake3::hash(&[salt.as_bytes(), &own].concat()).to_hex()[..32]));
        Ok(())
    }

    fn hold_to_strictness(&self) -> Result<(), Failure> {
        let strict = self.policy.strict
            || self.policy.model.is_some_and(|model| model.strict)
            || self.policy.key.is_some_and(|key| key.strict);
        let refuse = |cause, warning: &Warning| Err(Failure::about(cause, &warning.field, &warning.message));
        for warning in self.plan.warnings.iter() {
            if self.is_exact() && warning.code.breaks_exactness() {
                return refuse(Cause::NotExact, warning);
            } else if strict && !self.policy.lenient && warning.code.is_about_client() {
                return refuse(Cause::Strict, warning);
            }
        }
        let changed = |(_, decision): &(Param, &ParamDecision)| {
            decision.source == Source::Client && decision.rewrite.is_some()
        };
        match self.plan.params.iter().find(changed).filter(|_| self.is_exact()) {
            Some((param, ParamDecision { effective: Some(runs), .. })) => {
                let message =
                    format!("this key is exact, and the engine would run {param} as {runs}; send that");
                Err(Failure::about(Cause::NotExact, param, message))
            }
            _ => Ok(()),
        }
    }
}

impl From<Failure> for Stop {
    fn from(failure: Failure) -> Self {
        Self::Refused(failure)
    }
}

#[cfg(test)]
mod tests;
