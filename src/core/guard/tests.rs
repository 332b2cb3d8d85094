//! Seeded simulations. `cargo test --lib core::guard -- --nocapture` prints their figures.

use fastrand::Rng;

use super::observation::{ObservedScore, Place, hash};
use super::unit_table::MAX_UNITS;
use super::*;
use crate::core::config::Config;
use crate::core::config::tests::parse;

const ARMS: [&str; 2] = ["control", "new"];
const BOTH: &str = "error = 'lower', thumbs_up = 'higher'";

struct Run<'c> {
    experiment: &'c Experiment,
    evidence: Evidence,
    requests: u64,
}

fn guarded(guards: &str) -> Config {
    let arms = "arms.control.force.top_k = 1\narms.new.force.top_k = 2";
    parse(&format!("[experiments.e]\nunit = ['key']\nguard = {{ {guards} }}\n{arms}")).unwrap()
}

fn score(id: u64, metric: &str, value: f64) -> ObservedScore {
    let time = Timestamp::UNIX_EPOCH;
    ObservedScore {
        time,
        id,
        key: 0,
        scores_others: false,
        metric: metric.into(),
        value,
        was_posted_here: true,
    }
}

impl<'c> Run<'c> {
    fn of(config: &'c Config) -> Self {
        let mut evidence = Evidence::default();
        evidence.configure(&config.experiments, Stops::NONE);
        Self { experiment: &config.experiments[0], evidence, requests: 0 }
    }

    fn next_request(&mut self, arm: usize, unit: u64, values: &[(BuiltInMetric, f64)]) -> ObservedRequest {
        self.requests += 1;
        let place =
            Place { arm: ArmId::of("e", &self.experiment.phase, ARMS[arm]), unit: hash(&unit.to_string()) };
        ObservedRequest {
            time: Timestamp::UNIX_EPOCH,
            id: self.requests,
            aliases: Vec::new(),
            key: 0,
            places: vec![place],
            values: values.iter().map(|&(metric, value)| (metric, WeightedSum::one(value))).collect(),
        }
    }

    fn request(&mut self, arm: usize, unit: u64, values: &[(BuiltInMetric, f64)]) {
        let request = self.next_request(arm, unit, values);
        self.evidence.add(Observation::Request(request));
    }

    fn thumb(&mut self, arm: usize, unit: u64, is_up: bool) {
        self.request(arm, unit, &[(BuiltInMetric::Error, 0.0)]);
        self.evidence.add(Observation::Score(score(self.requests, "thumbs_up", is_up.into())));
    }

    fn status(&mut self) -> ArmStatus {
        let readings = self.evidence.readings(self.experiment);
        readings.iter().filter_map(|reading| Some(reading.harm("control")?.0)).max().unwrap_or_default()
    }

    fn units_and_mean(&mut self) -> (u64, Option<f64>) {
        let reading = self.evidence.readings(self.experiment).pop().unwrap();
        (reading.units, reading.mean)
    }
}

/// Returns whether a test that is read after every unit ever finds the arm worse, up to `units`.
fn ever_stops(
    rng: &mut Rng,
    units: u64,
    new_share: f64,
    shape: MetricShape,
    draw: fn(&mut Rng) -> f64,
) -> bool {
    let mut samples = [RunningStats::default(); 2];
    (1..=units).any(|unit| {
        samples[usize::from(rng.f64() < new_share)].add(draw(rng));
        // Late on, a few more units hardly move the means.
        unit % (1 + unit / 200) == 0
            && samples[1].minus(&samples[0], shape, Confidence::GUARD).is_ok_and(|it| it.interval.low > 0.0)
    })
}

#[test]
fn a_harmless_arm_is_seldom_stopped_however_long_it_runs() {
    type Draw = fn(&mut Rng) -> f64;
    let cases: [(&str, u64, u64, f64, MetricShape, Draw); _] = [
        ("60%", 2000, 5000, 0.5, MetricShape::Share, |rng| (rng.f64() < 0.6).into()),
        ("2% in a twentieth of the units", 1000, 10_000, 0.05, MetricShape::Share, |rng| {
            (rng.f64() < 0.02).into()
        }),
        ("95% in a twentieth of the units", 1000, 10_000, 0.05, MetricShape::Share, |rng| {
            (rng.f64() < 0.95).into()
        }),
        ("long-tailed times", 1000, 5000, 0.5, MetricShape::Unbounded, |rng| (1.0 - rng.f64()).ln().powi(2)),
    ];
    for (name, runs, units, new_share, shape, draw) in cases {
        let stopped =
            (0..runs).filter(|&seed| ever_stops(&mut Rng::with_seed(seed), units, new_share, shape, draw));
        let stopped = stopped.count() as u64;
        println!("harmless, {name}, up to {units} units: stopped in {stopped} of {runs}");
        assert!(stopped * 100 < runs, "{name}");
    }
}

/// Coins are thrown 64 at a time, and a full table is modelled: while the units grow by a 64th, a 64th of it is replaced.
#[test]
fn a_harmless_arm_is_seldom_stopped_among_a_billion_units() {
    const PART: u64 = MAX_UNITS as u64 / 64;
    let heads = |rng: &mut Rng, coins: u64| {
        let throw = |done: u64| u64::from((rng.u64(..) >> 64_u64.saturating_sub(coins - done)).count_ones());
        (0..coins).step_by(64).map(throw).sum::<u64>()
    };
    let is_worse = |[baseline, arm]: [u64; 2], units: u64| {
        let [baseline, arm] = [baseline, arm].map(|yes| RunningStats::of_answers(yes, units));
        arm.minus(&baseline, MetricShape::Share, Confidence::GUARD).is_ok_and(|it| it.interval.high < 0.0)
    };
    let stops = |&seed: &u64| {
        let (mut rng, mut parts, mut sums, mut units) = (Rng::with_seed(seed), [[0; 64]; 2], [0; 2], 0);
        while units < MAX_UNITS as u64 {
            let more = (1 + units / 100).min(PART - units % PART);
            for arm in 0..2 {
                let yes = heads(&mut rng, more);
                parts[arm][(units / PART) as usize] += yes;
                sums[arm] += yes;
            }
            units += more;
            if is_worse(sums, units) {
                return true;
            }
        }
        let replacements = 64.0 * (1e9 / 2.0 / MAX_UNITS as f64).ln();
        (0..replacements as u64).any(|_| {
            for arm in 0..2 {
                let yes = heads(&mut rng, PART);
                sums[arm] = sums[arm] + yes - std::mem::replace(&mut parts[arm][rng.usize(..64)], yes);
            }
            is_worse(sums, units)
        })
    };
    let stopped = (0..5000).filter(stops).count();
    println!("harmless, 50%, up to a billion units: stopped in {stopped} of 5000");
    assert!(stopped < 50);
}

#[test]
fn users_who_come_back_again_and_again_stop_no_harmless_arm() {
    let config = guarded(BOTH);
    let stops = |&seed: &u64| {
        let (mut rng, mut run) = (Rng::with_seed(seed), Run::of(&config));
        let users = Vec::from_iter((0..200).map(|_| (rng.usize(..2), rng.f64())));
        (0..40).any(|_| {
            for _ in 0..25 {
                // A few users send most of the requests, and each has a mood of their own.
                let user = (rng.f64().powi(3) * 200.0) as usize;
                run.thumb(users[user].0, user as u64, rng.f64() < users[user].1);
            }
            run.status() == ArmStatus::Stopped
        })
    };
    let stopped = (0..300).filter(stops).count();
    println!("harmless, returning users: stopped in {stopped} of 300");
    assert!(stopped < 3);
}

#[test]
fn thirty_percent_against_sixty_is_stopped_within_300_scored_units() {
    for guards in ["thumbs_up = 'higher'", BOTH] {
        let config = guarded(guards);
        let units_until_stop = |seed| {
            let (mut rng, mut run) = (Rng::with_seed(seed), Run::of(&config));
            let stops_at = |&unit: &u64| {
                let arm = rng.usize(..2);
                run.thumb(arm, unit, rng.f64() < [0.6, 0.3][arm]);
                unit % 5 == 0 && run.status() == ArmStatus::Stopped
            };
            (1..=2000).find(stops_at).unwrap()
        };
        let mut units = Vec::from_iter((0..500).map(units_until_stop));
        units.sort_unstable();
        let in_time = units.iter().filter(|&&units| units <= 300).count();
        println!(
            "{guards}: {in_time} of 500 within 300 units; median {}, longest {}",
            units[250], units[499]
        );
        assert!(in_time >= 475);
    }
}

#[test]
fn a_direction_a_margin_and_warn_only_decide_what_harm_leads_to() {
    for (guard, expected) in [
        ("'lower'", ArmStatus::Stopped),
        ("'higher'", ArmStatus::Running),
        ("{ better = 'lower', margin = 0.1 }", ArmStatus::Stopped),
        ("{ better = 'lower', margin = 0.25 }", ArmStatus::Running),
        ("{ better = 'lower', warn_only = true }", ArmStatus::Warned),
    ] {
        let config = guarded(&format!("error = {guard}"));
        let mut run = Run::of(&config);
        for unit in 0..2000 {
            run.request(unit as usize % 2, unit, &[(BuiltInMetric::Error, (unit % 8 == 1).into())]);
        }
        assert_eq!(run.status(), expected, "{guard}");
    }
}

#[test]
fn a_score_counts_once_by_any_id_in_any_order_and_only_from_a_key_that_may_give_it() {
    let config = guarded("thumbs_up = 'higher'");
    let mut run = Run::of(&config);
    let request = ObservedRequest { aliases: vec![77], key: 5, ..run.next_request(1, 1, &[]) };
    let own = |id, value| ObservedScore { key: 5, ..score(id, "thumbs_up", value) };
    assert!(run.evidence.add(Observation::Score(own(77, 0.25))).is_empty());
    assert_eq!(run.evidence.add(Observation::Request(request.clone())).len(), 1);
    run.evidence.add(Observation::Request(request));
    assert_eq!(run.units_and_mean(), (1, Some(0.25)));

    // Another key's request takes the same id of the client's choice, and that key scores both ids.
    let other = ObservedRequest { aliases: vec![77], ..run.next_request(0, 2, &[]) };
    run.evidence.add(Observation::Request(other));
    run.evidence.add(Observation::Score(own(77, 0.5)));
    for id in [1, 77] {
        run.evidence.add(Observation::Score(score(id, "thumbs_up", 0.0)));
    }
    assert_eq!(run.units_and_mean(), (1, Some(0.5)));
    run.evidence.add(Observation::Score(ObservedScore { scores_others: true, ..score(1, "thumbs_up", 1.0) }));
    assert_eq!(run.units_and_mean(), (1, Some(1.0)));
}

#[test]
fn evidence_outlasts_a_reload_but_not_a_lift() {
    let config = guarded("thumbs_up = 'higher'");
    let mut run = Run::of(&config);
    (0..200).for_each(|unit| run.thumb(unit as usize % 2, unit, unit % 2 == 0));
    run.evidence.configure(&guarded(BOTH).experiments, Stops::NONE);
    assert_eq!(run.status(), ArmStatus::Stopped);
    let mut stops = Stops::default();
    let lift =
        stops.changed("e", "new", ArmStatus::Running, String::new(), Timestamp::from_second(1).unwrap());
    stops.merge("e=new", lift);
    run.evidence.configure(&config.experiments, &stops);
    // This request is from before the lift too.
    run.thumb(1, 1, false);
    assert_eq!(run.units_and_mean(), (0, None));
}

#[test]
fn a_full_table_holds_the_same_units_in_any_order() {
    let sample_of = |units: &mut dyn Iterator<Item = u64>| {
        let mut table = UnitTable::new(0);
        units.for_each(|unit| table.add(hash(&unit.to_string()), WeightedSum::one(unit as f64)));
        (table.sample().units, table.sample().mean)
    };
    let (units, mean) = sample_of(&mut (0..100_000));
    assert_eq!((units, mean), sample_of(&mut (0..100_000).rev().chain(0..100_000)));
    assert!(units == MAX_UNITS as u64 && (mean - 50_000.0).abs() < 500.0, "{mean}");
}

#[test]
fn a_guard_whose_metric_never_comes_is_named_with_what_came_instead() {
    let config = guarded("error = 'lower', thumbs = 'higher'");
    let mut run = Run::of(&config);
    (1..REQUESTS_WITHOUT_DATA).for_each(|unit| run.thumb(0, unit, true));
    assert!(run.evidence.guards_without_data(run.experiment).is_empty());
    run.thumb(1, 0, true);
    let [said] = &run.evidence.guards_without_data(run.experiment)[..] else { panic!() };
    assert!(said.contains("`thumbs`") && said.ends_with("only as thumbs_up"), "{said}");
}
