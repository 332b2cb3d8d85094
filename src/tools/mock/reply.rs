//! Runs a job into a reply, whole or as server-sent events. The shapes are in `reply/`.

mod completions;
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

use super::generation::{Generation, Output, Step};
use super::job::{Job, Route};
use super::refusal::Refusal;
use super::{Engine, Mock, Stored, tokens};

/// Generation waits for a client that is this many events behind.
const BACKLOG: usize = 16;

/// The JSON of one route.
trait Shape: Sync {
    fn whole(&self, job: &Job, output: &Output) -> Value;
    /// The events before the first token, for each token, and after the last.
    fn opening(&self, job: &Job, output: &Output) -> Vec<Value>;
    fn step(&self, job: &Job, step: &Step) -> Vec<Value>;
    fn closing(&self, job: &Job, output: &Output) -> Vec<Value>;
}

/// The body of a streamed reply. Dropping it ends the generation behind it.
pub struct Events(mpsc::Receiver<Bytes>);

pub async fn whole(mock: &Mock, job: &Job) -> Value {
    let mut generation = Generation::start(mock, job).await;
    while generation.next().await.is_some() {}
    let output = finish(mock, job, generation);
    // A benchmark has no other way to see the first token of a reply that is not streamed.
    let first_token = output.first_token.map(|at| json!({"mock_first_token_us": at.as_microsecond()}));
    merged(shape(job).whole(job, &output), first_token.into())
}

pub fn streamed(mock: Arc<Mock>, job: Job) -> Events {
    Events::written_by(|mut writer| async move {
        let hung_up = writer.client.clone();
        let write = async {
            let (shape, mut generation) = (shape(&job), Generation::start(&mock, &job).await);
            writer.send(shape.opening(&job, generation.output())).await;
            while let Some(step) = generation.next().await {
                writer.send(shape.step(&job, &step)).await;
            }
            writer.send(shape.closing(&job, &finish(&mock, &job, generation))).await;
        };
        tokio::select! {
            biased;
            () = hung_up.closed() => {}
            () = write => {}
        }
    })
}

/// On two routes, SGLang 1.0 has answered 200 by the time it checks a stream's values.
pub fn refused_in_stream(job: &Job, refusal: &Refusal) -> Option<Events> {
    let events = match (job.engine, job.route, job.stream) {
        (Engine::Sglang, Route::Responses, true) => responses::failure(job, &refusal.to_string()),
        (Engine::Sglang, Route::Messages, true) => messages::failure(job, &refusal.to_string()),
        _ => return None,
    };
    Some(Events::written_by(|mut writer| async move { writer.send(events).await }))
}

/// `object` with the fields of `more`, if that is an object too.
pub fn merged(mut object: Value, more: Value) -> Value {
    if let (Value::Object(object), Value::Object(more)) = (&mut object, more) {
        object.extend(more);
    }
    object
}

/// `object` with a null for each of the space-separated `names` that it lacks.
fn nulls(mut object: Value, names: &str) -> Value {
    for name in names.split_whitespace() {
        object[name] = object[name].take();
    }
    object
}

fn shape(job: &Job) -> &'static dyn Shape {
    match job.route {
        Route::Chat | Route::Completions => &completions::Completions,
        Route::Responses => &responses::Responses,
        Route::Messages => &messages::Messages,
    }
}

/// Comes before the reply's end, so a client that has read it all finds the response stored.
fn finish(mock: &Mock, job: &Job, mut generation: Generation) -> Output {
    let output = std::mem::take(generation.output());
    if (job.engine, job.route) == (Engine::Sglang, Route::Responses) && job.body["store"] != false {
        let answer = tokens::encode(&output.answer().text).chain([tokens::END]);
        let history = job.prompt.iter().copied().chain(answer).collect();
        let response = shape(job).whole(job, &output);
        mock.state().stored.put(job.id.clone(), Stored { response, history });
    }
    output
}

struct Writer {
    client: mpsc::Sender<Bytes>,
    sent: usize,
}

impl Writer {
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

impl Events {
    fn written_by<F: Future<Output = ()> + Send + 'static>(write: impl FnOnce(Writer) -> F) -> Self {
        let (client, frames) = mpsc::channel(BACKLOG);
        tokio::spawn(write(Writer { client, sent: 0 }));
        Self(frames)
    }
}

impl Body for Events {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        self.0.poll_recv(cx).map(|frame| frame.map(Frame::data).map(Ok))
    }
}
