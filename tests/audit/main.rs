//! The audit log, through the real binary.
#![cfg(test)]

mod chain;
mod durability;
#[cfg(target_os = "linux")]
mod full_disk;
mod keyless;
mod measurements;
mod other_programs;
mod privacy;
mod reading;
mod released;
mod retention;
mod rig;
mod vocabulary;
