//! Follows the responses that engines generate in the background, until each can be billed.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::StatusCode;
use jiff::Timestamp;
use tokio::time::{Instant, sleep};

use super::Gateway;
use super::key_limiter::{Permit, Reservation};
use crate::core::engine::Endpoint;
use crate::core::metering::{Extent, Timing, Work};
use crate::core::record::{BackgroundEnd, LogEntry, RequestRecord, Time, Usage, UsageRecord};
use crate::core::response::{StoredStatus, read_stored_response};
use crate::core::sync::lock;
use crate::proxy::backends::Backend;
use crate::proxy::services::run_blocking_if_large;

/// The most responses that are followed. A key may have as many as are still free, so none can take them all.
const MAX_FOLLOWED: usize = 4096;
const MAX_TIME: Duration = Duration::from_secs(6 * 3600);
/// A response whose backend has not answered for this long is lost.
const MAX_SILENCE: Duration = Duration::from_secs(60);
const POLL_DEADLINE: Duration = Duration::from_secs(10);
/// The wait between two questions is this part of the response's age, within these bounds.
const POLLS_PER_AGE: u32 = 8;
const MIN_INTERVAL: Duration = Duration::from_millis(100);
const MAX_INTERVAL: Duration = Duration::from_secs(5);

/// The responses that still run. Whoever takes one out settles it before giving up the lock, so that each has exactly one
/// line, and that comes before the log's end.
#[derive(Default)]
pub struct BackgroundResponses(Mutex<Followed>);

#[derive(Default)]
struct Followed {
    by_request: HashMap<String, BackgroundResponse>,
    count_by_key: HashMap<Option<String>, usize>,
}

/// What a request still holds after its reply, until [`Self::settle`].
pub struct BackgroundResponse {
    line: UsageRecord,
    work: Work,
    sent: Instant,
    /// How far its stream had got when that was cut, if it had one.
    pub streamed: Option<Extent>,
    pub permit: Option<Permit>,
    pub reservation: Option<Reservation>,
}

/// How a response ended, as far as its backend has shown.
struct Ending {
    end: BackgroundEnd,
    reported: Usage,
    at: Instant,
    was_seen_running: bool,
}

impl BackgroundResponse {
    /// The engine has had the request for `age`.
    pub fn new(record: &RequestRecord, work: Work, age: Duration) -> Self {
        let line = UsageRecord {
            time: record.time,
            id: record.id.clone(),
            arrived: record.time,
            surface: record.surface,
            key: record.key.clone(),
            model: record.model.clone(),
            served_model: record.served_model.clone(),
            end: BackgroundEnd::Unfollowed,
            usage: Usage::default(),
        };
        Self { line, work, sent: Instant::now() - age, streamed: None, permit: None, reservation: None }
    }

    /// Starts a task that asks `backend` about the response until it ends. Without room for that, it is settled now.
    pub fn follow(self, gateway: &Arc<Gateway>, backend: &Arc<Backend>, response_id: &str) {
        if gateway.services.is_cutting_off() {
            return self.settle(gateway, Ending::unseen(BackgroundEnd::ShuttingDown));
        }
        let mut followed = lock(&gateway.background.0);
        // The id is the engine's text, and must not lead to another route.
        let is_id = |byte: u8| byte.is_ascii_alphanumeric() || b"_-".contains(&byte);
        if response_id.is_empty() || !response_id.bytes().all(is_id) || !followed.has_room_for(&self.line.key)
        {
            return self.settle(gateway, Ending::unseen(BackgroundEnd::Unfollowed));
        }
        let (id, sent) = (self.line.id.clone(), self.sent);
        followed.insert(self);
        drop(followed);
        let path = format!("{}{response_id}", Endpoint::STORED_RESPONSE.path);
        let (gateway, backend) = (gateway.clone(), backend.clone());
        tokio::spawn(async move {
            let ending = poll_until_end(&gateway, &backend, &path, sent).await;
            let mut followed = lock(&gateway.background.0);
            if let Some(response) = followed.remove(&id) {
                response.settle(&gateway, ending);
            }
        });
    }

    /// Bills the response, and gives back what it held. Each response comes here exactly once, however it ends.
    fn settle(self, gateway: &Gateway, Ending { end, reported, at, was_seen_running }: Ending) {
        let time = at.saturating_duration_since(self.sent);
        let extent = match (end, self.streamed) {
            (BackgroundEnd::Unfollowed | BackgroundEnd::ShuttingDown, _) => Extent::Continuing(time),
            (BackgroundEnd::Finished, _) => Extent::Unseen { time, has_read_prompt: true },
            (BackgroundEnd::Failed, streamed) => streamed.unwrap_or(Extent::Unstarted),
            // It ended with its stream, as it always does on SGLang.
            (_, Some(streamed)) if !was_seen_running => streamed,
            _ => Extent::Unseen { time, has_read_prompt: false },
        };
        let mut estimator = lock(&gateway.estimator);
        if end == BackgroundEnd::Finished {
            estimator.learn(&self.work, reported, Timing { duration: time, stream: None });
        }
        let usage = estimator.complete(&self.work, reported, extent);
        drop(estimator);
        if let Some(reservation) = self.reservation {
            reservation.settle(&usage);
        }
        gateway.services.metrics.count_key_tokens(self.line.key.as_deref(), &usage);
        let line = UsageRecord { time: Time(Timestamp::now()), end, usage, ..self.line };
        gateway.services.audit.write(LogEntry::Usage(line));
    }
}

impl BackgroundResponses {
    pub fn has_any_of(&self, key: Option<&str>) -> bool {
        lock(&self.0).count_by_key.contains_key(&key.map(str::to_owned))
    }

    /// Writes an estimate for each response that still runs, because the gateway stops.
    pub fn settle_all(&self, gateway: &Gateway) {
        let mut followed = lock(&self.0);
        for response in std::mem::take(&mut *followed).by_request.into_values() {
            response.settle(gateway, Ending::unseen(BackgroundEnd::ShuttingDown));
        }
    }
}

impl Followed {
    fn has_room_for(&self, key: &Option<String>) -> bool {
        self.count_by_key.get(key).copied().unwrap_or(0) + self.by_request.len() < MAX_FOLLOWED
    }

    fn insert(&mut self, response: BackgroundResponse) {
        *self.count_by_key.entry(response.line.key.clone()).or_default() += 1;
        self.by_request.insert(response.line.id.clone(), response);
    }

    fn remove(&mut self, id: &str) -> Option<BackgroundResponse> {
        let response = self.by_request.remove(id)?;
        match self.count_by_key.get_mut(&response.line.key) {
            Some(count @ 2..) => *count -= 1,
            _ => _ = self.count_by_key.remove(&response.line.key),
        }
        Some(response)
    }
}

impl Ending {
    fn unseen(end: BackgroundEnd) -> Self {
        Self { end, reported: Usage::default(), at: Instant::now(), was_seen_running: false }
    }
}

async fn poll_until_end(gateway: &Gateway, backend: &Backend, path: &str, sent: Instant) -> Ending {
    let mut seen_running = Instant::now();
    let mut was_seen_running = false;
    while sent.elapsed() < MAX_TIME {
        sleep((sent.elapsed() / POLLS_PER_AGE).clamp(MIN_INTERVAL, MAX_INTERVAL)).await;
        let pool = backend.state().pool;
        let reply = backend.client(&gateway.services, &pool).fetch(path, None, POLL_DEADLINE).await;
        let lost = Ending { at: seen_running, was_seen_running, ..Ending::unseen(BackgroundEnd::Lost) };
        let status = match reply {
            Ok(reply) if reply.status.is_success() => {
                run_blocking_if_large(reply.body.len(), || read_stored_response(&reply.body))
            }
            Ok(reply) if reply.status == StatusCode::NOT_FOUND => return lost,
            Ok(reply) if matches!(reply.status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) => break,
            _ => None,
        };
        match status {
            Some(StoredStatus::Running) => {
                seen_running = Instant::now();
                was_seen_running = true;
            }
            Some(StoredStatus::Ended(end, reported)) => {
                return Ending {
                    end,
                    reported,
                    at: seen_running + seen_running.elapsed() / 2,
                    was_seen_running,
                };
            }
            None if seen_running.elapsed() >= MAX_SILENCE => return lost,
            None => {}
        }
    }
    Ending::unseen(BackgroundEnd::Unfollowed)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::engine::Surface;
    use crate::core::metering::RequestSize;

    #[tokio::test]
    async fn one_key_leaves_room_for_another_and_an_end_gives_room_back() {
        let size = RequestSize { prompt_bytes: 0, sequences: 1, continues: false };
        let work = Work {
            model: 0,
            caller: 0,
            backend: 0,
            generates: true,
            size,
            cached_share: 0.0,
            output_limit: None,
            context: None,
        };
        let (mut followed, flood) = (Followed::default(), Some("flood".to_owned()));
        for id in 0..MAX_FOLLOWED / 2 {
            assert!(followed.has_room_for(&flood));
            let mut record =
                RequestRecord::new(id.to_string(), Time(Timestamp::UNIX_EPOCH), "", Surface::Responses, "");
            record.key.clone_from(&flood);
            followed.insert(BackgroundResponse::new(&record, work, Duration::ZERO));
        }
        assert!(!followed.has_room_for(&flood) && followed.has_room_for(&Some("other".into())));
        assert!(followed.remove("7").is_some() && followed.remove("7").is_none());
        assert!(followed.has_room_for(&flood));
    }
}
