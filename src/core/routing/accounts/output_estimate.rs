//! How long one tenant's replies turn out to be.

/// The estimates are means over about so many replies.
const WINDOW: f64 = 16.0;
/// A reply that claims more tokens counts as this many, and a higher limit is a way to say that there is none.
const MAX_TOKENS: f64 = 1e6;

/// Many clients set a limit far above what they use, and others always reach theirs. So a request with a limit is
/// expected to use the share of it that the last ones did, and all of it until one has ended.
#[derive(Default)]
pub struct OutputEstimate {
    limits: Mean,
    within_limits: Mean,
    without_limit: Mean,
}

#[derive(Default)]
struct Mean {
    count: f64,
    value: f64,
}

impl OutputEstimate {
    pub fn add(&mut self, limit: Option<u64>, tokens: f64) {
        match real_limit(limit) {
            // An embedding says nothing of how long replies are.
            Some(0) => {}
            Some(limit) => {
                self.limits.add(limit as f64);
                self.within_limits.add(tokens.min(limit as f64));
            }
            None => self.without_limit.add(tokens),
        }
    }

    pub fn expected(&self, limit: Option<u64>) -> Option<f64> {
        let Some(limit) = real_limit(limit) else { return self.without_limit.get() };
        let used = self.within_limits.get().zip(self.limits.get()).map(|(used, all)| used / all);
        Some(limit as f64 * used.unwrap_or(1.0))
    }
}

fn real_limit(limit: Option<u64>) -> Option<u64> {
    limit.filter(|&limit| (limit as f64) < MAX_TOKENS)
}

impl Mean {
    fn add(&mut self, tokens: f64) {
        self.count = WINDOW.min(self.count + 1.0);
        self.value += (tokens.min(MAX_TOKENS) - self.value) / self.count;
    }

    fn get(&self) -> Option<f64> {
        (self.count > 0.0).then_some(self.value)
    }
}
