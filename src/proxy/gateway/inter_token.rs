//! The time from each event with output to the next. Events that arrive together count as no time apart: leaving them
//! out would make the histogram depend on where the network splits a stream.

use std::time::Duration;

use prometheus::Histogram;

#[derive(Default)]
pub struct InterTokenLatency {
    last_output: Option<Duration>,
    histogram: Option<Histogram>,
    /// The gaps of no time that have not been counted yet.
    zero_gaps: u64,
}

impl InterTokenLatency {
    /// The histogram comes late, because a reply is read up to its first output before it is known to be the one that
    /// the client gets.
    pub fn count_in(&mut self, histogram: Histogram) {
        self.histogram = Some(histogram);
        self.count_zero_gaps();
    }

    /// At least one event with output has arrived.
    pub fn observe(&mut self, now: Duration, events: u64) {
        if let Some(last) = self.last_output.replace(now)
            && let Some(histogram) = &self.histogram
        {
            histogram.observe((now - last).as_secs_f64());
        }
        self.zero_gaps += events - 1;
        self.count_zero_gaps();
    }

    fn count_zero_gaps(&mut self) {
        if let Some(histogram) = &self.histogram {
            for _ in 0..std::mem::take(&mut self.zero_gaps) {
                histogram.observe(0.0);
            }
        }
    }
}
