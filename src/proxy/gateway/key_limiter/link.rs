//! Shares rates and budgets through Valkey. Each key has a hash there, with one field for each run's share.
//!
//! One task makes rounds. A round writes the shares that have changed and reads the others', in one pipeline for all the
//! requests that wait. Valkey decides nothing and need keep nothing: whatever it lacks is written again.

use std::collections::{BTreeMap, HashMap};
use std::ops::Bound;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use redis::RedisResult;
use redis::aio::MultiplexedConnection;
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::{KeyTable, LimitedKey};
use crate::core::config::Share;
use crate::core::quota::{Roster, RunId, SILENCE, Writes};
use crate::core::record::FindingCode;
use crate::core::sync::lock;
use crate::proxy::backends::{connect_to_share, explain_share_error};
use crate::proxy::services::Subject;

/// A slower Valkey counts as down. A request waits for the round in progress and its own, so for twice this at most.
const ROUND_DEADLINE: Duration = Duration::from_millis(250);
const CONNECT_DEADLINE: Duration = Duration::from_secs(2);
const RECONNECT_AFTER: Duration = Duration::from_secs(1);
/// Keys that have no requests here are read this often, a batch at a time.
const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// The most keys in a round that no request waits for.
const BATCH: usize = 128;
/// A hash outlasts its last write, or its last window, by this much.
const LINGER: Duration = Duration::from_secs(86_400);

type Keys = BTreeMap<Arc<str>, Arc<LimitedKey>>;

/// The work for the next round. It has each key once, and each open request at most once.
#[derive(Default)]
pub struct Outbox {
    /// It is `None` while there is no link.
    pending: Mutex<Option<Pending>>,
    has_work: Notify,
    has_left: AtomicBool,
}

#[derive(Default)]
struct Pending {
    /// Whether requests wait for rounds. They do not while this replica keeps to its part.
    is_joined: bool,
    asked: Keys,
    waiters: Vec<oneshot::Sender<()>>,
    changed: Keys,
}

struct Link {
    share: Share,
    table: Arc<KeyTable>,
    roster: Roster,
    /// The replicas whose heartbeats the next round deletes.
    silent: Vec<RunId>,
    beat: u64,
    /// The last key that was polled, and the last that was taken from the changed ones.
    polled: Arc<str>,
    published: Arc<str>,
    /// The requests that wait for the round in progress.
    waiters: Vec<oneshot::Sender<()>>,
}

impl Outbox {
    /// Returns once the key has the others' latest use, or the link has failed. Without a link it returns at once.
    pub async fn refresh(&self, key: &Arc<LimitedKey>) {
        let done = {
            let mut pending = lock(&self.pending);
            let Some(pending) = pending.as_mut().filter(|pending| pending.is_joined) else { return };
            let (waiter, done) = oneshot::channel();
            pending.asked.insert(key.name.clone(), key.clone());
            pending.waiters.push(waiter);
            done
        };
        self.has_work.notify_one();
        done.await.ok();
    }

    /// Withdraws this run's heartbeat, so that its successor does not set a part of each limit aside for it.
    pub fn leave(&self) {
        self.has_left.store(true, Ordering::SeqCst);
        self.has_work.notify_one();
    }

    /// Has the key's share written soon.
    pub fn publish(&self, key: &Arc<LimitedKey>) {
        if let Some(pending) = &mut *lock(&self.pending) {
            pending.changed.insert(key.name.clone(), key.clone());
            self.has_work.notify_one();
        }
    }
}

/// Starts the task, and returns when its first try has ended either way.
pub async fn start(share: Share, table: Arc<KeyTable>) {
    let (starting, started) = oneshot::channel();
    let link = Link {
        share,
        table,
        roster: Roster::default(),
        silent: Vec::new(),
        beat: 0,
        polled: "".into(),
        published: "".into(),
        waiters: vec![starting],
    };
    tokio::spawn(link.share_limits());
    started.await.ok();
}

impl Link {
    async fn share_limits(mut self) {
        loop {
            let ended = if self.is_needed() { self.session().await } else { Ok(()) };
            match &ended {
                Ok(()) => self.rejoin(),
                Err(why) => self.split(why),
            }
            // Only now may the waiting requests go on, as they must find the limits split.
            lock(&self.table.context.outbox.pending).take();
            self.waiters.clear();
            sleep(if ended.is_ok() { POLL_INTERVAL } else { RECONNECT_AFTER }).await;
        }
    }

    /// Makes rounds until one fails, or no key has a limit to share.
    async fn session(&mut self) -> Result<(), String> {
        let mut valkey = within(CONNECT_DEADLINE, connect_to_share(&self.share)).await?;
        let context = self.table.context.clone();
        let outbox = &context.outbox;
        self.roster.reconnected(context.services.uptime());
        // After an outage, the others need time to come back and to say what they have used of their parts.
        let was_split = lock(&self.table.entries).split_between.is_some();
        let mut rejoin_at = was_split.then(|| Instant::now() + SILENCE);
        let shared = self.table.all().into_iter().filter(|key| key.is_shared());
        let changed = shared.map(|key| (key.name.clone(), key)).collect();
        *lock(&outbox.pending) = Some(Pending { is_joined: !was_split, changed, ..Pending::default() });
        let mut next_poll = Instant::now() + POLL_INTERVAL;
        loop {
            let mut keys = self.take_work();
            if Instant::now() >= next_poll {
                next_poll = Instant::now() + POLL_INTERVAL;
                let batch = next_batch(&lock(&self.table.entries).keys, &mut self.polled);
                keys.extend(batch.into_iter().filter(|(_, key)| key.is_shared()));
                if keys.is_empty() && !self.is_needed() {
                    return Ok(());
                }
            }
            within(ROUND_DEADLINE, self.round(&mut valkey, &keys)).await?;
            self.waiters.clear();
            if rejoin_at.take_if(|time| *time <= Instant::now()).is_some() {
                if let Some(pending) = &mut *lock(&outbox.pending) {
                    pending.is_joined = true;
                }
                self.rejoin();
            }
            timeout_at(next_poll, outbox.has_work.notified()).await.ok();
        }
    }

    fn take_work(&mut self) -> Keys {
        let outbox = &self.table.context.outbox;
        let Some(pending) = &mut *lock(&outbox.pending) else { return Keys::new() };
        self.waiters.append(&mut pending.waiters);
        let mut keys = std::mem::take(&mut pending.asked);
        keys.extend(next_batch(&pending.changed, &mut self.published));
        for name in keys.keys() {
            pending.changed.remove(name);
        }
        if !pending.changed.is_empty() {
            outbox.has_work.notify_one();
        }
        keys
    }

    async fn round(&mut self, valkey: &mut MultiplexedConnection, keys: &Keys) -> RedisResult<()> {
        let context = &self.table.context;
        let mut pipeline = redis::pipe();
        let replicas = format!("{}:replicas", self.share.name);
        self.beat += 1;
        if context.outbox.has_left.load(Ordering::SeqCst) {
            self.silent.push(context.run.clone());
        } else {
            pipeline.cmd("HSET").arg((&replicas, &*context.run, self.beat)).ignore();
        }
        for run in self.silent.drain(..) {
            pipeline.cmd("HDEL").arg((&replicas, &*run)).ignore();
        }
        pipeline.cmd("EXPIRE").arg((&replicas, SILENCE.as_secs())).ignore();
        pipeline.cmd("HGETALL").arg(&replicas);
        for (name, key) in keys {
            let hash = format!("{}:key:{name}", self.share.name);
            add_writes(&mut pipeline, &hash, key.with_account(|account, _, now| account.writes(now.time)));
            pipeline.cmd("HGETALL").arg(&hash);
        }
        let hashes: Vec<HashMap<String, String>> = pipeline.query_async(valkey).await?;

        let mut hashes = hashes.into_iter();
        let beats = hashes.next().into_iter().flatten().filter(|(run, _)| **run != *context.run);
        self.silent = self.roster.hear(beats, context.services.uptime());
        lock(&self.table.entries).replicas = self.roster.replicas();
        for (key, hash) in keys.values().zip(hashes) {
            // A share that another release has written in another form is left alone.
            let read = |(run, text): (String, String)| Some((run.into(), serde_json::from_str(&text).ok()?));
            let shares = hash.into_iter().filter_map(read).collect();
            key.with_account(|account, quota, now| {
                account.merge(quota, shares, |run| self.roster.is_alive(run), now);
            });
        }
        Ok(())
    }

    fn is_needed(&self) -> bool {
        lock(&self.table.entries).keys.values().any(|key| key.is_shared())
    }

    fn split(&self, why: &str) {
        let replicas = self.table.split();
        self.set_finding(Some(format!(
            "cannot share keys' limits through {} ({why:.200}), so this replica keeps to 1/{replicas} of each rate, \
             and of what was left of each budget: check [share] and the server",
            self.share.url
        )));
    }

    fn rejoin(&self) {
        self.table.rejoin();
        self.set_finding(None);
    }

    fn set_finding(&self, message: Option<String>) {
        self.table.context.services.findings.set(&Subject::Gateway, FindingCode::LimitsUnshared, message);
    }
}

fn add_writes(pipeline: &mut redis::Pipeline, hash: &str, writes: Writes) {
    for (run, share) in &writes.put {
        if let Ok(text) = serde_json::to_string(share) {
            pipeline.cmd("HSET").arg((hash, &**run, text)).ignore();
        }
    }
    for run in &writes.delete {
        pipeline.cmd("HDEL").arg((hash, &**run)).ignore();
    }
    if !writes.put.is_empty() {
        pipeline.cmd("EXPIRE").arg((hash, (writes.keep_for + LINGER).as_secs())).ignore();
    }
}

/// Returns the keys that follow `last`, going round, so that each has its turn.
fn next_batch(keys: &Keys, last: &mut Arc<str>) -> Keys {
    let after = keys.range::<str, _>((Bound::Excluded(&**last), Bound::Unbounded));
    let batch: Vec<_> = after.chain(keys).take(BATCH.min(keys.len())).collect();
    if let Some(&(name, _)) = batch.last() {
        *last = name.clone();
    }
    batch.into_iter().map(|(name, key)| (name.clone(), key.clone())).collect()
}

async fn within<T>(deadline: Duration, work: impl Future<Output = RedisResult<T>>) -> Result<T, String> {
    match timeout(deadline, work).await {
        Ok(result) => result.map_err(|error| explain_share_error(&error)),
        Err(_) => Err(format!("no answer within {deadline:?}")),
    }
}
