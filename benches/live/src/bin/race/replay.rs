//! One request of the replay: when its first token came, and whether its answer was whole.

use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use live::client::{self, Client};
use memchr::memmem;
use serde_json::Value;
use tokenweir::unstable::simulate::trace::Request;

use crate::{ReplyMode, prompts};

/// The text that begins the mock's first token. The event before it has only a role.
const FIRST_TOKEN: &[u8] = br#""content":" "#;

/// Returns the time to the first token, on the wall clock.
pub async fn ask(
    client: &Client,
    url: &str,
    request: &Request,
    block_size: u32,
    replies: ReplyMode,
) -> Result<Duration> {
    let body = prompts::body(request, block_size, replies == ReplyMode::Streamed);
    let sent = Instant::now();
    let sent_at = SystemTime::now();
    let reply = client.post(&format!("{url}/v1/chat/completions"), body).await?;
    let (ttft, last) = match replies {
        ReplyMode::Streamed => streamed(reply, sent).await?,
        ReplyMode::Whole => whole(reply, sent_at).await?,
    };
    let produced = &last["usage"]["completion_tokens"];
    let wanted = request.output_tokens;
    ensure!(*produced == wanted, "an answer has {produced} tokens in place of {wanted}");
    Ok(ttft)
}

async fn streamed(mut reply: Incoming, sent: Instant) -> Result<(Duration, Value)> {
    let mut events = Vec::new();
    let mut ttft = None;
    while let Some(frame) = reply.frame().await {
        events.extend_from_slice(&frame?.into_data().unwrap_or_default());
        if ttft.is_none() && memmem::find(&events, FIRST_TOKEN).is_some() {
            ttft = Some(sent.elapsed());
        }
    }
    let mut data = str::from_utf8(&events)?.lines().rev().filter_map(|line| line.strip_prefix("data: "));
    ensure!(data.next() == Some("[DONE]"), "a stream does not end with [DONE]");
    Ok((ttft.context("a stream has no token")?, serde_json::from_str(data.next().unwrap_or_default())?))
}

async fn whole(reply: Incoming, sent: SystemTime) -> Result<(Duration, Value)> {
    let reply: Value = serde_json::from_str(&client::text(reply).await?)?;
    let micros =
        reply["mock_first_token_us"].as_u64().context("a reply lacks the time of its first token")?;
    Ok(((UNIX_EPOCH + Duration::from_micros(micros)).duration_since(sent)?, reply))
}
