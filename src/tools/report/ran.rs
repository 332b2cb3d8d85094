//! What ran in an arm: for each setting, how often it had which value, and on what evidence.

use std::rc::Rc;

use enum_map::{Enum, EnumMap};
use foldhash::HashMap;
use serde::Serialize;
use strum::{Display, EnumString};

use super::line::{Confirmation, Decision, Members, Request};
use super::names::{Names, clipped};

/// The settings that are not parameters. They take the first numbers.
const FIXED: [&str; 5] = ["mode", "pool", "served_model", "sampling", "backend"];
pub const MODE: usize = 0;
pub const POOL: usize = 1;
pub const SERVED_MODEL: usize = 2;
pub const SAMPLING: usize = 3;
pub const BACKEND: usize = 4;

/// One bit each in [`Checked`]. Further parameters are not looked at.
const MAX_SETTINGS: usize = 64;
/// Further values of a setting count as one. As many again are kept for those that an arm chose.
const MAX_VALUES: usize = 256;
/// The bytes of `params` texts that are remembered. When it is reached, all are forgotten.
const MAX_REMEMBERED: usize = 2 << 20;
pub const OTHER: usize = 0;

/// Numbers the settings and their values, alike for all arms.
pub struct Catalog {
    pub settings: Names,
    values: Vec<Names>,
    remembered: HashMap<Box<str>, Rc<[Sighting]>>,
    remembered_bytes: usize,
}

pub struct Sighting {
    setting: usize,
    value: Option<usize>,
    evidence: Evidence,
    by_arm: bool,
    mismatched: bool,
}

/// From the strongest to none.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Enum, EnumString, Display, Serialize)]
#[strum(serialize_all = "snake_case")]
#[serde(rename_all = "snake_case")]
pub enum Evidence {
    Confirmed,
    Sent,
    Probed,
    Declared,
    Unknown,
}

/// What the engine said after a request, as sets of settings.
#[derive(Clone, Copy, Default)]
pub struct Checked {
    pub confirmed: u64,
    pub mismatched: u64,
}

/// Counts the requests that were answered: of the others, nothing need have run.
#[derive(Default)]
pub struct Ran {
    pub requests: u64,
    settings: Vec<Seen>,
}

#[derive(Clone, Default)]
pub struct Seen {
    /// By the value's number.
    pub values: Vec<u64>,
    pub evidence: EnumMap<Evidence, u64>,
    pub by_arm: u64,
    pub confirmed_later: u64,
    pub mismatches: u64,
    pub mismatched_request: Option<String>,
}

impl Catalog {
    pub fn params(&mut self, text: &str) -> serde_json::Result<Rc<[Sighting]>> {
        if let Some(known) = self.remembered.get(text) {
            return Ok(known.clone());
        }
        let Members::<Decision>(params) = serde_json::from_str(text)?;
        let sightings: Rc<[_]> = params.iter().filter_map(|(name, param)| self.sight(name, param)).collect();
        self.remembered_bytes += text.len();
        if self.remembered_bytes > MAX_REMEMBERED {
            self.remembered.clear();
            self.remembered_bytes = text.len();
        }
        self.remembered.insert(text.into(), sightings.clone());
        Ok(sightings)
    }

    pub fn checked(&mut self, confirmation: &Confirmation) -> Checked {
        let mut bit = |name: &str| self.param(name).map_or(0, |setting| 1 << setting);
        let confirmed =
            confirmation.params.0.iter().filter(|(_, d)| d.evidence.as_deref() == Some("confirmed"));
        Checked {
            confirmed: confirmed.fold(0, |set, (name, _)| set | bit(name)),
            mismatched: confirmation.mismatches.iter().fold(0, |set, mismatch| set | bit(&mismatch.param)),
        }
    }

    pub fn values(&self, setting: usize) -> &Names {
        &self.values[setting]
    }

    /// The number of a parameter, given now if it has none.
    pub fn param(&mut self, name: &str) -> Option<usize> {
        self.setting(name).filter(|&setting| setting >= FIXED.len())
    }

    fn setting(&mut self, name: &str) -> Option<usize> {
        let setting = self.settings.number(name, MAX_SETTINGS)?;
        if setting == self.values.len() {
            let mut values = Names::default();
            values.number("(others)", 1);
            self.values.push(values);
        }
        Some(setting)
    }

    fn sight(&mut self, name: &str, decision: &Decision) -> Option<Sighting> {
        let setting = self.param(name)?;
        let by_arm = decision.source.as_deref() == Some("arm");
        let evidence = decision.evidence.as_deref().and_then(|word| word.parse().ok());
        let evidence = evidence.unwrap_or(Evidence::Unknown);
        let limit = if by_arm { 2 * MAX_VALUES } else { MAX_VALUES };
        let value = decision.effective.filter(|_| evidence != Evidence::Unknown);
        let value =
            value.map(|value| self.values[setting].number(plain(value.get()), limit).unwrap_or(OTHER));
        let mismatched = decision.rewrite.as_deref() == Some("reported");
        Some(Sighting { setting, value, evidence, by_arm, mismatched })
    }
}

impl Default for Catalog {
    fn default() -> Self {
        let (settings, values, remembered) = Default::default();
        let mut catalog = Self { settings, values, remembered, remembered_bytes: 0 };
        for name in FIXED {
            catalog.setting(name);
        }
        catalog
    }
}

impl Ran {
    pub fn add(&mut self, request: &Request, params: &[Sighting], catalog: &mut Catalog) {
        self.requests += 1;
        let Request { mode, pool, served_model, sampling, backend, .. } = request;
        for (setting, word) in [mode, pool, served_model, sampling, backend].into_iter().enumerate() {
            if let Some(word) = word.as_deref().filter(|&word| setting != MODE || word != "unknown") {
                let value = catalog.values[setting].number(word, MAX_VALUES).unwrap_or(OTHER);
                self.entry(setting).count(value, Evidence::Sent);
            }
        }
        for sighting in params {
            let seen = self.entry(sighting.setting);
            if let Some(value) = sighting.value {
                seen.count(value, sighting.evidence);
                seen.by_arm += u64::from(sighting.by_arm);
            }
            if sighting.mismatched {
                seen.mismatch(&request.id);
            }
        }
    }

    pub fn check(&mut self, Checked { confirmed, mismatched }: Checked, id: &str) {
        for setting in (0..MAX_SETTINGS).filter(|setting| (confirmed | mismatched) >> setting & 1 == 1) {
            match mismatched >> setting & 1 {
                1 => self.entry(setting).mismatch(id),
                _ => self.entry(setting).confirmed_later += 1,
            }
        }
    }

    /// With the later confirmations counted in, and every other request as unknown.
    pub fn seen(&self, setting: usize) -> Seen {
        let mut seen = self.settings.get(setting).cloned().unwrap_or_default();
        let mut later = seen.confirmed_later;
        for weaker in [Evidence::Sent, Evidence::Probed, Evidence::Declared] {
            let moved = later.min(seen.evidence[weaker]);
            later -= moved;
            seen.evidence[weaker] -= moved;
            seen.evidence[Evidence::Confirmed] += moved;
        }
        seen.evidence[Evidence::Unknown] = self.requests.saturating_sub(seen.values.iter().sum());
        seen
    }

    fn entry(&mut self, setting: usize) -> &mut Seen {
        if setting >= self.settings.len() {
            self.settings.resize_with(setting + 1, Seen::default);
        }
        &mut self.settings[setting]
    }
}

impl Seen {
    pub fn of(&self, value: usize) -> u64 {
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

/// `1.0` and `1` are one value.
pub fn plain(json: &str) -> &str {
    json.strip_suffix(".0").unwrap_or(json)
}
