//! Tests of the whole request path on a paused clock, before engines that live in memory.

mod engines;
mod harness;
mod oracle;
mod scenarios;
mod schedule;
mod simulation;
