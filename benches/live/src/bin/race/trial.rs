//! One router at one load: start everything, replay, and read the engines' counters.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use live::client::{self, Client};
use live::process;
use live::server::Server;
use routing_bench::sessions::ClosedLoop;
use tokenweir::unstable::simulate::driver::{OpenLoop, Traffic};
use tokenweir::unstable::simulate::trace::Trace;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};

use crate::router::Router;
use crate::{Args, Engine, ReplyMode, Workload, name, replay};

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

#[derive(Default)]
pub struct TrialResult {
    /// The requests sent in a second on the engines' clock, after the warm-up. In a closed loop, that is the throughput.
    pub rate: f64,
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
    pub async fn run(&self, trace: &Trace, requests: usize) -> Result<TrialResult> {
        let client = Client::default();
        let speed = self.args.speed;
        let mocks = self.mocks().await?;
        let mut router = self.router.start(self, &mocks).await?;
        self.reach_every_mock(&client, &mut router, &mocks).await?;

        let mut traffic = self.traffic(trace, requests);
        // The number keeps apart requests that are due at the same time.
        let mut due = BTreeMap::from_iter(
            traffic.start().into_iter().enumerate().map(|(number, (at, request))| ((at, number), request)),
        );
        let warm_up = (requests as f64 * WARM_UP) as usize;
        let mut result = TrialResult::default();
        let mut sent = Vec::new();
        let mut open = JoinSet::new();
        let mut when_warm = None;
        let start = Instant::now();
        let cpu_before = cpu(&router, &mocks)?;
        loop {
            let next = due.first_key_value().map(|((at, _), _)| start + *at / speed);
            tokio::select! {
                () = sleep_until(next.unwrap_or(start)), if next.is_some() => {
                    let ((at, _), request) = due.pop_first().context("nothing is due")?;
                    let nth = sent.len();
                    sent.push(request);
                    if nth == warm_up {
                        when_warm = Some((at, self.cache_counters(&client, &mocks).await?));
                    }
                    result.lateness.push((start + at / speed).elapsed().as_secs_f64());
                    let (client, url, request) = (client.clone(), router.url.clone(), request.clone());
                    let (block_size, replies) = (trace.block_size, self.replies);
                    open.spawn(async move {
                        let ask = replay::ask(&client, &url, &request, block_size, replies);
                        (nth, timeout(REQUEST_TIMEOUT / speed, ask).await.context("no answer").flatten())
                    });
                    if let Some((warm_at, _)) = when_warm.as_ref().filter(|_| sent.len() == requests) {
                        result.rate = (nth - warm_up) as f64 / (at - *warm_at).as_secs_f64();
                        let cpu_now = cpu(&router, &mocks)?;
                        let used = |whose: usize| cpu_now[whose] - cpu_before[whose];
                        result.cores = std::array::from_fn(|whose| used(whose).div_duration_f64(start.elapsed()));
                    }
                }
                Some(ended) = open.join_next() => {
                    let (nth, ttft) = ended?;
                    match ttft {
                        Ok(ttft) if nth >= warm_up => result.ttfts.push((ttft * speed).as_secs_f64()),
                        Ok(_) => {}
                        Err(error) => result.errors.push(error),
                    }
                    let following = traffic.follow(start.elapsed() * speed, sent[nth]);
                    due.extend(following.map(|(at, request)| ((at, requests + nth), request)));
                }
                else => break,
            }
        }
        // A router must not gain by failing quickly.
        result.rate *= 1.0 - result.errors.len() as f64 / requests as f64;
        result.router_cpu_per_request = (cpu(&router, &mocks)?[0] - cpu_before[0]) / requests as u32;
        let (_, before) = when_warm.context("the warm-up never ended")?;
        let after = self.cache_counters(&client, &mocks).await?;
        let grown =
            |counter: usize| after.iter().zip(&before).map(|(a, b)| a[counter] - b[counter]).sum::<f64>();
        result.hit_ratio = grown(1) / grown(0);
        Ok(result)
    }

    /// Returns the clients, whose times are on the engines' clock.
    fn traffic<'t>(&self, trace: &'t Trace, requests: usize) -> Box<dyn Traffic<'t> + 't> {
        let total = self.load * f64::from(self.args.backends);
        if matches!(self.args.trace, Workload::Code) {
            return Box::new(ClosedLoop::new(trace, total.round() as usize, requests, self.args.seed));
        }
        let recorded = requests as f64 / trace.span().as_secs_f64();
        Box::new(OpenLoop { trace, speed: total / recorded })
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
