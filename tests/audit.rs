//! The audit log, through the real binary.
#![cfg(test)]

#[path = "audit/chain.rs"]
mod chain;
#[path = "audit/durability.rs"]
mod durability;
#[path = "audit/privacy.rs"]
mod privacy;
#[path = "audit/reading.rs"]
mod reading;
#[path = "audit/rig.rs"]
mod rig;
#[path = "audit/vocabulary.rs"]
mod vocabulary;
