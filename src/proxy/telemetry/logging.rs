//! The operator's log: `tracing` events as lines on standard error.
//!
//! The thread that logs an event only formats it and puts it in a bounded queue, and one thread of the log's own
//! writes the queue out. So a reader that stalls costs lines, which are counted, but never holds up a request or
//! a stop. For that to hold, nothing else may write to standard error once [`LogArgs::init`] has run: panics and
//! the error that ends the process ([`print_error`]) go through the same queue.
//!
//! Only events are logged. Spans and their fields are not.

mod filter;
mod line;
mod queue;

use std::backtrace::{Backtrace, BacktraceStatus};
use std::collections::HashMap;
use std::fmt::Display;
use std::io::{self, Write};
use std::panic::PanicHookInfo;
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;
use tracing::callsite::Identifier;
use tracing::subscriber::SetGlobalDefaultError;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use self::filter::{FilterError, is_own_target};
use self::line::{LogFormat, LogLine};
use self::queue::LineQueue;
use crate::core::sync::lock;

/// The most lines that wait for the writer, beside as many that it has taken and is writing.
const QUEUE_LINES: usize = 2048;
/// How long the process waits at its exit for the last lines to be read.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);
/// The least time between two lines from one place in a library. A client can make h2 warn once per frame.
const LIBRARY_LINE_INTERVAL: Duration = Duration::from_secs(10);

static QUEUE: LineQueue = LineQueue::new(QUEUE_LINES);
/// It is set once the log has started.
static FORMAT: OnceLock<LogFormat> = OnceLock::new();

// The flags of a command that keeps a log. Clap would show a doc comment here as the command's help.
#[derive(clap::Args, Default)]
pub struct LogArgs {
    /// How lines on standard error are written; RUST_LOG chooses which
    #[arg(long, value_name = "FORMAT", value_enum, default_value_t)]
    log_format: LogFormat,
}

#[derive(Debug, thiserror::Error)]
pub enum LogError {
    #[error(transparent)]
    Filter(#[from] FilterError),
    #[error("cannot start the log's thread: {0}")]
    Thread(#[source] io::Error),
    #[error("cannot start the log: {0}")]
    AlreadyStarted(#[from] SetGlobalDefaultError),
}

impl LogArgs {
    /// Starts the log for the whole process, with the filter in `RUST_LOG`.
    pub fn init(&self) -> Result<(), LogError> {
        let format = self.log_format;
        // The writer starts first, so that an error in the filter is reported in the chosen format.
        std::thread::Builder::new()
            .name("log".into())
            .spawn(move || QUEUE.write_forever(io::stderr(), |count| dropped_notice(count, format)))
            .map_err(LogError::Thread)?;
        FORMAT.get_or_init(|| format);
        std::panic::set_hook(Box::new(move |panic| QUEUE.push(panic_line(panic).render(format))));

        let layer = QueueLayer { format, library_sites: Mutex::default() };
        let subscriber = tracing_subscriber::registry().with(layer).with(filter::from_env()?);
        Ok(tracing::subscriber::set_global_default(subscriber)?)
    }

    /// Starts the log only if `RUST_LOG` is set.
    pub fn init_if_requested(&self) -> Result<(), LogError> {
        if filter::is_set() { self.init() } else { Ok(()) }
    }
}

/// Returns how many lines were lost because standard error did not take them.
pub fn dropped_lines() -> u64 {
    QUEUE.dropped()
}

/// Reports the error that ends the process, whatever `RUST_LOG` says. As text it keeps its line breaks, because
/// an error in the configuration shows the lines around it.
pub fn print_error(error: impl Display) {
    match FORMAT.get() {
        Some(&format) => QUEUE.push(line::render_exit_error(&error.to_string(), format)),
        None => {
            writeln!(io::stderr(), "error: {error}").ok();
        }
    }
}

/// Waits a bounded time for the queued lines to be written when it is dropped, as at a panic of the main thread.
pub struct FlushOnDrop;

impl Drop for FlushOnDrop {
    fn drop(&mut self) {
        QUEUE.flush(FLUSH_TIMEOUT);
    }
}

/// Formats each event and queues it.
struct QueueLayer {
    format: LogFormat,
    /// It has at most one entry for each logging statement in the libraries.
    library_sites: Mutex<HashMap<Identifier, SiteRate>>,
}

/// The rate limit of one logging statement.
struct SiteRate {
    next_allowed: Instant,
    suppressed: u64,
}

impl<S: Subscriber> Layer<S> for QueueLayer {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let metadata = event.metadata();
        let mut line = LogLine::new(Timestamp::now(), *metadata.level(), metadata.target());
        if !is_own_target(metadata.target()) {
            let now = Instant::now();
            let mut sites = lock(&self.library_sites);
            let site =
                sites.entry(metadata.callsite()).or_insert(SiteRate { next_allowed: now, suppressed: 0 });
            if now < site.next_allowed {
                site.suppressed += 1;
                return;
            }
            if site.suppressed > 0 {
                line.add_field("suppressed", site.suppressed);
            }
            *site = SiteRate { next_allowed: now + LIBRARY_LINE_INTERVAL, suppressed: 0 };
        }
        event.record(&mut line);
        QUEUE.push(line.render(self.format));
    }
}

fn dropped_notice(count: u64, format: LogFormat) -> String {
    let mut line = LogLine::new(Timestamp::now(), Level::WARN, module_path!());
    line.set_message("log lines were dropped, because standard error did not take them");
    line.add_field("dropped", count);
    line.render(format)
}

fn panic_line(panic: &PanicHookInfo) -> LogLine {
    let mut message = format!("thread '{}' {panic}", std::thread::current().name().unwrap_or("unnamed"));
    let backtrace = Backtrace::capture();
    if backtrace.status() == BacktraceStatus::Captured {
        // Without its indentation, more of it fits in a line.
        for word in backtrace.to_string().split_whitespace() {
            message.push(' ');
            message.push_str(word);
        }
    }
    let mut line = LogLine::new(Timestamp::now(), Level::ERROR, module_path!());
    line.set_message(&message);
    line
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    /// The log belongs to the whole process, so the test runs itself again in a process of its own.
    #[test]
    fn a_panic_is_one_line_of_the_log_whatever_the_filter() {
        const IS_CHILD: &str = "TOKENWEIR_TEST_PANICS";
        if std::env::var_os(IS_CHILD).is_some() {
            let _flush = FlushOnDrop;
            LogArgs { log_format: LogFormat::Json }.init().unwrap();
            panic!("first\nsecond");
        }
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.args(["--nocapture", "a_panic_is_one_line_of_the_log"]);
        child.envs([(IS_CHILD, "1"), ("RUST_LOG", "off"), ("RUST_BACKTRACE", "0")]);
        let event: serde_json::Value = serde_json::from_slice(&child.output().unwrap().stderr).unwrap();
        assert_eq!(event["level"], "ERROR");
        let message = event["message"].as_str().unwrap();
        assert!(message.contains("panicked at src/") && message.ends_with("first second"), "{message}");
    }
}
