//! What `check` says of experiments and mirrors, beside whether their arms can run.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::path::PathBuf;

use memchr::memmem::Finder;
use strum::IntoEnumIterator;

use super::report::{CheckCode, CheckReport};
use crate::core::config::{Config, Direction, Experiment, Guard, Mirror};
use crate::core::fleet::users_choices;
use crate::core::metric::BuiltInMetric;
use crate::core::moves::{Moves, UnitCounter};
use crate::core::record::view::{ExperimentView, LineView, RequestView};
use crate::core::stats::MetricShape;
use crate::proxy::audit::{for_each_line, for_each_line_newest_first};

/// Each segment repeats the running experiments, so only the newest ones are searched for them.
const NEWEST_SEGMENTS: usize = 4;

/// What a configuration is compared with, to say how many units it would move.
pub struct Running<'a> {
    /// The configuration that runs now. Without it, the log says what does.
    pub config: Option<&'a Config>,
    pub dirs: Vec<PathBuf>,
}

impl CheckReport {
    pub fn check_experiments(&mut self, config: &Config, running: &Running) {
        let designs = if config.experiments.is_empty() { BTreeMap::new() } else { running.designs() };
        for experiment in &config.experiments {
            self.note_guards(experiment);
            let (Some(old), Ok(new)) = (designs.get(&experiment.name), ExperimentView::of(experiment)) else {
                continue;
            };
            if let Some(moves) = Moves::between(old, &new) {
                let code = if moves.carries_over() { CheckCode::CarryOver } else { CheckCode::UnitsMove };
                self.add_note("experiments", code, moves.describe(running.units_in(old)));
            }
        }
        for mirror in &config.mirrors {
            let about = format!("mirror `{}`", mirror.name);
            let is_shared = |pool: &&String| users_choices(config).any(|pools| pools.contains(pool));
            if let Some(pool) = mirror.pools.iter().flatten().find(is_shared) {
                let message = format!(
                    "pool `{pool}` also serves users' requests; to keep it for the mirror alone, give every \
                     model and arm a `pool` without it"
                );
                self.add_note(about, CheckCode::MirrorSharesPool, message);
            } else if let Some(pool) = shared_prefill_pool(config, mirror) {
                let message = format!(
                    "its copies are prefilled in the users' pool `{pool}`, which adds to its load and flatters their times"
                );
                self.add_note(about, CheckCode::MirrorSharesPool, message);
            } else if mirror.pools.is_none() {
                let message = "its copies run on the users' backends, and add to their load".to_owned();
                self.add_note(about, CheckCode::MirrorSharesPool, message);
            }
        }
    }

    fn note_guards(&mut self, experiment: &Experiment) {
        let about = format!("experiment `{}`", experiment.name);
        for name in experiment.guards.iter().map(|guard| &guard.metric).chain(&experiment.primary) {
            if let Some(near) = BuiltInMetric::iter()
                .map(<&str>::from)
                .find(|own| (1..=2).contains(&strsim::levenshtein(own, name)))
            {
                let message = format!(
                    "`{name}` is not a built-in metric, so it is read as a feedback score; did you mean `{near}`?"
                );
                self.add_note(&about, CheckCode::Guard, message);
            }
        }
        for guard in &experiment.guards {
            if let Some(message) = doubt_about(guard, experiment.primary.as_deref()) {
                self.add_note(&about, CheckCode::Guard, message);
            }
        }
        if !experiment.guards.is_empty() {
            let message =
                format!("its guards compare with `{}`, which a stopped arm's users get", experiment.baseline);
            self.add_note(&about, CheckCode::Guard, message);
        }
    }
}

impl Running<'_> {
    /// Returns the experiments by name. A log that is not there, as in a pipeline, has none.
    fn designs(&self) -> BTreeMap<String, ExperimentView> {
        if let Some(config) = self.config {
            let design = |experiment: &Experiment| {
                Some((experiment.name.clone(), ExperimentView::of(experiment).ok()?))
            };
            return config.experiments.iter().filter_map(design).collect();
        }
        let mut designs = BTreeMap::<String, ExperimentView>::new();
        let sign = Finder::new(r#""type":"experiment""#);
        let mut segments = 0;
        let read = for_each_line_newest_first(&self.dirs, |location, raw_line| {
            segments += usize::from(location.line == 1);
            if let Some(line) = text_with(&sign, raw_line.bytes().ok())
                && let Ok(LineView::Experiment(design)) = LineView::parse(line)
                && designs.get(&design.name).is_none_or(|known| known.time <= design.time)
            {
                designs.insert(design.name.clone(), design);
            }
            if segments > NEWEST_SEGMENTS { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        read.map(|()| designs).unwrap_or_default()
    }

    /// Returns about how many units have had an arm in this phase, if there is a log.
    fn units_in(&self, design: &ExperimentView) -> Option<u64> {
        let sign = Finder::new(&design.phase);
        let mut units = UnitCounter::default();
        let read = for_each_line(&self.dirs, |_, raw_line| {
            if let Some(line) = text_with(&sign, raw_line.bytes().ok())
                && let Ok(Some(request)) = RequestView::parse(line)
                && let Some(exposure) = request.experiments.get(&design.name)
                && let (Some(_), Some(unit)) = (&exposure.arm, &exposure.unit)
            {
                units.add(unit);
            }
            ControlFlow::Continue(())
        });
        read.ok().map(|()| units.count())
    }
}

fn shared_prefill_pool<'c>(config: &'c Config, mirror: &Mirror) -> Option<&'c String> {
    let prefill_of = |pool: &String| Some(&config.prefill_side(pool)?.pool);
    let of_users = Vec::from_iter(users_choices(config).flatten().filter_map(prefill_of));
    mirror.pools.iter().flatten().filter_map(prefill_of).find(|pool| of_users.contains(pool))
}

fn doubt_about(Guard { metric, better, margin, .. }: &Guard, primary: Option<&str>) -> Option<String> {
    let built_in = BuiltInMetric::named(metric);
    if *better == Direction::Higher && built_in.is_some_and(BuiltInMetric::is_always_bad) {
        Some(format!("its guard says that more of `{metric}` is good, and would stop the better arm"))
    } else if *margin >= 1.0 && built_in.is_some_and(|it| it.shape() != MetricShape::Unbounded) {
        Some(format!(
            "`{metric}` is a share, so no arm can exceed a margin of {margin}; five points are 0.05"
        ))
    } else {
        let primary = primary.filter(|primary| (1..=2).contains(&strsim::levenshtein(primary, metric)))?;
        Some(format!("its primary metric is `{primary}`, but its guard is on `{metric}`"))
    }
}

fn text_with<'l>(sign: &Finder, line: Option<&'l [u8]>) -> Option<&'l str> {
    str::from_utf8(line.filter(|line| sign.find(line).is_some())?).ok()
}
