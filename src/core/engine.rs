//! What engines do, as tables. A request's path reads them, and never asks which engine it is talking to.

mod adapter;
mod condition;
mod counters;
mod dialect;
mod failure;
mod field;
mod field_classes;
mod gauges;
mod identity;
mod interval;
mod layer;
mod overrider;
mod pairing;
mod param;
mod reply_shape;
mod setting;
mod settings;
pub mod structured;
mod surface;
mod tenancy;
#[cfg(test)]
mod tests;
mod value;

pub use adapter::{AdapterForm, NumberedAdapters};
pub use counters::EngineCounters;
pub use dialect::{Dialect, LastTurn, Route, SwitchForm, WrongTypes};
pub use failure::{Cause, Failure, Outcome};
pub use field::{Field, Null, Support};
pub use field_classes::{AnyEngineFields, ClosedField, FieldClass, FieldClasses};
pub use gauges::EngineLoad;
pub use identity::{Engine, EngineFamily, Flag, ParseEngineError};
pub use interval::Interval;
pub use overrider::{Effect, Overrider, ServerOverride};
pub use pairing::{NIXL_CONNECTOR, Pairing, Protocol, Role};
pub use param::{Param, ParamKind, ParamReading};
pub use reply_shape::ReplyShape;
pub use setting::Setting;
pub use settings::{Cap, Defaults, DefaultsLayer, EngineSettings, Evidence, KnownValue};
pub use surface::{Endpoint, Surface};
pub use tenancy::Tenancy;
pub use value::Value;
