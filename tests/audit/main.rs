//! The audit log, through the real binary.
#![cfg(test)]

mod chain;
mod durability;
mod privacy;
mod reading;
mod released;
mod rig;
mod vocabulary;
