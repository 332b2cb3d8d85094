//! Writes the text of the configuration, with a comment that gives the reason for each line.

use std::collections::BTreeMap;

use super::pools::BackendGroup;
use super::text::{comment, list, quoted};
use super::weights::NoReference;
use super::{expect, presets};
use crate::core::config::{ANY_MODEL, Preset, base_of};
use crate::core::engine::{EngineFamily, NIXL_CONNECTOR, Role, Setting};

/// The most models that get an entry of their own. The rest fall under `"*"`.
const MAX_MODELS: usize = 64;

const HEADER: &str = r#"# Written by `tokenweir init` from what the backends reported. docs/configuration.md has every key.

# These are the defaults. Read docs/security.md before you open either port to a network.
# listen = "127.0.0.1:8080"   # for clients
# admin = "127.0.0.1:8081"    # the console and metrics
# audit.dir = "audit"         # a record of every request"#;

const EXAMPLE_RULES: &str = r#"# Rules go here (docs/parameters.md). For example:
# default = { max_tokens = 1024 }             # where the client says nothing
# force = { top_k = 20 }                      # whatever the client says
# clamp = { max_tokens = { max = 4096 } }     # moved inside the bounds
# allow = { temperature = { max = 1.2 } }     # a 400 outside them
# forbid = ["logit_bias"]                     # a 400 if present"#;

/// The configuration file that `init` proposes.
#[derive(Default)]
pub struct ConfigDraft {
    pub text: String,
    /// Notes on what could not be learnt and what the operator should check. Each is also a comment in
    /// `text`.
    pub notes: Vec<String>,
}

impl ConfigDraft {
    /// Writes a pool for each group, and an entry for each model. `left_out` says why some backends are in no
    /// group, and `api_key` is a line to add to each pool.
    pub fn new(groups: &[BackendGroup], left_out: &[String], api_key: Option<&str>) -> Self {
        let mut draft = Self::default();
        draft.line(HEADER);
        for why in left_out {
            draft.line("");
            draft.comment(why);
        }
        for (index, group) in groups.iter().enumerate() {
            draft.line("");
            draft.note_differences(group, &groups[..index]);
            draft.write_pool(group, groups, api_key);
        }
        draft.write_models(groups);
        draft
    }

    /// Adds a note if an earlier group serves one of this group's models with other settings. The difference
    /// may be a mistake, which an `expect` table for each pool would hide.
    fn note_differences(&mut self, group: &BackendGroup, earlier: &[BackendGroup]) {
        let shares_a_model = |other: &&BackendGroup| {
            other.pairing().side() == group.pairing().side()
                && group.models().take(MAX_MODELS).any(|name| other.models().any(|other| other == name))
        };
        let mut peers = earlier.iter().filter(shares_a_model);
        let same_family = peers.clone().find(|other| other.running().family == group.running().family);
        let Some(other) = same_family.or_else(|| peers.next()) else { return };
        let name = &group.name;
        let differences: Vec<_> = group
            .differences(other)
            .map(|(setting, here, there)| format!("{setting} is {here}, not {there}"))
            .collect();
        let why = if same_family.is_none() {
            format!("it runs {}", group.running().family.title())
        } else if differences.is_empty() {
            "it does not show the same settings".into()
        } else {
            format!("{}. If that is not meant, mend the engines and run init again", differences.join("; "))
        };
        self.note(format!(
            "pool `{name}` serves a model of pool `{}`, but is a separate pool because {why}.",
            other.name
        ));
    }

    fn write_pool(&mut self, group: &BackendGroup, groups: &[BackendGroup], api_key: Option<&str>) {
        let name = &group.name;
        let running = group.running();
        self.line(&format!("[pools.{name}]"));
        self.line(&format!("backends = {}", list(group.backends.iter().map(|(url, _)| url.as_str()))));
        if let Some(line) = api_key {
            self.line(line);
        }
        self.write_role(group, groups);
        if running.family == EngineFamily::Openai {
            self.note(format!("pool `{name}`: its engine was not recognised, so only the OpenAI API's own parameters are known to work."));
        } else {
            // The engine's flags are left out, since the gateway would take them on trust from then on.
            let version = running.settings.get(&Setting::Version).map(|version| format!("@{version}"));
            let engine = quoted(&format!("{}{}", running.family, version.unwrap_or_default()));
            self.line(&format!("engine = {engine}   # for `check` and `explain`; the running engine wins"));
        }
        let (lines, unknown) = expect::lines(group);
        let (defaults, others): (Vec<_>, Vec<_>) =
            unknown.into_iter().partition(|setting| matches!(setting, Setting::Default(_)));
        if !defaults.is_empty() {
            self.note(format!(
                "pool `{name}`: could not learn {}. Records leave out what is not known, unless a client or a rule \
                 sets it, or generation_config names a copy of the model's file.",
                names_with_flags(&defaults, running.family)
            ));
            self.line("# generation_config = \"generation_config.json\"");
        }
        if !lines.is_empty() {
            self.line("# exclude_drifted = true   # a backend that differs from `expect` gets no requests\n");
            self.comment("What its backends run with now. A later difference is a finding (docs/drift.md).");
            self.line(&format!("[pools.{name}.expect]"));
            for line in &lines {
                self.line(line);
            }
            self.write_weights(group);
        }
        if !others.is_empty() {
            self.note(format!(
                "pool `{name}`: could not learn {}.",
                names_with_flags(&others, running.family)
            ));
        }
    }

    fn write_role(&mut self, group: &BackendGroup, groups: &[BackendGroup]) {
        let (name, pairing) = (&group.name, group.pairing());
        if let Some(prefill) = group.prefill_among(groups) {
            return self.line(&format!("prefill = {}   # these are decode workers", quoted(&prefill.name)));
        }
        match pairing.side() {
            Some(role) if !group.prefills_for(groups) => self.note(format!(
                "pool `{name}` has {role} workers, and no other backend pairs with them (docs/disaggregation.md)."
            )),
            None if pairing.connector.as_deref() == Some(NIXL_CONNECTOR) => self.note(format!(
                "pool `{name}`: its engines have a KV connector, and show their roles only with VLLM_SERVER_DEV_MODE=1. \
                 Give the prefill workers a pool of their own (docs/disaggregation.md)."
            )),
            _ => {}
        }
    }

    fn write_weights(&mut self, group: &BackendGroup) {
        let command = "`tokenweir init --weights-only`";
        let why = match &group.reference {
            Ok(reference) => {
                return self.line(&format!("weights = {}   # {command} renews it", quoted(&reference.name)));
            }
            Err(why) => why,
        };
        if group.running().family == EngineFamily::Sglang && group.pairing().role == Some(Role::Decode) {
            return self.note(format!(
                "pool `{}`: SGLang's decode workers show neither their weights nor their defaults. `check --live` has \
                 a finding until the pool has a generation_config.",
                group.name
            ));
        }
        let text =
            format!("pool `{}` has no reference for its weights: {why}. {command} saves one.", group.name);
        if matches!(why, NoReference::NotObservable { .. }) && group.running().family != EngineFamily::Openai
        {
            self.note(text);
        } else {
            self.comment(&text);
        }
    }

    fn write_models(&mut self, groups: &[BackendGroup]) {
        let mut models = BTreeMap::<_, Vec<&BackendGroup>>::new();
        let mut needs_wildcard = false;
        let answering = groups.iter().filter(|group| !group.prefills_for(groups));
        for (group, name) in answering.flat_map(|group| group.models().map(move |name| (group, name))) {
            if name == ANY_MODEL || models.len() == MAX_MODELS && !models.contains_key(name) {
                needs_wildcard = true;
                continue;
            }
            let serving = models.entry(name).or_default();
            if serving.iter().all(|known| known.name != group.name) {
                serving.push(group);
            }
        }
        // An entry of its own would take `base:adapter` from under the rules of its base.
        let all = models.clone();
        models.retain(|name, serving| {
            let base_groups = base_of(name).and_then(|base| all.get(base)).map_or(&[][..], Vec::as_slice);
            let is_adapter = |group: &&BackendGroup| {
                group.checkpoint(name).is_none() && base_groups.iter().any(|base| base.name == group.name)
            };
            !serving.iter().all(is_adapter)
        });
        for (index, (name, serving)) in models.iter().enumerate() {
            self.line("");
            if index == 0 {
                self.comment(
                    "The name that clients send. For another, change it and give this one as served_as.",
                );
            }
            self.line(&format!("[models.{}]", quoted(name)));
            self.line(&format!("pool = {}", list(serving.iter().map(|group| group.name.as_str()))));
            self.write_preset(name, serving);
            if index == 0 {
                self.line(EXAMPLE_RULES);
            }
        }
        self.line("");
        if needs_wildcard {
            self.note("some listed models have no entry of their own, and fall under \"*\".".into());
            self.line("[models.\"*\"]");
        } else {
            self.comment(
                "Any other name gets a 404. This lets it through, as for adapters that are loaded later:",
            );
            self.line("# [models.\"*\"]");
        }
    }

    fn write_preset(&mut self, name: &str, serving: &[&BackendGroup]) {
        // A preset is chosen only if the checkpoints of all the pools agree on it.
        let presets: Vec<_> =
            serving.iter().map(|group| presets::for_checkpoint(group.checkpoint(name)?)).collect();
        let all_agree = presets.windows(2).all(|pair| pair[0] == pair[1]);
        let agreed = if all_agree { presets.first().copied().flatten() } else { None };
        match (agreed.and_then(|preset| Preset::all().get_key_value(preset)), presets::for_checkpoint(name)) {
            (Some((preset, Preset { origin, .. })), _) => {
                self.comment(&format!(
                    "The vendor's settings, which beat the engine's defaults. For {origin}."
                ));
                self.line(&format!("preset = {}", quoted(preset)));
            }
            (None, Some(preset)) => {
                self.comment("Its name suggests this preset, but the checkpoint behind it does not:");
                self.line(&format!("# preset = {}", quoted(preset)));
            }
            (None, None) => self.comment("No preset clearly fits; docs/parameters.md lists them."),
        }
    }

    fn note(&mut self, note: String) {
        self.comment(&note);
        self.notes.push(note);
    }

    fn comment(&mut self, text: &str) {
        self.line(&comment(text));
    }

    fn line(&mut self, line: &str) {
        self.text.extend([line, "\n"]);
    }
}

/// Lists the settings' names, and the engine flags that would reveal their values.
fn names_with_flags(settings: &[Setting], family: EngineFamily) -> String {
    let names = settings.iter().map(Setting::to_string).collect::<Vec<_>>().join(", ");
    let mut flags: Vec<_> = settings.iter().filter_map(|setting| setting.revealed_by(family)).collect();
    flags.dedup();
    if flags.is_empty() {
        return names;
    }
    format!("{names} ({} shows more with {})", family.title(), flags.join(" and "))
}
