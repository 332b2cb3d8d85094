//! Tests of the whole request path on a paused clock, before engines that live in memory.

mod adapters;
mod drains;
mod engines;
mod harness;
mod keep_alive;
mod key_limits;
mod oracle;
mod outliers;
mod pauses;
mod scenarios;
mod schedule;
mod simulation;
