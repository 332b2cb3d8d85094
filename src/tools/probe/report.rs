//! The verdicts with their evidence, as text and as JSON.

use std::fmt;

use serde::Serialize;

use super::reply::{Reply, quote};

#[derive(Debug, Serialize)]
pub struct Report {
    pub model: String,
    pub findings: Vec<Finding>,
    pub usage: Usage,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub parameter: &'static str,
    #[serde(flatten)]
    pub judged: Judged,
}

#[derive(Debug, Serialize)]
pub struct Judged {
    pub verdict: Verdict,
    /// Text from the server is in it only quoted and escaped.
    pub evidence: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Honoured,
    Ignored,
    Refused,
    Inconclusive,
}

/// What the probe cost, by the server's own count.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Usage {
    pub requests: u64,
    pub prompt_tokens: u64,
    pub output_tokens: u64,
    /// Their words are counted as output tokens, so the totals are then too low.
    pub replies_without_usage: u64,
}

impl Report {
    pub fn new(model: &str) -> Self {
        Self { model: model.to_owned(), findings: Vec::new(), usage: Usage::default() }
    }

    /// Whether something that was sent is known not to have run.
    pub fn has_faults(&self) -> bool {
        self.count(Verdict::Ignored) + self.count(Verdict::Refused) > 0
    }

    fn count(&self, verdict: Verdict) -> usize {
        self.findings.iter().filter(|finding| finding.judged.verdict == verdict).count()
    }
}

impl Judged {
    pub fn honoured(evidence: impl Into<String>) -> Self {
        Self { verdict: Verdict::Honoured, evidence: evidence.into() }
    }

    pub fn ignored(evidence: impl Into<String>) -> Self {
        Self { verdict: Verdict::Ignored, evidence: evidence.into() }
    }

    pub fn refused(evidence: impl Into<String>) -> Self {
        Self { verdict: Verdict::Refused, evidence: evidence.into() }
    }

    pub fn inconclusive(evidence: impl Into<String>) -> Self {
        Self { verdict: Verdict::Inconclusive, evidence: evidence.into() }
    }
}

impl Usage {
    pub fn add(&mut self, reply: Option<&Reply>) {
        self.requests += 1;
        let Some(reply) = reply else { return };
        self.prompt_tokens = self.prompt_tokens.saturating_add(reply.prompt_tokens.unwrap_or(0));
        self.output_tokens = self.output_tokens.saturating_add(reply.length());
        self.replies_without_usage += u64::from(reply.output_tokens.is_none());
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = self.findings.iter().map(|finding| finding.parameter.len()).max().unwrap_or(0);
        for Finding { parameter, judged } in &self.findings {
            writeln!(f, "{parameter:width$}  {:12}  {}", judged.verdict, judged.evidence)?;
        }
        let counts = [Verdict::Honoured, Verdict::Ignored, Verdict::Refused, Verdict::Inconclusive]
            .map(|verdict| format!("{} {verdict}", self.count(verdict)));
        write!(f, "\nModel {}: {}.\nUsed {}.", quote(&self.model), counts.join(", "), self.usage)
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Honoured => "honoured",
            Self::Ignored => "ignored",
            Self::Refused => "refused",
            Self::Inconclusive => "inconclusive",
        })
    }
}

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { requests, prompt_tokens, output_tokens, replies_without_usage } = self;
        let bound = if *replies_without_usage > 0 { "at least " } else { "" };
        write!(f, "{bound}{output_tokens} output and {prompt_tokens} prompt tokens in {requests} requests")
    }
}
