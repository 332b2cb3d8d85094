//! Detects drift: differences between how a backend is meant to run and how it does. Each check returns the
//! message of a finding, or `None`.

mod ledger;
mod replies;

use std::collections::BTreeMap;

pub use ledger::BypassLedger;
pub use replies::{ReplySample, ReplyStats};

use crate::core::config::Expect;
use crate::core::engine::{EngineFamily, Setting};
use crate::core::measure::ShortId;

/// The settings that one backend was seen to run with. One that is absent is not observable, and neither matches
/// nor differs from anything.
#[derive(Clone, Debug, PartialEq)]
pub struct RunningSettings {
    pub family: EngineFamily,
    pub settings: BTreeMap<Setting, String>,
}

/// The most differences that one message names.
const MAX_PARTS: usize = 12;

impl RunningSettings {
    /// Returns the id by which records name these settings. It is the same on every backend and replica.
    pub fn id(&self) -> ShortId {
        let lines = self.settings.iter().map(|(setting, value)| format!("{setting}={value}\n"));
        ShortId::of(&String::from_iter(lines))
    }

    /// Describes the settings that differ from the pool's `expect`.
    pub fn against_expect(&self, expect: &Expect) -> Option<String> {
        join(expect.iter().filter_map(|(&setting, intended)| {
            let runs = self.settings.get(&setting).filter(|runs| !meets(setting, runs, intended))?;
            let fix = setting.changed_by(self.family);
            Some(format!(
                "{setting} is meant to be {intended} and runs as {runs}: change {fix}, or the pool's expect"
            ))
        }))
    }

    /// Describes the settings in `expect` that cannot be read from this backend.
    pub fn unobservable(&self, expect: &Expect) -> Option<String> {
        let mut by_option: BTreeMap<_, Vec<String>> = BTreeMap::new();
        for (setting, intended) in expect.iter().filter(|(setting, _)| !self.settings.contains_key(setting)) {
            let names = by_option.entry(setting.revealed_by(self.family)).or_default();
            names.push(format!("{setting} is meant to be {intended}"));
        }
        join(by_option.into_iter().map(|(option, settings)| {
            let reveal = option.map(|option| format!("start it with {option}, or ")).unwrap_or_default();
            let (verb, object) = if settings.len() == 1 { ("is", "it") } else { ("these are", "them") };
            format!(
                "{} and {verb} not observable: {reveal}take {object} out of the pool's expect",
                settings.join(", ")
            )
        }))
    }

    /// Describes the settings in which this backend is not with the majority of its pool.
    ///
    /// `pool` has every backend of its kind, this one too. Where no value has a majority, every backend differs.
    /// A setting in `expect` is compared only with that.
    pub fn against_pool(&self, pool: &[(&str, &Self)], expect: &Expect) -> Option<String> {
        join(self.not_in_expect(expect).filter_map(|(setting, runs)| {
            let others = pool.iter().filter_map(|(name, other)| Some((name, other.settings.get(setting)?)));
            let (alike, unlike): (Vec<_>, Vec<_>) = others.partition(|(_, value)| *value == runs);
            if alike.len() > unlike.len() {
                return None;
            }
            let (name, other) = unlike.first()?;
            let fix = setting.changed_by(self.family);
            Some(format!(
                "{setting} runs as {runs} here and as {other} on {name}: change {fix} on one of them"
            ))
        }))
    }

    /// Describes the settings that have changed since `earlier`, apart from those in `expect`.
    pub fn against_earlier(&self, earlier: &Self, expect: &Expect) -> Option<String> {
        join(self.not_in_expect(expect).filter_map(|(setting, runs)| {
            let was = earlier.settings.get(setting).filter(|was| *was != runs)?;
            let fix = setting.changed_by(self.family);
            Some(format!(
                "{setting} was {was} and now runs as {runs}: change {fix}, or reload the gateway to accept it"
            ))
        }))
    }

    /// Returns whether any setting that both have read differs.
    pub fn is_contradicted_by(&self, newer: &Self) -> bool {
        newer.settings.iter().any(|(setting, now)| self.settings.get(setting).is_some_and(|was| was != now))
    }

    /// Takes the settings of `newer`, and keeps those that it lacks, because an engine that has just started may be
    /// too busy to report them.
    pub fn update(&mut self, newer: &Self) {
        if self.family != newer.family {
            self.clone_from(newer);
        }
        self.settings.extend(newer.settings.clone());
    }

    fn not_in_expect(&self, expect: &Expect) -> impl Iterator<Item = (&Setting, &String)> {
        self.settings.iter().filter(|(setting, _)| !expect.contains_key(setting))
    }
}

/// Returns whether a setting is as intended. `0.35` is met by any 0.35, `vllm` by either front end, and a model
/// by any of its names.
fn meets(setting: Setting, runs: &str, intended: &str) -> bool {
    let is_followed_by = |marks: &[char]| {
        runs.strip_prefix(intended).is_some_and(|rest| rest.is_empty() || rest.starts_with(marks))
    };
    match setting {
        Setting::Version => is_followed_by(&['.']),
        Setting::Engine => is_followed_by(&['+']),
        Setting::Model => runs.split(", ").any(|name| name == intended),
        _ => runs == intended,
    }
}

/// Joins the parts into one message, or returns `None` if there are none.
pub fn join(parts: impl Iterator<Item = String>) -> Option<String> {
    Some(parts.take(MAX_PARTS).collect::<Vec<_>>().join("; ")).filter(|all| !all.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn running(settings: &[(Setting, &str)]) -> RunningSettings {
        RunningSettings {
            family: EngineFamily::Vllm,
            settings: settings.iter().map(|(setting, value)| (*setting, value.to_string())).collect(),
        }
    }

    #[test]
    fn a_version_is_met_by_its_patch_releases_only() {
        let expect = running(&[(Setting::Version, "0.3")]).settings;
        let differs = |version| running(&[(Setting::Version, version)]).against_expect(&expect).is_some();
        assert_eq!(["0.3", "0.3.1", "0.35.0"].map(differs), [false, false, true]);
    }

    #[test]
    fn what_cannot_be_read_is_never_a_match_nor_a_difference() {
        let seen = running(&[(Setting::SchedulingPolicy, "priority")]);
        let blind = running(&[]);
        assert!(
            blind
                .unobservable(&seen.settings)
                .unwrap()
                .contains("is not observable: start it with VLLM_SERVER_DEV_MODE=1")
        );
        let none = Expect::new();
        assert_eq!(
            [
                blind.against_expect(&seen.settings),
                seen.against_earlier(&blind, &none),
                seen.against_pool(&[("a", &seen), ("b", &blind)], &none)
            ],
            [None, None, None]
        );
    }

    #[test]
    fn the_odd_one_out_is_named_and_without_a_majority_both_are() {
        let [on, off] = ["true", "false"].map(|value| running(&[(Setting::PrefixCaching, value)]));
        let pool = [("a", &on), ("b", &off), ("c", &on)];
        let none = Expect::new();
        assert_eq!(on.against_pool(&pool, &none), None);
        assert_eq!(
            off.against_pool(&pool, &none).unwrap(),
            "prefix_caching runs as false here and as true on a: change --enable-prefix-caching on one of them"
        );
        assert!(
            on.against_pool(&pool[..2], &none).is_some()
                && on.against_pool(&pool[..2], &on.settings).is_none()
        );
    }
}
