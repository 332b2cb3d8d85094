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
use crate::{Args, Engine, Replies, name, replay};

/// The share of requests that fill the caches and the batches before anything is measured.
const WARM_UP: f64 = 0.15;
/// On the engines' clock. A request that takes longer is an error.
const PATIENCE: Duration = Duration::from_secs(1800);
/// The simulator's engine, in blocks of vLLM's default size.
const MOCK: [&str; 3] = ["--cache-tokens=420000", "--block-size=64", "--context-length=262144"];

pub struct Heat<'a> {
    pub args: &'a Args,
    pub tokenweir: &'a Path,
    pub folder: PathBuf,
    pub router: Router,
    pub replies: Replies,
    pub load: f64,
}

pub struct Outcome {
    pub hit_ratio: f64,
    /// Seconds on the engines' clock, after the warm-up.
    pub ttfts: Vec<f64>,
    /// Of all requests.
    pub errors: Vec<anyhow::Error>,
    /// How long after its time each request was sent, in seconds on the wall clock.
    pub lateness: Vec<f64>,
    /// Cores in use while requests were sent: by the router, the mocks with the driver, and everything.
    pub cores: [f64; 3],
}

impl Heat<'_> {
    pub async fn run(&self, requests: &[Request]) -> Result<Outcome> {
        let (client, speed) = (Client::default(), self.args.speed);
        let mocks = self.mocks().await?;
        let mut router = self.router.start(self, &mocks).await?;
        self.reach_every_mock(&client, &mut router, &mocks).await?;

        let rate = self.load * f64::from(self.args.backends) * f64::from(speed);
        let span = requests.last().context("there are no requests")?.at;
        let stretch = requests.len() as f64 / rate / span.as_secs_f64();
        let warm_up = (requests.len() as f64 * WARM_UP) as usize;
        let (start, cpu_before) = (Instant::now(), cpu(&router, &mocks)?);
        let (mut asked, mut when_warm) = (Vec::new(), None);
        for (nth, request) in requests.iter().cloned().enumerate() {
            let due = start + request.at.mul_f64(stretch);
            sleep_until(due).await;
            if nth == warm_up {
                when_warm = Some(self.counted(&client, &mocks).await?);
            }
            let (client, url, replies) = (client.clone(), router.url.clone(), self.replies);
            asked.push(tokio::spawn(async move {
                let late = due.elapsed();
                let ttft = timeout(PATIENCE / speed, replay::ask(&client, &url, &request, replies)).await;
                (late, ttft.context("no answer").flatten())
            }));
        }
        let (sending, cpu_after) = (start.elapsed(), cpu(&router, &mocks)?);
        let cores =
            std::array::from_fn(|whose| (cpu_after[whose] - cpu_before[whose]).div_duration_f64(sending));

        let (mut ttfts, mut errors, mut lateness) = (Vec::new(), Vec::new(), Vec::new());
        for (nth, asking) in asked.into_iter().enumerate() {
            let (late, ttft) = asking.await?;
            lateness.push(late.as_secs_f64());
            match ttft {
                Ok(ttft) if nth >= warm_up => ttfts.push((ttft * speed).as_secs_f64()),
                Ok(_) => {}
                Err(error) => errors.push(error),
            }
        }
        let (before, after) =
            (when_warm.context("the warm-up never ended")?, self.counted(&client, &mocks).await?);
        let grown =
            |counter: usize| after.iter().zip(&before).map(|(a, b)| a[counter] - b[counter]).sum::<f64>();
        Ok(Outcome { hit_ratio: grown(1) / grown(0), ttfts, errors, lateness, cores })
    }

    async fn mocks(&self) -> Result<Vec<Server>> {
        let own = [format!("--engine={}", name(self.args.engine)), format!("--speed={}", self.args.speed)];
        let (args, mut mocks) = (Vec::from_iter(own.iter().map(String::as_str).chain(MOCK)), Vec::new());
        for nth in 0..self.args.backends {
            mocks.push(
                Server::mock(self.tokenweir, &args, &self.folder.join(format!("mock-{nth}.log"))).await?,
            );
        }
        Ok(mocks)
    }

    /// A router may answer before it has taken in all its backends, and would then start the race short.
    async fn reach_every_mock(&self, client: &Client, router: &mut Server, mocks: &[Server]) -> Result<()> {
        let url = format!("{}/v1/chat/completions", router.url);
        let greet = async |_: &_| {
            let greetings = Vec::from_iter((0..2 * mocks.len()).map(|_| {
                let text = String::from_iter(std::iter::repeat_with(fastrand::alphanumeric).take(400));
                let body =
                    serde_json::json!({"model": "mock", "messages": [{"role": "user", "content": text}]});
                let (client, url) = (client.clone(), url.clone());
                tokio::spawn(async move { client::text(client.post(&url, body.to_string()).await?).await })
            }));
            for greeting in greetings {
                greeting.await??;
            }
            let counted = self.counted(client, mocks).await?;
            ensure!(counted.iter().all(|[prompt, _]| *prompt > 0.0), "a backend gets no requests");
            Ok(())
        };
        router.process.until(greet).await
    }

    /// Each mock's prompt tokens, and those that it found in its cache.
    async fn counted(&self, client: &Client, mocks: &[Server]) -> Result<Vec<[f64; 2]>> {
        let names = match self.args.engine {
            Engine::Vllm => ["vllm:prefix_cache_queries_total", "vllm:prefix_cache_hits_total"],
            Engine::Sglang => ["sglang:prompt_tokens_total", "sglang:cached_tokens_total"],
        };
        let mut counted = Vec::new();
        for mock in mocks {
            counted.push(mock.metrics(client, names).await?);
        }
        Ok(counted)
    }
}

fn cpu(router: &Server, mocks: &[Server]) -> Result<[Duration; 3]> {
    let rig = mocks.iter().map(|mock| mock.process.id()).chain([std::process::id()]);
    Ok([
        process::cpu(router.process.id())?,
        rig.map(process::cpu).sum::<Result<_>>()?,
        process::machine_cpu()?,
    ])
}
