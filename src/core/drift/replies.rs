//! What one backend's replies say about it, taken together.

use crate::core::engine::EngineFamily;

/// Predictions are judged over this many replies.
const WINDOW: u64 = 100;
/// Of the prompt tokens. Text tells little about a few tokens, so small gaps are normal.
const FAR: f64 = 0.3;
/// Smaller blocks are no cause for concern, however short the prompts.
const LARGE_BLOCK: u64 = 256;
/// Where a miss looks like no report, this many in a row are taken for the flag being off.
const SILENT_MISSES: u32 = 32;
/// A finding about modes clears after this many requests of a known mode without the fault.
const SOUND_REQUESTS: u32 = 200;

/// Kept from the engine's start.
#[derive(Default)]
pub struct ReplyStats {
    open: Window,
    /// The last full one.
    closed: Window,
    unreported_in_a_row: u32,
    reported: bool,
    other_profile: Option<(String, u32)>,
}

/// A reply that told its prompt's length.
pub struct ReplySample {
    pub prompt: u64,
    pub cached: Option<u64>,
    pub predicted: u64,
    /// On its route, the report of cached tokens depends on a flag.
    pub needs_flag: bool,
    pub block_size: Option<u64>,
}

#[derive(Clone, Copy, Default)]
struct Window {
    replies: u64,
    prompt: u64,
    cached: u64,
    predicted: u64,
    /// Prompts too short to fill one block.
    short: u64,
}

impl ReplyStats {
    pub fn note(&mut self, reply: &ReplySample) {
        if reply.needs_flag {
            self.reported |= reply.cached.is_some();
            self.unreported_in_a_row =
                if reply.cached.is_some() { 0 } else { self.unreported_in_a_row.saturating_add(1) };
        }
        let (Some(cached), open) = (reply.cached, &mut self.open) else { return };
        *open = Window {
            replies: open.replies + 1,
            prompt: open.prompt.saturating_add(reply.prompt),
            cached: open.cached.saturating_add(cached),
            predicted: open.predicted.saturating_add(reply.predicted),
            short: open.short
                + u64::from(reply.block_size.is_some_and(|size| size >= LARGE_BLOCK && reply.prompt <= size)),
        };
        if open.replies == WINDOW {
            self.closed = std::mem::take(open);
        }
    }

    /// `warning` is the request's own, if it ran on the other mode's profile.
    pub fn note_mode(&mut self, warning: Option<&str>) {
        self.other_profile = match (warning, self.other_profile.take()) {
            (Some(warning), _) => Some((warning.to_owned(), SOUND_REQUESTS)),
            (None, before) => before.map(|(warning, left)| (warning, left - 1)).filter(|&(_, left)| left > 0),
        };
    }

    /// Whether a reply has shown the flag for cached tokens to be on.
    pub fn have_reported(&self) -> bool {
        self.reported
    }

    /// `flag` is what the engine says of its flag, if it says.
    pub fn unreported(&self, family: EngineFamily, flag: Option<bool>, omits_zero: bool) -> Option<String> {
        let shown = self.unreported_in_a_row >= if omits_zero { SILENT_MISSES } else { 1 } && !self.reported;
        let name = family.cache_report_flag().filter(|_| flag.map_or(shown, |on| !on))?;
        Some(format!(
            "its replies do not say how many tokens were cached, so they are in no hit ratio: start it with {name}"
        ))
    }

    /// A `shared` backend holds prefixes that others sent, so more hits than we predicted are normal.
    pub fn prediction_off(&self, shared: bool) -> Option<String> {
        let Window { prompt, cached, predicted, .. } = self.closed;
        if shared && cached > predicted {
            return None;
        }
        let percent = |tokens: u64| 100.0 * tokens as f64 / prompt as f64;
        let causes = match predicted > cached {
            true => {
                "look for a flushed or overfull cache, a template that rewrites history, or speculative decoding, which can hide hits"
            }
            false => {
                "look for traffic that does not pass this gateway; after a restart of the gateway, it passes by itself"
            }
        };
        (predicted.abs_diff(cached) as f64 > FAR * prompt as f64).then(|| {
            format!("over {WINDOW} replies we predicted {:.0}% of prompt tokens cached, and it reported {:.0}%: {causes}", percent(predicted), percent(cached))
        })
    }

    pub fn block_too_large(&self, block_size: Option<u64>) -> Option<String> {
        let (Window { replies, prompt, short, .. }, size) = (self.closed, block_size?);
        (2 * short > replies).then(|| {
            format!("it caches whole blocks of {size} tokens and prompts average {}, so most can never hit: lower its block size", prompt / replies)
        })
    }

    pub fn other_profile(&self) -> Option<String> {
        self.other_profile
            .as_ref()
            .map(|(warning, _)| format!("{warning}: give the model a preset, or force each mode's values"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(replies: &mut ReplyStats, count: usize, cached: Option<u64>, predicted: u64) {
        (0..count).for_each(|_| {
            replies.note(&ReplySample {
                prompt: 2000,
                cached,
                predicted,
                needs_flag: true,
                block_size: Some(8320),
            })
        });
    }

    #[test]
    fn predicted_hits_that_are_never_reported_stand_until_they_are() {
        let mut replies = ReplyStats::default();
        after(&mut replies, 200, Some(0), 1500);
        assert!(
            replies
                .prediction_off(true)
                .unwrap()
                .contains("predicted 75% of prompt tokens cached, and it reported 0%")
        );
        after(&mut replies, 100, Some(1400), 1500);
        assert_eq!(replies.prediction_off(false), None);
        after(&mut replies, 100, Some(1400), 0);
        assert_eq!([false, true].map(|shared| replies.prediction_off(shared).is_some()), [true, false]);
    }

    #[test]
    fn a_block_longer_than_the_prompts_is_said_to_be() {
        let mut replies = ReplyStats::default();
        after(&mut replies, 100, Some(0), 0);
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
        after(&mut replies, 1, None, 0);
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
