//! The clients. Anything but a whole reply with status 200 ends the benchmark.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use memchr::memmem;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::backend::{Backends, Pace};
use crate::chat::{ChatKind, ChatRequest};
use crate::http::Connection;

pub const CONVERSATIONS: usize = 16;
pub const SMALL: usize = 1 << 10;
/// The most streams that may be on their way to their first event, so that no listener's backlog overflows.
const MAX_OPENING: usize = 64;
pub const TIMEOUT: Duration = Duration::from_secs(20);
/// The pause between the requests whose latency is taken, so that each finds the proxy at rest.
const PAUSE: Duration = Duration::from_micros(500);

pub struct OpenStreams {
    readers: JoinSet<Result<()>>,
    events: Arc<AtomicU64>,
}

/// Keeps a connection busy for each conversation, and returns the number of requests.
pub async fn requests(port: u16, size: usize, kind: ChatKind, time: Duration) -> Result<u64> {
    let chats: Vec<_> =
        (0..CONVERSATIONS).map(|conversation| ChatRequest::new(conversation, size, kind)).collect();
    let start = Instant::now();
    let mut clients = JoinSet::new();
    for mut chat in chats {
        clients.spawn(async move {
            let mut connection = Connection::connect(port).await?;
            let mut count = 0;
            while start.elapsed() < time {
                exchange(&mut connection, &mut chat, |_| {}).await?;
                count += 1;
            }
            Ok(count)
        });
    }
    timeout(time + TIMEOUT, clients.join_all()).await.context("requests are stuck")?.into_iter().sum()
}

/// Returns the microseconds that small requests take, one at a time.
pub async fn latencies(port: u16, time: Duration) -> Result<Vec<f64>> {
    let mut connection = Connection::connect(port).await?;
    let mut chat = ChatRequest::new(0, SMALL, ChatKind::Plain);
    let start = Instant::now();
    let mut all = Vec::new();
    while start.elapsed() < time {
        let sent = Instant::now();
        timeout(TIMEOUT, exchange(&mut connection, &mut chat, |_| {}))
            .await
            .context("a request is stuck")??;
        all.push(sent.elapsed().as_secs_f64() * 1e6);
        // Nothing else runs on this thread, and tokio's timers are coarser.
        std::thread::sleep(PAUSE);
    }
    Ok(all)
}

impl OpenStreams {
    /// Opens `count` streams, and returns once each has had an event. More come at this pace.
    pub async fn open(port: u16, count: usize, pace: Pace, backends: &Backends) -> Result<Self> {
        backends.shared.pace.send_replace(Some(pace));
        let mut streams = Self { readers: JoinSet::new(), events: Arc::default() };
        let opening = Arc::new(Semaphore::new(MAX_OPENING));
        let open = async {
            for index in 0..count {
                let mut permit = Some(opening.clone().acquire_owned().await?);
                let events = streams.events.clone();
                streams.readers.spawn(async move {
                    let mut chat = ChatRequest::new(index % CONVERSATIONS, SMALL, ChatKind::Streamed);
                    let mut done = false;
                    let read = |piece: &[u8]| {
                        drop(permit.take());
                        events.fetch_add(memmem::find_iter(piece, "\n\n").count() as u64, Relaxed);
                        done = piece.ends_with(b"data: [DONE]\n\n");
                    };
                    exchange(&mut Connection::connect(port).await?, &mut chat, read).await?;
                    ensure!(done, "a stream ended without [DONE]");
                    Ok(())
                });
            }
            opening.acquire_many(MAX_OPENING as u32).await?.forget();
            anyhow::Ok(())
        };
        let opened = timeout(TIMEOUT, open).await;
        opened.with_context(|| format!("fewer than {} streams opened", streams.readers.len()))??;
        Ok(streams)
    }

    /// Counts the events that arrive within `time`.
    pub async fn watch(&self, time: Duration) -> u64 {
        let before = self.events.load(Relaxed);
        sleep(time).await;
        self.events.load(Relaxed) - before
    }

    pub async fn end(mut self, backends: &Backends) -> Result<()> {
        if let Some(early) = self.readers.try_join_next() {
            early??;
            anyhow::bail!("a stream ended before its time");
        }
        backends.shared.pace.send_replace(None);
        timeout(TIMEOUT, self.readers.join_all()).await.context("streams are stuck")?.into_iter().collect()
    }
}

pub async fn exchange(
    connection: &mut Connection,
    chat: &mut ChatRequest,
    read: impl FnMut(&[u8]),
) -> Result<()> {
    connection.send(chat.next()?).await?;
    let head = connection.head().await?;
    if head.path_or_status == "200" {
        return connection.body(&head, read).await;
    }
    let mut text = String::new();
    connection.body(&head, |piece| text += &String::from_utf8_lossy(piece)).await?;
    anyhow::bail!("status {}: {text:.300}", head.path_or_status)
}
