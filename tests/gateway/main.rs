//! The real binary over real sockets, in front of mock engines and scripted backends.
#![allow(clippy::unwrap_used, reason = "tests")]

mod bad_input;
mod bills;
mod clients;
mod commands;
mod demo;
mod disaggregation;
mod drift;
mod edge;
mod experiments;
mod faults;
mod harness;
mod init;
mod isolation;
mod learning;
mod logging;
mod measuring;
mod mirrors;
mod operating;
mod parsers;
mod passing;
mod probe;
mod readme;
mod replay;
mod replicas;
mod replies;
mod routing;
mod scripted;
mod simulate;
mod statement;
mod structure;
mod usage;
