mod batches;
mod cached_plans;
mod conformance;
mod field_reports;
mod forgotten_defaults;
mod modes;
mod overrides;
mod rule_bypasses;
mod verbs;

use std::sync::Arc;

use serde_json::{Value as Tree, json};

use super::{PlanCache, RequestBody, RuleContext, SamplingPlan};
use crate::core::config::Config;
use crate::core::engine::{Defaults, Dialect, Endpoint, EngineSettings};
use crate::core::wire::edit::Edited;

const CHAT: &str = "/v1/chat/completions";
const THINKING_DEFAULTS: &str = r#"{"temperature":0.6,"top_p":0.95,"top_k":20}"#;
/// Every engine's routes that generate.
const ROUTES: [(&str, &str); 15] = [
    ("vllm", CHAT),
    ("vllm", "/v1/completions"),
    ("vllm", "/v1/responses"),
    ("vllm", "/v1/messages"),
    ("vllm", "/inference/v1/generate"),
    ("sglang", CHAT),
    ("sglang", "/v1/completions"),
    ("sglang", "/v1/responses"),
    ("sglang", "/v1/messages"),
    ("sglang", "/generate"),
    ("llama_cpp", CHAT),
    ("llama_cpp", "/v1/completions"),
    ("llama_cpp", "/v1/responses"),
    ("llama_cpp", "/v1/messages"),
    ("llama_cpp", "/completion"),
];

/// The model `m` under some rules, on some engine and route.
struct Case {
    config: Arc<Config>,
    settings: EngineSettings,
    endpoint: &'static Endpoint,
}

/// A plan as its record shows it, with the body that would be sent.
#[derive(Debug, PartialEq)]
struct Planned {
    tree: Tree,
    body: String,
}

/// Returns a case on vLLM chat. `rules` go under `[models.m]`; a key named `k` is the caller.
fn under(rules: &str) -> Case {
    let config = crate::core::config::tests::parse(&format!("[models.m]\n{rules}"))
        .unwrap_or_else(|error| panic!("{error}"));
    Case {
        config: config.into(),
        settings: settings("vllm", Some("{}")),
        endpoint: Endpoint::find(CHAT).unwrap(),
    }
}

fn settings(engine: &str, defaults: Option<&str>) -> EngineSettings {
    let declared = defaults.map(|text| Defaults::declared(text).unwrap());
    EngineSettings::new(Arc::new(Dialect::of(engine.parse().unwrap())), declared.as_ref())
}

impl Case {
    fn on(self, engine: &str, path: &str) -> Self {
        Self { settings: settings(engine, Some("{}")), endpoint: Endpoint::find(path).unwrap(), ..self }
    }

    fn with_defaults(self, defaults: Option<&str>) -> Self {
        Self { settings: settings(&self.settings.dialect.engine.to_string(), defaults), ..self }
    }

    fn rule_context(&self) -> RuleContext<'_> {
        RuleContext {
            model: self.config.models.get("m"),
            key: self.config.keys.get("k"),
            ..RuleContext::default()
        }
    }

    /// Puts `fields` where this route keeps its parameters, with a limit where it needs one.
    fn ask(&self, mut fields: Tree) -> Planned {
        if self.endpoint.path == "/v1/messages" && fields.get("max_tokens").is_none() {
            fields["max_tokens"] = 9.into();
        }
        self.send(
            &if self.endpoint.nest.is_some() { json!({"sampling_params": fields}) } else { fields }
                .to_string(),
        )
    }

    fn send(&self, body: &str) -> Planned {
        self.send_under(&self.rule_context(), body)
    }

    fn send_under(&self, context: &RuleContext, body: &str) -> Planned {
        let request = RequestBody::read(self.endpoint, body.as_bytes()).unwrap();
        let planned = Planned::of(&SamplingPlan::new(&request, context, &self.settings), &request);
        // So every case here also shows that a request's skeleton gets the request's plan.
        let (plans, settings) = (PlanCache::default(), Arc::new(self.settings.clone()));
        let cached = RuleContext { plans: Some(&plans), ..context.clone() }.plan(&request, &settings);
        assert_eq!(Planned::of(&cached, &request), planned);
        planned
    }
}

impl Planned {
    fn of(plan: &SamplingPlan, request: &RequestBody) -> Self {
        let refusal = plan
            .refusal
            .as_ref()
            .map(|refusal| json!({"code": refusal.cause, "param": refusal.param, "told": refusal.told()}));
        let tree = json!({"params": plan.params, "warnings": plan.warnings, "mode": plan.mode, "edits": plan.edited,
            "sampling": plan.params.sampling(), "refusal": refusal, "has_mode": plan.has_mode, "hides_usage": plan.hides_usage, "header": plan.params.header()});
        Self {
            tree,
            body: String::from_utf8(plan.body(request).map_or(request.bytes.into(), Edited::into_vec))
                .unwrap(),
        }
    }

    fn param(&self, name: &str) -> &Tree {
        assert!(self.tree["refusal"].is_null(), "{}", self.tree["refusal"]);
        &self.tree["params"][name]
    }

    fn effective(&self, name: &str) -> Option<&Tree> {
        self.param(name).get("effective")
    }

    fn number(&self, name: &str) -> f64 {
        self.effective(name).and_then(Tree::as_f64).unwrap_or_else(|| panic!("{name}: {}", self.param(name)))
    }

    fn sent(&self) -> Tree {
        assert!(self.tree["refusal"].is_null(), "{}", self.tree["refusal"]);
        serde_json::from_str(&self.body).unwrap()
    }

    /// Returns each warning as `code field`.
    fn warnings(&self) -> Vec<String> {
        let text = |warning: &Tree, key: &str| warning[key].as_str().unwrap().to_owned();
        self.tree["warnings"]
            .as_array()
            .unwrap()
            .iter()
            .map(|warning| format!("{} {}", text(warning, "code"), text(warning, "field")))
            .collect()
    }

    /// Returns the refusal as `code param: message`, or an empty string.
    fn refusal(&self) -> String {
        let part = |key: &str| self.tree["refusal"][key].as_str();
        part("code")
            .map(|code| format!("{code} {}: {}", part("param").unwrap_or_default(), part("told").unwrap()))
            .unwrap_or_default()
    }
}
