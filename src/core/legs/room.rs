//! SGLang's protocol between a prefill worker and a decode worker. Both get the request at once, with the number of a
//! room on the prefill worker's bootstrap server, where they meet.

use crate::core::engine::{Cause, Failure, Param};
use crate::core::sampling::{RequestBody, SamplingPlan};
use crate::core::wire::json::quote;

const NUMBER_FIELD: &str = "bootstrap_room";
/// A number must fit 63 bits, also after SGLang has counted up from it for each prompt of a batch.
const NUMBERS: u64 = 1 << 62;

pub struct Room<'a> {
    /// The prefill worker, as the decode worker reaches it.
    pub host: &'a str,
    pub port: Option<u16>,
    /// The prefill worker's rank and its number of ranks, if it has several.
    pub rank: Option<(u16, usize)>,
    pub random: u64,
}

impl Room<'_> {
    /// Returns the fields that both legs get, each with its JSON.
    pub fn fields(&self) -> Vec<(&'static str, String)> {
        // By default, a prefill worker expects a room on the rank that is the remainder of its number.
        let (rank, ranks) = self.rank.map_or((0, 1), |(rank, ranks)| (rank.into(), ranks.max(1) as u64));
        let number = (self.random % (NUMBERS / ranks) + 1) * ranks + rank;
        let fields = [
            ("bootstrap_host", Some(quote(self.host))),
            ("bootstrap_port", self.port.map(|port| port.to_string())),
            (NUMBER_FIELD, Some(number.to_string())),
            ("disagg_prefill_dp_rank", self.rank.map(|(rank, _)| rank.to_string())),
        ];
        fields.into_iter().filter_map(|(name, json)| Some((name, json?))).collect()
    }
}

/// Returns whether the client runs the prefill leg itself, which only `pass_fields` lets it do.
pub fn brings_own_room(request: &RequestBody) -> bool {
    request.is_set(NUMBER_FIELD)
}

/// Samples would share one room. SGLang 1.0.1 refuses them, and earlier releases hang.
pub fn refusal_by_pair(plan: &SamplingPlan) -> Option<Failure> {
    let message = "SGLang's prefill and decode workers cannot run n above 1; send a request for each sample";
    plan.samples().is_some_and(|n| n > 1.0).then(|| Failure::about(Cause::Undeliverable, Param::N, message))
}
