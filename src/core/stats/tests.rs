//! Seeded simulations. `cargo test --lib core::stats -- --nocapture` prints their figures.

use fastrand::Rng;
use serde::Deserialize;

use super::*;
use crate::core::metric::WeightedSum;
use crate::tools::report::{ExperimentReport, LogAggregator};

#[derive(Deserialize)]
struct SciPy {
    means: Vec<Means>,
    ratios: Vec<Ratio>,
}

#[derive(Deserialize)]
struct Means {
    share: bool,
    arm: Vec<f64>,
    baseline: Vec<f64>,
    interval: [f64; 2],
    difference: [f64; 2],
    detectable: f64,
}

#[derive(Deserialize)]
struct Ratio {
    arms: Vec<(u64, f64)>,
    p_value: f64,
}

fn sample(values: impl IntoIterator<Item = f64>) -> RunningStats {
    values.into_iter().collect()
}

fn normal(rng: &mut Rng) -> f64 {
    (-2.0 * (1.0 - rng.f64()).ln()).sqrt() * (std::f64::consts::TAU * rng.f64()).cos()
}

/// Draws from a log-normal distribution with mean 1.
fn log_normal(rng: &mut Rng, sigma: f64) -> f64 {
    (sigma * normal(rng) - sigma * sigma / 2.0).exp()
}

/// An interval that is withheld claims nothing.
fn misses(interval: Result<ConfidenceInterval, NoInterval>, truth: f64) -> bool {
    interval.is_ok_and(|ConfidenceInterval { low, high }| truth < low || high < truth)
}

fn share_of_runs(what: &str, runs: u64, mut run: impl FnMut(&mut Rng) -> bool) -> f64 {
    let hits = (0..runs).filter(|&seed| run(&mut Rng::with_seed(seed))).count();
    println!("{what}: {hits} of {runs}");
    hits as f64 / runs as f64
}

#[test]
fn the_statistics_agree_with_scipy() {
    let scipy: SciPy = serde_json::from_str(include_str!("../../../tests/report/scipy.json")).unwrap();
    assert!(!scipy.means.is_empty() && !scipy.ratios.is_empty());
    for case in scipy.means {
        let shape = if case.share { MetricShape::Share } else { MetricShape::Unbounded };
        let arm = sample(case.arm);
        let baseline = sample(case.baseline);
        let own = arm.interval(shape).unwrap();
        let versus = arm.minus(&baseline, shape, Confidence::REPORT).unwrap();
        let [low, high] = case.difference.map(|end| if case.share { end.clamp(-1.0, 1.0) } else { end });
        let ours = [own.low, own.high, versus.interval.low, versus.interval.high, versus.detectable];
        let theirs = [case.interval[0], case.interval[1], low, high, case.detectable];
        assert!(ours.iter().zip(theirs).all(|(a, b)| (a - b).abs() < 1e-6), "{ours:?} {theirs:?}");
    }
    for Ratio { arms, p_value } in scipy.ratios {
        assert!((ratio_p_value(&arms) / p_value - 1.0).abs() < 1e-6, "{arms:?}");
    }
}

#[test]
fn a_fair_split_looked_at_again_and_again_seldom_alarms() {
    let alarms = share_of_runs("false alarms over 100 looks", 2000, |rng| {
        let mut first = 0;
        (1..=100).any(|look| {
            first += u64::from(rng.u128(..).count_ones());
            ratio_p_value(&[(first, 1.0), (128 * look - first, 1.0)]) <= RATIO_ALARM
        })
    });
    assert!(alarms <= 0.005);
}

#[test]
fn a_split_of_55_to_45_over_10_000_units_is_caught() {
    let alarms = share_of_runs("55/45 caught", 200, |rng| {
        let first = (0..10_000).filter(|_| rng.f64() < 0.55).count() as u64;
        ratio_p_value(&[(first, 1.0), (10_000 - first, 1.0)]) <= RATIO_ALARM
    });
    assert_eq!(alarms, 1.0);
}

#[test]
fn intervals_cover_at_every_look() {
    type Draw = fn(&mut Rng) -> f64;
    let cases: [(&str, MetricShape, f64, Draw); _] = [
        ("normal", MetricShape::Unbounded, 0.0, normal),
        ("log-normal", MetricShape::Unbounded, 1.0, |rng| log_normal(rng, 1.0)),
        ("very skewed", MetricShape::Unbounded, 1.0, |rng| log_normal(rng, 1.5)),
        ("even share", MetricShape::Share, 0.5, |rng| rng.bool().into()),
        ("rare share", MetricShape::Share, 0.005, |rng| (rng.f64() < 0.005).into()),
    ];
    for (name, shape, truth, draw) in cases {
        let mut differences = 0;
        let missed = share_of_runs(&format!("{name}: a mean ever missed in 100 looks"), 500, |rng| {
            let mut arm = RunningStats::default();
            let mut baseline = RunningStats::default();
            let mut mean = false;
            let mut difference = false;
            for _ in 0..100 {
                for _ in 0..20 {
                    arm.add(draw(rng));
                }
                for _ in 0..10 {
                    baseline.add(draw(rng));
                }
                mean |= misses(arm.interval(shape), truth);
                difference |= misses(
                    arm.minus(&baseline, shape, Confidence::REPORT).map(|versus| versus.interval),
                    0.0,
                );
            }
            differences += u32::from(difference);
            mean
        });
        println!("{name}: a difference ever missed: {differences} of 500");
        assert!(missed <= 0.06 && differences <= 30, "{name}");
    }
}

#[test]
fn intervals_cover_when_heavy_users_come_back_between_looks() {
    let missed = share_of_runs("returning users: ever missed in 14 looks", 300, |rng| {
        let mut users: Vec<(f64, WeightedSum)> = Vec::new();
        let mut missed = false;
        for _day in 0..14 {
            users.extend((0..30).map(|_| (log_normal(rng, 0.7), WeightedSum::default())));
            for (user, (level, sum)) in users.iter_mut().enumerate() {
                let requests = if user < 4 { 100 } else { usize::from(user % 2 == 0 || sum.weight == 0.0) };
                for _ in 0..requests {
                    sum.add(WeightedSum::one(*level * 2.0 * rng.f64()));
                }
            }
            let arm = |arm| sample(users.iter().skip(arm).step_by(2).filter_map(|(_, sum)| sum.mean()));
            missed |= misses(arm(0).interval(MetricShape::Unbounded), 1.0)
                || misses(
                    arm(0)
                        .minus(&arm(1), MetricShape::Unbounded, Confidence::REPORT)
                        .map(|versus| versus.interval),
                    0.0,
                );
        }
        missed
    });
    assert!(missed <= 0.06);
}

/// This test starts from log lines, so that counting requests for units anywhere on the way would show.
#[test]
fn a_few_very_heavy_users_raise_no_alarm_and_spoil_no_interval() {
    const DESIGN: &str = r#"{"v":1,"type":"experiment","time":"t","name":"e","phase":"p",
        "arms":{"0":{"weight":1},"1":{"weight":1}}}"#;
    let runs = 200;
    let mut missed = 0;
    let alarms = share_of_runs("heavy users: false alarms", runs, |rng| {
        let mut aggregator = LogAggregator::new("e");
        take(&mut aggregator, DESIGN.as_bytes());
        for unit in 0..80 {
            let arm = rng.u8(..2);
            let level = log_normal(rng, 0.7);
            for _ in 0..if unit < 3 { 80 } else { 1 } {
                let line = format!(
                    r#"{{"v":1,"type":"request","time":"t","id":"{}","outcome":"ok","duration_ms":{:.3},
                    "experiments":{{"e":{{"phase":"p","reason":"hashed","arm":"{arm}","unit":"{unit}"}}}}}}"#,
                    rng.u32(..),
                    level * 2.0 * rng.f64(),
                );
                take(&mut aggregator, line.as_bytes());
            }
        }
        let report = ExperimentReport::new(aggregator.finish().unwrap(), None, None).unwrap();
        let arm = &report.metrics.iter().find(|result| result.name == "duration_ms").unwrap().arms[1];
        let own = arm.interval.unwrap();
        let versus = arm.difference.as_ref().unwrap().interval.unwrap();
        missed += u64::from(misses(Ok(own), 1.0) || misses(Ok(versus), 0.0));
        report.validity.sample_ratio.unwrap().mismatch
    });
    println!("heavy users: missed: {missed} of {runs}");
    assert!(alarms <= 0.005 && missed * 100 <= 6 * runs);
}

#[test]
fn intervals_cover_though_each_answer_is_in_two_pairs() {
    let missed = share_of_runs("same answer: ever missed in 100 looks", 500, |rng| {
        let mut repeats = RunningStats::default();
        let mut last = rng.f64() < 0.9;
        (0..100).any(|_| {
            for _ in 0..30 {
                let usual = rng.f64() < 0.9;
                repeats.add((std::mem::replace(&mut last, usual) == usual).into());
            }
            misses(repeats.interval(MetricShape::ShareOfPairs), 0.9 * 0.9 + 0.1 * 0.1)
        })
    });
    assert!(missed <= 0.06);
}

#[test]
fn the_detectable_effect_shows_four_times_in_five() {
    let shown = share_of_runs("the detectable effect shown", 500, |rng| {
        let mut draw = |shift| sample((0..200).map(|_| shift + normal(rng)));
        let size =
            draw(0.0).minus(&draw(0.0), MetricShape::Unbounded, Confidence::REPORT).unwrap().detectable;
        draw(size).minus(&draw(0.0), MetricShape::Unbounded, Confidence::REPORT).unwrap().interval.low > 0.0
    });
    assert!((0.74..0.86).contains(&shown));
}

#[test]
fn planned_sizes_have_their_power() {
    type Draw = fn(&mut Rng, f64) -> f64;
    let even: Draw = |rng, shift| (rng.f64() < 0.6 + shift).into();
    let rare: Draw = |rng, shift| (rng.f64() < 0.01 + shift).into();
    let of_five: Draw = |rng, shift| (0..5).filter(|_| rng.f64() < 0.3 + shift).count() as f64 / 5.0;
    let bell: Draw = |rng, shift| shift + normal(rng);
    let skewed: Draw = |rng, shift| shift + log_normal(rng, 0.7);
    let mut pilot = Rng::with_seed(u64::MAX);
    let mut from_log =
        |draw: Draw, shape| Spread::of(&sample((0..5000).map(|_| draw(&mut pilot, 0.0))), shape);
    let (share, unbounded) = (MetricShape::Share, MetricShape::Unbounded);
    let deviation_of_one = Spread::Unbounded { variance: 1.0, tails: None };
    for (name, draw, shape, spread, effect, shares, comparisons, power) in [
        ("60% to 65%", even, share, Spread::of_share(0.6), 0.05, [0.5, 0.5], 1, 0.8),
        ("60% to 30%", even, share, Spread::of_share(0.6), -0.3, [0.5, 0.5], 1, 0.8),
        ("1% to 3%", rare, share, Spread::of_share(0.01), 0.02, [0.5, 0.5], 1, 0.8),
        ("a tenth of the units, ten metrics", even, share, Spread::of_share(0.6), 0.1, [0.9, 0.1], 10, 0.9),
        ("normal", bell, unbounded, deviation_of_one, 0.3, [0.5, 0.5], 1, 0.5),
        (
            "five scores a unit, from a log",
            of_five,
            share,
            from_log(of_five, share),
            0.05,
            [0.5, 0.5],
            1,
            0.8,
        ),
        ("log-normal, from a log", skewed, unbounded, from_log(skewed, unbounded), 0.1, [0.5, 0.5], 1, 0.8),
    ] {
        let confidence = Confidence::REPORT.split(comparisons);
        let units = PlannedTest { spread, effect, shares, confidence }.units_for(power).unwrap();
        let shown = share_of_runs(&format!("{name}: {units} units for a power of {power}"), 1000, |rng| {
            let mut arm =
                |share: f64, shift| sample((0..(share * units as f64) as u64).map(|_| draw(rng, shift)));
            let (baseline, arm) = (arm(shares[0], 0.0), arm(shares[1], effect));
            misses(arm.minus(&baseline, shape, confidence).map(|versus| versus.interval), 0.0)
        });
        assert!((shown - power).abs() <= 0.05, "{name}");
    }
}

#[test]
fn a_fresh_draw_seldom_looks_unbalanced_and_a_kept_one_soon_does() {
    for (name, share) in [("an even split", 0.5), ("a tenth", 0.1)] {
        let alarms = share_of_runs(&format!("balance, {name}: false alarms over 50 looks"), 2000, |rng| {
            let mut groups = vec![vec![0; 2]; 3];
            (0..50).any(|_| {
                for _ in 0..20 {
                    groups[rng.usize(..3)][usize::from(rng.f64() < share)] += 1;
                }
                balance_p_value(&groups) <= RATIO_ALARM
            })
        });
        assert!(alarms <= 0.002);
    }
    assert!(balance_p_value(&[vec![10, 0], vec![0, 10]]) <= RATIO_ALARM);
}

#[test]
fn differences_of_pairs_are_covered_at_every_look() {
    type Draw = fn(&mut Rng) -> f64;
    let cases: [(&str, MetricShape, Draw); _] = [
        ("times", MetricShape::Unbounded, |rng| log_normal(rng, 1.0) - log_normal(rng, 0.3)),
        ("errors", MetricShape::Share, |rng| f64::from(rng.f64() < 0.02) - f64::from(rng.f64() < 0.02)),
    ];
    for (name, shape, draw) in cases {
        let missed = share_of_runs(&format!("pairs of {name}: ever missed in 100 looks"), 500, |rng| {
            let mut pairs = RunningStats::default();
            (0..100).any(|_| {
                (0..20).for_each(|_| pairs.add(draw(rng)));
                misses(pairs.of_pairs(shape, Confidence::REPORT).map(|versus| versus.interval), 0.0)
            })
        });
        assert!(missed <= 0.06, "{name}");
    }
}

#[test]
fn no_interval_has_zero_width() {
    assert_eq!(sample([1.0, 2.0, 3.0]).interval(MetricShape::Unbounded), Err(NoInterval::TooFewUnits));
    let rounded = sample((1..50).map(|n| 0.1 * f64::from(n) / f64::from(n)));
    assert_eq!(rounded.interval(MetricShape::Unbounded), Err(NoInterval::NoVariation));
    let none_failed = sample([0.0; 1000]).interval(MetricShape::Share).unwrap();
    assert!(none_failed.low == 0.0 && none_failed.high > 0.003);
}

fn take(aggregator: &mut LogAggregator, line: &[u8]) {
    let location = crate::proxy::audit::LineLocation { file: "log".as_ref(), line: 1 };
    assert!(aggregator.add_line(location, crate::proxy::audit::RawLine::Complete(line)).is_continue());
}
