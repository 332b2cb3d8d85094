//! What the guards need to know of a request or a score. Replicas exchange it, so it holds ids, units and keys only as hashes.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use strum::IntoEnumIterator;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::core::experiment::EnrolmentReason;
use crate::core::metric::{BuiltInMetric, RequestFacts, WeightedSum};
use crate::core::record::view::{FeedbackView, RequestView};
use crate::core::record::{LogEntry, MAX_MAGNITUDE, RequestRecord, normal_id};

#[derive(Clone, Serialize, Deserialize)]
pub enum Observation {
    Request(ObservedRequest),
    Score(ObservedScore),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ObservedRequest {
    pub(super) time: Timestamp,
    pub(super) id: u64,
    /// The other ids that its client has seen.
    pub(super) aliases: Vec<u64>,
    pub(super) key: u64,
    pub(super) places: Vec<Place>,
    pub(super) values: Vec<(BuiltInMetric, WeightedSum)>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ObservedScore {
    pub(super) time: Timestamp,
    /// Any id of its request.
    pub(super) id: u64,
    pub(super) key: u64,
    pub(super) scores_others: bool,
    pub(super) metric: String,
    pub(super) value: f64,
    /// It is false in another replica's copy, and for a score that is read from the log.
    #[serde(skip)]
    pub(super) was_posted_here: bool,
}

/// A unit in an arm.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Place {
    pub arm: ArmId,
    pub unit: u64,
}

/// An arm in one phase of one experiment.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct ArmId(u64);

impl Observation {
    /// Returns `None` unless the request enters some experiment's statistics.
    pub fn of_record(record: &RequestRecord) -> Option<Self> {
        let hashed = record.experiments.iter().filter(|(_, it)| it.reason == EnrolmentReason::Hashed);
        let places = hashed
            .filter_map(|(name, it)| Some(Place::of(name, &it.phase, it.arm.as_ref()?, it.unit.as_ref()?)));
        let places = Some(Vec::from_iter(places)).filter(|places| !places.is_empty())?;
        Some(Self::request(
            record.time.0,
            &record.id,
            &record.aliases(),
            record.key.as_deref(),
            places,
            &record.into(),
        ))
    }

    /// As [`Self::of_record`], for a request in the log.
    pub fn of_logged_request(request: &RequestView) -> Option<Self> {
        let all = request.experiments.iter();
        let hashed =
            all.filter(|(_, it)| it.reason.as_ref().is_some_and(|reason| reason.is(EnrolmentReason::Hashed)));
        let places = hashed.filter_map(|(name, it)| {
            Some(Place::of(name, it.phase.as_ref()?, it.arm.as_ref()?, it.unit.as_ref()?))
        });
        let places = Some(Vec::from_iter(places)).filter(|places| !places.is_empty())?;
        let time = request.time.parse().ok()?;
        Some(Self::request(
            time,
            &request.id,
            &request.aliases(),
            request.key.as_deref(),
            places,
            &request.into(),
        ))
    }

    /// Returns `None` for any entry but feedback.
    pub fn of_entry(entry: &LogEntry) -> Option<Self> {
        let LogEntry::Feedback { time, id, metric, value, key, scores_others } = entry else { return None };
        Some(Self::Score(ObservedScore {
            time: time.0,
            id: hash(&normal_id(id)),
            key: key_hash(key.as_deref()),
            scores_others: *scores_others,
            metric: metric.clone(),
            value: *value,
            was_posted_here: true,
        }))
    }

    pub fn of_logged_score(feedback: &FeedbackView) -> Option<Self> {
        (feedback.value.abs() <= MAX_MAGNITUDE).then(|| {
            Self::Score(ObservedScore {
                time: feedback.time,
                id: hash(&normal_id(&feedback.id)),
                key: key_hash(feedback.key.as_deref()),
                scores_others: feedback.scores_others,
                metric: feedback.metric.to_string(),
                value: feedback.value,
                was_posted_here: false,
            })
        })
    }

    pub fn time(&self) -> Timestamp {
        match self {
            Self::Request(request) => request.time,
            Self::Score(score) => score.time,
        }
    }

    fn request(
        time: Timestamp,
        id: &str,
        aliases: &[String],
        key: Option<&str>,
        places: Vec<Place>,
        facts: &RequestFacts,
    ) -> Self {
        Self::Request(ObservedRequest {
            time,
            id: hash(id),
            aliases: aliases.iter().map(|alias| hash(alias)).collect(),
            key: key_hash(key),
            places,
            values: BuiltInMetric::iter()
                .filter_map(|metric| Some((metric, metric.measure(facts)?)))
                .collect(),
        })
    }
}

impl Place {
    fn of(experiment: &str, phase: &str, arm: &str, unit: &str) -> Self {
        Self { arm: ArmId::of(experiment, phase, arm), unit: hash(unit) }
    }
}

impl ArmId {
    pub fn of(experiment: &str, phase: &str, arm: &str) -> Self {
        Self([experiment, phase, arm].iter().fold(0, |seed, part| xxh3_64_with_seed(part.as_bytes(), seed)))
    }
}

pub(super) fn hash(text: &str) -> u64 {
    xxh3_64(text.as_bytes())
}

fn key_hash(name: Option<&str>) -> u64 {
    name.map_or(0, hash)
}
