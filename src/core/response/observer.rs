//! Reads a reply as it passes, whole or event by event, and completes the record from it.

mod answer;
mod completion;
mod path_cache;
mod template;
mod usage;

use memchr::memmem;

use self::answer::AnswerHash;
use self::path_cache::PathCache;
use self::template::{EventTemplate, OutputKind};
use self::usage::UsageTally;
use crate::core::engine::{Endpoint, Param, ReplyShape, Route};
use crate::core::record::{Usage, clip};
use crate::core::wire::json::{Document, Json, Kind};

/// How much output a reply has had. A piece is mostly one token, but an engine joins tokens when it or its reader lags.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct OutputSize {
    pub short_pieces: u64,
    /// The length of the pieces that are too long for one token.
    pub long_bytes: u64,
}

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
    expected: ExpectedAnswers,
    generates: bool,
    /// Whether the engine reports the usage of each choice, where the API has their sum.
    usage_per_choice: bool,
    usage: UsageTally,
    /// The answer that the latest event with an index was about.
    index: usize,
    finish_reason: Option<String>,
    /// Whether a part has come that has a finish reason, unless the generation was aborted.
    is_finish_due: bool,
    /// The id of a response that the engine generates in the background. It is empty if the reply has none.
    background_id: Option<Box<str>>,
    /// The running hash of the answer. It is `None` until there is any.
    answer: Option<Box<AnswerHash>>,
    /// Whether each event repeats the answer so far. It is `None` while that is open.
    is_cumulative: Option<bool>,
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
    /// The id in the reply's body.
    reply_id: Option<String>,
    /// The number of pieces of answer or reasoning so far.
    pub outputs: u64,
    pub output_size: OutputSize,
    /// Whether the stream's closing event has come.
    pub closed: bool,
}

/// What the request says of the number of answers.
#[derive(Clone, Copy)]
pub struct ExpectedAnswers {
    pub prompts: usize,
    /// The request has one prompt and `n` is 1, so a finish reason is as good as the event that closes a stream.
    pub is_one: bool,
}

/// What an event is to a stream whose usage is hidden.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum EventKind {
    Other,
    /// It has an answer's finish reason.
    Finish {
        has_usage: bool,
    },
    /// It holds the usage, and no output or error.
    Usage,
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
/// Few tokens are longer than this as a JSON string.
const LONGEST_TOKEN: usize = 24;

impl ReplyObserver {
    pub fn new(endpoint: &Endpoint, route: Option<&Route>, expected: ExpectedAnswers) -> Self {
        Self {
            shape: endpoint.reply,
            echo_at: route.and_then(|route| route.echo_at.clone()),
            echo: None,
            expected,
            generates: endpoint.generates(),
            usage_per_choice: route.is_some_and(|route| route.usage_per_choice),
            usage: UsageTally::default(),
            index: 0,
            finish_reason: None,
            is_finish_due: false,
            background_id: None,
            answer: None,
            is_cumulative: if endpoint.reply.cumulative_ids.is_some() { None } else { Some(false) },
            has_reasoning: false,
            template: EventTemplate::default(),
            think_tag: ThinkTag::Unseen,
            error: None,
            error_status: None,
            has_unread_parts: false,
            response_id: None,
            reply_id: None,
            outputs: 0,
            output_size: OutputSize::default(),
            closed: false,
        }
    }

    /// Reads a whole reply or one event's data.
    pub fn read(&mut self, data: &[u8]) -> EventKind {
        if let Some((output, text)) = self.template.text(data) {
            self.add_output(output, text);
            return EventKind::Other;
        }
        self.template.forget();
        if data == b"[DONE]" {
            self.closed = true;
        }
        let Ok(document) = Document::parse(data) else {
            if !self.closed && !data.is_empty() {
                self.has_unread_parts = true;
            }
            return EventKind::Other;
        };
        let json = document.json();
        if json.kind() == Kind::Array && self.generates {
            self.read_batch(json);
            return EventKind::Other;
        }
        let Some(mut outer) = PathCache::of(json) else { return EventKind::Other };
        self.read_object(&mut outer, Some(data))
    }

    /// Reads a list of whole replies, one for each answer. Like a reply with choices, it has the first's finish reason.
    fn read_batch(&mut self, list: Json) {
        let mut first_reason = None;
        for (index, reply) in list.items().enumerate() {
            self.index = index;
            match PathCache::of(reply) {
                Some(mut reply) => _ = self.read_object(&mut reply, None),
                None => self.usage.note(index, Usage::default(), false),
            }
            first_reason = first_reason.or_else(|| self.finish_reason.clone());
        }
        if !self.has_abort_reason() {
            self.finish_reason = first_reason;
        }
    }

    /// `data` is the text that `outer` was parsed from, unless that is an item of a list.
    fn read_object(&mut self, outer: &mut PathCache, data: Option<&[u8]>) -> EventKind {
        let is_last = outer.find(self.shape.end_signs).is_some();
        let mut wrapped = self.shape.wrapper.and_then(|name| PathCache::of(outer.at(name)?));
        let mut output = None;
        if wrapped.is_none() {
            output = self.read_output(outer);
            self.is_finish_due |= outer.find(self.shape.finish_signs).is_some();
        }
        let reply = wrapped.as_mut().unwrap_or(outer);
        let error = reply.find(&["error", "object=error", "type=error", "status=failed"]);
        if let Some(error) = error
            && self.error.is_none()
        {
            let error = if error.kind() == Kind::Object { error } else { reply.json };
            self.error_status = status_of(error);
            self.fail(error.raw().as_bytes());
        }
        let is_finish = self.read_finish_reason(reply);
        if self.shape.wrapper.is_some() && reply.at("object").is_some() {
            if self.background_id.is_none() && reply.find(self.shape.background_signs).is_some() {
                self.background_id = Some(reply.at("id").and_then(label).unwrap_or_default().into());
            }
            if let Some(id) = reply.at("id").and_then(label) {
                self.response_id = Some(id);
            }
        }
        if self.reply_id.is_none() {
            self.reply_id = reply.find(self.shape.id).and_then(Json::str).map(|id| clip(&id));
        }
        self.read_echo(reply);
        let usage = self.usage_in(reply);
        if is_finish || is_last || usage != Usage::default() || data.is_none() {
            if data.is_some() {
                self.read_index(reply);
            }
            self.usage.note(self.index, usage, is_finish || is_last);
        }
        if is_last && (self.shape.index.is_none() || self.expected.is_one && self.usage.answers() == 1) {
            self.closed = true;
        }
        let has_usage = usage.prompt_tokens.is_some();
        if let (Some(data), Some((output, text))) = (data, output)
            && !has_usage
            && !is_finish
        {
            self.template.learn(data, output, text);
        }
        if error.is_some() {
            EventKind::Other
        } else if is_finish {
            EventKind::Finish { has_usage }
        } else if has_usage && reply.at("choices.0").is_none() {
            EventKind::Usage
        } else {
            EventKind::Other
        }
    }

    /// Keeps `text` as the reply's error, unless there is one already.
    pub fn fail(&mut self, text: &[u8]) {
        self.error
            .get_or_insert_with(|| String::from_utf8_lossy(&text[..text.len().min(MAX_ERROR)]).into_owned());
    }

    /// Returns whether a stream that has lost its closing event, or never has one, has all its answers.
    pub fn has_every_answer(&self) -> bool {
        let ends_each_answer = self.shape.index.is_some() && !self.shape.end_signs.is_empty();
        let is_one = self.expected.is_one && self.usage.answers() == 1;
        (is_one || ends_each_answer) && self.usage.is_finished()
    }

    /// Returns whether some of the reply was not JSON.
    pub fn has_unread_parts(&self) -> bool {
        self.has_unread_parts
    }

    /// Returns whether the engine has said that the prompt has any tokens.
    pub fn has_counted_prompt(&self) -> bool {
        self.usage.first().prompt_tokens.is_some_and(|tokens| tokens > 0)
    }

    /// Returns whether the engine gave the generation up. It holds only once the reply has ended.
    pub fn was_aborted(&self) -> bool {
        self.has_abort_reason() || self.is_finish_due && self.finish_reason.is_none()
    }

    /// Returns whether the reply has shown any part of a generation.
    pub fn has_seen_generation(&self) -> bool {
        self.outputs > 0
            || self.finish_reason.is_some()
            || self.background_id.is_some()
            || self.usage.first() != Usage::default()
    }

    /// Returns whether every answer that the reply has shown has ended.
    pub fn has_finished_answers(&self) -> bool {
        self.usage.is_finished()
    }

    /// Returns the id of a response that the engine goes on generating, whatever becomes of this reply.
    pub fn running_in_background(&self) -> Option<&str> {
        if self.finish_reason.is_some() || self.error.is_some() {
            None
        } else {
            self.background_id.as_deref()
        }
    }

    fn has_abort_reason(&self) -> bool {
        self.finish_reason.as_deref().is_some_and(|reason| self.shape.abort_reasons.contains(&reason))
    }

    /// Notes the finish reason, and returns whether there is one. An abort of any choice stands, however the others end.
    fn read_finish_reason(&mut self, reply: &mut PathCache) -> bool {
        let mut abort = None;
        if reply.at("choices.1").is_some()
            && let Some(choices) = reply.at("choices")
        {
            let mut reasons = choices.items().filter_map(|choice| label(choice.at("finish_reason")?));
            abort = reasons.find(|reason| self.shape.abort_reasons.contains(&reason.as_str()));
        }
        let reason = abort.or_else(|| reply.find(self.shape.finish_reason).and_then(label));
        let is_finish = reason.is_some();
        if is_finish && !self.has_abort_reason() {
            self.finish_reason = reason;
        }
        is_finish
    }

    /// Notes which answer `reply` is about. An event with only the usage is about the answer that has just finished.
    fn read_index(&mut self, reply: &mut PathCache) {
        let path = self.shape.index.or(self.usage_per_choice.then_some("choices.0.index"));
        if let Some(index) = path.and_then(|path| reply.at(path)?.u64()) {
            self.index = index.try_into().unwrap_or(usize::MAX);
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
            if self.is_cumulative.is_none() {
                self.is_cumulative = self.repeats_answer(reply, text);
            }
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

    /// Returns whether an event repeats the answer so far, if it shows that. SGLang's do, except with
    /// `--incremental-streaming-output`.
    fn repeats_answer(&self, reply: &mut PathCache, text: Json) -> Option<bool> {
        let earlier = self.answer.as_ref()?;
        let Some(ids) = reply.at(self.shape.cumulative_ids?) else {
            return Some(earlier.is_start_of(&text.bytes()?));
        };
        let before = self.usage.first().completion_tokens?;
        let added = self.usage_in(reply).completion_tokens?.checked_sub(before)?;
        (before > 0).then(|| ids.items().count() as u64 > added)
    }

    fn add_output(&mut self, output: OutputKind, answer: Json) {
        self.outputs += 1;
        let length = answer.raw().len();
        if length > LONGEST_TOKEN && answer.kind() == Kind::String {
            self.output_size.long_bytes += length as u64;
        } else {
            self.output_size.short_pieces += 1;
        }
        if output == OutputKind::Reasoning {
            self.has_reasoning = true;
            return;
        }
        let is_first = self.answer.is_none();
        let hash = self.answer.get_or_insert_default();
        if self.is_cumulative != Some(false) {
            hash.clear();
        }
        let raw = answer.raw().as_bytes();
        if let [b'[', ids @ .., b']'] = raw
            && ids.first().is_some_and(u8::is_ascii_digit)
        {
            hash.add_token_ids(ids);
            return;
        }
        let text = answer.bytes().unwrap_or(raw.into());
        hash.add_text(&text);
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

    /// Returns the token counts in `reply`, without any that cover only a part of it.
    fn usage_in(&self, reply: &mut PathCache) -> Usage {
        let mut count = |path: &&'static str| reply.at(path)?.u64();
        let (first, others) = (&self.shape.prompt_tokens[0], &self.shape.prompt_tokens[1..]);
        let mut usage = Usage {
            prompt_tokens: count(first)
                .map(|tokens| others.iter().filter_map(&mut count).fold(tokens, u64::saturating_add)),
            cached_tokens: self.shape.cached_tokens.iter().find_map(&mut count),
            completion_tokens: self.shape.completion_tokens.iter().find_map(count),
            ..Usage::default()
        };
        // llama.cpp puts several choices into the first one's reply. Build 9222 leaves its usage as it was, and later
        // ones add up the output alone. The timings stay the first choice's, which tells the two apart.
        if self.usage_per_choice && usage.prompt_tokens.is_some() && reply.at("choices.1").is_some() {
            let first_output = reply.at("timings.predicted_n").and_then(Json::u64);
            if first_output.is_none() || usage.completion_tokens <= first_output {
                usage.completion_tokens = None;
            }
            if self.expected.prompts > 1 {
                usage = Usage { completion_tokens: usage.completion_tokens, ..Usage::default() };
            }
        }
        usage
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

    /// Returns a hash of the answer, unless some of the reply could not be read or it has several answers.
    pub fn answer_hash(&self) -> Option<u64> {
        if self.has_unread_parts || self.usage.answers() > 1 {
            return None;
        }
        self.answer.as_ref().map(|hash| hash.digest())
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

/// Returns a short string without spaces. Anything else could be prose, which must stay out of the record.
fn label(json: Json) -> Option<String> {
    json.str().filter(|text| text.len() <= MAX_LABEL && !text.contains(' ')).map(Into::into)
}

#[cfg(test)]
mod tests;
