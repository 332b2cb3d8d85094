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
/// In tokens of four bytes, as the mock engine counts.
const SYSTEM: usize = 2000;
const QUESTION: usize = 1500;
const ANSWER: usize = 60;
/// On the engines' clock: the mean pause between turns, and the longest wait for a reply.
const PAUSE: Duration = Duration::from_secs(6);
const PATIENCE: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Tally {
    pub served: u64,
    /// Of all that were served, on the engines' clock.
    pub latency: Duration,
    pub failed: Vec<anyhow::Error>,
    pub failed_on_killed: u64,
}

struct Talker {
    client: Client,
    /// The gateways that the load balancer knows.
    gateways: watch::Receiver<Arc<[String]>>,
    outcomes: mpsc::Sender<(String, Result<Duration>)>,
    rng: Rng,
}

pub async fn run(args: &Args, rig: &mut Rig) -> Result<Tally> {
    let urls = |rig: &Rig| Arc::from_iter(rig.gateways.iter().map(|gateway| gateway.url.clone()));
    let ((balancer, gateways), (outcomes, mut heard)) = (watch::channel(urls(rig)), mpsc::channel(1024));
    for nth in 0..args.clients {
        let rng = Rng::with_seed(args.seed << 32 | (nth + 1));
        let talker = Talker {
            client: rig.client.clone(),
            gateways: gateways.clone(),
            outcomes: outcomes.clone(),
            rng,
        };
        tokio::spawn(talker.talk(args.conversations));
    }
    drop(outcomes);
    let (mut tally, mut killed) = (Tally::default(), None);
    while let Some((url, outcome)) = heard.recv().await {
        match outcome {
            Ok(latency) => {
                (tally.served, tally.latency) = (tally.served + 1, tally.latency + latency * SPEED);
                if tally.served == args.clients * args.conversations * TURNS / 2 {
                    killed = rig.kill_what_is_due();
                    balancer.send(urls(rig))?;
                }
            }
            Err(_) if killed == Some(url) => tally.failed_on_killed += 1,
            Err(error) => tally.failed.push(error),
        }
    }
    Ok(tally)
}

impl Talker {
    async fn talk(mut self, conversations: u64) {
        let system = message("system", &mut Rng::with_seed(0), SYSTEM);
        for _ in 0..conversations {
            let mut messages = vec![system.clone()];
            for _ in 0..TURNS {
                sleep((2 * PAUSE / SPEED).mul_f64(self.rng.f64())).await;
                messages.push(message("user", &mut self.rng, QUESTION));
                let gateways = self.gateways.borrow().clone();
                // A number is drawn even for one gateway, so that every setup gets the same texts.
                let url = &gateways[(self.rng.f64() * gateways.len() as f64) as usize];
                let outcome = timeout(PATIENCE / SPEED, self.ask(url, &messages)).await;
                self.outcomes.send((url.clone(), outcome.map_err(Into::into).flatten())).await.ok();
                messages.push(message("assistant", &mut self.rng, ANSWER));
            }
        }
    }

    async fn ask(&self, url: &str, messages: &[Value]) -> Result<Duration> {
        let body = json!({"model": "mock", "stream": true, "max_tokens": ANSWER, "ignore_eos": true, "messages": messages});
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
