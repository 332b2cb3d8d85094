//! A key's open sequences on this replica, and its requests that wait for room.

use std::collections::{BTreeMap, HashMap};

use crate::core::config::Quota;
use crate::core::engine::{Cause, Failure};

/// Counts seats, of which each sequence takes one.
///
/// A request calls [`Self::arrive`] before its body is read, [`Self::claim`] once its sequences are known, and
/// [`Self::leave`] in any case. After each of them, and after a change of the quota, [`Self::promote`] seats those whose
/// turn has come. A request that waits holds no seat, so two can never wait for each other's.
#[derive(Default)]
pub struct Seats {
    /// The seats of each request that has some.
    held: HashMap<SeatId, u64>,
    taken: u64,
    /// The requests that have arrived and not left, with a seat or without.
    present: usize,
    /// Each waiting request and the seats that it wants, by its place in the line.
    line: BTreeMap<u64, (SeatId, u64)>,
    places: HashMap<SeatId, u64>,
    next_number: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SeatId(u64);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Claim {
    Seated,
    /// It is in the line, until [`Seats::promote`] returns it.
    Waiting,
}

impl Seats {
    pub fn taken(&self) -> u64 {
        self.taken
    }

    pub fn waiting(&self) -> usize {
        self.line.len()
    }

    pub fn is_idle(&self) -> bool {
        self.present == 0
    }

    /// Refuses what can be refused without reading a body. Unless its key waits, the request then has one seat.
    pub fn arrive(&mut self, quota: &Quota) -> Result<SeatId, Failure> {
        let id = SeatId(self.number());
        match quota.wait {
            Some(wait) => {
                let unseated = (self.present - self.held.len()) as u64;
                if unseated >= self.free(quota).saturating_add(wait.max_requests.into()) {
                    return Err(line_is_full(quota, wait.max_requests));
                }
            }
            None if self.has_room(quota, 1) => self.seat(id, 1),
            None => return Err(self.no_room(quota, 1)),
        }
        self.present += 1;
        Ok(id)
    }

    /// Gives the request `wanted` seats in all, or a place in the line. One that is refused has neither.
    pub fn claim(&mut self, quota: &Quota, id: SeatId, wanted: u64) -> Result<Claim, Failure> {
        let had = self.unseat(id);
        if wanted <= had || self.has_room(quota, wanted) {
            self.seat(id, wanted);
            return Ok(Claim::Seated);
        }
        let wait = quota.wait.ok_or_else(|| self.no_room(quota, wanted))?;
        if self.line.len() >= wait.max_requests as usize {
            return Err(line_is_full(quota, wait.max_requests));
        }
        let place = self.number();
        self.line.insert(place, (id, wanted));
        self.places.insert(id, place);
        Ok(Claim::Waiting)
    }

    pub fn leave(&mut self, id: SeatId) {
        self.unseat(id);
        if let Some(place) = self.places.remove(&id) {
            self.line.remove(&place);
        }
        self.present -= 1;
    }

    /// Seats the first in the line if it fits, and returns it. Nobody passes it, or large requests would starve.
    pub fn promote(&mut self, quota: &Quota) -> Option<SeatId> {
        let (_, &(id, wanted)) = self.line.first_key_value()?;
        // One that a reload has made larger than the whole limit runs alone.
        if wanted > self.free(quota) && self.taken > 0 {
            return None;
        }
        self.line.pop_first();
        self.places.remove(&id);
        self.seat(id, wanted);
        Some(id)
    }

    fn free(&self, quota: &Quota) -> u64 {
        quota.concurrency.map_or(u64::MAX, u64::from).saturating_sub(self.taken)
    }

    fn has_room(&self, quota: &Quota, wanted: u64) -> bool {
        self.line.is_empty() && wanted <= self.free(quota)
    }

    fn seat(&mut self, id: SeatId, seats: u64) {
        self.held.insert(id, seats);
        self.taken += seats;
    }

    fn unseat(&mut self, id: SeatId) -> u64 {
        let seats = self.held.remove(&id).unwrap_or(0);
        self.taken -= seats;
        seats
    }

    fn number(&mut self) -> u64 {
        self.next_number += 1;
        self.next_number
    }

    fn no_room(&self, quota: &Quota, wanted: u64) -> Failure {
        let sequences = match wanted {
            1 => String::new(),
            _ => format!(", as this request runs {wanted} sequences and {} are open", self.taken),
        };
        Failure::new(
            Cause::KeyConcurrency,
            format!("{}{sequences}; wait for a request to end", reached(quota)),
        )
    }
}

fn line_is_full(quota: &Quota, max_requests: u32) -> Failure {
    let message = format!("{}, and its max_waiting of {max_requests}; try again", reached(quota));
    Failure::new(Cause::KeyConcurrency, message)
}

fn reached(quota: &Quota) -> String {
    format!("this key has reached its concurrency of {}", quota.concurrency.unwrap_or(u32::MAX))
}
