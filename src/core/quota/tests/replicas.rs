use std::collections::BTreeMap;

use proptest::prelude::*;

use super::*;

/// Three replicas, and their common store.
struct Fleet {
    quota: Quota,
    replicas: [Account; 3],
    store: BTreeMap<RunId, RunShare>,
    dead: &'static str,
}

impl Fleet {
    fn new(keys: &str) -> Self {
        let replicas = ["0", "1", "2"].map(|run| Account::new(run.into()));
        let mut fleet = Self { quota: quota(keys), replicas, store: BTreeMap::new(), dead: "" };
        fleet.exchange_all(0);
        fleet
    }

    fn exchange(&mut self, replica: usize, second: u64) {
        let writes = self.replicas[replica].writes(at(second).time);
        self.store.extend(writes.put);
        self.store.retain(|run, _| !writes.delete.contains(run));
        let shares = self.store.clone().into_iter().collect();
        self.replicas[replica].merge(&self.quota, shares, |run| run != self.dead, at(second));
    }

    fn exchange_all(&mut self, second: u64) {
        for replica in [0, 1, 2, 0, 1] {
            self.exchange(replica, second);
        }
    }

    fn lose_store(&mut self, second: u64) {
        self.store.clear();
        for account in &mut self.replicas {
            account.split(&self.quota, 3, at(second).time);
        }
    }

    fn requests(&mut self, replica: usize, count: usize, second: u64) -> usize {
        let request = |_: &usize| {
            self.exchange(replica, second);
            let passes = self.replicas[replica].count_request(&self.quota, at(second)).is_ok();
            self.exchange(replica, second);
            passes
        };
        (0..count).filter(request).count()
    }

    /// Has each replica spend all that it can by itself, and returns how much that was.
    fn drain(&mut self, second: u64) -> [usize; 3] {
        let Self { replicas, quota, .. } = self;
        replicas.each_mut().map(|it| (0..5000).take_while(|_| spend(it, quota, 1, second).is_ok()).count())
    }
}

#[test]
fn replicas_have_one_burst_and_one_rate() {
    let mut fleet = Fleet::new("rate = '1/s'\nburst = 6");
    assert_eq!([0, 1, 2].map(|replica| fleet.requests(replica, 4, 0)), [4, 2, 0]);
    // A replica that was idle takes a late burst elsewhere for neither an early one, nor steady traffic for a burst.
    assert_eq!([2, 0].map(|replica| fleet.requests(replica, 9, 100)), [6, 0]);
    assert_eq!((200..300).map(|second| fleet.requests(0, 1, second)).sum::<usize>(), 100);
    assert_eq!(fleet.requests(1, 9, 299), 5);
}

#[test]
fn requests_that_pass_side_by_side_are_paid_back() {
    let mut fleet = Fleet::new("rate = '1/s'\nburst = 1");
    for account in &mut fleet.replicas {
        account.count_request(&fleet.quota, at(0)).unwrap();
    }
    fleet.exchange_all(0);
    assert_eq!([1, 2, 3].map(|second| fleet.requests(0, 1, second)), [0, 0, 1]);
}

#[test]
fn without_the_store_each_replica_has_a_third_of_the_rate() {
    let mut fleet = Fleet::new("rate = '1/s'\nburst = 6");
    fleet.lose_store(0);
    let mut passes = |second| fleet.replicas[0].count_request(&fleet.quota, at(second)).is_ok();
    assert_eq!([0; 3].map(&mut passes), [true, true, false]);
    assert_eq!((1..=30).filter(|&second| passes(second)).count(), 10);
}

#[test]
fn without_the_store_each_takes_a_third_of_what_was_left_and_an_empty_store_is_filled_again() {
    let mut fleet = Fleet::new("tokens = '900/day'");
    spend(&mut fleet.replicas[0], &fleet.quota, 300, 0).unwrap();
    fleet.exchange_all(0);
    fleet.lose_store(0);
    assert_eq!(fleet.drain(1), [200; 3]);
    fleet.lose_store(2);
    assert_eq!((fleet.drain(2), fleet.drain(DAY)), ([0; 3], [300; 3]));
    fleet.exchange_all(DAY);
    assert!(fleet.replicas.iter().all(|account| used(account, &fleet.quota, DAY) == [900]));
}

#[test]
fn a_dead_replicas_reservations_expire_and_its_use_is_kept_until_its_window_ends() {
    let mut fleet = Fleet::new("tokens = '900/day'");
    spend(&mut fleet.replicas[0], &fleet.quota, 100, 0).unwrap();
    fleet.replicas[0].reserve(&fleet.quota, exactly(800), at(0).time).unwrap();
    fleet.exchange(0, 0);
    fleet.exchange(1, 0);
    assert_eq!(spend(&mut fleet.replicas[1], &fleet.quota, 1, 0), Err(1));
    fleet.dead = "0";
    fleet.store.clear();
    for replica in [1, 1, 2] {
        fleet.exchange(replica, 9);
    }
    assert_eq!(fleet.drain(9)[2], 800);
    for _ in 0..2 {
        fleet.exchange(1, DAY);
    }
    assert!(!fleet.store.contains_key("0"));
}

#[test]
fn an_old_file_does_not_overwrite_the_later_use_in_the_store() {
    let mut fleet = Fleet::new("tokens = '900/day'");
    spend(&mut fleet.replicas[0], &fleet.quota, 100, 0).unwrap();
    let file = fleet.replicas[0].to_save(at(0).time);
    spend(&mut fleet.replicas[0], &fleet.quota, 500, 0).unwrap();
    fleet.exchange(0, 0);
    fleet.dead = "0";
    fleet.replicas[1] = Account::new("successor".into());
    fleet.replicas[1].adopt(&fleet.quota, file, at(9).time);
    fleet.exchange(1, 9);
    assert_eq!(used(&fleet.replicas[1], &fleet.quota, 9), [600]);
}

#[test]
fn replicas_with_different_budgets_each_hold_their_own_and_erase_nothing() {
    let mut fleet = Fleet::new("tokens = '900/day'");
    spend(&mut fleet.replicas[0], &fleet.quota, 600, 0).unwrap();
    fleet.exchange(0, 0);
    fleet.dead = "0";
    for (limits, expected) in [("tokens = '10/min'", 0), ("tokens = '500/day'", 600)] {
        fleet.quota = quota(limits);
        fleet.exchange(1, 100);
        fleet.exchange(1, 100);
        assert_eq!(used(&fleet.replicas[1], &fleet.quota, 100), [expected]);
    }
    assert!(spend(&mut fleet.replicas[1], &fleet.quota, 1, 100).is_err());
}

#[test]
fn a_replica_is_dead_once_its_heartbeat_stands_still_while_we_could_hear_it() {
    let mut roster = Roster::default();
    let beats = |beat: u64| [("a".to_owned(), beat.to_string()), ("b".to_owned(), "1".to_owned())];
    assert!(roster.hear(beats(1), at(0).uptime).is_empty());
    roster.reconnected(at(60).uptime);
    assert!(roster.hear(beats(2), at(64).uptime).is_empty() && roster.replicas() == 3);
    assert_eq!(roster.hear(beats(2), at(65).uptime), [RunId::from("b")]);
    assert!(roster.is_alive("a") && !roster.is_alive("b"));
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(32))]

    /// A request reads the store, decides at any later time, and uses no more than it has reserved.
    #[test]
    fn replicas_overshoot_by_no_more_than_their_open_requests_and_then_agree(
        steps in prop::collection::vec((0..3usize, 0..4, 1..=100u64), 0..400),
    ) {
        let mut fleet = Fleet::new("tokens = '1000/day'");
        let mut deciding = [0; 3];
        let mut running = [(); 3].map(|()| Vec::new());
        let (mut total, mut most_open) = (0, 0);
        for (replica, action, tokens) in steps {
            let now = at(0).time;
            match action {
                0 => {
                    fleet.exchange(replica, 0);
                    deciding[replica] += 1;
                }
                1 if deciding[replica] > 0 => {
                    deciding[replica] -= 1;
                    running[replica].extend(fleet.replicas[replica].reserve(&fleet.quota, exactly(100), now).ok());
                }
                _ => if let Some(reserved) = running[replica].pop() {
                    fleet.replicas[replica].settle(&fleet.quota, reserved, tokens, now);
                    total += tokens;
                },
            }
            most_open = most_open.max(running.iter().map(Vec::len).chain(deciding).sum::<usize>() as u64);
        }
        prop_assert!(total <= 1000 + 100 * most_open);
        fleet.store.clear();
        fleet.exchange_all(0);
        fleet.exchange_all(0);
        prop_assert!(fleet.replicas.iter().all(|account| used(account, &fleet.quota, 0) == [total]));
    }

    #[test]
    fn replicas_that_cannot_reach_each_other_give_out_what_was_left_and_no_more(
        before in prop::array::uniform3((1..150u64, 1..150u64)),
    ) {
        let mut fleet = Fleet::new("tokens = '1000/day'");
        for (account, (spent, open)) in fleet.replicas.iter_mut().zip(before) {
            spend(account, &fleet.quota, spent, 0).unwrap();
            account.reserve(&fleet.quota, exactly(open), at(0).time).unwrap();
        }
        fleet.exchange_all(0);
        fleet.lose_store(0);
        let taken = before.iter().map(|(spent, open)| spent + open).sum::<u64>() as usize;
        prop_assert_eq!(fleet.drain(0), [(1000 - taken) / 3; 3]);
    }
}
