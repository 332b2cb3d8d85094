//! Holds a key to its `concurrency`, its `rate` and its `tokens`.
//!
//! [`Seats`] count the requests that a key has open on this replica, and keep the line of requests that wait for one.
//! An [`Account`] counts its requests and tokens, here and on the other replicas. [`Demand`] says what a request needs
//! of both.

mod account;
mod bucket;
mod demand;
mod roster;
mod seats;
mod share;

pub use self::account::{Account, Balance, Headroom, Now, Writes};
pub use self::demand::{Demand, UsualAnswer};
pub use self::roster::{Roster, SILENCE};
pub use self::seats::{Claim, SeatId, Seats};
pub use self::share::{RunId, RunShare};

#[cfg(test)]
mod tests;
