//! One answer that two engines sample: SGLang's prefill worker draws its first token, and the decode worker the rest.

use super::{Action, RequestBody, SamplingPlan};
use crate::core::engine::{EngineSettings, Evidence, KnownValue, Param, Support, Value};

/// The decode worker alone applies these.
const DECODE_ONLY: [Param; 2] = [Param::MaxTokens, Param::N];

impl SamplingPlan {
    /// Makes the plans of both legs sample alike. The decode worker's known defaults are sent to both, and a value on
    /// which the two may still differ is not stated. `settings` are the decode worker's, and then the prefill worker's.
    pub fn agree_with(&mut self, prefill: &mut Self, request: &RequestBody, settings: [&EngineSettings; 2]) {
        let [Some(own), Some(other)] = settings.map(|it| it.dialect.route(request.endpoint)) else { return };
        let (decided, theirs) = (self.params.clone(), prefill.params.clone());
        for (param, decision) in decided.iter().filter(|(param, _)| !DECODE_ONLY.contains(param)) {
            let Some(value) = &decision.effective else { continue };
            let fields = [&own.fields[param], &other.fields[param]];
            let their = theirs.get(param).filter(|their| !their.is_overridden);
            let is_unread = decision.sent.is_none() || decision.action == Some(Action::Ignored);
            let is_default = is_unread && decision.rewrite.is_none();
            let to_send = if *value == param.off() { fields[0].written_off() } else { Some(value.clone()) };
            let is_taken = |sent: &Value| {
                fields.iter().all(|field| field.support == Support::Honoured && field.range.contains(sent))
            };
            match (their, to_send.filter(is_taken)) {
                // A list of parameters for each prompt has no one place to write to.
                (Some(_), Some(sent))
                    if is_default && decision.from_engine_defaults && request.unreadable_nest().is_none() =>
                {
                    for (plan, field) in [&mut *self, &mut *prefill].into_iter().zip(fields) {
                        plan.edits.set(request.endpoint.place(field.written_as()), sent.json());
                    }
                    let decision = self.params.entry(param);
                    decision
                        .set_effective(Some(KnownValue { value: value.clone(), evidence: Evidence::Sent }));
                    decision.sent = Some(sent);
                    decision.from_engine_defaults = false;
                }
                (Some(their), _) if is_default && their.effective.as_ref() == Some(value) => {}
                (Some(their), _)
                    if !is_default && their.sent == decision.sent && their.action == decision.action => {}
                _ => self.params.entry(param).forget(),
            }
        }
        // The filters' values rest on the temperature.
        if self.params.effective(Param::Temperature).is_none()
            && decided.effective(Param::Temperature).is_some()
        {
            self.params.forget_engine_defaults();
        }
    }
}
