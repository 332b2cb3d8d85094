//! What ran in an arm: for each setting, how often it had which value, and on what evidence.

use std::rc::Rc;

use enum_map::EnumMap;
use foldhash::HashMap;

use super::names::{NameTable, clipped};
use super::placement::ValuesKey;
use crate::core::config::Source;
use crate::core::engine::Evidence;
use crate::core::record::UNKNOWN_MODE;
use crate::core::record::view::{ConfirmationView, DecisionView, OpenEnum, ParamsView, RequestView};
use crate::core::sampling::Rewrite;

/// The settings that are not parameters. They take the first numbers.
const FIXED: [&str; 5] = ["mode", "pool", "served_model", "sampling", "backend"];
pub const MODE: usize = 0;
pub const POOL: usize = 1;
pub const SERVED_MODEL: usize = 2;
pub const SAMPLING: usize = 3;
pub const BACKEND: usize = 4;

/// Each setting has one bit in [`ConfirmedSettings`]. Further parameters are ignored.
const MAX_SETTINGS: usize = 64;
/// Further values of a setting count as one. As many again are kept for those that an arm chose.
const MAX_VALUES: usize = 256;
/// The most bytes of `params` texts in the cache. When it is reached, the cache is emptied.
const MAX_CACHED: usize = 2 << 20;
/// The number that stands for all values beyond [`MAX_VALUES`].
pub const OTHER: usize = 0;

/// Numbers the settings and their values, alike for all arms.
pub struct SettingCatalog {
    pub settings: NameTable,
    values: Vec<NameTable>,
    cache: HashMap<Box<str>, Rc<ObservedParams>>,
    cached_bytes: usize,
}

/// The `params` of a request.
pub struct ObservedParams {
    pub each: Vec<ObservedParam>,
    pub values: ValuesKey,
}

/// One parameter of a request, in the catalog's numbers.
pub struct ObservedParam {
    setting: usize,
    value: Option<usize>,
    evidence: Evidence,
    by_arm: bool,
    mismatched: bool,
}

/// What the engine said after a request, as bit sets of settings.
#[derive(Clone, Copy, Default)]
pub struct ConfirmedSettings {
    pub confirmed: u64,
    pub mismatched: u64,
}

/// The settings of one arm's answered requests. Other requests are left out, since nothing need have run for them.
#[derive(Default)]
pub struct ObservedSettings {
    pub requests: u64,
    settings: Vec<SettingCounts>,
}

#[derive(Clone, Default)]
pub struct SettingCounts {
    /// The number of requests that had each value, by the value's number.
    pub values: Vec<u64>,
    pub evidence: EnumMap<Evidence, u64>,
    /// The number of requests whose value the arm chose.
    pub by_arm: u64,
    pub confirmed_later: u64,
    pub mismatches: u64,
    pub mismatched_request: Option<String>,
}

impl SettingCatalog {
    pub fn params(&mut self, text: &str) -> serde_json::Result<Rc<ObservedParams>> {
        if let Some(known) = self.cache.get(text) {
            return Ok(known.clone());
        }
        let params: ParamsView = serde_json::from_str(text)?;
        let each = params.iter().filter_map(|(name, param)| self.observe(name, param)).collect();
        let observed = Rc::new(ObservedParams { each, values: ValuesKey::of(&params.claim()) });
        self.cached_bytes += text.len();
        if self.cached_bytes > MAX_CACHED {
            self.cache.clear();
            self.cached_bytes = text.len();
        }
        self.cache.insert(text.into(), observed.clone());
        Ok(observed)
    }

    pub fn confirmed(&mut self, confirmation: &ConfirmationView) -> serde_json::Result<ConfirmedSettings> {
        let params: ParamsView = serde_json::from_str(confirmation.params.get())?;
        let mut bit = |name: &str| self.param(name).map_or(0, |setting| 1 << setting);
        let mut settings = ConfirmedSettings::default();
        for (name, decision) in params.iter() {
            if decision.evidence.is(Evidence::Confirmed) {
                settings.confirmed |= bit(name);
            }
        }
        for mismatch in &confirmation.mismatches {
            settings.mismatched |= bit(&mismatch.param);
        }
        Ok(settings)
    }

    pub fn values(&self, setting: usize) -> &NameTable {
        &self.values[setting]
    }

    /// Returns a parameter's number, and gives it one if it has none.
    pub fn param(&mut self, name: &str) -> Option<usize> {
        self.setting(name).filter(|&setting| setting >= FIXED.len())
    }

    fn setting(&mut self, name: &str) -> Option<usize> {
        let setting = self.settings.number(name, MAX_SETTINGS)?;
        if setting == self.values.len() {
            let mut values = NameTable::default();
            values.number("(others)", 1);
            self.values.push(values);
        }
        Some(setting)
    }

    fn observe(&mut self, name: &str, decision: &DecisionView) -> Option<ObservedParam> {
        let setting = self.param(name)?;
        let by_arm = decision.source.is(Source::Arm);
        let evidence = decision.evidence.known().unwrap_or(Evidence::Unknown);
        let mut value = None;
        if let Some(effective) = decision.effective
            && evidence != Evidence::Unknown
        {
            let limit = if by_arm { 2 * MAX_VALUES } else { MAX_VALUES };
            value =
                Some(self.values[setting].number(normalize_number(effective.get()), limit).unwrap_or(OTHER));
        }
        let mismatched = decision.rewrite.is(Rewrite::Reported);
        Some(ObservedParam { setting, value, evidence, by_arm, mismatched })
    }
}

impl Default for SettingCatalog {
    fn default() -> Self {
        let mut catalog = Self {
            settings: NameTable::default(),
            values: Vec::new(),
            cache: HashMap::default(),
            cached_bytes: 0,
        };
        for name in FIXED {
            catalog.setting(name);
        }
        catalog
    }
}

impl ObservedSettings {
    pub fn add(&mut self, request: &RequestView, params: &[ObservedParam], catalog: &mut SettingCatalog) {
        self.requests += 1;
        let mode = request.mode.as_ref().map(OpenEnum::as_str).filter(|mode| *mode != UNKNOWN_MODE);
        let fixed = [
            (MODE, mode),
            (POOL, request.pool.as_deref()),
            (SERVED_MODEL, request.served_model.as_deref()),
            (SAMPLING, request.sampling.as_ref().map(OpenEnum::as_str)),
            (BACKEND, request.backend.as_deref()),
        ];
        for (setting, text) in fixed {
            if let Some(text) = text {
                let value = catalog.values[setting].number(text, MAX_VALUES).unwrap_or(OTHER);
                self.entry(setting).count(value, Evidence::Sent);
            }
        }
        for param in params {
            let counts = self.entry(param.setting);
            if let Some(value) = param.value {
                counts.count(value, param.evidence);
                counts.by_arm += u64::from(param.by_arm);
            }
            if param.mismatched {
                counts.mismatch(&request.id);
            }
        }
    }

    pub fn add_confirmation(
        &mut self,
        ConfirmedSettings { confirmed, mismatched }: ConfirmedSettings,
        id: &str,
    ) {
        for setting in 0..MAX_SETTINGS {
            let bit = 1 << setting;
            if mismatched & bit != 0 {
                self.entry(setting).mismatch(id);
            } else if confirmed & bit != 0 {
                self.entry(setting).confirmed_later += 1;
            }
        }
    }

    /// Returns a setting's counts, with later confirmations counted in, and every request without a value as unknown.
    pub fn counts(&self, setting: usize) -> SettingCounts {
        let mut counts = self.settings.get(setting).cloned().unwrap_or_default();
        let mut later = counts.confirmed_later;
        for weaker in [Evidence::Sent, Evidence::Probed, Evidence::Declared, Evidence::Builtin] {
            let moved = later.min(counts.evidence[weaker]);
            later -= moved;
            counts.evidence[weaker] -= moved;
            counts.evidence[Evidence::Confirmed] += moved;
        }
        counts.evidence[Evidence::Unknown] = self.requests.saturating_sub(counts.values.iter().sum());
        counts
    }

    fn entry(&mut self, setting: usize) -> &mut SettingCounts {
        if setting >= self.settings.len() {
            self.settings.resize_with(setting + 1, SettingCounts::default);
        }
        &mut self.settings[setting]
    }
}

impl SettingCounts {
    pub fn with_value(&self, value: usize) -> u64 {
        self.values.get(value).copied().unwrap_or(0)
    }

    fn count(&mut self, value: usize, evidence: Evidence) {
        if value >= self.values.len() {
            self.values.resize(value + 1, 0);
        }
        self.values[value] += 1;
        self.evidence[evidence] += 1;
    }

    fn mismatch(&mut self, id: &str) {
        self.mismatches += 1;
        self.mismatched_request.get_or_insert_with(|| clipped(id).to_owned());
    }
}

/// Makes `1.0` and `1` one value.
pub fn normalize_number(json: &str) -> &str {
    json.strip_suffix(".0").unwrap_or(json)
}
