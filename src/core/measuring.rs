//! Decides which sampling values the gateway measures on a backend, when, and at what cost. `docs/measuring.md` has the rules.

mod budget;
mod profile;
mod schedule;

pub use budget::{Funding, TokenBudget};
pub use profile::{ProfilePlanner, SamplerProfile};
pub use schedule::{SamplerSchedule, ScheduledProfile, Turn};

#[cfg(test)]
mod tests;
