//! Properties that hold for any events in any order.

use std::collections::BTreeSet;

use fastrand::Rng;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

/// Plays a random history, ends every request, and returns the rig with the tickets that were cancelled.
fn play(seed: u64) -> (Harness, Vec<Ticket>, BTreeSet<Ticket>) {
    let mut random = Rng::with_seed(seed);
    let mut harness = Harness::on_port(4, 0, options(&mut random));
    let (mut tickets, mut cancelled) = (Vec::new(), BTreeSet::new());
    for _ in 0..400 {
        let recent = tickets.iter().rev().nth(random.usize(..30)).copied();
        let (ids, backend) = (harness.ids.clone(), harness.ids[random.usize(..4)]);
        match (random.u8(..41), recent) {
            (0..14, _) => {
                let parts: Vec<_> =
                    (0..random.u8(..4)).map(|_| random.u64(..4)).map(|n| (n, 100 << (2 * n))).collect();
                let eligible = ids[random.usize(..2)..random.usize(1..=4)].into();
                let (streams, session) = (random.bool(), random.bool().then(|| random.u64(..9)));
                tickets.push(harness.arrive(Arrival {
                    tenant: tenant(&mut random),
                    max_output: [None, Some(0), Some(9000), Some(u64::MAX)][random.usize(..4)],
                    eligible,
                    streams,
                    session,
                    sequences: random.u64(..4),
                    bytes: random.u64(..9),
                    ..harness.arrival(&parts)
                }));
            }
            (14..20, Some(ticket)) => harness.first_token(ticket),
            (20..30, Some(ticket)) => {
                if harness.placement(ticket).is_none() && !harness.shed.contains_key(&ticket) {
                    cancelled.insert(ticket);
                }
                let mut count =
                    || [None, Some(0), Some(random.u64(..9000)), Some(u64::MAX)][random.usize(..4)];
                let ending = count().map_or(RequestEnd::Unserved, |_| RequestEnd::Served {
                    prompt: count(),
                    cached: count(),
                    output: count(),
                });
                harness.call(|scheduler, now| scheduler.finish(now, ticket, ending));
            }
            (30, _) => harness.call(|scheduler, now| scheduler.set_up(now, backend, random.u8(..3) > 0)),
            (31, _) => harness.call(|scheduler, now| scheduler.set_backends(now, &ids[random.usize(..2)..])),
            (32, _) => harness.call(|scheduler, _| {
                scheduler.observed(backend, random.usize(..3), Some(random.u64(..40_000)), random.bool());
                let (sequences, kv_tokens) = (Some(random.u64(..9)), Some(random.u64(..40_000)));
                scheduler.set_capacity(backend, Capacity { sequences, kv_tokens });
            }),
            (33, _) => harness.call(|scheduler, _| scheduler.set_options(options(&mut random))),
            (34..37, _) => {
                for backend in std::mem::take(&mut harness.load_reads) {
                    let loads: Vec<_> = (0..random.u8(..3))
                        .map(|_| EngineLoad {
                            running: random.u64(..9),
                            waiting: random.u64(..4),
                            generated: Some(random.u64(..)),
                            memory: random.bool().then(|| random.f64()),
                        })
                        .collect();
                    harness.call(|scheduler, now| scheduler.report_load(now, backend, Some(&loads)));
                }
            }
            (37, _) => harness.call(|scheduler, _| {
                if let Some(cache) = scheduler.take_prefix_indexes(backend) {
                    scheduler.restore_prefix_indexes(ids[random.usize(..4)], cache);
                }
            }),
            (38, _) => harness.call(|scheduler, now| {
                scheduler.set_rival(now, ReplicaId(random.u128(1..4)), &ids[..random.usize(..4)])
            }),
            (39, _) if random.bool() => {
                harness.call(|scheduler, _| scheduler.displace(KeyId(random.u64(..4))));
            }
            _ => harness.advance(Duration::from_millis(random.u64(..500))),
        }
        assert!(harness.scheduler.deadline().is_none_or(|deadline| deadline > harness.now));
    }
    for rival in 1..4 {
        harness.call(|scheduler, now| scheduler.set_rival(now, ReplicaId(rival), &[]));
    }
    // Those that still wait must leave without being cancelled, and without the help of time.
    let ids = harness.ids.clone();
    harness.call(|scheduler, now| scheduler.set_backends(now, &ids));
    for &id in ids.iter() {
        harness.call(|scheduler, now| scheduler.set_up(now, id, true));
    }
    let mut done = 0;
    while let Some(&(ticket, _)) = harness.sent.get(done) {
        harness.finish(ticket);
        done += 1;
    }
    (harness, tickets, cancelled)
}

fn tenant(random: &mut Rng) -> Tenant {
    let key = random.u64(..4);
    Tenant {
        key: KeyId(key),
        scope: random.u64(..2),
        priority: (key / 2) as i32,
        weight: [0.001, 1.0, 1e6][random.usize(..3)],
        outranked_by: (key < 2).into(),
        has_equals: true,
    }
}

fn options(random: &mut Rng) -> SchedulerOptions {
    SchedulerOptions {
        max_pause: Duration::from_secs(1),
        policy: [
            BalancePolicy::Prefix,
            BalancePolicy::RoundRobin,
            BalancePolicy::LeastRequests,
            BalancePolicy::SessionHash,
        ][random.usize(..8).saturating_sub(4)],
        order: [QueueOrder::Hrrn, QueueOrder::Fcfs, QueueOrder::Off][random.usize(..6).saturating_sub(3)],
        max_requests: random.usize(1..60),
        max_bytes: random.u64(..400),
        max_wait: Duration::from_secs(random.u64(1..9)),
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 128, ..ProptestConfig::default() })]

    #[test]
    fn every_request_leaves_once_and_load_returns_to_zero(seed: u64) {
        let (harness, tickets, cancelled) = play(seed);
        let mut left: Vec<_> = harness.sent.iter().map(|sent| sent.0).chain(harness.shed.keys().copied()).chain(cancelled).collect();
        left.sort();
        prop_assert_eq!(left, tickets);
        prop_assert!(harness.is_idle());
    }

    #[test]
    fn a_seed_repeats_a_run(seed: u64) {
        let ((one, ..), (other, ..)) = (play(seed), play(seed));
        prop_assert_eq!((one.sent, one.shed), (other.sent, other.shed));
    }
}
