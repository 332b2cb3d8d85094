//! Turns what the draws and the checks of the penalties have shown into a verdict, and into words.

use super::draws::Draws;
use super::evidence::Alternative;
use super::filters::FILTERS;
use super::penalties::{PENALTIES, PenaltyCheck, PenaltyVerdict};
use super::{Claim, SamplerResult, SamplerVerdict, TemperatureEstimate};
use crate::core::engine::Param;

/// From these odds against the claim, as a power of ten, it is in doubt.
const DOUBT_LOG10_ODDS: f64 = 2.0;
/// A measurement is sharp once its interval lies within this ratio of the claim.
const SHARP_RATIO: f64 = 1.3;
/// It is too blunt for a verdict while its interval reaches beyond this ratio.
const BLUNT_RATIO: f64 = 2.0;
/// A low temperature leaves few choices, so the ratios are taken of at least this.
const LOW_TEMPERATURE: f64 = 0.3;

pub(super) struct Observations<'m> {
    pub claim: &'m Claim,
    pub draws: &'m Draws,
    pub penalties: &'m [PenaltyCheck],
}

/// One way in which the sampler is not as claimed.
struct Difference {
    /// It is one of these, or several.
    params: Vec<Param>,
    message: String,
}

impl Observations<'_> {
    pub fn differs(&self) -> bool {
        let calibration = self.draws.calibration();
        self.draws.test.is_refuted()
            || calibration.is_scale_wrong
            || !calibration.wrong_filters.is_empty()
            || self.penalties.iter().any(|check| self.penalty_difference(check).is_some())
    }

    /// Returns whether more draws would add little.
    pub fn are_conclusive(&self) -> bool {
        self.differs() || self.supports_claim_within(SHARP_RATIO)
    }

    /// Completes a result that has only the counts of tokens.
    pub fn judge(&self, counted: SamplerResult) -> SamplerResult {
        let names = |params: &[Param]| params.iter().map(Param::to_string).collect();
        let logprobs = Some(self.draws.calibration().kind);
        let mut temperature = self.draws.estimate();
        if self.differs() {
            let differences = self.differences();
            let mut differing: Vec<_> = differences.iter().flat_map(|it| it.params.iter().copied()).collect();
            differing.sort();
            differing.dedup();
            // A filter or a penalty that the claim lacks bends the estimate.
            if !differing.contains(&Param::Temperature) && !self.draws.test.explanations().is_empty() {
                temperature = None;
            }
            let message = differences.into_iter().map(|it| it.message).collect::<Vec<_>>().join("; ");
            let verdict = SamplerVerdict::Differs;
            return SamplerResult {
                verdict,
                logprobs,
                temperature,
                differing: names(&differing),
                message,
                ..counted
            };
        }
        match temperature {
            Some(estimate) if self.supports_claim_within(BLUNT_RATIO) => {
                let held = self.held();
                let message = self.describe_agreement(estimate, &held);
                let verdict = SamplerVerdict::Consistent;
                SamplerResult { verdict, logprobs, temperature, held: names(&held), message, ..counted }
            }
            Some(estimate) => {
                let message = format!(
                    "the temperature measured as {estimate}, which neither confirms nor refutes {}",
                    self.claim
                );
                SamplerResult { logprobs, temperature, message, ..counted }
            }
            None => SamplerResult {
                logprobs,
                message: "the model was almost certain of every token so far, so the output cannot show \
                          the temperature"
                    .into(),
                ..counted
            },
        }
    }

    /// Returns the temperature that the draws should show.
    fn due_temperature(&self) -> f64 {
        if self.claim.is_greedy() { 0.0 } else { self.claim.expected(Param::Temperature) }
    }

    fn supports_claim_within(&self, ratio: f64) -> bool {
        let due = self.due_temperature();
        let is_narrow = |estimate: TemperatureEstimate| {
            let reach = due.max(LOW_TEMPERATURE);
            estimate.low >= due - reach * (1.0 - 1.0 / ratio)
                && estimate.high.is_some_and(|high| high <= due + reach * (ratio - 1.0))
        };
        // Ties make greedy decoding look like a very low temperature.
        let fits = |estimate: &TemperatureEstimate| self.claim.is_greedy() || estimate.holds(due);
        self.draws.test.log10_odds() < DOUBT_LOG10_ODDS
            && self.draws.test.cut_count() == 0
            && self.draws.estimate().filter(fits).is_some_and(is_narrow)
    }

    fn held(&self) -> Vec<Param> {
        let filters = self.draws.tested_filters().filter(|&filter| self.claim.uses(filter));
        let checks = self.penalties.iter().filter(|check| check.verdict() == PenaltyVerdict::Held);
        [Param::Temperature]
            .into_iter()
            .chain(filters)
            .chain(checks.flat_map(|it| it.params.clone()))
            .collect()
    }

    fn describe_agreement(&self, estimate: TemperatureEstimate, held: &[Param]) -> String {
        let high = estimate.high.unwrap_or_default();
        let mut message = if self.claim.is_greedy() {
            format!("decoding was greedy, and a temperature above {high:.2} would have been detected")
        } else {
            format!(
                "temperature {} measured as {:.2}, and one outside {:.2} to {high:.2} would have been detected",
                self.due_temperature(),
                estimate.measured,
                estimate.low
            )
        };
        let matters =
            |param: &Param| self.claim.uses(*param) && !(self.claim.is_greedy() && FILTERS.contains(param));
        let (tested, untested): (Vec<_>, Vec<_>) =
            FILTERS.into_iter().chain(PENALTIES).filter(matters).partition(|param| held.contains(param));
        let (repetition, tested): (Vec<_>, Vec<_>) =
            tested.into_iter().partition(|&param| param == Param::RepetitionPenalty);
        if !tested.is_empty() {
            message += &format!("; the output agrees with {}", self.claimed(&tested, " and "));
        }
        if !repetition.is_empty() {
            message += "; a repetition penalty acted, at a strength that cannot be seen";
        }
        if !untested.is_empty() {
            message +=
                &format!("; there is too little evidence to check {}", self.claimed(&untested, " and "));
        }
        message
    }

    fn differences(&self) -> Vec<Difference> {
        let mut differences =
            if self.claim.is_greedy() { self.greedy_differences() } else { self.draw_differences() };
        differences.extend(self.penalties.iter().filter_map(|check| self.penalty_difference(check)));
        differences
    }

    fn greedy_differences(&self) -> Vec<Difference> {
        if !self.draws.test.is_refuted() {
            return Vec::new();
        }
        let cause =
            if self.claim.expected(Param::Temperature) == 0.0 { Param::Temperature } else { Param::TopK };
        let mut message = format!(
            "{} was claimed, and {} tokens were not the likeliest",
            self.claimed(&[cause], ""),
            self.draws.test.cut_count()
        );
        if let Some(estimate) = self.draws.estimate() {
            message += &format!(", as at temperature {estimate}");
        }
        vec![Difference { params: vec![cause], message }]
    }

    fn draw_differences(&self) -> Vec<Difference> {
        let calibration = self.draws.calibration();
        let explanations = self.draws.test.explanations();
        let mut differences = Vec::new();
        if !calibration.wrong_filters.is_empty() {
            let message = "the logprobs show other filters than the claimed ones".into();
            differences.push(Difference { params: calibration.wrong_filters.clone(), message });
        }
        let is_temperature = |alternative: &Alternative| matches!(alternative, Alternative::Temperature(_));
        let is_other_cause = explanations.first().is_some_and(|leader| !is_temperature(leader));
        let suspects = self.draws.suspect_filters();
        let broken = self.draws.broken_filters();
        // A missing filter is named by its cut tokens, if there are any.
        let is_named = explanations.first() == Some(&Alternative::NoTopK) && !broken.is_empty();
        if is_other_cause && !calibration.is_scale_wrong && !is_named {
            differences.push(self.describe_explanations(&explanations));
            return differences;
        }
        let is_refuted = calibration.is_scale_wrong || self.draws.test.is_refuted();
        let is_off = |estimate: &TemperatureEstimate| {
            calibration.is_scale_wrong
                || !explanations.is_empty() && !is_named
                || !estimate.holds(self.due_temperature())
        };
        // With a filter that is surely broken, a 95% interval is too weak a reason to blame the temperature too.
        let needs_cause = broken.is_empty() || calibration.is_scale_wrong || !explanations.is_empty();
        let wrong = self.draws.estimate().filter(|estimate| is_refuted && needs_cause && is_off(estimate));
        if let Some(estimate) = wrong {
            let mut difference = Difference {
                params: vec![Param::Temperature],
                message: format!("temperature {} was claimed, and {estimate} ran", self.due_temperature()),
            };
            if calibration.is_scaled() && !calibration.is_scale_wrong {
                difference.params.extend(FILTERS);
                difference.message = format!(
                    "the logprobs have temperature {}, but the tokens were drawn as at {estimate}, as under another filter",
                    self.due_temperature()
                );
            } else if !calibration.is_scale_wrong && !explanations.iter().all(is_temperature) {
                difference.params.extend(explanations.iter().flat_map(params_of));
                difference.message += ", unless a filter or a penalty differs";
            }
            differences.push(difference);
        }
        let cuts = self.draws.test.cut_count();
        if !broken.is_empty() {
            let filters = self.claimed(&broken, " and ");
            let message =
                format!("{filters} did not take effect: {cuts} tokens were drawn that should have been cut");
            differences.push(Difference { params: broken, message });
        } else if wrong.is_none() && !suspects.is_empty() {
            let message = format!(
                "{cuts} tokens were drawn that should have been cut: {} did not take effect, or the \
                 temperature is above {}",
                self.claimed(&suspects, " and "),
                self.due_temperature()
            );
            differences.push(Difference { params: [suspects, vec![Param::Temperature]].concat(), message });
        }
        differences
    }

    fn describe_explanations(&self, explanations: &[Alternative]) -> Difference {
        let message = match explanations[0] {
            Alternative::TopP(top_p) => {
                format!("a tighter filter ran than was claimed, such as top_p {top_p}")
            }
            Alternative::TopK(top_k) => {
                format!("a tighter filter ran than was claimed, such as top_k {top_k}")
            }
            Alternative::MinP(min_p) => {
                format!("a tighter filter ran than was claimed, such as min_p {min_p}")
            }
            Alternative::NoTail => "no filter was claimed, and the unlikely tokens were never drawn".into(),
            Alternative::NoTopK => {
                format!(
                    "{} did not take effect: tokens were drawn from far beyond it",
                    self.claimed(&[Param::TopK], "")
                )
            }
            Alternative::Penalty(_) | Alternative::Temperature(_) => {
                "a penalty on repeated tokens acted in requests that had none".into()
            }
        };
        Difference { params: explanations.iter().flat_map(params_of).collect(), message }
    }

    fn penalty_difference(&self, check: &PenaltyCheck) -> Option<Difference> {
        let what = match check.verdict() {
            PenaltyVerdict::Missing => "made no difference",
            PenaltyVerdict::WrongSize => "acted with another strength",
            PenaltyVerdict::Held | PenaltyVerdict::Untested => return None,
        };
        let message = format!("{} {what}", self.claimed(&check.params, " with "));
        Some(Difference { params: check.params.clone(), message })
    }

    /// Returns the like of "top_p 0.8 and top_k 20".
    fn claimed(&self, params: &[Param], separator: &str) -> String {
        let values: Vec<_> =
            params.iter().map(|&param| format!("{param} {}", self.claim.expected(param))).collect();
        values.join(separator)
    }
}

fn params_of(alternative: &Alternative) -> Vec<Param> {
    match alternative {
        Alternative::Temperature(_) => vec![Param::Temperature],
        Alternative::TopP(_) => vec![Param::TopP],
        Alternative::TopK(_) | Alternative::NoTopK => vec![Param::TopK],
        Alternative::MinP(_) => vec![Param::MinP],
        Alternative::Penalty(_) => PENALTIES.to_vec(),
        Alternative::NoTail => FILTERS.to_vec(),
    }
}
