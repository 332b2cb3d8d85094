//! The class of every field that an engine reads, apart from the parameters in its dialect.
//!
//! The facts are in `fields/*.toml`, as layers whose lists add up. A name is a path from the body, such as
//! `sampling_params.detokenize`. The real-engine tests fail on a field that an engine declares and no layer lists.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::LazyLock;

use enum_map::EnumMap;
use serde::{Deserialize, Serialize};
use strum::Display;

use super::layer::{LayerCondition, TESTED};
use super::{EngineFamily, Flag, Interval, Overrider, ServerOverride, Surface};
use crate::core::wire::json::Json;

/// What a field does in the engine. One field can have several classes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum FieldClass {
    Parameter,
    Harmless,
    Prompt,
    Weights,
    Overrides,
    Control,
}

/// The fields of one engine, at one version, on one surface.
#[derive(Debug, Default)]
pub struct FieldClasses {
    classes: BTreeMap<&'static str, BTreeSet<FieldClass>>,
    /// The fields that the engine declares and never reads.
    unread: BTreeSet<&'static str>,
    pub overriders: BTreeMap<&'static str, &'static Overrider>,
    /// The numbers that some fields must be within, because the engine does not survive others.
    pub ranges: BTreeMap<&'static str, &'static Interval>,
}

/// What some engine, at some version, makes of the fields on one surface. It is for the decisions that come before a
/// backend is chosen.
#[derive(Default)]
pub struct AnyEngineFields {
    /// The fields that are, replace or add to the prompt.
    pub prompt: BTreeSet<&'static str>,
    /// The fields besides `model` that choose weights.
    pub weights: BTreeSet<&'static str>,
}

/// An engine control that clients may send only if the operator allows it.
pub struct ClosedField {
    pub path: &'static str,
    /// What it does, as the words that follow its name in a message.
    pub does: &'static str,
}

/// One of the files in `fields/`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct FieldsFile {
    layer: Vec<FieldsLayer>,
    #[serde(default)]
    setting: Vec<ServerOverride>,
}

/// Each list is of paths with spaces between.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct FieldsLayer {
    when: LayerCondition,
    /// The engine's own sampling parameters, which no rule can name and which undo no other.
    parameters: String,
    harmless: String,
    unread: String,
    /// The fields that are, replace or add to the prompt's content.
    prompt: String,
    /// The fields that change how that content becomes tokens.
    shapes_prompt: String,
    weights: String,
    /// The engine controls that clients may use.
    controls: String,
    /// The engine controls that they may not, each with what it does.
    closed: BTreeMap<String, String>,
    overriders: BTreeMap<String, Overrider>,
    ranges: BTreeMap<String, Interval>,
}

static FILES: LazyLock<[FieldsFile; 4]> = LazyLock::new(|| {
    [
        include_str!("fields/vllm.toml"),
        include_str!("fields/sglang.toml"),
        include_str!("fields/llama_cpp.toml"),
        include_str!("fields/openai.toml"),
    ]
    .map(|text| toml::from_str(text).expect(TESTED))
});

fn all_layers() -> impl Iterator<Item = &'static FieldsLayer> {
    FILES.iter().flat_map(|file| &file.layer)
}

impl FieldClasses {
    pub(super) fn of(
        family: EngineFamily,
        surface: Surface,
        version: [u32; 3],
        flags: &BTreeSet<Flag>,
    ) -> Self {
        let mut merged = Self::default();
        for layer in &FILES[family as usize].layer {
            if layer.when.holds(surface, version, flags) {
                merged.add(layer);
            }
        }
        merged
    }

    fn add(&mut self, layer: &'static FieldsLayer) {
        let lists = [
            (&layer.parameters, FieldClass::Parameter),
            (&layer.harmless, FieldClass::Harmless),
            (&layer.prompt, FieldClass::Prompt),
            (&layer.shapes_prompt, FieldClass::Prompt),
            (&layer.weights, FieldClass::Weights),
            (&layer.controls, FieldClass::Control),
        ];
        let closed = layer.closed.keys().map(|paths| (paths, FieldClass::Control));
        let overriders = layer.overriders.keys().map(|path| (path, FieldClass::Overrides));
        for (paths, class) in lists.into_iter().chain(closed).chain(overriders) {
            for path in paths.split_whitespace() {
                self.classes.entry(path).or_default().insert(class);
            }
        }
        self.ranges.extend(layer.ranges.iter().map(|(path, range)| (path.as_str(), range)));
        self.unread.extend(layer.unread.split_whitespace());
        self.overriders.extend(layer.overriders.iter().map(|(path, overrider)| (path.as_str(), overrider)));
    }

    /// Returns whether the engine reads this field, or something inside it.
    pub fn reads(&self, path: &str) -> bool {
        let mut from_path = self
            .classes
            .range::<str, _>((Bound::Included(path), Bound::Unbounded))
            .map_while(|(known, _)| known.strip_prefix(path));
        from_path.any(|rest| rest.is_empty() || rest.starts_with('.'))
    }

    /// Returns whether the engine takes this field and does nothing with it.
    pub fn leaves_unread(&self, path: &str) -> bool {
        self.unread.contains(path)
    }

    pub fn is(&self, path: &str, class: FieldClass) -> bool {
        self.classes.get(path).is_some_and(|classes| classes.contains(&class))
    }

    /// Returns each field with each of its classes. A field that is never read is harmless.
    pub fn iter(&self) -> impl Iterator<Item = (&'static str, FieldClass)> {
        let read =
            self.classes.iter().flat_map(|(&path, classes)| classes.iter().map(move |&class| (path, class)));
        let unread = self.unread.iter().filter(|path| !self.classes.contains_key(*path));
        read.chain(unread.map(|&path| (path, FieldClass::Harmless)))
    }
}

impl AnyEngineFields {
    pub fn on(surface: Surface) -> &'static Self {
        static BY_SURFACE: LazyLock<EnumMap<Surface, AnyEngineFields>> = LazyLock::new(|| {
            EnumMap::from_fn(|surface| {
                let mut fields = AnyEngineFields::default();
                for layer in all_layers().filter(|layer| layer.when.covers(surface)) {
                    fields.prompt.extend(layer.prompt.split_whitespace());
                    fields.weights.extend(layer.weights.split_whitespace().filter(|&path| path != "model"));
                }
                fields
            })
        });
        &BY_SURFACE[surface]
    }
}

impl ClosedField {
    /// Returns those of all engines and routes.
    pub fn all() -> &'static [Self] {
        static ALL: LazyLock<Vec<ClosedField>> = LazyLock::new(|| {
            let mut by_path = BTreeMap::new();
            for (paths, does) in all_layers().flat_map(|layer| &layer.closed) {
                by_path.extend(paths.split_whitespace().map(|path| (path, does.as_str())));
            }
            by_path.into_iter().map(|(path, does)| ClosedField { path, does }).collect()
        });
        &ALL
    }

    /// Returns the name by which `pass_fields` allows it, wherever in a body it stands.
    pub fn name(&self) -> &'static str {
        self.path.rsplit('.').next().unwrap_or(self.path)
    }
}

impl ServerOverride {
    /// Returns the settings that an engine's info routes show. `at` looks up a path in their replies.
    pub fn shown_by<'j>(family: EngineFamily, at: impl Fn(&str) -> Option<Json<'j>>) -> Vec<&'static Self> {
        FILES[family as usize].setting.iter().filter(|setting| setting.shown.hold(&at)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_overrider_and_setting_has_an_effect_and_settings_have_names_of_their_own() {
        for file in FILES.iter() {
            let overriders = file.layer.iter().flat_map(|layer| &layer.overriders);
            let settings = file.setting.iter().map(|setting| (&setting.name, &setting.effect));
            for (name, effect) in
                overriders.map(|(name, overrider)| (name, &overrider.effect)).chain(settings)
            {
                assert!(effect.mode || !effect.params().is_empty(), "{name}");
            }
            let names = BTreeSet::from_iter(file.setting.iter().map(|setting| &setting.name));
            assert_eq!(names.len(), file.setting.len());
        }
    }

    #[test]
    fn an_object_is_read_if_one_of_its_members_is() {
        let layer = Box::leak(Box::new(toml::from_str("harmless = 'a-b a.b cd'\nunread = 'e'").unwrap()));
        let mut classes = FieldClasses::default();
        classes.add(layer);
        assert_eq!(
            ["a", "a.b", "a.c", "c", "cd", "e"].map(|path| classes.reads(path)),
            [true, true, false, false, true, false]
        );
    }
}
