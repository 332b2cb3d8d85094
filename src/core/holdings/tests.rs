use proptest::prelude::*;

use super::*;

/// A bound of 800, whose claims are known by their index.
struct Table {
    holdings: Holdings<usize>,
    bound: Bound,
    claims: Vec<Claim>,
}

impl Table {
    fn new(floor: usize, is_shared: bool) -> Self {
        Self { holdings: Holdings::default(), bound: Bound::new(800, floor, is_shared), claims: Vec::new() }
    }

    /// The empty name stands for callers without a key.
    fn ask(&mut self, name: &str, rank: Rank, amount: usize) -> bool {
        let mut claim = Claim::new((!name.is_empty()).then(|| name.into()), rank);
        let is_granted = self.holdings.request(&mut claim, amount, self.bound, &self.claims.len());
        self.claims.push(claim);
        is_granted
    }

    /// Asks until it is refused, and returns what the key then holds.
    fn flood(&mut self, name: &str, step: usize) -> usize {
        assert!((0..1000).any(|_| !self.ask(name, Rank::Running, step)));
        self.holdings.held_by(&Some(name.into()))
    }
}

#[test]
fn a_lone_key_gets_all_but_the_headroom_and_all_where_there_is_no_other() {
    assert_eq!([true, false].map(|is_shared| Table::new(0, is_shared).flood("a", 10)), [700, 800]);
    assert!(Table::new(800, true).ask("a", Rank::Waiting, 800));
}

#[test]
fn a_second_key_uses_the_headroom_and_then_pushes_out_the_first_down_to_twice_its_own() {
    let mut table = Table::new(0, true);
    table.flood("a", 10);
    assert!(table.ask("b", Rank::Running, 100) && table.holdings.take_pushed_out().is_empty());
    assert_eq!(table.flood("b", 10), 270);
    assert_eq!(table.holdings.take_pushed_out().len(), 17);
    // Neither can take from the other now.
    assert_eq!([table.flood("a", 10), table.flood("b", 10)], [530, 270]);
    assert!(table.holdings.take_pushed_out().is_empty());
}

#[test]
fn any_number_of_greedy_keys_leave_room_for_a_small_one() {
    let mut table = Table::new(50, true);
    for greedy in 0..100 {
        table.flood(&greedy.to_string(), 3);
        assert!(table.ask("small", Rank::Running, 1));
        table.holdings.remove(table.claims.last_mut().unwrap(), 1);
    }
}

#[test]
fn the_work_that_costs_least_is_pushed_out_first_and_cannot_grow_afterwards() {
    let mut table = Table::new(0, false);
    for rank in [Rank::Waiting, Rank::Waiting, Rank::Unread, Rank::Running] {
        table.ask("a", rank, 20);
    }
    table.ask("a", Rank::Running, 720);
    assert!(table.ask("b", Rank::Waiting, 50));
    assert_eq!(table.holdings.take_pushed_out(), [1, 0, 2]);
    assert!(!table.holdings.request(&mut table.claims[0], 1, table.bound, &0));
    table.holdings.remove(&mut table.claims[0], 20);
    assert_eq!(table.holdings.total(), 790);
}

#[test]
fn a_flood_closes_its_own_idle_connections_and_old_keyless_ones_but_no_smaller_keys() {
    let mut table = Table::new(0, true);
    table.ask("b", Rank::Idle, 1);
    (0..3).for_each(|_| assert!(table.ask("a", Rank::Idle, 1)));
    (0..NEWCOMERS + 2).for_each(|_| assert!(table.ask("", Rank::Idle, 1)));
    assert_eq!(table.flood("a", 1), 700 - NEWCOMERS - 1);
    assert_eq!(table.holdings.take_pushed_out(), [1, 2, 3, 4, 5]);
    assert!(!table.holdings.push_out_keyless(800));
}

proptest! {
    #[test]
    fn the_total_is_that_of_the_claims_that_stand_and_never_passes_the_limit(
        steps in prop::collection::vec((0..5_u8, 1..300_usize, any::<Option<prop::sample::Index>>()), 1..200),
    ) {
        let mut table = Table::new(100, true);
        for (name, amount, ended) in steps {
            table.ask(&name.to_string(), Rank::Running, amount);
            if let Some(ended) = ended {
                let claim = ended.get_mut(&mut table.claims);
                table.holdings.remove(claim, claim.amount());
            }
            let standing = table.claims.iter().filter(|claim| !table.holdings.is_pushed_out(claim));
            prop_assert_eq!(standing.map(Claim::amount).sum::<usize>(), table.holdings.total());
            prop_assert!(table.holdings.total() <= 800);
        }
    }
}
