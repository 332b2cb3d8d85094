//! Generated configurations, for tests that compare with a naive reference or count work.

use std::sync::Arc;

use fastrand::Rng;

use super::parse;
use crate::core::config::Config;
use crate::core::engine::{Defaults, Dialect, EngineSettings};

/// Returns a configuration with the pool `p`, keys `k0`... without rules, and models `m0`... with one clamp.
pub fn many_alike(keys: usize, models: usize, more: &str) -> Config {
    let mut text = String::from("[pools.p]\nbackends = ['a:1']\n");
    for n in 0..models {
        text += &format!("[models.m{n}]\nclamp.top_k.max = 100\n");
    }
    for n in 0..keys {
        text += &format!("[keys.k{n}]\nsecrets = ['env:K{n}']\nconcurrency = 64\n");
    }
    parse(&(text + more)).unwrap()
}

/// Returns a valid configuration with the pools `p` and `q`, in which many keys and models share their rules.
pub fn random_config(rng: &mut Rng) -> Config {
    loop {
        if let Ok(config) = parse(&random_text(rng)) {
            return config;
        }
    }
}

pub fn random_settings(rng: &mut Rng) -> Arc<EngineSettings> {
    let engine = pick(rng, &["vllm", "vllm@0.28+speculative", "sglang", "llama_cpp"]);
    let defaults = pick(rng, &["", "{}", r#"{"temperature":0}"#, r#"{"top_k":20,"presence_penalty":1.5}"#]);
    let dialect = Arc::new(Dialect::of(engine.parse().unwrap()));
    Arc::new(EngineSettings::new(dialect, Defaults::declared(defaults).ok().as_ref()))
}

fn pick<'a>(rng: &mut Rng, choices: &[&'a str]) -> &'a str {
    choices[rng.usize(..choices.len())]
}

fn random_text(rng: &mut Rng) -> String {
    const RULES: [&str; 8] = [
        "",
        "strict = true",
        "force.temperature = 0",
        "force.temperature = 0.001",
        "force.min_p = 0.1",
        "default.min_p = 0.05",
        "clamp.top_k.max = 50",
        "force.bad_words = ['a']",
    ];
    const MODES: [&str; 6] =
        ["", "", "", "preset = 'qwen3'", "mode = 'non_thinking'", "switch = { effort = 'low' }"];
    const ARMS: [[&str; 3]; 7] = [
        ["force.temperature = 0", "force.temperature = 1", "force.temperature = 0.5"],
        ["force.top_p = 0.5", "force.top_p = 0.9", ""],
        ["force.top_k = 1", "force.top_k = 40", "force.top_k = 20"],
        ["force.min_p = 0.2", "", "force.min_p = 0.1"],
        ["mode = 'thinking'", "mode = 'non_thinking'", ""],
        ["served_as = 'a'", "", "served_as = 'b'"],
        ["pool = 'p'", "pool = 'q'", ""],
    ];
    let mut text = String::from("[pools.p]\nbackends = ['a:1']\n[pools.q]\nbackends = ['b:1']\n");
    let model_rules = [(); 2].map(|()| format!("{}\n{}", pick(rng, &RULES), pick(rng, &MODES)));
    for name in ["a", "b", "c", "a:x", "*"] {
        let pool = pick(rng, &["", "pool = 'p'", "pool = 'p'", "pool = 'q'"]);
        let served_as = pick(rng, &["", "", "served_as = 'a'"]);
        text += &format!("[models.'{name}']\n{pool}\n{served_as}\n{}\n", model_rules[rng.usize(..2)]);
    }
    let key_rules = ["", pick(rng, &RULES), pick(rng, &RULES), "exact = true"];
    for n in 0..4 {
        let models = pick(rng, &["", "models = ['a']", "models = ['b', 'a:x']"]);
        text += &format!("[keys.k{n}]\nsecrets = ['env:K{n}']\n{models}\n{}\n", pick(rng, &key_rules));
    }
    for n in 0..3 {
        // `d` and `e` both fall under "*", so experiments on them meet there and may set the same parameter.
        let models = pick(rng, &["", "", "models = ['a', 'b']", "models = ['b:y', 'd']", "models = ['e']"]);
        let keys = pick(rng, &["", "", "keys = ['k0', 'k1']", "keys = ['k1', 'k2', 'k3']"]);
        let more = pick(rng, &["", "", "aa = true", "isolate_cache = true", "surfaces = ['messages']"]);
        text += &format!("[experiments.e{n}]\nunit = ['key']\n{models}\n{keys}\n{more}\n");
        let arms = ARMS[rng.usize(..ARMS.len())];
        for (arm, sets) in arms.iter().take(rng.usize(2..=3)).enumerate() {
            text += &format!("[experiments.e{n}.arms.a{arm}]\n{sets}\n");
        }
    }
    text
}
