//! The backends at run time: which there are, what each runs, whether it is up, and how busy we keep it.
//! [`BackendRegistry`] owns all of that.

mod discovery;
mod experiments;
mod health_check;
mod inspect;
mod lease;
mod measure;
mod model_refresh;
mod monitor;
mod outliers;
mod peer_sync;
mod registry;
mod review;
mod scheduler;
mod side_door;

pub use discovery::{PoolMember, discover};
pub use experiments::ExperimentMonitor;
pub use inspect::{EngineClient, inspect_once, read_rendered_request};
pub use lease::Lease;
pub use measure::{MeasuringClient, NoFingerprint, fingerprint_once, measure_samplers_once};
pub use model_refresh::refresh_models;
pub use peer_sync::{check_share, connect_to_share, explain_share_error, sync_with_peers};
pub use registry::{
    Backend, BackendRegistry, BackendState, FleetSnapshot, PrepareError, Stage, follow_discovery,
};
pub use review::FleetReviewer;
pub use side_door::find_side_door;
