//! Two backends that answer at once, with replies and events in the shape of vLLM 0.35's.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Result;
use memchr::memmem;
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpSocket};
use tokio::runtime::Runtime;
use tokio::sync::watch;
use tokio::time::{Instant, MissedTickBehavior, interval_at};

use crate::chat::MODEL;
use crate::http::Connection;

const CONTEXT: usize = 262_144;
const BYTES_PER_TOKEN: usize = 4;
const ANSWER: &str = r#"Paris is the capital of France, and has been since 987.\n\nIt lies on the Seine, and its \"Île de la Cité\" holds Notre-Dame. About 2.1 million people live in the city itself, and some 12 million in the region around it. Would you like to know more?"#;
const METRICS: &str = "process_start_time_seconds 1.8e9\n\
    vllm:cache_config_info{block_size=\"16\",enable_prefix_caching=\"True\",engine=\"0\",num_gpu_blocks=\"131072\"} 1.0\n";
const ID: &str = r#""id":"chatcmpl-8172098b684da6c4","created":1798173184,"model":"qwen3""#;
const HEADERS: &str = "date: Fri, 25 Dec 2026 12:00:00 GMT\r\nserver: uvicorn\r\nvary: Origin\r\n\
    x-request-id: 472c432ffde6448fa2f8310d38dd8f54";

pub struct Backends {
    pub ports: Vec<u16>,
    pub shared: Arc<BackendState>,
    runtime: Option<Runtime>,
}

#[derive(Default)]
pub struct BackendState {
    /// With `None`, open streams end.
    pub pace: watch::Sender<Option<Pace>>,
    /// The numbers of requests that arrived with the model's forced `top_k`, and with each arm's temperature.
    pub forced: [AtomicU64; 3],
}

/// The time between a stream's events, and what they carry.
#[derive(Clone, Copy)]
pub struct Pace {
    pub gap: Duration,
    pub output: Output,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Output {
    Text,
    Reasoning,
    ToolCall,
}

impl Backends {
    /// Starts the backends on a thread of their own.
    pub fn start() -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let shared = Arc::<BackendState>::default();
        let mut ports = Vec::new();
        for _ in 0..2 {
            let _in_runtime = runtime.enter();
            let socket = TcpSocket::new_v4()?;
            socket.bind(([127, 0, 0, 1], 0).into())?;
            ports.push(socket.local_addr()?.port());
            runtime.spawn(accept(socket.listen(4096)?, shared.clone()));
        }
        Ok(Self { ports, shared, runtime: Some(runtime) })
    }
}

impl Drop for Backends {
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

async fn accept(listener: TcpListener, shared: Arc<BackendState>) {
    loop {
        match listener.accept().await {
            Ok((socket, _)) => {
                let shared = shared.clone();
                tokio::spawn(async move { serve(Connection::new(socket)?, &shared).await });
            }
            Err(_) => tokio::time::sleep(Duration::from_millis(10)).await,
        }
    }
}

async fn serve(mut connection: Connection, shared: &BackendState) -> Result<()> {
    let mut body = Vec::new();
    loop {
        let head = connection.head().await?;
        let is_chat = head.path_or_status == "/v1/chat/completions";
        let mut length = 0;
        // Only the two ends of each piece of a chat are kept: its messages do not matter, and copying them would cost.
        let keep = if is_chat { 768 } else { usize::MAX };
        body.clear();
        let take = |piece: &[u8]| {
            length += piece.len();
            body.extend(&piece[..piece.len().min(keep)]);
            body.extend(&piece[piece.len().saturating_sub(keep).max(piece.len().min(keep))..]);
        };
        connection.body(&head, take).await?;
        let has = |member: &str| memmem::find(&body, member.as_bytes()).is_some();
        let members = [r#""top_k":20"#, r#""temperature":0.7"#, r#""temperature":0.2"#];
        for (count, member) in shared.forced.iter().zip(members) {
            count.fetch_add(u64::from(is_chat && has(member)), Relaxed);
        }
        let tokens = length / BYTES_PER_TOKEN;
        let (status, text) = match head.path_or_status.as_str() {
            _ if is_chat && has(r#""stream":true"#) => {
                stream(&mut connection, shared, has(r#""include_usage":true"#).then_some(tokens)).await?;
                continue;
            }
            _ if is_chat => (200, completion(tokens)),
            "/v1/chat/completions/render" => (200, render(&serde_json::from_slice(&body)?, tokens)),
            "/v1/models" => {
                let model =
                    json!({"id": MODEL, "object": "model", "owned_by": "vllm", "max_model_len": CONTEXT});
                (200, json!({"object": "list", "data": [model]}).to_string())
            }
            "/version" => (200, r#"{"version":"0.35.0"}"#.into()),
            "/metrics" => (200, METRICS.into()),
            "/health" => (200, String::new()),
            _ => (404, r#"{"detail":"Not Found"}"#.into()),
        };
        let length = text.len();
        let reply = format!(
            "HTTP/1.1 {status} \r\n{HEADERS}\r\ncontent-type: application/json\r\ncontent-length: {length}\r\n\r\n{text}"
        );
        connection.send(reply.as_bytes()).await?;
    }
}

fn completion(tokens: usize) -> String {
    format!(
        r#"{{{ID},"object":"chat.completion","choices":[{{"index":0,"message":{{"role":"assistant","content":"{ANSWER}","refusal":null,"audio":null,"function_call":null,"reasoning":"The user asks about France."}},"logprobs":null,"finish_reason":"stop","stop_reason":null,"token_ids":null,"routed_experts":null,"weight_versions":null}}],"service_tier":null,"system_fingerprint":"vllm-0.35.0-6db850c2",{},"prompt_logprobs":null,"prompt_token_ids":null,"prompt_text":null,"kv_transfer_params":null,"ec_transfer_params":null,"metrics":null}}"#,
        usage(tokens)
    )
}

fn usage(tokens: usize) -> String {
    format!(
        r#""usage":{{"prompt_tokens":{tokens},"total_tokens":{},"completion_tokens":64,"prompt_tokens_details":{{"cached_tokens":{},"created_cache_tokens":0,"multimodal_tokens":null}},"completion_tokens_details":null}}"#,
        tokens + 64,
        tokens * 3 / 4 / 16 * 16
    )
}

/// Answers the render route, by which tokenweir learns the defaults and confirms one request in a hundred.
fn render(request: &Value, tokens: usize) -> String {
    let mut params = json!({"presence_penalty": 0.0, "frequency_penalty": 0.0, "repetition_penalty": 1.0,
        "temperature": 1.0, "max_tokens": CONTEXT - tokens});
    for name in [
        "temperature",
        "top_p",
        "top_k",
        "min_p",
        "max_tokens",
        "presence_penalty",
        "frequency_penalty",
        "repetition_penalty",
        "seed",
    ] {
        if !request[name].is_null() {
            params[name] = request[name].clone();
        }
    }
    format!(r#"{{"token_ids":[1{}],"sampling_params":{params}}}"#, ",19712".repeat(tokens.saturating_sub(1)))
}

/// Streams events until the pace changes. With `tokens`, it ends with a usage event for so many prompt tokens.
async fn stream(connection: &mut Connection, shared: &BackendState, tokens: Option<usize>) -> Result<()> {
    let chunk = |data: &str| format!("{:x}\r\ndata: {data}\n\n\r\n", data.len() + "data: \n\n".len());
    let event = |rest: &str| chunk(&format!(r#"{{{ID},"object":"chat.completion.chunk",{rest}}}"#));
    let mut pace = shared.pace.subscribe();
    let current = *pace.borrow_and_update();
    let delta = |text: &str, finish: &str| {
        let delta = match current.map_or(Output::Text, |pace| pace.output) {
            Output::Text => format!(r#""content":"{text}""#),
            Output::Reasoning => format!(r#""reasoning":"{text}""#),
            Output::ToolCall => {
                format!(r#""tool_calls":[{{"index":0,"function":{{"arguments":"{text}"}}}}]"#)
            }
        };
        event(&format!(
            r#""choices":[{{"index":0,"delta":{{{delta}}},"logprobs":null,"finish_reason":{finish},"token_ids":null}}],"kv_transfer_params":null"#
        ))
    };
    let head = format!(
        "HTTP/1.1 200 OK\r\n{HEADERS}\r\ncontent-type: text/event-stream; charset=utf-8\r\ntransfer-encoding: chunked\r\n\r\n"
    );
    connection.send((head + &delta("The", "null")).as_bytes()).await?;
    if let Some(Pace { gap, .. }) = current {
        // Streams that ticked together would share the proxy's wake-ups.
        let mut ticks = interval_at(Instant::now() + gap.mul_f64(fastrand::f64()), gap);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
        for word in ANSWER.split_inclusive(' ').cycle() {
            tokio::select! {
                _ = ticks.tick() => connection.send(delta(word, "null").as_bytes()).await?,
                _ = pace.changed() => break,
            }
        }
    }
    let usage = tokens.map(|tokens| event(&format!(r#""choices":[],{}"#, usage(tokens))));
    let end = delta("", r#""stop""#) + &usage.unwrap_or_default() + &chunk("[DONE]") + "0\r\n\r\n";
    connection.send(end.as_bytes()).await
}
