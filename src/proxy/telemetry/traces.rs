//! Makes a span for each request and one for each attempt, and sends them in batches from a bounded queue.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use bytes::Bytes;
use http::request::Parts;
use http::{HeaderMap, Request, Response};
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{SpanKind, Status, TraceContextExt, Tracer, TracerProvider};
use opentelemetry::{Context, KeyValue, StringValue};
use opentelemetry_http::{HeaderExtractor, HeaderInjector, HttpError};
use opentelemetry_otlp::{SpanExporter, WithExportConfig, WithHttpConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider};
use tokio::runtime::Handle;

use crate::core::config::BaseUrl;
use crate::core::engine::{Outcome, Param, Surface, Value};
use crate::core::experiment::{EnrolmentReason, Exposure};
use crate::core::record::{RequestRecord, SpanIds, clip};
use crate::proxy::net::HttpClient;
use crate::proxy::otel::{self, Collector};

/// The HTTP conventions have any other method recorded as `_OTHER`.
const KNOWN_METHODS: [&str; 9] =
    ["GET", "HEAD", "POST", "PUT", "DELETE", "CONNECT", "OPTIONS", "TRACE", "PATCH"];
/// The GenAI conventions name these; the other parameters go under our own prefix.
const GEN_AI_PARAMS: [(Param, &str); 8] = [
    (Param::Temperature, "temperature"),
    (Param::TopP, "top_p"),
    (Param::TopK, "top_k"),
    (Param::PresencePenalty, "presence_penalty"),
    (Param::FrequencyPenalty, "frequency_penalty"),
    (Param::Seed, "seed"),
    (Param::N, "choice.count"),
    (Param::MaxTokens, "max_tokens"),
];

/// The exporter of spans to an OpenTelemetry collector.
pub struct TraceExporter {
    provider: SdkTracerProvider,
    tracer: SdkTracer,
    /// Why the last export failed, unless it succeeded.
    pub failure: Arc<ArcSwapOption<String>>,
}

/// One request's spans: its own, and that of its latest attempt. [`RequestTrace::end`] ends both.
pub struct RequestTrace {
    tracer: SdkTracer,
    request: Context,
    attempt: Option<Context>,
    /// The time from the request's arrival to the start of its latest attempt.
    attempt_start: Duration,
}

/// The span of an attempt on a prefill worker. It ends as a failure, unless it is told otherwise.
pub struct PrefillSpan(Context);

impl TraceExporter {
    pub fn new(collector: Collector, client: HttpClient) -> Result<Self, HttpError> {
        let failure = Arc::<ArcSwapOption<String>>::default();
        let exporter = SpanExporter::builder()
            .with_http()
            .with_endpoint(&collector.url)
            .with_timeout(collector.timeout)
            .with_http_client(ExportClient {
                client,
                runtime: Handle::current(),
                collector,
                failure: failure.clone(),
            })
            .build()?;
        let resource = Resource::builder().with_service_name(otel::service_name()).build();
        let provider =
            SdkTracerProvider::builder().with_batch_exporter(exporter).with_resource(resource).build();
        Ok(Self { tracer: provider.tracer("tokenweir"), provider, failure })
    }

    /// Starts a request's span, as a child of the caller's if the headers name one.
    pub fn start(&self, surface: Surface, head: &Parts, is_tls: bool) -> RequestTrace {
        let caller = TraceContextPropagator::new().extract(&HeaderExtractor(&head.headers));
        let method = KNOWN_METHODS.into_iter().find(|known| head.method == *known).unwrap_or("_OTHER");
        let span = self
            .tracer
            .span_builder(<&str>::from(surface))
            .with_kind(SpanKind::Server)
            .with_attributes([
                KeyValue::new("http.request.method", method),
                KeyValue::new("url.scheme", if is_tls { "https" } else { "http" }),
                KeyValue::new("url.path", clip(head.uri.path())),
            ])
            .start_with_context(&self.tracer, &caller);
        RequestTrace {
            tracer: self.tracer.clone(),
            request: caller.with_span(span),
            attempt: None,
            attempt_start: Duration::ZERO,
        }
    }

    /// Sends the spans that are still queued, and blocks until that is done.
    pub fn shut_down(&self) {
        self.provider.shutdown().ok();
    }
}

impl RequestTrace {
    /// Returns the ids of the request's own span, if that will be exported.
    pub fn ids(&self) -> Option<SpanIds> {
        let span = self.request.span();
        let context = span.span_context();
        let ids =
            || SpanIds { trace_id: context.trace_id().to_string(), span_id: context.span_id().to_string() };
        context.is_sampled().then(ids)
    }

    /// Starts an attempt's span, and names it in the headers that go to the engine.
    pub fn attempt(
        &mut self,
        record: &RequestRecord,
        url: &BaseUrl,
        start: Duration,
        headers: &mut HeaderMap,
    ) {
        if let Some(failed) = self.attempt.take() {
            failed.span().set_status(Status::error("retried"));
        }
        let operation = operation_name(record.surface);
        let model = record.served_model.clone().unwrap_or_default();
        let family = record.engine.as_deref().and_then(|engine| engine.split('@').next()).unwrap_or_default();
        let mut attributes = vec![
            KeyValue::new("gen_ai.operation.name", operation),
            KeyValue::new("gen_ai.provider.name", family.to_owned()),
            KeyValue::new("gen_ai.request.model", model.clone()),
            KeyValue::new("gen_ai.request.stream", record.stream),
        ];
        attributes.extend(server_attributes(url));
        for (param, decision) in record.params.iter() {
            if let Some(sent) = &decision.sent {
                attributes.extend(param_attribute(param, sent));
            }
        }
        let span = self
            .tracer
            .span_builder(format!("{operation} {model}"))
            .with_kind(SpanKind::Client)
            .with_attributes(attributes);
        let attempt = self.request.with_span(span.start_with_context(&self.tracer, &self.request));
        TraceContextPropagator::new().inject_context(&attempt, &mut HeaderInjector(headers));
        self.attempt = Some(attempt);
        self.attempt_start = start;
    }

    /// As [`Self::attempt`], for a prefill worker.
    pub fn prefill(&self, url: &BaseUrl, headers: &mut HeaderMap) -> PrefillSpan {
        let span = self
            .tracer
            .span_builder("prefill")
            .with_kind(SpanKind::Client)
            .with_attributes(server_attributes(url));
        let prefill = self.request.with_span(span.start_with_context(&self.tracer, &self.request));
        prefill.span().set_status(Status::error("the prompt was not computed"));
        TraceContextPropagator::new().inject_context(&prefill, &mut HeaderInjector(headers));
        PrefillSpan(prefill)
    }

    /// Describes the request's outcome on its spans, and ends them.
    pub fn end(self, record: &RequestRecord) {
        if let Some(attempt) = &self.attempt {
            attempt.span().set_attributes(response_attributes(record, self.attempt_start));
        }
        for (name, exposure) in &record.experiments {
            self.request.span().add_event("feature_flag.evaluation", feature_flag_attributes(name, exposure));
        }
        let outcome: &str = record.outcome.into();
        self.request.span().set_attributes([
            KeyValue::new("tokenweir.id", record.id.clone()),
            KeyValue::new("tokenweir.outcome", outcome),
        ]);
        for span in self.attempt.iter().chain([&self.request]).map(Context::span) {
            if let Some(status) = record.status {
                span.set_attribute(KeyValue::new("http.response.status_code", i64::from(status)));
            }
            if !matches!(record.outcome, Outcome::Ok | Outcome::Refused | Outcome::ClientClosed) {
                span.set_attribute(KeyValue::new("error.type", outcome));
                span.set_status(Status::error(outcome));
            }
            span.end();
        }
    }
}

impl PrefillSpan {
    pub fn succeed(self) {
        self.0.span().set_status(Status::Ok);
    }
}

fn server_attributes(url: &BaseUrl) -> impl Iterator<Item = KeyValue> {
    let uri = url.as_str().parse::<http::Uri>().unwrap_or_default();
    let host = uri.host().map(|host| KeyValue::new("server.address", host.to_owned()));
    host.into_iter().chain(uri.port_u16().map(|port| KeyValue::new("server.port", i64::from(port))))
}

/// Returns the GenAI conventions' name for the operation, or ours where none of theirs applies.
fn operation_name(surface: Surface) -> &'static str {
    match surface {
        Surface::Chat | Surface::Responses | Surface::Messages => "chat",
        Surface::Completions | Surface::Generate => "text_completion",
        _ => surface.into(),
    }
}

fn response_attributes(record: &RequestRecord, attempt_start: Duration) -> Vec<KeyValue> {
    let mut attributes = Vec::new();
    for (name, tokens) in [
        ("gen_ai.usage.input_tokens", record.usage.reported().prompt_tokens),
        ("gen_ai.usage.cache_read.input_tokens", record.usage.reported().cached_tokens),
        ("gen_ai.usage.output_tokens", record.usage.reported().completion_tokens),
    ] {
        if let Some(tokens) = tokens.and_then(|tokens| i64::try_from(tokens).ok()) {
            attributes.push(KeyValue::new(name, tokens));
        }
    }
    if let Some(reason) = &record.finish_reason {
        let reasons = opentelemetry::Value::Array(vec![StringValue::from(reason.clone())].into());
        attributes.push(KeyValue::new("gen_ai.response.finish_reasons", reasons));
    }
    if let Some(ttft) = record.ttft {
        let seconds = ttft.0.saturating_sub(attempt_start).as_secs_f64();
        attributes.push(KeyValue::new("gen_ai.response.time_to_first_chunk", seconds));
    }
    attributes
}

/// Describes an enrolment in an experiment by OpenTelemetry's conventions for feature flags.
fn feature_flag_attributes(experiment: &str, exposure: &Exposure) -> Vec<KeyValue> {
    let reason = match exposure.reason {
        EnrolmentReason::Hashed => "split",
        EnrolmentReason::Pinned => "targeting_match",
        _ => "default",
    };
    let attributes = [
        ("feature_flag.key", Some(experiment)),
        ("feature_flag.provider.name", Some("tokenweir")),
        ("feature_flag.version", Some(&exposure.phase)),
        ("feature_flag.result.reason", Some(reason)),
        ("feature_flag.result.variant", exposure.arm.as_deref()),
        ("feature_flag.context.id", exposure.unit.as_deref()),
        ("error.type", (exposure.reason == EnrolmentReason::NoUnit).then_some("targeting_key_missing")),
    ];
    attributes.into_iter().filter_map(|(name, value)| Some(KeyValue::new(name, value?.to_owned()))).collect()
}

fn param_attribute(param: Param, value: &Value) -> Option<KeyValue> {
    let name = match GEN_AI_PARAMS.iter().find(|(standard, _)| *standard == param) {
        Some((_, name)) => format!("gen_ai.request.{name}"),
        None => format!("tokenweir.request.{param}"),
    };
    match value {
        // The conventions make `top_k` a double.
        Value::Integer(integer) if param != Param::TopK => {
            Some(KeyValue::new(name, i64::try_from(*integer).ok()?))
        }
        _ => Some(KeyValue::new(name, value.number()?)),
    }
}

/// A client that runs each export on our runtime, because the SDK calls it from a thread that has none.
struct ExportClient {
    client: HttpClient,
    runtime: Handle,
    collector: Collector,
    failure: Arc<ArcSwapOption<String>>,
}

#[async_trait::async_trait]
impl opentelemetry_http::HttpClient for ExportClient {
    async fn send_bytes(&self, mut request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let (url, headers, timeout) =
            (self.collector.address(), self.collector.headers.clone(), self.collector.timeout);
        // The SDK would let an empty variable for traces hide the common one.
        request.headers_mut().extend(headers);
        let client = self.client.clone();
        let reply = self.runtime.spawn(async move { client.exchange(request, timeout).await }).await?;
        let why = match &reply {
            Ok(reply) => (!reply.status.is_success()).then(|| format!("it answers {}", reply.status)),
            Err(error) => Some(error.to_string()),
        };
        self.failure.store(why.map(|why| Arc::new(format!("{url}: {why}"))));
        let reply = reply?;
        let mut response = Response::builder().status(reply.status).body(reply.body)?;
        // The SDK reads `Retry-After`.
        *response.headers_mut() = reply.headers;
        Ok(response)
    }
}

impl fmt::Debug for ExportClient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ExportClient")
    }
}
