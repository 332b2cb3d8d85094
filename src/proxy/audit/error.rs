//! Says what was being done when an I/O error occurred, and keeps that error as the source.

use std::io;

#[derive(Debug, thiserror::Error)]
#[error("{context}: {source}")]
struct ContextError {
    context: String,
    source: io::Error,
}

/// Returns whether the error may end without any change to the gateway, once somebody makes room.
pub fn is_lack_of_room(error: &io::Error) -> bool {
    use io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
    matches!(error.kind(), StorageFull | QuotaExceeded | FileTooLarge)
}

pub trait IoContext<T> {
    fn with_context(self, context: impl FnOnce() -> String) -> io::Result<T>;
}

impl<T> IoContext<T> for io::Result<T> {
    fn with_context(self, context: impl FnOnce() -> String) -> io::Result<T> {
        self.map_err(|source| io::Error::new(source.kind(), ContextError { context: context(), source }))
    }
}
