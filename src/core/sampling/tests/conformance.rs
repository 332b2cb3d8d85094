//! Compares our effective values with what real engines resolved, row by row.

use std::sync::Arc;

use serde_json::{Map, Value as Tree, json};

use crate::core::engine::{Cap, Defaults, Dialect, Endpoint, Engine, EngineSettings, Evidence, Param, Value};
use crate::core::sampling::{Action, RequestBody, RuleContext, SamplingPlan};
use crate::core::wire::json::Json;

const FILES: [&str; 7] =
    ["vllm", "vllm-rust", "vllm-older", "sglang", "sglang-rust", "sglang-0.5.15", "llamacpp"];

struct CapturedRow {
    file: &'static str,
    row: Tree,
    body: String,
    endpoint: &'static Endpoint,
}

/// Returns every row but those of the routes that the gateway closes.
fn rows() -> Vec<CapturedRow> {
    let mut rows = Vec::new();
    for file in FILES {
        let path = format!("{}/tests/captures/effective/{file}.jsonl.zst", env!("CARGO_MANIFEST_DIR"));
        let text = String::from_utf8(zstd::decode_all(std::fs::File::open(path).unwrap()).unwrap()).unwrap();
        for line in text.lines() {
            let request = Json::parse(line.as_bytes()).unwrap().at("request").unwrap();
            let body = request.str().map_or_else(|| request.raw().to_owned(), |text| text.into_owned());
            let row: Tree = serde_json::from_str(line).unwrap();
            rows.extend(Endpoint::find(row["route"].as_str().unwrap()).map(|endpoint| CapturedRow {
                file,
                row,
                body,
                endpoint,
            }));
        }
    }
    rows
}

impl CapturedRow {
    fn engine(&self) -> Engine {
        let rust = if self.file.ends_with("rust") { "+rust" } else { "" };
        format!("{}@{}{rust}", self.row["engine"].as_str().unwrap(), self.row["version"].as_str().unwrap())
            .parse()
            .unwrap()
    }

    /// Returns the settings that the gateway would hold had it been told how the server was started.
    fn settings(&self, dialect: Arc<Dialect>) -> EngineSettings {
        let given = &self.row["server_defaults"];
        let object = |tree: &Tree| tree.as_object().cloned().unwrap_or_default();
        let read = |map: Map<String, Tree>| Defaults::declared(&Tree::from(map).to_string()).unwrap();
        let mut model = object(match given["generation_config"].as_str() {
            None => &given["model"],
            Some("auto") => &given["model_generation_config"],
            Some(_) => &given["folder_generation_config"],
        });
        model.extend(object(&given["override"]));
        let mut preferred = Defaults::unset(Evidence::Declared);
        for flag in given["flags"].as_array().into_iter().flat_map(|flags| flags.chunks(2)) {
            match (flag[0].as_str().unwrap(), flag[1].as_str().unwrap()) {
                ("--sampling-defaults", _) => model.clear(),
                ("--preferred-sampling-params", text) => preferred = Defaults::declared(text).unwrap(),
                (name, value) => drop(model.insert(name[2..].replace('-', "_"), value.parse().unwrap())),
            }
        }
        let cap = [&given["override"], &given["folder_generation_config"]]
            .iter()
            .find_map(|flags| flags["max_new_tokens"].as_u64());
        let context = self.row["max_model_len"].as_u64().or(Some(4096));
        EngineSettings {
            preferred,
            cap: cap.map_or(Cap::None, Cap::At),
            context,
            ..EngineSettings::new(dialect, Some(&read(model)))
        }
    }

    fn prompt_tokens(&self) -> Option<u64> {
        self.row["prompt_tokens"].as_u64().or(self.row["effective"]["prompt_tokens"].as_u64())
    }

    /// Returns the engine's value as a record would show it, worked out without our tables, if the row has it.
    fn ran(&self, param: Param) -> Option<Tree> {
        let ran = &self.row["effective"];
        let held = |names: &[&str]| names.iter().find_map(|name| ran.get(name)).cloned();
        let (sglang, llama) = (self.file.starts_with("sglang"), self.file == "llamacpp");
        let asked = Json::parse(self.body.as_bytes()).unwrap();
        let asked = asked.at("temperature").or(asked.at("sampling_params.temperature")).and_then(Json::f64);
        // SGLang holds greedy as temperature 1 with top_k 1.
        let greedy = ran["temperature"].as_f64()? <= 0.0
            || sglang && ran["top_k"] == 1 && asked.is_some_and(|asked| asked <= 1e-6);
        Some(match param {
            Param::Temperature | Param::TopK | Param::MinP if greedy => json!(0),
            Param::TopP if greedy => json!(1),
            Param::TopK => {
                json!(ran["top_k"].as_i64().filter(|&k| k > 0 && !(sglang && k == 1 << 30)).unwrap_or(0))
            }
            Param::Seed if llama && ran["seed"] == u32::MAX => Tree::Null,
            // This front end, like vLLM's, splits n above the scheduler, where the row does not see it.
            Param::N if self.file == "sglang-rust" && self.body.contains("\"n\"") => return None,
            Param::MaxTokens if llama && ran["max_tokens"] == -1 => Tree::Null,
            Param::MaxTokens if llama && ran["max_tokens"] == 0 => self.row["completion_tokens"].clone(),
            _ => held(&param.spellings().collect::<Vec<_>>())?,
        })
    }

    fn agrees(&self, param: Param, ours: &Value, ran: &Tree, context: Option<u64>) -> bool {
        match (ours, ran.as_f64()) {
            (Value::Off, Some(limit)) if param == Param::MaxTokens => {
                // SGLang 0.5 keeps two tokens of the context back.
                let room = (context.unwrap() - self.prompt_tokens().unwrap()) as f64;
                limit == room || self.file == "sglang-0.5.15" && limit == room - 2.0
            }
            (Value::Number(ours), Some(ran)) => *ours as f32 == ran as f32,
            (ours, _) => json!(ours) == *ran,
        }
    }
}

#[derive(Default)]
struct Comparison {
    values: usize,
    stated: usize,
    edited: usize,
    wrong: Vec<String>,
}

fn comparison(defaults_given: bool) -> Comparison {
    let mut comparison = Comparison::default();
    let mut dialect = Arc::new(Dialect::of("openai".parse().unwrap()));
    // A row of beam search shows its first inner step, not the request.
    for row in
        rows().iter().filter(|row| row.row["effective"].is_object() && !row.body.contains("use_beam_search"))
    {
        if dialect.engine != row.engine() {
            dialect = Arc::new(Dialect::of(row.engine()));
        }
        let told = row.settings(dialect.clone());
        let settings = if defaults_given {
            told
        } else {
            EngineSettings {
                cap: told.cap,
                context: told.context,
                ..EngineSettings::new(dialect.clone(), None)
            }
        };
        let request = RequestBody::read(row.endpoint, row.body.as_bytes()).unwrap();
        let mut plan = SamplingPlan::new(&request, &RuleContext::default(), &settings);
        let place = format!("{} {} {}", row.file, row.endpoint.path, row.body);
        if let Some(refusal) = &plan.refusal {
            comparison.wrong.push(format!("{place}: it ran, and we refuse: {}", refusal.message));
            continue;
        }
        if let Some(prompt_tokens) = row.prompt_tokens() {
            plan.params.fit_beside(prompt_tokens, dialect.route(row.endpoint).unwrap(), &settings);
        }
        // The engine ran the client's bytes; a translation or a null taken out makes that another request.
        let translated = plan.params.iter().any(|(_, decision)| decision.action == Some(Action::Translated));
        let edited = translated
            || plan
                .edited
                .iter()
                .any(|path| request.body.get(path).is_some_and(|json| json.non_null().is_none()));
        for param in Param::core().chain([Param::MinTokens]).filter(|&param| plan.params.get(param).is_some())
        {
            let ours = plan.params.effective(param);
            comparison.values += usize::from(param.is_core());
            comparison.stated += usize::from(param.is_core() && ours.is_some());
            match ours.zip(row.ran(param)) {
                Some((ours, ran)) if row.agrees(param, ours, &ran, settings.context) => {}
                Some(_) if edited => comparison.edited += 1,
                Some((ours, ran)) => {
                    comparison.wrong.push(format!("{place}: {param} ran as {ran}, and we state {ours}"))
                }
                None => {}
            }
        }
    }
    comparison
}

#[test]
fn with_the_servers_defaults_nearly_every_value_is_stated_and_none_is_wrong() {
    let Comparison { values, stated, edited, wrong } = comparison(true);
    println!("{stated} of {values} core values stated; {edited} differ because of our edits");
    assert!(wrong.is_empty(), "{} wrong:\n{}", wrong.len(), wrong.join("\n"));
    assert!(values > 30_000 && stated * 100 >= values * 95, "{stated} of {values}");
    assert!(edited * 100 < values, "{edited} of {values}");
}

#[test]
fn without_them_no_value_is_guessed() {
    let Comparison { stated, wrong, .. } = comparison(false);
    assert!(stated > 5000 && wrong.is_empty(), "{} wrong:\n{}", wrong.len(), wrong.join("\n"));
}

#[test]
fn a_core_value_that_the_engine_refused_for_its_range_is_refused_here() {
    let mut checked = 0;
    for row in rows().iter().filter(|row| row.row["status"] == 400) {
        let error = row.row["error"].to_string();
        let says = |param: Param| {
            [" must be in", " must be non-", " must be at least", " must be greater than z", " must be -1"]
                .iter()
                .any(|words| error.contains(&format!("\"{param}{words}")))
        };
        let Some(param) = Param::core().find(|&param| says(param)) else { continue };
        let Ok(request) = RequestBody::read(row.endpoint, row.body.as_bytes()) else { continue };
        let plan = SamplingPlan::new(
            &request,
            &RuleContext::default(),
            &row.settings(Arc::new(Dialect::of(row.engine()))),
        );
        let translated = plan.params.get(param).unwrap().action == Some(Action::Translated);
        let unread = plan.params.get(param).unwrap().requested.is_none() && plan.warnings.iter().count() > 0;
        assert!(
            plan.refusal.is_some() || translated || unread,
            "{} {} {}: {error}",
            row.file,
            row.endpoint.path,
            row.body
        );
        checked += 1;
    }
    assert!(checked > 150, "{checked}");
}
