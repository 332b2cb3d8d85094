//! The two connections to Valkey: one appends our batches to the stream, and one reads everybody's. The link counts
//! as up once a batch of our own has come back.

use std::collections::BTreeSet;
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

use super::PeerSync;
use super::event::{EventBatch, PeerEvent, VERSION};
use super::replicas::{FORGET_AFTER, MissedRequests, PeerTable};
use crate::core::config;
use crate::core::record::FindingCode;
use crate::core::routing::BackendId;
use crate::core::sync::lock;
use crate::proxy::backends::BackendRegistry;
use crate::proxy::services::Subject;

const HEARTBEAT: Duration = Duration::from_secs(1);
/// Events gather for this long between batches.
const BATCH_INTERVAL: Duration = Duration::from_millis(5);
const MAX_EVENTS: usize = 128;
/// The entries that the stream keeps, from which a new replica learns the recent past.
const STREAM_LENGTH: usize = 100_000;
const ENTRIES_PER_READ: usize = 256;
const VALKEY_DEADLINE: Duration = Duration::from_secs(2);
/// The longest that we expect a request to run.
const LONGEST_REQUEST: Duration = Duration::from_secs(900);
/// These are the positions before every entry, and after every entry so far.
const START: &str = "0";
const END: &str = "$";

#[derive(Clone, Copy)]
struct PeerLink<'r> {
    registry: &'r BackendRegistry,
    share: &'r PeerSync,
}

/// Keeps the link up for as long as the gateway runs. Start it once the backends are known, because the stream's history
/// is read only once. Without `[share]` it returns at once.
pub async fn sync_with_peers(registry: Arc<BackendRegistry>) {
    let Some(share) = &registry.peers else { return };
    let Some(mut events) = lock(&share.events).take() else { return };
    let link = PeerLink { registry: &registry, share };
    let mut seq = 0;
    let mut position = START.to_owned();
    loop {
        let session = async {
            let writer = connect(&share.config).await?;
            let reader = connect(&share.config).await?;
            tokio::select! {
                failed = link.publish(writer, &mut events, &mut seq) => failed,
                failed = link.follow(reader, &mut position) => failed,
            }
        };
        let Err(error) = session.await;
        link.set_finding(FindingCode::ShareDown, Some(describe_error(&share.config, &error)));
        link.set_finding(FindingCode::ReplicaDiffers, None);
        link.update_status(None, MissedRequests::Open);
        sleep(HEARTBEAT).await;
        // The waiting events are stale by now. A gap in the sequence tells the others that some are lost.
        discard_waiting(&mut events);
        seq += 1;
    }
}

/// Reads the stream once, and writes nothing. The error is the message of `share_down`.
pub async fn check_share(share: &config::Share) -> Result<(), String> {
    let read = async {
        redis::cmd("XREAD").arg(("STREAMS", &share.name, END)).exec_async(&mut connect(share).await?).await
    };
    read.await.map_err(|error| describe_error(share, &error))
}

/// Returns the server's Unix time at which it added the entry, which is the first part of the entry's id.
fn time_of(entry: &StreamId) -> Duration {
    let millis = entry.id.split('-').next().and_then(|millis| millis.parse().ok());
    Duration::from_millis(millis.unwrap_or(0))
}

fn discard_waiting(events: &mut Receiver<PeerEvent>) {
    for _ in 0..events.len() {
        events.try_recv().ok();
    }
}

pub async fn connect(share: &config::Share) -> RedisResult<MultiplexedConnection> {
    let mut info = share.url.as_str().into_connection_info()?;
    if let Some(password) = &share.password {
        let settings = info.redis_settings().clone().set_password(password);
        info = info.set_redis_settings(settings);
    }
    let info = info.set_tcp_settings(redis::io::tcp::TcpSettings::default().set_nodelay(true));
    let config = AsyncConnectionConfig::new()
        .set_connection_timeout(Some(VALKEY_DEADLINE))
        .set_response_timeout(Some(HEARTBEAT + VALKEY_DEADLINE));
    redis::Client::open(info)?.get_multiplexed_async_connection_with_config(&config).await
}

/// Returns the cause in words that are safe to show.
pub fn explain_error(error: &RedisError) -> String {
    match error.to_string() {
        why if why.contains("Parse error") => "it does not answer as Valkey or Redis would".into(),
        why => why.replace(crate::core::wire::is_control_or_bidi, " "),
    }
}

fn describe_error(share: &config::Share, error: &RedisError) -> String {
    let why = explain_error(error);
    format!(
        "cannot use {} ({why:.200}), so this replica routes without the others' load and caches: check [share] and the server",
        share.url
    )
}

impl PeerLink<'_> {
    /// Appends the outbox's events to the stream in batches, and an empty batch as a heartbeat, until an error.
    async fn publish(
        self,
        mut valkey: MultiplexedConnection,
        outbox: &mut Receiver<PeerEvent>,
        seq: &mut u64,
    ) -> RedisResult<Infallible> {
        let mut events = Vec::new();
        loop {
            let is_full = events.len() == MAX_EVENTS;
            *seq += 1;
            let batch = EventBatch {
                seq: *seq,
                awaited: self.awaited_backends(),
                events: std::mem::take(&mut events),
                ..self.empty_batch()
            };
            let mut add = redis::cmd("XADD");
            add.arg(&self.share.config.name).arg(("MAXLEN", "~", STREAM_LENGTH, "*"));
            add.arg(("v", VERSION, "batch", batch.write())).exec_async(&mut valkey).await?;
            self.registry.services.metrics.count_share_events("sent", batch.events.len());
            if !is_full {
                sleep(BATCH_INTERVAL).await;
            }
            if self.share.outbox.overflowed.swap(false, Relaxed) {
                // Else we would announce requests whose ends are lost.
                discard_waiting(outbox);
                self.registry.services.metrics.count_share_events("overflow", 1);
                *seq += 1;
            }
            timeout(HEARTBEAT, outbox.recv_many(&mut events, MAX_EVENTS)).await.ok();
        }
    }

    /// Reads the stream. When this ends, the others' load is given back.
    async fn follow(
        self,
        mut valkey: MultiplexedConnection,
        position: &mut String,
    ) -> RedisResult<Infallible> {
        let mut replicas = PeerTable::default();
        let mut silence = Duration::ZERO;
        let mut is_up = false;
        loop {
            let mut read = redis::cmd("XREAD");
            read.arg((
                "COUNT",
                ENTRIES_PER_READ,
                "BLOCK",
                HEARTBEAT.as_millis() as u64,
                "STREAMS",
                &self.share.config.name,
                &*position,
            ));
            let reply: Option<StreamReadReply> = read.query_async(&mut valkey).await?;
            let entries =
                Vec::from_iter(reply.into_iter().flat_map(|reply| reply.keys).flat_map(|stream| stream.ids));
            let own = self.empty_batch();
            let is_current = entries.len() < ENTRIES_PER_READ;
            let mut missed = MissedRequests::Nothing;
            silence = if entries.is_empty() { silence + HEARTBEAT } else { Duration::ZERO };
            if silence >= FORGET_AFTER {
                // Not even our own batches come, so the stream has begun anew on a server whose clock is behind.
                *position = END.into();
                replicas = PeerTable::default();
                missed = MissedRequests::Open;
            }
            for entry in entries {
                let time = time_of(&entry);
                missed = missed.max(replicas.expire(time));
                match self.decode(&entry) {
                    Some(batch) if batch.replica == own.replica => is_up |= is_current,
                    Some(batch) => {
                        self.registry.services.metrics.count_share_events("received", batch.events.len());
                        missed = missed.max(replicas.apply_batch(
                            &self.registry.snapshot(),
                            time,
                            batch,
                            &own,
                            is_up,
                        ));
                    }
                    None => missed = MissedRequests::Open,
                }
                // Whatever ran so long ago is over.
                if time + LONGEST_REQUEST < UNIX_EPOCH.elapsed().unwrap_or_default() {
                    missed = missed.min(MissedRequests::Ended);
                }
                *position = entry.id;
            }
            let replica_count = if is_up { Some(replicas.len()) } else { None };
            self.update_status(replica_count, missed);
            if is_up {
                self.set_finding(FindingCode::ShareDown, None);
                self.set_finding(FindingCode::ReplicaDiffers, replicas.difference());
            }
        }
    }

    /// Returns the entry's batch. An entry that cannot be read is counted, and gives `None`.
    fn decode(self, entry: &StreamId) -> Option<EventBatch> {
        let field = |name| match entry.map.get(name) {
            Some(Value::BulkString(bytes)) => Some(bytes.as_slice()),
            _ => None,
        };
        let version = field("v");
        if version == Some(VERSION)
            && let Some(batch) = field("batch").and_then(EventBatch::read)
        {
            return Some(batch);
        }
        let is_other_version = version.is_some_and(|version| version != VERSION);
        let result = if is_other_version { "other_version" } else { "unreadable" };
        self.registry.services.metrics.count_share_events(result, 1);
        None
    }

    fn update_status(self, replicas: Option<usize>, missed: MissedRequests) {
        let now = self.registry.services.uptime();
        let until = match missed {
            MissedRequests::Nothing => Duration::ZERO,
            MissedRequests::Ended => now,
            MissedRequests::Open => now + LONGEST_REQUEST,
        };
        let before = {
            let mut status = lock(&self.share.link);
            status.unsynced_until = status.unsynced_until.max(until);
            std::mem::replace(&mut status.replicas, replicas)
        };
        self.registry.services.metrics.share_replicas.set(replicas.unwrap_or(0) as i64);
        if before.is_some() != replicas.is_some() {
            self.registry.peer_link_changed();
        }
    }

    fn set_finding(self, code: FindingCode, message: Option<String>) {
        self.registry.services.findings.set(&Subject::Gateway, code, message);
    }

    fn awaited_backends(self) -> Vec<BackendId> {
        let mut awaited = BTreeSet::new();
        for handle in self.registry.snapshot().schedulers() {
            handle.with_scheduler(|scheduler, _| awaited.extend(scheduler.awaited_backends()));
        }
        Vec::from_iter(awaited)
    }

    /// Returns a batch of this replica, without events.
    fn empty_batch(self) -> EventBatch {
        let log = &self.registry.services.audit;
        let config = xxh3_64(self.registry.snapshot().config().digest.as_bytes());
        let audit_key = xxh3_64(log.digest(b"share").as_bytes());
        EventBatch {
            replica: log.instance.into(),
            seq: 0,
            audit_key,
            config,
            awaited: Vec::new(),
            events: Vec::new(),
        }
    }
}
