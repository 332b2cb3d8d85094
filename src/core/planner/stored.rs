//! Whether a request may use the stored response that it names, and which backend has that.

use super::ResponseId;
use crate::core::engine::{Cause, Failure, Surface};
use crate::core::fleet::FleetView;
use crate::core::request::{Caller, ParsedRequest};
use crate::core::routing::BackendId;

const PREVIOUS: &str = "previous_response_id";

/// Refuses a request that names a response which is not its caller's. The engine is not asked, so the answer is the
/// same whether or not the response exists.
///
/// `seen_on` is the backend from which this replica saw the caller get that id.
pub(super) fn check_owner(
    fleet: &FleetView,
    request: &ParsedRequest,
    caller: Caller,
    seen_on: Option<BackendId>,
) -> Result<(), Failure> {
    if fleet.config().keys.is_empty() {
        return Ok(());
    }
    if matches!(request.endpoint.surface, Surface::Responses | Surface::Other)
        && let Some(body) = request.body()
    {
        // An engine must not find another id there than we do.
        let given = body.body.members().iter().filter(|member| member.name == PREVIOUS);
        if given.count() > 1 || body.body.at(PREVIOUS).is_some_and(|id| id.str().is_none()) {
            return Err(Failure::about(
                Cause::InvalidValue,
                PREVIOUS,
                format!("{PREVIOUS} must be one string"),
            ));
        }
    }
    let Some(id) = request.stored_response_id().filter(|id| !id.is_empty()) else { return Ok(()) };
    if seen_on.is_some() || ResponseId::parse(&id).is_some_and(|id| id.belongs_to(caller.name)) {
        return Ok(());
    }
    Err(not_found(&id))
}

/// Returns the backend that has the response, if that is in one of `groups`.
pub(super) fn find_backend(
    fleet: &FleetView,
    request: &ParsedRequest,
    groups: &[usize],
    seen_on: Option<BackendId>,
) -> Result<Option<BackendId>, Failure> {
    let Some(text) = request.stored_response_id() else { return Ok(None) };
    let config = fleet.config();
    let id = ResponseId::parse(&text);
    let has_it = |backend: &BackendId| {
        Some(*backend) == seen_on || id.as_ref().is_some_and(|id| id.is_on(config, *backend))
    };
    let backends = groups.iter().flat_map(|&group| &fleet.groups[group].members).map(|backend| backend.id);
    let found = backends.clone().find(has_it);
    if found.is_some() || request.endpoint.surface != Surface::StoredResponse || backends.count() <= 1 {
        return Ok(found);
    }
    if !config.keys.is_empty() {
        return Err(not_found(&text));
    }
    let message =
        "this gateway does not know which backend stored that response; it forgets when it restarts";
    Err(Failure::new(Cause::UnknownResponse, message).got(&text))
}

fn not_found(id: &str) -> Failure {
    Failure::new(Cause::UnknownResponse, "this key has no stored response with that id").got(id)
}
