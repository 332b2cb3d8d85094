use std::collections::VecDeque;

use proptest::prelude::*;

use super::*;

#[test]
fn sequences_count_and_a_refused_request_holds_none() {
    let (quota, mut seats) = (quota("concurrency = 4"), Seats::default());
    let [first, second] = [(); 2].map(|()| seats.arrive(&quota).unwrap());
    let failure = seats.claim(&quota, first, 4).unwrap_err();
    assert!(failure.message.contains("runs 4 sequences and 1 are open"), "{failure:?}");
    assert_eq!(seats.claim(&quota, second, 4).unwrap(), Claim::Seated);
    assert_eq!(seats.arrive(&quota).unwrap_err().cause, Cause::KeyConcurrency);
}

#[test]
fn a_waiting_request_that_a_reload_makes_too_large_runs_alone() {
    let (old, new) = (quota("concurrency = 4\nmax_wait = '1s'"), quota("concurrency = 2"));
    let mut seats = Seats::default();
    let [first, second] = [(); 2].map(|()| seats.arrive(&old).unwrap());
    assert_eq!([first, second].map(|id| seats.claim(&old, id, 3).unwrap()), [Claim::Seated, Claim::Waiting]);
    assert_eq!(seats.promote(&new), None);
    seats.leave(first);
    assert_eq!(seats.promote(&new), Some(second));
}

proptest! {
    #[test]
    fn the_limits_hold_and_the_line_moves_in_order_as_soon_as_it_can(
        waits: bool,
        steps in prop::collection::vec((0..3, any::<prop::sample::Index>(), 1..=4u64), 0..200),
    ) {
        let quota = quota(if waits { "concurrency = 4\nmax_wait = '1s'\nmax_waiting = 3" } else { "concurrency = 4" });
        let mut seats = Seats::default();
        let (mut uploading, mut running) = (Vec::new(), Vec::<(SeatId, u64)>::new());
        let mut line = VecDeque::new();
        for (action, pick, wanted) in steps {
            match action {
                0 => uploading.extend(seats.arrive(&quota).ok()),
                1 if !uploading.is_empty() => {
                    let id = uploading.remove(pick.index(uploading.len()));
                    match seats.claim(&quota, id, wanted) {
                        Ok(Claim::Seated) => {
                            prop_assert!(line.is_empty());
                            running.push((id, wanted));
                        }
                        Ok(Claim::Waiting) => line.push_back((id, wanted)),
                        Err(_) => seats.leave(id),
                    }
                }
                2 if running.len() + line.len() > 0 => {
                    let index = pick.index(running.len() + line.len());
                    let (id, _) = match index.checked_sub(running.len()) {
                        Some(place) => line.remove(place).unwrap(),
                        None => running.remove(index),
                    };
                    seats.leave(id);
                }
                _ => {}
            }
            while let Some(id) = seats.promote(&quota) {
                let first = line.pop_front().unwrap();
                prop_assert_eq!(id, first.0);
                running.push(first);
            }
            let held_while_uploading = if waits { 0 } else { uploading.len() as u64 };
            let taken = running.iter().map(|(_, seats)| seats).sum::<u64>() + held_while_uploading;
            prop_assert_eq!((seats.taken(), seats.waiting()), (taken, line.len()));
            prop_assert!(taken <= 4 && line.len() <= 3 && uploading.len() + line.len() <= 7);
            prop_assert!(line.front().is_none_or(|(_, wanted)| taken + wanted > 4));
        }
        uploading.into_iter().chain(running.into_iter().chain(line).map(|(id, _)| id)).for_each(|id| seats.leave(id));
        prop_assert!(seats.is_idle() && seats.taken() == 0 && seats.waiting() == 0);
    }
}
