//! Applies what the engine does to the parameters together: its silent rewrites, and its checks between fields.

use super::decision::FILTERS;
use super::overrides::Override;
use super::{Action, EarlyExit, PlanBuilder, Rewrite, WarningCode};
use crate::core::config::Source;
use crate::core::engine::{Cap, Cause, Evidence, Failure, Param, Value};
use crate::core::wire::json::Json;

/// The only parameters that vLLM's beam search reads.
const BEAM_SEARCH_PARAMS: [Param; 8] = [
    Param::Temperature,
    Param::N,
    Param::MaxTokens,
    Param::IgnoreEos,
    Param::AllowedTokenIds,
    Param::UseBeamSearch,
    Param::LengthPenalty,
    Param::ReasoningEffort,
];

impl PlanBuilder<'_> {
    pub(super) fn apply_rewrites(&mut self) -> Result<(), EarlyExit> {
        let beam = self.apply_beam_search()?;
        self.rewrite_temperature()?;
        self.rewrite_limit();
        self.rewrite_bias();
        self.check_logprobs()?;
        self.check_pairs(beam)
    }

    /// Resets the parameters that beam search ignores. Returns whether beam search is on, or may be.
    fn apply_beam_search(&mut self) -> Result<bool, Failure> {
        let switch = self
            .plan
            .params
            .get(Param::UseBeamSearch)
            .filter(|switch| switch.action != Some(Action::Ignored));
        let is_certain = switch.is_none_or(|switch| switch.effective.is_some());
        let may_be_on = switch.is_some_and(|switch| match &switch.effective {
            Some(effective) => *effective == Value::Flag(true),
            None => switch.requested != Some(Value::Flag(false)),
        });
        if !may_be_on {
            if self.plan.params.number(Param::LengthPenalty).is_some_and(|penalty| penalty != 1.0) {
                let decision = self.plan.params.entry(Param::LengthPenalty);
                decision.forget();
                decision.action = Some(Action::Ignored);
                self.plan.warnings.push(
                    WarningCode::Ignored,
                    Param::LengthPenalty,
                    "length_penalty does nothing without use_beam_search",
                );
            }
            return Ok(false);
        }
        let discarded: Vec<_> = self
            .plan
            .params
            .iter()
            .filter(|(param, _)| !BEAM_SEARCH_PARAMS.contains(param))
            .map(|(param, decision)| (param, decision.clone()))
            .collect();
        for (param, before) in discarded {
            self.mark_overridden(param, Override::Field("use_beam_search"))?;
            if is_certain {
                let decision = self.plan.params.entry(param);
                decision.effective = before.effective;
                decision.evidence = Evidence::Sent;
                decision.from_engine_defaults = false;
                decision.rewrite_to(param.neutral(), Rewrite::BeamSearch);
                if before.source == Source::Client && decision.rewrite.is_some() {
                    self.plan.warnings.push(
                        WarningCode::Ignored,
                        param,
                        format!("beam search ignores {param}"),
                    );
                }
            }
        }
        Ok(true)
    }

    fn rewrite_temperature(&mut self) -> Result<(), Failure> {
        let route = self.route;
        let Some(temperature) = self.plan.params.number(Param::Temperature) else {
            // The unknown temperature may be 0, and then the filters do nothing.
            let acts = |&param: &Param| self.plan.params.effective(param) != Some(&param.neutral());
            let acting: Vec<_> = FILTERS.into_iter().filter(acts).collect();
            for param in acting {
                self.plan.params.entry(param).forget();
            }
            return Ok(());
        };
        let greedy = temperature <= 0.0 || temperature < route.greedy_below;
        let top_k_given =
            self.plan.params.entry(Param::TopK).sent.as_ref().is_some_and(|k| *k != Value::Integer(1));
        if greedy && top_k_given && route.top_k_defeats_greedy {
            if self.scopes.enforce(Param::Temperature) {
                return self.mark_overridden(Param::Temperature, Override::Field("top_k"));
            }
            self.rewrite(
                Param::Temperature,
                Value::Number(1.0),
                Rewrite::NotGreedy,
                "here a top_k switches greedy sampling off",
            );
        } else if greedy {
            self.rewrite(
                Param::Temperature,
                Value::Number(0.0),
                Rewrite::Greedy,
                "the engine takes that as greedy",
            );
            let evidence = self.plan.params.entry(Param::Temperature).evidence;
            for param in FILTERS {
                let decision = self.plan.params.entry(param);
                decision.rewrite_to(param.neutral(), Rewrite::Greedy);
                if decision.rewrite.is_some() {
                    decision.evidence = evidence;
                }
            }
        } else if temperature < route.min_temperature {
            self.rewrite(
                Param::Temperature,
                Value::Number(route.min_temperature),
                Rewrite::MinTemperature,
                "that is the engine's lowest temperature above 0",
            );
        }
        let temperature_source = self.plan.params.entry(Param::Temperature).source;
        let top_k_source = self.plan.params.entry(Param::TopK).source;
        if self.plan.params.number(Param::TopK) == Some(1.0)
            && temperature_source != Source::Engine
            && temperature_source != top_k_source
        {
            let message = format!(
                "top_k is 1, from the {top_k_source}, so sampling is greedy and the temperature does nothing"
            );
            self.plan.warnings.push(WarningCode::GreedyInEffect, Param::TopK, message);
        }
        Ok(())
    }

    fn rewrite_limit(&mut self) {
        let param = Param::MaxTokens;
        let route = self.route;
        let Some(limit) = self.plan.params.effective(param).cloned() else { return };
        let above = |cap: u64| param.magnitude(&limit).is_some_and(|limit| limit > cap as f64);
        match (self.settings.cap, &limit) {
            (Cap::At(cap), _) if route.capped && above(cap) => {
                self.rewrite(param, Value::Integer(cap.into()), Rewrite::Cap, "that is the server's cap");
            }
            (Cap::At(cap) | Cap::Perhaps(cap), _) if (route.capped || route.perhaps_capped) && above(cap) => {
                self.plan.params.entry(param).forget()
            }
            (_, Value::Integer(limit)) => {
                let runs = (limit + i128::from(route.limit_offset)).max(route.always_one_token.into());
                self.rewrite(
                    param,
                    Value::Integer(runs),
                    Rewrite::LimitOffset,
                    "that is how the engine counts here",
                );
            }
            _ => {}
        }
    }

    fn rewrite_bias(&mut self) {
        let Some(limit) = self.route.bias_limit else { return };
        let Some(bias) = self.plan.params.effective(Param::LogitBias) else { return };
        let Some(text) = bias.compound_text() else { return };
        let Ok(bias) = Json::parse(text.as_bytes()) else { return };
        let beyond = |value: Json| value.f64().filter(|value| value.abs() > limit);
        if bias.members().any(|member| beyond(member.value).is_some()) {
            let mut clamped = String::with_capacity(text.len());
            for member in bias.members() {
                clamped.extend([if clamped.is_empty() { "{" } else { "," }, member.key.raw(), ":"]);
                match beyond(member.value) {
                    Some(value) => clamped += &limit.copysign(value).to_string(),
                    None => clamped += member.value.raw(),
                }
            }
            clamped.push('}');
            let private = bias.members().any(|member| member.name.parse::<i64>().is_err());
            let clamped = Value::compound(clamped, private);
            self.rewrite(Param::LogitBias, clamped, Rewrite::BiasLimit, "the engine allows no larger bias");
        }
    }

    /// Sets a parameter's effective value, and warns if the client or a rule sent another.
    fn rewrite(&mut self, param: Param, runs: Value, rewrite: Rewrite, why: &str) {
        let decision = self.plan.params.entry(param);
        if let Some(sent) = &decision.sent
            && decision.source != Source::Engine
            && decision.effective.as_ref() != Some(&runs)
        {
            self.plan.warnings.push(
                WarningCode::Rewritten,
                param,
                format!("{param} {sent} runs as {runs}: {why}"),
            );
        }
        decision.rewrite_to(runs, rewrite);
    }

    fn check_logprobs(&mut self) -> Result<(), EarlyExit> {
        let params = &self.plan.params;
        if !self.route.ties_logprobs {
            return Ok(());
        }
        if self.request.streams() && params.number(Param::PromptLogprobs).is_some_and(|count| count != 0.0) {
            return Err(self.clash([Param::PromptLogprobs; 2], "a stream cannot have prompt_logprobs".into()));
        }
        match (params.effective(Param::LogprobTokenIds).and_then(Value::count), params.get(Param::Logprobs)) {
            (Some(1..), None) => {
                Err(self.clash([Param::LogprobTokenIds; 2], "logprob_token_ids needs logprobs".into()))
            }
            (Some(ids @ 1..), Some(_)) => {
                self.rewrite(
                    Param::Logprobs,
                    Value::Integer(ids as i128),
                    Rewrite::TokenIds,
                    "that is the number of ids in logprob_token_ids",
                );
                Ok(())
            }
            _ => Ok(()),
        }
    }

    fn check_pairs(&self, beam: bool) -> Result<(), EarlyExit> {
        let number = |param| self.plan.params.number(param);
        if let Some(min) = number(Param::MinTokens)
            && let Some(max) = number(Param::MaxTokens)
            && min > max
        {
            return Err(self.clash(
                [Param::MinTokens, Param::MaxTokens],
                format!("min_tokens {min} is above max_tokens {max}"),
            ));
        }
        let greedy = self.route.greedy_needs_single && !beam && number(Param::Temperature) == Some(0.0);
        if greedy
            && let Some(n) = number(Param::N)
            && n > 1.0
        {
            return Err(self
                .clash([Param::N, Param::Temperature], format!("n is {n}, and must be 1 at temperature 0")));
        }
        Ok(())
    }

    /// Resolves a clash between two parameters. A `default` rule gives way, and anything else is refused.
    fn clash(&self, pair: [Param; 2], why: String) -> EarlyExit {
        let decisions = pair.map(|param| (param, self.plan.params.get(param).cloned().unwrap_or_default()));
        if let Some((param, _)) =
            decisions.iter().find(|(_, decision)| decision.action == Some(Action::Defaulted))
        {
            return EarlyExit::LeaveOut(*param, why);
        }
        let [(first, a), (second, b)] = decisions;
        let culprit = if a.source != Source::Client && b.source == Source::Client { second } else { first };
        let other = if first == second { String::new() } else { format!(", {second} from the {}", b.source) };
        let message = format!("{why} ({first} is from the {}{other}); change {culprit}", a.source);
        EarlyExit::Refused(Failure::about(Cause::InvalidValue, culprit, message))
    }
}
