use std::path::Path;

use super::*;

pub mod generated;
mod identity;

/// Parses `text` where every variable holds its own name and every file its own path, so that
/// `generation_config` can be inline JSON.
pub fn parse(text: &str) -> Result<Config, ConfigError> {
    let outside = Outside {
        folder: Path::new(""),
        file: &|path| Ok(path.display().to_string()),
        variable: &|name| (name != "UNSET" && name != pools::MEASURE_VARIABLE).then(|| name.to_owned()),
        on_absent_secret: None,
    };
    Config::parse("gateway.toml", text, &outside, &Overrides::default())
}

#[test]
fn an_error_shows_file_line_and_the_nearest_key() {
    let error = parse("[models.m]\nserved_as = 'x'\nforse = { top_k = 1 }\n").unwrap_err().to_string();
    assert!(error.contains("unknown key `forse`; did you mean `force`?"), "{error}");
    assert!(error.contains("gateway.toml:3:1") && error.contains("forse = { top_k = 1 }"), "{error}");
}

#[test]
fn each_error_is_named_at_its_line() {
    for (text, line, says) in [
        ("[models.m]\nforce = { temprature = 1 }", 2, "did you mean `temperature`?"),
        ("[models.m]\nforce = { max_completion_tokens = 1 }", 2, "write `max_tokens`"),
        ("[models.m]\nforce = { top_p = 1.5 }", 2, "top_p must be above 0 and at most 1"),
        ("[models.m]\ndefault = { temperature = nan }", 2, "temperature must be a number"),
        ("[models.m]\ndefault = { top_k = 'many' }", 2, "top_k must be a whole number"),
        ("[models.m]\nclamp = { stop = { max = 1 } }", 2, "stop is not a number"),
        ("[models.m]\nclamp = { n = 4 }", 2, "write bounds like"),
        ("[models.m]\nclamp = { n = { min = 4, max = 2 } }", 2, "min is above max"),
        ("[models.m]\nclamp = { top_k = { max = 0 } }", 2, "means no limit"),
        ("[models.m]\nclamp = { top_p = { min = 1.5 } }", 2, "nothing is within"),
        ("[models.m]\nforce = { seed = '99999999999999999999999' }", 2, "seed must be a whole number"),
        ("[models.m]\nforbid = ['logitbias']", 2, "did you mean `logit_bias`?"),
        ("[models.m]\npreset = 'qwen-3'", 2, "did you mean `qwen3`?"),
        ("[models.m]\nmode = 'nonthinking'", 2, "did you mean `non_thinking`?"),
        ("[models.m]\npreset = 'gpt-oss'\nmode = 'non_thinking'", 3, "always thinking"),
        ("[pools.gpu]\nbackends = ['a:1']\n[models.m]\npool = 'gpus'", 4, "did you mean `gpu`?"),
        ("[pools.a]\nbackends = []", 1, "has no backends"),
        ("[pools.a]\nbackends = ['a:1', 'http://a:1/v1']", 1, "listed twice"),
        ("[pools.a]\nbackends = ['a:1']\nengine = 'tgi'", 3, "unknown engine"),
        ("[pools.a]\nbackends = ['a:1']\ncheck_every = '5'", 3, "like \"5s\""),
        ("[pools.a]\nbackends = ['a:1']\ngeneration_config = '{\"top_k\":\"x\"}'", 3, "its top_k is not"),
        ("[models.Qwen2.5-7B]", 1, "needs quotes: [models.\"Qwen2.5-7B\"]"),
        ("[models.llama-3.1.thinking]\r\n", 1, "needs quotes: [models.\"llama-3.1\".thinking]"),
        ("\n[models.Qwen/Qwen3] # ours", 2, "needs quotes: [models.\"Qwen/Qwen3\"]"),
        ("[models.*]", 1, "needs quotes: [models.\"*\"]"),
        ("listen = “:80”", 1, "curly quotes"),
        ("strict\u{a0}= true", 1, "no-break space"),
        ("strict = 'yes'", 1, "expected a plain true or false"),
        ("[pools.a]\nbackends = 'a:1'", 2, "expected a list"),
        ("[limits]\nbodies = '1 MiB'", 2, "room for one body of 64 MiB"),
        ("[limits]\nconnections = 0", 2, "a whole number from 1"),
        ("[deadlines]\nread = 60", 2, "with its unit"),
        ("[keys.a]\nsecrets = ['env:K']\nburst = 5", 3, "burst goes with a rate"),
        ("[tls]\nkey = 'a.pem'", 2, "needs both certificate and key"),
        ("[tls]\ntrust = 'a.pem'", 2, "holds no certificate"),
        ("pass_paths = ['/v1/completions']", 1, "cannot be made ungoverned"),
        ("root_path = '/llm'\npass_paths = ['/llm/version']", 2, "write /version"),
        ("root_path = 'llm'", 1, "a prefix like /llm"),
        ("root_path = '/llm/'", 1, "no slash at its end"),
        ("root_path = '/a/../b'", 1, "a prefix like /llm"),
        ("root_path = '/%6clm'", 1, "a prefix like /llm"),
        ("root_path = '/v1/models'", 1, "names a model"),
        ("[keys.a]\nsecrets = ['env:UNSET']", 2, "UNSET is not set"),
        ("[keys.a]\nsecrets = ['env:K']\n[keys.b]\nsecrets = ['env:K']", 3, "share a secret"),
    ] {
        let error = parse(text).unwrap_err();
        assert!(error.message.contains(says) && error.line == Some(line), "{text}\n{error}");
    }
}

#[test]
fn a_value_outside_a_clamp_of_any_scope_is_an_error() {
    let key = "[keys.k]\nsecrets = ['env:K']\nclamp = { max_tokens = { max = 100 } }\n";
    for text in [
        "[models.m]\nforce = { top_k = 0 }\nclamp = { top_k = { max = 50 } }",
        "[models.m]\nclamp = { temperature = { max = 0.5 } }\nthinking.default = { temperature = 0.6 }",
        "[models.m]\npreset = 'qwen3'\nclamp = { top_p = { max = 0.9 } }",
        &format!("{key}[models.m]\ndefault = {{ max_tokens = 1024 }}"),
    ] {
        assert!(parse(text).unwrap_err().message.contains("is outside the"), "{text}");
    }
    let apart = format!("{key}[models.m]\nclamp = {{ max_tokens = {{ min = 200 }} }}");
    assert!(parse(&apart).unwrap_err().message.contains("leave no value"));
    parse(&format!("{key}default = {{ max_tokens = 50 }}\n[models.m]\ndefault = {{ max_tokens = 1024 }}"))
        .unwrap();
}

#[test]
fn a_secret_typed_into_the_file_is_not_repeated() {
    for text in [
        "[keys.a]\nsecrets = ['hunter2']",
        "[keys.a]\nsecrets = [\n  'hunter2',\n]",
        "[keys.a]\nsecrets = 'hunter2'",
        "[pools.a]\nbackends = ['http://me:hunter2@a:1']",
        "[pools.a]\nbackends = ['a:1']\napi_key = 'hunter2'",
        "[pools.a]\nbackends = ['me:hunter2@a:1']",
        "[pools.a]\nbackends = ['a:1/v1?k=hunter2']",
        "[pools.a]\nAPI-KEY = 'hunter2'",
        "admin_token = 'hunter2'",
        "admin_token = hunter2",
        "admin_token: hunter2",
        "keys = [\n  'hunter2',\n]",
        "keys.a = 'hunter2'",
        "[keys]\na = 'hunter2'",
        "[keys.a]\nkey = 'hunter2'",
        "[audit]\nsecret = 'hunter2'",
        "[tls]\ncertificate = '''\n-----BEGIN PRIVATE KEY-----\nhunter2\n-----END PRIVATE KEY-----'''",
    ] {
        let error = parse(text).unwrap_err().to_string();
        assert!(!error.contains("hunter2") && error.contains("gateway.toml:"), "{error}");
    }
}

#[test]
fn each_secret_finds_its_own_key_and_no_other_text_finds_any() {
    let config = parse("[keys.a]\nsecrets = ['env:OLD', 'env:NEW']\n[keys.b]\nsecrets = ['env:B']").unwrap();
    let names =
        ["OLD", "NEW", "B", "a", ""].map(|secret| config.key(secret.as_bytes()).map(|(name, _)| name));
    assert_eq!(names, [Some("a"), Some("a"), Some("b"), None, None]);
}

#[test]
fn an_adapter_falls_under_its_base_and_the_rest_under_the_star() {
    let config = parse("[models.base]\n[models.'base:own']\n[models.'*']").unwrap();
    let entry = |name| config.model(name).unwrap().0;
    assert_eq!([entry("base:lora"), entry("base:own"), entry("other")], ["base", "base:own", "*"]);
}

fn experiment_on(name: &str, model: &str, arms: [&str; 2]) -> String {
    let [a, b] = arms;
    format!("[experiments.{name}]\nmodels = ['{model}']\nunit = ['key']\narms = {{ a.{a}, b.{b} }}\n")
}

#[test]
fn an_experiment_on_an_adapter_falls_under_its_base_too() {
    let modes = experiment_on("e", "base:lora", ["mode = 'thinking'", "mode = 'non_thinking'"]);
    let config = parse(&format!("[models.base]\n[models.'*']\n{modes}")).unwrap();
    assert_eq!(["base", "*"].map(|name| config.models[name].switch.is_some()), [true, false]);
    parse(&format!("[models.base]\n{modes}")).unwrap();
}

#[test]
fn an_experiment_on_a_base_reaches_an_adapter_with_an_entry_of_its_own() {
    let modes = experiment_on("e", "base", ["mode = 'thinking'", "mode = 'non_thinking'"]);
    let config = parse(&format!("[models.base]\n[models.'base:own']\n[models.other]\n{modes}")).unwrap();
    assert_eq!(["base:own", "other"].map(|name| config.models[name].switch.is_some()), [true, false]);
}

#[test]
fn an_arm_on_an_adapter_is_held_to_the_clamp_of_a_key_for_its_base() {
    let key = "[keys.k]\nsecrets = ['env:K']\nmodels = ['base']\nclamp.top_k.max = 5\n";
    let arms = experiment_on("e", "base:lora", ["force.top_k = 1", "force.top_k = 9"]);
    assert!(
        parse(&format!("[models.base]\n{key}{arms}")).unwrap_err().message.contains("is outside the key's")
    );
}

#[test]
fn two_experiments_clash_only_on_a_model_that_both_cover() {
    let arms = ["force.top_k = 1", "force.top_k = 2"];
    let clash = |a, b| parse(&(experiment_on("one", a, arms) + &experiment_on("two", b, arms))).is_err();
    assert_eq!(
        [clash("q:8b", "q:32b"), clash("q:8b", "q"), clash("q", "q:8b"), clash("q", "q")],
        [false, true, true, true]
    );
}

#[test]
fn a_change_is_what_runs_differently() {
    let load = |port: u16, key: &str| {
        let outside = Outside {
            folder: "".as_ref(),
            file: &|_| Ok(key.into()),
            variable: &|_| None,
            on_absent_secret: None,
        };
        let text = format!("listen = '{port}'\npools.p = {{ backends = ['a:1'], api_key = 'file:k' }}");
        let flags = Overrides { listen: listen_address("9").ok(), ..Overrides::default() };
        Config::parse("", &text, &outside, &flags).unwrap()
    };
    assert_eq!(load(2, "new").changes_since(&load(1, "old")), ["pools.p.api_key: another secret"]);
}

#[test]
fn every_preset_loads_with_its_source_and_date() {
    for (name, preset) in Preset::all() {
        assert!(preset.origin.contains(", read 20") && !preset.origin.contains("from ,"), "{name}");
        parse(&format!("[models.m]\npreset = '{name}'")).unwrap();
    }
}

#[test]
fn the_docs_name_every_preset() {
    let page = include_str!("../../../docs/parameters.md");
    assert!(Preset::all().keys().all(|name| page.contains(&format!("`{name}`"))));
}

#[test]
fn mistakes_that_would_serve_wrongly_or_reveal_a_secret_are_named() {
    for (text, cause) in [
        ("listen = '1'\nadmin = '1'", "give each its own port"),
        ("audit.dir = '~/audit'", "only a shell expands"),
        ("pools.p = { backends = ['a'], dns = 'a:1' }", "only one of"),
        ("pools.p.dns = 'a'", "write a name and a port"),
        ("pools.p.dns = '10.0.0.1:8000'", "write a name and a port"),
        ("pools.p.dns = 'https://a'", "no certificate names"),
        ("pools.p.kubernetes.service = 'llm/vllm'", "the namespace has a key of its own"),
        ("pools.p.kubernetes = { service = 'a', port = 0 }", "the pods' port"),
    ] {
        assert!(parse(text).unwrap_err().message.contains(cause), "{text}");
    }
    let absent = Outside {
        folder: "".as_ref(),
        file: &|path| Err(format!("no {path:?}")),
        variable: &|_| None,
        on_absent_secret: None,
    };
    for (name, is_shown) in
        [("EVALS_KEY_2", true), ("/run/secrets/api-key", true), ("sk-a", false), ("Ab3dE6gH9jK2", false)]
    {
        for kind in ["env", "file"] {
            assert_eq!(
                secret::read_secret(&format!("{kind}:{name}"), &absent)
                    .unwrap_err()
                    .to_string()
                    .contains(name),
                is_shown,
                "{name}"
            );
        }
    }
}
