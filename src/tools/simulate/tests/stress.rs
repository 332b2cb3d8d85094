//! The scheduler before engines that are full or slow, and beside other replicas. All times are simulated.

use super::*;
use crate::tools::simulate::replicas::Replicas;
use crate::tools::simulate::trace::fraction;

const H100: Hardware = Hardware::H100_8B;

/// Returns requests at an even `rate`. `shape` gives the nth its session, and its tokens of prompt and of output.
fn flow(count: u64, rate: f64, streams: bool, shape: impl Fn(u64) -> (u64, u32, u32)) -> Trace {
    let request = |nth| {
        let (session, prompt_tokens, output_tokens) = shape(nth);
        let blocks = (0..u64::from(prompt_tokens / BLOCK)).map(|block| link(session, block)).collect();
        let at = Duration::from_secs_f64(nth as f64 / rate);
        Request { at, session, blocks, prompt_tokens, output_tokens, streams }
    };
    Trace::of((0..count).map(request).collect(), BLOCK).unwrap()
}

fn play_on<'t>(hardware: &[Hardware], trace: &'t Trace, options: SchedulerOptions) -> SimulationRun<'t> {
    let fleet = SimulatedFleet { backends: hardware.len(), hardware: hardware[0], block_size: BLOCK };
    let mut router = SchedulerRouter::new(options, &fleet, 0);
    fleet.run_on(hardware, &mut OpenLoop { trace, speed: 1.0 }, &mut router, false)
}

fn throughput_over_off(hardware: Hardware, trace: &Trace) -> f64 {
    let [ours, off] = [QueueOrder::Hrrn, QueueOrder::Off].map(|order| {
        Figures::of(&play_on(&[hardware], trace, SchedulerOptions { order, ..SchedulerOptions::default() }))
            .span
    });
    off / ours
}

#[test]
fn holding_for_sequences_or_memory_costs_no_throughput_and_the_bound_on_waiting_holds() {
    for hardware in [Hardware { batch: 8, ..H100 }, Hardware { cache_tokens: 8000, ..H100 }] {
        for streams in [true, false] {
            let trace = flow(300, 50.0, streams, |nth| (nth, 50, 300 + (link(1, nth) % 200) as u32));
            let ratio = throughput_over_off(hardware, &trace);
            assert!(ratio > 0.97, "{ratio}");

            let options =
                SchedulerOptions { max_wait: Duration::from_secs(2), ..SchedulerOptions::default() };
            let Figures { shed, ttft, .. } = Figures::of(&play_on(&[hardware], &trace, options));
            assert!(shed > 200 && ttft.max < 5.0, "{shed} shed, {ttft:?}");
        }
    }
}

#[test]
fn without_the_queue_an_overload_is_spread_evenly() {
    let trace = flow(1200, 30.0, false, |nth| (nth, 50, 2000));
    let options = SchedulerOptions { order: QueueOrder::Off, ..SchedulerOptions::default() };
    let Figures { imbalance, .. } =
        Figures::of(&play_on(&[Hardware { batch: 32, ..H100 }; 4], &trace, options));
    assert!(imbalance < 1.1, "{imbalance}");
}

#[test]
fn unstreamed_prompts_of_one_size_are_served_at_the_engines_rate() {
    for (factor, tokens) in [(1.0, 4000), (0.25, 1000), (0.25, 2000), (3.0, 4000)] {
        let trace = flow(3000, 500.0, false, |nth| (nth, tokens, 30));
        let ratio = throughput_over_off(H100.slowed(factor), &trace);
        assert!(ratio > 0.97, "{ratio} for {tokens} tokens");
    }
}

#[test]
fn sessions_leave_a_backend_that_is_ten_times_slower_and_equal_backends_all_serve() {
    for streams in [true, false] {
        let trace = flow(400, 4.0, streams, |nth| (nth % 40, 3000, 1500));
        let share_of_last = |factor| {
            let run = play_on(&[H100, H100, H100, H100.slowed(factor)], &trace, SchedulerOptions::default());
            run.outcomes.iter().filter(|outcome| outcome.backend == Some(3)).count() as f64 / 400.0
        };
        let shares = [10.0, 1.0].map(share_of_last);
        assert!(shares[0] < 0.04 && shares[1] > 0.2, "{shares:?}");
    }
}

#[test]
fn a_slow_backend_serves_when_the_fast_one_has_no_room() {
    let trace = flow(300, 20.0, true, |nth| (nth, 50, 300));
    let fast = Hardware { batch: 8, ..H100 };
    let run = play_on(&[fast, fast.slowed(3.0)], &trace, SchedulerOptions::default());
    let on_slow = run.outcomes.iter().filter(|outcome| outcome.backend == Some(1)).count();
    assert!((60..100).contains(&on_slow), "{on_slow}");
}

#[test]
fn three_replicas_near_saturation_do_nearly_as_well_as_one_gateway() {
    let trace = flow(800, 19.0, true, |nth| (nth, (600.0 * 50_f64.powf(fraction(link(2, nth)))) as u32, 8));
    let fleet = SimulatedFleet { backends: 4, hardware: H100, block_size: BLOCK };
    let [one, three] = [1, 3].map(|count| {
        let mut router = Replicas::new(count, SchedulerOptions::default(), &fleet, 0);
        Figures::of(&fleet.run(&mut OpenLoop { trace: &trace, speed: 1.0 }, &mut router, false))
            .end_to_end
            .mean
    });
    assert!(one > 1.0 && three < 1.2 * one, "{three} against {one}");
}
