//! Reads a reply as it passes, whole or event by event, and completes the record from it.

mod path_cache;
mod template;

use memchr::memmem;
use xxhash_rust::xxh3::Xxh3;

use self::path_cache::PathCache;
use self::template::{EventTemplate, OutputKind};
use crate::core::config::Mode;
use crate::core::engine::{Endpoint, EngineSettings, Outcome, Param, ReplyShape, Route};
use crate::core::record::{RequestRecord, Usage};
use crate::core::sampling::{Mismatch, WarningCode};
use crate::core::wire::json::{Document, Json, Kind};

/// Collects what a reply says about itself: its usage, finish reason, errors and echoed parameters.
///
/// Its owner calls [`Self::read`] with the whole body, or with the data of each event in order, and then
/// [`Self::complete`] once. It never changes or refuses a reply. Of the answer it keeps only a hash, so its size does
/// not grow with a stream's length.
pub struct ReplyObserver {
    shape: &'static ReplyShape,
    /// The path at which the engine echoes its parameters. An empty one means the reply itself.
    echo_at: Option<String>,
    /// The numeric parameters that the engine last echoed, as the text of a JSON object.
    echo: Option<String>,
    usage: Usage,
    finish_reason: Option<String>,
    /// The running hash of the answer's text. It is `None` until there is any.
    answer: Option<Box<Xxh3>>,
    has_reasoning: bool,
    /// The template of the last event that was parsed in full.
    template: EventTemplate,
    think_tag: ThinkTag,
    /// The start of the engine's first error. It may quote the prompt, so it is never recorded.
    pub error: Option<String>,
    /// The status that an error inside a stream stands for.
    pub error_status: Option<u16>,
    /// Whether some of the reply was not JSON.
    has_unread_parts: bool,
    /// The engine's id for a response that it may have stored.
    pub response_id: Option<String>,
    /// The number of pieces of answer or reasoning so far.
    pub outputs: u64,
    /// Whether the stream's closing event has come.
    pub closed: bool,
}

/// The state of a `<think>` tag in the answer's own text, where an engine without a reasoning parser leaves it.
#[derive(Clone, Copy, PartialEq)]
enum ThinkTag {
    Unseen,
    Open,
    Closed,
}

/// The most bytes of an error that are kept.
const MAX_ERROR: usize = 2048;
/// The longest finish reason or response id that is kept.
const MAX_LABEL: usize = 128;

impl ReplyObserver {
    pub fn new(endpoint: &Endpoint, route: Option<&Route>) -> Self {
        Self {
            shape: endpoint.reply,
            echo_at: route.and_then(|route| route.echo_at.clone()),
            echo: None,
            usage: Usage::default(),
            finish_reason: None,
            answer: None,
            has_reasoning: false,
            template: EventTemplate::default(),
            think_tag: ThinkTag::Unseen,
            error: None,
            error_status: None,
            has_unread_parts: false,
            response_id: None,
            outputs: 0,
            closed: false,
        }
    }

    /// Reads a whole reply or one event's data. Returns whether it holds the usage, and no output or error.
    pub fn read(&mut self, data: &[u8]) -> bool {
        if let Some((output, text)) = self.template.text(data) {
            self.add_output(output, text);
            return false;
        }
        self.template.forget();
        if data == b"[DONE]" {
            self.closed = true;
        }
        let Ok(document) = Document::parse(data) else {
            if !self.closed && !data.is_empty() {
                self.has_unread_parts = true;
            }
            return false;
        };
        let Some(mut outer) = PathCache::of(document.json()) else { return false };
        if outer.find(self.shape.end_signs).is_some() {
            self.closed = true;
        }
        let wrapped = self.shape.wrapper.and_then(|name| PathCache::of(outer.at(name)?));
        let output = if wrapped.is_none() { self.read_output(&mut outer) } else { None };
        let reply = &mut wrapped.unwrap_or(outer);
        let error = reply.find(&["error", "object=error", "type=error", "status=failed"]);
        if let Some(error) = error
            && self.error.is_none()
        {
            let error = if error.kind() == Kind::Object { error } else { reply.json };
            self.error_status = status_of(error);
            self.fail(error.raw().as_bytes());
        }
        self.read_finish_reason(reply);
        if self.shape.wrapper.is_some()
            && reply.at("object").is_some()
            && let Some(id) = reply.at("id").and_then(label)
        {
            self.response_id = Some(id);
        }
        self.read_echo(reply);
        let has_usage = self.read_usage(reply);
        if let Some((output, text)) = output
            && !has_usage
        {
            self.template.learn(data, output, text);
        }
        has_usage && error.is_none() && reply.at("choices.0").is_none()
    }

    /// Keeps `text` as the reply's error, unless there is one already.
    pub fn fail(&mut self, text: &[u8]) {
        self.error
            .get_or_insert_with(|| String::from_utf8_lossy(&text[..text.len().min(MAX_ERROR)]).into_owned());
    }

    /// Returns whether the engine has given a reason for the end of some answer.
    pub fn has_finish_reason(&self) -> bool {
        self.finish_reason.is_some()
    }

    /// Returns whether some of the reply was not JSON.
    pub fn has_unread_parts(&self) -> bool {
        self.has_unread_parts
    }

    /// Returns whether the engine has said that the prompt has any tokens.
    pub fn has_counted_prompt(&self) -> bool {
        self.usage.prompt_tokens.is_some_and(|tokens| tokens > 0)
    }

    fn was_aborted(&self) -> bool {
        self.finish_reason.as_deref().is_some_and(is_abort)
    }

    /// Notes the finish reason. An abort of any choice stands, however the others end.
    fn read_finish_reason(&mut self, reply: &mut PathCache) {
        let mut abort = None;
        if reply.at("choices.1").is_some()
            && let Some(choices) = reply.at("choices")
        {
            let mut reasons = choices.items().filter_map(|choice| label(choice.at("finish_reason")?));
            abort = reasons.find(|reason| is_abort(reason));
        }
        let reason = abort.or_else(|| reply.find(self.shape.finish_reason).and_then(label));
        if reason.is_some() && !self.was_aborted() {
            self.finish_reason = reason;
        }
    }

    /// Counts the reasoning and the answer in `reply`. Returns the output that a template can be made around, if
    /// there is just one kind of it.
    fn read_output<'a>(&mut self, reply: &mut PathCache<'a>) -> Option<(OutputKind, Json<'a>)> {
        let reasoning = reply.find(self.shape.reasoning_signs);
        // A streamed piece of reasoning on /v1/responses has a `delta` too.
        let is_reasoning = reply.at("type").is_some_and(|kind| kind.raw().contains("reasoning"));
        let answer = if is_reasoning { None } else { reply.find(self.shape.answer_signs) };
        if let Some(text) = reasoning {
            self.add_output(OutputKind::Reasoning, text);
        }
        if let Some(text) = answer {
            self.add_output(OutputKind::Answer, text);
        }
        match (reasoning, answer) {
            (None, Some(text)) => Some((OutputKind::Answer, text)),
            // A sign such as `type=…` finds a fixed value, and not the text that changes from event to event.
            (Some(text), None) if self.shape.reasoning_signs.iter().all(|sign| !sign.contains('=')) => {
                Some((OutputKind::Reasoning, text))
            }
            _ => None,
        }
    }

    fn add_output(&mut self, output: OutputKind, answer: Json) {
        self.outputs += 1;
        if output == OutputKind::Reasoning {
            self.has_reasoning = true;
            return;
        }
        let text = answer.bytes().unwrap_or(answer.raw().as_bytes().into());
        let is_first = self.answer.is_none();
        let hasher = self.answer.get_or_insert_default();
        if self.shape.cumulative {
            hasher.reset();
        }
        hasher.update(&text);
        self.read_think_tag(&text, is_first);
    }

    /// Follows a `<think>` tag, which counts only at the very start of the answer.
    fn read_think_tag(&mut self, mut text: &[u8], is_first: bool) {
        if is_first
            && self.think_tag == ThinkTag::Unseen
            && let Some(rest) = text.trim_ascii_start().strip_prefix(b"<think>")
        {
            self.think_tag = ThinkTag::Open;
            text = rest;
        }
        let close = if text.contains(&b'<') { memmem::find(text, b"</think>") } else { None };
        let before_close = &text[..close.unwrap_or(text.len())];
        if self.think_tag == ThinkTag::Open && !before_close.trim_ascii().is_empty() {
            self.has_reasoning = true;
        }
        if close.is_some() {
            self.think_tag = ThinkTag::Closed;
        }
    }

    /// Notes the token counts in `reply`, and keeps earlier ones that it lacks. Returns whether it has the prompt's.
    fn read_usage(&mut self, reply: &mut PathCache) -> bool {
        let mut count = |path: &&'static str| reply.at(path)?.u64();
        let has_prompt_tokens = count(&self.shape.prompt_tokens[0]).is_some();
        if has_prompt_tokens {
            let parts = self.shape.prompt_tokens.iter().filter_map(&mut count);
            self.usage.prompt_tokens = Some(parts.fold(0, u64::saturating_add));
        }
        if let Some(tokens) = self.shape.cached_tokens.iter().find_map(&mut count) {
            self.usage.cached_tokens = Some(tokens);
        }
        if let Some(tokens) = self.shape.completion_tokens.iter().find_map(count) {
            self.usage.completion_tokens = Some(tokens);
        }
        has_prompt_tokens
    }

    fn read_echo(&mut self, reply: &mut PathCache) {
        let object = match self.echo_at.as_deref() {
            Some("") if reply.at("temperature").is_some() => Some(reply.json),
            Some("") | None => None,
            Some(path) => reply.json.at(path),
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

    /// Returns a hash of the first choice's text, unless some of the reply could not be read.
    pub fn answer_hash(&self) -> Option<u64> {
        if self.has_unread_parts {
            return None;
        }
        self.answer.as_ref().map(|hasher| hasher.digest())
    }

    /// Writes what the reply showed into `record`, and returns where the engine's echo differs from the plan.
    ///
    /// `record.outcome` must already say how the transfer ended. `is_single` is false for a batch of prompts, whose
    /// usage is a sum.
    pub fn complete(
        &self,
        record: &mut RequestRecord,
        route: Option<&Route>,
        settings: &EngineSettings,
        is_single: bool,
    ) -> Vec<Mismatch> {
        record.usage = self.usage;
        record.finish_reason.clone_from(&self.finish_reason);
        if self.error.is_some() || self.was_aborted() {
            record.outcome = Outcome::EngineError;
        }
        let mut mismatches = Vec::new();
        if record.outcome == Outcome::EngineError && self.outputs == 0 {
            record.params.nothing_ran();
        } else if let Some(route) = route {
            let prompt_tokens = if is_single { self.usage.prompt_tokens } else { None };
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
            self.warn_about_answer(record);
            if self.has_unread_parts && record.outcome == Outcome::Ok {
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

    /// Warns if thinking left no room for an answer, or if the reply contradicts the request's mode.
    fn warn_about_answer(&self, record: &mut RequestRecord) {
        let finish = if record.outcome == Outcome::Ok { self.finish_reason.as_deref() } else { None };
        let cut_off = matches!(finish, Some("length" | "max_tokens" | "max_output_tokens" | "limit"));
        if cut_off && self.has_reasoning && (self.answer.is_none() || self.think_tag == ThinkTag::Open) {
            record.warnings.push(
                WarningCode::EmptyAnswer,
                Param::MaxTokens,
                "thinking used up max_tokens, and left no answer",
            );
        }
        // A chat template may open the tag itself, so only a finished answer can show that there was none.
        let is_plain_answer = finish.is_some()
            && !cut_off
            && !self.has_reasoning
            && self.think_tag == ThinkTag::Unseen
            && self.answer.is_some();
        let contradiction = match record.mode {
            Some(Mode::NonThinking) if self.has_reasoning => {
                "the request ran as non_thinking, but the reply has reasoning"
            }
            Some(Mode::Thinking) if is_plain_answer && !self.shape.reasoning_signs.is_empty() => {
                "the request ran as thinking, but the reply shows no reasoning"
            }
            _ => return,
        };
        record.warnings.push(WarningCode::ModeContradicted, "mode", contradiction);
    }
}

/// Returns the HTTP status that an error object stands for.
fn status_of(error: Json) -> Option<u16> {
    match error.at("type").and_then(Json::str).as_deref() {
        // The Anthropic shape has no code.
        Some("overloaded_error") => Some(503),
        Some("api_error") => Some(500),
        _ => error.at("code")?.u64()?.try_into().ok(),
    }
}

fn is_abort(finish_reason: &str) -> bool {
    matches!(finish_reason, "abort" | "error")
}

/// Returns a short string without spaces. Anything else could be prose, which must stay out of the record.
fn label(json: Json) -> Option<String> {
    json.str().filter(|text| text.len() <= MAX_LABEL && !text.contains(' ')).map(Into::into)
}

#[cfg(test)]
mod tests;
