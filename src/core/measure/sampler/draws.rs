//! All that the sampled tokens have shown of the temperature and the filters.

use super::calibration::Calibration;
use super::draw::Draw;
use super::evidence::{Alternative, Evidence};
use super::filters::{FILTERS, FilterInput, FilterOrder, Filters, PROVING_CUTS};
use super::temperature::TemperatureEstimator;
use super::{ALARM_LOG10_ODDS, Claim, LogprobsKind, RankShare, TemperatureEstimate};
use crate::core::engine::Param;

/// A low temperature after the filters seldom picks what they should have cut, and this one soon does.
pub(super) const HOT: f64 = 1.5;
/// So many cut tokens are kept, to ask later whether another temperature explains them.
const MAX_KEPT_CUTS: usize = 64;
/// A filter has held if this many cut tokens were due without it. Fewer than two then come once in 140 times.
const TESTING_CUTS: f64 = 7.0;
const FIRST_RANKS: [usize; 6] = [1, 2, 3, 4, 6, 11];

/// The test of the claim. It is all that can raise an alarm from the draws.
pub(super) struct ClaimTest {
    filters: Filters,
    /// The claimed temperature, relative to the one that the logprobs already have.
    temperature: f64,
    evidence: Evidence,
    cut_draws: Vec<Draw>,
    cut_count: usize,
    /// Whether the logprobs leave out what the engine's filters have cut.
    is_filtered: bool,
    /// The odds that refute the claim, as a power of ten.
    pub alarm: f64,
}

pub(super) struct Draws {
    pub test: ClaimTest,
    calibration: Calibration,
    estimator: TemperatureEstimator,
    /// For each filter, the number of cut tokens to expect if it alone were missing.
    cuts_due: [f64; FILTERS.len()],
    shares: [RankShare; FIRST_RANKS.len()],
}

impl ClaimTest {
    pub fn new(claim: &Claim, calibration: &Calibration, order: FilterOrder) -> Self {
        let is_filtered = calibration.kind == LogprobsKind::AfterFilters;
        let claimed = claim.expected(Param::Temperature);
        let (temperature, filters) = if claim.is_greedy() {
            (1.0, Filters { top_k: 1, ..Filters::none(order) })
        } else {
            let is_as_listed = calibration.is_scaled() && !calibration.is_scale_wrong;
            let filters = if is_filtered { Filters::none(order) } else { Filters::of(claim, order) };
            (if is_as_listed { 1.0 } else { claimed / calibration.scale }, filters)
        };
        Self {
            filters,
            temperature,
            evidence: Evidence::new(),
            cut_draws: Vec::new(),
            cut_count: 0,
            alarm: ALARM_LOG10_ODDS,
            is_filtered,
        }
    }

    pub fn add(&mut self, draw: Draw) {
        let (listed, tempered) = (&draw.weights(1.0), &draw.weights(self.temperature));
        let input = FilterInput { draw: &draw, listed, tempered };
        self.evidence.add(input, &self.filters);
        self.check_filters(draw);
    }

    fn check_filters(&mut self, draw: Draw) {
        let (listed, tempered) = (&draw.weights(1.0), &draw.weights(self.temperature));
        if !self
            .filters
            .surely_cutting(FilterInput { draw: &draw, listed, tempered }, &draw.sampled)
            .is_empty()
        {
            self.cut_count += 1;
            if self.cut_draws.len() < MAX_KEPT_CUTS {
                self.cut_draws.push(draw);
            }
        }
    }

    pub fn is_refuted(&self) -> bool {
        self.cut_count >= PROVING_CUTS || self.log10_odds() >= self.alarm
    }

    pub fn log10_odds(&self) -> f64 {
        self.evidence.log10_odds()
    }

    pub fn cut_count(&self) -> usize {
        self.cut_count
    }

    /// Returns the alternatives that explain the draws best, if the odds alone refute the claim.
    pub fn explanations(&self) -> Vec<Alternative> {
        if self.log10_odds() >= self.alarm { self.evidence.leaders() } else { Vec::new() }
    }

    /// Returns the filters that would have cut some drawn tokens, had this relative temperature run.
    fn broken_filters(&self, temperature: f64) -> Vec<Param> {
        let cutting = |draw: &Draw| {
            let (listed, tempered) = (&draw.weights(1.0), &draw.weights(temperature));
            self.filters.surely_cutting(FilterInput { draw, listed, tempered }, &draw.sampled)
        };
        let cuts: Vec<_> = self.cut_draws.iter().flat_map(cutting).collect();
        FILTERS.into_iter().filter(|filter| cuts.contains(filter)).collect()
    }
}

impl Draws {
    pub fn new(claim: &Claim, calibration: Calibration, order: FilterOrder) -> Self {
        let test = ClaimTest::new(claim, &calibration, order);
        // If greedy decoding did not run, the other filters still may have.
        let filters = match Filters::of(claim, order) {
            _ if test.is_filtered => Filters::none(order),
            filters if filters.top_k == 1 => Filters { top_k: usize::MAX, ..filters },
            filters => filters,
        };
        let share = |group: usize| RankShare {
            first_rank: FIRST_RANKS[group],
            last_rank: FIRST_RANKS.get(group + 1).map(|next| next - 1),
            expected: 0.0,
            observed: 0,
        };
        Self {
            test,
            calibration,
            estimator: TemperatureEstimator::new(filters),
            cuts_due: [0.0; FILTERS.len()],
            shares: std::array::from_fn(share),
        }
    }

    pub fn add(&mut self, draw: Draw) {
        let (listed, tempered) = (&draw.weights(1.0), &draw.weights(self.test.temperature));
        let input = FilterInput { draw: &draw, listed, tempered };
        self.add_cuts_due(input);
        self.add_shares(input);
        self.estimator.add(&draw);
        self.test.add(draw);
    }

    /// Returns whether the filters can be tested at [`HOT`], because the temperature does not change what they keep.
    pub fn can_heat(&self) -> bool {
        let filters = &self.test.filters;
        filters.order == FilterOrder::BeforeTemperature && !filters.are_off() && filters.top_k > 1
    }

    /// Takes a token that was sampled at [`HOT`].
    pub fn add_hot(&mut self, draw: Draw) {
        self.add_cuts_due(FilterInput {
            draw: &draw,
            listed: &draw.weights(1.0),
            tempered: &draw.weights(HOT),
        });
        self.test.check_filters(draw);
    }

    pub fn calibration(&self) -> &Calibration {
        &self.calibration
    }

    pub fn shares(&self) -> &[RankShare] {
        &self.shares
    }

    pub fn estimate(&self) -> Option<TemperatureEstimate> {
        let Calibration { scale, is_scale_wrong, .. } = self.calibration;
        let drawn = self.estimator.estimate(self.test.cut_count == 0).map(|relative| TemperatureEstimate {
            measured: relative.measured * scale,
            low: relative.low * scale,
            high: relative.high.map(|high| high * scale),
        });
        if !self.calibration.is_scaled()
            || drawn.is_some_and(|drawn| drawn.measured == 0.0 || !drawn.holds(scale))
        {
            return drawn;
        }
        // The draws follow the logprobs, whose scale is known far better than the draws can show it.
        if is_scale_wrong {
            let (low, high) = self.calibration.scale_bounds();
            return Some(TemperatureEstimate { measured: scale, low, high: Some(high) });
        }
        drawn.map(|drawn| TemperatureEstimate { measured: scale, ..drawn })
    }

    /// Returns the filters that the drawn tokens have broken, if the claimed temperature ran.
    pub fn suspect_filters(&self) -> Vec<Param> {
        if self.test.cut_count < PROVING_CUTS {
            Vec::new()
        } else {
            self.test.broken_filters(self.test.temperature)
        }
    }

    /// Returns those of them that no temperature in the estimate's interval excuses.
    pub fn broken_filters(&self) -> Vec<Param> {
        const HOTTEST: f64 = 100.0;
        let hottest = match self.estimate() {
            Some(estimate) if estimate.measured == self.calibration.scale => estimate.measured,
            estimate => estimate.and_then(|estimate| estimate.high).unwrap_or(HOTTEST),
        };
        let broken = self.test.broken_filters(hottest / self.calibration.scale);
        self.suspect_filters().into_iter().filter(|filter| broken.contains(filter)).collect()
    }

    /// Returns the filters whose absence would have shown by now.
    pub fn tested_filters(&self) -> impl Iterator<Item = Param> {
        FILTERS
            .into_iter()
            .zip(self.cuts_due)
            .filter(|(_, due)| *due >= TESTING_CUTS)
            .map(|(filter, _)| filter)
    }

    fn add_cuts_due(&mut self, input: FilterInput) {
        let FilterInput { draw, tempered, .. } = input;
        for choice in &draw.choices {
            if let [only] = self.test.filters.surely_cutting(input, choice)[..]
                && let Some(index) = FILTERS.iter().position(|&filter| filter == only)
            {
                self.cuts_due[index] += draw.weight(choice.logprob, tempered.temperature) / tempered.total();
            }
        }
    }

    /// Counts the tokens whose chances the claim states exactly: those that it surely keeps, and those that it cuts.
    fn add_shares(&mut self, input: FilterInput) {
        let FilterInput { draw, tempered, .. } = input;
        let group = |surely_above: usize| FIRST_RANKS.partition_point(|&first| first <= surely_above + 1) - 1;
        let kept = self.test.filters.surely_kept(input);
        if draw.index.is_some_and(|index| index < kept) {
            for choice in &draw.choices[..kept] {
                self.shares[group(choice.surely_above)].expected +=
                    draw.weight(choice.logprob, tempered.temperature) / tempered.of_first(kept);
            }
        } else if self.test.filters.surely_cutting(input, &draw.sampled).is_empty() {
            return;
        }
        self.shares[group(draw.sampled.surely_above)].observed += 1;
    }
}
