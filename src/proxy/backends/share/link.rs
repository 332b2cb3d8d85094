//! The two connections to Valkey: one appends our batches to the stream, and one reads everybody's. The link counts
//! as up once a batch of our own has come back.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, UNIX_EPOCH};

use redis::aio::MultiplexedConnection;
use redis::streams::{StreamId, StreamReadReply};
use redis::{AsyncConnectionConfig, IntoConnectionInfo, RedisError, RedisResult, Value};
use tokio::sync::mpsc::Receiver;
use tokio::time::{sleep, timeout};
use xxhash_rust::xxh3::xxh3_64;

use super::Share;
use super::event::{Batch, Event, VERSION};
use super::replicas::{Missed, Replicas, SILENCE};
use crate::core::config;
use crate::core::record::FindingCode;
use crate::proxy::backends::{Fleet, lock};

const HEARTBEAT: Duration = Duration::from_secs(1);
/// Events gather for this long between batches.
const GATHER: Duration = Duration::from_millis(5);
const MAX_EVENTS: usize = 128;
/// The entries that the stream keeps for a new replica, and that one read takes.
const HISTORY: usize = 100_000;
const READ: usize = 256;
const ANSWER: Duration = Duration::from_secs(2);
/// The longest that we expect a request to run.
const LONGEST_REQUEST: Duration = Duration::from_secs(900);
/// As the place to read from: before every entry, and after every one so far.
const START: &str = "0";
const END: &str = "$";

#[derive(Clone, Copy)]
struct Link<'f> {
    fleet: &'f Fleet,
    share: &'f Share,
}

pub async fn keep(fleet: Arc<Fleet>, mut events: Receiver<Event>) {
    let Some(share) = &fleet.share else { return };
    let (link, mut seq, mut place) = (Link { fleet: &fleet, share }, 0, START.to_owned());
    loop {
        let session = async {
            let (writer, reader) = (connect(&share.config).await?, connect(&share.config).await?);
            tokio::select! {
                failed = link.publish(writer, &mut events, &mut seq) => failed,
                failed = link.follow(reader, &mut place) => failed,
            }
        };
        let Err(error) = session.await;
        fleet.findings.set(None, FindingCode::ShareDown, Some(explain(&share.config, &error)));
        fleet.findings.set(None, FindingCode::ReplicaDiffers, None);
        link.note(None, Missed::Open);
        sleep(HEARTBEAT).await;
        // They are stale by now. The gap tells the others.
        (0..events.len()).for_each(|_| drop(events.try_recv()));
        seq += 1;
    }
}

/// Reads the stream once, and writes nothing. The error is the message of `share_down`.
pub async fn try_share(share: &config::Share) -> Result<(), String> {
    let read = async {
        redis::cmd("XREAD").arg(("STREAMS", &share.name, END)).exec_async(&mut connect(share).await?).await
    };
    read.await.map_err(|error| explain(share, &error))
}

async fn connect(share: &config::Share) -> RedisResult<MultiplexedConnection> {
    let mut info = share.url.as_str().into_connection_info()?;
    if let Some(password) = &share.password {
        let settings = info.redis_settings().clone().set_password(password);
        info = info.set_redis_settings(settings);
    }
    let info = info.set_tcp_settings(redis::io::tcp::TcpSettings::default().set_nodelay(true));
    let config = AsyncConnectionConfig::new()
        .set_connection_timeout(Some(ANSWER))
        .set_response_timeout(Some(HEARTBEAT + ANSWER));
    redis::Client::open(info)?.get_multiplexed_async_connection_with_config(&config).await
}

fn explain(share: &config::Share, error: &RedisError) -> String {
    let why = match error.to_string() {
        why if why.contains("Parse error") => "it does not answer as Valkey or Redis would".into(),
        why => why.replace(crate::core::wire::is_control_or_bidi, " "),
    };
    format!(
        "cannot use {} ({why:.200}), so this replica routes without the others' load and caches: check [share] and the server",
        share.url
    )
}

impl Link<'_> {
    async fn publish(
        self,
        mut valkey: MultiplexedConnection,
        outbox: &mut Receiver<Event>,
        seq: &mut u64,
    ) -> RedisResult<Infallible> {
        let mut events = Vec::new();
        loop {
            let is_full = events.len() == MAX_EVENTS;
            *seq += 1;
            let batch = Batch { seq: *seq, events: std::mem::take(&mut events), ..self.own() };
            let mut add = redis::cmd("XADD");
            add.arg(&self.share.config.name).arg(("MAXLEN", "~", HISTORY, "*"));
            add.arg(("v", VERSION, "batch", batch.write())).exec_async(&mut valkey).await?;
            self.fleet.metrics.share_events("sent", batch.events.len());
            if !is_full {
                sleep(GATHER).await;
            }
            if self.share.outbox.overflowed.swap(false, Relaxed) {
                // Else we would announce requests whose ends are lost.
                (0..outbox.len()).for_each(|_| drop(outbox.try_recv()));
                self.fleet.metrics.share_events("overflow", 1);
                *seq += 1;
            }
            timeout(HEARTBEAT, outbox.recv_many(&mut events, MAX_EVENTS)).await.ok();
        }
    }

    /// When it ends, the others' load goes with it.
    async fn follow(self, mut valkey: MultiplexedConnection, place: &mut String) -> RedisResult<Infallible> {
        let (mut replicas, mut silence, mut is_up) = (Replicas::default(), Duration::ZERO, false);
        loop {
            let mut read = redis::cmd("XREAD");
            read.arg((
                "COUNT",
                READ,
                "BLOCK",
                HEARTBEAT.as_millis() as u64,
                "STREAMS",
                &self.share.config.name,
                &*place,
            ));
            let reply: Option<StreamReadReply> = read.query_async(&mut valkey).await?;
            let entries =
                Vec::from_iter(reply.into_iter().flat_map(|reply| reply.keys).flat_map(|stream| stream.ids));
            let (own, is_current, mut missed) = (self.own(), entries.len() < READ, Missed::Nothing);
            silence = if entries.is_empty() { silence + HEARTBEAT } else { Duration::ZERO };
            if silence >= SILENCE {
                // Not even our own: the stream has begun anew on a server whose clock is behind.
                (*place, replicas, missed) = (END.into(), Replicas::default(), Missed::Open);
            }
            for entry in entries {
                let time = Duration::from_millis(
                    entry.id.split('-').next().and_then(|ms| ms.parse().ok()).unwrap_or(0),
                );
                missed = missed.max(replicas.expire(time));
                match self.read(&entry) {
                    Some(batch) if batch.replica == own.replica => is_up |= is_current,
                    Some(batch) => {
                        self.fleet.metrics.share_events("received", batch.events.len());
                        missed = missed.max(replicas.hear(self.fleet, time, batch, &own, is_up));
                    }
                    None => missed = Missed::Open,
                }
                // Whatever ran so long ago is over.
                if time + LONGEST_REQUEST < UNIX_EPOCH.elapsed().unwrap_or_default() {
                    missed = missed.min(Missed::Ended);
                }
                *place = entry.id;
            }
            self.note(is_up.then(|| replicas.len()), missed);
            if is_up {
                self.fleet.findings.set(None, FindingCode::ShareDown, None);
                self.fleet.findings.set(None, FindingCode::ReplicaDiffers, replicas.difference());
            }
        }
    }

    /// Counts an entry that it skips.
    fn read(self, entry: &StreamId) -> Option<Batch> {
        let field = |name| match entry.map.get(name) {
            Some(Value::BulkString(bytes)) => Some(bytes.as_slice()),
            _ => None,
        };
        let is_other = field("v").is_some_and(|version| version != VERSION);
        let batch = field("batch").filter(|_| field("v") == Some(VERSION)).and_then(Batch::read);
        if batch.is_none() {
            self.fleet.metrics.share_events(if is_other { "other_version" } else { "unreadable" }, 1);
        }
        batch
    }

    fn note(self, replicas: Option<usize>, missed: Missed) {
        let now = self.fleet.epoch.elapsed();
        let until = match missed {
            Missed::Nothing => Duration::ZERO,
            Missed::Ended => now,
            Missed::Open => now + LONGEST_REQUEST,
        };
        let before = {
            let mut hearing = lock(&self.share.hearing);
            hearing.unheard = hearing.unheard.max(until);
            std::mem::replace(&mut hearing.replicas, replicas)
        };
        self.fleet.metrics.share_replicas.set(replicas.unwrap_or(0) as i64);
        if before.is_some() != replicas.is_some() {
            self.fleet.review_apartness();
        }
    }

    fn own(self) -> Batch {
        let (log, config) = (&self.fleet.log, xxh3_64(self.fleet.lineup().config.digest.as_bytes()));
        let audit_key = xxh3_64(log.digest(b"share").as_bytes());
        Batch { replica: log.instance.into(), seq: 0, audit_key, config, events: Vec::new() }
    }
}
