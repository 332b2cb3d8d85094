//! `tokenweir probe`: which parameters reach the sampler behind a URL, and at what values.

use std::io::{self, Write};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::builder::PossibleValuesParser;
use http::HeaderValue;

use super::{CommandResult, Exit, block_on, in_existing_folder, print};
use crate::core::config::BaseUrl;
use crate::core::engine::{Engine, EngineFamily};
use crate::core::measure::sampler::{Claim, SamplerResult, USUAL_TOKENS};
use crate::proxy::net::HttpClient;
use crate::tools::probe::{self, ProbeEvent, ProbeFinding, ProbePlan, ProbeReport, ProbeTarget, SamplerPlan};

/// The name of the measurement in `--only`.
const SAMPLER: &str = "sampler";
const DEFAULT_TEMPERATURE: f64 = 0.7;
/// The least time between two lines on the measurement's progress.
const PROGRESS_EVERY: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Args {
    /// An OpenAI-style server, or any proxy in front of one
    // This is not a `BaseUrl`, because clap would echo a bad one, password and all.
    url: String,
    /// The model to ask [default: the first in /v1/models]
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    /// Test only these parameters; `sampler` is the measurement
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    #[arg(value_parser = PossibleValuesParser::new(probe::parameters().chain([SAMPLER])))]
    only: Vec<String>,
    /// The environment variable that holds the API key. Without it, no key is sent
    #[arg(long, value_name = "NAME")]
    api_key_env: Option<String>,
    /// How long to wait for each reply
    #[arg(long, value_name = "SECONDS", default_value_t = 120)]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=3600))]
    timeout: u64,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    /// Also write the report as a page with plots
    #[arg(long, value_name = "FILE", value_parser = html_file)]
    html: Option<PathBuf>,
    #[command(flatten)]
    sampler: SamplerArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Measuring the sampler")]
struct SamplerArgs {
    /// How many output tokens to read; 0 leaves the measurement out [default: 500, and up to 1500 while in doubt]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(..=100_000))]
    tokens: Option<u64>,
    /// The temperature to send, and to check the output against [default: 0.7]
    #[arg(long, value_name = "X", allow_negative_numbers = true, value_parser = number_in(0.0..=2.0))]
    temperature: Option<f64>,
    /// The top_p to send and check [default: off]
    #[arg(long, value_name = "X", value_parser = number_in(0.0001..=1.0))]
    top_p: Option<f64>,
    /// The top_k to send and check [default: off]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    top_k: Option<u32>,
    /// The min_p to send and check [default: off]
    #[arg(long, value_name = "X", value_parser = number_in(0.0..=1.0))]
    min_p: Option<f64>,
    /// The presence_penalty to send and check [default: off]
    #[arg(long, value_name = "X", allow_negative_numbers = true, value_parser = number_in(-2.0..=2.0))]
    presence_penalty: Option<f64>,
    /// The frequency_penalty to send and check [default: off]
    #[arg(long, value_name = "X", allow_negative_numbers = true, value_parser = number_in(-2.0..=2.0))]
    frequency_penalty: Option<f64>,
    /// The repetition_penalty to send and check [default: off]
    #[arg(long, value_name = "X", value_parser = number_in(0.01..=2.0))]
    repetition_penalty: Option<f64>,
    /// The engine behind the URL: vllm, sglang, llama_cpp or openai [default: what /v1/models shows, else openai]
    #[arg(long, value_name = "NAME")]
    engine: Option<Engine>,
}

pub fn run(args: Args) -> CommandResult {
    block_on(async {
        let endpoint = ProbeTarget {
            client: HttpClient::new(),
            url: args.url.parse::<BaseUrl>()?,
            authorization: args.api_key_env.as_deref().map(bearer).transpose()?,
            timeout: Duration::from_secs(args.timeout),
        };
        let is_wanted = |name: &str| args.only.is_empty() || args.only.iter().any(|only| only == name);
        let measures = is_wanted(SAMPLER) && args.sampler.tokens != Some(0);
        let parameters = Vec::from_iter(probe::parameters().filter(|name| is_wanted(name)));
        if parameters.is_empty() && !measures {
            return Err("--only sampler with --tokens 0 leaves nothing to do".into());
        }
        if !measures && args.sampler.claim() != Claim::default() {
            return Err(
                "the values to check are for the measurement, which --only or --tokens 0 leaves out".into()
            );
        }
        let (model, listed, engine) = match args.model {
            Some(model) if measures && args.sampler.engine.is_none() => {
                (model, 1, endpoint.models().ok().and_then(|listed| listed.engine))
            }
            Some(model) => (model, 1, None),
            None => endpoint.models().map(|listed| (listed.first, listed.count, listed.engine))?,
        };
        let choice = if listed == 1 {
            String::new()
        } else {
            format!(", the first of {listed} models (--model picks another)")
        };
        print_to_stderr(format!("probing {} with {model:?}{choice}", endpoint.url));

        let rng = fastrand::Rng::with_seed(getrandom::u64().map_err(|error| error.to_string())?);
        let sampler = measures.then(|| args.sampler.plan(engine)).inspect(print_cost);
        let plan = ProbePlan { model: &model, parameters, sampler };
        let mut last_line = Instant::now();
        let on_event = |event: ProbeEvent| match event {
            ProbeEvent::Tested(finding, so_far) => print_progress(finding, so_far, plan.parameters.len()),
            ProbeEvent::Measuring(so_far) if last_line.elapsed() >= PROGRESS_EVERY => {
                last_line = Instant::now();
                print_measuring(so_far);
            }
            ProbeEvent::Measuring(_) => {}
        };
        let report = probe::run(&mut |body| endpoint.chat(body, print_pause), &plan, rng, on_event)?;
        if args.json {
            print(serde_json::to_string_pretty(&report)?)?;
        } else {
            print(&report)?;
        }
        if let Some(path) = &args.html {
            std::fs::write(path, probe::page(&report, &endpoint.url.to_string()))
                .map_err(|error| format!("cannot write {}: {error}", path.display()))?;
        }
        Ok(if report.has_faults() { Exit::Findings } else { Exit::Fine })
    })
}

impl SamplerArgs {
    fn claim(&self) -> Claim {
        Claim {
            temperature: self.temperature,
            top_p: self.top_p,
            top_k: self.top_k.map(f64::from),
            min_p: self.min_p,
            presence_penalty: self.presence_penalty,
            frequency_penalty: self.frequency_penalty,
            repetition_penalty: self.repetition_penalty,
        }
    }

    fn plan(self, listed_engine: Option<EngineFamily>) -> SamplerPlan {
        let claim = Claim { temperature: self.temperature.or(Some(DEFAULT_TEMPERATURE)), ..self.claim() };
        let engine =
            self.engine.unwrap_or_else(|| Engine::new(listed_engine.unwrap_or(EngineFamily::Openai)));
        SamplerPlan { claim, engine, tokens: self.tokens.map_or(USUAL_TOKENS, |tokens| tokens..=tokens) }
    }
}

/// Builds the `Authorization` header from a variable. The errors leave out the variable's name, in case
/// the key itself was typed in its place.
pub fn bearer(variable: &str) -> Result<HeaderValue, &'static str> {
    let key = std::env::var(variable).ok().filter(|key| !key.trim().is_empty());
    let key =
        key.ok_or("--api-key-env takes the name of an environment variable, and that one is not set")?;
    let mut value = HeaderValue::try_from(format!("Bearer {}", key.trim()))
        .map_err(|_| "the key from --api-key-env has characters that a header cannot hold")?;
    value.set_sensitive(true);
    Ok(value)
}

fn html_file(text: &str) -> Result<PathBuf, &'static str> {
    // It is checked before the run, so that a mistake does not waste the tokens.
    let path = PathBuf::from(text);
    if path.is_dir() {
        return Err("that is a folder");
    }
    in_existing_folder(path)
}

fn number_in(range: RangeInclusive<f64>) -> impl Fn(&str) -> Result<f64, String> + Clone {
    move |text| {
        let number = text.parse().ok().filter(|number| range.contains(number));
        number.ok_or_else(|| format!("write a number from {} to {}", range.start(), range.end()))
    }
}

fn print_cost(SamplerPlan { claim, engine, tokens }: &SamplerPlan) {
    let (least, most) = (tokens.start(), tokens.end());
    let tokens = if least == most { least.to_string() } else { format!("{least} to {most}") };
    let engine = engine.family.title();
    print_to_stderr(format!(
        "the sampler will be measured at {claim}, as {engine}, in about {tokens} output tokens"
    ));
}

fn print_measuring(so_far: &SamplerResult) {
    let estimate = so_far.temperature.map(|estimate| format!(", temperature about {:.2}", estimate.measured));
    print_to_stderr(format!("sampler: {} tokens read{}", so_far.tokens, estimate.unwrap_or_default()));
}

fn print_pause(pause: Duration) {
    print_to_stderr(format!("the server answered 429; waiting {:.0} s", pause.as_secs_f64().ceil()));
}

fn print_progress(finding: &ProbeFinding, so_far: &ProbeReport, total: usize) {
    let done = so_far.findings.len() + 1;
    let tokens = so_far.usage.output_tokens;
    let ProbeFinding { parameter, result } = finding;
    print_to_stderr(format!(
        "[{done:2}/{total}] {parameter}: {} ({tokens} output tokens so far)",
        result.verdict
    ));
}

fn print_to_stderr(line: String) {
    // A closed stderr must not end the run and lose the report.
    let _ = writeln!(io::stderr(), "{line}");
}
