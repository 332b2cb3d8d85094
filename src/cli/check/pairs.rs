//! The part of `check --live` that sends a request through each worker of a pair. Only that shows whether the two reach
//! each other.

use std::time::Duration;

use serde_json::{Value, json};

use super::report::{CheckCode, CheckReport};
use crate::core::config::BaseUrl;
use crate::core::engine::{Endpoint, Protocol, Role};
use crate::core::fleet::{BackendInfo, FleetView};
use crate::core::legs::{Handover, Room};
use crate::core::record::FindingCode;
use crate::core::routing::BackendId;
use crate::proxy::backends::EngineClient;
use crate::proxy::net::{RestartSigns, Transport};

/// It fills several blocks, since vLLM moves no shorter prompt. It ends between two tokens of the mock engine's too.
const PROMPT: &str = "A weir is a low dam that is built across a river to raise the level of the water behind it. The water \
    flows over its top, so its height shows how much of it passes. Mills once depended on them. Today most are";
const DEADLINE: Duration = Duration::from_secs(30);
/// Equal weights give a token's logprob within this, though one engine decodes it and the other prefills it.
const LOGPROB_TOLERANCE: f64 = 0.5;

struct Worker<'a> {
    client: EngineClient<'a>,
    name: &'a str,
    info: &'a BackendInfo,
}

impl CheckReport {
    /// `urls` has the address of each of the fleet's backends.
    pub(super) async fn check_pairs(
        &mut self,
        transport: &dyn Transport,
        fleet: &FleetView,
        urls: &[(BackendId, BaseUrl)],
    ) {
        let (config, restart_signs) = (fleet.config(), &RestartSigns::default());
        let workers_in = |pool| {
            let awake = fleet.backends_in(pool).filter(|it| it.status.takes_requests());
            Vec::from_iter(awake.filter_map(|backend| {
                let (_, url) = urls.iter().find(|(id, _)| *id == backend.id)?;
                let client = EngineClient { transport, url, pool: &config.pools[pool], restart_signs };
                Some(Worker { client, name: &backend.name, info: backend.info.as_deref()? })
            }))
        };
        for (pool, side) in
            config.pools.iter().filter_map(|(name, pool)| Some((name, pool.prefill.as_ref()?)))
        {
            let (decode, prefill) = (workers_in(pool), workers_in(&side.pool));
            let pairs = decode.iter().cycle().zip(prefill.iter().cycle());
            for (decode, prefill) in pairs.take(decode.len().max(prefill.len())) {
                let Some(protocol) = decode.info.settings().protocol() else { continue };
                let has_role =
                    |worker: &Worker, role| worker.info.settings().pairing.role.is_none_or(|it| it == role);
                // That is a finding already, and the other leg would wait in vain.
                if !has_role(prefill, Role::Prefill) || !has_role(decode, Role::Decode) {
                    continue;
                }
                let result = match protocol {
                    Protocol::Handover => hand_over(prefill, decode).await,
                    Protocol::Room => meet(prefill, decode).await,
                };
                let trial = format!("a request through it and the prefill worker {}", prefill.name);
                match result {
                    Ok(()) => {
                        self.add_note(decode.name, CheckCode::PairWorks, format!("{trial} was answered"))
                    }
                    Err(why) => {
                        let code = CheckCode::Finding(FindingCode::PairUnfit);
                        self.add_finding(decode.name, code, format!("{trial} failed: {why}"));
                    }
                }
            }
        }
    }
}

async fn hand_over(prefill: &Worker<'_>, decode: &Worker<'_>) -> Result<(), String> {
    // A decode worker that had the prompt cached would fetch nothing.
    let prompt = format!("{} {PROMPT}", fastrand::u32(..));
    let reply = prefill.complete(&prompt, 1, &[Handover::request()]).await?;
    let handover = Handover::in_reply(reply.to_string().as_bytes())
        .ok_or("the prefill worker hands nothing over; start it with the NixlConnector as kv_producer")?;
    decode.complete(&prompt, 1, &[handover.field()]).await.map(drop)
}

async fn meet(prefill: &Worker<'_>, decode: &Worker<'_>) -> Result<(), String> {
    let host = &prefill.client.url.host();
    let fields =
        Room { host, port: prefill.info.bootstrap_port, rank: None, random: fastrand::u64(..) }.fields();
    let (_, pair) =
        tokio::try_join!(prefill.complete(PROMPT, 2, &fields), decode.complete(PROMPT, 2, &fields))?;
    // The decode worker cannot be fingerprinted, but the prefill worker can compute the pair's second token too.
    let tokens = &pair["choices"][0]["logprobs"];
    let [Some(first), Some(second)] = [0, 1].map(|position| tokens["tokens"][position].as_str()) else {
        return Ok(());
    };
    // Releases before 1.0.1 answer no request without a room.
    let Ok(alone) = prefill.complete(&format!("{PROMPT}{first}"), 1, &[]).await else { return Ok(()) };
    let prompt_tokens = |reply: &Value| reply["usage"]["prompt_tokens"].as_u64();
    let is_same_context = prompt_tokens(&alone) == prompt_tokens(&pair).map(|tokens| tokens + 1);
    let own = alone["choices"][0]["logprobs"]["top_logprobs"][0][second].as_f64();
    let agree = own
        .zip(tokens["token_logprobs"][1].as_f64())
        .is_some_and(|(a, b)| (a - b).abs() <= LOGPROB_TOLERANCE);
    if is_same_context && !agree {
        return Err(
            "the two predict different next tokens, so their weights or their KV cache formats differ".into(),
        );
    }
    Ok(())
}

impl Worker<'_> {
    /// Asks for a greedy completion with logprobs. `fields` has more fields, each with its JSON.
    async fn complete(&self, prompt: &str, tokens: u64, fields: &[(&str, String)]) -> Result<Value, String> {
        let mut body = json!({
            "model": self.info.model_names().first(), "prompt": prompt, "max_tokens": tokens, "ignore_eos": true,
            "temperature": 0, "logprobs": 5,
        });
        for (name, json) in fields {
            body[*name] = serde_json::from_str(json).unwrap_or_default();
        }
        let reply =
            self.client.fetch(Endpoint::COMPLETIONS.path, Some(body.to_string().into()), DEADLINE).await;
        let reply = reply.map_err(|error| format!("{}: {error}", self.name))?;
        let json = serde_json::from_slice(&reply.body).ok().filter(|_| reply.status.is_success());
        json.ok_or_else(|| format!("{} answers {}", self.name, reply.status))
    }
}
