//! When requests go.

use super::*;

const SECOND: Duration = Duration::from_secs(1);

/// Prefills what was sent, one after another, and returns the order.
fn drain(rig: &mut Rig) -> Vec<Ticket> {
    let mut done = Vec::new();
    while let Some(&(ticket, _)) = rig.sent.get(done.len()) {
        rig.finish(ticket);
        done.push(ticket);
    }
    assert!(rig.is_idle());
    done
}

fn unstreamed(rig: &mut Rig, name: u64, tokens: u64) -> Ticket {
    rig.arrive(Arrival { streams: false, ..rig.arrival(&[(name, tokens)]) })
}

fn report(rig: &mut Rig, waiting: &[u64]) {
    for backend in std::mem::take(&mut rig.asked) {
        rig.tell(|scheduler, now| scheduler.report_load(now, backend, waiting));
    }
}

#[test]
fn hrrn_lets_the_small_go_first_and_fcfs_the_early() {
    for (order, expected) in [(QueueOrder::Hrrn, [0, 3, 4, 2, 1]), (QueueOrder::Fcfs, [0, 1, 2, 3, 4])] {
        let mut rig = Rig::new(1, (BalancePolicy::Prefix, order));
        let sizes = [9000, 50_000, 20_000, 5000, 5000];
        let tickets: Vec<_> = (0..).zip(sizes).map(|(name, tokens)| rig.stream(&[(name, tokens)])).collect();
        assert_eq!((rig.sent.len(), rig.scheduler.waiting()), (1, (4, 4)));
        assert_eq!(drain(&mut rig), expected.map(|n| tickets[n]));
    }
}

#[test]
fn cached_short_and_idle_cases_never_wait() {
    let mut rig = Rig::new(1, DEFAULTS);
    let idle = rig.stream(&[(1, 100_000)]);
    let cold = rig.stream(&[(2, 5000)]);
    let (cached, short) = (rig.stream(&[(1, 100_000), (3, 200)]), rig.stream(&[(4, 500)]));
    assert_eq!(
        [idle, cold, cached, short].map(|ticket| rig.backend(ticket)),
        [Some(0), None, Some(0), Some(0)]
    );
}

#[test]
fn a_request_leaves_as_soon_as_another_has_cached_its_prompt() {
    let mut rig = Rig::new(1, DEFAULTS);
    let (running, first, twin) =
        (rig.stream(&[(1, 9000)]), rig.stream(&[(2, 9000)]), rig.stream(&[(2, 9000)]));
    rig.first_token(running);
    assert!(rig.backend(first).is_some() && rig.placement(twin).unwrap().predicted(None) == 8999);
}

#[test]
fn the_backend_is_chosen_on_leaving() {
    for freed in 0..2 {
        let mut rig = Rig::new(2, DEFAULTS);
        let running = [rig.stream_on(0, &[(0, 9000)]), rig.stream_on(1, &[(1, 30_000)])];
        let waiting = rig.stream(&[(2, 9000)]);
        rig.pass(SECOND);
        rig.first_token(running[freed]);
        assert_eq!((rig.backend(waiting), rig.placement(waiting).unwrap().waited), (Some(freed), SECOND));
    }
}

#[test]
fn a_long_conversation_waits_for_its_cache_and_leaves_the_idle_backend_to_others() {
    let mut rig = Rig::new(2, DEFAULTS);
    for name in 0..200 {
        rig.scheduler.observed(rig.ids[0], 1, Some(u64::MAX), false);
        let first = rig.stream_on(0, &[(name, 100_000)]);
        rig.finish(first);
    }
    rig.stream_on(0, &[(1000, 9000)]);
    let warm: Vec<_> = (0..200).map(|name| rig.stream(&[(name, 100_000), (1, 600)])).collect();
    let cold = rig.stream(&[(2000, 9000)]);
    assert!(warm.iter().all(|&ticket| rig.backend(ticket).is_none()) && rig.backend(cold) == Some(1));
}

#[test]
fn a_busy_pool_does_not_hold_up_another() {
    let mut rig = Rig::new(2, DEFAULTS);
    (0..500).for_each(|name| _ = rig.stream_on(0, &[(name, 5000)]));
    let (running, waiting) = (rig.stream_on(1, &[(1, 90_000)]), rig.stream_on(1, &[(2, 90_000)]));
    rig.first_token(running);
    assert_eq!(rig.backend(waiting), Some(1));
}

#[test]
fn a_session_on_an_idle_backend_does_not_wait_behind_a_crowd_for_another() {
    for order in [QueueOrder::Hrrn, QueueOrder::Fcfs] {
        let mut rig = Rig::new(2, (BalancePolicy::SessionHash, order));
        let ask = |rig: &mut Rig, session, name, tokens| {
            rig.arrive(Arrival { session: Some(session), ..rig.arrival(&[(name, tokens)]) })
        };
        let crowd: Vec<_> = (0..200).map(|name| ask(&mut rig, 0, name, 5000)).collect();
        let others: Vec<_> = (1..9).map(|session| ask(&mut rig, session, 1000 + session, 600)).collect();
        let idle = rig.backend(crowd[0]).map(|busy| 1 - busy);
        assert!(others.iter().any(|&ticket| rig.backend(ticket) == idle), "{order}");
    }
}

#[test]
fn a_stream_that_is_late_holds_others_only_while_the_engine_has_a_queue() {
    for (waiting, leaves) in [(0, true), (1, false)] {
        let mut rig = Rig::new(1, DEFAULTS);
        let (_, second) = (rig.stream(&[(1, 4500)]), rig.stream(&[(2, 600)]));
        assert_eq!(rig.scheduler.deadline(), Some(SECOND));
        rig.pass(SECOND);
        report(&mut rig, &[waiting]);
        assert_eq!(rig.backend(second).is_some(), leaves);
    }
}

#[test]
fn those_that_wait_avoid_a_doubted_backend_unless_they_have_no_other() {
    let mut rig = Rig::new(2, DEFAULTS);
    let running = [rig.stream_on(0, &[(0, 9000)]), rig.stream_on(1, &[(1, 9000)])];
    let (free, bound) = (rig.stream(&[(0, 9000), (3, 9000)]), rig.stream_on(0, &[(2, 9000)]));
    let doubted = rig.ids[0];
    rig.tell(|scheduler, _| scheduler.set_degraded(doubted, true));
    running.into_iter().for_each(|ticket| rig.finish(ticket));
    assert_eq!([free, bound].map(|ticket| rig.backend(ticket)), [Some(1), Some(0)]);
}

#[test]
fn one_hit_that_was_not_foreseen_does_not_end_the_presumptions() {
    let mut rig = Rig::new(1, DEFAULTS);
    let hit = unstreamed(&mut rig, 0, 100_000);
    rig.pass(SECOND / 50);
    rig.finish(hit);
    (1..9).for_each(|name| _ = unstreamed(&mut rig, name, 10_000));
    rig.pass(SECOND / 10);
    assert_eq!(rig.sent.len(), 2);
}

#[test]
fn an_endless_flow_of_small_requests_cannot_starve_a_large_one() {
    let mut rig = Rig::new(1, DEFAULTS);
    rig.stream(&[(0, 5000)]);
    let large = rig.stream(&[(1, 200_000)]);
    let mut done = 0;
    while rig.backend(large).is_none() {
        // More come than go, so their ratios rise without end.
        (0..10).for_each(|n| _ = rig.stream(&[(10 + 10 * done + n, 1000)]));
        rig.finish(rig.sent[done as usize].0);
        done += 1;
        assert!(done <= 1 + 2 * 200 + 1, "it has waited for over twice its own work");
    }
}

#[test]
fn a_request_waits_for_at_most_twice_the_queue_that_it_joined() {
    let mut rig = Rig::new(1, DEFAULTS);
    (0..101).for_each(|name| _ = rig.stream(&[(name, 5000)]));
    let large = rig.stream(&[(1000, 100_000)]);
    let mut done = 0;
    while rig.backend(large).is_none() {
        rig.stream(&[(2000 + done, 5000)]);
        rig.finish(rig.sent[done as usize].0);
        done += 1;
    }
    assert_eq!(done, 1 + 2 * (100 + 20) + 1);
}

#[test]
fn the_queue_is_bounded_in_count_bytes_and_time() {
    let options = SchedulerOptions {
        max_requests: 2,
        max_bytes: 100,
        max_wait: 5 * SECOND,
        ..SchedulerOptions::default()
    };
    let mut rig = Rig::on_port(1, 0, options);
    let mut names = 0..;
    let mut arrive =
        |rig: &mut Rig, bytes| rig.arrive(Arrival { bytes, ..rig.arrival(&[(names.next().unwrap(), 9000)]) });
    let tickets = [1000, 60, 60, 1, 1].map(|bytes| arrive(&mut rig, bytes));
    let short = rig.stream(&[(99, 10)]);
    rig.pass(2 * SECOND);
    assert_eq!(rig.scheduler.deadline(), Some(5 * SECOND));
    rig.pass(3 * SECOND);
    let (full, expired) = (Some(&ShedReason::Full), Some(&ShedReason::Expired));
    assert_eq!(tickets.map(|ticket| rig.shed.get(&ticket)), [None, expired, full, expired, full]);
    assert!(rig.backend(short).is_some());
}

#[test]
fn those_that_wait_for_a_backend_that_goes_are_told_or_go_elsewhere() {
    let mut rig = Rig::new(2, DEFAULTS);
    let running = [rig.stream_on(0, &[(0, 9000)]), rig.stream_on(1, &[(1, 9000)])];
    let (bound, free) = (rig.stream_on(0, &[(2, 9000)]), rig.stream(&[(0, 9000), (3, 9000)]));
    let gone = rig.ids[0];
    rig.tell(|scheduler, now| scheduler.set_up(now, gone, false));
    running.into_iter().for_each(|ticket| rig.finish(ticket));
    assert_eq!((rig.shed.get(&bound), rig.backend(free)), (Some(&ShedReason::NoHealthyBackend), Some(1)));
}

#[test]
fn a_new_backend_takes_those_that_already_wait_unless_they_are_bound() {
    let mut rig = Rig::new(2, DEFAULTS);
    let (old, new) = (rig.ids[0], rig.ids[1]);
    rig.stream_on(0, &[(0, 9000)]);
    let bound = rig.arrive(Arrival { eligible: [old].into(), is_pinned: true, ..rig.arrival(&[(1, 9000)]) });
    let [first, second] = [2, 3].map(|name| rig.stream_on(0, &[(name, 9000)]));
    rig.tell(|scheduler, _| scheduler.widen(new, &[old]));
    assert_eq!([bound, first, second].map(|ticket| rig.backend(ticket)), [None, Some(1), None]);
    assert_eq!((drain(&mut rig).len(), rig.backend(bound)), (4, Some(0)));
}

#[test]
fn turning_the_queue_off_empties_it() {
    let mut rig = Rig::new(1, DEFAULTS);
    (0..50).for_each(|name| _ = rig.stream(&[(name, 9000)]));
    rig.tell(|scheduler, _| {
        scheduler.set_options(SchedulerOptions { order: QueueOrder::Off, ..SchedulerOptions::default() })
    });
    assert_eq!(rig.sent.len(), 50);
}

#[test]
fn a_reply_that_is_not_streamed_holds_others_only_for_its_prefill() {
    let mut rig = Rig::new(1, DEFAULTS);
    let (_, second) = (unstreamed(&mut rig, 1, 10_000), unstreamed(&mut rig, 2, 10_000));
    while rig.backend(second).is_none() {
        rig.pass(rig.scheduler.deadline().unwrap() - rig.now);
        report(&mut rig, &[0]);
    }
    assert!((SECOND / 4..=SECOND / 2).contains(&rig.now), "{:?}", rig.now);
}

#[test]
fn an_engine_that_is_faster_than_presumed_is_kept_busy() {
    let mut rig = Rig::new(1, DEFAULTS);
    (0..2000).for_each(|name| _ = unstreamed(&mut rig, name, 10_000));
    while let Some(deadline) = rig.scheduler.deadline() {
        rig.pass(deadline - rig.now);
        report(&mut rig, &[0]);
    }
    // At the first presumption, it would take 1,000 s.
    assert!(rig.now < 15 * SECOND && rig.sent.len() == 2000, "{:?}", rig.now);
}

#[test]
fn an_engine_that_is_slower_than_presumed_gets_no_more_until_its_own_queue_is_empty() {
    let mut rig = Rig::new(1, DEFAULTS);
    (0..50).for_each(|name| _ = unstreamed(&mut rig, name, 10_000));
    while rig.now < 60 * SECOND {
        rig.pass(rig.scheduler.deadline().unwrap() - rig.now);
        let behind_the_first = rig.sent.len() as u64 - 1;
        report(&mut rig, &[behind_the_first]);
    }
    assert!(rig.sent.len() <= 3, "{}", rig.sent.len());
}

#[test]
fn nothing_is_held_on_a_presumption_that_the_engine_cannot_correct() {
    let mut rig = Rig::new(1, DEFAULTS);
    (0..50).for_each(|name| _ = unstreamed(&mut rig, name, 10_000));
    rig.pass(SECOND / 4);
    report(&mut rig, &[]);
    assert_eq!(rig.sent.len(), 50);
}

#[test]
fn those_that_wait_follow_a_new_order() {
    let mut rig = Rig::new(1, DEFAULTS);
    let sizes = (0..20).map(|nth| 50_000 - 2000 * nth);
    let tickets: Vec<_> = (0..).zip(sizes).map(|(name, tokens)| rig.stream(&[(name, tokens)])).collect();
    rig.tell(|scheduler, _| {
        scheduler.set_options(SchedulerOptions { order: QueueOrder::Fcfs, ..SchedulerOptions::default() })
    });
    assert_eq!(drain(&mut rig), tickets);
}

#[test]
fn an_answer_that_was_not_asked_for_puts_off_no_question() {
    let asks = |has_stray_answer: bool| {
        let mut rig = Rig::new(1, DEFAULTS);
        let backend = rig.ids[0];
        rig.pass(3600 * SECOND);
        if has_stray_answer {
            rig.tell(|scheduler, now| scheduler.report_load(now, backend, &[0]));
        }
        (0..3).for_each(|name| _ = unstreamed(&mut rig, name, 50_000));
        rig.pass(SECOND);
        rig.asked.len()
    };
    assert_eq!([false, true].map(asks), [1, 1]);
}

#[test]
fn what_waits_in_other_schedulers_counts_against_the_bounds_of_later_arrivals() {
    let options = SchedulerOptions { max_requests: 5, max_bytes: 100, ..SchedulerOptions::default() };
    let mut rig = Rig::on_port(1, 0, options);
    rig.scheduler.set_waiting_elsewhere(usize::MAX, u64::MAX);
    let running = rig.stream(&[(0, 9000)]);
    assert!(rig.backend(running).is_some());
    let cases = [(4, 0, false), (4, 0, true), (0, 98, false), (0, 98, true), (0, 0, false)];
    for (name, (requests, bytes, is_shed)) in (1..).zip(cases) {
        rig.scheduler.set_waiting_elsewhere(requests, bytes);
        let ticket = rig.stream(&[(name, 9000)]);
        assert_eq!(rig.shed.get(&ticket), is_shed.then_some(&ShedReason::Full), "arrival {name}");
    }
    rig.tell(|scheduler, _| scheduler.set_waiting_elsewhere(9, 900));
    assert_eq!(rig.scheduler.waiting(), (3, 3));
}
