//! What OpenTelemetry's standard environment variables say, for the exporters of spans and of audit lines.
//! `docs/traces.md` lists them.

mod variables;

use opentelemetry::Key;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::resource::{EnvResourceDetector, ResourceDetector};

pub use self::variables::{Collector, Collectors, Variables};

/// Returns `OTEL_SERVICE_NAME`, or else the name in `OTEL_RESOURCE_ATTRIBUTES`, or else our own.
pub fn service_name() -> String {
    let named = std::env::var("OTEL_SERVICE_NAME").ok().filter(|name| !name.is_empty());
    let listed = || Some(operators_resource().get(&Key::new("service.name"))?.to_string());
    named.or_else(listed).unwrap_or_else(|| "tokenweir".into())
}

/// Returns the attributes in `OTEL_RESOURCE_ATTRIBUTES`.
pub fn operators_resource() -> Resource {
    EnvResourceDetector::new().detect()
}
