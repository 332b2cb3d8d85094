//! What engines do, as tables. A request's path reads them, and never asks which engine it is talking to.

mod counters;
mod dialect;
mod engine;
mod failure;
mod interval;
mod overrider;
mod param;
mod setting;
mod settings;
pub mod structured;
mod surface;
#[cfg(test)]
mod tests;
mod value;

pub use counters::{Counters, waiting};
pub use dialect::{Dialect, Field, Null, Route, Support, SwitchForm, WrongTypes};
pub use engine::{Engine, Family, Flag};
pub use failure::{Cause, Failure, Outcome};
pub use interval::Interval;
pub use overrider::Overrider;
pub use param::{Kind, Param, Reading};
pub use setting::Setting;
pub use settings::{Cap, Defaults, Evidence, Known, Settings};
pub use surface::{Endpoint, ReplyShape, Surface};
pub use value::Value;
