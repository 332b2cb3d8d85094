//! Says what was being done when an I/O error occurred, and keeps that error as the source.

use std::io;

#[derive(Debug, thiserror::Error)]
#[error("{context}: {source}")]
struct ContextError {
    context: String,
    source: io::Error,
}

pub trait IoContext<T> {
    fn with_context(self, context: impl FnOnce() -> String) -> io::Result<T>;
}

impl<T> IoContext<T> for io::Result<T> {
    fn with_context(self, context: impl FnOnce() -> String) -> io::Result<T> {
        self.map_err(|source| io::Error::other(ContextError { context: context(), source }))
    }
}
