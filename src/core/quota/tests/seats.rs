use std::collections::VecDeque;

use proptest::prelude::*;

use super::*;

proptest! {
    #[test]
    fn the_limits_hold_and_the_line_moves_in_order_as_soon_as_it_can(
        waits: bool,
        steps in prop::collection::vec((0..3, any::<prop::sample::Index>()), 0..200),
    ) {
        let quota = quota(if waits { "concurrency = 4\nmax_wait = '1s'\nmax_waiting = 3" } else { "concurrency = 4" });
        let mut seats = Seats::default();
        let (mut uploading, mut running) = (Vec::new(), Vec::new());
        let mut line = VecDeque::new();
        for (action, pick) in steps {
            match action {
                0 => uploading.extend(seats.arrive(&quota).ok()),
                1 if !uploading.is_empty() => {
                    let id = uploading.remove(pick.index(uploading.len()));
                    match seats.claim(&quota, id) {
                        Ok(Claim::Seated) => {
                            prop_assert!(line.is_empty());
                            running.push(id);
                        }
                        Ok(Claim::Waiting) => line.push_back(id),
                        Err(_) => seats.leave(id),
                    }
                }
                2 if running.len() + line.len() > 0 => {
                    let index = pick.index(running.len() + line.len());
                    let id = match index.checked_sub(running.len()) {
                        Some(place) => line.remove(place).unwrap(),
                        None => running.remove(index),
                    };
                    seats.leave(id);
                }
                _ => {}
            }
            while let Some(id) = seats.promote(&quota) {
                let first = line.pop_front().unwrap();
                prop_assert_eq!(id, first);
                running.push(first);
            }
            let held_while_uploading = if waits { 0 } else { uploading.len() as u64 };
            let taken = running.len() as u64 + held_while_uploading;
            prop_assert_eq!((seats.taken(), seats.waiting()), (taken, line.len()));
            prop_assert!(taken <= 4 && line.len() <= 3 && uploading.len() + line.len() <= 7);
            prop_assert!(line.is_empty() || taken == 4);
        }
        uploading.into_iter().chain(running.into_iter().chain(line)).for_each(|id| seats.leave(id));
        prop_assert!(seats.is_idle() && seats.taken() == 0 && seats.waiting() == 0);
    }
}
