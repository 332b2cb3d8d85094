//! Refuses the engine controls that are the operator's to use: those that name a host for the engine to dial, pick a
//! rank, or make it load something.

use crate::core::config::Config;
use crate::core::engine::{Cause, ClosedField, Failure};
use crate::core::sampling::RequestBody;
use crate::core::wire::json::{Json, Kind};

pub const RANK_HEADER: &str = "x-data-parallel-rank";
/// The fields that do what [`RANK_HEADER`] does, and that are open wherever it is.
const RANK_FIELDS: [&str; 3] = ["routed_dp_rank", "disagg_prefill_dp_rank", "data_parallel_rank"];

pub(super) fn refuse_closed_fields(config: &Config, request: &RequestBody) -> Result<(), Failure> {
    for field in ClosedField::all() {
        if is_given(request, field.path) && !is_allowed(config, field.name()) {
            let message = format!(
                "{} {}, which clients may not; leave it out, or have the operator add {} to pass_fields",
                field.path,
                field.does,
                field.name()
            );
            return Err(Failure::about(Cause::AgainstRule, field.path, message));
        }
    }
    Ok(())
}

fn is_given(request: &RequestBody, path: &str) -> bool {
    let has_effect = |value: Json| value.kind() != Kind::Object || value.members().next().is_some();
    // In a batch, the object that holds the field can be a list of such objects.
    let in_batch = |(outer, inner): (&str, &str)| {
        request
            .body
            .at(outer)
            .is_some_and(|list| list.items().any(|entry| entry.at(inner).is_some_and(has_effect)))
    };
    request.body.at(path).is_some_and(has_effect) || path.split_once('.').is_some_and(in_batch)
}

fn is_allowed(config: &Config, name: &str) -> bool {
    config.pass_fields.iter().any(|passed| passed == name)
        || RANK_FIELDS.contains(&name) && config.pass_headers.iter().any(|passed| passed == RANK_HEADER)
}
