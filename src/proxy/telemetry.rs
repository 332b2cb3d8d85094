//! What leaves for Prometheus and for an OpenTelemetry collector, and what the console keeps of it.

mod history;
mod metrics;
mod traces;

pub use history::{History, LONGEST_WINDOW};
pub use metrics::{Metrics, OTHER_MODEL};
pub use traces::{Trace, Traces};

/// One line for the operator, on standard error. A closed pipe there must not end a request.
pub fn say(line: impl std::fmt::Display) {
    use std::io::Write;
    writeln!(
        std::io::stderr().lock(),
        "{}",
        line.to_string().replace(crate::core::wire::is_control_or_bidi, " ")
    )
    .ok();
}
