//! Tests of when requests leave the queue.

use super::*;

const SECOND: Duration = Duration::from_secs(1);

/// Prefills what was sent, one after another, and returns the order.
fn drain(harness: &mut Harness) -> Vec<Ticket> {
    let mut done = Vec::new();
    while let Some(&(ticket, _)) = harness.sent.get(done.len()) {
        harness.finish(ticket);
        done.push(ticket);
    }
    assert!(harness.is_idle());
    done
}

fn unstreamed(harness: &mut Harness, name: u64, tokens: u64) -> Ticket {
    harness.arrive(Arrival { streams: false, ..harness.arrival(&[(name, tokens)]) })
}

fn report(harness: &mut Harness, waiting: &[u64]) {
    for backend in std::mem::take(&mut harness.load_reads) {
        let open = harness.sent.len() as u64;
        let load = |&waiting| EngineLoad { running: open - waiting, waiting, ..EngineLoad::default() };
        harness.call(|scheduler, now| {
            scheduler.report_load(now, backend, Some(&Vec::from_iter(waiting.iter().map(load))))
        });
    }
}

#[test]
fn hrrn_lets_the_small_go_first_and_fcfs_the_early() {
    for (order, expected) in [(QueueOrder::Hrrn, [0, 3, 4, 2, 1]), (QueueOrder::Fcfs, [0, 1, 2, 3, 4])] {
        let mut harness = Harness::new(1, (BalancePolicy::Prefix, order));
        let sizes = [9000, 50_000, 20_000, 5000, 5000];
        let tickets: Vec<_> =
            (0..).zip(sizes).map(|(name, tokens)| harness.stream(&[(name, tokens)])).collect();
        assert_eq!((harness.sent.len(), harness.scheduler.waiting()), (1, (4, 4)));
        assert_eq!(drain(&mut harness), expected.map(|n| tickets[n]));
    }
}

#[test]
fn cached_short_and_idle_cases_never_wait() {
    let mut harness = Harness::new(1, DEFAULTS);
    let idle = harness.stream(&[(1, 100_000)]);
    let cold = harness.stream(&[(2, 5000)]);
    let (cached, short) = (harness.stream(&[(1, 100_000), (3, 200)]), harness.stream(&[(4, 500)]));
    assert_eq!(
        [idle, cold, cached, short].map(|ticket| harness.backend(ticket)),
        [Some(0), None, Some(0), Some(0)]
    );
}

#[test]
fn a_request_leaves_as_soon_as_another_has_cached_its_prompt() {
    let mut harness = Harness::new(1, DEFAULTS);
    let (running, first, twin) =
        (harness.stream(&[(1, 9000)]), harness.stream(&[(2, 9000)]), harness.stream(&[(2, 9000)]));
    harness.first_token(running);
    assert!(harness.backend(first).is_some() && harness.placement(twin).unwrap().predicted(None) == 8999);
}

#[test]
fn the_backend_is_chosen_on_leaving() {
    for freed in 0..2 {
        let mut harness = Harness::new(2, DEFAULTS);
        let running = [harness.stream_on(0, &[(0, 9000)]), harness.stream_on(1, &[(1, 30_000)])];
        let waiting = harness.stream(&[(2, 9000)]);
        harness.advance(SECOND);
        harness.first_token(running[freed]);
        assert_eq!(
            (harness.backend(waiting), harness.placement(waiting).unwrap().waited),
            (Some(freed), SECOND)
        );
    }
}

#[test]
fn a_long_conversation_waits_for_its_cache_and_leaves_the_idle_backend_to_others() {
    let mut harness = Harness::new(2, DEFAULTS);
    for name in 0..200 {
        harness.scheduler.observed(harness.ids[0], 1, Some(u64::MAX), false);
        let first = harness.stream_on(0, &[(name, 100_000)]);
        harness.finish(first);
    }
    harness.stream_on(0, &[(1000, 9000)]);
    let warm: Vec<_> = (0..200).map(|name| harness.stream(&[(name, 100_000), (1, 600)])).collect();
    let cold = harness.stream(&[(2000, 9000)]);
    assert!(warm.iter().all(|&ticket| harness.backend(ticket).is_none()) && harness.backend(cold) == Some(1));
}

#[test]
fn a_busy_pool_does_not_hold_up_another() {
    let mut harness = Harness::new(2, DEFAULTS);
    for name in 0..500 {
        harness.stream_on(0, &[(name, 5000)]);
    }
    let (running, waiting) = (harness.stream_on(1, &[(1, 90_000)]), harness.stream_on(1, &[(2, 90_000)]));
    harness.first_token(running);
    assert_eq!(harness.backend(waiting), Some(1));
}

#[test]
fn a_session_on_an_idle_backend_does_not_wait_behind_a_crowd_for_another() {
    for order in [QueueOrder::Hrrn, QueueOrder::Fcfs] {
        let mut harness = Harness::new(2, (BalancePolicy::SessionHash, order));
        let ask = |harness: &mut Harness, session, name, tokens| {
            harness.arrive(Arrival { session: Some(session), ..harness.arrival(&[(name, tokens)]) })
        };
        let crowd: Vec<_> = (0..200).map(|name| ask(&mut harness, 0, name, 5000)).collect();
        let others: Vec<_> = (1..9).map(|session| ask(&mut harness, session, 1000 + session, 600)).collect();
        let idle = harness.backend(crowd[0]).map(|busy| 1 - busy);
        assert!(others.iter().any(|&ticket| harness.backend(ticket) == idle), "{order}");
    }
}

#[test]
fn a_stream_that_is_late_holds_others_only_while_the_engine_has_a_queue() {
    for (waiting, leaves) in [(0, true), (1, false)] {
        let mut harness = Harness::new(1, DEFAULTS);
        let (_, second) = (harness.stream(&[(1, 4500)]), harness.stream(&[(2, 600)]));
        harness.advance(SECOND / 2);
        report(&mut harness, &[0]);
        assert_eq!(harness.backend(second), None);
        harness.advance(SECOND / 2);
        report(&mut harness, &[waiting]);
        assert_eq!(harness.backend(second).is_some(), leaves);
    }
}

#[test]
fn those_that_wait_avoid_a_degraded_backend_unless_they_have_no_other() {
    let mut harness = Harness::new(2, DEFAULTS);
    let running = [harness.stream_on(0, &[(0, 9000)]), harness.stream_on(1, &[(1, 9000)])];
    let (free, pinned) = (harness.stream(&[(0, 9000), (3, 9000)]), harness.stream_on(0, &[(2, 9000)]));
    let degraded = harness.ids[0];
    harness.call(|scheduler, _| scheduler.set_degraded(degraded, true));
    for ticket in running {
        harness.finish(ticket);
    }
    assert_eq!([free, pinned].map(|ticket| harness.backend(ticket)), [Some(1), Some(0)]);
}

#[test]
fn one_hit_that_was_not_foreseen_does_not_end_the_presumptions() {
    let mut harness = Harness::new(1, DEFAULTS);
    let hit = unstreamed(&mut harness, 0, 100_000);
    harness.advance(SECOND / 50);
    harness.finish(hit);
    for name in 1..9 {
        unstreamed(&mut harness, name, 10_000);
    }
    harness.advance(SECOND / 10);
    assert_eq!(harness.sent.len(), 2);
}

#[test]
fn an_endless_flow_of_small_requests_cannot_starve_a_large_one() {
    let mut harness = Harness::new(1, DEFAULTS);
    harness.stream(&[(0, 5000)]);
    let large = harness.stream(&[(1, 200_000)]);
    let mut done = 0;
    while harness.backend(large).is_none() {
        // More come than go, so their ratios rise without end.
        for n in 0..10 {
            harness.stream(&[(10 + 10 * done + n, 1000)]);
        }
        harness.finish(harness.sent[done as usize].0);
        done += 1;
        assert!(done <= 1 + 2 * 200 + 1, "it has waited for over twice its own work");
    }
}

#[test]
fn a_request_waits_for_at_most_a_quarter_more_than_the_queue_that_it_joined_and_twice_its_own_work() {
    let mut harness = Harness::new(1, DEFAULTS);
    for name in 0..101 {
        harness.stream(&[(name, 5000)]);
    }
    let large = harness.stream(&[(1000, 100_000)]);
    let mut done = 0;
    while harness.backend(large).is_none() {
        harness.stream(&[(2000 + done, 5000)]);
        harness.finish(harness.sent[done as usize].0);
        done += 1;
    }
    assert_eq!(done, 1 + 125 + 2 * 20);
}

#[test]
fn the_queue_is_bounded_in_count_bytes_and_time() {
    let options = SchedulerOptions {
        max_requests: 2,
        max_bytes: 100,
        max_wait: 5 * SECOND,
        ..SchedulerOptions::default()
    };
    let mut harness = Harness::on_port(1, 0, options);
    let mut names = 0..;
    let mut arrive = |harness: &mut Harness, bytes| {
        harness.arrive(Arrival { bytes, ..harness.arrival(&[(names.next().unwrap(), 9000)]) })
    };
    let tickets = [1000, 60, 60, 1, 1].map(|bytes| arrive(&mut harness, bytes));
    let short = harness.stream(&[(99, 10)]);
    harness.advance(2 * SECOND);
    assert_eq!(harness.scheduler.deadline(), Some(5 * SECOND));
    harness.advance(3 * SECOND);
    let (full, expired) = (Some(&ShedReason::Full), Some(&ShedReason::Expired));
    assert_eq!(tickets.map(|ticket| harness.shed.get(&ticket)), [None, expired, full, expired, full]);
    assert!(harness.backend(short).is_some());
}

#[test]
fn retries_leave_first_and_then_requeued_requests_and_a_full_queue_sheds_neither() {
    let mut harness =
        Harness::on_port(1, 0, SchedulerOptions { max_requests: 1, ..SchedulerOptions::default() });
    let running = harness.stream(&[(0, 9000)]);
    let [new, requeued, retry] = [(1, Precedence::New), (2, Precedence::Requeued), (3, Precedence::Retry)]
        .map(|(name, precedence)| harness.arrive(Arrival { precedence, ..harness.arrival(&[(name, 9000)]) }));
    for (ends, next) in [(running, retry), (retry, requeued), (requeued, new)] {
        assert_eq!(harness.backend(next), None);
        harness.finish(ends);
        assert_eq!(harness.backend(next), Some(0));
    }
}

#[test]
fn those_that_wait_for_a_backend_that_goes_are_told_or_go_elsewhere() {
    let mut harness = Harness::new(2, DEFAULTS);
    let running = [harness.stream_on(0, &[(0, 9000)]), harness.stream_on(1, &[(1, 9000)])];
    let (pinned, free) = (harness.stream_on(0, &[(2, 9000)]), harness.stream(&[(0, 9000), (3, 9000)]));
    let gone = harness.ids[0];
    harness.call(|scheduler, now| scheduler.set_up(now, gone, false));
    for ticket in running {
        harness.finish(ticket);
    }
    assert_eq!(
        (harness.shed.get(&pinned), harness.backend(free)),
        (Some(&ShedReason::NoHealthyBackend), Some(1))
    );
}

#[test]
fn a_new_backend_takes_those_that_already_wait_unless_they_are_pinned() {
    let mut harness = Harness::new(2, DEFAULTS);
    let (old, new) = (harness.ids[0], harness.ids[1]);
    harness.stream_on(0, &[(0, 9000)]);
    let pinned =
        harness.arrive(Arrival { eligible: [old].into(), is_pinned: true, ..harness.arrival(&[(1, 9000)]) });
    let [first, second] = [2, 3].map(|name| harness.stream_on(0, &[(name, 9000)]));
    harness.call(|scheduler, _| scheduler.widen(new, &[old]));
    assert_eq!([pinned, first, second].map(|ticket| harness.backend(ticket)), [None, Some(1), None]);
    assert_eq!((drain(&mut harness).len(), harness.backend(pinned)), (4, Some(0)));
}

#[test]
fn turning_the_queue_off_empties_it() {
    let mut harness = Harness::new(1, DEFAULTS);
    for name in 0..50 {
        harness.stream(&[(name, 9000)]);
    }
    harness.call(|scheduler, _| {
        scheduler.set_options(SchedulerOptions { order: QueueOrder::Off, ..SchedulerOptions::default() })
    });
    assert_eq!(harness.sent.len(), 50);
}

#[test]
fn a_reply_that_is_not_streamed_holds_others_only_for_its_prefill() {
    let mut harness = Harness::new(1, DEFAULTS);
    let (_, second) = (unstreamed(&mut harness, 1, 10_000), unstreamed(&mut harness, 2, 10_000));
    while harness.backend(second).is_none() {
        harness.advance(harness.scheduler.deadline().unwrap() - harness.now);
        report(&mut harness, &[0]);
    }
    assert!((SECOND / 4..=SECOND / 2).contains(&harness.now), "{:?}", harness.now);
}

#[test]
fn an_engine_that_is_faster_than_presumed_is_kept_busy() {
    let mut harness = Harness::new(1, DEFAULTS);
    for name in 0..2000 {
        unstreamed(&mut harness, name, 10_000);
    }
    while let Some(deadline) = harness.scheduler.deadline() {
        harness.advance(deadline - harness.now);
        report(&mut harness, &[0]);
    }
    // At the first presumption, it would take 1,000 s.
    assert!(harness.now < 15 * SECOND && harness.sent.len() == 2000, "{:?}", harness.now);
}

#[test]
fn an_engine_that_is_slower_than_presumed_gets_no_more_until_its_own_queue_is_empty() {
    let mut harness = Harness::new(1, DEFAULTS);
    for name in 0..50 {
        unstreamed(&mut harness, name, 10_000);
    }
    while harness.now < 60 * SECOND {
        harness.advance(harness.scheduler.deadline().unwrap() - harness.now);
        let behind_the_first = harness.sent.len() as u64 - 1;
        report(&mut harness, &[behind_the_first]);
    }
    assert!(harness.sent.len() <= 3, "{}", harness.sent.len());
}

#[test]
fn nothing_is_held_on_a_presumption_that_the_engine_cannot_correct() {
    let mut harness = Harness::new(1, DEFAULTS);
    for name in 0..50 {
        unstreamed(&mut harness, name, 10_000);
    }
    harness.advance(SECOND / 4);
    report(&mut harness, &[]);
    assert_eq!(harness.sent.len(), 50);
}

#[test]
fn those_that_wait_follow_a_new_order() {
    let mut harness = Harness::new(1, DEFAULTS);
    let sizes = (0..20).map(|nth| 50_000 - 2000 * nth);
    let tickets: Vec<_> = (0..).zip(sizes).map(|(name, tokens)| harness.stream(&[(name, tokens)])).collect();
    harness.call(|scheduler, _| {
        scheduler.set_options(SchedulerOptions { order: QueueOrder::Fcfs, ..SchedulerOptions::default() })
    });
    assert_eq!(drain(&mut harness), tickets);
}

#[test]
fn an_answer_that_was_not_asked_for_puts_off_no_question() {
    let asks = |has_unasked_answer: bool| {
        let mut harness = Harness::new(1, DEFAULTS);
        let backend = harness.ids[0];
        harness.advance(3600 * SECOND);
        if has_unasked_answer {
            harness
                .call(|scheduler, now| scheduler.report_load(now, backend, Some(&[EngineLoad::default()])));
        }
        for name in 0..3 {
            unstreamed(&mut harness, name, 50_000);
        }
        harness.advance(SECOND);
        harness.load_reads.len()
    };
    assert_eq!([false, true].map(asks), [1, 1]);
}

#[test]
fn what_waits_in_other_schedulers_counts_against_the_bounds_of_later_arrivals() {
    let options = SchedulerOptions { max_requests: 5, max_bytes: 100, ..SchedulerOptions::default() };
    let mut harness = Harness::on_port(1, 0, options);
    harness.scheduler.set_waiting_elsewhere(usize::MAX, u64::MAX);
    let running = harness.stream(&[(0, 9000)]);
    assert!(harness.backend(running).is_some());
    let cases = [(4, 0, false), (4, 0, true), (0, 98, false), (0, 98, true), (0, 0, false)];
    for (name, (requests, bytes, is_shed)) in (1..).zip(cases) {
        harness.scheduler.set_waiting_elsewhere(requests, bytes);
        let ticket = harness.stream(&[(name, 9000)]);
        assert_eq!(harness.shed.get(&ticket), is_shed.then_some(&ShedReason::Full), "arrival {name}");
    }
    harness.call(|scheduler, _| scheduler.set_waiting_elsewhere(9, 900));
    assert_eq!(harness.scheduler.waiting(), (3, 3));
}
