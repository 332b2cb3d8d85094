mod replicas;
mod seats;

use std::time::Duration;

use jiff::Timestamp;

use super::*;
use crate::core::config::Quota;
use crate::core::config::tests::parse;
use crate::core::engine::Cause;

const DAY: u64 = 86_400;

fn quota(keys: &str) -> Quota {
    parse(&format!("[keys.k]\nsecrets = ['env:K']\n{keys}")).unwrap().keys["k"].quota.clone()
}

/// Returns the moment so many seconds after a midnight.
fn at(second: u64) -> Now {
    Now {
        time: Timestamp::from_second((20_000 * DAY + second) as i64).unwrap(),
        uptime: Duration::from_secs(second),
    }
}

fn exactly(tokens: u64) -> Demand {
    Demand { sequences: 1, needed: tokens, reserved: tokens, is_open_ended: false }
}

/// Runs a request that uses just what it reserves. If it is refused, this returns its `Retry-After`.
fn spend(account: &mut Account, quota: &Quota, tokens: u64, second: u64) -> Result<(), u32> {
    let now = at(second).time;
    let reserved = account.reserve(quota, exactly(tokens), now).map_err(|failure| failure.wait().unwrap())?;
    account.settle(quota, reserved, tokens, now);
    Ok(())
}

fn used(account: &Account, quota: &Quota, second: u64) -> Vec<u64> {
    account.balances(quota, at(second).time).map(|balance| balance.used).collect()
}

#[test]
fn a_burst_passes_and_then_the_rate_holds_and_the_wait_is_true() {
    let (quota, mut account) = (quota("rate = '6/min'\nburst = 3"), Account::new("a".into()));
    let mut wait =
        |second| account.count_request(&quota, at(second)).err().and_then(|failure| failure.wait());
    assert_eq!([0, 0, 0, 0, 5, 10, 10].map(&mut wait), [None, None, None, Some(10), Some(5), None, Some(10)]);
    // A long pause earns no more than the burst.
    assert_eq!([1000; 4].map(&mut wait), [None, None, None, Some(10)]);
    account.refund_request(&quota, 1, at(1000));
    let headroom = Headroom { limit: 3, remaining: 1, reset: Duration::from_secs(20) };
    assert_eq!(account.request_headroom(&quota, at(1000)), Some(headroom));
}

#[test]
fn a_request_must_fit_every_budget_and_is_told_the_longest_wait() {
    let (quota, mut account) = (quota("tokens = ['100/min', '250/day']"), Account::new("a".into()));
    let requests = [(100, 0), (1, 15), (100, 60), (51, 61), (51, 120), (50, 120), (100, DAY)];
    assert_eq!(
        requests.map(|(tokens, second)| spend(&mut account, &quota, tokens, second)),
        [Ok(()), Err(45), Ok(()), Err(86_339), Err(86_280), Ok(()), Ok(())]
    );
    let headroom = Headroom { limit: 100, remaining: 0, reset: Duration::from_secs(60) };
    assert_eq!(account.token_headroom(&quota, at(DAY).time), Some(headroom));
}

#[test]
fn a_reservation_holds_in_every_window_until_its_real_use_replaces_it() {
    let (quota, mut account) = (quota("tokens = '100/min'"), Account::new("a".into()));
    let reserved = account.reserve(&quota, exactly(80), at(0).time).unwrap();
    assert_eq!([0, 70].map(|second| spend(&mut account, &quota, 30, second)), [Err(1); 2]);
    account.settle(&quota, reserved, 500, at(70).time);
    assert_eq!((used(&account, &quota, 70), spend(&mut account, &quota, 1, 70)), (vec![500], Err(50)));
    assert_eq!(spend(&mut account, &quota, 100, 120), Ok(()));
}

#[test]
fn a_modest_limit_must_fit_whole_and_a_huge_or_missing_one_gets_an_allowance() {
    let tokens = |sequences, limit, is_asked| {
        let demand = Demand::generating(10, sequences, limit, is_asked, UsualAnswer::default());
        (demand.needed, demand.reserved)
    };
    assert_eq!(tokens(3, Some(2000), true), (6010, 6010));
    assert_eq!([32_000, u64::MAX].map(|limit| tokens(1, Some(limit), true)), [(4106, 4106); 2]);
    assert_eq!(tokens(1, None, false), (11, 1034));
    assert_eq!(
        [Some(5000), None, Some(16)].map(|limit| tokens(3, limit, false)),
        [(2059, 3082), (2059, 3082), (43, 58)]
    );
}

#[test]
fn a_key_with_long_answers_reserves_as_much_and_short_limits_do_not_hide_that() {
    let demand = |limit: Option<u64>, usual| Demand::generating(0, 2, limit, limit.is_some(), usual);
    let mut usual = UsualAnswer::default();
    for _ in 0..64 {
        usual.learn(demand(None, usual), 20_000);
        usual.learn(demand(Some(5), usual), 10);
        usual.learn(demand(None, usual), 0);
    }
    let reserved = [None, Some(32_000), Some(6000), Some(5)].map(|limit| demand(limit, usual).reserved);
    assert_eq!(reserved, [20_000, 20_000, 12_000, 10]);
    assert_eq!(demand(None, usual).needed, 1025);
}

#[test]
fn a_request_that_can_never_fit_is_no_429() {
    let quota = quota("concurrency = 4\ntokens = ['9000/day', '100/min']");
    let refusal = |sequences, max_tokens| {
        Demand::generating(20, sequences, Some(max_tokens), true, UsualAnswer::default()).check_size(&quota)
    };
    assert!(refusal(4, 20).is_ok());
    for (failure, says) in [(refusal(48, 2), "about 116 tokens"), (refusal(4, 21), "whole budget of 100/min")]
    {
        let failure = failure.unwrap_err();
        assert!(failure.cause == Cause::OverKeyLimit && failure.message.contains(says), "{failure:?}");
    }
}

#[test]
fn use_stays_with_its_period_through_reloads_and_restarts_and_counts_once() {
    let (old, new) = (quota("tokens = ['100/day', '100/h']"), quota("tokens = ['70/min', '200/24h']"));
    let mut first = Account::new("a".into());
    spend(&mut first, &old, 10, 0).unwrap();
    let stale = first.to_save(at(0).time);
    spend(&mut first, &old, 50, 0).unwrap();
    first.reserve(&old, exactly(40), at(0).time).unwrap();
    let saved = serde_json::to_string(&first.to_save(at(0).time)).unwrap();

    let mut second = Account::new("b".into());
    for shares in [serde_json::from_str(&saved).unwrap(), stale, serde_json::from_str(&saved).unwrap()] {
        second.adopt(&new, shares, at(1).time);
    }
    let balances = second.balances(&new, at(1).time).map(|balance| (balance.used, balance.reserved));
    assert_eq!(Vec::from_iter(balances), [(0, 0), (60, 0)]);
    assert!(!second.is_blank(at(DAY - 1).time) && second.is_blank(at(DAY).time));
}

#[test]
fn a_clock_that_is_set_back_a_little_frees_nothing_and_one_that_was_far_ahead_blocks_nothing() {
    let (quota, mut account) = (quota("tokens = '100/min'"), Account::new("a".into()));
    spend(&mut account, &quota, 100, 601).unwrap();
    assert_eq!([599, 0].map(|second| used(&account, &quota, second)[0]), [100, 0]);
}

#[test]
fn a_start_under_a_clock_that_is_far_behind_loses_no_use() {
    let (quota, mut first) = (quota("tokens = '100/day'"), Account::new("a".into()));
    let today = 9 * DAY;
    spend(&mut first, &quota, 60, today).unwrap();
    spend(&mut first, &quota, 1, 0).unwrap();
    let mut second = Account::new("b".into());
    second.adopt(&quota, first.to_save(at(0).time), at(0).time);
    assert_eq!([0, today].map(|time| used(&second, &quota, time)[0]), [1, 60]);
}
