//! Exchanges stops and observations with the other replicas through Valkey: the stops in a hash, and the observations in
//! a stream. Valkey need keep nothing, since each replica writes again the stops that it lacks.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::streams::{StreamId, StreamReadReply};
use redis::{RedisResult, Value};
use tokio::sync::mpsc::Receiver;
use tokio::sync::oneshot;
use tokio::time::sleep;

use super::{Guards, Store};
use crate::core::config::Share;
use crate::core::experiment::{ArmState, Stops};
use crate::core::guard::Observation;
use crate::proxy::backends::{connect_to_share, explain_share_error};

const ROUND_EVERY: Duration = Duration::from_millis(250);
const RECONNECT_AFTER: Duration = Duration::from_secs(1);
const OBSERVATIONS_PER_ENTRY: usize = 256;
/// With entries of at most some 50 KB, this bounds the stream at about 50 MB.
const STREAM_LENGTH: usize = 1024;
const ENTRIES_PER_ROUND: usize = 128;
/// The field of an entry that holds the observations. Its name changes with their form, which postcard does not describe.
const OBSERVATIONS: &str = "observations1";
const REPLICA: &str = "replica";

struct Link {
    share: Share,
    guards: Arc<Guards>,
    outbox: Receiver<Observation>,
    /// The id of the last entry that was read.
    position: String,
    /// It is dropped after the first round, or the first failure.
    starting: Option<oneshot::Sender<()>>,
}

/// Starts the task, and returns when its first try has ended either way.
pub async fn start(share: Share, guards: Arc<Guards>, outbox: Receiver<Observation>) {
    let (starting, started) = oneshot::channel();
    tokio::spawn(
        Link { share, guards, outbox, position: "0".into(), starting: Some(starting) }.share_guards(),
    );
    started.await.ok();
}

impl Link {
    async fn share_guards(mut self) {
        loop {
            let ended = if self.guards.has_experiments() { self.session().await } else { Ok(()) };
            let problem = ended.as_ref().err().map(|error| {
                format!(
                    "cannot use {} ({:.200}), so this replica does not learn when another stops an arm, and \
                     tests the guards on its own requests alone",
                    self.share.url,
                    explain_share_error(error)
                )
            });
            self.guards.set_problem(Store::Valkey, problem);
            self.starting = None;
            sleep(if ended.is_ok() { ROUND_EVERY } else { RECONNECT_AFTER }).await;
        }
    }

    /// Makes rounds until one fails, or no experiment runs.
    async fn session(&mut self) -> RedisResult<()> {
        let mut valkey = connect_to_share(&self.share).await?;
        while self.guards.has_experiments() {
            self.exchange_stops(&mut valkey).await?;
            self.starting = None;
            self.exchange_observations(&mut valkey).await?;
            self.guards.set_problem(Store::Valkey, None);
            sleep(ROUND_EVERY).await;
        }
        Ok(())
    }

    async fn exchange_stops(&self, valkey: &mut MultiplexedConnection) -> RedisResult<()> {
        let hash = format!("{}:stops", self.share.name);
        let fields: HashMap<String, String> = redis::cmd("HGETALL").arg(&hash).query_async(valkey).await?;
        let read = |(key, text): (String, String)| Some((key, serde_json::from_str::<ArmState>(&text).ok()?));
        let stored =
            BTreeMap::from_iter(fields.into_iter().filter(|(key, _)| Stops::is_key(key)).filter_map(read));
        for (key, state) in self.guards.reconcile(&stored) {
            redis::cmd("HSET")
                .arg((&hash, key, serde_json::json!(state).to_string()))
                .exec_async(valkey)
                .await?;
        }
        Ok(())
    }

    async fn exchange_observations(&mut self, valkey: &mut MultiplexedConnection) -> RedisResult<()> {
        let stream = format!("{}:guards", self.share.name);
        let replica = self.guards.registry.services.audit.instance.to_string();
        let own = Vec::from_iter((0..self.outbox.len()).map_while(|_| self.outbox.try_recv().ok()));
        for entry in own.chunks(OBSERVATIONS_PER_ENTRY).filter_map(|chunk| postcard::to_stdvec(chunk).ok()) {
            let mut add = redis::cmd("XADD");
            add.arg((&stream, "MAXLEN", "~", STREAM_LENGTH, "*", REPLICA, &replica, OBSERVATIONS, entry));
            add.exec_async(valkey).await?;
        }
        let mut read = redis::cmd("XREAD");
        read.arg(("COUNT", ENTRIES_PER_ROUND, "STREAMS", &stream, &self.position));
        let reply: Option<StreamReadReply> = read.query_async(valkey).await?;
        for entry in reply.into_iter().flat_map(|reply| reply.keys).flat_map(|stream| stream.ids) {
            if field(&entry, REPLICA) != Some(replica.as_bytes()) {
                let theirs = field(&entry, OBSERVATIONS)
                    .and_then(|bytes| postcard::from_bytes::<Vec<Observation>>(bytes).ok());
                for observation in theirs.into_iter().flatten() {
                    self.guards.to_judge.try_send(observation).ok();
                }
            }
            self.position = entry.id;
        }
        Ok(())
    }
}

fn field<'e>(entry: &'e StreamId, name: &str) -> Option<&'e [u8]> {
    match entry.map.get(name)? {
        Value::BulkString(bytes) => Some(bytes),
        _ => None,
    }
}
