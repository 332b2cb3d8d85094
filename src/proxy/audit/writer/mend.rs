//! What the writer does when another program has altered the open segment or deleted the folder.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use jiff::Timestamp;

use super::LogWriter;
use crate::core::record::Time;
use crate::proxy::audit::chain::{EntryJson, InternalEntry};
use crate::proxy::audit::open_segment::Alteration;
use crate::proxy::audit::queue::Incident;

impl LogWriter {
    /// Returns whether the open segment had been altered.
    pub(super) fn mend_or_replace_segment(&mut self) -> io::Result<bool> {
        let was_altered = self.mend_segment()?;
        if self.open.is_none() {
            self.new_segment()?;
        }
        Ok(was_altered)
    }

    /// Returns whether the open segment had been altered. One that is beyond mending is closed, and gets a gap line.
    pub(super) fn mend_segment(&mut self) -> io::Result<bool> {
        let Some((alteration, open)) = self.mend_in_folder()?.zip(self.open.as_ref()) else {
            return Ok(false);
        };
        let path = open.segment.path.display();
        let message = match alteration {
            Alteration::Displaced => {
                format!("another program moved, deleted or replaced {path}; it has been put back whole")
            }
            Alteration::Extended => format!("another program wrote to {path}; its bytes have been cut off"),
            Alteration::Destroyed { lost_lines: lost } => {
                let reason =
                    format!("another program truncated or removed {path}, and took {lost} lines with it");
                let (time, since) = (Time(Timestamp::now()), Time(open.created));
                self.carried.push(EntryJson::new(&InternalEntry::Gap { time, since, lost, reason: &reason }));
                self.state.lost.fetch_add(lost, Relaxed);
                self.lost_reported += lost;
                // What is left of it stays as it is, for `verify` to report.
                self.open = None;
                reason
            }
        };
        self.state.alteration.store(Some(Arc::new(Incident::new(message))));
        Ok(true)
    }

    /// Makes a deleted folder again, with its key. Whoever has only moved it may want to move it back.
    pub(super) fn restore_folder(&mut self) -> io::Result<()> {
        let was_moved = self.open.as_ref().is_some_and(|open| open.segment.is_linked());
        if !was_moved
            && let Some(folder) = &self.folder
            && folder.restore()?
        {
            self.check_key();
        }
        Ok(())
    }

    fn mend_in_folder(&mut self) -> io::Result<Option<Alteration>> {
        let mend = |Self { open, batch, .. }: &mut Self| {
            open.as_mut().map_or(Ok(None), |open| open.mend(&batch.text))
        };
        match mend(self) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                self.restore_folder().and_then(|()| mend(self))
            }
            mended => mended,
        }
    }
}
