//! Detects drift that shows only over many of a backend's replies, such as a cache that does not work as predicted.

use crate::core::engine::EngineFamily;

/// Predictions are judged over this many replies.
const WINDOW: u64 = 100;
/// The share of the prompt tokens by which predictions may be off. Tokens are estimated from text, so small
/// gaps are normal.
const TOLERATED_GAP: f64 = 0.3;
/// Smaller blocks are no cause for concern, however short the prompts.
const LARGE_BLOCK: u64 = 256;
/// Where a cache miss looks like no report, this many replies in a row without one show that the flag is off.
const SILENT_MISSES: u32 = 32;
/// A finding about modes clears after this many requests of a known mode without the fault.
const REQUESTS_TO_CLEAR: u32 = 200;

/// Statistics of one backend's replies since the engine started.
#[derive(Default)]
pub struct ReplyStats {
    /// The window that is being filled.
    current: ReplyWindow,
    /// The last full window, on which findings rest.
    last_full: ReplyWindow,
    unreported_in_a_row: u32,
    /// Whether any reply that needs the flag has reported cached tokens.
    has_reported_cached: bool,
    /// The last warning of a request that ran on the other mode's values, and the requests left until it clears.
    other_profile: Option<(String, u32)>,
}

/// The token counts of one reply that gave its prompt's length.
pub struct ReplySample {
    pub prompt: u64,
    pub cached: Option<u64>,
    pub predicted: u64,
    /// Whether, on the reply's route, the engine reports cached tokens only with a flag.
    pub needs_flag: bool,
    pub block_size: Option<u64>,
}

#[derive(Clone, Copy, Default)]
struct ReplyWindow {
    replies: u64,
    prompt: u64,
    cached: u64,
    predicted: u64,
    /// The prompts that were too short to fill one block.
    short: u64,
}

impl ReplyStats {
    pub fn add(&mut self, reply: &ReplySample) {
        if reply.needs_flag {
            if reply.cached.is_some() {
                self.has_reported_cached = true;
                self.unreported_in_a_row = 0;
            } else {
                self.unreported_in_a_row = self.unreported_in_a_row.saturating_add(1);
            }
        }
        let Some(cached) = reply.cached else { return };
        let current = &mut self.current;
        current.replies += 1;
        current.prompt = current.prompt.saturating_add(reply.prompt);
        current.cached = current.cached.saturating_add(cached);
        current.predicted = current.predicted.saturating_add(reply.predicted);
        if reply.block_size.is_some_and(|size| size >= LARGE_BLOCK && reply.prompt <= size) {
            current.short += 1;
        }
        if current.replies == WINDOW {
            self.last_full = std::mem::take(current);
        }
    }

    /// Counts a request of a known mode. `warning` is its warning, if it ran on the other mode's values.
    pub fn add_mode_result(&mut self, warning: Option<&str>) {
        if let Some(warning) = warning {
            self.other_profile = Some((warning.to_owned(), REQUESTS_TO_CLEAR));
        } else if let Some((_, left)) = &mut self.other_profile {
            *left -= 1;
            if *left == 0 {
                self.other_profile = None;
            }
        }
    }

    /// Returns whether a reply has shown that the flag for cached tokens is on.
    pub fn has_reported_cached(&self) -> bool {
        self.has_reported_cached
    }

    /// Returns the message of a finding, if replies do not report cached tokens.
    ///
    /// `flag` is whether the engine says that its flag for them is on, if it says.
    pub fn unreported(&self, family: EngineFamily, flag: Option<bool>, omits_zero: bool) -> Option<String> {
        let replies_needed = if omits_zero { SILENT_MISSES } else { 1 };
        let is_on = flag.unwrap_or(self.has_reported_cached || self.unreported_in_a_row < replies_needed);
        if is_on {
            return None;
        }
        let name = family.cache_report_flag()?;
        Some(format!(
            "its replies do not say how many tokens were cached, so they are in no hit ratio: start it with {name}"
        ))
    }

    /// Returns the message of a finding, if the predicted cache hits are far from the reported ones.
    ///
    /// A `shared` backend holds prefixes that others sent, so more hits than we predicted are normal there.
    pub fn prediction_off(&self, shared: bool) -> Option<String> {
        let ReplyWindow { prompt, cached, predicted, .. } = self.last_full;
        if shared && cached > predicted {
            return None;
        }
        if predicted.abs_diff(cached) as f64 <= TOLERATED_GAP * prompt as f64 {
            return None;
        }
        let percent = |tokens: u64| 100.0 * tokens as f64 / prompt as f64;
        let causes = if predicted > cached {
            "look for a flushed or overfull cache, a template that rewrites history, or speculative decoding, which can hide hits"
        } else {
            "look for traffic that does not pass this gateway; if the gateway has just restarted, this clears by itself"
        };
        Some(format!(
            "over {WINDOW} replies we predicted {:.0}% of prompt tokens cached, and it reported {:.0}%: {causes}",
            percent(predicted),
            percent(cached)
        ))
    }

    /// Returns the message of a finding, if most prompts are shorter than one of the cache's blocks.
    pub fn block_too_large(&self, block_size: Option<u64>) -> Option<String> {
        let size = block_size?;
        let ReplyWindow { replies, prompt, short, .. } = self.last_full;
        if 2 * short <= replies {
            return None;
        }
        Some(format!(
            "it caches whole blocks of {size} tokens and prompts average {}, so most can never hit: lower its block size",
            prompt / replies
        ))
    }

    /// Returns the message of a finding, if a recent request ran on the other mode's values.
    pub fn other_profile(&self) -> Option<String> {
        self.other_profile
            .as_ref()
            .map(|(warning, _)| format!("{warning}: give the model a preset, or force each mode's values"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add_replies(replies: &mut ReplyStats, count: usize, cached: Option<u64>, predicted: u64) {
        for _ in 0..count {
            replies.add(&ReplySample {
                prompt: 2000,
                cached,
                predicted,
                needs_flag: true,
                block_size: Some(8320),
            });
        }
    }

    #[test]
    fn predicted_hits_that_are_never_reported_stand_until_they_are() {
        let mut replies = ReplyStats::default();
        add_replies(&mut replies, 200, Some(0), 1500);
        assert!(
            replies
                .prediction_off(true)
                .unwrap()
                .contains("predicted 75% of prompt tokens cached, and it reported 0%")
        );
        add_replies(&mut replies, 100, Some(1400), 1500);
        assert_eq!(replies.prediction_off(false), None);
        add_replies(&mut replies, 100, Some(1400), 0);
        assert_eq!([false, true].map(|shared| replies.prediction_off(shared).is_some()), [true, false]);
    }

    #[test]
    fn a_block_longer_than_the_prompts_is_said_to_be() {
        let mut replies = ReplyStats::default();
        add_replies(&mut replies, 100, Some(0), 0);
        assert!(
            replies
                .block_too_large(Some(8320))
                .unwrap()
                .contains("blocks of 8320 tokens and prompts average 2000")
        );
    }

    #[test]
    fn one_silent_reply_shows_the_flag_off_only_where_a_miss_is_reported() {
        let mut replies = ReplyStats::default();
        assert!(
            replies
                .unreported(EngineFamily::Sglang, Some(false), true)
                .unwrap()
                .ends_with("--enable-cache-report")
        );
        add_replies(&mut replies, 1, None, 0);
        assert!(
            replies
                .unreported(EngineFamily::Vllm, None, false)
                .unwrap()
                .ends_with("--enable-prompt-tokens-details")
        );
        assert_eq!(
            [
                replies.unreported(EngineFamily::Vllm, None, true),
                replies.unreported(EngineFamily::Sglang, Some(true), true)
            ],
            [None, None]
        );
    }
}
