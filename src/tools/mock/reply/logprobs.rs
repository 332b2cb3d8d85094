//! The `logprobs` of a choice, on the chat and completions routes.

use serde_json::{Value, json};

use super::with_field;
use crate::tools::mock::MockKind::{Sglang, Vllm};
use crate::tools::mock::job::{MockJob, MockRoute};
use crate::tools::mock::model::{ScoredToken, TokenLogprobs};

/// Returns null if there are no positions, as when the request asked for none.
pub fn format(job: &MockJob, positions: &[TokenLogprobs]) -> Value {
    if positions.is_empty() {
        return Value::Null;
    }
    if job.route == MockRoute::Chat {
        let entry = |at: &TokenLogprobs| {
            let top = Value::from_iter(listed(job, at).into_iter().map(chat_token));
            with_field(chat_token(&at.sampled), "top_logprobs", top)
        };
        return with_field(json!({}), "content", positions.iter().map(entry).collect());
    }
    let column = |cell: &dyn Fn(&TokenLogprobs) -> Value| Value::from_iter(positions.iter().map(cell));
    let by_text = |at: &TokenLogprobs| {
        Value::from_iter(listed(job, at).into_iter().map(|token| (token.text.as_ref(), token.logprob)))
    };
    json!({
        "text_offset": column(&|at| job.engine.pick(json!(at.text_offset), json!(-1))),
        "token_logprobs": column(&|at| json!(at.sampled.logprob)),
        "tokens": column(&|at| json!(at.sampled.text)),
        "top_logprobs": column(&by_text),
    })
}

/// vLLM 0.35 lists the sampled token first, whatever its rank, and on chat cuts the list to the length asked.
fn listed<'a>(job: &MockJob, at: &'a TokenLogprobs) -> Vec<&'a ScoredToken> {
    let others = at.top.iter().filter(|token| token.text != at.sampled.text);
    let sampled_first = [&at.sampled].into_iter().chain(others);
    match (job.engine, job.route) {
        (Vllm, MockRoute::Chat) => sampled_first.take(at.top.len()).collect(),
        (Vllm, _) => sampled_first.collect(),
        (Sglang, _) => at.top.iter().collect(),
    }
}

fn chat_token(token: &ScoredToken) -> Value {
    json!({"token": token.text, "logprob": token.logprob, "bytes": token.text.as_bytes()})
}
