//! Finds a request's lines in the audit log, as `audit show` does.

use std::ops::ControlFlow;
use std::time::Duration;

use http::StatusCode;
use serde_json::{Map, Value, json};

use super::AdminError;
use super::blocking::JobBudget;
use crate::proxy::audit::{BackendContext, for_each_line_newest_first, look_up};
use crate::proxy::gateway::Gateway;

/// The time limit of each of up to four passes over the log.
const MAX_SEARCH: Duration = Duration::from_secs(10);

pub fn find(gateway: &Gateway, id: &str, budget: &JobBudget) -> Result<Value, AdminError> {
    gateway.services.audit.flush();
    let dirs = [gateway.config().audit.dir.clone()];
    let mut complete = true;
    let found = look_up(id, None, |visit| {
        let budget = budget.restarted();
        for_each_line_newest_first(&dirs, |location, raw_line| {
            if budget.is_within(MAX_SEARCH) {
                return visit(location, raw_line);
            }
            complete = false;
            ControlFlow::Break(())
        })
    })
    .map_err(AdminError::internal)?;
    if !found.has_request() {
        let searched = if complete { "this replica's audit folder" } else { "the newest part of the log" };
        let advice = format!(
            "no request in {searched} has this id; a record is written when its request ends, one without a \
             valid key may only be counted, and \
             `tokenweir audit show ID --dir DIR` searches whole folders, other replicas' too"
        );
        return Err(AdminError::new(StatusCode::NOT_FOUND, advice));
    }
    let complete = complete && !found.more_requests && found.more_lines == 0;
    let of_request = |context: &BackendContext| {
        let lines =
            context.measurements().filter_map(|found| serde_json::from_str::<Value>(&found.text).ok());
        (context.id.clone(), json!({"settings": context.settings, "measurements": Value::from_iter(lines)}))
    };
    let backends = Map::from_iter(found.contexts.iter().map(of_request));
    let more_requests = found.more_requests;
    let (lines, owners): (Vec<_>, Vec<_>) =
        found.lines.into_iter().map(|line| (line.json, line.owner)).unzip();
    Ok(
        json!({"lines": lines, "owners": owners, "backends": backends, "complete": complete, "more_requests": more_requests}),
    )
}
