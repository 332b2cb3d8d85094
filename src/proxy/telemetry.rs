//! What the gateway tells its operator: the log, Prometheus metrics, their recent history for the console, and
//! OpenTelemetry traces.

mod history;
mod logging;
mod metrics;
mod traces;

pub use history::{LONGEST_WINDOW, MetricsHistory};
use logging::dropped_lines;
pub use logging::{FlushOnDrop, LogArgs, print_error};
pub use metrics::{Metrics, OTHER_MODEL};
pub use traces::{PrefillSpan, RequestTrace, TraceExporter};
