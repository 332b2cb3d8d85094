//! What would happen to a request. It is planned as a real one is, and then nothing is sent, counted or recorded.

use std::collections::BTreeMap;

use bytes::Bytes;
use http::request::Parts;
use serde::Serialize;

use super::{Arrival, Dispatch, Setbacks};
use crate::core::engine::{Cause, Failure, Outcome, Surface};
use crate::core::record::RequestRecord;
use crate::proxy::backends::FleetSnapshot;
use crate::proxy::gateway::recorder::Recorder;
use crate::proxy::gateway::upload::Coding;
use crate::proxy::gateway::{Caller, Gateway, endpoint, has_plan};

/// The request on one kind of backend, or the refusal that comes before any.
#[derive(Serialize)]
pub struct Explained {
    /// The scheduler picks one of those that are chosen, by their load and caches at that moment.
    chosen: Vec<String>,
    /// They are down, or would honour less of it than others.
    passed_over: Vec<String>,
    record: RequestRecord,
    /// What would be sent, where that is not the client's text as it is.
    body: Option<String>,
}

impl Gateway {
    /// The chosen come first. `key` names the caller, in place of a secret in the headers.
    pub fn explain(&self, head: &Parts, key: Option<&str>, bytes: &Bytes) -> Vec<Explained> {
        let lineup = self.fleet.lineup();
        let mut recorder = Recorder::closed(self, &lineup.config, head);
        let mut all = self.plan_only(&lineup, head, key, bytes, &mut recorder).unwrap_or_else(|failure| {
            recorder.record.fail(&failure);
            vec![Explained::of(&recorder.record)]
        });
        // Digests under the log's key would let the caller test guesses against the log.
        for Explained { record, .. } in &mut all {
            record.prompt_digest = None;
            record.experiments.values_mut().for_each(|exposure| exposure.unit = None);
            record.params.seal(|text| crate::proxy::audit::digest(&blake3::hash(b""), text));
        }
        all.sort_by_key(|explained| explained.chosen.is_empty());
        all
    }

    fn plan_only(
        &self,
        lineup: &FleetSnapshot,
        head: &Parts,
        key: Option<&str>,
        bytes: &Bytes,
        recorder: &mut Recorder,
    ) -> Result<Vec<Explained>, Failure> {
        recorder.admit()?;
        let caller = match key.map(|name| lineup.config.keys.get_key_value(name).ok_or(name)) {
            None => Caller::of(&lineup.config, &head.headers)?,
            Some(Ok((name, key))) => Caller { name: Some(name), key: Some(key) },
            Some(Err(name)) => return Err(Failure::new(Cause::InvalidKey, "no key has this name").got(name)),
        };
        recorder.record.key = caller.name.map(str::to_owned);
        let endpoint = endpoint(&lineup.config, &head.method, head.uri.path())?;
        if Coding::take(&mut head.headers.clone(), endpoint.surface == Surface::Other)? == Coding::Gzip {
            return Err(Failure::new(
                Cause::MalformedBody,
                "the body is text, though its Content-Encoding says gzip",
            ));
        }
        has_plan(&lineup.config, endpoint, bytes)?;
        let (arrival, mut setbacks) =
            (Arrival { lineup, head, caller, endpoint, bytes }, Setbacks::default());
        Ok(Dispatch::plan(self, arrival, &mut setbacks, recorder)?.explain(&recorder.record))
    }
}

impl Dispatch<'_> {
    fn explain(&self, record: &RequestRecord) -> Vec<Explained> {
        let mut kinds = BTreeMap::new();
        for candidate in &self.backends {
            let (Some(seen), backend) = (candidate.seen(), &candidate.backend) else { continue };
            let Some(plan) = self.plans.get(&seen.profile) else { continue };
            let kind = kinds.entry((&backend.pool, seen.profile)).or_insert_with(|| {
                let mut explained = Explained::of(record);
                let record = &mut explained.record;
                (record.pool, record.outcome) = (Some(backend.pool.clone()), Outcome::Ok);
                record.engine = Some(seen.settings.dialect.engine.to_string());
                record.follow(plan);
                if let Some(refusal) = &plan.refusal {
                    record.nothing_sent();
                    record.fail(refusal);
                } else if let Some(body) = self.request.as_ref().and_then(|request| plan.body(request)) {
                    explained.body = Some(String::from_utf8_lossy(&body.into_vec()).into_owned());
                }
                explained
            });
            let is_chosen = self.eligible.contains(&backend.id) && candidate.view.takes_requests();
            if is_chosen { &mut kind.chosen } else { &mut kind.passed_over }.push(backend.name.clone());
        }
        kinds.into_values().collect()
    }
}

impl Explained {
    fn of(record: &RequestRecord) -> Self {
        Self { chosen: Vec::new(), passed_over: Vec::new(), record: record.clone(), body: None }
    }
}
