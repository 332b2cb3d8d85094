//! What happened to a request, as `audit show` finds it.

use std::ops::ControlFlow;
use std::time::Duration;

use http::StatusCode;
use serde_json::{Value, json};

use super::Refusal;
use super::turn::{Patience, failed};
use crate::proxy::audit::{for_each_line_newest_first, look_up};
use crate::proxy::gateway::Gateway;

/// The time limit of each of up to two passes over the log.
const MAX_SEARCH: Duration = Duration::from_secs(10);

pub fn find(gateway: &Gateway, id: &str, patience: &Patience) -> Result<Value, Refusal> {
    gateway.services.audit.flush();
    let dirs = [gateway.config().audit.dir.clone()];
    let mut complete = true;
    let found = look_up(id, None, |visit| {
        let patience = patience.renewed();
        for_each_line_newest_first(&dirs, |location, raw_line| {
            if patience.lasts(MAX_SEARCH) {
                return visit(location, raw_line);
            }
            complete = false;
            ControlFlow::Break(())
        })
    })
    .map_err(failed)?;
    if !found.has_request() {
        let searched = if complete { "this replica's audit folder" } else { "the newest part of the log" };
        let advice = format!(
            "no request in {searched} has this id; a record is written when its request ends, and \
             `tokenweir audit show ID --dir DIR` searches whole folders, other replicas' too"
        );
        return Err((StatusCode::NOT_FOUND, advice));
    }
    let complete = complete && !found.more_requests && found.more_lines == 0;
    let lines: Vec<_> = found.lines.into_iter().map(|line| line.json).collect();
    Ok(json!({"lines": lines, "complete": complete}))
}
