//! A fleet on a virtual clock: the gateway's own scheduler in front of modelled engines.

pub mod cache;
mod calibration;
pub mod driver;
pub mod engine;
pub mod figures;
pub mod hardware;
pub mod logged;
mod pair;
pub mod replicas;
pub mod study;
#[cfg(test)]
mod tests;
pub mod tokenweir;
pub mod trace;
