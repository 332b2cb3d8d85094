//! `tokenweir probe`: which parameters reach the sampler behind a URL.

use std::io::{self, Write};
use std::time::Duration;

use clap::builder::PossibleValuesParser;
use http::HeaderValue;

use super::{CommandResult, Exit, block_on, print};
use crate::core::config::BaseUrl;
use crate::proxy::net::HttpClient;
use crate::tools::probe::{self, ProbeFinding, ProbeReport, ProbeTarget};

#[derive(clap::Args)]
pub struct Args {
    /// An OpenAI-style server, or any proxy in front of one
    // This is not a `BaseUrl`, because clap would echo a bad one, password and all.
    url: String,
    /// The model to ask [default: the first in /v1/models]
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    /// Test only these parameters
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    #[arg(value_parser = PossibleValuesParser::new(probe::parameters()))]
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
}

pub fn run(args: Args) -> CommandResult {
    block_on(async {
        let endpoint = ProbeTarget {
            client: HttpClient::new(),
            url: args.url.parse::<BaseUrl>()?,
            authorization: args.api_key_env.as_deref().map(bearer).transpose()?,
            timeout: Duration::from_secs(args.timeout),
        };
        let (model, listed) = match args.model {
            Some(model) => (model, 1),
            None => endpoint.first_model()?,
        };
        let choice = if listed == 1 {
            String::new()
        } else {
            format!(", the first of {listed} models (--model picks another)")
        };
        print_to_stderr(format!("probing {} with {model:?}{choice}", endpoint.url));

        let rng = fastrand::Rng::with_seed(getrandom::u64().map_err(|error| error.to_string())?);
        let report = probe::run(&mut |body| endpoint.chat(body), &model, &args.only, rng, print_progress)?;
        if args.json {
            print(serde_json::to_string_pretty(&report)?)?;
        } else {
            print(&report)?;
        }
        Ok(if report.has_faults() { Exit::Findings } else { Exit::Fine })
    })
}

/// Builds the `Authorization` header from a variable. The errors leave out the variable's name, in case
/// the key itself was typed in its place.
fn bearer(variable: &str) -> Result<HeaderValue, &'static str> {
    let key = std::env::var(variable).ok().filter(|key| !key.trim().is_empty());
    let key =
        key.ok_or("--api-key-env takes the name of an environment variable, and that one is not set")?;
    let mut value = HeaderValue::try_from(format!("Bearer {}", key.trim()))
        .map_err(|_| "the key from --api-key-env has characters that a header cannot hold")?;
    value.set_sensitive(true);
    Ok(value)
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
