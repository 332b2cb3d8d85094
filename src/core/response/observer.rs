//! Reads a reply as it passes, whole or event by event, and completes the record from it.

mod outline;
mod pattern;

use memchr::memmem;
use xxhash_rust::xxh3::Xxh3;

use self::outline::Outline;
use self::pattern::{Output, Pattern};
use crate::core::config::Mode;
use crate::core::engine::{Endpoint, EngineSettings, Outcome, Param, ReplyShape, Route};
use crate::core::record::{RequestRecord, Usage};
use crate::core::sampling::{Mismatch, WarningCode};
use crate::core::wire::json::{Document, Json, Kind};

pub struct ReplyObserver {
    shape: &'static ReplyShape,
    echo_at: Option<String>,
    /// The members of the object in which the engine last echoed its values.
    echo: Option<String>,
    usage: Usage,
    finish_reason: Option<String>,
    answer: Option<Box<Xxh3>>,
    reasoned: bool,
    /// The last event that was read in full.
    pattern: Pattern,
    /// A `<think>` in the answer's own text, from an engine without a reasoning parser.
    tags: Tags,
    /// For the gateway's own use. It may quote the prompt, so it is never recorded.
    pub error: Option<String>,
    /// The status that an error inside a stream stands for.
    pub error_status: Option<u16>,
    /// Some of the reply was no JSON.
    unread: bool,
    /// The engine's id for a response that it may have stored.
    pub response_id: Option<String>,
    /// Events that carried output.
    pub outputs: u64,
    /// The stream's closing event has come.
    pub closed: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Tags {
    Unseen,
    Open,
    Closed,
}

const MAX_ERROR: usize = 2048;
const MAX_WORD: usize = 128;

impl ReplyObserver {
    pub fn new(endpoint: &Endpoint, route: Option<&Route>) -> Self {
        Self {
            shape: endpoint.reply,
            echo_at: route.and_then(|route| route.echo_at.clone()),
            echo: None,
            usage: Usage::default(),
            finish_reason: None,
            answer: None,
            reasoned: false,
            pattern: Pattern::default(),
            tags: Tags::Unseen,
            error: None,
            error_status: None,
            unread: false,
            response_id: None,
            outputs: 0,
            closed: false,
        }
    }

    /// Takes a whole reply or one event's data. Returns whether it holds the usage, and no output or error.
    pub fn read(&mut self, data: &[u8]) -> bool {
        if let Some((output, text)) = self.pattern.text(data) {
            self.take(output, text);
            return false;
        }
        self.pattern.forget();
        self.closed |= data == b"[DONE]";
        let Ok(document) = Document::parse(data) else {
            self.unread |= !self.closed && !data.is_empty();
            return false;
        };
        let Some(mut outer) = Outline::of(document.json()) else { return false };
        self.closed |= outer.find(self.shape.end_signs).is_some();
        let wrapped = self.shape.wrapper.and_then(|name| Outline::of(outer.at(name)?));
        let output = if wrapped.is_none() { self.read_output(&mut outer) } else { None };
        let reply = &mut wrapped.unwrap_or(outer);
        let error = reply.find(&["error", "object=error", "type=error", "status=failed"]);
        if let Some(error) = error.filter(|_| self.error.is_none()) {
            let error = if error.kind() == Kind::Object { error } else { reply.json };
            self.error_status = status(error);
            self.fail(error.raw().as_bytes());
        }
        self.read_finish(reply);
        if self.shape.wrapper.is_some() && reply.at("object").is_some() {
            self.response_id = reply.at("id").and_then(word).or(self.response_id.take());
        }
        self.read_echo(reply);
        let has_usage = self.read_usage(reply);
        if let Some((output, text)) = output.filter(|_| !has_usage) {
            self.pattern.learn(data, output, text);
        }
        has_usage && error.is_none() && reply.at("choices.0").is_none()
    }

    pub fn fail(&mut self, text: &[u8]) {
        self.error
            .get_or_insert_with(|| String::from_utf8_lossy(&text[..text.len().min(MAX_ERROR)]).into_owned());
    }

    /// Whether the engine has given a reason for the end of some answer.
    pub fn has_finish_reason(&self) -> bool {
        self.finish_reason.is_some()
    }

    /// Returns whether some of the reply was not JSON.
    pub fn has_unread_parts(&self) -> bool {
        self.unread
    }

    /// Returns whether the engine has said that the prompt has any tokens.
    pub fn has_counted_prompt(&self) -> bool {
        self.usage.prompt_tokens.is_some_and(|tokens| tokens > 0)
    }

    fn gave_up(&self) -> bool {
        self.finish_reason.as_deref().is_some_and(is_giving_up)
    }

    /// One choice that ends well does not make up for another that did not.
    fn read_finish(&mut self, reply: &mut Outline) {
        let choices =
            reply.at("choices.1").and_then(|_| reply.at("choices")).into_iter().flat_map(Json::items);
        let given_up = choices
            .filter_map(|choice| word(choice.at("finish_reason")?))
            .find(|reason| is_giving_up(reason));
        let reason = given_up.or_else(|| reply.find(self.shape.finish_reason).and_then(word));
        if reason.is_some() && !self.gave_up() {
            self.finish_reason = reason;
        }
    }

    /// Returns the output, if there is just one kind of it.
    fn read_output<'a>(&mut self, reply: &mut Outline<'a>) -> Option<(Output, Json<'a>)> {
        let reasoning = reply.find(self.shape.reasoning_signs);
        // A streamed piece of reasoning on /v1/responses has a `delta` too.
        let is_reasoning = reply.at("type").is_some_and(|kind| kind.raw().contains("reasoning"));
        let answer = reply.find(self.shape.answer_signs).filter(|_| !is_reasoning);
        let (reasoning, answer) =
            (reasoning.map(|text| (Output::Reasoning, text)), answer.map(|text| (Output::Answer, text)));
        reasoning.into_iter().chain(answer).for_each(|(output, text)| self.take(output, text));
        // What a sign such as `type=…` finds is no text that may change.
        let is_text = |(output, _): &(Output, Json)| {
            *output == Output::Answer || self.shape.reasoning_signs.iter().all(|sign| !sign.contains('='))
        };
        reasoning.xor(answer).filter(is_text)
    }

    fn take(&mut self, output: Output, answer: Json) {
        self.outputs += 1;
        if output == Output::Reasoning {
            self.reasoned = true;
            return;
        }
        let text = answer.bytes().unwrap_or(answer.raw().as_bytes().into());
        let first = self.answer.is_none();
        let hasher = self.answer.get_or_insert_default();
        if self.shape.cumulative {
            hasher.reset();
        }
        hasher.update(&text);
        self.read_tags(&text, first);
    }

    fn read_tags(&mut self, mut text: &[u8], first: bool) {
        if let Some(rest) =
            text.trim_ascii_start().strip_prefix(b"<think>").filter(|_| self.tags == Tags::Unseen && first)
        {
            (self.tags, text) = (Tags::Open, rest);
        }
        let close = text.contains(&b'<').then(|| memmem::find(text, b"</think>")).flatten();
        self.reasoned |=
            self.tags == Tags::Open && !text[..close.unwrap_or(text.len())].trim_ascii().is_empty();
        if close.is_some() {
            self.tags = Tags::Closed;
        }
    }

    fn read_usage(&mut self, reply: &mut Outline) -> bool {
        let mut count = |path: &&'static str| reply.at(path)?.u64();
        let seen = Usage {
            prompt_tokens: count(&self.shape.prompt_tokens[0])
                .map(|_| self.shape.prompt_tokens.iter().filter_map(&mut count).fold(0, u64::saturating_add)),
            cached_tokens: self.shape.cached_tokens.iter().find_map(&mut count),
            completion_tokens: self.shape.completion_tokens.iter().find_map(count),
        };
        self.usage = Usage {
            prompt_tokens: seen.prompt_tokens.or(self.usage.prompt_tokens),
            cached_tokens: seen.cached_tokens.or(self.usage.cached_tokens),
            completion_tokens: seen.completion_tokens.or(self.usage.completion_tokens),
        };
        seen.prompt_tokens.is_some()
    }

    fn read_echo(&mut self, reply: &mut Outline) {
        let object = match self.echo_at.as_deref() {
            Some("") => reply.at("temperature").map(|_| reply.json),
            Some(path) => reply.json.at(path),
            None => None,
        };
        if let Some(object) = object {
            let numbers = object
                .members()
                .filter(|member| member.value.kind() == Kind::Number && Param::spelt(&member.name).is_some());
            let numbers: Vec<_> = numbers
                .take(Param::ALL.len())
                .map(|member| format!("{}:{}", member.key.raw(), member.value.raw()))
                .collect();
            self.echo = Some(format!("{{{}}}", numbers.join(",")));
        }
    }

    /// A hash of the first choice's text.
    pub fn answer_hash(&self) -> Option<u64> {
        self.answer.as_ref().filter(|_| !self.unread).map(|hasher| hasher.digest())
    }

    /// `record.outcome` says how the transfer ended. `single` is false for a batch of prompts, whose usage is a sum.
    /// Returns where the engine's echo differs from what we had worked out.
    pub fn complete(
        &self,
        record: &mut RequestRecord,
        route: Option<&Route>,
        settings: &EngineSettings,
        single: bool,
    ) -> Vec<Mismatch> {
        record.usage = self.usage;
        record.finish_reason.clone_from(&self.finish_reason);
        if self.error.is_some() || self.gave_up() {
            record.outcome = Outcome::EngineError;
        }
        let mut mismatches = Vec::new();
        if record.outcome == Outcome::EngineError && self.outputs == 0 {
            record.params.nothing_ran();
        } else if let Some(route) = route {
            let prompt_tokens = self.usage.prompt_tokens.filter(|_| single);
            if let Some(prompt_tokens) = prompt_tokens {
                record.params.fit_beside(prompt_tokens, route, settings);
            }
            if let Some(echo) = self.echo.as_ref().and_then(|echo| Json::parse(echo.as_bytes()).ok()) {
                let room = settings
                    .context
                    .zip(prompt_tokens)
                    .map(|(context, prompt)| context.saturating_sub(prompt));
                let names = route.echoes.iter().map(String::as_str);
                mismatches = record.params.confirm(record.params.reported(echo, names, route, room));
            }
            self.judge_answer(record);
            if self.unread && record.outcome == Outcome::Ok {
                let message = "part of the reply is not valid JSON: it was passed on, but the record lacks what it said";
                record.warnings.push(WarningCode::UnreadReply, "reply", message);
            }
        }
        for mismatch in &mismatches {
            record.warnings.push(WarningCode::Mismatch, mismatch.param, mismatch.to_string());
        }
        record.sampling = record.params.sampling();
        mismatches
    }

    fn judge_answer(&self, record: &mut RequestRecord) {
        let finish = self.finish_reason.as_deref().filter(|_| record.outcome == Outcome::Ok);
        let cut_off = matches!(finish, Some("length" | "max_tokens" | "max_output_tokens" | "limit"));
        if cut_off && self.reasoned && (self.answer.is_none() || self.tags == Tags::Open) {
            record.warnings.push(
                WarningCode::EmptyAnswer,
                Param::MaxTokens,
                "thinking used up max_tokens, and left no answer",
            );
        }
        // A template may open the tag itself, so only a finished answer can show that there was none.
        let plain = finish.is_some()
            && !cut_off
            && !self.reasoned
            && self.tags == Tags::Unseen
            && self.answer.is_some();
        let contradiction = match record.mode {
            Some(Mode::NonThinking) if self.reasoned => {
                "the request ran as non_thinking, but the reply has reasoning"
            }
            Some(Mode::Thinking) if plain && !self.shape.reasoning_signs.is_empty() => {
                "the request ran as thinking, but the reply shows no reasoning"
            }
            _ => return,
        };
        record.warnings.push(WarningCode::ModeContradicted, "mode", contradiction);
    }
}

fn status(error: Json) -> Option<u16> {
    match error.at("type").and_then(Json::str).as_deref() {
        // The Anthropic shape has no code.
        Some("overloaded_error") => Some(503),
        Some("api_error") => Some(500),
        _ => error.at("code")?.u64()?.try_into().ok(),
    }
}

fn is_giving_up(finish_reason: &str) -> bool {
    matches!(finish_reason, "abort" | "error")
}

/// An engine's short label, and nothing that could be prose.
fn word(json: Json) -> Option<String> {
    json.str().filter(|text| text.len() <= MAX_WORD && !text.contains(' ')).map(Into::into)
}

#[cfg(test)]
mod tests;
