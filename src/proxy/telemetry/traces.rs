//! A span for each request and one for each attempt, sent in batches from a bounded queue.

use std::fmt;
use std::time::Duration;

use bytes::Bytes;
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
use crate::core::record::RequestRecord;
use crate::proxy::net::HttpClient;

const EXPORT: Duration = Duration::from_secs(5);
/// The GenAI conventions name these; the other parameters go under our own prefix.
const GEN_AI: [(Param, &str); 8] = [
    (Param::Temperature, "temperature"),
    (Param::TopP, "top_p"),
    (Param::TopK, "top_k"),
    (Param::PresencePenalty, "presence_penalty"),
    (Param::FrequencyPenalty, "frequency_penalty"),
    (Param::Seed, "seed"),
    (Param::N, "choice.count"),
    (Param::MaxTokens, "max_tokens"),
];

pub struct Traces {
    provider: SdkTracerProvider,
    tracer: SdkTracer,
}

/// One request's spans.
pub struct Trace {
    tracer: SdkTracer,
    request: Context,
    attempt: Option<Context>,
    /// From the request's arrival to its last attempt.
    began: Duration,
}

impl Traces {
    pub fn new(endpoint: &str, client: HttpClient) -> Result<Self, HttpError> {
        let http = OnRuntime { client, runtime: Handle::current() };
        let exporter =
            SpanExporter::builder().with_http().with_endpoint(endpoint).with_http_client(http).build()?;
        let resource = Resource::builder().with_service_name("tokenweir").build();
        let provider =
            SdkTracerProvider::builder().with_batch_exporter(exporter).with_resource(resource).build();
        Ok(Self { tracer: provider.tracer("tokenweir"), provider })
    }

    pub fn start(&self, surface: Surface, headers: &HeaderMap) -> Trace {
        let caller = TraceContextPropagator::new().extract(&HeaderExtractor(headers));
        let span = self
            .tracer
            .span_builder(<&str>::from(surface))
            .with_kind(SpanKind::Server)
            .start_with_context(&self.tracer, &caller);
        Trace {
            tracer: self.tracer.clone(),
            request: caller.with_span(span),
            attempt: None,
            began: Duration::ZERO,
        }
    }

    /// Sends what is left. It blocks.
    pub fn shut_down(&self) {
        self.provider.shutdown().ok();
    }
}

impl Trace {
    /// Starts an attempt's span, and names it in the headers that go to the engine.
    pub fn attempt(
        &mut self,
        record: &RequestRecord,
        url: &BaseUrl,
        began: Duration,
        headers: &mut HeaderMap,
    ) {
        if let Some(failed) = self.attempt.take() {
            failed.span().set_status(Status::error("retried"));
        }
        let operation =
            if record.surface == Surface::Completions { "text_completion" } else { record.surface.into() };
        let model = record.served_model.clone().unwrap_or_default();
        let mut attributes = vec![
            KeyValue::new("gen_ai.operation.name", operation),
            KeyValue::new(
                "gen_ai.provider.name",
                record
                    .engine
                    .iter()
                    .flat_map(|engine| engine.split('@'))
                    .next()
                    .unwrap_or_default()
                    .to_owned(),
            ),
            KeyValue::new("gen_ai.request.model", model.clone()),
            KeyValue::new("gen_ai.request.stream", record.stream),
        ];
        if let Ok(backend) = url.as_str().parse::<http::Uri>() {
            attributes.extend(backend.host().map(|host| KeyValue::new("server.address", host.to_owned())));
            attributes.extend(backend.port_u16().map(|port| KeyValue::new("server.port", i64::from(port))));
        }
        attributes.extend(
            record.params.iter().filter_map(|(param, decision)| sent(param, decision.sent.as_ref()?)),
        );
        let span = self
            .tracer
            .span_builder(format!("{operation} {model}"))
            .with_kind(SpanKind::Client)
            .with_attributes(attributes);
        let attempt = self.request.with_span(span.start_with_context(&self.tracer, &self.request));
        TraceContextPropagator::new().inject_context(&attempt, &mut HeaderInjector(headers));
        (self.attempt, self.began) = (Some(attempt), began);
    }

    pub fn end(self, record: &RequestRecord) {
        let usage = record.usage;
        let counts = [
            ("input_tokens", usage.prompt_tokens),
            ("cache_read.input_tokens", usage.cached_tokens),
            ("output_tokens", usage.completion_tokens),
        ];
        let counts = counts.map(|(name, count)| {
            Some(KeyValue::new(format!("gen_ai.usage.{name}"), i64::try_from(count?).ok()?))
        });
        if let Some(attempt) = &self.attempt {
            attempt.span().set_attributes(counts.into_iter().flatten());
            let reasons = record
                .finish_reason
                .clone()
                .map(|reason| opentelemetry::Value::Array(vec![StringValue::from(reason)].into()));
            attempt.span().set_attributes(
                reasons.map(|reasons| KeyValue::new("gen_ai.response.finish_reasons", reasons)),
            );
            let first = record.ttft.map(|ttft| ttft.0.saturating_sub(self.began).as_secs_f64());
            attempt.span().set_attributes(
                first.map(|first| KeyValue::new("gen_ai.response.time_to_first_chunk", first)),
            );
        }
        for (name, exposure) in &record.experiments {
            self.request.span().add_event("feature_flag.evaluation", evaluation(name, exposure));
        }
        let outcome: &str = record.outcome.into();
        self.request.span().set_attributes([
            KeyValue::new("tokenweir.id", record.id.clone()),
            KeyValue::new("tokenweir.outcome", outcome),
        ]);
        for span in self.attempt.iter().chain([&self.request]).map(Context::span) {
            span.set_attributes(
                record.status.map(|status| KeyValue::new("http.response.status_code", i64::from(status))),
            );
            if !matches!(record.outcome, Outcome::Ok | Outcome::Refused | Outcome::ClientClosed) {
                span.set_attribute(KeyValue::new("error.type", outcome));
                span.set_status(Status::error(outcome));
            }
            span.end();
        }
    }
}

fn evaluation(experiment: &str, exposure: &Exposure) -> Vec<KeyValue> {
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

fn sent(param: Param, value: &Value) -> Option<KeyValue> {
    let standard = GEN_AI.iter().find(|(named, _)| *named == param);
    let name = standard
        .map_or_else(|| format!("tokenweir.request.{param}"), |(_, name)| format!("gen_ai.request.{name}"));
    match value {
        Value::Integer(integer) if param != Param::TopK => {
            Some(KeyValue::new(name, i64::try_from(*integer).ok()?))
        }
        _ => Some(KeyValue::new(name, value.number()?)),
    }
}

/// The SDK exports from a thread of its own, where there is no runtime.
struct OnRuntime {
    client: HttpClient,
    runtime: Handle,
}

#[async_trait::async_trait]
impl opentelemetry_http::HttpClient for OnRuntime {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let client = self.client.clone();
        let reply = self.runtime.spawn(async move { client.exchange(request, EXPORT).await }).await??;
        Ok(Response::builder().status(reply.status).body(reply.body)?)
    }
}

impl fmt::Debug for OnRuntime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("OnRuntime")
    }
}
