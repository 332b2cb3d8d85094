//! Clients that hold conversations behind one system prompt, and send each turn to any gateway.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use fastrand::Rng;
use live::client::{self, Client};
use serde_json::{Value, json};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, timeout};

use crate::Args;
use crate::rig::{Rig, SPEED};

const TURNS: u64 = 12;
// A token is four bytes, as the mock engine counts.
const SYSTEM_TOKENS: usize = 2000;
const QUESTION_TOKENS: usize = 1500;
const ANSWER_TOKENS: usize = 60;
// These two are on the engines' clock.
const MEAN_PAUSE: Duration = Duration::from_secs(6);
const REPLY_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct TrafficTotals {
    pub served: u64,
    /// The summed latency of all that were served, on the engines' clock.
    pub latency: Duration,
    pub failed: Vec<anyhow::Error>,
    pub failed_on_killed: u64,
}

struct ChatUser {
    client: Client,
    /// The gateways that the load balancer knows.
    gateways: watch::Receiver<Arc<[String]>>,
    outcomes: mpsc::Sender<(String, Result<Duration>)>,
    rng: Rng,
}

pub async fn run(args: &Args, rig: &mut Rig) -> Result<TrafficTotals> {
    let urls = |rig: &Rig| Arc::from_iter(rig.gateways.iter().map(|gateway| gateway.url.clone()));
    let (balancer, gateways) = watch::channel(urls(rig));
    let (outcomes, mut received) = mpsc::channel(1024);
    for nth in 0..args.clients {
        let rng = Rng::with_seed(args.seed << 32 | (nth + 1));
        let user = ChatUser {
            client: rig.client.clone(),
            gateways: gateways.clone(),
            outcomes: outcomes.clone(),
            rng,
        };
        tokio::spawn(user.talk(args.conversations));
    }
    drop(outcomes);
    let mut totals = TrafficTotals::default();
    let mut killed = None;
    while let Some((url, outcome)) = received.recv().await {
        match outcome {
            Ok(latency) => {
                totals.served += 1;
                totals.latency += latency * SPEED;
                if totals.served == args.clients * args.conversations * TURNS / 2 {
                    killed = rig.kill_half_way();
                    balancer.send(urls(rig))?;
                }
            }
            Err(_) if killed == Some(url) => totals.failed_on_killed += 1,
            Err(error) => totals.failed.push(error),
        }
    }
    Ok(totals)
}

impl ChatUser {
    async fn talk(mut self, conversations: u64) {
        let system = message("system", &mut Rng::with_seed(0), SYSTEM_TOKENS);
        for _ in 0..conversations {
            let mut messages = vec![system.clone()];
            for _ in 0..TURNS {
                sleep((2 * MEAN_PAUSE / SPEED).mul_f64(self.rng.f64())).await;
                messages.push(message("user", &mut self.rng, QUESTION_TOKENS));
                let gateways = self.gateways.borrow().clone();
                // A number is drawn even for one gateway, so that every setup gets the same texts.
                let url = &gateways[(self.rng.f64() * gateways.len() as f64) as usize];
                let outcome = timeout(REPLY_TIMEOUT / SPEED, self.ask(url, &messages)).await;
                self.outcomes.send((url.clone(), outcome.map_err(Into::into).flatten())).await.ok();
                messages.push(message("assistant", &mut self.rng, ANSWER_TOKENS));
            }
        }
    }

    async fn ask(&self, url: &str, messages: &[Value]) -> Result<Duration> {
        let body = json!({"model": "mock", "stream": true, "max_tokens": ANSWER_TOKENS, "ignore_eos": true, "messages": messages});
        let sent = Instant::now();
        let reply =
            client::text(self.client.post(&format!("{url}/v1/chat/completions"), body.to_string()).await?)
                .await?;
        ensure!(reply.ends_with("data: [DONE]\n\n"), "a stream does not end with [DONE]");
        Ok(sent.elapsed())
    }
}

fn message(role: &str, rng: &mut Rng, tokens: usize) -> Value {
    json!({"role": role, "content": String::from_iter(std::iter::repeat_with(|| rng.lowercase()).take(4 * tokens))})
}
