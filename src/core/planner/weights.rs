//! Reads a field that chooses weights, such as SGLang's `lora_path`, as part of the model's name.
//!
//! `{"model": "m", "lora_path": "b"}` asks for `m:b`, so keys, rules, arms and the record treat it as that.

use std::collections::BTreeSet;

use super::model::{ResolvedModel, unnamed_model};
use crate::core::config::{ANY_MODEL, base_of};
use crate::core::engine::{AnyEngineFields, Cause, Endpoint, Failure, FieldClass};
use crate::core::fleet::{BackendGroup, FleetView};
use crate::core::request::Caller;
use crate::core::sampling::{AdapterChoice, RequestBody};
use crate::core::wire::json::{Json, Kind};

/// The most distinct adapters in one request.
const MAX_ADAPTERS: usize = 64;

/// The weights that a request chooses by a field other than `model`.
pub(super) struct ChosenWeights {
    field: &'static str,
    base: String,
    adapters: AdapterSet,
    /// Whether `model` names another adapter.
    is_contradicted: bool,
}

/// The adapters in a field. There are several in a batch, or where an engine blends them.
#[derive(Default)]
struct AdapterSet {
    names: BTreeSet<String>,
    /// The names with their scales, where those are not 1: `0@0.5`.
    labels: BTreeSet<String>,
    /// Whether some prompt has no adapter, or an adapter is scaled and so may leave the base as good as bare.
    includes_base: bool,
    /// Whether it has an adapter at scale 0. That is the same as leaving it out, unless no other is left.
    switches_off: bool,
}

impl ChosenWeights {
    /// Returns `None` if the request has no such field, or no backend of its model reads it.
    pub fn read(
        fleet: &FleetView,
        request: &RequestBody,
        model: Option<&str>,
    ) -> Result<Option<Self>, Failure> {
        let mut chosen: Option<Self> = None;
        for &field in &AnyEngineFields::on(request.endpoint.surface).weights {
            let Some(value) = request.body.at(field) else { continue };
            let readers = groups_that_read(fleet, request.endpoint, model, field);
            if readers.is_empty() {
                continue;
            }
            let are_numbered = readers[0].profile.as_ref().is_some_and(|it| it.settings.numbers_adapters());
            let adapters = AdapterSet::read(value, are_numbered).map_err(|what| {
                Failure::about(Cause::InvalidValue, field, format!("{field} must be {what}")).got(value.raw())
            })?;
            if adapters.names.is_empty() && !adapters.switches_off {
                continue;
            }
            if let Some(first) = chosen {
                let message = format!("{} and {field} both choose adapters; send one of them", first.field);
                return Err(Failure::about(Cause::InvalidValue, field, message));
            }
            let (base, in_name) = match model {
                Some(model) => split(&readers, model),
                None => (implied_base(fleet, &readers)?, None),
            };
            let is_contradicted = in_name.is_some_and(|in_name| in_name != adapters.label());
            chosen = Some(Self { field, base: base.to_owned(), adapters, is_contradicted });
        }
        Ok(chosen)
    }

    /// Returns the model's name with the adapters: `m:a`, or `m:a+b` for several.
    pub fn name(&self) -> String {
        format!("{}:{}", self.base, self.adapters.label())
    }

    /// Resolves the model. The caller must be allowed each of the weights, and all must be under the same rules.
    pub fn resolve<'f>(
        &self,
        fleet: &'f FleetView,
        endpoint: &Endpoint,
        caller: Caller,
    ) -> Result<ResolvedModel<'f>, Failure> {
        let field = self.field;
        let resolve = |name: &str| {
            let model = ResolvedModel::resolve(fleet, endpoint, caller, Some(name));
            model.map_err(|mut failure| {
                failure.param = Some(field.into());
                failure
            })
        };
        let mut names =
            Vec::from_iter(self.adapters.names.iter().map(|name| format!("{}:{name}", self.base)));
        names.extend((self.adapters.includes_base || names.is_empty()).then(|| self.base.clone()));
        let mut models = names.iter().map(|name| resolve(name)).collect::<Result<Vec<_>, _>>()?;
        if self.is_contradicted {
            let message = format!("model and {field} name different adapters; send one of them");
            return Err(Failure::about(Cause::InvalidValue, field, message));
        }
        if models.len() == 1 && !self.adapters.names.is_empty() {
            return Ok(models.remove(0));
        }
        let base = resolve(&self.base)?;
        for model in &models {
            model.serving_groups(fleet, endpoint)?;
            if let Some(entry) = model.entry.filter(|&entry| Some(entry) != base.entry) {
                let message = format!(
                    "{field} mixes `{entry}` with other weights, which would defeat that model's rules; ask for it by itself"
                );
                return Err(Failure::about(Cause::AgainstRule, field, message));
            }
        }
        Ok(base.with_adapters(self.name(), &self.adapters.label()))
    }

    /// Returns the base of `served` if the client's field already chooses the adapters in that name.
    pub fn base_in<'s>(&self, served: &'s str) -> Option<&'s str> {
        served.strip_suffix(&self.adapters.label())?.strip_suffix(':')
    }
}

/// Returns how the adapter in the name `served` gets to the backends in `groups`.
pub(super) fn adapter_choice(
    fleet: &FleetView,
    groups: &[usize],
    served: Option<&str>,
    chosen: Option<&ChosenWeights>,
) -> Result<AdapterChoice, Failure> {
    let served = served.unwrap_or_default();
    if chosen.is_none() && base_of(served).is_none() {
        return Ok(AdapterChoice::None);
    }
    let groups = Vec::from_iter(groups.iter().map(|&group| &fleet.groups[group]));
    // Keys and rules would take `m:a:b` for a variant of `m:a`, and the engine would not run that.
    if base_of(served).is_some_and(|base| split(&groups, base).1.is_some())
        && !groups.iter().any(|it| it.lists(served))
    {
        let message = "this model is an adapter, and cannot take another; ask for one adapter on the base";
        return Err(Failure::about(
            Cause::InvalidValue,
            chosen.map_or("model", |chosen| chosen.field),
            message,
        ));
    }
    Ok(match chosen {
        Some(chosen) if chosen.base_in(served).is_some() => AdapterChoice::InField {
            field: chosen.field,
            adapters: chosen.adapters.names.iter().cloned().collect(),
        },
        _ => AdapterChoice::InName {
            suffix: split(&groups, served).1.map(str::to_owned),
            displaces: chosen.map(|chosen| chosen.field),
        },
    })
}

fn groups_that_read<'f>(
    fleet: &'f FleetView,
    endpoint: &Endpoint,
    model: Option<&str>,
    field: &str,
) -> Vec<&'f BackendGroup> {
    let entry = model.and_then(|name| fleet.config().model(name));
    let pools = entry.map(|(_, model)| &model.pools[..]).unwrap_or_default();
    let reads = |group: &&BackendGroup| {
        let profile = group.profile.as_ref();
        profile
            .is_some_and(|profile| profile.settings.dialect.classes(endpoint).is(field, FieldClass::Weights))
    };
    fleet.groups_with(endpoint, pools).into_iter().map(|group| &fleet.groups[group]).filter(reads).collect()
}

/// Splits a name into its base and its adapter, if one of these backends would.
fn split<'n>(groups: &[&BackendGroup], name: &'n str) -> (&'n str, Option<&'n str>) {
    // The name of an adapter that is listed may have a colon of its own.
    let is_listed =
        |&(base, _): &(&str, &str)| groups.iter().any(|group| group.lists(base) && group.lists(name));
    let Some((base, suffix)) = name.split_once(':').filter(is_listed).or(name.rsplit_once(':')) else {
        return (name, None);
    };
    let takes_for_adapter = |group: &&BackendGroup| {
        group.profile.as_ref().is_some_and(|profile| {
            let is_own_name = group.lists(name) && !group.lists(base);
            !is_own_name && profile.settings.means_adapter(suffix, group.lists(base))
        })
    };
    if groups.iter().any(takes_for_adapter) { (base, Some(suffix)) } else { (name, None) }
}

/// Returns the one base model that these backends serve, for a request that names none.
fn implied_base<'f>(fleet: &'f FleetView, groups: &[&'f BackendGroup]) -> Result<&'f str, Failure> {
    let is_served = |pool: &String| groups.iter().any(|group| *group.pool == **pool);
    let entries = fleet.config().models.iter();
    let entries = entries.filter(|(entry, model)| *entry != ANY_MODEL && model.pools.iter().any(is_served));
    let mut bases = BTreeSet::from_iter(entries.map(|(entry, _)| split(groups, entry).0));
    if bases.is_empty() {
        bases.extend(groups.iter().filter_map(|group| group.models()?.names().first()).map(String::as_str));
    }
    match bases.first() {
        Some(only) if bases.len() == 1 => Ok(only),
        _ => Err(unnamed_model(bases.into_iter())),
    }
}

impl AdapterSet {
    /// Reads a name, a list with a name or `null` for each prompt, or a list of numbers with scales. An error says what
    /// the value must be.
    fn read(value: Json, are_numbered: bool) -> Result<Self, String> {
        let mut set = Self::default();
        if value.kind() != Kind::Array {
            // An engine that numbers its adapters refuses anything but a list.
            set.add(value, are_numbered)?;
        }
        for item in value.items() {
            set.add(item, are_numbered)?;
        }
        Ok(set)
    }

    fn add(&mut self, item: Json, are_numbered: bool) -> Result<(), String> {
        let (name, scale) = if are_numbered {
            let both = item.at("id").and_then(Json::u64).zip(item.at("scale").and_then(Json::f64));
            both.map(|(id, scale)| (id.to_string(), scale)).ok_or(r#"a list like [{"id": 0, "scale": 1}]"#)?
        } else {
            let name = item.non_null().map_or(Some("".into()), Json::str);
            (name.ok_or("an adapter's name, or a list with one for each prompt")?.into_owned(), 1.0)
        };
        if scale == 0.0 {
            self.switches_off = true;
            return Ok(());
        }
        self.includes_base |= name.is_empty() || scale != 1.0;
        if !name.is_empty() {
            self.labels.insert(if scale == 1.0 { name.clone() } else { format!("{name}@{scale}") });
            self.names.insert(name);
        }
        if self.labels.len() > MAX_ADAPTERS {
            return Err(format!("at most {MAX_ADAPTERS} different adapters"));
        }
        Ok(())
    }

    /// A batch in which some prompts have no adapter ends in `+`.
    fn label(&self) -> String {
        if self.names.is_empty() {
            return "none".into();
        }
        let has_bare_prompts = self.includes_base && self.labels == self.names;
        let labels = self.labels.iter().map(String::as_str).chain(has_bare_prompts.then_some(""));
        Vec::from_iter(labels).join("+")
    }
}
