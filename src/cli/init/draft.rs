//! The file's text, with the reason for each line beside it.

use std::collections::BTreeMap;

use super::pools::Group;
use super::text::{comment, list, quoted};
use super::{expect, presets};
use crate::core::config::{ANY_MODEL, Preset, base_of};
use crate::core::engine::{EngineFamily, Setting};

/// Further ones fall under `"*"`.
const MAX_MODELS: usize = 64;

const HEAD: &str = r#"# Written by `tokenweir init` from what the backends reported. docs/configuration.md has every key.

# These are the defaults. Read docs/security.md before you open either port to a network.
# listen = "127.0.0.1:8080"   # for clients
# admin = "127.0.0.1:8081"    # the console and metrics
# audit.dir = "audit"         # a record of every request"#;

const RULES: &str = r#"# Rules go here (docs/parameters.md). For example:
# default = { max_tokens = 1024 }             # where the client says nothing
# force = { top_k = 20 }                      # whatever the client says
# clamp = { max_tokens = { max = 4096 } }     # moved inside the bounds
# allow = { temperature = { max = 1.2 } }     # a 400 outside them
# forbid = ["logit_bias"]                     # a 400 if present"#;

#[derive(Default)]
pub struct Draft {
    pub text: String,
    /// What could not be learnt, and what the operator should look at. Each is a comment too.
    pub notes: Vec<String>,
}

impl Draft {
    /// `left_out` says why some backends are in no group. `api_key` is a line for each pool.
    pub fn of(groups: &[Group], left_out: &[String], api_key: Option<&str>) -> Self {
        let mut draft = Self::default();
        draft.line(HEAD);
        for why in left_out {
            draft.line("");
            draft.comment(why);
        }
        for (index, group) in groups.iter().enumerate() {
            draft.line("");
            draft.compare(group, &groups[..index]);
            draft.pool(group, api_key);
        }
        draft.models(groups);
        draft
    }

    /// To expect a difference between copies of one model would bless it, so it is pointed out.
    fn compare(&mut self, group: &Group, earlier: &[Group]) {
        let shares_a_model = |other: &&Group| {
            group.models().take(MAX_MODELS).any(|name| other.models().any(|other| other == name))
        };
        let mut peers = earlier.iter().filter(shares_a_model);
        let akin = peers.clone().find(|other| other.running().family == group.running().family);
        let Some(other) = akin.or_else(|| peers.next()) else { return };
        let (name, family) = (&group.name, group.running().family);
        let differences = group
            .differences(other)
            .map(|(setting, here, there)| format!("{setting} is {here}, not {there}"));
        let why = match differences.collect::<Vec<_>>().join("; ") {
            _ if akin.is_none() => format!("it runs {}", family.title()),
            none if none.is_empty() => "it does not show the same settings".into(),
            some => format!("{some}. If that is not meant, mend the engines and run init again"),
        };
        self.note(format!(
            "pool `{name}` serves a model of pool `{}`, and stands apart because {why}.",
            other.name
        ));
    }

    fn pool(&mut self, group: &Group, api_key: Option<&str>) {
        let (name, running) = (&group.name, group.running());
        self.line(&format!("[pools.{name}]"));
        self.line(&format!("backends = {}", list(group.backends.iter().map(|(url, _)| url.as_str()))));
        api_key.into_iter().for_each(|line| self.line(line));
        if running.family == EngineFamily::Openai {
            self.note(format!("pool `{name}`: its engine was not recognised, so only the OpenAI API's own parameters are known to work."));
        } else {
            // Without its flags, which the gateway would take on trust from then on.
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
                with_remedies(&defaults, running.family)
            ));
            self.line("# generation_config = \"generation_config.json\"");
        }
        if !lines.is_empty() {
            self.line("# exclude_drifted = true   # a backend that differs from `expect` gets no requests\n");
            self.comment("What its backends run with now. A later difference is a finding (docs/drift.md).");
            self.line(&format!("[pools.{name}.expect]"));
            lines.iter().for_each(|line| self.line(line));
        }
        if !others.is_empty() {
            self.note(format!("pool `{name}`: could not learn {}.", with_remedies(&others, running.family)));
        }
    }

    fn models(&mut self, groups: &[Group]) {
        let (mut models, mut more) = (BTreeMap::<_, Vec<&Group>>::new(), false);
        for (group, name) in groups.iter().flat_map(|group| group.models().map(move |name| (group, name))) {
            if name == ANY_MODEL || models.len() == MAX_MODELS && !models.contains_key(name) {
                more = true;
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
            let of_base = base_of(name).and_then(|base| all.get(base)).map_or(&[][..], Vec::as_slice);
            let is_adapter = |group: &&Group| {
                group.checkpoint(name).is_none() && of_base.iter().any(|its| its.name == group.name)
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
            self.preset(name, serving);
            if index == 0 {
                self.line(RULES);
            }
        }
        self.line("");
        if more {
            self.note("some listed models have no entry of their own, and fall under \"*\".".into());
            self.line("[models.\"*\"]");
        } else {
            self.comment(
                "Any other name gets a 404. This lets it through, as for adapters that are loaded later:",
            );
            self.line("# [models.\"*\"]");
        }
    }

    fn preset(&mut self, name: &str, serving: &[&Group]) {
        let mut fitting = serving.iter().map(|group| presets::fitting(group.checkpoint(name)?));
        let clear = fitting.next().flatten().filter(|first| fitting.all(|other| other == Some(first)));
        match (clear.and_then(|preset| Preset::all().get_key_value(preset)), presets::fitting(name)) {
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

/// Their names, and the flags that would show them.
fn with_remedies(settings: &[Setting], family: EngineFamily) -> String {
    let names = settings.iter().map(Setting::to_string).collect::<Vec<_>>().join(", ");
    let mut flags: Vec<_> = settings.iter().filter_map(|setting| setting.revealed_by(family)).collect();
    flags.dedup();
    match flags.is_empty() {
        true => names,
        false => format!("{names} ({} shows more with {})", family.title(), flags.join(" and ")),
    }
}
