//! Fields that choose weights, replace the prompt or control the engine.

use serde_json::{Value as Tree, json};

use super::*;
use crate::core::engine::NumberedAdapters;

const CHAT: &str = "/v1/chat/completions";
const GENERATE: &str = "/generate";
const RESPONSES: &str = "/v1/responses";
const SMALL_B: &str = "[models.m]\n[models.'m:b']\nclamp.max_tokens = { max = 5 }\n";
const ARMS: &str =
    "[models.m]\n[experiments.e]\nunit = ['body:user']\narms.a.served_as = 'm:a'\narms.b.served_as = 'm:b'\n";

/// One backend, with the adapters `a` and `b`, or 0 and 1 on llama.cpp.
fn engine_with_adapters(engine: &str) -> BackendView {
    let mut settings = EngineSettings::new(Arc::new(Dialect::of(engine.parse().unwrap())), None);
    let names: &[&str] = if engine == "sglang" { &["m", "m:a", "m:b"] } else { &["m"] };
    settings.numbered_adapters = (engine == "llama_cpp").then(|| NumberedAdapters::of(&[0.0, 1.0]));
    let mut info = BackendInfo::assumed(settings);
    info.profile.models = Some(Arc::new(ModelList::new(names.iter().map(|&name| name.into()).collect())));
    BackendView { info: Some(info.into()), ..backend("p1", engine, "m", UP) }
}

/// Returns the summary and the body that is sent, or the refusal. A key named `k` is the caller.
fn run(config: &str, engine: &str, path: &str, body: Tree) -> Result<(Arc<PlanSummary>, Tree), Failure> {
    let config = Arc::new(parse(&format!("{config}\n{POOLS}")).unwrap());
    let head = Request::post(path).body(()).unwrap().into_parts().0;
    let credentials =
        if config.keys.is_empty() { Credentials::InHeaders } else { Credentials::KeyName("k".into()) };
    let endpoint = find_endpoint(&config, &head.method, path).unwrap();
    let request = ParsedRequest::parse(head, endpoint, credentials, body.to_string().into()).unwrap();
    let fleet = Arc::new(FleetView::new(ActiveConfig::new(config), [engine_with_adapters(engine)]));
    let inputs = PlanInputs { digest: &|bytes| format!("{bytes:x?}"), ..PlanInputs::default() };
    let plan = plan(&fleet, &request, inputs).map_err(|rejection| rejection.failure)?;
    let selection = plan.select(Constraints::default()).ok_or_else(|| plan.rejection(&request).failure)?;
    let edited = selection.sampling.body(request.body().unwrap());
    Ok((
        plan.summary.clone(),
        edited.map_or(body, |edited| serde_json::from_slice(&edited.into_vec()).unwrap()),
    ))
}

/// Returns the served model and the body that is sent.
fn served(config: &str, engine: &str, path: &str, body: Tree) -> (String, Tree) {
    let (summary, sent) = run(config, engine, path, body).unwrap();
    (summary.served_model.clone().unwrap(), sent)
}

fn refusal(config: &str, engine: &str, path: &str, body: Tree) -> (Cause, String) {
    let failure = run(config, engine, path, body).err().unwrap();
    (failure.cause, failure.param.unwrap())
}

fn key_for(models: &str) -> String {
    format!("[models.m]\n[keys.k]\nsecrets = ['env:K']\nmodels = {models}\n")
}

#[test]
fn an_adapter_in_a_field_gets_that_adapters_rules_and_name() {
    let body = json!({"model": "m", "lora_path": "b", "max_tokens": 900});
    assert_eq!(
        served(SMALL_B, "sglang", CHAT, body),
        ("m:b".into(), json!({"model": "m", "lora_path": "b", "max_tokens": 5}))
    );
    let (name, sent) = served(SMALL_B, "sglang", GENERATE, json!({"lora_path": ["b", "b"]}));
    assert_eq!((&*name, &sent["sampling_params"]["max_new_tokens"]), ("m:b", &json!(5)));
    let rules = "[models.m]\n[models.'m:1']\nforce.top_k = 3";
    let (name, sent) =
        served(rules, "llama_cpp", CHAT, json!({"model": "m", "lora": [{"id": 1, "scale": 1.0}]}));
    assert_eq!((&*name, &sent["top_k"]), ("m:1", &json!(3)));
}

#[test]
fn the_field_chooses_nothing_where_it_is_empty_or_the_engine_does_not_read_it() {
    for (engine, path, field) in
        [("vllm", CHAT, json!("b")), ("sglang", RESPONSES, json!("b")), ("sglang", CHAT, json!([null]))]
    {
        assert_eq!(served(SMALL_B, engine, path, json!({"model": "m", "lora_path": field})).0, "m");
    }
}

#[test]
fn a_key_reaches_only_its_own_weights() {
    let only_a = key_for("['m:a']");
    for (path, body) in [
        (GENERATE, json!({"model": "m:a", "lora_path": "b"})),
        (GENERATE, json!({"lora_path": ["a", "b"]})),
        (GENERATE, json!({"lora_path": ["a", null]})),
        ("/classify", json!({"model": "m:a", "lora_path": "b"})),
        ("/v1/embeddings", json!({"model": "m:a", "lora_path": "b"})),
    ] {
        assert_eq!(refusal(&only_a, "sglang", path, body), (Cause::ModelForbidden, "lora_path".into()));
    }
    assert_eq!(served(&only_a, "sglang", CHAT, json!({"model": "m", "lora_path": "a"})).0, "m:a");
    let only_0 = key_for("['m:0']");
    for (path, body) in [
        (CHAT, json!({"model": "m:0", "lora": [{"id": 1, "scale": 1}]})),
        (CHAT, json!({"model": "m", "lora": [{"id": 0, "scale": 0}]})),
        (RESPONSES, json!({"model": "m:0", "extra_params": {"lora": [{"id": 1, "scale": 1}]}})),
    ] {
        assert_eq!(refusal(&only_0, "llama_cpp", path, body).0, Cause::ModelForbidden);
    }
}

#[test]
fn adapters_may_be_mixed_unless_one_has_rules_of_its_own() {
    let batch = json!({"model": "m", "lora_path": ["b", "a"]});
    assert_eq!(served("[models.m]", "sglang", GENERATE, batch.clone()), ("m:a+b".into(), batch.clone()));
    assert_eq!(served("", "sglang", GENERATE, json!({"lora_path": ["a", null]})).0, "m:a+");
    assert_eq!(refusal(SMALL_B, "sglang", GENERATE, batch), (Cause::AgainstRule, "lora_path".into()));
    let ruled = "[models.m]\n[models.'m:1']";
    for (scale, name) in [(0, "m:none"), (1, "m:0")] {
        let body = json!({"model": "m", "lora": [{"id": 0, "scale": scale}, {"id": 1, "scale": 0}]});
        assert_eq!(served(ruled, "llama_cpp", CHAT, body.clone()), (name.into(), body));
    }
    let scaled = json!({"model": "m", "lora": [{"id": 0, "scale": 0.5}, {"id": 1, "scale": 1}]});
    assert_eq!(served("", "llama_cpp", CHAT, scaled.clone()), ("m:0@0.5+1".into(), scaled.clone()));
    assert_eq!(refusal("[models.m]\n[models.'m:0']", "llama_cpp", CHAT, scaled).0, Cause::AgainstRule);
}

#[test]
fn an_adapter_in_the_name_is_written_where_the_route_reads_it() {
    assert_eq!(served("", "sglang", GENERATE, json!({"model": "m:a"})).1["lora_path"], "a");
    assert_eq!(served("", "sglang", CHAT, json!({"model": "m:a"})).1, json!({"model": "m:a"}));
    assert_eq!(
        served("", "llama_cpp", CHAT, json!({"model": "m:1"})).1["lora"],
        json!([{"id": 1, "scale": 1}])
    );
    assert_eq!(
        served("[models.'*']\npool = 'p'", "llama_cpp", CHAT, json!({"model": "llama3:8b"})).1,
        json!({"model": "llama3:8b"})
    );
    let swapped = "[models.m]\n[models.'m:b']\nserved_as = 'm:a'";
    let body = json!({"model": "m", "lora_path": "b"});
    assert_eq!(served(swapped, "sglang", CHAT, body.clone()), ("m:a".into(), json!({"model": "m:a"})));
    assert_eq!(served(swapped, "sglang", GENERATE, body).1["lora_path"], "a");
}

#[test]
fn a_request_that_would_run_other_weights_than_it_names_is_refused() {
    for (engine, path, body, cause) in [
        ("sglang", RESPONSES, json!({"model": "m:a"}), Cause::Undeliverable),
        ("sglang", "/v1/rerank", json!({"model": "m:a"}), Cause::Undeliverable),
        ("sglang", CHAT, json!({"model": "m:a", "lora_path": "b"}), Cause::InvalidValue),
        ("sglang", CHAT, json!({"model": "m: b"}), Cause::InvalidValue),
        ("sglang", CHAT, json!({"model": "m", "lora_path": 7}), Cause::InvalidValue),
        ("llama_cpp", CHAT, json!({"model": "m:0+1"}), Cause::UnknownModel),
        ("llama_cpp", CHAT, json!({"model": "m:01"}), Cause::UnknownModel),
        ("llama_cpp", CHAT, json!({"model": "m", "lora": ["0"]}), Cause::InvalidValue),
        ("llama_cpp", "/v1/messages", json!({"model": "m:0"}), Cause::Undeliverable),
        ("llama_cpp", CHAT, json!({"model": "m:2"}), Cause::UnknownModel),
        ("llama_cpp", CHAT, json!({"model": "m", "lora": [{"id": 2, "scale": 1}]}), Cause::UnknownModel),
    ] {
        assert_eq!(refusal("[models.m]", engine, path, body.clone()).0, cause, "{body}");
    }
}

#[test]
fn numbered_adapters_are_listed_under_the_clients_name_for_their_base() {
    for (models, expected) in
        [("", ["m", "m:0", "m:1"]), ("[models.n]\nserved_as = 'm'", ["n", "n:0", "n:1"])]
    {
        let config = Arc::new(parse(&format!("{POOLS}{models}")).unwrap());
        let fleet = FleetView::new(ActiveConfig::new(config), [engine_with_adapters("llama_cpp")]);
        let list = answer_models(&fleet, Caller::default(), "/v1/models").unwrap().unwrap();
        assert_eq!(Vec::from_iter(list["data"].as_array().unwrap().iter().map(|card| &card["id"])), expected);
    }
}

#[test]
fn a_second_colon_leads_to_no_other_weights() {
    for (engine, path, entry, model) in [
        ("sglang", GENERATE, "m:a", "m:a:b"),
        ("sglang", GENERATE, "m:a", "m:a:"),
        ("llama_cpp", CHAT, "m:0", "m:0:1"),
        ("llama_cpp", CHAT, "m:0", "m:0:x"),
    ] {
        let config = format!("[models.'{entry}']\npool = 'p'");
        assert_eq!(refusal(&config, engine, path, json!({"model": model})).0, Cause::InvalidValue, "{model}");
    }
    let body = json!({"model": "fast", "lora_path": "b"});
    assert_eq!(refusal("[models.fast]\nserved_as = 'm:a'", "sglang", GENERATE, body).0, Cause::InvalidValue);
}

#[test]
fn an_empty_field_is_not_merged_over_the_adapter_in_the_name() {
    let sent = served("", "llama_cpp", RESPONSES, json!({"model": "m:0", "extra_params": {"lora": []}})).1;
    assert_eq!((&sent["extra_params"], &sent["lora"][0]["id"]), (&json!({}), &json!(0)));
}

#[test]
fn an_arm_on_the_adapter_that_runs_by_default_is_like_an_arm_on_the_base() {
    let reason = |adapter: &str| {
        let arms = ARMS.replace("m:a", "m").replace("m:b", adapter);
        run(&arms, "llama_cpp", CHAT, json!({"model": "m", "user": 1})).unwrap().0.experiments["e"].reason
    };
    assert_eq!(
        [reason("m:0"), reason("m:1")],
        [experiment::EnrolmentReason::Hashed, experiment::EnrolmentReason::ArmsAlike]
    );
}

#[test]
fn two_adapter_arms_differ_in_the_engine_or_the_request_is_not_enrolled() {
    let mut arms = std::collections::BTreeSet::new();
    for user in 0..16 {
        let body = json!({"model": "m", "user": user});
        let (summary, sent) = run(ARMS, "sglang", GENERATE, body.clone()).unwrap();
        let arm = summary.experiments["e"].arm.clone().unwrap();
        assert_eq!(sent["lora_path"], arm);
        arms.insert(arm);
        let (summary, sent) = run(ARMS, "sglang", RESPONSES, body.clone()).unwrap();
        assert_eq!(
            (summary.experiments["e"].reason, sent),
            (experiment::EnrolmentReason::Undeliverable, body)
        );
    }
    assert_eq!(arms.len(), 2);
}

#[test]
fn a_clients_own_adapter_does_not_run_in_a_control_arm() {
    let control = ARMS.replace("arms.a.served_as = 'm:a'", "arms.a = {}");
    for user in 0..16 {
        let (summary, _) =
            run(&control, "sglang", CHAT, json!({"model": "m", "lora_path": "b", "user": user})).unwrap();
        assert_eq!((&summary.experiments["e"].arm, summary.served_model.as_deref()), (&None, Some("m:b")));
    }
}

#[test]
fn a_closed_control_is_refused_until_the_operator_allows_it_by_name() {
    let peer = json!({"remote_host": "127.0.0.1"});
    for (engine, path, field, body) in [
        ("vllm", CHAT, "kv_transfer_params", json!({"kv_transfer_params": peer})),
        ("vllm", CHAT, "kv_transfer_params", json!({"vllm_xargs": {"kv_transfer_params": peer}})),
        ("sglang", CHAT, "bootstrap_host", json!({"bootstrap_host": "127.0.0.1"})),
        ("sglang", GENERATE, "routed_dp_rank", json!({"routed_dp_rank": 0})),
        (
            "sglang",
            GENERATE,
            "supernode_peer",
            json!({"sampling_params": [{"custom_params": {"supernode_peer": "a"}}]}),
        ),
    ] {
        let failure = run("pass_fields = ['bootstrap_port']", engine, path, body.clone()).err().unwrap();
        assert!(
            failure.cause == Cause::AgainstRule
                && failure.message.contains(&format!("add {field} to pass_fields"))
        );
        assert_eq!(served(&format!("pass_fields = ['{field}']"), engine, path, body.clone()).1, body);
    }
    assert!(run("", "vllm", CHAT, json!({"kv_transfer_params": {}, "bootstrap_host": null})).is_ok());
    assert!(parse("pass_fields = ['temperature']").unwrap_err().to_string().contains("kv_transfer_params"));
}

#[test]
fn a_field_that_replaces_the_prompt_enters_its_digest() {
    let digest = |fields: Tree| {
        let mut body = json!({"messages": [{"role": "user", "content": "Hi"}]});
        body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        run("pass_fields = ['kv_transfer_params']", "vllm", CHAT, body)
            .unwrap()
            .0
            .prompt_digest
            .clone()
            .unwrap()
    };
    let ids = |id: u32| digest(json!({"kv_transfer_params": {"prompt_token_ids": [id]}}));
    assert_eq!(digest(json!({"kv_transfer_params": {"remote_port": 1}})), digest(json!({})));
    assert!(ids(1) != ids(2) && ids(1) != digest(json!({})));
}
