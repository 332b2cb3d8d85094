//! Counts the alarms that honest samplers raise. `TOKENWEIR_MEASUREMENTS` sets the number of measurements.

use super::engine::{Engine, Position};
use super::{FAMILIES, claim, dialect};
use crate::core::engine::{EngineFamily, Param};
use crate::core::measure::logprobs::Step;
use crate::core::measure::sampler::calibration::Calibration;
use crate::core::measure::sampler::draw::Draw;
use crate::core::measure::sampler::draws::ClaimTest;
use crate::core::measure::sampler::engines::SamplerFacts;
use crate::core::measure::sampler::{ALARM_LOG10_ODDS, Claim, LogprobsKind, USUAL_TOKENS};

const CLAIMS: [&str; 7] = [
    "temperature 0.7",
    "temperature 1",
    "temperature 0.2",
    "temperature 1.3, top_p 0.95",
    "temperature 0.7, top_p 0.8, top_k 20",
    "temperature 0.6, top_p 0.9, top_k 5, min_p 0.02",
    "temperature 1, top_k 40",
];
/// Engines give full precision, and some hosted endpoints round.
const DECIMALS: [i32; 2] = [9, 2];
const REQUEST_TOKENS: usize = 64;

/// Returns whether the alarm was raised or even one token looked cut, and the highest odds that were reached.
fn measure(
    engine: &Engine,
    claim: &Claim,
    positions: &[Position],
    random: &mut fastrand::Rng,
) -> (bool, f64) {
    let scale = if engine.kind == LogprobsKind::Raw { 1.0 } else { claim.expected(Param::Temperature) };
    let calibration =
        Calibration { kind: engine.kind, scale, is_scale_wrong: false, wrong_filters: Vec::new() };
    let mut test =
        ClaimTest::new(claim, &calibration, SamplerFacts::of(&dialect(engine.family).engine).filter_order);
    let mut output = Vec::new();
    let mut highest = 0f64;
    for _ in 0..*USUAL_TOKENS.end() {
        if output.len() == REQUEST_TOKENS {
            output.clear();
        }
        let Step { sampled, top } = positions[random.usize(..positions.len())].draw(random);
        output.push(Step::new(sampled, top));
        test.add(Draw::last_of(&output, 20).unwrap());
        highest = highest.max(test.log10_odds());
    }
    (test.cut_count() > 0 || highest >= ALARM_LOG10_ODDS, highest)
}

#[test]
fn honest_samplers_raise_no_alarm() {
    let cases = (FAMILIES.len() + 1) * CLAIMS.len() * DECIMALS.len();
    let wanted = std::env::var("TOKENWEIR_MEASUREMENTS").map_or(cases, |count| count.parse().unwrap());
    let mut random = fastrand::Rng::with_seed(1);
    let mut results = Vec::new();
    for family in FAMILIES.into_iter().chain([EngineFamily::Openai]) {
        for decimals in DECIMALS {
            let engine = Engine { decimals, ..Engine::new(family) };
            for claim in CLAIMS.map(claim) {
                let contexts = 0..engine.positions.len() as u64;
                let positions: Vec<_> =
                    contexts.map(|context| engine.position(context, &claim, 0.0, &[], 20)).collect();
                for _ in 0..wanted.div_ceil(cases) {
                    let (is_alarm, highest) = measure(&engine, &claim, &positions, &mut random);
                    if is_alarm {
                        println!("an alarm on {family} with {decimals} decimals at {claim}");
                    }
                    results.push((is_alarm, highest));
                }
            }
        }
    }
    let alarms = results.iter().filter(|(is_alarm, _)| *is_alarm).count();
    let reaching = |odds: f64| results.iter().filter(|(_, highest)| *highest >= odds).count();
    println!(
        "{alarms} alarms in {} measurements; odds of 10, 100, 1,000 and 10,000 in {:?}",
        results.len(),
        [1.0, 2.0, 3.0, 4.0].map(reaching)
    );
    assert!(alarms <= results.len() / 10_000);
    // Alarms are too rare to test the odds themselves, which Ville's inequality bounds at every level.
    assert!(reaching(1.0) <= results.len() / 10);
}
