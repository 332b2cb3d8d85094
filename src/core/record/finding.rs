//! A finding says that something is not as the operator intended.

use serde::Serialize;
use strum::{Display, IntoStaticStr};

use super::Time;

/// A finding that stands. `pool` and `backend` are empty where it is about the gateway, or about a whole pool.
#[derive(Clone, Debug, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Finding {
    pub code: FindingCode,
    pub pool: String,
    pub backend: String,
    pub message: String,
    pub since: Time,
}

/// Every kind of finding. Its name in snake case is public: it stands in the log, in metrics and in alerts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Display, IntoStaticStr)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[cfg_attr(test, derive(strum::VariantArray))]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum FindingCode {
    /// Audit records are being lost.
    AuditFailing,
    /// Content is not being captured.
    AuditContentFailing,
    /// Audit lines do not reach the collector.
    AuditExportFailing,
    /// Audit lines do not reach standard output.
    AuditStdoutFailing,
    /// Another program has moved, deleted, truncated or written to the open audit segment.
    AuditSegmentAltered,
    /// `audit.key` was removed or replaced.
    AuditKeyChanged,
    /// The next audit segment cannot be made.
    AuditRotationFailing,
    /// Closed audit segments are not being compressed or deleted.
    AuditUpkeepFailing,
    /// Spans do not reach the collector.
    TracesFailing,
    /// The memory for bodies has run short, and its largest holders are refused.
    BodiesFull,
    /// The connections have run short, and their largest holders are refused.
    ConnectionsFull,
    /// The last reload was refused, so the old configuration still runs.
    ReloadFailed,
    /// A key has expired, or soon will.
    KeyExpiry,
    /// The identity provider's keys cannot be fetched.
    JwksFailing,
    /// An experiment's arms run alike, or one of them cannot run.
    ArmsAlike,
    /// An arm is worse than the baseline by a guard, or an operator has stopped it.
    ArmHarmful,
    /// A guard's metric has never arrived, so the guard protects nobody.
    GuardWithoutData,
    /// Stops or the guards' evidence cannot be saved or shared.
    GuardStateFailing,
    /// This replica cannot reach Valkey.
    ShareDown,
    /// This replica cannot share keys' limits with the others, and keeps to its part of them.
    LimitsUnshared,
    /// The tokens that keys have used cannot be saved, or what was saved cannot be read.
    BudgetStateFailing,
    /// Another replica has another audit key or configuration.
    ReplicaDiffers,
    /// A pool's list of backends cannot be refreshed.
    DiscoveryFailing,
    /// Discovery finds no backend for a pool.
    PoolEmpty,
    /// Each backend of a pool is down, excluded or draining.
    PoolDown,
    /// No backend serves a model that the configuration names.
    ModelUnserved,
    /// A backend does not answer.
    BackendDown,
    /// A backend's engine is asleep or paused.
    BackendPaused,
    /// A backend fails far more requests than its peers, and is set aside.
    BackendFailing,
    /// An operator has taken a backend out of service.
    BackendDraining,
    /// A backend is up, but its settings cannot be read.
    SettingsStale,
    /// A backend does not list its models.
    ModelsUnreadable,
    /// A backend's settings differ from its pool's `expect`.
    Drift,
    /// A setting in `expect` cannot be read from a backend.
    NotObservable,
    /// A backend's settings differ from those of the others in its pool.
    DiffersFromPool,
    /// A backend's weights differ from its pool's `expect`, from the others in its pool, or from its own earlier ones.
    WeightsDiffer,
    /// A setting of a backend overrides sampling parameters.
    SamplingOverridden,
    /// A backend's output shows that it samples with other values than its records state.
    SamplerDiffers,
    /// A backend generates on a route where it cannot keep keys' caches apart.
    CacheShared,
    /// A backend has run requests on another such route.
    UnsaltedRequests,
    /// A backend came back with other settings.
    ChangedAtRestart,
    /// A backend runs a release that is newer than any we have tested.
    UntestedVersion,
    /// A backend runs another engine than its pool declares.
    EngineDiffers,
    /// A backend's defaults differ from its pool's `generation_config`.
    DefaultsDiffer,
    /// A backend was given a default that it does not use.
    DeadSetting,
    /// A clamp cannot be held against a default that is not known.
    ClampUnchecked,
    /// An engine reported other values than a record would have stated.
    Mismatch,
    /// A prefill worker answers without handing its KV cache over.
    NoHandover,
    /// A decode pool and its prefill pool differ in their engine, models, context or block size.
    PairUnfit,
    /// A backend served requests that did not pass the gateway.
    Bypass,
    /// A backend no longer exports a metric that it had.
    MetricGone,
    /// A backend's replies do not say how many tokens were cached.
    CachedTokensUnreported,
    /// A backend's cache hits are far from the predicted ones.
    PredictionOff,
    /// A backend's cache blocks are too large for the prompts that it gets.
    BlockTooLarge,
    /// Requests in one thinking mode run with the other mode's values.
    OtherModesProfile,
}
