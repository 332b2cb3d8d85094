//! Plans a batch in which each prompt has parameters of its own, as SGLang's `/generate` takes them.
//!
//! Each entry is planned as a request by itself, so every rule holds for every prompt. The batch's plan states a value
//! only where all entries agree.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use super::{RequestBody, RuleContext, SamplingPlan, skeleton};
use crate::core::engine::EngineSettings;
use crate::core::wire::json::{Json, Kind};

/// Planning a longer list would hold up other requests.
pub(super) const MAX_ENTRIES: usize = 2048;
/// The most bytes beside the prompts and their parameters. They are read again for each entry.
pub(super) const MAX_SHARED_BYTES: usize = 32 * 1024;
/// The most of those fields that the engine reads. It has no use for half as many at once.
const MAX_SHARED_FIELDS: usize = 64;

/// Returns `None` unless the parameters are a list of objects within the limits.
pub(super) fn plan(
    request: &RequestBody,
    rules: &RuleContext,
    settings: &EngineSettings,
) -> Option<SamplingPlan> {
    let nest = request.endpoint.nest?;
    let entries = Vec::from_iter(request.body.at(nest)?.items().take(MAX_ENTRIES + 1));
    if entries.is_empty() || entries.len() > MAX_ENTRIES || entries.iter().any(|it| it.kind() != Kind::Object)
    {
        return None;
    }
    let beside = request.body.members().iter().filter(|member| member.name != nest);
    let whole = skeleton::of_members(request.endpoint, beside.clone(), MAX_SHARED_BYTES)?;
    // The first entry's plan judges the whole body. The others need only what can bear on parameters.
    let classes = settings.dialect.classes(request.endpoint);
    let read = beside.filter(|member| member.value.non_null().is_some() && classes.reads(&member.name));
    if read.clone().count() > MAX_SHARED_FIELDS {
        return None;
    }
    let read = skeleton::of_members(request.endpoint, read, MAX_SHARED_BYTES)?;

    let mut batch: Option<SamplingPlan> = None;
    let mut sent_for: HashMap<&str, String> = HashMap::new();
    for (index, entry) in entries.iter().enumerate() {
        let Entry::Vacant(unplanned) = sent_for.entry(entry.raw()) else { continue };
        let shared = if index == 0 { &whole } else { &read }.strip_suffix('}')?;
        let separator = if shared.len() > 1 { "," } else { "" };
        let body = format!(r#"{shared}{separator}"{nest}":{}}}"#, entry.raw());
        let single =
            RequestBody::read(request.endpoint, body.as_bytes()).ok()?.with_signs(rules.signs(request));
        let mut plan = SamplingPlan::new(&single, rules, settings);
        if let Some(refusal) = &mut plan.refusal {
            refusal.message = format!("in {nest}[{index}], {}", refusal.message);
            return Some(plan);
        }
        unplanned.insert(edited_entry(&mut plan, nest, *entry)?);
        match &mut batch {
            Some(batch) => batch.absorb(plan),
            None => batch = Some(plan),
        }
    }

    let mut batch = batch?;
    if sent_for.iter().any(|(given, sent)| given != sent) {
        let sent = Vec::from_iter(entries.iter().map(|entry| sent_for[entry.raw()].as_str()));
        batch.edits.set(nest, format!("[{}]", sent.join(",")));
    }
    Some(batch)
}

/// Takes the edits below `nest` out of the plan, and returns the entry with them.
fn edited_entry(plan: &mut SamplingPlan, nest: &str, entry: Json) -> Option<String> {
    let edits = plan.edits.take_below(nest);
    String::from_utf8(edits.apply(entry.raw().as_bytes(), entry).into_vec()).ok()
}

impl SamplingPlan {
    /// Adds the plan of another entry. Edits outside the parameters are those of the first.
    fn absorb(&mut self, other: Self) {
        self.params.keep_common(&other.params);
        self.draws_seed |= other.draws_seed;
        for warning in other.warnings.iter() {
            self.warnings.push(warning.code, &warning.field, &warning.message);
        }
        for path in other.edited {
            if !self.edited.contains(&path) {
                self.edited.push(path);
            }
        }
    }
}
