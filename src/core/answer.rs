//! The words of a reply that has been kept whole, in one form for every API, streamed or not.

use std::collections::BTreeMap;

use serde::de::IgnoredAny;
use serde_json::Value;

use crate::core::engine::Surface;
use crate::core::wire::sse;

/// All that a reply generated, by the index of each choice. It leaves out ids, times and counts.
#[derive(Debug, Default, PartialEq)]
pub struct Answer(BTreeMap<u64, Choice>);

#[derive(Debug, Default, PartialEq)]
struct Choice {
    reasoning: String,
    text: String,
    /// The calls, by their index in the reply.
    tool_calls: BTreeMap<u64, ToolCall>,
}

#[derive(Debug, Default, PartialEq)]
struct ToolCall {
    name: String,
    arguments: String,
}

impl Answer {
    /// Returns `None` for a reply that is not JSON throughout, or has no generation in it.
    pub fn read(surface: Surface, reply: &[u8]) -> Option<Self> {
        let mut answer = Self::default();
        if matches!(reply.trim_ascii_start().first()?, b'{' | b'[') {
            match serde_json::from_slice(reply).ok()? {
                Value::Array(batch) => {
                    batch.iter().zip(0..).for_each(|(part, index)| answer.add(surface, part, index))
                }
                whole => answer.add(surface, &whole, 0),
            }
        } else {
            for data in sse::events(reply).filter_map(sse::data).filter(|data| **data != *b"[DONE]") {
                answer.add(surface, &serde_json::from_slice(&data).ok()?, 0);
            }
        }
        (!answer.0.is_empty()).then_some(answer)
    }

    /// Returns whether each choice's text is JSON. It is `None` for an answer that only calls tools.
    pub fn is_json(&self) -> Option<bool> {
        let mut texts = self.0.values().filter(|choice| choice.tool_calls.is_empty()).peekable();
        texts.peek()?;
        Some(texts.all(|choice| parses(&choice.text)))
    }

    /// Returns whether it is a JSON object or list, as plain text hardly is by chance.
    pub fn is_json_document(&self) -> bool {
        self.is_json() == Some(true)
            && self.0.values().all(|choice| choice.text.trim_start().starts_with(['{', '[']))
    }

    /// Returns whether the arguments of every tool call are JSON, or `None` if there is no call.
    pub fn tool_calls_parse(&self) -> Option<bool> {
        let mut calls = self.0.values().flat_map(|choice| choice.tool_calls.values()).peekable();
        calls.peek()?;
        // A call of a tool that takes nothing may stream no arguments at all.
        Some(calls.all(|call| call.arguments.is_empty() || parses(&call.arguments)))
    }

    /// Returns everything as one text, for a person to compare.
    pub fn to_text(&self) -> String {
        let mut parts = Vec::new();
        for Choice { reasoning, text, tool_calls } in self.0.values() {
            parts.extend([reasoning, text].into_iter().filter(|part| !part.is_empty()).cloned());
            parts.extend(tool_calls.values().map(|call| format!("{}({})", call.name, call.arguments)));
        }
        parts.join("\n")
    }

    /// Adds a whole reply, or one event. `index` is its place in a list of replies.
    fn add(&mut self, surface: Surface, part: &Value, index: u64) {
        match surface {
            Surface::Responses => self.add_response(part),
            Surface::Messages => self.add_message(part),
            _ if part["choices"].is_array() => {
                items(&part["choices"]).for_each(|choice| self.add_choice(choice, index))
            }
            _ => self.add_native(part, index),
        }
    }

    fn add_choice(&mut self, given: &Value, index: u64) {
        let choice = self.0.entry(given["index"].as_u64().unwrap_or(index)).or_default();
        let message = if given["delta"].is_object() { &given["delta"] } else { &given["message"] };
        // vLLM has the reasoning under both names.
        choice.reasoning += message["reasoning"].as_str().unwrap_or(text(&message["reasoning_content"]));
        choice.text += given["text"].as_str().unwrap_or(text(&message["content"]));
        if !given["text"].is_string() && !message.is_object() {
            choice.text.extend(items(&given["token_ids"]).map(|id| format!("{id} ")));
        }
        for (given, position) in items(&message["tool_calls"]).zip(0..) {
            let call = choice.tool_calls.entry(given["index"].as_u64().unwrap_or(position)).or_default();
            call.name += text(&given["function"]["name"]);
            call.arguments += text(&given["function"]["arguments"]);
        }
    }

    /// A stream's last event has the whole response again, so the events before it are passed over.
    fn add_response(&mut self, part: &Value) {
        let response = if part["response"].is_object() { &part["response"] } else { part };
        if !matches!(text(&response["status"]), "completed" | "incomplete") {
            return;
        }
        let mut choice = Choice::default();
        for (item, position) in items(&response["output"]).zip(0..) {
            let content = items(&item["content"]).map(|content| text(&content["text"]));
            match text(&item["type"]) {
                "reasoning" => choice.reasoning.extend(content),
                "function_call" => {
                    let call = ToolCall {
                        name: text(&item["name"]).into(),
                        arguments: text(&item["arguments"]).into(),
                    };
                    choice.tool_calls.insert(position, call);
                }
                _ => choice.text.extend(content),
            }
        }
        self.0.insert(0, choice);
    }

    fn add_message(&mut self, part: &Value) {
        let index = part["index"].as_u64().unwrap_or(0);
        match text(&part["type"]) {
            "message" | "message_start" => {
                let choice = self.0.entry(0).or_default();
                for (block, index) in items(&part["content"]).zip(0..) {
                    choice.add_block(block, index);
                    if let Some(call) = choice.tool_calls.get_mut(&index) {
                        call.arguments = block["input"].to_string();
                    }
                }
            }
            "content_block_start" => self.0.entry(0).or_default().add_block(&part["content_block"], index),
            "content_block_delta" => self.0.entry(0).or_default().add_block(&part["delta"], index),
            _ => {}
        }
    }

    /// llama.cpp streams `content` in pieces. SGLang's `text` mostly repeats the answer so far.
    fn add_native(&mut self, part: &Value, index: u64) {
        let Some(piece) = part["content"].as_str().or(part["text"].as_str()) else { return };
        let choice = self.0.entry(part["index"].as_u64().unwrap_or(index)).or_default();
        if part["text"].is_string() && piece.starts_with(&choice.text) {
            choice.text.clear();
        }
        choice.text += piece;
    }
}

impl Choice {
    /// Adds a block of Anthropic's API, or a piece of one.
    fn add_block(&mut self, block: &Value, index: u64) {
        self.text += text(&block["text"]);
        self.reasoning += text(&block["thinking"]);
        if matches!(text(&block["type"]), "tool_use" | "input_json_delta") {
            let call = self.tool_calls.entry(index).or_default();
            call.name += text(&block["name"]);
            call.arguments += text(&block["partial_json"]);
        }
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn parses(text: &str) -> bool {
    serde_json::from_str::<IgnoredAny>(text).is_ok()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn streamed(surface: Surface, events: &[Value]) -> Option<Answer> {
        let events: String = events.iter().map(|event| format!("data: {event}\n\n")).collect();
        Answer::read(surface, format!(": ping\n\n{events}data: [DONE]\n\n").as_bytes())
    }

    fn whole(surface: Surface, reply: Value) -> Option<Answer> {
        Answer::read(surface, reply.to_string().as_bytes())
    }

    #[test]
    fn a_tool_call_reads_alike_on_every_api_however_it_is_cut() {
        let call = |function: Value| json!({"choices": [{"index": 0, "delta": {"tool_calls": [{"index": 0, "function": function}]}}]});
        let function = json!({"name": "f", "arguments": "{\"a\":1}"});
        let block = |kind: &str, key: &str, block: Value| json!({"type": kind, "index": 0, key: block});
        let output = json!([{"type": "function_call", "name": "f", "arguments": "{\"a\":1}"}]);
        for answer in [
            whole(
                Surface::Chat,
                json!({"choices": [{"message": {"content": null, "tool_calls": [{"function": function}]}}]}),
            ),
            streamed(
                Surface::Chat,
                &[call(json!({"name": "f", "arguments": "{\"a"})), call(json!({"arguments": "\":1}"}))],
            ),
            whole(
                Surface::Messages,
                json!({"type": "message", "content": [{"type": "tool_use", "name": "f", "input": {"a": 1}}]}),
            ),
            streamed(
                Surface::Messages,
                &[
                    block(
                        "content_block_start",
                        "content_block",
                        json!({"type": "tool_use", "name": "f", "input": {}}),
                    ),
                    block(
                        "content_block_delta",
                        "delta",
                        json!({"type": "input_json_delta", "partial_json": "{\"a\":1}"}),
                    ),
                ],
            ),
            streamed(
                Surface::Responses,
                &[
                    json!({"response": {"status": "in_progress", "output": []}}),
                    json!({"response": {"status": "completed", "output": output}}),
                ],
            ),
        ] {
            let answer = answer.unwrap();
            assert_eq!(
                (&*answer.to_text(), answer.tool_calls_parse(), answer.is_json()),
                ("f({\"a\":1})", Some(true), None)
            );
        }
        assert_eq!(
            streamed(Surface::Chat, &[call(json!({"arguments": "{\"a"}))]).unwrap().tool_calls_parse(),
            Some(false)
        );
    }

    #[test]
    fn choices_are_kept_apart_and_a_repeated_start_counts_once() {
        let piece = |index: u64, text: &str| json!({"choices": [{"index": index, "text": text}]});
        let choices =
            streamed(Surface::Completions, &[piece(1, "["), piece(0, "{"), piece(0, "}"), piece(1, "]")])
                .unwrap();
        assert!(choices.to_text() == "{}\n[]" && choices.is_json_document());
        let sglang = streamed(Surface::Generate, &[json!({"text": "a"}), json!({"text": "ab"})]);
        assert_eq!(sglang, streamed(Surface::Generate, &[json!({"content": "a"}), json!({"content": "b"})]));
        assert_eq!(sglang.unwrap().is_json(), Some(false));
    }

    #[test]
    fn an_error_or_half_a_reply_is_no_answer() {
        for reply in [
            "",
            r#"{"error":{"message":"no"}}"#,
            r#"{"choices":[{"text":"a"#,
            "data: {\"choices\n\n",
            "<html>",
        ] {
            assert_eq!(Answer::read(Surface::Completions, reply.as_bytes()), None, "{reply}");
        }
    }
}
