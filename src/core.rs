//! The gateway's decisions, as pure code: it has no sockets, files, clock or randomness, and takes time as an
//! argument. `docs/architecture.md` has the order of these modules.

pub mod answer;
pub mod config;
pub mod drift;
pub mod engine;
pub mod experiment;
pub mod explain;
pub mod fleet;
pub mod guard;
pub mod health;
pub mod holdings;
pub mod journal;
pub mod legs;
pub mod measure;
pub mod measuring;
pub mod metering;
pub mod metric;
pub mod mirror;
pub mod moves;
pub mod outlier;
pub mod planner;
pub mod quota;
pub mod record;
pub mod replay;
pub mod request;
pub mod response;
pub mod retry;
pub mod routing;
pub mod sampling;
pub mod stats;
pub mod sync;
pub mod wire;
pub mod words;
