//! A key's open requests on this replica, and those that wait for room.

use std::collections::{BTreeMap, HashMap, HashSet};

use crate::core::config::Quota;
use crate::core::engine::{Cause, Failure};

/// Counts seats, of which each open request takes one.
///
/// A request calls [`Self::arrive`] before its body is read, [`Self::claim`] once it is planned, and [`Self::leave`] in
/// any case. After a leave, and after a change of the quota, [`Self::promote`] seats those whose turn has come.
#[derive(Default)]
pub struct Seats {
    seated: HashSet<SeatId>,
    /// The requests that have arrived and not left, with a seat or without.
    present: usize,
    /// The waiting requests by their places in the line, and the reverse.
    line: BTreeMap<u64, SeatId>,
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
        self.seated.len() as u64
    }

    pub fn waiting(&self) -> usize {
        self.line.len()
    }

    pub fn is_idle(&self) -> bool {
        self.present == 0
    }

    /// Refuses what can be refused without reading a body. Unless its key waits, the request then has its seat.
    pub fn arrive(&mut self, quota: &Quota) -> Result<SeatId, Failure> {
        let id = SeatId(self.number());
        match quota.wait {
            Some(wait) => {
                let unseated = (self.present - self.seated.len()) as u64;
                if unseated >= self.free(quota).saturating_add(wait.max_requests.into()) {
                    return Err(line_is_full(quota, wait.max_requests));
                }
            }
            None if self.has_room(quota) => _ = self.seated.insert(id),
            None => return Err(no_room(quota)),
        }
        self.present += 1;
        Ok(id)
    }

    /// Gives the request a seat if it has none, or a place in the line.
    pub fn claim(&mut self, quota: &Quota, id: SeatId) -> Result<Claim, Failure> {
        if self.seated.contains(&id) || self.has_room(quota) {
            self.seated.insert(id);
            return Ok(Claim::Seated);
        }
        let wait = quota.wait.ok_or_else(|| no_room(quota))?;
        if self.line.len() >= wait.max_requests as usize {
            return Err(line_is_full(quota, wait.max_requests));
        }
        let place = self.number();
        self.line.insert(place, id);
        self.places.insert(id, place);
        Ok(Claim::Waiting)
    }

    pub fn leave(&mut self, id: SeatId) {
        self.seated.remove(&id);
        if let Some(place) = self.places.remove(&id) {
            self.line.remove(&place);
        }
        self.present -= 1;
    }

    /// Seats the first in the line if a seat is free, and returns it.
    pub fn promote(&mut self, quota: &Quota) -> Option<SeatId> {
        if self.free(quota) == 0 {
            return None;
        }
        let (_, id) = self.line.pop_first()?;
        self.places.remove(&id);
        self.seated.insert(id);
        Some(id)
    }

    fn free(&self, quota: &Quota) -> u64 {
        quota.concurrency.map_or(u64::MAX, u64::from).saturating_sub(self.taken())
    }

    fn has_room(&self, quota: &Quota) -> bool {
        self.line.is_empty() && self.free(quota) > 0
    }

    fn number(&mut self) -> u64 {
        self.next_number += 1;
        self.next_number
    }
}

fn no_room(quota: &Quota) -> Failure {
    Failure::new(Cause::KeyConcurrency, format!("{}; wait for a request to end", reached(quota)))
}

fn line_is_full(quota: &Quota, max_requests: u32) -> Failure {
    let message = format!("{}, and its max_waiting of {max_requests}; try again", reached(quota));
    Failure::new(Cause::KeyConcurrency, message)
}

fn reached(quota: &Quota) -> String {
    format!("this key has reached its concurrency of {}", quota.concurrency.unwrap_or(u32::MAX))
}
