//! The two roles of disaggregated vLLM. No KV cache moves: the mock only speaks the protocol.

use serde_json::{Value, json};

use super::MockEngine;
use super::MockKind::Vllm;
use super::job::MockJob;
use super::options::MockRole;

/// Returns what a prefill worker adds to its reply, if it was asked to keep the prompt.
pub fn offered(mock: &MockEngine, job: &MockJob, cached: usize) -> Option<Value> {
    asked(mock, job, MockRole::Prefill, "do_remote_decode")?;
    Some(json!({"kv_transfer_params": {
        "do_remote_prefill": true, "do_remote_decode": false, "remote_request_id": job.id,
        "remote_num_tokens": job.prompt.len(), "remote_prefill_cached_tokens": cached,
    }}))
}

/// Returns the prefill worker's cached tokens, if this decode worker takes the prompt from one.
pub fn taken(mock: &MockEngine, job: &MockJob) -> Option<usize> {
    let cached =
        asked(mock, job, MockRole::Decode, "do_remote_prefill")?["remote_prefill_cached_tokens"].as_u64()?;
    Some(job.prompt.len().min(cached as usize))
}

/// Returns the part of `/server_info` that shows the role. vLLM has that route only in its development mode.
pub fn server_info(role: MockRole) -> Value {
    let role = if role == MockRole::Prefill { "kv_producer" } else { "kv_consumer" };
    json!({"vllm_config": {"kv_transfer_config": {"kv_connector": "NixlConnector", "kv_role": role}}})
}

fn asked<'j>(mock: &MockEngine, job: &'j MockJob, role: MockRole, flag: &str) -> Option<&'j Value> {
    let object = &job.body["kv_transfer_params"];
    (job.engine == Vllm && mock.options.role == Some(role) && object[flag] == true).then_some(object)
}
