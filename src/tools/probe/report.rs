//! The verdicts with their evidence, as text and as JSON.

use std::fmt;

use serde::Serialize;

use super::reply::{ProbeReply, quote};
use super::sampler::SamplerReport;

#[derive(Debug, Serialize)]
pub struct ProbeReport {
    pub model: String,
    pub findings: Vec<ProbeFinding>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sampler: Option<SamplerReport>,
    pub usage: ProbeUsage,
}

#[derive(Debug, Serialize)]
pub struct ProbeFinding {
    pub parameter: &'static str,
    #[serde(flatten)]
    pub result: TestResult,
}

#[derive(Debug, Serialize)]
pub struct TestResult {
    pub verdict: ProbeVerdict,
    /// What was observed. Any text from the server in it is quoted and escaped.
    pub evidence: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ProbeVerdict {
    Honoured,
    Ignored,
    Refused,
    Inconclusive,
}

/// What the probe cost, by the server's own count.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct ProbeUsage {
    pub requests: u64,
    pub prompt_tokens: u64,
    pub output_tokens: u64,
    /// How many replies had no `usage`. Their words are counted as output tokens, so the totals are too low.
    pub replies_without_usage: u64,
}

impl ProbeReport {
    pub fn new(model: &str) -> Self {
        Self { model: model.to_owned(), findings: Vec::new(), sampler: None, usage: ProbeUsage::default() }
    }

    /// Returns whether something that was sent is known not to have run.
    pub fn has_faults(&self) -> bool {
        self.count(ProbeVerdict::Ignored) + self.count(ProbeVerdict::Refused) > 0
            || self.sampler.as_ref().is_some_and(SamplerReport::differs)
    }

    fn count(&self, verdict: ProbeVerdict) -> usize {
        self.findings.iter().filter(|finding| finding.result.verdict == verdict).count()
    }
}

impl TestResult {
    pub fn honoured(evidence: impl Into<String>) -> Self {
        Self { verdict: ProbeVerdict::Honoured, evidence: evidence.into() }
    }

    pub fn ignored(evidence: impl Into<String>) -> Self {
        Self { verdict: ProbeVerdict::Ignored, evidence: evidence.into() }
    }

    pub fn refused(evidence: impl Into<String>) -> Self {
        Self { verdict: ProbeVerdict::Refused, evidence: evidence.into() }
    }

    pub fn inconclusive(evidence: impl Into<String>) -> Self {
        Self { verdict: ProbeVerdict::Inconclusive, evidence: evidence.into() }
    }
}

impl ProbeUsage {
    /// Counts one request, and its tokens if it got a reply.
    pub fn add(&mut self, reply: Option<&ProbeReply>) {
        self.requests += 1;
        let Some(reply) = reply else { return };
        self.prompt_tokens = self.prompt_tokens.saturating_add(reply.prompt_tokens.unwrap_or(0));
        self.output_tokens = self.output_tokens.saturating_add(reply.length());
        self.replies_without_usage += u64::from(reply.output_tokens.is_none());
    }
}

impl fmt::Display for ProbeReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = self.findings.iter().map(|finding| finding.parameter.len()).max().unwrap_or(0);
        for ProbeFinding { parameter, result } in &self.findings {
            writeln!(f, "{parameter:width$}  {:12}  {}", result.verdict, result.evidence)?;
        }
        if !self.findings.is_empty() {
            writeln!(f)?;
        }
        if let Some(sampler) = &self.sampler {
            writeln!(f, "The sampler: {}. {}", sampler.verdict(), sampler.effort())?;
            writeln!(f, "Result: {}.\n", sampler.result.message)?;
        }
        let counts = [
            ProbeVerdict::Honoured,
            ProbeVerdict::Ignored,
            ProbeVerdict::Refused,
            ProbeVerdict::Inconclusive,
        ]
        .map(|verdict| format!("{} {verdict}", self.count(verdict)));
        write!(f, "Model {}", quote(&self.model))?;
        if !self.findings.is_empty() {
            write!(f, ": {}", counts.join(", "))?;
        }
        write!(f, ".\nUsed {}.", self.usage)
    }
}

impl fmt::Display for ProbeVerdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Honoured => "honoured",
            Self::Ignored => "ignored",
            Self::Refused => "refused",
            Self::Inconclusive => "inconclusive",
        })
    }
}

impl fmt::Display for ProbeUsage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { requests, prompt_tokens, output_tokens, replies_without_usage } = self;
        let bound = if *replies_without_usage > 0 { "at least " } else { "" };
        write!(f, "{bound}{output_tokens} output and {prompt_tokens} prompt tokens in {requests} requests")
    }
}
