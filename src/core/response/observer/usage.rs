//! Adds up the usage of a reply whose answers each report their own.

use crate::core::record::Usage;

/// A reply with more answers than this has no usage on record.
pub const MAX_ANSWERS: usize = 16_384;

/// The latest counts of each answer, by its index. An engine that adds them up itself has only index 0.
#[derive(Default)]
pub struct UsageTally {
    /// It is kept apart so that the usual reply allocates nothing.
    first: AnswerUsage,
    others: Vec<AnswerUsage>,
    has_overflowed: bool,
}

#[derive(Clone, Default)]
struct AnswerUsage {
    usage: Usage,
    is_finished: bool,
}

impl UsageTally {
    /// Notes an answer's counts, and keeps earlier ones that `usage` lacks.
    pub fn note(&mut self, index: usize, usage: Usage, is_finished: bool) {
        if index >= MAX_ANSWERS {
            self.has_overflowed = true;
            return;
        }
        if index > self.others.len() {
            self.others.resize(index, AnswerUsage::default());
        }
        let answer = if index == 0 { &mut self.first } else { &mut self.others[index - 1] };
        answer.is_finished |= is_finished;
        answer.usage = Usage {
            prompt_tokens: usage.prompt_tokens.or(answer.usage.prompt_tokens),
            cached_tokens: usage.cached_tokens.or(answer.usage.cached_tokens),
            completion_tokens: usage.completion_tokens.or(answer.usage.completion_tokens),
            ..Usage::default()
        };
    }

    pub fn first(&self) -> Usage {
        self.first.usage
    }

    /// Returns the number of answers, up to the highest index so far.
    pub fn answers(&self) -> usize {
        1 + self.others.len()
    }

    pub fn is_finished(&self) -> bool {
        self.all().all(|answer| answer.is_finished)
    }

    /// Returns the sums. Each prompt has `samples` answers in a row, and counts once.
    ///
    /// For a reply that `is_whole`, a sum that lacks some answer's count is unknown. For one that was cut short, the
    /// sums are what had been reported.
    pub fn total(&self, samples: usize, is_whole: bool) -> Usage {
        if self.has_overflowed {
            return Usage::default();
        }
        let sum = |step: usize, count: fn(&Usage) -> Option<u64>| {
            let counts = || self.all().step_by(step.max(1)).map(|answer| count(&answer.usage));
            if is_whole && counts().any(|count| count.is_none()) {
                return None;
            }
            counts().flatten().reduce(u64::saturating_add)
        };
        Usage {
            prompt_tokens: sum(samples, |usage| usage.prompt_tokens),
            cached_tokens: sum(samples, |usage| usage.cached_tokens),
            completion_tokens: sum(1, |usage| usage.completion_tokens),
            ..Usage::default()
        }
    }

    fn all(&self) -> impl Iterator<Item = &AnswerUsage> {
        std::iter::once(&self.first).chain(&self.others)
    }
}
