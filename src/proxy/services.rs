//! What every part of the running gateway writes to or sends through. None of it knows the backends.

mod audit_watch;
mod findings;
mod trace_watch;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::time::Instant;

pub use self::audit_watch::watch_audit_log;
pub use self::findings::{Findings, Subject};
pub use self::trace_watch::watch_traces;
use crate::proxy::audit::AuditLog;
use crate::proxy::net::Transport;
use crate::proxy::telemetry::Metrics;

/// Parsing a larger text takes over a millisecond, which other streams must not wait for.
pub const LARGE_TEXT: usize = 1 << 20;

pub struct Services {
    pub transport: Arc<dyn Transport>,
    pub audit: AuditLog,
    pub metrics: Arc<Metrics>,
    pub findings: Findings,
    pub started: Instant,
    is_cutting_off: AtomicBool,
}

impl Services {
    pub fn new(transport: Arc<dyn Transport>, audit: AuditLog) -> Arc<Self> {
        let metrics = Arc::new(Metrics::new());
        Arc::new(Self {
            transport,
            findings: Findings::new(metrics.clone(), audit.clone()),
            audit,
            metrics,
            started: Instant::now(),
            is_cutting_off: AtomicBool::new(false),
        })
    }

    /// Returns the time since the gateway's start, which is the clock that the pure code is given.
    pub fn uptime(&self) -> Duration {
        self.started.elapsed()
    }

    /// The time to drain is over. A request that ends from now on was ended by the stop, and not by its client.
    pub fn cut_off(&self) {
        self.is_cutting_off.store(true, Ordering::SeqCst);
    }

    pub fn is_cutting_off(&self) -> bool {
        self.is_cutting_off.load(Ordering::SeqCst)
    }
}

/// Runs long work after handing this thread's other tasks to another thread.
pub fn run_blocking<T>(work: impl FnOnce() -> T) -> T {
    match Handle::current().runtime_flavor() {
        // There is no other thread, as in a test on a paused clock.
        RuntimeFlavor::CurrentThread => work(),
        _ => tokio::task::block_in_place(work),
    }
}

/// As [`run_blocking`], if the work reads many `bytes`.
pub fn run_blocking_if_large<T>(bytes: usize, work: impl FnOnce() -> T) -> T {
    if bytes > LARGE_TEXT { run_blocking(work) } else { work() }
}
