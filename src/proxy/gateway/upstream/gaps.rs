//! The time from each event with output to the next. Events that arrive together are no time apart: leaving them
//! out would make the histogram depend on where the network splits a stream.

use std::time::Instant;

use prometheus::Histogram;

#[derive(Default)]
pub struct Gaps {
    last: Option<Instant>,
    histogram: Option<Histogram>,
    /// Gaps of no time, which wait for the histogram.
    zeros: u64,
}

impl Gaps {
    /// A reply is read up to its first output before it is known to be the one that the client gets.
    pub fn count_in(&mut self, histogram: Histogram) {
        self.histogram = Some(histogram);
        self.count_zeros();
    }

    /// At least one event has arrived.
    pub fn note(&mut self, now: Instant, events: u64) {
        if let Some((last, histogram)) = self.last.replace(now).zip(self.histogram.as_ref()) {
            histogram.observe((now - last).as_secs_f64());
        }
        self.zeros += events - 1;
        self.count_zeros();
    }

    fn count_zeros(&mut self) {
        if let Some(histogram) = &self.histogram {
            (0..std::mem::take(&mut self.zeros)).for_each(|_| histogram.observe(0.0));
        }
    }
}
