//! One router at one load: start everything, replay, and read the engines' counters.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use live::client::{self, Client};
use live::process;
use live::server::Server;
use tokenweir::unstable::simulate::trace::Request;
use tokio::time::{Instant, sleep_until, timeout};

use crate::router::Router;
use crate::{Args, Engine, ReplyMode, name, replay};

/// The share of requests that fill the caches and the batches before anything is measured.
const WARM_UP: f64 = 0.15;
/// A request that takes longer than this on the engines' clock is an error.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(1800);
/// These make a mock like the simulator's engine, in blocks of vLLM's default size.
const MOCK_FLAGS: [&str; 3] = ["--cache-tokens=420000", "--block-size=64", "--context-length=262144"];

pub struct Trial<'a> {
    pub args: &'a Args,
    pub tokenweir: &'a Path,
    pub folder: PathBuf,
    pub router: Router,
    pub replies: ReplyMode,
    pub load: f64,
}

pub struct TrialResult {
    pub hit_ratio: f64,
    /// The times to the first token after the warm-up, in seconds on the engines' clock.
    pub ttfts: Vec<f64>,
    /// The errors of all requests, those of the warm-up too.
    pub errors: Vec<anyhow::Error>,
    /// How long after its time each request was sent, in seconds on the wall clock.
    pub lateness: Vec<f64>,
    /// The cores in use while requests were sent: by the router, the mocks with the driver, and everything.
    pub cores: [f64; 3],
    pub router_cpu_per_request: Duration,
}

impl Trial<'_> {
    pub async fn run(&self, requests: &[Request]) -> Result<TrialResult> {
        let client = Client::default();
        let speed = self.args.speed;
        let mocks = self.mocks().await?;
        let mut router = self.router.start(self, &mocks).await?;
        self.reach_every_mock(&client, &mut router, &mocks).await?;

        let rate = self.load * f64::from(self.args.backends) * f64::from(speed);
        let span = requests.last().context("there are no requests")?.at;
        let stretch = requests.len() as f64 / rate / span.as_secs_f64();
        let warm_up = (requests.len() as f64 * WARM_UP) as usize;
        let start = Instant::now();
        let cpu_before = cpu(&router, &mocks)?;
        let mut pending = Vec::new();
        let mut counters_when_warm = None;
        for (nth, request) in requests.iter().cloned().enumerate() {
            let due = start + request.at.mul_f64(stretch);
            sleep_until(due).await;
            if nth == warm_up {
                counters_when_warm = Some(self.cache_counters(&client, &mocks).await?);
            }
            let client = client.clone();
            let url = router.url.clone();
            let replies = self.replies;
            pending.push(tokio::spawn(async move {
                let late = due.elapsed();
                let ttft =
                    timeout(REQUEST_TIMEOUT / speed, replay::ask(&client, &url, &request, replies)).await;
                (late, ttft.context("no answer").flatten())
            }));
        }
        let sending = start.elapsed();
        let cpu_after = cpu(&router, &mocks)?;
        let cores =
            std::array::from_fn(|whose| (cpu_after[whose] - cpu_before[whose]).div_duration_f64(sending));

        let mut ttfts = Vec::new();
        let mut errors = Vec::new();
        let mut lateness = Vec::new();
        for (nth, request) in pending.into_iter().enumerate() {
            let (late, ttft) = request.await?;
            lateness.push(late.as_secs_f64());
            match ttft {
                Ok(ttft) if nth >= warm_up => ttfts.push((ttft * speed).as_secs_f64()),
                Ok(_) => {}
                Err(error) => errors.push(error),
            }
        }
        let router_cpu_per_request = (cpu(&router, &mocks)?[0] - cpu_before[0]) / requests.len() as u32;
        let before = counters_when_warm.context("the warm-up never ended")?;
        let after = self.cache_counters(&client, &mocks).await?;
        let grown =
            |counter: usize| after.iter().zip(&before).map(|(a, b)| a[counter] - b[counter]).sum::<f64>();
        Ok(TrialResult {
            hit_ratio: grown(1) / grown(0),
            ttfts,
            errors,
            lateness,
            cores,
            router_cpu_per_request,
        })
    }

    async fn mocks(&self) -> Result<Vec<Server>> {
        let own = [format!("--engine={}", name(self.args.engine)), format!("--speed={}", self.args.speed)];
        let args = Vec::from_iter(own.iter().map(String::as_str).chain(MOCK_FLAGS));
        let mut mocks = Vec::new();
        for nth in 0..self.args.backends {
            let decodes = nth < self.args.backends - self.args.prefill;
            let role =
                (self.args.prefill > 0).then_some(if decodes { "--role=decode" } else { "--role=prefill" });
            let args = Vec::from_iter(args.iter().copied().chain(role));
            mocks.push(
                Server::mock(self.tokenweir, &args, &self.folder.join(format!("mock-{nth}.log"))).await?,
            );
        }
        Ok(mocks)
    }

    /// Sends requests until each mock has had one.
    ///
    /// A router may answer before it has taken in all its backends, and would then start the race short.
    async fn reach_every_mock(&self, client: &Client, router: &mut Server, mocks: &[Server]) -> Result<()> {
        let url = format!("{}/v1/chat/completions", router.url);
        let reach_all = async |_: &_| {
            let probes = Vec::from_iter((0..2 * mocks.len()).map(|_| {
                let text = String::from_iter(std::iter::repeat_with(fastrand::alphanumeric).take(4000));
                let body =
                    serde_json::json!({"model": "mock", "messages": [{"role": "user", "content": text}]});
                let client = client.clone();
                let url = url.clone();
                tokio::spawn(async move { client::text(client.post(&url, body.to_string()).await?).await })
            }));
            for probe in probes {
                probe.await??;
            }
            for mock in mocks {
                let generated = mock
                    .metrics(client, ["vllm:generation_tokens_total", "sglang:generation_tokens_total"])
                    .await?;
                ensure!(generated != [0.0; 2], "a backend gets no requests");
            }
            Ok(())
        };
        router.process.retry_until_ok(reach_all).await
    }

    /// Returns each mock's prompt tokens, and those that it found in its cache.
    async fn cache_counters(&self, client: &Client, mocks: &[Server]) -> Result<Vec<[f64; 2]>> {
        let names = match self.args.engine {
            Engine::Vllm => ["vllm:prefix_cache_queries_total", "vllm:prefix_cache_hits_total"],
            Engine::Sglang => ["sglang:prompt_tokens_total", "sglang:cached_tokens_total"],
        };
        let mut cache_counters = Vec::new();
        for mock in mocks {
            cache_counters.push(mock.metrics(client, names).await?);
        }
        Ok(cache_counters)
    }
}

/// Returns the CPU time of the router, of the mocks with this process, and of the whole machine.
fn cpu(router: &Server, mocks: &[Server]) -> Result<[Duration; 3]> {
    let rig = mocks.iter().map(|mock| mock.process.id()).chain([std::process::id()]);
    Ok([
        process::cpu(router.process.id())?,
        rig.map(process::cpu).sum::<Result<_>>()?,
        process::machine_cpu()?,
    ])
}
