//! The two roles of disaggregated SGLang. A decode worker asks its prefill worker for a room's prompt, on the port that
//! serves everything else. Neither goes on without the other. No KV cache moves, and no first token.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::timeout;

use super::MockEngine;
use super::MockKind::Sglang;
use super::job::MockJob;
use super::options::MockRole;
use super::refusal::MockRefusal;
use crate::core::sync::lock;
use crate::proxy::net::{HttpClient, RestartSigns, fetch, own_request};

pub const PATH: &str = "/mock/rooms/";
/// SGLang waits this long for the other leg.
const PATIENCE: Duration = Duration::from_secs(300);

/// The rooms that an open request is in.
#[derive(Default)]
pub struct Rooms(Mutex<HashMap<u64, watch::Sender<Stage>>>);

#[derive(Clone, Copy, Default, PartialEq)]
enum Stage {
    #[default]
    Empty,
    /// The decode worker has come.
    Claimed,
    Prefilled {
        cached: usize,
    },
}

/// One leg's stay in a room. The room goes with the last.
pub struct Stay {
    rooms: Arc<Rooms>,
    number: u64,
    stage: watch::Receiver<Stage>,
}

/// Returns once a job may run: on a prefill worker with its stay in the room, and on a decode worker with its prompt.
pub async fn meet(mock: &MockEngine, job: &mut MockJob) -> Result<(), MockRefusal> {
    let Some(role) = mock.options.role.filter(|_| job.engine == Sglang) else { return Ok(()) };
    let refuse = |message: &str| Err(MockRefusal::Range(message.into()));
    if job.params.n > 1 {
        return refuse("A prefill or decode worker takes no n above 1.");
    }
    match (role, job.body["bootstrap_room"].as_u64()) {
        (MockRole::Prefill, None) if job.params.max_tokens <= 1 => {}
        (_, None) => return refuse("The request names no bootstrap room."),
        (MockRole::Prefill, Some(number)) => {
            let own_rank =
                job.body["disagg_prefill_dp_rank"].as_u64().unwrap_or(number % mock.ranks.len() as u64);
            if own_rank != job.rank as u64 {
                return refuse("The decode worker will look for this room on another rank.");
            }
            (job.params.max_tokens, job.sampled_with.max_tokens) = (1, 1);
            let mut stay = mock.rooms.enter(number);
            stay.wait_for(|stage| stage != Stage::Empty).await?;
            job.room = Some(stay);
        }
        (MockRole::Decode, Some(number)) => {
            job.prefill_cached = Some(fetch_prompt(&mock.client, job, number).await?)
        }
    }
    Ok(())
}

/// Answers a decode worker, once the room's prompt has been computed.
pub async fn claim(mock: &MockEngine, number: u64) -> Result<Value, MockRefusal> {
    let mut stay = mock.rooms.enter(number);
    stay.reach(Stage::Claimed);
    match stay.wait_for(|stage| matches!(stage, Stage::Prefilled { .. })).await? {
        Stage::Prefilled { cached } => Ok(json!(cached)),
        _ => Err(MockRefusal::Transfer),
    }
}

async fn fetch_prompt(client: &HttpClient, job: &MockJob, number: u64) -> Result<usize, MockRefusal> {
    // A request names the address, so the mock dials none beyond its own machine.
    let host = job.body["bootstrap_host"].as_str().unwrap_or_default();
    if host != "localhost" && !host.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    {
        return Err(MockRefusal::field("bootstrap_host", "The mock meets prefill workers on loopback only"));
    }
    let port = job.body["bootstrap_port"].as_u64().unwrap_or_default();
    let request = own_request(&job.id, &format!("http://{host}:{port}{PATH}{number}"), None, None);
    let reply =
        fetch(client, request.map_err(|_| MockRefusal::Transfer)?, &RestartSigns::default(), PATIENCE).await;
    reply.ok().and_then(|reply| serde_json::from_slice(&reply.body).ok()).ok_or(MockRefusal::Transfer)
}

impl Rooms {
    fn enter(self: &Arc<Self>, number: u64) -> Stay {
        Stay { rooms: self.clone(), number, stage: lock(&self.0).entry(number).or_default().subscribe() }
    }
}

impl Stay {
    pub fn prefilled(&self, cached: usize) {
        self.reach(Stage::Prefilled { cached });
    }

    fn reach(&self, stage: Stage) {
        lock(&self.rooms.0).entry(self.number).or_default().send_replace(stage);
    }

    async fn wait_for(&mut self, is_reached: impl Fn(Stage) -> bool) -> Result<Stage, MockRefusal> {
        let reached = timeout(PATIENCE, self.stage.wait_for(|&stage| is_reached(stage))).await;
        reached.ok().and_then(Result::ok).map(|stage| *stage).ok_or(MockRefusal::Transfer)
    }
}

impl Drop for Stay {
    fn drop(&mut self) {
        let mut rooms = lock(&self.rooms.0);
        // The receiver is let go under the lock, so that two legs which leave at once do not both see the other.
        self.stage = watch::channel(Stage::Empty).1;
        if rooms.get(&self.number).is_some_and(watch::Sender::is_closed) {
            rooms.remove(&self.number);
        }
    }
}
