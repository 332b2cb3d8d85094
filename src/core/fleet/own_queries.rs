//! Takes the prompts of the gateway's measurements out of an engine's count of cache queries, so that they do not lower
//! its hit ratio. They never hit, because each has a salt of its own.

/// No measurement's prompt has more tokens.
const LONGEST_PROMPT: u64 = 512;

#[derive(Default)]
pub struct OwnQueries {
    open_requests: u64,
    /// The prompt tokens of ended requests that have yet to be taken out.
    owed: u64,
    /// The queries that are held back, because they may be those of an open request.
    held: u64,
    last_prompt_tokens: u64,
}

impl OwnQueries {
    pub fn sent(&mut self) {
        self.open_requests += 1;
    }

    /// A request that got no reply is taken to have been as long as the one before.
    pub fn ended(&mut self, prompt_tokens: Option<u64>) {
        self.open_requests -= 1;
        self.last_prompt_tokens = prompt_tokens.unwrap_or(self.last_prompt_tokens).min(LONGEST_PROMPT);
        self.owed += self.last_prompt_tokens;
    }

    /// Returns how many queries were others', now that the engine's count has grown by so many.
    pub fn of_others(&mut self, growth: u64) -> u64 {
        let unexplained = self.held.saturating_add(growth);
        let ours = unexplained.min(self.owed);
        // A counter may lag by a request. What is owed beyond that was lost in a restart, or never counted.
        self.owed = (self.owed - ours).min(LONGEST_PROMPT);
        self.held = (unexplained - ours).min(self.open_requests * LONGEST_PROMPT);
        unexplained - ours - self.held
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prompt_is_taken_out_whether_the_engine_counts_it_before_or_after_the_reply() {
        let mut queries = OwnQueries::default();
        queries.sent();
        assert_eq!(queries.of_others(40 + 1000), 1040 - LONGEST_PROMPT);
        queries.ended(Some(40));
        assert_eq!(queries.of_others(0), LONGEST_PROMPT - 40);
        queries.sent();
        queries.ended(None);
        assert_eq!([queries.of_others(0), queries.of_others(47), queries.of_others(9)], [0, 7, 9]);
    }
}
