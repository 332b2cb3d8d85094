//! How each engine shows that it is paused or asleep. The gateway calls both paused: the server runs, and generates
//! nothing until it is told to go on.

use http::StatusCode;

use crate::core::engine::EngineFamily;
use crate::core::wire::exposition::samples;
use crate::core::wire::json::Json;

/// What one answer of an engine says about a pause.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PauseState {
    Paused,
    Running,
    Unknown,
}

/// Where an engine shows a pause.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PauseSign {
    /// Its health route stays at 200, and this route of its scheduler answers 503 with the reason `sleeping`.
    SchedulerRoute(&'static str),
    /// Its health route answers 503, as it does while the engine starts or stops. Only in a pause does this route
    /// stay at 200.
    LivenessRoute(&'static str),
}

impl PauseSign {
    pub fn of(family: EngineFamily) -> Option<Self> {
        match family {
            EngineFamily::Vllm => Some(Self::SchedulerRoute("/health_generate")),
            // On 1.0.1, `/health` must not be asked in a pause: it waits for 20 s, and then marks the engine unhealthy.
            EngineFamily::Sglang => Some(Self::LivenessRoute("/ping")),
            EngineFamily::LlamaCpp | EngineFamily::Openai => None,
        }
    }
}

impl PauseState {
    /// Reads the answer on a [`PauseSign::SchedulerRoute`].
    pub fn in_scheduler_reply(status: StatusCode, body: &[u8]) -> Self {
        if status.is_success() {
            return Self::Running;
        }
        if status != StatusCode::SERVICE_UNAVAILABLE {
            return Self::Unknown;
        }
        match Json::parse(body).ok().and_then(|json| json.at("reason")?.str()).as_deref() {
            Some("sleeping") => Self::Paused,
            // The engine has run its forward probe, which it does only when awake.
            Some("probe_failed") => Self::Running,
            _ => Self::Unknown,
        }
    }

    /// Reads vLLM's gauge. That follows `/sleep` and not `/pause`, so it serves only where the route is missing.
    pub fn in_scrape(scrape: &str) -> Self {
        let mut states = samples(scrape, "vllm:engine_sleep_state");
        let is_asleep =
            states.any(|sample| sample.label("sleep_state") == Some("awake") && sample.value == 0.0);
        if is_asleep { Self::Paused } else { Self::Running }
    }
}

/// Returns whether `error` is the one with which vLLM 0.35 refuses a request in a pause. Only the error's own message
/// counts, because the rest of a reply can repeat the client's text.
pub fn is_pause_refusal(error: &str) -> bool {
    let Ok(error) = Json::parse(error.as_bytes()) else { return false };
    let message = error.at("error.message").or_else(|| error.at("message")).and_then(Json::str);
    message.is_some_and(|message| message.starts_with("Generation is paused"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_reason_sleeping_is_a_pause() {
        for (status, body, state) in [
            (200, "", PauseState::Running),
            (503, r#"{"status":"not_ready","reason":"sleeping"}"#, PauseState::Paused),
            (503, r#"{"status":"not_ready","reason":"probe_failed"}"#, PauseState::Running),
            (503, r#"{"status":"not_ready","reason":"probe_timeout"}"#, PauseState::Unknown),
            (503, "<html>", PauseState::Unknown),
            (404, r#"{"reason":"sleeping"}"#, PauseState::Unknown),
        ] {
            let status = StatusCode::from_u16(status).unwrap();
            assert_eq!(PauseState::in_scheduler_reply(status, body.as_bytes()), state, "{body}");
        }
    }

    #[test]
    fn one_rank_that_sleeps_is_enough() {
        let line = |rank, state, value| {
            format!("vllm:engine_sleep_state{{engine=\"{rank}\",sleep_state=\"{state}\"}} {value}.0\n")
        };
        let awake = line(0, "awake", 1) + &line(0, "discard_all", 0);
        assert_eq!(PauseState::in_scrape(&awake), PauseState::Running);
        assert_eq!(PauseState::in_scrape(&(awake + &line(1, "awake", 0))), PauseState::Paused);
    }

    #[test]
    fn an_error_that_quotes_the_client_is_no_refusal() {
        assert!(is_pause_refusal(r#"{"error": {"message": "Generation is paused. Please retry."}}"#));
        assert!(!is_pause_refusal(r#"{"error":null,"metadata":{"message":"Generation is paused"}}"#));
        assert!(!is_pause_refusal(r#"{"error":{"message":"cannot fetch x:\"Generation is paused"}}"#));
    }
}
