//! Completes a request's record from what its reply has shown.

use super::{ReplyObserver, ThinkTag};
use crate::core::config::Mode;
use crate::core::engine::{EngineSettings, Outcome, Param, Route, Value};
use crate::core::record::RequestRecord;
use crate::core::sampling::{Mismatch, WarningCode};
use crate::core::wire::json::Json;

impl ReplyObserver {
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
        record.finish_reason.clone_from(&self.finish_reason);
        // Any other reply's `id` names something else, such as a model or a stored response.
        if record.surface.generates() || record.surface.pools() {
            record.reply_id.clone_from(&self.reply_id);
        }
        if self.error.is_some() || self.was_aborted() {
            record.outcome = Outcome::EngineError;
        }
        let samples = self.samples(record);
        record.usage = self.usage.total(samples, record.outcome == Outcome::Ok);
        let has_one_prompt = is_single && self.usage.answers() <= samples;
        let mut mismatches = Vec::new();
        if record.outcome == Outcome::EngineError && self.outputs == 0 {
            record.params.nothing_ran();
        } else if let Some(route) = route {
            let prompt_tokens = if has_one_prompt { record.usage.prompt_tokens } else { None };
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
            self.warn_about_gaps(record);
        }
        for mismatch in &mismatches {
            record.warnings.push(WarningCode::Mismatch, mismatch.param, mismatch.to_string());
        }
        record.sampling = record.params.sampling();
        mismatches
    }

    /// Returns how many answers each prompt has.
    fn samples(&self, record: &RequestRecord) -> usize {
        match record.params.effective(Param::N) {
            Some(&Value::Integer(n)) => n.try_into().unwrap_or(1),
            _ => self.usage.answers().div_ceil(self.expected.prompts.max(1)),
        }
    }

    /// Warns if the record lacks something that a finished generation's would have, and says why.
    fn warn_about_gaps(&self, record: &mut RequestRecord) {
        if self.running_in_background().is_some() {
            let message = "the engine goes on generating in the background, so a later `usage` line has its end and its tokens";
            record.warnings.push(WarningCode::Background, "background", message);
            return;
        }
        if record.outcome != Outcome::Ok {
            return;
        }
        if self.has_unread_parts {
            let message =
                "part of the reply is not valid JSON: it was passed on, but the record lacks what it said";
            record.warnings.push(WarningCode::UnreadReply, "reply", message);
        } else if self.generates
            && (record.usage.prompt_tokens.is_none() || record.usage.completion_tokens.is_none())
        {
            let message = "the tokens of the whole request could not be read from the reply, so its usage is an estimate";
            record.warnings.push(WarningCode::UsageUnknown, "usage", message);
        }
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
