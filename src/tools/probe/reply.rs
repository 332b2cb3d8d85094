//! What the tests need from a chat completion, and the ways in which a request can fail.

use http::StatusCode;
use serde_json::Value;

use crate::core::measure::logprobs::Completion;
use crate::proxy::net::NetError;

const MAX_EXPLANATION_CHARS: usize = 200;

#[derive(Debug)]
pub struct ProbeReply {
    pub id: Option<String>,
    /// All that the first choice sampled: its reasoning, then its answer.
    pub text: String,
    /// The text outside reasoning. Engines hold back stops and grammars while a model reasons.
    pub answer: String,
    pub choices: usize,
    pub finish_reason: String,
    pub prompt_tokens: Option<u64>,
    pub output_tokens: Option<u64>,
    pub reasoning_tokens: u64,
    /// It has no steps if the reply has no top logprobs, or has them in a form that is not OpenAI's.
    pub logprobs: Completion,
}

#[derive(Debug, thiserror::Error)]
pub enum RequestFailure {
    /// The server found fault with the request.
    #[error("{0}")]
    Refused(String),
    /// The server answered with an error that says nothing about the request, as in an overload or a crash.
    #[error("{0}")]
    Failed(String),
    #[error("{url}: {source}")]
    NoReply { url: String, source: NetError },
    #[error("the server gave an earlier reply again, so a cache is answering")]
    Replayed,
}

impl ProbeReply {
    pub fn parse(status: StatusCode, body: &[u8]) -> Result<Self, RequestFailure> {
        match status.as_u16() {
            200 => {}
            400 | 403 | 422 => return Err(RequestFailure::Refused(describe_error(status, body))),
            _ => return Err(RequestFailure::Failed(describe_error(status, body))),
        }
        let json: Value = serde_json::from_slice(body).unwrap_or_default();
        let choice = &json["choices"][0];
        let usage = &json["usage"];
        if !choice["message"].is_object() {
            return Err(RequestFailure::Failed(format!(
                "not a chat completion: {}",
                describe_error(status, body)
            )));
        }
        let message_field = |key| choice["message"][key].as_str().filter(|text| !text.is_empty());
        let reasoning = message_field("reasoning").or(message_field("reasoning_content")).unwrap_or_default();
        let content = message_field("content").unwrap_or_default();
        // Without a reasoning parser the tags stay in the content.
        let answer = match content.split_once("</think>") {
            Some((_, answer)) => answer,
            None if content.trim_start().starts_with("<think") => "",
            None => content,
        };
        Ok(Self {
            id: json["id"].as_str().map(str::to_owned),
            text: format!("{reasoning}{content}"),
            answer: answer.to_owned(),
            choices: json["choices"].as_array().map_or(0, Vec::len),
            finish_reason: choice["finish_reason"].as_str().unwrap_or_default().to_owned(),
            prompt_tokens: usage["prompt_tokens"].as_u64(),
            // Some proxies fill in zeros for what they did not count.
            output_tokens: usage["completion_tokens"].as_u64().filter(|&tokens| tokens > 0),
            reasoning_tokens: usage["completion_tokens_details"]["reasoning_tokens"].as_u64().unwrap_or(0),
            logprobs: Completion::parse(body).unwrap_or_default(),
        })
    }

    /// Returns the number of output tokens. Without `usage` it counts words, which gives a lower bound.
    pub fn length(&self) -> u64 {
        self.output_tokens.unwrap_or_else(|| self.text.split_whitespace().count() as u64)
    }
}

/// Formats the status and the server's own message, from any engine's error shape, safely for a terminal.
pub fn describe_error(status: StatusCode, body: &[u8]) -> String {
    let json: Value = serde_json::from_slice(body).unwrap_or_default();
    let candidates = [&json["error"]["message"], &json["message"], &json["error"], &json["detail"]];
    let raw = String::from_utf8_lossy(body);
    let message = candidates.into_iter().find_map(Value::as_str).unwrap_or(&raw);
    let hint = match status {
        StatusCode::UNAUTHORIZED => " (give a key with --api-key-env)",
        _ => "",
    };
    format!("HTTP {} {}{hint}", status.as_u16(), quote_up_to(message, MAX_EXPLANATION_CHARS))
}

/// Quotes a model's text as evidence: cut short, and with control characters escaped.
pub fn quote(text: &str) -> String {
    quote_up_to(text, 60)
}

fn quote_up_to(text: &str, chars: usize) -> String {
    match text.char_indices().nth(chars) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn reasoning_is_sampled_text_but_not_the_answer() {
        for (message, text, answer) in [
            (json!({"content": "b", "reasoning": "a", "reasoning_content": "a"}), "ab", "b"),
            (json!({"content": null, "reasoning": "", "reasoning_content": "a"}), "a", ""),
            (json!({"content": "<think>a"}), "<think>a", ""),
            (json!({"content": "a</think>b"}), "a</think>b", "b"),
        ] {
            let body = json!({"choices": [{"message": message}]}).to_string();
            let reply = ProbeReply::parse(StatusCode::OK, body.as_bytes()).unwrap();
            assert_eq!((reply.text.as_str(), reply.answer.as_str()), (text, answer));
        }
    }

    #[test]
    fn only_a_complaint_about_the_request_is_a_refusal() {
        for (status, refusal) in [(400, true), (422, true), (200, false), (429, false), (500, false)] {
            let failure = ProbeReply::parse(StatusCode::from_u16(status).unwrap(), b"<html>").unwrap_err();
            assert_eq!(matches!(failure, RequestFailure::Refused(_)), refusal, "{status}");
        }
    }

    #[test]
    fn a_servers_message_is_cut_and_cannot_control_the_terminal() {
        let body = json!({"error": {"message": format!("\u{1b}[2J\u{9b}\u{202e}\n{}", "é".repeat(999))}});
        let text = describe_error(StatusCode::BAD_REQUEST, body.to_string().as_bytes());
        assert!(text.starts_with(r#"HTTP 400 "\u{1b}[2J\u{9b}\u{202e}\né"#), "{text}");
        assert!(text.chars().count() < 250, "{text}");
    }
}
