//! Sends the log's lines to an OTLP collector, each unchanged as a record's body, so that the chain verifies from any store.
//! The SDK's exporter would drop records without a count.

use std::io::{self, Read};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use flate2::Compression;
use flate2::read::GzEncoder;
use http::{HeaderValue, Request, header};
use jiff::Timestamp;
use opentelemetry_proto::tonic::collector::logs::v1::{ExportLogsServiceRequest, ExportLogsServiceResponse};
use opentelemetry_proto::tonic::common::v1::{AnyValue, InstrumentationScope, KeyValue, any_value};
use opentelemetry_proto::tonic::logs::v1::{LogRecord, ResourceLogs, ScopeLogs, SeverityNumber};
use opentelemetry_proto::tonic::resource::v1::Resource;
use prost::Message;
use tokio::runtime::Handle;

use super::sink::{LogSink, SinkState};
use crate::core::wire::json::{Json, Object};
use crate::proxy::net::HttpClient;
use crate::proxy::net::backoff;
use crate::proxy::otel::{self, Collector};

/// The statuses that OTLP allows a client to retry.
const RETRYABLE: [u16; 4] = [429, 502, 503, 504];

struct LogExporter {
    collector: Collector,
    client: HttpClient,
    runtime: Handle,
    resource: Resource,
}

enum ExportError {
    Retryable {
        why: String,
        retry_after: Option<Duration>,
    },
    /// This many lines will never arrive.
    Rejected {
        lines: u64,
        why: String,
    },
}

/// Starts the sink. It must be called on the runtime.
pub fn start(collector: Collector, client: HttpClient, instance: String) -> io::Result<LogSink> {
    let exporter =
        LogExporter { collector, client, runtime: Handle::current(), resource: resource(&instance) };
    LogSink::start("audit-otlp", move |text, state| exporter.deliver(text, state))
}

impl LogExporter {
    /// Retries until the lines are accepted or rejected. Meanwhile later lines wait, up to their bound.
    fn deliver(&self, text: &[u8], state: &SinkState) {
        let records: Vec<_> =
            text.split(|&byte| byte == b'\n').filter(|line| !line.is_empty()).map(log_record).collect();
        let lines = records.len() as u64;
        let body = Bytes::from(self.request(records).encode_to_vec());
        let report =
            |why: String| state.error.store(Some(Arc::new(format!("{}: {why}", self.collector.address()))));
        for retries in 0..=u32::MAX {
            match self.post(body.clone(), lines) {
                Ok(()) => return state.error.store(None),
                Err(ExportError::Retryable { why, retry_after }) => {
                    report(why);
                    state.wait_for_flush(backoff::delay(retries, retry_after, fastrand::f64()));
                }
                Err(ExportError::Rejected { lines, why }) => {
                    report(why);
                    state.missed.fetch_add(lines, Relaxed);
                    return;
                }
            }
        }
    }

    fn post(&self, body: Bytes, lines: u64) -> Result<(), ExportError> {
        let all_rejected = |why: String| ExportError::Rejected { lines, why };
        let request = self.http_request(body).map_err(|error| all_rejected(error.to_string()))?;
        let timeout = self.collector.timeout;
        let client = self.client.clone();
        // A runtime that is shutting down drops a task, where `block_on` would panic in this thread.
        let (done, reply) = std::sync::mpsc::channel();
        self.runtime.spawn(async move { done.send(client.exchange(request, timeout).await).ok() });
        let reply = reply.recv().map_err(|_| all_rejected("the gateway has stopped".into()))?;
        let reply =
            reply.map_err(|error| ExportError::Retryable { why: error.to_string(), retry_after: None })?;
        if !reply.status.is_success() {
            let why = format!("it answers {}", reply.status);
            if RETRYABLE.contains(&reply.status.as_u16()) {
                let retry_after = backoff::retry_after(&reply.headers, Timestamp::now());
                return Err(ExportError::Retryable { why, retry_after });
            }
            return Err(all_rejected(why));
        }
        if let Ok(response) = ExportLogsServiceResponse::decode(reply.body)
            && let Some(partial) = response.partial_success
            && let Ok(rejected @ 1..) = u64::try_from(partial.rejected_log_records)
        {
            return Err(ExportError::Rejected {
                lines: rejected.min(lines),
                why: "it rejects some records".into(),
            });
        }
        Ok(())
    }

    fn http_request(&self, body: Bytes) -> io::Result<Request<Bytes>> {
        let mut request = Request::post(&self.collector.url).body(body).map_err(io::Error::other)?;
        *request.headers_mut() = self.collector.headers.clone();
        request
            .headers_mut()
            .insert(header::CONTENT_TYPE, HeaderValue::from_static("application/x-protobuf"));
        if self.collector.gzip {
            let mut compressed = Vec::new();
            GzEncoder::new(&request.body()[..], Compression::fast()).read_to_end(&mut compressed)?;
            *request.body_mut() = compressed.into();
            request.headers_mut().insert(header::CONTENT_ENCODING, HeaderValue::from_static("gzip"));
        }
        Ok(request)
    }

    fn request(&self, log_records: Vec<LogRecord>) -> ExportLogsServiceRequest {
        let scope = Some(InstrumentationScope { name: "tokenweir.audit".into(), ..Default::default() });
        let resource = Some(self.resource.clone());
        let scope_logs = vec![ScopeLogs { scope, log_records, ..Default::default() }];
        ExportLogsServiceRequest {
            resource_logs: vec![ResourceLogs { resource, scope_logs, ..Default::default() }],
        }
    }
}

/// The operator's attributes do not replace the instance, by which a store's lines are put back into chains.
fn resource(instance: &str) -> Resource {
    let mut attributes = vec![
        attribute("service.name", &otel::service_name()),
        attribute("service.version", env!("CARGO_PKG_VERSION")),
        attribute("service.instance.id", instance),
    ];
    for (key, value) in &otel::operators_resource() {
        if attributes.iter().all(|own| own.key != key.as_str()) {
            attributes.push(attribute(key.as_str(), &value.as_str()));
        }
    }
    Resource { attributes, ..Default::default() }
}

fn log_record(line: &[u8]) -> LogRecord {
    let members = Json::parse(line).ok().and_then(Object::of);
    let member = |name| members.as_ref()?.get(name)?.str();
    let nanos = |time: Timestamp| u64::try_from(time.as_nanosecond()).unwrap_or(0);
    let attribute_keys = [("tokenweir.type", "type"), ("tokenweir.id", "id")];
    let id = |name| member(name).and_then(|digits| hex::decode(&*digits).ok()).unwrap_or_default();
    LogRecord {
        trace_id: id("trace_id"),
        span_id: id("span_id"),
        time_unix_nano: member("time").and_then(|time| time.parse().ok()).map_or(0, nanos),
        observed_time_unix_nano: nanos(Timestamp::now()),
        severity_number: SeverityNumber::Info.into(),
        body: Some(string_value(&String::from_utf8_lossy(line))),
        attributes: attribute_keys
            .into_iter()
            .filter_map(|(key, name)| Some(attribute(key, &member(name)?)))
            .collect(),
        ..Default::default()
    }
}

fn attribute(key: &str, value: &str) -> KeyValue {
    KeyValue { key: key.into(), value: Some(string_value(value)), ..Default::default() }
}

fn string_value(value: &str) -> AnyValue {
    AnyValue { value: Some(any_value::Value::StringValue(value.into())) }
}
