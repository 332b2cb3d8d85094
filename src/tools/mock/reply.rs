//! Runs a job into a reply, whole or as server-sent events. The shapes are in `reply/`.

mod completions;
mod logprobs;
mod messages;
mod responses;

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use hyper::body::{Body, Frame};
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::generation::{Generation, GenerationOutput, OutputDelta};
use super::job::{MockJob, MockRoute};
use super::refusal::MockRefusal;
use super::{MockEngine, MockKind, StoredResponse, tokens};

/// Generation waits for a client that is this many events behind.
const MAX_UNSENT_EVENTS: usize = 16;

/// Builds the JSON of one route's replies.
trait ReplyFormat: Sync {
    /// Returns the body of a reply that is not streamed.
    fn whole(&self, job: &MockJob, output: &GenerationOutput) -> Value;
    /// Returns a stream's events before the first token.
    fn opening(&self, job: &MockJob, output: &GenerationOutput) -> Vec<Value>;
    /// Returns a stream's events for one step.
    fn step(&self, job: &MockJob, step: &OutputDelta) -> Vec<Value>;
    /// Returns a stream's events after the last token.
    fn closing(&self, job: &MockJob, output: &GenerationOutput) -> Vec<Value>;
}

/// The body of a streamed reply. Dropping it ends the generation behind it.
pub struct EventStream(mpsc::Receiver<Bytes>);

pub async fn whole(mock: &MockEngine, job: &MockJob) -> Value {
    let mut generation = Generation::start(mock, job).await;
    while generation.next().await.is_some() {}
    let output = finish(mock, job, generation);
    // A benchmark has no other way to see the first token of a reply that is not streamed.
    let first_token = output.first_token.map(|at| json!({"mock_first_token_us": at.as_microsecond()}));
    let handover = super::handover::offered(mock, job, output.cached);
    merged(merged(reply_format(job).whole(job, &output), first_token.into()), handover.into())
}

pub fn streamed(mock: Arc<MockEngine>, job: MockJob) -> EventStream {
    EventStream::spawn(|mut writer| async move {
        let client = writer.client.clone();
        let write = async {
            let format = reply_format(&job);
            let mut generation = Generation::start(&mock, &job).await;
            writer.send(format.opening(&job, generation.output())).await;
            while let Some(step) = generation.next().await {
                writer.send(format.step(&job, &step)).await;
            }
            writer.send(format.closing(&job, &finish(&mock, &job, generation))).await;
        };
        tokio::select! {
            biased;
            () = client.closed() => {}
            () = write => {}
        }
    })
}

/// Returns a refusal as a stream's events, on the two routes where SGLang 1.0 has already answered 200 by the
/// time it checks the values.
pub fn refused_in_stream(job: &MockJob, refusal: &MockRefusal) -> Option<EventStream> {
    let events = match (job.engine, job.route, job.stream) {
        (MockKind::Sglang, MockRoute::Responses, true) => responses::failure(job, &refusal.to_string()),
        (MockKind::Sglang, MockRoute::Messages, true) => messages::failure(job, &refusal.to_string()),
        _ => return None,
    };
    Some(EventStream::spawn(|mut writer| async move { writer.send(events).await }))
}

/// Returns `object` with the fields of `more`, if that is an object too.
pub fn merged(mut object: Value, more: Value) -> Value {
    if let (Value::Object(object), Value::Object(more)) = (&mut object, more) {
        object.extend(more);
    }
    object
}

/// Returns `object` with one more field. It moves the value, where `json!` would copy all of a reply's logprobs.
fn with_field(mut object: Value, name: &str, value: Value) -> Value {
    object[name] = value;
    object
}

/// Returns `object` with a null for each of the space-separated `names` that it lacks.
fn with_nulls(mut object: Value, names: &str) -> Value {
    for name in names.split_whitespace() {
        object[name] = object[name].take();
    }
    object
}

fn reply_format(job: &MockJob) -> &'static dyn ReplyFormat {
    match job.route {
        MockRoute::Chat | MockRoute::Completions => &completions::Completions,
        MockRoute::Responses => &responses::Responses,
        MockRoute::Messages => &messages::Messages,
    }
}

/// Ends the generation, and stores the response where the engine would. This comes before the reply's end, so
/// that a client that has read it all finds the response stored.
fn finish(mock: &MockEngine, job: &MockJob, mut generation: Generation) -> GenerationOutput {
    let output = std::mem::take(generation.output());
    if (job.engine, job.route) == (MockKind::Sglang, MockRoute::Responses) && job.body["store"] != false {
        let answer = tokens::encode(&output.answer().text).chain([tokens::END]);
        let history = job.prompt.iter().copied().chain(answer).collect();
        let response = reply_format(job).whole(job, &output);
        mock.state().stored.put(job.id.clone(), StoredResponse { response, history });
    }
    output
}

struct EventWriter {
    client: mpsc::Sender<Bytes>,
    sent: usize,
}

impl EventWriter {
    async fn send(&mut self, events: Vec<Value>) {
        for mut event in events {
            if event["type"].as_str().is_some_and(|name| name.starts_with("response.")) {
                event["sequence_number"] = self.sent.into();
            }
            let frame = match (event["type"].as_str(), event.as_str()) {
                (Some(name), _) => format!("event: {name}\ndata: {event}\n\n"),
                (None, Some(marker)) => format!("data: {marker}\n\n"),
                (None, None) => format!("data: {event}\n\n"),
            };
            self.sent += 1;
            self.client.send(frame.into()).await.ok();
        }
    }
}

impl EventStream {
    fn spawn<F: Future<Output = ()> + Send + 'static>(write: impl FnOnce(EventWriter) -> F) -> Self {
        let (client, frames) = mpsc::channel(MAX_UNSENT_EVENTS);
        tokio::spawn(write(EventWriter { client, sent: 0 }));
        Self(frames)
    }
}

impl Body for EventStream {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        self.0.poll_recv(cx).map(|frame| frame.map(Frame::data).map(Ok))
    }
}
