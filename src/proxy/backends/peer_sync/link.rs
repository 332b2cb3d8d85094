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

use super::PeerSync;
use super::event::{EventBatch, PeerEvent, VERSION};
use super::replicas::{FORGET_AFTER, MissedRequests, Peers};
use crate::core::config;
use crate::core::record::FindingCode;
use crate::core::sync::lock;
use crate::proxy::backends::BackendRegistry;
use crate::proxy::services::Subject;

const HEARTBEAT: Duration = Duration::from_secs(1);
/// Events gather for this long between batches.
const BATCH_INTERVAL: Duration = Duration::from_millis(5);
const MAX_EVENTS: usize = 128;
/// The entries that the stream keeps for a new replica, and that one read takes.
const HISTORY: usize = 100_000;
const READ_AT_ONCE: usize = 256;
const VALKEY_DEADLINE: Duration = Duration::from_secs(2);
/// The longest that we expect a request to run.
const LONGEST_REQUEST: Duration = Duration::from_secs(900);
/// These are the positions before every entry, and after every entry so far.
const START: &str = "0";
const END: &str = "$";

#[derive(Clone, Copy)]
struct Link<'r> {
    registry: &'r BackendRegistry,
    share: &'r PeerSync,
}

/// Keeps the link up for as long as the gateway runs. Start it once the backends are known, because the stream's history
/// is read only once. Without `[share]` it returns at once.
pub async fn sync_with_peers(registry: Arc<BackendRegistry>) {
    let Some(share) = &registry.peers else { return };
    let Some(mut events) = lock(&share.events).take() else { return };
    let link = Link { registry: &registry, share };
    let mut seq = 0;
    let mut position = START.to_owned();
    loop {
        let session = async {
            let (writer, reader) = (connect(&share.config).await?, connect(&share.config).await?);
            tokio::select! {
                failed = link.publish(writer, &mut events, &mut seq) => failed,
                failed = link.follow(reader, &mut position) => failed,
            }
        };
        let Err(error) = session.await;
        link.set_finding(FindingCode::ShareDown, Some(explain(&share.config, &error)));
        link.set_finding(FindingCode::ReplicaDiffers, None);
        link.update_status(None, MissedRequests::Open);
        sleep(HEARTBEAT).await;
        // They are stale by now. The gap tells the others.
        discard_waiting(&mut events);
        seq += 1;
    }
}

/// Reads the stream once, and writes nothing. The error is the message of `share_down`.
pub async fn check_share(share: &config::Share) -> Result<(), String> {
    let read = async {
        redis::cmd("XREAD").arg(("STREAMS", &share.name, END)).exec_async(&mut connect(share).await?).await
    };
    read.await.map_err(|error| explain(share, &error))
}

fn discard_waiting(events: &mut Receiver<PeerEvent>) {
    for _ in 0..events.len() {
        events.try_recv().ok();
    }
}

async fn connect(share: &config::Share) -> RedisResult<MultiplexedConnection> {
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
        outbox: &mut Receiver<PeerEvent>,
        seq: &mut u64,
    ) -> RedisResult<Infallible> {
        let mut events = Vec::new();
        loop {
            let is_full = events.len() == MAX_EVENTS;
            *seq += 1;
            let batch = EventBatch { seq: *seq, events: std::mem::take(&mut events), ..self.empty_batch() };
            let mut add = redis::cmd("XADD");
            add.arg(&self.share.config.name).arg(("MAXLEN", "~", HISTORY, "*"));
            add.arg(("v", VERSION, "batch", batch.write())).exec_async(&mut valkey).await?;
            self.registry.services.metrics.share_events("sent", batch.events.len());
            if !is_full {
                sleep(BATCH_INTERVAL).await;
            }
            if self.share.outbox.overflowed.swap(false, Relaxed) {
                // Else we would announce requests whose ends are lost.
                discard_waiting(outbox);
                self.registry.services.metrics.share_events("overflow", 1);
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
        let mut replicas = Peers::default();
        let mut silence = Duration::ZERO;
        let mut is_up = false;
        loop {
            let mut read = redis::cmd("XREAD");
            read.arg((
                "COUNT",
                READ_AT_ONCE,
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
            let is_current = entries.len() < READ_AT_ONCE;
            let mut missed = MissedRequests::Nothing;
            silence = if entries.is_empty() { silence + HEARTBEAT } else { Duration::ZERO };
            if silence >= FORGET_AFTER {
                // Not even our own: the stream has begun anew on a server whose clock is behind.
                *position = END.into();
                replicas = Peers::default();
                missed = MissedRequests::Open;
            }
            for entry in entries {
                let time = Duration::from_millis(
                    entry.id.split('-').next().and_then(|ms| ms.parse().ok()).unwrap_or(0),
                );
                missed = missed.max(replicas.expire(time));
                match self.read(&entry) {
                    Some(batch) if batch.replica == own.replica => is_up |= is_current,
                    Some(batch) => {
                        self.registry.services.metrics.share_events("received", batch.events.len());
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
            self.update_status(is_up.then(|| replicas.len()), missed);
            if is_up {
                self.set_finding(FindingCode::ShareDown, None);
                self.set_finding(FindingCode::ReplicaDiffers, replicas.difference());
            }
        }
    }

    /// Returns `None` for an entry that cannot be read, and counts it.
    fn read(self, entry: &StreamId) -> Option<EventBatch> {
        let field = |name| match entry.map.get(name) {
            Some(Value::BulkString(bytes)) => Some(bytes.as_slice()),
            _ => None,
        };
        let is_other = field("v").is_some_and(|version| version != VERSION);
        let batch = field("batch").filter(|_| field("v") == Some(VERSION)).and_then(EventBatch::read);
        if batch.is_none() {
            self.registry
                .services
                .metrics
                .share_events(if is_other { "other_version" } else { "unreadable" }, 1);
        }
        batch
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
            status.unheard_until = status.unheard_until.max(until);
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

    /// Returns a batch of this replica, without events.
    fn empty_batch(self) -> EventBatch {
        let log = &self.registry.services.audit;
        let config = xxh3_64(self.registry.snapshot().config().digest.as_bytes());
        let audit_key = xxh3_64(log.digest(b"share").as_bytes());
        EventBatch { replica: log.instance.into(), seq: 0, audit_key, config, events: Vec::new() }
    }
}
