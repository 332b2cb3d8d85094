//! Tests of the whole request path on a paused clock, before engines that live in memory.

mod adapters;
mod engines;
mod harness;
mod keep_alive;
mod oracle;
mod pauses;
mod scenarios;
mod schedule;
mod simulation;
