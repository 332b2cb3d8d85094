//! The ids that a client chooses and an engine goes by: of requests, responses, sessions and media. Each gets a prefix,
//! so that no caller can name what is another's.

use super::{Isolator, RESPONSE_ID_FIELD};
use crate::core::engine::{Cause, Failure, Surface};
use crate::core::planner::response_id::id_prefix;
use crate::core::wire::json::{Json, Kind, quote};

/// What a plan has as a response's id. The id names the backend, so each attempt puts in its own.
const ID_TO_COME: &str = "resp_CHOSEN_WHEN_SENT";
const SESSION_ID_FIELD: &str = "session_id";
/// The most ids at one path of a body.
const MAX_IDS: usize = 4096;
/// A batch is a list of lists, and no engine reads deeper ones.
const MAX_LIST_DEPTH: u8 = 2;

impl Isolator<'_> {
    pub(super) fn isolate_ids(&mut self) -> Result<(), Failure> {
        let (tenant, tenancy) = (self.tenant, self.tenancy);
        let prefix = id_prefix(tenant.caller.name);
        let is_responses = tenant.request.endpoint.surface == Surface::Responses;
        if is_responses && (tenancy.takes_response_id || self.has(RESPONSE_ID_FIELD)) {
            if self.value(RESPONSE_ID_FIELD).is_some() {
                let message = format!("{RESPONSE_ID_FIELD} is replaced: the gateway chooses a response's id");
                self.warn(RESPONSE_ID_FIELD, message);
            }
            self.plan.edit(RESPONSE_ID_FIELD, quote(ID_TO_COME));
            self.isolation.names_response = true;
        } else if tenancy.trusts_request_id {
            self.prefix_fields(&["request_id"], &prefix)?;
            self.prefix_header("x-request-id", &prefix);
        }
        // SGLang refuses a second request with an id, and at a hang-up aborts all whose ids begin with it.
        self.prefix_fields(&["rid"], &prefix)?;
        if self.passes_header("x-override-rid") {
            self.prefix_header("x-override-rid", &prefix);
        }

        self.prefix_fields(&tenancy.session_ids, &prefix)?;
        // An id of the engine's choice would lack the prefix that the session's turns get.
        if tenancy.opens_session.as_deref() == Some(tenant.request.head.uri.path())
            && self.is_json()
            && self.value(SESSION_ID_FIELD).is_none()
        {
            self.plan.edit(SESSION_ID_FIELD, quote(&format!("{prefix}{:016x}", tenant.nonce)));
        }

        if tenant.config.caches.are_several {
            self.prefix_fields(&tenancy.media_ids, &tenant.cache.media_prefix())?;
        }
        Ok(())
    }

    /// An id that has the prefix already is left as it is, because replies show ids with it.
    fn prefix_fields(&mut self, paths: &[impl AsRef<str>], prefix: &str) -> Result<(), Failure> {
        let Some(body) = self.tenant.request.body().filter(|_| self.is_json()) else { return Ok(()) };
        for path in paths.iter().map(AsRef::as_ref) {
            let mut ids = Vec::new();
            if self.has(path.split_once('.').map_or(path, |(field, _)| field)) {
                find(body.json(), Some(path), MAX_LIST_DEPTH, &mut ids);
            }
            if ids.len() > MAX_IDS || ids.iter().any(|id| id.kind() != Kind::String) {
                let message = format!("{path} must be a string, and a request may have {MAX_IDS} of them");
                return Err(Failure::about(Cause::InvalidValue, path, message));
            }
            ids.retain(|id| !id.bytes().is_some_and(|id| id.starts_with(prefix.as_bytes())));
            if !ids.is_empty() {
                self.isolation.prefixes.add(body.bytes, &ids, prefix);
                self.plan.note_edit(path);
            }
        }
        Ok(())
    }

    fn prefix_header(&mut self, name: &str, prefix: &str) {
        if let Some(id) = self.tenant.request.head.headers.get(name) {
            let id = String::from_utf8_lossy(id.as_bytes());
            let sent = format!("{prefix}{}", id.strip_prefix(prefix).unwrap_or(&id));
            self.isolation.headers.push((name.into(), Some(sent)));
        }
    }
}

/// Collects the values at `path`, up to one more than is allowed. It goes into lists, and into every one of duplicate
/// members, since parsers differ in which they take. The step `*` is any member.
fn find<'j>(value: Json<'j>, path: Option<&str>, list_depth: u8, found: &mut Vec<Json<'j>>) {
    match (value.kind(), path) {
        _ if found.len() > MAX_IDS => {}
        (Kind::Null, _) => {}
        (Kind::Array, _) if list_depth > 0 => {
            for item in value.items() {
                find(item, path, list_depth - 1, found);
            }
        }
        (_, None) => found.push(value),
        (Kind::Object, Some(path)) => {
            let (step, rest) = path.split_once('.').map_or((path, None), |(step, rest)| (step, Some(rest)));
            for member in value.members().filter(|member| step == "*" || member.name == step) {
                find(member.value, rest, MAX_LIST_DEPTH, found);
            }
        }
        _ => {}
    }
}
