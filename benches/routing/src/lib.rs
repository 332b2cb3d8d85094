//! The part of the simulated benchmark that the race over sockets uses too.

pub mod sessions;
