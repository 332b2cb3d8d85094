//! Sends the log's lines to an OTLP collector, each unchanged as a record's body, so that the chain verifies from any store.
//! The SDK's exporter would drop records without a count.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use http::{Request, StatusCode, header};
use jiff::Timestamp;
use opentelemetry_proto::tonic::collector::logs::v1::{ExportLogsServiceRequest, ExportLogsServiceResponse};
use opentelemetry_proto::tonic::common::v1::{AnyValue, InstrumentationScope, KeyValue, any_value};
use opentelemetry_proto::tonic::logs::v1::{LogRecord, ResourceLogs, ScopeLogs, SeverityNumber};
use opentelemetry_proto::tonic::resource::v1::Resource;
use prost::Message;
use tokio::runtime::Handle;

use super::echo::{Echo, State};
use crate::core::wire::json::{Json, Object};
use crate::proxy::net::HttpClient;

const ANSWER: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(1);
/// The statuses that OTLP allows a client to retry.
const PASSING: [u16; 4] = [429, 502, 503, 504];

struct Collector {
    url: String,
    client: HttpClient,
    runtime: Handle,
    instance: String,
}

enum Setback {
    Passing(String),
    /// So many lines will not arrive.
    Refused(u64, String),
}

/// Call it on the runtime.
pub fn start(url: &str, client: HttpClient, instance: String) -> io::Result<Echo> {
    let collector = Collector { url: url.into(), client, runtime: Handle::current(), instance };
    Echo::start("audit-otlp", move |text, state| collector.deliver(text, state))
}

impl Collector {
    /// Tries for as long as there is hope. Meanwhile later lines wait, up to their bound.
    fn deliver(&self, text: &[u8], state: &State) {
        let records =
            Vec::from_iter(text.split(|&byte| byte == b'\n').filter(|line| !line.is_empty()).map(record));
        let (lines, body) = (records.len() as u64, Bytes::from(self.request(records).encode_to_vec()));
        let say = |why: String| state.trouble.store(Some(Arc::new(format!("{}: {why}", self.url))));
        loop {
            match self.post(body.clone(), lines) {
                Ok(()) => return state.trouble.store(None),
                Err(Setback::Passing(why)) => say(why),
                Err(Setback::Refused(lines, why)) => {
                    say(why);
                    state.missed.fetch_add(lines, Relaxed);
                    return;
                }
            }
            std::thread::sleep(RETRY);
        }
    }

    fn post(&self, body: Bytes, lines: u64) -> Result<(), Setback> {
        let request =
            Request::post(&self.url).header(header::CONTENT_TYPE, "application/x-protobuf").body(body);
        let (client, request) =
            (self.client.clone(), request.map_err(|error| Setback::Refused(lines, error.to_string()))?);
        // As a task, which a runtime that is ending drops without a panic here.
        let (done, reply) = std::sync::mpsc::channel();
        self.runtime.spawn(async move { done.send(client.exchange(request, ANSWER).await).ok() });
        let reply = reply.recv().map_err(|_| Setback::Refused(lines, "the gateway has stopped".into()))?;
        let reply = reply.map_err(|error| Setback::Passing(error.to_string()))?;
        let answers = || format!("it answers {}", reply.status);
        match reply.status {
            status if PASSING.contains(&status.as_u16()) => Err(Setback::Passing(answers())),
            status if !StatusCode::is_success(&status) => Err(Setback::Refused(lines, answers())),
            _ => {
                let partial = ExportLogsServiceResponse::decode(reply.body)
                    .ok()
                    .and_then(|reply| reply.partial_success);
                let refused = partial
                    .and_then(|partial| u64::try_from(partial.rejected_log_records).ok())
                    .filter(|&refused| refused > 0);
                refused.map_or(Ok(()), |refused| {
                    Err(Setback::Refused(refused.min(lines), "it rejects some records".into()))
                })
            }
        }
    }

    fn request(&self, log_records: Vec<LogRecord>) -> ExportLogsServiceRequest {
        let attributes = vec![
            attribute("service.name", "tokenweir"),
            attribute("service.version", env!("CARGO_PKG_VERSION")),
            attribute("service.instance.id", &self.instance),
        ];
        let scope = Some(InstrumentationScope { name: "tokenweir.audit".into(), ..Default::default() });
        let resource = Some(Resource { attributes, ..Default::default() });
        let scope_logs = vec![ScopeLogs { scope, log_records, ..Default::default() }];
        ExportLogsServiceRequest {
            resource_logs: vec![ResourceLogs { resource, scope_logs, ..Default::default() }],
        }
    }
}

fn record(line: &[u8]) -> LogRecord {
    let members = Json::parse(line).ok().and_then(Object::of);
    let member = |name| members.as_ref()?.get(name)?.str();
    let nanos = |time: Timestamp| u64::try_from(time.as_nanosecond()).unwrap_or(0);
    let named = [("tokenweir.type", "type"), ("tokenweir.id", "id")];
    LogRecord {
        time_unix_nano: member("time").and_then(|time| time.parse().ok()).map_or(0, nanos),
        observed_time_unix_nano: nanos(Timestamp::now()),
        severity_number: SeverityNumber::Info.into(),
        body: Some(text(&String::from_utf8_lossy(line))),
        attributes: named
            .into_iter()
            .filter_map(|(key, name)| Some(attribute(key, &member(name)?)))
            .collect(),
        ..Default::default()
    }
}

fn attribute(key: &str, value: &str) -> KeyValue {
    KeyValue { key: key.into(), value: Some(text(value)), ..Default::default() }
}

fn text(value: &str) -> AnyValue {
    AnyValue { value: Some(any_value::Value::StringValue(value.into())) }
}
